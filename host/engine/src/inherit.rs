//! Puts a worker's progress together from that of the workers that have had its tables.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use millrace_model::{TableId, Worker};

use crate::branch::Branch;
use crate::state::{State, TableEntry, earliest};

impl Branch {
    /// Each table comes with its own position and schema, from the last worker that has had it.
    pub(crate) fn inherit(&self, mut homes: Vec<(Worker, State)>) -> Result<State> {
        let (me, mut state) = (self.crew.worker, State::replacing(&self.found)?);
        homes.sort_by_key(|(_, home)| Reverse(home.job.generation));
        state.notes.split = homes.first().and_then(|(_, home)| home.notes.split.clone());
        let known = BTreeSet::from_iter(homes.iter().flat_map(|(_, home)| home.targets.ids()));
        for (index, (worker, home)) in homes.iter().enumerate() {
            // A later worker that has had a name and lacks its table has seen that dropped.
            let is_heirloom = |id: &TableId| {
                let is_known = |base: &TableId| home.tables.get(base).is_some();
                let base = self.shared.pipeline.ghost_base(self.index, id, is_known);
                let had = |worker: Worker| self.is_share_of(worker, base.as_ref().unwrap_or(id));
                let later = homes[..index].iter().filter(|(later, _)| later.count != worker.count);
                had(me) && !later.map(|(later, _)| *later).any(had)
            };
            let mut is_taken = BTreeMap::<&TableId, bool>::new();
            for (id, entry) in home.tables.iter() {
                let takes = is_heirloom(id) && state.tables.get(id).is_none();
                for (target, _) in &entry.targets {
                    *is_taken.entry(target).or_default() |= takes;
                }
                if takes {
                    let position = home.position(entry).cloned();
                    state.tables.insert(id.clone(), TableEntry { position, ..entry.clone() });
                }
            }
            for (id, entry) in home.targets.iter() {
                let takes = is_taken.get(id).copied();
                // One that has outlived its sources waits where they would come back.
                if takes.unwrap_or_else(|| is_heirloom(entry.sources.first().unwrap_or(id)))
                    && state.targets.get(id).is_none()
                {
                    state.targets.insert(id.clone(), entry.clone());
                    state.altering.extend(home.altering.get(id).map(|own| (id.clone(), *own)));
                }
            }
            let is_superseded = homes[..index].iter().any(|(later, _)| {
                later.count != worker.count && self.has_all(&homes[..index], later.count)
            });
            if worker.overlaps(me) && !is_superseded {
                let unborn = home.altering.iter().filter(|(id, _)| !known.contains(id));
                state.altering.extend(unborn.map(|(id, own)| (id.clone(), *own)));
                home.job.boundary.iter().for_each(|own| state.raise_boundary(own));
                state.job.is_unsettled |= home.job.is_unsettled;
            }
            state.notes.patterns.extend(home.notes.patterns.clone());
            state.notes.custom_sql.extend(home.notes.custom_sql.clone());
        }
        if let Some(home) = self.slowest(&homes) {
            state.job.seen.clone_from(&home.job.seen);
            state.notes.databases.clone_from(&home.notes.databases);
        }
        state.notes.sink = self.name().into();
        Ok(state)
    }

    /// Whether those of `homes` that are `count` workers have had all of this one's share.
    fn has_all(&self, homes: &[(Worker, State)], count: u32) -> bool {
        let mut needed =
            Worker { count, index: 0 }.crew().filter(|own| own.overlaps(self.crew.worker));
        needed
            .all(|needed| homes.iter().any(|(own, home)| *own == needed && home.job.seen.is_some()))
    }

    /// The home from whose place the log must be read, so that no new table of the share is missed.
    fn slowest<'a>(&self, homes: &'a [(Worker, State)]) -> Option<&'a State> {
        let slowest = |count: Option<u32>| {
            let homes = homes.iter().filter(|(own, _)| {
                own.overlaps(self.crew.worker) && count.is_none_or(|count| own.count == count)
            });
            let seen = earliest(homes.clone().filter_map(|(_, home)| home.job.seen.as_ref()))?;
            homes
                .map(|(_, home)| home)
                .find(|home| home.job.seen.as_ref() == Some(seen))
                .zip(Some(seen))
        };
        let counts = BTreeSet::from_iter(homes.iter().map(|(worker, _)| worker.count));
        let whole = counts.into_iter().filter(|count| self.has_all(homes, *count));
        let best = whole
            .filter_map(|count| slowest(Some(count)))
            .reduce(|a, b| if a.1.includes(b.1) { a } else { b });
        best.or_else(|| slowest(None)).map(|(home, _)| home)
    }
}
