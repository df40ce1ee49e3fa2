//! Copies tables' rows in chunks, beside the log: for a job's start, a new table, after DDL or a changed
//! rule, after a gap in the log, and when a user asks.
//!
//! ```text
//! the log, up to its end -> a round: reader -> lane (operators) -> writer -> commit -> the log ...
//! ```
//!
//! A round's chunks are read at or after the position that the log has been applied to. So every
//! change that they may lack is applied after them, and the log wins. That takes no lock, and no more of
//! the log than the job reads anyway. This folder never reads the log itself.

mod copy;
mod destination;
pub(crate) mod first_copy;
mod keyless;
mod lane;
mod pace;
pub(crate) mod phases;
pub(crate) mod repairs;
pub(crate) mod requests;
mod round;
pub(crate) mod snapshot;
mod writer;

use std::collections::{BTreeMap, BTreeSet};
use std::iter::zip;
use std::time::Duration;

use anyhow::Result;
pub(crate) use copy::{Copier, readings};
use copy::{GRACE, Limits, Writers};
use millrace_model::{Ddl, Diagnostic, KeyCursor, Position, Source, SourceTable, Table, TableId};
use pace::Pace;
pub(crate) use round::Round;
use tokio::time::Instant;
use tracing::Instrument;

use crate::checkpoint::Progress;
use crate::evolution::executor;
use crate::review::Reviews;
use crate::runtime::{Stage, unless_stopped_for};
use crate::sink::{SinkTask, versions};

/// All tables that some sink needs, from the first round until the last of them streams.
pub(crate) struct Backfill<'a> {
    copier: Copier<'a>,
    pace: Pace,
    /// The tables whose planned schema is the source's, with its estimate of their rows.
    described: BTreeMap<TableId, u64>,
    /// One for each sink.
    pub(crate) reviews: Vec<Reviews>,
    writers: Writers,
    /// The run ends before the tables' position, so they get ahead of the others.
    is_ahead: bool,
}

impl<'a> Backfill<'a> {
    pub(crate) fn new(
        copier: Copier<'a>,
        tasks: &[SinkTask],
        is_bounded: bool,
        is_ahead: bool,
    ) -> Self {
        Backfill {
            copier,
            pace: Pace::new(tasks, is_bounded || is_ahead),
            described: BTreeMap::new(),
            reviews: tasks.iter().map(|_| Reviews::default()).collect(),
            writers: Writers::default(),
            is_ahead,
        }
    }

    /// The wanted tables that must be looked at in the source before they are read.
    pub(crate) fn undescribed(&self, tasks: &[SinkTask]) -> BTreeSet<TableId> {
        let undescribed = tasks.iter().flat_map(|task| {
            let wanted = task.checkpoint.needing_backfill().map(|(id, _)| id);
            wanted.filter(|id| {
                !self.described.contains_key(id)
                    || !task.dataflow.flows.contains_key(id)
                    || lacks_schema(task, id)
            })
        });
        undescribed.cloned().collect()
    }

    pub(crate) fn note_described(&mut self, tables: &[SourceTable]) {
        self.described
            .extend(tables.iter().map(|source| (source.table.id.clone(), source.estimated_rows)));
    }

    pub(crate) fn note_ddl(&mut self, ddl: &Ddl) {
        self.described.retain(|id, _| !ddl.touches(id));
    }

    /// Plans each of `tables` with the schema that it has there, and alters its targets. `missing` are
    /// the wanted tables that the source does not list.
    pub(crate) async fn adopt(
        &mut self,
        source: &mut dyn Source,
        tasks: &mut [SinkTask],
        tables: &[SourceTable],
        missing: &BTreeSet<TableId>,
    ) -> Result<()> {
        for task in tasks {
            let mut changes = phases::forget_missing(task, missing)?;
            changes.extend(phases::adopt_schemas(task, tables, self.is_ahead)?);
            if !changes.is_empty() {
                let span = task.span();
                executor::follow_changes(task, changes, source).instrument(span).await?;
                task.commit().await?;
            }
        }
        self.note_described(tables);
        Ok(())
    }

