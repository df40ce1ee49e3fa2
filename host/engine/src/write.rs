//! One writer's task in a copy: takes batches from its queue, checks their keys, and writes them.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::{ArrayRef, RecordBatch, UInt32Array};
use millrace_model::{Cells, Diagnostic, TableId, Unstorable, Writer, describe_key, write_key};
use millrace_plan::Flow;
use tokio::sync::mpsc::Receiver;
use tokio::task::block_in_place;

use crate::channel::{Refusals, explain, halves};
use crate::collisions::{Collision, SeenKeys};
use crate::lane::Share;
use crate::wiring::{Shared, Stored};

/// How many keys all of a sink's writers together hold in memory, at about 24 bytes each.
const KEYS_IN_MEMORY: usize = 900_000;

pub(crate) struct Delivery {
    pub(crate) flow: Arc<Flow>,
    pub(crate) stored: Arc<Stored>,
    pub(crate) rows: RecordBatch,
    /// For a dead letter: the source's batch, and each row's place in it.
    pub(crate) origin: Option<(RecordBatch, UInt32Array)>,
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
        shared: &Shared,
        share: &Share,
        mut queue: Receiver<Delivery>,
    ) -> Result<()> {
        while let Some(delivery) = queue.recv().await {
            if delivery.stored.check_keys {
                self.check_keys(&delivery).await?;
            }
            let Delivery { flow, stored, rows, origin } = &delivery;
            for (row, why) in
                write(self.writer.as_mut(), stored, rows, origin.is_some(), |_| flow.id()).await?
            {
                origin.iter().try_for_each(|(rows, parents)| {
                    shared.reject(share.letter(flow, rows, parents.value(row) as usize), &why)
                })?;
            }
        }
        if let Some(collision) =
            block_in_place(|| self.seen.finish()).context(self.scratch_error)?
        {
            return Err(collided(collision, &self.numbers).into());
        }
        self.writer
            .flush()
            .await
            .with_context(|| format!("cannot finish writing to the sink `{}`", share.wiring.sink))
    }

    async fn check_keys(&mut self, Delivery { flow, stored, rows, .. }: &Delivery) -> Result<()> {
        let [target, source] = [stored.id(), flow.id()].map(|id| {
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

/// `source_of` names each row's source table. Unless it `tolerates` them, fails at the first row
/// that the sink refuses.
pub(crate) async fn write<'a>(
    writer: &mut dyn Writer,
    stored: &Stored,
    rows: &RecordBatch,
    tolerates: bool,
    source_of: impl Fn(usize) -> &'a TableId,
) -> Result<Refusals> {
    let (total, mut refusals) = (rows.num_rows(), Refusals::new());
    let most = stored.settings.batch_rows.unwrap_or(usize::MAX);
    let mut parts: Vec<_> =
        (0..total).step_by(most).map(|start| (start, most.min(total - start))).rev().collect();
    while let Some((start, count)) = parts.pop() {
        let part = rows.slice(start, count);
        let error = match writer.write(&stored.placement, &part).await {
            Ok(written) => {
                stored.written.add(count, written.altered_values);
                continue;
            }
            Err(error) => error,
        };
        match error.downcast_ref::<Unstorable>().map(|own| own.row.is_some()) {
            Some(is_located) if count > 1 && (tolerates || !is_located) => {
                parts.extend(halves(start, count))
            }
            Some(_) if tolerates => refusals.push((
                start,
                write_failure(stored, &part, error, |_| source_of(start)).downcast()?,
            )),
            _ => return Err(write_failure(stored, &part, error, |row| source_of(start + row))),
        }
    }
    Ok(refusals)
}

/// Like [`write`], but a row that the sink could not have stored counts as not found.
pub(crate) async fn delete<'a>(
    writer: &mut dyn Writer,
    stored: &Stored,
    rows: &RecordBatch,
    tolerates: bool,
    source_of: impl Fn(usize) -> &'a TableId,
) -> Result<u64> {
    let (mut deleted, mut parts) = (0, vec![(0, rows.num_rows())]);
    while let Some((start, count)) = parts.pop().filter(|(_, count)| *count > 0) {
        let part = rows.slice(start, count);
        match writer.delete(&stored.placement, &part).await {
            Ok(count) => deleted += count,
            Err(error) if tolerates && error.is::<Unstorable>() => {
                parts.extend(halves(start, count).into_iter().filter(|_| count > 1))
            }
            Err(error) => {
                return Err(write_failure(stored, &part, error, |row| source_of(start + row)));
            }
        }
    }
    Ok(deleted)
}

/// A writer's error about `rows`, with the table and, for one value, its source and key.
fn write_failure<'a>(
    stored: &Stored,
    rows: &RecordBatch,
    error: anyhow::Error,
    source_of: impl Fn(usize) -> &'a TableId,
) -> anyhow::Error {
    match error.downcast::<Unstorable>() {
        Ok(value) => {
            explain(source_of(value.row.unwrap_or(0)), value, stored.schema(), rows).into()
        }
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
