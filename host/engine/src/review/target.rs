//! The review of one target.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::RecordBatch;
use millrace_model::{Diagnostic, KeyCursor, Shard, TableId, Writer};
use millrace_plan::Change;
use tokio::time::Instant;

use super::KeyRange;
use super::marks::{Given, Marks};
use super::sweep::{Extent, Outcome, Sweep};
use crate::evolution::obstacle_to_removal;
use crate::operators::PlacedTarget;
use crate::operators::collisions::collided;
use crate::runtime::cpu::compute;
use crate::sink::SinkTask;

/// Shards with overlapping keys show early, so the check also runs while the marks are this few.
const MOST_EVENTS_CHECKED_EARLY: u64 = 2_000_000;

pub(super) struct Review {
    marks: Arc<Marks>,
    /// The outdated sources that it sweeps.
    swept: BTreeSet<TableId>,
    /// The sources whose rows must all have marks.
    covered: BTreeSet<TableId>,
    /// Their ranges that were written before the review began, or that are not written at all.
    unmarked: BTreeMap<TableId, KeyRange>,
    /// The sources whose backfill has left its start.
    under_way: BTreeSet<TableId>,
    /// Some of its marks are of rows that this run has not written.
    is_resumed: bool,
    /// It waits for no chunk to be written, whatever the cursors say.
    pub(super) is_all_written: bool,
    events_checked: u64,
    stage: Stage,
}

enum Stage {
    Marking,
    Sweeping(Sweep),
    Done,
}

/// What tells the rows of `source` in the target from those of others.
fn shard_of(task: &SinkTask, placed: &PlacedTarget, source: &TableId) -> Option<Shard> {
    let Shard { column, .. } =
        task.dataflow.sources_of(placed).find_map(|branch| branch.shard(placed.id()))?;
    Some(Shard { column, source: source.to_string() })
}

impl Review {
    /// `None` if the target needs none.
    pub(super) fn begin(task: &SinkTask, placed: &Arc<PlacedTarget>) -> Option<Self> {
        let (SinkTask { scope, checkpoint, dataflow, .. }, sources) =
            (task, &placed.target.sources);
        let entry = checkpoint.targets.get(placed.id()).filter(|_| placed.obstacle.is_none())?;
        // The copy of a table without a key replaces its rows, so it is swept only for the archive.
        let is_swept = |source: &&TableId| {
            (sources.contains(source) || !checkpoint.tables.contains(source))
                && (!placed.is_keyless() || scope.archives_swept_rows())
        };
        let swept = BTreeSet::from_iter(entry.outdated.iter().filter(is_swept).cloned());
        let is_checked = |source: &&TableId| {
            placed.check_keys && scope.has_checkpoint() && !checkpoint.is_backfilled(source)
        };
        let checked = BTreeSet::from_iter(sources.iter().filter(is_checked).cloned());
        let first = swept.first().or(checked.first())?;
        let (scans, is_sharded) =
            (!swept.is_empty() && task.client.can_scan, shard_of(task, placed, first).is_some());
        let is_marked = |source: &&TableId| {
            checked.contains(source) || scans && (!is_sharded || swept.contains(source))
        };
        let covered = BTreeSet::from_iter(sources.iter().filter(is_marked).cloned());
        let unmarked = BTreeMap::from_iter(covered.iter().filter_map(|source| {
            let through = match checkpoint.cursor(source) {
                _ if placed.is_keyless() => None,
                KeyCursor::Start => return None,
                KeyCursor::After(key) => Some(key),
                KeyCursor::End => None,
            };
            Some((source.clone(), KeyRange { from: KeyCursor::Start, through }))
        }));
        let has_left_start = |source: &&TableId| checkpoint.cursor(source) != KeyCursor::Start;
        let branches = Vec::from_iter(dataflow.sources_of(placed));
        Some(Review {
            marks: Arc::new(Marks::new(
                placed.clone(),
                &branches,
                checked,
                scans,
                &scope.job.folder,
            )),
            under_way: sources.iter().filter(has_left_start).cloned().collect(),
            is_resumed: !unmarked.is_empty(),
            swept,
            covered,
            unmarked,
            is_all_written: placed.is_keyless(),
            events_checked: 0,
            stage: Stage::Marking,
        })
    }