    /// Takes the reviews further, and lets each table stream that has passed them. The log must have
    /// been applied and committed up to where it ended after the last round.
    pub(crate) async fn review(
        &mut self,
        source: &mut dyn Source,
        tasks: &mut [SinkTask],
    ) -> Result<()> {
        for (task, reviews) in zip(tasks.iter_mut(), &mut self.reviews) {
            if phases::bookmark_outdated(task).await? {
                task.commit().await?;
            }
            reviews.refresh(task);
        }
        let deadline = Instant::now() + self.pace.budget.time;
        let wait_until =
            if self.needed_reads(tasks).is_empty() { deadline } else { Instant::now() };
        for (task, reviews) in zip(tasks.iter_mut(), &mut self.reviews) {
            let span = task.span();
            let advanced = reviews.advance(task, [wait_until, deadline]).instrument(span.clone());
            unless_stopped_for(self.copier.stop, GRACE, advanced).await?;
            reviews.refresh(task);
            if end_tables(task, reviews) {
                task.commit().await?;
                executor::tighten(task, source).instrument(span).await?;
            }
        }
        self.show_progress(tasks);
        Ok(())
    }

    fn needed_reads(&self, tasks: &[SinkTask]) -> Vec<round::Read> {
        // A table that is read only for its marks streams, and so has its present schema.
        let is_streaming = |id: &TableId| tasks.iter().all(|task| !phases::is_wanted(task, id));
        round::needed_reads(tasks, &self.reviews, |id| {
            let estimate = self.described.get(id).copied().or(is_streaming(id).then_some(0));
            estimate.filter(|_| {
                !tasks.iter().any(|task| lacks_schema(task, id) && phases::is_wanted(task, id))
            })
        })
    }

    /// `None` if no chunk is left to read for now. The log has been applied up to `position`.
    /// `is_starved` says that exact rounds are given up again and again, so that only a first copy still gets one.
    pub(crate) async fn open_round(
        &mut self,
        source: &mut dyn Source,
        tasks: &[SinkTask],
        position: &Position,
        is_starved: bool,
    ) -> Result<Option<Round>> {
        let mut reads = self.needed_reads(tasks);
        reads.iter_mut().for_each(|read| read.keeps_order &= !is_starved);
        let reads = round::choose(reads);
        if reads.is_empty() {
            return Ok(None);
        }
        let needs_window = !self.is_ahead && reads.iter().any(round::Read::needs_window);
        let make_visible = async {
            match needs_window {
                true => source.current_position().await.map(Some),
                false => source.await_visible(position).await.map(|()| None),
            }
        };
        let window_start = unless_stopped_for(self.copier.stop, GRACE, make_visible).await?;
        // The log will bring a statement that has altered a table, unless the run ends before it.
        let options = (None, Some(self.pace.budget), !self.is_ahead);
        let mut round = Round::open(self.copier, source, tasks, reads, options).await?;
        if let Some(start) = window_start {
            round.open_window(start, source.log_end().await?);
        } else if round.position().is_none() {
            round.opened_by = Some(source.log_end().await?);
        }
        if round.position().is_none() || self.is_ahead {
            round.read_at = versions::source_time(tasks, source).await?;
        }
        Ok(Some(round))
    }

