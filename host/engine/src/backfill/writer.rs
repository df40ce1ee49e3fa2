//! One writer's task in a backfill: takes rows from its queue, checks their keys, and writes them.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::{RecordBatch, UInt32Array};
use millrace_model::{ChangeBatch, Diagnostic, TableId, Writer, describe_key, write_key};
use millrace_plan::Flow;
use tokio::sync::mpsc::Receiver;

use super::destination::Destination;
use crate::operators::PlacedTarget;
use crate::operators::collisions::{Collision, SeenKeys};
use crate::runtime::JobContext;
use crate::runtime::cpu::compute;
use crate::runtime::spill::scratch_error;
use crate::sink::write::{comparable_key, key_cells, write};

/// How many keys all of a sink's writers together hold in memory, at about 24 bytes each.
const KEYS_IN_MEMORY: usize = 900_000;

/// Rows for one target, on their way from a lane to a writer.
pub(super) struct Parcel {
    pub(super) flow: Arc<Flow>,
    pub(super) placed: Arc<PlacedTarget>,
    pub(super) rows: RecordBatch,
    /// For a dead letter: the source's batch, and each row's place in it.
    pub(super) origin: Option<(RecordBatch, UInt32Array)>,
}

pub(super) struct WriterTask {
    writer: Box<dyn Writer>,
    seen: SeenKeys,
    /// The numbers by which `seen` knows sources and targets.
    numbers: HashMap<TableId, usize>,
    scratch_error: String,
}

impl WriterTask {
    pub(super) fn new(writer: Box<dyn Writer>, writers: usize, folder: &Path) -> Self {
        let seen = SeenKeys::new(KEYS_IN_MEMORY / writers, folder.into());
        WriterTask { writer, seen, numbers: HashMap::new(), scratch_error: scratch_error(folder) }
    }

    pub(super) async fn run(
        mut self,
        job: &JobContext,
        destination: &Destination,
        mut queue: Receiver<Parcel>,
    ) -> Result<()> {
        while let Some(parcel) = queue.recv().await {
            if parcel.placed.check_keys {
                self.check_keys(&parcel).await?;
            }
            let Parcel { flow, placed, rows, origin } = &parcel;
            let batch = ChangeBatch::uniform(rows.clone(), destination.change());
            for (row, why) in
                write(self.writer.as_mut(), placed, &batch, origin.is_some(), |_| flow.id()).await?
            {
                origin.iter().try_for_each(|(rows, parents)| {
                    job.reject(destination.letter(flow, rows, parents.value(row) as usize), &why)
                })?;
            }
        }
        if let Some(collision) = compute(|| self.seen.finish()).context(self.scratch_error)? {
            return Err(collided(collision, &self.numbers).into());
        }
        self.writer.flush().await.with_context(|| {
            format!("cannot finish writing to the sink `{}`", destination.dataflow.sink)
        })
    }

    async fn check_keys(&mut self, Parcel { flow, placed, rows, .. }: &Parcel) -> Result<()> {
        let [target, source] = [placed.id(), flow.id()].map(|id| {
            let next = self.numbers.len();
            *self.numbers.entry(id.clone()).or_insert(next)
        });
        let parts = comparable_key(self.writer.as_mut(), placed, rows).await?;
        let (parts, mut key) = (key_cells(placed, &parts), Vec::new());
        for row in 0..rows.num_rows() {
            write_key(&mut key, &parts, row);
            let collision =
                self.seen.insert(target, source, &key, || describe_key(placed.schema(), rows, row));
            if let Some(collision) = collision.with_context(|| self.scratch_error.clone())? {
                return Err(collided(collision, &self.numbers).into());
            }
        }
        Ok(())
    }
}

fn collided(
    Collision { target, flows, key }: Collision,
    numbers: &HashMap<TableId, usize>,
) -> Diagnostic {
    let name = |number| {
        numbers
            .iter()
            .find(|(_, known)| **known == number)
            .map(|(id, _)| id.to_string())
            .unwrap_or_default()
    };
    let (target, mut sources) = (name(target), flows.map(name));
    sources.sort();
    let [first, second] = sources;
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
