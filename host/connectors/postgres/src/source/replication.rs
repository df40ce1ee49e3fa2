//! The stream of a replication slot, as whole transactions, and the acknowledgements that go back.

use std::collections::HashMap;
use std::io::{BufReader, Read};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use millrace_model::Diagnostic;
use millrace_sql::{Spool, SpoolReader};
use pgwire_replication::Lsn;
use pgwire_replication::protocol::framing::write_copy_data;
use pgwire_replication::protocol::replication::unix_to_pg_timestamp;
use pgwire_replication::protocol::{
    BackendMessage, ReplicationCopyData, encode_standby_status_update, parse_copy_data,
};
use tokio::sync::Mutex;

use super::pgoutput::{Message, Relation};
use super::slots::{POLL, RELEASE_TIME, START_OVER};
use super::wire::{COPY_DATA, Incoming, Mode, Outgoing, ServerError, Wire};
use crate::sql::{QUOTE, string};

pub(super) const GARBLED: &str = "the server sends a garbled message in the log";
const STATUS_INTERVAL: Duration = Duration::from_secs(1);
/// Each status asks for an answer, which a server that is busy with a transaction gives within a minute.
const LONGEST_SILENCE: Duration = Duration::from_secs(150);
/// The server sends each message by itself. Reading them one by one would cost both sides more than this wait.
const GATHERING: Duration = Duration::from_millis(1);
const OBJECT_IN_USE: &str = "55006";
/// For a publication or a slot that is gone, a slot that is lost, and a file of the log that has been removed.
const LOG_IS_GONE: [&str; 3] = ["42704", "55000", "58P01"];

pub(super) struct Replication {
    incoming: Incoming,
    pub(super) feedback: Arc<Feedback>,
    folder: Arc<Path>,
    /// How long the reader has waited since it last heard of the server.
    silence: Duration,
}

/// Goes on telling the server that the job is alive while nothing is read, as during a copy.
pub(super) struct Feedback {
    outgoing: Mutex<Outgoing>,
    /// 0 acknowledges nothing.
    acknowledged: AtomicU64,
}

pub(super) enum Event {
    Transaction(Box<Transaction>),
    /// The server has sent every transaction that commits before this.
    Reached(u64),
}

/// It is read to its end before any of it is decoded, since its DDL must come before its rows.
pub(super) struct Transaction {
    pub(super) commit_lsn: u64,
    pub(super) end_lsn: u64,
    pub(super) time: i64,
    pub(super) xid: u32,
    /// The relations that it changes.
    pub(super) changed: Vec<u32>,
    /// The last description that it gives of each relation.
    pub(super) relations: HashMap<u32, Arc<Relation>>,
    /// Each with how many of its messages come before.
    pub(super) truncations: Vec<(usize, Vec<u32>)>,
    pub(super) messages: Messages,
}

/// A transaction's rows and descriptions, in order.
pub(super) struct Messages {
    spool: BufReader<SpoolReader>,
    count: usize,
    pub(super) read: usize,
}

impl Messages {
    pub(super) fn has_more(&self) -> bool {
        self.read < self.count
    }

    /// Says `false` after the last.
    pub(super) fn next(&mut self, message: &mut Vec<u8>) -> Result<bool> {
        if !self.has_more() {
            return Ok(false);
        }
        let mut length = [0; 4];
        self.spool.read_exact(&mut length)?;
        message.resize(u32::from_ne_bytes(length) as usize, 0);
        self.spool.read_exact(message)?;
        self.read += 1;
        Ok(true)
    }
}

impl Feedback {
    pub(super) fn acknowledged(&self) -> u64 {
        self.acknowledged.load(Relaxed)
    }

    pub(super) async fn acknowledge(&self, lsn: u64) -> Result<()> {
        self.acknowledged.fetch_max(lsn, Relaxed);
        self.send().await
    }

    async fn send(&self) -> Result<()> {
        let mut outgoing = self.outgoing.lock().await;
        let now = unix_to_pg_timestamp(std::time::UNIX_EPOCH.elapsed()?.as_micros() as i64);
        let status = encode_standby_status_update(Lsn(self.acknowledged()), now, true);
        write_copy_data(&mut *outgoing, &status)
            .await
            .context("the connection to the source is lost")
    }

    /// A failure shows in the stream too.
    async fn repeat(feedback: Weak<Feedback>) {
        loop {
            tokio::time::sleep(STATUS_INTERVAL).await;
            let Some(feedback) = feedback.upgrade() else { return };
            if feedback.send().await.is_err() {
                return;
            }
        }
    }
}

