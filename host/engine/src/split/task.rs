//! One share of a split job. Its rows commit with its receipt, under a claim of its own, so a
//! second attempt either finds the receipt or fences the first.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Result, ensure};
use millrace_model::{Copied, Diagnostic, Shelf, SourceTable, TableId, Timing};
use millrace_plan::Pipeline;
use tokio_util::sync::CancellationToken;

use super::{Piece, RECEIPT, Receipt, Split, store};
use crate::branch::Branch;
use crate::copy::{Copier, readings};
use crate::due::needs_lock;
use crate::state::State;
use crate::{Connections, Interrupted, Job, Outcome, Progress, Request, Role, Stage};

pub struct Task<'a> {
    /// With only the sinks that still wait for the share.
    job: Job,
    split: &'a Split,
    index: usize,
}

impl<'a> Task<'a> {
    /// Writes nothing.
    pub async fn open(
        pipeline: Arc<Pipeline>,
        split: &'a Split,
        index: usize,
        connections: Connections,
        progress: Arc<Progress>,
    ) -> Result<Self> {
        let count = split.shares.len();
        ensure!(
            index < count,
            Diagnostic::new(format!("there is no task {index}")).help(format!(
                "the job is split into {count}, so `--index` is from 0 to {}",
                count - 1
            ))
        );
        let request = Request { role: Role::Part, ..Request::default() };
        let mut job = Job::open(pipeline, &split.name, &request, connections, progress).await?;
        for mut branch in std::mem::take(&mut job.branches) {
            if split.is_pending_in(&branch)? && branch.receipt(split, index).await?.is_none() {
                job.branches.push(branch);
            }
        }
        Ok(Task { job, split, index })
    }

    pub fn is_done(&self) -> bool {
        self.job.branches.is_empty()
    }

    /// With `takes_over`, an attempt that is alive is put out where the sink allows that.
    pub async fn run(
        mut self,
        takes_over: bool,
        shelf: &dyn Shelf,
        stop: &CancellationToken,
    ) -> Result<Outcome> {
        let shared = self.job.shared.clone();
        let work = async {
            stop.run_until_cancelled(self.claim(takes_over)).await.ok_or(Interrupted)??;
            self.copy(Copier { shared: &shared, stop }, shelf).await
        };
        let result = work.await;
        self.job.close(result).await
    }

    async fn claim(&mut self, takes_over: bool) -> Result<()> {
        self.job.shared.save_components();
        for branch in &mut self.job.branches {
            let name = branch.task(self.index);
            if takes_over {
                branch.sink.fence(&name).await?;
            }
            branch.open(Some(name)).await?;
            branch.load()?.hold(&self.split.id);
            let job = branch.crew.job().to_owned();
            branch.state = State::read(&branch.sink.progress(&job).await?)?;
            let is_due = self.split.is_pending_in(branch)?
                && branch.receipt(self.split, self.index).await?.is_none();
            ensure!(is_due, Diagnostic::taken_over());
        }
        self.job.shared.progress.reach(Stage::Begun);
        Ok(())
    }

    async fn copy(&mut self, copier: Copier<'_>, shelf: &dyn Shelf) -> Result<Outcome> {
        let (Job { shared, source, branches, .. }, split) = (&mut self.job, self.split);
        let share = &split.shares[self.index];
        let planned = |piece: &Piece| &split.tables[piece.table].table;
        let wanted = share.iter().map(|piece| planned(piece).id.clone()).collect();
        let now = source.describe_existing(&wanted).await?.tables;
        let now = BTreeMap::from_iter(now.iter().map(|own| (&own.table.id, &own.table)));
        let (pieces, skipped): (Vec<_>, Vec<_>) =
            share.iter().partition(|piece| now.get(&planned(piece).id) == Some(&planned(piece)));
        let tables = Vec::from_iter(pieces.iter().map(|piece| split.tables[piece.table].clone()));
        let ids = Vec::from_iter(tables.iter().map(|own| own.table.id.clone()));
        for branch in branches.iter_mut() {
            let targets = branch.enter_flows(&tables)?;
            let planned = split.targets.get(branch.index).into_iter().flatten();
            let planned = Vec::from_iter(planned.filter(|own| targets.contains(&own.table.id)));
            branch.place(&planned, source.as_mut()).await?;
            let is_placed =
                |id| branch.wiring.targets.get(id).is_some_and(|own| own.placement.exists);
            if let Some(id) = targets.iter().find(|id| !is_placed(id)) {
                let message = format!("{id} is gone from {}", branch.sink.location());
                return Err(Diagnostic::new(message).help(super::SPLIT_AGAIN).into());
            }
        }

        let keyless = ids.iter().find(|id| {
            branches.iter().any(|branch| branch.wiring.targets_of(id).any(|own| own.is_keyless()))
        });
        let timing = if keyless.is_some() { Timing::FromPosition } else { Timing::FromNow };
        let mut readings = readings(branches, &tables);
        readings
            .iter_mut()
            .zip(&pieces)
            .for_each(|(own, piece)| own.through.clone_from(&piece.through));
        let starts =
            pieces.iter().map(|piece| piece.after.clone().map_or(Copied::Nothing, Copied::Through));
        let starts = Vec::from_iter(starts);
        let begin =
            source.snapshot(&tables, &readings, &starts, shared.pipeline.parallelism, timing);
        let mut snapshot = copier.stop.run_until_cancelled(begin).await.ok_or(Interrupted)??;
        keyless.filter(|_| !snapshot.exact).map_or(Ok(()), |id| Err(needs_lock(id)))?;
        // A change log's rows must not seem later than the changes that follow them.
        let label = |branch: &Branch| branch.share(&ids, Some(&split.position));
        let cargo = Arc::new((ids.clone(), branches.iter().map(label).collect()));
        copier.copy(&mut snapshot.readers, branches, &cargo).await?;

        let mut letters = None;
        if shared.dead_letters.length() > 0 {
            let name = letters.insert(format!(
                "rejected-{}-{}",
                self.index,
                uuid::Uuid::new_v4().simple()
            ));
            store(shelf, name, std::fs::read(shared.dead_letters.path())?).await?;
        }
        let receipt = Receipt {
            split: split.id.clone(),
            moment: snapshot.position,
            end: source.log_end().await?,
            skipped: skipped.iter().map(|piece| piece.table).collect(),
            letters,
        };
        shared.progress.warn(receipt.skipped.iter().map(|&table| {
            format!(
                "{} has changed since the split, and is left to `commit`",
                split.tables[table].table.id
            )
        }));
        let entries = [(RECEIPT.into(), serde_json::to_string(&receipt)?)].into();
        for branch in branches {
            branch.commit_entries(&entries).await?;
        }
        Ok(Outcome { start: Some(split.position.clone()), end: None })
    }
}

impl Branch {
    /// Plans those of `tables` that the sink waits for, and gives their targets.
    fn enter_flows(&mut self, tables: &[SourceTable]) -> Result<BTreeSet<TableId>> {
        for SourceTable { table, estimated_rows } in tables {
            if self.state.tables.get(&table.id).is_some_and(|entry| entry.copying) {
                let flow = self.derive(table.clone(), *estimated_rows)?;
                self.wiring.flows.insert(table.id.clone(), flow);
            }
        }
        Ok(self.wiring.flows.values().flat_map(|flow| flow.targets().cloned()).collect())
    }
}
