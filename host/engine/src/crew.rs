//! Several workers that share a job's tables in one sink.
//!
//! Each worker I/N has progress of its own, and a job without workers is worker 0/1. A roster lists
//! all that there have been. A worker claims its own progress, enters the roster, fences every
//! worker of another N, and only then trusts what it has read of theirs. Of two that start at once,
//! at least one finds the other in the roster, so that one is either read or cannot commit.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use millrace_model::{Cause, Diagnostic, Entries, Position, TableId, Worker, apply_entries};
use xxhash_rust::xxh3::xxh3_64;

use crate::branch::Branch;
use crate::state::{Standing, State};
use crate::{Overtaken, Purpose};

/// How long workers that start together may get in each other's way.
const CONTENTION: Duration = Duration::from_secs(8);

/// Each worker with its ticket, which is higher the later it has started.
type Roster = BTreeMap<Worker, u64>;

#[derive(Default)]
pub(crate) struct Crew {
    pub(crate) worker: Worker,
    /// The name of the progress of a job without workers.
    job: String,
    /// Each worker's progress, as the sink had it when this run was planned.
    stored: BTreeMap<Worker, Entries>,
    /// What makes this worker's stored progress that which it inherits.
    handover: Option<Entries>,
    /// The highest of any worker.
    generation: u64,
    sequence: u64,
    /// How far workers of other numbers have followed the DDL of their shares.
    horizons: Vec<(Worker, Position)>,
    /// The generation of the latest worker of another number.
    rivals: Option<u64>,
}

impl Crew {
    pub(crate) fn new(worker: Worker) -> Self {
        Crew { worker, ..Crew::default() }
    }

    /// Puts a worker that starts anew after all that have gone before.
    pub(crate) fn lead(&self, state: &mut State, is_new: bool) {
        if is_new && self.stored.len() > 1 {
            (state.job.generation, state.job.sequence) = (self.generation + 1, self.sequence);
        }
    }

    pub(crate) fn job(&self) -> &str {
        &self.job
    }

    fn home(&self, worker: Worker) -> String {
        match worker {
            Worker::ALONE => self.job.clone(),
            _ => format!("{}@{}-of-{}", self.job, worker.index, worker.count),
        }
    }

    fn roster(&self) -> String {
        format!("{}@workers", self.job)
    }
}

impl Branch {
    pub(crate) fn is_share_of(&self, worker: Worker, id: &TableId) -> bool {
        worker.count == 1 || Worker::owner(self.anchor(id), worker.count) == worker
    }

    fn anchor(&self, id: &TableId) -> u64 {
        xxh3_64(self.shared.pipeline.anchor(self.index, id).as_bytes())
    }

    /// Whether the job copies the table, but through another worker.
    pub(crate) fn is_anothers(&self, id: &TableId) -> bool {
        self.shared.pipeline.feeds(self.index, id) && !self.selects(id)
    }

    /// How far DDL has been followed for a name that has no position of its own.
    pub(crate) fn seen(&self, id: &TableId) -> Option<&Position> {
        let (own, base) = (self.state.job.seen.as_ref()?, self.ghost_base(id));
        let horizons = self.crew.horizons.iter().filter(|(worker, position)| {
            !own.includes(position) && self.is_share_of(*worker, base.as_ref().unwrap_or(id))
        });
        Some(horizons.fold(own, |own, (_, other)| if own.includes(other) { own } else { other }))
    }

