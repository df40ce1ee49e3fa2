//! The cascading foreign keys that reach some tables, and which of their actions leads to which.

use std::collections::{BTreeMap, BTreeSet};

use millrace_model::{Action, Cascades, ForeignKey, Position, Subscription, Table, TableId};

use crate::sink::SinkTask;

#[derive(Default)]
pub(crate) struct Graph {
    keys: Vec<ForeignKey>,
    /// Indices into `keys`.
    by_parent: BTreeMap<TableId, Vec<usize>>,
    parents: BTreeMap<TableId, Table>,
    /// From where each parent's changes matter.
    starts: BTreeMap<TableId, Position>,
}

/// One of a key's two rules, if it changes rows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Edge {
    key: usize,
    pub(super) on_delete: bool,
}

/// What an edge does to the child's rows.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Effect {
    Delete,
    SetNull,
    Update,
}

impl Graph {
    /// For the tables whose changes the sink gets.
    pub(crate) fn of(SinkTask { checkpoint, dataflow, .. }: &SinkTask) -> Self {
        let mut graph = Graph::default();
        for entry in dataflow.flows.keys().filter_map(|id| checkpoint.tables.get(id)) {
            if let Some(cascades) = entry.phase.tracked().and_then(|tracked| tracked.cascades()) {
                graph.add(cascades, checkpoint.position_of(entry));
            }
        }
        graph
    }

    /// `from` is the position of the table that they reach, if its log is to be read.
    pub(crate) fn add(&mut self, cascades: &Cascades, from: Option<&Position>) {
        for key in &cascades.keys {
            let siblings = self.by_parent.entry(key.parent.clone()).or_default();
            if !siblings.iter().any(|&known| {
                (&self.keys[known].child, &self.keys[known].name) == (&key.child, &key.name)
            }) {
                siblings.push(self.keys.len());
                self.keys.push(key.clone());
            }
        }
        for parent in &cascades.parents {
            let is_earlier = self
                .starts
                .get(&parent.id)
                .zip(from)
                .is_none_or(|(known, from)| !from.includes(known));
            if is_earlier {
                self.parents.insert(parent.id.clone(), parent.clone());
                self.starts.extend(from.map(|from| (parent.id.clone(), from.clone())));
            }
        }
    }

    /// One for each parent, for the columns that keys refer to.
    pub(crate) fn subscriptions(&self) -> impl Iterator<Item = Subscription> {
        self.starts.iter().map(|(id, from)| {
            let table = &self.parents[id];
            let names = self.by_parent[id].iter().flat_map(|&key| &self.keys[key].parent_columns);
            let used = Vec::from_iter(names.filter_map(|name| table.schema.position(name)));
            let unused = (0..table.schema.columns.len()).filter(|column| !used.contains(column));
            Subscription { unused: unused.collect(), ..Subscription::new(table, from) }
        })
    }

    pub(super) fn key(&self, edge: Edge) -> &ForeignKey {
        &self.keys[edge.key]
    }

    pub(super) fn parent(&self, edge: Edge) -> Option<&Table> {
        self.parents.get(&self.key(edge).parent)
    }

    pub(super) fn effect(&self, edge: Edge) -> Effect {
        match (self.action(edge), edge.on_delete) {
            (Some(Action::SetNull), _) => Effect::SetNull,
            (_, true) => Effect::Delete,
            (_, false) => Effect::Update,
        }
    }

    fn action(&self, edge: Edge) -> Option<Action> {
        if edge.on_delete { self.key(edge).on_delete } else { self.key(edge).on_update }
    }

    fn edges_of(&self, keys: impl Iterator<Item = usize>) -> impl Iterator<Item = Edge> {
        let rules = keys.flat_map(|key| [true, false].map(|on_delete| Edge { key, on_delete }));
        rules.filter(|edge| self.action(*edge).is_some())
    }

    pub(super) fn edges(&self) -> impl Iterator<Item = Edge> {
        self.edges_of(0..self.keys.len())
    }

    pub(super) fn edges_from<'a>(
        &'a self,
        parent: &TableId,
    ) -> impl Iterator<Item = Edge> + use<'a> {
        self.edges_of(self.by_parent.get(parent).into_iter().flatten().copied())
    }

    pub(super) fn edges_into<'a>(&'a self, child: &'a TableId) -> impl Iterator<Item = Edge> {
        self.edges().filter(move |edge| self.key(*edge).child == *child)
    }

    /// The edges that the child's changed rows set off in turn.
    pub(super) fn next(&self, edge: Edge) -> impl Iterator<Item = Edge> {
        let (key, deletes) = (self.key(edge), self.effect(edge) == Effect::Delete);
        self.edges_from(&key.child).filter(move |next| match deletes {
            true => next.on_delete,
            false => !next.on_delete && overlap(&key.columns, &self.key(*next).parent_columns),
        })
    }

    /// These edges, and all that they may set off.
    pub(super) fn spread(&self, edges: impl IntoIterator<Item = Edge>) -> BTreeSet<Edge> {
        let mut reached = BTreeSet::from_iter(edges);
        let mut waiting = Vec::from_iter(reached.iter().copied());
        while let Some(edge) = waiting.pop() {
            waiting.extend(self.next(edge).filter(|next| reached.insert(*next)));
        }
        reached
    }

    /// The tables that any change to `parent` may reach.
    pub(crate) fn descendants(&self, parent: &TableId) -> BTreeSet<&TableId> {
        self.spread(self.edges_from(parent)).into_iter().map(|edge| &self.key(edge).child).collect()
    }
}

/// Whether two lists of one table's columns have one in common.
pub(super) fn overlap(these: &[String], those: &[String]) -> bool {
    these.iter().any(|name| those.iter().any(|other| name.to_lowercase() == other.to_lowercase()))
}
