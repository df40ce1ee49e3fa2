//! Keeps each table's [`Ancestry`] as of its position.
//!
//! The source tells its foreign keys only as they are now. DDL that leaves the keys alone is followed
//! on the parents' schemas. After any other, the source is asked again. If it had been asked when that
//! DDL was already done, the table has gone by the wrong keys since, and needs a backfill.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use millrace_model::{Cascades, Ddl, Edit, Event, Position, Schema, Source, TableId};

use crate::checkpoint::{Ancestry, Checkpoint, Missed};
use crate::evolution::gaps;
use crate::sink::SinkTask;

/// What one statement does to the ancestries of a sink's tables, by the names that they have afterwards.
#[derive(Default)]
pub(crate) struct Updates(BTreeMap<TableId, Update>);

enum Update {
    Known(Ancestry),
    Stale,
    /// It may have been wrong up to this statement: surely so, or only if the table turns out to have keys.
    Wrong {
        is_sure: bool,
    },
}

/// Asks the source for each tracked table that has none. The log has been applied up to `reached`.
pub(crate) async fn load_missing(
    tasks: &mut [SinkTask],
    source: &mut dyn Source,
    reached: &Position,
) -> Result<()> {
    let lacking = |task: &SinkTask| {
        let lacks = |id: &&TableId| {
            task.checkpoint.tracked(id).is_some_and(|tracked| tracked.ancestry.is_none())
        };
        Vec::from_iter(task.dataflow.flows.keys().filter(lacks).cloned())
    };
    let all = Vec::from_iter(BTreeSet::from_iter(tasks.iter().flat_map(lacking)));
    if all.is_empty() {
        return Ok(());
    }
    source.await_visible(reached).await?;
    let (cascades, as_of) = (source.cascades(&all).await?, Some(source.log_end().await?));
    for task in tasks {
        for id in lacking(task) {
            let ancestry = Ancestry { cascades: cascades.reaching(&id), as_of: as_of.clone() };
            task.checkpoint
                .tracked_mut(&id)
                .into_iter()
                .for_each(|tracked| tracked.ancestry = Some(ancestry.clone()));
        }
    }
    Ok(())
}

/// For the start of a run: gives up each ancestry that differs from the source's keys of `now` although
/// no statement ahead explains that. The DDL was not logged, or `foreign-key-cascades` has changed.
pub(crate) async fn forget_outdated(
    task: &mut SinkTask,
    now: &Cascades,
    source: &mut dyn Source,
) -> Result<()> {
    let mut differing = Vec::new();
    for id in task.dataflow.flows.keys() {
        let Some(old) = task.checkpoint.tracked(id).and_then(|tracked| tracked.ancestry.as_ref())
        else {
            continue;
        };
        let (old_keys, keys) = (&old.cascades.keys, now.reaching(id).keys);
        if keys.len() != old_keys.len() || !keys.iter().all(|key| old_keys.contains(key)) {
            differing.push((id.clone(), old.clone()));
        }
    }
    let mut ahead = Vec::new();
    if let Some(start) =
        task.checkpoint.start().filter(|_| !differing.is_empty() && !now.are_ignored)
    {
        let end = source.log_end().await?;
        ahead = source.ddl_between(start, &end).await?;
    }
    for (id, old) in differing {
        let explains = |ddl| {
            matches!(
                follow(&task.checkpoint, &id, &old, ddl),
                Some(Update::Stale | Update::Wrong { .. })
            )
        };
        if ahead.iter().any(explains) {
            continue;
        }
        task.checkpoint.tracked_mut(&id).into_iter().for_each(|tracked| tracked.ancestry = None);
        let cause = format!(
            "the foreign keys that cascade into {id} are not those that the job has applied"
        );
        if !now.are_ignored && gaps::mark(task, &id, Missed::Changes, &cause)? {
            task.scope.warn([format!("{cause}, so it is backfilled")]);
        }
    }
    Ok(())
}

