//! The first rows of each target, without writing them.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use arrow_array::{ArrayRef, RecordBatch};
use arrow_select::concat::concat_batches;
use millrace_model::{Cells, Column, Source, Table, TableId, arrow_schema};
use millrace_plan::UnmappedText;

use super::Job;
use crate::operators::{OperatorChain, Routed, SharedWork, explain, unnamed};
use crate::runtime::{Counter, Text};
use crate::sink::SinkTask;

/// How far into a table to look for rows that pass its filters and reach each of its targets.
const SEARCHED_ROWS: usize = 10_000;

pub struct Preview {
    pub sink: String,
    pub table: TableId,
    pub columns: Vec<Column>,
    /// As [`millrace_model::Value::cell`] gives them, with text in UTF-8.
    pub rows: Vec<ShownRow>,
}

pub(super) type ShownRow = Vec<Option<Vec<u8>>>;

impl Preview {
    /// Up to `count` rows of every target, from the start of its sources.
    pub async fn of(job: &mut Job, count: usize) -> Result<Vec<Preview>> {
        let mut previews = Vec::new();
        for task in &job.tasks {
            previews.extend(preview_sink(task, job.source.as_mut(), count).await?);
        }
        Ok(previews)
    }
}

/// The first `most` of the rows. `text` must have the character sets of their columns.
pub(super) fn shown_rows(
    part: &Routed,
    most: usize,
    task: &SinkTask,
    text: &Text,
) -> Result<Vec<ShownRow>> {
    let (rows, mut columns) = (part.parents.len().min(most), Vec::new());
    for (array, Column { data_type, .. }) in part.columns.iter().zip(&part.placed.schema().columns)
    {
        let array = text.decode(&array.slice(0, rows), data_type, 0, &Counter::default())?;
        let mut cells = Cells::new(&array, data_type).texts(rows);
        cells.iter_mut().for_each(|cell| task.client.as_stored(data_type, cell));
        columns.push(cells);
    }
    Ok((0..rows).map(|row| columns.iter_mut().map(|cells| cells[row].take()).collect()).collect())
}

async fn preview_sink(
    task: &SinkTask,
    source: &mut dyn Source,
    count: usize,
) -> Result<Vec<Preview>> {
    let (job, dataflow, text) = (&task.scope.job, &task.dataflow, Text::new(UnmappedText::Replace));
    job.text.load(dataflow.charsets(dataflow.flows.keys()), source).await?;
    let mut previews = BTreeMap::new();
    for (id, placed) in &dataflow.targets {
        text.load_for(&placed.schema().columns, source).await?;
        let columns = placed.shown_columns();
        previews.insert(
            id,
            Preview {
                sink: task.scope.name().into(),
                table: id.clone(),
                columns,
                rows: Vec::new(),
            },
        );
    }
    for flow in dataflow.flows.values() {
        let needs_rows = |previews: &BTreeMap<&TableId, Preview>| {
            flow.targets()
                .filter_map(|id| previews.get(id))
                .any(|preview| preview.rows.len() < count)
        };
        if !needs_rows(&previews) {
            continue;
        }
        let passes_each_row = flow.branches.iter().all(|branch| {
            branch.steps.iter().all(|step| step.plan.one_to_one)
                && branch.routes.iter().all(|route| route.router.is_none())
        });
        let limit = if passes_each_row { count } else { count.max(SEARCHED_ROWS) };
        let mut chain = OperatorChain::open(job, dataflow, flow.id())?;
        let mut reader = source.first_rows(&flow.source.table, limit).await?;
        while needs_rows(&previews)
            && let Some(batch) = reader.next().await?
        {
            let (routed, refusals) =
                chain.pass_copied(&batch.rows, None, &mut SharedWork::new(1))?;
            if let Some((_, why)) = refusals.into_iter().next() {
                job.metrics.warn_privately(why.message);
            }
            for part in routed {
                if let Some(preview) = previews.get_mut(part.placed.id()) {
                    preview.rows.extend(shown_rows(
                        &part,
                        count - preview.rows.len(),
                        task,
                        &text,
                    )?);
                }
            }
        }
    }
    Ok(previews.into_values().collect())
}

/// The first rows of a table as a guest gets them, with their text in UTF-8.
pub async fn sample(
    source: &mut dyn Source,
    id: &TableId,
    count: usize,
) -> Result<(Table, RecordBatch)> {
    let table =
        source.describe(std::slice::from_ref(id)).await?.tables.pop().context("no schema")?.table;
    let (mut reader, mut batches) = (source.first_rows(&table, count).await?, Vec::new());
    while let Some(batch) = reader.next().await? {
        batches.push(batch.rows);
    }
    let (rows, text) =
        (concat_batches(&arrow_schema(&table.schema), &batches)?, Text::new(UnmappedText::Error));
    text.load_for(&table.schema.columns, source).await?;
    let columns = table.schema.columns.iter().enumerate().map(|(index, column)| {
        let decoded =
            text.decode(rows.column(index), &column.data_type, index, &Counter::default());
        decoded.map_err(|error| explain(id, error, &table.schema, &rows))
    });
    let rows = unnamed(columns.collect::<Result<Vec<ArrayRef>, _>>()?)?;
    Ok((table, rows))
}
