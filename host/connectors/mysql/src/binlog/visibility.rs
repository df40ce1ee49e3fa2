//! Finds out, without a lock, whether queries see all transactions before a place in the log.
//!
//! A server writes a transaction to its binlog first, and commits it in the storage engine afterwards.
//! In between, which under semi-synchronous replication can be seconds, the log has it and no read
//! view does. From the first step until after the second, MySQL lists its GTID in `gtid_owned`, or
//! without one counts it in `Ongoing_anonymous_transaction_count`.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use millrace_model::{Diagnostic, LogPosition, TableId};
use mysql_async::Conn;

use super::log::Log;
use super::position::{BinlogPosition, Locator};
use super::statement::Statement;
use super::stream::Item;
use super::table_map;
use crate::connect::{select, select_one};

const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// A GTID that is owned for longer may belong to a transaction that a replica is still applying.
const LONGEST_COMMIT: Duration = Duration::from_millis(500);
/// Asking the server costs less than reading its log, so that is tried this often first.
const QUICK_POLLS: u32 = 4;

/// What the log holds between two places.
pub(crate) struct Survey {
    pub(crate) end: BinlogPosition,
    transactions_without_gtid: u64,
    written: BTreeSet<TableId>,
    /// It has a write as a statement, or the commit of an XA transaction whose rows came long before.
    may_write_any: bool,
}

impl Survey {
    pub(crate) fn may_write(&self, table: &TableId) -> bool {
        self.may_write_any || self.written.contains(table)
    }
}

/// Pauses between polls, for longer and longer.
struct Polling {
    started: Instant,
    polls: u32,
}

impl Polling {
    fn start() -> Self {
        Polling { started: Instant::now(), polls: 0 }
    }

    async fn pause(&mut self) -> Result<()> {
        if self.started.elapsed() > LONGEST_WAIT {
            let message = format!(
                "for {LONGEST_WAIT:?}, the source has not been seen to commit all that its binlog has"
            );
            let help = "without GTIDs, a busy server needs `binlog_order_commits = ON` for that";
            bail!(Diagnostic::new(message).help(help).retryable());
        }
        self.polls += 1;
        if self.polls > QUICK_POLLS {
            tokio::time::sleep((self.started.elapsed() / 8).min(Duration::from_millis(100))).await;
        }
        Ok(())
    }
}

impl Log {
    /// The end of the log, with exactly its GTIDs, once queries see all that is before it.
    pub(crate) async fn visible_end(&self, conn: &mut Conn) -> Result<BinlogPosition> {
        let mut position = self.low_mark(conn).await?;
        if self.has_gtids {
            position = self.survey(position, &self.end(conn).await?).await?.end;
            self.await_visible(conn, &position).await?;
        }
        self.identified(position).await
    }

    /// A recent place that queries see. Its GTIDs may include later ones, but none that is after the
    /// end of the log. So a [`Log::survey`] from it to that end comes to the exact ones.
    pub(crate) async fn low_mark(&self, conn: &mut Conn) -> Result<BinlogPosition> {
        let mut mark = self.end(conn).await?;
        if self.has_gtids {
            let is_visible = match self.dialect.is_mariadb {
                true => self.await_visible(conn, &mark).await.map(|()| true)?,
                false => await_owned_gtids(conn, LONGEST_COMMIT).await?,
            };
            if is_visible {
                return Ok(BinlogPosition { gtids: self.end(conn).await?.gtids, ..mark });
            }
            mark = self.locate(conn, &Locator::Latest).await?;
        }
        self.await_visible(conn, &mark).await.map(|()| mark)
    }

