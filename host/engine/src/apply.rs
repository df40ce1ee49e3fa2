//! Takes a stretch of the log through the flows and into one sink.
//!
//! A row's image before a change goes through the same transforms and routers as any row, and
//! removes whatever it gives. The image after adds whatever it gives. That alone makes an update
//! that changes a key, a route or a number of rows come out right.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use arrow_array::{RecordBatch, UInt32Array};
use arrow_select::concat::concat_batches;
use arrow_select::take::take_record_batch;
use millrace_model::{
    Cells, Changes, Diagnostic, TableId, Unstorable, Writer, describe_key, record_batch,
};
use tokio::task::block_in_place;

use crate::channel::{Channel, Refusals, Routed, halves, unnamed};
use crate::dead_letters::Letter;
use crate::state::State;
use crate::wiring::{Shared, Stored, Wiring};
use crate::write::{comparable_key, delete, key_cells, write};
use crate::{change_log, events, fold};

/// Each open flow holds guest instances.
const MOST_OPEN_FLOWS: usize = 64;

pub(crate) struct Applier {
    shared: Arc<Shared>,
    pub(crate) writer: Box<dyn Writer>,
    pub(crate) open: HashMap<TableId, Channel>,
}

/// A stretch, as one sink sees it.
pub(crate) struct Stretch<'a> {
    pub(crate) changes: &'a Changes,
    /// The sink's tables, each with its row images and their indices in the log.
    pub(crate) batches: Vec<(&'a TableId, &'a RecordBatch, &'a [u32])>,
    pub(crate) wiring: &'a Wiring,
    pub(crate) state: &'a State,
    pub(crate) appends: bool,
    /// The sink's own.
    pub(crate) commit_interval: Duration,
    /// The targets may have later changes already.
    pub(crate) replays: bool,
}

/// One target's rows, each with its index in the log and its source.
struct Gathered<'a> {
    stored: Arc<Stored>,
    batches: Vec<RecordBatch>,
    origins: Vec<(u32, &'a TableId)>,
}

impl Applier {
    pub(crate) fn new(shared: Arc<Shared>, writer: Box<dyn Writer>) -> Self {
        Applier { shared, writer, open: HashMap::new() }
    }

    /// Returns how long the changes may wait for their commit; `None` if there were none.
    pub(crate) async fn apply(&mut self, stretch: &Stretch<'_>) -> Result<Option<Duration>> {
        let usual = self.shared.pipeline.commit_interval.unwrap_or(stretch.commit_interval);
        let targets = block_in_place(|| self.gather(stretch))?;
        let patience =
            targets.values().map(|own| own.stored.settings.flush_interval.unwrap_or(usual)).min();
        for Gathered { stored, batches, origins } in targets.into_values() {
            let rows = concat_batches(batches[0].schema_ref(), &batches)?;
            // Shards' changes interleave, and a key may pass from one to another.
            let mut order: Vec<u32> = (0..origins.len() as u32).collect();
            order.sort_by_key(|&row| origins[row as usize].0);
            let soft = Vec::from_iter(
                stretch
                    .wiring
                    .sources_of(&stored)
                    .filter(|flow| flow.soft_deletes)
                    .map(|flow| flow.id()),
            );
            let kinds = Vec::from_iter(
                origins.iter().map(|(image, source)| (*image, soft.contains(source))),
            );
            let operations = events::operations(stored.schema(), &rows, &kinds, stretch.changes);
            let refusals = if stretch.appends {
                let images: Vec<_> = order
                    .iter()
                    .map(|&row| (origins[row as usize].0, operations[row as usize]))
                    .collect();
                let mut columns = pick(&rows, &order)?.columns().to_vec();
                columns.extend(change_log::of_changes(
                    stretch.changes,
                    &images,
                    stretch.state.job.sequence,
                ));
                let (rows, source_of) =
                    (record_batch(&stored.arrow, columns, order.len())?, |row: usize| {
                        origins[order[row] as usize].1
                    });
                let refusals = write(
                    self.writer.as_mut(),
                    &stored,
                    &rows,
                    stretch.wiring.dead_letters,
                    source_of,
                )
                .await?;
                refusals.into_iter().map(|(row, why)| (order[row] as usize, why)).collect()
            } else {
                let order: Vec<_> =
                    order.into_iter().map(|row| (row, operations[row as usize].adds())).collect();
                self.apply_net(stretch, &stored, &rows, &order, |row| origins[row as usize].1)
                    .await?
            };
            refusals.iter().try_for_each(|(row, why)| self.reject(stretch, origins[*row], why))?;
        }
        Ok(patience.or((!stretch.batches.is_empty()).then_some(usual)))
    }

    /// An image that removes a row needs no letter: the row was refused when it came.
    fn reject(
        &self,
        stretch: &Stretch,
        (image, source): (u32, &TableId),
        why: &Diagnostic,
    ) -> Result<()> {
        let (operation, transaction) = stretch.changes.log[image as usize];
        let found = stretch
            .batches
            .iter()
            .filter(|(own, ..)| *own == source)
            .find_map(|(_, rows, images)| Some((rows, images.binary_search(&image).ok()?)));
        let Some((flow, (rows, row))) = stretch
            .wiring
            .flows
            .get(source)
            .zip(found)
            .filter(|(flow, _)| operation.adds() || flow.soft_deletes)
        else {
            return Ok(());
        };
        let position = &stretch.changes.transactions[transaction as usize];
        self.shared.reject(
            Letter::new(&stretch.wiring.sink, &flow.source.table, rows, row, Some(position)),
            why,
        )
    }