    /// Turns `job` and `found` from those of a job without workers into this worker's.
    pub(crate) async fn read_crew(&mut self, restart: bool) -> Result<()> {
        let (me, abilities) = (self.crew.worker, self.sink.abilities());
        if me.count > 1 && !abilities.shares_location {
            let message = format!("the sink `{}` has one writer at a time", self.name());
            return Err(Diagnostic::new(message).help("run the job without `--worker`").into());
        }
        self.crew.job = self.job.clone().unwrap_or_default();
        self.crew.stored.insert(Worker::ALONE, std::mem::take(&mut self.found));
        let roster = self.read_roster().await?;
        self.check_turn(&roster)?;
        let workers = BTreeSet::from_iter(roster.into_keys().chain([me]));
        for worker in workers.into_iter().filter(|worker| *worker != Worker::ALONE) {
            let entries = self.sink.progress(&self.crew.home(worker)).await?;
            self.crew.stored.insert(worker, entries);
        }
        (self.job, self.found) = (Some(self.crew.home(me)), self.crew.stored[&me].clone());
        if self.crew.stored.len() == 1 {
            return Ok(());
        }
        let mut homes = Vec::new();
        for (worker, entries) in self.crew.stored.iter().filter(|(_, own)| !own.is_empty()) {
            let state = if restart { State::replacing(entries) } else { State::read(entries) }?;
            self.crew.generation = self.crew.generation.max(state.job.generation);
            self.crew.sequence = self.crew.sequence.max(state.job.sequence);
            homes.push((*worker, state));
        }
        let rivals = homes.iter().filter(|(worker, _)| worker.count != me.count);
        self.crew.rivals = rivals.clone().map(|(_, state)| state.job.generation).max();
        self.crew.horizons =
            rivals.filter_map(|(worker, state)| Some((*worker, state.job.seen.clone()?))).collect();
        let own = homes.iter().find(|(worker, _)| *worker == me);
        if !restart && self.crew.rivals > own.map(|(_, state)| state.job.generation) {
            let mut state = self.inherit(homes)?;
            self.crew.lead(&mut state, true);
            let changes = state.changes()?;
            apply_entries(&mut self.found, &changes);
            self.crew.handover = Some(changes);
        }
        Ok(())
    }

    async fn read_roster(&mut self) -> Result<Roster> {
        let name = self.crew.roster();
        let entries = self.sink.progress(&name).await?;
        let parsed =
            entries.iter().map(|(worker, ticket)| worker.parse().ok().zip(ticket.parse().ok()));
        parsed.collect::<Option<_>>().with_context(|| {
            Diagnostic::new(format!("the list of the job's workers, `{name}`, is damaged"))
                .help("give the job another `pipeline.name` to start over")
        })
    }

    /// A run that starts again after a fault must not take back what a later one has taken over.
    fn check_turn(&self, roster: &Roster) -> Result<(), Diagnostic> {
        let me = self.crew.worker;
        let turn = |worker: &Worker| (roster.get(worker), worker.count);
        let later = roster.keys().find(|other| other.count != me.count && turn(other) > turn(&me));
        match later.filter(|_| self.shared.progress.has_joined(self.index)) {
            Some(later) => Err(Diagnostic::taken_over().help(format!(
                "the job's number of workers is {} now; start this one with that N, or not at all",
                later.count
            ))),
            None => Ok(()),
        }
    }

    /// Only a run takes tables over.
    pub(crate) fn check_inheritance(&self) -> Result<(), Diagnostic> {
        match self.crew.handover.is_some() && self.purpose != Purpose::Run {
            true => Err(Diagnostic::new("the job's tables are with several workers")
                .help("stop them, and run the job once without `--worker` first")
                .because(Cause::Claimed)),
            false => Ok(()),
        }
    }

    /// Follows the claim of the worker's own progress.
    pub(crate) async fn join_crew(&mut self) -> Result<()> {
        let (me, mut roster) = (self.crew.worker, self.read_roster().await?);
        if !self.shared.progress.has_joined(self.index) && (me.count > 1 || !roster.is_empty()) {
            let ticket = roster.values().max().map_or(1, |last| last + 1);
            let (name, entry) = (self.crew.roster(), [(me.to_string(), ticket.to_string())].into());
            let started = Instant::now();
            while let Err(error) = self.sink.post(&name, &entry).await {
                give_way(error, started).await?;
            }
            roster = self.read_roster().await?;
        }
        self.shared.progress.join(self.index);
        self.check_turn(&roster)?;
        let workers = BTreeSet::from_iter(roster.into_keys().chain([Worker::ALONE]));
        let mut is_overtaken = false;
        for rival in workers.into_iter().filter(|worker| worker.count != me.count) {
            self.fence(&self.crew.home(rival)).await?;
            is_overtaken |= self.has_moved_on(rival).await?;
        }
        ensure!(!self.has_moved_on(me).await?, "another run has just moved the job on");
        ensure!(!is_overtaken, Overtaken);
        if let Some(changes) = self.crew.handover.take() {
            self.load()?.commit(&changes).await?;
            log::info!("has taken its tables over from earlier workers, as worker {me}");
        }
        self.crew.stored.clear();
        Ok(())
    }

