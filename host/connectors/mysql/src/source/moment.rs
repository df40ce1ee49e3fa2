//! Begins the readers' transactions at the moment that a snapshot asks for.
//!
//! Only a `snapshot` job holds all commits off, with FLUSH TABLES WITH READ LOCK. Locking several
//! tables would need a lesser right, but it can deadlock with the application's transactions, and the
//! server then aborts theirs. A lock on one table cannot: while it waits, it lets writers pass.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use futures_util::future::try_join_all;
use millrace_model::{Diagnostic, SnapshotRequest, TableId, Timing};
use mysql_async::Conn;
use mysql_async::prelude::Queryable;

use crate::QUOTE;
use crate::binlog::position::BinlogPosition;
use crate::binlog::stream::Log;
use crate::connect::{Plainly, error_code, is_denied, reason, select_one};
use crate::wire::Wire;

const LOCK_WAIT_TIMEOUT: u16 = 1205;
/// How long to look for a quiet moment before a table is locked, and before giving up at the least.
const SEARCH_BEFORE_LOCKING: Duration = Duration::from_millis(200);
const SHORTEST_SEARCH: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Moment {
    pub(super) wires: Vec<Wire>,
    pub(super) position: Option<BinlogPosition>,
    /// The tables that were to be exactly as of `position`, and may not be.
    pub(super) in_doubt: BTreeSet<usize>,
}

pub(super) async fn open(
    log: &Log,
    control: &mut Conn,
    mut wires: Vec<Wire>,
    timeout: Duration,
    request: &SnapshotRequest<'_>,
) -> Result<Moment> {
    match request.timing {
        Timing::FromNow => begin(&mut wires).await.map(|()| Moment { wires, ..Moment::default() }),
        Timing::OneMoment => one_moment(log, control, wires, timeout).await,
        Timing::Exact(indices) => {
            let tables = indices.iter().map(|&index| (index, &request.tables[index].table.id));
            let tables = tables.collect();
            Search { log, control, wires, tables }.run(timeout, request.skips_altered).await
        }
    }
}

/// When `control` cannot get the lock, one connection reads, which needs none.
async fn one_moment(
    log: &Log,
    control: &mut Conn,
    mut wires: Vec<Wire>,
    timeout: Duration,
) -> Result<Moment> {
    if let Err(why) = lock(control, timeout).await? {
        if wires.len() > 1 {
            tracing::warn!("reading over one connection instead of {}, because {why}", wires.len());
        }
        wires.truncate(1);
        return begin(&mut wires).await.map(|()| Moment { wires, ..Moment::default() });
    }
    let (begun, position) = (begin(&mut wires).await, log.end(control).await.ok());
    control.query_drop("UNLOCK TABLES").await.plainly()?;
    begun.map(|()| Moment { wires, position, ..Moment::default() })
}

async fn begin(wires: &mut [Wire]) -> Result<()> {
    let begin = "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY";
    try_join_all(wires.iter_mut().map(|wire| wire.execute(begin))).await.plainly().map(drop)
}

/// Looks for a moment at which no write to `tables` is in doubt.
struct Search<'a> {
    log: &'a Log,
    control: &'a mut Conn,
    wires: Vec<Wire>,
    tables: Vec<(usize, &'a TableId)>,
}

impl<'a> Search<'a> {
    /// With `one_will_do`, it ends as soon as some of the tables are exact.
    async fn run(mut self, timeout: Duration, one_will_do: bool) -> Result<Moment> {
        let (started, mut lock_failure) = (Instant::now(), None);
        let mut to_lock = None;
        loop {
            if let Some(id) = to_lock {
                lock_failure = lock_table(self.control, id, timeout).await?.err();
            }
            let attempt = self.attempt().await;
            if to_lock.take().is_some() && lock_failure.is_none() {
                self.control.query_drop("UNLOCK TABLES").await.plainly()?;
            }
            let (position, in_doubt) = attempt?;
            if in_doubt.is_empty() || one_will_do && in_doubt.len() < self.tables.len() {
                let position = Some(self.log.identified(position).await?);
                let in_doubt = in_doubt.into_iter().map(|(index, _)| index).collect();
                return Ok(Moment { wires: self.wires, position, in_doubt });
            }
            let (_, busy) = in_doubt[0];
            if started.elapsed() > timeout.max(SHORTEST_SEARCH) {
                bail!(never_quiet(busy, started.elapsed(), lock_failure));
            }
            if started.elapsed() > SEARCH_BEFORE_LOCKING && lock_failure.is_none() {
                to_lock = Some(busy);
            }
        }
    }

    /// The read views have all that is before the low mark, and nothing after the high mark. So a
    /// table without a write between the two is exactly as of the high mark.
    async fn attempt(&mut self) -> Result<(BinlogPosition, Vec<(usize, &'a TableId)>)> {
        let low = self.log.low_mark(self.control).await?;
        begin(&mut self.wires).await?;
        let high = self.log.end(self.control).await?;
        let between = self.log.survey(low, &high).await?;
        let in_doubt =
            self.tables.iter().filter(|(_, id)| between.may_write(id)).copied().collect();
        Ok((between.end, in_doubt))
    }
}

fn never_quiet(id: &TableId, searched: Duration, lock_failure: Option<String>) -> Diagnostic {
    let lock_failure = lock_failure
        .unwrap_or("other tables without a key were written while it was locked".into());
    Diagnostic::new(format!(
        "{id} has no key, so its copy needs a moment with no write to it under way; there was none in {} s, and {lock_failure}",
        searched.as_secs()
    ))
    .help(format!(
        "run `GRANT LOCK TABLES ON {}.* TO ...`, raise `scan.snapshot.lock-timeout`, or give the table a key",
        QUOTE.name(&id.database)
    ))
}

/// The inner error says why there is no lock.
async fn lock_table(
    control: &mut Conn,
    id: &TableId,
    timeout: Duration,
) -> Result<Result<(), String>> {
    if timeout.is_zero() {
        return Ok(Err("`scan.snapshot.lock-timeout` is 0".into()));
    }
    let seconds = timeout.as_millis().div_ceil(1000);
    control.query_drop(format!("SET lock_wait_timeout = {seconds}")).await.plainly()?;
    let locked = control.query_drop(format!("LOCK TABLES {} READ", QUOTE.table(id))).await;
    Ok(locked.map_err(|error| match error_code(&error) {
        _ if is_denied(&error) => "the user may not lock it".into(),
        Some(LOCK_WAIT_TIMEOUT) => format!("its lock was not free within {seconds} s"),
        _ => format!("locking it failed: {}", reason(&error)),
    }))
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
