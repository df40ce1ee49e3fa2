//! Whether the source's log has every change, and whether the user may read it.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::Result;
use millrace_model::temporal::SECOND;
use millrace_model::{Diagnostic, TableId};
use mysql_async::Conn;

use super::locate::server_time;
use super::stream::Log;
use crate::connect::{select, select_one};

const DAY_SECONDS: u64 = 86_400;

/// Gives warnings.
pub(crate) async fn check(
    log: &Log,
    conn: &mut Conn,
    tables: &[TableId],
    accept_cascades: bool,
) -> Result<Vec<String>> {
    let query = "SELECT @@log_bin, @@global.binlog_format, @@global.binlog_row_image, @@binlog_expire_logs_seconds, CURRENT_USER()";
    let (enabled, format, image, retention, user): (bool, String, String, u64, String) =
        select_one(conn, query).await?;
    let set = if conn.server_version().0 >= 10 { "SET GLOBAL" } else { "SET PERSIST" };
    let refuse = |message: String, help: String| Err(Diagnostic::new(message).help(help).into());
    if !enabled {
        return refuse(
            "the source has no binlog".into(),
            "start it with `--log-bin`, or set `scan.startup.mode: snapshot`".into(),
        );
    }
    for (name, actual, needed) in
        [("binlog_format", format, "ROW"), ("binlog_row_image", image, "FULL")]
    {
        if actual != needed {
            let help =
                format!("run `{set} {name} = '{needed}'`, and have the applications connect again");
            return refuse(format!("the source's {name} is {actual}, not {needed}"), help);
        }
    }
    if let Err(error) = outlast_first_second(log, conn).await {
        if !error.to_string().contains("denied") {
            return Err(error);
        }
        let (name, host) = user.rsplit_once('@').unwrap_or((&user, "%"));
        let help = format!(
            "run `GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO '{name}'@'{host}'`"
        );
        return refuse(format!("the source's user may not read the binlog: {error}"), help);
    }

    let status = super::locate::status(conn).await?;
    let [taken, ignored] = [2, 3].map(|index| {
        status.as_ref().and_then(|row| row.get_opt::<String, _>(index)?.ok()).unwrap_or_default()
    });
    let lists = |list: &str, id: &TableId| list.split(',').any(|database| database == id.database);
    if let Some(id) = tables
        .iter()
        .find(|id| if taken.is_empty() { lists(&ignored, id) } else { !lists(&taken, id) })
    {
        let help = "start it without `--binlog-do-db` and `--binlog-ignore-db`".into();
        return refuse(
            format!("the source leaves the database {} out of its binlog", id.database),
            help,
        );
    }

    let mut warnings = Vec::new();
    let relays: Vec<(String, String)> = select(
        conn,
        "SHOW VARIABLES WHERE Variable_name IN ('log_replica_updates', 'log_slave_updates')",
    )
    .await?;
    if let Some((name, _)) = relays.iter().find(|(_, value)| value == "OFF") {
        warnings.push(format!(
            "the source has `{name}` off: if it is a replica, its binlog lacks what it replicates"
        ));
    }
    if (1..DAY_SECONDS).contains(&retention) {
        warnings.push(format!(
            "the source keeps its binlog for {retention} s, and a job that pauses longer must start over; \
             `{set} binlog_expire_logs_seconds = 604800` keeps it for a week"
        ));
    }
    if let Some((table, key)) = first_cascade(conn, tables).await? {
        let message =
            format!("the foreign key `{key}` changes rows of {table} without logging them");
        if !accept_cascades {
            let help = "make it RESTRICT, upgrade to MySQL 9.6, or accept the drift with `foreign-key-cascades: ignore` on the source";
            return refuse(message, help.into());
        }
        warnings.push(message);
    }
    Ok(warnings)
}

/// Reads from the log, and waits if the log has begun in this very second. A file's creation time
/// has whole seconds, so the file that a reset makes must not have the same one.
async fn outlast_first_second(log: &Log, conn: &mut Conn) -> Result<()> {
    let end = log.identified(log.end(conn).await?).await?;
    let age = server_time(conn).await? - end.file_created.unwrap_or_default();
    if (0..SECOND).contains(&age) && log.files(conn).await?.len() == 1 {
        tokio::time::sleep(Duration::from_micros((SECOND - age).unsigned_abs())).await;
    }
    Ok(())
}

async fn first_cascade(conn: &mut Conn, tables: &[TableId]) -> Result<Option<(TableId, String)>> {
    if ((9, 6, 0)..(10, 0, 0)).contains(&conn.server_version())
        && !select_one::<bool>(conn, "SELECT @@innodb_native_foreign_keys").await?
    {
        return Ok(None);
    }
    let query = "SELECT CONSTRAINT_SCHEMA, TABLE_NAME, CONSTRAINT_NAME FROM information_schema.REFERENTIAL_CONSTRAINTS \
        WHERE UPDATE_RULE IN ('CASCADE', 'SET NULL') OR DELETE_RULE IN ('CASCADE', 'SET NULL') ORDER BY 1, 2, 3";
    let selected: HashSet<_> = tables.iter().collect();
    let keys = select::<(String, String, String)>(conn, query).await?.into_iter();
    Ok(keys
        .map(|(database, table, key)| (TableId { database, table }, key))
        .find(|(table, _)| selected.contains(table)))
}
