//! The protocol's packets, read in place from one large buffer.

use std::io;
use std::ops::Range;

use mysql_async::{Error, Result, ServerError};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// A payload of this length goes on in the next packet.
const FULL: usize = 0xFF_FFFF;
const HEADER: usize = 4;
const BUFFER_BYTES: usize = 256 << 10;
const ERROR: u8 = 0xFF;

pub(super) trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Socket for T {}

pub(super) struct Packets {
    pub(super) socket: Box<dyn Socket>,
    buffer: Vec<u8>,
    /// The bytes that have come and are not taken yet.
    start: usize,
    end: usize,
    pub(super) sequence: u8,
    /// A payload of several packets.
    joined: Vec<u8>,
}

pub(super) fn malformed() -> Error {
    io::Error::new(io::ErrorKind::InvalidData, "the server has sent a malformed packet").into()
}

#[inline(always)]
fn whole_payload(bytes: &[u8], sequence: u8, first_byte: u8) -> Option<&[u8]> {
    let (&[low, middle, high, number], rest) = bytes.split_first_chunk()?;
    let payload = rest.get(..u32::from_le_bytes([low, middle, high, 0]) as usize)?;
    (number == sequence && payload.len() < FULL && payload.first() == Some(&first_byte))
        .then_some(payload)
}

impl Packets {
    pub(super) fn new(socket: Box<dyn Socket>) -> Self {
        let buffer = vec![0; BUFFER_BYTES];
        Packets { socket, buffer, start: 0, end: 0, sequence: 0, joined: Vec::new() }
    }

    /// The next payload. One that reports an error becomes that error.
    #[inline]
    pub(super) async fn next(&mut self) -> Result<&[u8]> {
        let mut part = self.advance(true).await?;
        if part.len() < FULL {
            return Ok(&self.buffer[part]);
        }
        self.joined.clear();
        loop {
            self.joined.extend_from_slice(&self.buffer[part.clone()]);
            if part.len() < FULL {
                return Ok(&self.joined);
            }
            part = self.advance(false).await?;
        }
    }

    /// Whether the next payload has come whole, in one packet, and begins with `first_byte`.
    pub(super) fn has_waiting(&self, first_byte: u8) -> bool {
        whole_payload(&self.buffer[self.start..self.end], self.sequence, first_byte).is_some()
    }

    /// Takes such payloads, until `wants_more` has said no to the last one.
    pub(super) fn take_waiting(
        &mut self,
        first_byte: u8,
        mut wants_more: impl FnMut(&[u8]) -> bool,
    ) -> Vec<&[u8]> {
        let mut payloads = Vec::new();
        while let Some(payload) =
            whole_payload(&self.buffer[self.start..self.end], self.sequence, first_byte)
        {
            (self.start, self.sequence) =
                (self.start + HEADER + payload.len(), self.sequence.wrapping_add(1));
            payloads.push(payload);
            if !wants_more(payload) {
                break;
            }
        }
        payloads
    }

    /// One packet's part of a payload, and whether that ends with it. Safe to cancel.
    pub(super) async fn next_part(&mut self, is_first: bool) -> Result<(&[u8], bool)> {
        let part = self.advance(is_first).await?;
        Ok((&self.buffer[part.clone()], part.len() < FULL))
    }

    /// Takes one packet, and says where in the buffer its content is.
    #[inline]
    async fn advance(&mut self, is_first: bool) -> Result<Range<usize>> {
        if self.end - self.start < HEADER {
            self.fill(HEADER).await?;
        }
        let header = &self.buffer[self.start..][..HEADER];
        let length = u32::from_le_bytes([header[0], header[1], header[2], 0]) as usize;
        let is_in_order = header[3] == self.sequence;
        if self.end - self.start < HEADER + length {
            self.fill(HEADER + length).await?;
        }
        let part = self.start + HEADER..self.start + HEADER + length;
        (self.start, self.sequence) = (part.end, self.sequence.wrapping_add(1));
        match &self.buffer[part.clone()] {
            // A server that closes the connection says why out of turn.
            [ERROR, low, high, rest @ ..] if is_first => {
                let message =
                    if let [b'#', _, _, _, _, _, message @ ..] = rest { message } else { rest };
                let (code, message) =
                    (u16::from_le_bytes([*low, *high]), String::from_utf8_lossy(message));
                Err(Error::Server(ServerError {
                    code,
                    message: message.into(),
                    state: String::new(),
                }))
            }
            _ if is_in_order => Ok(part),
            _ => Err(malformed()),
        }
    }

    /// Reads until at least `wanted` bytes wait.
    async fn fill(&mut self, wanted: usize) -> io::Result<()> {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        self.buffer.resize(self.buffer.len().max(wanted), 0);
        while self.end < wanted {
            match self.socket.read(&mut self.buffer[self.end..]).await? {
                0 => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "connection closed")),
                count => self.end += count,
            }
        }
        Ok(())
    }

    pub(super) async fn send(&mut self, payload: &[u8]) -> Result<()> {
        let mut bytes = Vec::with_capacity(payload.len() + HEADER);
        for part in
            payload.chunks(FULL).chain(payload.len().is_multiple_of(FULL).then_some(&[][..]))
        {
            bytes.extend_from_slice(
                &(part.len() as u32 | u32::from(self.sequence) << 24).to_le_bytes(),
            );
            bytes.extend_from_slice(part);
            self.sequence = self.sequence.wrapping_add(1);
        }
        self.socket.write_all(&bytes).await?;
        Ok(self.socket.flush().await?)
    }

    pub(super) async fn command(&mut self, code: u8, argument: &[u8]) -> Result<()> {
        self.sequence = 0;
        self.send(&[&[code], argument].concat()).await
    }
}
