//! Where the rows of one snapshot go. Lanes and writers read this, and nothing else of a sink task.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use arrow_array::RecordBatch;
use millrace_model::{Change, Operation, Position, TableId};
use millrace_plan::Flow;

use crate::operators::Dataflow;
use crate::review::Marks;
use crate::runtime::dead_letters::Letter;
use crate::sink::SinkTask;

pub(super) struct Destinations {
    /// In the snapshot's order.
    pub(super) tables: Vec<TableId>,
    /// How many rows of each have been read.
    pub(super) rows_read: Vec<AtomicU64>,
    pub(super) sinks: Vec<Destination>,
}

pub(super) struct Destination {
    pub(super) dataflow: Dataflow,
    /// For each of the snapshot's tables, what the sink does with it.
    pub(super) uses: Vec<Option<Use>>,
    /// The snapshot's position, if that is known.
    pub(super) position: Option<String>,
    /// In a change log, the number that all of the snapshot's rows get.
    sequence: Option<u64>,
    /// In a history, the time from which they hold.
    time: Option<i64>,
}

/// What one sink does with one table's rows.
#[derive(Clone)]
pub(super) struct Use {
    /// Otherwise they are read only for their marks.
    pub(super) is_written: bool,
    /// By target.
    pub(super) marks: BTreeMap<TableId, Arc<Marks>>,
}

impl Destinations {
    /// `use_of` is given the indices of a sink and of a table.
    pub(super) fn new(
        tables: Vec<TableId>,
        tasks: &[SinkTask],
        (position, read_at): (Option<&Position>, Option<i64>),
        use_of: impl Fn(usize, usize) -> Option<Use>,
    ) -> Arc<Self> {
        let sinks = tasks.iter().enumerate().map(|(sink, task)| Destination {
            dataflow: task.dataflow.clone(),
            uses: (0..tables.len()).map(|table| use_of(sink, table)).collect(),
            position: position.map(ToString::to_string),
            sequence: task.scope.is_change_log().then_some(task.checkpoint.log.sequence),
            time: task
                .scope
                .rule()
                .keeps_history()
                .then(|| read_at.unwrap_or(task.checkpoint.log.clock.latest())),
        });
        let rows_read = tables.iter().map(|_| AtomicU64::new(0)).collect();
        Arc::new(Destinations { sinks: sinks.collect(), rows_read, tables })
    }
}

impl Destination {
    /// What each of the snapshot's rows is to this sink.
    pub(super) fn change(&self) -> Change<'_> {
        match self.position.as_deref().zip(self.sequence) {
            Some((position, sequence)) => {
                Change { operation: Operation::Snapshot, position, sequence, time: None }
            }
            None => Change { time: self.time, ..Change::UNLOGGED },
        }
    }

    pub(super) fn letter(&self, flow: &Flow, rows: &RecordBatch, row: usize) -> Letter {
        Letter::new(&self.dataflow.sink, &flow.source.table, rows, row, self.position.as_deref())
    }
}