    pub(crate) async fn fence(&mut self, job: &str) -> Result<()> {
        let started = Instant::now();
        while let Err(error) = self.sink.fence(job).await {
            give_way(error, started).await?;
        }
        Ok(())
    }

    /// Whether a worker, also one that has started since, has changed a table since the progress
    /// was read. A plan may then have found that table other than its entry says.
    pub(crate) async fn have_workers_altered(&mut self) -> Result<bool> {
        if self.job.is_none() {
            return Ok(false);
        }
        let (roster, nothing) = (self.read_roster().await?, Entries::new());
        for worker in BTreeSet::from_iter(roster.keys().chain(self.crew.stored.keys())) {
            let before = self.crew.stored.get(worker).unwrap_or(&nothing);
            let now = self.sink.progress(&self.crew.home(*worker)).await?;
            if !State::about_tables(before).eq(State::about_tables(&now)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn has_moved_on(&mut self, worker: Worker) -> Result<bool> {
        let now = self.sink.progress(&self.crew.home(worker)).await?;
        Ok(self.crew.stored.get(&worker).map_or(!now.is_empty(), |before| *before != now))
    }

    /// Refuses routes under which a table would change workers, or two workers share a target.
    pub(crate) fn check_shares(&self, selected: &[TableId]) -> Result<(), Diagnostic> {
        let (me, pipeline) = (self.crew.worker, &self.shared.pipeline);
        if me.count == 1 {
            return Ok(());
        }
        let mut followed = self.state.tables.iter().filter(|(_, own)| own.position.is_some());
        if let Some((id, _)) = followed.find(|(id, _)| self.is_anothers(id)) {
            return Err(Diagnostic::new(format!("the new routes give {id} to another worker"))
                .help("run the job once with another number of workers, or without `--worker`"));
        }
        let mut owners = BTreeMap::new();
        for id in selected.iter().filter(|id| pipeline.feeds(self.index, id)) {
            let owner = Worker::owner(self.anchor(id), me.count);
            for target in pipeline.named_targets(self.index, id) {
                if *owners.entry(target.clone()).or_insert(owner) != owner {
                    return Err(shared(&target));
                }
            }
        }
        Ok(())
    }

    /// Fails if another of the present workers writes one of `targets`, as a router or a table that
    /// was created since may have it.
    pub(crate) async fn check_siblings(&mut self, targets: BTreeSet<TableId>) -> Result<()> {
        if targets.is_empty() || !self.shared.pipeline.has_routes() {
            return Ok(());
        }
        let me = self.crew.worker;
        for sibling in me.crew().filter(|sibling| *sibling != me) {
            let state = State::read(&self.sink.progress(&self.crew.home(sibling)).await?)?;
            let is_present = Some(state.job.generation) > self.crew.rivals;
            let tables = state
                .tables
                .iter()
                .filter(|(_, own)| is_present && own.standing != Standing::Parked);
            if let Some((id, _)) =
                tables.flat_map(|(_, own)| &own.targets).find(|(id, _)| targets.contains(id))
            {
                return Err(shared(id).into());
            }
        }
        Ok(())
    }
}

fn shared(target: &TableId) -> Diagnostic {
    Diagnostic::new(format!("the sources of {target} are with different workers"))
        .help("give those tables the same routes or a job of their own, or run without `--worker`")
}

/// Waits a moment after another process has come between, or else gives the error back.
async fn give_way(error: anyhow::Error, started: Instant) -> Result<()> {
    let cause = Diagnostic::cause_of(&error);
    if cause == Some(Cause::Lasting) || started.elapsed() > CONTENTION {
        return Err(error);
    }
    tokio::time::sleep(Duration::from_millis(20 + u64::from(uuid::Uuid::new_v4().as_bytes()[0])))
        .await;
    Ok(())
}
