//! Prints an error with its line of the pipeline file and its advice.

use std::fmt;
use std::io::Write;
use std::path::Path;

use millrace_engine::Interrupted;
use millrace_model::{Cause, Diagnostic, Excerpt, Location};
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use crate::logger::{self, printable};
use crate::watchdog::Stalled;

#[derive(Serialize)]
pub(crate) struct Failure {
    message: String,
    help: Option<String>,
    file: String,
    line: Option<usize>,
    column: Option<usize>,
    exit_status: u8,
    /// Trying again later may help.
    may_pass: bool,
    #[serde(skip)]
    excerpt: String,
}

/// Whatever has been diagnosed will not mend itself, unless it says so.
pub(crate) fn may_pass(error: &anyhow::Error) -> bool {
    !error.is::<Interrupted>()
        && error.downcast_ref::<Diagnostic>().is_none_or(|known| known.cause == Cause::Transient)
}

impl Failure {
    pub(crate) fn new(error: &anyhow::Error, file: &Path, text: &str, exit_status: u8) -> Self {
        let diagnostic = error.downcast_ref::<Diagnostic>();
        let location = diagnostic.and_then(|diagnostic| diagnostic.location);
        let resume = error.is::<Interrupted>().then(|| "nothing is lost: run the job again".into());
        let resume = resume.or_else(|| error.is::<Stalled>().then(|| Stalled::HELP.into()));
        // Wrappers often repeat their cause's words.
        let mut causes: Vec<String> = error.chain().map(ToString::to_string).collect();
        causes.dedup_by(|cause, wrapper| wrapper.contains(cause.as_str()));
        Failure {
            message: causes.join(": "),
            help: diagnostic.and_then(|diagnostic| diagnostic.help.clone()).or(resume),
            file: file.display().to_string(),
            line: location.map(|location| location.line),
            column: location.map(|location| location.column),
            exit_status,
            may_pass: may_pass(error) || diagnostic.is_some_and(|own| own.cause == Cause::Claimed),
            excerpt: location
                .and_then(|location| excerpt(text, location, diagnostic?.excerpt.as_deref()))
                .unwrap_or_default(),
        }
    }

    /// There is nowhere to report a failure to print.
    pub(crate) fn print(&self, json: bool) {
        if logger::is_json() {
            let line = self.line.map(|line| line.to_string());
            let fields = [("help", &self.help), ("line", &line)];
            let fields = fields.into_iter().filter_map(|(name, own)| Some((name, own.as_deref()?)));
            logger::write(log::Level::Error, &self.message, &Vec::from_iter(fields));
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
        if let (Some(line), Some(column)) = (self.line, self.column) {
            write!(f, "  --> {}:{line}:{column}\n{}", self.file, self.excerpt)?;
        }
        self.help.iter().try_for_each(|help| writeln!(f, "  help: {}", printable(help)))
    }
}

fn excerpt(
    text: &str,
    Location { line, column }: Location,
    own: Option<&Excerpt>,
) -> Option<String> {
    let plain = |text: &str| printable(&text.replace('\t', " ")).to_string();
    let (before, after) = match own {
        Some(own) => (plain(&own.before), plain(&own.after)),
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
