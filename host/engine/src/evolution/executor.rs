//! Checks a migration against the sink, and takes its steps there. The caller's next commit records it.

use std::collections::BTreeSet;
use std::iter::zip;

use anyhow::Result;
use millrace_model::{Alteration, Ddl, ErrorKind, Source, Table, TableId};
use millrace_plan::Behavior;
use tracing::Instrument;

use super::effects::DdlEffects;
use super::migration::{Migration, Planner, SourceChange, TargetMigration};
use super::sources::{plan_ddl, rename_destinations};
use super::targets::plan_targets;
use super::{archiving, gaps, leaks, pending_ddl, placement, removals, reruns, save_modes};
use crate::history::stored_step;
use crate::runtime::Party;
use crate::sink::{Ownership, Purpose, SinkTask, check_siblings, removal, versions};

/// Follows a statement of the log. All before it must have been committed.
pub(crate) async fn follow_ddl(
    task: &mut SinkTask,
    ddl: &Ddl,
    effects: &DdlEffects,
    source: &mut dyn Source,
) -> Result<()> {
    leaks::check_moved_rows(task, ddl, source).await?;
    tighten_backfilled(task, source).await?;
    if !effects.tables.is_empty() {
        task.ownership = Ownership::read(&task.scope, &mut task.client).await?;
    }
    let destinations = rename_destinations(&task.scope, effects);
    let exist =
        if destinations.is_empty() { Vec::new() } else { task.client.exist(&destinations).await? };
    let existing = zip(destinations, exist).filter_map(|(id, exists)| exists.then_some(id));
    let migration = plan_ddl(Planner::of(task), ddl, effects, &existing.collect())?;
    apply(task, migration, source).await?;
    for (id, effect) in effects.present() {
        if let Some(cause) = effect.is_unknown.as_ref().filter(|_| task.scope.selects(id)) {
            gaps::lose_schema(task, id, cause)?;
        }
    }
    Ok(())
}

/// Follows changes of source tables that are not from the log: those that a backfill has found, or
/// that a user asks for.
pub(crate) async fn follow_changes(
    task: &mut SinkTask,
    changes: Vec<SourceChange>,
    source: &mut dyn Source,
) -> Result<()> {
    task.ownership = Ownership::read(&task.scope, &mut task.client).await?;
    let migration = plan_targets(Planner::of(task), changes, BTreeSet::new())?;
    apply(task, migration, source).await
}

/// Once every table is backfilled, gives the loose targets their exact schemas and their own names.
/// Each target that has all its rows gets its indexes.
pub(crate) async fn tighten(task: &mut SinkTask, source: &mut dyn Source) -> Result<()> {
    if !task.loose_targets.is_empty()
        && task.checkpoint.needing_backfill().next().is_none()
        && !task.checkpoint.replays()
    {
        let mut targets = std::mem::take(&mut task.loose_targets);
        targets.extend(save_modes::swap_shadows(task).await?);
        replan(task, targets, source).await?;
    }
    placement::build_indexes(task).await
}

/// Tightens the loose targets whose own sources are backfilled. A run that starts after a crash does
/// that first. So it must come before a statement's steps, or that run would take other steps.
async fn tighten_backfilled(task: &mut SinkTask, source: &mut dyn Source) -> Result<()> {
    if task.loose_targets.is_empty() || task.checkpoint.replays() {
        return Ok(());
    }
    let is_backfilled = |id: &TableId| {
        let placed = task.dataflow.targets.get(id);
        placed.is_some_and(|placed| {
            placed.target.sources.iter().all(|id| task.checkpoint.is_backfilled(id))
        })
    };
    let targets = BTreeSet::from_iter(task.loose_targets.extract_if(.., is_backfilled));
    if targets.is_empty() { Ok(()) } else { replan(task, targets, source).await }
}

async fn replan(
    task: &mut SinkTask,
    targets: BTreeSet<TableId>,
    source: &mut dyn Source,
) -> Result<()> {
    let migration = plan_targets(Planner::of(task), Vec::new(), targets)?;
    apply(task, migration, source).await?;
    task.commit().await
}