impl Replication {
    /// Gives the transactions that commit at `lsn` or later, unless they have been acknowledged.
    pub(super) async fn start(
        mut wire: Wire,
        (slot, publication): (&str, &str),
        lsn: u64,
        folder: Arc<Path>,
    ) -> Result<Self> {
        let options =
            format!("proto_version '1', publication_names {}", string(&QUOTE.name(publication)));
        let command =
            format!("START_REPLICATION SLOT {} LOGICAL {} ({options})", QUOTE.name(slot), Lsn(lsn));
        let deadline = Instant::now() + RELEASE_TIME;
        while let Err(error) = wire.begin_copy(&command, Mode::Replication).await {
            if ServerError::code_of(&error) != OBJECT_IN_USE {
                return Err(explain(error));
            }
            if Instant::now() >= deadline {
                bail!(Diagnostic::new(error.to_string()).help("stop whatever else reads that slot, or give this job another `slot.name`").retryable());
            }
            tokio::time::sleep(POLL * 5).await;
        }
        let feedback =
            Arc::new(Feedback { outgoing: wire.outgoing.into(), acknowledged: AtomicU64::new(0) });
        tokio::spawn(Feedback::repeat(Arc::downgrade(&feedback)));
        Ok(Replication { incoming: wire.incoming, feedback, folder, silence: Duration::ZERO })
    }

    /// `None` if nothing begins to arrive within `patience`.
    pub(super) async fn next(&mut self, patience: Duration) -> Result<Option<Event>> {
        let data = match self.next_data(patience).await? {
            None => return Ok(None),
            Some(ReplicationCopyData::KeepAlive { wal_end, .. }) => {
                return Ok(Some(Event::Reached(wal_end.0)));
            }
            Some(ReplicationCopyData::XLogData { data, .. }) => data,
        };
        let Some(Message::Begin { commit_lsn, time, xid }) = Message::parse(&data) else {
            bail!(GARBLED)
        };
        let (mut spool, mut count) = (Spool::new(self.folder.clone()), 0);
        let (mut changed, mut relations, mut truncations) =
            (Vec::new(), HashMap::new(), Vec::new());
        let end_lsn = loop {
            let data = self.next_in_transaction().await?;
            match Message::parse(&data).context(GARBLED)? {
                Message::Commit { end_lsn } => break end_lsn,
                Message::Row(relation) if changed.contains(&relation) => {}
                Message::Row(relation) => changed.push(relation),
                Message::Relation(relation) => {
                    drop(relations.insert(relation.oid, relation.into()))
                }
                Message::Truncate(truncated) => {
                    changed.extend(Vec::from_iter(
                        truncated.iter().filter(|relation| !changed.contains(relation)),
                    ));
                    truncations.push((count, truncated));
                    continue;
                }
                Message::Other => continue,
                Message::Begin { .. } => bail!(GARBLED),
            }
            spool.append(&(data.len() as u32).to_ne_bytes())?;
            spool.append(&data)?;
            count += 1;
        };
        // A small transaction is in memory already.
        let buffer_bytes = if spool.length() < 1 << 20 { 0 } else { 256 << 10 };
        let messages = Messages {
            spool: BufReader::with_capacity(buffer_bytes, spool.into_reader()),
            count,
            read: 0,
        };
        Ok(Some(Event::Transaction(Box::new(Transaction {
            commit_lsn,
            end_lsn,
            time,
            xid,
            changed,
            relations,
            truncations,
            messages,
        }))))
    }

    async fn next_in_transaction(&mut self) -> Result<Bytes> {
        loop {
            if let Some(ReplicationCopyData::XLogData { data, .. }) =
                self.next_data(STATUS_INTERVAL).await?
            {
                return Ok(data);
            }
        }
    }

    async fn next_data(&mut self, patience: Duration) -> Result<Option<ReplicationCopyData>> {
        let message = match self.incoming.next_if_there() {
            Some(message) => {
                self.silence = Duration::ZERO;
                message
            }
            None => match self.await_message(patience).await? {
                Some(message) => message,
                None => return Ok(None),
            },
        };
        match message.map_err(explain)? {
            BackendMessage { tag: COPY_DATA, payload } => {
                Ok(Some(parse_copy_data(payload).context(GARBLED)?))
            }
            // A notice, or a parameter's new value.
            BackendMessage { tag: b'N' | b'S', .. } => Ok(None),
            _ => bail!("the server has ended the replication"),
        }
    }

    async fn await_message(
        &mut self,
        patience: Duration,
    ) -> Result<Option<Result<BackendMessage>>> {
        let waiting_since = Instant::now();
        tokio::time::sleep(GATHERING).await;
        let message = match patience.is_zero() {
            true => self.incoming.next_if_there(),
            false => tokio::time::timeout(patience, self.incoming.next()).await.ok(),
        };
        self.silence =
            if message.is_some() { Duration::ZERO } else { self.silence + waiting_since.elapsed() };
        anyhow::ensure!(
            self.silence < LONGEST_SILENCE,
            "the source has not answered for {LONGEST_SILENCE:?}"
        );
        Ok(message)
    }
}

fn explain(error: anyhow::Error) -> anyhow::Error {
    match LOG_IS_GONE.contains(&ServerError::code_of(&error)) {
        true => Diagnostic::new(format!("the source cannot give its log: {error}"))
            .help(START_OVER)
            .into(),
        false => error,
    }
}
