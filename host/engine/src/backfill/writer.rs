//! One writer's task in a backfill: takes rows from its queue, checks their keys, and writes them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::{RecordBatch, UInt32Array};
use millrace_model::{ChangeBatch, Diagnostic, TableId, Writer, describe_key, write_key};
use millrace_plan::Flow;
use tokio::sync::mpsc::Receiver;

use super::destination::Destination;
use crate::operators::PlacedTarget;
use crate::operators::collisions::{Collision, SeenKeys, collided};
use crate::review::{Event, Given, Marks, source_row_ids};
use crate::runtime::cpu::compute;
use crate::runtime::spill::scratch_error;
use crate::runtime::{JobContext, Party};
use crate::sink::write::{comparable_key, key_cells, write};

/// How many keys all of a sink's writers together hold in memory, at about 24 bytes each.
const KEYS_IN_MEMORY: usize = 900_000;

/// Rows for one target, on their way from a lane to a writer.
pub(super) struct Parcel {
    pub(super) flow: Arc<Flow>,
    pub(super) placed: Arc<PlacedTarget>,
    pub(super) rows: RecordBatch,
    /// The source's batch, and each row's place in it.
    pub(super) origin: Option<(RecordBatch, UInt32Array)>,
    pub(super) is_written: bool,
    pub(super) marks: Option<Arc<Marks>>,
}

pub(super) struct WriterTask {
    writer: Box<dyn Writer>,
    /// For a snapshot of one moment. The chunks of a backfill are checked by their marks.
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

    /// Gives the writer back once all is flushed.
    pub(super) async fn run(
        mut self,
        job: &JobContext,
        destination: &Destination,
        mut queue: Receiver<Parcel>,
    ) -> Result<Box<dyn Writer>> {
        while let Some(parcel) = queue.recv().await {
            let _open = parcel.placed.open_calls.begin();
            let refused = match parcel.is_written {
                true => self.write(job, destination, &parcel).await?,
                false => BTreeSet::new(),
            };
            self.mark(&parcel, &refused).await?;
        }
        if let Some(collision) = compute(|| self.seen.finish()).context(self.scratch_error)? {
            return Err(explain(collision, &self.numbers).into());
        }
        let sink = &destination.dataflow.sink;
        job.metrics
            .waits
            .on(Party::Sink(sink.clone()), self.writer.flush())
            .await
            .with_context(|| format!("cannot finish writing to the sink `{sink}`"))?;
        Ok(self.writer)
    }

    /// Gives the rows that have become dead letters.
    async fn write(
        &mut self,
        job: &JobContext,
        destination: &Destination,
        parcel: &Parcel,
    ) -> Result<BTreeSet<usize>> {
        let Parcel { flow, placed, rows, origin, marks, .. } = parcel;
        if placed.check_keys && !marks.as_ref().is_some_and(|marks| marks.checks_keys()) {
            self.check_keys(parcel).await?;
        }
        let (batch, tolerates) = (
            ChangeBatch::uniform(rows.clone(), destination.change()),
            destination.dataflow.dead_letters,
        );
        let refusals =
            write(self.writer.as_mut(), placed, &batch, tolerates, |_| flow.id()).await?;
        job.reject(refusals.iter().filter_map(|(row, why)| {
            let (rows, parents) = origin.as_ref()?;
            Some((destination.letter(flow, rows, parents.value(*row) as usize), why.clone()))
        }))?;
        Ok(refusals.into_iter().map(|(row, _)| row).collect())
    }

    /// A refused row gets no mark, so that its old values do not pass for its present ones.
    async fn mark(&mut self, parcel: &Parcel, refused: &BTreeSet<usize>) -> Result<()> {
        let Parcel { flow, rows, origin, marks: Some(marks), .. } = parcel else { return Ok(()) };
        let origin = origin.as_ref().filter(|_| marks.checks_keys());
        let ids = origin.map(|(rows, parents)| source_row_ids(flow, rows, parents));
        let given = (0..rows.num_rows()).filter(|row| !refused.contains(row)).map(|row| Given {
            row,
            source: flow.id(),
            source_row: ids.as_ref().map_or(0, |ids| ids[row]),
            event: Event::Read,
        });
        marks.add(self.writer.as_mut(), rows, &Vec::from_iter(given)).await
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
                return Err(explain(collision, &self.numbers).into());
            }
        }
        Ok(())
    }
}

fn explain(
    Collision { target, flows, key }: Collision,
    numbers: &HashMap<TableId, usize>,
) -> Diagnostic {
    let names = BTreeMap::from_iter(numbers.iter().map(|(id, number)| (*number, id)));
    collided(names[&target], flows.map(|flow| names[&flow]), &key)
}
