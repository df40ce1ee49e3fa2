//! Finds places in the log, by reading it from the start of a file.

use std::collections::hash_map::Entry;

use anyhow::{Context, Result};
use millrace_model::{Diagnostic, ErrorKind, LogPosition};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Row};

use super::gtids::GtidSet;
use super::held::{Held, Released};
use super::log::Log;
use super::position::{BinlogPosition, Locator};
use super::statement::Statement;
use super::stream::Item;
use crate::connect::{Plainly, is_mariadb, select_one};

impl Log {
    /// The end of the log. Its GTIDs may lag its offset by the transactions that are committing,
    /// unless commits are held off.
    pub(crate) async fn end(&self, conn: &mut Conn) -> Result<BinlogPosition> {
        let mariadb_state: Option<String> = match self.dialect.is_mariadb {
            true => select_one(conn, "SELECT @@gtid_binlog_state").await?,
            false => None,
        };
        let status = status(conn).await?;
        let position = status.and_then(|status| {
            let text = |index: usize| status.get_opt::<String, _>(index)?.ok();
            let gtids = match mariadb_state {
                Some(state) => Some(GtidSet::of_mariadb_state(&state)?),
                None if self.has_gtids => Some(text(4)?.parse().ok()?),
                None => None,
            };
            Some(BinlogPosition {
                offset: text(1)?.parse().ok()?,
                gtids,
                ..self.start_of(&text(0)?)
            })
        });
        position.context("the source has no binlog")
    }

    /// Each file's name and size, the oldest first.
    pub(super) async fn files(&self, conn: &mut Conn) -> Result<Vec<(String, u64)>> {
        let rows: Vec<Row> = conn.query("SHOW BINARY LOGS").await.plainly()?;
        let files = rows.iter().map(|row| Some((row.get_opt(0)?.ok()?, row.get_opt(1)?.ok()?)));
        files.collect::<Option<_>>().context("the source lists its binlogs in an unknown way")
    }

    pub(crate) async fn bytes_after(
        &self,
        conn: &mut Conn,
        position: &BinlogPosition,
    ) -> Result<Option<u64>> {
        let files = self.files(conn).await?;
        let index = files
            .iter()
            .position(|(name, _)| *name == position.file && position.server == self.server);
        let bytes = index.map(|index| files[index..].iter().map(|(_, size)| size).sum::<u64>());
        Ok(bytes.map(|bytes| bytes.saturating_sub(position.offset)))
    }

