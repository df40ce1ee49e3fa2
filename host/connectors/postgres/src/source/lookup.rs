//! Reads a few of a table's rows as they are now, outside any snapshot.

use std::collections::VecDeque;

use anyhow::Result;
use arrow_array::RecordBatch;
use arrow_select::concat::concat_batches;
use async_trait::async_trait;
use millrace_model::{Batch, BatchReader, ErrorKind, Table, arrow_schema};

use super::copy::Copier;
use super::server::Server;

const MOST_BYTES: usize = 128 << 20;

struct Listed(VecDeque<RecordBatch>);

#[async_trait]
impl BatchReader for Listed {
    async fn next(&mut self) -> Result<Option<Batch>> {
        Ok(self.0.pop_front().map(|rows| Batch { table: 0, rows }))
    }
}

/// Says whether it has got all rows, which it does not if they take too much memory.
async fn read(
    server: &Server,
    copier: &Copier,
    condition: &str,
) -> Result<(VecDeque<RecordBatch>, bool)> {
    let (mut wire, mut batches, mut bytes) = (server.wire().await?, VecDeque::new(), 0);
    copier.begin(&mut wire, None).await?;
    let mut copying = copier.start(&mut wire, condition).await?;
    while bytes <= MOST_BYTES {
        let (rows, has_more) = copier.read(&mut wire, &mut copying).await?;
        bytes += rows.get_array_memory_size();
        batches.extend((rows.num_rows() > 0).then_some(rows));
        if !has_more {
            server.give_back(wire);
            return Ok((batches, true));
        }
    }
    Ok((batches, false))
}

pub(super) async fn first_rows(
    server: &Server,
    table: &Table,
    limit: usize,
) -> Result<Box<dyn BatchReader>> {
    let copier = Copier::new(table, &[])?;
    let order = if table.schema.key.is_some() {
        format!(" ORDER BY {}", copier.key.names())
    } else {
        String::new()
    };
    Ok(Box::new(Listed(read(server, &copier, &format!("TRUE{order} LIMIT {limit}")).await?.0)))
}

/// See [`millrace_model::Source::rows_by_key`].
pub(super) async fn rows_by_key(
    server: &Server,
    table: &Table,
    rows: &RecordBatch,
) -> Result<Option<RecordBatch>> {
    let copier = Copier::new(table, &[])?;
    let condition = if rows.num_rows() == 0 { "FALSE".into() } else { copier.key.matching(rows) };
    match read(server, &copier, &condition).await {
        Err(error) if ErrorKind::of(&error) == ErrorKind::StalePlan => Ok(None),
        found => {
            let (batches, is_whole) = found?;
            Ok(is_whole
                .then(|| concat_batches(&arrow_schema(&table.schema), &batches))
                .transpose()?)
        }
    }
}
