//! Targets that may be ahead of the checkpoint, because a run was killed while it altered them.

use std::collections::BTreeMap;

use anyhow::Result;
use millrace_model::{Position, Source, TableId};

use super::migration::TargetMigration;
use super::placement;
use crate::checkpoint::PendingDdl;
use crate::sink::SinkTask;

/// Commits which targets are about to change, so that a run after a crash does not take them for
/// damaged. That run comes to the same steps, and takes them again.
pub(super) async fn announce(
    task: &mut SinkTask,
    targets: BTreeMap<TableId, PendingDdl>,
) -> Result<()> {
    if task.scope.has_checkpoint() && !targets.is_empty() {
        task.checkpoint.pending_ddl.extend(targets);
        let entries = task.checkpoint.take_pending_ddl()?;
        task.client.session()?.commit(&entries).await?;
    }
    Ok(())
}

/// Looks at each such target again. It must follow the taking of the lease: until then, a
/// statement that the killed run has sent could still arrive.
pub(crate) async fn review(
    task: &mut SinkTask,
    migrations: &[TargetMigration],
    source: &mut dyn Source,
) -> Result<()> {
    if task.checkpoint.pending_ddl.is_empty() {
        return Ok(());
    }
    task.pending_ddl_end = Some(source.log_end().await?);
    for migration in migrations.iter().filter(|migration| migration.steps.is_empty()) {
        if let Some(target) =
            migration.target.as_ref().filter(|_| placement::has_pending_ddl(task, migration))
        {
            placement::place_unsure(task, target, source).await?;
        }
    }
    Ok(())
}

/// Clears the mark of each target whose schema matches the checkpoint, once the log has been read
/// past the point of the crash.
pub(crate) fn clear(task: &mut SinkTask, reached: &Position) {
    if task.pending_ddl_end.take_if(|end| reached.includes(end)).is_some() {
        let matches = |id: &TableId| {
            task.dataflow.targets.get(id).is_some_and(|placed| placed.obstacle.is_none())
        };
        task.checkpoint.pending_ddl.retain(|id, _| !matches(id));
    }
}
