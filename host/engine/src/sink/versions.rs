//! What a sink task does for its histories beside writing changes: it keeps their clock, and closes
//! the versions that DDL has removed.

use std::iter::zip;

use anyhow::{Context, Result};
use millrace_model::{
    Change, ChangeBatch, LogBatch, Operation, ScannedRow, Shard, Source, StoredCheckpoint, Table,
};

use super::SinkTask;
use crate::history::{History, placed_table, present_rows};
use crate::runtime::scanned::{respell_row, to_batch};
use crate::runtime::spill::{RowQueue, join_cells};

/// The source's time, if any of the sinks keeps history.
pub(crate) async fn source_time(
    tasks: &[SinkTask],
    source: &mut dyn Source,
) -> Result<Option<i64>> {
    match tasks.iter().any(|task| task.scope.rule().keeps_history()) {
        true => source.current_time().await.map(Some),
        false => Ok(None),
    }
}

/// Changes that are not from the log will follow `time`. In a run that reads the log, all that has
/// committed before then must have been applied.
pub(crate) fn catch_up(tasks: &mut [SinkTask], time: Option<i64>) {
    for task in tasks.iter_mut().filter(|task| task.scope.rule().keeps_history()) {
        time.into_iter().for_each(|time| task.checkpoint.log.clock.catch_up(time));
    }
}

/// Gives their times to the transactions of the sink's own `images`. Others are not counted, since a run
/// after a crash may read other tables for other sinks, and must come to the same times.
pub(crate) fn time_transactions(
    task: &mut SinkTask,
    batch: &LogBatch,
    images: impl Iterator<Item = u32>,
) {
    if !task.scope.rule().keeps_history() {
        return;
    }
    let mut is_own = vec![false; batch.transactions.len()];
    images.for_each(|image| is_own[batch.images[image as usize].transaction as usize] = true);
    let clock = &mut task.checkpoint.log.clock;
    let times = zip(&batch.transactions, is_own).map(|(transaction, is_own)| {
        if is_own { clock.time_of(transaction) } else { clock.latest() }
    });
    task.version_times = times.collect();
}

/// Places a history by the schema that the checkpoint has for it.
pub(crate) async fn place(task: &mut SinkTask, held: Table) -> Result<History> {
    let (schema, width) = (held.schema.clone(), held.schema.columns.len());
    let placements = task.client.place(&[placed_table(held, &schema)?]).await?;
    let stored = placements.into_iter().next().context("the sink has not placed the table")?;
    task.client.history(stored, vec![false; width], &task.scope.job.folder)
}

/// Closes all open versions, or those of one shard, and commits that. Is safe to do again.
pub(crate) async fn close_all(
    task: &mut SinkTask,
    history: &History,
    shard: Option<&Shard>,
) -> Result<()> {
    let present = present_rows(&history.stored, history.width());
    let (schema, metrics) = (&present.table.schema, task.scope.job.metrics.clone());
    let shard =
        shard.and_then(|shard| schema.position(&shard.column).zip(Some(shard.source.as_bytes())));
    let mut open = RowQueue::new(&task.scope.job.folder);
    let mut visit = |mut row: ScannedRow| {
        respell_row(&mut row.cells, schema);
        if shard.is_none_or(|(column, source)| row.cells[column].as_deref() == Some(source)) {
            open.push(&join_cells(&row.cells))?;
        }
        Ok(())
    };
    metrics
        .however_long(history.scanner(task.client.scanner()?).scan(&present, &mut visit))
        .await?;
    let time = Some(task.checkpoint.log.clock.tick());
    let (delete, mut open) = (
        Change { operation: Operation::Delete, time, ..Change::UNLOGGED },
        open.finish(history.width())?,
    );
    while let Some(page) = Some(open.take()?).filter(|page| !page.is_empty()) {
        let rows = to_batch(schema, &Vec::from_iter(page.iter().map(Vec::as_slice)))?;
        metrics
            .however_long(history.write(task.client.writer()?, &ChangeBatch::uniform(rows, delete)))
            .await?;
    }
    task.commit_entries(&StoredCheckpoint::new()).await
}
