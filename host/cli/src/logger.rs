//! Log lines on standard error, above the progress bars when there are any.

use std::io::Write;
use std::sync::LazyLock;

use indicatif::MultiProgress;
use log::{Level, LevelFilter, Metadata, Record};

pub(crate) static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

struct Logger;

pub(crate) fn install(verbose: bool) {
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(if verbose { LevelFilter::Debug } else { LevelFilter::Info });
    }
}

/// Names and values come from the data, and must not steer the terminal or forge a line.
pub(crate) fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.into() })
        .collect()
}

impl log::Log for Logger {
    /// Libraries' logs could show what they were given.
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("millrace")
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let level = match record.level() {
            Level::Error => "error",
            Level::Warn => "warning",
            Level::Info => "info",
            Level::Debug | Level::Trace => "debug",
        };
        // A closed standard error is no reason to stop a job.
        let _ = BARS.suspend(|| {
            writeln!(std::io::stderr(), "{level}: {}", printable(&record.args().to_string()))
        });
    }

    fn flush(&self) {}
}
