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
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Row};

use crate::QUOTE;
use crate::binlog::log::Log;
use crate::binlog::position::BinlogPosition;
use crate::connect::{Plainly, error_code, is_denied, reason, select};
use crate::wire::Wire;

const LOCK_WAIT_TIMEOUT: u16 = 1205;
const TURNED_OFF: &str = "`scan.snapshot.lock-timeout` is 0";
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
    if let Err(why) = lock_all(control, timeout).await? {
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
                let lock = format!("LOCK TABLES {} READ", QUOTE.table(id));
                lock_failure = try_lock(self.control, &lock, timeout).await?.err();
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

fn never_quiet(id: &TableId, searched: Duration, lock_failure: Option<NoLock>) -> Diagnostic {
    let wait = "raise `scan.snapshot.lock-timeout`";
    let (cause, remedy) = match lock_failure {
        None => ("other tables without a key were written while it was locked".into(), wait.into()),
        Some(NoLock::TurnedOff) => (TURNED_OFF.into(), wait.into()),
        Some(NoLock::Denied) => (
            "the user may not lock it".into(),
            format!("run `GRANT LOCK TABLES ON {}.* TO ...`, {wait}", QUOTE.name(&id.database)),
        ),
        Some(NoLock::NotFree { seconds }) => (
            format!("its lock was not free within {seconds} s"),
            format!("pause its writers for a moment, {wait}"),
        ),
        Some(NoLock::Failed(reason)) => (format!("locking it failed: {reason}"), wait.into()),
    };
    Diagnostic::new(format!(
        "{id} has no key, so its copy needs a moment with no write to it under way; there was none in {} s, and {cause}",
        searched.as_secs()
    ))
    .help(format!("{remedy}, or give the table a key"))
}

enum NoLock {
    TurnedOff,
    Denied,
    NotFree { seconds: u128 },
    Failed(String),
}

async fn try_lock(
    control: &mut Conn,
    statement: &str,
    timeout: Duration,
) -> Result<Result<(), NoLock>> {
    if timeout.is_zero() {
        return Ok(Err(NoLock::TurnedOff));
    }
    let seconds = whole_seconds(timeout);
    control.query_drop(format!("SET lock_wait_timeout = {seconds}")).await.plainly()?;
    Ok(control.query_drop(statement).await.map_err(|error| match error_code(&error) {
        _ if is_denied(&error) => NoLock::Denied,
        Some(LOCK_WAIT_TIMEOUT) => NoLock::NotFree { seconds },
        _ => NoLock::Failed(reason(&error).to_string()),
    }))
}

fn whole_seconds(timeout: Duration) -> u128 {
    timeout.as_millis().div_ceil(1000)
}

/// Not from `information_schema.PROCESSLIST`, which fails while any statement holds an emoji.
async fn longest_query_seconds(control: &mut Conn) -> Result<u128> {
    let processes = select::<Row>(control, "SHOW PROCESSLIST").await?;
    let seconds = processes.iter().filter_map(|process| {
        let cell = |name: &str| process.get_opt::<Vec<u8>, _>(name)?.ok();
        let is_query = matches!(&cell("Command")?[..], b"Query" | b"Execute")
            && cell("Info").is_some()
            && cell("User")? != b"system user";
        process.get_opt::<u64, _>("Time")?.ok().filter(|_| is_query)
    });
    Ok(seconds.max().unwrap_or(0).into())
}

/// The inner error says why there is no lock.
async fn lock_all(control: &mut Conn, timeout: Duration) -> Result<Result<(), String>> {
    let seconds = whole_seconds(timeout);
    // A flush that waits for a long query stalls that query's tables even after it has timed out.
    if seconds > 0 && longest_query_seconds(control).await? > seconds {
        return Ok(Err(format!(
            "a query has been running for over {seconds} s, and the lock would wait for it"
        )));
    }
    let locked = try_lock(control, "FLUSH TABLES WITH READ LOCK", timeout).await?;
    Ok(locked.map_err(|failure| match failure {
        NoLock::TurnedOff => TURNED_OFF.into(),
        NoLock::Denied => {
            "the user may not take the lock that lines them up (`GRANT RELOAD ON *.* TO ...`)".into()
        }
        NoLock::NotFree { seconds } => format!(
            "the lock that lines them up was not free within {seconds} s (`scan.snapshot.lock-timeout`)"
        ),
        NoLock::Failed(reason) => format!("the lock that lines them up failed: {reason}"),
    }))
}
