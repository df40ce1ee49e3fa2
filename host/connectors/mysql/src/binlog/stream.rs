//! Follows the bounds of the log's transactions, and their positions.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use futures_util::FutureExt;
use millrace_model::temporal::SECOND;
use millrace_model::{Diagnostic, uuid_text};
use mysql_async::binlog::events::{AnonymousGtidEvent, EventData};

use super::definitions::Logged;
use super::dump::Dump;
use super::event::Event;
use super::event_type::*;
use super::gtids::{GtidSet, mariadb_origin};
use super::log::{Log, START_OVER};
use super::position::BinlogPosition;
use super::statement::{self, Statement};
use crate::bytes::Bytes;
use crate::connect::{error_code, reason};

/// The server sends a heartbeat every second, so this much silence is a dead connection.
const SILENCE: Duration = Duration::from_secs(30);
const LOG_READ_ERROR: u16 = 1236;

pub(super) enum Item {
    /// Opens a transaction.
    Start {
        gtid: Option<(String, u64)>,
        time: i64,
        is_xa: bool,
    },
    Statement(Statement),
    Defines(Box<Logged>),
    TableMap(Event),
    Rows(Event),
    /// A write that is logged as a statement.
    Write(Event),
    Commit,
    /// Ends the first half of an XA transaction.
    XaPrepare {
        one_phase: bool,
    },
    /// A heartbeat, or something that carries no data.
    Nothing,
}

#[derive(Debug)]
struct Ended;

impl std::fmt::Display for Ended {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the source ended the binlog stream")
    }
}

pub(super) struct Stream {
    events: Dump,
    /// The last boundary between transactions.
    pub(super) position: BinlogPosition,
    /// The file and offsets strictly inside the last transaction that has ended.
    pub(super) last_transaction: std::ops::Range<(String, u64)>,
    /// The file and offset that a rotation has announced. The position moves there once the file's
    /// first event says when it was created.
    next_file: Option<(String, u64)>,
    /// Where the last event ended.
    offset: u64,
    /// The open transaction's GTID and time.
    open: Option<(Option<(String, u64)>, i64)>,
    /// The transaction is more than one statement.
    has_begun: bool,
    has_format: bool,
    is_mariadb: bool,
}

impl Stream {
    /// Reads up to the first event of the file, which says when that was created.
    pub(super) async fn new(events: Dump, start: BinlogPosition, is_mariadb: bool) -> Result<Self> {
        let mut stream = Stream {
            events,
            offset: start.offset,
            position: start,
            last_transaction: Default::default(),
            next_file: None,
            open: None,
            has_begun: false,
            has_format: false,
            is_mariadb,
        };
        while !stream.has_format {
            stream.next().await?;
        }
        Ok(stream)
    }

    pub(super) fn in_transaction(&self) -> bool {
        self.open.is_some()
    }

    /// Safe to cancel.
    pub(super) async fn next(&mut self) -> Result<Item> {
        if let Some(item) = self.waiting() {
            return item;
        }
        let event = tokio::time::timeout(SILENCE, self.events.next()).await;
        self.receive(event.map_err(|_| anyhow!("the source has sent nothing for {SILENCE:?}"))?)
    }

    /// For a stream from [`Log::open`] that is read up to a reported end of the log. The server
    /// reports a transaction before it has synced it, and sends it only afterwards.
    pub(super) async fn next_before_end(&mut self, log: &Log) -> Result<Item> {
        let started = Instant::now();
        loop {
            match self.next().await {
                Err(error) if error.is::<Ended>() && started.elapsed() < SILENCE => {
                    tokio::time::sleep(started.elapsed() / 4).await;
                    self.events = log.open(self.position.clone()).await?.events;
                }
                item => return item,
            }
        }
    }

    /// An item that has arrived already, and so needs no timer.
    pub(super) fn waiting(&mut self) -> Option<Result<Item>> {
        let event = self.events.next().now_or_never()?;
        Some(self.receive(event))
    }

