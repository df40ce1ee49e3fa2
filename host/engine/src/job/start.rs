//! Decides, from a sink's checkpoint and the user's request, where a run starts and ends.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::zip;
use std::time::Duration;

use anyhow::Result;
use millrace_model::{
    Ddl, Diagnostic, ErrorKind, Event, KeyCursor, Position, Rewind, Source, StartPosition, Table,
    TableId,
};
use millrace_plan::Startup;

use super::request::{EVERY_TABLE, Request};
use crate::backfill::phases;
use crate::checkpoint::{Checkpoint, TableEntry, TablePhase};
use crate::evolution::exposure::Purge;
use crate::sink::{SinkTask, check_routes};

/// Where one sink begins.
#[derive(Default)]
pub(super) struct Start {
    /// The tables to plan with the schemas that they have now.
    pub(super) new_tables: Vec<TableId>,
    /// Where their changes begin, if they get no backfill.
    pub(super) new_tables_from: Option<Position>,
    pub(super) to: Option<Position>,
    /// Those that start over unnamed, as they were before the DDL that the job will never read.
    pub(super) last_seen: BTreeMap<TableId, Table>,
}

/// `selected` are the pipeline's tables that the source has now. Changes the checkpoint only in memory.
/// `is_finished` says that the job has given its log up, after a split.
pub(super) async fn decide(
    task: &mut SinkTask,
    selected: &[TableId],
    request: &Request,
    (purge, is_finished): (&Purge, bool),
    source: &mut dyn Source,
) -> Result<Start> {
    check_routes(&task.scope, &task.checkpoint, selected)?;
    let selected = Vec::from_iter(selected.iter().filter(|id| task.scope.selects(id)).cloned());
    if !task.scope.has_checkpoint() {
        return Ok(Start { new_tables: selected, ..Start::default() });
    }
    let known = selected.iter().cloned().chain(task.checkpoint.tables.ids());
    task.scope.resnapshot = known
        .filter(|id| request.resnapshot.contains(&id.to_string()) && task.scope.selects(id))
        .collect();
    let unfinished =
        task.checkpoint.pending_ddl.values().flat_map(|pending| &pending.reset_sources);
    // Nobody has asked for these to start over, so their hidden columns are still guarded.
    let unasked = unfinished.clone().filter(|id| !task.scope.resnapshot.contains(id));
    let interrupted = unasked
        .filter_map(|id| {
            let schema = &task.checkpoint.tracked(id)?.schema;
            schema
                .identity
                .is_some()
                .then(|| (id.clone(), Table { id: id.clone(), schema: schema.clone() }))
        })
        .collect();
    task.scope
        .resnapshot
        .extend(unfinished.filter(|id| task.checkpoint.tracked(id).is_some()).cloned());
    task.scope.resnapshot.extend(purge.sources.iter().cloned());
    follow_selection(task);
    let mut start = Start { last_seen: interrupted, ..Start::default() };
    if request.resnapshot.iter().any(|name| name == EVERY_TABLE) {
        start.last_seen.extend(resnapshot_all(task));
    }
    forget_dropped_targets(task).await?;
    reset_void_tables(task)?;
    if !is_finished {
        translate_positions(&mut task.checkpoint, source).await?;
    }
    if task.checkpoint.log.may_be_ahead {
        task.checkpoint.log.replay_boundary = Some(source.log_end().await?);
    }
    if !task.scope.is_snapshot_only() {
        note_open_rounds(&mut task.checkpoint, source).await?;
    }

    let committed = task.checkpoint.start().cloned();
    let first_position = match (&task.scope.pipeline().startup, &committed) {
        (Startup::At(position), None) => Some(position),
        _ => None,
    };
    let mut from = None;
    if let Some(wanted) = request.from.as_ref().or(first_position) {
        let from = from.insert(locate(source, wanted, committed.as_ref()).await?);
        match &committed {
            Some(committed) => move_to(task, from, committed, request.force, source).await?,
            None => {
                (start.new_tables_from, task.checkpoint.log.seen) =
                    (Some(from.clone()), Some(from.clone()))
            }
        }
    }
    if let Some(wanted) = &request.to {
        let to = match wanted {
            StartPosition::Time(time) => rewind(source)?.locate_end(*time).await?,
            _ => locate(source, wanted, committed.as_ref()).await?,
        };
        check_end(
            &task.checkpoint,
            &to,
            from.as_ref(),
            committed.as_ref().filter(|_| !request.force),
        )?;
        start.to = Some(to);
    }
    if let Some((time, committed)) =
        task.scope.pipeline().run_overrides.end_time.zip(committed.as_ref())
    {
        start.to = Some(end_at(time, committed, source).await?);
    }
    start.new_tables =
        selected.into_iter().filter(|id| task.checkpoint.tracked(id).is_none()).collect();
    if !task.scope.pipeline().newcomers.at_start && !task.loaded.is_empty() && committed.is_some() {
        let unknown = start.new_tables.extract_if(.., |id| {
            !task.checkpoint.tables.contains(id) && !task.scope.resnapshot.contains(id)
        });
        task.scope.warn(unknown.map(|id| {
            format!("{id} is not copied, since `scan.newly-added-table.enabled` is false")
        }));
    }
    leave_to_the_log(task, &mut start, source).await?;
    Ok(start)
}

