//! Calls a writer, and finds the rows at fault when the sink refuses a batch.

use std::iter::repeat_n;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use arrow_array::{ArrayRef, RecordBatch, UInt32Array};
use arrow_select::take::take_record_batch;
use millrace_model::{Cells, ChangeBatch, Operation, TableId, Unstorable, Writer, extremes};

use crate::operators::{PlacedTarget, Refusals, explain, halves};
use crate::runtime::cpu::compute;
use crate::runtime::keys::{comparable_parts, keyed};

/// The key's columns, with values whose bytes are equal exactly when the sink takes them for equal.
pub(crate) async fn comparable_key(
    writer: &mut dyn Writer,
    placed: &PlacedTarget,
    rows: &RecordBatch,
) -> Result<Vec<ArrayRef>> {
    comparable_parts(writer, placed.stored(), &placed.schema().key_columns(), rows).await
}

pub(crate) fn key_cells<'a>(placed: &PlacedTarget, parts: &'a [ArrayRef]) -> Vec<Cells<'a>> {
    let columns =
        placed.schema().key_columns().into_iter().map(|index| &placed.schema().columns[index]);
    parts
        .iter()
        .zip(columns)
        .map(|(values, column)| Cells::new(values, &column.data_type))
        .collect()
}

/// `source_of` names each row's source table. Unless it `tolerates` them, fails at the first row
/// that the sink refuses.
pub(crate) async fn write<'a>(
    writer: &mut dyn Writer,
    placed: &PlacedTarget,
    batch: &ChangeBatch<'_>,
    tolerates: bool,
    source_of: impl Fn(usize) -> &'a TableId,
) -> Result<Refusals> {
    // What a history writes is not the batch, so the sink cannot screen that.
    if !tolerates || placed.history.is_some() {
        return write_in_halves(writer, placed, batch, tolerates, source_of).await;
    }
    let (count, most) = (batch.rows.num_rows(), placed.settings.batch_rows.unwrap_or(usize::MAX));
    if !placed.is_screened.load(Relaxed) && (1..=most).contains(&count) {
        match write_part(writer, placed, batch.clone(), true).await {
            Err(error) if error.is::<Unstorable>() => placed.is_screened.store(true, Relaxed),
            Err(error) => return Err(write_failure(placed, &batch.rows, error, source_of)),
            Ok(refused) => return Ok(explain_all(placed, &batch.rows, refused, 0, source_of)),
        }
    }
    let (mut refusals, mut is_refused) = (Refusals::new(), vec![false; batch.rows.num_rows()]);
    let screened = writer.screen(&placed.placement, &batch.rows).await;
    for value in screened.map_err(|error| write_failure(placed, &batch.rows, error, &source_of))? {
        let row = value.row.context("the sink does not say which row it refuses")?;
        is_refused[row] = true;
        refusals.push((row, explain(source_of(row), value, placed.schema(), &batch.rows)));
    }
    if refusals.is_empty() {
        return write_in_halves(writer, placed, batch, true, source_of).await;
    }
    let kept = Vec::from_iter((0..is_refused.len()).filter(|row| !is_refused[*row]));
    let indices = UInt32Array::from_iter_values(kept.iter().map(|row| *row as u32));
    let changes = Vec::from_iter(kept.iter().map(|row| batch.change(*row)));
    let rest = ChangeBatch::new(take_record_batch(&batch.rows, &indices)?, &changes);
    let others = write_in_halves(writer, placed, &rest, true, |row| source_of(kept[row])).await?;
    refusals.extend(others.into_iter().map(|(row, why)| (kept[row], why)));
    refusals.sort_by_key(|(row, _)| *row);
    Ok(refusals)
}

async fn write_in_halves<'a>(
    writer: &mut dyn Writer,
    placed: &PlacedTarget,
    batch: &ChangeBatch<'_>,
    tolerates: bool,
    source_of: impl Fn(usize) -> &'a TableId,
) -> Result<Refusals> {
    let (total, mut refusals) = (batch.rows.num_rows(), Refusals::new());
    let most = placed.settings.batch_rows.unwrap_or(usize::MAX);
    let next_cut =
        |&start: &usize| (start < total).then(|| batch.next_boundary(start.saturating_add(most)));
    let cuts = Vec::from_iter(std::iter::successors(Some(0), next_cut));
    let mut parts = Vec::from_iter(cuts.windows(2).rev().map(|cut| (cut[0], cut[1] - cut[0])));
    while let Some((start, count)) = parts.pop() {
        let part = batch.slice(start, count);
        let error = match write_part(writer, placed, part.clone(), tolerates).await {
            Ok(refused) => {
                refusals.extend(explain_all(placed, &part.rows, refused, start, &source_of));
                match refusals.pop_if(|_| !tolerates) {
                    Some((_, why)) => return Err(why.into()),
                    None => continue,
                }
            }
            Err(error) => error,
        };
        match error.downcast_ref::<Unstorable>().map(|value| value.row.is_some()) {
            Some(is_located) if count > 1 && (tolerates || !is_located) => {
                parts.extend(halves(start, count))
            }
            Some(_) if tolerates => refusals.push((
                start,
                write_failure(placed, &part.rows, error, |_| source_of(start)).downcast()?,
            )),
            _ => {
                return Err(write_failure(placed, &part.rows, error, |row| source_of(start + row)));
            }
        }
    }
    Ok(refusals)
}

