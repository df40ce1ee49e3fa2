//! Reads single values out of a column, for sinks that write row by row and for messages.

use std::fmt;
use std::io::Write;

use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{Array, ArrayRef, BinaryArray, BooleanArray, RecordBatch, StringArray};
use arrow_buffer::{NullBuffer, i256};
use arrow_schema::DataType;

use crate::extremes;
use crate::{LogicalType, Schema, decimal, temporal};

/// One value, borrowed from its array.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    Int(i64),
    UInt(u64),
    /// A FLOAT is widened, which is exact.
    Float(f64),
    Decimal {
        unscaled: i256,
        scale: u8,
    },
    Date(i32),
    /// A TIMESTAMP is given as its DATETIME in UTC.
    DateTime {
        packed: i64,
        precision: u8,
    },
    Time {
        micros: i64,
        precision: u8,
    },
    Text(&'a str),
    Bytes(&'a [u8]),
}

/// A column whose Arrow type has been looked up once.
pub struct Cells<'a> {
    nulls: Option<&'a NullBuffer>,
    values: Values<'a>,
}

enum Values<'a> {
    Boolean(&'a BooleanArray),
    I8(&'a [i8]),
    I16(&'a [i16]),
    I32(&'a [i32]),
    I64(&'a [i64]),
    U8(&'a [u8]),
    U16(&'a [u16]),
    U32(&'a [u32]),
    U64(&'a [u64]),
    F32(&'a [f32]),
    F64(&'a [f64]),
    Decimal128(&'a [i128], u8),
    Decimal256(&'a [i256], u8),
    Date(&'a [i32]),
    DateTime(&'a [i64], u8),
    Timestamp(&'a [i64], u8),
    Time(&'a [i64], u8),
    Text(&'a StringArray),
    Bytes(&'a BinaryArray),
}

impl<'a> Cells<'a> {
    /// `array` must have the Arrow type of `logical`, or be its text in UTF-8.
    pub fn new(array: &'a ArrayRef, logical: &LogicalType) -> Self {
        fn slice<T: ArrowPrimitiveType>(array: &ArrayRef) -> &[T::Native] {
            array.as_primitive::<T>().values()
        }
        use {DataType as Arrow, LogicalType as Logical};
        let values = match (logical, array.data_type()) {
            (_, Arrow::Utf8) => Values::Text(array.as_string()),
            (Logical::Date, _) => Values::Date(slice::<Int32Type>(array)),
            (Logical::DateTime { precision }, _) => {
                Values::DateTime(slice::<Int64Type>(array), *precision)
            }
            (Logical::Timestamp { precision }, _) => {
                Values::Timestamp(slice::<Int64Type>(array), *precision)
            }
            (Logical::Time { precision }, _) => Values::Time(slice::<Int64Type>(array), *precision),
            (_, Arrow::Boolean) => Values::Boolean(array.as_boolean()),
            (_, Arrow::Int8) => Values::I8(slice::<Int8Type>(array)),
            (_, Arrow::Int16) => Values::I16(slice::<Int16Type>(array)),
            (_, Arrow::Int32) => Values::I32(slice::<Int32Type>(array)),
            (_, Arrow::Int64) => Values::I64(slice::<Int64Type>(array)),
            (_, Arrow::UInt8) => Values::U8(slice::<UInt8Type>(array)),
            (_, Arrow::UInt16) => Values::U16(slice::<UInt16Type>(array)),
            (_, Arrow::UInt32) => Values::U32(slice::<UInt32Type>(array)),
            (_, Arrow::UInt64) => Values::U64(slice::<UInt64Type>(array)),
            (_, Arrow::Float32) => Values::F32(slice::<Float32Type>(array)),
            (_, Arrow::Float64) => Values::F64(slice::<Float64Type>(array)),
            (_, Arrow::Decimal128(_, scale)) => {
                Values::Decimal128(slice::<Decimal128Type>(array), *scale as u8)
            }
            (_, Arrow::Decimal256(_, scale)) => {
                Values::Decimal256(slice::<Decimal256Type>(array), *scale as u8)
            }
            _ => Values::Bytes(array.as_binary()),
        };
        Cells { nulls: array.nulls(), values }
    }

    /// The first `rows` values as [`Value::write_text`] writes them; `None` for NULL.
    pub fn texts(&self, rows: usize) -> Vec<Option<Vec<u8>>> {
        (0..rows).map(|row| self.get(row).cell()).collect()
    }

    /// Every column of a batch.
    pub fn of(rows: &'a RecordBatch, schema: &Schema) -> Vec<Self> {
        let columns = rows.columns().iter().zip(&schema.columns);
        columns.map(|(array, column)| Cells::new(array, &column.data_type)).collect()
    }

    #[inline]
    pub fn get(&self, row: usize) -> Value<'a> {
        if self.nulls.is_some_and(|nulls| nulls.is_null(row)) {
            return Value::Null;
        }
        match self.values {
            Values::Boolean(values) => Value::Int(values.value(row).into()),
            Values::I8(values) => Value::Int(values[row].into()),
            Values::I16(values) => Value::Int(values[row].into()),
            Values::I32(values) => Value::Int(values[row].into()),
            Values::I64(values) => Value::Int(values[row]),
            Values::U8(values) => Value::UInt(values[row].into()),
            Values::U16(values) => Value::UInt(values[row].into()),
            Values::U32(values) => Value::UInt(values[row].into()),
            Values::U64(values) => Value::UInt(values[row]),
            Values::F32(values) => Value::Float(values[row].into()),
            Values::F64(values) => Value::Float(values[row]),
            Values::Decimal128(values, _) if values[row] == extremes::NAN_128 => Value::Text("NaN"),
            Values::Decimal256(values, _) if values[row] == extremes::NAN_256 => Value::Text("NaN"),
            Values::Decimal128(values, scale) => {
                Value::Decimal { unscaled: i256::from_i128(values[row]), scale }
            }
            Values::Decimal256(values, scale) => Value::Decimal { unscaled: values[row], scale },
            Values::Date(values) => Value::Date(values[row]),
            Values::DateTime(values, precision) => {
                Value::DateTime { packed: values[row], precision }
            }
            Values::Timestamp(values, precision) => {
                Value::DateTime { packed: temporal::timestamp_to_datetime(values[row]), precision }
            }
            Values::Time(values, precision) => Value::Time { micros: values[row], precision },
            Values::Text(values) => Value::Text(values.value(row)),
            Values::Bytes(values) => Value::Bytes(values.value(row)),
        }
    }
}

impl<'a> Value<'a> {
    /// Appends the value as MySQL prints it, unquoted; a float in its shortest exact form.
    #[inline]
    pub fn write_text(self, out: &mut Vec<u8>) {
        match self {
            Value::Null => out.extend_from_slice(b"NULL"),
            Value::Int(value) => {
                out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes())
            }
            Value::UInt(value) => {
                out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes())
            }
            // Writing to a vector cannot fail.
            Value::Float(value) => drop(write!(out, "{value:e}")),
            Value::Decimal { unscaled, scale } => decimal::write_decimal(out, unscaled, scale),
            Value::Date(date @ ..0) => {
                extremes::write_days(out, extremes::days_of(date).unwrap_or(date))
            }
            Value::DateTime { packed: packed @ ..0, .. } => {
                extremes::write_micros(out, extremes::micros_of(packed).unwrap_or(packed))
            }
            Value::Date(date) => temporal::write_date(out, date),
            Value::DateTime { packed, precision } => {
                temporal::write_datetime(out, packed, precision)
            }
            Value::Time { micros, precision } => temporal::write_time(out, micros, precision),
            Value::Text(text) => out.extend_from_slice(text.as_bytes()),
            Value::Bytes(bytes) => out.extend_from_slice(bytes),
        }
    }

    pub fn to_text(self) -> String {
        let mut text = Vec::new();
        self.write_text(&mut text);
        String::from_utf8_lossy(&text).into_owned()
    }

    /// As [`Value::write_text`] writes it; `None` for NULL.
    pub fn cell(self) -> Option<Vec<u8>> {
        let mut text = Vec::new();
        self.write_text(&mut text);
        (self != Value::Null).then_some(text)
    }

    pub fn integer(self) -> Option<i128> {
        match self {
            Value::Int(value) => Some(value.into()),
            Value::UInt(value) => Some(value.into()),
            _ => None,
        }
    }

    pub fn bytes(self) -> Option<&'a [u8]> {
        match self {
            Value::Text(text) => Some(text.as_bytes()),
            Value::Bytes(bytes) => Some(bytes),
            _ => None,
        }
    }
}

/// The value for a message: quoted like SQL, and cut short when long.
impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 64;
        let more = |length: usize| if length > SHOWN { "..." } else { "" };
        match *self {
            Value::Null | Value::Int(_) | Value::UInt(_) | Value::Decimal { .. } => {
                f.write_str(&self.to_text())
            }
            Value::Float(value) => write!(f, "{value:?}"),
            Value::Text(text) => {
                let shown: String = text.chars().take(SHOWN).collect();
                write!(f, "'{}'{}", shown.escape_debug(), more(text.chars().count()))
            }
            Value::Bytes(bytes) if bytes.iter().all(|byte| matches!(byte, b' '..=b'~')) => {
                Value::Text(&String::from_utf8_lossy(bytes)).fmt(f)
            }
            Value::Bytes(bytes) => {
                f.write_str("x'")?;
                bytes.iter().take(SHOWN).try_for_each(|byte| write!(f, "{byte:02X}"))?;
                write!(f, "'{}", more(bytes.len()))
            }
            _ => write!(f, "'{}'", self.to_text()),
        }
    }
}

/// Sets `key` to bytes that are equal exactly when the row's values in `parts` are.
pub fn write_key(key: &mut Vec<u8>, parts: &[Cells], row: usize) {
    key.clear();
    for value in parts.iter().map(|part| part.get(row)) {
        value.write_text(key);
        // Where each part ends keeps ('ab', 'c') apart from ('a', 'bc'), and NULL from 'NULL'.
        let end = if value == Value::Null { u32::MAX } else { key.len() as u32 };
        key.extend(end.to_le_bytes());
    }
}

/// Names a row by its key, as in `tenant = 1, id = 4812`.
pub fn describe_key(schema: &Schema, rows: &RecordBatch, row: usize) -> String {
    let parts = schema.key_columns().into_iter().map(|index| {
        let column = &schema.columns[index];
        let value = Cells::new(rows.column(index), &column.data_type).get(row);
        format!("{} = {value}", column.name)
    });
    match parts.collect::<Vec<_>>().join(", ") {
        key if key.is_empty() => "a row of a table without a key".into(),
        key => key,
    }
}
