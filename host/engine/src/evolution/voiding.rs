//! Decides what becomes of target rows that their source no longer gives.
//!
//! Rows that DDL has removed leave the target at once. Rows that are *void* only have to be replaced:
//! they stay until a backfill has overwritten them and swept the rest away, unless the target's key
//! changes or the sink cannot find them.

use std::collections::BTreeSet;

use millrace_model::{Diagnostic, Index, Schema, Shard, TableId, holds};
use millrace_plan::{Change, Target};

use super::migration::{Rows, SourceChange};
use super::steps::TargetWork;
use super::targets::Draft;
use crate::checkpoint::{Checkpoint, TargetEntry};
use crate::operators::Flows;
use crate::sink::{Ownership, Scope};

/// Why a backfill may not remove the rows of `target` that it does not find, in this shard or without
/// one in all of it. Completes "since ...".
pub(crate) fn obstacle_to_removal(
    (scope, ownership, checkpoint): (&Scope, &Ownership, &Checkpoint),
    flows: &Flows,
    target: &TableId,
    shard: Option<&Shard>,
) -> Option<&'static str> {
    let entry = checkpoint.targets.get(target)?;
    let is_meant = |id: &&TableId| shard.is_none_or(|shard| shard.source == id.to_string());
    let is_kept = |id: &TableId| !flows.get(id).is_some_and(|flow| flow.keeps_rows_in(target));
    let is_unread = |id: &TableId| {
        !flows.get(id).is_some_and(|flow| flow.targets().any(|fed| fed == target))
            && checkpoint.tables.contains(id)
            && !checkpoint.is_pending(id)
    };
    if !ownership.owns(scope, checkpoint, target, shard) {
        Some("it may have rows that are not this job's")
    } else if entry.leftovers.iter().filter(is_meant).any(is_kept) {
        Some("the schema change behaviour has kept rows in it")
    } else if entry.sources.iter().filter(is_meant).any(is_unread) {
        Some("it has rows of a table that the job does not read now")
    } else {
        None
    }
}

/// Whether rows of both schemas can be found by the same key.
pub(super) fn has_same_key(held: &Schema, planned: &Schema) -> bool {
    Index::same_key(held.key.as_ref(), planned.key.as_ref())
        && held.key_parts().iter().all(|part| {
            held.column(&part.column).zip(planned.column(&part.column)).is_some_and(|(old, new)| {
                let (converts, old, new) = (old.converts_to(new), &old.data_type, &new.data_type);
                converts && old.encoding() == new.encoding() && (holds(old, new) || holds(new, old))
            })
        })
}

