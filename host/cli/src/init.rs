//! `millrace init`: asks for a source and a sink, and writes a pipeline file.

use std::cell::Cell;
use std::fmt::{self, Display};
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use millrace_model::{Diagnostic, Location, OptionKind, Patterns, Spec, ValueType};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::{connectors, report};

#[derive(Serialize)]
struct InitReport {
    file: PathBuf,
    /// Those that hold the passwords.
    variables: Vec<String>,
}

impl Display for InitReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let file = self.file.display();
        writeln!(f, "Wrote {file}. Next:")?;
        self.variables.iter().try_for_each(|name| writeln!(f, "  export {name}=..."))?;
        writeln!(f, "  millrace plan {file}\n  millrace run {file}")
    }
}

pub(crate) fn execute(file: &Path, json: bool) -> Result<ExitCode> {
    if file.exists() {
        let message = format!("{} exists already", file.display());
        return Err(Diagnostic::new(message).help("name another file").into());
    }
    let mut variables = Vec::new();
    eprintln!("The source, a MySQL server. Enter takes the answer in brackets.");
    let mut source = ask_keys(&connectors::source_specs()[0], "SOURCE", &mut variables)?;
    let tables = ask(r"tables, as in shop.orders, crm.\.*", "", |text| {
        let added = Patterns::default().add(text, Location::default(), &Cell::default());
        added.map(|()| text.to_owned()).map_err(|error| {
            [Some(error.message), error.help].into_iter().flatten().collect::<Vec<_>>().join("; ")
        })
    })?;
    source.insert("tables".into(), tables.into());

    eprintln!("The sink.");
    let sinks = connectors::sink_specs();
    let types = Vec::from_iter(sinks.iter().map(|spec| spec.name));
    let sink = ask_keys(&sinks[choose("type", &types, "parquet")?], "SINK", &mut variables)?;
    let mut routes = Vec::new();
    let is_at_source =
        ["type", "hostname", "port"].iter().all(|key| source.get(*key) == sink.get(*key));
    if is_at_source {
        eprintln!("That is the source's server, so the copies need a database of their own.");
        let database = ask("database", "copy", |text| {
            let is_plain = !text.is_empty()
                && text.chars().all(|character| character.is_alphanumeric() || character == '_');
            is_plain.then(|| text.to_owned()).ok_or("use letters, digits and `_`".into())
        })?;
        routes.push(json!({ "source-table": source["tables"], "sink-table": format!("{database}.<>"), "replace-symbol": "<>" }));
    }

    eprintln!("The job: `batch` brings the copy up to date on each run, `streaming` keeps it so,");
    eprintln!("and `snapshot` copies once and needs no binlog.");
    let modes = ["batch", "streaming", "snapshot"];
    let mut job = json!({ "parallelism": 2 });
    match modes[choose("mode", &modes, "batch")?] {
        "snapshot" => source.extend([("scan.startup.mode".into(), json!("snapshot"))]),
        mode => job["execution.runtime-mode"] = json!(mode.to_uppercase()),
    }
    let sections = json!({ "source": source, "route": routes, "sink": sink, "pipeline": job });
    let text = millrace_import::pipeline_text(&sections)?;
    let written = File::create_new(file).and_then(|mut opened| opened.write_all(text.as_bytes()));
    written.with_context(|| format!("cannot write {}", file.display()))?;
    report::print(&InitReport { file: file.into(), variables }, json)?;
    Ok(ExitCode::SUCCESS)
}

/// A secret is never asked for: the file gets a variable, whose name joins `variables`.
fn ask_keys(spec: &Spec, end: &str, variables: &mut Vec<String>) -> Result<Map<String, Value>> {
    let mut answers = Map::from_iter([("type".into(), spec.name.into())]);
    for &(key, usual) in &spec.questions {
        let value = match spec.option(key).map(|option| (option.kind, option.value_type)) {
            Some((OptionKind::Secret, _)) => {
                if choose(&format!("is there a {key}"), &["yes", "no"], "yes")? == 1 {
                    continue;
                }
                let variable = format!("{end}_{}", key.to_uppercase());
                variables.push(variable.clone());
                json!(format!("${{{variable}}}"))
            }
            Some((_, ValueType::Number { least, most })) => json!(ask(key, usual, |text| {
                let number = text.parse().ok().filter(|number| (least..=most).contains(number));
                number.ok_or_else(|| format!("write a number up to {most}"))
            })?),
            _ => json!(ask(key, usual, |text| Ok(text.to_owned()))?),
        };
        answers.insert(key.into(), value);
    }
    Ok(answers)
}

/// Gives the index of the choice, which may be cut short.
fn choose(question: &str, choices: &[&str], usual: &str) -> Result<usize> {
    ask(&format!("{question} ({})", choices.join(", ")), usual, |text| {
        let matching = Vec::from_iter(
            (0..choices.len()).filter(|&index| choices[index].starts_with(&text.to_lowercase())),
        );
        if let [only] = matching[..] { Ok(only) } else { Err("write one of those".into()) }
    })
}

/// On a terminal, asks until `read` takes the answer.
fn ask<T>(question: &str, usual: &str, read: impl Fn(&str) -> Result<T, String>) -> Result<T> {
    loop {
        eprint!(
            "  {question}{}: ",
            if usual.is_empty() { String::new() } else { format!(" [{usual}]") }
        );
        let (mut line, is_terminal) = (String::new(), io::stdin().is_terminal());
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
