//! The messages of the `pgoutput` plugin, in version 1 of its protocol.

use std::ops::Range;

use pgwire_replication::protocol::replication::pg_to_unix_timestamp;

const IN_REPLICA_IDENTITY: u8 = 1;

pub(super) enum Message {
    /// `time` is in microseconds since 1970.
    Begin {
        commit_lsn: u64,
        time: i64,
        xid: u32,
    },
    Commit {
        end_lsn: u64,
    },
    Relation(Relation),
    /// An insert, an update or a delete in this relation, for [`RowChange::read`].
    Row(u32),
    Truncate(Vec<u32>),
    /// It tells of a type or an origin.
    Other,
}

/// Comes before a relation's first change, and again whenever DDL may have changed it.
pub(super) struct Relation {
    pub(super) oid: u32,
    pub(super) columns: Vec<RelationColumn>,
}

pub(super) struct RelationColumn {
    pub(super) name: String,
    pub(super) type_oid: u32,
    pub(super) modifier: i32,
    /// The log has its old values.
    pub(super) is_identity: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Field {
    Null,
    /// A large value that an update has left as it was.
    Unchanged,
    /// Where its text is in the message.
    Text(Range<usize>),
}

/// One for all of a reader's messages, so that a row needs no allocation.
#[derive(Default)]
pub(super) struct RowChange {
    /// An update has it only under REPLICA IDENTITY FULL, or if its key has changed or is large.
    pub(super) old: Tuple,
    pub(super) new: Tuple,
}

#[derive(Default)]
pub(super) struct Tuple {
    pub(super) is_present: bool,
    pub(super) fields: Vec<Field>,
}

struct Cursor<'a> {
    message: &'a [u8],
    offset: usize,
}

impl Message {
    /// `None` for bytes that are no message.
    pub(super) fn parse(message: &[u8]) -> Option<Message> {
        let mut cursor = Cursor { message, offset: 0 };
        Some(match cursor.byte()? {
            b'B' => {
                let (commit_lsn, time) = (cursor.long()?, i64::from_be_bytes(cursor.array()?));
                Message::Begin {
                    commit_lsn,
                    time: pg_to_unix_timestamp(time.min(i64::MAX / 2)),
                    xid: cursor.word()?,
                }
            }
            b'C' => {
                let (_flags, _commit_lsn) = (cursor.byte()?, cursor.long()?);
                Message::Commit { end_lsn: cursor.long()? }
            }
            b'R' => Message::Relation(cursor.relation()?),
            b'I' | b'U' | b'D' => Message::Row(cursor.word()?),
            b'T' => {
                let (count, _options) = (cursor.word()?, cursor.byte()?);
                Message::Truncate((0..count).map(|_| cursor.word()).collect::<Option<_>>()?)
            }
            b'Y' | b'O' => Message::Other,
            _ => return None,
        })
    }
}

impl RowChange {
    /// `None` unless the message is a whole change of a row with this many fields.
    pub(super) fn read(&mut self, message: &[u8], fields: usize) -> Option<()> {
        let mut cursor = Cursor { message, offset: 0 };
        let (kind, _relation, mut marker) = (cursor.byte()?, cursor.word()?, cursor.byte()?);
        (self.old.is_present, self.new.is_present) = (matches!(marker, b'K' | b'O'), kind != b'D');
        match (kind, self.old.is_present) {
            (b'I', true) | (b'D', false) => return None,
            (_, true) => cursor.tuple(&mut self.old.fields, fields)?,
            (_, false) => {}
        }
        if self.new.is_present {
            if self.old.is_present {
                marker = cursor.byte()?;
            }
            (marker == b'N').then_some(())?;
            cursor.tuple(&mut self.new.fields, fields)?;
        }
        (cursor.offset == message.len()).then_some(())
    }

    pub(super) fn is_update(message: &[u8]) -> bool {
        message.first() == Some(&b'U')
    }
}

impl Cursor<'_> {
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let bytes = *self.message.get(self.offset..)?.first_chunk()?;
        self.offset += N;
        Some(bytes)
    }

    fn byte(&mut self) -> Option<u8> {
        self.array().map(u8::from_be_bytes)
    }

    fn count(&mut self) -> Option<usize> {
        self.array().map(u16::from_be_bytes).map(usize::from)
    }

    fn word(&mut self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    fn long(&mut self) -> Option<u64> {
        self.array().map(u64::from_be_bytes)
    }

    fn name(&mut self) -> Option<String> {
        let name = std::ffi::CStr::from_bytes_until_nul(self.message.get(self.offset..)?).ok()?;
        self.offset += name.count_bytes() + 1;
        Some(name.to_str().ok()?.into())
    }

    fn relation(&mut self) -> Option<Relation> {
        let (oid, _schema, _name, _replica_identity) =
            (self.word()?, self.name()?, self.name()?, self.byte()?);
        let columns = (0..self.count()?).map(|_| {
            let is_identity = self.byte()? & IN_REPLICA_IDENTITY != 0;
            Some(RelationColumn {
                name: self.name()?,
                type_oid: self.word()?,
                modifier: self.word()? as i32,
                is_identity,
            })
        });
        Some(Relation { oid, columns: columns.collect::<Option<_>>()? })
    }

    fn tuple(&mut self, fields: &mut Vec<Field>, count: usize) -> Option<()> {
        (self.count()? == count).then(|| fields.clear())?;
        for _ in 0..count {
            fields.push(match self.byte()? {
                b'n' => Field::Null,
                b'u' => Field::Unchanged,
                b't' => {
                    let length = self.word()? as usize;
                    let text = self.offset..self.offset + length;
                    self.offset = Some(text.end).filter(|end| *end <= self.message.len())?;
                    Field::Text(text)
                }
                _ => return None,
            });
        }
        Some(())
    }
}
