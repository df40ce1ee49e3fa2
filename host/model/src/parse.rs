//! Reads a column or a value from text: the reverse of [`crate::Value::write_text`].

use std::str::FromStr;
use std::sync::Arc;

use arrow_array::types::*;
use arrow_array::{Array, ArrayRef, BinaryArray, BooleanArray, PrimitiveArray, StringArray};
use arrow_array::{Int32Array, Int64Array};
use arrow_buffer::i256;
use arrow_schema::DataType;
use arrow_select::concat::concat;

use crate::extremes;
use crate::{LogicalType, Value, decimal_array, temporal};

/// `None` unless each text is exactly a value of `data_type`. Lengths and labels are not checked.
pub fn parse_column(data_type: &LogicalType, values: &[Option<&[u8]>]) -> Option<ArrayRef> {
    use LogicalType::*;
    match (data_type, data_type.arrow()) {
        (_, DataType::Binary) => Some(Arc::new(BinaryArray::from(values.to_vec()))),
        (_, DataType::Utf8) => Some(Arc::new(StringArray::from(each(values, Some)?))),
        (_, DataType::Boolean) => {
            let flag = |text| ["0", "1"].contains(&text).then_some(text == "1");
            Some(Arc::new(BooleanArray::from(each(values, flag)?)))
        }
        (Date, _) => primitive::<Int32Type>(values, date),
        (DateTime { precision }, _) => {
            primitive::<Int64Type>(values, |text| datetime(text, *precision))
        }
        (Timestamp { precision }, _) => {
            primitive::<Int64Type>(values, |text| match datetime(text, *precision)? {
                0 => Some(temporal::ZERO_TIMESTAMP),
                datetime => temporal::epoch_micros(datetime),
            })
        }
        (Time { precision }, _) => primitive::<Int64Type>(values, |text| time(text, *precision)),
        (Decimal { precision, scale }, arrow) => {
            let parsed = each(values, |text| decimal(text, *precision, *scale))?;
            let nulls = BinaryArray::from(values.to_vec()).nulls().cloned();
            let unscaled = parsed.into_iter().map(Option::unwrap_or_default).collect();
            Some(decimal_array(unscaled, nulls, arrow))
        }
        (_, DataType::Float32) => {
            primitive::<Float32Type>(values, |text| Some(text.parse::<f64>().ok()? as f32))
        }
        (_, DataType::Float64) => number::<Float64Type>(values),
        (_, DataType::Int8) => number::<Int8Type>(values),
        (_, DataType::Int16) => number::<Int16Type>(values),
        (_, DataType::Int32) => number::<Int32Type>(values),
        (_, DataType::Int64) => number::<Int64Type>(values),
        (_, DataType::UInt8) => number::<UInt8Type>(values),
        (_, DataType::UInt16) => number::<UInt16Type>(values),
        (_, DataType::UInt32) => number::<UInt32Type>(values),
        _ => number::<UInt64Type>(values),
    }
}

/// The value that a column of `data_type` has if it is parsed from this text. Text comes as bytes, and
/// no number is checked for its range.
pub fn parse_value<'a>(data_type: &LogicalType, bytes: &'a [u8]) -> Option<Value<'a>> {
    use LogicalType::*;
    let text = || str::from_utf8(bytes).ok();
    Some(match *data_type {
        Boolean | Int { .. } | Year | Bit { .. } => match bytes {
            [b'-', ..] => Value::Int(text()?.parse().ok()?),
            _ => Value::UInt(text()?.parse().ok()?),
        },
        Float => Value::Float((text()?.parse::<f64>().ok()? as f32).into()),
        Double => Value::Float(text()?.parse().ok()?),
        Decimal { precision, scale } => {
            Value::Decimal { unscaled: decimal(text()?, precision, scale)?, scale }
        }
        Date => Value::Date(date(text()?)?),
        DateTime { precision } | Timestamp { precision } => {
            Value::DateTime { packed: datetime(text()?, precision)?, precision }
        }
        Time { precision } => Value::Time { micros: time(text()?, precision)?, precision },
        _ => Value::Bytes(bytes),
    })
}

/// As [`parse_column`], for what a sink gives back, which may be one of the [`extremes`].
pub fn parse_stored(data_type: &LogicalType, values: &[Option<&[u8]>]) -> Option<ArrayRef> {
    let extreme = |text: &[u8]| -> Option<ArrayRef> {
        let time = || Some(extremes::timestamp_of(extremes::parse_micros(text)?));
        Some(match (data_type, data_type.arrow()) {
            (LogicalType::Date, _) => {
                Arc::new(Int32Array::from(vec![extremes::date_of(extremes::parse_days(text)?)]))
            }
            (_, DataType::Int64) if data_type.has_date() => Arc::new(Int64Array::from(vec![
                time().filter(|time| extremes::is_extreme_time(*time))?,
            ])),
            (_, arrow @ DataType::Decimal128(..)) if text == b"NaN" => {
                decimal_array(vec![i256::from_i128(extremes::NAN_128)], None, arrow)
            }
            (_, arrow @ DataType::Decimal256(..)) if text == b"NaN" => {
                decimal_array(vec![extremes::NAN_256], None, arrow)
            }
            _ => return None,
        })
    };
    parse_column(data_type, values).or_else(|| {
        let each = values
            .iter()
            .map(|&value| parse_column(data_type, &[value]).or_else(|| extreme(value?)));
        let arrays = each.collect::<Option<Vec<_>>>()?;
        concat(&Vec::from_iter(arrays.iter().map(AsRef::as_ref))).ok()
    })
}

