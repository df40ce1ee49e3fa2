//! Events from the server, with their checksums verified and their positions tracked.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use futures_util::{FutureExt, StreamExt};
use millrace_model::temporal::SECOND;
use millrace_model::{Diagnostic, LogPosition};
use mysql_async::binlog::BinlogChecksumAlg;
use mysql_async::binlog::events::{Event, EventData};
use mysql_async::prelude::Queryable;
use mysql_async::{BinlogStream, BinlogStreamRequest};
use tokio::sync::Mutex;

use super::definitions::Logged;
use super::event_type::*;
use super::gtids::GtidSet;
use super::position::BinlogPosition;
use super::statement::{self, Statement};
use crate::bytes::Bytes;
use crate::connect::{Endpoint, Plainly, error_code, reason, select};
use crate::ddl::session::Dialect;
use crate::literal;

/// The server sends a heartbeat every second, so this much silence is a dead connection.
const SILENCE: Duration = Duration::from_secs(30);
const LOG_READ_ERROR: u16 = 1236;
pub(crate) const FIRST_OFFSET: u64 = 4;
pub(super) const START_OVER: &str = "empty the targets and run with `--restart`";

/// How to reach one server's log.
#[derive(Clone)]
pub(crate) struct Log {
    pub(crate) endpoint: Endpoint,
    pub(crate) server: String,
    pub(crate) has_gtids: bool,
    pub(crate) server_id: Option<u32>,
    pub(super) dialect: Arc<Dialect>,
    /// The creation time of each file that has been looked up, since that takes a connection. If a
    /// file is written anew after that, reading from a position with the old time fails.
    pub(super) file_times: Arc<Mutex<HashMap<String, Option<i64>>>>,
}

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
    events: BinlogStream,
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
    /// The driver is giving out the events of a compressed transaction.
    in_payload: bool,
    has_format: bool,
    is_mariadb: bool,
}

impl Log {
    pub(super) fn start_of(&self, file: &str) -> BinlogPosition {
        let gtids = self.has_gtids.then(GtidSet::default);
        BinlogPosition {
            server: self.server.clone(),
            file: file.into(),
            file_created: None,
            offset: FIRST_OFFSET,
            gtids,
            time: None,
        }
    }

    /// A stream that reads no further than the log reaches now. The server ends it there, rather than
    /// keep a thread until it notices that nobody listens.
    pub(super) async fn open(&self, position: BinlogPosition) -> Result<Stream> {
        self.request(position, false).await
    }

    /// The job's one lasting stream.
    pub(super) async fn follow(&self, position: BinlogPosition) -> Result<Stream> {
        self.request(position, true).await
    }

    /// The server ends a stream when another with its id starts, so only the lasting one has the user's.
    async fn request(&self, position: BinlogPosition, is_lasting: bool) -> Result<Stream> {
        let mut conn = self.endpoint.connect().await?;
        let session = "SET @master_heartbeat_period = 1000000000, @source_heartbeat_period = 1000000000, @mariadb_slave_capability = 4";
        conn.query_drop(session).await.plainly()?;
        let mut taken: Vec<u32> = select(&mut conn, "SELECT @@server_id").await?;
        let replicas = if ((8, 0, 22)..(10, 0, 0)).contains(&conn.server_version()) {
            "SHOW REPLICAS"
        } else {
            "SHOW SLAVE HOSTS"
        };
        let replicas: Vec<mysql_async::Row> = conn.query(replicas).await.unwrap_or_default();
        taken.extend(replicas.iter().filter_map(|row| row.get_opt::<u32, _>(0)?.ok()));
        let mut random =
            (0_u32..).map(|n| std::hash::RandomState::new().hash_one(n) as u32 | 1 << 31);
        let server_id = self
            .server_id
            .filter(|_| is_lasting)
            .or_else(|| random.find(|id| !taken.contains(id)))
            .unwrap_or(u32::MAX);

        // The request has 32 bits for an offset, so a larger one is reached by reading up to it.
        let offset = if position.offset > u32::MAX.into() { FIRST_OFFSET } else { position.offset };
        let request = BinlogStreamRequest::new(server_id)
            .with_filename(position.file.as_bytes())
            .with_pos(offset);
        let request = if is_lasting { request } else { request.with_non_blocking() };
        let events = conn.get_binlog_stream(request).await.plainly()?;
        let start = BinlogPosition { offset, ..position.clone() };
        let mut stream = Stream {
            events,
            position: start,
            last_transaction: Default::default(),
            next_file: None,
            offset,
            open: None,
            has_begun: false,
            in_payload: false,
            has_format: false,
            is_mariadb: self.dialect.is_mariadb,
        };
        while !stream.has_format {
            stream.next().await?;
        }
        if position.file_created.is_some_and(|time| Some(time) != stream.position.file_created) {
            return Err(replaced(&position, "that file has been written anew since").into());
        }
        while !stream.position.includes(&position) {
            stream.next().await?;
        }
        Ok(stream)
    }
}

impl Stream {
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

    fn receive(&mut self, event: Option<mysql_async::Result<Event>>) -> Result<Item> {
        let event = match event {
            Some(Ok(event)) => event,
            Some(Err(error)) if error_code(&error) == Some(LOG_READ_ERROR) => {
                return Err(Diagnostic::new(format!(
                    "cannot read the binlog after {}: {}",
                    self.position,
                    reason(&error)
                ))
                .help("if that part has been purged, empty the targets and run with `--restart`")
                .into());
            }
            Some(Err(error)) => bail!("the binlog stream broke: {}", reason(&error)),
            None => bail!(Ended),
        };
        self.read(event).with_context(|| format!("cannot read the binlog after {}", self.position))
    }

