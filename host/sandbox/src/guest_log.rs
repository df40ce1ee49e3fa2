//! What a guest says: made safe to print, and rationed.

use std::fmt::Display;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use millrace_model::{Diagnostic, TableId};
use tracing::Level;

use crate::Settings;

const MAX_MESSAGE_CHARS: usize = 1000;
/// How much of a message is searched for secrets, and of an unfinished line is kept.
const MAX_MESSAGE_BYTES: usize = 64 << 10;
const MAX_FRAMES: usize = 40;
/// What begins each frame of the stack that may end a message.
const FRAME: &str = "\n    at ";
const PERIOD: Duration = Duration::from_secs(60);

/// The lines that a rule's instances have logged, and since when.
#[derive(Default)]
pub(crate) struct Allowance(Option<(Instant, u32)>);

pub(crate) struct GuestLog {
    pub(crate) settings: Arc<Settings>,
    /// Such as ` on shop.orders`.
    place: String,
    /// What it has printed since its last line, to standard output and to standard error.
    unfinished: [Vec<u8>; 2],
}

impl GuestLog {
    pub(crate) fn new(settings: &Arc<Settings>, table: Option<&TableId>) -> Self {
        let place = table.map(|table| format!(" on {table}")).unwrap_or_default();
        GuestLog { settings: settings.clone(), place, unfinished: Default::default() }
    }

    pub(crate) fn failure(&self, reason: impl Display) -> Diagnostic {
        Diagnostic::new(format!("component {} failed{}: {reason}", self.settings.name, self.place))
    }

    pub(crate) fn log(&self, level: Level, message: &str) {
        if level > tracing::level_filters::LevelFilter::current() {
            return;
        }
        let Settings { name, limits, log, .. } = &*self.settings;
        let mut allowance = log.lock().unwrap_or_else(PoisonError::into_inner);
        allowance.0.take_if(|(since, _)| since.elapsed() >= PERIOD);
        let (_, lines) = allowance.0.get_or_insert_with(|| (Instant::now(), 0));
        if *lines < limits.log_lines {
            *lines += 1;
            let last = if *lines == limits.log_lines {
                " (this minute's further lines are left out)"
            } else {
                ""
            };
            let line = format!("{name}{}: {}{last}", self.place, self.clean(message));
            match level {
                Level::ERROR => tracing::error!("{line}"),
                Level::WARN => tracing::warn!("{line}"),
                Level::INFO => tracing::info!("{line}"),
                _ => tracing::debug!("{line}"),
            }
        }
    }

    pub(crate) fn print(&mut self, is_error: bool, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            let line = &mut self.unfinished[usize::from(is_error)];
            line.extend(piece.iter().take(MAX_MESSAGE_BYTES - line.len()));
            if piece.ends_with(b"\n") {
                self.end_line(is_error);
            }
        }
    }

    pub(crate) fn end_line(&mut self, is_error: bool) {
        let line = std::mem::take(&mut self.unfinished[usize::from(is_error)]);
        if !line.trim_ascii().is_empty() {
            self.log(
                if is_error { Level::WARN } else { Level::INFO },
                &String::from_utf8_lossy(line.trim_ascii_end()),
            );
        }
    }

    /// A guest's words as one line of bounded length, without secrets.
    pub(crate) fn clean(&self, message: &str) -> String {
        one_line(&self.without_secrets(message))
    }

    /// As [`GuestLog::clean`], and apart from them the frames that they end in.
    pub(crate) fn clean_with_stack(&self, message: &str) -> (String, Vec<String>) {
        let message = self.without_secrets(message);
        if !message.contains('\n') {
            return (one_line(&message), Vec::new());
        }
        let mut parts = message.split(FRAME).map(one_line);
        (parts.next().unwrap_or_default(), parts.take(MAX_FRAMES).collect())
    }

    pub(crate) fn clean_stack<'a>(&self, frames: impl Iterator<Item = &'a str>) -> Vec<String> {
        frames.take(MAX_FRAMES).map(|frame| self.clean(frame)).collect()
    }

    fn without_secrets(&self, message: &str) -> String {
        let mut secrets: Vec<_> =
            self.settings.secrets.iter().filter(|(_, value)| !value.is_empty()).collect();
        secrets.sort_by_key(|(_, value)| std::cmp::Reverse(value.len()));
        let mut message = message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned();
        for (name, value) in secrets {
            let quoted = format!("{value:?}");
            let forms = [value.as_str(), &quoted[1..quoted.len() - 1]];
            for form in &forms[..if forms[0] == forms[1] { 1 } else { 2 }] {
                message = message.replace(form, &format!("${{{name}}}"));
                message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
            }
        }
        message
    }
}

fn one_line(text: &str) -> String {
    if text.len() <= MAX_MESSAGE_CHARS && text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return text.into();
    }
    text.chars().take(MAX_MESSAGE_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
