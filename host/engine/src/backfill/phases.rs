//! Moves one sink's tables through their phases as a backfill goes on. Changes only the checkpoint.

use anyhow::Result;
use millrace_model::{
    Advice, Diagnostic, KeyCursor, Origin, Position, Schema, SourceTable, TableId,
};

use crate::checkpoint::{TableEntry, TablePhase, Tracked};
use crate::evolution::{Creation, Rows, SourceChange};
use crate::sink::{SinkTask, recipes};

/// Whether the sink waits for the table's rows, and has planned it.
pub(crate) fn is_wanted(task: &SinkTask, id: &TableId) -> bool {
    task.dataflow.flows.contains_key(id) && !task.checkpoint.is_backfilled(id)
}

/// Adds the tables that were created while the first snapshot opened. Neither it nor the log after
/// it has them.
pub(crate) fn note_latecomers(task: &mut SinkTask, listed: &[TableId]) {
    let SinkTask { scope, checkpoint, .. } = task;
    for id in listed {
        if checkpoint.log.seen.is_none() && scope.selects(id) && !checkpoint.tables.contains(id) {
            checkpoint.tables.insert(id.clone(), TableEntry::default());
        }
    }
}

/// Gives up on wanted tables that the source does not list, although the log has not removed them.
/// `listed` is sorted.
pub(super) fn forget_missing(task: &mut SinkTask, listed: &[TableId]) -> Result<(), Diagnostic> {
    let needed = task.checkpoint.needing_backfill().map(|(id, _)| id.clone());
    for id in Vec::from_iter(needed.filter(|id| listed.binary_search(id).is_err())) {
        let message =
            format!("{id} must be copied, but is no table that the source's user can see");
        if task.checkpoint.tracked(&id).is_some() {
            return Err(Diagnostic::new(message)
                .help("grant SELECT on it, or leave it out with `tables.exclude`"));
        }
        task.scope.warn([message]);
        task.checkpoint.tables.remove(&id);
    }
    Ok(())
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
        if before.is_some_and(|flow| flow.source.table == *table) && !is_void {
            continue;
        }
        let after = task.scope.derive(table.clone(), *estimated_rows)?;
        let arrival = SourceChange::arriving(
            after.clone(),
            if is_void { Rows::Replaced } else { Rows::Same },
        );
        changes.push(match before.filter(|_| is_tracked) {
            None => SourceChange {
                creation: entry.targets.is_empty().then_some(Creation::Defined),
                ..arrival
            },
            Some(before) => {
                let origins = origins_by_name(&before.source.table.schema, &table.schema);
                SourceChange { origins: Some(origins), before: Some(before.clone()), ..arrival }
            }
        });
        let phase = if is_void { TablePhase::Pending } else { entry.phase.clone() };
        task.checkpoint
            .tables
            .insert(table.id.clone(), recipes::entry_for(&task.scope, &after, phase)?);
    }
    Ok(changes)
}

fn origins_by_name(old: &Schema, new: &Schema) -> Vec<Origin> {
    let origins = new.columns.iter().map(|column| match old.position(&column.name) {
        Some(index) if old.columns[index].data_type == column.data_type => Origin::Kept(index),
        Some(index) => Origin::Converted(index),
        None => Origin::Unknown,
    });
    origins.collect()
}

/// Comes before the first row of a snapshot at `position`. `inexact` is the source's advice, for a
/// snapshot that may hold later changes too.
pub(crate) fn begin(
    task: &mut SinkTask,
    tables: &[TableId],
    position: &Position,
    inexact: Option<Advice>,
) -> Result<(), Diagnostic> {
    for id in tables {
        if !is_wanted(task, id) {
            continue;
        }
        if let Some(advice) = inexact.filter(|_| task.dataflow.has_keyless_target(id)) {
            return Err(needs_exact_snapshot(id, advice));
        }
        // Rows with a key may show before the commit. From then on the log must be applied to them.
        if !task.scope.is_change_log()
            && task.dataflow.targets_of(id).any(|target| !target.is_keyless())
        {
            mark_begun(task, id, position);
        }
    }
    // The snapshot's rows come after whatever a change log has.
    let log = &mut task.checkpoint.log;
    log.sequence += u64::from(log.sequence > 0 || log.seen.is_some());
    Ok(())
}

/// From `position` on, if not earlier, the table's changes are applied.
pub(crate) fn mark_begun(task: &mut SinkTask, id: &TableId, position: &Position) {
    if let Some((flow, entry)) = task.dataflow.flows.get(id).zip(task.checkpoint.tables.get_mut(id))
    {
        let first = || Tracked::new(position.clone(), flow.source.table.schema.clone());
        entry.phase.advance_backfill(entry.phase.cursor(), first);
    }
}

/// Records that the snapshot at `position` has been written up to `cursor`. `log_end` is where the
/// log ended once those rows had been read.
pub(super) fn advance(
    task: &mut SinkTask,
    id: &TableId,
    cursor: &KeyCursor,
    position: &Position,
    log_end: &Position,
) {
    if task.checkpoint.tables.get(id).is_none_or(|entry| entry.phase.cursor() == *cursor) {
        return;
    }
    if let Some((flow, entry)) = task.dataflow.flows.get(id).zip(task.checkpoint.tables.get_mut(id))
    {
        let first = || Tracked::new(position.clone(), flow.source.table.schema.clone());
        entry.phase.advance_backfill(cursor.clone(), first);
        if let Some(tracked) = entry.phase.tracked_mut() {
            tracked.backfill_end = (!position.includes(log_end)).then(|| log_end.clone());
        }
    }
}

/// Rows that cannot be written twice, and keys that are checked against each other, must all come
/// from one snapshot. A source table without a key does anyway, since it is one chunk.
pub(super) fn needs_one_commit(task: &SinkTask, id: &TableId) -> bool {
    let is_chunked =
        task.dataflow.flows.get(id).is_some_and(|flow| flow.source.table.schema.key.is_some());
    let mut targets = task.dataflow.targets_of(id);
    is_wanted(task, id)
        && (task.scope.is_change_log()
            || targets.any(|target| target.check_keys || target.is_keyless() && is_chunked))
}

pub(crate) fn needs_exact_snapshot(id: &TableId, advice: Advice) -> Diagnostic {
    Diagnostic::new(format!(
        "{id} has no key, so its copy needs an exact place in the source's log"
    ))
    .help(advice.exact_snapshot)
}
