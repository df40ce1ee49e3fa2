//! The flags of `run`, and starting a job again after a fault.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use clap::Args;
use millrace_engine::{HiddenValues, Job, Request, Restarts};
use millrace_model::{Diagnostic, StartPosition, Worker};
use millrace_plan::{Pipeline, Startup};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::commands::Invocation;
use crate::progress;
use crate::watchdog::watch;

#[derive(Args, Clone)]
pub(crate) struct RunOptions {
    /// Read the log from here: binlog.000003:157, a GTID set, an LSN such as 16/B374D848, or an RFC 3339 time
    #[arg(long, value_name = "POS")]
    from: Option<StartPosition>,
    /// End here, between two transactions
    #[arg(long, value_name = "POS")]
    to: Option<StartPosition>,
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
    /// Start this source table over, with the schema that it has now; `all` needs nothing of the old log
    #[arg(long, value_name = "DB.TABLE")]
    resnapshot: Vec<String>,
    #[command(flatten)]
    #[serde(flatten)]
    choices: Choices,
}

/// What changed rules mean for the rows that the targets have.
#[derive(Args, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Choices {
    /// Go on without a backfill although rules or components have changed
    #[arg(long)]
    accept_changes: bool,
    /// What becomes of old values that a changed rule hides, where they would stay readable
    #[arg(long, value_name = "CHOICE", value_parser = ["purge", "keep"])]
    #[serde(skip_serializing_if = "Option::is_none")]
    hidden_values: Option<String>,
}

#[derive(Args, Clone)]
pub(crate) struct Watch {
    /// Serve Prometheus metrics, /healthz and /readyz here, as in 127.0.0.1:9464
    #[arg(long, value_name = "ADDRESS")]
    metrics_addr: Option<SocketAddr>,
}

impl Choices {
    pub(crate) fn request(&self) -> Request {
        let hidden_values = self.hidden_values.as_deref().map(|choice| match choice {
            "purge" => HiddenValues::Purge,
            _ => HiddenValues::Keep,
        });
        Request { accept_changes: self.accept_changes, hidden_values, ..Request::default() }
    }
}

impl RunOptions {
    pub(crate) fn request(&self, pipeline: &Pipeline) -> Result<Request, Diagnostic> {
        let RunOptions { from, to, overrides, worker, .. } = self.clone();
        let Overrides { force, restart, resnapshot, choices } = overrides;
        let Request { accept_changes, hidden_values, .. } = choices.request();
        if pipeline.startup == Startup::Snapshot {
            if from.is_some() || to.is_some() || !resnapshot.is_empty() || hidden_values.is_some() {
                let message = "a `snapshot` job does not read the binlog, so it takes no `--from`, `--to`, `--resnapshot` or `--hidden-values`";
                return Err(Diagnostic::new(message).help("set `scan.startup.mode: initial`"));
            }
            if worker.is_some_and(|worker| worker.count > 1) {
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
            hidden_values,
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
            tracing::info!("metrics are at {}/metrics", url.await?);
        }
        Ok(())
    }

    /// Plans the job and hands it to `work`, again after each fault that a retry may mend.
    pub(crate) async fn run_with_restarts<T>(
        &self,
        pipeline: &Arc<Pipeline>,
        request: Request,
        stop: &CancellationToken,
        work: impl AsyncFn(Job) -> Result<T>,
    ) -> Result<T> {
        let name = self.job_name(pipeline);
        let plan = async |request: &Request| self.plan_as(&name, pipeline, request, stop).await;
        let watched = async |job: Job| {
            let estimates = self.gauge.calibrate(&job.planned());
            let work = watch(&self.metrics, pipeline.stall_timeout, work(job));
            progress::show_during(&estimates, &self.metrics, work).await
        };
        Restarts::new(pipeline, request.role, stop).run(request, &self.metrics, plan, watched).await
    }
}
