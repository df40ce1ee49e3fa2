//! The loop of a job that reads the log: it applies changes, follows DDL, commits, and starts a
//! backfill whenever a table needs one.
//!
//! One reader serves all sinks. It reads the next batch while this one is applied.

mod apply;
mod compact;
mod subscriptions;

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use millrace_model::{
    Advice, ChangeReader, Ddl, Diagnostic, ErrorKind, LogBatch, Operation, Position, Source,
    TableId,
};
use subscriptions::Subscriptions;
use tokio::task::{AbortHandle, JoinSet};
use tracing::Instrument;

use crate::backfill::{Backfill, Copier};
use crate::evolution::{DdlEffects, executor, pending_ddl};
use crate::runtime::Stage;
use crate::sink::SinkTask;

/// How often in a row DDL may come between describing tables and opening their snapshot.
const MOST_LOST_RACES: u32 = 20;

/// The task that reads ahead. Dropping the set ends it.
type ReadAhead = JoinSet<(Box<dyn ChangeReader>, Result<Option<LogBatch>>)>;

pub(crate) struct Stream<'a> {
    copier: Copier<'a>,
    source: &'a mut dyn Source,
    tasks: &'a mut [SinkTask],
    /// Where the user has told the run to end.
    to: Option<Position>,
    /// How far the log has been applied; `None` before the first backfill.
    reached: Option<Position>,
    /// While it is not reading ahead.
    reader: Option<Box<dyn ChangeReader>>,
    subscriptions: Subscriptions,
    /// A statement has concerned a table that needs a backfill, so an open snapshot of it is outdated.
    is_snapshot_outdated: bool,
    lost_races: u32,
}

impl<'a> Stream<'a> {
    pub(crate) fn new(
        copier: Copier<'a>,
        source: &'a mut dyn Source,
        tasks: &'a mut [SinkTask],
        to: Option<Position>,
    ) -> Self {
        let reached = committed_by_all(tasks).cloned();
        let (reader, subscriptions, is_snapshot_outdated, lost_races) = Default::default();
        Stream {
            copier,
            source,
            tasks,
            to,
            reached,
            reader,
            subscriptions,
            is_snapshot_outdated,
            lost_races,
        }
    }

    /// Goes on until it is told to stop, until `to`, or if `is_bounded` until it has caught up.
    /// Gives the positions at which it began and ended.
    pub(crate) async fn run(
        mut self,
        is_bounded: bool,
    ) -> Result<(Option<Position>, Option<Position>)> {
        if self.reached.is_none() {
            self.backfill().await?;
        }
        let start = self.reached.clone();
        while !self.copier.stop.is_cancelled() {
            // A backfill waits until the job has caught up, so that its snapshot is not open for long.
            let end = match self.to.clone() {
                None if is_bounded || self.needs_backfill() => Some(self.source.log_end().await?),
                to => to,
            };
            self.read(end.as_ref()).await?;
            if end.is_none() || self.copier.stop.is_cancelled() {
                continue;
            }
            let is_done = match self.needs_backfill() {
                true => self.backfill().await? && self.to.is_some(),
                false => is_bounded || self.to.is_some(),
            };
            if is_done {
                break;
            }
        }
        Ok((start, self.reached))
    }

    fn needs_backfill(&self) -> bool {
        self.tasks.iter().any(|task| task.checkpoint.needing_backfill().next().is_some())
    }

    /// Says `false` if it has lost a race with DDL, and must be called again.
    async fn backfill(&mut self) -> Result<bool> {
        let (is_first, is_ahead) = (self.reached.is_none(), self.to.is_some());
        let backfill =
            match Backfill::open(self.copier, self.source, self.tasks, is_first, is_ahead).await {
                Err(error)
                    if !is_first
                        && ErrorKind::of(&error) == ErrorKind::StalePlan
                        && self.lost_races < MOST_LOST_RACES =>
                {
                    self.lost_races += 1;
                    return Ok(false);
                }
                opened => opened?,
            };
        self.lost_races = 0;
        match &self.reached {
            None => self.reached = Some(backfill.position.clone()),
            Some(reached) if is_ahead => {
                let between = self.source.ddl_between(reached, &backfill.position).await?;
                if !self.may_get_ahead(&backfill, &between) {
                    return Ok(true);
                }
            }
            Some(_) => {
                self.is_snapshot_outdated = false;
                self.read(Some(&backfill.position)).await?;
                if self.is_snapshot_outdated || self.copier.stop.is_cancelled() {
                    return Ok(false);
                }
            }
        }
        if !backfill.adopt_schemas(self.source, self.tasks).await? {
            return Ok(false);
        }
        backfill.run(self.copier, self.source, self.tasks).await.map(|()| true)
    }

