//! One value as JSON: as Flink CDC writes it, or beside a schema as Debezium does.

use arrow_buffer::i256;
use base64::prelude::{BASE64_STANDARD, Engine};
use millrace_model::temporal::{epoch_days, epoch_micros};
use millrace_model::{Column, LogicalType, Value, ZeroDates};
use serde_json::json;

/// How a column's values are written.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    /// A number as a number, bytes in Base64, and all else as MySQL's text.
    Plain,
    Boolean,
    /// With just the digits that tell it from other numbers of 32 bits.
    Float,
    /// MySQL's text in UTC, and a `Z`.
    Instant,
    Days,
    Millis,
    Micros,
    Iso,
    /// The unscaled number in as few big-endian bytes as hold it.
    Decimal,
    /// This many bytes, little-endian.
    Bits(usize),
    Geometry,
    Floats,
}

pub(crate) fn plain_form(data_type: &LogicalType) -> Form {
    match data_type {
        LogicalType::Boolean => Form::Boolean,
        LogicalType::Float => Form::Float,
        LogicalType::Timestamp { .. } => Form::Instant,
        _ => Form::Plain,
    }
}

/// With the field of Kafka Connect's schema that says so.
pub(crate) fn debezium_form(column: &Column, zero_dates: ZeroDates) -> (Form, serde_json::Value) {
    use LogicalType::*;
    let bare = |kind: &str| (Form::Plain, json!({ "type": kind }));
    let named = |form, kind: &str, name: &str| {
        (form, json!({ "type": kind, "name": format!("io.debezium.{name}"), "version": 1 }))
    };
    let with = |(form, mut field): (Form, serde_json::Value), key: &str, value| {
        field[key] = value;
        (form, field)
    };
    let decimal = |precision: u8, scale: u8| {
        let parameters = json!({ "scale": scale.to_string(), "connect.decimal.precision": precision.to_string() });
        let name = "org.apache.kafka.connect.data.Decimal";
        (
            Form::Decimal,
            json!({ "type": "bytes", "name": name, "version": 1, "parameters": parameters }),
        )
    };
    let (data_type, native) =
        (&column.data_type, column.native.as_ref().map(|native| &*native.base));
    match *data_type {
        _ if data_type.has_date() && zero_dates == ZeroDates::Text => bare("string"),
        Boolean | Bit { width: 1 } => (Form::Boolean, json!({ "type": "boolean" })),
        Int { bits: 8, .. } | Int { bits: 16, signed: true } => bare("int16"),
        Int { bits: 16 | 24, .. } | Int { bits: 32, signed: true } => bare("int32"),
        Int { bits: 64, signed: false } => decimal(20, 0),
        Int { .. } => bare("int64"),
        Bit { width } => with(
            named(Form::Bits(width.div_ceil(8).into()), "bytes", "data.Bits"),
            "parameters",
            json!({ "length": width.to_string() }),
        ),
        Year => named(Form::Plain, "int32", "time.Year"),
        Float => (Form::Float, json!({ "type": "float" })),
        Double => bare("double"),
        Decimal { precision, scale } => decimal(precision, scale),
        Date => named(Form::Days, "int32", "time.Date"),
        DateTime { precision: ..=3 } => named(Form::Millis, "int64", "time.Timestamp"),
        DateTime { .. } => named(Form::Micros, "int64", "time.MicroTimestamp"),
        Timestamp { .. } => named(Form::Iso, "string", "time.ZonedTimestamp"),
        // Debezium's connector for MySQL has microseconds for every time, and that for PostgreSQL has not.
        Time { precision: ..=3 } if native.is_some() => named(Form::Millis, "int32", "time.Time"),
        Time { .. } => named(Form::Micros, "int64", "time.MicroTime"),
        Text { .. } if native == Some("uuid") => named(Form::Plain, "string", "data.Uuid"),
        Text { .. } if native == Some("json") => named(Form::Plain, "string", "data.Json"),
        Text { .. } | Enum { .. } | Set { .. } => bare("string"),
        Binary { .. } => bare("bytes"),
        Json => named(Form::Plain, "string", "data.Json"),
        Geometry { .. } => {
            let fields = json!([{ "type": "bytes", "optional": false, "field": "wkb" }, { "type": "int32", "optional": true, "field": "srid" }]);
            with(named(Form::Geometry, "struct", "data.geometry.Geometry"), "fields", fields)
        }
        Vector { .. } => with(
            named(Form::Floats, "array", "data.FloatVector"),
            "items",
            json!({ "type": "float", "optional": false }),
        ),
    }
}

