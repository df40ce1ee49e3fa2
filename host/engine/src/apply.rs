//! Takes a stretch of the log through the flows and into the sink.
//!
//! A row's image before a change goes through the same transforms and routers as any row, and
//! removes whatever it gives. The image after adds whatever it gives. That alone makes an update
//! that changes a key, a route or a number of rows come out right.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::Result;
use arrow_array::cast::AsArray;
use arrow_array::types::UInt32Type;
use arrow_array::{ArrayRef, RecordBatch, UInt32Array};
use arrow_select::concat::concat_batches;
use arrow_select::take::{take, take_record_batch};
use millrace_model::{
    Batch, Cells, Changes, Diagnostic, Operation, Writer, describe_key, record_batch,
};
use tokio::task::block_in_place;

use crate::lane::{FlowContext, Shared};
use crate::route::{Routes, shape};
use crate::transform::Transforms;
use crate::write::write_failure;
use crate::{change_log, fold};

/// Each open flow holds guest instances.
const MOST_OPEN_FLOWS: usize = 64;

pub(crate) struct Applier<'a> {
    shared: &'a Shared,
    pub(crate) writer: Box<dyn Writer>,
    open: HashMap<usize, (Transforms, Routes)>,
}

/// One target's rows, each with its index in the log and its flow.
#[derive(Default)]
struct Gathered {
    batches: Vec<RecordBatch>,
    origins: Vec<(u32, usize)>,
}

impl<'a> Applier<'a> {
    pub(crate) fn new(shared: &'a Shared, writer: Box<dyn Writer>) -> Self {
        Applier { shared, writer, open: HashMap::new() }
    }

    /// `sequence` numbers the images of a change log. With `replays`, the targets may have later
    /// changes already.
    pub(crate) async fn apply(
        &mut self,
        changes: &Changes,
        sequence: u64,
        replays: bool,
    ) -> Result<()> {
        for (target, Gathered { batches, origins }) in block_in_place(|| self.gather(changes))? {
            let rows = concat_batches(batches[0].schema_ref(), &batches)?;
            // Shards' changes interleave, and a key may pass from one to another.
            let mut order: Vec<u32> = (0..origins.len() as u32).collect();
            order.sort_by_key(|&row| origins[row as usize].0);
            if self.shared.appends_changes {
                let images: Vec<_> = order.iter().map(|&row| origins[row as usize].0).collect();
                let mut columns = pick(&rows, &order)?.columns().to_vec();
                columns.extend(change_log::of_changes(changes, &images, sequence));
                let rows =
                    record_batch(&self.shared.stored[0][target].arrow, columns, order.len())?;
                self.write(target, &rows, |row| origins[order[row] as usize].1).await?;
                continue;
            }
            let adds = |row: u32| changes.log[origins[row as usize].0 as usize].0.adds();
            let order: Vec<_> = order.into_iter().map(|row| (row, adds(row))).collect();
            self.apply_net(target, &rows, &order, |row| origins[row as usize].1, replays).await?;
        }
        Ok(())
    }

    fn gather(&mut self, changes: &Changes) -> Result<BTreeMap<usize, Gathered>> {
        let mut targets = BTreeMap::<usize, Gathered>::new();
        for (Batch { table, rows }, images) in &changes.batches {
            let context = FlowContext { shared: self.shared, index: *table };
            let changed = images
                .iter()
                .filter(|&&image| changes.log[image as usize].0 != Operation::UpdateBefore);
            self.shared.progress.add_read(*table, changed.count());
            if self.open.len() >= MOST_OPEN_FLOWS && !self.open.contains_key(table) {
                self.open.clear();
            }
            let (transforms, routes) = match self.open.entry(*table) {
                Entry::Occupied(open) => open.into_mut(),
                Entry::Vacant(closed) => {
                    closed.insert((Transforms::open(context)?, Routes::open(context)?))
                }
            };
            let mut images: ArrayRef = Arc::new(UInt32Array::from(images.clone()));
            let rows = transforms.apply(context, rows.clone(), |parents| {
                images = take(&images, parents, None)?;
                Ok(())
            })?;
            // As one more column, each row's place in the log follows it through the routes.
            let columns =
                rows.columns().iter().cloned().chain([images]).map(|array| ("", array, true));
            for (outlet, rows) in
                routes.split(context, &RecordBatch::try_from_iter_with_nullable(columns)?)?
            {
                let gathered = targets.entry(outlet.target).or_default();
                let images = rows.column(rows.num_columns() - 1).as_primitive::<UInt32Type>();
                gathered.origins.extend(images.values().iter().map(|&image| (image, *table)));
                let columns =
                    shape(context, outlet, 0, &rows)?.into_iter().map(|array| ("", array, true));
                gathered.batches.push(RecordBatch::try_from_iter_with_nullable(columns)?);
            }
        }
        Ok(targets)
    }

