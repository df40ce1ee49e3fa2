//! Works out what a change of sources means for the rows that their targets hold.
//!
//! Where the old rows cannot be made right in the sink, their source is copied again: over them if
//! they keep their keys (it is stale), and otherwise after removing them (it is replaced).

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use millrace_model::{Copied, Diagnostic, Origin, Shard, TableId};
use millrace_plan::{Change, Flow, Target, Trace, merge, trace};

use crate::branch::Branch;
use crate::reshape::{Revised, Work};
use crate::state::TableEntry;

/// What has become of one source table.
pub(crate) struct Move {
    /// The table whose rows the targets hold, with those targets.
    pub(crate) source: TableId,
    pub(crate) shards: Vec<(TableId, Option<Shard>)>,
    /// Its flow, if `after` goes on with its rows.
    pub(crate) before: Option<Arc<Flow>>,
    pub(crate) after: Option<Arc<Flow>>,
    /// Those of its columns, if it has been altered.
    pub(crate) origins: Option<Vec<Origin>>,
    pub(crate) rows: Rows,
    /// Whatever else holds, its rows must be copied over the old ones.
    pub(crate) is_stale: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rows {
    Same,
    Truncated,
    Dropped,
    /// Some are gone, and with `adds` others may have come.
    Fewer {
        adds: bool,
    },
    /// An online schema change has put its copy in their place.
    Swapped,
    /// The targets' rows are void, whatever the policy.
    Replaced,
}

impl Move {
    pub(crate) fn leaving(id: &TableId, entry: &TableEntry, rows: Rows) -> Self {
        Move {
            source: id.clone(),
            shards: entry.shards(id),
            before: None,
            after: None,
            origins: None,
            rows,
            is_stale: false,
        }
    }

    pub(crate) fn arriving(flow: Arc<Flow>, rows: Rows) -> Self {
        let shards = flow.targets().map(|id| (id.clone(), flow.shard(id))).collect();
        Move {
            shards,
            after: Some(flow.clone()),
            ..Move::leaving(flow.id(), &TableEntry::default(), rows)
        }
    }

    pub(crate) fn staying(flow: Arc<Flow>, rows: Rows) -> Self {
        Move { before: Some(flow.clone()), ..Move::arriving(flow, rows) }
    }
}

pub(crate) struct Draft<'a> {
    pub(crate) branch: &'a mut Branch,
    /// Every target with its flows.
    pub(crate) feeders: BTreeMap<TableId, Vec<Arc<Flow>>>,
    pub(crate) work: BTreeMap<TableId, Work>,
    /// For each flow that has moved, the one before it.
    pub(crate) traces: BTreeMap<TableId, (Arc<Flow>, Trace)>,
    /// Flows that have written nothing yet.
    arrivals: BTreeSet<TableId>,
    pub(crate) stale: BTreeSet<TableId>,
    pub(crate) replaced: BTreeSet<TableId>,
    pub(crate) warnings: Vec<String>,
    /// The targets may hold changes that the job has yet to read.
    pub(crate) replays: bool,
}

impl Branch {
    /// Plans the targets of `moves` again, and `others` too. Changes the branch's plan and entries,
    /// but nothing in the sink.
    pub(crate) fn revise(
        &mut self,
        moves: &[Move],
        others: BTreeSet<TableId>,
    ) -> Result<Vec<Revised>> {
        moves.iter().for_each(|step| drop(self.wiring.flows.remove(&step.source)));
        self.wiring.flows.extend(
            moves
                .iter()
                .filter_map(|step| step.after.clone())
                .map(|flow| (flow.id().clone(), flow)),
        );
        let mut feeders = BTreeMap::<_, Vec<_>>::new();
        for flow in self.wiring.flows.values() {
            BTreeSet::from_iter(flow.targets())
                .into_iter()
                .for_each(|id| feeders.entry(id.clone()).or_default().push(flow.clone()));
        }
        let work = others.into_iter().map(|id| (id, Work::default())).collect();
        let (traces, arrivals, stale, replaced, warnings) = Default::default();
        let replays = self.state.replays(self.state.start());
        let mut draft = Draft {
            branch: self,
            feeders,
            work,
            traces,
            arrivals,
            stale,
            replaced,
            warnings,
            replays,
        };
        moves.iter().try_for_each(|step| draft.follow_columns(step))?;
        draft.note_merges();
        moves.iter().try_for_each(|step| draft.follow_rows(step))?;

        let mut planned = BTreeMap::new();
        for id in Vec::from_iter(draft.work.keys().cloned()) {
            if let Some(target) = draft.merge(&id)? {
                draft.assess(&target)?;
                planned.insert(id, target);
            }
        }
        draft.spread_replacements();
        for id in draft.stale.union(&draft.replaced) {
            draft.branch.state.tables.update(id, |entry| entry.copied = Copied::Nothing);
        }
        let mut revision = Vec::new();
        for (id, work) in std::mem::take(&mut draft.work) {
            let target =
                planned.remove(&id).map_or_else(|| draft.merge(&id), |target| Ok(Some(target)))?;
            target.iter().try_for_each(|target| draft.check_newcomers(target))?;
            revision.push(draft.conclude(id, work, target)?);
        }
        draft.branch.shared.progress.warn(draft.warnings);
        Ok(revision)
    }
}