/// `rows` begin at row `start` of their batch.
fn explain_all<'a>(
    placed: &PlacedTarget,
    rows: &RecordBatch,
    refused: Vec<Unstorable>,
    start: usize,
    source_of: impl Fn(usize) -> &'a TableId,
) -> Refusals {
    let explained = refused.into_iter().map(|value| {
        let row = start + value.row.unwrap_or_default();
        (row, explain(source_of(row), value, placed.schema(), rows))
    });
    explained.collect()
}

/// Gives [`millrace_model::Written::refused`].
async fn write_part(
    writer: &mut dyn Writer,
    placed: &PlacedTarget,
    mut part: ChangeBatch<'_>,
    tolerates: bool,
) -> Result<Vec<Unstorable>> {
    part.skips_refused = tolerates;
    refuse_extremes(placed, &part.rows)?;
    let written = match &placed.history {
        Some(history) => history.write(writer, &part).await?,
        None => writer.write(&placed.placement, &part).await?,
    };
    placed.written.add(part.rows.num_rows() - written.refused.len(), written.altered_values);
    tell_mirror(placed, &part.rows, part.changes().map(|change| change.operation))
        .map(|()| written.refused)
}

/// Like [`write`], but a row that the sink could not have stored counts as not found.
pub(crate) async fn delete<'a>(
    writer: &mut dyn Writer,
    placed: &PlacedTarget,
    rows: &RecordBatch,
    tolerates: bool,
    source_of: impl Fn(usize) -> &'a TableId,
) -> Result<u64> {
    let (mut deleted, mut parts) = (0, vec![(0, rows.num_rows())]);
    while let Some((start, count)) = parts.pop().filter(|(_, count)| *count > 0) {
        let part = rows.slice(start, count);
        let deleting = async {
            refuse_extremes(placed, &part)?;
            keyed(writer)?.delete(&placed.placement, &part).await
        };
        match deleting.await {
            Ok(count) => {
                deleted += count;
                tell_mirror(placed, &part, repeat_n(Operation::Delete, part.num_rows()))?;
            }
            Err(error) if tolerates && error.is::<Unstorable>() => {
                parts.extend(halves(start, count).into_iter().filter(|_| count > 1))
            }
            Err(error) => {
                return Err(write_failure(placed, &part, error, |row| source_of(start + row)));
            }
        }
    }
    Ok(deleted)
}

fn refuse_extremes(placed: &PlacedTarget, rows: &RecordBatch) -> Result<(), Unstorable> {
    let mut columns = placed.schema().columns.iter().enumerate().filter(|_| !placed.holds_extremes);
    columns.try_for_each(|(index, column)| {
        extremes::refuse(
            rows.column(index),
            &column.data_type,
            index,
            "only PostgreSQL can store in that type",
        )
    })
}

fn tell_mirror(
    placed: &PlacedTarget,
    rows: &RecordBatch,
    operations: impl Iterator<Item = Operation>,
) -> Result<()> {
    let Some(mirror) = &mut placed.finders().mirror else { return Ok(()) };
    compute(|| mirror.apply(rows, operations))
        .with_context(|| format!("cannot keep a scratch copy of {}", placed.id()))
}

/// A writer's error about `rows`, with the table and, for one value, its source and key.
fn write_failure<'a>(
    placed: &PlacedTarget,
    rows: &RecordBatch,
    error: anyhow::Error,
    source_of: impl Fn(usize) -> &'a TableId,
) -> anyhow::Error {
    match error.downcast::<Unstorable>() {
        Ok(value) => {
            explain(source_of(value.row.unwrap_or(0)), value, placed.schema(), rows).into()
        }
        Err(error) => error.context(format!("cannot write {} to {}", placed.id(), placed.location)),
    }
}
