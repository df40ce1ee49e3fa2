//! Works out what a change of sources means for the rows that their targets hold.
//!
//! Where the old rows cannot be made right inside the sink, their source is backfilled again. If
//! they keep their keys, the source is *stale* and the backfill overwrites them. Otherwise it is
//! *replaced*, and they are void.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use millrace_model::{Diagnostic, Origin, TableId};
use millrace_plan::{Branch, Flow, Target, Trace, merge, trace};

use super::migration::{Migration, Planner, SourceChange};
use super::steps::TargetWork;
use crate::checkpoint::Checkpoint;
use crate::operators::Flows;
use crate::sink::{Ownership, Scope};

/// A migration while it is being worked out.
pub(super) struct Draft<'a> {
    pub(super) scope: &'a Scope,
    pub(super) ownership: &'a Ownership,
    pub(super) checkpoint: &'a mut Checkpoint,
    pub(super) flows: &'a Flows,
    /// Every target with the flows that feed it.
    feeders: BTreeMap<TableId, Vec<Arc<Flow>>>,
    /// The targets that are concerned.
    pub(super) work: BTreeMap<TableId, TargetWork>,
    /// For each source that goes on with old rows: its old flow, and for each branch of that, how the
    /// new columns relate to its own. `None` for a branch that is gone.
    traces: BTreeMap<TableId, (Arc<Flow>, Vec<Option<Trace>>)>,
    /// The sources that have written nothing yet.
    arrivals: BTreeSet<TableId>,
    pub(super) stale: BTreeSet<TableId>,
    pub(super) replaced: BTreeSet<TableId>,
    pub(super) warnings: Vec<String>,
    /// The targets may hold changes that the job has yet to read.
    pub(super) replays: bool,
}

/// Plans the targets of `changes` again, and `others` too. Brings the flows and the checkpoint up to
/// after the migration.
pub(crate) fn plan_targets(
    planner: Planner,
    changes: Vec<SourceChange>,
    others: BTreeSet<TableId>,
) -> Result<Migration> {
    let Planner { scope, ownership, checkpoint, flows } = planner;
    changes.iter().for_each(|change| drop(flows.remove(&change.source)));
    flows.extend(
        changes
            .iter()
            .flat_map(|change| &change.after)
            .map(|flow| (flow.id().clone(), flow.clone())),
    );
    let mut feeders = BTreeMap::<_, Vec<_>>::new();
    for flow in flows.values() {
        for id in BTreeSet::from_iter(flow.targets()) {
            feeders.entry(id.clone()).or_default().push(flow.clone());
        }
    }
    let work = others.into_iter().map(|id| (id, TargetWork::default())).collect();
    let (traces, arrivals, stale, replaced, warnings) = Default::default();
    let replays = checkpoint.replays();
    let mut draft = Draft {
        scope,
        ownership,
        checkpoint,
        flows,
        feeders,
        work,
        traces,
        arrivals,
        stale,
        replaced,
        warnings,
        replays,
    };
    changes.iter().try_for_each(|change| draft.follow_columns(change))?;
    draft.note_merges();
    changes.iter().try_for_each(|change| draft.follow_rows(change))?;

    let mut planned = BTreeMap::new();
    for id in Vec::from_iter(draft.work.keys().cloned()) {
        if let Some(target) = draft.merge(&id)? {
            draft.assess(&target)?;
            planned.insert(id, target);
        }
    }
    draft.spread_replacements();
    for id in draft.stale.union(&draft.replaced) {
        draft.checkpoint.tables.update(id, |entry| entry.phase.restart_backfill());
    }
    let mut targets = Vec::new();
    for (id, work) in std::mem::take(&mut draft.work) {
        let target =
            planned.remove(&id).map_or_else(|| draft.merge(&id), |target| Ok(Some(target)))?;
        target.iter().try_for_each(|target| draft.check_newcomers(target))?;
        targets.push(draft.conclude(id, work, target)?);
    }
    Ok(Migration { sources: changes, targets, warnings: draft.warnings })
}

