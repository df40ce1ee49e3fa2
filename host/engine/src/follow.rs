//! A job that reads the log: applies changes, follows DDL, and copies tables when they are due.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use millrace_model::{ChangeReader, Changes, Ddl, Operation, Position, Source, Table, TableId};
use tokio::task::{AbortHandle, JoinSet};

use crate::apply::Stretch;
use crate::branch::Branch;
use crate::copy::Copier;
use crate::state::earliest;
use crate::{Outcome, Stage};

/// While more changes are waiting, one commit takes this many seconds' work.
const BACKLOG_COMMIT: Duration = Duration::from_secs(1);
/// A position without changes only has to stay ahead of the source's purging.
const IDLE_COMMIT: Duration = Duration::from_secs(10);

type Reading = JoinSet<(Box<dyn ChangeReader>, Result<Option<Changes>>)>;

pub(crate) struct Follower<'a> {
    pub(crate) copier: Copier<'a>,
    pub(crate) source: &'a mut dyn Source,
    pub(crate) branches: &'a mut [Branch],
    pub(crate) to: Option<Position>,
    /// How far the log has been read; `None` before the first copy.
    pub(crate) reached: Option<Position>,
    reader: Option<Box<dyn ChangeReader>>,
    subscriptions: Vec<Subscription>,
    /// Up to here some sink is ahead of another, and a table is decoded once for each.
    apart_until: Option<Position>,
    /// Whether a statement that was read has concerned a table that is due for a copy.
    pub(crate) due_have_changed: bool,
}

struct Subscription {
    table: Arc<Table>,
    from: Position,
    branches: Vec<usize>,
    /// No earlier subscription has the table, so this one counts its rows.
    counts: bool,
}

impl<'a> Follower<'a> {
    pub(crate) fn new(
        copier: Copier<'a>,
        source: &'a mut dyn Source,
        branches: &'a mut [Branch],
        to: Option<Position>,
    ) -> Self {
        let reached = earliest(branches.iter().filter_map(|branch| branch.state.start())).cloned();
        Follower {
            copier,
            source,
            branches,
            to,
            reached,
            reader: None,
            subscriptions: Vec::new(),
            apart_until: None,
            due_have_changed: false,
        }
    }

    /// Goes on up to the run's end, or until told to stop.
    pub(crate) async fn run(mut self, is_bounded: bool) -> Result<Outcome> {
        if self.reached.is_none() {
            self.copy_due().await?;
        }
        let start = self.reached.clone();
        while !self.copier.stop.is_cancelled() {
            // A copy waits until the job has caught up, so that the log need not be read back to it.
            let end = match self.to.clone() {
                None if is_bounded || self.has_due() => Some(self.source.log_end().await?),
                to => to,
            };
            self.read(end.as_ref()).await?;
            if end.is_none() || self.copier.stop.is_cancelled() {
                continue;
            }
            let has_due = self.has_due();
            if has_due {
                self.copy_due().await?;
            }
            if self.to.is_some() || is_bounded && !has_due {
                break;
            }
        }
        Ok(Outcome { start, end: self.reached })
    }

    fn has_due(&self) -> bool {
        self.branches.iter().any(|branch| branch.state.due().next().is_some())
    }

    /// Reads and commits up to `end`. Without one, until a table is due or the job is told to stop.
    pub(crate) async fn read(&mut self, end: Option<&Position>) -> Result<()> {
        let start = self.reached.as_ref().context("the job has no position")?;
        self.copier.shared.progress.note_position(start);
        let mut reader = match self.reader.take() {
            Some(reader) => reader,
            None => self.source.changes(start).await?,
        };
        self.subscribe(reader.as_mut());
        // Dropping the set ends the task.
        let (mut reading, mut at_boundary) = (Reading::new(), true);
        self.read_ahead(&mut reading, reader, end);
        loop {
            // A stop waits for the end of the open transaction.
            let next = match at_boundary {
                true => self.copier.stop.run_until_cancelled(reading.join_next()).await.flatten(),
                false => reading.join_next().await,
            };
            let Some((mut reader, changes)) = next.transpose()? else { break };
            let Some(changes) = changes? else {
                self.reader = Some(reader);
                break;
            };
            at_boundary = changes.end.is_some();
            let have_met = self
                .apart_until
                .as_ref()
                .zip(changes.end.as_ref())
                .is_some_and(|(until, end)| end.includes(until));
            if changes.ddl.is_none() && !have_met {
                let next = self.read_ahead(&mut reading, reader, end);
                self.apply(&changes).await?;
                if at_boundary {
                    self.commit_if(|branch| is_time_to_commit(branch, next.is_finished())).await?;
                }
                continue;
            }
            self.apply(&changes).await?;
            let is_news = match &changes.ddl {
                Some(ddl) => self.follow_ddl(ddl).await?,
                None => true,
            };
            if is_news && end.is_none() && self.has_due() {
                self.reader = Some(reader);
                break;
            }
            if is_news {
                self.subscribe(reader.as_mut());
            }
            self.commit_if(|branch| is_time_to_commit(branch, false)).await?;
            self.read_ahead(&mut reading, reader, end);
        }
        self.commit_if(|_| true).await
    }

    fn read_ahead(
        &self,
        reading: &mut Reading,
        mut reader: Box<dyn ChangeReader>,
        end: Option<&Position>,
    ) -> AbortHandle {
        let (shared, end) = (self.copier.shared.clone(), end.cloned());
        reading.spawn(async move {
            let changes = reader.next(end.as_ref()).await;
            let log = changes.iter().flatten().flat_map(|changes| &changes.log);
            shared
                .throttle
                .pay(
                    log.filter(|(operation, _)| *operation != Operation::UpdateBefore).count(),
                    &shared.progress,
                )
                .await;
            (reader, changes)
        })
    }

