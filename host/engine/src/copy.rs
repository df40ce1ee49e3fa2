//! Runs a snapshot's readers, lanes and writers.

use std::sync::{Arc, PoisonError};

use anyhow::Result;
use millrace_model::{BatchReader, Reading, SourceTable, TableId};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::Interrupted;
use crate::branch::Branch;
use crate::lane::{self, Share};
use crate::wiring::Shared;
use crate::write::WriterTask;

/// Batches that wait for a lane, and for a writer. Full queues are what slows the source.
const LANE_QUEUE: usize = 1;
const WRITER_QUEUE: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct Copier<'a> {
    pub(crate) shared: &'a Arc<Shared>,

    pub(crate) stop: &'a CancellationToken,
}

/// The tables of a copy, and each sink's share in them.
pub(crate) type Cargo = Arc<(Vec<TableId>, Vec<Share>)>;

/// What the sinks need of each table between them. A dead letter needs the whole row, and so does
/// a table that a sink has yet to plan with this schema.
pub(crate) fn readings(branches: &[Branch], tables: &[SourceTable]) -> Vec<Reading> {
    let reading = |SourceTable { table, .. }: &SourceTable| {
        let needs = branches.iter().filter(|branch| branch.selects(&table.id)).map(|branch| {
            let flow =
                branch.wiring.flows.get(&table.id).filter(|flow| flow.source.table == *table);
            let mut reading = flow.map(|flow| flow.reading()).unwrap_or_default();
            reading.unused.retain(|_| !branch.wiring.dead_letters);
            reading
        });
        needs.reduce(Reading::or).unwrap_or_default()
    };
    tables.iter().map(reading).collect()
}

impl Copier<'_> {
    /// Copies until every reader ends or pauses, and leaves the rows ready to be committed.
    /// No task outlives the call.
    pub(crate) async fn copy(
        self,
        readers: &mut Vec<Box<dyn BatchReader>>,
        branches: &mut [Branch],
        cargo: &Cargo,
    ) -> Result<()> {
        let mut tasks = JoinSet::new();
        let work = async {
            let mut queues = vec![Vec::new(); branches.len()];
            for (sink, branch) in branches
                .iter_mut()
                .enumerate()
                .filter(|(sink, _)| cargo.1[*sink].wanted.contains(&true))
            {
                let writers = branch.load()?.writers(self.shared.pipeline.parallelism).await?;
                let count = writers.len();
                for writer in writers {
                    let (sender, queue) = mpsc::channel(WRITER_QUEUE);
                    let (task, shared, cargo) = (
                        WriterTask::new(writer, count, &self.shared.folder),
                        self.shared.clone(),
                        cargo.clone(),
                    );
                    tasks.spawn(async move {
                        task.run(&shared, &cargo.1[sink], queue).await.map(|()| None)
                    });
                    queues[sink].push(sender);
                }
            }
            for mut reader in readers.drain(..) {
                let ((sender, batches), shared) = (mpsc::channel(LANE_QUEUE), self.shared.clone());
                tasks.spawn(async move {
                    while let Some(batch) = reader.next().await? {
                        shared.throttle.pay(batch.rows.num_rows(), &shared.progress).await;
                        if sender.send(batch).await.is_err() {
                            break;
                        }
                    }
                    Ok(Some(reader))
                });
                let (shared, queues, cargo) = (self.shared.clone(), queues.clone(), cargo.clone());
                tasks.spawn_blocking(move || {
                    lane::run(&shared, (&cargo.0, &cargo.1), batches, &queues).map(|()| None)
                });
            }
            drop(queues);
            while let Some(task) = tasks.join_next().await {
                readers.extend(task??);
            }
            Ok(())
        };
        let result =
            self.stop.run_until_cancelled(work).await.unwrap_or_else(|| Err(Interrupted.into()));
        if result.is_err() {
            self.shared.sandbox.lock().unwrap_or_else(PoisonError::into_inner).interrupt();
            tasks.shutdown().await;
        }
        result
    }
}
