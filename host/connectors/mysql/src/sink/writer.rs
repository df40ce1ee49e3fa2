//! Writes batches, in transactions that commit only if the server had no warning.
//!
//! A snapshot's writers commit batch by batch. One more transaction commits with the job's
//! progress. It takes the log's changes, and a snapshot's keyless rows, which cannot be written twice.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use arrow_array::{ArrayRef, RecordBatch};
use async_trait::async_trait;
use millrace_model::{
    ChangeBatch, Deadlock, KeyedWriter, Placement, Session, Shard, StoredCheckpoint, Unstorable,
    Visit, Writer, Written,
};
use mysql_async::Conn;
use mysql_async::prelude::Queryable;
use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};

use super::checkpoint::{FIRST_SIBLING, Lease};
use super::keyless::Deletion;
use super::rows::Destination;
use super::statements::write_rows;
use super::{ATTEMPTS, DEADLOCK, Server, alter, lookup};
use crate::connect::{Endpoint, Plainly, error_code};
use crate::weights::weights;

struct Shared {
    endpoint: Endpoint,
    server: Server,
    lease: Option<Lease>,
    /// By which the lease knows the connection of `atomic`.
    writer_number: usize,
    /// The transaction that commits with the job.
    atomic: Mutex<Option<Conn>>,
}

pub(super) struct MySqlSession(Arc<Shared>);

struct MySqlWriter {
    shared: Arc<Shared>,
    /// `None` for the atomic writer.
    conn: Option<Conn>,
}

impl MySqlSession {
    pub(super) fn new(endpoint: Endpoint, server: Server, lease: Option<Lease>) -> Self {
        MySqlSession(Arc::new(Shared {
            endpoint,
            server,
            lease,
            writer_number: 0,
            atomic: Mutex::new(None),
        }))
    }
}

impl Shared {
    async fn atomic(&self) -> Result<MappedMutexGuard<'_, Conn>> {
        let mut slot = self.atomic.lock().await;
        let conn = match slot.take() {
            Some(conn) => conn,
            None => self.connect(self.writer_number).await?,
        };
        Ok(MutexGuard::map(slot, |slot| slot.insert(conn)))
    }

    async fn commit(&self, conn: &mut Conn, entries: &StoredCheckpoint) -> Result<()> {
        if let Some(lease) = &self.lease {
            lease.write(conn, entries).await?;
        }
        conn.query_drop("COMMIT").await.plainly()
    }

    async fn connect(&self, writer: usize) -> Result<Conn> {
        let mut conn = self.endpoint.connect().await?;
        // Rows arrive in any order, and replacing one must not cascade. READ COMMITTED takes no gap
        // locks, but a statement-format binlog forbids it.
        let session = "SET autocommit = 0, foreign_key_checks = 0, unique_checks = 1, transaction_isolation = \
            IF(@@binlog_format = 'STATEMENT', 'REPEATABLE-READ', 'READ-COMMITTED')";
        conn.query_drop(session).await.plainly()?;
        if let Some(lease) = &self.lease {
            lease.enlist(&mut conn, writer).await?;
        }
        Ok(conn)
    }
}

/// Takes back a batch of which a row is refused, so that the others can be written again.
async fn undo(conn: &mut Conn, statement: &str, error: anyhow::Error) -> Result<Written> {
    if error.is::<Unstorable>() {
        conn.query_drop(statement).await.plainly()?;
    }
    Err(error)
}

#[async_trait]
impl Writer for MySqlWriter {
    async fn write(&mut self, table: &Placement, batch: &ChangeBatch<'_>) -> Result<Written> {
        let rows = &batch.rows;
        let (shared, to) = (&self.shared, &Destination::new(table));
        let Some(conn) = self.conn.as_mut().filter(|_| to.table.schema.key.is_some()) else {
            let mut conn = shared.atomic().await?;
            conn.query_drop("SAVEPOINT batch").await.plainly()?;
            return match write_rows(&mut conn, &shared.server, to, rows).await {
                Ok(()) => Ok(Written::default()),
                Err(error) => undo(&mut conn, "ROLLBACK TO batch", error).await,
            };
        };
        for _ in 0..ATTEMPTS {
            match write_rows(conn, &shared.server, to, rows).await {
                Ok(()) => {
                    return shared
                        .commit(conn, &StoredCheckpoint::new())
                        .await
                        .map(|()| Written::default());
                }
                // The server has rolled the batch back.
                Err(error) if error.is::<Deadlock>() => {}
                Err(error) => return undo(conn, "ROLLBACK", error).await,
            }
        }
        Err(anyhow!("the target reported a deadlock {ATTEMPTS} times in a row"))
    }

