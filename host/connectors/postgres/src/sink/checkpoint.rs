//! A job's checkpoint, in a table of the target database.

use std::time::{Duration, Instant};

use anyhow::Result;
use millrace_model::{Diagnostic, StoredCheckpoint, TableId};
use millrace_sql::lease::{self, LeaseStore};
use tokio_postgres::types::Type;
use tokio_postgres::{Client, SimpleQueryMessage};

use super::connection::Connection;
use super::{LOCK_CREATING, PostgresSink, catalog};
use crate::connect::Plainly;
use crate::sql::QUOTE;
use crate::sql::string;

/// The backends that hold one of the job's two locks: that of its run, or that of its writers.
const HOLDERS: &str = "pg_locks WHERE locktype = 'advisory' AND granted AND objsubid = 1 \
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) \
    AND (classid::bigint << 32 | objid::bigint) IN (SELECT hashtextextended($1 || $2, seed) FROM generate_series(0, 1) seed)";

/// Behind a pooler, a lock is a client's own only within a transaction. So this one stays open, and
/// the pooler ends it when the connection closes. It has no snapshot, and so holds no vacuum up.
pub(super) struct LockHolder {
    connection: Connection,
    process: i32,
}

impl LockHolder {
    async fn open(sink: &PostgresSink) -> Result<Self> {
        let connection = Connection::open(&sink.endpoint).await?;
        connection.begin().await.plainly()?;
        // Servers before 17 lack this setting.
        let query = "SELECT pg_backend_pid(), (SELECT set_config(name, '0', true) FROM pg_settings WHERE name = 'transaction_timeout')";
        let process = connection.client.query_one(query, &[]).await.plainly()?.try_get(0)?;
        Ok(LockHolder { connection, process })
    }
}

/// The right to commit for a job.
#[derive(Clone)]
pub(super) struct Lease {
    table: String,
    job: String,
    epoch: String,
}

pub(super) async fn read(
    connection: &Connection,
    table: &TableId,
    job: &str,
) -> Result<StoredCheckpoint> {
    let query = format!(
        "SELECT name, value FROM {} WHERE job = $1 AND name <> 'epoch'",
        QUOTE.table(table)
    );
    connection
        .query(&query, &[(&job, Type::TEXT)])
        .await?
        .iter()
        .map(|row| Ok((row.try_get(0)?, row.try_get(1)?)))
        .collect()
}

async fn create(sink: &PostgresSink) -> Result<()> {
    let (connection, table) = (&sink.connection, QUOTE.table(&sink.checkpoint_table));
    // Even IF NOT EXISTS needs the right to create.
    if catalog::relations(connection, std::slice::from_ref(&sink.checkpoint_table))
        .await?
        .is_empty()
    {
        let schema =
            Some(&sink.checkpoint_table.database).filter(|name| !sink.schemas.contains(*name));
        let schema = schema
            .map(|name| format!("CREATE SCHEMA IF NOT EXISTS {}", QUOTE.name(name)))
            .unwrap_or_default();
        let create = format!(
            "CREATE TABLE IF NOT EXISTS {table} (job text, name text, value text NOT NULL, PRIMARY KEY (job, name))"
        );
        connection.transact(&format!("{LOCK_CREATING}; {schema}; {create}")).await.plainly()?;
    }
    Ok(())
}

struct Store<'a> {
    sink: &'a mut PostgresSink,
    /// Quoted.
    table: String,
    job: &'a str,
}

impl<'a> Store<'a> {
    fn new(sink: &'a mut PostgresSink, job: &'a str) -> Self {
        Store { table: QUOTE.table(&sink.checkpoint_table), sink, job }
    }

    async fn try_lock(&mut self) -> Result<bool> {
        if self.sink.connection.is_pooled && self.sink.lock_holder.is_none() {
            self.sink.lock_holder = Some(LockHolder::open(self.sink).await?);
        }
        let (client, function) = match &self.sink.lock_holder {
            Some(holder) => (&holder.connection.client, "pg_try_advisory_xact_lock"),
            None => (&self.sink.connection.client, "pg_try_advisory_lock"),
        };
        // A simple query, since any other keeps its snapshot until the next.
        let name = string(&format!("{}{}", self.table, self.job));
        let lock = format!("SELECT WHERE {function}(hashtextextended({name}, 0))");
        let answers = client.simple_query(&lock).await.plainly()?;
        Ok(answers.iter().any(|answer| matches!(answer, SimpleQueryMessage::Row(_))))
    }
}

