//! Everything that happens before a job may write: each table's flow, and the checks on it.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::iter::zip;

use anyhow::Result;
use millrace_model::{
    Alteration, Diagnostic, Position, Source, SourceTable, Table, TableId, nearest,
};
use millrace_plan::{PlannedTarget, SinkPlan, Startup};

use super::request::{EVERY_TABLE, Request};
use super::start::{self, Start};
use crate::cascade;
use crate::checkpoint::{TablePhase, Tracked};
use crate::evolution::exposure::{self, Purge};
use crate::evolution::{
    Creation, Planner, Rows, SourceChange, TargetMigration, archiving, executor, gaps, kept, leaks,
    plan_targets,
};
use crate::runtime::{JobContext, Party};
use crate::sink::{Ownership, Purpose, SinkTask, check_siblings, recipes};
use crate::stream::partial;

/// Gives what each sink's targets need, and the position at which the run is to end.
pub(super) async fn plan_tables(
    job: &JobContext,
    source: &mut dyn Source,
    tasks: &mut [SinkTask],
    request: &Request,
) -> Result<(Vec<Vec<TargetMigration>>, Option<Position>)> {
    let mut matched_patterns =
        tasks.iter().flat_map(|task| task.checkpoint.notes.patterns.clone()).collect();
    let mut warnings = job.pipeline.notes.clone();
    tasks.iter().for_each(|task| source.adopt_names(&task.checkpoint.tables.ids()));
    source.recall(tasks.iter().flat_map(|task| task.checkpoint.known_tables()).collect()).await;
    let is_finished = tasks.iter().any(|task| task.checkpoint.is_finished());
    let (listed, uncopyable) = (source.list_tables().await?, source.list_uncopyable().await?);
    let reads_log = tasks.iter().any(|task| task.scope.has_checkpoint());
    let mut empty_databases = Vec::new();
    if job.pipeline.startup != Startup::Snapshot {
        let occupied = BTreeSet::from_iter(listed.iter().map(|id| &id.database));
        empty_databases.extend(
            source.database_encodings().await?.into_keys().filter(|name| !occupied.contains(name)),
        );
    }
    let selected = job.pipeline.select(
        &listed,
        (&uncopyable, &empty_databases),
        &mut matched_patterns,
        &mut warnings,
    )?;
    if reads_log {
        warnings.extend(source.check_log(&selected).await?);
    }
    let (mut starts, mut purges) = (Vec::new(), Vec::new());
    for task in tasks.iter_mut() {
        task.checkpoint.notes.patterns.clone_from(&matched_patterns);
        let purge = exposure::decide(task, request.hidden_values, request.accept_changes).await?;
        starts.push(start::decide(task, &selected, request, (&purge, is_finished), source).await?);
        purges.push(purge);
    }
    check_resnapshots(request, tasks, &selected)?;
    let new_tables = Vec::from_iter(BTreeSet::from_iter(
        starts.iter().flat_map(|start| start.new_tables.clone()),
    ));
    let description = job.metrics.waits.on(Party::Source, source.describe(&new_tables)).await?;
    job.metrics.warn(warnings.into_iter().chain(description.warnings));
    let described = BTreeMap::from_iter(zip(new_tables, description.tables));

    let mut migrations = Vec::new();
    for ((task, start), purge) in zip(zip(tasks.iter_mut(), &starts), purges) {
        leaks::learn_derivations(task, source).await?;
        let mut changes = derive_tracked(task, request.accept_changes)?;
        changes.extend(derive_new(task, start, &described)?);
        changes.extend(kept::follow_behavior(task)?);
        let party = task.party();
        let planning = plan_sink(task, changes, purge, &selected, source);
        migrations.push(job.metrics.waits.on(party, planning).await?);
    }
    check_sinks_stay_apart(tasks)?;
    if job.pipeline.startup != Startup::Snapshot && request.purpose == Purpose::Run {
        let cascades = source.cascades(&selected).await?;
        for task in tasks.iter_mut() {
            cascade::ancestry::forget_outdated(task, &cascades, source).await?;
            partial::check_flows(task, source)?;
            cascade::warn_of_detours(task, &cascades);
        }
    }
    if let Some(only) = &job.pipeline.run_overrides.target
        && tasks.iter().all(|task| task.dataflow.targets.is_empty())
    {
        return Err(Diagnostic::new(format!("the pipeline writes no table {only}")).into());
    }
    Ok((migrations, starts.into_iter().find_map(|start| start.to)))
}