    fn placed(&self) -> &Arc<PlacedTarget> {
        &self.marks.placed
    }

    pub(super) fn is_valid(&self, SinkTask { checkpoint, dataflow, .. }: &SinkTask) -> bool {
        let placed = self.placed();
        dataflow.targets.get(placed.id()).is_some_and(|present| Arc::ptr_eq(present, placed))
            && self.under_way.iter().all(|source| checkpoint.cursor(source) != KeyCursor::Start)
            && placed.target.sources.iter().any(|source| !checkpoint.is_backfilled(source))
    }

    pub(super) fn is_done(&self) -> bool {
        matches!(self.stage, Stage::Done)
    }

    pub(super) fn is_sweeping(&self) -> bool {
        matches!(self.stage, Stage::Sweeping(_))
    }

    pub(super) fn holds_up(&self, source: &TableId, keyless: bool) -> bool {
        !self.is_done()
            && (!keyless || self.placed().is_keyless())
            && (self.covered.contains(source) || self.swept.contains(source))
    }

    pub(super) fn watches(&self, placed: &Arc<PlacedTarget>) -> bool {
        !self.is_done() && !placed.is_keyless() && Arc::ptr_eq(placed, self.placed())
    }

    pub(super) fn marks_for_writing(&self, source: &TableId) -> Option<&Arc<Marks>> {
        let is_marking = matches!(self.stage, Stage::Marking) && !self.placed().is_keyless();
        (is_marking && self.covered.contains(source)).then_some(&self.marks)
    }

