//! Runs a planned job.

use std::collections::BTreeSet;
use std::iter::zip;

use anyhow::{Result, ensure};
use millrace_model::{Delivery, Diagnostic, ErrorKind, Position};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::Job;
use crate::backfill::{Copier, snapshot};
use crate::checkpoint::Checkpoint;
use crate::evolution::{executor, pending_ddl, save_modes};
use crate::runtime::{Party, Stage, unless_stopped};
use crate::sink::{archive, check_siblings, versions};
use crate::stream::Stream;
use crate::verify::{Verdict, Verifier, VerifyMode};

pub struct Outcome {
    /// For a `snapshot` job, both are the snapshot's position, which may be unknown.
    pub start: Option<Position>,
    pub end: Option<Position>,
}

impl Job {
    /// The next [`Job::run`] ends once it has caught up, whatever the pipeline says.
    pub fn bounded(self) -> Self {
        Job { is_bounded: true, ..self }
    }

    /// Runs the save modes, creates every target, then moves the rows. `stop` interrupts a backfill,
    /// and ends the reading of the log with a commit.
    pub async fn run(mut self, stop: &CancellationToken) -> Result<Outcome> {
        let span = self.context.span();
        let work = async {
            self.take_leases().await?;
            self.tasks.iter_mut().for_each(|task| task.is_alive = true);
            self.begin(stop).await?;
            match self.tasks.iter().any(|task| task.scope.has_checkpoint()) {
                true => self.stream(stop, self.is_bounded).await,
                false => self.snapshot(stop).await,
            }
        };
        let result = work.instrument(span.clone()).await;
        self.close(result).instrument(span).await
    }

    /// Compares each target with its sources, listing up to `limit` differences of each. The job must
    /// have been planned for [`crate::Purpose::Inspect`], or for a retry.
    pub async fn verify(
        mut self,
        mode: VerifyMode,
        limit: usize,
        stop: &CancellationToken,
    ) -> Result<Vec<Verdict>> {
        let span = self.context.span();
        let work = async {
            let is_alone = mode == VerifyMode::Compare || self.open_for_repair(mode).await?;
            let verifier =
                Verifier::new(&self.context, self.source.as_mut(), &mut self.tasks, mode, limit);
            verifier.run(&self.migrations, is_alone).await
        };
        let result = unless_stopped(stop, work.instrument(span)).await;
        for task in &mut self.tasks {
            task.client.close().await;
        }
        result
    }

    /// Says whether it has got every lease. Tables can be repaired beside a running job too.
    async fn open_for_repair(&mut self, mode: VerifyMode) -> Result<bool> {
        let mut is_alone = true;
        for (task, migrations) in zip(&mut self.tasks, &self.migrations) {
            let may_share = mode == VerifyMode::Repair && !task.scope.is_change_log();
            match self.claims[task.scope.index].take_lease(task).await {
                Err(error) if may_share && ErrorKind::of(&error) == ErrorKind::Leased => {
                    task.open(None).await?;
                    is_alone = false;
                }
                result => result?,
            }
            if !task.scope.has_checkpoint() {
                executor::execute(task, migrations, self.source.as_mut()).await?;
            }
        }
        Ok(is_alone)
    }

    pub(super) async fn take_leases(&mut self) -> Result<()> {
        self.context.components.save_cache();
        self.context.metrics.reach(Stage::Planned);
        for task in &mut self.tasks {
            let (span, party) = (task.span(), task.party());
            let leasing = self.claims[task.scope.index].take_lease(task);
            self.context.metrics.waits.on(party, leasing.instrument(span)).await?;
        }
        self.context.metrics.reach(Stage::Leased);
        self.keep_log().await
    }

    async fn keep_log(&mut self) -> Result<()> {
        let checkpoints = self
            .tasks
            .iter()
            .filter(|task| task.scope.has_checkpoint())
            .map(|task| &task.checkpoint);
        if checkpoints.clone().next().is_none() {
            return Ok(());
        }
        let entries = checkpoints.clone().flat_map(|checkpoint| checkpoint.tables.iter());
        let selected =
            entries.filter(|(_, entry)| entry.phase.is_selected()).map(|(id, _)| id.clone());
        let tables = Vec::from_iter(BTreeSet::from_iter(selected));
        let start = Position::earliest(checkpoints.filter_map(Checkpoint::start));
        let has_changed = self
            .context
            .metrics
            .waits
            .on(Party::Source, self.source.keep_log(&tables, start))
            .await?;
        ensure!(
            !has_changed,
            Diagnostic::new("the source has begun to log the job's tables")
                .help("run the job again")
                .with_kind(ErrorKind::StalePlan)
        );
        Ok(())
    }