/// Gives up the log since the checkpoint. Gives [`Start::last_seen`].
fn resnapshot_all(SinkTask { scope, checkpoint, .. }: &mut SinkTask) -> BTreeMap<TableId, Table> {
    let mut last_seen = BTreeMap::new();
    checkpoint.separate_positions();
    for id in checkpoint.tables.ids() {
        match checkpoint.tables.get(&id).map(|entry| &entry.phase) {
            Some(TablePhase::Ghost { .. }) => drop(checkpoint.tables.remove(&id)),
            Some(phase) if !phase.is_parked() && scope.resnapshot.insert(id.clone()) => {
                let schema = phase.tracked().map(|tracked| tracked.schema.clone());
                last_seen.extend(schema.map(|schema| (id.clone(), Table { id, schema })));
            }
            _ => {}
        }
    }
    forget_log(checkpoint);
    last_seen
}

fn forget_log(checkpoint: &mut Checkpoint) {
    let log = &mut checkpoint.log;
    (log.position, log.seen, log.replay_boundary) = (None, None, None);
    checkpoint.notes.databases.clear();
}

/// A run that was killed in a round of a backfill has not recorded how late its rows were read.
async fn note_open_rounds(checkpoint: &mut Checkpoint, source: &mut dyn Source) -> Result<()> {
    let open = checkpoint.tables.iter().filter(|(_, entry)| {
        let shows_open_rounds = entry.phase.has_begun_backfill() && !entry.phase.is_first_copy();
        shows_open_rounds && entry.phase.cursor() != KeyCursor::End
    });
    let open = Vec::from_iter(open.map(|(id, _)| id.clone()));
    if !open.is_empty() {
        let log_end = source.log_end().await?;
        open.iter().for_each(|id| phases::note_log_end(checkpoint, id, &log_end));
    }
    Ok(())
}

/// The committed position is known without a search, which might find another spelling of it.
async fn locate(
    source: &mut dyn Source,
    wanted: &StartPosition,
    committed: Option<&Position>,
) -> Result<Position> {
    match (wanted, committed) {
        (StartPosition::Named(name), Some(committed)) if *name == committed.to_string() => {
            Ok(committed.clone())
        }
        (StartPosition::Latest, _) => source.current_position().await,
        _ => rewind(source)?.locate(wanted).await,
    }
}

fn rewind(source: &mut dyn Source) -> Result<&mut dyn Rewind, Diagnostic> {
    source.rewind().ok_or_else(|| {
        Diagnostic::new("the source cannot find a position in its log")
            .help("start at the job's own position, or at the end of the log")
    })
}

/// Parks the tables that the pipeline no longer selects, and resumes those that it selects again.
fn follow_selection(SinkTask { scope, checkpoint, .. }: &mut SinkTask) {
    let changed = checkpoint.tables.iter().filter(|(id, entry)| match &entry.phase {
        TablePhase::Ghost { .. } => scope.ghost_base(checkpoint, id).is_none(),
        phase => phase.is_parked() == scope.selects(id),
    });
    let changed = Vec::from_iter(changed.map(|(id, _)| id.clone()));
    if !changed.is_empty() {
        checkpoint.separate_positions();
    }
    for id in changed {
        match checkpoint.tables.get_mut(&id).map(|entry| &mut entry.phase) {
            Some(TablePhase::Ghost { .. }) | None => drop(checkpoint.tables.remove(&id)),
            Some(phase @ TablePhase::Parked(_)) => phase.resume(),
            Some(phase) => phase.park(),
        }
    }
}

async fn forget_dropped_targets(SinkTask { client, checkpoint, .. }: &mut SinkTask) -> Result<()> {
    let targets = if client.has_catalog { checkpoint.targets.ids() } else { Vec::new() };
    let exist =
        client.exist(&Vec::from_iter(targets.iter().map(|id| checkpoint.written_id(id)))).await?;
    for (id, _) in zip(&targets, exist).filter(|(_, exists)| !exists) {
        match checkpoint.pending_ddl.contains_key(id) {
            // A killed run may have swapped its shadow table in.
            true => checkpoint.targets.update(id, |entry| entry.shadow = None),
            false => drop(checkpoint.targets.remove(id)),
        }
    }
    Ok(())
}

