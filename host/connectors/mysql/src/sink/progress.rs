//! A job's progress, in a table of the target server.

use anyhow::Result;
use millrace_model::{Diagnostic, Entries, TableId};
use millrace_sql::Ending;
use mysql_async::Conn;
use mysql_async::prelude::Queryable;

use crate::connect::{Plainly, error_code, select, select_one};
use crate::{QUOTE, literal};

const NO_SUCH_DATABASE: u16 = 1049;
const NO_SUCH_TABLE: u16 = 1146;
/// The server notices a killed run only once its last statement has ended.
const CLAIM_SECONDS: u32 = 3;
/// The atomic writer, and as many others as `parallelism` allows.
const MOST_WRITERS: usize = 257;
const STATEMENT_BYTES: usize = 256 << 10;

/// The right to commit for a job. A lock keeps a second run out for as long as this one's
/// connection lives, and the epoch keeps this one out once another has taken over.
pub(super) struct Claim {
    table: String,
    job: String,
    epoch: u64,
}

pub(super) async fn read(conn: &mut Conn, table: &TableId, job: &str) -> Result<Entries> {
    let query = format!(
        "SELECT name, value FROM {} WHERE job = {} AND name <> 'epoch'",
        QUOTE.table(table),
        literal::string(job)
    );
    match conn.query::<(String, String), _>(query).await {
        Err(error) if matches!(error_code(&error), Some(NO_SUCH_DATABASE | NO_SUCH_TABLE)) => {
            Ok(Entries::new())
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

async fn raise_epoch(conn: &mut Conn, table: &str, job: &str) -> Result<()> {
    conn.query_drop(format!(
        "INSERT INTO {table} VALUES ({job}, 'epoch', '1') ON DUPLICATE KEY UPDATE value = CAST(value AS UNSIGNED) + 1"
    ))
    .await
    .plainly()
}

/// The epoch alone keeps the old run's rows out. Ending its connections stops its DDL too, and
/// frees the rows that it has locked, which a paused run would never do.
pub(super) async fn fence(conn: &mut Conn, id: &TableId, name: &str) -> Result<()> {
    let (table, job) = (QUOTE.table(id), literal::string(name));
    create(conn, id).await?;
    let holders = format!(
        "WITH RECURSIVE writers(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM writers WHERE n < {MOST_WRITERS}) \
         SELECT id FROM (SELECT IS_USED_LOCK({}) AS id FROM writers UNION SELECT IS_USED_LOCK({})) used \
         WHERE id <> CONNECTION_ID()",
        lock_name(&table, &job, "n"),
        lock_name(&table, &job, "''"),
    );
    let mut killed = Vec::new();
    for holder in select::<u64>(conn, &holders).await? {
        // It may have just ended, or be another user's.
        killed.extend(conn.query_drop(format!("KILL {holder}")).await.map(|()| holder));
    }
    let mut ending = Ending::new(killed);
    while ending.lingers() {
        ending.narrow_to(name, select(conn, &holders).await?).await?;
    }
    raise_epoch(conn, &table, &job).await
}

pub(super) async fn post(
    conn: &mut Conn,
    id: &TableId,
    job: &str,
    entries: &Entries,
) -> Result<()> {
    create(conn, id).await?;
    store(conn, &QUOTE.table(id), &literal::string(job), entries).await
}

async fn store(conn: &mut Conn, table: &str, job: &str, entries: &Entries) -> Result<()> {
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

impl Claim {
    pub(super) async fn take(conn: &mut Conn, id: &TableId, name: &str) -> Result<Claim> {
        let (table, job) = (QUOTE.table(id), literal::string(name));
        let lock = format!("SELECT GET_LOCK({}, {CLAIM_SECONDS})", lock_name(&table, &job, "''"));
        if !select_one::<bool>(conn, &lock).await? {
            return Err(Diagnostic::already_running(name).into());
        }
        create(conn, id).await?;
        raise_epoch(conn, &table, &job).await?;
        let query = format!("SELECT value FROM {table} WHERE job = {job} AND name = 'epoch'");
        Ok(Claim { epoch: select_one(conn, &query).await?, table, job })
    }

    /// Marks a connection as the job's, so that [`fence`] finds it.
    pub(super) async fn enlist(&self, conn: &mut Conn, writer: usize) -> Result<()> {
        let name = lock_name(&self.table, &self.job, &writer.to_string());
        conn.query_drop(format!("DO GET_LOCK({name}, {CLAIM_SECONDS})")).await.plainly()
    }

    /// Writes `entries` in the open transaction, and holds the epoch until that ends.
    pub(super) async fn write(&self, conn: &mut Conn, entries: &Entries) -> Result<()> {
        let Claim { table, job, epoch } = self;
        let query = format!(
            "SELECT COUNT(*) FROM {table} WHERE job = {job} AND name = 'epoch' AND value = '{epoch}' FOR SHARE"
        );
        if !select_one::<bool>(conn, &query).await? {
            return Err(Diagnostic::taken_over().into());
        }
        store(conn, table, job, entries).await
    }
}
