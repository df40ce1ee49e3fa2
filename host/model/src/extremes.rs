//! Values that PostgreSQL has beyond our logical types: infinite dates, those outside the years 0 to
//! 9999, and a decimal that is NaN.
//!
//! Each has an integer that no ordinary value of its type has. Those integers are in no order, so an
//! extreme may only be passed on, and only to a sink that [`crate::Capabilities::holds_extremes`].

use std::io::Write;

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, Decimal256Type, Int32Type, Int64Type};
use arrow_array::{Array, ArrayRef, ArrowPrimitiveType};
use arrow_buffer::i256;
use arrow_schema::DataType;

use crate::temporal::{self, DAY, TIMESTAMPS, ZERO_TIMESTAMP};
use crate::{LogicalType, Unstorable};

/// From 1970 to 2000. This module counts days and microseconds from 2000, with the least and the
/// greatest integer for the infinities, as PostgreSQL does.
const EPOCH_DAYS: i64 = 10_957;
const EPOCH: i64 = EPOCH_DAYS * DAY;
const ORDINARY: std::ops::Range<i64> = TIMESTAMPS.start - EPOCH..TIMESTAMPS.end - EPOCH;
/// The least integer itself is the zero timestamp.
const MINUS_INFINITY: i64 = i64::MIN + 2;
const DAYS_IN_400_YEARS: i64 = 146_097;

pub const NAN_128: i128 = i128::MAX;
pub const NAN_256: i256 = i256::MAX;
/// For any value that a sink cannot hold in its logical type.
pub const ADVICE: &str = "name the column's type in `types.as-text` on the source, as in `types.as-text: date, timestamptz, numeric`";

pub const ADVICE_FOR_FLOATS: &str = "set `types.as-text: real, float8` on a PostgreSQL source, or have the component write NULL instead";

/// A DATE. Late dates are negated, which puts them below the earliest that there is.
pub fn date_of(days: i32) -> i32 {
    match i64::from(days).checked_mul(DAY).filter(|micros| ORDINARY.contains(micros)) {
        Some(micros) => (temporal::timestamp_to_datetime(micros + EPOCH) / DAY) as i32,
        None => days.min(days.saturating_neg()),
    }
}

/// The reverse of [`date_of`]. `None` for a date that is on no calendar.
pub fn days_of(date: i32) -> Option<i32> {
    match date {
        0.. => Some(temporal::epoch_days(date)? - EPOCH_DAYS as i32),
        i32::MIN => Some(date),
        _ if -i64::from(date) >= ORDINARY.end / DAY => Some(-date),
        _ => Some(date),
    }
}

/// A TIMESTAMP. An extreme one is the same integer as a DATETIME.
pub fn timestamp_of(micros: i64) -> i64 {
    match micros {
        _ if ORDINARY.contains(&micros) => micros + EPOCH,
        i64::MIN => MINUS_INFINITY,
        _ => -micros.abs(),
    }
}

/// Of a DATETIME. `None` for one that is on no calendar.
pub fn micros_of(datetime: i64) -> Option<i64> {
    match datetime {
        0.. => Some(temporal::epoch_micros(datetime)? - EPOCH),
        MINUS_INFINITY => Some(i64::MIN),
        _ if datetime <= -ORDINARY.end => datetime.checked_neg(),
        _ => Some(datetime),
    }
}

pub(crate) fn is_extreme_time(time: i64) -> bool {
    time < TIMESTAMPS.start && time != ZERO_TIMESTAMP
}

/// The first extreme among the values, as the refusal of something that cannot take it.
pub fn refuse(
    array: &ArrayRef,
    data_type: &LogicalType,
    column: usize,
    reason: &str,
) -> Result<(), Unstorable> {
    fn find<T: ArrowPrimitiveType>(
        array: &ArrayRef,
        is_extreme: impl Fn(T::Native) -> bool,
    ) -> Option<usize> {
        let values = array.as_primitive::<T>().values();
        // Without an early end, this pass runs on vectors.
        values.iter().fold(false, |any, value| any | is_extreme(*value)).then_some(())?;
        (0..values.len()).find(|&row| is_extreme(values[row]) && array.is_valid(row))
    }
    let row = match array.data_type() {
        DataType::Int32 if data_type.has_date() => find::<Int32Type>(array, |date| date < 0),
        DataType::Int64 if data_type.has_date() => find::<Int64Type>(array, is_extreme_time),
        DataType::Decimal128(..) => find::<Decimal128Type>(array, |value| value == NAN_128),
        DataType::Decimal256(..) => find::<Decimal256Type>(array, |value| value == NAN_256),
        _ => None,
    };
    row.map_or(Ok(()), |row| Err(Unstorable::new(column, row, reason, ADVICE)))
}

/// Any date, as PostgreSQL prints it.
pub fn write_days(out: &mut Vec<u8>, days: i32) {
    match days {
        i32::MIN => out.extend(b"-infinity"),
        i32::MAX => out.extend(b"infinity"),
        _ => write_day_and_time(out, days.into(), None),
    }
}

