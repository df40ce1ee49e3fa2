//! Which tables one sink gets from this run, and the rules for them. It is fixed once the job is planned.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use millrace_model::{
    Capabilities, Delivery, Diagnostic, Position, SourceTable, Table, TableId, Worker,
};
use millrace_plan::{
    Behavior, Branch, Flow, Pipeline, Policy, SinkRule, Startup, TableSettings, Target,
};
use xxhash_rust::xxh3::xxh3_64;

use super::cutover_mark::CutoverStage;
use crate::checkpoint::Checkpoint;
use crate::runtime::JobContext;

/// What a job is planned for.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Purpose {
    #[default]
    Run,
    /// The targets are taken as they are, and no save mode applies.
    Inspect,
    /// As `Inspect`, and a table's components may have changed.
    Retry,
    /// The targets are taken as a first run would create them.
    Preview,
}

pub(crate) struct Scope {
    pub(crate) job: Arc<JobContext>,
    /// An index into the pipeline's sinks.
    pub(crate) index: usize,
    pub(crate) capabilities: Capabilities,
    pub(crate) purpose: Purpose,
    /// The sink can find the rows that a backfill has not written.
    pub(crate) can_sweep: bool,
    /// How far the sink has been cut over.
    pub(crate) cutover: Option<CutoverStage>,
    /// The run has been told to forget the job's checkpoint.
    pub(crate) restarts: bool,
    /// The name of the checkpoint that the job has without workers. `None` for a `snapshot` job
    /// that is not split, which keeps none.
    pub(crate) checkpoint_stem: Option<String>,
    pub(crate) worker: Worker,
    /// The tables that this run has been told to backfill anew.
    pub(crate) resnapshot: BTreeSet<TableId>,
    /// How far each worker of another group size has followed the DDL of its tables.
    pub(crate) rival_positions: Vec<(Worker, Position)>,
    /// The generation of the latest such worker.
    pub(crate) rival_generation: Option<u64>,
}

impl Scope {
    pub(crate) fn pipeline(&self) -> &Pipeline {
        &self.job.pipeline
    }

    pub(crate) fn rule(&self) -> &SinkRule {
        &self.pipeline().sinks[self.index]
    }

    pub(crate) fn name(&self) -> &str {
        &self.rule().name
    }

    pub(crate) fn policy(&self) -> &Policy {
        &self.rule().policy
    }

    pub(crate) fn settings(&self, target: &Target) -> &TableSettings {
        self.rule().settings(&target.table.id, &target.sources)
    }

    /// Logs each warning once. None may quote a row's value.
    pub(crate) fn warn(&self, warnings: impl IntoIterator<Item = String>) {
        self.job.metrics.warn(warnings);
    }

    pub(crate) fn has_checkpoint(&self) -> bool {
        self.checkpoint_stem.is_some()
    }

    /// The name of a worker's checkpoint, which is that of its lease too.
    pub(crate) fn checkpoint_name(&self, worker: Worker) -> String {
        match worker {
            Worker::ALONE => self.checkpoint_stem.clone().unwrap_or_default(),
            _ => self.companion_name(&format!("{}-of-{}", worker.index, worker.count)),
        }
    }

    /// The name of something that is stored beside the job's checkpoint.
    pub(crate) fn companion_name(&self, suffix: &str) -> String {
        format!("{}@{suffix}", self.checkpoint_stem.as_deref().unwrap_or_default())
    }

    /// The name of the lease and the receipt of one task of a split job.
    pub(crate) fn receipt_name(&self, task: usize) -> String {
        self.companion_name(&format!("task-{task}"))
    }

    pub(crate) fn appends(&self) -> bool {
        self.capabilities.delivery == Delivery::Append
    }

    pub(crate) fn is_change_log(&self) -> bool {
        self.appends() && self.pipeline().startup != Startup::Snapshot
    }

    /// Whether it is a change log that shows nothing of a round before its commit.
    pub(crate) fn hides_uncommitted_rows(&self) -> bool {
        self.is_change_log() && !self.capabilities.delivers_early
    }

