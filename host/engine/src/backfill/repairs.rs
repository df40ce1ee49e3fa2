//! Starts the backfills that make up for what tables have missed.
//!
//! A backfill that is under way ends first. Starting it over at every gap might never let it end.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use millrace_model::{Source, TableId};
use tokio::time::Instant;

use super::requests;
use crate::checkpoint::{Missed, TableEntry};
use crate::sink::SinkTask;

/// A run that is to end repairs a table this often. Even the first repair brings it past the run's start.
const MOST_IN_A_BOUNDED_RUN: u32 = 3;
/// The pause between one table's repairs doubles from a second, up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// One sink's.
pub(crate) struct Repairs {
    is_bounded: bool,
    /// How often each table has been repaired in this run, and when that last began.
    begun: BTreeMap<TableId, (u32, Instant)>,
}

impl Repairs {
    pub(crate) fn new(is_bounded: bool) -> Self {
        Repairs { is_bounded, begun: BTreeMap::new() }
    }

    pub(crate) fn due(&self, task: &SinkTask) -> BTreeSet<TableId> {
        let is_due = |(id, entry): &(&TableId, &TableEntry)| {
            let Some(tracked) = entry.phase.tracked().filter(|tracked| tracked.missed.is_some())
            else {
                return false;
            };
            // Until its ancestors have all their rows, the table goes on missing cascades.
            let mut ancestors = tracked
                .cascades()
                .into_iter()
                .flat_map(|cascades| &cascades.keys)
                .map(|key| &key.parent);
            let is_waiting = entry.phase.has_begun_backfill() && !tracked.lacks_schema
                || ancestors.any(|parent| {
                    task.checkpoint.tables.get(parent).is_some_and(|entry| {
                        entry.phase.has_begun_backfill()
                            && entry.phase.needs_backfill()
                            && parent != *id
                    })
                });
            task.dataflow.flows.contains_key(id) && !is_waiting && self.has_rested(id)
        };
        task.checkpoint.tables.iter().filter(is_due).map(|(id, _)| id.clone()).collect()
    }

    fn has_rested(&self, id: &TableId) -> bool {
        self.begun.get(id).is_none_or(|(count, last)| match self.is_bounded {
            true => *count < MOST_IN_A_BOUNDED_RUN,
            false => {
                last.elapsed() >= Duration::from_secs(1 << (count - 1).min(6)).min(LONGEST_PAUSE)
            }
        })
    }

    /// Comes between two commits.
    pub(crate) async fn begin(
        &mut self,
        task: &mut SinkTask,
        source: &mut dyn Source,
    ) -> Result<()> {
        let tables = self.due(task);
        if tables.is_empty() {
            return Ok(());
        }
        let has_all_rows = |id: &&TableId| {
            let tracked = task.checkpoint.tracked(id).filter(|_| task.checkpoint.is_backfilled(id));
            tracked.is_some_and(|tracked| {
                tracked.missed == Some(Missed::Deletes) && !tracked.is_uncopied
            })
        };
        let pruned = Vec::from_iter(tables.iter().filter(has_all_rows).cloned());
        requests::restart_backfills(task, &tables, source).await?;
        for id in &pruned {
            task.checkpoint
                .tracked_mut(id)
                .into_iter()
                .for_each(|tracked| tracked.is_pruning = true);
        }
        requests::commit_restart(task, &tables).await?;
        for id in tables {
            let count = self.begun.get(&id).map_or(1, |(count, _)| count + 1);
            self.begun.insert(id, (count, Instant::now()));
        }
        Ok(())
    }
}

/// For the end of a bounded run.
pub(crate) fn warn_of_unrepaired(task: &SinkTask) {
    let tables =
        task.checkpoint.tables.iter().filter(|(id, _)| task.dataflow.flows.contains_key(id));
    let unrepaired = tables
        .filter(|(_, entry)| entry.phase.tracked().is_some_and(|tracked| tracked.missed.is_some()));
    task.scope.warn(unrepaired.map(|(id, _)| {
        format!("{id} has all changes from before this run, and the next run backfills it for later ones")
    }));
}
