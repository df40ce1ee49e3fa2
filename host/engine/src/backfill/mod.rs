//! Copies tables' rows out of a snapshot: for a job's start, a new table, or after DDL.
//!
//! ```text
//! reader -> lane (operators) -> writer, for each sink -> commit with each table's cursor
//! ```
//!
//! In a job that reads the log, the snapshot opens first, and the caller then applies the log up to
//! the snapshot's position. So the rows land on targets that are as of that same position, and no
//! DDL lies between the two. This folder never reads the log itself.

mod copy;
mod destination;
mod lane;
pub(crate) mod phases;
mod writer;

use std::collections::{BTreeMap, BTreeSet};
use std::iter::zip;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
pub(crate) use copy::{Copier, readings};
use millrace_model::{
    Diagnostic, ErrorKind, KeyCursor, Position, Snapshot, SnapshotRequest, Source, SourceTable,
    TableId, Timing,
};
use tracing::Instrument;

use crate::evolution::executor;
use crate::runtime::Stage;
use crate::sink::SinkTask;

const USUAL_COMMIT_INTERVAL: Duration = Duration::from_secs(10);
const SHORTEST_COMMIT_INTERVAL: Duration = Duration::from_millis(100);

/// One snapshot of all tables that some sink needs.
pub(crate) struct Backfill {
    /// Each table that was wanted, also one that has turned out to be gone.
    pub(crate) wanted: BTreeSet<TableId>,
    tables: Vec<SourceTable>,
    snapshot: Snapshot,
    pub(crate) position: Position,
    /// For a snapshot that is not exact: no row is later than this.
    latest_row: Option<Position>,
    /// The run ends before `position`, so these tables get ahead of the others.
    is_ahead: bool,
}

impl Backfill {
    /// `is_first` says that the log has not been read since the job was planned, so that the planned
    /// schemas are the present ones.
    pub(crate) async fn open(
        copier: Copier<'_>,
        source: &mut dyn Source,
        tasks: &[SinkTask],
        is_first: bool,
        is_ahead: bool,
    ) -> Result<Self> {
        let mut cursors = BTreeMap::new();
        for (id, entry) in tasks.iter().flat_map(|task| task.checkpoint.needing_backfill()) {
            // Sinks that have come to different keys all start over.
            let cursor = cursors.entry(id.clone()).or_insert_with(|| entry.phase.cursor());
            if *cursor != entry.phase.cursor() {
                *cursor = KeyCursor::Start;
            }
        }
        let wanted = BTreeSet::from_iter(cursors.keys().cloned());
        let planned =
            |id| tasks.iter().find_map(|task| Some(task.dataflow.flows.get(id)?.source.clone()));
        let tables = match wanted.iter().map(planned).collect::<Option<_>>() {
            Some(tables) if is_first => tables,
            _ => describe(copier, source, &wanted).await?,
        };
        let request = SnapshotRequest {
            tables: &tables,
            readings: &readings(tasks, &tables),
            cursors: &Vec::from_iter(tables.iter().map(|source| cursors[&source.table.id].clone())),
            parallelism: copier.job.pipeline.parallelism,
            timing: Timing::FromPosition,
            // The log will bring the statement, unless the run ends before it.
            skips_altered: !is_ahead,
        };
        let mut snapshot = copier.open_snapshot(source, request).await?;
        let position =
            snapshot.position.take().context("the source gave its snapshot no position")?;
        let latest_row = if snapshot.exact { None } else { Some(source.log_end().await?) };
        Ok(Backfill { wanted, tables, snapshot, position, latest_row, is_ahead })
    }

    fn ids(&self) -> Vec<TableId> {
        self.tables.iter().map(|source| source.table.id.clone()).collect()
    }

    /// Plans each table with the snapshot's schema, and alters its targets. Says whether the snapshot
    /// is still enough: replacing one shard's rows may ask for those of the others.
    pub(crate) async fn adopt_schemas(
        &self,
        source: &mut dyn Source,
        tasks: &mut [SinkTask],
    ) -> Result<bool> {
        let (ids, mut is_enough) = (self.ids(), true);
        for task in tasks.iter_mut() {
            phases::forget_missing(task, &ids)?;
            let needed =
                BTreeSet::from_iter(task.checkpoint.needing_backfill().map(|(id, _)| id.clone()));
            let changes = phases::adopt_schemas(task, &self.tables, self.is_ahead)?;
            if !changes.is_empty() {
                let span = task.span();
                executor::follow_changes(task, changes, source).instrument(span).await?;
                task.commit().await?;
            }
            is_enough &= task.checkpoint.needing_backfill().all(|(id, _)| needed.contains(id));
        }
        Ok(is_enough)
    }

