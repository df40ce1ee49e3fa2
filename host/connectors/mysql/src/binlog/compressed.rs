//! MySQL's compressed transactions, and MariaDB's compressed events and columns.

use std::io::{BufRead, BufReader, Read};

use flate2::bufread::{DeflateDecoder, ZlibDecoder};

use super::event::Event;
use super::event_type::*;
use crate::bytes::Bytes;
use millrace_sql::Spool;

const BUFFER_BYTES: usize = 128 << 10;

/// The events in the data of a transaction payload event.
pub(super) fn transaction(data: Spool) -> Option<Box<dyn BufRead + Send>> {
    const END_OF_FIELDS: usize = 0;
    const ALGORITHM: usize = 2;
    const ZSTD: usize = 0;
    const NONE: usize = 255;
    let mut input = BufReader::with_capacity(BUFFER_BYTES, data.into_reader());
    let head = input.fill_buf().ok()?;
    let (mut fields, mut algorithm) = (Bytes(head), None);
    loop {
        match fields.packed()? {
            END_OF_FIELDS => break,
            ALGORITHM => algorithm = Bytes(fields.packed_prefixed()?).packed(),
            _ => drop(fields.packed_prefixed()?),
        }
    }
    let length = head.len() - fields.0.len();
    input.consume(length);
    Some(match algorithm? {
        ZSTD => Box::new(BufReader::with_capacity(
            BUFFER_BYTES,
            zstd::Decoder::with_buffer(input).ok()?,
        )),
        NONE => Box::new(input),
        _ => return None,
    })
}

/// The event that `log_bin_compress` has made this one of. Only its statement or its rows are compressed.
pub(super) fn event(event: &Event) -> Option<Event> {
    let mut rest = Bytes(event.data().get(8..)?);
    let kind = match event.kind() {
        MARIADB_QUERY_COMPRESSED_EVENT => {
            let database_length = rest.byte()?;
            rest.take(2)?;
            rest.prefixed(2)?;
            rest.take(usize::from(database_length) + 1)?;
            QUERY_EVENT
        }
        compressed => {
            let kind = match compressed.checked_sub(MARIADB_WRITE_ROWS_COMPRESSED_EVENT) {
                Some(number) => {
                    let extra = rest.little(2)?.checked_sub(2)?;
                    rest.take(extra as usize).map(|_| WRITE_ROWS_EVENT + number)?
                }
                None => WRITE_ROWS_EVENT_V1 + (compressed - MARIADB_WRITE_ROWS_COMPRESSED_EVENT_V1),
            };
            let bitmap_bytes = rest.packed()?.div_ceil(8);
            rest.take(bitmap_bytes.checked_mul(super::rows::operations(kind)?.len())?)?;
            kind
        }
    };
    let head = &event.data()[..event.data().len() - rest.0.len()];
    event.with(kind, &[head, &inflate(rest.0)?].concat())
}

/// The value of a column that is declared COMPRESSED.
pub(super) fn value(stored: &[u8]) -> Option<Vec<u8>> {
    match stored {
        [] => Some(Vec::new()),
        [0, plain @ ..] => Some(plain.into()),
        _ => inflate(stored),
    }
}

/// The first byte says whether zlib's wrapper is left out, and how many bytes the length takes.
fn inflate(packed: &[u8]) -> Option<Vec<u8>> {
    let mut packed = Bytes(packed);
    let flags = packed.byte().filter(|flags| flags & 0xF0 == 0x80)?;
    let (length, mut plain) = (packed.big(usize::from(flags & 7))?, Vec::new());
    let inflated = match flags & 8 {
        0 => ZlibDecoder::new(packed.0).take(length + 1).read_to_end(&mut plain),
        _ => DeflateDecoder::new(packed.0).take(length + 1).read_to_end(&mut plain),
    };
    (inflated.ok()? as u64 == length).then_some(plain)
}