impl Draft<'_> {
    pub(super) fn work(&mut self, id: &TableId) -> &mut TargetWork {
        self.work.entry(id.clone()).or_default()
    }

    pub(super) fn feeders(&self, id: &TableId) -> Vec<Arc<Flow>> {
        self.feeders.get(id).cloned().unwrap_or_default()
    }

    /// What the branch was before the change, and how its columns relate to those.
    pub(super) fn trace_of(&self, branch: &Branch) -> Option<(&Branch, &Trace)> {
        let (before, traces) = self.traces.get(branch.id())?;
        let mut traced = before.branches.iter().zip(traces);
        let (old, trace) = traced.find(|(old, _)| old.stepped_route == branch.stepped_route)?;
        Some((old, trace.as_ref()?))
    }

    /// Whether the flow's targets may hold rows of it.
    pub(super) fn has_written(&self, flow: &Flow) -> bool {
        !self.arrivals.contains(flow.id()) && self.checkpoint.tracked(flow.id()).is_some()
    }

    fn merge(&mut self, id: &TableId) -> Result<Option<Target>, Diagnostic> {
        let flows = self.feeders.get(id).map(|flows| Vec::from_iter(flows.iter().map(Arc::as_ref)));
        flows.map(|flows| merge(id.clone(), &flows, &mut self.warnings)).transpose()
    }

    /// Relates a source's new columns to its old ones, and moves the entries of renamed targets.
    fn follow_columns(&mut self, change: &SourceChange) -> Result<(), Diagnostic> {
        let arrivals = change.after.iter().flat_map(|flow| flow.targets());
        change.shards.iter().map(|(id, _)| id).chain(arrivals).for_each(|id| _ = self.work(id));
        let Some(after) = &change.after else { return Ok(()) };
        let Some(before) = &change.before else {
            self.arrivals.insert(after.id().clone());
            return Ok(());
        };
        let unaltered = || (0..after.source.table.schema.columns.len()).map(Origin::Kept).collect();
        let origins = change.origins.clone().unwrap_or_else(unaltered);
        let traced = |old| after.counterpart(old).map(|new| trace(old, new, &origins)).transpose();
        let traces = before.branches.iter().map(traced).collect::<Result<Vec<_>, _>>()?;
        let regroups = before.branches.len() != after.branches.len()
            || traces.iter().any(|trace| trace.as_ref().is_none_or(|trace| trace.regroups));
        self.replaced.extend(regroups.then(|| after.id().clone()));
        self.stale.extend(change.is_stale.then(|| after.id().clone()));
        self.traces.insert(after.id().clone(), (before.clone(), traces));
        if before.id() == after.id() {
            return Ok(());
        }
        for (from, to) in before.targets().zip(after.targets()) {
            if let Some(mut entry) = self.checkpoint.targets.remove(from) {
                for names in [&mut entry.sources, &mut entry.leftovers, &mut entry.outdated] {
                    let renamed = names.take(before.id()).map(|_| after.id().clone());
                    names.extend(renamed);
                }
                self.checkpoint.targets.insert(to.clone(), entry);
            }
            self.work(to).renamed_from = (from != to).then(|| from.clone());
        }
        Ok(())
    }

    /// A target stays merged for good, since it may keep rows and columns of shards that are gone.
    fn note_merges(&mut self) {
        for id in self.work.keys() {
            let is_shared = self.ownership.is_shared(self.scope, id);
            let (flows, targets) = (self.feeders(id), &mut self.checkpoint.targets);
            let has_other_source = |names: &BTreeSet<TableId>| {
                flows.iter().any(|flow| names.iter().any(|name| name != flow.id()))
            };
            if targets.get(id).is_some_and(|entry| {
                !entry.is_merged
                    && (flows.len() > 1 || is_shared || has_other_source(&entry.leftovers))
            }) {
                targets.update(id, |entry| entry.is_merged = true);
            }
        }
    }

    /// Rows that are copied now cannot be checked against those of shards that were copied before.
    fn check_newcomers(&self, target: &Target) -> Result<(), Diagnostic> {
        let (id, checkpoint) = (&target.table.id, &*self.checkpoint);
        let Some(entry) = checkpoint.targets.get(id).filter(|_| target.keys_may_collide) else {
            return Ok(());
        };
        let new = target
            .sources
            .iter()
            .find(|source| !checkpoint.is_backfilled(source) && !entry.sources.contains(source));
        match new.filter(|_| target.sources.iter().any(|source| checkpoint.is_backfilled(source))) {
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
