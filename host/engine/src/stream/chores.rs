//! What a run does now and then beside the log: it starts the backfills that users or gaps ask
//! for, and prunes the archive.

use std::time::Duration;

use anyhow::Result;
use millrace_model::Source;
use tokio::time::Instant;
use tracing::Instrument;

use crate::backfill::repairs::Repairs;
use crate::backfill::requests;
use crate::sink::requests::Requests;
use crate::sink::{SinkTask, archive, cutover_mark};

/// A sink that commits seldom, such as files in S3, is also asked seldom.
const LOOK_INTERVALS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(5)];
const EXPIRY_INTERVAL: Duration = Duration::from_secs(3600);

pub(super) struct Chores {
    look_interval: Duration,
    next_look: Instant,
    /// `None` if no archive has a retention.
    next_expiry: Option<Instant>,
    /// Each with the index of its sink.
    requests: Vec<(usize, Requests)>,
    /// One for each sink.
    repairs: Vec<Repairs>,
    /// At the last look, a table was waiting for a backfill or a repair.
    has_backfills: bool,
    /// A cut-over has asked the run to end.
    pub(super) is_cut_over: bool,
}

impl Chores {
    pub(super) fn new(tasks: &[SinkTask], is_bounded: bool) -> Self {
        let [shortest, longest] = LOOK_INTERVALS;
        let usual = tasks.iter().map(|task| task.scope.capabilities.commit_interval).min();
        let expires = tasks.iter().any(|task| task.scope.rule().archive_retention.is_some());
        Chores {
            look_interval: usual.unwrap_or_default().clamp(shortest, longest),
            next_look: Instant::now(),
            next_expiry: expires.then(Instant::now),
            requests: Vec::new(),
            repairs: tasks.iter().map(|_| Repairs::new(is_bounded)).collect(),
            has_backfills: false,
            is_cut_over: false,
        }
    }

    pub(super) fn are_waiting(&self) -> bool {
        !self.requests.is_empty()
            || self.has_backfills
            || self.is_cut_over
            || self.next_expiry.is_some_and(|time| Instant::now() >= time)
    }

    /// Reads the sinks' requests, unless it has just done so. Says whether any chore is waiting.
    pub(super) async fn look(&mut self, tasks: &mut [SinkTask]) -> Result<bool> {
        if self.requests.is_empty() && Instant::now() >= self.next_look {
            for (sink, task) in tasks.iter_mut().enumerate() {
                let _open = task.scope.job.metrics.waits.calls_to(task.party()).begin();
                self.is_cut_over |= cutover_mark::is_set(task).await?;
                let requests = Requests::read(task).await?;
                self.requests.extend((!requests.tables.is_empty()).then_some((sink, requests)));
                self.has_backfills |= task.checkpoint.needing_backfill().next().is_some()
                    || !self.repairs[sink].due(task).is_empty();
            }
            self.next_look = Instant::now() + self.look_interval;
        }
        Ok(self.are_waiting())
    }

    /// Comes between two commits.
    pub(super) async fn work(
        &mut self,
        tasks: &mut [SinkTask],
        source: &mut dyn Source,
    ) -> Result<()> {
        for (sink, requests) in std::mem::take(&mut self.requests) {
            let span = tasks[sink].span();
            requests::serve(&mut tasks[sink], requests, source).instrument(span).await?;
        }
        self.has_backfills = false;
        for (task, repairs) in tasks.iter_mut().zip(&mut self.repairs) {
            let span = task.span();
            repairs.begin(task, source).instrument(span).await?;
        }
        if let Some(time) = self.next_expiry.as_mut().filter(|time| Instant::now() >= **time) {
            *time = Instant::now() + EXPIRY_INTERVAL;
            for task in tasks {
                archive::expire(task).await?;
            }
        }
        Ok(())
    }
}
