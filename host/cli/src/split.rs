//! `millrace split`, `task` and `commit`.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use indicatif::HumanCount;
use millrace_engine::{
    Connections, Job, Outcome, Request, Restarts, Role, Split, Task, pause, unless_stopped,
};
use millrace_model::{Diagnostic, ErrorKind, StagingStore, TableId, Worker, parse_duration};
use millrace_plan::Pipeline;
use serde::Serialize;
use tempfile::TempDir;
use tokio_util::sync::CancellationToken;

use crate::commands::{Invocation, stop_on_signal};
use crate::report::{self, RunReport};
use crate::running::Watch;
use crate::watchdog::watch;
use crate::{connectors, progress};

const POLL: Duration = Duration::from_secs(1);
/// How long an attempt whose share another has taken waits to see it done.
const TAKEOVER_WAIT: Duration = Duration::from_secs(600);

#[derive(Clone, Subcommand)]
pub(crate) enum SplitCommand {
    /// Run the save modes, and store the job's copy as tasks for other machines
    Split {
        /// The pipeline file
        file: PathBuf,
        /// How many shares there are
        #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..=10_000))]
        tasks: u16,
        /// Forget the job's progress, and any split that is not committed
        #[arg(long)]
        restart: bool,
        #[command(flatten)]
        place: PlanOptions,
    },
    /// Copy one share of a split job; doing so twice is harmless
    Task {
        /// Which one, counting from 0
        #[arg(long, value_name = "I")]
        index: usize,
        #[command(flatten)]
        part: Part,
    },
    /// Publish a split job's output, and catch up through the binlog
    Commit {
        /// Publish a `snapshot` job's files although their tables have changed meanwhile
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        part: Part,
    },
}

#[derive(Args, Clone)]
pub(crate) struct PlanOptions {
    /// A folder or s3://bucket/prefix that every step can reach [default: plan/ in the job's own folder]
    #[arg(long, value_name = "PLACE", env = "MILLRACE_PLAN")]
    plan: Option<String>,
    #[command(flatten)]
    watch: Watch,
}

#[derive(Args, Clone)]
pub(crate) struct Part {
    #[command(flatten)]
    place: PlanOptions,
    /// Wait this long for the steps before, as in 30min
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = duration)]
    wait: Duration,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    parse_duration(text).ok_or("write a time such as 90s, 30min or 12h")
}

#[derive(Serialize)]
struct SplitReport {
    name: String,
    plan: String,
    tasks: usize,
    start_position: String,
    shares: Vec<Vec<SharedTable>>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct SharedTable {
    table: String,
    estimated_rows: u64,
}

impl Display for SplitReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "task  tables  {:>15}", "estimated rows")?;
        for (index, share) in self.shares.iter().enumerate() {
            let rows = HumanCount(share.iter().map(|table| table.estimated_rows).sum()).to_string();
            writeln!(f, "{index:>4}  {:>6}  {rows:>15}", share.len())?;
        }
        writeln!(f, "The plan is in {}, as of {}.", self.plan, self.start_position)?;
        writeln!(
            f,
            "Next: `millrace task --index I` for I from 0 to {}, then `millrace commit`.",
            self.tasks - 1
        )
    }
}

pub(crate) async fn execute(
    command: &SplitCommand,
    invocation: &mut Invocation<'_>,
) -> Result<ExitCode> {
    let (started, stop, json) = (Instant::now(), &stop_on_signal()?, invocation.arguments.json);
    let (pipeline, outcome) = match command {
        SplitCommand::Split { file, tasks, restart, place } => {
            let request = Request { restart: *restart, role: Role::Split, ..Request::default() };
            report::print(
                &split(invocation, file, (*tasks).into(), request, place, stop).await?,
                json,
            )?;
            return Ok(ExitCode::SUCCESS);
        }
        SplitCommand::Task { index, part } => {
            let mut step = Step::open(invocation, part, true, stop).await?;
            (step.pipeline.clone(), step.task(invocation, *index).await?)
        }
        SplitCommand::Commit { force, part } => {
            let mut step = Step::open(invocation, part, false, stop).await?;
            (step.pipeline.clone(), step.commit(invocation, *force).await?)
        }
    };
    report::print(
        &RunReport::new(&pipeline, &invocation.metrics, outcome, started.elapsed()),
        json,
    )?;
    Ok(ExitCode::SUCCESS)
}

async fn split(
    invocation: &mut Invocation<'_>,
    file: &Path,
    tasks: usize,
    request: Request,
    place: &PlanOptions,
    stop: &CancellationToken,
) -> Result<SplitReport> {
    let pipeline = invocation.pipeline(file)?;
    millrace_plan::refuse_secrets(&pipeline.text)?;
    let (store, name) = (place.open(invocation).await?, invocation.job_name(&pipeline));
    invocation.serve_metrics(&place.watch, name.clone()).await?;
    let work = async |job: Job| Split::create(job, file, tasks, store.as_ref(), stop).await;
    let split = invocation.run_with_restarts(&pipeline, request, stop, work).await?;
    let table = |(id, estimated_rows): (TableId, u64)| SharedTable {
        table: id.to_string(),
        estimated_rows,
    };
    Ok(SplitReport {
        name,
        plan: store.location(),
        tasks,
        start_position: split.position.to_string(),
        shares: (0..tasks).map(|index| split.share(index).map(table).collect()).collect(),
        warnings: invocation.metrics.warnings(),
    })
}