async fn apply(
    task: &mut SinkTask,
    mut migration: Migration,
    source: &mut dyn Source,
) -> Result<()> {
    leaks::check_changed_tables(task, &migration.sources, source).await?;
    check(task, &mut migration, source).await?;
    execute(task, &migration.targets, source).await
}

/// Adds the save modes' steps, places each target as it will be, and refuses what cannot be done.
/// Writes nothing.
pub(crate) async fn check(
    task: &mut SinkTask,
    migration: &mut Migration,
    source: &mut dyn Source,
) -> Result<()> {
    task.scope.warn(std::mem::take(&mut migration.warnings));
    let targets = &mut migration.targets;
    if task.scope.purpose == Purpose::Run {
        let new = targets.iter().filter(|migration| migration.is_new && migration.target.is_some());
        let new = new.map(|migration| migration.id.clone()).collect();
        check_siblings(&task.scope, &mut task.client, &new).await?;
        save_modes::plan(task, targets).await?;
        reruns::plan(task, targets).await?;
        removals::check(task, targets).await?;
    }
    for TargetMigration { id, is_loose, target, .. } in targets.iter() {
        if *is_loose || target.is_some() && task.checkpoint.written_id(id) != *id {
            task.loose_targets.insert(id.clone());
        }
    }
    placement::place_ahead(task, targets, source).await
}

/// Takes the steps of a checked migration, and creates the new targets.
pub(crate) async fn execute(
    task: &mut SinkTask,
    migrations: &[TargetMigration],
    source: &mut dyn Source,
) -> Result<()> {
    let was_pending = BTreeSet::from_iter(task.checkpoint.pending_ddl.keys().cloned());
    let touched = pending_ddl::of(task, migrations);
    pending_ddl::announce(task, touched.clone()).await?;
    // A truncation is a row, so a change log cannot be emptied without a placement.
    if task.scope.is_change_log() {
        let altered = migrations.iter().filter(|migration| !migration.steps.is_empty());
        placement::place_unplanned(task, altered, source).await?;
    }
    for migration in migrations {
        let span = tracing::info_span!("table", table = %migration.id);
        let party = Party::Target { sink: task.scope.name().into(), table: migration.id.clone() };
        let _open = task.scope.job.metrics.waits.calls_to(party).begin();
        take_steps(task, migration, was_pending.contains(&migration.id)).instrument(span).await?;
    }
    // The user's own SQL may have changed any table that is new to the job.
    let mut all_steps = migrations.iter().flat_map(TargetMigration::all_steps);
    let has_custom = all_steps.any(|step| matches!(step, Alteration::Custom { .. }));
    let altered = migrations.iter().filter(|migration| {
        has_custom && migration.is_new || migration.all_steps().next().is_some()
    });
    placement::place(
        task,
        &Vec::from_iter(altered.flat_map(|migration| &migration.target)),
        source,
    )
    .await?;

    let mut placements = Vec::new();
    for migration @ TargetMigration { id, target, .. } in migrations {
        match task.dataflow.targets.get(id).filter(|_| target.is_some()) {
            Some(placed) if placed.obstacle.is_some() => continue,
            Some(placed) => placements.push(placed.stored().clone()),
            None => drop(task.dataflow.targets.remove(id)),
        }
        if target.is_none() || migration.is_new {
            task.checkpoint.pending_ddl.remove(id);
        }
    }
    task.checkpoint.pending_ddl.retain(|id, _| !touched.contains_key(id));
    task.open_chains.clear();
    task.client.create(&placements).await?;
    removals::record_writers(task, migrations).await?;
    if task.scope.capabilities.retracts && task.scope.has_checkpoint() {
        bookmark_new_logs(task, migrations).await?;
    }
    let dropped_logs = &mut task.checkpoint.notes.dropped_logs;
    dropped_logs.retain(|id| !task.dataflow.targets.contains_key(id));
    Ok(())
}