    /// A run may not read past `to`, so backfilled tables get ahead of the rest. That is refused if
    /// DDL `between` the two positions concerns them. Warns either way.
    fn may_get_ahead(&self, backfill: &Backfill, between: &[Ddl]) -> bool {
        let obstacle = between.iter().find(|ddl| backfill.wanted.iter().any(|id| ddl.touches(id)));
        let has_targets = |id: &TableId| {
            let mut entries = self.tasks.iter().filter_map(|task| task.checkpoint.tables.get(id));
            entries.any(|entry| !entry.targets.is_empty())
        };
        self.copier.job.metrics.warn(backfill.wanted.iter().filter_map(|id| match obstacle {
            Some(ddl) => has_targets(id).then(|| {
                format!("{id} is incomplete: it must be copied, by a run that goes past the statement at {}", ddl.start)
            }),
            None => Some(format!("{id} had to be copied, so it is as of {}, which is later than `--to`", backfill.position)),
        }));
        obstacle.is_none()
    }

    /// Applies and commits up to `end`. Without one, until a table needs a backfill or the job is
    /// told to stop.
    async fn read(&mut self, end: Option<&Position>) -> Result<()> {
        let start = self.reached.as_ref().context("the job has no position")?;
        self.copier.job.metrics.note_position(start);
        let mut reader = match self.reader.take() {
            Some(reader) => reader,
            None => self.source.changes(start).await?,
        };
        self.subscribe(reader.as_mut());
        let (mut reading, mut at_boundary) = (ReadAhead::new(), true);
        self.read_ahead(&mut reading, reader, end);
        loop {
            // A stop waits for the end of the open transaction.
            let next = match at_boundary {
                true => self.copier.stop.run_until_cancelled(reading.join_next()).await.flatten(),
                false => reading.join_next().await,
            };
            let Some((mut reader, batch)) = next.transpose()? else { break };
            let Some(batch) = batch? else {
                self.reader = Some(reader);
                break;
            };
            at_boundary = batch.end.is_some();
            if batch.ddl.is_none() && !self.subscriptions.can_merge_at(batch.end.as_ref()) {
                let next = self.read_ahead(&mut reading, reader, end);
                self.apply(&batch).await?;
                if at_boundary {
                    self.commit_if(|task| task.schedule.is_due(next.is_finished())).await?;
                }
                continue;
            }
            // The subscriptions may change here, so the reader waits.
            self.apply(&batch).await?;
            let has_changed = match &batch.ddl {
                Some(ddl) => self.follow_ddl(ddl).await?,
                None => true,
            };
            if has_changed && end.is_none() && self.needs_backfill() {
                self.reader = Some(reader);
                break;
            }
            if has_changed {
                self.subscribe(reader.as_mut());
            }
            self.commit_if(|task| task.schedule.is_due(false)).await?;
            self.read_ahead(&mut reading, reader, end);
        }
        self.commit_if(|_| true).await
    }

    fn subscribe(&mut self, reader: &mut dyn ChangeReader) {
        self.subscriptions = Subscriptions::new(self.tasks, self.reached.as_ref());
        reader.subscribe(self.subscriptions.tables());
    }

    fn read_ahead(
        &self,
        reading: &mut ReadAhead,
        mut reader: Box<dyn ChangeReader>,
        end: Option<&Position>,
    ) -> AbortHandle {
        let (job, end) = (self.copier.job.clone(), end.cloned());
        let read = async move {
            let batch = reader.next(end.as_ref()).await;
            let images = batch.iter().flatten().flat_map(|batch| &batch.images);
            let changes = images.filter(|image| image.operation != Operation::UpdateBefore).count();
            job.throttle.pay(changes, &job.metrics).await;
            (reader, batch)
        };
        reading.spawn(read.in_current_span())
    }

