//! Opens connections that all see the server as of one moment.
//!
//! Commits are held off with FLUSH TABLES WITH READ LOCK while each connection starts its
//! transaction. LOCK TABLES would need a lesser right, but it can deadlock with the application's
//! transactions, and the server then aborts theirs.

use std::time::Duration;

use anyhow::Result;
use futures_util::future::try_join_all;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Row};

use crate::connect::{Endpoint, Plainly, error_code, is_denied, reason, select_one};

const LOCK_WAIT_TIMEOUT: u16 = 1205;

pub(super) struct Moment {
    pub(super) connections: Vec<Conn>,
    pub(super) position: Option<String>,
}

/// Falls back on one connection, which needs no lock, when `control` cannot get it.
pub(super) async fn open(
    endpoint: &Endpoint,
    control: &mut Conn,
    wanted: usize,
    timeout: Duration,
) -> Result<Moment> {
    let mut connections = try_join_all((0..wanted).map(|_| endpoint.connect())).await?;
    if let Err(why) = lock(control, timeout).await? {
        if wanted > 1 {
            log::warn!("reading over one connection instead of {wanted}, because {why}");
        }
        for spare in connections.split_off(1) {
            spare.disconnect().await.plainly()?;
        }
        begin(&mut connections[0]).await?;
        return Ok(Moment { connections, position: None });
    }
    let begun = try_join_all(connections.iter_mut().map(begin)).await;
    let position = log_position(control).await;
    control.query_drop("UNLOCK TABLES").await.plainly()?;
    begun?;
    Ok(Moment { connections, position })
}

async fn begin(conn: &mut Conn) -> Result<()> {
    conn.query_drop("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ").await.plainly()?;
    conn.query_drop("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY").await.plainly()
}

/// The inner error says why there is no lock.
async fn lock(control: &mut Conn, timeout: Duration) -> Result<Result<(), String>> {
    if timeout.is_zero() {
        return Ok(Err("`scan.snapshot.lock-timeout` is 0".into()));
    }
    let seconds = timeout.as_millis().div_ceil(1000);
    // A flush that waits for a long query stalls that query's tables even after it has timed out.
    let long_queries = format!(
        "SELECT COUNT(*) FROM information_schema.PROCESSLIST WHERE COMMAND IN ('Query', 'Execute') \
         AND TIME > {seconds} AND INFO IS NOT NULL AND USER <> 'system user' AND ID <> CONNECTION_ID()"
    );
    if select_one::<u64>(control, &long_queries).await? > 0 {
        return Ok(Err(format!(
            "a query has been running for over {seconds} s, and the lock would wait for it"
        )));
    }
    control.query_drop(format!("SET lock_wait_timeout = {seconds}")).await.plainly()?;
    Ok(control.query_drop("FLUSH TABLES WITH READ LOCK").await.map_err(|error| {
        if is_denied(&error) {
            "the user may not take the lock that lines them up (`GRANT RELOAD ON *.* TO ...`)".into()
        } else if error_code(&error) == Some(LOCK_WAIT_TIMEOUT) {
            format!("the lock that lines them up was not free within {seconds} s (`scan.snapshot.lock-timeout`)")
        } else {
            format!("the lock that lines them up failed: {}", reason(&error))
        }
    }))
}

/// `None` without a binlog, or without the REPLICATION CLIENT right.
async fn log_position(control: &mut Conn) -> Option<String> {
    let renamed = ((8, 2, 0)..(10, 0, 0)).contains(&control.server_version());
    let status: Row = control
        .query_first(if renamed { "SHOW BINARY LOG STATUS" } else { "SHOW MASTER STATUS" })
        .await
        .ok()??;
    Some(format!(
        "{}:{}",
        status.get_opt::<String, _>(0)?.ok()?,
        status.get_opt::<u64, _>(1)?.ok()?
    ))
}
