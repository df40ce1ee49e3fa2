//! The backfill's turns. Each comes when the log has been applied up to its end.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use millrace_model::{ErrorKind, Position, SourceTable, TableId};

use super::Stream;
use super::batch::MOST_LOST_ROUNDS;
use crate::backfill::{Backfill, Round, describe_unaltered, phases};

/// How often in a row DDL may tear the description of a table.
const MOST_LOST_RACES: u32 = 20;

impl<'a> Stream<'a> {
    fn position(&self) -> Result<Position> {
        self.reached.clone().context("the job has no position")
    }

    fn open_backfill(&mut self) -> &mut Backfill<'a> {
        let new = || Backfill::new(self.copier, self.tasks, self.is_bounded, self.to.is_some());
        self.backfill.get_or_insert_with(new)
    }

    /// A sink that is new to the job begins where the log has been read to. Its tables must still
    /// have the schemas that they were planned with.
    pub(super) async fn give_first_positions(&mut self) -> Result<()> {
        let new = self.tasks.iter().filter(|task| task.checkpoint.log.seen.is_none());
        if new.clone().next().is_none() {
            return Ok(());
        }
        let flows = new.flat_map(|task| &task.dataflow.flows);
        let planned = BTreeMap::from_iter(flows.map(|(id, flow)| (id, &flow.source.table)));
        let position = self.position()?;
        self.source.await_visible(&position).await?;
        let present =
            describe_unaltered(self.source, &Vec::from_iter(planned.into_values())).await?;
        let listed = self.source.list_tables().await?;
        let is_first_run = self.tasks.iter().all(|task| task.checkpoint.log.seen.is_none());
        for task in self.tasks.iter_mut().filter(|task| task.checkpoint.log.seen.is_none()) {
            phases::note_latecomers(task, &listed);
            task.checkpoint.advance(&position);
        }
        if is_first_run {
            self.open_backfill().note_described(&present);
        }
        Ok(())
    }

    /// Says `false` if the backfill cannot go on in this run.
    pub(super) async fn take_turn(&mut self) -> Result<bool> {
        self.open_backfill();
        if !self.plan_wanted_tables().await? {
            return Ok(false);
        }
        let position = self.ahead.clone().map_or_else(|| self.position(), Ok)?;
        let Some(backfill) = self.backfill.as_mut().filter(|_| !self.copier.stop.is_cancelled())
        else {
            return Ok(true);
        };
        backfill.review(self.source, self.tasks).await?;
        let is_starved = self.lost_rounds >= MOST_LOST_ROUNDS;
        let Some(mut round) =
            backfill.open_round(self.source, self.tasks, &position, is_starved).await?
        else {
            return Ok(true);
        };
        let mut position = round.position().cloned().unwrap_or(position);
        if self.to.is_none() && round.position().is_some() {
            self.track_children(&round).await?;
            self.round = Some(round);
            self.read(Some(&position)).await?;
            let Some(waiting) = self.round.take() else { return Ok(true) };
            (round, position) = (waiting, self.position()?);
            let has_overflowed = round.window().is_some_and(|window| window.has_overflowed());
            if has_overflowed || self.copier.stop.is_cancelled() {
                return Ok(true);
            }
        }
        self.lost_rounds = 0;
        let backfill = self.backfill.as_mut().context("the backfill has ended")?;
        backfill.run_round(round, self.source, self.tasks, &position).await.map(|()| true)
    }

    /// A round that waits for the log must learn of the cascades on the way, also for pending tables.
    async fn track_children(&mut self, round: &Round) -> Result<()> {
        let pending = round
            .tables()
            .filter(|id| self.tasks.iter().any(|task| task.checkpoint.is_pending(id)));
        let (pending, reached) = (Vec::from_iter(pending.cloned()), self.position()?);
        if pending.is_empty() {
            return Ok(());
        }
        let keys = self.source.cascades(&pending).await?.keys;
        for (sink, task) in self.tasks.iter_mut().enumerate() {
            for (_, id) in round.written(sink) {
                if task.checkpoint.is_pending(id) && keys.iter().any(|key| key.child == *id) {
                    phases::track_early(task, id, &reached);
                }
            }
        }
        // Changes may show before their commit. After a crash, a table that is still pending would miss their deletes.
        self.commit_if(|task| task.checkpoint.log.may_be_ahead).await
    }

    /// Plans the wanted tables with the schemas that they have now. Those hold at the end of the log,
    /// unless a statement on the way there touches them. Says `false` if this run cannot do that.
    async fn plan_wanted_tables(&mut self) -> Result<bool> {
        self.recent_ddl.clear();
        let mut wanted = self
            .backfill
            .iter()
            .flat_map(|backfill| backfill.undescribed(self.tasks))
            .collect::<BTreeSet<_>>();
        if wanted.is_empty() {
            return Ok(true);
        }
        self.source.keep_log(&Vec::from_iter(wanted.iter().cloned()), None).await?;
        let reached = self.position()?;
        self.source.await_visible(&reached).await?;
        let Some(mut tables) = self.describe(&wanted).await? else { return Ok(true) };
        if self.to.is_some() {
            if !self.get_ahead(&wanted, &reached).await? {
                return Ok(false);
            }
        } else {
            let end = self.source.log_end().await?;
            self.read(Some(&end)).await?;
            let is_known = |id: &TableId| !self.recent_ddl.iter().any(|ddl| ddl.touches(id));
            wanted.retain(|id| is_known(id) && !self.copier.stop.is_cancelled());
            tables.retain(|source| wanted.contains(&source.table.id));
        }
        tables.iter().for_each(|source| _ = wanted.remove(&source.table.id));
        let backfill = self.backfill.as_mut().context("the backfill has ended")?;
        backfill.adopt(self.source, self.tasks, &tables, &wanted).await.map(|()| true)
    }

    /// Those of the tables that exist, as they are now. `None` if DDL has come in between.
    async fn describe(&mut self, tables: &BTreeSet<TableId>) -> Result<Option<Vec<SourceTable>>> {
        let description = match self.source.describe_existing(tables).await {
            Err(error)
                if ErrorKind::of(&error) == ErrorKind::StalePlan
                    && self.lost_races < MOST_LOST_RACES =>
            {
                self.lost_races += 1;
                return Ok(None);
            }
            description => description?,
        };
        let job = self.copier.job;
        self.lost_races = 0;
        job.metrics.warn(description.warnings);
        if description.tables.len() < tables.len() {
            job.metrics.warn(job.pipeline.check_uncopyable(&self.source.list_uncopyable().await?)?);
        }
        Ok(Some(description.tables))
    }

    /// A run may not read past `to`, so backfilled tables get ahead of the rest. That is refused if
    /// DDL between the two positions concerns them. Warns either way.
    async fn get_ahead(&mut self, wanted: &BTreeSet<TableId>, reached: &Position) -> Result<bool> {
        let position = self.source.current_position().await?;
        let between = self.source.ddl_between(reached, &position).await?;
        let obstacle = between.iter().find(|ddl| wanted.iter().any(|id| ddl.touches(id)));
        let has_targets = |id: &TableId| {
            let mut entries = self.tasks.iter().filter_map(|task| task.checkpoint.tables.get(id));
            entries.any(|entry| !entry.targets.is_empty())
        };
        self.copier.job.metrics.warn(wanted.iter().filter_map(|id| match obstacle {
            Some(ddl) => has_targets(id).then(|| {
                format!("{id} is incomplete: it must be copied, by a run that goes past the statement at {}", ddl.start)
            }),
            None => Some(format!("{id} had to be copied, so it is as of {position}, which is later than `--to`")),
        }));
        self.ahead = Some(position);
        Ok(obstacle.is_none())
    }
}
