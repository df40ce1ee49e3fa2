//! One server's binlog, and how to open a stream of it.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use millrace_model::{Diagnostic, LogPosition};
use mysql_async::Conn;
use tokio::sync::Mutex;

use super::dump::Dump;
use super::gtids::GtidSet;
use super::position::BinlogPosition;
use super::stream::Stream;
use crate::connect::{Endpoint, Plainly};
use crate::ddl::session::Dialect;
use crate::hosting::{Hosting, Variables};
use millrace_sql::Spool;

const FIRST_OFFSET: u64 = 4;
pub(super) const START_OVER: &str =
    "run once with `--resnapshot all`, which backfills every table while the targets stay in use";
/// Says that checksums are understood, and MariaDB's GTIDs, and asks for a heartbeat every second.
const REPLICA_SESSION: &str = "SET @master_binlog_checksum = @@global.binlog_checksum, \
    @source_binlog_checksum = @@global.binlog_checksum, @mariadb_slave_capability = 4, \
    @master_heartbeat_period = 1000000000, @source_heartbeat_period = 1000000000";

#[derive(Clone)]
pub(crate) struct Log {
    pub(crate) endpoint: Endpoint,
    /// MySQL's UUID, or MariaDB's `server_id`.
    pub(super) server: String,
    pub(super) has_gtids: bool,
    /// The job's own id as a replica, if the user has given one.
    server_id: Option<u32>,
    pub(crate) dialect: Arc<Dialect>,
    /// As they were when the job connected.
    pub(crate) variables: Arc<Variables>,
    pub(crate) hosting: Hosting,
    folder: Arc<Path>,
    /// The creation time of each file that has been looked up, since that takes a connection. If a
    /// file is written anew after that, reading from a position with the old time fails.
    pub(super) file_times: Arc<Mutex<HashMap<String, Option<i64>>>>,
}

impl Log {
    /// Large transactions wait in `folder`.
    pub(crate) async fn new(
        endpoint: Endpoint,
        conn: &mut Conn,
        server_id: Option<u32>,
        folder: &Path,
    ) -> Result<Log> {
        let (variables, dialect) = (Variables::load(conn).await?, Dialect::load(conn).await?);
        let server = variables.get(if dialect.is_mariadb { "server_id" } else { "server_uuid" });
        Ok(Log {
            endpoint,
            server: server.unwrap_or_default().into(),
            has_gtids: dialect.is_mariadb || variables.get("gtid_mode") == Some("ON"),
            server_id,
            dialect: dialect.into(),
            hosting: Hosting::find(conn, &variables).await,
            variables: variables.into(),
            folder: folder.into(),
            file_times: Default::default(),
        })
    }

    pub(super) fn spool(&self) -> Spool {
        Spool::new(self.folder.clone())
    }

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
        let mut wire = self.endpoint.wire().await?;
        wire.execute(REPLICA_SESSION).await.plainly()?;
        let random = std::hash::RandomState::new().hash_one(0) as u32 | 1 << 31;
        let server_id = self.server_id.filter(|_| is_lasting).unwrap_or(random);
        // The request has 32 bits for an offset, so a larger one is reached by reading up to it.
        let offset = u32::try_from(position.offset).unwrap_or(FIRST_OFFSET as u32);
        wire.dump_binlog(server_id, (&position.file, offset), is_lasting).await.plainly()?;
        let start = BinlogPosition { offset: offset.into(), ..position.clone() };
        let mut stream =
            Stream::new(Dump::new(wire, self.spool()), start, self.dialect.is_mariadb).await?;
        if position.file_created.is_some_and(|time| Some(time) != stream.position.file_created) {
            return Err(replaced(&position, "that file has been written anew since").into());
        }
        while !stream.position.includes(&position) {
            stream.next().await?;
        }
        Ok(stream)
    }

    pub(super) fn purged(&self, what: &str) -> Diagnostic {
        let retention = self.hosting.advise_retention(&self.variables);
        Diagnostic::new(format!("{what} has been purged from the source's binlog"))
            .help(format!("{START_OVER}; {retention}, so that it does not recur"))
    }
}

/// The source's log is not the one in which the job has come to `position`, as `evidence` shows.
pub(super) fn replaced(position: &BinlogPosition, evidence: &str) -> Diagnostic {
    Diagnostic::new(format!(
        "the job has read up to {position}, but {evidence}: the source's binlog has been reset or restored"
    ))
    .help(START_OVER)
}
