//! Changes that the log does not spell out. Their table is marked, and a backfill makes up for them.

use millrace_model::{Column, Diagnostic, Identity, Schema, TableId};
use millrace_plan::{Branch, Flow};

use super::voiding::obstacle_to_removal;
use crate::checkpoint::Missed;
use crate::sink::SinkTask;

/// Why no backfill can make the table's targets right. Completes "since ...".
pub(crate) fn obstacle(task: &SinkTask, id: &TableId) -> Option<String> {
    let SinkTask { scope, ownership, checkpoint, dataflow, .. } = task;
    let flow = dataflow.flows.get(id)?;
    flow.targets().find_map(|target| {
        let shard = flow.shard(target);
        let why = obstacle_to_removal(
            (scope, ownership, checkpoint),
            &dataflow.flows,
            target,
            shard.as_ref(),
        )?;
        Some(format!("no row may be removed from {target}: {why}"))
    })
}

/// Fails if the table's targets cannot be made right. `cause` is a sentence that names the table.
/// Says whether the mark is news.
pub(crate) fn mark(
    task: &mut SinkTask,
    id: &TableId,
    missed: Missed,
    cause: &str,
) -> Result<bool, Diagnostic> {
    if task.checkpoint.tracked(id).is_none_or(|tracked| tracked.missed >= Some(missed)) {
        return Ok(false);
    }
    if let Some(why) = obstacle(task, id) {
        let message = format!("{cause}, and a backfill cannot make up for that, since {why}");
        return Err(Diagnostic::new(message).help(Diagnostic::resnapshot(id)));
    }
    task.checkpoint.tracked_mut(id).into_iter().for_each(|tracked| tracked.missed = Some(missed));
    Ok(true)
}

/// The table may no longer have the schema that the job has tracked.
pub(crate) fn lose_schema(
    task: &mut SinkTask,
    id: &TableId,
    cause: &str,
) -> Result<(), Diagnostic> {
    mark(task, id, Missed::Changes, cause)?;
    if let Some(tracked) = task.checkpoint.tracked_mut(id).filter(|tracked| !tracked.lacks_schema) {
        tracked.lacks_schema = true;
        task.scope.warn([format!("{cause}, so it is described again and backfilled")]);
    }
    Ok(())
}

/// The identities of two schemas, if they show that both are of one table.
pub(crate) fn shared_identity<'a>(
    old: &'a Schema,
    new: &'a Schema,
) -> Option<(&'a Identity, &'a Identity)> {
    old.identity.as_ref().zip(new.identity.as_ref()).filter(|(old, new)| old.table == new.table)
}

/// Without the statement or an identity, only names and places tell which column is which. Fails unless they show
/// that each column which the flow hides is still the one of its name.
pub(crate) fn check_hidden_columns(flow: &Flow, new: &Schema) -> Result<(), Diagnostic> {
    let (id, old) = (flow.id(), &flow.source.table.schema);
    let mut old_columns = old.columns.iter();
    let has_only_lost =
        new.columns.iter().all(|column| old_columns.any(|old| old.is_named(&column.name)));
    let mut hidden = flow.branches.iter().flat_map(Branch::hidden_columns);
    let identities = shared_identity(old, new);
    let successor = |hidden: &Column| {
        let (before, after) = identities?;
        Some(old.position(&hidden.name).and_then(|index| before.continues(index, after)))
    };
    let moved = hidden.find(|hidden| match new.position(&hidden.name) {
        _ if let Some(successor) = successor(hidden) => {
            successor.is_some_and(|index| !new.columns[index].is_named(&hidden.name))
        }
        None => true,
        place => place != old.position(&hidden.name) && !has_only_lost,
    });
    let Some(hidden) = moved else { return Ok(()) };
    Err(Diagnostic::new(format!(
        "{id} has changed in a way that the job could not follow, and the values of its hidden column `{}` may be in another now",
        hidden.name
    ))
    .help(format!("see that its rule still hides them, then {}", Diagnostic::resnapshot(id))))
}
