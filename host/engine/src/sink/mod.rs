//! One sink's side of a job. Each sink has its own checkpoint, so one may be ahead of another.
//!
//! Nothing here decides what to write or when; the folders above do.

pub(crate) mod archive;
mod borrowing;
mod client;
pub(crate) mod cutover_mark;
mod deferred;
mod ownership;
mod parallel;
pub(crate) mod recipes;
pub(crate) mod removal;
pub(crate) mod requests;
mod schedule;
mod scope;
mod share;
pub(crate) mod versions;
pub(crate) mod write;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
pub use borrowing::with_checkpoints_in;
pub(crate) use client::SinkClient;
use deferred::DeferredDeletes;
use millrace_model::{Change, LogBatch, Operation, Position, StoredCheckpoint, TableId};
pub(crate) use ownership::{Found, Ownership, WRITERS_LIST};
use schedule::CommitSchedule;
pub use scope::Purpose;
pub(crate) use scope::Scope;
pub(crate) use share::{check_routes, check_siblings};

use crate::checkpoint::{Checkpoint, TableEntry};
use crate::operators::{Dataflow, OperatorChain, PlacedTarget};
use crate::runtime::{Party, SinkMetrics, now};

/// A run whose commit is this late is taken for dead.
const LONGEST_SILENCE: Duration = Duration::from_secs(60);

pub(crate) struct SinkTask {
    /// Which tables the sink gets from this run, and by which rules.
    pub(crate) scope: Scope,
    pub(crate) client: SinkClient,
    /// What the next commit will record.
    pub(crate) checkpoint: Checkpoint,
    /// The checkpoint as the sink held it when the job was planned, with what this worker inherits.
    pub(crate) loaded: StoredCheckpoint,
    pub(crate) dataflow: Dataflow,
    /// The operators of the tables that the log has changed lately. A schema change drops them.
    pub(crate) open_chains: HashMap<TableId, OperatorChain>,
    pub(crate) ownership: Ownership,
    pub(crate) deferred_deletes: DeferredDeletes,
    pub(crate) schedule: CommitSchedule,
    /// The sink has the mark of a cut-over whose tables have been dropped since.
    pub(crate) has_lapsed_cutover: bool,
    /// The run is reading the log, and says so with each commit.
    pub(crate) is_alive: bool,
    /// The targets that have a looser schema than planned until their rows are complete.
    pub(crate) loose_targets: BTreeSet<TableId>,
    /// The targets whose secondary indexes the sink has not been asked for since they were placed.
    pub(crate) unindexed: BTreeSet<TableId>,
    /// Where the log ended when this run found DDL pending. The statement that caused it is before.
    pub(crate) pending_ddl_end: Option<Position>,
    /// The source tables of which this run has written rows that are later than the job's position,
    /// each with how late those can be.
    pub(crate) read_ahead: BTreeMap<TableId, Position>,
    /// If it keeps history: the time of each transaction in the batch that is being applied.
    pub(crate) version_times: Vec<i64>,
}

impl SinkTask {
    pub(crate) fn new(scope: Scope, client: SinkClient) -> Self {
        let rule = scope.rule();
        let (sink, dead_letters) = (rule.name.clone(), rule.dead_letters);
        SinkTask {
            dataflow: Dataflow { sink, dead_letters, ..Dataflow::default() },
            scope,
            client,
            checkpoint: Checkpoint::default(),
            loaded: StoredCheckpoint::new(),
            open_chains: HashMap::new(),
            ownership: Ownership::default(),
            deferred_deletes: DeferredDeletes::default(),
            schedule: CommitSchedule::new(),
            is_alive: false,
            has_lapsed_cutover: false,
            loose_targets: BTreeSet::new(),
            unindexed: BTreeSet::new(),
            pending_ddl_end: None,
            read_ahead: BTreeMap::new(),
            version_times: Vec::new(),
        }
    }

    /// Puts the sink's name on log lines.
    pub(crate) fn span(&self) -> tracing::Span {
        tracing::info_span!("sink", sink = self.scope.name())
    }

    pub(crate) fn party(&self) -> Party {
        Party::Sink(self.scope.name().into())
    }

    pub(crate) fn metrics(&self) -> Arc<SinkMetrics> {
        self.scope.job.metrics.sink(self.scope.name())
    }

    /// When the run that has stored `alive_until` made that commit, in seconds since 1970.
    pub(crate) fn commit_time(&self, alive_until: u64) -> u64 {
        alive_until.saturating_sub((self.commit_interval() + LONGEST_SILENCE).as_secs())
    }

    /// Whether applying one of the table's changes twice would show in a target.
    pub(crate) fn is_once_only(&self, table: &TableEntry) -> bool {
        let mut targets =
            table.targets.iter().filter_map(|(id, _)| self.checkpoint.targets.get(id));
        self.scope.is_change_log()
            || targets.any(|target| target.schema.key.is_none() || target.keeps_history)
    }

