//! Takes a batch of the log through the operators and into one sink.
//!
//! A row's image before a change goes through the same transforms and routers as any row, and
//! removes whatever it gives. The image after adds whatever it gives. That alone makes an update
//! that changes a key, a route or a number of rows come out right.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;
use arrow_array::{RecordBatch, UInt32Array};
use arrow_select::concat::concat_batches;
use arrow_select::take::take_record_batch;
use millrace_model::{
    Cells, Change, ChangeBatch, Diagnostic, LogBatch, Operation, TableId, TableImages, Unstorable,
    Writer, describe_key, record_batch,
};

use super::compact::{self, Net};
use super::partial;
use crate::operators::{OperatorChain, PlacedTarget, Refusals, Routed, SharedWork, events, halves};
use crate::review::{Event, Given, Reviews, source_row_ids};
use crate::runtime::cpu::compute;
use crate::runtime::dead_letters::Letter;
use crate::runtime::keys::keyed;
use crate::sink::SinkTask;
use crate::sink::write::{comparable_key, delete, key_cells, write};

/// Each open chain holds guest instances.
const MOST_OPEN_CHAINS: usize = 64;

/// What the operators have made of one batch of the log, for the sinks that are still to get it.
pub(super) struct SharedImages {
    sinks: usize,
    /// By the index of a subscription, and by those of the images that have gone through.
    work: HashMap<(usize, Vec<u32>), SharedWork>,
}

impl SharedImages {
    pub(super) fn new(sinks: usize) -> Self {
        SharedImages { sinks, work: HashMap::new() }
    }

    fn of(&mut self, images: &TableImages) -> &mut SharedWork {
        let key = (images.table, images.images.clone());
        self.work.entry(key).or_insert_with(|| SharedWork::new(self.sinks))
    }
}

/// One target's rows of a batch.
struct TargetRows<'a> {
    placed: Arc<PlacedTarget>,
    rows: RecordBatch,
    /// For each row: the index of the image that has given it, and that image's table.
    origins: Vec<(u32, &'a TableId)>,
    /// For each row, if a review checks the target's keys: see [`source_row_ids`].
    source_rows: Vec<u64>,
    /// Each row's index and what it does to the target, in log order.
    order: Vec<(u32, Operation)>,
}

