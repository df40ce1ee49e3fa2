//! Moves one sink's tables through their phases as a backfill goes on. Changes only the checkpoint.

use std::collections::BTreeSet;

use anyhow::Result;
use millrace_model::{Diagnostic, KeyCursor, Origin, Position, Schema, SourceTable, TableId};

use crate::checkpoint::{Checkpoint, Progress, TableEntry, TablePhase, Tracked};
use crate::evolution::{Creation, Rows, SourceChange, gaps};
use crate::runtime::BackfillProgress;
use crate::sink::{SinkTask, recipes};

/// Whether the sink waits for the table's rows, and has planned it.
pub(crate) fn is_wanted(task: &SinkTask, id: &TableId) -> bool {
    task.dataflow.flows.contains_key(id) && !task.checkpoint.is_backfilled(id)
}

/// `estimate` is the source's, which no longer counts once all rows are written.
pub(crate) fn progress(phase: &TablePhase, estimate: Option<u64>) -> BackfillProgress {
    let (rows, estimate) = (phase.rows(), estimate.filter(|_| phase.cursor() != KeyCursor::End));
    BackfillProgress { rows, expected_rows: estimate.unwrap_or(0).max(rows) }
}

/// Adds the tables that were created between the job's plan and its first position.
pub(crate) fn note_latecomers(task: &mut SinkTask, listed: &[TableId]) {
    let SinkTask { scope, checkpoint, .. } = task;
    for id in listed {
        if checkpoint.log.seen.is_none() && scope.selects(id) && !checkpoint.tables.contains(id) {
            checkpoint.tables.insert(id.clone(), TableEntry::default());
        }
    }
}

/// Gives up on wanted tables that the source does not list, although the log has not removed them.
/// Gives the changes that remove the old rows which their backfills were to replace.
pub(super) fn forget_missing(
    task: &mut SinkTask,
    missing: &BTreeSet<TableId>,
) -> Result<Vec<SourceChange>, Diagnostic> {
    let mut changes = Vec::new();
    let needed = task.checkpoint.needing_backfill().map(|(id, _)| id.clone());
    for id in Vec::from_iter(needed.filter(|id| missing.contains(id))) {
        let message =
            format!("{id} must be copied, but is no table that the source's user can see");
        if task.checkpoint.tracked(&id).is_some() {
            return Err(Diagnostic::new(message)
                .help("grant SELECT on it, or leave it out with `tables.exclude`"));
        }
        task.scope.warn([message]);
        let Some(entry) = task.checkpoint.tables.remove(&id) else { continue };
        if entry.targets.iter().any(|(target, _)| task.checkpoint.is_outdated(target, &id)) {
            changes.push(SourceChange::leaving(&id, &entry, Rows::Replaced));
        }
    }
    Ok(changes)
}

/// Records the snapshot's schema for each wanted table that has had another, or none. With
/// `is_ahead`, the log between the job's position and the snapshot is never read for these tables.
pub(super) fn adopt_schemas(
    task: &mut SinkTask,
    tables: &[SourceTable],
    is_ahead: bool,
) -> Result<Vec<SourceChange>> {
    let mut changes = Vec::new();
    for SourceTable { table, estimated_rows } in tables {
        let Some(entry) =
            task.checkpoint.tables.get(&table.id).filter(|entry| entry.phase.needs_backfill())
        else {
            continue;
        };
        let (before, is_tracked) =
            (task.dataflow.flows.get(&table.id), entry.phase.tracked().is_some());
        // Rows that cannot be written twice miss the changes that are skipped, so they cannot stay.
        let is_void = is_ahead && is_tracked && task.is_once_only(entry);
        let lacks_schema = entry.phase.tracked().is_some_and(|tracked| tracked.lacks_schema);
        // A source with identities finds the difference itself, and says more of it than names can.
        let is_left_to_log = is_tracked && !is_ahead && table.schema.identity.is_some();
        if before.is_some_and(|flow| flow.source.table == *table || is_left_to_log)
            && !is_void
            && !lacks_schema
        {
            continue;
        }
        if let Some(before) = before.filter(|_| lacks_schema) {
            gaps::check_hidden_columns(before, &table.schema)?;
        }
        let after = task.scope.derive(table.clone(), *estimated_rows)?;
        let arrival = SourceChange::arriving(
            after.clone(),
            if is_void { Rows::Replaced } else { Rows::Same },
        );
        changes.push(match before.filter(|_| is_tracked) {
            None => SourceChange {
                creation: entry.targets.is_empty().then(|| Creation::of(&table.schema)),
                ..arrival
            },
            Some(before) => {
                let origins = trace_origins(&before.source.table.schema, &table.schema);
                SourceChange { origins: Some(origins), before: Some(before.clone()), ..arrival }
            }
        });
        let mut phase = if is_void { TablePhase::Pending } else { entry.phase.clone() };
        if let Some(tracked) = phase.tracked_mut().filter(|_| lacks_schema) {
            (tracked.lacks_schema, tracked.ancestry) = (false, None);
        }
        task.checkpoint
            .tables
            .insert(table.id.clone(), recipes::entry_for(&task.scope, &after, phase)?);
    }
    Ok(changes)
}