    /// Whether the target gets each change in order, and not only their net effect.
    pub(crate) fn takes_each_change(&self, placed: &PlacedTarget) -> bool {
        self.scope.is_change_log() || placed.history.is_some()
    }

    /// Whether the table's chunks must be as of the very position at which they are written. Otherwise
    /// a target would show a row's states out of order.
    pub(crate) fn needs_exact_rounds(&self, source: &TableId) -> bool {
        self.scope.capabilities.delivers_early
            || self.dataflow.targets_of(source).any(|placed| placed.history.is_some())
    }

    /// A change that is not from the log. `position` is the text of the job's.
    pub(crate) fn unlogged_change<'a>(
        &mut self,
        placed: &PlacedTarget,
        operation: Operation,
        position: &'a str,
    ) -> Change<'a> {
        let sequence = if self.scope.is_change_log() { self.checkpoint.next_sequence() } else { 0 };
        let time = placed.history.as_ref().map(|_| self.checkpoint.log.clock.tick());
        Change { operation, position, sequence, time }
    }

    /// The change that the image with this index stands for, in the batch that is being applied.
    pub(crate) fn logged_change<'a>(
        &self,
        placed: &PlacedTarget,
        (batch, image): (&'a LogBatch, u32),
        operation: Operation,
        sequence: u64,
    ) -> Change<'a> {
        let time = match placed.history {
            Some(_) => self.version_times[batch.images[image as usize].transaction as usize],
            None => batch.transaction_of(image).commit_time,
        };
        Change { operation, position: batch.position_of(image), sequence, time: Some(time) }
    }

    /// How long changes wait for their commit, unless their target has its own setting.
    pub(crate) fn commit_interval(&self) -> Duration {
        self.scope.pipeline().commit_interval.unwrap_or(self.scope.capabilities.commit_interval)
    }

    /// Takes the lease of this name. Without one, the run writes beside whichever has the job.
    pub(crate) async fn open(&mut self, lease: Option<&str>) -> Result<()> {
        self.client.open(lease, None, self.checkpoint.start()).await
    }

    /// Opens the connections of `apply-parallelism`, once the checkpoint says that their tables may
    /// get ahead of it.
    pub(crate) async fn begin_parallel_apply(&mut self) -> Result<()> {
        let (connections, rows) =
            (self.scope.rule().apply_parallelism(), self.scope.capabilities.parallel_rows);
        let Some((connections, fewest_rows)) = connections.zip(rows) else { return Ok(()) };
        self.checkpoint.log.may_be_ahead = true;
        self.commit().await?;
        self.client.write_in_parallel(connections, fewest_rows).await
    }

    /// Comes at the end of a source transaction, and before a target's rows are looked up.
    pub(crate) async fn apply_deferred_deletes(&mut self) -> Result<()> {
        let (deletes, metrics) =
            (std::mem::take(&mut self.deferred_deletes), &self.scope.job.metrics);
        deletes.apply(self.client.writer()?, self.dataflow.dead_letters, metrics).await
    }

    /// Makes all that has been written durable, together with the checkpoint.
    pub(crate) async fn commit(&mut self) -> Result<()> {
        let next_commit = self.commit_interval() + LONGEST_SILENCE;
        self.checkpoint.log.alive_until = self.is_alive.then(|| now() + next_commit.as_secs());
        let is_parallel = self.scope.rule().apply_parallelism().is_some();
        if is_parallel != self.checkpoint.log.is_ahead_only_in_parallel
            && !self.checkpoint.replays()
        {
            self.checkpoint.log.is_ahead_only_in_parallel = is_parallel;
        }
        let entries = match self.scope.has_checkpoint() {
            true => self.checkpoint.take_changes()?,
            false => StoredCheckpoint::new(),
        };
        self.commit_entries(&entries).await?;
        let job = &self.scope.job;
        job.rejected_keys.settle(
            &job.dead_letters,
            self.scope.name(),
            !self.is_alive || !self.scope.has_checkpoint(),
        )
    }

    /// As [`SinkTask::commit`], with other entries in place of the checkpoint's.
    pub(crate) async fn commit_entries(&mut self, entries: &StoredCheckpoint) -> Result<()> {
        self.scope.job.dead_letters.sync()?;
        let (job, party, started) = (self.scope.job.clone(), self.party(), Instant::now());
        job.metrics
            .waits
            .on(party, self.client.flush_and_commit(entries, self.checkpoint.start()))
            .await?;
        self.metrics().note_commit(started.elapsed());
        self.schedule = CommitSchedule::new();
        self.scope.job.metrics.beat();
        Ok(())
    }
}
