//! Starts the backfills that users have asked for.

use std::collections::BTreeSet;

use anyhow::Result;
use millrace_model::{Diagnostic, Source, TableId};

use crate::evolution::{Rows, SourceChange, executor, obstacle_to_removal};
use crate::sink::requests::Requests;
use crate::sink::{Ownership, SinkTask};

/// A target without a key can only be replaced, which must cost no row that is not the job's.
pub(crate) fn check(task: &SinkTask, id: &TableId) -> Result<(), Diagnostic> {
    let SinkTask { scope, ownership, checkpoint, dataflow, .. } = task;
    let Some(flow) = dataflow.flows.get(id).filter(|_| dataflow.has_keyless_target(id)) else {
        return Ok(());
    };
    for target in flow.targets() {
        let shard = flow.shard(target);
        if let Some(why) = obstacle_to_removal(
            (scope, ownership, checkpoint),
            &dataflow.flows,
            target,
            shard.as_ref(),
        ) {
            let message = format!(
                "cannot backfill {id}: without a key, it must replace the rows of {target} in the sink `{}`, and {why}",
                scope.name()
            );
            return Err(Diagnostic::new(message).help(Diagnostic::resnapshot(id)));
        }
    }
    Ok(())
}

/// Comes between two commits. A table that is being backfilled starts over, since the user may know
/// of something that its earlier chunks have missed.
pub(crate) async fn serve(
    task: &mut SinkTask,
    requests: Requests,
    source: &mut dyn Source,
) -> Result<()> {
    task.ownership = Ownership::read(&task.scope, &mut task.client).await?;
    let mut tables = requests.tables.clone();
    tables.retain(|id| {
        let refusal = check(task, id).err().filter(|_| task.checkpoint.tracked(id).is_some());
        task.scope.warn(refusal.iter().map(|refusal| refusal.message.clone()));
        refusal.is_none()
            && task.checkpoint.tracked(id).is_some()
            && task.dataflow.flows.contains_key(id)
    });
    restart_backfills(task, &tables, source).await?;
    commit_restart(task, &tables).await?;
    tracing::info!("has taken up a request for a backfill; source tables: {}", tables.len());
    requests.remove(task).await
}

/// The tables are tracked and planned. Whatever they have missed so far, the backfills bring.
pub(super) async fn restart_backfills(
    task: &mut SinkTask,
    tables: &BTreeSet<TableId>,
    source: &mut dyn Source,
) -> Result<()> {
    let flows = tables.iter().filter_map(|id| task.dataflow.flows.get(id));
    let changes = flows.map(|flow| SourceChange::staying(flow.clone(), Rows::Requested)).collect();
    executor::follow_changes(task, changes, source).await?;
    for id in tables {
        task.checkpoint.tracked_mut(id).into_iter().for_each(|tracked| tracked.missed = None);
    }
    Ok(())
}

/// The backfills reject anew whichever of their tables' dead letters still cannot be written.
pub(super) async fn commit_restart(task: &mut SinkTask, tables: &BTreeSet<TableId>) -> Result<()> {
    task.commit().await?;
    let (letters, sink) = (&task.scope.job.dead_letters, task.scope.name());
    letters.settle(letters.length(), |letter| {
        letter.sink == sink && tables.contains(&letter.source)
    })?;
    Ok(())
}
