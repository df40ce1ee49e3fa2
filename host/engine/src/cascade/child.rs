//! Whether a child table's flow lets a cascade find its rows in their targets, and patch them there.
//!
//! Each reason that it does not completes "since ...".

use std::sync::Arc;

use millrace_model::{Automatic, Encoding, LogicalType, Shard, Size, TableId};
use millrace_plan::{Branch, Dependence, Flow};

use super::graph::{Edge, Effect, Graph, overlap};
use crate::operators::PlacedTarget;
use crate::sink::SinkTask;

pub(super) struct Child {
    pub(super) flow: Arc<Flow>,
    /// For each of the flow's branches.
    dependences: Vec<Dependence>,
    /// The foreign key's columns in the source.
    pub(super) columns: Vec<usize>,
    pub(super) targets: Vec<ChildTarget>,
}

pub(super) struct ChildTarget {
    pub(super) placed: Arc<PlacedTarget>,
    /// The foreign key's columns in the target.
    pub(super) columns: Vec<usize>,
    /// The column that tells this child's rows from those of other shards.
    pub(super) shard_column: Option<usize>,
}

impl Child {
    /// Fails unless the edge can be applied to the child's targets.
    pub(super) fn study(task: &SinkTask, graph: &Graph, edge: Edge) -> Result<Self, String> {
        let (key, id) = (graph.key(edge), &graph.key(edge).child);
        let flow = task
            .dataflow
            .flows
            .get(id)
            .ok_or_else(|| format!("this sink does not get {id} from the same process"))?;
        if !task.client.can_scan {
            return Err("the sink cannot find rows".into());
        }
        let schema = &flow.source.table.schema;
        let dependences = flow.branches.iter().map(Branch::dependence).collect();
        let columns: Option<Vec<_>> =
            key.columns.iter().map(|name| schema.position(name)).collect();
        let columns =
            columns.ok_or_else(|| format!("the job does not know the columns of {id}"))?;
        let mut child = Child { flow: flow.clone(), dependences, columns, targets: Vec::new() };
        let parent_types = key
            .parent_columns
            .iter()
            .map(|name| Some(&graph.parent(edge)?.schema.column(name)?.data_type));
        if !parent_types
            .zip(child.types())
            .all(|(parent, own)| parent.is_some_and(|parent| are_alike(parent, own)))
        {
            return Err(format!("its columns have other types in {id} than in {}", key.parent));
        }
        child.targets = task
            .dataflow
            .targets_of(id)
            .map(|placed| child.study_target(task, placed))
            .collect::<Result<_, _>>()?;
        child.check_effect(graph, edge).map(|()| child)
    }

    pub(super) fn id(&self) -> &TableId {
        self.flow.id()
    }

    /// Those of the foreign key's columns in the source.
    pub(super) fn types(&self) -> impl Iterator<Item = &LogicalType> {
        self.columns.iter().map(|&column| &self.flow.source.table.schema.columns[column].data_type)
    }

    fn branches(&self) -> impl Iterator<Item = (&Branch, &Dependence)> {
        self.flow.branches.iter().zip(&self.dependences)
    }

    pub(super) fn folds(&self) -> bool {
        self.types().any(folds)
    }

    /// The target's columns that hold a source column unchanged.
    pub(super) fn copies(
        &self,
        placed: &PlacedTarget,
        column: usize,
    ) -> impl Iterator<Item = usize> {
        let feeding =
            self.branches().find(|(branch, _)| branch.targets().any(|id| id == placed.id()));
        feeding
            .into_iter()
            .flat_map(|(branch, dependence)| branch.output().columns.iter().zip(&dependence.passed))
            .filter(move |(_, passed)| **passed == Some(column))
            .filter_map(|(output, _)| placed.schema().position(&output.name))
    }

    /// One of the [`Child::copies`] of each of these columns.
    pub(super) fn places(
        &self,
        placed: &PlacedTarget,
        columns: &[usize],
    ) -> Result<Vec<usize>, String> {
        let place = |&column: &usize| {
            let name = &self.flow.source.table.schema.columns[column].name;
            self.copies(placed, column).next().ok_or_else(|| {
                format!("{} does not have `{name}` as it is in {}", placed.id(), self.id())
            })
        };
        columns.iter().map(place).collect()
    }

    fn study_target(
        &self,
        task: &SinkTask,
        placed: &Arc<PlacedTarget>,
    ) -> Result<ChildTarget, String> {
        let (id, shard) = (placed.id(), self.flow.shard(placed.id()));
        let shard_column =
            shard.as_ref().and_then(|Shard { column, .. }| placed.schema().position(column));
        let entry = task.checkpoint.targets.get(id);
        let is_merged =
            placed.target.sources.len() > 1 || entry.is_some_and(|entry| entry.sources.len() > 1);
        if is_merged && shard_column.is_none()
            || task.ownership.rival(&task.scope, id, shard.as_ref()).is_some()
        {
            return Err(format!(
                "no `shard-column` tells the rows of {} in {id} from others",
                self.id()
            ));
        }
        if !self.flow.keeps_rows_in(id)
            && entry.is_some_and(|entry| entry.leftovers.contains(self.id()))
        {
            return Err(format!("{id} keeps rows that the source no longer has"));
        }
        if placed.obstacle.is_some() {
            return Err(format!("{id} is being altered"));
        }
        let target = ChildTarget {
            placed: placed.clone(),
            columns: self.places(placed, &self.columns)?,
            shard_column,
        };
        match placed.is_keyless() && !self.compares_alike(task, &target) {
            true => Err(format!("{id} has no key")),
            false => Ok(target),
        }
    }

