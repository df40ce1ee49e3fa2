//! One reader's share of the work between the source and the writers' queues.

use std::sync::Arc;

use anyhow::Result;
use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::SchemaRef;
use millrace_model::record_batch;
use millrace_model::{
    Batch, Cells, Diagnostic, Schema, TableId, Unstorable, arrow_schema, describe_key,
};
use millrace_plan::{Flow, Plan};
use millrace_sandbox::{Rejection, Sandbox};
use tokio::sync::mpsc::{Receiver, Sender};

use crate::Progress;
use crate::change_log;
use crate::components::Components;
use crate::copy::Label;
use crate::partition::Partitioner;
use crate::route::{Routes, shape};
use crate::text::Text;
use crate::throttle::Throttle;
use crate::transform::Transforms;
use crate::write::Delivery;

/// What all lanes and writers of a job read.
pub(crate) struct Shared {
    pub(crate) plan: Plan,
    pub(crate) components: Components,
    pub(crate) text: Text,
    pub(crate) sandbox: Sandbox,
    pub(crate) throttle: Throttle,
    /// The job writes a change log.
    pub(crate) appends_changes: bool,
    pub(crate) progress: Arc<Progress>,
    /// By sink, then by target.
    pub(crate) stored: Vec<Vec<Stored>>,
}

/// How one target's rows reach one sink.
pub(crate) struct Stored {
    pub(crate) arrow: SchemaRef,
    pub(crate) check_keys: bool,
    partitioner: Partitioner,
}

impl Stored {
    pub(crate) fn for_plan(plan: &Plan) -> Vec<Vec<Stored>> {
        let sinks = plan.sinks.iter().map(|sink| {
            let targets = plan.targets.iter().zip(&sink.placements).map(|(target, placement)| {
                let (planned, stored) = (&target.table.schema, &placement.table.schema);
                // A table that was there before may equate keys that the source keeps apart.
                let coarser = stored.key_columns().into_iter().enumerate().any(|(part, column)| {
                    let encoding =
                        |schema: &Schema| schema.columns[column].data_type.encoding().cloned();
                    stored.key_part_folds(part) && encoding(stored) != encoding(planned)
                });
                let check_keys = target.keys_may_collide || coarser;
                let partitioner = Partitioner::new(placement, check_keys);
                Stored { arrow: arrow_schema(stored), check_keys, partitioner }
            });
            targets.collect()
        });
        sinks.collect()
    }
}

/// A flow, with what its operators need of the job.
#[derive(Clone, Copy)]
pub(crate) struct FlowContext<'a> {
    pub(crate) shared: &'a Shared,
    pub(crate) index: usize,
}

impl<'a> FlowContext<'a> {
    pub(crate) fn flow(self) -> &'a Flow {
        &self.shared.plan.flows[self.index]
    }

    pub(crate) fn table(self) -> &'a TableId {
        &self.flow().source.table.id
    }

    /// A column of `rows` with its text in UTF-8.
    pub(crate) fn decoded(
        self,
        schema: &Schema,
        rows: &RecordBatch,
        column: usize,
    ) -> Result<ArrayRef, Diagnostic> {
        let (data_type, replaced) =
            (&schema.columns[column].data_type, self.shared.progress.replaced(self.index));
        let decoded = self.shared.text.decode(rows.column(column), data_type, column, replaced);
        decoded.map_err(|error| self.explain(error, schema, rows))
    }

    pub(crate) fn explain(
        self,
        error: Unstorable,
        schema: &Schema,
        rows: &RecordBatch,
    ) -> Diagnostic {
        let (table, key) = (self.table(), describe_key(schema, rows, error.row));
        let subject = match error.column {
            Some(index) => {
                let column = &schema.columns[index];
                let value = Cells::new(rows.column(index), &column.data_type).get(error.row);
                format!("{table}.{} holds {value} ({key}), which", column.name)
            }
            None => format!("{table} has a row ({key}) which"),
        };
        Diagnostic::new(format!("{subject} {}", error.reason)).help(error.help)
    }

    pub(crate) fn rejected(
        self,
        component: usize,
        rejection: Rejection,
        schema: &Schema,
        rows: &RecordBatch,
    ) -> Diagnostic {
        let (name, key) =
            (self.shared.components.name(component), describe_key(schema, rows, rejection.row));
        let message = format!(
            "component {name} rejected a row of {} ({key}): {}",
            self.table(),
            rejection.message
        );
        Diagnostic::new(message).help("mend the row, or change the component's config to take it")
    }
}

/// Runs on a thread of its own until `batches` ends or a writer has gone, whose own error
/// is the one to report. `queues` is by sink, then by writer.
pub(crate) fn run(
    shared: &Shared,
    mut batches: Receiver<Batch>,
    queues: &[Vec<Sender<Delivery>>],
    label: &Label,
) -> Result<()> {
    // Readers go table by table, so only one table's guests are alive at a time.
    let mut open: Option<(usize, Transforms, Routes)> = None;
    while let Some(Batch { table, rows }) = batches.blocking_recv() {
        let context = FlowContext { shared, index: table };
        let (_, transforms, routes) = match open.take().filter(|(open, ..)| *open == table) {
            Some(same) => open.insert(same),
            None => open.insert((table, Transforms::open(context)?, Routes::open(context)?)),
        };
        shared.progress.add_read(table, rows.num_rows());
        let rows = transforms.apply(context, rows, |_| Ok(()))?;
        for (outlet, rows) in routes.split(context, &rows)? {
            for (sink, writers) in queues.iter().enumerate() {
                let Stored { arrow, partitioner, .. } = &shared.stored[sink][outlet.target];
                let mut columns = shape(context, outlet, sink, &rows)?;
                if let Some((position, sequence)) = label {
                    columns.extend(change_log::of_snapshot(position, *sequence, rows.num_rows()));
                }
                let rows = record_batch(arrow, columns, rows.num_rows())?;
                for (writer, rows) in partitioner.split(&rows, outlet.target, writers.len())? {
                    let delivery = Delivery { flow: table, target: outlet.target, rows };
                    if writers[writer].blocking_send(delivery).is_err() {
                        return Ok(());
                    }
                }
            }
        }
    }
    Ok(())
}
