//! Logical column types, and the Arrow type that carries each without loss.

use std::fmt;

use arrow_schema::DataType;
use serde::{Deserialize, Serialize};

use crate::Encoding;

/// What a column's values mean. [`LogicalType::arrow`] gives their layout.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum LogicalType {
    Boolean,
    /// `bits` is 8, 16, 24, 32 or 64.
    Int {
        bits: u8,
        signed: bool,
    },
    Bit {
        width: u8,
    },
    Year,
    Float,
    Double,
    Decimal {
        precision: u8,
        scale: u8,
    },
    /// See [`crate::temporal`] for the encoding of this and the next three.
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
    /// UTF-8, or the column's own bytes when its character set is another.
    Text {
        size: Size,
        encoding: Encoding,
    },
    Binary {
        size: Size,
    },
    /// The member's label, in UTF-8.
    Enum {
        members: Vec<String>,
        encoding: Encoding,
    },
    /// The members' labels joined by commas, in UTF-8.
    Set {
        members: Vec<String>,
        encoding: Encoding,
    },
    Json,
    /// A little-endian SRID of four bytes, then well-known binary.
    Geometry {
        shape: String,
        srid: Option<u32>,
    },
    /// Little-endian 32-bit floats.
    Vector {
        dimensions: u32,
    },
}

/// How long a text or binary value may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Size {
    /// CHAR in characters, BINARY in bytes.
    Fixed(u32),
    /// VARCHAR in characters, VARBINARY in bytes.
    Varying(u32),
    /// The TEXT and BLOB families, in bytes.
    Large(u32),
}

impl Size {
    const LARGE: [(u32, &str); 4] =
        [(0xFF, "TINY"), (0xFFFF, ""), (0xFF_FFFF, "MEDIUM"), (u32::MAX, "LONG")];

    /// The smallest TEXT or BLOB of at least `bytes`.
    pub fn large(bytes: u64) -> Self {
        Size::Large(Self::class(bytes).0)
    }

    pub fn length(self) -> u32 {
        let (Size::Fixed(length) | Size::Varying(length) | Size::Large(length)) = self;
        length
    }

    fn class(bytes: u64) -> (u32, &'static str) {
        let fits = |(limit, _): &(u32, &str)| bytes <= u64::from(*limit);
        Self::LARGE.into_iter().find(fits).unwrap_or(Self::LARGE[3])
    }

    fn write(self, f: &mut fmt::Formatter<'_>, short: &str, long: &str) -> fmt::Result {
        match self {
            Size::Fixed(length) => write!(f, "{short}({length})"),
            Size::Varying(length) => write!(f, "VAR{short}({length})"),
            Size::Large(bytes) => write!(f, "{}{long}", Self::class(bytes.into()).1),
        }
    }
}

impl LogicalType {
    pub const MAX_DECIMAL_PRECISION: u8 = 65;

    /// UTF-8 text of any length.
    pub fn long_text() -> Self {
        LogicalType::Text { size: Size::Large(u32::MAX), encoding: Encoding::utf8() }
    }

    pub fn arrow(&self) -> DataType {
        use LogicalType::*;
        match *self {
            Boolean => DataType::Boolean,
            Int { bits: 8, signed: true } => DataType::Int8,
            Int { bits: 8, signed: false } => DataType::UInt8,
            Int { bits: 16, signed: true } => DataType::Int16,
            Int { bits: 16, signed: false } | Year => DataType::UInt16,
            Int { bits: 24 | 32, signed: true } | Date => DataType::Int32,
            Int { bits: 24 | 32, signed: false } => DataType::UInt32,
            Int { signed: true, .. } | DateTime { .. } | Timestamp { .. } | Time { .. } => {
                DataType::Int64
            }
            Int { signed: false, .. } | Bit { .. } => DataType::UInt64,
            Float => DataType::Float32,
            Double => DataType::Float64,
            Decimal { precision: precision @ ..=38, scale } => {
                DataType::Decimal128(precision, scale as i8)
            }
            Decimal { precision, scale } => DataType::Decimal256(precision, scale as i8),
            Text { ref encoding, .. } if !encoding.is_utf8() => DataType::Binary,
            Text { .. } | Enum { .. } | Set { .. } | Json => DataType::Utf8,
            Binary { .. } | Geometry { .. } | Vector { .. } => DataType::Binary,
        }
    }

    pub fn encoding(&self) -> Option<&Encoding> {
        use LogicalType::*;
        match self {
            Text { encoding, .. } | Enum { encoding, .. } | Set { encoding, .. } => Some(encoding),
            _ => None,
        }
    }

    /// The character set whose own bytes this type's arrays hold, if it is not UTF-8.
    pub fn raw_charset(&self) -> Option<&str> {
        match self {
            LogicalType::Text { encoding, .. } if !encoding.is_utf8() => Some(&encoding.charset),
            _ => None,
        }
    }

    /// The type that holds the same values with its text in UTF-8.
    pub fn decoded(&self) -> Self {
        match self.raw_charset() {
            Some(_) => Self::long_text(),
            None => self.clone(),
        }
    }

    pub fn has_date(&self) -> bool {
        matches!(
            self,
            LogicalType::Date | LogicalType::DateTime { .. } | LogicalType::Timestamp { .. }
        )
    }

    /// The smallest and largest value of a whole-number type.
    pub fn integer_range(&self) -> Option<(i128, i128)> {
        match *self {
            LogicalType::Boolean => Some((0, 1)),
            LogicalType::Int { bits, signed: true } => {
                Some((-(1 << (bits - 1)), (1 << (bits - 1)) - 1))
            }
            LogicalType::Int { bits, signed: false } => Some((0, (1 << bits) - 1)),
            _ => None,
        }
    }
}

/// The type in SQL's words, without character set or members.
impl fmt::Display for LogicalType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use LogicalType::*;
        let mut fractional = |name: &str, precision: u8| match precision {
            0 => f.write_str(name),
            _ => write!(f, "{name}({precision})"),
        };
        match self {
            DateTime { precision } => fractional("DATETIME", *precision),
            Timestamp { precision } => fractional("TIMESTAMP", *precision),
            Time { precision } => fractional("TIME", *precision),
            Boolean => f.write_str("BOOLEAN"),
            Int { bits, signed } => {
                let prefix = match bits {
                    8 => "TINY",
                    16 => "SMALL",
                    24 => "MEDIUM",
                    32 => "",
                    _ => "BIG",
                };
                write!(f, "{prefix}INT{}", if *signed { "" } else { " UNSIGNED" })
            }
            Bit { width } => write!(f, "BIT({width})"),
            Year => f.write_str("YEAR"),
            Float => f.write_str("FLOAT"),
            Double => f.write_str("DOUBLE"),
            Decimal { precision, scale } => write!(f, "DECIMAL({precision},{scale})"),
            Date => f.write_str("DATE"),
            Text { size, .. } => size.write(f, "CHAR", "TEXT"),
            Binary { size } => size.write(f, "BINARY", "BLOB"),
            Enum { .. } => f.write_str("ENUM"),
            Set { .. } => f.write_str("SET"),
            Json => f.write_str("JSON"),
            Geometry { shape, .. } => f.write_str(&shape.to_ascii_uppercase()),
            Vector { dimensions } => write!(f, "VECTOR({dimensions})"),
        }
    }
}
