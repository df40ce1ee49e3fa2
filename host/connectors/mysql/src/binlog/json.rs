//! MySQL's binary JSON, its partial updates, and the text that the server prints for it.

use std::fmt::{self, Display, Write};

use base64::Engine;
use millrace_model::{Value, temporal};

use super::values;
use crate::bytes::Bytes;
use crate::json_double;

/// The server allows 100.
const MAX_DEPTH: usize = 128;

pub(super) enum Json {
    /// As it prints.
    Scalar(String),
    Double(String),
    Array(Vec<Json>),
    /// Sorted by the length of the name, and then by the name.
    Object(Vec<(String, Json)>),
}

enum Leg {
    Member(String),
    Index(usize),
    FromEnd(usize),
}

impl Json {
    pub(super) fn parse(document: &[u8]) -> Option<Json> {
        // Offsets could point at the same bytes again and again; a true document reads each once.
        let mut budget = document.len();
        match document.split_first() {
            Some((&kind, value)) => Json::value(kind, value, 0, &mut budget),
            None => Some(Json::Scalar("null".into())),
        }
    }

    fn value(kind: u8, data: &[u8], depth: usize, budget: &mut usize) -> Option<Json> {
        let mut bytes = Bytes(data);
        *budget = budget.checked_sub(1)?;
        let mut counted = |bytes: &mut Bytes| {
            let value = variable(bytes)?.to_vec();
            *budget = budget.checked_sub(value.len())?;
            Some(value)
        };
        Some(Json::Scalar(match kind {
            0..=3 if depth < MAX_DEPTH => return Json::container(kind, data, depth, budget),
            4 => (*["null", "true", "false"].get(usize::from(bytes.byte()?))?).into(),
            5 => (bytes.little(2)? as i16).to_string(),
            6 => bytes.little(2)?.to_string(),
            7 => (bytes.little(4)? as i32).to_string(),
            8 => bytes.little(4)?.to_string(),
            9 => (bytes.little(8)? as i64).to_string(),
            10 => bytes.little(8)?.to_string(),
            11 => return json_double::print(f64::from_bits(bytes.little(8)?)).map(Json::Double),
            12 => quoted(str::from_utf8(&counted(&mut bytes)?).ok()?),
            15 => opaque(bytes.byte()?, &counted(&mut bytes)?)?,
            _ => return None,
        }))
    }

    fn container(kind: u8, data: &[u8], depth: usize, budget: &mut usize) -> Option<Json> {
        let (is_object, width) = (kind < 2, if kind & 1 == 1 { 4 } else { 2 });
        let mut header = Bytes(data);
        let count = header.little(width)?;
        header.take(width)?;
        let mut names = Vec::new();
        for _ in 0..if is_object { count } else { 0 } {
            let (offset, length) = (header.little(width)? as usize, header.little(2)? as usize);
            *budget = budget.checked_sub(length)?;
            names.push(str::from_utf8(data.get(offset..)?.get(..length)?).ok()?.to_owned());
        }
        let mut items = Vec::new();
        for _ in 0..count {
            let (kind, slot) = (header.byte()?, header.take(width)?);
            let inline = matches!((kind, width), (4..=6, _) | (7 | 8, 4));
            let value =
                if inline { slot } else { data.get(Bytes(slot).little(width)? as usize..)? };
            items.push(Json::value(kind, value, depth + 1, budget)?);
        }
        Some(if is_object {
            Json::Object(names.into_iter().zip(items).collect())
        } else {
            Json::Array(items)
        })
    }

    /// Has whole doubles print as integers.
    pub(super) fn drop_zero_fractions(&mut self) {
        match self {
            Json::Scalar(_) => {}
            Json::Double(text) => text.truncate(text.strip_suffix(".0").unwrap_or(text).len()),
            Json::Array(items) => items.iter_mut().for_each(Json::drop_zero_fractions),
            Json::Object(members) => {
                members.iter_mut().for_each(|(_, item)| item.drop_zero_fractions())
            }
        }
    }

    /// Applies the differences that `binlog_row_value_options = PARTIAL_JSON` logs.
    pub(super) fn patch(&mut self, differences: &[u8]) -> Option<()> {
        const REPLACE: u8 = 0;
        const INSERT: u8 = 1;
        const REMOVE: u8 = 2;
        let mut bytes = Bytes(differences);
        while let Some(operation) = bytes.byte() {
            let mut legs = path(str::from_utf8(bytes.packed_prefixed()?).ok()?)?;
            let value = if operation == REMOVE {
                None
            } else {
                Some(Json::parse(bytes.packed_prefixed()?)?)
            };
            let last = if operation == REPLACE { None } else { Some(legs.pop()?) };
            match (operation, legs.iter().try_fold(&mut *self, Json::child)?, last, value) {
                (REPLACE, target, _, Some(value)) => *target = value,
                (INSERT | REMOVE, Json::Object(members), Some(Leg::Member(name)), value) => {
                    members.retain(|(key, _)| *key != name);
                    let place =
                        members.partition_point(|(key, _)| (key.len(), key) < (name.len(), &name));
                    members.splice(place..place, value.map(|value| (name, value)));
                }
                (INSERT, Json::Array(items), Some(leg), Some(value)) => {
                    items.insert(leg.index(items.len())?.min(items.len()), value)
                }
                (REMOVE, Json::Array(items), Some(leg), _) => {
                    drop(items.remove(leg.index(items.len()).filter(|index| *index < items.len())?))
                }
                _ => return None,
            }
        }
        Some(())
    }

