//! Prints an error with its line of the pipeline file and its advice.

use std::fmt;
use std::io::Write;
use std::path::Path;

use millrace_engine::{has_panicked, is_retryable};
use millrace_model::{Confinement, Diagnostic, ErrorKind, Excerpt, Location, is_public};
use serde::{Deserialize, Serialize};
use unicode_width::UnicodeWidthStr;

use crate::commands::REFUSED;
use crate::logger::{self, printable};

#[derive(Serialize, Deserialize)]
pub(crate) struct Failure {
    message: String,
    /// That of a component's exception, innermost first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    stack: Vec<String>,
    help: Option<String>,
    file: String,
    line: Option<usize>,
    column: Option<usize>,
    exit_status: u8,
    /// Trying again later may help.
    may_pass: bool,
    /// For a server: the message may quote a row or a secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    restricted: Option<bool>,
    #[serde(skip)]
    excerpt: String,
}

/// Tells the engine of each panic, in whatever thread.
pub(crate) fn note_panics() {
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        millrace_engine::note_panic();
        print(panic);
    }));
}

/// No row is read before a job is refused, and a lost connection or lease is not about one.
fn may_quote_rows(kind: ErrorKind, exit_status: u8) -> bool {
    use ErrorKind::*;
    exit_status != REFUSED && !matches!(kind, Retryable | Leased | Fenced | Interrupted | Stalled)
}

/// A component or a server may repeat a setting in its refusal.
fn quotes_secret(message: &str, pipeline: &str, confinement: &Confinement) -> bool {
    /// Shorter values are found in any text by chance.
    const SHORTEST: usize = 4;
    let settings = confinement.connections.values().flatten();
    let settings = settings.filter(|(key, value)| !is_public(key, value)).map(|(_, value)| value);
    let inline = millrace_plan::secret_values(pipeline);
    let mut secrets = settings.chain(&inline).chain(confinement.variables.values());
    secrets.any(|secret| secret.len() >= SHORTEST && message.contains(secret))
}

impl Failure {
    pub(crate) fn new(error: &anyhow::Error, file: &Path, text: &str, exit_status: u8) -> Self {
        let diagnostic = error.downcast_ref::<Diagnostic>();
        let location = diagnostic.and_then(|diagnostic| diagnostic.location);
        let kind = ErrorKind::of(error);
        let report_bug =
            has_panicked().then(|| "this is a fault in Millrace; please report it".into());
        // Wrappers often repeat their cause's words.
        let mut causes: Vec<String> = error.chain().map(ToString::to_string).collect();
        causes.dedup_by(|cause, wrapper| wrapper.contains(cause.as_str()));
        let message = causes.join(": ");
        Failure {
            restricted: Confinement::current().map(|confinement| {
                may_quote_rows(kind, exit_status) || quotes_secret(&message, text, confinement)
            }),
            message,
            stack: diagnostic.map(|diagnostic| diagnostic.stack.to_vec()).unwrap_or_default(),
            help: diagnostic.and_then(|diagnostic| diagnostic.help.clone()).or(report_bug),
            file: file.display().to_string(),
            line: location.map(|location| location.line),
            column: location.map(|location| location.column),
            exit_status,
            may_pass: is_retryable(error) || kind == ErrorKind::Leased,
            excerpt: location
                .and_then(|location| excerpt(text, location, diagnostic?.excerpt.as_deref()))
                .unwrap_or_default(),
        }
    }

    /// For one that another process has reported.
    pub(crate) fn into_diagnostic(self) -> Diagnostic {
        let location = self.line.zip(self.column).map(|(line, column)| Location { line, column });
        Diagnostic {
            help: self.help,
            location,
            ..Diagnostic::new(self.message).with_stack(self.stack)
        }
    }

