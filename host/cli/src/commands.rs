//! What each command does.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;
use std::{env, fs};

use anyhow::Result;
use millrace_author::{Script, Tools};
use millrace_engine::{
    BackfillRequest, Comparison, ComponentStore, Connections, Job, Metrics, Party, Preview,
    Purpose, Request, Verdict, VerifyMode, connector_pause, replan_while_stale, unless_stopped,
};
use millrace_model::{Diagnostic, JobFacts, RunOverrides, Worker};
use millrace_plan::{ComponentRule, Pipeline, PythonCode, Startup};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::activity::Gauge;
use crate::comparison::ComparisonReport;
use crate::errors::Failure;
use crate::presence::Presence;
use crate::preview::PreviewReport;
use crate::report::{self, PlanReport, RunReport};
use crate::status::DropReport;
use crate::verification::VerifyReport;
use crate::{
    Arguments, JobCommand as Command, catalog, connectors, cutover, progress, reload, retention,
    watchdog,
};

pub(crate) const FAILED: u8 = 1;
pub(crate) const REFUSED: u8 = 2;
pub(crate) const DIFFERS: u8 = 3;

pub(crate) struct Invocation<'a> {
    pub(crate) arguments: &'a Arguments,
    /// The pipeline file and its text, once it is read.
    pub(crate) file: PathBuf,
    pub(crate) text: String,
    /// The job's own folder, if it is not the usual one.
    pub(crate) state: Option<PathBuf>,
    /// From a server, in place of the file's content.
    pub(crate) given: Option<(String, RunOverrides)>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) gauge: Arc<Gauge>,
    pub(crate) components: Arc<ComponentStore>,
    /// A server has accepted the job, so a later failure is no refusal.
    pub(crate) has_begun_remotely: bool,
}

impl<'a> Invocation<'a> {
    pub(crate) fn new(arguments: &'a Arguments) -> Self {
        let metrics = Arc::<Metrics>::default();
        Invocation {
            gauge: Arc::new(Gauge::new(metrics.clone())),
            components: Arc::new(ComponentStore::new(cache_folder(), link_script)),
            given: None,
            has_begun_remotely: false,
            state: arguments.state.clone(),
            arguments,
            file: PathBuf::new(),
            text: String::new(),
            metrics,
        }
    }

    pub(crate) fn read(&mut self, file: &Path) -> Result<()> {
        self.file = file.into();
        if let Some((text, _)) = &self.given {
            self.text = millrace_plan::decode_file(text.as_bytes())?;
            return Ok(());
        }
        let bytes = fs::read(file).map_err(|error| {
            Diagnostic::new(format!("cannot read the pipeline file {}: {error}", file.display()))
        })?;
        self.text = millrace_plan::decode_file(&bytes)?;
        Ok(())
    }

    /// Lets an error point into a pipeline that a server holds.
    pub(crate) fn quote(&mut self, name: &str, text: &serde_json::Value) {
        (self.file, self.text) = (name.into(), text.as_str().unwrap_or_default().into());
    }

    pub(crate) fn pipeline(&mut self, file: &Path) -> Result<Arc<Pipeline>> {
        self.read(file)?;
        let run_overrides =
            self.given.as_ref().map(|(_, overrides)| overrides.clone()).unwrap_or_default();
        let pipeline = Pipeline::parse(&self.text, self.base(), run_overrides)?;
        connectors::check_types(&pipeline)?;
        Ok(Arc::new(pipeline))
    }

