//! Builds Arrow arrays from the server's values: in the binary format of COPY, and in the text of the log.

use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::types::{Float32Type, Float64Type, Int16Type, Int32Type, Int64Type};
use arrow_array::{
    ArrayRef, ArrowPrimitiveType, BinaryArray, BooleanArray, Decimal128Array, PrimitiveArray,
    RecordBatch, StringArray,
};
use arrow_buffer::{NullBuffer, NullBufferBuilder, OffsetBuffer, i256};
use arrow_schema::{DataType, SchemaRef};
use millrace_model::{
    Column, LogicalType, NativeType, decimal_array, extremes, parse_decimal, record_batch, temporal,
};

const NUMERIC_NEGATIVE: u16 = 0x4000;
const NUMERIC_NAN: u16 = 0xC000;
const HEXADECIMAL: &[u8; 16] = b"0123456789abcdef";

pub(super) struct ColumnBuilder {
    values: Values,
    nulls: NullBufferBuilder,
    arrow: DataType,
}

enum Values {
    Boolean(Vec<bool>),
    Int16(Vec<i16>),
    Int32(Vec<i32>),
    Int64(Vec<i64>),
    Float(Vec<f32>),
    Double(Vec<f64>),
    Decimal128(Vec<i128>, u8),
    Decimal256(Vec<i256>, u8),
    Date(Vec<i32>),
    DateTime(Vec<i64>),
    Timestamp(Vec<i64>),
    Time(Vec<i64>),
    Bytes { ends: Vec<i32>, bytes: Vec<u8>, form: Form },
}

/// How a type's binary format differs from the bytes that its column holds.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Text,
    Jsonb,
    Uuid,
    Bytea,
}

/// Whether a copy must have the server print the column, since its binary format is not decoded.
pub(super) fn is_printed(column: &Column) -> bool {
    let is_decoded = |native: &NativeType| {
        native.is_plain_text() || ["enum", "json", "jsonb", "uuid"].contains(&&*native.base)
    };
    column.data_type.encoding().is_some() && !column.native.as_deref().is_some_and(is_decoded)
}

impl ColumnBuilder {
    pub(super) fn new(column: &Column, rows: usize) -> Self {
        use LogicalType::*;
        let arrow = column.data_type.arrow();
        let values = match (&column.data_type, &arrow) {
            (Boolean, _) => Values::Boolean(Vec::with_capacity(rows)),
            (Int { bits: 16, .. }, _) => Values::Int16(Vec::with_capacity(rows)),
            (Int { bits: 32, .. }, _) => Values::Int32(Vec::with_capacity(rows)),
            (Int { .. }, _) => Values::Int64(Vec::with_capacity(rows)),
            (Float, _) => Values::Float(Vec::with_capacity(rows)),
            (Double, _) => Values::Double(Vec::with_capacity(rows)),
            (Decimal { scale, .. }, DataType::Decimal128(..)) => {
                Values::Decimal128(Vec::with_capacity(rows), *scale)
            }
            (Decimal { scale, .. }, _) => Values::Decimal256(Vec::with_capacity(rows), *scale),
            (Date, _) => Values::Date(Vec::with_capacity(rows)),
            (DateTime { .. }, _) => Values::DateTime(Vec::with_capacity(rows)),
            (Timestamp { .. }, _) => Values::Timestamp(Vec::with_capacity(rows)),
            (Time { .. }, _) => Values::Time(Vec::with_capacity(rows)),
            _ => {
                let form = match column.native.as_ref().map(|native| &*native.base) {
                    Some("jsonb") => Form::Jsonb,
                    Some("uuid") => Form::Uuid,
                    Some("bytea") => Form::Bytea,
                    _ => Form::Text,
                };
                let mut ends = Vec::with_capacity(rows + 1);
                ends.push(0);
                Values::Bytes { ends, bytes: Vec::new(), form }
            }
        };
        ColumnBuilder { values, nulls: NullBufferBuilder::new(rows), arrow }
    }

