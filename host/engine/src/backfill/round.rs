//! One round of a backfill: a short snapshot of some chunks, which commits with their cursors.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::zip;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use millrace_model::{
    Budget, KeyCursor, Position, Snapshot, SnapshotRequest, Source, SourceTable, TableId, Timing,
};
use tokio::time::Instant;

use super::copy::{Copier, Limits, Writers, readings};
use super::destination::{Destinations, Use};
use super::first_copy::{self, Window};
use super::{keyless, phases};
use crate::review::{KeyRange, Reviews};
use crate::sink::SinkTask;

/// A range of one table, for all sinks that need just that range.
pub(super) struct Read {
    pub(super) table: SourceTable,
    range: KeyRange,
    /// By the index of the sink.
    uses: BTreeMap<usize, Use>,
    /// The sinks that are change logs, and get the table for the first time.
    pub(super) first_copies: BTreeSet<usize>,
    /// A sink needs its rows in order with the log's: see [`SinkTask::needs_exact_rounds`].
    pub(super) keeps_order: bool,
    /// The source must give it as of a known position, since a target or the table has no key.
    is_exact: bool,
    /// It replaces the old rows of a target without a key.
    replaces: bool,
}

/// Everything that the sinks could read now. `estimate_of` gives a table's rows, or `None` while it
/// cannot be read. Of sinks that have come to different keys in a table, the first is served first.
pub(super) fn needed_reads(
    tasks: &[SinkTask],
    reviews: &[Reviews],
    estimate_of: impl Fn(&TableId) -> Option<u64>,
) -> Vec<Read> {
    let mut reads = BTreeMap::<TableId, Read>::new();
    for (sink, (task, reviews)) in zip(tasks, reviews).enumerate() {
        let unwritten = task.checkpoint.needing_backfill().filter_map(|(id, entry)| {
            let range = KeyRange { from: entry.phase.cursor(), through: None };
            let is_ready = range.from != KeyCursor::End && !reviews.holds_up(task, id, true);
            is_ready.then(|| {
                (id.clone(), range, Use { is_written: true, marks: reviews.marks_of(task, id) })
            })
        });
        let unmarked = reviews.unmarked(task).into_iter();
        let unmarked =
            unmarked.map(|(id, (range, marks))| (id, range, Use { is_written: false, marks }));
        for (id, range, used) in unwritten.chain(unmarked) {
            let Some((flow, estimated_rows)) = task.dataflow.flows.get(&id).zip(estimate_of(&id))
            else {
                continue;
            };
            let read = reads.entry(id.clone()).or_insert_with(|| Read {
                table: SourceTable { table: flow.source.table.clone(), estimated_rows },
                range: range.clone(),
                uses: BTreeMap::new(),
                first_copies: BTreeSet::new(),
                keeps_order: false,
                is_exact: false,
                replaces: false,
            });
            if read.range == range
                && read.table.table == flow.source.table
                && !read.uses.contains_key(&sink)
            {
                if used.is_written && first_copy::applies(task, &id) {
                    read.first_copies.insert(sink);
                }
                read.keeps_order |= used.is_written && task.needs_exact_rounds(&id);
                read.is_exact |= read.needs_window() && flow.source.table.schema.key.is_none();
                read.is_exact |= used.is_written && task.dataflow.has_keyless_target(&id);
                read.replaces |=
                    used.is_written && !keyless::outdated_targets(task, &id).is_empty();
                read.uses.insert(sink, used);
            }
        }
    }
    reads.into_values().collect()
}

impl Read {
    pub(super) fn id(&self) -> &TableId {
        &self.table.table.id
    }

    pub(super) fn is_written(&self) -> bool {
        self.uses.values().any(|used| used.is_written)
    }

    pub(super) fn needs_window(&self) -> bool {
        !self.is_exact && (self.keeps_order || !self.first_copies.is_empty())
    }
}

/// Tables with a key come first. A table that replaces old rows has a round of its own, so that no
/// round ends between their removal and its copy.
pub(super) fn choose(mut reads: Vec<Read>) -> Vec<Read> {
    let rank = |read: &Read| (read.is_exact, read.replaces, read.needs_window());
    let first = reads.iter().map(rank).min();
    reads.retain(|read| Some(rank(read)) == first);
    reads.truncate(if first.is_some_and(|(_, replaces, _)| replaces) { 1 } else { usize::MAX });
    reads
}

pub(crate) struct Round {
    pub(super) reads: Vec<Read>,
    snapshot: Snapshot,
    window: Option<Window>,
    /// Without a position: none of its rows is later than this.
    pub(super) opened_by: Option<Position>,
    /// The source's time by then, if a history needs it and the log will not stand where the rows were read.
    pub(super) read_at: Option<i64>,
}

/// How far each of a round's tables has come; `None` for one that has been left out.
pub(super) type Cursors = Vec<Option<KeyCursor>>;

