//! A job's progress, in a table of the target server.

use anyhow::Result;
use millrace_model::{Diagnostic, Entries, TableId};
use mysql_async::Conn;
use mysql_async::prelude::Queryable;

use crate::connect::{Plainly, error_code, select_one};
use crate::{QUOTE, literal};

const NO_SUCH_DATABASE: u16 = 1049;
const NO_SUCH_TABLE: u16 = 1146;
/// The server notices a killed run only once its last statement has ended.
const CLAIM_SECONDS: u32 = 3;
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

impl Claim {
    pub(super) async fn take(conn: &mut Conn, id: &TableId, name: &str) -> Result<Claim> {
        let (table, job) = (QUOTE.table(id), literal::string(name));
        let lock = format!(
            "SELECT GET_LOCK(SHA2(CONCAT({}, {job}), 224), {CLAIM_SECONDS})",
            literal::string(&table)
        );
        if !select_one::<bool>(conn, &lock).await? {
            return Err(Diagnostic::already_running(name).into());
        }
        let text = "CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_bin NOT NULL";
        for statement in [
            format!("CREATE DATABASE IF NOT EXISTS {}", QUOTE.name(&id.database)),
            format!(
                "CREATE TABLE IF NOT EXISTS {table} (job VARCHAR(255) {text}, name VARCHAR(64) {text}, \
                 value LONGTEXT {text}, PRIMARY KEY (job, name)) ENGINE=InnoDB"
            ),
            format!(
                "INSERT INTO {table} VALUES ({job}, 'epoch', '1') ON DUPLICATE KEY UPDATE value = CAST(value AS UNSIGNED) + 1"
            ),
        ] {
            conn.query_drop(statement).await.plainly()?;
        }
        let epoch = select_one(
            conn,
            &format!("SELECT value FROM {table} WHERE job = {job} AND name = 'epoch'"),
        )
        .await?;
        Ok(Claim { table, job, epoch })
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
}
