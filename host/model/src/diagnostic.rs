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
    /// A guest's frames, innermost first, each like `guest.py:12 in parse`.
    pub stack: Box<[String]>,
    pub kind: ErrorKind,
}

/// A line of an expression, cut where the caret goes.
#[derive(Clone, Debug)]
pub struct Excerpt {
    pub before: String,
    pub after: String,
}

/// What has gone wrong, as far as that decides what happens next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The user must change something.
    Fatal,
    /// Trying again may help: a server is down, or a lock is taken.
    Retryable,
    /// Nobody has diagnosed it. Drivers and the operating system report a broken connection or a
    /// full disk so, and it is retried like those.
    Unexpected,
    /// DDL or another worker has changed what the job has just planned against. That is no fault,
    /// and the next plan is likely to hold.
    StalePlan,
    /// Nothing has been read or written for too long.
    Stalled,
    /// The job was told to stop.
    Interrupted,
    /// One row is at fault, and the others can go on without it.
    Row,
    /// A guest has failed on a batch, perhaps for one of its rows.
    Guest,
    /// A guest has run out of memory, and may manage fewer rows at a time.
    Memory,
    /// Another process holds the job's lease.
    Leased,
    /// Another process has taken the lease from this one.
    Fenced,
    /// A time has not come yet, or a step that must come first.
    Early,
}

impl ErrorKind {
    /// That of the outermost diagnosis in the error's chain.
    pub fn of(error: &anyhow::Error) -> ErrorKind {
        match error.downcast_ref::<Diagnostic>() {
            Some(diagnostic) => diagnostic.kind,
            None if error.is::<Unstorable>() => ErrorKind::Row,
            None => ErrorKind::Unexpected,
        }
    }
}

impl Diagnostic {
    pub fn new(message: impl Into<String>) -> Self {
        Diagnostic {
            message: message.into(),
            help: None,
            location: None,
            excerpt: None,
            stack: Box::default(),
            kind: ErrorKind::Fatal,
        }
    }

    pub fn help(self, help: impl Into<String>) -> Self {
        Diagnostic { help: Some(help.into()), ..self }
    }

    pub fn with_stack(self, stack: Vec<String>) -> Self {
        Diagnostic { stack: stack.into(), ..self }
    }

    /// Another process holds the job's lease in its sink.
    pub fn already_running(job: &str) -> Self {
        Diagnostic::new(format!("the job `{job}` is running already"))
            .help("wait for that run, or stop it; a different job needs another `pipeline.name`")
            .with_kind(ErrorKind::Leased)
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

    pub fn retryable(self) -> Self {
        self.with_kind(ErrorKind::Retryable)
    }

    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Diagnostic { kind, ..self }
    }

    pub fn damaged_progress(cause: Option<&dyn fmt::Display>) -> Self {
        let cause = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
        Diagnostic::new(format!("the job's stored progress is damaged{cause}"))
            .help("run with `--restart`")
    }

    pub fn altered_while_starting(table: &crate::TableId) -> Self {
        Diagnostic::new(format!("{table} was altered while the job started"))
            .help("run the job again")
            .with_kind(ErrorKind::StalePlan)
    }

    /// This run was taken for dead, and another has taken the job's lease.
    pub fn taken_over() -> Self {
        Diagnostic::new("another run has taken this job over")
            .help("leave it to that run")
            .with_kind(ErrorKind::Fenced)
    }

    pub fn interrupted() -> Self {
        Diagnostic::new("interrupted")
            .help("nothing is lost: run the job again")
            .with_kind(ErrorKind::Interrupted)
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
