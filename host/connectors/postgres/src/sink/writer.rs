//! Writes batches: by COPY where no row can be there already, and otherwise as one statement over arrays.
//!
//! A snapshot's writers commit batch by batch. One more transaction commits with the job's
//! progress. It takes the log's changes, and a snapshot's keyless rows, which cannot be written twice.

use std::collections::HashSet;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use arrow_array::{RecordBatch, UInt32Array};
use arrow_select::take::take_record_batch;
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::SinkExt;
use millrace_model::{
    ChangeBatch, KeyedWriter, Placement, Session, Shard, StoredCheckpoint, Unstorable, Visit,
    Writer, Written,
};
use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Error};

use super::checkpoint::Lease;
use super::connection::Connection;
use super::encode::{Encoder, Kind, parameters, unnest};
use super::layout::Layout;
use super::layout::stored_native;
use super::replica::{self, Role};
use super::{scan, screen};
use crate::connect::{Endpoint, Plainly, reason};

struct Shared {
    endpoint: Endpoint,
    layout: Layout,
    role: Role,
    lease: Option<Lease>,
    /// The transaction that commits with the job.
    atomic: Mutex<Connection>,
    has_begun: AtomicBool,
}

pub(super) struct PostgresSession(Arc<Shared>);

struct PostgresWriter {
    shared: Arc<Shared>,
    /// `None` for the atomic writer.
    connection: Option<Connection>,
    /// The tables in which COPY has met a key that was there already.
    occupied: HashSet<String>,
}

async fn connect(endpoint: &Endpoint, role: Role, lease: Option<&Lease>) -> Result<Connection> {
    let mut connection = Connection::open(endpoint).await?;
    if role == Role::Replica {
        connection.set(&[replica::SETTING]).await?;
    }
    lease.into_iter().for_each(|lease| connection.begin_with(&lease.enlistment()));
    Ok(connection)
}

impl PostgresSession {
    pub(super) async fn open(
        endpoint: Endpoint,
        layout: Layout,
        role: Role,
        lease: Option<Lease>,
    ) -> Result<Self> {
        let atomic = Mutex::new(connect(&endpoint, role, lease.as_ref()).await?);
        Ok(PostgresSession(Arc::new(Shared {
            endpoint,
            layout,
            role,
            lease,
            atomic,
            has_begun: AtomicBool::new(false),
        })))
    }

    fn new_writer(&self, connection: Option<Connection>) -> Box<dyn Writer> {
        Box::new(PostgresWriter { shared: self.0.clone(), connection, occupied: HashSet::new() })
    }
}