/// `tables` are the sink's part of `batch`. `replays` says that the targets may have later changes
/// already. `advice` is the source's, for images that lack too much.
pub(super) async fn apply(
    task: &mut SinkTask,
    batch: &LogBatch,
    tables: &[(&TableId, &TableImages)],
    (replays, advice): (bool, &partial::Advice<'_>),
    reviews: &mut Reviews,
    shared: &mut SharedImages,
) -> Result<()> {
    let usual = task.commit_interval();
    let mut rejected_images = HashSet::new();
    let targets =
        compute(|| gather(task, batch, tables, (reviews, advice), shared, &mut rejected_images))?;
    if let Some(first) = tables.iter().filter_map(|(_, images)| images.images.first()).min() {
        task.metrics().note_change(batch.transaction_of(*first).commit_time);
    }
    if targets.is_empty() && !tables.is_empty() {
        task.schedule.note_changes(usual);
    }
    let unknown = partial::key_only_images(task, tables, batch);
    for mut target in targets {
        task.schedule.note_changes(target.placed.settings.flush_interval.unwrap_or(usual));
        if let Some(history) = &target.placed.history {
            history.set_replays(replays);
            if target.placed.check_keys {
                compact_and_check(task, &target, replays).await?;
            }
        }
        target.drop_unknown_old_rows(&unknown);
        let _open = target.placed.open_calls.begin();
        let refusals = match task.takes_each_change(&target.placed) {
            true => append(task, batch, &target).await?,
            false => upsert(task, &target, replays).await?,
        };
        if reviews.watches(&target.placed) {
            let given = Vec::from_iter(target.order.iter().map(|&(row, operation)| Given {
                row: row as usize,
                source: target.source_of(row),
                source_row: target.source_rows.get(row as usize).copied().unwrap_or_default(),
                event: if operation.adds() { Event::Added } else { Event::Removed },
            }));
            reviews
                .note_changes(task.client.writer()?, target.placed.id(), &target.rows, &given)
                .await?;
        }
        for &(source, images) in tables.iter().filter(|_| !refusals.is_empty()) {
            let of_images = refusals.iter().filter_map(|(row, why)| {
                let (image, origin) = target.origins[*row];
                let row = images.images.binary_search(&image).ok().filter(|_| origin == source)?;
                Some((row, why.clone()))
            });
            reject(task, batch, (source, images), of_images.collect(), &mut rejected_images)?;
        }
    }
    for (source, images) in tables {
        if let Some(flow) = task.dataflow.flows.get(source) {
            let is_rejected = |row: usize| rejected_images.contains(&images.images[row]);
            task.scope.job.rejected_keys.note_rows(
                task.scope.name(),
                &flow.source.table,
                &images.rows,
                is_rejected,
            );
        }
    }
    Ok(())
}

/// An image that removes a row needs no dead letter: the row was refused when it came.
/// But a reader that gets entries early may refuse just the removal.
fn reject(
    task: &SinkTask,
    batch: &LogBatch,
    (source, images): (&TableId, &TableImages),
    refusals: Refusals,
    rejected_images: &mut HashSet<u32>,
) -> Result<()> {
    let Some(flow) = task.dataflow.flows.get(source) else { return Ok(()) };
    task.scope.job.reject(refusals.into_iter().filter_map(|(row, why)| {
        let (image, table) = (images.images[row], &flow.source.table);
        let position = Some(batch.position_of(image));
        (batch.operation_of(image).adds()
            || flow.soft_deletes
            || task.scope.capabilities.delivers_early)
            .then(|| {
                rejected_images.insert(image);
                (Letter::new(task.scope.name(), table, &images.rows, row, position), why)
            })
    }))
}

/// Passes each table's images through its operators, and brings each target's rows together.
fn gather<'a>(
    task: &mut SinkTask,
    batch: &LogBatch,
    tables: &[(&'a TableId, &TableImages)],
    (reviews, advice): (&Reviews, &partial::Advice),
    shared: &mut SharedImages,
    rejected_images: &mut HashSet<u32>,
) -> Result<Vec<TargetRows<'a>>> {
    let mut targets = BTreeMap::new();
    for &(source, all) in tables {
        let (rest, removals) = partial::split(task, (source, all), batch, advice)?.unzip();
        let images = rest.as_ref().unwrap_or(all);
        if task.open_chains.len() >= MOST_OPEN_CHAINS && !task.open_chains.contains_key(source) {
            task.open_chains.clear();
        }
        let chain = match task.open_chains.entry(source.clone()) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(closed) => {
                closed.insert(OperatorChain::open(&task.scope.job, &task.dataflow, source)?)
            }
        };
        let events = events::of_log(chain.flow(), &images.rows, &images.images, batch);
        let position_of = |row: usize| Some(batch.position_of(images.images[row]));
        let (routed, refusals) =
            chain.pass(&images.rows, &events, position_of, shared.of(images))?;
        let flow = chain.flow().clone();
        reject(task, batch, (source, images), refusals, rejected_images)?;
        let removals = removals.into_iter().flatten().map(|routed| (routed, all));
        for (Routed { placed, columns, parents }, images) in
            routed.into_iter().map(|routed| (routed, images)).chain(removals)
        {
            // Rows without a key cannot be written twice, and the coming backfill will bring these.
            if placed.is_keyless() && !task.checkpoint.is_exact(source) {
                continue;
            }
            let part = record_batch(&placed.arrow, columns, parents.len())?;
            let is_checked = placed.check_keys && reviews.watches(&placed);
            let (_, parts, origins, source_rows) = targets.entry(placed.id().clone()).or_insert((
                placed,
                Vec::new(),
                Vec::new(),
                Vec::new(),
            ));
            if is_checked {
                source_rows.extend(source_row_ids(&flow, &images.rows, &parents));
            }
            origins
                .extend(parents.values().iter().map(|&row| (images.images[row as usize], source)));
            parts.push(part);
        }
    }
    let targets = targets.into_values().map(|(placed, parts, origins, source_rows)| {
        let rows = concat_batches(&placed.arrow, &parts)?;
        let soft = task.dataflow.sources_of(&placed).filter(|branch| branch.soft_deletes);
        let soft = Vec::from_iter(soft.map(|branch| branch.id()));
        let kinds =
            Vec::from_iter(origins.iter().map(|(image, source)| (*image, soft.contains(source))));
        let mut order =
            Vec::from_iter((0..).zip(events::operations(placed.schema(), &rows, &kinds, batch)));
        // Shards' changes interleave, and a key may pass from one shard to another.
        order.sort_by_key(|&(row, _)| origins[row as usize].0);
        Ok(TargetRows { placed: placed.clone(), rows, origins, source_rows, order })
    });
    targets.collect()
}

