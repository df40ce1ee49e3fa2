//! The flags of `run`, and starting a job again after a fault.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use millrace_engine::{Interrupted, Job, Overtaken, Request, Role, Stage};
use millrace_model::{Diagnostic, Place, Worker};
use millrace_plan::{Pipeline, Startup};
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use crate::commands::Invocation;
use crate::watchdog::{Stalled, watch};
use crate::{errors, progress};

/// How often a run whose plan is overtaken plans again without a pause.
const QUICK_ATTEMPTS: u32 = 20;

#[derive(Args, Clone)]
pub(crate) struct RunOptions {
    /// Read the binlog from here: binlog.000003:157, a GTID set or an RFC 3339 time
    #[arg(long, value_name = "POS")]
    from: Option<Place>,
    /// End here, between two transactions
    #[arg(long, value_name = "POS")]
    to: Option<Place>,
    #[command(flatten)]
    overrides: Overrides,
    /// Be worker I of N, counting from 0, and take that share of the tables
    #[arg(long, value_name = "I/N")]
    worker: Option<Worker>,
    #[command(flatten)]
    pub(crate) watch: Watch,
}

/// What a run may do against its stored progress, here or on a server.
#[derive(Args, Clone, Serialize)]
pub(crate) struct Overrides {
    /// Allow a --from that leaves a gap, or a --to before the committed position
    #[arg(long)]
    force: bool,
    /// Forget the job's progress, and start as on the first run
    #[arg(long)]
    restart: bool,
    /// Remove this source table's rows from its targets, and copy it again as it is now
    #[arg(long, value_name = "DB.TABLE")]
    resnapshot: Vec<String>,
    /// Go on although components or expressions have changed, and deletes may miss old rows
    #[arg(long)]
    accept_changes: bool,
}

#[derive(Args, Clone)]
pub(crate) struct Watch {
    /// Serve Prometheus metrics, /healthz and /readyz here, as in 127.0.0.1:9464
    #[arg(long, value_name = "ADDRESS")]
    metrics_addr: Option<SocketAddr>,
}

impl RunOptions {
    pub(crate) fn request(&self, pipeline: &Pipeline) -> Result<Request, Diagnostic> {
        let RunOptions { from, to, overrides, worker, .. } = self.clone();
        let Overrides { force, restart, resnapshot, accept_changes } = overrides;
        if pipeline.startup == Startup::Snapshot {
            if from.is_some() || to.is_some() || !resnapshot.is_empty() {
                let message = "a `snapshot` job does not read the binlog, so it takes no `--from`, `--to` or `--resnapshot`";
                return Err(Diagnostic::new(message).help("set `scan.startup.mode: initial`"));
            }
            if worker.is_some_and(|own| own.count > 1) {
                return Err(Diagnostic::new(
                    "workers would each copy a `snapshot` job's tables as of another moment",
                )
                .help("use `millrace split`, or set `scan.startup.mode: initial`"));
            }
        }
        let worker = worker.unwrap_or_default();
        Ok(Request {
            from,
            to,
            force,
            restart,
            resnapshot,
            accept_changes,
            worker,
            ..Request::default()
        })
    }
}

impl Invocation<'_> {
    pub(crate) async fn serve_metrics(&self, watch: &Watch, name: String) -> Result<()> {
        if let Some(address) = watch.metrics_addr {
            let gauge = self.gauge.clone();
            let url = millrace_server::serve_metrics(address, name, Arc::new(move || gauge.read()));
            log::info!("metrics are at {}/metrics", url.await?);
        }
        Ok(())
    }

    /// Plans the job and hands it to `work`. After a fault that may pass, a job that keeps progress
    /// starts again whole, from what its sinks have committed.
    pub(crate) async fn persist<T>(
        &mut self,
        pipeline: &Arc<Pipeline>,
        mut request: Request,
        stop: &CancellationToken,
        work: impl AsyncFn(Job) -> Result<T>,
    ) -> Result<T> {
        let keeps_progress = pipeline.startup != Startup::Snapshot || request.role != Role::Whole;
        let mut planned = match self.plan(pipeline, &request, stop).await {
            Err(error) if !error.is::<Overtaken>() => return Err(error),
            planned => planned,
        };
        let (mut failures, mut quick_attempts) = (0, 0..QUICK_ATTEMPTS);
        loop {
            let error: anyhow::Error = match planned {
                Err(error) => error,
                Ok(job) => {
                    let (estimates, counters) =
                        (self.gauge.calibrate(&job.planned()), &self.progress);
                    let work = watch(counters, pipeline.stall_timeout, work(job));
                    let result = progress::show_during(&estimates, counters, work).await;
                    request.is_after_stall =
                        result.as_ref().is_err_and(|error| error.is::<Stalled>());
                    self.has_written |= counters.stage() >= Stage::Claimed;
                    if counters.stage() >= Stage::Begun {
                        (request.from, request.restart) = (None, false);
                        request.resnapshot.clear();
                    }
                    if counters.stage() == Stage::Committed {
                        failures = 0;
                    }
                    match result {
                        Ok(outcome) => return Ok(outcome),
                        Err(error) => error,
                    }
                }
            };
            if !(error.is::<Overtaken>() && quick_attempts.next().is_some()) {
                back_off(
                    error,
                    &mut failures,
                    if keeps_progress { pipeline.restart_attempts } else { 0 },
                    stop,
                )
                .await?;
            }
            planned = self.plan(pipeline, &request, stop).await;
        }
    }
}

/// Waits before another attempt, or gives the error back if there is to be none.
pub(crate) async fn back_off(
    error: anyhow::Error,
    failures: &mut u32,
    attempts: u32,
    stop: &CancellationToken,
) -> Result<()> {
    if !errors::may_pass(&error) || *failures >= attempts {
        return Err(error);
    }
    let time = Duration::from_millis(500 << (*failures).min(6));
    log::warn!("{error:#}; starting again in {time:?}");
    *failures += 1;
    pause(time, stop).await
}

pub(crate) async fn pause(time: Duration, stop: &CancellationToken) -> Result<()> {
    Ok(stop.run_until_cancelled(tokio::time::sleep(time)).await.ok_or(Interrupted)?)
}