    /// The log has been applied up to `position`, unless the tables get ahead of it.
    pub(crate) async fn run_round(
        &mut self,
        mut round: Round,
        source: &mut dyn Source,
        tasks: &mut [SinkTask],
        position: &Position,
    ) -> Result<()> {
        begin(&round, tasks, position).await?;
        let limits = Limits {
            grace: if self.pace.is_short() { GRACE } else { Duration::ZERO },
            pause_at: None,
        };
        let started = Instant::now();
        let (cursors, rows) = round
            .copy(self.copier, source, tasks, Some(position), (&mut self.writers, limits))
            .await?;
        self.pace.note_round(
            started.elapsed(),
            cursors.iter().flatten().all(|cursor| *cursor == KeyCursor::End),
        );
        round.note_marks(&mut self.reviews, &cursors);
        let log_end = source.log_end().await?;
        for (sink, (task, reviews)) in zip(tasks.iter_mut(), &self.reviews).enumerate() {
            for (index, id) in round.written(sink) {
                task.read_ahead
                    .extend(round.opened_by.clone().map(|position| (id.clone(), position)));
                let Some(cursor) =
                    cursors[index].clone().filter(|cursor| *cursor != task.checkpoint.cursor(id))
                else {
                    continue;
                };
                keyless::set_outdated(task, id, false);
                let is_first_copy =
                    !self.is_ahead && round.reads[index].first_copies.contains(&sink);
                let progress = Progress { cursor, more_rows: rows[index], is_first_copy };
                phases::advance(task, id, progress, position);
                phases::note_log_end(&mut task.checkpoint, id, &log_end);
            }
            end_tables(task, reviews);
            task.commit().await?;
        }
        for (read, _) in zip(&round.reads, &cursors).filter(|(_, cursor)| cursor.is_none()) {
            self.described.remove(read.id());
        }
        self.copier.job.metrics.reach(Stage::Committed);
        self.show_progress(tasks);
        Ok(())
    }

    pub(crate) fn show_progress(&mut self, tasks: &[SinkTask]) {
        let wanted = tasks.iter().flat_map(|task| task.checkpoint.needing_backfill());
        let progress = BTreeMap::from_iter(wanted.map(|(id, entry)| {
            (id.clone(), phases::progress(&entry.phase, self.described.get(id).copied()))
        }));
        self.described.retain(|id, _| progress.contains_key(id));
        self.copier.job.metrics.note_backfills(progress);
    }
}

fn lacks_schema(task: &SinkTask, id: &TableId) -> bool {
    task.checkpoint.tracked(id).is_some_and(|tracked| tracked.lacks_schema)
}

/// The tables as the source has them now. Fails if DDL has changed one since it was planned.
pub(crate) async fn describe_unaltered(
    source: &mut dyn Source,
    planned: &[&Table],
) -> Result<Vec<SourceTable>> {
    let ids = Vec::from_iter(planned.iter().map(|table| table.id.clone()));
    let present = source.describe(&ids).await?.tables;
    match zip(planned, &present).find(|(planned, now)| ***planned != now.table) {
        Some((altered, _)) => Err(Diagnostic::altered_while_starting(&altered.id).into()),
        None => Ok(present),
    }
}

/// Rows with a key may show before the round commits. From then on the log must be applied to them.
async fn begin(round: &Round, tasks: &mut [SinkTask], position: &Position) -> Result<()> {
    for (sink, task) in
        tasks.iter_mut().enumerate().filter(|(_, task)| !task.scope.hides_uncommitted_rows())
    {
        let mut has_news = false;
        for (_, id) in round.written(sink) {
            // After a crash, the next copy must void the rows without a key that this one has delivered.
            if task.scope.capabilities.delivers_early && task.dataflow.has_keyless_target(id) {
                phases::mark_begun(task, id, position);
                keyless::set_outdated(task, id, true);
                has_news = true;
            }
            if task.dataflow.targets_of(id).any(|target| !target.is_keyless()) {
                has_news |= phases::mark_begun(task, id, position);
            }
        }
        if has_news {
            task.commit().await?;
        }
    }
    Ok(())
}

/// Says whether any table has ended its backfill.
fn end_tables(task: &mut SinkTask, reviews: &Reviews) -> bool {
    let written = task.checkpoint.needing_backfill().filter(|(id, entry)| {
        entry.phase.cursor() == KeyCursor::End && !reviews.holds_up(task, id, false)
    });
    let ended = Vec::from_iter(written.map(|(id, _)| id.clone()));
    ended.iter().for_each(|id| phases::end(task, id));
    !ended.is_empty()
}
