//! A running job's counters, for its server or its metrics.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use millrace_engine::{Metrics, Stage};
use millrace_model::TableId;
use millrace_plan::Plan;
use millrace_server::{Activity, ComponentActivity, SourceActivity, TargetActivity};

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
        Activity {
            rows_read: sources.iter().map(|source| source.rows_read).sum(),
            rows_written: targets.iter().map(|target| target.rows_written).sum(),
            rows_rejected: sources.iter().map(|source| source.rows_rejected).sum(),
            lag_seconds: self.metrics.lag().map(|lag| lag.as_secs_f64()),
            retained_bytes: self.metrics.retained_bytes(),
            has_begun: self.metrics.stage() >= Stage::Begun,
            position,
            sources,
            targets,
            components: components(&self.metrics),
        }
    }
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
