//! Reads chunk after chunk over one connection, in the binary protocol.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use anyhow::{Result, bail};
use arrow_array::RecordBatch;
use async_trait::async_trait;
use millrace_model::{Batch, BatchReader, Column, Table};

use super::chunks::Chunks;
use super::column_check::ColumnCheck;
use crate::columns::{Extent, finish_batch};
use crate::connect::{read_error, table_changed};
use crate::wire::Wire;

const BATCH_ROWS: usize = 8192;
/// A batch ends with the row that takes it past this.
const BATCH_BYTES: usize = 2 << 20;
/// Checking a table's columns costs more than reading a small table, so this many share one check.
const TABLES_A_CHECK: usize = 256;

pub(super) struct ChunkReader {
    /// `None` once no chunk is left.
    wire: Option<Wire>,
    chunks: Arc<Chunks>,
    check: Option<Arc<ColumnCheck>>,
    /// Batches that have passed the check, and wait for their turn.
    checked: VecDeque<Batch>,
    /// The table whose rows are still arriving.
    current: Option<usize>,
    /// That of the last full batch.
    expected: Extent,
}

impl ChunkReader {
    pub(super) fn new(wire: Wire, chunks: Arc<Chunks>, check: Option<Arc<ColumnCheck>>) -> Self {
        let (checked, current, expected) = Default::default();
        ChunkReader { wire: Some(wire), chunks, check, checked, current, expected }
    }

    /// Adds to `checked` what it can. Says `false` if no chunk was left.
    async fn read_and_check(&mut self) -> Result<bool> {
        let Some(first) = self.next_unchecked().await? else { return Ok(false) };
        let check = match self.check.clone() {
            Some(check) if !check.has_passed(first.table).await => check,
            _ => {
                self.checked.push_back(first);
                return Ok(true);
            }
        };
        let batches = self.gather_small_tables(first).await?;
        let queried = BTreeSet::from_iter(batches.iter().map(|batch| batch.table));
        let altered = check.find_altered(&self.chunks.tables, queried).await?;
        for &table in &altered {
            let stale = table_changed("its columns have changed since the snapshot began");
            self.chunks.skip_or_fail(table, stale).await?;
        }
        if self.current.take_if(|table| altered.contains(table)).is_some()
            && let Some(wire) = &mut self.wire
        {
            while wire.row().await.map_err(read_error)?.is_some() {}
        }
        self.checked.extend(batches.into_iter().filter(|batch| !altered.contains(&batch.table)));
        Ok(true)
    }

    /// `first`, and the batches after it for as long as each is a whole table.
    async fn gather_small_tables(&mut self, first: Batch) -> Result<Vec<Batch>> {
        let (mut table, mut bytes) = (first.table, first.rows.get_array_memory_size());
        let mut batches = vec![first];
        while self.current.is_none()
            && self.chunks.is_cut_to_end(table).await
            && batches.len() < TABLES_A_CHECK
            && bytes < BATCH_BYTES
        {
            // Room for a full batch of an earlier table would count as this one's size.
            self.expected = Extent::default();
            let Some(batch) = self.next_unchecked().await? else { break };
            (table, bytes) = (batch.table, bytes + batch.rows.get_array_memory_size());
            batches.push(batch);
        }
        Ok(batches)
    }

    /// An empty batch counts too: a condition on a column that has changed may have emptied it.
    async fn next_unchecked(&mut self) -> Result<Option<Batch>> {
        let (chunks, Some(mut wire)) = (self.chunks.clone(), self.wire.take()) else {
            return Ok(None);
        };
        loop {
            let (index, query) = match self.current.take() {
                Some(current) => (current, None),
                None => match chunks.next(&mut wire).await? {
                    Some(chunk) => (chunk.table, Some(chunk.query)),
                    None => {
                        chunks.take_back(wire).await;
                        return Ok(None);
                    }
                },
            };
            match self.read(&mut wire, index, query, &chunks.tables[index]).await {
                Ok(rows) => {
                    self.wire = Some(wire);
                    return Ok(Some(Batch { table: index, rows }));
                }
                Err(error) => chunks.skip_or_fail(index, error).await?,
            }
        }
    }

    /// Without a `query`, goes on with the rows of the last one.
    async fn read(
        &mut self,
        wire: &mut Wire,
        index: usize,
        query: Option<String>,
        table: &Table,
    ) -> Result<RecordBatch> {
        if let Some(query) = query {
            wire.query(&query).await.map_err(read_error)?;
        }
        let (rows, is_full) = read_rows(wire, table, &mut self.expected).await?;
        self.current = is_full.then_some(index);
        Ok(rows)
    }
}

/// One batch of a query's rows, and whether it is full, so that more may follow. `expected` is the
/// extent of the last full batch.
pub(super) async fn read_rows(
    wire: &mut Wire,
    table: &Table,
    expected: &mut Extent,
) -> Result<(RecordBatch, bool)> {
    let columns = &table.schema.columns;
    let mut builders = expected.builders(columns);
    let (mut rows, mut bytes, mut is_full) = (0, 0, false);
    while !is_full {
        let wants_more = |row_bytes: usize| {
            // A small number or a NULL takes more room in its column than in the packet.
            (rows, bytes) = (rows + 1, bytes + row_bytes.max(8 * columns.len()));
            is_full = rows == BATCH_ROWS || bytes >= BATCH_BYTES;
            !is_full
        };
        let Some(arrived) = wire.rows(wants_more).await.map_err(read_error)? else { break };
        if let Err(position) = arrived.read(
            builders.iter_mut(),
            #[inline(always)]
            |builder, cell| builder.push(cell),
        ) {
            let Column { name, data_type, .. } = &columns[position.min(columns.len() - 1)];
            bail!("`{name}` has a value that is no {data_type}; was the table altered?");
        }
    }
    if is_full {
        *expected = Extent::of(&builders, rows);
    }
    Ok((finish_batch(table, builders, rows)?, is_full))
}

#[async_trait]
impl BatchReader for ChunkReader {
    async fn next(&mut self) -> Result<Option<Batch>> {
        loop {
            match self.checked.pop_front() {
                Some(batch) if batch.rows.num_rows() > 0 => return Ok(Some(batch)),
                Some(_) => {}
                None if self.read_and_check().await? => {}
                None => return Ok(None),
            }
        }
    }
}