    pub(super) fn push_null(&mut self) {
        self.nulls.append_null();
        match &mut self.values {
            Values::Boolean(values) => values.push(false),
            Values::Int16(values) => values.push(0),
            Values::Int32(values) | Values::Date(values) => values.push(0),
            Values::Int64(values)
            | Values::DateTime(values)
            | Values::Timestamp(values)
            | Values::Time(values) => values.push(0),
            Values::Float(values) => values.push(0.0),
            Values::Double(values) => values.push(0.0),
            Values::Decimal128(values, _) => values.push(0),
            Values::Decimal256(values, _) => values.push(i256::ZERO),
            Values::Bytes { ends, bytes, .. } => ends.push(bytes.len() as i32),
        }
    }

    /// After `None`, for bytes that are no value of the type, the builder is of no more use.
    #[inline]
    pub(super) fn push_binary(&mut self, value: &[u8]) -> Option<()> {
        let time = || Some(extremes::timestamp_of(i64::from_be_bytes(value.try_into().ok()?)));
        match &mut self.values {
            Values::Boolean(values) => values.push(*value.first()? != 0),
            Values::Int16(values) => values.push(i16::from_be_bytes(value.try_into().ok()?)),
            Values::Int32(values) => values.push(i32::from_be_bytes(value.try_into().ok()?)),
            Values::Int64(values) | Values::Time(values) => {
                values.push(i64::from_be_bytes(value.try_into().ok()?))
            }
            Values::Float(values) => values.push(f32::from_be_bytes(value.try_into().ok()?)),
            Values::Double(values) => values.push(f64::from_be_bytes(value.try_into().ok()?)),
            Values::Decimal128(values, scale) => {
                values.push(numeric(value, *scale)?.map_or(Some(extremes::NAN_128), i256::to_i128)?)
            }
            Values::Decimal256(values, scale) => {
                values.push(numeric(value, *scale)?.unwrap_or(extremes::NAN_256))
            }
            Values::Date(values) => {
                values.push(extremes::date_of(i32::from_be_bytes(value.try_into().ok()?)))
            }
            Values::DateTime(values) => values.push(temporal::timestamp_to_datetime(time()?)),
            Values::Timestamp(values) => values.push(time()?),
            Values::Bytes { ends, bytes, form } => {
                match form {
                    Form::Text | Form::Bytea => bytes.extend_from_slice(value),
                    Form::Jsonb => bytes.extend_from_slice(value.strip_prefix(&[1])?),
                    Form::Uuid => write_uuid(bytes, value.try_into().ok()?),
                }
                ends.push(bytes.len().try_into().ok()?);
            }
        }
        self.nulls.append_non_null();
        Some(())
    }

    /// As [`ColumnBuilder::push_binary`].
    #[inline]
    pub(super) fn push_text(&mut self, text: &[u8]) -> Option<()> {
        fn parse<T: std::str::FromStr>(text: &[u8]) -> Option<T> {
            str::from_utf8(text).ok()?.parse().ok()
        }
        let time = || Some(extremes::timestamp_of(extremes::parse_micros(text)?));
        match &mut self.values {
            Values::Boolean(values) => {
                values.push([b"f", b"t"].iter().position(|word| *word == text)? == 1)
            }
            Values::Int16(values) => values.push(parse(text)?),
            Values::Int32(values) => values.push(parse(text)?),
            Values::Int64(values) => values.push(parse(text)?),
            Values::Float(values) => values.push(parse(text)?),
            Values::Double(values) => values.push(parse(text)?),
            Values::Decimal128(values, _) if text == b"NaN" => values.push(extremes::NAN_128),
            Values::Decimal256(values, _) if text == b"NaN" => values.push(extremes::NAN_256),
            Values::Decimal128(values, scale) => {
                values.push(parse_decimal(text, *scale)?.to_i128()?)
            }
            Values::Decimal256(values, scale) => values.push(parse_decimal(text, *scale)?),
            Values::Date(values) => values.push(extremes::date_of(extremes::parse_days(text)?)),
            Values::DateTime(values) => values.push(temporal::timestamp_to_datetime(time()?)),
            Values::Timestamp(values) => values.push(time()?),
            Values::Time(values) => values.push(extremes::parse_time(text)?),
            Values::Bytes { ends, bytes, form } => {
                match form {
                    Form::Bytea => read_hexadecimal(bytes, text.strip_prefix(br"\x")?)?,
                    _ => bytes.extend_from_slice(text),
                }
                ends.push(bytes.len().try_into().ok()?);
            }
        }
        self.nulls.append_non_null();
        Some(())
    }