/// A table starts over if the user asks for that, or if all of its targets have been dropped.
fn reset_void_tables(SinkTask { scope, checkpoint, .. }: &mut SinkTask) -> Result<(), Diagnostic> {
    let mut void = Vec::new();
    for (id, entry) in checkpoint.tables.iter().filter(|(_, entry)| entry.phase.tracked().is_some())
    {
        let missing =
            entry.targets.iter().filter(|(target, _)| !checkpoint.targets.contains(target)).count();
        if scope.resnapshot.contains(id) || missing > 0 && missing == entry.targets.len() {
            void.push(id.clone());
        } else if missing > 0 && entry.phase.is_selected() {
            return Err(Diagnostic::new(format!("only some of the targets of {id} still exist"))
                .help(Diagnostic::resnapshot(id)));
        }
    }
    void.iter().for_each(|id| checkpoint.tables.update(id, TableEntry::reset));
    if !void.is_empty() && checkpoint.tables.values().all(|entry| entry.phase.tracked().is_none()) {
        // Nothing needs the log since then, which may well be purged.
        forget_log(checkpoint);
    }
    Ok(())
}

/// The stored positions may be those of another server, from before a failover.
async fn translate_positions(checkpoint: &mut Checkpoint, source: &mut dyn Source) -> Result<()> {
    let followed = checkpoint.tables.values().filter(|entry| !entry.phase.is_parked());
    let mut translations = Vec::<(Position, Position)>::new();
    for stored in
        followed.filter_map(|entry| checkpoint.position_of(entry)).chain(&checkpoint.log.seen)
    {
        if !translations.iter().any(|(known, _)| known == stored) {
            translations.push((stored.clone(), source.resume(stored).await?));
        }
    }
    if translations.iter().all(|(stored, resumed)| stored == resumed) {
        return Ok(());
    }
    let translate = |position: &mut Position| {
        if let Some((_, resumed)) = translations.iter().find(|(stored, _)| stored == position) {
            *position = resumed.clone();
        }
    };
    checkpoint.separate_positions();
    for id in checkpoint.tables.ids() {
        let tracked = checkpoint.tracked_mut(&id);
        tracked.into_iter().for_each(|tracked| translate(&mut tracked.position));
    }
    checkpoint.log.seen.iter_mut().for_each(translate);
    Ok(())
}

/// Moves a job that has a checkpoint to `--from`.
async fn move_to(
    task: &mut SinkTask,
    from: &Position,
    committed: &Position,
    force: bool,
    source: &mut dyn Source,
) -> Result<()> {
    let has_gap = !committed.has_transactions_of(from);
    if has_gap && !force {
        let message =
            format!("`--from` is {from}, but the target has changes only up to {committed}");
        let help = "leave `--from` out to go on from there; `--force` skips the changes between";
        return Err(Diagnostic::new(message).help(help).into());
    }
    if from == committed {
        return Ok(());
    }
    let seen = committed.clone().later(task.checkpoint.log.seen.as_ref());
    let crossed =
        if has_gap { source.ddl_between(committed, from) } else { source.ddl_between(from, &seen) }
            .await?;
    task.checkpoint.separate_positions();
    task.checkpoint.log.seen = Some(seen.later(Some(from)));
    for id in task.checkpoint.tables.ids() {
        let Some(entry) = task.checkpoint.tables.get(&id).filter(|entry| !entry.phase.is_parked())
        else {
            continue;
        };
        let Some(stored) = entry.phase.tracked().map(|tracked| tracked.position.clone()) else {
            continue;
        };
        let has_pending_ddl = entry
            .targets
            .iter()
            .any(|(target, _)| task.checkpoint.pending_ddl.contains_key(target));
        // The last change to the table between its own position and `from`.
        let position = match crossed
            .iter()
            .rfind(|ddl| ddl.changes(&id) && ddl.is_before(&stored) != has_gap)
        {
            Some(ddl) if has_gap => {
                let message = format!(
                    "`--from` would skip a change to {id} at {}: {:.300}",
                    ddl.start, ddl.text
                );
                return Err(Diagnostic::new(message).help(Diagnostic::resnapshot(&id)).into());
            }
            _ if task.is_once_only(entry) || !entry.phase.is_backfilled() => {
                stored.clone().later(Some(from))
            }
            _ if !has_gap && has_pending_ddl => {
                task.scope.warn([format!("the target of {id} was being altered at {stored}, so its earlier changes are not applied again")]);
                stored.clone()
            }
            Some(ddl) => {
                task.scope.warn([format!(
                    "{id} was changed at {}, so only its later changes are applied again",
                    ddl.start
                )]);
                ddl.end.clone().unwrap_or_else(|| ddl.start.clone())
            }
            None => from.clone(),
        };
        task.checkpoint.raise_replay_boundary(&stored);
        task.checkpoint.move_table(&id, position);
        if let Some(tracked) = task.checkpoint.tracked_mut(&id) {
            tracked.ancestry = None;
        }
    }
    Ok(())
}

