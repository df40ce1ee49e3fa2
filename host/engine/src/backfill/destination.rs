//! Where the rows of one snapshot go. Lanes and writers read this, and nothing else of a sink task.

use arrow_array::RecordBatch;
use millrace_model::{Change, Operation, Position, TableId};
use millrace_plan::Flow;

use super::phases::is_wanted;
use crate::operators::Dataflow;
use crate::runtime::dead_letters::Letter;
use crate::sink::SinkTask;

pub(super) struct Destinations {
    /// In the snapshot's order.
    pub(super) tables: Vec<TableId>,
    pub(super) sinks: Vec<Destination>,
}

pub(super) struct Destination {
    pub(super) dataflow: Dataflow,
    /// For each of the snapshot's tables, whether the sink gets it.
    pub(super) wanted: Vec<bool>,
    /// The snapshot's position, if that is known.
    position: Option<String>,
    /// In a change log, the number that all of the snapshot's rows get.
    sequence: Option<u64>,
}

impl Destinations {
    pub(super) fn new(
        tables: Vec<TableId>,
        tasks: &[SinkTask],
        position: Option<&Position>,
    ) -> Self {
        let sinks = tasks.iter().map(|task| Destination {
            dataflow: task.dataflow.clone(),
            wanted: tables.iter().map(|id| is_wanted(task, id)).collect(),
            position: position.map(ToString::to_string),
            sequence: task.scope.is_change_log().then_some(task.checkpoint.log.sequence),
        });
        Destinations { sinks: sinks.collect(), tables }
    }
}

impl Destination {
    /// What each of the snapshot's rows is to this sink.
    pub(super) fn change(&self) -> Change<'_> {
        match self.position.as_deref().zip(self.sequence) {
            Some((position, sequence)) => {
                Change { operation: Operation::Snapshot, position, sequence }
            }
            None => Change::UNLOGGED,
        }
    }

    pub(super) fn letter(&self, flow: &Flow, rows: &RecordBatch, row: usize) -> Letter {
        Letter::new(&self.dataflow.sink, &flow.source.table, rows, row, self.position.as_deref())
    }
}
