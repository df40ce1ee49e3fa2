//! Counters that a running job advances and anyone may read.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use std::sync::{Mutex, PoisonError};

use millrace_model::Position;
use millrace_plan::Plan;

pub struct Progress {
    flows: Vec<Counter>,
    /// By sink, then by target.
    targets: Vec<Vec<Counter>>,
    stage: Mutex<Stage>,
    position: Mutex<Option<Position>>,
}

/// How far a run has come, which decides what a failure means.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    #[default]
    Planned,
    /// It is its sinks' writer.
    Claimed,
    /// The sink has the request's starting point.
    Begun,
    Committed,
}

#[derive(Default)]
struct Counter {
    rows: AtomicU64,
    altered_values: AtomicU64,
}

impl Progress {
    pub fn new(plan: &Plan) -> Self {
        let counters = |count: usize| (0..count).map(|_| Counter::default()).collect();
        let targets = plan.sinks.iter().map(|_| counters(plan.targets.len())).collect();
        Progress {
            flows: counters(plan.flows.len()),
            targets,
            stage: Mutex::default(),
            position: Mutex::default(),
        }
    }

    pub fn stage(&self) -> Stage {
        *self.stage.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The committed position, once the job reads the log.
    pub fn position(&self) -> Option<Position> {
        self.position.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(crate) fn reach(&self, stage: Stage) {
        *self.stage.lock().unwrap_or_else(PoisonError::into_inner) = stage;
    }

    pub(crate) fn note_position(&self, position: &Position) {
        *self.position.lock().unwrap_or_else(PoisonError::into_inner) = Some(position.clone());
    }

    pub fn rows_read(&self, flow: usize) -> u64 {
        self.flows[flow].rows.load(Relaxed)
    }

    /// Values in which `unmapped-text: replace` changed a character, once for each conversion.
    pub fn replaced_values(&self, flow: usize) -> u64 {
        self.flows[flow].altered_values.load(Relaxed)
    }

    pub fn rows_written(&self, sink: usize, target: usize) -> u64 {
        self.targets[sink][target].rows.load(Relaxed)
    }

    /// Values that the sink's options let it change.
    pub fn altered_values(&self, sink: usize, target: usize) -> u64 {
        self.targets[sink][target].altered_values.load(Relaxed)
    }

    pub fn total_read(&self) -> u64 {
        self.flows.iter().map(|counter| counter.rows.load(Relaxed)).sum()
    }

    pub fn total_written(&self) -> u64 {
        self.targets.iter().flatten().map(|counter| counter.rows.load(Relaxed)).sum()
    }

    pub(crate) fn add_read(&self, flow: usize, rows: usize) {
        self.flows[flow].rows.fetch_add(rows as u64, Relaxed);
    }

    pub(crate) fn replaced(&self, flow: usize) -> &AtomicU64 {
        &self.flows[flow].altered_values
    }

    pub(crate) fn add_written(&self, sink: usize, target: usize, rows: usize, altered_values: u64) {
        let counter = &self.targets[sink][target];
        counter.rows.fetch_add(rows as u64, Relaxed);
        counter.altered_values.fetch_add(altered_values, Relaxed);
    }
}
