//! Runs a snapshot's readers, lanes and writers.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use millrace_model::{BatchReader, Load};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::Interrupted;
use crate::lane::{self, Shared};
use crate::write::WriterTask;

/// Batches that wait for a lane, and for a writer. Full queues are what slows the source.
const LANE_QUEUE: usize = 1;
const WRITER_QUEUE: usize = 6;

/// What a snapshot's rows get in a change log: its position and sequence number.
pub(crate) type Label = Option<(String, u64)>;

pub(crate) struct Copier<'a> {
    pub(crate) shared: &'a Arc<Shared>,
    pub(crate) parallelism: usize,
    /// The job's own folder.
    pub(crate) folder: &'a Path,
    pub(crate) stop: &'a CancellationToken,
}

impl Copier<'_> {
    /// Copies until every reader ends or pauses, and leaves the rows ready to be committed.
    /// No task outlives the call.
    pub(crate) async fn copy(
        &self,
        readers: &mut Vec<Box<dyn BatchReader>>,
        loads: &mut [Box<dyn Load>],
        label: Label,
    ) -> Result<()> {
        let mut tasks = JoinSet::new();
        let work = async {
            let mut queues = vec![Vec::new(); loads.len()];
            for (sink, load) in loads.iter_mut().enumerate() {
                let writers = load.writers(self.parallelism).await?;
                let count = writers.len();
                for writer in writers {
                    let (sender, queue) = mpsc::channel(WRITER_QUEUE);
                    let (task, shared) =
                        (WriterTask::new(sink, writer, count, self.folder), self.shared.clone());
                    tasks.spawn(async move { task.run(&shared, queue).await.map(|()| None) });
                    queues[sink].push(sender);
                }
            }
            for mut reader in readers.drain(..) {
                let ((sender, batches), shared) = (mpsc::channel(LANE_QUEUE), self.shared.clone());
                tasks.spawn(async move {
                    while let Some(batch) = reader.next().await? {
                        shared.throttle.pay(batch.rows.num_rows()).await;
                        if sender.send(batch).await.is_err() {
                            break;
                        }
                    }
                    Ok(Some(reader))
                });
                let (shared, queues, label) = (self.shared.clone(), queues.clone(), label.clone());
                tasks.spawn_blocking(move || {
                    lane::run(&shared, batches, &queues, &label).map(|()| None)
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
            self.shared.sandbox.interrupt();
            tasks.shutdown().await;
        }
        result
    }
}