fn each<'a, T>(
    values: &[Option<&'a [u8]>],
    parse: impl Fn(&'a str) -> Option<T>,
) -> Option<Vec<Option<T>>> {
    let parsed = values.iter().map(|value| match value {
        Some(bytes) => parse(str::from_utf8(bytes).ok()?).map(Some),
        None => Some(None),
    });
    parsed.collect()
}

fn primitive<T: ArrowPrimitiveType>(
    values: &[Option<&[u8]>],
    parse: impl Fn(&str) -> Option<T::Native>,
) -> Option<ArrayRef> {
    Some(Arc::new(PrimitiveArray::<T>::from_iter(each(values, parse)?)))
}

fn number<T: ArrowPrimitiveType<Native: FromStr>>(values: &[Option<&[u8]>]) -> Option<ArrayRef> {
    primitive::<T>(values, |text| text.parse().ok())
}

fn digits<T: TryFrom<u32>>(text: &[u8]) -> Option<T> {
    let add =
        |sum: u32, byte: &u8| sum.checked_mul(10)?.checked_add(char::from(*byte).to_digit(10)?);
    text.iter().try_fold(0, add).filter(|_| !text.is_empty())?.try_into().ok()
}

/// The parts before and after the first `separator`. Without one, the second is empty.
fn split(text: &[u8], separator: u8) -> (&[u8], &[u8]) {
    let found = text.iter().position(|byte| *byte == separator);
    found.map_or((text, &[]), |index| (&text[..index], &text[index + 1..]))
}

/// The digits after a point as exactly `width` of them, if no more than `places` matter.
fn fraction(text: &[u8], places: u8, width: u8) -> Option<impl Iterator<Item = &u8>> {
    let is_exact = text.iter().skip(places.into()).all(|digit| *digit == b'0');
    is_exact.then(|| text.iter().chain(std::iter::repeat(&b'0')).take(width.into()))
}

fn decimal(text: &str, precision: u8, scale: u8) -> Option<i256> {
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    let (whole, rest) = split(unsigned.as_bytes(), b'.');
    let significant = &whole[whole.iter().take_while(|digit| **digit == b'0').count()..];
    if significant.len() + usize::from(scale) > precision.into()
        || whole.is_empty() && rest.is_empty()
    {
        return None;
    }
    let all = significant.iter().chain(fraction(rest, scale, scale)?);
    let mut all = all.map(|byte| char::from(*byte).to_digit(10).map(i64::from));
    let value = match precision {
        ..=18 => all.try_fold(0, |sum, digit| Some(sum * 10 + digit?))?.into(),
        _ => all.try_fold(i256::ZERO, |sum, digit| {
            sum.checked_mul(10.into())?.checked_add(digit?.into())
        })?,
    };
    Some(if unsigned.len() < text.len() { value.wrapping_neg() } else { value })
}

fn date(text: &str) -> Option<i32> {
    let (year, rest) = split(text.as_bytes(), b'-');
    let (month, day) = split(rest, b'-');
    let (month, day) = (digits(month).filter(|n| *n <= 12)?, digits(day).filter(|n| *n <= 31)?);
    Some(temporal::date(digits(year).filter(|_| year.len() == 4)?, month, day))
}

fn clock(text: &str, precision: u8) -> Option<i64> {
    let (text, places) = split(text.as_bytes(), b'.');
    let (hours, rest) = split(text, b':');
    let (minutes, seconds) = split(rest, b':');
    let sixtieth = |text| digits(text).filter(|n| *n < 60);
    let micros = fraction(places, precision, 6)?
        .try_fold(0, |sum, byte| Some(sum * 10 + char::from(*byte).to_digit(10)?))?;
    let hours = digits::<u16>(hours)?.into();
    Some(temporal::clock(hours, sixtieth(minutes)?, sixtieth(seconds)?, micros))
        .filter(|time| *time <= temporal::MAX_TIME)
}

fn time(text: &str, precision: u8) -> Option<i64> {
    match text.strip_prefix('-') {
        Some(text) => Some(-clock(text, precision)?),
        None => clock(text, precision),
    }
}

fn datetime(text: &str, precision: u8) -> Option<i64> {
    let (day, time) = text.split_once(' ').unwrap_or((text, "00:00:00"));
    Some(temporal::datetime(date(day)?, clock(time, precision).filter(|t| *t < temporal::DAY)?))
}
