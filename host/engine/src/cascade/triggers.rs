//! The parents' changes in a batch that set actions off, and where the batch must pause for those.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;

use millrace_model::{Cells, Encoding, LogBatch, Operation, Table, TableId, TableImages};

use super::graph::{Edge, Effect, Graph};
use crate::runtime::spill::Cell;
use crate::sink::SinkTask;

/// What has become of the values that a key refers to, as texts in the source's types.
#[derive(Clone)]
pub(super) struct KeyChange {
    /// None is NULL.
    pub(super) old: Vec<Cell>,
    /// Empty after a delete.
    pub(super) new: Vec<Cell>,
    /// The logged change that has begun the cascade.
    pub(super) image: u32,
}

/// One parent row's delete, or an update of columns that a key refers to.
pub(crate) struct Trigger<'a> {
    pub(super) parent: &'a TableId,
    pub(crate) images: Range<u32>,
    /// `None` where the log lacks the old values.
    pub(super) actions: Vec<(Edge, Option<KeyChange>)>,
    /// Other bytes can be the same value in a column that it changes.
    folds: bool,
}

/// In log order. `parents` are the batch's images of the graph's subscriptions.
pub(crate) fn triggers<'a>(
    graph: &Graph,
    batch: &LogBatch,
    parents: &[(&'a Table, &TableImages)],
) -> Vec<Trigger<'a>> {
    let mut triggers = Vec::new();
    for &(Table { id, schema }, images) in parents {
        let columns_of = |edge| {
            graph.key(edge).parent_columns.iter().map(|name| schema.position(name)).collect()
        };
        let edges: Vec<(Edge, Option<Vec<usize>>)> =
            graph.edges_from(id).map(|edge| (edge, columns_of(edge))).collect();
        let mut used = edges.iter().flat_map(|(_, columns)| columns.iter().flatten());
        let folds = used.any(|&column| {
            schema.columns[column].data_type.encoding().is_some_and(Encoding::folds)
        });
        let cells = Cells::of(&images.rows, schema);
        for (row, &image) in images.images.iter().enumerate() {
            let (operation, cascades) =
                (batch.operation_of(image), batch.images[image as usize].cascades);
            if operation.adds() || !cascades {
                continue;
            }
            let is_delete = operation == Operation::Delete;
            let actions = edges.iter().filter(|(edge, _)| edge.on_delete == is_delete).filter_map(
                |(edge, columns)| {
                    let Some(columns) = columns else { return Some((*edge, None)) };
                    if !is_delete && !changes(images, &cells, row, columns) {
                        return None;
                    }
                    if columns.iter().any(|&column| lacks(images, row, column)) {
                        return Some((*edge, None));
                    }
                    let values = |row| {
                        Vec::from_iter(columns.iter().map(|&column| cells[column].get(row).cell()))
                    };
                    let change = KeyChange {
                        old: values(row),
                        new: if is_delete { Vec::new() } else { values(row + 1) },
                        image,
                    };
                    change.old.iter().all(Option::is_some).then_some((*edge, Some(change)))
                },
            );
            let (actions, images) =
                (Vec::from_iter(actions), image..image + if is_delete { 1 } else { 2 });
            triggers.extend((!actions.is_empty()).then_some(Trigger {
                parent: id,
                images,
                actions,
                folds,
            }));
        }
    }
    triggers.sort_by_key(|trigger| trigger.images.start);
    triggers
}

fn lacks(images: &TableImages, row: usize, column: usize) -> bool {
    images.missing.binary_search(&(row, column)).is_ok()
}

/// Whether the update whose image before is `row` may have changed one of `columns`.
pub(super) fn changes(
    images: &TableImages,
    cells: &[Cells],
    row: usize,
    columns: &[usize],
) -> bool {
    columns.iter().any(|&column| {
        !lacks(images, row + 1, column)
            && (lacks(images, row, column) || cells[column].get(row) != cells[column].get(row + 1))
    })
}

pub(super) fn edges_of(graph: &Graph, triggers: &[Trigger]) -> BTreeSet<Edge> {
    graph.spread(triggers.iter().flat_map(|trigger| &trigger.actions).map(|(edge, _)| *edge))
}

