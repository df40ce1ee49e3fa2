//! Keeps two workers of a job from writing one target.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use millrace_model::{Diagnostic, TableId};

use super::client::SinkClient;
use super::scope::Scope;
use crate::checkpoint::Checkpoint;

/// Refuses routes under which a table would change workers, or two workers would share a target.
pub(crate) fn check_routes(
    scope: &Scope,
    checkpoint: &Checkpoint,
    selected: &[TableId],
) -> Result<(), Diagnostic> {
    let (count, pipeline) = (scope.worker.count, scope.pipeline());
    if count == 1 {
        return Ok(());
    }
    let mut tracked = checkpoint.tables.iter().filter(|(_, table)| table.phase.tracked().is_some());
    if let Some((id, _)) = tracked.find(|(id, _)| scope.is_siblings(id)) {
        return Err(Diagnostic::new(format!("the new routes give {id} to another worker"))
            .help("run the job once with another number of workers, or without `--worker`"));
    }
    let mut owners = BTreeMap::new();
    for id in selected.iter().filter(|id| pipeline.feeds(scope.index, id)) {
        let owner = scope.owner(id, count);
        for target in pipeline.named_targets(scope.index, id) {
            if *owners.entry(target.clone()).or_insert(owner) != owner {
                return Err(shared_target(&target));
            }
        }
    }
    Ok(())
}

/// Fails if the checkpoint of another present worker has one of `targets`. A router, or a table that
/// was created later, can bring that about although [`check_routes`] has passed.
pub(crate) async fn check_siblings(
    scope: &Scope,
    client: &mut SinkClient,
    targets: &BTreeSet<TableId>,
) -> Result<()> {
    if targets.is_empty() || !scope.pipeline().has_routes() {
        return Ok(());
    }
    for sibling in scope.worker.group().filter(|sibling| *sibling != scope.worker) {
        let checkpoint =
            Checkpoint::read(&client.read_checkpoint(&scope.checkpoint_name(sibling)).await?)?;
        if Some(checkpoint.log.generation) <= scope.rival_generation {
            continue;
        }
        let tables = checkpoint.tables.values().filter(|table| !table.phase.is_parked());
        if let Some((id, _)) =
            tables.flat_map(|table| &table.targets).find(|(id, _)| targets.contains(id))
        {
            return Err(shared_target(id).into());
        }
    }
    Ok(())
}

fn shared_target(target: &TableId) -> Diagnostic {
    Diagnostic::new(format!("the sources of {target} are with different workers"))
        .help("give those tables the same routes or a job of their own, or run without `--worker`")
}
