//! Puts a worker's checkpoint together from those of the workers that have had its tables.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use millrace_model::{Position, TableId, Worker};

use crate::checkpoint::Checkpoint;
use crate::sink::Scope;

type Earlier = (Worker, Checkpoint);

/// Fills `heir`. Each table comes with its own position and schema, from the last worker that has had it.
pub(super) fn inherit(scope: &Scope, mut earlier: Vec<Earlier>, heir: &mut Checkpoint) {
    let me = scope.worker;
    earlier.sort_by_key(|(_, checkpoint)| Reverse(checkpoint.log.generation));
    heir.notes.split = earlier.first().and_then(|(_, checkpoint)| checkpoint.notes.split.clone());
    heir.notes.preserves =
        earlier.first().is_some_and(|(_, checkpoint)| checkpoint.notes.preserves);
    let known_targets =
        BTreeSet::from_iter(earlier.iter().flat_map(|(_, checkpoint)| checkpoint.targets.ids()));
    for (index, (worker, checkpoint)) in earlier.iter().enumerate() {
        let later = &earlier[..index];
        let later_rivals =
            || later.iter().map(|(other, _)| *other).filter(|other| other.count != worker.count);
        // If a later rival has had the name and lacks its table, it has seen that table dropped.
        let is_inherited = |id: &TableId| {
            let base = scope.ghost_base(checkpoint, id);
            let had = |worker: Worker| scope.belongs_to(worker, base.as_ref().unwrap_or(id));
            had(me) && !later_rivals().any(had)
        };
        take_tables(checkpoint, heir, is_inherited);
        let is_superseded = later_rivals().any(|rival| covers(me, later, rival.count));
        if worker.overlaps(me) && !is_superseded {
            // A target that was being created or renamed to has no entry yet, and so no known source.
            let unborn = checkpoint.pending_ddl.iter().filter(|(id, pending)| {
                !known_targets.contains(id) || pending.is_renamed && !heir.targets.contains(id)
            });
            heir.pending_ddl.extend(unborn.map(|(id, pending)| (id.clone(), pending.clone())));
            checkpoint
                .log
                .replay_boundary
                .iter()
                .for_each(|boundary| heir.raise_replay_boundary(boundary));
            heir.log.may_be_ahead |= checkpoint.log.may_be_ahead;
        }
        heir.notes.patterns.extend(checkpoint.notes.patterns.clone());
        heir.notes.dropped_logs.extend(checkpoint.notes.dropped_logs.clone());
        heir.notes.custom_sql.extend(checkpoint.notes.custom_sql.clone());
    }
    if let Some(slowest) = slowest(me, &earlier) {
        heir.log.seen.clone_from(&slowest.log.seen);
        heir.notes.databases.clone_from(&slowest.notes.databases);
    }
    heir.notes.sink = scope.name().into();
}

/// Copies the inherited tables that `heir` lacks, with their targets.
fn take_tables(from: &Checkpoint, heir: &mut Checkpoint, is_inherited: impl Fn(&TableId) -> bool) {
    let mut has_taken_source = BTreeMap::<&TableId, bool>::new();
    for (id, entry) in from.tables.iter() {
        let takes = is_inherited(id) && !heir.tables.contains(id);
        for (target, _) in &entry.targets {
            *has_taken_source.entry(target).or_default() |= takes;
        }
        if takes {
            heir.tables.insert(id.clone(), entry.clone());
            from.position_of(entry)
                .into_iter()
                .for_each(|position| heir.move_table(id, position.clone()));
        }
    }
    for (id, entry) in from.targets.iter() {
        // A target that has outlived its sources goes to the worker that would get them back.
        let takes = has_taken_source
            .get(id)
            .copied()
            .unwrap_or_else(|| is_inherited(entry.sources.first().unwrap_or(id)));
        if takes && !heir.targets.contains(id) {
            heir.targets.insert(id.clone(), entry.clone());
            heir.pending_ddl
                .extend(from.pending_ddl.get(id).map(|pending| (id.clone(), pending.clone())));
        }
    }
}

/// Whether the group of `count` workers has run for every table that `me` could get.
fn covers(me: Worker, earlier: &[Earlier], count: u32) -> bool {
    let mut needed = Worker { count, index: 0 }.group().filter(|worker| worker.overlaps(me));
    needed.all(|needed| {
        earlier
            .iter()
            .any(|(worker, checkpoint)| *worker == needed && checkpoint.log.seen.is_some())
    })
}

/// The checkpoint from whose position the log must be read, so that no new table of `me` is missed.
/// Of the groups that cover `me`, the one that has come furthest decides, by its slowest worker.
fn slowest(me: Worker, earlier: &[Earlier]) -> Option<&Checkpoint> {
    let slowest_of = |count: Option<u32>| {
        let workers = earlier.iter().filter(|(worker, _)| {
            worker.overlaps(me) && count.is_none_or(|count| worker.count == count)
        });
        let mut checkpoints = workers.map(|(_, checkpoint)| checkpoint);
        let seen = Position::earliest(
            checkpoints.clone().filter_map(|checkpoint| checkpoint.log.seen.as_ref()),
        )?;
        checkpoints.find(|checkpoint| checkpoint.log.seen.as_ref() == Some(seen)).zip(Some(seen))
    };
    let counts = BTreeSet::from_iter(earlier.iter().map(|(worker, _)| worker.count));
    let covering = counts.into_iter().filter(|count| covers(me, earlier, *count));
    let furthest = covering
        .filter_map(|count| slowest_of(Some(count)))
        .reduce(|a, b| if a.1.includes(b.1) { a } else { b });
    furthest.or_else(|| slowest_of(None)).map(|(checkpoint, _)| checkpoint)
}