    /// Runs the save modes, creates every target, and commits where the run starts.
    pub(super) async fn begin(&mut self, stop: &CancellationToken) -> Result<()> {
        if self.tasks.iter().all(|task| task.checkpoint.start().is_none()) {
            let time = versions::source_time(&self.tasks, self.source.as_mut()).await?;
            versions::catch_up(&mut self.tasks, time);
        }
        for (task, migrations) in zip(&mut self.tasks, std::mem::take(&mut self.migrations)) {
            let (source, span) = (self.source.as_mut(), task.span());
            let (job, flows) = (&self.context, &task.dataflow.flows);
            job.rejected_keys.load(&job.dead_letters, task.scope.name(), |id| {
                Some(&flows.get(id)?.source.table)
            })?;
            let _open = job.metrics.waits.calls_to(task.party()).begin();
            let prepared = async {
                pending_ddl::review(task, &migrations, source).await?;
                executor::execute(task, &migrations, source).await
            };
            unless_stopped(stop, prepared.instrument(span.clone())).await?;
            if task.scope.has_checkpoint() {
                task.checkpoint.log.may_be_ahead =
                    task.scope.capabilities.delivery == Delivery::AtLeastOnce;
                task.commit().await?;
                // Another worker may have begun at the same moment.
                check_siblings(
                    &task.scope,
                    &mut task.client,
                    &task.dataflow.targets.keys().cloned().collect(),
                )
                .await?;
                executor::tighten(task, source).instrument(span).await?;
            }
        }
        self.context.metrics.reach(Stage::Begun);
        Ok(())
    }

    /// If `is_bounded`, ends once it has caught up.
    pub(super) async fn stream(
        &mut self,
        stop: &CancellationToken,
        is_bounded: bool,
    ) -> Result<Outcome> {
        let copier = Copier { job: &self.context, stop };
        let to = self.to.take();
        for task in &mut self.tasks {
            self.context.metrics.waits.on(task.party(), task.begin_parallel_apply()).await?;
        }
        let (start, end) =
            Stream::new(copier, self.source.as_mut(), &mut self.tasks, to, is_bounded)
                .run()
                .await?;
        for task in &mut self.tasks {
            (task.checkpoint.log.may_be_ahead, task.is_alive) = (false, false);
            task.commit().await?;
        }
        Ok(Outcome { start, end })
    }

    async fn snapshot(&mut self, stop: &CancellationToken) -> Result<Outcome> {
        let copier = Copier { job: &self.context, stop };
        let position = snapshot::run(copier, self.source.as_mut(), &mut self.tasks).await?;
        for task in &mut self.tasks {
            archive::expire(task).await?;
        }
        Ok(Outcome { start: position.clone(), end: position })
    }

    /// A run that has been taken over finds its successor's rows and schemas in the targets. What it
    /// makes of them is no fault to mend, and no reason to start again and take the job back.
    async fn find_cause(&mut self, error: anyhow::Error) -> anyhow::Error {
        use ErrorKind::{Fenced, Interrupted, Stalled};
        if !matches!(ErrorKind::of(&error), Fenced | Interrupted | Stalled) {
            for task in &mut self.tasks {
                if let Some(takeover) = task.client.find_takeover().await {
                    let help = "if the job's number of workers has changed, start this one with the new N, or not at all";
                    return match task.scope.worker.count {
                        1 => takeover,
                        _ => Diagnostic::taken_over().help(help).into(),
                    };
                }
            }
        }
        error
    }

    /// Closes every sink, whatever the result.
    pub(super) async fn close<T>(&mut self, result: Result<T>) -> Result<T> {
        let result = match result {
            Err(error) => Err(self.find_cause(error).await),
            result => result,
        };
        self.source.close().await;
        let has_failed_midway = result.is_err() && self.context.metrics.stage() >= Stage::Leased;
        for task in &mut self.tasks {
            task.client.close().await;
            if has_failed_midway
                && !task.scope.has_checkpoint()
                && let Err(error) = save_modes::drop_shadows(task).await
            {
                tracing::warn!("cannot clean up in {}: {error:#}", task.client.location());
            }
        }
        result
    }
}
