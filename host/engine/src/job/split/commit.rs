//! Ends a split: publishes what the tasks have written, and evens it out through the log.

use std::collections::BTreeSet;
use std::iter::zip;

use anyhow::{Context, Result, ensure};
use millrace_model::{
    Diagnostic, ErrorKind, KeyCursor, Position, Source, StagingStore, Subscription, TableId,
};
use millrace_plan::Startup;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{Receipt, SPLIT_AGAIN, Split, fetch};
use crate::backfill::Copier;
use crate::backfill::snapshot::sweep_after_split;
use crate::cascade::{self, Graph};
use crate::checkpoint::{TablePhase, Tracked};
use crate::job::{Job, Outcome};
use crate::runtime::{JobContext, unless_stopped};
use crate::sink::SinkTask;

/// How many of the missing tasks an error names.
const MOST_NAMED: usize = 20;

impl Split {
    /// The job must have been planned for [`crate::Role::Part`]. With `force`, a sink that can take
    /// no changes is published although its tables have changed.
    pub async fn commit(
        &self,
        mut job: Job,
        force: bool,
        staging: &dyn StagingStore,
        stop: &CancellationToken,
    ) -> Result<Outcome> {
        if job.tasks.iter().any(|sink| sink.checkpoint.is_finished()) {
            job.source.release_log().await?;
            return Ok(self.outcome());
        }
        let span = job.context.span();
        let checked = async {
            let receipts = self.receipts(&mut job.tasks).await?;
            for (sink, receipts) in
                zip(&job.tasks, &receipts).filter(|(sink, _)| sink.scope.is_snapshot_only())
            {
                self.check_one_moment(sink, receipts, force, job.source.as_mut()).await?;
            }
            anyhow::Ok(receipts)
        };
        let receipts = unless_stopped(stop, checked.instrument(span.clone())).await?;
        let result = self.publish(&mut job, &receipts, staging, stop).instrument(span).await;
        job.close(result).await
    }

    /// Each sink's; none for one that has been committed before.
    async fn receipts(&self, sinks: &mut [SinkTask]) -> Result<Vec<Vec<Receipt>>> {
        let (mut all, mut missing) = (Vec::new(), BTreeSet::new());
        for sink in sinks {
            let (is_pending, mut receipts) = (self.is_pending_in(sink)?, Vec::new());
            for index in (0..self.shares.len()).filter(|_| is_pending) {
                match self.receipt(sink, index).await? {
                    Some(receipt) => receipts.push(receipt),
                    None => _ = missing.insert(index),
                }
            }
            all.push(receipts);
        }
        if missing.is_empty() {
            return Ok(all);
        }
        let named =
            Vec::from_iter(missing.iter().take(MOST_NAMED).map(usize::to_string)).join(", ");
        let more = if missing.len() > MOST_NAMED { ", ..." } else { "" };
        Err(Diagnostic::new(format!(
            "{} of {} tasks are not done: {named}{more}",
            missing.len(),
            self.shares.len()
        ))
        .help("run `millrace task --index I` for each, or add `--wait`")
        .with_kind(ErrorKind::Early)
        .into())
    }

    /// A sink that takes no changes must have got all of its tables, and none may have changed.
    async fn check_one_moment(
        &self,
        sink: &SinkTask,
        receipts: &[Receipt],
        force: bool,
        source: &mut dyn Source,
    ) -> Result<()> {
        let (Some(end), name) = (end_of(receipts), sink.scope.name()) else { return Ok(()) };
        if let Some((id, _)) =
            sink.checkpoint.needing_backfill().find(|(id, _)| !self.has_copied(receipts, id))
        {
            let message = format!("no task could copy {id} into the sink `{name}`");
            return Err(Diagnostic::new(message)
                .help(format!("{SPLIT_AGAIN}, or use `millrace run`"))
                .into());
        }
        let Some(id) = first_changed(sink, source, &self.position, &end).await? else {
            return Ok(());
        };
        let problem = format!(
            "{id} has changed while the tasks ran, so its rows in the sink `{name}` are not of one moment"
        );
        if !force {
            let help = "split again with `--restart` and `scan.startup.mode: initial`, which writes changes too; \
                `--force` publishes the rows as they are";
            return Err(Diagnostic::new(problem).help(help).into());
        }
        sink.scope.warn([problem]);
        Ok(())
    }

    async fn publish(
        &self,
        job: &mut Job,
        receipts: &[Vec<Receipt>],
        staging: &dyn StagingStore,
        stop: &CancellationToken,
    ) -> Result<Outcome> {
        job.take_leases().await?;
        collect_dead_letters(&job.context, receipts, staging).await?;
        for (sink, receipts) in zip(&mut job.tasks, receipts) {
            let Some(end) = end_of(receipts) else { continue };
            sink.client.release(&self.id, true).await?;
            self.end_backfill(sink, receipts, &end);
        }
        job.begin(stop).await?;
        let snapshot_only =
            Vec::from_iter(job.tasks.extract_if(.., |sink| sink.scope.is_snapshot_only()));
        let mut left = 1..snapshot_only.len();
        for mut sink in snapshot_only {
            let copier = Copier { job: &job.context, stop };
            let swept = async {
                sweep_after_split(copier, job.source.as_mut(), &mut sink).await?;
                match left.next().is_none() && job.tasks.is_empty() {
                    true => finish(job.source.as_mut(), std::slice::from_mut(&mut sink)).await,
                    false => Ok(()),
                }
            };
            let swept = swept.await;
            sink.client.close().await;
            swept?;
        }
        if job.tasks.is_empty() {
            return Ok(self.outcome());
        }
        let outcome = job.stream(stop, true).await?;
        // The output is of one moment only once the log has been read to its end.
        ensure!(!stop.is_cancelled(), Diagnostic::interrupted());
        if job.context.pipeline.startup == Startup::Snapshot {
            finish(job.source.as_mut(), &mut job.tasks).await?;
        }
        Ok(outcome)
    }