    /// Sinks that are at the same place in a table share its decoding.
    fn subscribe(&mut self, reader: &mut dyn ChangeReader) {
        let (mut subscriptions, mut by_name) =
            (Vec::<Subscription>::new(), HashMap::<&TableId, Vec<usize>>::new());
        self.apart_until = None;
        for (index, branch) in self.branches.iter().enumerate() {
            for (id, flow) in &branch.wiring.flows {
                let Some(own) =
                    branch.state.tables.get(id).and_then(|entry| branch.state.position(entry))
                else {
                    continue;
                };
                let from =
                    self.reached.as_ref().filter(|reached| reached.includes(own)).unwrap_or(own);
                let known = by_name.entry(id).or_default();
                let is_alike = |&&own: &&usize| {
                    subscriptions[own].from == *from
                        && *subscriptions[own].table == flow.source.table
                };
                if let Some(&shared) = known.iter().find(is_alike) {
                    subscriptions[shared].branches.push(index);
                    continue;
                }
                for other in
                    known.iter().map(|&own| &subscriptions[own].from).filter(|other| *other != from)
                {
                    self.apart_until =
                        Some(from.clone().later(Some(other)).later(self.apart_until.as_ref()));
                }
                let table = Arc::new(flow.source.table.clone());
                subscriptions.push(Subscription {
                    table,
                    from: from.clone(),
                    branches: vec![index],
                    counts: known.is_empty(),
                });
                known.push(subscriptions.len() - 1);
            }
        }
        reader.subscribe(
            subscriptions.iter().map(|own| (own.table.clone(), own.from.clone())).collect(),
        );
        self.subscriptions = subscriptions;
    }

    async fn apply(&mut self, changes: &Changes) -> Result<()> {
        let subscribed = changes
            .batches
            .iter()
            .map(|(batch, images)| (&self.subscriptions[batch.table], &batch.rows, &images[..]));
        for (subscription, _, images) in
            subscribed.clone().filter(|(subscription, ..)| subscription.counts)
        {
            let changed = images
                .iter()
                .filter(|&&image| changes.log[image as usize].0 != Operation::UpdateBefore);
            self.copier.shared.progress.source(&subscription.table.id).add(changed.count(), 0);
        }
        for (index, branch) in self.branches.iter_mut().enumerate() {
            let own = subscribed
                .clone()
                .filter(|(subscription, ..)| subscription.branches.contains(&index));
            let stretch = Stretch {
                changes,
                batches: own
                    .map(|(subscription, rows, images)| (&subscription.table.id, rows, images))
                    .collect(),
                appends: branch.appends(),
                commit_interval: branch.sink.abilities().commit_interval,
                replays: branch.state.replays(self.reached.as_ref()),
                wiring: &branch.wiring,
                state: &branch.state,
            };
            let patience =
                branch.applier.as_mut().context("the sink is not open")?.apply(&stretch).await?;
            branch.patience = branch.patience.into_iter().chain(patience).min();
            branch.state.job.sequence += changes.log.len() as u64;
        }
        if let Some(end) = &changes.end {
            self.copier
                .shared
                .progress
                .note_applied(end.time.filter(|_| changes.end != self.reached));
        }
        self.reached = changes.end.clone().or(self.reached.take());
        Ok(())
    }

    /// Each sink commits before the statement and after it. Says whether it concerned any.
    async fn follow_ddl(&mut self, ddl: &Ddl) -> Result<bool> {
        let (after, mut is_news) = (ddl.end.as_ref().unwrap_or(&ddl.start), false);
        for branch in self.branches.iter_mut() {
            let Some(fates) = branch.fates(ddl).transpose() else { continue };
            branch.state.advance(&ddl.start);
            branch.commit().await?;
            let fates = fates?;
            branch.tighten_complete(self.source).await?;
            let risky = fates.tables.iter().filter(|(id, fate)| {
                fate.as_ref().is_some_and(|fate| fate.needs_check) && branch.selects(id)
            });
            if let risky @ [_, ..] = &Vec::from_iter(risky.map(|(id, _)| id.clone()))[..] {
                branch.shared.progress.warn(self.source.check_log(risky).await?);
            }
            let was_due: BTreeSet<_> = branch.state.due().map(|(id, _)| id.clone()).collect();
            let moves = branch.succeed(ddl, &fates).await?;
            branch.change(&moves, BTreeSet::new(), self.source).await?;
            branch.state.advance(after);
            branch.commit().await?;
            self.due_have_changed |= was_due.iter().any(|id| ddl.touches(id))
                || !branch.state.due().map(|(id, _)| id).eq(&was_due);
            is_news = true;
        }
        if is_news {
            log::info!("followed the statement at {}: {:.200}", ddl.start, ddl.text);
        }
        self.reached = Some(after.clone());
        Ok(is_news)
    }

    async fn commit_if(&mut self, is_due: impl Fn(&Branch) -> bool) -> Result<()> {
        let Some(reached) = &self.reached else { return Ok(()) };
        // A sink that has yet to make its first copy has no place in the log.
        for branch in self
            .branches
            .iter_mut()
            .filter(|branch| branch.state.job.seen.is_some() && is_due(branch))
        {
            branch.state.advance(reached);
            branch.settle_doubts(reached);
            branch.commit().await?;
            branch.tighten(self.source).await?;
            branch.shared.progress.note_position(reached);
            branch.shared.progress.reach(Stage::Committed);
        }
        Ok(())
    }
}

fn is_time_to_commit(branch: &Branch, has_backlog: bool) -> bool {
    let wait = branch
        .patience
        .map_or(IDLE_COMMIT, |own| if has_backlog { own.max(BACKLOG_COMMIT) } else { own });
    branch.last_commit.elapsed() >= wait
}
