//! Prometheus metrics, for the server and for a job that runs by itself.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use prometheus::{
    CounterVec, GaugeVec, HistogramOpts, HistogramVec, Opts, Registry, TEXT_FORMAT, TextEncoder,
};

use crate::Activity;
use crate::app::{App, lock};
use crate::listen::Listener;
use crate::run::State;

type Labels<'a> = [(&'a str, &'a str)];

/// One answer to a scrape. The values are read from the jobs each time, and not kept here.
#[derive(Default)]
pub(crate) struct Metrics {
    registry: Registry,
    counters: BTreeMap<&'static str, CounterVec>,
    gauges: BTreeMap<&'static str, GaugeVec>,
}

impl Metrics {
    /// A family whose name ends in `_total` is a counter, and any other a gauge.
    fn set(&mut self, name: &'static str, help: &str, labels: &Labels, value: f64) -> Result<()> {
        let (keys, values): (Vec<_>, Vec<_>) = labels.iter().copied().unzip();
        let options = || Opts::new(name, help).namespace("millrace");
        if name.ends_with("_total") {
            if !self.counters.contains_key(name) {
                let family =
                    self.counters.entry(name).or_insert(CounterVec::new(options(), &keys)?);
                self.registry.register(Box::new(family.clone()))?;
            }
            self.counters[name].get_metric_with_label_values(&values)?.inc_by(value);
        } else {
            if !self.gauges.contains_key(name) {
                let family = self.gauges.entry(name).or_insert(GaugeVec::new(options(), &keys)?);
                self.registry.register(Box::new(family.clone()))?;
            }
            self.gauges[name].get_metric_with_label_values(&values)?.set(value);
        }
        Ok(())
    }

    fn add_job(&mut self, job: &Labels, activity: &Activity) -> Result<()> {
        for source in &activity.sources {
            let labels = [job, &[("table", &source.table)]].concat();
            let help = "Rows and changes read from a source table.";
            self.set("rows_read_total", help, &labels, source.rows_read as f64)?;
            let help = "Rows put in the dead-letter file.";
            self.set("rows_rejected_total", help, &labels, source.rows_rejected as f64)?;
        }
        for target in &activity.targets {
            let labels = [job, &[("sink", &target.sink), ("table", &target.table)]].concat();
            let help = "Rows written to a target table.";
            self.set("rows_written_total", help, &labels, target.rows_written as f64)?;
        }
        for component in &activity.components {
            let line = component.line.to_string();
            let labels = [job, &[("component", &component.name), ("line", &line)]].concat();
            let help = "Rows given to the component of one rule.";
            self.set("component_rows_total", help, &labels, component.rows as f64)?;
            let help = "Time spent in the component of one rule.";
            self.set("component_seconds_total", help, &labels, component.seconds)?;
            let help = "Memory of the largest instance of one rule's component.";
            self.set(
                "component_peak_memory_bytes",
                help,
                &labels,
                component.peak_memory_bytes as f64,
            )?;
        }
        for sink in &activity.sinks {
            let labels = [job, &[("sink", &sink.name)]].concat();
            self.set("sink_commits_total", "Commits to a sink.", &labels, sink.commits as f64)?;
            let help = "Time spent in the commits to a sink.";
            self.set("sink_commit_seconds_total", help, &labels, sink.commit_seconds)?;
            let help = "The age of the oldest change that a sink has not committed.";
            sink.lag_seconds
                .map_or(Ok(()), |lag| self.set("sink_lag_seconds", help, &labels, lag))?;
        }
        if let Some(waiting) = &activity.waiting {
            let [name, table] =
                [&waiting.name, &waiting.table].map(|label| label.as_deref().unwrap_or_default());
            let labels = [job, &[("on", &waiting.on), ("name", name), ("table", table)]].concat();
            let help = "How long the job has been held up by its source, a component or a sink.";
            self.set("waiting_seconds", help, &labels, waiting.seconds)?;
        }
        let count = |number: u64| Some(number as f64);
        let figures = [
            (
                "lag_seconds",
                "How long after their commit the latest changes were applied.",
                activity.lag_seconds,
            ),
            (
                "restarts_total",
                "How often the job has started again after a fault.",
                count(activity.restarts),
            ),
            ("backfills", "Source tables that are being backfilled.", count(activity.backfills)),
            (
                "backfill_remaining_rows",
                "The source's estimate of the rows that backfills have yet to read.",
                count(activity.backfill_remaining_rows),
            ),
            (
                "retained_log_bytes",
                "The WAL that the source holds back for the job.",
                activity.retained_bytes.and_then(count),
            ),
            (
                "log_remaining_bytes",
                "How much more WAL the source will hold back for the job.",
                activity.log_remaining_bytes.and_then(count),
            ),
            (
                "log_remaining_seconds",
                "How long the job could stand still before the source purges what it needs.",
                activity.log_remaining_seconds,
            ),
        ];
        figures.into_iter().try_for_each(|(name, help, value)| {
            value.map_or(Ok(()), |value| self.set(name, help, job, value))
        })
    }

