//! A running job's counters, for its server or its metrics.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use millrace_engine::{Metrics, Party, SinkProgress, Stage, Wait};
use millrace_model::TableId;
use millrace_plan::Plan;
use millrace_server::{
    Activity, ComponentActivity, SinkActivity, SourceActivity, TargetActivity, Waiting,
};

/// How many rows the source expects in each table.
pub(crate) type Estimates = HashMap<TableId, u64>;

pub(crate) struct Gauge {
    metrics: Arc<Metrics>,
    /// With the sinks' names.
    planned: Mutex<(Estimates, Vec<String>)>,
}

impl Gauge {
    pub(crate) fn new(metrics: Arc<Metrics>) -> Self {
        Gauge { metrics, planned: Mutex::default() }
    }

    pub(crate) fn calibrate(&self, plan: &Plan) -> Estimates {
        let flows = plan.sinks.iter().flat_map(|sink| &sink.flows);
        let estimates =
            Estimates::from_iter(flows.map(|flow| (flow.id().clone(), flow.source.estimated_rows)));
        let names = plan.sinks.iter().map(|sink| sink.name.clone()).collect();
        *self.planned.lock().unwrap_or_else(PoisonError::into_inner) = (estimates.clone(), names);
        estimates
    }

    pub(crate) fn read(&self) -> Activity {
        let (estimates, sinks) = &*self.planned.lock().unwrap_or_else(PoisonError::into_inner);
        let position = self.metrics.position().map(|position| position.to_string());
        let backfills = self.metrics.backfills();
        let sources = self.metrics.read().into_iter().map(|read| SourceActivity {
            rows_expected: match backfills.get(&read.table) {
                Some(progress) => Some(read.rows + progress.expected_rows - progress.rows),
                None => estimates
                    .get(&read.table)
                    .filter(|_| position.is_none())
                    .map(|rows| read.rows.max(*rows)),
            },
            table: read.table.to_string(),
            rows_read: read.rows,
            rows_rejected: read.rejected,
        });
        let targets = self.metrics.written().into_iter().filter_map(|(sink, written, _)| {
            Some(TargetActivity {
                table: written.table.to_string(),
                sink: sinks.get(sink)?.clone(),
                rows_written: written.rows,
            })
        });
        let (sources, targets) = (Vec::from_iter(sources), Vec::from_iter(targets));
        let (retention, sinks) = (self.metrics.retention(), sinks_of(&self.metrics));
        let longest_lag = sinks.iter().filter_map(|sink| sink.lag_seconds).reduce(f64::max);
        Activity {
            rows_read: sources.iter().map(|source| source.rows_read).sum(),
            rows_written: targets.iter().map(|target| target.rows_written).sum(),
            rows_rejected: sources.iter().map(|source| source.rows_rejected).sum(),
            lag_seconds: self.metrics.lag().map(|lag| lag.as_secs_f64()),
            retained_bytes: retention.retained_bytes,
            log_remaining_bytes: retention.remaining_bytes,
            log_remaining_seconds: retention
                .period
                .zip(longest_lag)
                .map(|(period, lag)| (period.as_secs_f64() - lag).max(0.0)),
            waiting: waiting(&self.metrics),
            restarts: self.metrics.restarts(),
            backfills: backfills.len() as u64,
            backfill_remaining_rows: backfills
                .values()
                .map(|progress| progress.expected_rows - progress.rows)
                .sum(),
            sinks,
            has_begun: self.metrics.stage() >= Stage::Begun,
            position,
            sources,
            targets,
            components: components(&self.metrics),
        }
    }
}

pub(crate) fn waiting(metrics: &Metrics) -> Option<Waiting> {
    let Wait { party, duration, is_retrying } = metrics.waits.current()?;
    let (on, name, table) = match party {
        Some(Party::Source) => ("source", None, None),
        Some(Party::Component(name)) => ("component", Some(name), None),
        Some(Party::Sink(name)) => ("sink", Some(name), None),
        Some(Party::Target { sink, table }) => ("sink", Some(sink), Some(table.to_string())),
        None => ("unknown", None, None),
    };
    Some(Waiting { on: on.into(), name, table, seconds: duration.as_secs_f64(), is_retrying })
}

fn sinks_of(metrics: &Metrics) -> Vec<SinkActivity> {
    let sinks =
        metrics.sinks().into_iter().map(|SinkProgress { name, commits, commit_time, lag }| {
            SinkActivity {
                name,
                commits,
                commit_seconds: commit_time.as_secs_f64(),
                lag_seconds: lag.map(|lag| lag.as_secs_f64()),
            }
        });
    sinks.collect()
}

pub(crate) fn components(metrics: &Metrics) -> Vec<ComponentActivity> {
    let costs = metrics.components().into_iter().map(|cost| ComponentActivity {
        name: cost.name,
        line: cost.line,
        rows: cost.rows,
        seconds: cost.time.as_secs_f64(),
        peak_memory_bytes: cost.peak_memory_bytes,
    });
    costs.collect()
}
