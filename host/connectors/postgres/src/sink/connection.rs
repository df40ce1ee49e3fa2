//! A connection of the sink, to the server itself or to a pooler such as PgBouncer.
//!
//! A pooler may give each transaction to another backend, and that backend to a stranger afterwards. So
//! behind one, every statement is in a transaction that begins with the session's settings, and
//! nothing outlasts a transaction: no setting, no lock and no prepared statement.

use anyhow::Result;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Error, Row};

use crate::connect::{Endpoint, Plainly, SETTINGS};

/// A backend that has been started for this client has its name from the first message on.
const IS_POOLED: &str =
    "SELECT FROM pg_settings WHERE name = 'application_name' AND reset_val <> 'millrace'";

pub(super) type Parameters<'a> = [(&'a (dyn ToSql + Sync), Type)];

pub(super) struct Connection {
    /// For the statements between [`Connection::begin`] and the end of that transaction.
    pub(super) client: Client,
    pub(super) is_pooled: bool,
    /// What each transaction starts with.
    begin: String,
}

impl Connection {
    pub(super) async fn open(endpoint: &Endpoint) -> Result<Self> {
        let client = endpoint.connect_bare().await?;
        let is_pooled = !client.query_typed(IS_POOLED, &[]).await.plainly()?.is_empty();
        let begin = "BEGIN ISOLATION LEVEL READ COMMITTED".into();
        let mut connection = Connection { client, is_pooled, begin };
        connection.set(SETTINGS).await?;
        Ok(connection)
    }

    /// Each of `settings` is like `name = value`, and holds for all that follows.
    pub(super) async fn set(&mut self, settings: &[&str]) -> Result<()> {
        let verb = if self.is_pooled { "SET LOCAL" } else { "SET" };
        let sql =
            Vec::from_iter(settings.iter().map(|setting| format!("{verb} {setting}"))).join("; ");
        match self.is_pooled {
            true => self.begin_with(&sql),
            false => self.client.batch_execute(&sql).await.plainly()?,
        }
        Ok(())
    }

    /// Adds a statement to the start of each transaction.
    pub(super) fn begin_with(&mut self, sql: &str) {
        self.begin += &format!("; {sql}");
    }

    pub(super) async fn begin(&self) -> Result<(), Error> {
        self.client.batch_execute(&self.begin).await
    }

    /// Runs statements as one transaction.
    pub(super) async fn transact(&self, sql: &str) -> Result<(), Error> {
        self.begin().await?;
        let result = self.client.batch_execute(&format!("{sql}; COMMIT")).await;
        if result.is_err() {
            self.client.batch_execute("ROLLBACK").await?;
        }
        result
    }

    /// Runs one statement as a transaction of its own.
    pub(super) async fn query(&self, sql: &str, parameters: &Parameters<'_>) -> Result<Vec<Row>> {
        if !self.is_pooled {
            return self.client.query_typed(sql, parameters).await.plainly();
        }
        self.begin().await.plainly()?;
        let rows = self.client.query_typed(sql, parameters).await.plainly();
        // After an error, this rolls back.
        let ended = self.client.batch_execute("COMMIT").await.plainly();
        rows.and_then(|rows| ended.map(|()| rows))
    }

    /// For a statement that gives one row.
    pub(super) async fn query_one(&self, sql: &str, parameters: &Parameters<'_>) -> Result<Row> {
        self.query(sql, parameters)
            .await?
            .pop()
            .ok_or_else(|| anyhow::anyhow!("the server gives no row"))
    }
}