    /// Of one tenant, or of the whole server.
    pub(crate) fn of_server(app: &App, only: Option<&str>) -> Result<Self> {
        let mut metrics = Metrics::default();
        for tenant in
            app.all_tenants().iter().filter(|tenant| only.is_none_or(|name| name == tenant.name))
        {
            let (label, usage) = (("tenant", &*tenant.name), app.governor.usage(&tenant.name));
            let help = "CPU time of a tenant's processes.";
            metrics.set("tenant_cpu_seconds_total", help, &[label], usage.cpu_seconds)?;
            let help = "Memory of a tenant's processes.";
            metrics.set("tenant_memory_bytes", help, &[label], usage.memory_bytes as f64)?;
            let help = "Disk space of a tenant, as it was last measured.";
            metrics.set("tenant_disk_bytes", help, &[label], lock(&tenant.disk).total() as f64)?;
            let quota = f64::from(tenant.quotas().disk_mb) * f64::from(1 << 20);
            metrics.set(
                "tenant_disk_quota_bytes",
                "A tenant's quota of disk space.",
                &[label],
                quota,
            )?;
            let (mut states, mut busy) = (Vec::new(), BTreeSet::new());
            for entry in app.queue.of(tenant) {
                let live = lock(&entry.live);
                states.push(live.run.state);
                // A `verify` beside a stream would add its rows to the stream's.
                if live.run.state == State::Running && busy.insert(entry.pipeline.clone()) {
                    metrics.add_job(
                        &[label, ("pipeline", &entry.pipeline)],
                        &live.trace.course.activity,
                    )?;
                }
            }
            let last_runs = lock(&tenant.last_runs).clone();
            for (pipeline, run) in last_runs {
                let has_failed =
                    run.state == State::Failed && app.queue.stream_of(tenant, &pipeline).is_none();
                let help =
                    "1 if a pipeline's last run has failed, and no streaming run has followed.";
                metrics.set(
                    "last_run_failed",
                    help,
                    &[label, ("pipeline", &pipeline)],
                    has_failed.into(),
                )?;
            }
            for (state, wanted) in
                [("queued", State::Queued), ("running", State::Running), ("paused", State::Paused)]
            {
                let count = states.iter().filter(|state| **state == wanted).count() as u32;
                metrics.set(
                    "runs",
                    "Runs that have not ended.",
                    &[label, ("state", state)],
                    count.into(),
                )?;
            }
            for schedule in lock(&tenant.schedules).values() {
                let labels = [label, ("pipeline", &schedule.pipeline)];
                let help = "Scheduled runs that have failed in a row.";
                metrics.set("schedule_failures", help, &labels, schedule.failures.into())?;
            }
        }
        if only.is_none() {
            metrics.registry.register(Box::new(app.requests.0.clone()))?;
        }
        Ok(metrics)
    }
}

impl IntoResponse for Metrics {
    fn into_response(self) -> Response {
        let content_type = [(header::CONTENT_TYPE, format!("{TEXT_FORMAT}; charset=utf-8"))];
        match TextEncoder.encode_to_string(&self.registry.gather()) {
            Ok(text) => (content_type, text).into_response(),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
        }
    }
}

/// How long the server's requests took, by route and status.
pub(crate) struct Requests(HistogramVec);

impl Requests {
    pub(crate) fn new() -> Result<Self> {
        let options =
            HistogramOpts::new("millrace_http_request_seconds", "How long requests took.");
        let options = options.buckets(vec![0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0]);
        Ok(Requests(HistogramVec::new(options, &["route", "status"])?))
    }

    pub(crate) fn count(&self, route: &str, status: u16, time: Duration) {
        self.0.with_label_values(&[route, &status.to_string()]).observe(time.as_secs_f64());
    }
}

/// Answers `/metrics`, `/healthz` and `/readyz` for one job until the process ends. Gives its URL.
pub async fn serve_metrics(
    address: SocketAddr,
    pipeline: String,
    activity: Arc<dyn Fn() -> Activity + Send + Sync>,
) -> Result<String> {
    let begun = activity.clone();
    let ready = async move || match begun() {
        Activity { waiting: Some(waiting), .. } => {
            (StatusCode::SERVICE_UNAVAILABLE, format!("{waiting}\n"))
        }
        Activity { has_begun: true, .. } => (StatusCode::OK, "ready\n".into()),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "starting\n".into()),
    };
    let metrics = async move || {
        let mut metrics = Metrics::default();
        let added = metrics.add_job(&[("pipeline", &pipeline)], &activity());
        added
            .map(|()| metrics)
            .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
    };
    let router = Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get("alive\n"))
        .route("/readyz", get(ready));
    let listener = Listener::bind(address, None).await?;
    let url = listener.url()?;
    tokio::spawn(async move { listener.serve(router).await });
    Ok(url)
}
