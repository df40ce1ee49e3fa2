//! Tells the user, before the job starts, which cascades it cannot apply row by row.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_model::{Cascades, TableId};

use super::child::Child;
use super::graph::Graph;
use crate::evolution::gaps;
use crate::operators::PlacedTarget;
use crate::sink::SinkTask;

/// Why a backfill cannot stand in for a cascade either.
pub(super) fn obstacle_to_backfill(task: &SinkTask, id: &TableId) -> Option<String> {
    if !task.scope.can_sweep {
        Some("it cannot be read back".into())
    } else if task.dataflow.flows.get(id)?.keeps_rows() {
        Some("a backfill would not keep the deleted rows".into())
    } else {
        gaps::obstacle(task, id)
    }
}

/// Gives one warning for each such key.
pub(crate) fn warn_of_detours(task: &SinkTask, cascades: &Cascades) {
    let (mut graph, mut detours) = (Graph::default(), BTreeMap::new());
    graph.add(cascades, None);
    for edge in graph.edges().filter(|_| !cascades.are_logged) {
        let failures = match Child::study(task, &graph, edge) {
            Err(why) => vec![(edge, why)],
            Ok(child) => Vec::from_iter(graph.next(edge).filter_map(|next| {
                Some((next, child.referenced(task, &graph, [edge, next]).err()?))
            })),
        };
        for (failed, why) in failures {
            for reached in graph.spread([failed]) {
                let key = graph.key(reached);
                detours.entry((&key.child, &key.name)).or_insert(why.clone());
            }
        }
    }
    // The record of another job goes when its dropped target is made again.
    let has_outdated_rival = |placed: &Arc<PlacedTarget>| {
        !placed.placement.exists && task.ownership.is_shared(&task.scope, placed.id())
    };
    detours.retain(|(id, _), _| {
        task.dataflow.flows.contains_key(id)
            && !task.dataflow.targets_of(id).any(has_outdated_rival)
    });
    task.scope.warn(detours.into_iter().map(|((id, name), why)| {
        let problem = format!("the foreign key `{name}` of {id} cannot be applied row by row in the sink `{}`, since {why}", task.scope.name());
        match obstacle_to_backfill(task, id) {
            None => format!("{problem}; so each change that cascades has {id} backfilled"),
            Some(obstacle) => format!("{problem}, and {obstacle}; so the job stops at a change that cascades"),
        }
    }));
}
