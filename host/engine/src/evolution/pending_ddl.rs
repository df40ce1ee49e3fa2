//! Targets that may be ahead of the checkpoint, because a run was killed while it altered them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use millrace_model::{Alteration, Column, Position, Reshape, Schema, Source, TableId};

use super::migration::TargetMigration;
use super::placement;
use crate::checkpoint::{Checkpoint, PendingDdl, TableEntry, TablePhase};
use crate::sink::SinkTask;

/// The targets that the migrations change in the sink, each with what a run after a crash must know.
pub(super) fn of(task: &SinkTask, migrations: &[TargetMigration]) -> BTreeMap<TableId, PendingDdl> {
    let mut touched = BTreeMap::new();
    for migration in migrations {
        let is_created = is_created(task, migration);
        if is_created || migration.all_steps().next().is_some() {
            let reset_sources = unrepeatable_sources(task, migration);
            let schemas = reshapes(migration).filter_map(|reshape| match &migration.before {
                _ if migration.is_unwritten => Some(reshape.after.schema.clone()),
                Some(before) if !reset_sources.is_empty() => {
                    Some(loosened(&reshape.after.schema, &before.schema))
                }
                _ => None,
            });
            let is_renamed = task.checkpoint.has_just_renamed_to(&migration.id)
                || migration.renamed_from.is_some();
            let pending = PendingDdl {
                is_created,
                is_renamed,
                replays: migration.replays,
                schemas: schemas.collect(),
                reset_sources,
            };
            touched.insert(migration.id.clone(), pending);
        }
    }
    // A run after a crash must not take a renamed target for one that the user has dropped.
    for step in migrations.iter().flat_map(|migration| &migration.steps) {
        if let Alteration::Rename { from, .. } = step {
            touched.entry(from.clone()).or_default();
        }
    }
    for (source, target) in resets(&task.checkpoint, migrations) {
        if let Some(pending) = touched.get_mut(target) {
            pending.reset_sources.insert(source.clone());
        }
    }
    touched
}

fn reshapes(migration: &TargetMigration) -> impl Iterator<Item = &Reshape> {
    migration.steps.iter().filter_map(|step| match step {
        Alteration::Reshape(reshape) => Some(&**reshape),
        _ => None,
    })
}

/// A source with identities finds its statements in the catalog, which may have changed again by the
/// next run. That run would not know which of the target's columns is which, so it starts them over.
fn unrepeatable_sources(task: &SinkTask, migration: &TargetMigration) -> BTreeSet<TableId> {
    let has_other_names = |Reshape { before, after, .. }: &Reshape| {
        let [old, new] = [before, &after.schema]
            .map(|schema| BTreeSet::from_iter(schema.columns.iter().map(|column| &column.name)));
        old != new
    };
    if task.scope.is_change_log()
        || migration.is_unwritten
        || !reshapes(migration).any(has_other_names)
    {
        return BTreeSet::new();
    }
    let has_identity = |id: &&TableId| {
        task.checkpoint.tracked(id).is_some_and(|tracked| tracked.schema.identity.is_some())
    };
    migration
        .target
        .iter()
        .flat_map(|target| &target.sources)
        .filter(has_identity)
        .cloned()
        .collect()
}

/// `schema` as a target with the rows of `held` can take it, when nothing fills its new columns.
fn loosened(schema: &Schema, held: &Schema) -> Schema {
    let may_be_null = |column: &Column| held.column(&column.name).is_none_or(|old| old.nullable);
    let (mut loose, key) = (schema.clone(), schema.key_columns());
    for (index, column) in loose.columns.iter_mut().enumerate() {
        column.nullable |= !key.contains(&index) && may_be_null(column);
    }
    loose
}

/// Each source that starts over, with each target that may lose its rows: those that it is cleared
/// from, and those that it feeds now, which may be created anew or emptied by a save mode.
fn resets<'a>(
    checkpoint: &'a Checkpoint,
    migrations: &'a [TargetMigration],
) -> impl Iterator<Item = (&'a TableId, &'a TableId)> {
    let starts_over = |entry: &TableEntry| entry.phase == TablePhase::Pending;
    let cleared = migrations
        .iter()
        .flat_map(|migration| {
            migration.cleared_sources.iter().map(|source| (source, &migration.id))
        })
        .filter(move |(source, _)| checkpoint.tables.get(source).is_some_and(starts_over));
    let fed = checkpoint
        .tables
        .iter()
        .filter(move |(_, entry)| starts_over(entry))
        .flat_map(|(source, entry)| entry.targets.iter().map(move |(target, _)| (source, target)))
        // A target that is loaded beside the old one keeps its rows until then.
        .filter(|(_, target)| checkpoint.written_id(target) == **target);
    cleared.chain(fed)
}

/// Whether the migration is nothing but the creation of its target.
fn is_created(task: &SinkTask, migration: &TargetMigration) -> bool {
    let placed = task.dataflow.targets.get(&migration.id);
    let is_missing =
        placed.is_some_and(|placed| !placed.placement.exists && placed.obstacle.is_none());
    migration.is_new
        && migration.target.is_some()
        && migration.save_mode_steps.is_empty()
        && is_missing
}

/// Commits which targets are about to change, so that a run after a crash does not take them for
/// damaged. That run comes to the same steps, and takes them again.
pub(super) async fn announce(
    task: &mut SinkTask,
    targets: BTreeMap<TableId, PendingDdl>,
) -> Result<()> {
    if task.scope.has_checkpoint() && !targets.is_empty() {
        task.checkpoint.pending_ddl.extend(targets);
        let entries = task.checkpoint.take_pending_ddl()?;
        task.client.session()?.commit(&entries).await?;
    }
    Ok(())
}

/// Looks at each such target again. It must follow the taking of the lease: until then, a
/// statement that the killed run has sent could still arrive.
pub(crate) async fn review(
    task: &mut SinkTask,
    migrations: &[TargetMigration],
    source: &mut dyn Source,
) -> Result<()> {
    if task.checkpoint.pending_ddl.is_empty() {
        return Ok(());
    }
    task.pending_ddl_end = Some(source.log_end().await?);
    for migration in migrations.iter().filter(|migration| migration.steps.is_empty()) {
        if let Some(target) =
            migration.target.as_ref().filter(|_| placement::has_pending_ddl(task, migration))
        {
            placement::place_unsure(task, target, source).await?;
        }
    }
    Ok(())
}

/// Clears the mark of each target whose schema matches the checkpoint, once the log has been read
/// past the point of the crash.
pub(crate) fn clear(task: &mut SinkTask, reached: &Position) {
    if task.pending_ddl_end.take_if(|end| reached.includes(end)).is_some() {
        let matches = |id: &TableId| {
            task.dataflow.targets.get(id).is_some_and(|placed| placed.obstacle.is_none())
        };
        task.checkpoint.pending_ddl.retain(|id, _| !matches(id));
    }
}
