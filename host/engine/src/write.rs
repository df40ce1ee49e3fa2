//! One writer's task: takes batches from its queue, checks their keys, and writes them.

use std::path::Path;

use anyhow::{Context, Result};
use arrow_array::RecordBatch;
use millrace_model::{Cells, Diagnostic, Unstorable, Writer, describe_key, write_key};
use millrace_plan::Plan;
use tokio::sync::mpsc::Receiver;
use tokio::task::block_in_place;

use crate::collisions::{Collision, SeenKeys};
use crate::lane::{FlowContext, Shared};

/// How many keys all of a sink's writers together hold in memory, at about 24 bytes each.
const KEYS_IN_MEMORY: usize = 900_000;

pub(crate) struct Delivery {
    pub(crate) flow: usize,
    pub(crate) target: usize,
    pub(crate) rows: RecordBatch,
}

pub(crate) struct WriterTask {
    sink: usize,
    writer: Box<dyn Writer>,
    seen: SeenKeys,
    scratch_error: String,
}

impl WriterTask {
    pub(crate) fn new(sink: usize, writer: Box<dyn Writer>, writers: usize, state: &Path) -> Self {
        let scratch_error =
            format!("cannot keep scratch data in {} (`--state` moves it)", state.display());
        WriterTask {
            sink,
            writer,
            seen: SeenKeys::new(KEYS_IN_MEMORY / writers, state.into()),
            scratch_error,
        }
    }

    pub(crate) async fn run(
        mut self,
        shared: &Shared,
        mut queue: Receiver<Delivery>,
    ) -> Result<()> {
        while let Some(delivery) = queue.recv().await {
            let Delivery { flow, target, ref rows } = delivery;
            if shared.stored[self.sink][target].check_keys {
                self.check_keys(&shared.plan, &delivery).await?;
            }
            let written = self.writer.write(target, rows).await;
            let written = written.map_err(|error| {
                write_failure(shared, (self.sink, target), rows, error, |_| flow)
            })?;
            shared.progress.add_written(self.sink, target, rows.num_rows(), written.altered_values);
        }
        if let Some(collision) =
            block_in_place(|| self.seen.finish()).context(self.scratch_error)?
        {
            return Err(explain(collision, &shared.plan).into());
        }
        let location = &shared.plan.sinks[self.sink].location;
        self.writer.flush().await.with_context(|| format!("cannot finish writing to {location}"))
    }

    async fn check_keys(&mut self, plan: &Plan, delivery: &Delivery) -> Result<()> {
        let Delivery { flow, target, ref rows } = *delivery;
        let schema = &plan.sinks[self.sink].placements[target].table.schema;
        let mut parts = Vec::new();
        for (part, column) in schema.key_columns().into_iter().enumerate() {
            let values = self.writer.comparable(target, part, rows.column(column).clone()).await?;
            parts.push((values, &schema.columns[column].data_type));
        }
        let parts: Vec<_> =
            parts.iter().map(|(values, data_type)| Cells::new(values, data_type)).collect();
        let mut key = Vec::new();
        for row in 0..rows.num_rows() {
            write_key(&mut key, &parts, row);
            let collision =
                self.seen.insert(target, flow, &key, || describe_key(schema, rows, row));
            if let Some(collision) = collision.with_context(|| self.scratch_error.clone())? {
                return Err(explain(collision, plan).into());
            }
        }
        Ok(())
    }
}

/// A writer's error about `rows`, with the table and, for one value, its source and key.
pub(crate) fn write_failure(
    shared: &Shared,
    (sink, target): (usize, usize),
    rows: &RecordBatch,
    error: anyhow::Error,
    flow_of: impl Fn(usize) -> usize,
) -> anyhow::Error {
    let sink = &shared.plan.sinks[sink];
    let table = &sink.placements[target].table;
    match error.downcast::<Unstorable>() {
        Ok(value) => FlowContext { shared, index: flow_of(value.row) }
            .explain(value, &table.schema, rows)
            .into(),
        Err(error) => error.context(format!("cannot write {} to {}", table.id, sink.location)),
    }
}

fn explain(Collision { target, mut flows, key }: Collision, plan: &Plan) -> Diagnostic {
    flows.sort();
    let [first, second] = flows.map(|flow| &plan.flows[flow].source.table.id);
    let target = &plan.targets[target].table.id;
    if first == second {
        Diagnostic::new(format!("two rows of {first} give {target} the same key ({key})"))
            .help("the key that a transform declares must tell rows apart, also under the target's collation")
    } else {
        Diagnostic::new(format!("{first} and {second} both give {target} the key ({key})")).help(
            "add `shard-column: shard` to the route, which puts the source table's name into the key, \
             and drop the target table if it exists",
        )
    }
}
