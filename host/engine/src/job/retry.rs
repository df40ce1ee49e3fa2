//! The one place that decides whether a failed job starts again.
//!
//! Nothing below retries a statement. The whole job is planned again from what its sinks have
//! committed, so that recovery from a lost connection is the same as recovery from a crash.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use millrace_model::ErrorKind;
use millrace_plan::{Pipeline, Startup};
use tokio_util::sync::CancellationToken;

use super::Job;
use super::request::{Request, Role};
use crate::runtime::{Metrics, Stage, pause};

/// How often in a row a stale plan is made again without a pause or a warning.
const MOST_REPLANS: u32 = 20;

static HAS_PANICKED: AtomicBool = AtomicBool::new(false);

/// For the process's panic hook. A panic reaches other tasks as a closed channel, which would pass
/// for a lost connection.
pub fn note_panic() {
    HAS_PANICKED.store(true, Ordering::SeqCst);
}

pub fn has_panicked() -> bool {
    HAS_PANICKED.load(Ordering::SeqCst)
}

pub fn is_retryable(error: &anyhow::Error) -> bool {
    use ErrorKind::*;
    match ErrorKind::of(error) {
        Retryable | Unexpected | StalePlan | Stalled => !has_panicked(),
        Fatal | Interrupted | Row | Guest | Memory | Leased | Fenced | Early => false,
    }
}

/// For a command beside a running job, which may alter a target between two of the plan's looks.
pub async fn replan_while_stale(plan: impl AsyncFn() -> Result<Job>) -> Result<Job> {
    for _ in 0..MOST_REPLANS {
        match plan().await {
            Err(error) if ErrorKind::of(&error) == ErrorKind::StalePlan => {
                tracing::debug!("{error:#}; planning again");
            }
            planned => return planned,
        }
    }
    plan().await
}

/// Counts one job's failures since its last commit.
pub struct Restarts<'a> {
    /// Without a checkpoint, a job that has begun to write cannot start again.
    has_checkpoint: bool,
    most_failures: u32,
    failures: u32,
    replans: u32,
    stop: &'a CancellationToken,
}

impl<'a> Restarts<'a> {
    pub fn new(pipeline: &Pipeline, role: Role, stop: &'a CancellationToken) -> Self {
        let has_checkpoint = pipeline.startup != Startup::Snapshot || role != Role::Whole;
        let most_failures = if has_checkpoint { pipeline.restart_attempts } else { 0 };
        Restarts { has_checkpoint, most_failures, failures: 0, replans: 0, stop }
    }

    /// Plans the job and hands it to `work`, again after each fault that may pass. A first plan that
    /// fails is not retried, so that a mistyped host is reported at once.
    pub async fn run<T>(
        mut self,
        mut request: Request,
        metrics: &Metrics,
        plan: impl AsyncFn(&Request) -> Result<Job>,
        work: impl AsyncFn(Job) -> Result<T>,
    ) -> Result<T> {
        let mut planned = match plan(&request).await {
            Err(error)
                if ErrorKind::of(&error) != ErrorKind::StalePlan && !request.is_after_reload =>
            {
                return Err(error);
            }
            planned => planned,
        };
        loop {
            let error = match planned {
                Err(error) => error,
                Ok(job) => match work(job).await {
                    Ok(outcome) => return Ok(outcome),
                    Err(error) => {
                        self.note_failed_run(&error, metrics.stage(), &mut request);
                        error
                    }
                },
            };
            let may_replan =
                self.replans < MOST_REPLANS && (self.has_checkpoint || !metrics.has_begun_work());
            if ErrorKind::of(&error) == ErrorKind::StalePlan && may_replan {
                tracing::debug!("{error:#}; planning again");
                self.replans += 1;
            } else {
                if self.may_retry(&error) {
                    metrics.note_restart();
                }
                self.wait_after(error).await?;
            }
            planned = plan(&request).await;
        }
    }

    fn note_failed_run(&mut self, error: &anyhow::Error, stage: Stage, request: &mut Request) {
        request.is_after_stall = ErrorKind::of(error) == ErrorKind::Stalled;
        // The sinks have committed what these asked for, and it must not happen twice.
        if stage >= Stage::Begun {
            (request.from, request.restart) = (None, false);
            request.resnapshot.clear();
        }
        if stage == Stage::Committed {
            (self.failures, self.replans) = (0, 0);
        }
    }

    fn may_retry(&self, error: &anyhow::Error) -> bool {
        is_retryable(error) && self.failures < self.most_failures
    }

    /// Waits before another attempt, or gives the error back if there is to be none.
    pub async fn wait_after(&mut self, error: anyhow::Error) -> Result<()> {
        if !self.may_retry(&error) {
            return Err(error);
        }
        let delay = Duration::from_millis(500 << self.failures.min(6));
        tracing::warn!("{error:#}; starting again in {delay:?}");
        self.failures += 1;
        Ok(pause(self.stop, delay).await?)
    }
}
