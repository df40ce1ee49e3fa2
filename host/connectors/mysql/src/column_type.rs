//! Reads a column's type as `information_schema.COLUMNS` spells it.

use millrace_model::{Encoding, LogicalType, Size};

/// A type as a user writes it, with its text in UTF-8.
pub fn parse_type(text: &str) -> Option<LogicalType> {
    let (text, end) = (text.trim(), text.trim().find('(').unwrap_or(text.trim().len()));
    let spelling = if text.contains('\'') {
        text[..end].to_lowercase() + &text[end..]
    } else {
        text.to_lowercase().replace(", ", ",")
    };
    let tail = spelling.rsplit(')').next().unwrap_or_default();
    match tail.split_once(' ') {
        _ if spelling == "boolean" => Some(LogicalType::Boolean),
        _ if matches!(&*spelling, "uuid" | "inet4" | "inet6") => None,
        Some((_, rest)) if rest != "unsigned" => None,
        _ => parse(&spelling, Some(Encoding::utf8()), None),
    }
}

/// `None` for a type that Millrace does not know.
pub(crate) fn parse(
    spelling: &str,
    encoding: Option<Encoding>,
    srid: Option<u32>,
) -> Option<LogicalType> {
    use LogicalType::*;
    let spelling = without_remark(spelling);
    let (name, rest) = spelling.split_at(spelling.find(['(', ' ']).unwrap_or(spelling.len()));
    match name {
        "enum" => return Some(Enum { members: labels(rest)?, encoding: encoding? }),
        "set" => return Some(Set { members: labels(rest)?, encoding: encoding? }),
        _ => {}
    }
    let arguments = match rest.strip_prefix('(') {
        Some(rest) => rest
            .split_once(')')?
            .0
            .split(',')
            .map(|n| n.parse().ok())
            .collect::<Option<Vec<u32>>>()?,
        None => Vec::new(),
    };
    let first = arguments.first().copied();
    let small = |index: usize, most: u8| {
        u8::try_from(*arguments.get(index).unwrap_or(&0)).ok().filter(|n| *n <= most)
    };
    let integer = |bits| Int { bits, signed: !rest.contains("unsigned") };
    let text = |size| Some(Text { size, encoding: encoding.clone()? });
    Some(match name {
        "tinyint" => integer(8),
        "smallint" => integer(16),
        "mediumint" => integer(24),
        "int" => integer(32),
        "bigint" => integer(64),
        "bit" => Bit { width: small(0, 64)? },
        "year" => Year,
        "float" => Float,
        "double" => Double,
        "decimal" => {
            Decimal { precision: small(0, 65).filter(|n| *n > 0)?, scale: small(1, small(0, 65)?)? }
        }
        "date" => Date,
        "datetime" => DateTime { precision: small(0, 6)? },
        "timestamp" => Timestamp { precision: small(0, 6)? },
        "time" => Time { precision: small(0, 6)? },
        "char" => text(Size::Fixed(first?))?,
        "varchar" => text(Size::Varying(first?))?,
        "tinytext" | "text" | "mediumtext" | "longtext" => text(large(name))?,
        "binary" => Binary { size: Size::Fixed(first?) },
        "varbinary" => Binary { size: Size::Varying(first?) },
        "tinyblob" | "blob" | "mediumblob" | "longblob" => Binary { size: large(name) },
        "json" => Json,
        "uuid" => Text { size: Size::Fixed(36), encoding: Encoding::utf8() },
        "inet4" => Text { size: Size::Varying(15), encoding: Encoding::utf8() },
        "inet6" => Text { size: Size::Varying(39), encoding: Encoding::utf8() },
        "vector" => Vector { dimensions: first? },
        "geometrycollection" | "geomcollection" => {
            Geometry { shape: "geomcollection".into(), srid }
        }
        "geometry" | "point" | "linestring" | "polygon" | "multipoint" | "multilinestring"
        | "multipolygon" => Geometry { shape: name.into(), srid },
        _ => return None,
    })
}

/// Servers add a comment to a type that is compressed, or stored in an old format.
fn without_remark(spelling: &str) -> &str {
    spelling
        .strip_suffix("*/")
        .and_then(|rest| rest.rsplit_once(" /*"))
        .map_or(spelling, |(kind, _)| kind)
}

/// The spelling of a type, if it says more than the logical type: ZEROFILL, the width of a boolean,
/// the digits of a float, or which type a text stands for. It goes into DDL, so only plain words pass.
pub(crate) fn declared(spelling: &str, data_type: &LogicalType) -> Option<String> {
    use LogicalType::*;
    if matches!(spelling, "uuid" | "inet4" | "inet6") {
        return Some(spelling.to_ascii_uppercase());
    }
    // MySQL 8 shows no other display width, whatever the DDL has said.
    if matches!(data_type, Int { .. })
        && spelling != "tinyint(1)"
        && !spelling.ends_with("zerofill")
    {
        return None;
    }
    let words =
        |rest: &str| rest.split(' ').all(|word| matches!(word, "" | "unsigned" | "zerofill"));
    let suffix = spelling
        .trim_start_matches(char::is_alphabetic)
        .trim_start_matches(|c| "(0123456789,)".contains(c));
    let says_more = !spelling.eq_ignore_ascii_case(&data_type.to_string());
    (matches!(data_type, Int { .. } | Float | Double | Decimal { .. })
        && says_more
        && words(suffix))
    .then(|| spelling.to_ascii_uppercase())
}

fn large(name: &str) -> Size {
    Size::Large(match &name[..name.len() - 4] {
        "tiny" => 0xFF,
        "" => 0xFFFF,
        "medium" => 0xFF_FFFF,
        _ => u32::MAX,
    })
}

/// The labels of `('a','it''s')`.
fn labels(list: &str) -> Option<Vec<String>> {
    let mut characters = list.strip_prefix('(')?.chars().peekable();
    let mut labels = Vec::new();
    loop {
        characters.next_if_eq(&'\'')?;
        let mut label = String::new();
        loop {
            label.push(match characters.next()? {
                '\'' if characters.next_if_eq(&'\'').is_none() => break,
                '\\' => match characters.next()? {
                    '0' => '\0',
                    'n' => '\n',
                    'r' => '\r',
                    other => other,
                },
                other => other,
            });
        }
        labels.push(label);
        match characters.next()? {
            ',' => {}
            ')' => return Some(labels),
            _ => return None,
        }
    }
}
