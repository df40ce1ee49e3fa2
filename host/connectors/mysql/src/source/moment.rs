//! Opens connections that all see the server as of one moment.
//!
//! Commits are held off with FLUSH TABLES WITH READ LOCK while each connection starts its
//! transaction. LOCK TABLES would need a lesser right, but it can deadlock with the application's
//! transactions, and the server then aborts theirs.

use std::time::Duration;

use anyhow::Result;
use futures_util::future::try_join_all;
use millrace_model::{Diagnostic, Timing};
use mysql_async::Conn;
use mysql_async::prelude::Queryable;

use crate::binlog::position::{BinlogPosition, Locator};
use crate::binlog::stream::Log;
use crate::connect::{Plainly, error_code, is_denied, reason, select_one};
use crate::wire::Wire;

const LOCK_WAIT_TIMEOUT: u16 = 1205;

pub(super) struct Moment {
    pub(super) connections: Vec<Wire>,
    pub(super) position: Option<BinlogPosition>,
    pub(super) exact: bool,
}

/// When `control` cannot get the lock, one connection reads, which needs none. If the log follows,
/// all of them read all the same, and the position is one from before they began.
pub(super) async fn open(
    log: &Log,
    control: &mut Conn,
    wanted: usize,
    timeout: Duration,
    timing: Timing,
) -> Result<Moment> {
    let mut connections = try_join_all((0..wanted).map(|_| log.endpoint.wire())).await?;
    if timing == Timing::FromNow {
        try_join_all(connections.iter_mut().map(begin)).await?;
        return Ok(Moment { connections, position: None, exact: false });
    }
    let then_log = timing == Timing::FromPosition;
    let Err(why) = lock(control, timeout).await? else {
        let begun = try_join_all(connections.iter_mut().map(begin)).await;
        let position = log.end(control).await;
        control.query_drop("UNLOCK TABLES").await.plainly()?;
        begun?;
        let position =
            if then_log { Some(log.identified(position?).await?) } else { position.ok() };
        return Ok(Moment { connections, position, exact: true });
    };
    let mut position = None;
    if then_log {
        // The log's end may be ahead of what a snapshot sees; the executed GTIDs never are.
        let Some(gtids) = log.end(control).await?.gtids else {
            let message = format!(
                "without GTIDs only the lock gives a snapshot its place in the binlog, but {why}"
            );
            return Err(Diagnostic::new(message).help("mend that, or turn `gtid_mode` on").into());
        };
        position = Some(log.locate(control, &Locator::Gtids(gtids)).await?);
    } else if wanted > 1 {
        tracing::warn!("reading over one connection instead of {wanted}, because {why}");
        connections.truncate(1);
    }
    try_join_all(connections.iter_mut().map(begin)).await?;
    Ok(Moment { connections, position, exact: false })
}

async fn begin(wire: &mut Wire) -> Result<()> {
    wire.execute("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ").await.plainly()?;
    wire.execute("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY").await.plainly()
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