    fn receive(&mut self, event: mysql_async::Result<Option<Result<Event>>>) -> Result<Item> {
        let event = match event {
            Ok(Some(event)) => event,
            Ok(None) => bail!(Ended),
            Err(error) if error_code(&error) == Some(LOG_READ_ERROR) => {
                return Err(Diagnostic::new(format!(
                    "cannot read the binlog after {}: {}",
                    self.position,
                    reason(&error)
                ))
                .help(format!("if that part has been purged, {START_OVER}"))
                .into());
            }
            Err(error) => bail!("the binlog stream broke: {}", reason(&error)),
        };
        let item = event.and_then(|event| self.read(event));
        item.with_context(|| format!("cannot read the binlog after {}", self.position))
    }

    fn read(&mut self, event: Event) -> Result<Item> {
        let (kind, data, malformed) =
            (event.kind(), event.data(), || anyhow!("an event is malformed"));
        if let Some(next_file) = self.next_file.take_if(|_| kind == FORMAT_DESCRIPTION_EVENT) {
            (self.position.file, self.offset) = next_file;
        }
        let is_in_file = match kind {
            HEARTBEAT_LOG_EVENT | HEARTBEAT_LOG_EVENT_V2 => false,
            TRANSACTION_PAYLOAD_EVENT => true,
            _ => event.end_offset() != 0 && !self.events.is_unpacking(),
        };
        if is_in_file {
            self.offset += u64::from(event.end_offset().wrapping_sub(self.offset as u32));
        }
        let seconds = i64::from(event.time()) * SECOND;
        let item = match kind {
            GTID_LOG_EVENT | ANONYMOUS_GTID_LOG_EVENT | GTID_TAGGED_LOG_EVENT => {
                let event = event.for_driver()?;
                let Ok(Some(
                    EventData::GtidEvent(start)
                    | EventData::AnonymousGtidEvent(AnonymousGtidEvent(start)),
                )) = event.read_data()
                else {
                    return Err(malformed());
                };
                let gtid = (kind != ANONYMOUS_GTID_LOG_EVENT)
                    .then(|| (origin(start.sid(), start.tag().map(|tag| &**tag)), start.gno()));
                let time = Some(start.immediate_commit_timestamp() as i64).filter(|time| *time > 0);
                self.start(gtid, time.unwrap_or(seconds), false, false)?
            }
            // MariaDB's GTID also stands for BEGIN or XA START, unless one statement follows.
            MARIADB_GTID_EVENT => {
                const STANDALONE: u8 = 1;
                const PREPARED_XA: u8 = 64;
                let mut data = Bytes(data);
                let (number, domain) = data.little(8).zip(data.little(4)).ok_or_else(malformed)?;
                let flags = data.byte().ok_or_else(malformed)?;
                let gtid = Some((mariadb_origin(domain, event.server_id()), number));
                self.start(gtid, seconds, flags & STANDALONE == 0, flags & PREPARED_XA != 0)?
            }
            QUERY_EVENT | EXECUTE_LOAD_QUERY_EVENT => {
                let statement = statement::parse(&event, self.is_mariadb).ok_or_else(malformed)?;
                match self.statement(statement) {
                    Item::Statement(Statement::Writes(_)) => Item::Write(event),
                    item => item,
                }
            }
            XID_EVENT | XA_PREPARE_LOG_EVENT => {
                self.end();
                if kind == XID_EVENT {
                    Item::Commit
                } else {
                    Item::XaPrepare { one_phase: data.first() == Some(&1) }
                }
            }
            TABLE_MAP_EVENT => Item::TableMap(event),
            _ if super::rows::operations(kind).is_some() => Item::Rows(event),
            _ => self.housekeep(&event).map(|()| Item::Nothing)?,
        };
        if !self.in_transaction() {
            self.position.offset = self.offset;
        }
        Ok(item)
    }

    fn statement(&mut self, statement: Statement) -> Item {
        let Statement::Defines(query) = statement else {
            self.has_begun |= matches!(statement, Statement::Begin | Statement::XaStart);
            if !self.has_begun || matches!(statement, Statement::Commit | Statement::Rollback) {
                self.end();
            }
            return Item::Statement(statement);
        };
        let (start, gtid) = (self.position.clone(), self.open.clone().and_then(|(gtid, _)| gtid));
        self.has_begun |= query.text.ends_with(b"START TRANSACTION");
        let end = (!self.has_begun).then(|| {
            self.end();
            BinlogPosition { offset: self.offset, ..self.position.clone() }
        });
        Item::Defines(Box::new(Logged { query, start, gtid, end }))
    }

