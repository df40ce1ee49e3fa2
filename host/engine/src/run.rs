//! Runs a planned job.

use std::collections::BTreeMap;
use std::fmt;

use std::sync::Arc;

use anyhow::Result;
use millrace_model::{Copied, Position, Timing};
use tokio_util::sync::CancellationToken;

use crate::copy::{Copier, readings};
use crate::follow::Follower;
use crate::{Job, Stage};

pub struct Outcome {
    /// Both are a snapshot job's place in the log, which may be unknown.
    pub start: Option<Position>,
    pub end: Option<Position>,
}

/// The job was told to stop.
#[derive(Debug)]
pub struct Interrupted;

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("interrupted")
    }
}

impl std::error::Error for Interrupted {}

/// A plan has gone stale at once: a table has been dropped, or the workers whose tables the run
/// takes over have moved on before they were fenced. The next one is likely to hold.
#[derive(Debug)]
pub struct Overtaken;

impl fmt::Display for Overtaken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("things have changed while the job was planned")
    }
}

impl std::error::Error for Overtaken {}

impl Job {
    /// Runs the save modes, creates every target, then moves the rows. `stop` interrupts a copy,
    /// and ends the reading of the log with a commit.
    pub async fn run(mut self, stop: &CancellationToken) -> Result<Outcome> {
        let shared = self.shared.clone();
        let result = self.work(Copier { shared: &shared, stop }).await;
        self.close(result).await
    }

    pub(crate) async fn close<T>(&mut self, result: Result<T>) -> Result<T> {
        for branch in &mut self.branches {
            branch.close().await;
            if result.is_err()
                && branch.job.is_none()
                && self.shared.progress.stage() >= Stage::Claimed
                && let Err(error) = branch.drop_shadows().await
            {
                log::warn!("cannot clean up in {}: {error:#}", branch.sink.location());
            }
        }
        result
    }

    async fn work(&mut self, copier: Copier<'_>) -> Result<Outcome> {
        self.claim().await?;
        self.begin(copier.stop).await?;
        match self.branches.iter().all(|branch| branch.job.is_none()) {
            true => self.snapshot(copier).await,
            false => self.follow(copier, copier.shared.pipeline.bounded).await,
        }
    }

    pub(crate) async fn claim(&mut self) -> Result<()> {
        self.shared.save_components();
        self.shared.progress.reach(Stage::Planned);
        for branch in &mut self.branches {
            branch.claim().await?;
        }
        self.shared.progress.reach(Stage::Claimed);
        Ok(())
    }

    /// Runs the save modes, creates every target, and commits where the run starts.
    pub(crate) async fn begin(&mut self, stop: &CancellationToken) -> Result<()> {
        for (branch, revision) in self.branches.iter_mut().zip(std::mem::take(&mut self.revisions))
        {
            let prepared = async {
                branch.review_doubts(&revision, self.source.as_mut()).await?;
                branch.carry_out(&revision, self.source.as_mut()).await
            };
            stop.run_until_cancelled(prepared).await.ok_or(Interrupted)??;
            if branch.job.is_some() {
                branch.state.job.is_unsettled = !branch.sink.abilities().commits_whole;
                branch.commit().await?;
                // Another worker may have begun at the same moment.
                branch.check_siblings(branch.wiring.targets.keys().cloned().collect()).await?;
                branch.tighten(self.source.as_mut()).await?;
            }
        }
        self.shared.progress.reach(Stage::Begun);
        Ok(())
    }

    /// If `is_bounded`, ends once it has caught up.
    pub(crate) async fn follow(&mut self, copier: Copier<'_>, is_bounded: bool) -> Result<Outcome> {
        let follower =
            Follower::new(copier, self.source.as_mut(), &mut self.branches, self.to.take());
        let outcome = follower.run(is_bounded).await?;
        for branch in self.branches.iter_mut().filter(|branch| branch.state.job.is_unsettled) {
            branch.state.job.is_unsettled = false;
            branch.commit().await?;
        }
        Ok(outcome)
    }

    async fn snapshot(&mut self, copier: Copier<'_>) -> Result<Outcome> {
        let flows = self.branches.iter().flat_map(|branch| &branch.wiring.flows);
        let tables: BTreeMap<_, _> =
            flows.map(|(id, flow)| (id.clone(), flow.source.clone())).collect();
        let (ids, tables): (Vec<_>, Vec<_>) = tables.into_iter().unzip();
        let readings = readings(&self.branches, &tables);
        let copied = vec![Copied::Nothing; tables.len()];
        let begin = self.source.snapshot(
            &tables,
            &readings,
            &copied,
            copier.shared.pipeline.parallelism,
            Timing::OneMoment,
        );
        let mut snapshot = copier.stop.run_until_cancelled(begin).await.ok_or(Interrupted)??;
        let shares = self
            .branches
            .iter()
            .map(|branch| branch.share(&ids, snapshot.position.as_ref()))
            .collect();
        copier.copy(&mut snapshot.readers, &mut self.branches, &Arc::new((ids, shares))).await?;
        for branch in &mut self.branches {
            branch.commit().await?;
        }
        for branch in &mut self.branches {
            branch.swap_shadows().await?;
        }
        Ok(Outcome { start: snapshot.position.clone(), end: snapshot.position })
    }
}
