//! One event of the binlog, without its checksum.

use std::io::{self, BufRead, Read};

use mysql_async::binlog::BinlogVersion;
use mysql_async::binlog::events::{self, FormatDescriptionEvent};

use crate::bytes::Bytes;

pub(super) const HEADER_BYTES: usize = 19;
const KIND: usize = 4;
const LENGTH: usize = 9;

/// Has at least a header, which says the true length.
pub(super) struct Event(Vec<u8>);

impl Event {
    pub(super) fn new(mut bytes: Vec<u8>) -> Option<Self> {
        let length = u32::try_from(bytes.len()).ok()?;
        bytes.get_mut(..HEADER_BYTES)?[LENGTH..][..4].copy_from_slice(&length.to_le_bytes());
        Some(Event(bytes))
    }

    /// An event of no time and place.
    pub(super) fn of(kind: u8, data: &[u8]) -> Option<Self> {
        Event(vec![0; HEADER_BYTES]).with(kind, data)
    }

    /// The same header for other content.
    pub(super) fn with(&self, kind: u8, data: &[u8]) -> Option<Self> {
        let mut bytes = [&self.0[..HEADER_BYTES], data].concat();
        bytes[KIND] = kind;
        Event::new(bytes)
    }

    /// The next of events that lie one after another, or `None` at their end.
    pub(super) fn read(input: &mut impl BufRead) -> io::Result<Option<Self>> {
        if input.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let mut event = Event(vec![0; HEADER_BYTES]);
        input.read_exact(&mut event.0)?;
        let rest = event.field(LENGTH, 4).saturating_sub(HEADER_BYTES as u64);
        match input.take(rest).read_to_end(&mut event.0)? as u64 == rest {
            true => Ok(Some(event)),
            false => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }

    fn field(&self, offset: usize, length: usize) -> u64 {
        Bytes(&self.0[offset..]).little(length).unwrap_or_default()
    }

    /// In seconds since 1970.
    pub(super) fn time(&self) -> u32 {
        self.field(0, 4) as u32
    }

    pub(super) fn kind(&self) -> u8 {
        self.0[KIND]
    }

    pub(super) fn server_id(&self) -> u64 {
        self.field(5, 4)
    }

    /// The low 32 bits of the offset at which it ends; 0 if it is not in the file.
    pub(super) fn end_offset(&self) -> u32 {
        self.field(13, 4) as u32
    }

    pub(super) fn is_ignorable(&self) -> bool {
        self.field(17, 2) & 0x80 != 0
    }

    pub(super) fn data(&self) -> &[u8] {
        &self.0[HEADER_BYTES..]
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// For the kinds that the driver decodes.
    pub(super) fn for_driver(&self) -> io::Result<events::Event> {
        events::Event::read(&FormatDescriptionEvent::new(BinlogVersion::Version4), self.bytes())
    }
}
