//! Runs a snapshot's readers, lanes and writers, each as a task of its own.

use std::sync::Arc;

use anyhow::Result;
use millrace_model::{
    BatchReader, Position, Reading, Snapshot, SnapshotRequest, Source, SourceTable, TableId,
};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::destination::Destinations;
use super::lane;
use super::writer::{Parcel, WriterTask};
use crate::runtime::{JobContext, cpu, unless_stopped};
use crate::sink::SinkTask;

/// Batches that wait for a lane, and for a writer. Full queues are what slows the source.
const LANE_QUEUE: usize = 1;
const WRITER_QUEUE: usize = 4;

/// A reader's task gives its reader back, so that a later stage can go on with it.
type Running = JoinSet<Result<Option<Box<dyn BatchReader>>>>;

#[derive(Clone, Copy)]
pub(crate) struct Copier<'a> {
    pub(crate) job: &'a Arc<JobContext>,
    pub(crate) stop: &'a CancellationToken,
}

/// What the sinks need of each table between them. A dead letter needs the whole row, and so does
/// a table that a sink has yet to plan with this schema.
pub(crate) fn readings(tasks: &[SinkTask], tables: &[SourceTable]) -> Vec<Reading> {
    let reading = |SourceTable { table, .. }: &SourceTable| {
        let needs = tasks.iter().filter(|task| task.scope.selects(&table.id)).map(|task| {
            let flow =
                task.dataflow.flows.get(&table.id).filter(|flow| flow.source.table == *table);
            let mut reading = flow.map(|flow| flow.reading()).unwrap_or_default();
            reading.unused.retain(|_| !task.dataflow.dead_letters);
            reading
        });
        needs.reduce(Reading::or).unwrap_or_default()
    };
    tables.iter().map(reading).collect()
}

impl Copier<'_> {
    /// Opening may wait for a lock, so a stop interrupts it.
    pub(crate) async fn open_snapshot(
        self,
        source: &mut dyn Source,
        request: SnapshotRequest<'_>,
    ) -> Result<Snapshot> {
        unless_stopped(self.stop, source.snapshot(request)).await
    }

    /// Copies all of a snapshot of `tables`, and leaves the rows ready to be committed. In a change
    /// log they stand at `position`.
    pub(crate) async fn copy_all(
        self,
        snapshot: &mut Snapshot,
        tables: Vec<TableId>,
        tasks: &mut [SinkTask],
        position: Option<&Position>,
    ) -> Result<()> {
        let destinations = Arc::new(Destinations::new(tables, tasks, position));
        self.copy_to(&mut snapshot.readers, tasks, &destinations).await
    }

    /// Copies until every reader ends or pauses. Nothing that it has started outlives the call.
    pub(super) async fn copy_to(
        self,
        readers: &mut Vec<Box<dyn BatchReader>>,
        tasks: &mut [SinkTask],
        destinations: &Arc<Destinations>,
    ) -> Result<()> {
        let mut running = Running::new();
        let work = async {
            let mut queues = Vec::new();
            for (sink, task) in tasks.iter_mut().enumerate() {
                queues.push(self.start_writers(task, sink, destinations, &mut running).await?);
            }
            for reader in readers.drain(..) {
                self.start_lane(reader, queues.clone(), destinations.clone(), &mut running);
            }
            drop(queues);
            while let Some(ended) = running.join_next().await {
                readers.extend(ended??);
            }
            Ok(())
        };
        let result = unless_stopped(self.stop, work).await;
        if result.is_err() {
            self.job.components.interrupt();
            running.shutdown().await;
        }
        result
    }

    /// Gives each writer's queue. `sink` is the task's index among the destinations.
    async fn start_writers(
        self,
        task: &mut SinkTask,
        sink: usize,
        destinations: &Arc<Destinations>,
        running: &mut Running,
    ) -> Result<Vec<mpsc::Sender<Parcel>>> {
        if !destinations.sinks[sink].wanted.contains(&true) {
            return Ok(Vec::new());
        }
        let writers =
            task.client.session()?.backfill_writers(self.job.pipeline.parallelism).await?;
        let count = writers.len();
        let start = |writer| {
            let (sender, queue) = mpsc::channel(WRITER_QUEUE);
            let (job, destinations) = (self.job.clone(), destinations.clone());
            let writing = async move {
                let writer = WriterTask::new(writer, count, &job.folder);
                writer.run(&job, &destinations.sinks[sink], queue).await.map(|()| None)
            };
            running.spawn(writing.instrument(task.span()));
            sender
        };
        Ok(writers.into_iter().map(start).collect())
    }

    fn start_lane(
        self,
        mut reader: Box<dyn BatchReader>,
        queues: Vec<Vec<mpsc::Sender<Parcel>>>,
        destinations: Arc<Destinations>,
        running: &mut Running,
    ) {
        let ((sender, batches), job) = (mpsc::channel(LANE_QUEUE), self.job.clone());
        let reading = async move {
            while let Some(batch) = reader.next().await? {
                job.throttle.pay(batch.rows.num_rows(), &job.metrics).await;
                if sender.send(batch).await.is_err() {
                    break;
                }
            }
            Ok(Some(reader))
        };
        running.spawn(reading.in_current_span());
        let job = self.job.clone();
        cpu::spawn_on_thread(running, async move {
            lane::run(&job, &destinations, batches, &queues).await.map(|()| None)
        });
    }
}