async fn plan_sink(
    task: &mut SinkTask,
    changes: Vec<SourceChange>,
    purge: Purge,
    selected: &[TableId],
    source: &mut dyn Source,
) -> Result<Vec<TargetMigration>> {
    let SinkTask { scope, client, checkpoint, dataflow, .. } = task;
    let targets =
        BTreeSet::from_iter(dataflow.flows.values().flat_map(|flow| flow.targets().cloned()));
    // A worker does not know the targets of the others.
    if scope.worker.count == 1 {
        let arriving =
            changes.iter().flat_map(|change| &change.after).flat_map(|flow| flow.targets());
        let names = Vec::from_iter(selected.iter().chain(&targets).chain(arriving).cloned());
        scope.pipeline().check_sink_patterns(
            scope.index,
            &names,
            &mut checkpoint.notes.patterns,
        )?;
    }
    check_siblings(scope, client, &targets).await?;
    task.ownership = Ownership::read(scope, client).await?;
    let targets = &targets | &abandoned_renames(task);
    let mut migration = plan_targets(Planner::of(task), changes, targets)?;
    leaks::check_all_tables(task, &migration.sources, source).await?;
    purge.add_steps(&mut migration.targets);
    executor::check(task, &mut migration, source).await?;
    archiving::check_rights(task).await?;
    Ok(migration.targets)
}

/// The new names of targets that a killed run was renaming, if this run starts anew and so will not
/// read that statement again. Planning one drops it, unless a source feeds it. That is not for a sink
/// that must keep what its sources have lost.
fn abandoned_renames(SinkTask { scope, checkpoint, .. }: &SinkTask) -> BTreeSet<TableId> {
    let may_drop = !scope.archives_swept_rows() && !scope.rule().keeps_history();
    let renamed = checkpoint
        .pending_ddl
        .keys()
        .filter(|id| checkpoint.has_just_renamed_to(id) && !checkpoint.targets.contains(id));
    renamed.filter(|_| may_drop && checkpoint.log.seen.is_none()).cloned().collect()
}

/// Plans the tables of the checkpoint, with the schemas that they have at its position.
fn derive_tracked(task: &mut SinkTask, accept_changes: bool) -> Result<Vec<SourceChange>> {
    let (SinkTask { scope, checkpoint, dataflow, .. }, mut changes) = (task, Vec::new());
    for id in checkpoint.tables.ids() {
        let Some(entry) = checkpoint.tables.get(&id).filter(|entry| entry.phase.is_selected())
        else {
            continue;
        };
        let Some(tracked) = entry.phase.tracked() else {
            changes.extend(
                scope
                    .resnapshot
                    .contains(&id)
                    .then(|| SourceChange::leaving(&id, entry, Rows::Replaced)),
            );
            continue;
        };
        let flow = match scope.derive(Table { id: id.clone(), schema: tracked.schema.clone() }, 0) {
            Err(error) if recipes::has_changed(scope, &id, None, entry)? => {
                return Err(advise_resnapshot(error, &id));
            }
            derived => derived?,
        };
        dataflow.flows.insert(id.clone(), flow.clone());
        let added = Vec::from_iter(
            flow.targets()
                .filter(|target| !entry.targets.iter().any(|(known, _)| known == *target)),
        );
        if !added.is_empty() {
            // A target that the table has fed before has missed deletes since.
            let has_fed = |target: &&TableId| {
                checkpoint.targets.get(target).is_some_and(|entry| entry.sources.contains(&id))
            };
            let rows = if added.iter().any(has_fed) { Rows::Replaced } else { Rows::Same };
            changes
                .push(SourceChange { is_stale: true, ..SourceChange::staying(flow.clone(), rows) });
        }
        let is_run = scope.purpose == Purpose::Run;
        if let Some(change) = recipes::compare(scope, &flow, entry, accept_changes || !is_run)? {
            let consequence = match (is_run, accept_changes) {
                (false, _) => "the next run backfills it",
                (true, false) => "it is backfilled",
                (true, true) => {
                    "rows written before keep their old values, and deletes may miss them, until `millrace backfill`"
                }
            };
            scope.warn([format!("{}: {consequence}", change.message)]);
            if !is_run {
                continue;
            }
            let rows = if change.keeps_keys { Rows::Same } else { Rows::Replaced };
            let stale =
                SourceChange { is_stale: true, ..SourceChange::staying(flow.clone(), rows) };
            changes.extend((!accept_changes).then_some(stale));
        }
        let today = recipes::entry_for(scope, &flow, entry.phase.clone())?;
        if (&entry.recipe, &entry.hidden, &entry.hidden_by_target, &entry.targets)
            != (&today.recipe, &today.hidden, &today.hidden_by_target, &today.targets)
        {
            checkpoint.tables.insert(id, today);
        }
    }
    Ok(changes)
}

/// A changed rule may be written for columns that the job has yet to come to.
fn advise_resnapshot(mut error: anyhow::Error, id: &TableId) -> anyhow::Error {
    if let Some(diagnostic) = error.downcast_mut::<Diagnostic>() {
        diagnostic.help.get_or_insert_with(|| {
            format!(
                "these are its columns at the job's position; if it has others now, {}",
                Diagnostic::resnapshot(id)
            )
        });
    }
    error
}

