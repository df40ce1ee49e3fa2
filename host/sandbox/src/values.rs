//! Checks that a guest's values belong to the type that it declared, so that no sink has to
//! round, pad or cut them.

use std::collections::HashSet;

use arrow_array::cast::AsArray;
use arrow_array::types::{Int32Type, Int64Type};
use arrow_array::{Array, ArrayRef};
use arrow_buffer::i256;
use millrace_model::temporal::{self, DAY, MAX_TIME, TIMESTAMPS, ZERO_TIMESTAMP};
use millrace_model::{Cells, Column, LogicalType, Size, Value};
use serde::de::IgnoredAny;

/// Says what is wrong with an array that is not of `column`.
pub fn check(array: &ArrayRef, column: &Column) -> Result<(), String> {
    if !column.nullable && array.null_count() > 0 {
        return Err("has NULL, but was not declared nullable".into());
    }
    match first_invalid(array, &column.data_type) {
        Some(row) => {
            Err(format!("has a value in row {row} that does not fit {}", column.data_type))
        }
        None => Ok(()),
    }
}

fn first_invalid(array: &ArrayRef, data_type: &LogicalType) -> Option<usize> {
    fn find<T>(
        values: impl IntoIterator<Item = Option<T>>,
        valid: impl Fn(T) -> bool,
    ) -> Option<usize> {
        values.into_iter().position(|value| value.is_some_and(|value| !valid(value)))
    }
    let cells = Cells::new(array, data_type);
    let values =
        (0..array.len()).map(|row| Some(cells.get(row)).filter(|value| *value != Value::Null));
    let integers = values.clone().map(|value| value?.integer());
    let times = |precision: u8, valid: fn(i64) -> bool| {
        let step = 10_i64.pow(6 - u32::from(precision));
        find(array.as_primitive::<Int64Type>(), |t| {
            valid(t) && (t % step == 0 || t == ZERO_TIMESTAMP)
        })
    };
    match *data_type {
        LogicalType::Int { bits: 24, .. } => {
            let (low, high) = data_type.integer_range()?;
            find(integers, |value| (low..=high).contains(&value))
        }
        LogicalType::Bit { width } => find(integers, |value| value >> width == 0),
        LogicalType::Year => find(integers, |year| matches!(year, 0 | 1901..=2155)),
        LogicalType::Decimal { precision, .. } => {
            let limit = i256::from(10).wrapping_pow(precision.into());
            let fits = |value| limit.wrapping_neg() < value && value < limit;
            find(values, |value| matches!(value, Value::Decimal { unscaled, .. } if fits(unscaled)))
        }
        LogicalType::Date => find(array.as_primitive::<Int32Type>(), is_date),
        LogicalType::DateTime { precision } => {
            times(precision, |t| t >= 0 && is_date((t / DAY) as i32))
        }
        LogicalType::Timestamp { precision } => {
            times(precision, |t| t == ZERO_TIMESTAMP || TIMESTAMPS.contains(&t))
        }
        LogicalType::Time { precision } => {
            times(precision, |t| (-MAX_TIME..=MAX_TIME).contains(&t))
        }
        LogicalType::Text { size, ref encoding } => {
            let length = size.length() as usize;
            // A large value in another character set is measured once it is encoded.
            let in_bytes = matches!(size, Size::Large(_)) && encoding.is_utf8();
            let (padded, narrow) = (matches!(size, Size::Fixed(_)), encoding.charset == "utf8mb3");
            let texts = array.as_string::<i32>();
            if !padded && !narrow && texts.offsets().lengths().fold(0, usize::max) <= length {
                return None;
            }
            find(texts, |text| {
                (text.len() <= length || !in_bytes && text.chars().count() <= length)
                    && !(padded && text.ends_with(' '))
                    && !(narrow && text.bytes().any(|byte| byte >= 0xF0))
            })
        }
        LogicalType::Binary { size } => find(array.as_binary::<i32>(), |bytes| match size {
            Size::Fixed(length) => bytes.len() == length as usize,
            _ => bytes.len() <= size.length() as usize,
        }),
        LogicalType::Enum { ref members, .. } => {
            // The empty label is MySQL's stand-in for a value that was refused.
            let labels: HashSet<_> = members.iter().map(String::as_str).chain([""]).collect();
            find(array.as_string::<i32>(), |label| labels.contains(label))
        }
        LogicalType::Set { ref members, .. } => find(array.as_string::<i32>(), |labels| {
            let mut members = members.iter();
            labels.is_empty()
                || labels.split(',').all(|label| members.any(|member| member == label))
        }),
        LogicalType::Json => {
            find(array.as_string::<i32>(), |json| serde_json::from_str::<IgnoredAny>(json).is_ok())
        }
        // An SRID, a byte order, a shape and a count are the least that one has.
        LogicalType::Geometry { .. } => find(array.as_binary::<i32>(), |bytes| bytes.len() >= 13),
        LogicalType::Vector { dimensions } => find(array.as_binary::<i32>(), |bytes| {
            bytes.len() % 4 == 0 && bytes.len() / 4 <= dimensions as usize
        }),
        LogicalType::Boolean
        | LogicalType::Int { .. }
        | LogicalType::Float
        | LogicalType::Double => None,
    }
}

fn is_date(date: i32) -> bool {
    matches!(temporal::date_parts(date), (0..=9999, 0..=12, 0..=31))
}
