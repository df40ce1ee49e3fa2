//! Table-map events: which table the next rows belong to, and how each column is stored.

use millrace_model::{Column, LogicalType, Schema, Size, TableId, Versioning};

use crate::bytes::{Bytes, bit};

/// How a column's values lie in a row image.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stored {
    Integer {
        bytes: usize,
    },
    Float,
    Double,
    Decimal {
        precision: u8,
        scale: u8,
    },
    Bit {
        bytes: usize,
    },
    Year,
    Date,
    DateTime {
        precision: u8,
    },
    Timestamp {
        precision: u8,
    },
    Time {
        precision: u8,
    },
    Enum {
        bytes: usize,
    },
    Set {
        bytes: usize,
    },
    /// Text, blobs, geometry and vectors, after a length of this many bytes.
    Prefixed {
        width: usize,
    },
    /// MariaDB's COMPRESSED columns.
    Compressed {
        width: usize,
    },
    /// MariaDB's UUID, INET4 and INET6: a binary of this length.
    Uuid,
    Address {
        bytes: usize,
    },
    Json {
        width: usize,
        has_bare_doubles: bool,
    },
    /// These three are from tables that have not been rebuilt since MySQL 5.5.
    OldDateTime,
    OldTimestamp,
    OldTime,
}

/// How a table's rows lie in the log.
pub(super) struct Layout {
    /// Those of the schema, and then the server's hidden ones.
    pub(super) columns: Vec<Stored>,
    /// In a system-versioned table, the column that says until when a row has held.
    pub(super) row_end: Option<usize>,
}

/// The table's number in the log and its name, and the rest of the event.
pub(super) fn head(event: &[u8]) -> Option<(u64, TableId, Bytes<'_>)> {
    let mut bytes = Bytes(event);
    let number = bytes.little(6)?;
    bytes.take(2)?;
    let mut name = || {
        let name = String::from_utf8_lossy(bytes.prefixed(1)?).into_owned();
        bytes.byte().map(|_| name)
    };
    Some((number, TableId { database: name()?, table: name()? }, bytes))
}

/// `None` unless the columns are those of `schema`, as far as the event tells. Hidden columns come
/// last: the two of system versioning, and one for each expression in an index and each hashed key.
pub(super) fn layout(mut bytes: Bytes, schema: &Schema, has_bare_doubles: bool) -> Option<Layout> {
    const SIGNEDNESS: u8 = 1;
    let types = bytes.packed_prefixed()?;
    let mut metadata = Bytes(bytes.packed_prefixed()?);
    let nullable = bytes.take(types.len().div_ceil(8))?;
    let unsigned =
        bytes.byte().filter(|field| *field == SIGNEDNESS).and_then(|_| bytes.packed_prefixed());
    let parts = schema.indexes.iter().flat_map(|index| &index.parts);
    let hidden = parts.filter(|part| part.expression).count()
        + schema.indexes.iter().filter(|index| index.is_hashed).count();
    let (least, row_end) = match &schema.versioning {
        None => (schema.columns.len(), None),
        Some(Versioning::Hidden) => (schema.columns.len() + 2, Some(schema.columns.len() + 1)),
        Some(Versioning::Column(name)) => (schema.columns.len(), Some(schema.position(name)?)),
    };
    if !(least..=least + hidden).contains(&types.len()) {
        return None;
    }
    // Servers differ on whether YEAR has a bit among the numbers.
    let (mut numbers, mut unsigned) = (0, unsigned);
    let columns = types.iter().enumerate().map(|(index, &code)| {
        let length = metadata.clone().little(2);
        let stored = stored(code, &mut metadata, has_bare_doubles)?;
        let Some(column) = schema.columns.get(index) else { return Some(stored) };
        if column.textual_type().is_some() {
            return textual(column, code, length?)
                .filter(|_| bit(nullable, index) == column.nullable);
        }
        // A compressed value has one byte more.
        let length = length.map(|length| {
            length - u64::from(length > 0 && matches!(stored, Stored::Compressed { .. }))
        });
        let agrees = match &column.data_type {
            LogicalType::Int { signed, .. } => unsigned
                .and_then(|bits| bits.get(numbers / 8))
                .is_none_or(|bits| (bits << (numbers % 8) < 0x80) == *signed),
            LogicalType::Text { size: Size::Varying(characters), encoding } => {
                length == Some(u64::from(*characters) * u64::from(encoding.max_char_bytes()))
            }
            LogicalType::Binary { size: Size::Varying(bytes) } => length == Some((*bytes).into()),
            _ => true,
        };
        numbers += usize::from(matches!(
            stored,
            Stored::Integer { .. } | Stored::Float | Stored::Double | Stored::Decimal { .. }
        ));
        unsigned = unsigned.filter(|_| stored != Stored::Year);
        (agrees && bit(nullable, index) == column.nullable && stores(stored, &column.data_type))
            .then_some(stored)
    });
    Some(Layout { columns: columns.collect::<Option<_>>()?, row_end })
}