impl Round {
    /// Without a `timing`, each table is read at a moment that suits its targets.
    pub(super) async fn open(
        copier: Copier<'_>,
        source: &mut dyn Source,
        tasks: &[SinkTask],
        reads: Vec<Read>,
        (timing, budget, may_skip): (Option<Timing<'_>>, Option<Budget>, bool),
    ) -> Result<Self> {
        let tables = Vec::from_iter(reads.iter().map(|read| read.table.clone()));
        let exact = Vec::from_iter((0..reads.len()).filter(|&index| reads[index].is_exact));
        let mut readings = readings(tasks, &tables);
        zip(&mut readings, &reads)
            .for_each(|(reading, read)| reading.through.clone_from(&read.range.through));
        let request = SnapshotRequest {
            tables: &tables,
            readings: &readings,
            cursors: &Vec::from_iter(reads.iter().map(|read| read.range.from.clone())),
            parallelism: copier.job.pipeline.parallelism,
            timing: timing.unwrap_or(if exact.is_empty() {
                Timing::FromNow
            } else {
                Timing::Exact(&exact)
            }),
            skips_altered: may_skip && !reads.iter().any(|read| read.replaces),
            budget,
        };
        let snapshot = copier.open_snapshot(source, request).await?;
        Ok(Round { reads, snapshot, window: None, opened_by: None, read_at: None })
    }

    /// Makes the round exact at `end`. Its snapshot has been opened between `start` and there.
    pub(super) fn open_window(&mut self, start: Position, end: Position) {
        let tables = self.reads.iter().map(|read| read.table.table.clone());
        (self.window, self.snapshot.position) = (Some(Window::new(tables, start)), Some(end));
    }

    /// It must be shown the log up to the round's position.
    pub(crate) fn window(&mut self) -> Option<&mut Window> {
        self.window.as_mut()
    }

    pub(crate) fn tables(&self) -> impl Iterator<Item = &TableId> {
        self.reads.iter().map(Read::id)
    }

    /// Where the log must stand when the rows are written, if that matters.
    pub(crate) fn position(&self) -> Option<&Position> {
        self.snapshot.position.as_ref()
    }

    /// The tables that are written to one sink.
    pub(crate) fn written(&self, sink: usize) -> impl Iterator<Item = (usize, &TableId)> {
        let reads = self.reads.iter().enumerate();
        reads
            .filter(move |(_, read)| read.uses.get(&sink).is_some_and(|used| used.is_written))
            .map(|(index, read)| (index, read.id()))
    }

    /// Writes the rows, which stand at `position`, and leaves them ready to be committed. Gives the
    /// cursors, and how many rows of each table it has read.
    pub(super) async fn copy(
        &mut self,
        copier: Copier<'_>,
        source: &mut dyn Source,
        tasks: &mut [SinkTask],
        position: Option<&Position>,
        (writers, mut limits): (&mut Writers, Limits),
    ) -> Result<(Cursors, Vec<u64>)> {
        for (sink, task) in tasks.iter_mut().enumerate() {
            let replacing = self.written(sink).filter(|(index, _)| self.reads[*index].replaces);
            keyless::clear(task, &Vec::from_iter(replacing.map(|(_, id)| id))).await?;
            phases::number_snapshot(task);
        }
        let ids = self.reads.iter().map(|read| read.id().clone()).collect();
        let destinations =
            Destinations::new(ids, tasks, (position, self.read_at), |sink, table| {
                self.reads[table].uses.get(&sink).cloned()
            });
        let checkpointed = tasks.iter().filter(|task| task.scope.has_checkpoint());
        let longest =
            checkpointed.filter_map(|task| task.scope.capabilities.longest_transaction).min();
        let window = self.window.take().map(Arc::new);
        if let Some(window) = &window {
            let readers = std::mem::take(&mut self.snapshot.readers).into_iter();
            self.snapshot.readers = readers.map(|reader| window.without_changed(reader)).collect();
        }
        loop {
            limits.pause_at = longest.map(|longest| Instant::now() + longest * 3 / 2);
            copier.copy(&mut self.snapshot.readers, tasks, &destinations, writers, limits).await?;
            let Some(position) = position.filter(|_| !self.snapshot.readers.is_empty()) else {
                break;
            };
            self.commit_midway(tasks, position).await?;
        }
        let cursor = &self.snapshot.cursor;
        let (cursors, skipped) = (cursor.cursors().await, cursor.skipped().await);
        cursor.close().await?;
        let cursors = cursors.into_iter().enumerate();
        let cursors: Cursors =
            cursors.map(|(index, cursor)| (!skipped.contains(&index)).then_some(cursor)).collect();
        if let Some(window) = window {
            let ranges = zip(&self.reads, &cursors)
                .map(|(read, cursor)| cursor.as_ref().map(|cursor| (&read.range.from, cursor)));
            let mut readers = Vec::from_iter(window.changed_rows(source, ranges.collect()).await?);
            limits.pause_at = None;
            copier.copy(&mut readers, tasks, &destinations, writers, limits).await?;
        }
        Ok((cursors, destinations.rows_read.iter().map(|rows| rows.load(Relaxed)).collect()))
    }

    /// A table that is one chunk may take longer than a sink's transactions can. After a kill it is
    /// copied again, over the part that has been committed.
    async fn commit_midway(&self, tasks: &mut [SinkTask], position: &Position) -> Result<()> {
        for (sink, task) in tasks.iter_mut().enumerate() {
            if task.scope.capabilities.longest_transaction.is_some() {
                for (_, id) in self.written(sink) {
                    phases::mark_begun(task, id, position);
                    keyless::set_outdated(task, id, true);
                }
                task.commit().await?;
            }
        }
        Ok(())
    }

    /// Tells the reviews what has been marked.
    pub(super) fn note_marks(&self, reviews: &mut [Reviews], cursors: &Cursors) {
        for (read, cursor) in
            zip(&self.reads, cursors).filter_map(|(read, cursor)| Some(read).zip(cursor.as_ref()))
        {
            for (&sink, used) in &read.uses {
                used.marks.keys().for_each(|target| {
                    reviews[sink].note_read(target, read.id(), cursor, used.is_written)
                });
            }
        }
    }
}
