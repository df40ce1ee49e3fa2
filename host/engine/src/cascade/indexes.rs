//! The sink's own indexes on the columns of foreign keys.

use anyhow::{Context, Result};

use super::child::{Child, ChildTarget};
use super::graph::Graph;
use crate::sink::SinkTask;

/// Asks the sink once for each target.
pub(super) async fn has_index(
    task: &mut SinkTask,
    child: &Child,
    target: &ChildTarget,
) -> Result<bool> {
    let known = target.placed.finders().indexes.get(&target.columns).copied();
    if known.is_some() || !child.compares_alike(task, target) {
        return Ok(known == Some(true));
    }
    let metrics = task.scope.job.metrics.clone();
    let Some(writer) = task.client.writer()?.keyed() else { return Ok(false) };
    let has_index =
        metrics.however_long(writer.index(target.placed.stored(), &target.columns)).await;
    let has_index = has_index.with_context(|| {
        format!("cannot index {} in {}", target.placed.id(), target.placed.location)
    })?;
    target.placed.finders().indexes.insert(target.columns.clone(), has_index);
    Ok(has_index)
}

/// Has the sink index each target that a cascade would search, so that the first one need not wait.
/// The caller commits.
pub(crate) async fn make_indexes(task: &mut SinkTask) -> Result<()> {
    let graph = Graph::of(task);
    for edge in graph.edges() {
        let is_needed = task
            .checkpoint
            .tracked(&graph.key(edge).child)
            .and_then(|tracked| tracked.cascades())
            .is_some_and(|cascades| !cascades.are_logged);
        if let Some(child) = Child::study(task, &graph, edge).ok().filter(|_| is_needed) {
            for target in &child.targets {
                has_index(task, &child, target).await?;
            }
        }
    }
    Ok(())
}