    fn gather<'a>(&mut self, stretch: &Stretch<'a>) -> Result<BTreeMap<TableId, Gathered<'a>>> {
        let mut targets = BTreeMap::new();
        for &(source, rows, images) in &stretch.batches {
            if self.open.len() >= MOST_OPEN_FLOWS && !self.open.contains_key(source) {
                self.open.clear();
            }
            let channel = match self.open.entry(source.clone()) {
                Entry::Occupied(open) => open.into_mut(),
                Entry::Vacant(closed) => {
                    closed.insert(Channel::open(&self.shared, stretch.wiring, source)?)
                }
            };
            let (routed, refusals) = channel
                .pass(rows, &events::of_log(channel.flow(), rows, images, stretch.changes))?;
            refusals
                .iter()
                .try_for_each(|(row, why)| self.reject(stretch, (images[*row], source), why))?;
            for Routed { stored, columns, parents } in routed {
                // Rows without a key cannot be written twice, and the copy that is due will bring these.
                if stored.is_keyless() && !stretch.state.is_complete(source) {
                    continue;
                }
                let new =
                    Gathered { stored: stored.clone(), batches: Vec::new(), origins: Vec::new() };
                let gathered = targets.entry(stored.id().clone()).or_insert(new);
                gathered
                    .origins
                    .extend(parents.values().iter().map(|&row| (images[row as usize], source)));
                gathered.batches.push(unnamed(columns)?);
            }
        }
        Ok(targets)
    }

    async fn apply_net<'a>(
        &mut self,
        stretch: &Stretch<'_>,
        stored: &Stored,
        rows: &RecordBatch,
        order: &[(u32, bool)],
        source_of: impl Fn(u32) -> &'a TableId,
    ) -> Result<Refusals> {
        let tolerates = stretch.wiring.dead_letters;
        let (schema, state, writer) = (stored.schema(), stretch.state, self.writer.as_mut());
        let checks = stored.check_keys
            && !stretch.replays
            && !stretch.wiring.sources_of(stored).any(|flow| flow.keeps_rows())
            && stored.target.sources.iter().all(|id| state.is_complete(id));
        let key = match checks {
            true => comparable_key(writer, stored, rows).await?,
            false => {
                schema.key_columns().into_iter().map(|column| rows.column(column).clone()).collect()
            }
        };
        let mut net = match stored.is_keyless() {
            true => fold::by_row(&Cells::of(rows, schema), order),
            false => fold::by_key(&key_cells(stored, &key), order),
        };

        // A source may use the keys of its own rows again, which the target has kept.
        let leftovers = state.targets.get(stored.id()).map(|entry| &entry.leftovers);
        net.fresh
            .retain(|&row| checks && !leftovers.is_some_and(|own| own.contains(source_of(row))));
        if checks
            && let Some(row) =
                net.repeated.or(first_present(writer, stored, rows, &net.fresh).await?)
        {
            let key = describe_key(schema, rows, row as usize);
            let message = format!(
                "{} gives {} a key that another row has ({key})",
                source_of(row),
                stored.id()
            );
            return Err(Diagnostic::new(message)
                .help("add `shard-column: shard` to the route, and drop the target table")
                .into());
        }
        if !net.deletes.is_empty() {
            let doomed = pick(rows, &net.deletes)?;
            let deleted =
                delete(writer, stored, &doomed, tolerates, |row| source_of(net.deletes[row]))
                    .await?;
            if stored.is_keyless() && deleted != net.deletes.len() as u64 && !tolerates {
                let message = format!(
                    "{} has no key, and lacks a row that the source has changed or deleted",
                    stored.id()
                );
                return Err(Diagnostic::new(message)
                    .help(Diagnostic::resnapshot(source_of(net.deletes[0])))
                    .into());
            }
            stored.written.add(net.deletes.len(), 0);
        }
        let refusals = write(writer, stored, &pick(rows, &net.writes)?, tolerates, |row| {
            source_of(net.writes[row])
        })
        .await?;
        let refused: Vec<_> = refusals.iter().map(|(row, _)| net.writes[*row]).collect();
        if !stored.is_keyless() {
            // The row's old values must not pass for its present ones.
            delete(writer, stored, &pick(rows, &refused)?, true, |row| source_of(refused[row]))
                .await?;
        }
        Ok(refused.iter().zip(refusals).map(|(row, (_, why))| (*row as usize, why)).collect())
    }
}

/// One of `candidates` whose key the target has.
async fn first_present(
    writer: &mut dyn Writer,
    stored: &Stored,
    rows: &RecordBatch,
    candidates: &[u32],
) -> Result<Option<u32>> {
    // A key that the sink cannot store is left for the write to refuse.
    let mut parts = vec![(0, candidates.len())];
    while let Some((start, count)) = parts.pop().filter(|(_, count)| *count > 0) {
        match writer
            .has_any(&stored.placement, &pick(rows, &candidates[start..start + count])?)
            .await
        {
            Ok(false) => {}
            Err(error) if !error.is::<Unstorable>() => return Err(error),
            Ok(true) if count == 1 => return Ok(Some(candidates[start])),
            _ => parts.extend(halves(start, count).into_iter().filter(|_| count > 1)),
        }
    }
    Ok(None)
}

pub(crate) fn pick(rows: &RecordBatch, indices: &[u32]) -> Result<RecordBatch> {
    if indices.iter().copied().eq(0..rows.num_rows() as u32) {
        return Ok(rows.clone());
    }
    Ok(take_record_batch(rows, &UInt32Array::from(indices.to_vec()))?)
}