    pub(super) fn finish(mut self) -> Result<ArrayRef> {
        fn primitive<T: ArrowPrimitiveType>(
            values: Vec<T::Native>,
            nulls: Option<NullBuffer>,
        ) -> ArrayRef {
            Arc::new(PrimitiveArray::<T>::new(values.into(), nulls))
        }
        let nulls = self.nulls.finish();
        Ok(match self.values {
            Values::Boolean(values) => Arc::new(BooleanArray::new(values.into(), nulls)),
            Values::Int16(values) => primitive::<Int16Type>(values, nulls),
            Values::Int32(values) | Values::Date(values) => primitive::<Int32Type>(values, nulls),
            Values::Int64(values)
            | Values::DateTime(values)
            | Values::Timestamp(values)
            | Values::Time(values) => primitive::<Int64Type>(values, nulls),
            Values::Float(values) => primitive::<Float32Type>(values, nulls),
            Values::Double(values) => primitive::<Float64Type>(values, nulls),
            Values::Decimal128(values, _) => {
                Arc::new(Decimal128Array::new(values.into(), nulls).with_data_type(self.arrow))
            }
            Values::Decimal256(values, _) => decimal_array(values, nulls, self.arrow),
            Values::Bytes { ends, bytes, form: Form::Bytea } => {
                Arc::new(BinaryArray::try_new(OffsetBuffer::new(ends.into()), bytes.into(), nulls)?)
            }
            Values::Bytes { ends, bytes, .. } => Arc::new(
                StringArray::try_new(OffsetBuffer::new(ends.into()), bytes.into(), nulls)
                    .ok()
                    .context("the server sends text that is not UTF-8")?,
            ),
        })
    }
}

pub(super) fn finish_batch(
    schema: &SchemaRef,
    builders: Vec<ColumnBuilder>,
    rows: usize,
) -> Result<RecordBatch> {
    record_batch(
        schema,
        builders.into_iter().map(ColumnBuilder::finish).collect::<Result<_>>()?,
        rows,
    )
}

/// The unscaled value, or the inner `None` for NaN. The server sends digits of base 10,000.
fn numeric(value: &[u8], scale: u8) -> Option<Option<i256>> {
    let (words, []) = value.as_chunks::<2>() else { return None };
    let ([count, weight, sign, _], digits) = words.split_first_chunk()?;
    let (weight, sign) = (i32::from(i16::from_be_bytes(*weight)), u16::from_be_bytes(*sign));
    if sign == NUMERIC_NAN {
        return Some(None);
    }
    (usize::from(u16::from_be_bytes(*count)) == digits.len() && sign & !NUMERIC_NEGATIVE == 0)
        .then_some(())?;
    let mut digits = digits.iter().map(|digit| i64::from(u16::from_be_bytes(*digit)));
    let exponent = 4 * (weight + 1 - digits.len() as i32) + i32::from(scale);
    let magnitude = match (digits.len(), exponent) {
        (..=4, -3..=0) => i256::from(
            digits.fold(0, |sum, digit| sum * 10_000 + digit) / 10_i64.pow(exponent.unsigned_abs()),
        ),
        _ => {
            let whole = digits.try_fold(i256::ZERO, |sum, digit| {
                sum.checked_mul(i256::from(10_000))?.checked_add(digit.into())
            })?;
            let power = i256::from(10).checked_pow(exponent.unsigned_abs())?;
            if exponent < 0 { whole.checked_div(power)? } else { whole.checked_mul(power)? }
        }
    };
    Some(Some(if sign == NUMERIC_NEGATIVE { magnitude.wrapping_neg() } else { magnitude }))
}

fn write_uuid(out: &mut Vec<u8>, uuid: &[u8; 16]) {
    for (index, byte) in uuid.iter().enumerate() {
        out.extend(matches!(index, 4 | 6 | 8 | 10).then_some(b'-'));
        out.extend([byte >> 4, byte & 15].map(|digit| HEXADECIMAL[usize::from(digit)]));
    }
}

fn read_hexadecimal(out: &mut Vec<u8>, digits: &[u8]) -> Option<()> {
    let (pairs, []) = digits.as_chunks::<2>() else { return None };
    out.reserve(pairs.len());
    for pair in pairs {
        let [high, low] = pair.map(|digit| char::from(digit).to_digit(16));
        out.push((high? << 4 | low?) as u8);
    }
    Some(())
}
