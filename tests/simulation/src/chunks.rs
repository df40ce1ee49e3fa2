//! The rows of a simulated snapshot, as its readers take them.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use async_trait::async_trait;
use millrace_model::{Batch, BatchReader, KeyCursor, SnapshotCursor, SnapshotRequest};

use crate::network::Network;
use crate::rows::{Row, to_batch};

const CHUNK_ROWS: usize = 2;

pub(crate) struct Chunks {
    /// Each with its table's index, and that table's cursor once it has been read.
    pub(crate) waiting: VecDeque<(usize, Option<Batch>, KeyCursor)>,
    pub(crate) cursors: Vec<KeyCursor>,
    pub(crate) skipped: BTreeSet<usize>,
    /// How many more chunks the budget allows.
    pub(crate) left: usize,
}

impl Chunks {
    pub(crate) fn add_table(
        &mut self,
        index: usize,
        request: &SnapshotRequest,
        mut rows: Vec<Row>,
        is_exact: bool,
    ) -> Result<()> {
        let schema = &request.tables[index].table.schema;
        rows.sort_by(|a, b| a["id"].cmp(&b["id"]));
        rows.retain(|row| match &request.cursors[index] {
            KeyCursor::Start => true,
            KeyCursor::After(key) => row["id"] > key[0],
            KeyCursor::End => false,
        });
        rows.retain(|row| {
            request.readings[index].through.as_ref().is_none_or(|key| row["id"] <= key[0])
        });
        let size = if schema.key.is_some() && !is_exact { CHUNK_ROWS } else { usize::MAX };
        let count = rows.chunks(size).len();
        for (number, chunk) in rows.chunks(size).enumerate() {
            let cursor = if number + 1 == count {
                KeyCursor::End
            } else {
                KeyCursor::After(vec![chunk[size - 1]["id"].clone()])
            };
            self.waiting.push_back((
                index,
                Some(Batch { table: index, rows: to_batch(schema, chunk)? }),
                cursor,
            ));
        }
        self.waiting.extend(rows.is_empty().then_some((index, None, KeyCursor::End)));
        Ok(())
    }

    fn take_batch(&mut self) -> Option<Batch> {
        while self.left > 0 {
            let (table, batch, cursor) = self.waiting.pop_front()?;
            (self.cursors[table], self.left) = (cursor, self.left - 1);
            if batch.is_some() {
                return batch;
            }
        }
        None
    }
}

#[derive(Clone)]
pub(crate) struct SharedChunks(pub(crate) Arc<Mutex<Chunks>>, pub(crate) Network);

#[async_trait]
impl BatchReader for SharedChunks {
    async fn next(&mut self) -> Result<Option<Batch>> {
        self.1.call(|| Ok(self.0.lock().unwrap().take_batch())).await
    }
}

#[async_trait]
impl SnapshotCursor for SharedChunks {
    async fn close(&self) -> Result<()> {
        Ok(())
    }

    async fn cursors(&self) -> Vec<KeyCursor> {
        self.0.lock().unwrap().cursors.clone()
    }

    async fn skipped(&self) -> BTreeSet<usize> {
        self.0.lock().unwrap().skipped.clone()
    }
}
