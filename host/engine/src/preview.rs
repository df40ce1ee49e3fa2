//! The first rows of each target, without writing them.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use arrow_array::{ArrayRef, RecordBatch};
use arrow_select::concat::concat_batches;
use millrace_model::{Cells, Column, Source, Table, TableId, arrow_schema};
use millrace_plan::UnmappedText;

use crate::channel::{Channel, explain, unnamed};
use crate::progress::Counter;
use crate::text::Text;
use crate::{Job, events};

/// How far into a table to look for rows that pass its filters and reach each of its targets.
const SEARCHED_ROWS: usize = 10_000;

pub struct Preview {
    pub sink: String,
    pub table: TableId,
    pub columns: Vec<Column>,
    /// As [`millrace_model::Value::cell`] gives them, with text in UTF-8.
    pub rows: Vec<Vec<Option<Vec<u8>>>>,
}

impl Job {
    /// Up to `count` rows of every target, from the start of its sources.
    pub async fn preview(&mut self, count: usize) -> Result<Vec<Preview>> {
        let (mut previews, shown) = (Vec::new(), Text::new(UnmappedText::Replace));
        for branch in &self.branches {
            let flows = Vec::from_iter(branch.wiring.flows.values().cloned());
            self.shared.text.load(&flows, &branch.wiring, self.source.as_mut()).await?;
            let mut own = BTreeMap::new();
            for (id, stored) in &branch.wiring.targets {
                let columns = stored.schema().columns[..stored.width()].to_vec();
                shown.load_for(&columns, self.source.as_mut()).await?;
                own.insert(
                    id,
                    Preview {
                        sink: branch.name().into(),
                        table: id.clone(),
                        columns,
                        rows: Vec::new(),
                    },
                );
            }
            for flow in &flows {
                let is_plain = flow.steps.iter().all(|step| step.plan.one_to_one)
                    && flow.routes.iter().all(|route| route.router.is_none());
                let wants = |own: &BTreeMap<&TableId, Preview>| {
                    flow.targets().filter_map(|id| own.get(id)).any(|own| own.rows.len() < count)
                };
                if !wants(&own) {
                    continue;
                }
                let mut channel = Channel::open(&self.shared, &branch.wiring, flow.id())?;
                let mut reader = self
                    .source
                    .first_rows(
                        &flow.source.table,
                        if is_plain { count } else { count.max(SEARCHED_ROWS) },
                    )
                    .await?;
                while wants(&own)
                    && let Some(batch) = reader.next().await?
                {
                    let (routed, refusals) = channel.pass(&batch.rows, &events::of_copy())?;
                    self.shared
                        .progress
                        .warn(refusals.into_iter().take(1).map(|(_, why)| why.message));
                    for part in routed {
                        let Some(preview) = own.get_mut(part.stored.id()) else { continue };
                        let rows = part.parents.len().min(count - preview.rows.len());
                        let mut texts = Vec::new();
                        for (array, Column { data_type, .. }) in
                            part.columns.iter().zip(&preview.columns)
                        {
                            let array = shown.decode(
                                &array.slice(0, rows),
                                data_type,
                                0,
                                &Counter::default(),
                            )?;
                            let mut own = Cells::new(&array, data_type).texts(rows);
                            own.iter_mut().for_each(|text| branch.sink.as_stored(data_type, text));
                            texts.push(own);
                        }
                        preview.rows.extend(
                            (0..rows)
                                .map(|row| texts.iter_mut().map(|own| own[row].take()).collect()),
                        );
                    }
                }
            }
            previews.extend(own.into_values());
        }
        Ok(previews)
    }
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