    async fn apply_net(
        &mut self,
        target: usize,
        rows: &RecordBatch,
        order: &[(u32, bool)],
        flow_of: impl Fn(u32) -> usize,
        replays: bool,
    ) -> Result<()> {
        let shared = self.shared;
        let table = &shared.plan.sinks[0].placements[target].table;
        let (schema, checks) = (&table.schema, shared.stored[0][target].check_keys && !replays);
        let mut key = Vec::new();
        for (part, column) in schema.key_columns().into_iter().enumerate() {
            let values = rows.column(column).clone();
            let values =
                if checks { self.writer.comparable(target, part, values).await? } else { values };
            key.push((values, &schema.columns[column].data_type));
        }
        let key: Vec<_> =
            key.iter().map(|(values, data_type)| Cells::new(values, data_type)).collect();
        let net = if key.is_empty() {
            fold::by_row(&Cells::of(rows, schema), order)
        } else {
            fold::by_key(&key, order)
        };

        if checks
            && let Some(row) = net.repeated.or(self.first_present(target, rows, &net.fresh).await?)
        {
            let source = &shared.plan.flows[flow_of(row)].source.table.id;
            let message = format!(
                "{source} gives {} a key that another row has ({})",
                table.id,
                describe_key(schema, rows, row as usize)
            );
            return Err(Diagnostic::new(message)
                .help("add `shard-column: shard` to the route, and drop the target table")
                .into());
        }
        if !net.deletes.is_empty() {
            let doomed = pick(rows, &net.deletes)?;
            let failure = |error| {
                write_failure(shared, (0, target), &doomed, error, |row| flow_of(net.deletes[row]))
            };
            let deleted = self.writer.delete(target, &doomed).await.map_err(failure)?;
            if key.is_empty() && deleted != net.deletes.len() as u64 {
                let message = format!(
                    "{} has no key, and lacks a row that the source has changed or deleted",
                    table.id
                );
                return Err(Diagnostic::new(message)
                    .help("drop that table to have it copied again")
                    .into());
            }
            shared.progress.add_written(0, target, net.deletes.len(), 0);
        }
        if !net.writes.is_empty() {
            self.write(target, &pick(rows, &net.writes)?, |row| flow_of(net.writes[row])).await?;
        }
        Ok(())
    }

    /// One of `candidates` whose key the target has.
    async fn first_present(
        &mut self,
        target: usize,
        rows: &RecordBatch,
        mut candidates: &[u32],
    ) -> Result<Option<u32>> {
        if candidates.is_empty() || !self.writer.has_any(target, &pick(rows, candidates)?).await? {
            return Ok(None);
        }
        while candidates.len() > 1 {
            let (front, back) = candidates.split_at(candidates.len() / 2);
            candidates =
                if self.writer.has_any(target, &pick(rows, front)?).await? { front } else { back };
        }
        Ok(Some(candidates[0]))
    }

    async fn write(
        &mut self,
        target: usize,
        rows: &RecordBatch,
        flow_of: impl Fn(usize) -> usize,
    ) -> Result<()> {
        let written = self.writer.write(target, rows).await;
        let written = written
            .map_err(|error| write_failure(self.shared, (0, target), rows, error, flow_of))?;
        self.shared.progress.add_written(0, target, rows.num_rows(), written.altered_values);
        Ok(())
    }
}

fn pick(rows: &RecordBatch, indices: &[u32]) -> Result<RecordBatch> {
    if indices.iter().copied().eq(0..rows.num_rows() as u32) {
        return Ok(rows.clone());
    }
    Ok(take_record_batch(rows, &UInt32Array::from(indices.to_vec()))?)
}
