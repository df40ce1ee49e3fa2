//! Whether the source's log has every change, and whether the user may read it.

use std::time::Duration;

use anyhow::Result;
use millrace_model::temporal::SECOND;
use millrace_model::{Diagnostic, TableId};
use mysql_async::Conn;

use super::locate::{server_time, status};
use super::log::Log;
use crate::connect::select_one;

/// Gives warnings.
pub(crate) async fn check(log: &Log, conn: &mut Conn, tables: &[TableId]) -> Result<Vec<String>> {
    let (variable, hosting) = (|name| log.variables.get(name).unwrap_or_default(), log.hosting);
    let refuse = |message: String, help: String| Err(Diagnostic::new(message).help(help).into());
    if variable("log_bin") != "ON" {
        return refuse(
            format!("the source has no binlog (its version is {})", variable("version")),
            format!("{}, or set `scan.startup.mode: snapshot`", hosting.advise_logging()),
        );
    }
    let mut problems = Vec::new();
    if variable("binlog_format") != "ROW" {
        problems.push((
            format!("the source's binlog_format is {}, not ROW", variable("binlog_format")),
            format!(
                "{}, and have the applications connect again",
                hosting.advise_setting("binlog_format", "ROW")
            ),
        ));
    }
    if let Err(error) = outlast_first_second(log, conn).await {
        if !error.to_string().contains("denied") {
            return Err(error);
        }
        let user: String = select_one(conn, "SELECT CURRENT_USER()").await?;
        let (name, host) = user.rsplit_once('@').unwrap_or((&user, "%"));
        let help = format!(
            "run `GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO '{name}'@'{host}'`"
        );
        problems.push((format!("the source's user may not read the binlog: {error}"), help));
    }
    if !problems.is_empty() {
        let (messages, helps): (Vec<_>, Vec<_>) = problems.into_iter().unzip();
        return refuse(messages.join("; and "), helps.join("; and "));
    }
    check_databases(conn, tables).await?;

    let mut relays = ["log_replica_updates", "log_slave_updates"].into_iter();
    let unrelayed = relays.find(|name| variable(name) == "OFF").map(|name| {
        format!(
            "the source has `{name}` off: if it is a replica, its binlog lacks what it replicates"
        )
    });
    Ok(unrelayed.into_iter().chain(hosting.check_retention(conn, &log.variables).await).collect())
}

/// Fails if the server filters the database of one of `tables` out of its binlog.
pub(crate) async fn check_databases(conn: &mut Conn, tables: &[TableId]) -> Result<()> {
    let status = status(conn).await?;
    let [taken, ignored] = [2, 3].map(|index| {
        status.as_ref().and_then(|row| row.get_opt::<String, _>(index)?.ok()).unwrap_or_default()
    });
    let lists = |list: &str, id: &TableId| list.split(',').any(|database| database == id.database);
    let is_left_out =
        |id: &&TableId| if taken.is_empty() { lists(&ignored, id) } else { !lists(&taken, id) };
    let Some(id) = tables.iter().find(is_left_out) else { return Ok(()) };
    Err(Diagnostic::new(format!(
        "the source leaves the database {} out of its binlog",
        id.database
    ))
    .help("start it without `--binlog-do-db` and `--binlog-ignore-db`")
    .into())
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
