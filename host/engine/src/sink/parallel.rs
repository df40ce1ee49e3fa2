//! `apply-parallelism`: writes a table's changes through several connections at once.
//!
//! A call's rows have distinct keys, since the changes are compacted first. So each connection takes
//! a slice of them, and the call ends when all have committed, before the key's next change is sent.
//! No connection holds a lock between two calls, so none can wait for an idle one. The checkpoint
//! commits later, on the job's own connection. After a kill in between, the changes come again.

use std::ops::Range;

use anyhow::Result;
use arrow_array::{ArrayRef, RecordBatch};
use async_trait::async_trait;
use futures_util::future::join_all;
use millrace_model::{
    ChangeBatch, Deadlock, KeyedWriter, Placement, Session, Shard, StoredCheckpoint, Unstorable,
    Visit, Writer, Written,
};

use crate::runtime::keys::keyed;

pub(super) struct ParallelWriter {
    /// Commits with the checkpoint, and takes the tables that are not applied in parallel.
    main: Box<dyn Writer>,
    connections: Vec<Connection>,
    /// Fewer rows do not pay for a commit of their own.
    fewest_rows: usize,
}

struct Connection {
    session: Box<dyn Session>,
    writer: Box<dyn Writer>,
}

#[derive(Clone, Copy)]
enum Call<'a> {
    Write(&'a ChangeBatch<'a>),
    Delete(&'a RecordBatch),
}

impl Connection {
    /// Gives the number of values that a write has altered, or of rows that a delete has found.
    async fn run(&mut self, table: &Placement, call: Call<'_>, rows: Range<usize>) -> Result<u64> {
        let mut result = match call {
            Call::Write(batch) => {
                let written = self.writer.write(table, &batch.slice(rows.start, rows.len())).await;
                written.map(|written| written.altered_values)
            }
            Call::Delete(batch) => {
                let slice = batch.slice(rows.start, rows.len());
                keyed(self.writer.as_mut())?.delete(table, &slice).await
            }
        };
        let refusal = result.as_mut().err().and_then(|error| error.downcast_mut::<Unstorable>());
        if let Some(Unstorable { row: Some(row), .. }) = refusal {
            *row += rows.start;
        }
        self.commit(result).await
    }

    /// Also after a refusal, since the rows that were taken back may still be locked.
    async fn commit<T: Send>(&mut self, result: Result<T>) -> Result<T> {
        if result.as_ref().err().is_none_or(|error| error.is::<Unstorable>()) {
            self.writer.flush().await?;
            self.session.commit(&StoredCheckpoint::new()).await?;
        }
        result
    }
}

impl ParallelWriter {
    pub(super) async fn open(
        session: &mut dyn Session,
        count: usize,
        fewest_rows: usize,
    ) -> Result<Self> {
        let mut connections = Vec::new();
        for number in 0..count {
            let mut session = session.sibling(number).await?;
            connections.push(Connection { writer: session.writer().await?, session });
        }
        Ok(ParallelWriter { main: session.writer().await?, connections, fewest_rows })
    }

    /// Unlike a single writer's, a refused call may have changed some of its other rows. They are
    /// changes of the log like any other, and harmless to make again.
    async fn spread(&mut self, table: &Placement, call: Call<'_>, count: usize) -> Result<u64> {
        let most = table.apply_parallelism.min(self.connections.len());
        let parts = (count / self.fewest_rows).clamp(1, most);
        let slice = |part: usize| count * part / parts..count * (part + 1) / parts;
        let connections = self.connections[..parts].iter_mut().enumerate();
        let calls = connections.map(|(part, connection)| connection.run(table, call, slice(part)));
        let (mut total, mut refusal) = (0, None);
        for (part, mut result) in join_all(calls).await.into_iter().enumerate() {
            // A delete that scans its table locks the others' rows too. Alone, it gets through.
            if result.as_ref().is_err_and(|error| error.is::<Deadlock>()) {
                result = self.connections[part].run(table, call, slice(part)).await;
            }
            match result {
                Err(error) if error.is::<Unstorable>() => refusal = refusal.or(Some(error)),
                result => total += result?,
            }
        }
        refusal.map_or(Ok(total), Err)
    }

    /// The connection for the table's other calls. The main one would keep their locks, or an old
    /// view of the rows, until the checkpoint commits.
    fn connection_for(&mut self, table: &Placement) -> Option<&mut Connection> {
        self.connections.first_mut().filter(|_| table.apply_parallelism > 1)
    }
}

#[async_trait]
impl Writer for ParallelWriter {
    async fn write(&mut self, table: &Placement, batch: &ChangeBatch<'_>) -> Result<Written> {
        if table.apply_parallelism <= 1 {
            return self.main.write(table, batch).await;
        }
        self.spread(table, Call::Write(batch), batch.rows.num_rows()).await.map(Written::altered)
    }

    async fn screen(&mut self, table: &Placement, rows: &RecordBatch) -> Result<Vec<Unstorable>> {
        self.main.screen(table, rows).await
    }

    async fn flush(&mut self) -> Result<()> {
        self.main.flush().await
    }

    fn keyed(&mut self) -> Option<&mut dyn KeyedWriter> {
        Some(self)
    }
}

#[async_trait]
impl KeyedWriter for ParallelWriter {
    async fn delete(&mut self, table: &Placement, rows: &RecordBatch) -> Result<u64> {
        if table.apply_parallelism <= 1 {
            return keyed(self.main.as_mut())?.delete(table, rows).await;
        }
        self.spread(table, Call::Delete(rows), rows.num_rows()).await
    }

    async fn clear(&mut self, table: &Placement, shard: Option<&Shard>) -> Result<bool> {
        Ok(table.apply_parallelism <= 1 && keyed(self.main.as_mut())?.clear(table, shard).await?)
    }

    async fn has_any(&mut self, table: &Placement, rows: &RecordBatch) -> Result<bool> {
        let Some(connection) = self.connection_for(table) else {
            return keyed(self.main.as_mut())?.has_any(table, rows).await;
        };
        let result = keyed(connection.writer.as_mut())?.has_any(table, rows).await;
        connection.commit(result).await
    }

    async fn index(&mut self, table: &Placement, columns: &[usize]) -> Result<bool> {
        let Some(connection) = self.connection_for(table) else {
            return keyed(self.main.as_mut())?.index(table, columns).await;
        };
        let result = keyed(connection.writer.as_mut())?.index(table, columns).await;
        connection.commit(result).await
    }

    async fn find(
        &mut self,
        table: &Placement,
        columns: &[usize],
        rows: &RecordBatch,
        visit: &mut Visit<'_>,
    ) -> Result<()> {
        let Some(connection) = self.connection_for(table) else {
            return keyed(self.main.as_mut())?.find(table, columns, rows, visit).await;
        };
        let result = keyed(connection.writer.as_mut())?.find(table, columns, rows, visit).await;
        connection.commit(result).await
    }

    async fn comparable(
        &mut self,
        table: &Placement,
        part: usize,
        values: ArrayRef,
    ) -> Result<ArrayRef> {
        keyed(self.main.as_mut())?.comparable(table, part, values).await
    }
}
