//! One share of a split job. Its rows commit with its receipt, under a lease of its own, so a
//! second attempt either finds the receipt or fences the first.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::zip;
use std::sync::Arc;

use anyhow::{Result, ensure};
use millrace_model::{
    Diagnostic, KeyCursor, Position, SnapshotRequest, Source, SourceTable, StagingStore, Timing,
    Worker,
};
use millrace_plan::Pipeline;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{Piece, RECEIPT, Receipt, SPLIT_AGAIN, Split, store};
use crate::backfill::{Copier, readings};
use crate::checkpoint::Checkpoint;
use crate::evolution::{leaks, placement};
use crate::job::{Connections, Job, Outcome, Request, Role};
use crate::runtime::{Metrics, Stage, unless_stopped};
use crate::sink::{SinkTask, versions};

pub struct Task<'a> {
    /// With only the sinks that still wait for the share.
    job: Job,
    split: &'a Split,
    index: usize,
}

/// The pieces of a share, as the source has their tables now.
#[derive(Default)]
struct Share<'a> {
    pieces: Vec<&'a Piece>,
    /// One for each piece.
    tables: Vec<SourceTable>,
    /// Indices of the split's tables that are no longer as planned.
    skipped: Vec<usize>,
}

impl<'a> Task<'a> {
    /// Writes nothing.
    pub async fn open(
        pipeline: Arc<Pipeline>,
        split: &'a Split,
        index: usize,
        connections: Connections,
        metrics: Arc<Metrics>,
    ) -> Result<Self> {
        let count = split.shares.len();
        ensure!(
            index < count,
            Diagnostic::new(format!("there is no task {index}")).help(format!(
                "the job is split into {count}, so `--index` is from 0 to {}",
                count - 1
            ))
        );
        let request = Request { role: Role::Part, ..Request::default() };
        let mut job = Job::open(pipeline, &split.name, &request, connections, metrics).await?;
        for mut sink in std::mem::take(&mut job.tasks) {
            if is_awaited(split, index, &mut sink).await? {
                job.tasks.push(sink);
            }
        }
        Ok(Task { job, split, index })
    }

    pub fn is_done(&self) -> bool {
        self.job.tasks.is_empty()
    }

    /// With `takes_over`, an attempt that is alive is fenced where the sink allows that.
    pub async fn run(
        mut self,
        takes_over: bool,
        staging: &dyn StagingStore,
        stop: &CancellationToken,
    ) -> Result<Outcome> {
        let span = self.job.context.span();
        let work = async {
            unless_stopped(stop, self.take_leases(takes_over)).await?;
            let share = self.plan_share().await?;
            let moment = self.copy(&share, stop).await?;
            self.commit(share.skipped, moment, staging).await?;
            Ok(Outcome { start: Some(self.split.position.clone()), end: None })
        };
        let result = work.instrument(span).await;
        self.job.close(result).await
    }

    async fn take_leases(&mut self, takes_over: bool) -> Result<()> {
        self.job.context.components.save_cache();
        for sink in &mut self.job.tasks {
            let lease = sink.scope.receipt_name(self.index);
            if takes_over {
                sink.client.try_fence(&lease).await?;
            }
            sink.client.open(Some(&lease), Some(&self.split.id), sink.checkpoint.start()).await?;
            // The job may have started over, or another attempt may have ended, since `open`.
            let stored =
                sink.client.read_checkpoint(&sink.scope.checkpoint_name(Worker::ALONE)).await?;
            sink.checkpoint = Checkpoint::read(&stored)?;
            ensure!(is_awaited(self.split, self.index, sink).await?, Diagnostic::taken_over());
        }
        self.job.context.metrics.reach(Stage::Begun);
        Ok(())
    }

