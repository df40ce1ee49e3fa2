//! `backfill` and `retry`: they ask the running job, and do the work themselves if none runs.

use std::fmt::{self, Display};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use millrace_engine::{Asked, BackfillRequest, Job, Purpose, Request, VerifyMode, pause};
use millrace_model::ErrorKind;
use millrace_plan::Pipeline;
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use crate::commands::{DIFFERS, Invocation};
use crate::logger::printable;
use crate::{LISTED_ROWS, progress, report};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A job that is running and idle takes a request up within this time.
const USUAL_ANSWER: Duration = Duration::from_secs(3);

#[derive(Serialize)]
pub(crate) struct BackfillReport {
    tables: Vec<String>,
    /// Otherwise the running job has been asked, and has yet to finish.
    is_done: bool,
    /// Those of the tables that have rows in the dead-letter file afterwards.
    rejected: Vec<String>,
    warnings: Vec<String>,
}

impl Invocation<'_> {
    pub(crate) async fn backfill(
        &self,
        pipeline: &Arc<Pipeline>,
        mut request: BackfillRequest,
        waits: bool,
        stop: &CancellationToken,
    ) -> Result<BackfillReport> {
        request.post().await?;
        let mut is_running = false;
        let is_done = loop {
            let following = follow(&mut request, is_running, waits, stop);
            if let Some(asked) = progress::show_backfills(&self.metrics, following).await? {
                break asked == Asked::Done;
            }
            let run = async |job: Job| job.bounded().run(stop).await;
            match self.run_with_restarts(pipeline, Request::default(), stop, run).await {
                // The job is running after all.
                Err(error) if ErrorKind::of(&error) == ErrorKind::Leased => is_running = true,
                outcome => break outcome.map(|_| true)?,
            }
        };
        let rejected = if is_done { request.rejected_tables()? } else { Default::default() };
        let [tables, rejected] = [request.tables(), rejected]
            .map(|tables| tables.iter().map(ToString::to_string).collect());
        Ok(BackfillReport { tables, is_done, rejected, warnings: self.metrics.warnings() })
    }

    pub(crate) async fn retry(
        &mut self,
        pipeline: &Arc<Pipeline>,
        stop: &CancellationToken,
    ) -> Result<ExitCode> {
        let request = Request { purpose: Purpose::Retry, ..Request::default() };
        let mut job = self.plan(pipeline, &request, stop).await?;
        let mut is_running = job.seems_to_run();
        if (job.refuses_second_run() || !is_running) && !job.retries_by_backfill()? {
            job = match self.verify(job, VerifyMode::Retry, LISTED_ROWS, stop).await {
                Err(error) if ErrorKind::of(&error) == ErrorKind::Leased => {
                    is_running = true;
                    self.plan(pipeline, &request, stop).await?
                }
                report => return Ok(report?.exit_status(false)),
            };
        }
        let report = self
            .backfill(pipeline, BackfillRequest::for_retry(job, is_running)?, true, stop)
            .await?;
        report::print(&report, self.arguments.json)?;
        Ok(if report.rejected.is_empty() { ExitCode::SUCCESS } else { DIFFERS.into() })
    }
}

/// Watches the sinks for as long as the user wants to wait. `None` once it looks as if no job runs.
/// `is_running` says that one has just been found to hold its lease.
async fn follow(
    request: &mut BackfillRequest,
    is_running: bool,
    waits: bool,
    stop: &CancellationToken,
) -> Result<Option<Asked>> {
    let started = Instant::now();
    loop {
        let (asked, job) = (request.refresh().await?, request.job());
        let is_overdue = asked == Asked::Waiting && started.elapsed() > USUAL_ANSWER;
        let is_in_doubt = match is_running {
            true => waits && is_overdue && !job.seems_to_run(),
            false => !job.seems_to_run() || is_overdue && job.refuses_second_run(),
        };
        let has_lapsed =
            asked == Asked::Backfilling && !job.seems_to_run() && started.elapsed() > USUAL_ANSWER;
        if asked != Asked::Done && (is_in_doubt || has_lapsed) {
            return Ok(None);
        }
        if asked == Asked::Done
            || !waits && (asked == Asked::Backfilling || is_running || is_overdue)
        {
            return Ok(Some(asked));
        }
        pause(stop, POLL_INTERVAL.max(started.elapsed() / 50).min(USUAL_ANSWER)).await?;
    }
}

impl Display for BackfillReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tables = match &self.tables[..] {
            [] => return writeln!(f, "There is no table to backfill."),
            [table] => printable(table),
            tables => format!("{} tables", tables.len()),
        };
        if !self.is_done {
            return writeln!(
                f,
                "Asked the running job to backfill {tables}. `millrace status` shows how far it is."
            );
        }
        writeln!(f, "Backfilled {tables}.")?;
        self.rejected
            .iter()
            .try_for_each(|table| writeln!(f, "{} has rejected rows.", printable(table)))
    }
}