    fn child(&mut self, leg: &Leg) -> Option<&mut Json> {
        match (self, leg) {
            (Json::Object(members), Leg::Member(name)) => {
                members.iter_mut().find(|(key, _)| key == name).map(|(_, value)| value)
            }
            (Json::Array(items), leg) => {
                leg.index(items.len()).and_then(|index| items.get_mut(index))
            }
            // Anything else counts as an array of itself.
            (other, leg) => (leg.index(1)? == 0).then_some(other),
        }
    }
}

impl Leg {
    fn index(&self, length: usize) -> Option<usize> {
        match *self {
            Leg::Member(_) => None,
            Leg::Index(index) => Some(index),
            Leg::FromEnd(back) => Some(length.saturating_sub(back.saturating_add(1))),
        }
    }
}

/// The legs of a path such as `$.a."b c"[2]`.
fn path(text: &str) -> Option<Vec<Leg>> {
    let (mut rest, mut legs) = (text.strip_prefix('$')?, Vec::new());
    while !rest.is_empty() && legs.len() < MAX_DEPTH {
        if let Some((index, after)) = rest.strip_prefix('[').and_then(|inner| inner.split_once(']'))
        {
            legs.push(match index.strip_prefix("last") {
                Some("") => Leg::FromEnd(0),
                Some(back) => Leg::FromEnd(back.strip_prefix('-')?.parse().ok()?),
                None => Leg::Index(index.parse().ok()?),
            });
            rest = after;
            continue;
        }
        let member = rest.strip_prefix('.')?;
        let (name, length) = if member.starts_with('"') {
            let mut strings = serde_json::Deserializer::from_str(member).into_iter::<String>();
            (strings.next()?.ok()?, strings.byte_offset())
        } else {
            let length = member.find(['.', '[']).unwrap_or(member.len());
            (member[..length].into(), length)
        };
        legs.push(Leg::Member(name));
        rest = &member[length..];
    }
    rest.is_empty().then_some(legs)
}

/// Bytes after their length, which has seven bits to a byte.
fn variable<'a>(bytes: &mut Bytes<'a>) -> Option<&'a [u8]> {
    let mut length = 0;
    for shift in (0..35).step_by(7) {
        let byte = bytes.byte()?;
        length |= usize::from(byte & 0x7F) << shift;
        if byte < 0x80 {
            return bytes.take(length);
        }
    }
    None
}

/// A value of a SQL type, which `code` names.
fn opaque(code: u8, data: &[u8]) -> Option<String> {
    let packed = || Bytes(data).little(8).map(|packed| packed as i64);
    let parts =
        |packed: i64| (packed.unsigned_abs() >> 24, (packed.unsigned_abs() & 0xFF_FFFF) as i64);
    let datetime =
        || packed().map(parts).and_then(|(whole, micros)| values::datetime(whole, micros));
    let value = match (code, data) {
        (246, &[precision @ ..=81, scale, ref digits @ ..]) if scale <= precision => {
            return Some(
                Value::Decimal { unscaled: values::decimal(digits, precision, scale)?, scale }
                    .to_text(),
            );
        }
        (10, _) => Value::Date((datetime()? / temporal::DAY) as i32),
        (7 | 12, _) => Value::DateTime { packed: datetime()?, precision: 6 },
        (11, _) => {
            let (clock, micros) = parts(packed()?);
            Value::Time { micros: packed()?.signum() * values::time(clock, micros)?, precision: 6 }
        }
        _ => {
            let lines: Vec<_> =
                data.chunks(57).map(|line| base64::prelude::BASE64_STANDARD.encode(line)).collect();
            return Some(quoted(&format!("base64:type{code}:{}", lines.join("\n"))));
        }
    };
    Some(quoted(&value.to_text()))
}

/// The server escapes the same characters, in the same way.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

impl Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let comma = |index: usize| if index > 0 { ", " } else { "" };
        match self {
            Json::Scalar(text) | Json::Double(text) => f.write_str(text),
            Json::Array(items) => {
                f.write_char('[')?;
                items
                    .iter()
                    .enumerate()
                    .try_for_each(|(index, item)| write!(f, "{}{item}", comma(index)))?;
                f.write_char(']')
            }
            Json::Object(members) => {
                f.write_char('{')?;
                for (index, (name, value)) in members.iter().enumerate() {
                    write!(f, "{}{}: {value}", comma(index), quoted(name))?;
                }
                f.write_char('}')
            }
        }
    }
}
