//! Takes a stretch of the log through the flows and into one sink.
//!
//! A row's image before a change goes through the same transforms and routers as any row, and
//! removes whatever it gives. The image after adds whatever it gives. That alone makes an update
//! that changes a key, a route or a number of rows come out right.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::Result;
use arrow_array::{RecordBatch, UInt32Array};
use arrow_select::concat::concat_batches;
use arrow_select::take::take_record_batch;
use millrace_model::{Cells, Changes, Diagnostic, TableId, Writer, describe_key, record_batch};
use tokio::task::block_in_place;

use crate::channel::{Channel, Routed, unnamed};
use crate::state::State;
use crate::wiring::{Shared, Stored, Wiring};
use crate::write::{comparable_key, key_cells, write, write_failure};
use crate::{change_log, fold};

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

    pub(crate) async fn apply(&mut self, stretch: &Stretch<'_>) -> Result<()> {
        for Gathered { stored, batches, origins } in
            block_in_place(|| self.gather(stretch))?.into_values()
        {
            let rows = concat_batches(batches[0].schema_ref(), &batches)?;
            // Shards' changes interleave, and a key may pass from one to another.
            let mut order: Vec<u32> = (0..origins.len() as u32).collect();
            order.sort_by_key(|&row| origins[row as usize].0);
            if stretch.appends {
                let images: Vec<_> = order.iter().map(|&row| origins[row as usize].0).collect();
                let mut columns = pick(&rows, &order)?.columns().to_vec();
                columns.extend(change_log::of_changes(
                    stretch.changes,
                    &images,
                    stretch.state.job.sequence,
                ));
                let rows = record_batch(&stored.arrow, columns, order.len())?;
                write(self.writer.as_mut(), &stored, &rows, |row| origins[order[row] as usize].1)
                    .await?;
                continue;
            }
            let adds = |row: u32| stretch.changes.log[origins[row as usize].0 as usize].0.adds();
            let order: Vec<_> = order.into_iter().map(|row| (row, adds(row))).collect();
            self.apply_net(stretch, &stored, &rows, &order, |row| origins[row as usize].1).await?;
        }
        Ok(())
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
            for Routed { stored, columns, parents } in channel.pass(rows)? {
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
    ) -> Result<()> {
        let (schema, state, writer) = (stored.schema(), stretch.state, self.writer.as_mut());
        let checks = stored.check_keys
            && !stretch.replays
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
            let failure =
                |error| write_failure(stored, &doomed, error, |row| source_of(net.deletes[row]));
            let deleted = writer.delete(&stored.placement, &doomed).await.map_err(failure)?;
            if stored.is_keyless() && deleted != net.deletes.len() as u64 {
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
        if !net.writes.is_empty() {
            write(writer, stored, &pick(rows, &net.writes)?, |row| source_of(net.writes[row]))
                .await?;
        }
        Ok(())
    }
}

/// One of `candidates` whose key the target has.
async fn first_present(
    writer: &mut dyn Writer,
    stored: &Stored,
    rows: &RecordBatch,
    mut candidates: &[u32],
) -> Result<Option<u32>> {
    if candidates.is_empty() || !writer.has_any(&stored.placement, &pick(rows, candidates)?).await?
    {
        return Ok(None);
    }
    while candidates.len() > 1 {
        let (front, back) = candidates.split_at(candidates.len() / 2);
        candidates = if writer.has_any(&stored.placement, &pick(rows, front)?).await? {
            front
        } else {
            back
        };
    }
    Ok(Some(candidates[0]))
}

pub(crate) fn pick(rows: &RecordBatch, indices: &[u32]) -> Result<RecordBatch> {
    if indices.iter().copied().eq(0..rows.num_rows() as u32) {
        return Ok(rows.clone());
    }
    Ok(take_record_batch(rows, &UInt32Array::from(indices.to_vec()))?)
}
