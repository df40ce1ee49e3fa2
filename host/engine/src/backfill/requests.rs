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
    let mut changes = Vec::new();
    for id in requests.tables.iter().filter(|id| task.checkpoint.tracked(id).is_some()) {
        match (check(task, id), task.dataflow.flows.get(id)) {
            (Err(refusal), _) => task.scope.warn([refusal.message]),
            (Ok(()), Some(flow)) => {
                changes.push(SourceChange::staying(flow.clone(), Rows::Requested))
            }
            (Ok(()), None) => {}
        }
    }
    let served = BTreeSet::from_iter(changes.iter().map(|change| change.source.clone()));
    executor::follow_changes(task, changes, source).await?;
    task.commit().await?;
    tracing::info!("has taken up a request for a backfill; source tables: {}", served.len());
    // The backfill rejects anew whichever of these rows still cannot be written.
    let (letters, sink) = (&task.scope.job.dead_letters, task.scope.name());
    letters.settle(letters.length(), |letter| {
        letter.sink == sink && served.contains(&letter.source)
    })?;
    requests.remove(task).await
}