fn trace_origins(old: &Schema, new: &Schema) -> Vec<Origin> {
    let continued = |index: usize| match gaps::shared_identity(old, new) {
        Some((before, after)) => after.continues(index, before),
        None => old.position(&new.columns[index].name),
    };
    let origins = new.columns.iter().enumerate().map(|(index, column)| match continued(index) {
        Some(index) if old.columns[index].data_type == column.data_type => Origin::Kept(index),
        Some(index) => Origin::Converted(index),
        None => Origin::Unknown,
    });
    origins.collect()
}

/// A snapshot's rows come after whatever a change log or a history has.
pub(crate) fn number_snapshot(task: &mut SinkTask) {
    let has_entries = task.checkpoint.tables.values().any(|table| table.phase.tracked().is_some());
    let log = &mut task.checkpoint.log;
    log.sequence +=
        u64::from((log.sequence > 0 || has_entries) && !task.scope.capabilities.delivers_early);
    if task.scope.rule().keeps_history() {
        log.clock.tick();
    }
}

/// Notes that rows after the cursor may show. From `position` on, if not earlier, all of the table's
/// changes are applied. Says whether that is news.
pub(crate) fn mark_begun(task: &mut SinkTask, id: &TableId, position: &Position) -> bool {
    let phase = task.checkpoint.tables.get(id).map(|entry| &entry.phase);
    let is_news = phase.is_some_and(|phase| !phase.has_begun_backfill() || phase.is_first_copy());
    if is_news {
        let cursor = task.checkpoint.cursor(id);
        advance(task, id, Progress { cursor, more_rows: 0, is_first_copy: false }, position);
    }
    is_news
}

/// From `position` on, reads the changes of a pending table, although it has no row yet.
pub(crate) fn track_early(task: &mut SinkTask, id: &TableId, position: &Position) {
    if let Some((flow, entry)) = task.dataflow.flows.get(id).zip(task.checkpoint.tables.get_mut(id))
    {
        entry.phase = TablePhase::backfilling(
            Tracked::new(position.clone(), flow.source.table.schema.clone()),
            true,
        );
    }
}

/// Records what a snapshot at `position` has written.
pub(super) fn advance(task: &mut SinkTask, id: &TableId, progress: Progress, position: &Position) {
    if let Some((flow, entry)) = task.dataflow.flows.get(id).zip(task.checkpoint.tables.get_mut(id))
    {
        let first = || Tracked::new(position.clone(), flow.source.table.schema.clone());
        entry.phase.advance_backfill(progress, first);
    }
}

/// Records where the log ended once some of the table's rows had been read.
pub(crate) fn note_log_end(checkpoint: &mut Checkpoint, id: &TableId, log_end: &Position) {
    checkpoint.raise_replay_boundary(log_end);
    if let Some(tracked) = checkpoint.tracked_mut(id) {
        tracked.backfill_end = Some(log_end.clone());
    }
}

/// In a sink that retracts: notes where the backfill of each outdated source begins. Says whether
/// there is news to commit, which must come before its first row.
pub(crate) async fn bookmark_outdated(task: &mut SinkTask) -> Result<bool> {
    if !task.scope.capabilities.retracts {
        return Ok(false);
    }
    let mut unmarked = Vec::new();
    for (id, entry) in task.checkpoint.targets.iter() {
        let lacks_bookmark = |source: &&TableId| !entry.bookmarks.contains_key(&source.to_string());
        let sources = Vec::from_iter(entry.outdated.iter().filter(lacks_bookmark).cloned());
        if let Some(placed) = task.dataflow.targets.get(id)
            && !placed.is_keyless()
            && !sources.is_empty()
        {
            unmarked.push((placed, sources));
        }
    }
    for (placed, sources) in &unmarked {
        let bookmark = task.client.retractor()?.bookmark(&placed.placement).await?;
        for source in sources {
            // Rows that it has written before this would pass for stale.
            task.checkpoint.tables.update(source, |entry| entry.phase.restart_backfill());
            task.checkpoint.targets.update(placed.id(), |entry| {
                _ = entry.bookmarks.insert(source.to_string(), bookmark.clone())
            });
        }
    }
    Ok(!unmarked.is_empty())
}

/// Lets a table stream whose rows are all written and reviewed.
pub(crate) fn end(task: &mut SinkTask, id: &TableId) {
    let SinkTask { checkpoint, dataflow, .. } = task;
    checkpoint.tables.update(id, |entry| entry.phase.end_backfill());
    for placed in dataflow.targets_of(id) {
        let is_exposed =
            checkpoint.targets.get(placed.id()).is_some_and(|entry| !entry.exposed.is_empty());
        if is_exposed && placed.target.sources.iter().all(|source| checkpoint.is_backfilled(source))
        {
            checkpoint.targets.update(placed.id(), |entry| entry.exposed.clear());
        }
    }
}
