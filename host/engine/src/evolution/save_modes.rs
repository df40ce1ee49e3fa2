//! The save modes. A target's mode runs once, when the job first comes to it.

use std::collections::BTreeSet;
use std::iter::zip;

use anyhow::Result;
use millrace_model::{Alteration, Capabilities, Diagnostic, SaveMode, TableId};
use millrace_plan::Target;
use serde_json::json;

use super::migration::TargetMigration;
use super::pending_ddl;
use super::placement::written_table;
use crate::checkpoint::{PendingDdl, Shadow, hash};
use crate::operators::partition_filter;
use crate::sink::{Ownership, SinkTask};

/// Gives the new targets their modes' steps, and checks that the sink could take them.
pub(super) async fn plan(task: &mut SinkTask, migrations: &mut [TargetMigration]) -> Result<()> {
    let has_partition = !task.scope.pipeline().run_overrides.partition.is_empty();
    // A new target with steps is one that the job itself is replacing.
    let new = migrations
        .iter_mut()
        .filter(|migration| migration.is_new && migration.all_steps().next().is_none());
    let new = new
        .filter_map(|migration| Some((migration.target.as_ref()?, &mut migration.save_mode_steps)));
    let due = Vec::from_iter(new.filter(|(target, _)| {
        let save_mode = task.scope.settings(target).save_mode;
        has_partition || save_mode.is_some_and(|mode| mode != SaveMode::KeepSchemaAndData)
    }));
    let ids = Vec::from_iter(due.iter().map(|(target, _)| target.table.id.clone()));
    let (mut checked_steps, mut kept_tables) = (Vec::new(), Vec::new());
    for ((target, steps), exists) in zip(due, task.client.exist(&ids).await?) {
        let (id, settings) = (&target.table.id, task.scope.settings(target));
        if settings.is_atomic && !has_partition {
            let keeps_schema = settings.save_mode == Some(SaveMode::KeepSchemaDropData);
            let table = written_table(task, target)?;
            kept_tables.extend((keeps_schema && exists).then(|| table.clone()));
            checked_steps.push(Alteration::Swap { shadow: id.shadow(), table, keeps_schema });
            steps.push(Alteration::Drop(id.shadow()));
            task.checkpoint
                .targets
                .update(id, |entry| entry.shadow = Some(Shadow { keeps_schema }));
        } else {
            steps.extend(if has_partition {
                partition_step(task, target, exists)
            } else {
                mode_step(task, target, exists)
            }?);
            checked_steps.extend(steps.clone());
        }
    }
    if checked_steps.is_empty() {
        return Ok(());
    }
    task.client.place(&kept_tables).await?;
    task.client.check(&checked_steps).await
}

/// A run that refreshes one partition replaces just that, whatever the mode.
fn partition_step(
    task: &SinkTask,
    target: &Target,
    exists: bool,
) -> Result<Option<Alteration>, Diagnostic> {
    let (id, schema, settings) =
        (&target.table.id, &target.table.schema, task.scope.settings(target));
    if settings.keeps_history {
        return Err(Diagnostic::new(format!(
            "replacing one partition of {id} would remove its history"
        ))
        .help("refresh the whole table")
        .at(settings.location));
    }
    if settings.is_atomic {
        return Err(Diagnostic::new(format!(
            "one partition of {id} cannot be replaced atomically"
        ))
        .help("set `atomic: false`, or refresh the whole table")
        .at(settings.location));
    }
    let values = partition_filter::values(task.scope.pipeline(), id, schema)?.into_iter();
    let values = values.map(|(index, value)| (schema.columns[index].name.clone(), value)).collect();
    Ok(exists.then(|| Alteration::ClearPartition { table: id.clone(), values }))
}

fn mode_step(
    task: &mut SinkTask,
    target: &Target,
    exists: bool,
) -> Result<Option<Alteration>, Diagnostic> {
    let (id, settings) = (&target.table.id, task.scope.settings(target));
    Ok(match (settings.save_mode, &settings.custom) {
        (Some(SaveMode::ErrorWhenExists), _) if exists && !task.checkpoint.has_just_created(id) => {
            let message = format!(
                "{id} exists in the sink `{}`, and the save mode is `error-when-exists`",
                task.scope.name()
            );
            return Err(Diagnostic::new(message)
                .help("drop it there, or choose another `save-mode`")
                .at(settings.location));
        }
        (Some(SaveMode::DropSchema), _) if exists => Some(Alteration::Drop(id.clone())),
        (Some(SaveMode::KeepSchemaDropData), _) if exists => {
            Some(Alteration::Clear { table: id.clone(), shard: None })
        }
        (_, Some(custom)) => {
            let is_sql = custom.key == Capabilities::CUSTOM_SQL;
            // SQL does not know for which table it runs, so each text runs once.
            if is_sql && !task.checkpoint.notes.custom_sql.insert(hash(&json!(custom.raw))) {
                return Ok(None);
            }
            if is_sql && task.scope.worker.count > 1 {
                return Err(Diagnostic::new(
                    "`custom-sql` must run once, and each worker would run it",
                )
                .help("make the first run without `--worker`, or with `millrace split`")
                .at(settings.location));
            }
            Some(Alteration::Custom { table: id.clone(), text: custom.text.clone() })
        }
        _ => None,
    })
}

/// Puts the tables that were loaded beside their targets in their places, and names those targets.
pub(crate) async fn swap_shadows(task: &mut SinkTask) -> Result<BTreeSet<TableId>> {
    let shadowed = Vec::from_iter(task.dataflow.targets.iter().filter_map(|(id, placed)| {
        Some((placed.clone(), task.checkpoint.targets.get(id)?.shadow?))
    }));
    // Only a save mode may remove another job's rows.
    let reruns = shadowed.iter().map(|(placed, _)| placed);
    let reruns = Vec::from_iter(
        reruns.filter(|placed| task.scope.settings(&placed.target).save_mode.is_none()),
    );
    if !reruns.is_empty() {
        let writers = Ownership::read(&task.scope, &mut task.client).await?;
        for placed in reruns {
            writers.check_replaceable(&task.ownership, &task.scope, (placed.id(), None))?;
        }
    }
    let ids = BTreeSet::from_iter(shadowed.iter().map(|(placed, _)| placed.id().clone()));
    pending_ddl::announce(task, ids.iter().map(|id| (id.clone(), PendingDdl::default())).collect())
        .await?;
    for (placed, Shadow { keeps_schema }) in shadowed {
        task.checkpoint.targets.update(placed.id(), |entry| entry.shadow = None);
        let (shadow, table) = (placed.id().shadow(), written_table(task, &placed.target)?);
        task.client.alter(&Alteration::Swap { shadow, table, keeps_schema }).await?;
        task.checkpoint.pending_ddl.remove(placed.id());
    }
    Ok(ids)
}

/// For a failed run that keeps no checkpoint, since no later run will go on with its shadow tables.
pub(crate) async fn drop_shadows(task: &mut SinkTask) -> Result<()> {
    for (id, _) in task.checkpoint.targets.iter().filter(|(_, entry)| entry.shadow.is_some()) {
        task.client.alter(&Alteration::Drop(id.shadow())).await?;
    }
    Ok(())
}