impl Shared {
    async fn atomic(&self) -> Result<MappedMutexGuard<'_, Client>> {
        let connection = self.atomic.lock().await;
        if !self.has_begun.swap(true, Ordering::Relaxed) {
            connection.begin().await.plainly()?;
        }
        Ok(MutexGuard::map(connection, |connection| &mut connection.client))
    }

    async fn commit(&self, client: &Client, entries: &StoredCheckpoint) -> Result<()> {
        if let Some(lease) = &self.lease {
            lease.write(client, entries).await?;
        }
        client.batch_execute("COMMIT").await.plainly()
    }

    /// The inner error is the server's.
    async fn copy(
        &self,
        client: &Client,
        to: &Placement,
        rows: &RecordBatch,
    ) -> Result<Result<Written, Error>> {
        if to.table.schema.columns.iter().any(|column| Kind::of(column) == Kind::Literal) {
            return self.insert(client, to, rows, "").await;
        }
        let mut encoder = Encoder::new(self.layout, &to.table.schema, rows);
        let input = Bytes::from(encoder.copy(rows.num_rows() * rows.num_columns() * 16)?);
        let names =
            self.layout.quoted_list(to.table.schema.columns.iter().map(|column| &column.name));
        let copy = async {
            let mut sink = pin!(
                client
                    .copy_in(&format!("COPY {} ({names}) FROM STDIN (FORMAT binary)", to.name))
                    .await?
            );
            sink.send(input).await?;
            sink.finish().await
        };
        Ok(copy.await.map(|_| Written::altered(encoder.altered_values)))
    }

    async fn merge(
        &self,
        client: &Client,
        to: &Placement,
        rows: &RecordBatch,
    ) -> Result<Result<Written, Error>> {
        let (schema, layout) = (&to.table.schema, self.layout);
        let key = schema.key_columns();
        let others = (0..schema.columns.len())
            .filter(|column| !key.contains(column))
            .map(|column| layout.quoted(&schema.columns[column].name));
        let updates: Vec<_> = others.map(|name| format!("{name} = excluded.{name}")).collect();
        let action = if updates.is_empty() {
            "NOTHING".into()
        } else {
            format!("UPDATE SET {}", updates.join(", "))
        };
        let on_conflict =
            format!(" ON CONFLICT ({}) DO {action}", layout.quoted_list(schema.key_names()));
        self.insert(client, to, rows, &on_conflict).await
    }

    async fn insert(
        &self,
        client: &Client,
        to: &Placement,
        rows: &RecordBatch,
        on_conflict: &str,
    ) -> Result<Result<Written, Error>> {
        let (schema, layout) = (&to.table.schema, self.layout);
        let all = Vec::from_iter(0..schema.columns.len());
        let sql = format!(
            "INSERT INTO {} ({}) OVERRIDING SYSTEM VALUE SELECT * FROM {}{on_conflict}",
            to.name,
            layout.quoted_list(schema.columns.iter().map(|column| &column.name)),
            unnest(schema, &all),
        );
        let mut encoder = Encoder::new(layout, schema, rows);
        let result = execute(client, &sql, &mut encoder, &all).await?;
        Ok(result.map(|_| Written::altered(encoder.altered_values)))
    }

    /// Runs `verb` on the rows of `to` that have these rows' keys, and counts them.
    async fn by_key(&self, verb: &str, to: &Placement, rows: &RecordBatch) -> Result<u64> {
        let (schema, key) = (&to.table.schema, to.table.schema.key_columns());
        let sql = format!(
            "{verb} FROM {} WHERE ({}) IN (SELECT * FROM {})",
            to.name,
            self.layout.quoted_list(schema.key_names()),
            unnest(schema, &key)
        );
        execute(&*self.atomic().await?, &sql, &mut Encoder::new(self.layout, schema, rows), &key)
            .await?
            .plainly()
    }

    /// Deletes one equal row for each of `rows`, in one pass over the table.
    async fn delete_equal(&self, to: &Placement, rows: &RecordBatch) -> Result<u64> {
        let (schema, all) = (&to.table.schema, Vec::from_iter(0..to.table.schema.columns.len()));
        // As text, rows can be hashed with their NULLs and JSON. Only a number's zeros may differ.
        let text = |name: &dyn Fn(usize) -> String| {
            let value = |&column: &usize| match Kind::of(&schema.columns[column]) {
                Kind::Numeric if stored_native(&schema.columns[column]).is_none() => {
                    format!("trim_scale({})", name(column))
                }
                _ => name(column),
            };
            format!("ROW({})::text", all.iter().map(value).collect::<Vec<_>>().join(", "))
        };
        let (stored, given) = (
            text(&|column| format!("target.{}", self.layout.quoted(&schema.columns[column].name))),
            text(&|column| format!("c{column}")),
        );
        let sql = format!(
            "DELETE FROM {0} WHERE (tableoid, ctid) IN (SELECT part, place FROM (SELECT target.tableoid AS part, target.ctid AS place, doomed.times, \
             row_number() OVER (PARTITION BY doomed.whole) AS number FROM {0} target \
             JOIN (SELECT {given} AS whole, count(*) AS times FROM {1} GROUP BY 1) doomed ON {stored} = doomed.whole) found WHERE number <= times)",
            to.name,
            unnest(schema, &all)
        );
        execute(&*self.atomic().await?, &sql, &mut Encoder::new(self.layout, schema, rows), &all)
            .await?
            .plainly()
    }
}