    /// Events that carry no rows.
    fn housekeep(&mut self, event: &Event) -> Result<()> {
        match event.kind() {
            FORMAT_DESCRIPTION_EVENT => {
                self.has_format = true;
                self.position.file_created = Some(i64::from(event.time()) * SECOND);
            }
            // The first rotation only repeats the request.
            ROTATE_EVENT if self.has_format => {
                let mut bytes = Bytes(event.data());
                let offset = bytes.little(8).context("a rotation is malformed")?;
                self.next_file = Some((String::from_utf8_lossy(bytes.0).into_owned(), offset));
            }
            PREVIOUS_GTIDS_LOG_EVENT => {
                if let (Some(gtids), Some(EventData::PreviousGtidsEvent(previous))) =
                    (&mut self.position.gtids, event.for_driver()?.read_data()?)
                {
                    for sid in previous.sids() {
                        let origin = origin(sid.uuid(), sid.tag().map(|tag| &**tag));
                        sid.intervals().iter().for_each(|range| {
                            gtids.add(&origin, range.start(), range.end().saturating_sub(1))
                        });
                    }
                }
            }
            MARIADB_GTID_LIST_EVENT => {
                let earlier = GtidSet::of_mariadb_list(event.data())
                    .context("a list of GTIDs is malformed")?;
                self.position.gtids.iter_mut().for_each(|gtids| gtids.extend(&earlier));
            }
            // Stop, context for statements, heartbeats, row annotations, and cluster bookkeeping.
            STOP_EVENT
            | TRANSACTION_PAYLOAD_EVENT
            | ROTATE_EVENT
            | INTVAR_EVENT
            | APPEND_BLOCK_EVENT
            | DELETE_FILE_EVENT
            | RAND_EVENT
            | USER_VAR_EVENT
            | BEGIN_LOAD_QUERY_EVENT
            | HEARTBEAT_LOG_EVENT
            | HEARTBEAT_LOG_EVENT_V2
            | IGNORABLE_LOG_EVENT
            | ROWS_QUERY_LOG_EVENT
            | TRANSACTION_CONTEXT_EVENT
            | VIEW_CHANGE_EVENT
            | MARIADB_ANNOTATE_ROWS_EVENT
            | MARIADB_BINLOG_CHECKPOINT_EVENT
            | MARIADB_START_ENCRYPTION_EVENT => {}
            _ if event.is_ignorable() => {}
            kind => {
                let (problem, help) = match kind {
                    INCIDENT_EVENT => {
                        ("the source has recorded an incident: changes are missing", START_OVER)
                    }
                    _ => ("an event is of an unknown type, and may carry data", "upgrade Millrace"),
                };
                return Err(Diagnostic::new(format!("{problem} (event type {kind})"))
                    .help(help)
                    .into());
            }
        }
        Ok(())
    }

    fn start(
        &mut self,
        gtid: Option<(String, u64)>,
        time: i64,
        has_begun: bool,
        is_xa: bool,
    ) -> Result<Item> {
        if self.open.replace((gtid.clone(), time)).is_some() {
            bail!("a transaction has no end");
        }
        self.has_begun = has_begun;
        Ok(Item::Start { gtid, time, is_xa })
    }

    fn end(&mut self) {
        self.has_begun = false;
        let Some((gtid, time)) = self.open.take() else { return };
        self.position.time = Some(time);
        let file = &self.position.file;
        self.last_transaction =
            (file.clone(), self.position.offset + 1)..(file.clone(), self.offset);
        if let (Some(gtids), Some((origin, number))) = (&mut self.position.gtids, gtid) {
            gtids.add(&origin, if self.is_mariadb { 1 } else { number }, number);
        }
    }
}

/// A GTID's `uuid` or `uuid:tag`.
fn origin(uuid: [u8; 16], tag: Option<&str>) -> String {
    let mut origin = uuid_text(uuid);
    origin.extend(tag.into_iter().flat_map(|tag| [":", tag]));
    origin
}