/// `is_resumed` says that a killed run may have taken some of them.
async fn take_steps(
    task: &mut SinkTask,
    migration: &TargetMigration,
    is_resumed: bool,
) -> Result<()> {
    let history = migration.before.as_ref().filter(|entry| entry.keeps_history);
    for step in &migration.save_mode_steps {
        task.client.alter(step).await?;
    }
    for (index, step) in migration.steps.iter().enumerate() {
        if task.scope.is_change_log() {
            log_removal(task, migration, step).await?;
        } else if let Alteration::Archive(archival) = step {
            archiving::take_step(task, archival).await?;
        } else if let (Alteration::Clear { table, shard }, Some(entry)) = (step, history) {
            match versions::place(task, Table { id: table.clone(), schema: entry.schema.clone() })
                .await
            {
                // That run has gone on to change the columns, and so has closed the versions.
                Err(error) if is_resumed && ErrorKind::of(&error) == ErrorKind::Fatal => {}
                Ok(history) if !history.stored.exists => {}
                history => versions::close_all(task, &history?, shard.as_ref()).await?,
            }
        } else if let Err(error) =
            task.client.alter(&history.map_or_else(|| step.clone(), |_| stored_step(step))).await
        {
            let is_optional =
                task.scope.policy().behavior == Behavior::TryEvolve && !migration.is_forced;
            if !is_optional || ErrorKind::of(&error) != ErrorKind::Fatal {
                return Err(error);
            }
            // The target's refusal may quote a row.
            task.scope
                .job
                .metrics
                .warn_privately(format!("{error}; the job goes on without that change"));
            give_up(task, &migration.id, &migration.steps[index..]);
            break;
        }
    }
    Ok(())
}

/// Under `try_evolve`: records that the target has stayed as it was before these steps.
fn give_up(task: &mut SinkTask, id: &TableId, steps: &[Alteration]) {
    let first_reshape = steps.iter().find_map(|step| match step {
        Alteration::Reshape(reshape) => Some(reshape),
        _ => None,
    });
    if let Some((reshape, entry)) = first_reshape.zip(task.checkpoint.targets.get_mut(id)) {
        let planned = std::mem::replace(&mut entry.schema, reshape.before.clone());
        let missing =
            planned.columns.iter().filter(|column| reshape.before.column(&column.name).is_none());
        entry.refused.extend(missing.map(|column| column.name.to_lowercase()));
    }
}

/// A change log is never altered. For a step that removes rows, it gets entries that void them.
async fn log_removal(
    task: &mut SinkTask,
    migration: &TargetMigration,
    step: &Alteration,
) -> Result<()> {
    let shard = match step {
        Alteration::Drop(_) => {
            task.checkpoint.notes.dropped_logs.insert(migration.id.clone());
            None
        }
        Alteration::Clear { shard, .. } => shard.as_ref(),
        _ => return Ok(()),
    };
    let Some(placed) = task.dataflow.targets.get(&migration.id).cloned() else { return Ok(()) };
    let since = migration.before.as_ref().and_then(|entry| entry.complete_since.as_deref());
    removal::truncate_log(task, &placed, shard, since).await
}

/// In a sink that retracts: notes that no row of a new target is among the entries that its log has already.
async fn bookmark_new_logs(task: &mut SinkTask, migrations: &[TargetMigration]) -> Result<()> {
    for TargetMigration { id, .. } in migrations.iter().filter(|migration| migration.is_new) {
        let is_fresh =
            task.checkpoint.targets.get(id).is_some_and(|entry| entry.outdated.is_empty());
        let placed =
            task.dataflow.targets.get(id).filter(|placed| is_fresh && placed.placement.exists);
        if let Some(placed) = placed {
            let bookmark = task.client.retractor()?.bookmark(&placed.placement).await?;
            task.checkpoint.targets.update(id, |entry| entry.complete_since = Some(bookmark));
        }
    }
    Ok(())
}
