//! Runs a planned job.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use millrace_model::{Copied, Load, Position, Sink, Source};
use tokio_util::sync::CancellationToken;

use crate::Stage;
use crate::copy::Copier;
use crate::follow::Follower;
use crate::lane::{Shared, Stored};
use crate::{Job, Progress};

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

impl Job {
    /// Creates every target, then moves the rows. `folder` is the job's own, and is made only if
    /// it is needed. `stop` interrupts a snapshot, and ends the reading of the log with a commit.
    pub async fn run(
        self,
        folder: &Path,
        progress: Arc<Progress>,
        stop: &CancellationToken,
    ) -> Result<Outcome> {
        let Job {
            plan,
            parallelism,
            commit_interval,
            throttle,
            course,
            mut source,
            mut sinks,
            mut sandbox,
            components,
            text,
        } = self;
        sandbox.save_cache();
        let (stored, appends_changes) =
            (Stored::for_plan(&plan), course.as_ref().is_some_and(|course| course.appends));
        let shared = Arc::new(Shared {
            stored,
            appends_changes,
            throttle,
            sandbox,
            plan,
            components,
            text,
            progress,
        });
        let copier = Copier { shared: &shared, parallelism, folder, stop };

        let mut loads = Vec::new();
        let result = async {
            for (sink, planned) in sinks.iter_mut().zip(&shared.plan.sinks) {
                loads.push(
                    sink.open(
                        &planned.placements,
                        course.as_ref().map(|course| course.job.as_str()),
                    )
                    .await?,
                );
            }
            shared.progress.reach(Stage::Claimed);
            let Some(mut course) = course else {
                return snapshot(&copier, source.as_mut(), &mut sinks, &mut loads).await;
            };
            ensure!(
                sinks[0].progress(&course.job).await? == course.stored,
                "another run has just moved the job on"
            );
            // First, since a table's progress is void from the moment that its target is made anew.
            loads[0].commit(&course.state.all_entries()?).await?;
            shared.progress.reach(Stage::Begun);
            sinks[0].create(&shared.plan.sinks[0].placements).await?;
            let mut follower = Follower {
                copier,
                course,
                source: source.as_mut(),
                load: &mut loads[0],
                commit_interval,
            };
            if follower.course.needs_snapshot() {
                follower.snapshot().await?;
            }
            let (start, end) = follower.follow().await?;
            Ok(Outcome { start: Some(start), end: Some(end) })
        };
        let result = result.await;
        for (load, sink) in loads.into_iter().zip(&shared.plan.sinks) {
            if let Err(error) = load.close().await {
                log::warn!("cannot clean up in {}: {error:#}", sink.location);
            }
        }
        result
    }
}

async fn snapshot(
    copier: &Copier<'_>,
    source: &mut dyn Source,
    sinks: &mut [Box<dyn Sink>],
    loads: &mut [Box<dyn Load>],
) -> Result<Outcome> {
    let plan = &copier.shared.plan;
    let begin = async {
        for (sink, planned) in sinks.iter_mut().zip(&plan.sinks) {
            sink.create(&planned.placements).await?;
        }
        let tables: Vec<_> = plan.flows.iter().map(|flow| flow.source.clone()).collect();
        source
            .snapshot(&tables, &vec![Copied::Nothing; tables.len()], copier.parallelism, false)
            .await
    };
    let mut snapshot = copier.stop.run_until_cancelled(begin).await.ok_or(Interrupted)??;
    copier.copy(&mut snapshot.readers, loads, None).await?;
    for (load, sink) in loads.iter_mut().zip(&plan.sinks) {
        load.commit(&Default::default())
            .await
            .with_context(|| format!("cannot commit to {}", sink.location))?;
    }
    Ok(Outcome { start: snapshot.position.clone(), end: snapshot.position })
}
