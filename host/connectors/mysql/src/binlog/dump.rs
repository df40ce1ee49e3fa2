//! Takes events off the connection: checks their checksums, and unpacks those that are compressed.

use std::io::BufRead;

use anyhow::{Context, Result, anyhow, ensure};
use crc32fast::Hasher;

use super::compressed;
use super::event::{Event, HEADER_BYTES};
use super::event_type::*;
use crate::wire::Wire;
use millrace_sql::Spool;

const CHECKSUM_BYTES: usize = 4;
/// The CRC-32 of any bytes that end in their own.
const CHECKSUM_RESIDUE: u32 = 0x2144_DF1C;

pub(super) struct Dump {
    wire: Wire,
    /// As the file's first event says.
    has_checksums: bool,
    /// What has come of the next event. Of a compressed transaction, that is only its header.
    partial: Vec<u8>,
    /// The rest of a compressed transaction, which may take a gigabyte.
    payload: Spool,
    checksum: Hasher,
    /// The events of the compressed transaction that has come last.
    unpacking: Option<Box<dyn BufRead + Send>>,
}

impl Dump {
    /// `wire` has asked for the binlog.
    pub(super) fn new(wire: Wire, payload: Spool) -> Self {
        let (partial, checksum) = Default::default();
        Dump { wire, has_checksums: false, partial, payload, checksum, unpacking: None }
    }

    /// Whether the last event was a part of a compressed transaction.
    pub(super) fn is_unpacking(&self) -> bool {
        self.unpacking.is_some()
    }

    /// `None` once the server has ended the stream. The outer error is the connection's. Safe to cancel.
    pub(super) async fn next(&mut self) -> mysql_async::Result<Option<Result<Event>>> {
        if let Some(events) = &mut self.unpacking
            && let Some(event) = Event::read(events).transpose()
        {
            return Ok(Some(event.context("a compressed transaction is damaged")));
        }
        self.unpacking = None;
        while let Some((part, is_last)) = self.wire.event_part(self.partial.is_empty()).await? {
            self.checksum.update(part);
            let is_payload = [&self.partial, part].iter().find_map(|bytes| bytes.get(4))
                == Some(&TRANSACTION_PAYLOAD_EVENT);
            let kept = if is_payload { HEADER_BYTES - self.partial.len() } else { part.len() };
            let (kept, spooled) = part.split_at(kept.min(part.len()));
            self.partial.extend_from_slice(kept);
            if let Err(error) = self.payload.append(spooled) {
                return Ok(Some(Err(error.into())));
            }
            if is_last {
                return Ok(Some(self.finish()));
            }
        }
        Ok(None)
    }

    fn finish(&mut self) -> Result<Event> {
        let malformed = || anyhow!("an event is malformed");
        let (mut bytes, checksum) =
            (std::mem::take(&mut self.partial), std::mem::take(&mut self.checksum));
        let kind = *bytes.get(4).ok_or_else(malformed)?;
        match kind {
            // Its flags change after its checksum is computed. Before that stands the algorithm.
            FORMAT_DESCRIPTION_EVENT => {
                self.has_checksums = bytes.iter().rev().nth(CHECKSUM_BYTES) == Some(&1)
            }
            HEARTBEAT_LOG_EVENT | HEARTBEAT_LOG_EVENT_V2 => {}
            _ if self.has_checksums => {
                ensure!(checksum.finalize() == CHECKSUM_RESIDUE, "an event's checksum is wrong");
                match kind {
                    TRANSACTION_PAYLOAD_EVENT => self
                        .payload
                        .truncate(self.payload.length().saturating_sub(CHECKSUM_BYTES as u64)),
                    _ => bytes.truncate(bytes.len() - CHECKSUM_BYTES),
                }
            }
            _ => {}
        }
        let event = Event::new(bytes).ok_or_else(malformed)?;
        match kind {
            TRANSACTION_PAYLOAD_EVENT => {
                let events = compressed::transaction(self.payload.take());
                self.unpacking = Some(events.context("a compressed transaction is damaged")?);
                Ok(event)
            }
            MARIADB_QUERY_COMPRESSED_EVENT..=MARIADB_DELETE_ROWS_COMPRESSED_EVENT => {
                compressed::event(&event).ok_or_else(malformed)
            }
            _ => Ok(event),
        }
    }
}