    fn keyed(&mut self) -> Option<&mut dyn KeyedWriter> {
        Some(self)
    }
}

#[async_trait]
impl KeyedWriter for MySqlWriter {
    async fn delete(&mut self, table: &Placement, rows: &RecordBatch) -> Result<u64> {
        let (mut conn, mut deleted) = (self.shared.atomic().await?, 0);
        if table.table.schema.key.is_none() {
            return Deletion { server: &self.shared.server, table, rows }.run(&mut conn).await;
        }
        for statement in Destination::new(table).matching("DELETE", rows) {
            match conn.query_drop(statement).await {
                Err(error) if error_code(&error) == Some(DEADLOCK) => return Err(Deadlock.into()),
                result => result.plainly()?,
            }
            deleted += conn.affected_rows();
        }
        Ok(deleted)
    }

    async fn clear(&mut self, table: &Placement, shard: Option<&Shard>) -> Result<bool> {
        let delete = format!("DELETE FROM {}{}", table.name, alter::only(&shard.cloned()));
        self.shared.atomic().await?.query_drop(delete).await.plainly().map(|()| true)
    }

    async fn has_any(&mut self, table: &Placement, rows: &RecordBatch) -> Result<bool> {
        let mut conn = self.shared.atomic().await?;
        for query in Destination::new(table).matching("SELECT 1", rows) {
            if conn.query_first::<mysql_async::Row, _>(query).await.plainly()?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn comparable(
        &mut self,
        table: &Placement,
        part: usize,
        values: ArrayRef,
    ) -> Result<ArrayRef> {
        let schema = &table.table.schema;
        let (data_type, prefix) = (
            &schema.columns[schema.key_columns()[part]].data_type,
            schema.key_parts()[part].prefix,
        );
        match &mut self.conn {
            _ if !schema.key_part_folds(part) => Ok(values),
            Some(conn) => weights(conn, data_type, prefix, &values).await,
            None => weights(&mut *self.shared.atomic().await?, data_type, prefix, &values).await,
        }
    }

    /// A target gets its source's indexes. Making one here would commit the open transaction.
    async fn index(&mut self, table: &Placement, columns: &[usize]) -> Result<bool> {
        lookup::has_index(&mut *self.shared.atomic().await?, &table.table, columns).await
    }

    async fn find(
        &mut self,
        table: &Placement,
        columns: &[usize],
        rows: &RecordBatch,
        visit: &mut Visit<'_>,
    ) -> Result<()> {
        lookup::find(&mut *self.shared.atomic().await?, &table.table, columns, rows, visit).await
    }
}

#[async_trait]
impl Session for MySqlSession {
    async fn backfill_writers(&mut self, parallelism: usize) -> Result<Vec<Box<dyn Writer>>> {
        let mut writers = Vec::<Box<dyn Writer>>::new();
        for writer in 1..=parallelism {
            writers.push(Box::new(MySqlWriter {
                shared: self.0.clone(),
                conn: Some(self.0.connect(writer).await?),
            }));
        }
        Ok(writers)
    }

    async fn writer(&mut self) -> Result<Box<dyn Writer>> {
        Ok(Box::new(MySqlWriter { shared: self.0.clone(), conn: None }))
    }

    async fn sibling(&mut self, number: usize) -> Result<Box<dyn Session>> {
        Ok(Box::new(MySqlSession(Arc::new(Shared {
            endpoint: self.0.endpoint.clone(),
            server: self.0.server.clone(),
            lease: self.0.lease.clone(),
            writer_number: FIRST_SIBLING + number,
            atomic: Mutex::new(None),
        }))))
    }

    async fn commit(&mut self, entries: &StoredCheckpoint) -> Result<()> {
        self.0.commit(&mut *self.0.atomic().await?, entries).await
    }

    /// A takeover may have ended the session's own connections.
    async fn check_lease(&mut self) -> Result<()> {
        let Some(lease) = &self.0.lease else { return Ok(()) };
        lease.check(&mut self.0.endpoint.connect().await?, "").await
    }

    /// Closing a connection rolls it back, even in the middle of a statement.
    async fn close(self: Box<Self>) -> Result<()> {
        self.0.atomic.lock().await.take();
        Ok(())
    }
}
