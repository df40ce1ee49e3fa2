//! Values from text.

use std::str::FromStr;

use ethnum::I256;

use crate::temporal::DAY;
use crate::{DataType, Date, DateTime, Decimal, Size, Time, Timestamp, Value};

const SECOND: i64 = 1_000_000;

impl<'a> Value<'a> {
    /// `None` unless `text` is a value that the type holds without rounding or cutting. Dates are as
    /// in MySQL or ISO 8601; a `TIMESTAMP` is in UTC unless it ends in an offset.
    pub fn parse(data_type: &DataType, text: &'a str) -> Option<Self> {
        Some(match data_type {
            DataType::Boolean => Value::Boolean(match text {
                "true" | "1" => true,
                "false" | "0" => false,
                _ => return None,
            }),
            DataType::Integer(_) | DataType::Bit(_) | DataType::Year => {
                let number =
                    text.parse().ok().or_else(|| decimal(text)?.with_scale(0)?.unscaled())?;
                let is_gap = *data_type == DataType::Year && (1..=1900).contains(&number);
                (data_type.integers()?.contains(&number) && !is_gap)
                    .then_some(Value::Integer(number))?
            }
            DataType::Float => {
                Value::Float(text.parse().ok().filter(|number: &f32| number.is_finite())?)
            }
            DataType::Double => {
                Value::Double(text.parse().ok().filter(|number: &f64| number.is_finite())?)
            }
            DataType::Decimal(column) => {
                let number = decimal(text)?.with_scale(column.scale)?;
                let (size, digits) = (number.unscaled.abs(), u32::from(column.precision));
                let fits = match u64::try_from(size) {
                    Ok(small) => small.checked_ilog10().is_none_or(|log| log < digits),
                    Err(_) => size < I256::new(10).checked_pow(digits)?,
                };
                fits.then_some(Value::Decimal(number))?
            }
            DataType::Date => Value::Date(date(text)?),
            DataType::Datetime(places) => Value::DateTime(datetime(text, *places)?),
            DataType::Timestamp(places) => Value::Timestamp(timestamp(text, *places)?),
            DataType::Time(places) => Value::Time(match text.strip_prefix('-') {
                Some(text) => Time { micros: -clock(text, *places)? },
                None => Time { micros: clock(text, *places)? },
            }),
            DataType::Text(column) => match column.size {
                Size::Large(bytes) => text.len() <= bytes as usize,
                Size::Fixed(_) if text.ends_with(' ') => false,
                Size::Fixed(most) | Size::Varying(most) => {
                    text.len() <= most as usize || text.chars().count() <= most as usize
                }
            }
            .then_some(Value::Text(text))?,
            DataType::Binary(size) => match *size {
                Size::Fixed(bytes) => text.len() == bytes as usize,
                Size::Varying(most) | Size::Large(most) => text.len() <= most as usize,
            }
            .then_some(Value::Bytes(text.as_bytes()))?,
            DataType::Enumeration(labels) => {
                labels.members.iter().any(|member| member == text).then_some(Value::Text(text))?
            }
            DataType::Json => {
                serde_json::from_str(text).ok().map(|serde::de::IgnoredAny| Value::Text(text))?
            }
            DataType::Set(_) | DataType::Geometry(_) | DataType::Vector(_) => return None,
        })
    }
}

impl FromStr for Decimal {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        decimal(text).ok_or_else(|| format!("`{text}` is no decimal number"))
    }
}

fn digits<T: FromStr>(text: &str) -> Option<T> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

/// Up to 18 digits with a point and a minus, without the wide arithmetic that is slow in WebAssembly.
fn short_decimal(text: &str) -> Option<Decimal> {
    let unsigned =
        Some(text.strip_prefix('-').unwrap_or(text)).filter(|digits| digits.len() <= 18)?;
    let (mut unscaled, mut point) = (0_i64, None);
    for (index, byte) in unsigned.bytes().enumerate() {
        match byte {
            b'0'..=b'9' => unscaled = unscaled * 10 + i64::from(byte - b'0'),
            b'.' if point.is_none() => point = Some(index),
            _ => return None,
        }
    }
    let scale = point.map_or(0, |point| unsigned.len() - point - 1) as u8;
    let unscaled = if unsigned.len() < text.len() { -unscaled } else { unscaled };
    (unsigned.len() > usize::from(point.is_some())).then(|| Decimal::new(unscaled.into(), scale))
}

