//! Builds a column from text: the reverse of [`crate::Value::write_text`].

use std::str::FromStr;
use std::sync::Arc;

use arrow_array::types::*;
use arrow_array::{Array, ArrayRef, BinaryArray, BooleanArray, PrimitiveArray, StringArray};
use arrow_array::{Int32Array, Int64Array};
use arrow_buffer::i256;
use arrow_schema::DataType;
use arrow_select::concat::concat;

use crate::extremes;
use crate::{LogicalType, decimal_array, temporal};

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
        (Time { precision }, _) => {
            primitive::<Int64Type>(values, |text| match text.strip_prefix('-') {
                Some(text) => Some(-clock(text, *precision)?),
                None => clock(text, *precision),
            })
        }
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

fn digits<T: FromStr>(text: &str) -> Option<T> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

/// The digits after a point, as exactly `places` of them.
fn fraction(text: &str, places: u8) -> Option<String> {
    let (text, places) = (text.trim_end_matches('0'), usize::from(places));
    (text.len() <= places).then(|| format!("{text:0<places$}"))
}

fn decimal(text: &str, precision: u8, scale: u8) -> Option<i256> {
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    let (whole, rest) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let all = format!("{}{}", whole.trim_start_matches('0'), fraction(rest, scale)?);
    if all.len() > precision.into() || whole.is_empty() && rest.is_empty() {
        return None;
    }
    let value: i256 = digits(&format!("0{all}"))?;
    Some(if unsigned.len() < text.len() { value.wrapping_neg() } else { value })
}

fn date(text: &str) -> Option<i32> {
    let [year, month, day] = text.split('-').collect::<Vec<_>>()[..] else { return None };
    let (month, day) = (digits(month).filter(|n| *n <= 12)?, digits(day).filter(|n| *n <= 31)?);
    Some(temporal::date(digits(year).filter(|_| year.len() == 4)?, month, day))
}

fn clock(text: &str, precision: u8) -> Option<i64> {
    let (text, rest) = text.split_once('.').unwrap_or((text, ""));
    let [hours, minutes, seconds] = text.split(':').collect::<Vec<_>>()[..] else { return None };
    let sixtieth = |text| digits(text).filter(|n| *n < 60);
    let micros = digits(&format!("{:0<6}", fraction(rest, precision)?))?;
    Some(temporal::clock(digits(hours)?, sixtieth(minutes)?, sixtieth(seconds)?, micros))
        .filter(|time| *time <= temporal::MAX_TIME)
}

fn datetime(text: &str, precision: u8) -> Option<i64> {
    let (day, time) = text.split_once(' ').unwrap_or((text, "00:00:00"));
    Some(temporal::datetime(date(day)?, clock(time, precision).filter(|t| *t < temporal::DAY)?))
}
