//! Types by their names in MySQL.

use std::fmt;
use std::str::FromStr;

use crate::{DataType, IntegerType, Size, TextType};

const INTEGERS: [(&str, u8); 6] = [
    ("TINYINT", 8),
    ("SMALLINT", 16),
    ("MEDIUMINT", 24),
    ("INT", 32),
    ("INTEGER", 32),
    ("BIGINT", 64),
];
const LARGE: [(&str, u32); 4] =
    [("TINY", 0xFF), ("", 0xFFFF), ("MEDIUM", 0xFF_FFFF), ("LONG", u32::MAX)];

/// Reads `BIGINT UNSIGNED`, `DECIMAL(10,2)`, `VARCHAR(50)`, `DATETIME(3)` and the like.
impl FromStr for DataType {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse(&text.trim().to_uppercase()).ok_or_else(|| {
            format!("`{text}` is no type; write one as in MySQL, such as BIGINT, DECIMAL(10,2), VARCHAR(50) or DATETIME(6)")
        })
    }
}

fn parse(text: &str) -> Option<DataType> {
    if let Some(&(_, bits)) =
        INTEGERS.iter().find(|(name, _)| *name == text.trim_end_matches(" UNSIGNED"))
    {
        return Some(DataType::Integer(IntegerType { bits, signed: !text.ends_with("UNSIGNED") }));
    }
    let (name, numbers): (_, Vec<u32>) = match text.split_once('(') {
        Some((name, rest)) => {
            let numbers =
                rest.strip_suffix(')')?.split(',').map(|number| number.trim().parse().ok());
            (name.trim_end(), numbers.collect::<Option<_>>()?)
        }
        None => (text, Vec::new()),
    };
    let text = |size| DataType::Text(TextType { size, encoding: None });
    let large = |family| {
        LARGE
            .iter()
            .find(|(prefix, _)| name.strip_suffix(family) == Some(prefix))
            .map(|(_, bytes)| Size::Large(*bytes))
    };
    let places = numbers.first().map_or(0, |places| *places as u8);
    Some(match (name, numbers.as_slice()) {
        ("BOOLEAN" | "BOOL", []) => DataType::Boolean,
        ("BIT", [bits @ 1..=64]) => DataType::Bit(*bits as u8),
        ("YEAR", []) => DataType::Year,
        ("FLOAT", []) => DataType::Float,
        ("DOUBLE", []) => DataType::Double,
        ("DECIMAL", [precision @ 1..=65]) => DataType::decimal(*precision as u8, 0),
        ("DECIMAL", [precision @ 1..=65, scale @ 0..=30]) if scale <= precision => {
            DataType::decimal(*precision as u8, *scale as u8)
        }
        ("DATE", []) => DataType::Date,
        ("DATETIME", [] | [0..=6]) => DataType::Datetime(places),
        ("TIMESTAMP", [] | [0..=6]) => DataType::Timestamp(places),
        ("TIME", [] | [0..=6]) => DataType::Time(places),
        ("CHAR", [length]) => text(Size::Fixed(*length)),
        ("VARCHAR", [length]) => text(Size::Varying(*length)),
        ("BINARY", [length]) => DataType::Binary(Size::Fixed(*length)),
        ("VARBINARY", [length]) => DataType::Binary(Size::Varying(*length)),
        ("JSON", []) => DataType::Json,
        ("VECTOR", [dimensions]) => DataType::Vector(*dimensions),
        (_, []) => large("TEXT").map(text).or_else(|| large("BLOB").map(DataType::Binary))?,
        _ => return None,
    })
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sized = |size: &Size, short: &str, long: &str| match size {
            Size::Fixed(length) => format!("{short}({length})"),
            Size::Varying(length) => format!("VAR{short}({length})"),
            Size::Large(bytes) => format!(
                "{}{long}",
                LARGE.iter().find(|(_, most)| bytes <= most).map_or("", |large| large.0)
            ),
        };
        f.write_str(&match self {
            DataType::Boolean => "BOOLEAN".into(),
            DataType::Integer(IntegerType { bits, signed }) => {
                let name = INTEGERS
                    .iter()
                    .find(|(_, size)| size == bits)
                    .map_or("INT", |integer| integer.0);
                format!("{name}{}", if *signed { "" } else { " UNSIGNED" })
            }
            DataType::Bit(bits) => format!("BIT({bits})"),
            DataType::Year => "YEAR".into(),
            DataType::Float => "FLOAT".into(),
            DataType::Double => "DOUBLE".into(),
            DataType::Decimal(decimal) => {
                format!("DECIMAL({},{})", decimal.precision, decimal.scale)
            }
            DataType::Date => "DATE".into(),
            DataType::Datetime(places) => format!("DATETIME({places})"),
            DataType::Timestamp(places) => format!("TIMESTAMP({places})"),
            DataType::Time(places) => format!("TIME({places})"),
            DataType::Text(text) => sized(&text.size, "CHAR", "TEXT"),
            DataType::Binary(size) => sized(size, "BINARY", "BLOB"),
            DataType::Enumeration(_) => "ENUM".into(),
            DataType::Set(_) => "SET".into(),
            DataType::Json => "JSON".into(),
            DataType::Geometry(geometry) => geometry.shape.to_uppercase(),
            DataType::Vector(dimensions) => format!("VECTOR({dimensions})"),
        })
    }
}