    async fn apply(&mut self, batch: &LogBatch) -> Result<()> {
        let metrics = &self.copier.job.metrics;
        refuse_incomplete(batch, |table| self.subscriptions.table(table), self.source.advice())?;
        self.subscriptions.count(batch, metrics);
        for (index, task) in self.tasks.iter_mut().enumerate() {
            let (tables, span) = (self.subscriptions.of_sink(batch, index), task.span());
            let replays = task.checkpoint.replays_at(self.reached.as_ref());
            apply::apply(task, batch, &tables, replays).instrument(span).await?;
            task.checkpoint.log.sequence += batch.images.len() as u64;
        }
        if let Some(end) = &batch.end {
            metrics.note_applied(end.time().filter(|_| batch.end != self.reached));
            self.reached = Some(end.clone());
        }
        Ok(())
    }

    /// Each sink that the statement concerns commits before it and after it. Says whether there was one.
    async fn follow_ddl(&mut self, ddl: &Ddl) -> Result<bool> {
        let (after, mut is_news) = (ddl.end.as_ref().unwrap_or(&ddl.start), false);
        for task in self.tasks.iter_mut() {
            let effects = DdlEffects::of(&task.scope, &task.checkpoint, ddl);
            effects.iter().for_each(|effects| task.scope.warn(effects.warnings.clone()));
            if effects.as_ref().is_ok_and(DdlEffects::is_empty) {
                continue;
            }
            // Also before a statement that stops the job, so that the next run starts just there.
            task.checkpoint.advance(&ddl.start);
            task.commit().await?;
            let needing = |task: &SinkTask| {
                BTreeSet::from_iter(task.checkpoint.needing_backfill().map(|(id, _)| id.clone()))
            };
            let (needed_before, span) = (needing(task), task.span());
            executor::follow_ddl(task, ddl, &effects?, self.source).instrument(span).await?;
            task.checkpoint.advance(after);
            task.commit().await?;
            self.is_snapshot_outdated |=
                needed_before.iter().any(|id| ddl.touches(id)) || needing(task) != needed_before;
            is_news = true;
        }
        if is_news {
            tracing::info!("followed the statement at {}: {:.200}", ddl.start, ddl.text);
        }
        self.reached = Some(after.clone());
        Ok(is_news)
    }

    async fn commit_if(&mut self, is_due: impl Fn(&SinkTask) -> bool) -> Result<()> {
        let (Some(reached), mut has_committed) = (&self.reached, false) else { return Ok(()) };
        // A sink that has yet to make its first backfill has no position.
        for task in
            self.tasks.iter_mut().filter(|task| task.checkpoint.log.seen.is_some() && is_due(task))
        {
            task.checkpoint.advance(reached);
            pending_ddl::clear(task, reached);
            let span = task.span();
            let committed = async {
                task.commit().await?;
                executor::tighten(task, self.source).await
            };
            committed.instrument(span).await?;
            self.copier.job.metrics.note_position(reached);
            self.copier.job.metrics.reach(Stage::Committed);
            has_committed = true;
        }
        match has_committed.then(|| committed_by_all(self.tasks)).flatten() {
            Some(durable) => self.source.acknowledge(durable).await,
            None => Ok(()),
        }
    }
}

/// The earliest position that any sink still needs. A checkpoint's position moves only just before
/// its commit, so between commits this is durable.
fn committed_by_all(tasks: &[SinkTask]) -> Option<&Position> {
    Position::earliest(tasks.iter().filter_map(|task| task.checkpoint.start()))
}

/// Operators and sinks need whole rows. `table_of` names a subscription's table.
pub(crate) fn refuse_incomplete<'a>(
    batch: &LogBatch,
    table_of: impl Fn(usize) -> &'a TableId,
    advice: Advice,
) -> Result<(), Diagnostic> {
    let incomplete = batch
        .tables
        .iter()
        .filter_map(|rows| Some((rows.images[rows.missing.first()?.0], rows.table)));
    let Some((image, table)) = incomplete.min() else { return Ok(()) };
    let (id, position) = (table_of(table), batch.position_of(image));
    Err(Diagnostic::new(format!("a row of {id} at {position} is logged without all its columns"))
        .help(format!("{}, then {}", advice.full_images, Diagnostic::resnapshot(id))))
}
