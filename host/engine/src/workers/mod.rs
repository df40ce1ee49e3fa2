//! Several workers that share a job's tables in one sink, with no coordinator.
//!
//! Each worker I/N has a checkpoint and a lease of its own, and a job without workers is worker 0/1.
//! A roster lists all that there have been. Workers with another N are rivals: they may have had
//! some of the same tables.
//!
//! A worker takes its lease, enters the roster, fences every rival, and only then trusts what it has
//! read of their checkpoints. Of two rivals that start at once, at least one finds the other in the
//! roster, so that the other is either read or cannot commit.

mod handover;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use millrace_model::{Diagnostic, ErrorKind, StoredCheckpoint, Worker, apply_entries};

use crate::checkpoint::{Checkpoint, about_tables};
use crate::sink::{Purpose, SinkTask};

const ROSTER: &str = "workers";

/// Each worker with its ticket, which is higher the later it has started.
type Roster = BTreeMap<Worker, u64>;

/// What one worker has read of all workers' checkpoints in one sink.
#[derive(Default)]
pub(crate) struct Membership {
    /// As the sink had them when this run was planned.
    stored: BTreeMap<Worker, StoredCheckpoint>,
    /// The entries that turn this worker's stored checkpoint into the one that it inherits.
    handover: Option<StoredCheckpoint>,
    /// These two are the highest of any worker.
    generation: u64,
    sequence: u64,
}

impl Membership {
    /// `alone` is the checkpoint that the job has without workers. Sets [`SinkTask::loaded`], and
    /// what the task's scope knows of rivals.
    pub(crate) async fn read(
        task: &mut SinkTask,
        alone: StoredCheckpoint,
        restart: bool,
    ) -> Result<Self> {
        let me = task.scope.worker;
        if me.count > 1 && !task.scope.capabilities.shares_location {
            let message = format!("the sink `{}` has one writer at a time", task.scope.name());
            return Err(Diagnostic::new(message).help("run the job without `--worker`").into());
        }
        let mut membership =
            Membership { stored: [(Worker::ALONE, alone)].into(), ..Membership::default() };
        let roster = read_roster(task).await?;
        check_turn(task, &roster)?;
        for worker in BTreeSet::from_iter(roster.into_keys().chain([me])) {
            if worker != Worker::ALONE {
                membership.stored.insert(worker, read_checkpoint(task, worker).await?);
            }
        }
        task.loaded = membership.stored[&me].clone();
        if membership.stored.len() > 1 {
            membership.study_rivals(task, restart)?;
        }
        Ok(membership)
    }

    /// Inherits from the rivals if one of them has run since this worker last did.
    fn study_rivals(&mut self, task: &mut SinkTask, restart: bool) -> Result<()> {
        let (me, mut checkpoints) = (task.scope.worker, Vec::new());
        for (worker, stored) in self.stored.iter().filter(|(_, stored)| !stored.is_empty()) {
            let checkpoint =
                if restart { Checkpoint::replacing(stored) } else { Checkpoint::read(stored) }?;
            self.generation = self.generation.max(checkpoint.log.generation);
            self.sequence = self.sequence.max(checkpoint.log.sequence);
            checkpoints.push((*worker, checkpoint));
        }
        let rivals = checkpoints.iter().filter(|(worker, _)| worker.count != me.count);
        task.scope.rival_generation = rivals.clone().map(|(_, rival)| rival.log.generation).max();
        task.scope.rival_positions =
            rivals.filter_map(|(worker, rival)| Some((*worker, rival.log.seen.clone()?))).collect();
        let mine = checkpoints.iter().find(|(worker, _)| *worker == me);
        if !restart
            && task.scope.rival_generation > mine.map(|(_, checkpoint)| checkpoint.log.generation)
        {
            let mut inherited = Checkpoint::replacing(&task.loaded)?;
            checkpoints
                .iter()
                .for_each(|(_, earlier)| inherited.log.clock.inherit(&earlier.log.clock));
            handover::inherit(&task.scope, checkpoints, &mut inherited);
            self.begin_generation(&mut inherited);
            let entries = inherited.take_changes()?;
            apply_entries(&mut task.loaded, &entries);
            self.handover = Some(entries);
        }
        Ok(())
    }

    /// The checkpoints of all workers that there have been, as they were read.
    pub(crate) fn stored(&self) -> impl Iterator<Item = &StoredCheckpoint> {
        self.stored.values()
    }

    pub(crate) fn has_workers(&self) -> bool {
        self.stored.len() > 1
    }

