//! The loop of a job that reads the log: it applies changes, follows DDL, commits, and takes turns
//! with the backfill whenever a table needs one.
//!
//! One reader serves all sinks. It reads the next batch while this one is applied.

mod apply;
mod batch;
mod chores;
mod compact;
pub(crate) mod partial;
mod subscriptions;
mod turns;

use anyhow::{Context, Result};
use chores::Chores;
use millrace_model::{ChangeReader, Ddl, Diagnostic, LogBatch, Operation, Position, Source};
use subscriptions::Subscriptions;
use tokio::task::{AbortHandle, JoinSet};
use tracing::Instrument;

use crate::backfill::{Backfill, Copier, Round, repairs};
use crate::cascade::{self, Doubts, Graph, ancestry};
use crate::evolution::{DdlEffects, executor, pending_ddl};
use crate::runtime::{Party, Stage};
use crate::sink::{SinkTask, versions};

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
    /// No transaction has been applied in part.
    is_at_boundary: bool,
    subscriptions: Subscriptions,
    /// These two have one item for each task.
    graphs: Vec<Graph>,
    doubts: Vec<Doubts>,
    /// While a table needs one.
    backfill: Option<Backfill<'a>>,
    /// It waits for the log to reach its position. DDL that concerns it ends it.
    round: Option<Round>,
    /// Under `to`: the position of the backfilled tables.
    ahead: Option<Position>,
    /// The statements that have been read since the backfill last looked at the source.
    recent_ddl: Vec<Ddl>,
    lost_races: u32,
    /// How many rounds in a row have been given up over changes that they could not be shown.
    lost_rounds: u32,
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
            reached: committed_by_all(tasks).cloned(),
            chores: Chores::new(tasks, is_bounded || to.is_some()),
            graphs: Vec::new(),
            doubts: tasks.iter().map(Doubts::new).collect(),
            is_at_boundary: true,
            to,
            tasks,
            reader: None,
            subscriptions: Subscriptions::default(),
            backfill: None,
            round: None,
            ahead: None,
            recent_ddl: Vec::new(),
            lost_races: 0,
            lost_rounds: 0,
        }
    }

    /// Goes on until it is told to stop, until `to`, or if it is bounded until it has caught up.
    /// Gives the positions at which it began and ended.
    pub(crate) async fn run(mut self) -> Result<(Option<Position>, Option<Position>)> {
        if self.reached.is_none() {
            self.reached = Some(self.source.current_position().await?);
            self.give_first_positions().await?;
        }
        let (start, waits) = (self.reached.clone(), &self.copier.job.metrics.waits);
        while !self.copier.stop.is_cancelled() {
            self.chores.look(self.tasks).await?;
            if self.chores.is_cut_over {
                tracing::info!("the job ends, since it is being cut over");
                break;
            }
            // The time is taken first, so that whatever has committed by then is before `end`.
            let time = match self.to.is_none() && self.has_other_work() {
                true => versions::source_time(self.tasks, self.source).await?,
                false => None,
            };
            let end = match self.to.clone() {
                None if self.is_bounded || self.has_other_work() => {
                    Some(waits.on(Party::Source, self.source.log_end()).await?)
                }
                to => to,
            };
            self.read(end.as_ref()).await?;
            if end.is_none() || self.copier.stop.is_cancelled() {
                continue;
            }
            self.give_first_positions().await?;
            if time.is_some() {
                versions::catch_up(self.tasks, time);
                // A sink that is written again after a crash must then get the same times.
                self.commit_if(|task| {
                    task.checkpoint.log.may_be_ahead && task.scope.rule().keeps_history()
                })
                .await?;
            }
            self.chores.work(self.tasks, self.source).await?;
            if self.needs_backfill() && self.take_turn().await? {
                continue;
            }
            // Targets get their exact schemas with a commit, which a quiet source would not bring.
            if self.backfill.take().is_some() {
                self.load_ancestries().await?;
                for task in self.tasks.iter_mut() {
                    cascade::make_indexes(task).await?;
                }
                self.commit_if(|_| true).await?;
            }
            self.copier.job.metrics.note_backfills(Default::default());
            if self.is_bounded {
                self.tasks.iter().for_each(repairs::warn_of_unrepaired);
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
            self.copier.job.metrics.note_lag(None);
            return self.commit_if(|task| task.schedule.is_due(false)).await;
        }
        let mut reader = match self.reader.take() {
            Some(reader) => reader,
            None => {
                self.copier.job.metrics.waits.on(Party::Source, self.source.changes(start)).await?
            }
        };
        self.subscribe(reader.as_mut()).await?;
        let mut reading = ReadAhead::new();
        self.read_ahead(&mut reading, reader, end);
        loop {
            // A stop waits for the end of the open transaction.
            let next = match self.is_at_boundary {
                true => self.copier.stop.run_until_cancelled(reading.join_next()).await.flatten(),
                false => reading.join_next().await,
            };
            let Some((mut reader, batch)) = next.transpose()? else { break };
            let Some(mut batch) = batch? else {
                self.reader = Some(reader);
                break;
            };
            let at_boundary = batch.end.is_some();
            let has_chores = at_boundary && end.is_none() && self.chores.look(self.tasks).await?;
            if batch.ddl.is_none()
                && !has_chores
                && !self.subscriptions.can_merge_at(batch.end.as_ref())
            {
                let next = self.read_ahead(&mut reading, reader, end);
                self.apply(&mut batch).await?;
                if at_boundary {
                    self.commit_if(|task| task.schedule.is_due(next.is_finished())).await?;
                }
                continue;
            }
            // The subscriptions may change here, so the reader waits.
            self.apply(&mut batch).await?;
            let has_changed = match &batch.ddl {
                Some(ddl) => self.follow_ddl(ddl).await?,
                None => true,
            };
            if has_chores || has_changed && end.is_none() && self.needs_backfill() {
                self.reader = Some(reader);
                break;
            }
            if has_changed {
                self.subscribe(reader.as_mut()).await?;
            }
            self.commit_if(|task| task.schedule.is_due(false)).await?;
            self.read_ahead(&mut reading, reader, end);
        }
        self.commit_if(|_| true).await
    }

    async fn load_ancestries(&mut self) -> Result<()> {
        let reached = self.reached.as_ref().context("the job has no position")?;
        ancestry::load_missing(self.tasks, self.source, reached).await
    }

    async fn subscribe(&mut self, reader: &mut dyn ChangeReader) -> Result<()> {
        self.load_ancestries().await?;
        self.graphs = self.tasks.iter().map(Graph::of).collect();
        self.subscriptions = Subscriptions::new(self.tasks, &self.graphs, self.reached.as_ref());
        if let Some(window) = self.round.as_mut().and_then(Round::window) {
            self.subscriptions.add_window(window);
        }
        self.source
            .recall(self.tasks.iter().flat_map(|task| task.checkpoint.known_tables()).collect())
            .await;
        reader.subscribe(self.subscriptions.tables());
        Ok(())
    }

    /// The positions before `end` up to which targets may be ahead, in order. A batch ends at each,
    /// since some checks are off for all of a batch that begins before one.
    fn boundaries(&mut self, end: Option<&Position>) -> Vec<Position> {
        let is_passed = |position: &Position| {
            self.reached.as_ref().is_some_and(|reached| reached.includes(position))
        };
        self.tasks.iter_mut().for_each(|task| task.read_ahead.retain(|_, until| !is_passed(until)));
        let boundaries = self
            .tasks
            .iter()
            .flat_map(|task| task.read_ahead.values().chain(&task.checkpoint.log.replay_boundary));
        let mut ordered = Vec::<Position>::new();
        for boundary in boundaries
            .filter(|boundary| !is_passed(boundary) && end.is_none_or(|end| end.includes(boundary)))
        {
            if !ordered.contains(boundary) {
                ordered.insert(
                    ordered.partition_point(|earlier| boundary.includes(earlier)),
                    boundary.clone(),
                );
            }
        }
        ordered
    }

    fn read_ahead(
        &mut self,
        reading: &mut ReadAhead,
        mut reader: Box<dyn ChangeReader>,
        end: Option<&Position>,
    ) -> AbortHandle {
        let (job, boundaries, end) = (self.copier.job.clone(), self.boundaries(end), end.cloned());
        let read = async move {
            let mut batch = Ok(None);
            for until in boundaries.iter().map(Some).chain([end.as_ref()]) {
                if matches!(batch, Ok(None)) {
                    batch = job.metrics.waits.on(Party::Source, reader.next(until)).await;
                }
            }
            let images = batch.iter().flatten().flat_map(|batch| &batch.images);
            let changes = images.filter(|image| image.operation != Operation::UpdateBefore).count();
            job.throttle.pay(changes, &job.metrics).await;
            (reader, batch)
        };
        reading.spawn(read.in_current_span())
    }

    /// Each sink that the statement concerns commits before it and after it. Says whether there was one.
    async fn follow_ddl(&mut self, ddl: &Ddl) -> Result<bool> {
        let (after, mut is_news) = (ddl.end.as_ref().unwrap_or(&ddl.start), false);
        for task in self.tasks.iter_mut() {
            let effects = DdlEffects::of(&task.scope, &task.checkpoint, ddl);
            let ancestries = ancestry::Updates::of(task, ddl);
            task.scope.warn(effects.warnings.clone());
            if effects.is_empty() && ancestries.is_empty() {
                continue;
            }
            // Also before a statement that stops the job, so that the next run starts just there.
            task.checkpoint.advance(&ddl.start);
            task.commit().await?;
            versions::catch_up(std::slice::from_mut(task), after.time().map(|time| time - 1));
            let (span, party) = (task.span(), task.party());
            let followed = async {
                executor::follow_ddl(task, ddl, &effects, self.source).await?;
                ancestries.apply(task, ddl, self.source).await
            };
            self.copier.job.metrics.waits.on(party, followed.instrument(span)).await?;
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
        self.round.take_if(|round| is_news || round.tables().any(|id| ddl.touches(id)));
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
            let (span, party) = (task.span(), task.party());
            let committed = async {
                task.commit().await?;
                executor::tighten(task, self.source).await
            };
            self.copier.job.metrics.waits.on(party, committed.instrument(span)).await?;
            self.copier.job.metrics.note_position(reached);
            self.copier.job.metrics.reach(Stage::Committed);
            has_committed = true;
        }
        if let Some(durable) = has_committed.then(|| committed_by_all(self.tasks)).flatten() {
            let metrics = &self.copier.job.metrics;
            metrics.waits.on(Party::Source, self.source.acknowledge(durable)).await?;
            metrics.note_retention(metrics.waits.on(Party::Source, self.source.retention()).await?);
        }
        Ok(())
    }
}

/// The earliest position that any sink still needs. A checkpoint's position moves only just before
/// its commit, so between commits this is durable.
fn committed_by_all(tasks: &[SinkTask]) -> Option<&Position> {
    Position::earliest(tasks.iter().filter_map(|task| task.checkpoint.start()))
}
