//! The loop of a job that reads the log: it applies changes, follows DDL, commits, and takes turns
//! with the backfill whenever a table needs one.
//!
//! One reader serves all sinks. It reads the next batch while this one is applied.

mod apply;
mod chores;
mod compact;
mod subscriptions;
mod turns;

use std::iter::zip;

use anyhow::{Context, Result};
use chores::Chores;
use millrace_model::{
    Advice, ChangeReader, Ddl, Diagnostic, LogBatch, Operation, Position, Source, TableId,
};
use subscriptions::Subscriptions;
use tokio::task::{AbortHandle, JoinSet};
use tracing::Instrument;

use crate::backfill::{Backfill, Copier, Round, first_copy};
use crate::evolution::{DdlEffects, executor, pending_ddl};
use crate::review::Reviews;
use crate::runtime::Stage;
use crate::sink::SinkTask;

/// The task that reads ahead. Dropping the set ends it.
type ReadAhead = JoinSet<(Box<dyn ChangeReader>, Result<Option<LogBatch>>)>;

pub(crate) struct Stream<'a> {
    copier: Copier<'a>,
    source: &'a mut dyn Source,
    tasks: &'a mut [SinkTask],
    /// Where the user has told the run to end.
    to: Option<Position>,
    /// The run ends once it has caught up.
    is_bounded: bool,
    /// How far the log has been applied; `None` before the job's first position.
    reached: Option<Position>,
    /// While it is not reading ahead.
    reader: Option<Box<dyn ChangeReader>>,
    subscriptions: Subscriptions,
    /// While a table needs one.
    backfill: Option<Backfill<'a>>,
    /// It waits for the log to reach its position. DDL that concerns it ends it.
    round: Option<Round>,
    /// Under `to`: the position of the backfilled tables.
    ahead: Option<Position>,
    /// The statements that have been read since the backfill last looked at the source.
    recent_ddl: Vec<Ddl>,
    lost_races: u32,
    chores: Chores,
}

impl<'a> Stream<'a> {
    pub(crate) fn new(
        copier: Copier<'a>,
        source: &'a mut dyn Source,
        tasks: &'a mut [SinkTask],
        to: Option<Position>,
        is_bounded: bool,
    ) -> Self {
        Stream {
            copier,
            source,
            is_bounded: is_bounded || to.is_some(),
            to,
            reached: committed_by_all(tasks).cloned(),
            chores: Chores::new(tasks),
            tasks,
            reader: None,
            subscriptions: Subscriptions::default(),
            backfill: None,
            round: None,
            ahead: None,
            recent_ddl: Vec::new(),
            lost_races: 0,
        }
    }

    /// Goes on until it is told to stop, until `to`, or if it is bounded until it has caught up.
    /// Gives the positions at which it began and ended.
    pub(crate) async fn run(mut self) -> Result<(Option<Position>, Option<Position>)> {
        if self.reached.is_none() {
            self.reached = Some(self.source.current_position().await?);
            self.give_first_positions().await?;
        }
        let start = self.reached.clone();
        while !self.copier.stop.is_cancelled() {
            self.chores.look(self.tasks).await?;
            let end = match self.to.clone() {
                None if self.is_bounded || self.has_other_work() => {
                    Some(self.source.log_end().await?)
                }
                to => to,
            };
            self.read(end.as_ref()).await?;
            if end.is_none() || self.copier.stop.is_cancelled() {
                continue;
            }
            self.give_first_positions().await?;
            self.chores.work(self.tasks, self.source).await?;
            if self.needs_backfill() && self.take_turn().await? {
                continue;
            }
            // Targets get their exact schemas with a commit, which a quiet source would not bring.
            if self.backfill.take().is_some() {
                self.commit_if(|_| true).await?;
            }
            self.copier.job.metrics.note_backfills(Default::default());
            if self.is_bounded {
                return Ok((start, self.reached));
            }
        }
        match self.is_bounded && self.needs_backfill() {
            true => Err(Diagnostic::interrupted().into()),
            false => Ok((start, self.reached)),
        }
    }

    fn needs_backfill(&self) -> bool {
        self.tasks.iter().any(|task| task.checkpoint.needing_backfill().next().is_some())
    }

    /// Whether something waits for the job to catch up with the log.
    fn has_other_work(&self) -> bool {
        self.backfill.is_some()
            || self.needs_backfill()
            || self.chores.are_waiting()
            || self.tasks.iter().any(|task| task.checkpoint.log.seen.is_none())
    }

    /// Applies and commits up to `end`. Without one, until there is other work or the job is told
    /// to stop.
    async fn read(&mut self, end: Option<&Position>) -> Result<()> {
        let start = self.reached.as_ref().context("the job has no position")?;
        self.copier.job.metrics.note_position(start);
        // Between the rounds of a backfill, a quiet source has nothing to apply or commit.
        if self.backfill.is_some() && end.is_some_and(|end| start.includes(end)) {
            return self.commit_if(|task| task.schedule.is_due(false)).await;
        }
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
            let has_chores = at_boundary && end.is_none() && self.chores.look(self.tasks).await?;
            if batch.ddl.is_none()
                && !has_chores
                && !self.subscriptions.can_merge_at(batch.end.as_ref())
            {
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
            if has_chores || has_changed && end.is_none() && self.needs_backfill() {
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
        if let Some(window) = self.round.as_mut().and_then(Round::window) {
            self.subscriptions.add_window(window);
        }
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
        if let Some(window) = self.round.as_mut().and_then(Round::window) {
            self.subscriptions.show_to_window(batch, window);
        }
        for (index, task) in self.tasks.iter_mut().enumerate() {
            let (mut tables, span) = (self.subscriptions.of_sink(batch, index), task.span());
            let mut parts = Vec::new();
            for &table in &tables {
                parts.push(first_copy::copied_part(self.source, task, table).await?);
            }
            for ((_, images), part) in zip(&mut tables, &parts) {
                *images = part.as_ref().unwrap_or(images);
            }
            tables.retain(|(_, images)| !images.images.is_empty());
            let replays = task.checkpoint.replays_at(self.reached.as_ref());
            let mut no_reviews = Reviews::default();
            let reviews = self
                .backfill
                .as_mut()
                .map_or(&mut no_reviews, |backfill| &mut backfill.reviews[index]);
            apply::apply(task, batch, &tables, replays, reviews).instrument(span).await?;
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
            let span = task.span();
            executor::follow_ddl(task, ddl, &effects?, self.source).instrument(span).await?;
            task.checkpoint.advance(after);
            task.commit().await?;
            is_news = true;
        }
        if is_news {
            tracing::info!("followed the statement at {}: {:.200}", ddl.start, ddl.text);
        }
        if let Some(backfill) = &mut self.backfill {
            backfill.note_ddl(ddl);
            self.recent_ddl.push(ddl.clone());
        }
        self.round.take_if(|round| is_news || round.is_touched_by(ddl));
        self.reached = Some(after.clone());
        Ok(is_news)
    }

    async fn commit_if(&mut self, is_due: impl Fn(&SinkTask) -> bool) -> Result<()> {
        let (Some(reached), mut has_committed) = (&self.reached, false) else { return Ok(()) };
        // A sink that is new to the job has no position yet.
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