impl PlanOptions {
    async fn open(&self, invocation: &Invocation<'_>) -> Result<Box<dyn StagingStore>> {
        let usual = || invocation.folder().join("plan").to_string_lossy().into();
        millrace_files::open_staging_store(&self.plan.clone().unwrap_or_else(usual)).await
    }
}

/// Waits for the steps that must come first.
struct Waiting<'a> {
    until: Instant,
    /// The last reason that was logged.
    reason: String,
    stop: &'a CancellationToken,
}

impl Waiting<'_> {
    /// Gives the error back, unless it is worth waiting.
    async fn bear(&mut self, error: anyhow::Error) -> Result<()> {
        if ErrorKind::of(&error) != ErrorKind::Early || Instant::now() >= self.until {
            return Err(error);
        }
        self.wait(error.to_string()).await
    }

    async fn wait(&mut self, reason: String) -> Result<()> {
        if self.reason != reason {
            tracing::info!("waiting: {reason}");
            self.reason = reason;
        }
        Ok(pause(self.stop, POLL).await?)
    }
}

/// A task or the commit, with its plan fetched.
struct Step<'a> {
    store: Box<dyn StagingStore>,
    split: Split,
    pipeline: Arc<Pipeline>,
    /// Holds the components.
    scratch: TempDir,
    waiting: Waiting<'a>,
}

impl<'a> Step<'a> {
    async fn open(
        invocation: &mut Invocation<'_>,
        part: &Part,
        is_task: bool,
        stop: &'a CancellationToken,
    ) -> Result<Self> {
        let mut waiting =
            Waiting { until: Instant::now() + part.wait, reason: String::new(), stop };
        let store = part.place.open(invocation).await?;
        let scratch = tempfile::tempdir().context("cannot make a scratch folder; set TMPDIR")?;
        let mut found = Split::read(store.as_ref()).await;
        // A probe must be answered while the step waits.
        let name = found.as_ref().map(|split| split.name.clone()).unwrap_or_default();
        invocation.serve_metrics(&part.place.watch, name).await?;
        let split = loop {
            match found {
                Ok(split) => break split,
                Err(error) => waiting.bear(error).await?,
            }
            found = Split::read(store.as_ref()).await;
        };
        (invocation.file, invocation.text) = (split.file.clone(), split.text.clone());
        invocation.state.get_or_insert_with(|| split.folder.clone());
        let mut pipeline = split.pipeline(store.as_ref(), scratch.path()).await?;
        connectors::check_types(&pipeline)?;
        // A task hands its rejected rows to the commit.
        pipeline.dead_letter_path.take_if(|_| is_task);
        Ok(Step { store, split, pipeline: Arc::new(pipeline), scratch, waiting })
    }

    async fn commit(&mut self, invocation: &mut Invocation<'_>, force: bool) -> Result<Outcome> {
        let Step { store, split, pipeline, waiting, .. } = self;
        let (request, stop) = (Request { role: Role::Part, ..Request::default() }, waiting.stop);
        loop {
            let work = async |job: Job| split.commit(job, force, store.as_ref(), stop).await;
            match invocation.run_with_restarts(pipeline, request.clone(), stop, work).await {
                Ok(outcome) => return Ok(outcome),
                Err(error) => waiting.bear(error).await?,
            }
        }
    }

    /// The latest attempt takes the share over, and the one that it has put out waits for it.
    async fn task(&mut self, invocation: &mut Invocation<'_>, index: usize) -> Result<Outcome> {
        let Step { store, split, pipeline, scratch, waiting } = self;
        let (mut takes_over, mut gave_way) = (true, None::<Instant>);
        let mut restarts = Restarts::new(pipeline, Role::Part, waiting.stop);
        let (stop, metrics) = (waiting.stop, invocation.metrics.clone());
        let estimates = split.share(index).collect();
        loop {
            let attempt = async {
                let folder = tempfile::tempdir_in(&*scratch)?;
                let opening = async {
                    let connections = invocation.connect(pipeline, Worker::ALONE, stop).await?;
                    let connections = Connections { folder: folder.path().into(), ..connections };
                    Task::open(pipeline.clone(), split, index, connections, metrics.clone()).await
                };
                let task = unless_stopped(stop, opening).await?;
                if task.is_done() {
                    tracing::info!("task {index} is done already");
                    return Ok(Outcome { start: Some(split.position.clone()), end: None });
                }
                anyhow::ensure!(gave_way.is_none(), Diagnostic::taken_over());
                let work = task.run(std::mem::take(&mut takes_over), store.as_ref(), stop);
                progress::show_during(&estimates, &metrics, work).await
            };
            let error = match watch(&metrics, pipeline.stall_timeout, attempt).await {
                Ok(outcome) => return Ok(outcome),
                Err(error) => error,
            };
            takes_over |= ErrorKind::of(&error) == ErrorKind::Stalled;
            let reason = format!("another attempt has task {index}");
            match ErrorKind::of(&error) {
                ErrorKind::Leased => waiting.wait(reason).await?,
                ErrorKind::Fenced
                    if gave_way.get_or_insert_with(Instant::now).elapsed() < TAKEOVER_WAIT =>
                {
                    waiting.wait(reason).await?
                }
                ErrorKind::Early => waiting.bear(error).await?,
                _ => restarts.wait_after(error).await?,
            }
        }
    }
}