/// Adds each change to a change log or a history. The refusals name rows of `target`.
async fn append(
    task: &mut SinkTask,
    batch: &LogBatch,
    target: &TargetRows<'_>,
) -> Result<Refusals> {
    let first_sequence = task.checkpoint.log.sequence + 1;
    let changes = Vec::from_iter(target.order.iter().map(|&(row, operation)| {
        let image = target.origins[row as usize].0;
        task.logged_change(
            &target.placed,
            (batch, image),
            operation,
            first_sequence + u64::from(image),
        )
    }));
    let rows = Vec::from_iter(target.order.iter().map(|(row, _)| *row));
    let changes = ChangeBatch::new(pick(&target.rows, &rows)?, &changes);
    let source_of = |index: usize| target.source_of(rows[index]);
    let refusals = write(
        task.client.writer()?,
        &target.placed,
        &changes,
        task.dataflow.dead_letters,
        source_of,
    )
    .await?;
    Ok(refusals.into_iter().map(|(index, why)| (rows[index] as usize, why)).collect())
}

/// Applies the changes' net effect to a table: deletes first, then writes. The refusals name rows
/// of `target`.
async fn upsert(task: &mut SinkTask, target: &TargetRows<'_>, replays: bool) -> Result<Refusals> {
    let net = compact_and_check(task, target, replays).await?;
    let (TargetRows { placed, rows, .. }, tolerates) = (target, task.dataflow.dead_letters);
    let writer = task.client.writer()?;
    if let Some(&first) = net.deletes.first() {
        let (deletes, source_of) =
            (pick(rows, &net.deletes)?, |index: usize| target.source_of(net.deletes[index]));
        if placed.is_keyless() {
            task.deferred_deletes.add(placed, target.source_of(first), deletes);
        } else {
            delete(writer, placed, &deletes, tolerates, source_of).await?;
            placed.written.add(net.deletes.len(), 0);
        }
    }
    let insert = Change { operation: Operation::Insert, ..Change::UNLOGGED };
    let writes = ChangeBatch::uniform(pick(rows, &net.writes)?, insert);
    let refusals =
        write(writer, placed, &writes, tolerates, |index| target.source_of(net.writes[index]))
            .await?;
    let refused = Vec::from_iter(refusals.iter().map(|(index, _)| net.writes[*index]));
    if !placed.is_keyless() {
        // A refused row's old values must not pass for its present ones.
        delete(writer, placed, &pick(rows, &refused)?, true, |index| {
            target.source_of(refused[index])
        })
        .await?;
    }
    Ok(refused.iter().zip(refusals).map(|(row, (_, why))| (*row as usize, why)).collect())
}

