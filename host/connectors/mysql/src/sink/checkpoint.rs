//! A job's checkpoint, in a table of the target server.

use std::time::Duration;

use anyhow::Result;
use millrace_model::{Diagnostic, MOST_SIBLINGS, StoredCheckpoint, TableId};
use millrace_sql::lease::{self, LeaseStore};
use mysql_async::Conn;
use mysql_async::prelude::Queryable;

use crate::connect::{Plainly, error_code, select, select_one};
use crate::{QUOTE, literal};

const NO_SUCH_DATABASE: u16 = 1049;
const NO_SUCH_TABLE: u16 = 1146;
/// How long a writer waits for its namesake of a killed run to end.
const ENLIST_SECONDS: u32 = 3;
/// Number 0 is the log's writer, and then come as many as `parallelism` allows.
pub(super) const FIRST_SIBLING: usize = 257;
const MOST_WRITERS: usize = FIRST_SIBLING + MOST_SIBLINGS;
const STATEMENT_BYTES: usize = 256 << 10;

/// The right to commit for a job.
#[derive(Clone)]
pub(super) struct Lease {
    table: String,
    job: String,
    epoch: String,
}

pub(super) async fn read(conn: &mut Conn, table: &TableId, job: &str) -> Result<StoredCheckpoint> {
    let query = format!(
        "SELECT name, value FROM {} WHERE job = {} AND name <> 'epoch'",
        QUOTE.table(table),
        literal::string(job)
    );
    match conn.query::<(String, String), _>(query).await {
        Err(error) if matches!(error_code(&error), Some(NO_SUCH_DATABASE | NO_SUCH_TABLE)) => {
            Ok(StoredCheckpoint::new())
        }
        rows => Ok(rows.plainly()?.into_iter().collect()),
    }
}

/// The name of a job's lock, as SQL. With a `writer`, that of one of its connections.
fn lock_name(table: &str, job: &str, writer: &str) -> String {
    format!("SHA2(CONCAT({}, {job}, {writer}), 224)", literal::string(table))
}

async fn create(conn: &mut Conn, id: &TableId) -> Result<()> {
    let (table, text) =
        (QUOTE.table(id), "CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_bin NOT NULL");
    // Even IF NOT EXISTS waits for a paused run's open transaction.
    if crate::catalog::existing(conn, std::slice::from_ref(id)).await?.contains(id) {
        return Ok(());
    }
    let database = format!("CREATE DATABASE IF NOT EXISTS {}", QUOTE.name(&id.database));
    conn.query_drop(database).await.plainly()?;
    let statement = format!(
        "CREATE TABLE IF NOT EXISTS {table} (job VARCHAR(255) {text}, name VARCHAR(64) {text}, \
         value LONGTEXT {text}, PRIMARY KEY (job, name)) ENGINE=InnoDB"
    );
    super::create_if_missing(conn, &statement).await
}

struct Store<'a> {
    conn: &'a mut Conn,
    id: &'a TableId,
    name: &'a str,
    /// `id` and `name`, as SQL.
    table: String,
    job: String,
}

impl<'a> Store<'a> {
    fn new(conn: &'a mut Conn, id: &'a TableId, name: &'a str) -> Self {
        Store { conn, id, name, table: QUOTE.table(id), job: literal::string(name) }
    }
}