    fn read(&mut self, event: Event) -> Result<Item> {
        let (header, malformed) = (event.header(), || anyhow!("an event is malformed"));
        let (kind, data) = (header.event_type_raw(), event.data());
        let is_heartbeat = matches!(kind, HEARTBEAT_LOG_EVENT | HEARTBEAT_LOG_EVENT_V2);
        let is_gtid =
            matches!(kind, GTID_LOG_EVENT | ANONYMOUS_GTID_LOG_EVENT | GTID_TAGGED_LOG_EVENT);
        if self.in_payload && (is_heartbeat || is_gtid || kind == ROTATE_EVENT) {
            // The driver gives no events, and no error, for a payload that does not decompress.
            bail!("a compressed transaction is damaged");
        }
        let begins_file = kind == FORMAT_DESCRIPTION_EVENT;
        if let Some(next_file) = self.next_file.take_if(|_| begins_file) {
            (self.position.file, self.offset) = next_file;
        }
        if !self.in_payload && !is_heartbeat {
            let sum = event.checksum().filter(|_| !begins_file).map(u32::from_le_bytes);
            if sum.is_some_and(|sum| {
                sum != event.calc_checksum(BinlogChecksumAlg::BINLOG_CHECKSUM_ALG_CRC32)
            }) {
                bail!("an event's checksum is wrong");
            }
            if header.log_pos() != 0 {
                // The header has only the low 32 bits.
                self.offset += u64::from(header.log_pos().wrapping_sub(self.offset as u32));
            }
        }
        let seconds = i64::from(header.timestamp()) * SECOND;
        let item = match kind {
            _ if is_gtid => {
                let Ok(Some(
                    EventData::GtidEvent(start)
                    | EventData::AnonymousGtidEvent(mysql_async::binlog::events::AnonymousGtidEvent(
                        start,
                    )),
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
                let flags = data.get(12).ok_or_else(malformed)?;
                self.start(None, seconds, flags & STANDALONE == 0, flags & PREPARED_XA != 0)?
            }
            QUERY_EVENT | EXECUTE_LOAD_QUERY_EVENT => {
                let statement = statement::parse(
                    data,
                    if kind == QUERY_EVENT { 0 } else { 13 },
                    self.is_mariadb,
                );
                self.statement(statement.ok_or_else(malformed)?)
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
        const IGNORABLE: u16 = 0x80;
        match event.header().event_type_raw() {
            FORMAT_DESCRIPTION_EVENT => {
                self.has_format = true;
                self.position.file_created = Some(i64::from(event.header().timestamp()) * SECOND);
            }
            // The first rotation only repeats the request.
            ROTATE_EVENT if self.has_format => {
                let mut bytes = Bytes(event.data());
                let offset = bytes.little(8).context("a rotation is malformed")?;
                self.next_file = Some((String::from_utf8_lossy(bytes.0).into_owned(), offset));
            }
            PREVIOUS_GTIDS_LOG_EVENT => {
                if let (Some(gtids), Some(EventData::PreviousGtidsEvent(previous))) =
                    (&mut self.position.gtids, event.read_data()?)
                {
                    for sid in previous.sids() {
                        let origin = origin(sid.uuid(), sid.tag().map(|tag| &**tag));
                        sid.intervals().iter().for_each(|range| {
                            gtids.add(&origin, range.start(), range.end().saturating_sub(1))
                        });
                    }
                }
            }
            TRANSACTION_PAYLOAD_EVENT => self.in_payload = true,
            // Stop, context for statements, heartbeats, row annotations, and cluster bookkeeping.
            STOP_EVENT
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
            | MARIADB_GTID_LIST_EVENT
            | MARIADB_START_ENCRYPTION_EVENT => {}
            _ if event.header().flags_raw() & IGNORABLE != 0 => {}
            kind => {
                let (problem, help) = match kind {
                    INCIDENT_EVENT => {
                        ("the source has recorded an incident: changes are missing", START_OVER)
                    }
                    MARIADB_QUERY_COMPRESSED_EVENT..=MARIADB_DELETE_ROWS_COMPRESSED_EVENT => (
                        "an event is compressed",
                        "run `SET GLOBAL log_bin_compress = OFF`, then run with `--restart`",
                    ),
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
        (self.has_begun, self.in_payload) = (false, false);
        let Some((gtid, time)) = self.open.take() else { return };
        self.position.time = Some(time);
        let file = &self.position.file;
        self.last_transaction =
            (file.clone(), self.position.offset + 1)..(file.clone(), self.offset);
        if let (Some(gtids), Some((origin, number))) = (&mut self.position.gtids, gtid) {
            gtids.add(&origin, number, number);
        }
    }
}

/// The source's log is not the one in which the job has come to `position`, as `evidence` shows.
pub(super) fn replaced(position: &BinlogPosition, evidence: &str) -> Diagnostic {
    Diagnostic::new(format!(
        "the job has read up to {position}, but {evidence}: the source's binlog has been reset or restored"
    ))
    .help(START_OVER)
}

/// A GTID's `uuid` or `uuid:tag`.
fn origin(uuid: [u8; 16], tag: Option<&str>) -> String {
    let mut origin = literal::hexadecimal(&uuid);
    [20, 16, 12, 8].into_iter().for_each(|index| origin.insert(index, '-'));
    origin.extend(tag.into_iter().flat_map(|tag| [":", tag]));
    origin
}