/// Plans the tables that the checkpoint has no schema for, with today's.
fn derive_new(
    task: &mut SinkTask,
    start: &Start,
    described: &BTreeMap<TableId, SourceTable>,
) -> Result<Vec<SourceChange>> {
    // Without DDL in the log, a table's number tells that it has been created since the last run.
    let newest_known = task.checkpoint.known_tables().map(|table| table.number).max();
    let mut changes = Vec::new();
    for id in &start.new_tables {
        let SourceTable { table, estimated_rows } = described[id].clone();
        if let Some(old) = start.last_seen.get(id)
            && let Ok(flow) = task.scope.derive(old.clone(), 0)
        {
            let help = format!("see that its rule still hides them, then add `--resnapshot {id}`");
            gaps::check_hidden_columns(&flow, &table.schema).map_err(|error| error.help(help))?;
        }
        let streaming = |position| {
            TablePhase::Streaming(Tracked {
                is_uncopied: true,
                ..Tracked::new(position, table.schema.clone())
            })
        };
        let phase = start.new_tables_from.clone().map_or(TablePhase::Pending, streaming);
        let number = table.schema.identity.as_ref().map(|identity| identity.table);
        let is_created =
            newest_known.is_some() && number > newest_known && !task.checkpoint.tables.contains(id);
        let creation = Creation::of(&table.schema);
        let flow = task.scope.derive(table, estimated_rows)?;
        // The log has brought such a table, and an earlier run has ended before planning it.
        let is_from_log =
            task.checkpoint.tables.get(id).is_some_and(|entry| entry.targets.is_empty());
        task.checkpoint.tables.insert(id.clone(), recipes::entry_for(&task.scope, &flow, phase)?);
        changes.push(SourceChange {
            creation: (is_from_log || is_created).then_some(creation),
            ..SourceChange::arriving(flow, Rows::Same)
        });
    }
    Ok(changes)
}

fn check_sinks_stay_apart(tasks: &[SinkTask]) -> Result<(), Diagnostic> {
    let mut writers = BTreeMap::new();
    for task in tasks {
        for placed in task.dataflow.targets.values() {
            let (name, id, location) = (task.scope.name(), placed.id(), &placed.location);
            if let Some(other) = writers.insert((location, id), name) {
                return Err(Diagnostic::new(format!(
                    "the sinks `{other}` and `{name}` both write {id} to {location}"
                ))
                .help("keep them apart with `tables`, or with routes that name their `sinks`"));
            }
        }
    }
    Ok(())
}

fn check_resnapshots(
    request: &Request,
    tasks: &[SinkTask],
    selected: &[TableId],
) -> Result<(), Diagnostic> {
    // A selected table that no task has is with another worker.
    let known = tasks.iter().flat_map(|task| &task.scope.resnapshot).chain(selected);
    let known = LazyCell::new(|| BTreeSet::from_iter(known.map(ToString::to_string)));
    let Some(name) =
        request.resnapshot.iter().find(|name| *name != EVERY_TABLE && !known.contains(*name))
    else {
        return Ok(());
    };
    let nearest = nearest(name, selected.iter().map(ToString::to_string), 3).join(", ");
    Err(Diagnostic::new(format!("`--resnapshot` names {name}, which the job does not copy"))
        .help(format!("the nearest tables are {nearest}")))
}

/// One sink's part of what `millrace plan` shows.
pub(super) fn describe_sink(task: &SinkTask, migrations: &[TargetMigration]) -> SinkPlan {
    let targets = migrations.iter().filter_map(|migration| {
        let placed = task.dataflow.targets.get(&migration.id)?;
        let entry = task.checkpoint.targets.get(&migration.id);
        let shadow = entry.and_then(|entry| entry.shadow);
        let swap = shadow.map(|shadow| {
            let replaced = if shadow.keeps_schema { "that one's rows" } else { "that one" };
            format!("loads it beside the old one, and then replaces {replaced}")
        });
        let save_mode_steps = migration.save_mode_steps.iter().filter(|_| shadow.is_none());
        let is_outdated = entry.is_some_and(|entry| !entry.outdated.is_empty());
        let sweep = is_outdated.then(|| "removes the rows that its source no longer gives".into());
        let steps =
            save_mode_steps.chain(&migration.steps).map(|step| describe_step(&migration.id, step));
        let preparations = steps.chain(swap).chain(sweep).collect();
        Some(PlannedTarget {
            target: placed.target.clone(),
            placement: placed.stored().clone(),
            preparations,
        })
    });
    SinkPlan {
        name: task.scope.name().into(),
        location: task.client.location(),
        flows: task.dataflow.flows.values().cloned().collect(),
        targets: targets.collect(),
    }
}

fn describe_step(id: &TableId, step: &Alteration) -> String {
    match step {
        Alteration::Rename { from, to } => format!("renames {from} to {to}"),
        Alteration::Archive(archival) => format!("saves what it loses in {}", archival.to),
        Alteration::Drop(dropped) if dropped != id => format!("drops {dropped}"),
        Alteration::Drop(_) => "drops it".into(),
        Alteration::Clear { shard: Some(shard), .. } => {
            format!("removes the rows of {}", shard.source)
        }
        Alteration::Clear { .. } => "empties it".into(),
        Alteration::ClearPartition { .. } => "removes the partition's rows".into(),
        Alteration::Reshape(_) => "alters it".into(),
        Alteration::Fill { column, .. } => format!("fills `{column}`"),
        Alteration::Swap { .. } => "replaces it".into(),
        Alteration::Custom { .. } => "runs the custom processing".into(),
    }
}
