//! Log lines on standard error, above the progress bars when there are any.

use std::fmt::Debug;
use std::io::{IsTerminal, Write};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use indicatif::{MultiProgress, ProgressDrawTarget};
use millrace_model::{Confinement, PUBLIC_LOG};
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::{LookupSpan, Registry, Scope};

pub(crate) static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

static IS_JSON: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
}

pub(crate) fn install(verbose: bool, format: Format) {
    if format == Format::Json {
        IS_JSON.store(true, Relaxed);
        BARS.set_draw_target(ProgressDrawTarget::hidden());
    }
    // Libraries' logs could show what they were given.
    let level = if verbose { Level::DEBUG } else { Level::INFO };
    let only_ours = Targets::new().with_target("millrace", level);
    let _ =
        tracing::subscriber::set_global_default(Registry::default().with(only_ours).with(Lines));
}

pub(crate) fn is_json() -> bool {
    IS_JSON.load(Relaxed)
}

/// A closed standard error is no reason to stop a job.
pub(crate) fn write_line(line: String) {
    let write = || std::io::stderr().write_all((line + "\n").as_bytes());
    // `suspend` panics on a terminal that has been closed, which no longer counts as one.
    let _ = if std::io::stderr().is_terminal() { BARS.suspend(write) } else { write() };
}

/// Names and values come from the data, and must not steer the terminal or forge a line.
pub(crate) fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.into() })
        .collect()
}

/// The fields of a span or an event, as texts.
#[derive(Default)]
struct Fields(Map<String, Value>);

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

/// Writes each event in the documented form. As JSON it also has the fields of its spans, which name
/// the job, the sink and the table.
struct Lines;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Lines {
    fn on_new_span(&self, attributes: &Attributes, id: &Id, context: Context<S>) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        context
            .span(id)
            .iter()
            .for_each(|span| span.extensions_mut().insert(std::mem::take(&mut fields)));
    }

    fn on_event(&self, event: &Event, context: Context<S>) {
        let level = match *event.metadata().level() {
            Level::ERROR => "error",
            Level::WARN => "warning",
            Level::INFO => "info",
            _ => "debug",
        };
        let mut fields = Fields::default();
        event.record(&mut fields);
        let (message, mut fields) =
            (fields.0.shift_remove("message").unwrap_or_default(), fields.0);
        // A server shows only such lines to the role `read`.
        if event.metadata().target() == PUBLIC_LOG && Confinement::current().is_some() {
            fields.insert("audience".into(), "everyone".into());
        }
        if !is_json() {
            let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
            let fields = fields.iter().map(|(name, value)| format!(" {name}={}", text(value)));
            return write_line(printable(&format!(
                "{level}: {}{}",
                text(&message),
                String::from_iter(fields)
            )));
        }
        let time = format!("{:.3}", jiff::Timestamp::now());
        let mut line = Map::from_iter([
            ("time".into(), time.into()),
            ("level".into(), level.into()),
            ("message".into(), message),
        ]);
        for span in context.event_scope(event).into_iter().flat_map(Scope::from_root) {
            line.extend(
                span.extensions().get::<Fields>().into_iter().flat_map(|fields| fields.0.clone()),
            );
        }
        line.extend(fields);
        write_line(Value::Object(line).to_string());
    }
}
