//! Asks a job for backfills from outside, and finds out how far it is with them.

use std::collections::BTreeSet;
use std::iter::zip;

use anyhow::Result;
use millrace_model::{Diagnostic, TableId, nearest};

use super::Job;
use super::load::load_checkpoints;
use super::request::Request;
use crate::backfill::requests;
use crate::checkpoint::Checkpoint;
use crate::runtime::{BackfillProgress, now};
use crate::sink::requests::Requests;
use crate::sink::{Purpose, SinkTask, cutover_mark, recipes};

/// Some of a job's source tables, for each sink.
pub struct BackfillRequest {
    job: Job,
    tables: Vec<BTreeSet<TableId>>,
}

/// What has become of a request.
#[derive(Clone, Copy, PartialEq)]
pub enum Asked {
    /// No run has taken it up yet.
    Waiting,
    Backfilling,
    Done,
}

impl BackfillRequest {
    /// For the tables with these names, or without any for all. The job must have been planned for
    /// [`Purpose::Inspect`].
    pub fn new(job: Job, names: &[String]) -> Result<Self> {
        let selected = |task: &SinkTask| {
            let tables =
                task.checkpoint.tables.iter().filter(|(_, entry)| entry.phase.is_selected());
            BTreeSet::from_iter(tables.map(|(id, _)| id.clone()))
        };
        let mut tables = Vec::from_iter(job.tasks.iter().map(selected));
        let known = BTreeSet::from_iter(tables.iter().flatten().map(TableId::to_string));
        if let Some(name) = names.iter().find(|name| !known.contains(*name)) {
            let help = format!(
                "the nearest tables are {}",
                nearest(name, known.iter().cloned(), 3).join(", ")
            );
            return Err(Diagnostic::new(format!("the job does not copy {name}")).help(help).into());
        }
        for tables in &mut tables {
            tables.retain(|id| names.is_empty() || names.contains(&id.to_string()));
        }
        BackfillRequest { job, tables }.checked()
    }

    /// For the tables that have dead letters. A job that `is_running` must have this file's rules.
    pub fn for_retry(job: Job, is_running: bool) -> Result<Self> {
        let mut tables = Vec::new();
        for SinkTask { scope, checkpoint, dataflow, .. } in &job.tasks {
            let mut rejected = scope.job.dead_letters.tables(scope.name())?;
            rejected.retain(|id| dataflow.flows.contains_key(id));
            for id in rejected.iter().filter(|_| is_running) {
                let (entry, flow) =
                    (checkpoint.tables.get(id), dataflow.flows.get(id).map(AsRef::as_ref));
                if entry.map(|entry| recipes::has_changed(scope, id, flow, entry)).transpose()?
                    == Some(true)
                {
                    let message =
                        format!("the running job has other rules for {id} than this file");
                    return Err(Diagnostic::new(message)
                        .help("start the job again, which backfills that table")
                        .into());
                }
            }
            tables.push(rejected);
        }
        BackfillRequest { job, tables }.checked()
    }

    fn checked(self) -> Result<Self> {
        for (task, tables) in zip(&self.job.tasks, &self.tables) {
            if !task.scope.has_checkpoint() {
                let refusal = Diagnostic::new(
                    "a `snapshot` job has no backfills, since each run copies every table",
                );
                return Err(refusal.help("use `millrace run`").into());
            }
            cutover_mark::refuse_if_set(task)?;
            tables.iter().try_for_each(|id| requests::check(task, id))?;
        }
        Ok(self)
    }

    pub fn tables(&self) -> BTreeSet<TableId> {
        self.tables.iter().flatten().cloned().collect()
    }

    /// A sink that the job has never written to gets every table anyway.
    pub async fn post(&mut self) -> Result<()> {
        for (task, tables) in zip(&mut self.job.tasks, &self.tables) {
            if !task.loaded.is_empty() && !tables.is_empty() {
                Requests::post(task, tables).await?;
            }
        }
        Ok(())
    }

    /// Reads the sinks again, and shows the tables' progress in the job's metrics.
    pub async fn refresh(&mut self) -> Result<Asked> {
        // A run removes a request after it has committed the backfill, so this order misses neither.
        let mut is_waiting = false;
        for (task, tables) in zip(&mut self.job.tasks, &self.tables) {
            is_waiting |=
                task.loaded.is_empty() || !Requests::read(task).await?.tables.is_disjoint(tables);
        }
        let estimates = self.job.context.metrics.backfills();
        let request = Request { purpose: Purpose::Inspect, ..Request::default() };
        self.job.claims = load_checkpoints(&mut self.job.tasks, &request).await?;
        let unfinished = zip(&self.job.tasks, &self.tables).flat_map(|(task, tables)| {
            task.checkpoint.needing_backfill().filter(|(id, _)| tables.contains(id))
        });
        let unfinished =
            Vec::from_iter(unfinished.map(|(id, entry)| (id.clone(), entry.phase.rows())));
        let unknown =
            unfinished.iter().map(|(id, _)| id.clone()).filter(|id| !estimates.contains_key(id));
        let described = self.job.estimate(&unknown.collect()).await?;
        let progress = unfinished.iter().map(|(id, rows)| {
            let estimate = estimates
                .get(id)
                .map(|progress| progress.expected_rows)
                .or(described.get(id).copied());
            (
                id.clone(),
                BackfillProgress { rows: *rows, expected_rows: estimate.unwrap_or(0).max(*rows) },
            )
        });
        self.job.context.metrics.note_backfills(progress.collect());
        Ok(match (is_waiting, unfinished.is_empty()) {
            (true, _) => Asked::Waiting,
            (false, false) => Asked::Backfilling,
            (false, true) => Asked::Done,
        })
    }

    /// Those of its tables that have dead letters.
    pub fn rejected_tables(&self) -> Result<BTreeSet<TableId>> {
        let mut rejected = BTreeSet::new();
        for (task, tables) in zip(&self.job.tasks, &self.tables) {
            rejected.extend(&task.scope.job.dead_letters.tables(task.scope.name())? & tables);
        }
        Ok(rejected)
    }

    pub fn job(&self) -> &Job {
        &self.job
    }
}

impl Job {
    /// Whether starting another run is a harmless way to find out if one is running.
    pub fn refuses_second_run(&self) -> bool {
        let first = self.tasks.first().zip(self.claims.first());
        first.is_some_and(|(task, claim)| {
            task.scope.capabilities.refuses_second_run && !claim.membership.has_workers()
        })
    }

    /// Whether it has dead letters for a sink that cannot be compared with the source, which only a
    /// backfill can send again.
    pub fn retries_by_backfill(&self) -> Result<bool> {
        for SinkTask { scope, client, .. } in &self.tasks {
            let is_write_only = scope.has_checkpoint() && !client.can_scan;
            if is_write_only && !scope.job.dead_letters.tables(scope.name())?.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether a run, or a worker, has committed lately and has not ended in order since.
    pub fn seems_to_run(&self) -> bool {
        self.heartbeat().is_some()
    }

    /// The time of such a commit, in seconds since 1970.
    pub(super) fn heartbeat(&self) -> Option<u64> {
        let commits = self.tasks.iter().flat_map(|task| {
            let stored = self.claims[task.scope.index].membership.stored();
            let alive = stored.filter_map(Checkpoint::alive_until).filter(|time| *time > now());
            alive.map(|time| task.commit_time(time))
        });
        commits.max()
    }
}
