//! A job's progress, in a table of the target database.

use std::time::{Duration, Instant};

use anyhow::Result;
use millrace_model::{Diagnostic, Entries, TableId};
use millrace_sql::Ending;
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use crate::connect::Plainly;
use crate::{BEGIN_CREATING, PostgresSink, QUOTE, catalog};

/// The server notices a killed run only once its last statement has ended.
const CLAIM_TIME: Duration = Duration::from_secs(3);

/// The right to commit for a job. A lock keeps a second run out for as long as this one's
/// connection lives, and the epoch keeps this one out once another has taken over.
pub(crate) struct Claim {
    table: String,
    job: String,
    epoch: String,
}

pub(crate) async fn read(client: &Client, table: &TableId, job: &str) -> Result<Entries> {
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
    let (client, table) = (&sink.client, QUOTE.table(&sink.progress));
    // Even IF NOT EXISTS needs the right to create.
    if catalog::relations(client, std::slice::from_ref(&sink.progress)).await?.is_empty() {
        let schema = Some(&sink.progress.database).filter(|name| !sink.schemas.contains(*name));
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

async fn raise_epoch(sink: &PostgresSink, job: &str) -> Result<String> {
    let table = QUOTE.table(&sink.progress);
    let next = format!(
        "INSERT INTO {table} AS own VALUES ($1, 'epoch', '1') ON CONFLICT (job, name) \
             DO UPDATE SET value = (own.value::bigint + 1)::text RETURNING value"
    );
    Ok(sink.client.query_one(&next, &[&job]).await.plainly()?.try_get(0)?)
}

/// The epoch alone keeps the old run's rows out. Ending its connections stops its DDL too, and
/// frees the rows that it has locked, which a paused run would never do.
pub(crate) async fn fence(sink: &PostgresSink, job: &str) -> Result<()> {
    let (client, table) = (&sink.client, QUOTE.table(&sink.progress));
    create(sink).await?;
    let holders = async || -> Result<Vec<i32>> {
        let query = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND granted AND pid <> pg_backend_pid() \
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) AND objsubid = 1 \
            AND (classid::bigint << 32 | objid::bigint) IN \
            (SELECT hashtextextended($1::text || $2::text, seed) FROM generate_series(0, 1) seed)";
        let rows = client.query(query, &[&table, &job]).await.plainly()?;
        rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
    };
    let mut ended = Vec::new();
    for holder in holders().await? {
        // It may be another role's.
        ended.extend(
            client.execute("SELECT pg_terminate_backend($1)", &[&holder]).await.map(|_| holder),
        );
    }
    let mut ending = Ending::new(ended);
    while ending.lingers() {
        ending.narrow_to(job, holders().await?).await?;
    }
    raise_epoch(sink, job).await.map(drop)
}

pub(crate) async fn post(sink: &PostgresSink, job: &str, entries: &Entries) -> Result<()> {
    create(sink).await?;
    let (table, job, epoch) = (QUOTE.table(&sink.progress), job.into(), String::new());
    Claim { table, job, epoch }.store(&sink.client, entries).await.map(drop)
}

impl Claim {
    pub(crate) async fn take(sink: &PostgresSink, job: &str) -> Result<Claim> {
        let (client, table, started) = (&sink.client, QUOTE.table(&sink.progress), Instant::now());
        let lock = "SELECT pg_try_advisory_lock(hashtextextended($1::text || $2::text, 0))";
        while !client.query_one(lock, &[&table, &job]).await.plainly()?.try_get(0)? {
            if started.elapsed() > CLAIM_TIME {
                return Err(Diagnostic::already_running(job).into());
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        create(sink).await?;
        let epoch = raise_epoch(sink, job).await?;
        Ok(Claim { table, job: job.into(), epoch })
    }

    /// Marks a connection as the job's, so that [`fence`] finds it.
    pub(crate) async fn enlist(&self, client: &Client) -> Result<()> {
        let lock = "SELECT pg_advisory_lock_shared(hashtextextended($1::text || $2::text, 1))";
        client.execute(lock, &[&self.table, &self.job]).await.plainly().map(drop)
    }

    /// Writes `entries` in the open transaction, and holds the epoch until that ends.
    pub(crate) async fn write(&self, client: &Client, entries: &Entries) -> Result<()> {
        match self.store(client, entries).await? {
            true => Ok(()),
            false => Err(Diagnostic::taken_over().into()),
        }
    }

    /// Says whether the epoch is still the job's.
    async fn store(&self, client: &Client, entries: &Entries) -> Result<bool> {
        let Claim { table, job, epoch } = self;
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
