//! Log lines on standard error, above the progress bars when there are any.

use std::io::Write;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use indicatif::{MultiProgress, ProgressDrawTarget};
use log::{Level, LevelFilter, Metadata, Record};

pub(crate) static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

static IS_JSON: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
}

struct Logger;

pub(crate) fn install(verbose: bool, format: Format) {
    if format == Format::Json {
        IS_JSON.store(true, Relaxed);
        BARS.set_draw_target(ProgressDrawTarget::hidden());
    }
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(if verbose { LevelFilter::Debug } else { LevelFilter::Info });
    }
}

pub(crate) fn is_json() -> bool {
    IS_JSON.load(Relaxed)
}

pub(crate) fn write(level: Level, message: &str, fields: &[(&str, &str)]) {
    let level = match level {
        Level::Error => "error",
        Level::Warn => "warning",
        Level::Info => "info",
        Level::Debug | Level::Trace => "debug",
    };
    let line = if is_json() {
        let time = format!("{:.3}", jiff::Timestamp::now());
        let own = [("time", &*time), ("level", level), ("message", message)];
        serde_json::Value::from_iter(own.iter().chain(fields).copied()).to_string()
    } else {
        let fields =
            String::from_iter(fields.iter().map(|(name, value)| format!(" {name}={value}")));
        printable(&format!("{level}: {message}{fields}"))
    };
    write_line(line);
}

/// A closed standard error is no reason to stop a job.
pub(crate) fn write_line(line: String) {
    let _ = BARS.suspend(|| std::io::stderr().write_all((line + "\n").as_bytes()));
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
        if self.enabled(record.metadata()) {
            write(record.level(), &record.args().to_string(), &[]);
        }
    }

    fn flush(&self) {}
}