/// The log shows such a column as BINARY, whose metadata is its type again and its length.
fn textual(column: &Column, code: u8, metadata: u64) -> Option<Stored> {
    match (column.textual_type()?, code, metadata >> 8) {
        ("UUID", 254, 16) => Some(Stored::Uuid),
        ("INET6", 254, 16) => Some(Stored::Address { bytes: 16 }),
        ("INET4", 254, 4) => Some(Stored::Address { bytes: 4 }),
        _ => None,
    }
}

/// `None` for a type that is unknown.
fn stored(code: u8, metadata: &mut Bytes, has_bare_doubles: bool) -> Option<Stored> {
    use Stored::*;
    let mut up_to = |most: u8| metadata.byte().filter(|byte| *byte <= most);
    let length_width = |longest: u64| if longest > 255 { 2 } else { 1 };
    Some(match code {
        1 => Integer { bytes: 1 },
        2 => Integer { bytes: 2 },
        9 => Integer { bytes: 3 },
        3 => Integer { bytes: 4 },
        8 => Integer { bytes: 8 },
        4 => up_to(4).map(|_| Float)?,
        5 => up_to(8).map(|_| Double)?,
        7 => OldTimestamp,
        10 => Date,
        11 => OldTime,
        12 => OldDateTime,
        13 => Year,
        15 => Prefixed { width: length_width(metadata.little(2)?) },
        16 => Bit { bytes: usize::from(up_to(7)? > 0) + usize::from(up_to(8)?) },
        17 => Timestamp { precision: up_to(6)? },
        18 => DateTime { precision: up_to(6)? },
        19 => Time { precision: up_to(6)? },
        // The hidden column of a multi-valued index: its element's type, then that type's metadata.
        20 => {
            let length = match metadata.byte()? {
                15 => 3,
                246 => 2,
                17..=19 => 1,
                _ => 0,
            };
            metadata.take(length).map(|_| Prefixed { width: 4 })?
        }
        140 => Compressed { width: up_to(4)?.into() },
        141 => Compressed { width: length_width(metadata.little(2)?) },
        242 | 252 | 255 => Prefixed { width: up_to(4)?.into() },
        245 => Json { width: up_to(4)?.into(), has_bare_doubles },
        246 => {
            let precision = up_to(65)?;
            Decimal { precision, scale: up_to(precision)? }
        }
        254 => match (metadata.byte()?, metadata.byte()?) {
            (247, bytes @ ..=2) => Enum { bytes: bytes.into() },
            (248, bytes @ ..=8) => Set { bytes: bytes.into() },
            // A CHAR of over 255 bytes keeps the top bits of its length, inverted, in its type.
            (real_type, _) => Prefixed { width: if real_type & 0x30 == 0x30 { 1 } else { 2 } },
        },
        _ => return None,
    })
}

fn stores(stored: Stored, data_type: &LogicalType) -> bool {
    match (stored, data_type) {
        (Stored::Integer { bytes }, LogicalType::Int { bits, .. }) => {
            bytes * 8 == usize::from(*bits)
        }
        (Stored::Bit { bytes }, LogicalType::Bit { width }) => {
            bytes == usize::from(width.div_ceil(8))
        }
        (Stored::Decimal { precision, scale }, tracked) => {
            *tracked == LogicalType::Decimal { precision, scale }
        }
        (Stored::DateTime { precision }, tracked) => {
            *tracked == LogicalType::DateTime { precision }
        }
        (Stored::Timestamp { precision }, tracked) => {
            *tracked == LogicalType::Timestamp { precision }
        }
        (Stored::Time { precision }, tracked) => *tracked == LogicalType::Time { precision },
        (
            Stored::Prefixed { width } | Stored::Compressed { width },
            LogicalType::Text { size, .. } | LogicalType::Binary { size },
        ) => width <= 2 || matches!(size, Size::Large(_)),
        (Stored::Prefixed { .. }, LogicalType::Geometry { .. } | LogicalType::Vector { .. })
        | (Stored::OldDateTime, LogicalType::DateTime { precision: 0 })
        | (Stored::OldTimestamp, LogicalType::Timestamp { precision: 0 })
        | (Stored::OldTime, LogicalType::Time { precision: 0 })
        | (Stored::Float, LogicalType::Float)
        | (Stored::Double, LogicalType::Double)
        | (Stored::Year, LogicalType::Year)
        | (Stored::Date, LogicalType::Date)
        | (Stored::Enum { .. }, LogicalType::Enum { .. })
        | (Stored::Set { .. }, LogicalType::Set { .. })
        | (Stored::Json { .. }, LogicalType::Json) => true,
        _ => false,
    }
}