    /// Whether the sink itself can find the rows that the source takes for a value's children.
    pub(super) fn compares_alike(&self, task: &SinkTask, target: &ChildTarget) -> bool {
        let stored =
            target.columns.iter().map(|&column| &target.placed.schema().columns[column].data_type);
        !task.scope.appends()
            && self
                .types()
                .zip(stored)
                .all(|(own, stored)| !folds(own) || own.encoding() == stored.encoding())
    }

    fn check_effect(&self, graph: &Graph, edge: Edge) -> Result<(), String> {
        let (flow, id, effect) = (&self.flow, self.id(), graph.effect(edge));
        let sets_null = |edge| graph.effect(edge) == Effect::SetNull;
        let competes = |other: Edge| {
            let (own, other_key) = (graph.key(edge), graph.key(other));
            own.name != other_key.name
                && overlap(&own.columns, &other_key.columns)
                && (sets_null(edge) || sets_null(other))
        };
        if graph.edges_into(id).any(competes) {
            return Err(format!(
                "two foreign keys of {id} share a column, and the order of their actions matters"
            ));
        }
        let lacks_marks = flow.branches.iter().any(|branch| branch.event_column().is_none());
        if flow.has_varying_filter() || flow.soft_deletes && lacks_marks {
            return Err(format!("the rule of {id} keeps rows that the source has deleted"));
        }
        if effect == Effect::Delete && !flow.soft_deletes {
            return Ok(());
        }
        for branch in &flow.branches {
            let mut outputs = branch.output().columns.iter().map(|column| column.name.as_str());
            if let Some(name) =
                outputs.find(|name| branch.varies(name) && Some(*name) != branch.event_column())
            {
                return Err(format!("the rule of {id} computes `{name}` anew for each change"));
            }
        }
        if effect == Effect::Delete {
            return Ok(());
        }
        let columns = &flow.source.table.schema.columns;
        let generated =
            columns.iter().filter(|column| column.automatic == Some(Automatic::Expression));
        let is_input = |column: usize| {
            self.dependences.iter().any(|dependence| dependence.is_used(column))
                || generated.clone().any(|other| {
                    other.derived_from.iter().any(|name| columns[column].is_named(name))
                })
        };
        if let Some(&column) = self.columns.iter().find(|&&column| is_input(column)) {
            return Err(format!(
                "a filter, a router or another column depends on {id}.{}",
                columns[column].name
            ));
        }
        match self.targets.iter().find(|target| {
            self.moves_keys(target) && (target.placed.check_keys || flow.soft_deletes)
        }) {
            Some(target) => Err(format!("it changes the key of {}", target.placed.id())),
            None => Ok(()),
        }
    }

    /// Whether the foreign key's columns are a part of the target's key.
    pub(super) fn moves_keys(&self, target: &ChildTarget) -> bool {
        let key = target.placed.schema().key_columns();
        self.columns
            .iter()
            .flat_map(|&column| self.copies(&target.placed, column))
            .any(|copy| key.contains(&copy))
    }

    /// The source columns that the next edge refers to. Fails unless the rows that this edge finds
    /// lead to all rows that the next one changes.
    pub(super) fn referenced(
        &self,
        task: &SinkTask,
        graph: &Graph,
        [edge, next]: [Edge; 2],
    ) -> Result<Vec<usize>, String> {
        let (id, schema) = (self.id(), &self.flow.source.table.schema);
        if graph.effect(edge) == Effect::SetNull {
            return Err(format!("it refers to a column that another key sets to NULL in {id}"));
        }
        if !self.flow.branches.iter().any(Branch::keeps_every_row) || task.dataflow.dead_letters {
            return Err(format!("the sink may lack rows of {id}, through which it cascades"));
        }
        let columns: Option<Vec<_>> =
            graph.key(next).parent_columns.iter().map(|name| schema.position(name)).collect();
        let columns =
            columns.ok_or_else(|| format!("the job does not know the columns of {id}"))?;
        self.targets
            .iter()
            .try_for_each(|target| self.places(&target.placed, &columns).map(drop))?;
        Ok(columns)
    }
}

/// The label of an ENUM is always spelled as it was declared.
pub(super) fn folds(data_type: &LogicalType) -> bool {
    matches!(data_type, LogicalType::Text { .. })
        && data_type.encoding().is_some_and(Encoding::folds)
}

/// Whether a parent's value is the same in the child. A CHAR would bring its padding into a VARCHAR.
fn are_alike(parent: &LogicalType, child: &LogicalType) -> bool {
    use LogicalType::{Binary, Text};
    match (parent, child) {
        (Text { size: a, encoding }, Text { size: b, encoding: other }) => {
            encoding == other && matches!(a, Size::Fixed(_)) == matches!(b, Size::Fixed(_))
        }
        (Binary { size: Size::Varying(_) }, Binary { size: Size::Varying(_) }) => true,
        _ => parent == child,
    }
}