/// Fails if a new row has the key of another. That can be told only while the target is exactly as
/// of the job's position: not in a replay, and not during a backfill.
async fn compact_and_check(
    task: &mut SinkTask,
    target: &TargetRows<'_>,
    replays: bool,
) -> Result<Net> {
    let (TargetRows { placed, rows, .. }, checkpoint) = (target, &task.checkpoint);
    let order =
        Vec::from_iter(target.order.iter().map(|(row, operation)| (*row, operation.adds())));
    if placed.is_keyless() {
        return Ok(compact::by_row(&Cells::of(rows, placed.schema()), &order));
    }
    let can_check = placed.check_keys
        && !replays
        && !task.dataflow.sources_of(placed).any(|branch| branch.keeps_rows())
        && placed.target.sources.iter().all(|id| checkpoint.is_exact(id));
    if !can_check {
        let key = Vec::from_iter(
            placed.schema().key_columns().into_iter().map(|column| rows.column(column).clone()),
        );
        return Ok(compact::by_key(&key_cells(placed, &key), &order));
    }
    let writer = task.client.writer()?;
    let key = comparable_key(writer, placed, rows).await?;
    let mut net = compact::by_key(&key_cells(placed, &key), &order);
    // A source may use the keys of its own rows again, which the target has kept.
    let leftovers = checkpoint.targets.get(placed.id()).map(|entry| &entry.leftovers);
    net.fresh
        .retain(|&row| !leftovers.is_some_and(|sources| sources.contains(target.source_of(row))));
    let Some(row) = net.repeated.or(first_present(writer, placed, rows, &net.fresh).await?) else {
        return Ok(net);
    };
    let key = describe_key(placed.schema(), rows, row as usize);
    let message = format!(
        "{} gives {} a key that another row has ({key})",
        target.source_of(row),
        placed.id()
    );
    Err(Diagnostic::new(message)
        .help("add `shard-column: shard` to the route, and drop the target table")
        .into())
}

impl<'a> TargetRows<'a> {
    /// An old row of which only the key is known would show NULL for values that it has had. It tells
    /// a change log nothing, unless the update has changed that key.
    fn drop_unknown_old_rows(&mut self, unknown: &HashSet<u32>) {
        if unknown.is_empty() || self.placed.is_keyless() {
            return;
        }
        let (key, order) = (events::key_cells(self.placed.schema(), &self.rows), &self.order);
        let is_dropped = |index: usize| match order[index..] {
            [(old, Operation::UpdateBefore), (new, Operation::UpdateAfter), ..] => {
                let is_only_row = index == 0 || order[index - 1].1 != Operation::UpdateBefore;
                is_only_row
                    && unknown.contains(&self.origins[old as usize].0)
                    && key.iter().all(|part| part.get(old as usize) == part.get(new as usize))
            }
            _ => false,
        };
        self.order = (0..order.len())
            .filter(|&index| !is_dropped(index))
            .map(|index| order[index])
            .collect();
    }

    fn source_of(&self, row: u32) -> &'a TableId {
        self.origins[row as usize].1
    }
}

/// One of `candidates` whose key the target has.
async fn first_present(
    writer: &mut dyn Writer,
    placed: &PlacedTarget,
    rows: &RecordBatch,
    candidates: &[u32],
) -> Result<Option<u32>> {
    let mut parts = vec![(0, candidates.len())];
    while let Some((start, count)) = parts.pop().filter(|(_, count)| *count > 0) {
        let part = pick(rows, &candidates[start..start + count])?;
        let has_any = match &placed.history {
            Some(history) => history.has_any(writer, &part).await,
            None => keyed(writer)?.has_any(&placed.placement, &part).await,
        };
        match has_any {
            Ok(false) => {}
            // A key that the sink cannot store is left for the write to refuse.
            Err(error) if !error.is::<Unstorable>() => return Err(error),
            Ok(true) if count == 1 => return Ok(Some(candidates[start])),
            _ => parts.extend(halves(start, count).into_iter().filter(|_| count > 1)),
        }
    }
    Ok(None)
}

fn pick(rows: &RecordBatch, indices: &[u32]) -> Result<RecordBatch> {
    if indices.iter().copied().eq(0..rows.num_rows() as u32) {
        return Ok(rows.clone());
    }
    Ok(take_record_batch(rows, &UInt32Array::from(indices.to_vec()))?)
}
