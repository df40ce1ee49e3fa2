//! Entries by table that remember which of them have changed, so that a commit writes only those.

use std::collections::{BTreeMap, BTreeSet};

use millrace_model::TableId;

#[derive(Default)]
pub(crate) struct Ledger<T> {
    entries: BTreeMap<TableId, T>,
    changed: BTreeSet<TableId>,
}

impl<T> Ledger<T> {
    /// A ledger whose entries the sink has already.
    pub(super) fn committed(entries: BTreeMap<TableId, T>) -> Self {
        Ledger { entries, changed: BTreeSet::new() }
    }

    pub(crate) fn get(&self, id: &TableId) -> Option<&T> {
        self.entries.get(id)
    }

    pub(crate) fn contains(&self, id: &TableId) -> bool {
        self.entries.contains_key(id)
    }

    pub(crate) fn get_mut(&mut self, id: &TableId) -> Option<&mut T> {
        self.changed.insert(id.clone());
        self.entries.get_mut(id)
    }

    /// Does nothing if there is no such entry.
    pub(crate) fn update(&mut self, id: &TableId, update: impl FnOnce(&mut T)) {
        self.get_mut(id).map(update);
    }

    pub(crate) fn insert(&mut self, id: TableId, entry: T) {
        self.changed.insert(id.clone());
        self.entries.insert(id, entry);
    }

    pub(crate) fn remove(&mut self, id: &TableId) -> Option<T> {
        self.changed.insert(id.clone());
        self.entries.remove(id)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&TableId, &T)> {
        self.entries.iter()
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &T> {
        self.entries.values()
    }

    pub(crate) fn ids(&self) -> Vec<TableId> {
        self.entries.keys().cloned().collect()
    }

    /// Each entry that has changed since the last call; `None` for one that has been removed.
    pub(super) fn take_changes(&mut self) -> impl Iterator<Item = (TableId, Option<&T>)> {
        let (changed, entries) = (std::mem::take(&mut self.changed), &self.entries);
        changed.into_iter().map(|id| (id.clone(), entries.get(&id)))
    }
}
