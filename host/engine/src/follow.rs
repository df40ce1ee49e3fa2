//! A job that reads the log: copies what is not copied yet, then applies changes.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use millrace_model::{Copied, Diagnostic, Load, Position, Source};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::Stage;
use crate::apply::Applier;
use crate::copy::Copier;
use crate::course::Course;

const SNAPSHOT_COMMIT: Duration = Duration::from_secs(10);
/// Each commit to a change log makes files.
const APPEND_COMMIT: Duration = Duration::from_secs(30);
/// While more changes are waiting, one commit takes this many seconds' work.
const BACKLOG_COMMIT: Duration = Duration::from_secs(1);
/// A position without changes only has to stay ahead of the source's purging.
const IDLE_COMMIT: Duration = Duration::from_secs(10);

pub(crate) struct Follower<'a> {
    pub(crate) copier: Copier<'a>,
    pub(crate) course: Course,
    pub(crate) source: &'a mut dyn Source,
    pub(crate) load: &'a mut Box<dyn Load>,
    pub(crate) commit_interval: Option<Duration>,
}

impl Follower<'_> {
    /// Copies in stages, committing after each how far every table has come. Rows with a key may
    /// be copied at several moments: replaying the log from the first evens them out.
    pub(crate) async fn snapshot(&mut self) -> Result<()> {
        let (shared, course) = (self.copier.shared, &mut self.course);
        let tables: Vec<_> = shared.plan.flows.iter().map(|flow| flow.source.clone()).collect();
        let copied: Vec<_> = course.flows().map(|flow| flow.copied.clone()).collect();
        let mut snapshot =
            self.source.snapshot(&tables, &copied, self.copier.parallelism, true).await?;
        let position =
            snapshot.position.take().context("the source gave its snapshot no position")?;

        let pending = || (0..tables.len()).filter(|&flow| copied[flow] != Copied::All);
        let targets = |flow: usize| shared.plan.flows[flow].targets();
        let is_keyless = |flow: &usize| shared.plan.has_keyless_target(*flow);
        if let Some(flow) = pending().find(is_keyless).filter(|_| !snapshot.exact) {
            let message = format!(
                "{} has no key, so its copy needs an exact place in the binlog, which only the lock gives",
                tables[flow].table.id
            );
            return Err(Diagnostic::new(message)
                .help("grant RELOAD, raise `scan.snapshot.lock-timeout`, or exclude the table")
                .into());
        }
        let resumes = pending().any(|flow| course.flow(flow).position.is_some());
        if resumes || !snapshot.exact {
            course.state.job.boundary = Some(self.source.log_end().await?);
        }
        let once_only: Vec<_> =
            (0..tables.len()).map(|flow| course.is_once_only(&shared.plan, flow)).collect();
        course.update_flows(|index, flow| {
            if flow.position.is_none() || flow.copied != Copied::All && once_only[index] {
                flow.position = Some(position.clone());
            }
        });
        self.load.commit(&course.state.all_entries()?).await?;

        // Rows that cannot be written twice, and keys that are checked against each other, must all
        // come from one run. A keyless source table does, since it is one chunk.
        let is_whole = |flow: usize| {
            course.appends
                || targets(flow).any(|target| shared.stored[0][target].check_keys)
                || once_only[flow] && tables[flow].table.schema.key.is_some()
        };
        let stage = (!pending().any(is_whole)).then(|| {
            self.commit_interval.unwrap_or(SNAPSHOT_COMMIT).max(Duration::from_millis(100))
        });
        let label = course.appends.then(|| (position.to_string(), course.state.job.sequence));
        while course.needs_snapshot() {
            if let Some(stage) = stage {
                snapshot.cursor.pause_at(Instant::now() + stage).await;
            }
            self.copier
                .copy(&mut snapshot.readers, std::slice::from_mut(self.load), label.clone())
                .await?;
            let copied = snapshot.cursor.copied().await;
            course.update_flows(|index, flow| flow.copied = copied[index].clone());
            self.load.commit(&course.state.all_entries()?).await?;
            shared.progress.reach(Stage::Committed);
        }
        Ok(())
    }

    /// Applies changes up to the course's end, or until told to stop. Returns where it began and ended.
    pub(crate) async fn follow(&mut self) -> Result<(Position, Position)> {
        let (shared, stop, course) = (self.copier.shared, self.copier.stop, &mut self.course);
        let start = course.start().context("the job has no position")?;
        let end = match course.to.clone() {
            None if course.bounded => Some(self.source.log_end().await?),
            to => to,
        };
        let flows = shared.plan.flows.iter().zip(course.flows());
        let tables = flows
            .filter_map(|(flow, entry)| Some((flow.source.table.clone(), entry.position.clone()?)));
        let mut reader = self.source.changes(tables.collect(), start.clone(), end).await?;
        shared.progress.note_position(&start);

        // Dropping the set ends the task.
        let ((sender, mut stretches), mut task, throttled) =
            (mpsc::channel(1), JoinSet::new(), shared.clone());
        task.spawn(async move {
            while let Some(stretch) = reader.next().await.transpose() {
                let changed = |changes: &millrace_model::Changes| {
                    changes
                        .log
                        .iter()
                        .filter(|(operation, _)| {
                            *operation != millrace_model::Operation::UpdateBefore
                        })
                        .count()
                };
                throttled.throttle.pay(stretch.as_ref().map_or(0, changed)).await;
                let failed = stretch.is_err();
                if sender.send(stretch).await.is_err() || failed {
                    break;
                }
            }
        });

        let mut applier = Applier::new(shared, self.load.atomic_writer().await?);
        let interval = self.commit_interval.unwrap_or(if course.appends {
            APPEND_COMMIT
        } else {
            Duration::ZERO
        });
        let (mut reached, mut last_commit) = (start.clone(), Instant::now());
        let (mut has_changes, mut at_boundary) = (false, true);
        loop {
            // A stop waits for the end of the open transaction.
            let next = if at_boundary {
                stop.run_until_cancelled(stretches.recv()).await.flatten()
            } else {
                stretches.recv().await
            };
            let is_last = next.is_none();
            if let Some(changes) = next.transpose()? {
                let job = &mut course.state.job;
                let replays =
                    job.boundary.as_ref().is_some_and(|boundary| !reached.includes(boundary));
                applier.apply(&changes, job.sequence, replays).await?;
                job.sequence += changes.log.len() as u64;
                has_changes |= !changes.log.is_empty();
                at_boundary = changes.end.is_some();
                reached = changes.end.unwrap_or(reached);
            } else if !stop.is_cancelled() || !at_boundary {
                // The reader is gone: at the end, unless it panicked.
                task.join_next().await.transpose()?;
            }
            let due = match (has_changes, stretches.is_empty()) {
                (false, _) => IDLE_COMMIT,
                (true, false) => interval.max(BACKLOG_COMMIT),
                (true, true) => interval,
            };
            if at_boundary && (is_last || last_commit.elapsed() >= due) {
                course.state.job.position = Some(reached.clone());
                applier.writer.flush().await?;
                self.load.commit(&course.state.job_entries()?).await?;
                shared.progress.note_position(&reached);
                shared.progress.reach(Stage::Committed);
                (has_changes, last_commit) = (false, Instant::now());
            }
            if is_last {
                return Ok((start, reached));
            }
        }
    }
}
