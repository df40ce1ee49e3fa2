//! Reads chunk after chunk over one connection, in the binary protocol.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use arrow_array::RecordBatch;
use async_trait::async_trait;
use millrace_model::{Batch, BatchReader, Table};
use mysql_async::prelude::Queryable;
use mysql_async::{BinaryProtocol, Conn, QueryResult, Statement};

use super::chunks::Chunks;
use super::columns::{ColumnBuilder, finish_batch};
use crate::connect::Plainly;

const BATCH_ROWS: usize = 8192;
/// A batch ends with the row that takes it past this.
const BATCH_BYTES: usize = 2 << 20;

pub(super) struct ChunkReader {
    conn: Conn,
    chunks: Arc<Chunks>,
    /// The table and statement whose rows are still arriving.
    current: Option<(usize, Statement)>,
    /// The rows, and each column's bytes, of the last full batch. The next will be much the same.
    expected: (usize, Vec<usize>),
}

impl ChunkReader {
    pub(super) fn new(conn: Conn, chunks: Arc<Chunks>) -> Self {
        ChunkReader { conn, chunks, current: None, expected: Default::default() }
    }

    async fn start(&mut self, query: String) -> mysql_async::Result<Statement> {
        let statement = self.conn.prep(query).await?;
        // The rows stay on the connection, for `read` to pick up.
        self.conn.exec_iter(&statement, ()).await?;
        Ok(statement)
    }

    async fn read(
        &mut self,
        index: usize,
        table: &Table,
        statement: Statement,
    ) -> Result<RecordBatch> {
        let columns = &table.schema.columns;
        let sizes =
            self.expected.1.iter().map(|bytes| bytes + bytes / 8).chain(std::iter::repeat(0));
        let builders = columns
            .iter()
            .zip(sizes)
            .map(|(column, bytes)| ColumnBuilder::new(&column.data_type, self.expected.0, bytes));
        let mut builders: Vec<_> = builders.collect();
        let (mut rows, mut bytes) = (0, 0);
        let mut result = QueryResult::<BinaryProtocol>::new(&mut self.conn);
        loop {
            let Some(row) = result.next().await.plainly()? else {
                self.conn.close(statement).await.plainly()?;
                break;
            };
            for (position, builder) in builders.iter_mut().enumerate() {
                let Some(size) = row.as_ref(position).and_then(|value| builder.push(value)) else {
                    let column = &columns[position];
                    bail!(
                        "`{}` has a value that is no {}; was the table altered?",
                        column.name,
                        column.data_type
                    );
                };
                bytes += size;
            }
            rows += 1;
            if rows == BATCH_ROWS || bytes >= BATCH_BYTES {
                self.current = Some((index, statement));
                self.expected =
                    (rows, builders.iter().map(|b| b.value_bytes().min(BATCH_BYTES)).collect());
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
        let context = |index: usize| format!("cannot read {}", chunks.tables[index].id);
        loop {
            let (index, statement) = match self.current.take() {
                Some(current) => current,
                None => {
                    let Some(chunk) = chunks.next(&mut self.conn).await? else { return Ok(None) };
                    (
                        chunk.table,
                        self.start(chunk.query)
                            .await
                            .plainly()
                            .with_context(|| context(chunk.table))?,
                    )
                }
            };
            let rows = self
                .read(index, &chunks.tables[index], statement)
                .await
                .with_context(|| context(index))?;
            if rows.num_rows() > 0 {
                return Ok(Some(Batch { table: index, rows }));
            }
        }
    }
}
