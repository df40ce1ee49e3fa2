//! Errors that say what is wrong, where, and how to fix it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::TableId;

/// A place in the pipeline file. Both numbers start at 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    pub line: usize,
    pub column: usize,
}

#[derive(Clone, Debug)]
pub struct Diagnostic {
    pub message: String,
    pub help: Option<String>,
    pub location: Option<Location>,
    /// Shown in place of the file's line.
    pub excerpt: Option<Box<Excerpt>>,
    pub cause: Cause,
}

/// A line of an expression, cut where the caret goes.
#[derive(Clone, Debug)]
pub struct Excerpt {
    pub before: String,
    pub after: String,
}

/// What a caller may do about an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Lasting,
    /// Trying again may help.
    Transient,
    /// One row is at fault, and the others can go on without it.
    Row,
    /// A guest has run out of memory, and may manage fewer rows at a time.
    Memory,
    /// Another process has claimed the job.
    Claimed,
    /// Another process has taken the job from this one.
    Superseded,
    /// A time has not come yet, or a step that must come first.
    Early,
}

impl Diagnostic {
    pub fn new(message: impl Into<String>) -> Self {
        Diagnostic {
            message: message.into(),
            help: None,
            location: None,
            excerpt: None,
            cause: Cause::Lasting,
        }
    }

    pub fn help(self, help: impl Into<String>) -> Self {
        Diagnostic { help: Some(help.into()), ..self }
    }

    /// Another process has claimed the job in its sink.
    pub fn already_running(job: &str) -> Self {
        Diagnostic::new(format!("the job `{job}` is running already"))
            .help("wait for that run, or stop it; a different job needs another `pipeline.name`")
            .because(Cause::Claimed)
    }

    /// Refuses stored data whose format is newer than `known`.
    pub fn check_format(what: &str, version: Option<u64>, known: u64) -> Result<(), Self> {
        let Some(version) = version.filter(|version| *version > known) else { return Ok(()) };
        let message = format!("{what} has format {version}, and this Millrace reads up to {known}");
        Err(Diagnostic::new(message).help("upgrade Millrace"))
    }

    /// The advice for a table that the log alone can no longer keep right.
    pub fn resnapshot(table: &TableId) -> String {
        format!("run once with `--resnapshot {table}` to copy that table again")
    }

    pub fn transient(self) -> Self {
        self.because(Cause::Transient)
    }

    pub fn because(self, cause: Cause) -> Self {
        Diagnostic { cause, ..self }
    }

    /// This run was taken for dead, and another has claimed the job.
    pub fn taken_over() -> Self {
        Diagnostic::new("another run has taken this job over")
            .help("leave it to that run")
            .because(Cause::Superseded)
    }

    /// `None` for an error that is no diagnostic.
    pub fn cause_of(error: &anyhow::Error) -> Option<Cause> {
        error.downcast_ref::<Diagnostic>().map(|own| own.cause)
    }

    pub fn at(self, location: Location) -> Self {
        Diagnostic { location: Some(location), ..self }
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Diagnostic {}

/// A value of a batch that cannot go on exactly. The engine adds its table, value and key.
#[derive(Debug)]
pub struct Unstorable {
    /// `None` when the row as a whole is at fault.
    pub column: Option<usize>,
    /// `None` if the sink does not say which.
    pub row: Option<usize>,
    /// Completes "db.t.c holds 'x' (id = 1), which ...".
    pub reason: String,
    pub help: String,
}

impl Unstorable {
    pub fn new(
        column: usize,
        row: usize,
        reason: impl Into<String>,
        help: impl Into<String>,
    ) -> Self {
        Unstorable {
            column: Some(column),
            row: Some(row),
            reason: reason.into(),
            help: help.into(),
        }
    }
}

impl fmt::Display for Unstorable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a value which {}", self.reason)
    }
}

impl std::error::Error for Unstorable {}

/// Up to `count` of `candidates`, those most like `word` first.
pub fn nearest<T: AsRef<str>>(
    word: &str,
    candidates: impl IntoIterator<Item = T>,
    count: usize,
) -> Vec<T> {
    let word = word.to_lowercase();
    let likeness = |candidate: &str| {
        let candidate = candidate.to_lowercase();
        strsim::jaro_winkler(&word, &candidate)
            + strsim::normalized_damerau_levenshtein(&word, &candidate)
    };
    let mut scored: Vec<_> = candidates.into_iter().map(|c| (likeness(c.as_ref()), c)).collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0));
    scored.into_iter().take(count).map(|(_, candidate)| candidate).collect()
}