    /// If `position` has GTIDs, they must be all that are before it.
    pub(crate) async fn await_visible(
        &self,
        conn: &mut Conn,
        position: &BinlogPosition,
    ) -> Result<()> {
        let mut polling = Polling::start();
        loop {
            let is_visible = match position.gtids.as_ref().filter(|_| self.has_gtids) {
                _ if self.dialect.is_mariadb => self.mariadb_sees(conn, position).await?,
                Some(gtids) => {
                    self.end(conn).await?.gtids.is_some_and(|executed| executed.includes(gtids))
                }
                None => self.sees_without_gtids(conn, position, polling.polls).await?,
            };
            if is_visible {
                return Ok(());
            }
            polling.pause().await?;
        }
    }

    async fn sees_without_gtids(
        &self,
        conn: &mut Conn,
        position: &BinlogPosition,
        polls: u32,
    ) -> Result<bool> {
        let end = if polls < QUICK_POLLS { None } else { Some(self.end(conn).await?) };
        let query = "SHOW GLOBAL STATUS LIKE 'Ongoing_anonymous_transaction_count'";
        let (_, ongoing): (String, u64) = select_one(conn, query).await?;
        if ongoing > 0 {
            // Where commits keep the log's order, one before `position` that is still ongoing would
            // be counted together with all that follow it.
            let Some(end) = end else { return Ok(false) };
            if !select_one(conn, "SELECT @@binlog_order_commits").await?
                || self.survey(position.clone(), &end).await?.transactions_without_gtid < ongoing
            {
                return Ok(false);
            }
        }
        // While `gtid_mode` is being changed, some transactions have GTIDs.
        await_owned_gtids(conn, LONGEST_COMMIT).await
    }

    /// MariaDB tells where in its log a consistent snapshot would be.
    async fn mariadb_sees(&self, conn: &mut Conn, position: &BinlogPosition) -> Result<bool> {
        let status: Vec<(String, String)> =
            select(conn, "SHOW STATUS LIKE 'Binlog\\_snapshot\\_%'").await?;
        let value = |name: &str| {
            let found = status.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
            found.map(|(_, value)| value).with_context(|| format!("the source has no `{name}`"))
        };
        let offset = value("Binlog_snapshot_position")?.parse()?;
        let seen = BinlogPosition { offset, ..self.start_of(value("Binlog_snapshot_file")?) };
        Ok(self.survey(seen, position).await?.end.time.is_none())
    }

    pub(crate) async fn survey(
        &self,
        start: BinlogPosition,
        end: &BinlogPosition,
    ) -> Result<Survey> {
        let (transactions_without_gtid, written, may_write_any) = Default::default();
        let mut survey = Survey { end: start, transactions_without_gtid, written, may_write_any };
        if survey.end.includes(end) {
            return Ok(survey);
        }
        let mut stream = self.open(survey.end.clone()).await?;
        while !stream.position.includes(end) {
            match stream.next_before_end(self).await? {
                Item::Start { gtid: None, .. } => survey.transactions_without_gtid += 1,
                Item::TableMap(event) => {
                    let (_, id, _) =
                        table_map::head(event.data()).context("an event is malformed")?;
                    survey.written.insert(self.dialect.names.table(id));
                }
                Item::Write(_) | Item::Statement(Statement::XaCommit(_)) => {
                    survey.may_write_any = true
                }
                _ => {}
            }
        }
        Ok(Survey { end: stream.position, ..survey })
    }
}

/// Says whether the transactions that own a GTID now have all ended within `time`.
async fn await_owned_gtids(conn: &mut Conn, time: Duration) -> Result<bool> {
    let (mut waiting, mut polling) = (owned_gtids(conn).await?, Polling::start());
    while !waiting.is_empty() && polling.started.elapsed() < time {
        polling.pause().await?;
        waiting = &waiting & &owned_gtids(conn).await?;
    }
    Ok(waiting.is_empty())
}

/// The server lists them as `UUID:7#THREAD:8#THREAD,UUID:TAG:3#THREAD`.
async fn owned_gtids(conn: &mut Conn) -> Result<BTreeSet<String>> {
    let list: String = select_one(conn, "SELECT @@global.gtid_owned").await?;
    Ok(list.split([':', ',']).filter(|part| part.contains('#')).map(String::from).collect())
}
