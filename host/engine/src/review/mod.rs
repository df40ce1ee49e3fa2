//! What a target needs once its sources' chunks are written: a sweep of the rows that they no longer
//! give, and a check that no two rows have had the same key.
//!
//! ```text
//! marks (chunks and the log) -> owners: colliding keys
//!                            -> search: rows without a mark -> sweep: archive, then remove
//! ```
//!
//! Marks go by the target's key, so they hold whatever transforms and routers make of a row. They are
//! scratch data: a run that goes on with a backfill reads its earlier chunks again for their marks
//! alone. This folder reads no source.

mod marks;
mod owners;
mod search;
mod sweep;
mod target;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use arrow_array::RecordBatch;
pub(crate) use marks::{Given, Marks, source_row_ids};
use millrace_model::{KeyCursor, TableId, Writer};
pub(crate) use owners::Event;
use target::Review;
use tokio::time::Instant;

use crate::operators::PlacedTarget;
use crate::sink::SinkTask;

/// The part of a table that is left to read: from a cursor up to and with a key, or to its end.
#[derive(Clone, PartialEq)]
pub(crate) struct KeyRange {
    pub(crate) from: KeyCursor,
    pub(crate) through: Option<Vec<String>>,
}

/// One sink's, by target.
#[derive(Default)]
pub(crate) struct Reviews(BTreeMap<TableId, Review>);

impl Reviews {
    /// Begins the reviews that are due. One begins anew if its target or a backfill has started over.
    pub(crate) fn refresh(&mut self, task: &SinkTask) {
        self.0.retain(|_, review| review.is_valid(task));
        for (source, _) in task.checkpoint.needing_backfill() {
            for placed in task.dataflow.targets_of(source) {
                if !self.0.contains_key(placed.id()) {
                    self.0.extend(
                        Review::begin(task, placed).map(|review| (placed.id().clone(), review)),
                    );
                }
            }
        }
    }

    fn of_source<'a>(
        &'a self,
        task: &'a SinkTask,
        source: &'a TableId,
    ) -> impl Iterator<Item = &'a Review> {
        task.dataflow.targets_of(source).filter_map(|placed| self.0.get(placed.id()))
    }

    /// The marks that a source's chunks get when they are written, by target.
    pub(crate) fn marks_of(
        &self,
        task: &SinkTask,
        source: &TableId,
    ) -> BTreeMap<TableId, Arc<Marks>> {
        let marks =
            self.of_source(task, source).filter_map(|review| review.marks_for_writing(source));
        marks.map(|marks| (marks.placed.id().clone(), marks.clone())).collect()
    }

    /// For each source: a range that reviews lack the marks of, and the marks that want it.
    pub(crate) fn unmarked(
        &self,
        task: &SinkTask,
    ) -> BTreeMap<TableId, (KeyRange, BTreeMap<TableId, Arc<Marks>>)> {
        let mut wanted = BTreeMap::<_, (KeyRange, BTreeMap<_, _>)>::new();
        for (target, review) in &self.0 {
            for (source, range, marks) in review.unmarked(task) {
                let (chosen, all) =
                    wanted.entry(source.clone()).or_insert((range.clone(), BTreeMap::new()));
                all.extend((chosen == range).then(|| (target.clone(), marks.clone())));
            }
        }
        wanted
    }

    /// The chunks of `source` have been marked for `target` up to `cursor`, and written if `is_written`.
    pub(crate) fn note_read(
        &mut self,
        target: &TableId,
        source: &TableId,
        cursor: &KeyCursor,
        is_written: bool,
    ) {
        if let Some(review) = self.0.get_mut(target) {
            review.note_read(source, cursor, is_written);
        }
    }

    /// Whether a review of one of the source's targets has yet to end. With `keyless`, only such
    /// targets count: their old rows must be archived before the copy replaces them.
    pub(crate) fn holds_up(&self, task: &SinkTask, source: &TableId, keyless: bool) -> bool {
        self.of_source(task, source).any(|review| review.holds_up(source, keyless))
    }

    /// For a `snapshot` job, whose checkpoint has no cursors.
    pub(crate) fn note_all_written(&mut self) {
        self.0.values_mut().for_each(|review| review.is_all_written = true);
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.0.values().all(Review::is_done)
    }

    /// Whether [`Reviews::note_changes`] wants this target's rows.
    pub(crate) fn watches(&self, placed: &Arc<PlacedTarget>) -> bool {
        self.0.get(placed.id()).is_some_and(|review| review.watches(placed))
    }

    pub(crate) async fn note_changes(
        &mut self,
        writer: &mut dyn Writer,
        target: &TableId,
        rows: &RecordBatch,
        given: &[Given<'_>],
    ) -> Result<()> {
        match self.0.get_mut(target) {
            Some(review) => review.note_changes(writer, rows, given).await,
            None => Ok(()),
        }
    }

    /// Takes the reviews further, one after another, until `deadline`. It waits for a scan until
    /// `wait_until`. The log must have been applied and committed up to the last chunk's moment.
    pub(crate) async fn advance(
        &mut self,
        task: &mut SinkTask,
        [wait_until, deadline]: [Instant; 2],
    ) -> Result<()> {
        let mut reviews = Vec::from_iter(self.0.values_mut().filter(|review| !review.is_done()));
        reviews.sort_by_key(|review| !review.is_sweeping());
        for review in reviews {
            review.advance(task, [wait_until, deadline]).await?;
            if review.is_sweeping() || Instant::now() >= deadline {
                break;
            }
        }
        Ok(())
    }
}