impl Draft<'_> {
    fn work(&mut self, id: &TableId) -> &mut Work {
        self.work.entry(id.clone()).or_default()
    }

    pub(crate) fn feeders(&self, id: &TableId) -> Vec<Arc<Flow>> {
        self.feeders.get(id).cloned().unwrap_or_default()
    }

    /// Whether the flow's targets may hold rows of it.
    pub(crate) fn has_written(&self, flow: &Flow) -> bool {
        !self.arrivals.contains(flow.id())
            && self.branch.state.tables.get(flow.id()).is_some_and(|entry| entry.position.is_some())
    }

    fn merge(&mut self, id: &TableId) -> Result<Option<Target>, Diagnostic> {
        let flows = self.feeders.get(id).map(|flows| Vec::from_iter(flows.iter().map(Arc::as_ref)));
        flows.map(|flows| merge(id.clone(), &flows, &mut self.warnings)).transpose()
    }

    fn follow_columns(&mut self, step: &Move) -> Result<(), Diagnostic> {
        let arrivals = step.after.iter().flat_map(|flow| flow.targets());
        step.shards.iter().map(|(id, _)| id).chain(arrivals).for_each(|id| _ = self.work(id));
        let Some(after) = &step.after else { return Ok(()) };
        let Some(before) = &step.before else {
            self.arrivals.insert(after.id().clone());
            return Ok(());
        };
        let unaltered = || (0..after.source.table.schema.columns.len()).map(Origin::Kept).collect();
        let traced = trace(before, after, &step.origins.clone().unwrap_or_else(unaltered))?;
        self.replaced.extend(traced.regroups.then(|| after.id().clone()));
        self.stale.extend(step.is_stale.then(|| after.id().clone()));
        self.traces.insert(after.id().clone(), (before.clone(), traced));
        if before.id() == after.id() {
            return Ok(());
        }
        for (from, to) in before.targets().zip(after.targets()) {
            if let Some(mut entry) = self.branch.state.targets.remove(from) {
                for names in [&mut entry.sources, &mut entry.leftovers] {
                    let renamed = names.take(before.id()).map(|_| after.id().clone());
                    names.extend(renamed);
                }
                self.branch.state.targets.insert(to.clone(), entry);
            }
            self.work(to).renamed_from = (from != to).then(|| from.clone());
        }
        Ok(())
    }

    /// A target stays merged for good, since it may keep rows and columns of shards that are gone.
    fn note_merges(&mut self) {
        for id in self.work.keys() {
            let (flows, targets) = (self.feeders(id), &mut self.branch.state.targets);
            let has_stranger = |names: &BTreeSet<TableId>| {
                flows.iter().any(|flow| names.iter().any(|name| name != flow.id()))
            };
            if targets.get(id).is_some_and(|entry| {
                !entry.is_merged && (flows.len() > 1 || has_stranger(&entry.leftovers))
            }) {
                targets.update(id, |entry| entry.is_merged = true);
            }
        }
    }

    fn follow_rows(&mut self, step: &Move) -> Result<(), Diagnostic> {
        let (source, successor) = (&step.source, step.after.as_ref().map(|flow| flow.id().clone()));
        let (change, event) = match step.rows {
            Rows::Same => return Ok(()),
            Rows::Replaced => {
                step.shards.iter().for_each(|(id, shard)| self.clear(id, shard.clone(), source));
                self.replaced.extend(successor);
                return Ok(());
            }
            Rows::Dropped => (Change::DropTable, "was dropped or renamed"),
            Rows::Truncated => (Change::TruncateTable, "was truncated"),
            Rows::Fewer { .. } => (Change::TruncateTable, "lost a part of its rows"),
            Rows::Swapped => (Change::TruncateTable, "was swapped"),
        };
        let at = self
            .branch
            .state
            .job
            .position
            .as_ref()
            .map(|position| format!(" at {position}"))
            .unwrap_or_default();
        let mut removable = Vec::new();
        for (id, shard) in &step.shards {
            let Some(entry) = self.branch.state.targets.get(id) else { continue };
            let (is_merged, policy, mut skipped) =
                (entry.is_merged, self.branch.policy(), Vec::new());
            let is_told_apart = !is_merged || shard.is_some();
            if step.rows == Rows::Swapped {
                // The tools copy every row, so the old ones may stay where they cannot be removed.
                removable.extend(
                    (is_told_apart && policy.allows(change)).then_some((id, shard, is_merged)),
                );
            } else if !policy.admits(change, &format!("remove them from {id}"), &mut skipped)?
                || !is_told_apart
            {
                let reason = skipped.pop().unwrap_or_else(|| {
                    format!("without `shard-column` the job cannot find them in {id}")
                });
                self.warnings.push(format!("{source} {event}{at}, and those rows stay: {reason}"));
                self.branch
                    .state
                    .targets
                    .update(id, |entry| _ = entry.leftovers.insert(source.clone()));
            } else {
                removable.push((id, shard, is_merged));
            }
        }
        for &(id, shard, is_merged) in &removable {
            if step.rows == Rows::Dropped && !is_merged {
                self.branch.state.targets.remove(id);
                self.work(id).drops = true;
            } else {
                self.work(id).clears.push(shard.clone().filter(|_| is_merged));
                self.branch.state.targets.update(id, |entry| _ = entry.leftovers.remove(source));
            }
        }
        let has_others = matches!(step.rows, Rows::Swapped | Rows::Fewer { adds: true });
        if has_others || matches!(step.rows, Rows::Fewer { .. }) && !removable.is_empty() {
            removable.iter().for_each(|(id, ..)| self.work(id).is_forced = true);
            self.stale.extend(successor);
        }
        Ok(())
    }

    /// Removes the rows of `source` from a target. Where they cannot be told from those of other
    /// sources, all of them are copied again.
    fn clear(&mut self, id: &TableId, shard: Option<Shard>, source: &TableId) {
        let Some(entry) =
            self.branch.state.targets.get(id).filter(|entry| entry.sources.contains(source))
        else {
            return;
        };
        let shard =
            shard.filter(|shard| entry.is_merged && entry.schema.column(&shard.column).is_some());
        let work = self.work(id);
        work.is_forced = true;
        if work.clears.contains(&shard) || work.clears.contains(&None) {
            return;
        }
        work.clears.push(shard.clone());
        if shard.is_none() {
            self.replaced.extend(self.feeders(id).iter().map(|flow| flow.id().clone()));
        }
    }

    fn spread_replacements(&mut self) {
        let mut cleared = BTreeSet::new();
        // Rows without a key cannot be copied over themselves.
        for flow in Vec::from_iter(
            self.stale.iter().filter_map(|id| self.branch.wiring.flows.get(id).cloned()),
        ) {
            let was_keyless = |id: &TableId| {
                self.branch.state.targets.get(id).is_some_and(|entry| entry.schema.key.is_none())
            };
            if flow.output().key.is_none() || flow.targets().any(was_keyless) {
                self.replaced.insert(flow.id().clone());
            }
        }
        while let waiting @ [_, ..] =
            &Vec::from_iter(self.replaced.difference(&cleared).cloned())[..]
        {
            for flow in Vec::from_iter(
                waiting.iter().filter_map(|id| self.branch.wiring.flows.get(id).cloned()),
            ) {
                flow.targets().for_each(|id| self.clear(id, flow.shard(id), flow.id()));
            }
            cleared.extend(waiting.iter().cloned());
        }
    }

    /// Rows that are copied now cannot be checked against those of shards that were copied before.
    fn check_newcomers(&self, target: &Target) -> Result<(), Diagnostic> {
        let (id, state) = (&target.table.id, &self.branch.state);
        let Some(entry) = state.targets.get(id).filter(|_| target.keys_may_collide) else {
            return Ok(());
        };
        let new = target
            .sources
            .iter()
            .find(|source| !state.is_complete(source) && !entry.sources.contains(source));
        match new.filter(|_| target.sources.iter().any(|source| state.is_complete(source))) {
            Some(new) => Err(Diagnostic::new(format!(
                "{new} is new, and its keys could collide with those that {id} has"
            ))
            .help(
                "drop that table to have all its shards copied again; `shard-column` avoids this",
            )),
            None => Ok(()),
        }
    }
}