impl Updates {
    pub(crate) fn of(SinkTask { scope, checkpoint, dataflow, .. }: &SinkTask, ddl: &Ddl) -> Self {
        let mut updates = BTreeMap::new();
        for id in dataflow.flows.keys() {
            let Some(entry) = checkpoint.tables.get(id) else { continue };
            let ancestry = entry.phase.tracked().and_then(|tracked| tracked.ancestry.as_ref());
            let update = ancestry.and_then(|ancestry| follow(checkpoint, id, ancestry, ddl));
            if checkpoint.position_of(entry).is_some_and(|position| !ddl.is_before(position)) {
                updates.extend(update.map(|update| (id.clone(), update)));
            }
        }
        // All ancestries make one graph, so one table's wrong keys have been applied to the others too.
        if updates.values().any(|update| matches!(update, Update::Wrong { is_sure: true })) {
            for update in updates.values_mut().filter(|update| matches!(update, Update::Stale)) {
                *update = Update::Wrong { is_sure: true };
            }
        }
        for event in &ddl.events {
            match event {
                // An online schema change puts its copy under the name that has just been freed.
                Event::Rename { from, to } if scope.selects(to) => {
                    let update = updates.remove(from);
                    updates.extend(update.map(|update| (to.clone(), update)));
                }
                // A new table has only the keys that its statement gives it.
                Event::Create { table, edit, .. }
                    if !edit.changes_cascades()
                        && !checkpoint.tables.contains(table)
                        && scope.selects(table) =>
                {
                    updates.insert(table.clone(), Update::Known(Ancestry::default()));
                }
                _ => {}
            }
        }
        Updates(updates)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Comes once the statement's other effects are in the checkpoint, and before they are committed.
    pub(crate) async fn apply(
        self,
        task: &mut SinkTask,
        ddl: &Ddl,
        source: &mut dyn Source,
    ) -> Result<()> {
        for (id, update) in &self.0 {
            if let Some(tracked) = task.checkpoint.tracked_mut(id) {
                tracked.ancestry = if let Update::Known(ancestry) = update {
                    Some(ancestry.clone())
                } else {
                    None
                };
            }
        }
        load_missing(std::slice::from_mut(task), source, ddl.end.as_ref().unwrap_or(&ddl.start))
            .await?;
        for (id, update) in &self.0 {
            let has_keys =
                task.checkpoint.tracked(id).is_some_and(|tracked| tracked.cascades().is_some());
            if matches!(update, Update::Wrong { is_sure } if *is_sure || has_keys) {
                let cause = format!(
                    "the job does not know which foreign keys cascaded into {id} before the statement at {}",
                    ddl.start
                );
                if gaps::mark(task, id, Missed::Changes, &cause)? {
                    tracing::info!("{cause}, so it is backfilled");
                }
            }
        }
        Ok(())
    }
}

/// `None` if the statement leaves the ancestry of `id` as it is.
fn follow(checkpoint: &Checkpoint, id: &TableId, old: &Ancestry, ddl: &Ddl) -> Option<Update> {
    let family = || old.cascades.keys.iter().map(|key| &key.parent).chain([id]);
    let mut events =
        ddl.events.iter().filter(|event| family().any(|member| event.touches(member))).peekable();
    events.peek()?;
    let (was_done, mut new) =
        (old.as_of.as_ref().is_some_and(|as_of| ddl.is_before(as_of)), old.clone());
    let stale = |is_sure| Some(if was_done { Update::Wrong { is_sure } } else { Update::Stale });
    let has_keys = !old.cascades.keys.is_empty();
    for event in events {
        match event {
            Event::Alter { edit, .. } if edit.changes_cascades() => return stale(true),
            Event::Alter { .. } if !has_keys => {}
            Event::Alter { table, edit } => {
                let stored = new
                    .cascades
                    .parents
                    .iter_mut()
                    .find(|parent| parent.id == *table)
                    .filter(|_| !was_done);
                let tracked = checkpoint.tracked(table).map(|tracked| &tracked.schema);
                let schema = stored.as_ref().map(|parent| &parent.schema).or(tracked);
                let Some(edited) =
                    schema.and_then(|schema| keeping_keys(old, table, schema, edit.as_ref()))
                else {
                    return stale(true);
                };
                stored.into_iter().for_each(|parent| parent.schema = edited.clone());
            }
            Event::Create { table, if_absent: true, .. }
                if table == id || old.cascades.parents.iter().any(|parent| parent.id == *table) => {
            }
            Event::Create { .. }
            | Event::Rename { .. }
            | Event::Drop(_)
            | Event::DropDatabase(_) => return stale(has_keys),
            Event::Truncate(_)
            | Event::RemoveRows { .. }
            | Event::MoveRows { .. }
            | Event::Database { .. } => {}
        }
    }
    (new != *old).then_some(Update::Known(new))
}

/// The table's schema after the edit, if each column in a key keeps its name.
fn keeping_keys(
    ancestry: &Ancestry,
    table: &TableId,
    schema: &Schema,
    edit: &dyn Edit,
) -> Option<Schema> {
    let edited = edit.apply(schema, None).ok()??;
    let ends = ancestry
        .cascades
        .keys
        .iter()
        .flat_map(|key| [(&key.child, &key.columns), (&key.parent, &key.parent_columns)]);
    let mut names = ends.filter(|(id, _)| *id == table).flat_map(|(_, names)| names);
    let is_kept = |name: &String| {
        edited
            .schema
            .position(name)
            .is_some_and(|column| edited.origins[column].column() == schema.position(name))
    };
    names.all(is_kept).then_some(edited.schema)
}
