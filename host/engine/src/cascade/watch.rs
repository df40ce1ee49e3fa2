//! For readers of the log that apply nothing: which tables have changed without their rows being logged.

use std::collections::BTreeSet;

use millrace_model::{LogBatch, Subscription, TableId};

use super::graph::Graph;
use super::triggers::{reached_by, triggers};

/// `subscriptions` are the reader's, of which those from `first_parent` on are the graph's.
pub(crate) fn changed_unseen<'a>(
    graph: &'a Graph,
    subscriptions: &[Subscription],
    first_parent: usize,
    batch: &LogBatch,
) -> BTreeSet<&'a TableId> {
    let parents = batch.tables.iter().filter(|images| images.table >= first_parent);
    let parents =
        Vec::from_iter(parents.map(|images| (&*subscriptions[images.table].table, images)));
    let gaps = batch.gaps.iter().filter(|gap| gap.table >= first_parent);
    let mut changed = reached_by(graph, &triggers(graph, batch, &parents));
    changed.extend(gaps.flat_map(|gap| graph.descendants(&subscriptions[gap.table].table.id)));
    changed
}
