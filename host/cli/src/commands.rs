//! `plan`, `run` and `status`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs};

use crate::status::StatusReport;
use anyhow::Result;
use millrace_engine::{Connections, Interrupted, Job, Outcome, Progress, Request, Stage};
use millrace_model::Diagnostic;
use millrace_plan::{Pipeline, Startup};
use millrace_sandbox::Sandbox;
use tokio_util::sync::CancellationToken;

use crate::errors::Failure;
use crate::report::{self, PlanReport, RunReport};
use crate::{Arguments, Command, connectors, progress};

const FAILED: u8 = 1;
const REFUSED: u8 = 2;

pub(crate) struct Invocation<'a> {
    arguments: &'a Arguments,
    file: &'a Path,
    /// The pipeline file's text, once it is read.
    text: String,
    has_written: bool,
    progress: Arc<Progress>,
}

impl<'a> Invocation<'a> {
    pub(crate) fn new(arguments: &'a Arguments) -> Self {
        let (Command::Plan { file } | Command::Run { file, .. } | Command::Status { file }) =
            &arguments.command;
        Invocation {
            arguments,
            file,
            text: String::new(),
            has_written: false,
            progress: Arc::default(),
        }
    }

    pub(crate) async fn execute(&mut self) -> Result<()> {
        let (started, stop) = (Instant::now(), stop_on_signal()?);
        let bytes = fs::read(self.file).map_err(|error| {
            Diagnostic::new(format!(
                "cannot read the pipeline file {}: {error}",
                self.file.display()
            ))
        })?;
        self.text = millrace_plan::decode_file(&bytes)?;
        let base = self.file.parent().unwrap_or(Path::new(""));
        let pipeline = Arc::new(Pipeline::parse(&self.text, base)?);
        let json = self.arguments.json;
        let request = match &self.arguments.command {
            Command::Run { from, to, force, restart, resnapshot, .. } => Request {
                from: from.clone(),
                to: to.clone(),
                force: *force,
                restart: *restart,
                resnapshot: resnapshot.clone(),
            },
            _ => Request::default(),
        };
        if pipeline.startup == Startup::Snapshot
            && (request.from.is_some() || request.to.is_some() || !request.resnapshot.is_empty())
        {
            let error = Diagnostic::new(
                "a `snapshot` job does not read the binlog, so it takes no `--from`, `--to` or `--resnapshot`",
            );
            return Err(error.help("set `scan.startup.mode: initial`").into());
        }
        let mut job = self.plan(&pipeline, &request, &stop).await?;
        match self.arguments.command {
            Command::Status { .. } => {
                let status = job
                    .status()
                    .await?
                    .ok_or_else(|| Diagnostic::new("a `snapshot` job keeps no progress"))?;
                report::print(&StatusReport::new(&status), json)
            }
            Command::Plan { .. } => {
                report::print(&PlanReport::new(&pipeline, &job.planned()), json)
            }
            Command::Run { .. } => {
                let folder = self.arguments.state.clone().unwrap_or_else(|| base.join(".millrace"));
                let outcome = self.run(job, &pipeline, request, &folder, &stop).await?;
                report::print(
                    &RunReport::new(&pipeline, &self.progress, outcome, started.elapsed()),
                    json,
                )
            }
        }
    }

    async fn plan(
        &self,
        pipeline: &Arc<Pipeline>,
        request: &Request,
        stop: &CancellationToken,
    ) -> Result<Job> {
        let name = pipeline
            .name
            .clone()
            .unwrap_or_else(|| self.file.file_stem().unwrap_or_default().to_string_lossy().into());
        let planning = async {
            let source = connectors::source(&pipeline.source).await?;
            let mut sinks = Vec::new();
            for sink in &pipeline.sinks {
                sinks.push(connectors::sink(&sink.options).await?);
            }
            let connections = Connections { source, sinks, sandbox: Sandbox::new(cache_folder())? };
            Job::plan(pipeline.clone(), &name, request, connections, self.progress.clone()).await
        };
        stop.run_until_cancelled(planning).await.ok_or(Interrupted)?
    }

    /// After a fault that may pass, a job that reads the log starts again whole, from what its
    /// sink has committed.
    async fn run(
        &mut self,
        job: Job,
        pipeline: &Arc<Pipeline>,
        mut request: Request,
        folder: &Path,
        stop: &CancellationToken,
    ) -> Result<Outcome> {
        let (mut planned, mut failures) = (Ok(job), 0);
        loop {
            let error: anyhow::Error = match planned {
                Err(error) => error,
                Ok(job) => {
                    let (estimates, counters) =
                        (progress::estimates(&job.planned()), &self.progress);
                    let result =
                        progress::show_during(&estimates, counters, job.run(folder, stop)).await;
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
            // Whatever has been diagnosed will not mend itself, unless it says so.
            let may_pass = !error.is::<Interrupted>()
                && error.downcast_ref::<Diagnostic>().is_none_or(|known| known.transient);
            if !may_pass
                || pipeline.startup == Startup::Snapshot
                || failures >= pipeline.restart_attempts
            {
                return Err(error);
            }
            let pause = Duration::from_millis(500 << failures.min(6));
            log::warn!("{error:#}; starting again in {pause:?}");
            failures += 1;
            stop.run_until_cancelled(tokio::time::sleep(pause)).await.ok_or(Interrupted)?;
            planned = self.plan(pipeline, &request, stop).await;
        }
    }

    pub(crate) fn fail(&self, error: &anyhow::Error) -> ExitCode {
        let status = if self.has_written { FAILED } else { REFUSED };
        Failure::new(error, self.file, &self.text, status).print(self.arguments.json);
        status.into()
    }
}

/// Not the job's folder: that may come with somebody else's pipeline, and this holds machine code.
fn cache_folder() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user_cache =
        || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    variable("MILLRACE_CACHE_DIR").or_else(|| Some(user_cache()?.join("millrace")))
}

/// The first Ctrl-C or SIGTERM stops the job cleanly; a second ends the process at once.
fn stop_on_signal() -> Result<CancellationToken> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let stop = CancellationToken::new();
    let token = stop.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
            if token.is_cancelled() {
                std::process::exit(FAILED.into());
            }
            token.cancel();
        }
    });
    Ok(stop)
}
