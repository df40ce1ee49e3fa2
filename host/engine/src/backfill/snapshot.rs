//! The copy of a `snapshot` job: all tables as of one moment, in one commit.

use std::iter::zip;
use std::slice;
use std::time::Duration;

use anyhow::Result;
use millrace_model::{Position, Source, TableId, Timing};
use tokio::time::Instant;

use super::copy::{Copier, Limits, Writers};
use super::phases;
use super::round::{self, Read, Round};
use crate::evolution::{executor, placement, save_modes};
use crate::review::Reviews;
use crate::runtime::unless_stopped;
use crate::sink::SinkTask;

/// How long a review works before the job looks whether it has been told to stop.
const REVIEW_STEP: Duration = Duration::from_secs(1);

/// Gives the snapshot's position, if the source knows it.
pub(crate) async fn run(
    copier: Copier<'_>,
    source: &mut dyn Source,
    tasks: &mut [SinkTask],
) -> Result<Option<Position>> {
    let mut reviews = Vec::from_iter(tasks.iter().map(|_| Reviews::default()));
    for (task, reviews) in zip(tasks.iter_mut(), &mut reviews) {
        phases::bookmark_outdated(task).await?;
        reviews.refresh(task);
    }
    // Tables without a key are read once before, to archive the rows that their copy will not bring back.
    read_for_marks(copier, source, tasks, &mut reviews).await?;
    let is_keyless_due = |task: &SinkTask, reviews: &Reviews| {
        task.dataflow.flows.keys().any(|id| reviews.holds_up(task, id, true))
    };
    review(copier, tasks, &mut reviews, is_keyless_due).await?;
    let reads = needed_reads(tasks, &reviews);
    let position = copy(copier, source, tasks, &mut reviews, reads, Timing::OneMoment).await?;
    for task in tasks.iter_mut() {
        task.commit().await?;
    }
    for reviews in &mut reviews {
        reviews.note_all_written();
    }
    review(copier, tasks, &mut reviews, |_, reviews| !reviews.is_idle()).await?;
    for task in tasks {
        save_modes::swap_shadows(task).await?;
        placement::build_indexes(task).await?;
    }
    Ok(position)
}

/// Removes the old rows that a split's tasks have not written again, in a sink that takes no changes.
pub(crate) async fn sweep_after_split(
    copier: Copier<'_>,
    source: &mut dyn Source,
    task: &mut SinkTask,
) -> Result<()> {
    let unswept = Vec::from_iter(task.checkpoint.needing_backfill().map(|(id, _)| id.clone()));
    if unswept.is_empty() {
        return Ok(());
    }
    let mut reviews = [Reviews::default()];
    reviews[0].refresh(task);
    read_for_marks(copier, source, slice::from_mut(task), &mut reviews).await?;
    review(copier, slice::from_mut(task), &mut reviews, |_, reviews| !reviews.is_idle()).await?;
    unswept.iter().for_each(|id| phases::end(task, id));
    task.commit().await?;
    executor::tighten(task, source).await
}

async fn read_for_marks(
    copier: Copier<'_>,
    source: &mut dyn Source,
    tasks: &mut [SinkTask],
    reviews: &mut [Reviews],
) -> Result<()> {
    loop {
        let mut reads = needed_reads(tasks, reviews);
        reads.retain(|read| !read.is_written());
        if reads.is_empty() {
            return Ok(());
        }
        copy(copier, source, tasks, reviews, reads, Timing::FromNow).await?;
    }
}

fn needed_reads(tasks: &[SinkTask], reviews: &[Reviews]) -> Vec<Read> {
    let flow_of = |id: &TableId| tasks.iter().find_map(|task| task.dataflow.flows.get(id));
    round::needed_reads(tasks, reviews, |id| Some(flow_of(id)?.source.estimated_rows))
}

async fn copy(
    copier: Copier<'_>,
    source: &mut dyn Source,
    tasks: &mut [SinkTask],
    reviews: &mut [Reviews],
    reads: Vec<Read>,
    timing: Timing<'_>,
) -> Result<Option<Position>> {
    let mut round = Round::open(copier, source, tasks, reads, (Some(timing), None, false)).await?;
    let position = round.position().cloned();
    let (cursors, _) = round
        .copy(
            copier,
            source,
            tasks,
            position.as_ref(),
            (&mut Writers::default(), Limits::default()),
        )
        .await?;
    round.note_marks(reviews, &cursors);
    Ok(position)
}

async fn review(
    copier: Copier<'_>,
    tasks: &mut [SinkTask],
    reviews: &mut [Reviews],
    is_due: impl Fn(&SinkTask, &Reviews) -> bool,
) -> Result<()> {
    for (task, reviews) in zip(tasks, reviews) {
        while is_due(task, reviews) {
            unless_stopped(copier.stop, reviews.advance(task, [Instant::now() + REVIEW_STEP; 2]))
                .await?;
            copier.job.metrics.beat();
        }
    }
    Ok(())
}
