//! `plan` and `run`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;
use std::{env, fs};

use anyhow::Result;
use millrace_engine::{Interrupted, Job, Progress};
use millrace_model::Diagnostic;
use millrace_plan::Pipeline;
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
}

impl<'a> Invocation<'a> {
    pub(crate) fn new(arguments: &'a Arguments) -> Self {
        let (Command::Plan { file } | Command::Run { file }) = &arguments.command;
        Invocation { arguments, file, text: String::new(), has_written: false }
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
        let pipeline = Pipeline::parse(&self.text, base)?;
        let job = stop.run_until_cancelled(plan(&pipeline)).await.ok_or(Interrupted)??;
        let plan = job.planned().clone();
        plan.warnings.iter().for_each(|warning| log::warn!("{warning}"));
        if let Command::Plan { .. } = self.arguments.command {
            return report::print(&PlanReport::new(&pipeline, &plan), self.arguments.json);
        }

        self.has_written = true;
        let state = self.arguments.state.clone().unwrap_or_else(|| base.join(".millrace"));
        let counters = Arc::new(Progress::new(&plan));
        let outcome =
            progress::show_during(&plan, &counters, job.run(&state, counters.clone(), &stop))
                .await?;
        report::print(
            &RunReport::new(&pipeline, &plan, &counters, outcome, started.elapsed()),
            self.arguments.json,
        )
    }

    pub(crate) fn fail(&self, error: &anyhow::Error) -> ExitCode {
        let status = if self.has_written { FAILED } else { REFUSED };
        Failure::new(error, self.file, &self.text, status).print(self.arguments.json);
        status.into()
    }
}

async fn plan(pipeline: &Pipeline) -> Result<Job> {
    pipeline.require_snapshot_mode()?;
    let source = connectors::source(&pipeline.source).await?;
    let mut sinks = Vec::new();
    for options in &pipeline.sinks {
        sinks.push(connectors::sink(options).await?);
    }
    Job::plan(pipeline, source, sinks, Sandbox::new(cache_folder())?).await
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