    /// Puts a checkpoint that starts anew after those of all workers that have gone before.
    pub(crate) fn begin_generation(&self, checkpoint: &mut Checkpoint) {
        if self.stored.len() > 1 {
            (checkpoint.log.generation, checkpoint.log.sequence) =
                (self.generation + 1, self.sequence);
        }
    }

    /// Only a run takes tables over from other workers; a repair does not.
    pub(crate) fn check_purpose(&self, purpose: Purpose) -> Result<(), Diagnostic> {
        if self.handover.is_none() || purpose == Purpose::Run {
            return Ok(());
        }
        Err(Diagnostic::new("the job's tables are with several workers")
            .help("stop them, and run the job once without `--worker` first")
            .with_kind(ErrorKind::Leased))
    }

    /// Enters the roster, fences the rivals, and commits what it inherits. The task holds its lease.
    pub(crate) async fn join(&mut self, task: &mut SinkTask) -> Result<()> {
        let (me, metrics, mut roster) =
            (task.scope.worker, task.scope.job.metrics.clone(), read_roster(task).await?);
        if !metrics.has_joined(task.scope.index) && (me.count > 1 || !roster.is_empty()) {
            let ticket = roster.values().max().map_or(1, |last| last + 1);
            let entry = [(me.to_string(), ticket.to_string())].into();
            task.client.post(&task.scope.companion_name(ROSTER), &entry).await?;
            roster = read_roster(task).await?;
        }
        metrics.join(task.scope.index);
        check_turn(task, &roster)?;
        let mut has_rival_moved_on = false;
        for worker in BTreeSet::from_iter(roster.into_keys().chain([Worker::ALONE])) {
            if worker.count != me.count {
                task.client.fence(&task.scope.checkpoint_name(worker)).await?;
                has_rival_moved_on |= self.has_moved_on(task, worker).await?;
            }
        }
        ensure!(
            !self.has_moved_on(task, me).await?,
            Diagnostic::new("another run has just moved the job on").retryable()
        );
        let stale = Diagnostic::new("other workers have moved on while the job was planned");
        ensure!(!has_rival_moved_on, stale.with_kind(ErrorKind::StalePlan));
        if let Some(entries) = self.handover.take() {
            task.client.session()?.commit(&entries).await?;
            tracing::info!("has taken its tables over from earlier workers, as worker {me}");
        }
        self.stored.clear();
        Ok(())
    }

    async fn has_moved_on(&self, task: &mut SinkTask, worker: Worker) -> Result<bool> {
        let now = read_checkpoint(task, worker).await?;
        Ok(self.stored.get(&worker).map_or(!now.is_empty(), |before| *before != now))
    }

    /// Whether a worker, also one that has started since, has changed a table since the checkpoints
    /// were read. A plan may then have found that table other than its entry says.
    pub(crate) async fn have_workers_altered(&self, task: &mut SinkTask) -> Result<bool> {
        if !task.scope.has_checkpoint() {
            return Ok(false);
        }
        let (roster, nothing) = (read_roster(task).await?, StoredCheckpoint::new());
        for worker in BTreeSet::from_iter(roster.keys().chain(self.stored.keys())) {
            let before = self.stored.get(worker).unwrap_or(&nothing);
            if !about_tables(before).eq(about_tables(&read_checkpoint(task, *worker).await?)) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

async fn read_checkpoint(task: &mut SinkTask, worker: Worker) -> Result<StoredCheckpoint> {
    task.client.read_checkpoint(&task.scope.checkpoint_name(worker)).await
}

async fn read_roster(task: &mut SinkTask) -> Result<Roster> {
    let name = task.scope.companion_name(ROSTER);
    let entries = task.client.read_checkpoint(&name).await?;
    let parsed =
        entries.iter().map(|(worker, ticket)| worker.parse().ok().zip(ticket.parse().ok()));
    parsed.collect::<Option<_>>().with_context(|| {
        Diagnostic::new(format!("the list of the job's workers, `{name}`, is damaged"))
            .help("give the job another `pipeline.name` to start over")
    })
}

/// A process that starts again after a fault must not take back what a later rival has taken over.
fn check_turn(task: &SinkTask, roster: &Roster) -> Result<(), Diagnostic> {
    let me = task.scope.worker;
    let turn = |worker: &Worker| (roster.get(worker), worker.count);
    let later = roster.keys().find(|other| other.count != me.count && turn(other) > turn(&me));
    match later.filter(|_| task.scope.job.metrics.has_joined(task.scope.index)) {
        Some(later) => Err(Diagnostic::taken_over().help(format!(
            "the job's number of workers is {} now; start this one with that N, or not at all",
            later.count
        ))),
        None => Ok(()),
    }
}
