//! One writer's task in a copy: takes batches from its queue, checks their keys, and writes them.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::{ArrayRef, RecordBatch};
use millrace_model::{Cells, Diagnostic, TableId, Unstorable, Writer, describe_key, write_key};
use tokio::sync::mpsc::Receiver;
use tokio::task::block_in_place;

use crate::channel::explain;
use crate::collisions::{Collision, SeenKeys};
use crate::wiring::Stored;

/// How many keys all of a sink's writers together hold in memory, at about 24 bytes each.
const KEYS_IN_MEMORY: usize = 900_000;

pub(crate) struct Delivery {
    pub(crate) source: TableId,
    pub(crate) stored: Arc<Stored>,
    pub(crate) rows: RecordBatch,
}

pub(crate) struct WriterTask {
    writer: Box<dyn Writer>,
    seen: SeenKeys,
    /// The numbers by which `seen` knows sources and targets.
    numbers: HashMap<TableId, usize>,
    scratch_error: String,
}

impl WriterTask {
    pub(crate) fn new(writer: Box<dyn Writer>, writers: usize, state: &Path) -> Self {
        let scratch_error =
            format!("cannot keep scratch data in {} (`--state` moves it)", state.display());
        let seen = SeenKeys::new(KEYS_IN_MEMORY / writers, state.into());
        WriterTask { writer, seen, numbers: HashMap::new(), scratch_error }
    }

    pub(crate) async fn run(
        mut self,
        location: String,
        mut queue: Receiver<Delivery>,
    ) -> Result<()> {
        while let Some(delivery) = queue.recv().await {
            if delivery.stored.check_keys {
                self.check_keys(&delivery).await?;
            }
            write(self.writer.as_mut(), &delivery.stored, &delivery.rows, |_| &delivery.source)
                .await?;
        }
        if let Some(collision) =
            block_in_place(|| self.seen.finish()).context(self.scratch_error)?
        {
            return Err(collided(collision, &self.numbers).into());
        }
        self.writer.flush().await.with_context(|| format!("cannot finish writing to {location}"))
    }

    async fn check_keys(&mut self, Delivery { source, stored, rows }: &Delivery) -> Result<()> {
        let [target, source] = [stored.id(), source].map(|id| {
            let next = self.numbers.len();
            *self.numbers.entry(id.clone()).or_insert(next)
        });
        let parts = comparable_key(self.writer.as_mut(), stored, rows).await?;
        let (parts, mut key) = (key_cells(stored, &parts), Vec::new());
        for row in 0..rows.num_rows() {
            write_key(&mut key, &parts, row);
            let collision =
                self.seen.insert(target, source, &key, || describe_key(stored.schema(), rows, row));
            if let Some(collision) = collision.with_context(|| self.scratch_error.clone())? {
                return Err(collided(collision, &self.numbers).into());
            }
        }
        Ok(())
    }
}

/// The key's columns, with values whose bytes are equal exactly when the sink takes them for equal.
pub(crate) async fn comparable_key(
    writer: &mut dyn Writer,
    stored: &Stored,
    rows: &RecordBatch,
) -> Result<Vec<ArrayRef>> {
    let mut parts = Vec::new();
    for (part, column) in stored.schema().key_columns().into_iter().enumerate() {
        parts.push(writer.comparable(&stored.placement, part, rows.column(column).clone()).await?);
    }
    Ok(parts)
}

pub(crate) fn key_cells<'a>(stored: &Stored, parts: &'a [ArrayRef]) -> Vec<Cells<'a>> {
    let columns =
        stored.schema().key_columns().into_iter().map(|index| &stored.schema().columns[index]);
    parts
        .iter()
        .zip(columns)
        .map(|(values, column)| Cells::new(values, &column.data_type))
        .collect()
}

/// `source_of` names each row's source table.
pub(crate) async fn write<'a>(
    writer: &mut dyn Writer,
    stored: &Stored,
    rows: &RecordBatch,
    source_of: impl Fn(usize) -> &'a TableId,
) -> Result<()> {
    let written = writer.write(&stored.placement, rows).await;
    let written = written.map_err(|error| write_failure(stored, rows, error, source_of))?;
    stored.written.add(rows.num_rows(), written.altered_values);
    Ok(())
}

/// A writer's error about `rows`, with the table and, for one value, its source and key.
pub(crate) fn write_failure<'a>(
    stored: &Stored,
    rows: &RecordBatch,
    error: anyhow::Error,
    source_of: impl Fn(usize) -> &'a TableId,
) -> anyhow::Error {
    match error.downcast::<Unstorable>() {
        Ok(value) => explain(source_of(value.row), value, stored.schema(), rows).into(),
        Err(error) => error.context(format!("cannot write {} to {}", stored.id(), stored.location)),
    }
}

fn collided(
    Collision { target, flows, key }: Collision,
    numbers: &HashMap<TableId, usize>,
) -> Diagnostic {
    let name = |number| {
        numbers
            .iter()
            .find(|(_, own)| **own == number)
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
