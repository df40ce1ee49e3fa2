//! What all sinks of one run share. Nothing here knows a sink or a table's phase.

mod components;
pub(crate) mod cpu;
pub(crate) mod dead_letters;
mod fingerprint;
pub(crate) mod keys;
mod metrics;
pub(crate) mod mirror;
mod rejected_keys;
pub(crate) mod scanned;
mod sink_metrics;
pub(crate) mod spill;
mod stop;
mod text;
mod throttle;
mod waits;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;
use components::Components;
pub use components::{ComponentStore, ScriptLinker};
use dead_letters::{DeadLetters, Letter};
use fingerprint::Fingerprints;
pub(crate) use metrics::Counter;
pub use metrics::{BackfillProgress, ComponentCost, Count, Metrics, Stage};
use millrace_model::Diagnostic;
use millrace_plan::Pipeline;
use rejected_keys::RejectedKeys;
pub(crate) use sink_metrics::SinkMetrics;
pub use sink_metrics::SinkProgress;
pub(crate) use stop::unless_stopped_for;
pub use stop::{connector_pause, pause, unless_stopped};
pub(crate) use text::Text;
use throttle::Throttle;
pub use waits::{Party, Wait};

/// In seconds since 1970.
pub(crate) fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

pub(crate) struct JobContext {
    pub(crate) name: String,
    pub(crate) pipeline: Arc<Pipeline>,
    /// [`millrace_model::Source::location`].
    pub(crate) source_location: String,
    pub(crate) fingerprints: Fingerprints,
    pub(crate) components: Components,
    pub(crate) text: Text,
    pub(crate) throttle: Throttle,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) dead_letters: DeadLetters,
    pub(crate) rejected_keys: RejectedKeys,
    /// The job's own folder, which is made only if it is needed.
    pub(crate) folder: PathBuf,
}

impl JobContext {
    /// Loads the pipeline's components.
    pub(crate) fn new(
        pipeline: Arc<Pipeline>,
        name: &str,
        source_location: String,
        components: Arc<ComponentStore>,
        folder: PathBuf,
        metrics: Arc<Metrics>,
    ) -> Result<Self> {
        let stem = name.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "_");
        let usual_path = || folder.join(format!("{stem}.rejected.jsonl"));
        Ok(JobContext {
            name: name.into(),
            source_location,
            fingerprints: Fingerprints::new(name),
            components: Components::load(&pipeline, components, &metrics)?,
            text: Text::new(pipeline.unmapped_text),
            throttle: Throttle::new(pipeline.rate_limit),
            dead_letters: DeadLetters::new(
                pipeline.dead_letter_path.clone().unwrap_or_else(usual_path),
            ),
            rejected_keys: RejectedKeys::default(),
            pipeline,
            folder,
            metrics,
        })
    }

    /// Puts the job's name on log lines.
    pub(crate) fn span(&self) -> tracing::Span {
        tracing::info_span!("job", job = self.name)
    }

    /// Keeps refused rows of one table, for a sink that goes on without them.
    pub(crate) fn reject(
        &self,
        refused: impl IntoIterator<Item = (Letter, Diagnostic)>,
    ) -> Result<()> {
        let (mut lines, mut count, mut source) = (Vec::new(), 0, None);
        for (mut letter, why) in refused {
            letter.run.clone_from(&self.pipeline.run_overrides.run);
            (letter.reason, letter.stack) = (why.message, why.stack.into());
            serde_json::to_writer(&mut lines, &letter)?;
            lines.push(b'\n');
            self.rejected_keys.note_letter(&letter);
            (count, source) = (count + 1, Some(letter.source));
        }
        let Some(source) = source else { return Ok(()) };
        self.metrics.source(&source).reject(count);
        let path = self.dead_letters.path().display();
        self.metrics.warn([format!("rows of {source} are rejected, and kept in {path}")]);
        self.dead_letters.add_lines(&lines)
    }
}