    async fn plan_share(&mut self) -> Result<Share<'a>> {
        let (split, source, mut share) = (self.split, self.job.source.as_mut(), Share::default());
        let pieces = &split.shares[self.index];
        let wanted =
            pieces.iter().map(|piece| split.tables[piece.table].table.id.clone()).collect();
        let described = source.describe_existing(&wanted).await?.tables;
        let described =
            BTreeMap::from_iter(described.iter().map(|source| (&source.table.id, &source.table)));
        for piece in pieces {
            let mut planned = split.tables[piece.table].clone();
            let actual = described.get(&planned.table.id).copied();
            if let Some(actual) = actual.filter(|_| split.format_version == 1) {
                planned.table.schema.copy_derivations(&actual.schema);
            }
            if actual == Some(&planned.table) {
                share.pieces.push(piece);
                share.tables.push(planned);
            } else {
                share.skipped.push(piece.table);
            }
        }
        for sink in &mut self.job.tasks {
            plan_sink(sink, split, &share.tables, source).await?;
        }
        Ok(share)
    }

    /// Gives the position of the rows, if it must be exact.
    async fn copy(
        &mut self,
        share: &Share<'_>,
        stop: &CancellationToken,
    ) -> Result<Option<Position>> {
        let Job { context, source, tasks: sinks, .. } = &mut self.job;
        let ids = Vec::from_iter(share.tables.iter().map(|source| source.table.id.clone()));
        let is_keyless =
            |index: &usize| sinks.iter().any(|sink| sink.dataflow.has_keyless_target(&ids[*index]));
        let keyless = Vec::from_iter((0..ids.len()).filter(is_keyless));
        let mut readings = readings(sinks, &share.tables);
        zip(&mut readings, &share.pieces)
            .for_each(|(reading, piece)| reading.through.clone_from(&piece.through));
        let cursors = share
            .pieces
            .iter()
            .map(|piece| piece.after.clone().map_or(KeyCursor::Start, KeyCursor::After));
        let request = SnapshotRequest {
            tables: &share.tables,
            readings: &readings,
            cursors: &Vec::from_iter(cursors),
            parallelism: context.pipeline.parallelism,
            timing: if keyless.is_empty() { Timing::FromNow } else { Timing::Exact(&keyless) },
            skips_altered: false,
            budget: None,
        };
        let copier = Copier { job: context, stop };
        let mut snapshot = copier.open_snapshot(source.as_mut(), request).await?;
        let time = versions::source_time(sinks, source.as_mut()).await?;
        versions::catch_up(sinks, time);
        // A change log's rows must not seem later than the changes that follow them.
        copier.copy_all(&mut snapshot, &ids, sinks, Some(&self.split.position)).await?;
        Ok(snapshot.position)
    }

    async fn commit(
        &mut self,
        skipped: Vec<usize>,
        moment: Option<Position>,
        staging: &dyn StagingStore,
    ) -> Result<()> {
        let (context, mut letters) = (&self.job.context, None);
        if context.dead_letters.length() > 0 {
            let name = letters.insert(format!(
                "rejected-{}-{}",
                self.index,
                uuid::Uuid::new_v4().simple()
            ));
            store(staging, name, std::fs::read(context.dead_letters.path())?).await?;
        }
        let skipped_ids = skipped.iter().map(|&table| &self.split.tables[table].table.id);
        context.metrics.warn(
            skipped_ids
                .map(|id| format!("{id} has changed since the split, and is left to `commit`")),
        );
        let receipt = Receipt {
            split: self.split.id.clone(),
            moment,
            end: self.job.source.log_end().await?,
            skipped,
            letters,
        };
        let entries = [(RECEIPT.into(), serde_json::to_string(&receipt)?)].into();
        for sink in &mut self.job.tasks {
            sink.commit_entries(&entries).await?;
        }
        Ok(())
    }
}

async fn is_awaited(split: &Split, index: usize, sink: &mut SinkTask) -> Result<bool> {
    Ok(split.is_pending_in(sink)? && split.receipt(sink, index).await?.is_none())
}

/// Plans those of `tables` that the sink waits for, into the targets that the split has made.
async fn plan_sink(
    sink: &mut SinkTask,
    split: &Split,
    tables: &[SourceTable],
    source: &mut dyn Source,
) -> Result<()> {
    for SourceTable { table, estimated_rows } in tables {
        if sink
            .checkpoint
            .tables
            .get(&table.id)
            .is_some_and(|entry| entry.phase.has_begun_backfill())
        {
            sink.dataflow
                .flows
                .insert(table.id.clone(), sink.scope.derive(table.clone(), *estimated_rows)?);
        }
    }
    leaks::check_share(sink, &split.tables);
    let needed =
        BTreeSet::from_iter(sink.dataflow.flows.values().flat_map(|flow| flow.targets().cloned()));
    let targets = split.targets.get(sink.scope.index).into_iter().flatten();
    placement::place(
        sink,
        &Vec::from_iter(targets.filter(|target| needed.contains(&target.table.id))),
        source,
    )
    .await?;
    let exists = |id| sink.dataflow.targets.get(id).is_some_and(|placed| placed.placement.exists);
    match needed.iter().find(|id| !exists(id)) {
        Some(id) => Err(Diagnostic::new(format!("{id} is gone from {}", sink.client.location()))
            .help(SPLIT_AGAIN)
            .into()),
        None => Ok(()),
    }
}