/// The tables whose rows the triggers may change.
pub(crate) fn reached_by<'a>(graph: &'a Graph, triggers: &[Trigger]) -> BTreeSet<&'a TableId> {
    edges_of(graph, triggers).into_iter().map(|edge| &graph.key(edge).child).collect()
}

/// Cuts a batch into ranges of images, each with the triggers in it. Applying a range's logged
/// changes first, and then all its triggers at once, gives what the log's own order would.
pub(crate) fn segments<'a, 'b>(
    (graph, task): (&Graph, &SinkTask),
    batch: &LogBatch,
    tables: &[(&TableId, &TableImages)],
    mut triggers: &'a [Trigger<'b>],
) -> Vec<(Range<u32>, &'a [Trigger<'b>])> {
    let mut barriers = BTreeMap::new();
    let (mut segments, mut start) = (Vec::new(), 0);
    while let Some(first) = triggers.first() {
        let (mut end, mut count, mut values) = (batch.images.len() as u32, 0, HashSet::new());
        for trigger in triggers {
            if trigger.images.start >= end || !first.goes_with(trigger, &mut values) && count > 0 {
                end = end.min(trigger.images.start);
                break;
            }
            let images = barriers
                .entry((trigger.parent, trigger.is_delete()))
                .or_insert_with(|| barriers_after((graph, task), batch, tables, trigger));
            let next = images.get(images.partition_point(|image| *image < trigger.images.end));
            (end, count) = (next.map_or(end, |next| end.min(*next)), count + 1);
        }
        segments.push((start..end, &triggers[..count]));
        (start, triggers) = (end, &triggers[count..]);
    }
    segments.push((start..batch.images.len() as u32, &[]));
    segments
}

impl Trigger<'_> {
    fn is_delete(&self) -> bool {
        self.images.len() == 1
    }

    /// Deletes can be taken in any order. Updates can if they are of one table, and no two share a
    /// value. `values` are those so far, to which this adds.
    fn goes_with<'a>(&self, other: &'a Trigger, values: &mut HashSet<&'a Vec<Cell>>) -> bool {
        if self.is_delete() || other.is_delete() {
            return self.is_delete() && other.is_delete();
        }
        let changes = other.actions.iter().filter_map(|(_, change)| change.as_ref());
        let own = HashSet::<_>::from_iter(changes.flat_map(|change| [&change.old, &change.new]));
        let is_apart = own.is_disjoint(values);
        values.extend(own);
        self.parent == other.parent && !self.folds && is_apart
    }
}

/// The logged changes that must wait for the actions of such a trigger, in order.
fn barriers_after(
    (graph, task): (&Graph, &SinkTask),
    batch: &LogBatch,
    tables: &[(&TableId, &TableImages)],
    trigger: &Trigger,
) -> Vec<u32> {
    let edges = graph.spread(
        graph.edges_from(trigger.parent).filter(|edge| edge.on_delete == trigger.is_delete()),
    );
    let mut barriers = Vec::new();
    for (id, images) in tables {
        let effects = Vec::from_iter(
            edges
                .iter()
                .filter(|edge| graph.key(**edge).child == **id)
                .map(|edge| graph.effect(*edge)),
        );
        // A delete by key finds its row whether or not that has been patched. A change log is to have the patch.
        // A history is to have each row's end at the time of whatever has removed it first.
        let deletes_may_pass = trigger.is_delete()
            && task.dataflow.targets_of(id).all(|placed| placed.history.is_none())
            && !task.dataflow.has_keyless_target(id)
            && !task.dataflow.flows.get(*id).is_some_and(|flow| flow.keeps_rows())
            && effects
                .iter()
                .all(|effect| *effect == Effect::Delete || !task.scope.is_change_log());
        let waits =
            |image: &&u32| !(deletes_may_pass && batch.operation_of(**image) == Operation::Delete);
        barriers.extend(images.images.iter().filter(|_| !effects.is_empty()).filter(waits));
    }
    barriers.sort_unstable();
    barriers
}
