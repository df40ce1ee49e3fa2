//! Prometheus's text format, for the server and for a job that runs by itself.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::get;

use crate::Activity;
use crate::app::{App, lock};
use crate::listen::Listener;
use crate::run::State;

type Labels<'a> = [(&'a str, &'a str)];

const BUCKETS: [f64; 8] = [0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, f64::INFINITY];

/// Lines by family, which the format wants together.
#[derive(Default)]
pub(crate) struct Metrics(BTreeMap<&'static str, String>);

impl Metrics {
    fn add(&mut self, family: &'static str, help: &str, labels: &Labels, value: impl Display) {
        let kind = if family.ends_with("_total") { "counter" } else { "gauge" };
        self.line((family, kind, help), "", labels, value);
    }

    fn line(
        &mut self,
        (family, kind, help): (&'static str, &str, &str),
        suffix: &str,
        labels: &Labels,
        value: impl Display,
    ) {
        let head = || format!("# HELP millrace_{family} {help}\n# TYPE millrace_{family} {kind}\n");
        let escaped =
            |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let labels = Vec::from_iter(
            labels.iter().map(|(name, text)| format!("{name}=\"{}\"", escaped(text))),
        );
        let _ = writeln!(
            self.0.entry(family).or_insert_with(head),
            "millrace_{family}{suffix}{{{}}} {value}",
            labels.join(",")
        );
    }

    fn add_job(&mut self, job: &Labels, activity: &Activity) {
        for source in &activity.sources {
            let labels = [job, &[("table", &source.table)]].concat();
            self.add(
                "rows_read_total",
                "Rows and changes read from a source table.",
                &labels,
                source.rows_read,
            );
            self.add(
                "rows_rejected_total",
                "Rows put in the dead-letter file.",
                &labels,
                source.rows_rejected,
            );
        }
        for target in &activity.targets {
            let labels = [job, &[("sink", &target.sink), ("table", &target.table)]].concat();
            self.add(
                "rows_written_total",
                "Rows written to a target table.",
                &labels,
                target.rows_written,
            );
        }
        if let Some(lag) = activity.lag_seconds {
            self.add(
                "lag_seconds",
                "How long after their commit the latest changes were applied.",
                job,
                lag,
            );
        }
    }

    /// Of one tenant, or of the whole server.
    pub(crate) fn of_server(app: &App, only: Option<&str>) -> Self {
        let mut metrics = Metrics::default();
        for tenant in
            app.all_tenants().iter().filter(|own| only.is_none_or(|name| name == own.name))
        {
            let (own, usage, mut counts) =
                (("tenant", &*tenant.name), app.governor.usage(&tenant.name), [0, 0]);
            metrics.add(
                "tenant_cpu_seconds_total",
                "CPU time of a tenant's processes.",
                &[own],
                usage.cpu_seconds,
            );
            metrics.add(
                "tenant_memory_bytes",
                "Memory of a tenant's processes.",
                &[own],
                usage.memory_bytes,
            );
            for entry in app.queue.of(tenant) {
                let live = lock(&entry.live);
                counts[0] += u32::from(live.run.state == State::Queued);
                if live.run.state == State::Running {
                    counts[1] += 1;
                    metrics.add_job(
                        &[own, ("pipeline", &entry.pipeline)],
                        &live.trace.course.activity,
                    );
                }
            }
            for (state, count) in ["queued", "running"].into_iter().zip(counts) {
                metrics.add("runs", "Runs that have not ended.", &[own, ("state", state)], count);
            }
            for schedule in lock(&tenant.schedules).values() {
                let labels = [own, ("pipeline", &schedule.pipeline)];
                metrics.add(
                    "schedule_failures",
                    "Scheduled runs that have failed in a row.",
                    &labels,
                    schedule.failures,
                );
            }
        }
        let family = ("http_request_seconds", "histogram", "How long requests took.");
        for ((route, status), (counts, sum)) in
            lock(&app.requests.0).iter().filter(|_| only.is_none())
        {
            let labels = [("route", &**route), ("status", &status.to_string())];
            for (bound, count) in BUCKETS.iter().zip(counts) {
                let bound = bound.to_string().replace("inf", "+Inf");
                metrics.line(family, "_bucket", &[&labels[..], &[("le", &bound)]].concat(), count);
            }
            metrics.line(family, "_sum", &labels, sum);
            metrics.line(family, "_count", &labels, counts[BUCKETS.len() - 1]);
        }
        metrics
    }
}

impl IntoResponse for Metrics {
    fn into_response(self) -> Response {
        let text = String::from_iter(self.0.into_values());
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response()
    }
}

/// How many were within each bucket, and their seconds together.
type Histogram = ([u64; BUCKETS.len()], f64);

/// By route and status.
#[derive(Default)]
pub(crate) struct Requests(Mutex<BTreeMap<(String, u16), Histogram>>);

impl Requests {
    pub(crate) fn count(&self, route: &str, status: u16, time: Duration) {
        let (mut all, seconds) = (lock(&self.0), time.as_secs_f64());
        let (counts, sum) = all.entry((route.into(), status)).or_default();
        counts
            .iter_mut()
            .zip(BUCKETS)
            .for_each(|(count, bound)| *count += u64::from(seconds <= bound));
        *sum += seconds;
    }
}

/// Answers `/metrics`, `/healthz` and `/readyz` for one job until the process ends. Gives its URL.
pub async fn serve_metrics(
    address: SocketAddr,
    pipeline: String,
    activity: Arc<dyn Fn() -> Activity + Send + Sync>,
) -> anyhow::Result<String> {
    let begun = activity.clone();
    let ready = async move || match begun().has_begun {
        true => (axum::http::StatusCode::OK, "ready\n"),
        false => (axum::http::StatusCode::SERVICE_UNAVAILABLE, "starting\n"),
    };
    let metrics = async move || {
        let mut metrics = Metrics::default();
        metrics.add_job(&[("pipeline", &pipeline)], &activity());
        metrics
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