/// Any date with its time, as PostgreSQL prints it without a zone.
pub fn write_micros(out: &mut Vec<u8>, micros: i64) {
    match micros {
        i64::MIN => write_days(out, i32::MIN),
        i64::MAX => write_days(out, i32::MAX),
        _ => write_day_and_time(out, micros.div_euclid(DAY), Some(micros.rem_euclid(DAY))),
    }
}

fn write_day_and_time(out: &mut Vec<u8>, days: i64, time: Option<i64>) {
    let within_cycle = date_of(days.rem_euclid(DAYS_IN_400_YEARS) as i32);
    let (year, month, day) = temporal::date_parts(within_cycle);
    let year = i64::from(year) + days.div_euclid(DAYS_IN_400_YEARS) * 400;
    // Writing to a vector cannot fail.
    let _ = write!(out, "{:04}-{month:02}-{day:02}", if year > 0 { year } else { 1 - year });
    if let Some(time) = time {
        out.push(b' ');
        let places = (0..6).find(|&places| time % 10_i64.pow(6 - places) == 0).unwrap_or(6);
        temporal::write_time(out, time, places as u8);
    }
    out.extend(if year > 0 { &b""[..] } else { b" BC" });
}

/// The reverse of [`write_days`].
pub fn parse_days(text: &[u8]) -> Option<i32> {
    match text {
        b"-infinity" => Some(i32::MIN),
        b"infinity" => Some(i32::MAX),
        _ => split_day(text).filter(|(_, rest)| rest.is_empty())?.0.try_into().ok(),
    }
}

/// The reverse of [`write_micros`]. The text may have UTC's offset.
pub fn parse_micros(text: &[u8]) -> Option<i64> {
    match text {
        b"-infinity" => Some(i64::MIN),
        b"infinity" => Some(i64::MAX),
        _ => {
            let (days, rest) = split_day(text)?;
            let time = rest.strip_prefix(b" ")?;
            days.checked_mul(DAY)?
                .checked_add(parse_time(time.strip_suffix(b"+00").unwrap_or(time))?)
        }
    }
}

/// A time of day such as `09:30:00.25`, in microseconds.
pub fn parse_time(text: &[u8]) -> Option<i64> {
    let (&[h1, h2, b':', m1, m2, b':', s1, s2], rest) = text.split_first_chunk()? else {
        return None;
    };
    let micros = match rest {
        [] => 0,
        [b'.', digits @ ..] => {
            number(digits)? * 10_i64.pow(6_u32.checked_sub(digits.len() as u32)?)
        }
        _ => return None,
    };
    let seconds = (number(&[h1, h2])? * 60 + number(&[m1, m2])?) * 60 + number(&[s1, s2])?;
    Some(seconds * temporal::SECOND + micros)
}

/// The day, and what follows it up to the era.
fn split_day(text: &[u8]) -> Option<(i64, &[u8])> {
    let (text, is_bc) = text.strip_suffix(b" BC").map_or((text, false), |text| (text, true));
    let (year, rest) = text.split_at(text.iter().position(|byte| *byte == b'-')?);
    let (&[_, m1, m2, b'-', d1, d2], rest) = rest.split_first_chunk()? else { return None };
    let year = if is_bc { 1 - number(year)? } else { number(year)? };
    let (month, day) = (number(&[m1, m2])? as u8, number(&[d1, d2])? as u8);
    let days = temporal::epoch_days(temporal::date(year.rem_euclid(400) as u16, month, day))?;
    Some((i64::from(days) - EPOCH_DAYS + year.div_euclid(400) * DAYS_IN_400_YEARS, rest))
}

fn number(digits: &[u8]) -> Option<i64> {
    (1..=9).contains(&digits.len()).then_some(())?;
    digits
        .iter()
        .try_fold(0, |sum, digit| Some(sum * 10 + i64::from(char::from(*digit).to_digit(10)?)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Value;

    /// The numbers are what PostgreSQL's `date_send` and `timestamp_send` give for these texts.
    #[test]
    fn the_ends_of_postgresqls_calendar_survive() {
        let dates = [
            ("-infinity", i32::MIN),
            ("4714-11-24 BC", -2_451_545),
            ("0002-12-31 BC", -730_486),
            ("2000-01-01", 0),
            ("10000-01-01", 2_921_940),
            ("5874897-12-31", 2_145_031_948),
            ("infinity", i32::MAX),
        ];
        for (text, days) in dates {
            assert_eq!(parse_days(text.as_bytes()), Some(days));
            assert_eq!(days_of(date_of(days)), Some(days));
            assert_eq!(Value::Date(date_of(days)).to_text(), text);
        }
        let times = [
            ("-infinity", i64::MIN),
            ("4714-11-24 00:00:00 BC", -211_813_488_000_000_000),
            ("294276-12-31 23:59:59.999999", 9_223_371_331_199_999_999),
            ("infinity", i64::MAX),
        ];
        for (text, micros) in times {
            let packed = temporal::timestamp_to_datetime(timestamp_of(micros));
            assert_eq!(parse_micros(text.as_bytes()), Some(micros));
            assert_eq!(micros_of(packed), Some(micros));
            assert_eq!(Value::DateTime { packed, precision: 6 }.to_text(), text);
        }
    }
}