async fn execute(
    client: &Client,
    sql: &str,
    encoder: &mut Encoder<'_>,
    columns: &[usize],
) -> Result<Result<u64, Error>> {
    let arrays = encoder.arrays(columns)?;
    Ok(client.execute_typed(sql, &parameters(&arrays)).await)
}

/// Errors of data, of constraints, of size and from a trigger are those of some row.
fn blame(error: Error) -> anyhow::Error {
    if !error.code().is_some_and(|code| {
        ["22", "23", "54000", "P0001"].iter().any(|class| code.code().starts_with(class))
    }) {
        return anyhow::Error::msg(reason(&error));
    }
    Unstorable {
        column: None,
        row: None,
        reason: format!("the target refuses: {}", reason(&error)),
        help: millrace_sql::MAKE_ROOM.into(),
    }
    .into()
}

#[async_trait]
impl Writer for PostgresWriter {
    async fn write(&mut self, to: &Placement, batch: &ChangeBatch<'_>) -> Result<Written> {
        let rows = &batch.rows;
        let (shared, has_key) = (&self.shared, to.table.schema.key.is_some());
        let Some(connection) = self.connection.as_ref().filter(|_| has_key) else {
            let client = shared.atomic().await?;
            client.batch_execute("SAVEPOINT batch").await.plainly()?;
            let written = if has_key {
                shared.merge(&client, to, rows).await
            } else {
                shared.copy(&client, to, rows).await
            };
            let written = written.and_then(|written| written.map_err(blame));
            let end =
                if written.is_ok() { "RELEASE batch" } else { "ROLLBACK TO batch; RELEASE batch" };
            let ended = client.batch_execute(end).await.plainly();
            return ended.and(written);
        };
        let client = &connection.client;
        loop {
            connection.begin().await.plainly()?;
            let merges = self.occupied.contains(&to.name);
            let error = match if merges {
                shared.merge(client, to, rows).await
            } else {
                shared.copy(client, to, rows).await
            } {
                Ok(Ok(written)) => {
                    return shared.commit(client, &StoredCheckpoint::new()).await.map(|()| written);
                }
                Ok(Err(error)) if !merges && error.code() == Some(&SqlState::UNIQUE_VIOLATION) => {
                    None
                }
                Ok(Err(error)) => Some(blame(error)),
                Err(error) => Some(error),
            };
            client.batch_execute("ROLLBACK").await.plainly()?;
            error.map_or(Ok(()), Err)?;
            self.occupied.insert(to.name.clone());
        }
    }

    async fn screen(&mut self, to: &Placement, rows: &RecordBatch) -> Result<Vec<Unstorable>> {
        let layout = self.shared.layout;
        let mut refusals = Encoder::new(layout, &to.table.schema, rows).refusals()?;
        let refused = HashSet::<_>::from_iter(refusals.iter().filter_map(|refusal| refusal.row));
        let others = UInt32Array::from_iter_values(
            (0..rows.num_rows()).filter(|row| !refused.contains(row)).map(|row| row as u32),
        );
        let rows =
            if refused.is_empty() { rows.clone() } else { take_record_batch(rows, &others)? };
        let violations = match &self.connection {
            None => screen::violations(&*self.shared.atomic().await?, layout, to, &rows).await?,
            Some(connection) => {
                connection.begin().await.plainly()?;
                let violations = screen::violations(&connection.client, layout, to, &rows).await?;
                connection.client.batch_execute("COMMIT").await.plainly().map(|()| violations)?
            }
        };
        let in_batch = |violation: Unstorable| Unstorable {
            row: violation.row.map(|row| others.value(row) as usize),
            ..violation
        };
        refusals.extend(violations.into_iter().map(in_batch));
        Ok(refusals)
    }

    fn keyed(&mut self) -> Option<&mut dyn KeyedWriter> {
        Some(self)
    }
}

