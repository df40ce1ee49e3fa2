//! Keeps a table's first copy into a change log free of repeats, since its readers may count rows.
//!
//! Two rules do that. A change to a row after the cursor is left out, because the row's chunk will
//! bring its result. And each round is made exact at one position: of a row that has changed while
//! the round's snapshot was opened, the log's last image takes the place of whatever the chunk has.

use std::collections::HashMap;
use std::iter::zip;
use std::sync::Arc;

use anyhow::Result;
use arrow_array::RecordBatch;
use arrow_select::filter::filter_record_batch;
use arrow_select::interleave::interleave_record_batch;
use async_trait::async_trait;
use millrace_model::{
    Batch, BatchReader, KeyCursor, LogBatch, Position, Source, Subscription, Table, TableId,
    TableImages, write_key,
};

use crate::operators::events::{self, key_cells};
use crate::sink::SinkTask;

/// A round whose window holds more is given up. The next one is opened after those changes.
const MOST_WINDOW_BYTES: usize = 128 << 20;

pub(super) fn applies(task: &SinkTask, id: &TableId) -> bool {
    task.scope.hides_uncommitted_rows()
        && task.checkpoint.tables.get(id).is_some_and(|entry| entry.phase.is_first_copy())
}

/// The images of rows that have been copied. `None` if the sink is to get all of them.
pub(crate) async fn copied_part(
    source: &mut dyn Source,
    task: &SinkTask,
    (id, images): (&TableId, &TableImages),
) -> Result<Option<TableImages>> {
    let Some(flow) = task.dataflow.flows.get(id).filter(|_| applies(task, id)) else {
        return Ok(None);
    };
    let cursor = task.checkpoint.cursor(id);
    let is_after = are_after(source, &flow.source.table, &images.rows, &cursor).await?;
    Ok(Some(events::only(images, |row| !is_after[row])?))
}

async fn are_after(
    source: &mut dyn Source,
    table: &Table,
    rows: &RecordBatch,
    cursor: &KeyCursor,
) -> Result<Vec<bool>> {
    match cursor {
        KeyCursor::Start => Ok(vec![true; rows.num_rows()]),
        KeyCursor::After(key) => source.are_after(table, rows, key).await,
        KeyCursor::End => Ok(vec![false; rows.num_rows()]),
    }
}

/// The changes that a round's snapshot may or may not have seen.
pub(crate) struct Window {
    start: Position,
    /// In the round's order.
    tables: Vec<ChangedRows>,
    bytes: usize,
}

struct ChangedRows {
    table: Table,
    batches: Vec<RecordBatch>,
    /// By key: the indices of the batch and the row with its last image, or `None` if it is deleted.
    last_images: HashMap<Vec<u8>, Option<(usize, usize)>>,
}

impl Window {
    pub(super) fn new(tables: impl Iterator<Item = Table>, start: Position) -> Self {
        let tables = tables.map(|table| ChangedRows {
            table,
            batches: Vec::new(),
            last_images: HashMap::new(),
        });
        Window { start, tables: tables.collect(), bytes: 0 }
    }

    /// The tables whose changes it must be shown, each with the position from which on.
    pub(crate) fn tables(&self) -> impl Iterator<Item = Subscription> {
        self.tables.iter().map(|changed| Subscription::new(&changed.table, &self.start))
    }

    pub(crate) fn has_overflowed(&self) -> bool {
        self.bytes > MOST_WINDOW_BYTES
    }

    /// `table` is an index into [`Window::tables`].
    pub(crate) fn note(&mut self, table: usize, images: &TableImages, batch: &LogBatch) {
        self.bytes += images.rows.get_array_memory_size();
        if self.has_overflowed() {
            return;
        }
        let ChangedRows { table, batches, last_images } = &mut self.tables[table];
        let cells = key_cells(&table.schema, &images.rows);
        for (row, &image) in images.images.iter().enumerate() {
            let mut key = Vec::new();
            write_key(&mut key, &cells, row);
            last_images
                .insert(key, batch.operation_of(image).adds().then_some((batches.len(), row)));
        }
        batches.push(images.rows.clone());
    }

    pub(super) fn without_changed(
        self: &Arc<Self>,
        reader: Box<dyn BatchReader>,
    ) -> Box<dyn BatchReader> {
        Box::new(UnchangedRows { reader, window: self.clone() })
    }

    /// Reads the last images of the changed rows that are between each table's two cursors.
    pub(super) async fn changed_rows(
        &self,
        source: &mut dyn Source,
        ranges: Vec<Option<(&KeyCursor, &KeyCursor)>>,
    ) -> Result<Option<Box<dyn BatchReader>>> {
        let mut batches = Vec::new();
        for (table, (changed, range)) in zip(&self.tables, ranges).enumerate() {
            let mut places = Vec::from_iter(changed.last_images.values().flatten().copied());
            let Some((from, through)) = range.filter(|_| !places.is_empty()) else { continue };
            places.sort_unstable();
            let rows = interleave_record_batch(&Vec::from_iter(&changed.batches), &places)?;
            let is_within = zip(
                are_after(source, &changed.table, &rows, from).await?,
                are_after(source, &changed.table, &rows, through).await?,
            );
            let is_within = is_within.map(|(is_begun, is_beyond)| Some(is_begun && !is_beyond));
            let rows = filter_record_batch(&rows, &is_within.collect())?;
            batches.extend((rows.num_rows() > 0).then_some(Batch { table, rows }));
        }
        Ok((!batches.is_empty()).then(|| Box::new(ListedBatches(batches)) as Box<dyn BatchReader>))
    }
}

struct UnchangedRows {
    reader: Box<dyn BatchReader>,
    window: Arc<Window>,
}

#[async_trait]
impl BatchReader for UnchangedRows {
    async fn next(&mut self) -> Result<Option<Batch>> {
        while let Some(Batch { table, mut rows }) = self.reader.next().await? {
            let changed = &self.window.tables[table];
            if !changed.last_images.is_empty() {
                let (cells, mut key) = (key_cells(&changed.table.schema, &rows), Vec::new());
                let is_unchanged = (0..rows.num_rows()).map(|row| {
                    write_key(&mut key, &cells, row);
                    Some(!changed.last_images.contains_key(&key))
                });
                rows = filter_record_batch(&rows, &is_unchanged.collect())?;
            }
            if rows.num_rows() > 0 {
                return Ok(Some(Batch { table, rows }));
            }
        }
        Ok(None)
    }
}

struct ListedBatches(Vec<Batch>);

#[async_trait]
impl BatchReader for ListedBatches {
    async fn next(&mut self) -> Result<Option<Batch>> {
        Ok(self.0.pop())
    }
}