fn check_end(
    checkpoint: &Checkpoint,
    to: &Position,
    from: Option<&Position>,
    committed: Option<&Position>,
) -> Result<(), Diagnostic> {
    if checkpoint.start().is_none() {
        return Err(Diagnostic::new(
            "this run must copy tables as they are now, so it cannot end at `--to`",
        )
        .help("run it once without `--to`, or give `--from` to start without a copy"));
    }
    if let Some(from) = from.filter(|from| !to.has_transactions_of(from)) {
        return Err(Diagnostic::new(format!("`--to` is {to}, before the start at {from}")));
    }
    match committed.filter(|committed| !to.has_transactions_of(committed)) {
        Some(committed) => Err(Diagnostic::new(format!(
            "`--to` is {to}, but the target has changes up to {committed}"
        ))
        .help("a target cannot go back in time; `--force` applies the range all the same")),
        None => Ok(()),
    }
}

/// Today's schema will not do for a table that DDL ahead of the job creates or changes. Such a table
/// is planned when the job comes to that statement.
async fn leave_to_the_log(
    SinkTask { scope, checkpoint, .. }: &mut SinkTask,
    start: &mut Start,
    source: &mut dyn Source,
) -> Result<()> {
    let mut databases = source.database_encodings().await?;
    databases.retain(|name, _| {
        scope.pipeline().may_select_in(name) && !checkpoint.notes.databases.contains_key(name)
    });
    let mut ahead = Vec::new();
    if let Some(seen) = checkpoint.log.seen.as_ref().filter(|_| !start.new_tables.is_empty()) {
        let end = source.log_end().await?;
        ahead = source.ddl_between(seen, &end).await?;
    } else if checkpoint.log.seen.is_some() {
        // These databases have been created since, and the log will tell how.
        databases.clear();
    }
    let mut first_events = BTreeMap::new();
    for (ddl, event) in
        ahead.iter().flat_map(|ddl| ddl.events.iter().map(move |event| (ddl, event)))
    {
        match event {
            Event::Database { name, if_absent: false, .. } => drop(databases.remove(name)),
            Event::Create { if_absent: true, .. }
            | Event::Truncate(_)
            | Event::RemoveRows { .. } => {}
            _ => {
                for id in start.new_tables.iter().filter(|id| event.touches(id)) {
                    first_events.entry(id.clone()).or_insert((ddl, event));
                }
            }
        }
    }
    checkpoint.notes.databases.extend(databases);
    for (id, (ddl, event)) in first_events.iter().filter(|_| start.new_tables_from.is_some()) {
        scope.warn(check_schema_is_logged(id, ddl, event)?);
    }
    let deferred = BTreeSet::from_iter(first_events.into_keys());
    start.new_tables.retain(|id| !deferred.contains(id));
    for id in deferred {
        tracing::info!("{id} is created or changed further on in the log, and is planned there");
        if !checkpoint.tables.contains(&id) {
            checkpoint.tables.insert(id, TableEntry::default());
        }
    }
    Ok(())
}

/// A job that starts in the past without a backfill has a table's schema only if the first `event`
/// about that table defines it. Gives a warning.
fn check_schema_is_logged(
    id: &TableId,
    ddl: &Ddl,
    event: &Event,
) -> Result<Option<String>, Diagnostic> {
    match event {
        Event::Create { .. } => Ok(None),
        Event::Rename { to, .. } if to == id => Ok(None),
        Event::Drop(_) | Event::DropDatabase(_) => {
            Ok(Some(format!("the job has no schema for {id} before it was dropped at {}, and begins there", ddl.start)))
        }
        _ => Err(Diagnostic::new(format!(
            "{id} has changed since the job's start, and the job has no schema for it from before {}: {:.300}",
            ddl.start, ddl.text
        ))
        .help("start after that, or copy the table with `scan.startup.mode: initial`")),
    }
}

/// The end of a scheduled run. The scheduler's clock may be a little ahead of the source's, and its
/// time may be behind the checkpoint.
async fn end_at(time: i64, committed: &Position, source: &mut dyn Source) -> Result<Position> {
    let mut waits = 0..120;
    while committed.time() < Some(time) {
        match rewind(source)?.locate_end(time).await {
            Err(error) if ErrorKind::of(&error) == ErrorKind::Early && waits.next().is_some() => {
                tokio::time::sleep(Duration::from_millis(500)).await
            }
            located => return Ok(located?.later(Some(committed))),
        }
    }
    Ok(committed.clone())
}
