//! Values as SQL literals, for sessions in utf8mb4 with backslash escapes on.

use millrace_model::{Cells, LogicalType, Schema, Value};

use crate::QUOTE;

/// Far more would exceed the range optimizer's memory, and the server would scan the table.
const KEYS_IN_A_CONDITION: usize = 1000;

pub(crate) fn string(text: &str) -> String {
    let mut out = Vec::new();
    write_quoted(&mut out, text.as_bytes());
    String::from_utf8_lossy(&out).into_owned()
}

/// Quoted strings with commas between them.
pub(crate) fn strings(texts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    texts.into_iter().map(|text| string(text.as_ref())).collect::<Vec<_>>().join(",")
}

pub(crate) fn hexadecimal(bytes: &[u8]) -> String {
    let digit = |nibble: u8| char::from(b"0123456789abcdef"[usize::from(nibble)]);
    bytes.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]).collect()
}

pub(crate) fn write_value(out: &mut Vec<u8>, value: Value) {
    match value {
        Value::Text(text) => write_quoted(out, text.as_bytes()),
        Value::Bytes(bytes) => {
            out.extend_from_slice(b"_binary");
            write_quoted(out, bytes);
        }
        Value::Date(_) | Value::DateTime { .. } | Value::Time { .. } => {
            out.push(b'\'');
            value.write_text(out);
            out.push(b'\'');
        }
        Value::Null | Value::Int(_) | Value::UInt(_) | Value::Float(_) | Value::Decimal { .. } => {
            value.write_text(out)
        }
    }
}

/// Conditions that between them find the rows which are equal in `columns` to one of `count` rows of `cells`.
pub(crate) fn matching(
    schema: &Schema,
    columns: &[usize],
    cells: &[Cells],
    count: usize,
) -> Vec<Vec<u8>> {
    let names = QUOTE.list(columns.iter().map(|&column| &schema.columns[column].name));
    let condition = |first: usize| {
        let mut sql = format!("({names}) IN (").into_bytes();
        for row in first..count.min(first + KEYS_IN_A_CONDITION) {
            sql.extend(if row == first { "(" } else { ",(" }.bytes());
            for &column in columns {
                write_comparable(
                    &mut sql,
                    cells[column].get(row),
                    &schema.columns[column].data_type,
                );
                sql.push(b',');
            }
            sql.pop();
            sql.push(b')');
        }
        sql.push(b')');
        sql
    };
    (0..count).step_by(KEYS_IN_A_CONDITION).map(condition).collect()
}

/// A literal that compares with a column of `data_type` under that column's collation.
fn write_comparable(out: &mut Vec<u8>, value: Value, data_type: &LogicalType) {
    match (value, data_type.raw_charset()) {
        (Value::Bytes(bytes), Some(charset)) => {
            out.extend(format!("_{charset} x'{}'", hexadecimal(bytes)).bytes())
        }
        _ => write_value(out, value),
    }
}

fn write_quoted(out: &mut Vec<u8>, bytes: &[u8]) {
    out.push(b'\'');
    write_escaped(out, bytes, |byte| match byte {
        b'\\' | b'\'' => Some(byte),
        0 => Some(b'0'),
        b'\n' => Some(b'n'),
        b'\r' => Some(b'r'),
        _ => None,
    });
    out.push(b'\'');
}

/// Appends `bytes`, with a backslash and its letter in place of each byte that has one.
#[inline]
pub(crate) fn write_escaped(
    out: &mut Vec<u8>,
    mut bytes: &[u8],
    letter: impl Fn(u8) -> Option<u8>,
) {
    while let Some((index, letter)) =
        bytes.iter().enumerate().find_map(|(i, byte)| Some((i, letter(*byte)?)))
    {
        out.extend_from_slice(&bytes[..index]);
        out.extend_from_slice(&[b'\\', letter]);
        bytes = &bytes[index + 1..];
    }
    out.extend_from_slice(bytes);
}