impl LeaseStore for Store<'_> {
    type ConnectionId = u64;

    fn job(&self) -> &str {
        self.name
    }

    async fn create_table(&mut self) -> Result<()> {
        create(self.conn, self.id).await
    }

    async fn lock(&mut self, time: Duration) -> Result<bool> {
        let name = lock_name(&self.table, &self.job, "''");
        select_one(self.conn, &format!("SELECT GET_LOCK({name}, {})", time.as_secs())).await
    }

    async fn holders(&mut self) -> Result<Vec<u64>> {
        let query = format!(
            "WITH RECURSIVE writers(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM writers WHERE n < {MOST_WRITERS}) \
             SELECT id FROM (SELECT IS_USED_LOCK({}) AS id FROM writers UNION SELECT IS_USED_LOCK({})) used \
             WHERE id <> CONNECTION_ID()",
            lock_name(&self.table, &self.job, "n"),
            lock_name(&self.table, &self.job, "''"),
        );
        select(self.conn, &query).await
    }

    async fn end_connection(&mut self, id: &u64) -> bool {
        self.conn.query_drop(format!("KILL {id}")).await.is_ok()
    }

    async fn raise_epoch(&mut self) -> Result<String> {
        let Store { conn, table, job, .. } = self;
        let raise = format!(
            "INSERT INTO {table} VALUES ({job}, 'epoch', '1') ON DUPLICATE KEY UPDATE value = CAST(value AS UNSIGNED) + 1"
        );
        conn.query_drop(raise).await.plainly()?;
        let query = format!("SELECT value FROM {table} WHERE job = {job} AND name = 'epoch'");
        Ok(select_one::<u64>(conn, &query).await?.to_string())
    }
}

pub(super) async fn fence(conn: &mut Conn, id: &TableId, name: &str) -> Result<()> {
    lease::fence(&mut Store::new(conn, id, name)).await
}

pub(super) async fn post(
    conn: &mut Conn,
    id: &TableId,
    job: &str,
    entries: &StoredCheckpoint,
) -> Result<()> {
    create(conn, id).await?;
    store(conn, &QUOTE.table(id), &literal::string(job), entries).await
}

async fn store(conn: &mut Conn, table: &str, job: &str, entries: &StoredCheckpoint) -> Result<()> {
    let (removed, written): (Vec<_>, Vec<_>) =
        entries.iter().partition(|(_, value)| value.is_empty());
    if !removed.is_empty() {
        let names = literal::strings(removed.iter().map(|(name, _)| name));
        conn.query_drop(format!("DELETE FROM {table} WHERE job = {job} AND name IN ({names})"))
            .await
            .plainly()?;
    }
    let mut rows = Vec::new();
    for (index, (name, value)) in written.iter().enumerate() {
        rows.push(format!("({job}, {})", literal::strings([name, value])));
        if index + 1 == written.len()
            || rows.iter().map(String::len).sum::<usize>() > STATEMENT_BYTES
        {
            conn.query_drop(format!("REPLACE INTO {table} VALUES {}", rows.join(", ")))
                .await
                .plainly()?;
            rows.clear();
        }
    }
    Ok(())
}

impl Lease {
    pub(super) async fn take(conn: &mut Conn, id: &TableId, name: &str) -> Result<Lease> {
        let mut store = Store::new(conn, id, name);
        let epoch = lease::acquire(&mut store).await?;
        Ok(Lease { table: store.table, job: store.job, epoch })
    }

    /// Marks a connection as the job's, so that [`fence`] finds it.
    pub(super) async fn enlist(&self, conn: &mut Conn, writer: usize) -> Result<()> {
        let name = lock_name(&self.table, &self.job, &writer.to_string());
        conn.query_drop(format!("DO GET_LOCK({name}, {ENLIST_SECONDS})")).await.plainly()
    }

    /// Writes `entries` in the open transaction, and holds the epoch until that ends.
    pub(super) async fn write(&self, conn: &mut Conn, entries: &StoredCheckpoint) -> Result<()> {
        self.check(conn, "FOR SHARE").await?;
        store(conn, &self.table, &self.job, entries).await
    }

    /// Fails unless the epoch is still the job's. `locking` ends the query.
    pub(super) async fn check(&self, conn: &mut Conn, locking: &str) -> Result<()> {
        let Lease { table, job, epoch } = self;
        let query = format!(
            "SELECT COUNT(*) FROM {table} WHERE job = {job} AND name = 'epoch' AND value = '{epoch}' {locking}"
        );
        match select_one(conn, &query).await? {
            true => Ok(()),
            false => Err(Diagnostic::taken_over().into()),
        }
    }
}
