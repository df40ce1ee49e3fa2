//! A job's checkpoint, in a table of the target database.

use std::time::{Duration, Instant};

use anyhow::Result;
use millrace_model::{Diagnostic, StoredCheckpoint, TableId};
use millrace_sql::lease::{self, LeaseStore};
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use crate::connect::Plainly;
use crate::{BEGIN_CREATING, PostgresSink, QUOTE, catalog};

/// The right to commit for a job.
pub(crate) struct Lease {
    table: String,
    job: String,
    epoch: String,
}

pub(crate) async fn read(client: &Client, table: &TableId, job: &str) -> Result<StoredCheckpoint> {
    let query = format!(
        "SELECT name, value FROM {} WHERE job = $1 AND name <> 'epoch'",
        QUOTE.table(table)
    );
    client
        .query(&query, &[&job])
        .await
        .plainly()?
        .iter()
        .map(|row| Ok((row.try_get(0)?, row.try_get(1)?)))
        .collect()
}

async fn create(sink: &PostgresSink) -> Result<()> {
    let (client, table) = (&sink.client, QUOTE.table(&sink.checkpoint_table));
    // Even IF NOT EXISTS needs the right to create.
    if catalog::relations(client, std::slice::from_ref(&sink.checkpoint_table)).await?.is_empty() {
        let schema =
            Some(&sink.checkpoint_table.database).filter(|name| !sink.schemas.contains(*name));
        let schema = schema
            .map(|name| format!("CREATE SCHEMA IF NOT EXISTS {}", QUOTE.name(name)))
            .unwrap_or_default();
        let create = format!(
            "CREATE TABLE IF NOT EXISTS {table} (job text, name text, value text NOT NULL, PRIMARY KEY (job, name))"
        );
        sink.transact(&format!("{BEGIN_CREATING}; {schema}; {create}")).await.plainly()?;
    }
    Ok(())
}

struct Store<'a> {
    sink: &'a PostgresSink,
    /// Quoted.
    table: String,
    job: &'a str,
}

impl<'a> Store<'a> {
    fn new(sink: &'a PostgresSink, job: &'a str) -> Self {
        Store { sink, table: QUOTE.table(&sink.checkpoint_table), job }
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
        let (Store { sink, table, job }, started) = (&*self, Instant::now());
        let lock = "SELECT pg_try_advisory_lock(hashtextextended($1::text || $2::text, 0))";
        while !sink.client.query_one(lock, &[table, job]).await.plainly()?.try_get(0)? {
            if started.elapsed() > time {
                return Ok(false);
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(true)
    }

    async fn holders(&mut self) -> Result<Vec<i32>> {
        let query = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND granted AND pid <> pg_backend_pid() \
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) AND objsubid = 1 \
            AND (classid::bigint << 32 | objid::bigint) IN \
            (SELECT hashtextextended($1::text || $2::text, seed) FROM generate_series(0, 1) seed)";
        let rows = self.sink.client.query(query, &[&self.table, &self.job]).await.plainly()?;
        rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
    }

    async fn end_connection(&mut self, id: &i32) -> bool {
        self.sink.client.execute("SELECT pg_terminate_backend($1)", &[id]).await.is_ok()
    }

    async fn raise_epoch(&mut self) -> Result<String> {
        let next = format!(
            "INSERT INTO {} AS stored VALUES ($1, 'epoch', '1') ON CONFLICT (job, name) \
             DO UPDATE SET value = (stored.value::bigint + 1)::text RETURNING value",
            self.table
        );
        Ok(self.sink.client.query_one(&next, &[&self.job]).await.plainly()?.try_get(0)?)
    }
}

pub(crate) async fn fence(sink: &PostgresSink, job: &str) -> Result<()> {
    lease::fence(&mut Store::new(sink, job)).await
}

pub(crate) async fn post(sink: &PostgresSink, job: &str, entries: &StoredCheckpoint) -> Result<()> {
    create(sink).await?;
    let (table, job, epoch) = (QUOTE.table(&sink.checkpoint_table), job.into(), String::new());
    Lease { table, job, epoch }.store(&sink.client, entries).await.map(drop)
}

impl Lease {
    pub(crate) async fn take(sink: &PostgresSink, job: &str) -> Result<Lease> {
        let mut store = Store::new(sink, job);
        let epoch = lease::acquire(&mut store).await?;
        Ok(Lease { table: store.table, job: job.into(), epoch })
    }

    /// Marks a connection as the job's, so that [`fence`] finds it.
    pub(crate) async fn enlist(&self, client: &Client) -> Result<()> {
        let lock = "SELECT pg_advisory_lock_shared(hashtextextended($1::text || $2::text, 1))";
        client.execute(lock, &[&self.table, &self.job]).await.plainly().map(drop)
    }

    /// Writes `entries` in the open transaction, and holds the epoch until that ends.
    pub(crate) async fn write(&self, client: &Client, entries: &StoredCheckpoint) -> Result<()> {
        match self.store(client, entries).await? {
            true => Ok(()),
            false => Err(Diagnostic::taken_over().into()),
        }
    }

    /// Fails unless the epoch is still the job's.
    pub(crate) async fn check(&self, client: &Client) -> Result<()> {
        let Lease { table, job, epoch } = self;
        let query = format!("SELECT FROM {table} WHERE job = $1 AND name = 'epoch' AND value = $2");
        match client.query_opt(&query, &[job, epoch]).await.plainly()? {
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
