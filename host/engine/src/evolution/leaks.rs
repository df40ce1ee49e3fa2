//! Stops a job before a hidden column's values arrive through another table.
//!
//! A table that looks like a copy of one with hidden columns is refused if it is created while the
//! job runs. One that was there before is withheld if its name suggests a copy too, and otherwise
//! gets a warning. Spelling a table's name out lets it through.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use millrace_model::{Ddl, Event, Source, SourceTable, Table, TableId};
use millrace_plan::{Flow, Hiders};

use super::effects::is_news;
use super::migration::{Creation, SourceChange};
use crate::sink::{Scope, SinkTask};

/// For a job that is being planned: checks every table, and refuses a withheld one that has rows.
pub(crate) async fn check_all_tables(
    task: &mut SinkTask,
    changes: &[SourceChange],
    source: &mut dyn Source,
) -> Result<()> {
    let hiders = hiders(task, source).await?;
    refuse_new_copies(task, changes, &hiders, source).await?;
    withhold(task, &Vec::from_iter(task.dataflow.flows.values().cloned()), &hiders);
    for (id, reason) in &task.dataflow.withheld {
        let table = &task.dataflow.flows[id].source.table;
        // DDL ahead in the log may have changed the table, whose first row then stops the run.
        let first_row = async { source.first_rows(table, 1).await?.next().await };
        if let Ok(Some(_)) = first_row.await {
            return Err(reason.clone().into());
        }
    }
    Ok(())
}

/// For a running job.
pub(super) async fn check_changed_tables(
    task: &mut SinkTask,
    changes: &[SourceChange],
    source: &mut dyn Source,
) -> Result<()> {
    let flows = Vec::from_iter(changes.iter().filter_map(|change| change.after.clone()));
    if flows.is_empty() {
        return Ok(());
    }
    let hiders = hiders(task, source).await?;
    refuse_new_copies(task, changes, &hiders, source).await?;
    withhold(task, &flows, &hiders);
    Ok(())
}

/// For a task of a split job, which has planned only some of the job's `tables`.
pub(crate) fn check_share(task: &mut SinkTask, tables: &[SourceTable]) {
    let flows = Vec::from_iter(task.dataflow.flows.values().cloned());
    withhold(task, &flows, &hiders_with(task, tables));
}

async fn refuse_new_copies(
    task: &SinkTask,
    changes: &[SourceChange],
    hiders: &Hiders,
    source: &mut dyn Source,
) -> Result<()> {
    if hiders.is_empty() {
        return Ok(());
    }
    let is_from_query = |change: &SourceChange| change.creation == Some(Creation::FromQuery);
    let of_siblings = match changes.iter().any(is_from_query) {
        true => siblings_tables(&task.scope, source, |_| true).await?,
        false => Vec::new(),
    };
    for change in changes {
        let Some((flow, creation)) = change.after.as_ref().zip(change.creation) else { continue };
        if task.scope.pipeline().spells_out(task.scope.index, flow.id()) {
            continue;
        }
        let mut resemblance = hiders.original_of(flow);
        if resemblance.is_none() && creation == Creation::FromQuery {
            let planned = task.dataflow.flows.values().map(|flow| &*flow.source);
            resemblance =
                hiders.query_behind(flow, planned.chain(&of_siblings).map(|other| &other.table));
        }
        if let Some(resemblance) = resemblance {
            return Err(resemblance.refusal().into());
        }
    }
    Ok(())
}

fn withhold(task: &mut SinkTask, flows: &[Arc<Flow>], hiders: &Hiders) {
    let (scope, withheld) = (&task.scope, &mut task.dataflow.withheld);
    for flow in flows.iter().filter(|_| !hiders.is_empty()) {
        withheld.remove(flow.id());
        match hiders.original_of(flow) {
            Some(_) if scope.pipeline().spells_out(scope.index, flow.id()) => {}
            Some(copy) if copy.has_related_name => {
                drop(withheld.insert(flow.id().clone(), copy.refusal()))
            }
            copy => scope.warn(copy.map(|copy| copy.warning())),
        }
    }
}

/// Fails if the statement puts rows with hidden columns into a table that shows those.
pub(super) async fn check_moved_rows(
    task: &mut SinkTask,
    ddl: &Ddl,
    source: &mut dyn Source,
) -> Result<()> {
    for event in &ddl.events {
        let Event::MoveRows { from, to } = event else { continue };
        if !task.scope.selects(to) || !is_news(&task.scope, &task.checkpoint, to, ddl) {
            continue;
        }
        if let Some(donor) = hiders(task, source).await?.flow_of(from) {
            // The server exchanges rows only between tables with the same columns.
            let table = Table { id: to.clone(), ..donor.source.table.clone() };
            task.scope
                .derive_quietly(SourceTable { table, estimated_rows: 0 })?
                .check_rows_from(donor)?;
        }
    }
    Ok(())
}

/// This worker's tables with hidden columns, and those of the other workers as they are now.
async fn hiders(task: &SinkTask, source: &mut dyn Source) -> Result<Hiders> {
    let scope = &task.scope;
    let has_transform = |id: &TableId| scope.pipeline().has_transform(scope.index, id);
    Ok(hiders_with(task, &siblings_tables(scope, source, has_transform).await?))
}

/// The `wanted` ones among the tables of the job's other workers, as they are now.
async fn siblings_tables(
    scope: &Scope,
    source: &mut dyn Source,
    wanted: impl Fn(&TableId) -> bool,
) -> Result<Vec<SourceTable>> {
    if scope.worker.count == 1 {
        return Ok(Vec::new());
    }
    let mut tables = source.list_tables().await?;
    tables.retain(|id| scope.is_siblings(id) && wanted(id));
    Ok(source.describe(&tables).await?.tables)
}

/// Adds `others` to the planned tables. One that its rule does not fit stops whoever copies it.
fn hiders_with(task: &SinkTask, others: &[SourceTable]) -> Hiders {
    let scope = &task.scope;
    let others =
        others.iter().filter(|other| scope.pipeline().has_transform(scope.index, &other.table.id));
    let others =
        Vec::from_iter(others.filter_map(|other| scope.derive_quietly(other.clone()).ok()));
    Hiders::new(task.dataflow.flows.values().chain(&others))
}

/// Completes the schemas of an earlier checkpoint format from the source's catalog.
pub(crate) async fn learn_derivations(task: &mut SinkTask, source: &mut dyn Source) -> Result<()> {
    let incomplete = task.checkpoint.tables.iter().filter(|(_, entry)| {
        !entry.phase.is_parked()
            && entry.phase.tracked().is_some_and(|tracked| tracked.lacks_derivations)
    });
    let incomplete = BTreeSet::from_iter(incomplete.map(|(id, _)| id.clone()));
    if incomplete.is_empty() {
        return Ok(());
    }
    for SourceTable { table, .. } in source.describe_existing(&incomplete).await?.tables {
        if let Some(tracked) = task.checkpoint.tracked_mut(&table.id) {
            tracked.schema.copy_derivations(&table.schema);
            tracked.lacks_derivations = false;
        }
    }
    Ok(())
}
