//! Runs a snapshot's readers, lanes and writers, each as a task of its own.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use millrace_model::{
    BatchReader, Position, Reading, Snapshot, SnapshotRequest, Source, SourceTable, TableId, Writer,
};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::destination::{Destinations, Use};
use super::phases::is_wanted;
use super::writer::{Parcel, WriterTask};
use super::{first_copy, lane};
use crate::runtime::{JobContext, Party, cpu, unless_stopped_for};
use crate::sink::SinkTask;

/// Batches that wait for a lane, and for a writer. Full queues are what slows the source.
const LANE_QUEUE: usize = 1;
const WRITER_QUEUE: usize = 4;

/// How long a short step may go on once the job is told to stop, so that the job ends in order.
pub(super) const GRACE: Duration = Duration::from_secs(2);

/// What a task gives back, so that a later copy can go on with it.
enum Returned {
    Nothing,
    /// It has paused.
    Reader(Box<dyn BatchReader>),
    /// With the index of its sink.
    Writer(usize, Box<dyn Writer>),
}

type Running = JoinSet<Result<Returned>>;

/// The backfill writers of each sink, which are kept from one copy to the next.
#[derive(Default)]
pub(super) struct Writers(BTreeMap<usize, Vec<Box<dyn Writer>>>);

/// When a copy ends before its readers do.
#[derive(Clone, Copy, Default)]
pub(super) struct Limits {
    /// From then on, each reader pauses before its next batch.
    pub(super) pause_at: Option<Instant>,
    /// How long the copy may go on after the job is told to stop.
    pub(super) grace: Duration,
}

#[derive(Clone, Copy)]
pub(crate) struct Copier<'a> {
    pub(crate) job: &'a Arc<JobContext>,
    pub(crate) stop: &'a CancellationToken,
}

/// What the sinks need of each table between them. A dead letter needs the whole row, and so does
/// a table that a sink has yet to plan with this schema. A check of keys needs the source's own, and
/// so does a first copy into a change log.
pub(crate) fn readings(tasks: &[SinkTask], tables: &[SourceTable]) -> Vec<Reading> {
    let reading = |SourceTable { table, .. }: &SourceTable| {
        let needs = tasks.iter().filter(|task| task.scope.selects(&table.id)).map(|task| {
            let flow =
                task.dataflow.flows.get(&table.id).filter(|flow| flow.source.table == *table);
            let mut reading = flow.map(|flow| flow.reading()).unwrap_or_default();
            let needs_key = task.dataflow.targets_of(&table.id).any(|target| target.check_keys)
                || (first_copy::applies(task, &table.id) || task.needs_exact_rounds(&table.id))
                    && task.scope.has_checkpoint();
            let key = table.schema.key_columns();
            let identifies = |column: &usize| needs_key && (key.is_empty() || key.contains(column));
            reading.unused.retain(|column| !task.dataflow.dead_letters && !identifies(column));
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
        let opening = self.job.metrics.waits.on(Party::Source, source.snapshot(request));
        unless_stopped_for(self.stop, GRACE, opening).await
    }

    /// Copies all of a snapshot of `tables`, and leaves the rows ready to be committed. In a change
    /// log they stand at `position`.
    pub(crate) async fn copy_all(
        self,
        snapshot: &mut Snapshot,
        tables: &[TableId],
        tasks: &mut [SinkTask],
        position: Option<&Position>,
    ) -> Result<()> {
        let destinations =
            Destinations::new(tables.into(), tasks, (position, None), |sink, table| {
                let used = Use { is_written: true, marks: Default::default() };
                is_wanted(&tasks[sink], &tables[table]).then_some(used)
            });
        self.copy(
            &mut snapshot.readers,
            tasks,
            &destinations,
            &mut Writers::default(),
            Limits::default(),
        )
        .await?;
        snapshot.cursor.close().await
    }

    /// Copies until every reader ends or pauses, and leaves those that have paused in `readers`.
    /// Nothing that it has started outlives the call.
    pub(super) async fn copy(
        self,
        readers: &mut Vec<Box<dyn BatchReader>>,
        tasks: &mut [SinkTask],
        destinations: &Arc<Destinations>,
        writers: &mut Writers,
        limits: Limits,
    ) -> Result<()> {
        let mut running = Running::new();
        let work = async {
            let mut queues = Vec::new();
            for (sink, task) in tasks.iter_mut().enumerate() {
                queues.push(
                    self.start_writers(task, sink, destinations, writers, &mut running).await?,
                );
            }
            for reader in readers.drain(..) {
                self.start_lane(reader, queues.clone(), destinations.clone(), limits, &mut running);
            }
            drop(queues);
            while let Some(ended) = running.join_next().await {
                match ended?? {
                    Returned::Nothing => {}
                    Returned::Reader(reader) => readers.push(reader),
                    Returned::Writer(sink, writer) => {
                        writers.0.entry(sink).or_default().push(writer)
                    }
                }
            }
            Ok(())
        };
        let result = unless_stopped_for(self.stop, limits.grace, work).await;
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
        kept: &mut Writers,
        running: &mut Running,
    ) -> Result<Vec<mpsc::Sender<Parcel>>> {
        if destinations.sinks[sink].uses.iter().all(Option::is_none) {
            return Ok(Vec::new());
        }
        let writers = match kept.0.remove(&sink) {
            Some(writers) => writers,
            None => task.client.session()?.backfill_writers(self.job.pipeline.parallelism).await?,
        };
        let count = writers.len();
        let start = |writer| {
            let (sender, queue) = mpsc::channel(WRITER_QUEUE);
            let (job, destinations) = (self.job.clone(), destinations.clone());
            let writing = async move {
                let writer = WriterTask::new(writer, count, &job.folder);
                Ok(Returned::Writer(
                    sink,
                    writer.run(&job, &destinations.sinks[sink], queue).await?,
                ))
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
        limits: Limits,
        running: &mut Running,
    ) {
        let ((sender, batches), job) = (mpsc::channel(LANE_QUEUE), self.job.clone());
        let reading = async move {
            while let Some(batch) = job.metrics.waits.on(Party::Source, reader.next()).await? {
                job.throttle.pay(batch.rows.num_rows(), &job.metrics).await;
                if sender.send(batch).await.is_err() {
                    break;
                }
                if limits.pause_at.is_some_and(|time| Instant::now() >= time) {
                    return Ok(Returned::Reader(reader));
                }
            }
            Ok(Returned::Nothing)
        };
        running.spawn(reading.in_current_span());
        let job = self.job.clone();
        cpu::spawn_on_thread(running, async move {
            lane::run(&job, &destinations, batches, &queues).await.map(|()| Returned::Nothing)
        });
    }
}