impl Draft<'_> {
    fn obstacle(&self, id: &TableId, shard: Option<&Shard>) -> Option<&'static str> {
        obstacle_to_removal((self.scope, self.ownership, self.checkpoint), self.flows, id, shard)
    }

    /// Decides whether rows that the source has lost without row events leave its targets too.
    pub(super) fn follow_rows(&mut self, change: &SourceChange) -> Result<(), Diagnostic> {
        let (source, successor) =
            (&change.source, change.after.as_ref().map(|flow| flow.id().clone()));
        let (kind, event) = match change.rows {
            Rows::Same => return Ok(()),
            Rows::Replaced => {
                change.shards.iter().for_each(|(id, shard)| self.void(id, shard.clone(), source));
                self.replaced.extend(successor);
                return Ok(());
            }
            Rows::Requested => {
                self.follow_request(change);
                self.stale.extend(successor);
                return Ok(());
            }
            Rows::Dropped => (Change::DropTable, "was dropped or renamed"),
            Rows::Truncated => (Change::TruncateTable, "was truncated"),
            Rows::Fewer { .. } => (Change::TruncateTable, "lost a part of its rows"),
            Rows::Swapped => (Change::TruncateTable, "was swapped"),
        };
        let position = self.checkpoint.log.position.as_ref();
        let at = position.map(|position| format!(" at {position}")).unwrap_or_default();
        let mut needs_backfill = matches!(change.rows, Rows::Swapped | Rows::Fewer { adds: true });
        for (id, shard) in &change.shards {
            let Some(entry) = self.checkpoint.targets.get(id) else { continue };
            let (is_merged, policy, mut skipped) =
                (entry.is_merged, self.scope.policy(), Vec::new());
            let is_told_apart = !is_merged || shard.is_some();
            // Without a shard column, only a backfill of every shard shows which rows are gone.
            let can_find = is_told_apart || policy.mirrors() && self.obstacle(id, None).is_none();
            if change.rows == Rows::Swapped {
                // The tools copy every row, so the old ones may stay where they cannot be removed.
                if is_told_apart && policy.allows(kind) {
                    self.void_own(id, shard.clone(), source);
                }
            } else if !policy.admits(kind, &format!("remove them from {id}"), &mut skipped)?
                || !can_find
            {
                let reason = skipped.pop().unwrap_or_else(|| {
                    format!("without `shard-column` the job cannot find them in {id}")
                });
                self.warnings.push(format!("{source} {event}{at}, and those rows stay: {reason}"));
                self.checkpoint
                    .targets
                    .update(id, |entry| _ = entry.leftovers.insert(source.clone()));
            } else if !is_told_apart || matches!(change.rows, Rows::Fewer { .. }) {
                self.void_own(id, shard.clone(), source);
                needs_backfill = true;
            } else {
                self.remove(id, shard.clone().filter(|_| is_merged), change);
            }
        }
        self.stale.extend(successor.filter(|_| needs_backfill));
        Ok(())
    }

    fn follow_request(&mut self, SourceChange { source, shards, .. }: &SourceChange) {
        for (id, shard) in shards {
            match self.obstacle(id, shard.as_ref()) {
                Some(why) => self
                    .warnings
                    .push(format!("the backfill removes no row from {id}, since {why}")),
                None => self.void(id, shard.clone(), source),
            }
        }
    }

    /// The source has no rows any more.
    fn remove(&mut self, id: &TableId, shard: Option<Shard>, change: &SourceChange) {
        let keeps_history =
            self.checkpoint.targets.get(id).is_some_and(|entry| entry.keeps_history);
        if change.rows == Rows::Dropped && shard.is_none() && !keeps_history {
            let entry = self.checkpoint.targets.remove(id);
            let work = self.work(id);
            (work.drops, work.dropped) = (true, entry);
            return;
        }
        self.work(id).clears.push(shard);
        self.checkpoint.targets.update(id, |entry| {
            entry.leftovers.remove(&change.source);
            entry.mark_current(&change.source);
        });
    }

    /// As [`Draft::void`], where the policy now gives up what it has kept of the source.
    fn void_own(&mut self, id: &TableId, shard: Option<Shard>, source: &TableId) {
        self.checkpoint.targets.update(id, |entry| _ = entry.leftovers.remove(source));
        self.void(id, shard, source);
    }

    /// Voids the rows of `source` in a target. Where they cannot be told from those of other
    /// sources, all of them are copied again.
    fn void(&mut self, id: &TableId, shard: Option<Shard>, source: &TableId) {
        let Some(entry) =
            self.checkpoint.targets.get(id).filter(|entry| entry.sources.contains(source))
        else {
            return;
        };
        let shard =
            shard.filter(|shard| entry.is_merged && entry.schema.column(&shard.column).is_some());
        if shard.is_none() {
            let feeders = self.feeders(id);
            let others = feeders.iter().map(|flow| flow.id()).filter(|other| *other != source);
            self.replaced.extend(others.cloned());
        }
        let work = self.work(id);
        work.is_forced = true;
        work.voided.insert(source.clone(), shard);
    }

    /// Voids the rows of each replaced source. That can replace other sources in turn.
    pub(super) fn spread_replacements(&mut self) {
        let mut voided = BTreeSet::new();
        // Rows without a key cannot be copied over themselves.
        for flow in Vec::from_iter(self.stale.iter().filter_map(|id| self.flows.get(id).cloned())) {
            let was_keyless = |id: &TableId| {
                self.checkpoint.targets.get(id).is_some_and(|entry| entry.schema.key.is_none())
            };
            let is_keyless = flow.branches.iter().any(|branch| branch.output().key.is_none());
            if is_keyless || flow.targets().any(was_keyless) {
                self.replaced.insert(flow.id().clone());
            }
        }
        while let waiting @ [_, ..] =
            &Vec::from_iter(self.replaced.difference(&voided).cloned())[..]
        {
            for flow in Vec::from_iter(waiting.iter().filter_map(|id| self.flows.get(id).cloned()))
            {
                flow.targets().for_each(|id| self.void(id, flow.shard(id), flow.id()));
            }
            voided.extend(waiting.iter().cloned());
        }
    }

    /// Marks the sources of void rows as outdated, or else has those rows removed first.
    pub(super) fn settle_voided(
        &mut self,
        id: &TableId,
        work: &mut TargetWork,
        target: Option<&Target>,
    ) {
        let (voided, feeders) = (std::mem::take(&mut work.voided), self.feeders(id));
        let is_whole = voided.values().any(Option::is_none);
        let can_stay = |entry: &TargetEntry, target: &Target| {
            let is_one_copy = entry.schema.key.is_some() || !is_whole || feeders.len() == 1;
            self.scope.can_sweep
                && is_one_copy
                && entry.shadow.is_none()
                && has_same_key(&entry.schema, &target.table.schema)
        };
        let can_stay = self
            .checkpoint
            .targets
            .get(id)
            .zip(target)
            .is_some_and(|(entry, target)| can_stay(entry, target));
        let feeds = |source: &TableId| feeders.iter().any(|flow| flow.id() == source);
        if is_whole && !work.clears.contains(&None) {
            if !can_stay || self.obstacle(id, None).is_some() {
                return work.clears = vec![None];
            }
            let sources =
                self.checkpoint.targets.get(id).into_iter().flat_map(|entry| &entry.sources);
            let sources =
                sources.filter(|source| feeds(source) || self.checkpoint.is_pending(source));
            let sources = sources.cloned().collect();
            return self.checkpoint.targets.update(id, |entry| {
                entry.sources = sources;
                feeders.iter().for_each(|flow| entry.mark_outdated(flow.id()));
            });
        }
        for (source, shard) in voided {
            if work.clears.contains(&None) || work.clears.contains(&shard) {
                continue;
            }
            if can_stay && feeds(&source) && self.obstacle(id, shard.as_ref()).is_none() {
                self.checkpoint.targets.update(id, |entry| entry.mark_outdated(&source));
            } else {
                work.clears.push(shard);
                self.checkpoint.targets.update(id, |entry| entry.mark_current(&source));
            }
        }
    }
}