#[async_trait]
impl KeyedWriter for PostgresWriter {
    async fn delete(&mut self, to: &Placement, rows: &RecordBatch) -> Result<u64> {
        match to.table.schema.key {
            Some(_) => self.shared.by_key("DELETE", to, rows).await,
            None => self.shared.delete_equal(to, rows).await,
        }
    }

    async fn clear(&mut self, to: &Placement, shard: Option<&Shard>) -> Result<bool> {
        let delete = format!("DELETE FROM {}{}", to.name, self.shared.layout.only(shard)?);
        self.shared.atomic().await?.batch_execute(&delete).await.plainly().map(|()| true)
    }

    async fn has_any(&mut self, to: &Placement, rows: &RecordBatch) -> Result<bool> {
        Ok(self.shared.by_key("SELECT", to, rows).await? > 0)
    }

    /// Makes the index if the table lacks one and the user owns it.
    async fn index(&mut self, to: &Placement, columns: &[usize]) -> Result<bool> {
        let (layout, client) = (self.shared.layout, self.shared.atomic().await?);
        let names = Vec::from_iter(
            columns.iter().map(|&column| layout.stored_name(&to.table.schema.columns[column].name)),
        );
        let query = "SELECT EXISTS (SELECT FROM pg_index i JOIN pg_attribute a ON (a.attrelid, a.attnum) = (i.indrelid, i.indkey[0]) \
            WHERE i.indrelid = c.oid AND i.indisvalid AND i.indpred IS NULL AND a.attname = $2::text::name), \
            pg_has_role(c.relowner, 'USAGE') AND has_schema_privilege(c.relnamespace, 'CREATE') FROM pg_class c WHERE c.oid = $1::text::regclass";
        let row = client.query_one(query, &[&to.name, &names.first()]).await.plainly()?;
        let (has_index, may_create): (bool, bool) = (row.try_get(0)?, row.try_get(1)?);
        if !has_index && may_create {
            client
                .batch_execute(&format!(
                    "CREATE INDEX ON {} ({})",
                    to.name,
                    layout.quoted_list(names)
                ))
                .await
                .plainly()?;
        }
        Ok(has_index || may_create)
    }

    async fn find(
        &mut self,
        to: &Placement,
        columns: &[usize],
        rows: &RecordBatch,
        visit: &mut Visit<'_>,
    ) -> Result<()> {
        let (layout, schema) = (self.shared.layout, &to.table.schema);
        let names = layout.quoted_list(columns.iter().map(|&column| &schema.columns[column].name));
        let condition = format!("({names}) IN (SELECT * FROM {})", unnest(schema, columns));
        let arrays = Encoder::new(layout, schema, rows).arrays(columns)?;
        scan::select(&*self.shared.atomic().await?, layout, to, (&condition, &arrays), visit).await
    }
}

#[async_trait]
impl Session for PostgresSession {
    async fn backfill_writers(&mut self, parallelism: usize) -> Result<Vec<Box<dyn Writer>>> {
        let mut writers = Vec::new();
        for _ in 0..parallelism {
            let connection = connect(&self.0.endpoint, self.0.role, self.0.lease.as_ref()).await?;
            writers.push(self.new_writer(Some(connection)));
        }
        Ok(writers)
    }

    async fn writer(&mut self) -> Result<Box<dyn Writer>> {
        Ok(self.new_writer(None))
    }

    async fn sibling(&mut self, _: usize) -> Result<Box<dyn Session>> {
        let Shared { endpoint, layout, role, lease, .. } = &*self.0;
        Ok(Box::new(PostgresSession::open(endpoint.clone(), *layout, *role, lease.clone()).await?))
    }

    async fn commit(&mut self, entries: &StoredCheckpoint) -> Result<()> {
        let client = self.0.atomic().await?;
        self.0.has_begun.store(false, Ordering::Relaxed);
        self.0.commit(&client, entries).await
    }

    /// A takeover may have ended the session's own connections.
    async fn check_lease(&mut self) -> Result<()> {
        let Some(lease) = &self.0.lease else { return Ok(()) };
        lease.check(&Connection::open(&self.0.endpoint).await?).await
    }
}