pub(crate) fn write_string(out: &mut Vec<u8>, text: &str) {
    // Writing to memory cannot fail.
    let _ = serde_json::to_writer(out, text);
}

fn write_base64(out: &mut Vec<u8>, bytes: &[u8]) {
    let start = out.len() + 1;
    out.resize(start + bytes.len().div_ceil(3) * 4 + 1, b'"');
    let _ = BASE64_STANDARD.encode_slice(bytes, &mut out[start..]);
}

fn write_unscaled(out: &mut Vec<u8>, number: i256) {
    let bytes = number.to_be_bytes();
    let is_padding = |pair: &&[u8]| matches!(pair, [0, 0..=0x7F] | [0xFF, 0x80..=0xFF]);
    write_base64(out, &bytes[bytes.windows(2).take_while(is_padding).count()..]);
}

fn write_quoted(out: &mut Vec<u8>, value: Value, end: &[u8]) {
    out.push(b'"');
    value.write_text(out);
    out.extend_from_slice(end);
}

/// `None`, with nothing written, for a value that the form cannot hold.
pub(crate) fn write(out: &mut Vec<u8>, value: Value, form: Form) -> Option<()> {
    match (value, form) {
        (Value::Null, _) => out.extend_from_slice(b"null"),
        (Value::Text(text), _) => write_string(out, text),
        (Value::Float(float), _) if !float.is_finite() => return None,
        (Value::Float(float), Form::Float) => serde_json::to_writer(out, &(float as f32)).ok()?,
        (_, Form::Boolean) => {
            out.extend_from_slice(if value.integer()? == 0 { b"false" } else { b"true" })
        }
        (Value::Date(date), Form::Days) => Value::Int(epoch_days(date)?.into()).write_text(out),
        (Value::DateTime { packed, .. }, Form::Millis) => {
            Value::Int(epoch_micros(packed)? / 1000).write_text(out)
        }
        (Value::DateTime { packed, .. }, Form::Micros) => {
            Value::Int(epoch_micros(packed)?).write_text(out)
        }
        (Value::Time { micros, .. }, Form::Millis) => Value::Int(micros / 1000).write_text(out),
        (Value::Time { micros, .. }, Form::Micros) => Value::Int(micros).write_text(out),
        (Value::DateTime { packed, .. }, Form::Iso) => {
            let space = epoch_micros(packed).map(|_| out.len() + r#""2000-01-01"#.len())?;
            write_quoted(out, value, b"Z\"");
            out[space] = b'T';
        }
        (_, Form::Instant) => write_quoted(out, value, b"Z\""),
        (Value::Date(_) | Value::DateTime { .. } | Value::Time { .. }, _) => {
            write_quoted(out, value, b"\"")
        }
        (Value::Decimal { unscaled, .. }, Form::Decimal) => write_unscaled(out, unscaled),
        (Value::UInt(number), Form::Decimal) => write_unscaled(out, i256::from_i128(number.into())),
        (Value::UInt(bits), Form::Bits(length)) => write_base64(out, &bits.to_le_bytes()[..length]),
        (Value::Bytes(bytes), Form::Geometry) => {
            let (srid, shape) = bytes.split_first_chunk()?;
            out.extend_from_slice(br#"{"wkb":"#);
            write_base64(out, shape);
            out.extend(
                format!(
                    r#","srid":{}}}"#,
                    json!(Some(u32::from_le_bytes(*srid)).filter(|srid| *srid != 0))
                )
                .bytes(),
            );
        }
        (Value::Bytes(bytes), Form::Floats) => {
            let floats =
                Vec::from_iter(bytes.as_chunks().0.iter().map(|word| f32::from_le_bytes(*word)));
            floats
                .iter()
                .all(|float| float.is_finite())
                .then(|| serde_json::to_writer(out, &floats))?
                .ok()?;
        }
        (Value::Bytes(bytes), _) => write_base64(out, bytes),
        (Value::Int(_) | Value::UInt(_) | Value::Float(_) | Value::Decimal { .. }, _) => {
            value.write_text(out)
        }
    }
    Some(())
}
