//! A job's progress, in a table of the target database.

use std::time::{Duration, Instant};

use anyhow::Result;
use millrace_model::{Diagnostic, Entries, TableId};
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
        let next = format!(
            "INSERT INTO {table} AS own VALUES ($1, 'epoch', '1') ON CONFLICT (job, name) \
             DO UPDATE SET value = (own.value::bigint + 1)::text RETURNING value"
        );
        let epoch = client.query_one(&next, &[&job]).await.plainly()?.try_get(0)?;
        Ok(Claim { table, job: job.into(), epoch })
    }

    /// Writes `entries` in the open transaction, and holds the epoch until that ends.
    pub(crate) async fn write(&self, client: &Client, entries: &Entries) -> Result<()> {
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
        match client.execute_typed(&sql, &parameters).await.plainly()? {
            0 => Err(Diagnostic::taken_over().into()),
            _ => Ok(()),
        }
    }
}
