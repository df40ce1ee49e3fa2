//! Targets without a key. No row of theirs can be written twice, or found after the source has lost
//! it. So a copy is of one exact position, and takes the place of all old rows in one commit.

use std::sync::Arc;

use anyhow::Result;
use millrace_model::{Alteration, TableId};

use crate::operators::PlacedTarget;
use crate::runtime::keys::keyed;
use crate::sink::{Ownership, SinkTask, removal};

/// Those of the source's targets whose old rows its copy replaces.
pub(super) fn outdated_targets(task: &SinkTask, source: &TableId) -> Vec<Arc<PlacedTarget>> {
    let targets = task.dataflow.targets_of(source);
    targets
        .filter(|placed| placed.is_keyless() && task.checkpoint.is_outdated(placed.id(), source))
        .cloned()
        .collect()
}

/// Removes the old rows of each source, as a part of the coming commit where the sink can do that.
pub(super) async fn clear(task: &mut SinkTask, sources: &[&TableId]) -> Result<()> {
    let outdated = sources.iter().flat_map(|source| {
        outdated_targets(task, source).into_iter().map(move |placed| (*source, placed))
    });
    let outdated = Vec::from_iter(outdated);
    if outdated.is_empty() {
        return Ok(());
    }
    let writers = Ownership::read(&task.scope, &mut task.client).await?;
    for (source, placed) in outdated {
        let id = placed.id();
        let shard = task.dataflow.flows.get(source).and_then(|flow| flow.shard(id));
        writers.check_replaceable(&task.ownership, &task.scope, (id, shard.as_ref()))?;
        if task.scope.appends() {
            let since =
                task.checkpoint.targets.get(id).and_then(|entry| entry.complete_since.clone());
            removal::truncate_log(task, &placed, shard.as_ref(), since.as_deref()).await?;
        } else if !keyed(task.client.writer()?)?.clear(&placed.placement, shard.as_ref()).await? {
            task.client.alter(&Alteration::Clear { table: id.clone(), shard }).await?;
        }
    }
    Ok(())
}

/// Says whether the source's targets without a key may hold rows that its next copy must replace.
pub(super) fn set_outdated(task: &mut SinkTask, source: &TableId, is_outdated: bool) {
    let SinkTask { checkpoint, dataflow, .. } = task;
    for placed in dataflow.targets_of(source).filter(|placed| placed.is_keyless()) {
        if checkpoint.is_outdated(placed.id(), source) != is_outdated {
            checkpoint.targets.update(placed.id(), |entry| match is_outdated {
                true => entry.mark_outdated(source),
                false => entry.mark_current(source),
            });
        }
    }
}