    /// The ranges that can be read now. Writing comes first, unless it waits for this review.
    pub(super) fn unmarked<'a>(
        &'a self,
        task: &'a SinkTask,
    ) -> impl Iterator<Item = (&'a TableId, &'a KeyRange, &'a Arc<Marks>)> {
        let ranges = self.unmarked.iter().map(|(source, range)| (source, range, &self.marks));
        ranges.filter(|(source, ..)| {
            self.placed().is_keyless() || task.checkpoint.cursor(source) == KeyCursor::End
        })
    }

    pub(super) fn note_read(&mut self, source: &TableId, cursor: &KeyCursor, is_written: bool) {
        match (cursor, self.unmarked.get_mut(source)) {
            (KeyCursor::Start, _) => {}
            _ if is_written => _ = self.under_way.insert(source.clone()),
            (KeyCursor::End, _) => _ = self.unmarked.remove(source),
            (_, Some(range)) => range.from = cursor.clone(),
            (_, None) => {}
        }
    }

    pub(super) async fn note_changes(
        &mut self,
        writer: &mut dyn Writer,
        rows: &RecordBatch,
        given: &[Given<'_>],
    ) -> Result<()> {
        match &mut self.stage {
            Stage::Marking => self.marks.add(writer, rows, given).await,
            Stage::Sweeping(sweep) => sweep.note_changes(writer, rows).await,
            Stage::Done => Ok(()),
        }
    }

    pub(super) async fn advance(&mut self, task: &mut SinkTask, times: [Instant; 2]) -> Result<()> {
        if matches!(self.stage, Stage::Marking) {
            let is_written =
                |source| self.is_all_written || task.checkpoint.cursor(source) == KeyCursor::End;
            let is_complete =
                self.unmarked.is_empty() && self.covered.iter().chain(&self.swept).all(is_written);
            self.check_keys(task, is_complete).await?;
            if !is_complete {
                return Ok(());
            }
            self.stage = match self.extent(task) {
                Some(extent) => Stage::Sweeping(Sweep::start(task, &self.marks, extent)?),
                None => {
                    self.conclude(task, false);
                    return Ok(());
                }
            };
        }
        let Stage::Sweeping(sweep) = &mut self.stage else { return Ok(()) };
        match sweep.advance(task, &self.marks.placed, times).await? {
            Outcome::Unfinished => {}
            Outcome::Done => self.conclude(task, true),
            Outcome::Shared => self.conclude(task, false),
            Outcome::Mismatch => self.give_up(task).await?,
        }
        Ok(())
    }

    async fn check_keys(&mut self, task: &mut SinkTask, is_complete: bool) -> Result<()> {
        // A row that has missed its delete would still seem to have its key. The next backfill checks.
        let has_missed = |source| {
            task.checkpoint.tracked(source).is_some_and(|tracked| tracked.missed.is_some())
        };
        if self.covered.iter().any(has_missed) {
            return Ok(());
        }
        let events = self.marks.records().owners.as_ref().map_or(0, |owners| owners.events);
        if !is_complete && (events <= 4 * self.events_checked || events > MOST_EVENTS_CHECKED_EARLY)
        {
            return Ok(());
        }
        self.events_checked = events;
        let collision =
            compute(|| self.marks.records().owners.as_ref().map(|owners| owners.find_collision()));
        let collision = collision.transpose().with_context(|| self.marks.scratch_error.clone())?;
        let Some((sources, key)) = collision.flatten() else { return Ok(()) };
        // One row has overwritten the other, which mending the source does not bring back.
        self.restart_backfills(task).await?;
        let placed = self.placed();
        Err(collided(placed.id(), sources.map(|index| &placed.target.sources[index]), &key).into())
    }

    /// `None` if no row is to be removed.
    fn extent(&self, task: &SinkTask) -> Option<Extent> {
        let (SinkTask { scope, ownership, checkpoint, dataflow, .. }, placed) =
            (task, self.placed());
        let keeping =
            Vec::from_iter(dataflow.sources_of(placed).filter(|branch| branch.keeps_rows()));
        let markers = BTreeSet::from_iter(
            keeping.iter().map(|branch| branch.event_column().filter(|_| branch.soft_deletes)),
        );
        let spared = match Vec::from_iter(markers)[..] {
            [] => None,
            [Some(column)] if scope.policy().allows(Change::TruncateTable) => {
                Some(column.to_owned())
            }
            // Nothing tells the rows that a rule has kept from those that are stale.
            _ => return None,
        };
        let mut sources = Vec::from_iter(
            self.swept.iter().map(|source| (source.clone(), shard_of(task, placed, source))),
        );
        sources.retain(|(_, shard)| {
            let obstacle = obstacle_to_removal(
                (scope, ownership, checkpoint),
                &dataflow.flows,
                placed.id(),
                shard.as_ref(),
            );
            scope.warn(obstacle.map(|why| {
                format!("the backfill removes no row from {}, since {why}", placed.id())
            }));
            obstacle.is_none()
        });
        (!sources.is_empty()).then_some(Extent { sources, spared })
    }

    /// The caller's next commit records it.
    fn conclude(&mut self, task: &mut SinkTask, has_swept: bool) {
        self.stage = Stage::Done;
        *self.marks.records() = Default::default();
        let placed = self.placed();
        let is_sole_writer = task
            .dataflow
            .sources_of(placed)
            .all(|branch| !branch.keeps_rows() && branch.shard(placed.id()).is_none());
        // The copy of a table without a key is still to come, unless the table is gone.
        let current = self
            .swept
            .iter()
            .filter(|source| !placed.is_keyless() || !placed.target.sources.contains(source));
        task.checkpoint.targets.update(placed.id(), |entry| {
            let bookmark = entry.bookmarks.values().next().filter(|_| has_swept && is_sole_writer);
            entry.complete_since = bookmark.cloned().or(entry.complete_since.take());
            current.for_each(|source| entry.mark_current(source));
        });
    }

    /// A row may be missing because someone has deleted it, or because an earlier run had it refused.
    /// So only a mismatch after a whole copy is an error.
    async fn give_up(&mut self, task: &mut SinkTask) -> Result<()> {
        self.stage = Stage::Marking;
        self.restart_backfills(task).await?;
        if self.is_resumed {
            return Ok(());
        }
        let placed = self.placed();
        Err(Diagnostic::new(format!(
            "{} in {} lacks rows that have just been copied, and has others, so the job cannot tell which are stale",
            placed.id(),
            placed.location
        ))
        .help("run the job again; if that table changes the keys that it is given, drop it there")
        .into())
    }

    async fn restart_backfills(&self, task: &mut SinkTask) -> Result<()> {
        for source in &self.covered {
            task.checkpoint.tables.update(source, |entry| entry.phase.restart_backfill());
            let keyless = task.dataflow.targets_of(source).filter(|placed| placed.is_keyless());
            keyless.for_each(|placed| {
                task.checkpoint.targets.update(placed.id(), |entry| entry.mark_outdated(source))
            });
        }
        task.commit().await
    }
}
