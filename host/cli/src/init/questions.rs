//! Questions on standard error, with their answers from a terminal or a pipe.

use std::io::{self, BufRead, IsTerminal};

use anyhow::Result;
use millrace_model::Diagnostic;
use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};

pub(super) fn is_terminal() -> bool {
    io::stdin().is_terminal()
}

/// A script may end before the questions that have a safe answer.
pub(super) fn has_answers() -> Result<bool> {
    Ok(is_terminal() || !io::stdin().lock().fill_buf()?.is_empty())
}

/// For such a question. Without an answer, it is no.
pub(super) fn agrees(question: &str, usual: &str) -> Result<bool> {
    Ok(has_answers()? && choose(question, &["yes", "no"], usual)? == 0)
}

/// Does not show what is typed. `None` without a terminal, or without an answer.
pub(super) fn ask_secret(question: &str) -> Result<Option<String>> {
    let Ok(usual) = tcgetattr(io::stdin()) else { return Ok(None) };
    let (mut silent, mut line) = (usual.clone(), String::new());
    silent.local_modes.remove(LocalModes::ECHO);
    tcsetattr(io::stdin(), OptionalActions::Now, &silent)?;
    eprint!("  {question}: ");
    let read = io::stdin().read_line(&mut line);
    tcsetattr(io::stdin(), OptionalActions::Now, &usual)?;
    eprintln!();
    read?;
    Ok(Some(line.trim_end_matches(['\r', '\n']).to_owned()).filter(|secret| !secret.is_empty()))
}

/// Gives the index of the choice, which may be cut short.
pub(super) fn choose(question: &str, choices: &[&str], usual: &str) -> Result<usize> {
    ask(&format!("{question} ({})", choices.join(", ")), usual, |text| {
        let matching = Vec::from_iter(
            (0..choices.len()).filter(|&index| choices[index].starts_with(&text.to_lowercase())),
        );
        if let [only] = matching[..] { Ok(only) } else { Err("write one of those".into()) }
    })
}

/// On a terminal, asks until `read` takes the answer.
pub(super) fn ask<T>(
    question: &str,
    usual: &str,
    read: impl Fn(&str) -> Result<T, String>,
) -> Result<T> {
    loop {
        eprint!(
            "  {question}{}: ",
            if usual.is_empty() { String::new() } else { format!(" [{usual}]") }
        );
        let (mut line, is_terminal) = (String::new(), is_terminal());
        let has_ended = io::stdin().read_line(&mut line)? == 0;
        if has_ended || !is_terminal {
            eprintln!();
        }
        let answer = line.trim_start_matches('\u{FEFF}').trim();
        let problem = match read(if answer.is_empty() { usual } else { answer }) {
            _ if has_ended => "give one answer on each line".into(),
            Ok(value) => return Ok(value),
            Err(problem) => problem,
        };
        if has_ended || !is_terminal {
            let message =
                format!("there is no valid answer to `{question}`, so no file is written");
            return Err(Diagnostic::new(message).help(problem).into());
        }
        eprintln!("  {problem}");
    }
}
