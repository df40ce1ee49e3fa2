//! What goes into a decision about schemas, and what comes out.

use std::collections::BTreeSet;
use std::sync::Arc;

use millrace_model::{Alteration, Origin, Schema, Shard, TableId};
use millrace_plan::{Flow, Target};

use crate::checkpoint::{Checkpoint, TableEntry, TargetEntry};
use crate::operators::Flows;
use crate::sink::{Ownership, Scope, SinkTask};

/// All that a decision reads and changes: a sink task without its connection.
pub(crate) struct Planner<'a> {
    pub(super) scope: &'a Scope,
    pub(super) ownership: &'a Ownership,
    pub(super) checkpoint: &'a mut Checkpoint,
    pub(super) flows: &'a mut Flows,
}

impl<'a> Planner<'a> {
    pub(crate) fn of(task: &'a mut SinkTask) -> Self {
        let SinkTask { scope, ownership, checkpoint, dataflow, .. } = task;
        Planner { scope, ownership, checkpoint, flows: &mut dataflow.flows }
    }
}

/// What has become of one source table.
pub(crate) struct SourceChange {
    /// The table whose rows the targets hold.
    pub(crate) source: TableId,
    /// Those targets, each with what tells its rows there from others.
    pub(crate) shards: Vec<(TableId, Option<Shard>)>,
    /// Its old flow, if `after` goes on with its rows.
    pub(crate) before: Option<Arc<Flow>>,
    pub(crate) after: Option<Arc<Flow>>,
    /// Where each of its columns comes from, if it has been altered.
    pub(crate) origins: Option<Vec<Origin>>,
    pub(crate) rows: Rows,
    /// Whatever else holds, its rows must be backfilled over the old ones.
    pub(crate) is_stale: bool,
    /// How the table has come about, if that was after the job began.
    pub(crate) creation: Option<Creation>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Creation {
    /// By CREATE TABLE, or by renaming a table that the job does not follow.
    Defined,
    /// By CREATE TABLE ... SELECT.
    FromQuery,
}

/// What has become of a source table's rows, without row events.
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
    /// A user wants them backfilled. Rows that are gone are removed where they are surely the job's.
    Requested,
}

impl SourceChange {
    /// The table feeds its targets no longer.
    pub(crate) fn leaving(id: &TableId, entry: &TableEntry, rows: Rows) -> Self {
        SourceChange {
            source: id.clone(),
            shards: entry.shards(id),
            before: None,
            after: None,
            origins: None,
            rows,
            is_stale: false,
            creation: None,
        }
    }

    /// The table begins to feed the flow's targets.
    pub(crate) fn arriving(flow: Arc<Flow>, rows: Rows) -> Self {
        let shards = flow.targets().map(|id| (id.clone(), flow.shard(id))).collect();
        let nothing = SourceChange::leaving(flow.id(), &TableEntry::default(), rows);
        SourceChange { shards, after: Some(flow), ..nothing }
    }

    /// The table goes on with the same flow.
    pub(crate) fn staying(flow: Arc<Flow>, rows: Rows) -> Self {
        SourceChange { before: Some(flow.clone()), ..SourceChange::arriving(flow, rows) }
    }
}

#[derive(Default)]
pub(crate) struct Migration {
    pub(crate) sources: Vec<SourceChange>,
    pub(crate) targets: Vec<TargetMigration>,
    pub(crate) warnings: Vec<String>,
}

/// What one target needs before it can take rows.
#[derive(Default)]
pub(crate) struct TargetMigration {
    pub(crate) id: TableId,
    /// `None` if no source feeds it any more.
    pub(crate) target: Option<Target>,
    pub(crate) steps: Vec<Alteration>,
    /// What the user has asked for, by a save mode or a purge. It comes first, and is never archived.
    pub(crate) save_mode_steps: Vec<Alteration>,
    /// The target that its first step renames to this one.
    pub(crate) renamed_from: Option<TableId>,
    /// The tables that had written to it, if the steps remove rows. They may feed it no longer.
    pub(crate) cleared_sources: BTreeSet<TableId>,
    /// Its entry from before the steps.
    pub(crate) before: Option<TargetEntry>,
    /// The job has not written to this table before.
    pub(crate) is_new: bool,
    /// The job cannot go on without the steps, not even under `try_evolve`.
    pub(crate) is_forced: bool,
    /// It may hold changes that the job has yet to read.
    pub(crate) replays: bool,
    /// The steps leave it wider than planned, and it is tightened once its rows are complete.
    pub(crate) is_loose: bool,
    /// It has none of the job's rows, and none of its sources has a position in the log yet.
    pub(crate) is_unwritten: bool,
}

impl TargetMigration {
    pub(super) fn all_steps(&self) -> impl Iterator<Item = &Alteration> {
        self.save_mode_steps.iter().chain(&self.steps)
    }
}

impl Creation {
    /// Of a table whose statement has not been read.
    pub(crate) fn of(schema: &Schema) -> Self {
        match schema.identity.as_ref().is_some_and(|identity| identity.may_be_from_query) {
            true => Creation::FromQuery,
            false => Creation::Defined,
        }
    }
}