impl LeaseStore for Store<'_> {
    type ConnectionId = i32;

    fn job(&self) -> &str {
        self.job
    }

    async fn create_table(&mut self) -> Result<()> {
        create(self.sink).await
    }

    async fn lock(&mut self, time: Duration) -> Result<bool> {
        let started = Instant::now();
        while !self.try_lock().await? {
            if started.elapsed() > time {
                return Ok(false);
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(true)
    }

    async fn holders(&mut self) -> Result<Vec<i32>> {
        let query = format!("SELECT pid FROM {HOLDERS} AND pid <> pg_backend_pid() AND pid <> $3");
        let own = self.sink.lock_holder.as_ref().map_or(0, |holder| holder.process);
        let parameters =
            [(&self.table as _, Type::TEXT), (&self.job as _, Type::TEXT), (&own as _, Type::INT4)];
        let rows = self.sink.connection.query(&query, &parameters).await?;
        rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
    }

    /// Behind a pooler, a backend passes to a stranger as soon as its transaction ends. So it is ended
    /// only while it still holds the lock, in a transaction that has stood still for a moment.
    async fn end_connection(&mut self, id: &i32) -> bool {
        let query = format!(
            "SELECT CASE WHEN NOT $4 OR NOT EXISTS (SELECT FROM pg_stat_activity a WHERE a.pid = $3 \
             AND a.state_change > clock_timestamp() - interval '200 ms') THEN pg_terminate_backend(pid) END FROM {HOLDERS} AND pid = $3"
        );
        let (connection, started) = (&self.sink.connection, Instant::now());
        while started.elapsed() < Duration::from_secs(2) {
            let parameters = [
                (&self.table as _, Type::TEXT),
                (&self.job as _, Type::TEXT),
                (id as _, Type::INT4),
                (&connection.is_pooled as _, Type::BOOL),
            ];
            let Some(row) = connection.query(&query, &parameters).await.unwrap_or_default().pop()
            else {
                break;
            };
            if let Ok(Some(is_ended)) = row.try_get(0) {
                return is_ended;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        false
    }

    async fn raise_epoch(&mut self) -> Result<String> {
        let next = format!(
            "INSERT INTO {} AS stored VALUES ($1, 'epoch', '1') ON CONFLICT (job, name) \
             DO UPDATE SET value = (stored.value::bigint + 1)::text RETURNING value",
            self.table
        );
        Ok(self.sink.connection.query_one(&next, &[(&self.job, Type::TEXT)]).await?.try_get(0)?)
    }
}

pub(super) async fn fence(sink: &mut PostgresSink, job: &str) -> Result<()> {
    lease::fence(&mut Store::new(sink, job)).await
}

pub(super) async fn post(sink: &PostgresSink, job: &str, entries: &StoredCheckpoint) -> Result<()> {
    create(sink).await?;
    let (table, job, epoch) = (QUOTE.table(&sink.checkpoint_table), job.into(), String::new());
    let Connection { client, .. } = &sink.connection;
    sink.connection.begin().await.plainly()?;
    let stored = Lease { table, job, epoch }.store(client, entries).await;
    // After an error, this rolls back.
    stored.and(client.batch_execute("COMMIT").await.plainly())
}

impl Lease {
    pub(super) async fn take(sink: &mut PostgresSink, job: &str) -> Result<Lease> {
        let mut store = Store::new(sink, job);
        let epoch = lease::acquire(&mut store).await?;
        Ok(Lease { table: store.table, job: job.into(), epoch })
    }

    /// A statement that marks the open transaction as the job's, so that [`fence`] finds it.
    pub(super) fn enlistment(&self) -> String {
        let name = string(&format!("{}{}", self.table, self.job));
        format!("SELECT pg_advisory_xact_lock_shared(hashtextextended({name}, 1))")
    }

    /// Enlists the open transaction, and holds the epoch until that ends.
    pub(super) async fn hold(&self, client: &Client) -> Result<()> {
        client.batch_execute(&self.enlistment()).await.plainly()?;
        self.write(client, &StoredCheckpoint::new()).await
    }

    /// Writes `entries` in the open transaction, and holds the epoch until that ends.
    pub(super) async fn write(&self, client: &Client, entries: &StoredCheckpoint) -> Result<()> {
        match self.store(client, entries).await? {
            true => Ok(()),
            false => Err(Diagnostic::taken_over().into()),
        }
    }

    /// Fails unless the epoch is still the job's.
    pub(super) async fn check(&self, connection: &Connection) -> Result<()> {
        let Lease { table, job, epoch } = self;
        let query = format!("SELECT FROM {table} WHERE job = $1 AND name = 'epoch' AND value = $2");
        match connection.query(&query, &[(job, Type::TEXT), (epoch, Type::TEXT)]).await?.pop() {
            Some(_) => Ok(()),
            None => Err(Diagnostic::taken_over().into()),
        }
    }

    /// Says whether the epoch is still the job's.
    async fn store(&self, client: &Client, entries: &StoredCheckpoint) -> Result<bool> {
        let Lease { table, job, epoch } = self;
        let (names, values): (Vec<_>, Vec<_>) = entries.iter().unzip();
        let sql = format!(
            "WITH given(name, value) AS (SELECT * FROM unnest($3, $4)), \
             removed AS (DELETE FROM {table} WHERE job = $1 AND name IN (SELECT name FROM given WHERE value = '')), \
             written AS (INSERT INTO {table} SELECT $1, name, value FROM given WHERE value <> '' \
             ON CONFLICT (job, name) DO UPDATE SET value = excluded.value) \
             SELECT FROM {table} WHERE job = $1 AND name = 'epoch' AND value = $2 FOR SHARE"
        );
        let parameters = [
            (job as _, Type::TEXT),
            (epoch as _, Type::TEXT),
            (&names as _, Type::TEXT_ARRAY),
            (&values as _, Type::TEXT_ARRAY),
        ];
        Ok(client.execute_typed(&sql, &parameters).await.plainly()? > 0)
    }
}