fn decimal(text: &str) -> Option<Decimal> {
    if let Some(short) = short_decimal(text) {
        return Some(short);
    }
    let (number, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let unsigned = number.strip_prefix(['-', '+']).unwrap_or(number);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let mut unscaled = (whole.len() + fraction.len() > 0).then_some(I256::ZERO)?;
    for digit in whole.chars().chain(fraction.chars()) {
        unscaled = unscaled.checked_mul(I256::new(10))?.checked_add(digit.to_digit(10)?.into())?;
    }
    let scale = i64::try_from(fraction.len()).ok()? - i64::from(exponent.parse::<i8>().ok()?);
    if scale < 0 {
        unscaled = unscaled.checked_mul(I256::new(10).checked_pow(-scale as u32)?)?;
    }
    Some(Decimal {
        unscaled: if number.starts_with('-') { -unscaled } else { unscaled },
        scale: scale.max(0).try_into().ok()?,
    })
}

/// A date of the calendar, or one with a zero month or day.
fn date(text: &str) -> Option<Date> {
    let (year, rest) = text.split_once('-').filter(|(year, _)| year.len() == 4)?;
    let (month, day) = rest.split_once('-')?;
    let date = Date {
        year: digits(year)?,
        month: digits(month).filter(|month| *month <= 12)?,
        day: digits(day).filter(|day| *day <= 31)?,
    };
    let exists = || Timestamp::from_utc(DateTime { date, time: Time { micros: 0 } }).is_some();
    (date.month == 0 || date.day == 0 || exists()).then_some(date)
}

fn clock(text: &str, places: u8) -> Option<i64> {
    let (text, fraction) = text.split_once('.').unwrap_or((text, ""));
    let fraction = Some(fraction.trim_end_matches('0'))
        .filter(|significant| significant.len() <= places.min(6).into())?;
    let micros = if fraction.is_empty() {
        0
    } else {
        digits::<i64>(fraction)? * 10_i64.pow(6 - fraction.len() as u32)
    };
    let (hours, rest) = text.split_once(':')?;
    let (minutes, seconds) = rest.split_once(':')?;
    let sixtieths = |text| digits::<i64>(text).filter(|number| *number < 60);
    let whole =
        i64::from(digits::<u16>(hours)?) * 3600 + sixtieths(minutes)? * 60 + sixtieths(seconds)?;
    Some(whole * SECOND + micros).filter(|total| *total <= (839 * 3600 - 1) * SECOND)
}

fn datetime(text: &str, places: u8) -> Option<DateTime> {
    let (day, time) = text.split_once([' ', 'T']).unwrap_or((text, "0:0:0"));
    Some(DateTime {
        date: date(day)?,
        time: Time { micros: clock(time, places).filter(|micros| *micros < DAY)? },
    })
}

fn timestamp(text: &str, places: u8) -> Option<Timestamp> {
    let text = text.strip_suffix('Z').unwrap_or(text);
    let Some(sign) = text.rfind(['+', '-']).filter(|sign| *sign > "2000-01-01".len()) else {
        return Timestamp::from_utc(datetime(text, places)?);
    };
    let (hours, minutes) = text[sign + 1..].split_once(':')?;
    let offset =
        (i64::from(digits::<u8>(hours)?) * 60 + i64::from(digits::<u8>(minutes)?)) * 60 * SECOND;
    let local = Timestamp::from_utc(datetime(&text[..sign], places)?)
        .filter(|instant| *instant != Timestamp::ZERO)?;
    Some(Timestamp {
        micros: local.micros + if text[sign..].starts_with('-') { offset } else { -offset },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_taken_exactly_or_not_at_all() {
        for (data_type, text, expected) in [
            ("TINYINT", "-128", Some("-128")),
            ("TINYINT", "128", None),
            ("INT", "1.2e3", Some("1200")),
            ("INT", "1.5", None),
            ("BIGINT UNSIGNED", "18446744073709551615", Some("18446744073709551615")),
            ("YEAR", "1900", None),
            ("DECIMAL(4,2)", "-1.5", Some("-1.50")),
            ("DECIMAL(4,2)", "1.005", None),
            ("DECIMAL(4,2)", "100", None),
            ("DECIMAL(4,2)", ".", None),
            ("DECIMAL(4,2)", "-", None),
            ("DECIMAL(4,2)", "1.2.3", None),
            ("DECIMAL(4,2)", "99.99", Some("99.99")),
            (
                "DECIMAL(36,18)",
                "-999999999999999999",
                Some("-999999999999999999.000000000000000000"),
            ),
            ("DECIMAL(35,18)", "999999999999999999", None),
            ("DOUBLE", "1e999", None),
            ("VARCHAR(2)", "éé", Some("éé")),
            ("VARCHAR(2)", "abc", None),
            ("DATE", "2024-02-29", Some("2024-02-29")),
            ("DATE", "2023-02-29", None),
            ("DATE", "0000-00-00", Some("0000-00-00")),
            ("DATETIME(1)", "2024-02-29T23:59:59.50", Some("2024-02-29 23:59:59.500000")),
            ("DATETIME", "2024-02-29 23:59:59.5", None),
            ("DATETIME", "2024-02-29T23:59:59Z", None),
            ("TIMESTAMP", "2024-03-01T01:00:00+05:30", Some("2024-02-29 19:30:00")),
            ("TIME", "-838:59:59", Some("-838:59:59")),
            ("TIME", "839:00:00", None),
            ("JSON", "{", None),
        ] {
            let value = Value::parse(&data_type.parse().unwrap(), text);
            assert_eq!(
                value.map(|value| value.to_string()).as_deref(),
                expected,
                "{text} as {data_type}"
            );
        }
    }
}