    /// Copies in stages, and commits after each how far every table has come. A table that DDL has
    /// changed meanwhile still needs its backfill afterwards.
    pub(crate) async fn run(
        mut self,
        copier: Copier<'_>,
        source: &mut dyn Source,
        tasks: &mut [SinkTask],
    ) -> Result<()> {
        let ids = self.ids();
        self.begin(source, tasks).await?;
        let is_one_commit =
            tasks.iter().any(|task| ids.iter().any(|id| phases::needs_one_commit(task, id)));
        let interval = copier.job.pipeline.commit_interval.unwrap_or(USUAL_COMMIT_INTERVAL);
        let destinations =
            Arc::new(destination::Destinations::new(ids, tasks, Some(&self.position)));
        self.commit(source, tasks, &destinations, &[]).await?;
        let (cursor, mut is_done) = (self.snapshot.cursor.clone(), self.tables.is_empty());
        while !is_done {
            if !is_one_commit {
                cursor.pause_after(interval.max(SHORTEST_COMMIT_INTERVAL)).await;
            }
            copier.copy_to(&mut self.snapshot.readers, tasks, &destinations).await?;
            let (cursors, skipped) = (cursor.cursors().await, cursor.skipped().await);
            skipped.iter().try_for_each(|&index| check_skip(tasks, &destinations.tables[index]))?;
            self.commit(source, tasks, &destinations, &cursors).await?;
            let mut tables = cursors.iter().enumerate();
            is_done =
                tables.all(|(index, cursor)| *cursor == KeyCursor::End || skipped.contains(&index));
            if !is_done {
                copier.job.metrics.reach(Stage::Committed);
            }
        }
        for task in tasks {
            task.checkpoint.log.seen.get_or_insert_with(|| self.position.clone());
            let span = task.span();
            executor::tighten(task, source).instrument(span).await?;
        }
        Ok(())
    }

    async fn begin(&self, source: &mut dyn Source, tasks: &mut [SinkTask]) -> Result<()> {
        let is_first = tasks.iter().any(|task| task.checkpoint.log.seen.is_none());
        let listed = if is_first { source.list_tables().await? } else { Vec::new() };
        let inexact = (!self.snapshot.exact).then(|| source.advice());
        for task in tasks {
            phases::begin(task, &self.ids(), &self.position, inexact)?;
            if let Some(latest) =
                self.latest_row.as_ref().or(self.is_ahead.then_some(&self.position))
            {
                task.checkpoint.raise_replay_boundary(latest);
            }
            phases::note_latecomers(task, &listed);
        }
        Ok(())
    }

    /// `cursors` has one for each table, or none before the first rows.
    async fn commit(
        &self,
        source: &mut dyn Source,
        tasks: &mut [SinkTask],
        destinations: &destination::Destinations,
        cursors: &[KeyCursor],
    ) -> Result<()> {
        let log_end = source.log_end().await?;
        for (task, destination) in zip(tasks, &destinations.sinks) {
            for ((id, cursor), _) in zip(zip(&destinations.tables, cursors), &destination.wanted)
                .filter(|(_, is_wanted)| **is_wanted)
            {
                phases::advance(task, id, cursor, &self.position, &log_end);
            }
            let checkpoint = &mut task.checkpoint;
            if checkpoint.log.seen.is_none()
                && checkpoint.tables.values().any(|table| table.phase.tracked().is_some())
            {
                checkpoint.advance(&self.position);
            }
            task.commit().await?;
        }
        Ok(())
    }
}

/// Those of the tables that exist, as they are now.
async fn describe(
    copier: Copier<'_>,
    source: &mut dyn Source,
    tables: &BTreeSet<TableId>,
) -> Result<Vec<SourceTable>> {
    let (job, description) = (copier.job, source.describe_existing(tables).await?);
    job.metrics.warn(description.warnings);
    if description.tables.len() < tables.len() {
        job.metrics.warn(job.pipeline.check_uncopyable(&source.list_uncopyable().await?)?);
    }
    Ok(description.tables)
}

/// A table whose keys are checked against those of others cannot be left to a later backfill.
fn check_skip(tasks: &[SinkTask], id: &TableId) -> Result<()> {
    if tasks.iter().any(|task| task.dataflow.targets_of(id).any(|target| target.check_keys)) {
        let stale = Diagnostic::new(format!("{id} was altered while it was copied"));
        bail!(stale.help("run the job again").with_kind(ErrorKind::StalePlan));
    }
    Ok(())
}
