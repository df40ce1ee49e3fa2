//! Removes all rows of a target, or of one of its shards, through the sink's session.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use arrow_array::{ArrayRef, StringArray, new_null_array};
use millrace_model::{ChangeBatch, Operation, Retracted, Shard, StoredCheckpoint, record_batch};

use super::SinkTask;
use super::write::write;
use crate::operators::PlacedTarget;

/// How long a retraction works between two commits, at the most.
const RETRACTION_STEP: Duration = Duration::from_secs(5);

/// Voids the rows in a change log: with a truncation, or else with a delete for each. `since` is the
/// target's [`crate::checkpoint::TargetEntry::complete_since`]. All before must have been committed.
pub(crate) async fn truncate_log(
    task: &mut SinkTask,
    placed: &PlacedTarget,
    shard: Option<&Shard>,
    since: Option<&str>,
) -> Result<()> {
    let capabilities = task.scope.capabilities;
    if capabilities.marks_truncations {
        write_truncation(task, placed, shard).await?;
    } else {
        let rows = Retracted { since, before: None, shard, spared: None };
        let mut retraction = task.client.retractor()?.retract(&placed.placement, rows).await?;
        let step = RETRACTION_STEP.min(capabilities.longest_transaction.unwrap_or(Duration::MAX));
        // A run after a crash reads these deletes back, so they need no checkpoint.
        while !retraction.advance(step).await? {
            task.commit_entries(&StoredCheckpoint::new()).await?;
        }
    }
    if capabilities.retracts && shard.is_none() {
        let bookmark = task.client.retractor()?.bookmark(&placed.placement).await?;
        task.checkpoint.targets.update(placed.id(), |entry| entry.complete_since = Some(bookmark));
    }
    Ok(())
}

async fn write_truncation(
    task: &mut SinkTask,
    placed: &PlacedTarget,
    shard: Option<&Shard>,
) -> Result<()> {
    let values = placed.schema().columns.iter().map(|column| -> ArrayRef {
        match shard.filter(|shard| column.is_named(&shard.column)) {
            Some(shard) => Arc::new(StringArray::from(vec![shard.source.as_str()])),
            None => new_null_array(&column.data_type.arrow(), 1),
        }
    });
    let row = record_batch(&placed.arrow, values.collect(), 1)?;
    let position = task.checkpoint.position_text();
    let change = task.unlogged_change(placed, Operation::Truncate, &position);
    let writer = task.client.writer()?;
    write(writer, placed, &ChangeBatch::uniform(row, change), false, |_| placed.id()).await?;
    // Other writers may follow with rows that it must not void.
    writer.flush().await
}
