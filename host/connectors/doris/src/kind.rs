//! The servers' column types, and values as the text that they are loaded from.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use millrace_model::{LogicalType, Value};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Boolean,
    /// Signed, of this many bits.
    Int(u8),
    Float,
    Double,
    Decimal(u8, u8),
    Date,
    DateTime(u8),
    /// Of at most this many bytes.
    Text(u32),
    /// Doris's type for text beyond a VARCHAR.
    String,
    Other,
}

/// Of StarRocks's VARCHAR, and by default of Doris's STRING.
pub(crate) const LONGEST_TEXT: u32 = 1 << 20;
const INTEGERS: [(&str, u8); 5] =
    [("TINYINT", 8), ("SMALLINT", 16), ("INT", 32), ("BIGINT", 64), ("LARGEINT", 128)];

impl Kind {
    /// As `DESC` shows it.
    pub(crate) fn parse(declared: &str) -> Kind {
        let declared = declared.to_uppercase();
        let (name, rest) = declared.split_once('(').unwrap_or((&declared, ""));
        let numbers = Vec::from_iter(
            rest.split([',', ')']).filter_map(|digits| digits.trim().parse::<u32>().ok()),
        );
        match (name.trim(), &numbers[..]) {
            ("BOOLEAN", _) | ("TINYINT", [1]) => Kind::Boolean,
            ("BIGINT", _) if declared.contains("UNSIGNED") => Kind::Int(128),
            ("FLOAT", _) => Kind::Float,
            ("DOUBLE", _) => Kind::Double,
            (name, &[precision, scale]) if name.starts_with("DECIMAL") && scale <= precision => {
                Kind::Decimal(precision as u8, scale as u8)
            }
            ("DATE" | "DATEV2", _) => Kind::Date,
            ("DATETIME" | "DATETIMEV2", numbers) => {
                Kind::DateTime(numbers.first().map_or(0, |digits| *digits as u8))
            }
            ("VARCHAR", &[bytes]) => Kind::Text(bytes),
            ("STRING" | "TEXT", _) => Kind::String,
            (name, _) => INTEGERS
                .iter()
                .find(|(known, _)| *known == name)
                .map_or(Kind::Other, |(_, bits)| Kind::Int(*bits)),
        }
    }

    pub(crate) fn is_float(self) -> bool {
        matches!(self, Kind::Float | Kind::Double)
    }

    pub(crate) fn most_bytes(self) -> Option<u32> {
        match self {
            Kind::Text(bytes) => Some(bytes),
            Kind::String => Some(LONGEST_TEXT),
            _ => None,
        }
    }

    /// Whether it keeps each value of `other`, and shows it as `other` does.
    pub(crate) fn holds(self, other: Kind) -> bool {
        match (self, other) {
            (Kind::Int(size), Kind::Int(other)) | (Kind::DateTime(size), Kind::DateTime(other)) => {
                size >= other
            }
            (Kind::Decimal(precision, scale), Kind::Decimal(other, places)) => {
                scale >= places && precision - scale >= other - places
            }
            (Kind::Double, Kind::Float) => true,
            _ => {
                self == other
                    || self
                        .most_bytes()
                        .zip(other.most_bytes())
                        .is_some_and(|(bytes, other)| bytes >= other)
            }
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Kind::Int(bits) => f.write_str(
                INTEGERS.iter().find(|(_, size)| size >= bits).unwrap_or(&INTEGERS[4]).0,
            ),
            Kind::Decimal(precision, scale) => write!(f, "DECIMAL({precision},{scale})"),
            Kind::DateTime(0) => f.write_str("DATETIME"),
            Kind::DateTime(digits) => write!(f, "DATETIME({digits})"),
            Kind::Text(bytes) => write!(f, "VARCHAR({bytes})"),
            other => f.write_str(&format!("{other:?}").to_uppercase()),
        }
    }
}

pub(crate) fn is_bytes(data_type: &LogicalType) -> bool {
    matches!(
        data_type,
        LogicalType::Binary { .. } | LogicalType::Geometry { .. } | LogicalType::Vector { .. }
    )
}

/// Bytes are in Base64. What is stored as text has no zeros at the end of its fraction, so that a
/// key stays the same when its column gains digits.
pub(crate) fn text(value: Value) -> Option<String> {
    Some(match value {
        Value::Null => return None,
        Value::Bytes(bytes) => BASE64_STANDARD.encode(bytes),
        Value::Decimal { .. } | Value::DateTime { .. } | Value::Time { .. } => {
            let text = value.to_text();
            if text.contains('.') {
                text.trim_end_matches('0').trim_end_matches('.').into()
            } else {
                text
            }
        }
        _ => value.to_text(),
    })
}

/// The reverse of [`text`]. What is no Base64 stays as it is, and so shows as a difference.
pub(crate) fn restore(cell: Vec<u8>, data_type: &LogicalType) -> Vec<u8> {
    if is_bytes(data_type) { BASE64_STANDARD.decode(&cell).unwrap_or(cell) } else { cell }
}

/// Both servers read backslash escapes.
pub(crate) fn literal(text: Option<&str>) -> String {
    text.map_or("NULL".into(), |text| {
        format!("'{}'", text.replace('\\', r"\\").replace('\'', r"\'").replace('\0', r"\0"))
    })
}