    /// Whether the sink gets one snapshot's rows, and can take no change to them.
    pub(crate) fn is_snapshot_only(&self) -> bool {
        self.appends() && !self.is_change_log()
    }

    /// Whether what DDL would destroy goes to the archive first. A change log destroys nothing.
    pub(crate) fn archives_for_ddl(&self) -> bool {
        !self.appends() && self.policy().behavior == Behavior::Preserve
    }

    /// Whether rows that a copy finds gone from the source go to the archive.
    pub(crate) fn archives_swept_rows(&self) -> bool {
        let discards = matches!(self.policy().behavior, Behavior::Evolve | Behavior::TryEvolve);
        !self.appends() && (!discards || self.pipeline().startup == Startup::Snapshot)
    }

    /// Whether this worker copies the table into this sink.
    pub(crate) fn selects(&self, id: &TableId) -> bool {
        self.pipeline().feeds(self.index, id) && self.belongs_to(self.worker, id)
    }

    /// Whether the job copies the table into this sink, but through another worker.
    pub(crate) fn is_siblings(&self, id: &TableId) -> bool {
        self.pipeline().feeds(self.index, id) && !self.selects(id)
    }

    pub(crate) fn belongs_to(&self, worker: Worker, id: &TableId) -> bool {
        worker.count == 1 || self.owner(id, worker.count) == worker
    }

    /// Which of `count` workers gets the table. Tables with the same routes stay together.
    pub(crate) fn owner(&self, id: &TableId, count: u32) -> Worker {
        Worker::owner(xxh3_64(self.pipeline().anchor(self.index, id).as_bytes()), count)
    }

    /// If `id` is a ghost table of an online schema change, the table that it stands for.
    pub(crate) fn ghost_base(&self, checkpoint: &Checkpoint, id: &TableId) -> Option<TableId> {
        self.pipeline().ghost_base(self.index, id, |base| checkpoint.tables.contains(base))
    }

    /// Plans one of the job's tables, as it is with this schema.
    pub(crate) fn derive(&self, table: Table, estimated_rows: u64) -> Result<Arc<Flow>> {
        self.job.metrics.source(&table.id);
        let flow = self.derive_quietly(SourceTable { table, estimated_rows })?;
        self.warn(flow.table_options.iter().map(|(key, _)| {
            format!(
                "`table-options` has `{key}`, which means nothing to the sink `{}`",
                self.name()
            )
        }));
        flow.branches.iter().try_for_each(|branch| self.check_keyless(branch))?;
        Ok(flow)
    }

    /// Unlike [`Scope::derive`], this does not count the table among the job's.
    pub(crate) fn derive_quietly(&self, source: SourceTable) -> Result<Arc<Flow>> {
        millrace_plan::derive(self.pipeline(), self.index, source, &self.job.components)
            .map(Arc::new)
    }

    /// A database finds a row without a key by all its values, so those must be the same each time.
    fn check_keyless(&self, branch: &Branch) -> Result<(), Diagnostic> {
        let (id, output) = (branch.id(), branch.output());
        if output.key.is_some() || !self.has_checkpoint() || self.appends() {
            return Ok(());
        }
        if self.capabilities.delivery == Delivery::AtLeastOnce {
            let message = format!(
                "{id} has no key, without which the sink `{}` cannot take its changes",
                self.name()
            );
            return Err(Diagnostic::new(message)
                .help("name columns that tell its rows apart in `primary-keys`; if it has none, leave it out with \
                    `tables.exclude`, and refresh it with a job that has `scan.startup.mode: snapshot`"));
        }
        let problem = match output.columns.iter().find(|column| branch.varies(&column.name)) {
            Some(column) => format!("`{}` differs between runs", column.name),
            None if branch.keeps_rows() => "its rule keeps rows that the source has deleted".into(),
            None => return Ok(()),
        };
        let message =
            format!("{id} has no key, and {problem}, so a later change could not find its row");
        Err(Diagnostic::new(message).help("give it one with `primary-keys`"))
    }
}
