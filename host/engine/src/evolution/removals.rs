//! Keeps a migration from removing rows that are not this job's, and the list of writers up to date.

use std::collections::BTreeSet;
use std::iter::zip;

use anyhow::Result;
use millrace_model::{Alteration, Diagnostic, StoredCheckpoint, TableId};

use super::migration::TargetMigration;
use crate::sink::{Found, Ownership, SinkTask, WRITERS_LIST};

/// Refuses each step, other than a save mode's, that would remove rows which are not this job's.
pub(super) async fn check(task: &mut SinkTask, migrations: &[TargetMigration]) -> Result<()> {
    let SinkTask { scope, ownership, checkpoint, client, .. } = task;
    for step in migrations.iter().flat_map(|migration| &migration.steps) {
        let (id, verb, shard) = match step {
            Alteration::Drop(id) => (id, "drop", None),
            Alteration::Rename { from, .. } => (from, "rename", None),
            Alteration::Clear { table, shard } => (table, "empty", shard.as_ref()),
            _ => continue,
        };
        let (problem, help) = match ownership.rival(scope, id, shard) {
            Some(writer) => (
                writer.as_obstacle(),
                "give each job a target of its own, or keep their rows apart with `shard-column`; if that job is gone, \
                 run once with `--restart` under `save-mode: keep-schema-drop-data`",
            ),
            None if shard.is_none()
                && ownership.older_rows(scope, checkpoint, id) == Found::Rows =>
            {
                (
                    "it had rows before the job came to it".into(),
                    "if all its rows are the job's to remove, set `save-mode: keep-schema-drop-data`",
                )
            }
            None => continue,
        };
        let tables = std::slice::from_ref(id);
        if client.exist(tables).await? == [true] && client.have_rows(tables).await? == [true] {
            let message = format!(
                "the job would have to {verb} {id} in the sink `{}`, but {problem}",
                scope.name()
            );
            return Err(Diagnostic::new(message).help(help).into());
        }
    }
    Ok(())
}

/// Follows the steps and the creation of targets, and precedes their first row.
pub(super) async fn record_writers(
    task: &mut SinkTask,
    migrations: &[TargetMigration],
) -> Result<()> {
    if !task.ownership.is_recorded {
        return Ok(());
    }
    let occupied = occupied(task, migrations).await?;
    let SinkTask { scope, ownership, dataflow, client, .. } = task;
    let (mut changes, mut written) = (StoredCheckpoint::new(), Vec::new());
    for migration @ TargetMigration { id, target, is_new, .. } in migrations {
        let is_created =
            *is_new && dataflow.targets.get(id).is_some_and(|placed| !placed.placement.exists);
        let mut own_steps = migration
            .all_steps()
            .filter(|step| step.table().database != scope.capabilities.archive);
        let is_emptied = is_created || own_steps.any(removes_all_rows);
        let old_name = migration.renamed_from.as_ref();
        let found = match ownership.found(scope, id).or_else(|| ownership.found(scope, old_name?)) {
            _ if is_emptied => Found::Empty,
            found if *is_new && occupied.contains(id) => found.unwrap_or(Found::Rows),
            _ if *is_new => Found::Empty,
            found => found.unwrap_or(Found::Unknown),
        };
        // Other jobs go on writing a table that this one has only found empty.
        let is_replaced = is_created || !migration.save_mode_steps.is_empty();
        for void in old_name.into_iter().chain(is_emptied.then_some(id)) {
            ownership.forget(scope, void, is_replaced, &mut changes);
        }
        written.extend(
            target.iter().flat_map(|target| &target.sources).map(|source| ((source, id), found)),
        );
    }
    for (route, found) in written {
        ownership.record(scope, route, found, &mut changes)?;
    }
    if changes.is_empty() {
        return Ok(());
    }
    client.post(WRITERS_LIST, &changes).await.or_else(|error| Ownership::do_without(scope, error))
}

/// The targets that the job comes to now, and that hold rows.
async fn occupied(
    task: &mut SinkTask,
    migrations: &[TargetMigration],
) -> Result<BTreeSet<TableId>> {
    let is_unexamined = |id: &&TableId| {
        task.checkpoint.written_id(id) == **id
            && !task.checkpoint.notes.dropped_logs.contains(id)
            && task.ownership.found(&task.scope, id) != Some(Found::Empty)
            && task.dataflow.targets.get(id).is_some_and(|placed| placed.placement.exists)
    };
    let new = migrations.iter().filter(|migration| migration.is_new).map(|migration| &migration.id);
    let ids = Vec::from_iter(new.filter(is_unexamined).cloned());
    let have_rows = task.client.have_rows(&ids).await?;
    Ok(zip(ids, have_rows).filter_map(|(id, has_rows)| has_rows.then_some(id)).collect())
}

fn removes_all_rows(step: &Alteration) -> bool {
    matches!(step, Alteration::Drop(_) | Alteration::Clear { shard: None, .. })
}
