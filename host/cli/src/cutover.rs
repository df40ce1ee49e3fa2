//! `cutover`: waits for a quiet source, verifies, stops the job, and makes its targets an application's.

use std::fmt::{self, Display};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use millrace_engine::{
    CutoverStage, Handed, Job, Purpose, Request, VerifyMode, pause, unless_stopped,
};
use millrace_model::{Diagnostic, ErrorKind, parse_duration};
use millrace_plan::Pipeline;
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use crate::LISTED_ROWS;
use crate::commands::{FAILED, Invocation};
use crate::logger::printable;
use crate::report;
use crate::verification::VerifyReport;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Args, Clone)]
pub(crate) struct Options {
    /// Print the statements and what would be left out, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// How long the source's tables must go without a write
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = duration)]
    quiet_for: Duration,
    /// How long to wait for that, and for the job
    #[arg(long, value_name = "TIME", default_value = "10min", value_parser = duration)]
    timeout: Duration,
    /// Go on without the views, routines, triggers and events that the source's user may not read
    #[arg(long)]
    skip_unreadable: bool,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    parse_duration(text).ok_or("write a time such as `500ms`, `30s` or `5min`")
}

#[derive(Serialize)]
struct CutoverReport {
    is_dry_run: bool,
    sinks: Vec<Handed>,
}

struct Cutover<'a> {
    invocation: &'a Invocation<'a>,
    pipeline: &'a Arc<Pipeline>,
    options: &'a Options,
    stop: &'a CancellationToken,
}

pub(crate) async fn execute(
    invocation: &Invocation<'_>,
    pipeline: &Arc<Pipeline>,
    options: &Options,
    stop: &CancellationToken,
) -> Result<ExitCode> {
    let cutover = Cutover { invocation, pipeline, options, stop };
    let mut job = cutover.plan().await?;
    let (sinks, mut definitions) =
        (job.cutover_sinks()?, job.definitions(options.skip_unreadable).await?);
    let is_first = !options.dry_run && job.cutover_stage() != Some(CutoverStage::HandedOver);
    if is_first {
        if job.cutover_stage().is_some() {
            job.mark_cutover(None).await?;
        }
        job = cutover.await_quiet().await?;
        let verification = cutover.verify(&sinks).await?;
        if verification.exit_status(true) != ExitCode::SUCCESS {
            tracing::warn!(
                "nothing is cut over, since the targets are not known to equal the source"
            );
            return report::print(&verification, invocation.arguments.json)
                .map(|()| verification.exit_status(true));
        }
        job.mark_cutover(Some(CutoverStage::Stopping)).await?;
        let stopped = cutover.await_stop(&mut job).await;
        job.mark_cutover(stopped.is_ok().then_some(CutoverStage::HandedOver)).await?;
        stopped?;
        // Counters may have moved until the source went quiet.
        definitions = job.definitions(options.skip_unreadable).await?;
    }
    if !options.dry_run {
        invocation.metrics.note_work();
    }
    let report = CutoverReport {
        is_dry_run: options.dry_run,
        sinks: unless_stopped(stop, job.hand_over(&definitions, options.dry_run)).await?,
    };
    if is_first && let Some(table) = job.unsettled_table().await? {
        return Err(Diagnostic::new(format!("{table} has been written to in the source during the cut-over, and the targets lack that"))
            .help("stop whatever writes there; then drop the targets, run the job, and cut over again")
            .into());
    }
    report::print(&report, invocation.arguments.json)?;
    Ok(if report.sinks.iter().all(|sink| sink.additions.failed.is_empty()) {
        ExitCode::SUCCESS
    } else {
        FAILED.into()
    })
}

impl Cutover<'_> {
    async fn plan(&self) -> Result<Job> {
        self.invocation
            .plan(
                self.pipeline,
                &Request { purpose: Purpose::Inspect, ..Request::default() },
                self.stop,
            )
            .await
    }

    /// Gives the job as it was when the source went quiet. Runs it if no other process does.
    async fn await_quiet(&self) -> Result<Job> {
        let (started, mut last_table) = (Instant::now(), None);
        loop {
            let mut job = self.plan().await?;
            let mut unsettled = unless_stopped(self.stop, job.unsettled_table()).await?;
            if unsettled.is_none() {
                pause(self.stop, self.options.quiet_for).await?;
                unsettled = unless_stopped(self.stop, job.unsettled_table()).await?;
            }
            let Some(table) = unsettled else { return Ok(job) };
            if started.elapsed() > self.options.timeout {
                return Err(Diagnostic::new(format!("the job has not caught up with a quiet source in time: {table} still has changes"))
                    .help("stop the application's writes first, or raise `--timeout`")
                    .into());
            }
            if last_table.replace(table.clone()).as_ref() != Some(&table) {
                tracing::info!(
                    "waiting for the job to catch up with {table}, and for that to go quiet"
                );
            }
            if !job.seems_to_run() || job.refuses_second_run() {
                let run = async |job: Job| job.bounded().run(self.stop).await;
                match self
                    .invocation
                    .run_with_restarts(self.pipeline, Request::default(), self.stop, run)
                    .await
                {
                    Err(error) if ErrorKind::of(&error) != ErrorKind::Leased => return Err(error),
                    _ => {}
                }
            }
            pause(self.stop, POLL_INTERVAL).await?;
        }
    }

    async fn verify(&self, sinks: &[String]) -> Result<VerifyReport> {
        let job = self.plan().await?;
        let mut verdicts =
            self.invocation.verdicts(job, VerifyMode::Compare, LISTED_ROWS, self.stop).await?;
        verdicts.retain(|verdict| sinks.contains(&verdict.sink));
        Ok(VerifyReport::new(verdicts, self.invocation.metrics.warnings()))
    }

    /// Fails if the source has changed since `quiet` was planned, since that has not been verified.
    async fn await_stop(&self, quiet: &mut Job) -> Result<()> {
        let (started, again) =
            (Instant::now(), "nothing is cut over; start the job again if it has ended");
        while !self.plan().await?.has_stopped().await? {
            if started.elapsed() > self.options.timeout {
                return Err(Diagnostic::new("the running job has not ended in time")
                    .help(again)
                    .into());
            }
            pause(self.stop, POLL_INTERVAL).await?;
        }
        match quiet.unsettled_table().await? {
            Some(table) => Err(Diagnostic::new(format!(
                "{table} has been written to in the source since it went quiet"
            ))
            .help(again)
            .into()),
            None => Ok(()),
        }
    }
}

/// A dry run's text is a script for the target's own client.
impl Display for CutoverReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = if self.is_dry_run { "-- " } else { "" };
        for Handed { sink, additions } in &self.sinks {
            let state = match additions.statements.len() {
                0 if additions.failed.is_empty() => "needs nothing more".into(),
                _ if self.is_dry_run => "would get:".into(),
                _ if !additions.failed.is_empty() => {
                    "lacks what it has refused. Mend that, and run this again".into()
                }
                count => format!("is ready for the application, after {count} statements"),
            };
            writeln!(
                f,
                "{mark}The sink `{}` {state}{}",
                printable(sink),
                if state.ends_with(':') { "" } else { "." }
            )?;
            additions
                .statements
                .iter()
                .filter(|_| self.is_dry_run)
                .try_for_each(|statement| writeln!(f, "{statement}"))?;
            for (verb, omissions) in
                [("left out", &additions.left_out), ("refused", &additions.failed)]
            {
                for omission in omissions {
                    writeln!(
                        f,
                        "{mark}  {verb} {}: {}",
                        printable(&omission.what),
                        printable(&omission.reason)
                    )?;
                }
            }
        }
        Ok(())
    }
}