    fn outcome(&self) -> Outcome {
        Outcome { start: Some(self.position.clone()), end: Some(self.position.clone()) }
    }

    /// Lets the copied tables stream, or wait for their sweep. DDL before `end` has them backfilled again, as after any backfill.
    fn end_backfill(&self, sink: &mut SinkTask, receipts: &[Receipt], end: &Position) {
        for (share, receipt) in zip(&self.shares, receipts) {
            let ids = share.iter().map(|piece| &self.tables[piece.table].table.id);
            for id in ids.filter(|id| self.has_copied(receipts, id)) {
                let Some(entry) = sink
                    .checkpoint
                    .tables
                    .get_mut(id)
                    .filter(|entry| entry.phase.has_begun_backfill())
                else {
                    continue;
                };
                let Some(tracked) = entry.phase.tracked().cloned() else { continue };
                let moment =
                    receipt.moment.clone().filter(|_| sink.dataflow.has_keyless_target(id));
                let position = moment.unwrap_or(tracked.position);
                let tracked = Tracked { position, backfill_end: Some(end.clone()), ..tracked };
                let is_outdated = |(target, _): &(TableId, _)| {
                    sink.checkpoint
                        .targets
                        .get(target)
                        .is_some_and(|entry| entry.outdated.contains(id))
                };
                *entry.phase.resumed_mut() = match entry.targets.iter().any(is_outdated) {
                    true => TablePhase::Backfilling {
                        tracked,
                        cursor: KeyCursor::End,
                        has_begun: true,
                        rows: 0,
                        is_first_copy: false,
                    },
                    false => TablePhase::Streaming(tracked),
                };
            }
        }
        if !sink.scope.is_snapshot_only() {
            sink.checkpoint.raise_replay_boundary(end);
        }
        sink.checkpoint.notes.split.iter_mut().for_each(|note| note.is_committed = true);
    }

    fn has_copied(&self, receipts: &[Receipt], id: &TableId) -> bool {
        let index = self.tables.binary_search_by(|source| source.table.id.cmp(id));
        index.is_ok_and(|index| !receipts.iter().any(|receipt| receipt.skipped.contains(&index)))
    }
}

/// A `snapshot` job has needed the log only for its split, and the source must not keep it for good.
async fn finish(source: &mut dyn Source, sinks: &mut [SinkTask]) -> Result<()> {
    if source.retention().await?.retained_bytes.is_none() {
        return Ok(());
    }
    for sink in sinks {
        sink.checkpoint.notes.split.iter_mut().for_each(|note| note.is_finished = true);
        sink.commit().await?;
    }
    source.release_log().await.map(drop)
}

/// No task's rows are later than this.
fn end_of(receipts: &[Receipt]) -> Option<Position> {
    receipts.iter().map(|receipt| receipt.end.clone()).reduce(|a, b| a.later(Some(&b)))
}

async fn collect_dead_letters(
    job: &JobContext,
    receipts: &[Vec<Receipt>],
    staging: &dyn StagingStore,
) -> Result<()> {
    for name in BTreeSet::from_iter(
        receipts.iter().flatten().filter_map(|receipt| receipt.letters.as_ref()),
    ) {
        let gone =
            || format!("a task's rejected rows, {name}, are gone from {}", staging.location());
        job.dead_letters.add_lines(&fetch(staging, name).await?.with_context(gone)?)?;
        let path = job.dead_letters.path().display();
        job.metrics.warn([format!("the tasks have rejected rows, which are kept in {path}")]);
    }
    Ok(())
}

/// One of the sink's source tables that has changed between two positions.
async fn first_changed(
    sink: &SinkTask,
    source: &mut dyn Source,
    start: &Position,
    end: &Position,
) -> Result<Option<TableId>> {
    let tables = Vec::from_iter(sink.dataflow.flows.values().map(|flow| &flow.source.table));
    let (mut graph, ids) =
        (Graph::default(), Vec::from_iter(tables.iter().map(|table| table.id.clone())));
    graph.add(&source.cascades(&ids).await?, Some(start));
    let own = tables.iter().map(|table| Subscription::new(table, start));
    let subscriptions = Vec::from_iter(own.chain(graph.subscriptions()));
    let mut reader = source.changes(start).await?;
    reader.subscribe(subscriptions.clone());
    while let Some(batch) = reader.next(Some(end)).await? {
        sink.scope.job.metrics.beat();
        let mut logged = batch
            .tables
            .iter()
            .map(|rows| rows.table)
            .chain(batch.gaps.iter().map(|gap| gap.table));
        let cascaded = cascade::changed_unseen(&graph, &subscriptions, tables.len(), &batch);
        let written = logged
            .find_map(|table| tables.get(table))
            .or_else(|| tables.iter().find(|table| cascaded.contains(&table.id)));
        let altered = || {
            tables.iter().find(|table| batch.ddl.as_ref().is_some_and(|ddl| ddl.touches(&table.id)))
        };
        if let Some(table) = written.or_else(altered) {
            return Ok(Some(table.id.clone()));
        }
    }
    Ok(None)
}