    /// There is nowhere to report a failure to print.
    pub(crate) fn print(&self, json: bool) {
        if logger::is_json() {
            let line = self.line.map(|line| line.to_string());
            let stack = Some(self.stack.join("\n")).filter(|stack| !stack.is_empty());
            tracing::error!(
                stack = stack.as_deref(),
                help = self.help.as_deref(),
                line = line.as_deref(),
                "{}",
                self.message
            );
        } else {
            let _ = write!(std::io::stderr(), "{self}");
        }
        if json {
            let _ = writeln!(std::io::stdout(), "{:#}", serde_json::json!({ "error": self }));
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "error: {}", printable(&self.message))?;
        self.stack.iter().try_for_each(|frame| writeln!(f, "    at {}", printable(frame)))?;
        if let (Some(line), Some(column)) = (self.line, self.column) {
            write!(f, "  --> {}:{line}:{column}\n{}", self.file, self.excerpt)?;
        }
        self.help.iter().try_for_each(|help| writeln!(f, "  help: {}", printable(help)))
    }
}

fn excerpt(
    text: &str,
    Location { line, column }: Location,
    given: Option<&Excerpt>,
) -> Option<String> {
    let plain = |text: &str| printable(&text.replace('\t', " ")).to_string();
    let (before, after) = match given {
        Some(given) => (plain(&given.before), plain(&given.after)),
        None => {
            let shown = plain(&without_secrets(text, line.checked_sub(1)?)?);
            (
                shown.chars().take(column - 1).collect(),
                shown.chars().skip(column - 1).take(200).collect(),
            )
        }
    };
    let (gutter, indent) = (" ".repeat(line.to_string().len()), " ".repeat(before.width()));
    Some(format!("  {line} | {before}{after}\n  {gutter} | {indent}^\n"))
}

/// A line of the file, cut where a secret may begin. The file may not parse and its keys may be
/// misspelt, so this goes by the look of the text, and shows only values of harmless keys.
fn without_secrets(text: &str, index: usize) -> Option<String> {
    const HARMLESS: [&str; 22] = [
        "type",
        "name",
        "hostname",
        "host",
        "port",
        "username",
        "tables",
        "table",
        "exclude",
        "source-table",
        "sink-table",
        "component",
        "path",
        "parallelism",
        "mode",
        "column",
        "symbol",
        "size",
        "timeout",
        "dates",
        "projection",
        "filter",
    ];
    let lines: Vec<&str> = text.lines().take(index + 1).collect();
    let line = *lines.get(index)?;
    let key = line.trim_start_matches([' ', '\t', '-']);
    let key_length =
        key.find(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c)).unwrap_or(key.len());
    let (key, value) = key.split_at(key_length);
    let head = &line[..line.len() - value.len()];

    // Below `config:` every value may be a secret.
    let mut indent = head.len() - key.len();
    let in_config = lines[..index].iter().rev().any(|above| {
        let content = above.trim_start_matches([' ', '\t', '-']);
        let is_parent = !content.is_empty()
            && !content.starts_with('#')
            && above.len() - content.len() < indent;
        if is_parent {
            indent = above.len() - content.len();
        }
        is_parent && content.starts_with("config")
    });
    let Some(value) = value.strip_prefix(':') else {
        return Some(format!("{}...", &head[..head.len() - key.len()]));
    };
    let value = value.split(" #").next().unwrap_or_default().trim_end();
    let harmless = !in_config
        && !value.contains([':', '=', '@'])
        && HARMLESS.iter().any(|word| key.ends_with(word));
    let is_variable = value
        .trim()
        .trim_matches(['"', '\''])
        .strip_prefix("${")
        .is_some_and(|rest| rest.find('}') == Some(rest.len().wrapping_sub(1)));
    Some(if value.is_empty() || harmless || is_variable {
        format!("{head}:{value}")
    } else {
        format!("{head}: ...")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_error_is_retried_once_a_thread_has_panicked() {
        let consequence = anyhow::anyhow!("the channel is closed");
        note_panics();
        assert!(is_retryable(&consequence));
        assert!(std::thread::spawn(|| panic!("on purpose")).join().is_err());
        assert!(!is_retryable(&consequence));
    }
}
