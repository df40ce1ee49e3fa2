//! Starts a job's tasks, and commits if all of them succeed.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use millrace_model::{BatchReader, Load, Writer};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::lane::{self, Shared, Stored};
use crate::write::WriterTask;
use crate::{Job, Progress};

/// Batches that wait for a lane, and for a writer. Full queues are what slows the source.
const LANE_QUEUE: usize = 1;
const WRITER_QUEUE: usize = 6;

pub struct Outcome {
    /// The snapshot's place in the source's log, if known.
    pub position: Option<String>,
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
    /// Creates every target, then copies the rows. `state` is the job's own folder, which is
    /// made only if it is needed. Once the commit has begun, `stop` is too late.
    pub async fn run(
        self,
        state: &Path,
        progress: Arc<Progress>,
        stop: &CancellationToken,
    ) -> Result<Outcome> {
        let Job { plan, parallelism, mut source, mut sinks, mut sandbox, components, text } = self;
        sandbox.save_cache();
        let shared =
            Arc::new(Shared { stored: Stored::for_plan(&plan), plan, components, text, progress });
        let plan = &shared.plan;

        let (mut loads, mut tasks) = (Vec::new(), JoinSet::new());
        let copy = async {
            let mut writers = Vec::new();
            for (sink, planned) in sinks.iter_mut().zip(&plan.sinks) {
                sink.create(&planned.placements).await?;
                let (load, opened) = sink.open(&planned.placements, parallelism).await?;
                loads.push((load, planned.location.as_str()));
                writers.push(opened);
            }
            let tables: Vec<_> = plan.flows.iter().map(|flow| flow.source.clone()).collect();
            let snapshot = source.snapshot(&tables, parallelism).await?;
            spawn(&mut tasks, &shared, snapshot.readers, writers, state);
            while let Some(task) = tasks.join_next().await {
                task??;
            }
            Ok(Outcome { position: snapshot.position })
        };
        let copied =
            stop.run_until_cancelled(copy).await.unwrap_or_else(|| Err(Interrupted.into()));
        sandbox.interrupt();
        tasks.shutdown().await;
        settle(loads, copied).await
    }
}

fn spawn(
    tasks: &mut JoinSet<Result<()>>,
    shared: &Arc<Shared>,
    readers: Vec<Box<dyn BatchReader>>,
    writers: Vec<Vec<Box<dyn Writer>>>,
    state: &Path,
) {
    let mut queues = vec![Vec::new(); writers.len()];
    for (sink, writers) in writers.into_iter().enumerate() {
        let count = writers.len();
        for writer in writers {
            let (sender, queue) = mpsc::channel(WRITER_QUEUE);
            let (task, shared) = (WriterTask::new(sink, writer, count, state), shared.clone());
            tasks.spawn(async move { task.run(&shared, queue).await });
            queues[sink].push(sender);
        }
    }
    for mut reader in readers {
        let (sender, batches) = mpsc::channel(LANE_QUEUE);
        tasks.spawn(async move {
            while let Some(batch) = reader.next().await? {
                if sender.send(batch).await.is_err() {
                    break;
                }
            }
            Ok(())
        });
        let (shared, queues) = (shared.clone(), queues.clone());
        tasks.spawn_blocking(move || lane::run(&shared, batches, &queues));
    }
}

/// Commits each load for as long as all is well, and aborts the rest.
async fn settle(loads: Vec<(Box<dyn Load>, &str)>, mut result: Result<Outcome>) -> Result<Outcome> {
    for (load, location) in loads {
        if result.is_ok() {
            result = load
                .commit()
                .await
                .with_context(|| format!("cannot commit to {location}"))
                .and(result);
        } else if let Err(error) = load.abort().await {
            log::warn!("cannot clean up in {location}: {error:#}");
        }
    }
    result
}