    pub(crate) async fn execute(&mut self, command: &Command) -> Result<ExitCode> {
        let (started, stop) = (Instant::now(), stop_on_signal()?);
        let pipeline = match command {
            Command::Import { file } => return self.import(file),
            Command::Reload { file, choices } => {
                return reload::ask(self, file, choices, &stop).await;
            }
            Command::Plan { file }
            | Command::Preview { file, .. }
            | Command::Run { file, .. }
            | Command::Backfill { file, .. }
            | Command::Status { file }
            | Command::Verify { file, .. }
            | Command::Retry { file }
            | Command::DropSlot { file }
            | Command::Cutover { file, .. }
            | Command::Compact { file, .. }
            | Command::Catalog { file, .. } => self.pipeline(file)?,
        };
        let (json, for_purpose) =
            (self.arguments.json, |purpose| Request { purpose, ..Request::default() });
        match command.clone() {
            Command::Plan { .. } => {
                let job = self.plan(&pipeline, &Request::default(), &stop).await?;
                report::print(&PlanReport::new(&pipeline, &job.planned()), json)?;
            }
            Command::Preview { rows, against, .. } => {
                let request = Request { restart: true, ..for_purpose(Purpose::Preview) };
                let mut job = self.plan(&pipeline, &request, &stop).await?;
                if let Some(old_file) = against {
                    let old = self.plan_earlier(&old_file, &pipeline, &request, &stop).await?;
                    let comparing = Comparison::of(&old, &mut job, rows.into());
                    let report = ComparisonReport::new(unless_stopped(&stop, comparing).await?);
                    return report::print(&report, json).map(|()| ExitCode::SUCCESS);
                }
                let previews = unless_stopped(&stop, Preview::of(&mut job, rows.into())).await?;
                report::print(&PreviewReport::new(previews, self.metrics.warnings()), json)?;
            }
            Command::Run { options, .. } => {
                let request = options.request(&pipeline)?;
                self.serve_metrics(&options.watch, self.job_name(&pipeline)).await?;
                let folder = Some(self.folder()).filter(|_| pipeline.startup != Startup::Snapshot);
                let _presence = Presence::announce(
                    folder.as_deref(),
                    &self.job_name(&pipeline),
                    self.metrics.clone(),
                );
                let job = self.job_facts(&pipeline, request.worker, &stop)?;
                let mut measuring = JoinSet::new();
                measuring.spawn(retention::measure_during_waits(
                    pipeline.clone(),
                    job,
                    self.metrics.clone(),
                ));
                let (pipeline, outcome) = reload::run(self, pipeline, request, &stop).await?;
                report::print(
                    &RunReport::new(&pipeline, &self.metrics, outcome, started.elapsed()),
                    json,
                )?;
            }
            Command::Status { .. } => report::print(&self.status(&pipeline, &stop).await?, json)?,
            Command::Backfill { tables, wait, .. } => {
                let job = self.plan(&pipeline, &for_purpose(Purpose::Inspect), &stop).await?;
                let request = BackfillRequest::new(job, &tables)?;
                report::print(&self.backfill(&pipeline, request, wait, &stop).await?, json)?;
            }
            Command::Verify { repair, strict, limit, .. } => {
                let job = self.plan(&pipeline, &for_purpose(Purpose::Inspect), &stop).await?;
                let mode = if repair { VerifyMode::Repair } else { VerifyMode::Compare };
                return Ok(self.verify(job, mode, limit, &stop).await?.exit_status(strict));
            }
            Command::Retry { .. } => return self.retry(&pipeline, &stop).await,
            Command::DropSlot { .. } => {
                let job = self.job_facts(&pipeline, Worker::ALONE, &stop)?;
                let dropping =
                    async { connectors::source(&pipeline.source, &job).await?.release_log().await };
                report::print(
                    &DropReport { dropped: unless_stopped(&stop, dropping).await? },
                    json,
                )?;
            }
            Command::Import { .. } | Command::Reload { .. } => {}
            Command::Cutover { options, .. } => {
                return cutover::execute(self, &pipeline, &options, &stop).await;
            }
            Command::Compact { tables, .. } => {
                let mut job = self.plan(&pipeline, &for_purpose(Purpose::Inspect), &stop).await?;
                report::print(
                    &catalog::CompactReport {
                        tables: unless_stopped(&stop, job.compact(&tables)).await?,
                    },
                    json,
                )?;
            }
            Command::Catalog { name, only, views, .. } => {
                let request = for_purpose(Purpose::Inspect);
                let planning = self.plan(&pipeline, &request, &stop);
                let browsing =
                    catalog::browse(&pipeline, (only.as_deref(), name.as_deref()), views, planning);
                report::print(&unless_stopped(&stop, browsing).await?, json)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    fn import(&mut self, file: &Path) -> Result<ExitCode> {
        self.read(file)?;
        let imported = millrace_import::import(&self.text)?;
        imported.notes.iter().for_each(|note| tracing::warn!("{note}"));
        imported.unfinished.iter().for_each(|note| tracing::warn!("unfinished: {note}"));
        report::print(&imported, self.arguments.json)?;
        Ok(ExitCode::SUCCESS)
    }

    pub(crate) fn job_name(&self, pipeline: &Pipeline) -> String {
        pipeline
            .name
            .clone()
            .unwrap_or_else(|| self.file.file_stem().unwrap_or_default().to_string_lossy().into())
    }

    pub(crate) fn folder(&self) -> PathBuf {
        self.state.clone().unwrap_or_else(|| self.base().join(".millrace"))
    }

    pub(crate) fn base(&self) -> &Path {
        self.file.parent().unwrap_or(Path::new(""))
    }

    pub(crate) async fn verify(
        &mut self,
        job: Job,
        mode: VerifyMode,
        limit: usize,
        stop: &CancellationToken,
    ) -> Result<VerifyReport> {
        let verdicts = self.verdicts(job, mode, limit, stop).await?;
        let report = VerifyReport::new(verdicts, self.metrics.warnings());
        report::print(&report, self.arguments.json)?;
        Ok(report)
    }

    /// Compares, and shows the progress.
    pub(crate) async fn verdicts(
        &self,
        job: Job,
        mode: VerifyMode,
        limit: usize,
        stop: &CancellationToken,
    ) -> Result<Vec<Verdict>> {
        let estimates = self.gauge.calibrate(&job.planned());
        progress::show_during(&estimates, &self.metrics, job.verify(mode, limit, stop)).await
    }

    pub(crate) async fn connect(
        &self,
        pipeline: &Pipeline,
        worker: Worker,
        stop: &CancellationToken,
    ) -> Result<Connections> {
        let job = self.job_facts(pipeline, worker, stop)?;
        let waits = &self.metrics.waits;
        let source = waits.on(Party::Source, connectors::source(&pipeline.source, &job)).await?;
        let mut sinks = Vec::new();
        for sink in &pipeline.sinks {
            let connecting = connectors::sink_of(pipeline, sink, &job);
            sinks.push(waits.on(Party::Sink(sink.name.clone()), connecting).await?);
        }
        Ok(Connections { source, sinks, components: self.components.clone(), folder: job.folder })
    }

    fn job_facts(
        &self,
        pipeline: &Pipeline,
        worker: Worker,
        stop: &CancellationToken,
    ) -> Result<JobFacts> {
        let folder = std::path::absolute(self.folder())?;
        Ok(JobFacts {
            name: self.job_name(pipeline),
            pause: connector_pause(self.metrics.clone(), stop.clone()),
            ..connectors::job_facts(pipeline, worker, folder, self.arguments.json)
        })
    }

    pub(crate) async fn plan(
        &self,
        pipeline: &Arc<Pipeline>,
        request: &Request,
        stop: &CancellationToken,
    ) -> Result<Job> {
        let name = self.job_name(pipeline);
        replan_while_stale(async || self.plan_as(&name, pipeline, request, stop).await).await
    }

    /// Plans an earlier file of the job that `pipeline` is today's of. A failure points into that file.
    async fn plan_earlier(
        &mut self,
        file: &Path,
        pipeline: &Pipeline,
        request: &Request,
        stop: &CancellationToken,
    ) -> Result<Job> {
        let (name, current) = (self.job_name(pipeline), (self.file.clone(), self.text.clone()));
        let earlier = self.pipeline(file)?;
        let job = self.plan_as(&name, &earlier, request, stop).await?;
        (self.file, self.text) = current;
        Ok(job)
    }

    pub(crate) async fn plan_as(
        &self,
        name: &str,
        pipeline: &Arc<Pipeline>,
        request: &Request,
        stop: &CancellationToken,
    ) -> Result<Job> {
        let planning = async {
            let connections = self.connect(pipeline, request.worker, stop).await?;
            Job::plan(pipeline.clone(), name, request, connections, self.metrics.clone()).await
        };
        let planning = watchdog::watch(&self.metrics, pipeline.stall_timeout, planning);
        unless_stopped(stop, planning).await
    }

    pub(crate) fn fail(&self, error: &anyhow::Error) -> ExitCode {
        let status =
            if self.has_begun_remotely || self.metrics.has_begun_work() { FAILED } else { REFUSED };
        Failure::new(error, &self.file, &self.text, status)
            .print(self.arguments.json || self.given.is_some());
        status.into()
    }
}

pub(crate) fn script_of(rule: &ComponentRule) -> Option<Script<'_>> {
    match &rule.python_code {
        Some(PythonCode { source, libraries }) => {
            Some(Script::FlinkFunction { code: source, libraries, folder: &rule.path })
        }
        None => Script::at(&rule.path),
    }
}

fn link_script(rule: &ComponentRule) -> Option<Result<Vec<u8>>> {
    Some(script_of(rule)?.link(&Tools::on_path(), cache_folder()))
}

/// Not the job's folder: that may come with somebody else's pipeline, and this holds machine code.
pub(crate) fn cache_folder() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user_cache =
        || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    variable("MILLRACE_CACHE_DIR").or_else(|| Some(user_cache()?.join("millrace")))
}

/// The first Ctrl-C or SIGTERM stops the job cleanly; a second ends the process at once.
pub(crate) fn stop_on_signal() -> Result<CancellationToken> {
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
