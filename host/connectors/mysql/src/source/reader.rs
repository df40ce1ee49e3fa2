//! Reads chunk after chunk over one connection, in the binary protocol.

use std::sync::Arc;

use anyhow::{Result, bail};
use arrow_array::RecordBatch;
use async_trait::async_trait;
use millrace_model::{Batch, BatchReader, Column, Table};

use super::chunks::Chunks;
use crate::columns::{ColumnBuilder, Extent, finish_batch};
use crate::connect::read_error;
use crate::wire::Wire;

const BATCH_ROWS: usize = 8192;
/// A batch ends with the row that takes it past this.
const BATCH_BYTES: usize = 2 << 20;

pub(super) struct ChunkReader {
    wire: Wire,
    chunks: Arc<Chunks>,
    /// The table whose rows are still arriving.
    current: Option<usize>,
    /// That of the last full batch.
    expected: Extent,
}

impl ChunkReader {
    pub(super) fn new(wire: Wire, chunks: Arc<Chunks>) -> Self {
        ChunkReader { wire, chunks, current: None, expected: Default::default() }
    }

    /// Without a `query`, goes on with the rows of the last one.
    async fn read(
        &mut self,
        index: usize,
        query: Option<String>,
        table: &Table,
    ) -> Result<RecordBatch> {
        if let Some(query) = query {
            self.wire.query(&query).await.map_err(read_error)?;
        }
        let columns = &table.schema.columns;
        let mut builders = self.expected.builders(columns);
        let (mut rows, mut bytes) = (0, 0);
        while let Some(row) = self.wire.row().await.map_err(read_error)? {
            if let Err(position) = row.read(builders.iter_mut(), ColumnBuilder::push) {
                let Column { name, data_type, .. } = &columns[position.min(columns.len() - 1)];
                bail!("`{name}` has a value that is no {data_type}; was the table altered?");
            }
            // A small number or a NULL takes more room in its column than in the packet.
            (rows, bytes) = (rows + 1, bytes + row.bytes().max(8 * columns.len()));
            if rows == BATCH_ROWS || bytes >= BATCH_BYTES {
                self.current = Some(index);
                self.expected = Extent::of(&builders, rows);
                break;
            }
        }
        finish_batch(table, builders, rows)
    }
}

#[async_trait]
impl BatchReader for ChunkReader {
    async fn next(&mut self) -> Result<Option<Batch>> {
        let chunks = self.chunks.clone();
        loop {
            let (index, query) = match self.current.take() {
                Some(current) => (current, None),
                None => match chunks.next(&mut self.wire).await? {
                    Some(chunk) => (chunk.table, Some(chunk.query)),
                    None => return Ok(None),
                },
            };
            let rows = match self.read(index, query, &chunks.tables[index]).await {
                Ok(rows) => rows,
                Err(error) => {
                    chunks.skip_or_fail(index, error).await?;
                    continue;
                }
            };
            if rows.num_rows() > 0 {
                return Ok(Some(Batch { table: index, rows }));
            }
        }
    }
}
