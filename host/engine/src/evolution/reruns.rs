//! A job that comes to its own targets again without a checkpoint: the second run of a `snapshot` job,
//! or one with `--restart`. With no save mode, it must leave them equal to the source.

use std::iter::zip;

use anyhow::Result;
use millrace_model::{Alteration, Diagnostic, TableId};
use millrace_plan::{Startup, Target};

use super::migration::TargetMigration;
use super::placement::written_table;
use crate::checkpoint::Shadow;
use crate::sink::{Found, SinkTask, recipes};

/// Marks the rows that the job has written before as outdated, or has their files replaced.
pub(super) async fn plan(task: &mut SinkTask, migrations: &mut [TargetMigration]) -> Result<()> {
    // Nothing tells which rows the readers of such a sink have, so they are told to forget them all.
    if !task.client.has_catalog
        && task.scope.is_change_log()
        && task.scope.restarts
        && !task.loaded.is_empty()
    {
        for migration in migrations.iter_mut().filter(|migration| migration.is_new) {
            let is_copied = |target: &Target| {
                !target.sources.iter().any(|source| task.checkpoint.is_backfilled(source))
            };
            migration.steps.extend(
                migration
                    .target
                    .as_ref()
                    .is_some_and(is_copied)
                    .then(|| Alteration::Clear { table: migration.id.clone(), shard: None }),
            );
        }
    }
    if !task.client.has_catalog || !task.scope.pipeline().run_overrides.partition.is_empty() {
        return Ok(());
    }
    let mut candidates = Vec::new();
    for migration in migrations {
        let is_plain = migration.is_new && migration.all_steps().next().is_none();
        if let Some(target) =
            migration.target.as_ref().filter(|target| is_plain && may_be_rerun(task, target))
        {
            candidates.push((target, &mut migration.save_mode_steps));
        }
    }
    if candidates.is_empty() {
        return Ok(());
    }
    let ids = Vec::from_iter(candidates.iter().map(|(target, _)| target.table.id.clone()));
    let existing = zip(candidates, task.client.exist(&ids).await?);
    let existing =
        Vec::from_iter(existing.filter_map(|(candidate, exists)| exists.then_some(candidate)));
    let ids = Vec::from_iter(existing.iter().map(|(target, _)| target.table.id.clone()));
    let mut swaps = Vec::new();
    for ((target, steps), has_rows) in zip(existing, task.client.have_rows(&ids).await?) {
        let id = &target.table.id;
        let is_files = task.scope.is_snapshot_only() && !task.scope.capabilities.retracts;
        match doubt(task, target, is_files) {
            _ if !has_rows => {}
            Some(_)
                if task.scope.pipeline().startup != Startup::Snapshot && !task.scope.restarts => {}
            Some(why) => return Err(refusal(task, target, why).into()),
            None if is_files => {
                let (shadow, table) = (id.shadow(), written_table(task, target)?);
                steps.push(Alteration::Drop(shadow.clone()));
                swaps.push(Alteration::Swap { shadow, table, keeps_schema: true });
                task.checkpoint
                    .targets
                    .update(id, |entry| entry.shadow = Some(Shadow { keeps_schema: true }));
            }
            None => mark_outdated(task, target),
        }
    }
    if swaps.is_empty() { Ok(()) } else { task.client.check(&swaps).await }
}

/// In a table, rows from before the job's first run are only written over. Files and messages would
/// be doubled even then.
fn may_be_rerun(task: &SinkTask, target: &Target) -> bool {
    let (SinkTask { scope, ownership, checkpoint, .. }, id) = (task, &target.table.id);
    let has_run = ownership.found(scope, id).is_some() || scope.restarts && !task.loaded.is_empty();
    scope.settings(target).save_mode.is_none()
        && scope.can_sweep
        && (has_run || scope.is_snapshot_only())
        && !checkpoint.notes.dropped_logs.contains(id)
        && target.sources.iter().all(|source| !checkpoint.is_backfilled(source))
}

fn has_shard_column(task: &SinkTask, target: &Target) -> bool {
    let mut flows = target.sources.iter().filter_map(|id| task.dataflow.flows.get(id));
    flows.all(|flow| flow.shard(&target.table.id).is_some())
}

/// Why the job cannot tell its own rows from others. Files are replaced whole, whatever their shards.
fn doubt(task: &SinkTask, target: &Target, is_files: bool) -> Option<String> {
    let (SinkTask { scope, ownership, dataflow, .. }, id) = (task, &target.table.id);
    let is_sharded = !is_files && has_shard_column(task, target);
    let mut shards = target
        .sources
        .iter()
        .map(|source| dataflow.flows.get(source)?.shard(id).filter(|_| is_sharded));
    if let Some(rival) = shards.find_map(|shard| ownership.rival(scope, id, shard.as_ref())) {
        return Some(rival.as_obstacle());
    }
    match ownership.found(scope, id) {
        Some(Found::Rows) if !is_sharded => Some("it had rows before the job came to it".into()),
        None if scope.is_snapshot_only() => {
            Some("it has rows that the job has no record of writing".into())
        }
        _ => None,
    }
}

fn refusal(task: &SinkTask, target: &Target, why: String) -> Diagnostic {
    let (id, sink) = (&target.table.id, task.scope.name());
    Diagnostic::new(format!("cannot make {id} in the sink `{sink}` equal to its source, since {why}"))
        .help(
            "if all its rows are the job's to replace, run once with `save-mode: keep-schema-drop-data`; \
             `save-mode: keep-schema-and-data` only adds and overwrites rows",
        )
        .at(task.scope.settings(target).location)
}

fn mark_outdated(task: &mut SinkTask, target: &Target) {
    let id: &TableId = &target.table.id;
    let mut sources = target.sources.clone();
    if has_shard_column(task, target) {
        // Shards that the source has lost since.
        let former = task.ownership.own_sources(&task.scope, id).into_iter();
        sources.extend(former.filter(|source| {
            task.scope.selects(source) && !task.checkpoint.tables.contains(source)
        }));
    }
    // Nothing tells by which rules the old rows were made.
    let flows = target.sources.iter().filter_map(|source| task.dataflow.flows.get(source));
    let exposed = flows.flat_map(|flow| recipes::hidden_in(flow, id)).collect();
    task.checkpoint.targets.update(id, |entry| {
        sources.iter().for_each(|source| entry.mark_outdated(source));
        entry.exposed = exposed;
    });
}