    /// Adds when the position's file was created, so that the position can be stored.
    pub(crate) async fn identified(&self, position: BinlogPosition) -> Result<BinlogPosition> {
        let file_created = match self.file_times.lock().await.entry(position.file.clone()) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(unknown) => *unknown
                .insert(self.open(self.start_of(&position.file)).await?.position.file_created),
        };
        Ok(BinlogPosition { file_created, ..position })
    }

    pub(crate) async fn locate(&self, conn: &mut Conn, place: &Locator) -> Result<BinlogPosition> {
        let now = server_time(conn).await?;
        let (end, files) = (self.end(conn).await?, self.files(conn).await?);
        let refuse = |message: String| {
            Err(Diagnostic::new(message).help(format!("the binlog ends at {end}")).into())
        };
        let candidates: Vec<&String> = match place {
            Locator::Latest if !self.has_gtids => return self.identified(end).await,
            Locator::Latest => vec![&end.file],
            Locator::Earliest => files.first().map(|(name, _)| name).into_iter().collect(),
            Locator::Offset { file, offset } => match files.iter().find(|(name, _)| name == file) {
                Some((name, size)) if offset <= size => vec![name],
                None if end.includes(&self.start_of(file)) => return Err(self.purged(file).into()),
                _ => return refuse(format!("the binlog has no position {file}:{offset}")),
            },
            Locator::Gtids(set)
                if !end.gtids.as_ref().is_some_and(|executed| executed.includes(set)) =>
            {
                return refuse("the source has not run every transaction of that GTID set, or has `gtid_mode` off".into());
            }
            Locator::Time(time) if *time > now => {
                let early = Diagnostic::new("that time is still to come on the source's clock");
                return Err(early
                    .help(format!("the binlog ends at {end}"))
                    .with_kind(ErrorKind::Early)
                    .into());
            }
            Locator::Gtids(_) | Locator::Time(_) => {
                files.iter().rev().map(|(name, _)| name).collect()
            }
        };
        for (index, file) in candidates.iter().enumerate() {
            if let Some(position) =
                self.scan(file, place, &end, index + 1 == candidates.len()).await?
            {
                return Ok(position);
            }
        }
        Err(self.purged("that position").into())
    }

    /// `None` if the place is before `file`.
    async fn scan(
        &self,
        file: &str,
        place: &Locator,
        end: &BinlogPosition,
        is_oldest: bool,
    ) -> Result<Option<BinlogPosition>> {
        let mut stream = self.open(self.start_of(file)).await?;
        loop {
            let is_end = stream.position.includes(end);
            let start = if is_end { None } else { Some(stream.next_before_end(self).await?) };
            let (position, is_first) = (&stream.position, stream.position.time.is_none());
            let (gtid, time) = match start {
                Some(Item::Start { gtid, time, .. }) => (gtid, time),
                // Past the first transaction, the position has the file's earlier GTIDs too.
                Some(_)
                    if !is_first
                        && !stream.in_transaction()
                        && matches!(place, Locator::Offset { .. }) =>
                {
                    (None, 0)
                }
                Some(_) => continue,
                None => (None, i64::MAX),
            };
            // Here `position` is just before a transaction, or at the end.
            match place {
                Locator::Latest if !is_end => {}
                Locator::Latest | Locator::Earliest => return Ok(Some(position.clone())),
                Locator::Offset { file, offset } => {
                    let wanted = BinlogPosition { offset: *offset, ..self.start_of(file) };
                    // Between transactions lie only file headers, so the next boundary is the same place.
                    if position.includes(&wanted) {
                        if stream.last_transaction.contains(&(file.clone(), *offset)) {
                            return Err(Diagnostic::new(format!(
                                "{wanted} is inside a transaction"
                            ))
                            .help(format!("the next boundary is {position}"))
                            .into());
                        }
                        return Ok(Some(position.clone()));
                    }
                }
                Locator::Gtids(set) => {
                    if is_first
                        && !position.gtids.as_ref().is_some_and(|before| set.includes(before))
                    {
                        return Ok(None);
                    }
                    if is_end
                        || gtid
                            .is_some_and(|(origin, number)| !set.contains(&origin, number, number))
                    {
                        let mut position = position.clone();
                        position.gtids.iter_mut().for_each(|gtids| gtids.extend(set));
                        return Ok(Some(position));
                    }
                }
                Locator::Time(wanted) if time >= *wanted => {
                    // Nothing came before a server's first file, or between a file's start and its first transaction.
                    let complete = !is_first
                        || is_oldest
                            && (file.ends_with(".000001") || position.file_created < Some(*wanted));
                    return Ok(complete.then(|| position.clone()));
                }
                Locator::Time(_) => {}
            }
        }
    }

    /// The events of the XA transaction `xid` that was last prepared before `commit`.
    pub(super) async fn find_prepared(
        &self,
        xid: &str,
        commit: &BinlogPosition,
    ) -> Result<Option<Released>> {
        let mut conn = self.endpoint.connect().await?;
        let mut files = self.files(&mut conn).await?;
        files.retain(|(name, _)| commit.includes(&self.start_of(name)));
        for (file, _) in files.iter().rev() {
            let mut stream = self.open(self.start_of(file)).await?;
            let (mut held, mut found) = (Held::new(self.spool()), None);
            while stream.position.file == *file && !stream.position.includes(commit) {
                match stream.next().await? {
                    Item::Start { is_xa, .. } => held.reset(is_xa),
                    Item::TableMap(event) | Item::Rows(event) | Item::Write(event)
                        if held.is_holding =>
                    {
                        held.keep(&event)?
                    }
                    Item::Statement(Statement::XaEnd(ended)) if ended == xid => {
                        found = Some(held.release())
                    }
                    Item::Statement(statement) => held.follow(&statement)?,
                    _ => {}
                }
            }
            if let Some(events) = found {
                return Ok(events);
            }
        }
        Err(self.purged(&format!("the first half of the XA transaction {xid}")).into())
    }
}

/// In microseconds since 1970.
pub(crate) async fn server_time(conn: &mut Conn) -> Result<i64> {
    select_one(conn, "SELECT CAST(UNIX_TIMESTAMP(NOW(6)) * 1000000 AS SIGNED)").await
}

/// The log's file and offset, the databases that it takes and leaves out, and the executed GTIDs.
pub(super) async fn status(conn: &mut Conn) -> Result<Option<Row>> {
    let renamed = conn.server_version() >= (8, 2, 0) && !is_mariadb(conn);
    conn.query_first(if renamed { "SHOW BINARY LOG STATUS" } else { "SHOW MASTER STATUS" })
        .await
        .plainly()
}
