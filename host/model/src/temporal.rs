//! Dates and times as integers that keep every MySQL value and its order.
//!
//! | Type | Integer |
//! |---|---|
//! | DATE | `year * 10000 + month * 100 + day`; any part may be zero |
//! | DATETIME | the date as above, times [`DAY`], plus microseconds since midnight |
//! | TIMESTAMP | microseconds since 1970 in UTC, or [`ZERO_TIMESTAMP`] |
//! | TIME | signed microseconds |

pub const SECOND: i64 = 1_000_000;
pub const DAY: i64 = 86_400 * SECOND;
pub const MAX_TIME: i64 = (838 * 3600 + 59 * 60 + 59) * SECOND;
/// The years 0 to 9999, in microseconds since 1970.
pub const TIMESTAMPS: std::ops::Range<i64> = -719_528 * DAY..2_932_897 * DAY;
/// `0000-00-00 00:00:00`.
pub const ZERO_TIMESTAMP: i64 = i64::MIN;

/// Days from 0000-03-01, where the 400-year cycle starts, to 1970-01-01.
const EPOCH_OFFSET: i64 = 719_468;
const DAYS_IN_CYCLE: i64 = 146_097;

pub fn date(year: u16, month: u8, day: u8) -> i32 {
    i32::from(year) * 10_000 + i32::from(month) * 100 + i32::from(day)
}

pub fn clock(hours: u32, minutes: u8, seconds: u8, micros: u32) -> i64 {
    (i64::from(hours) * 3600 + i64::from(minutes) * 60 + i64::from(seconds)) * SECOND
        + i64::from(micros)
}

pub fn datetime(date: i32, clock: i64) -> i64 {
    i64::from(date) * DAY + clock
}

pub fn date_parts(date: i32) -> (i32, i32, i32) {
    (date / 10_000, date / 100 % 100, date % 100)
}

/// Days since 1970, unless the date is on no calendar (`0000-00-00`, `2024-02-00`, `2023-02-31`).
#[inline]
pub fn epoch_days(date: i32) -> Option<i32> {
    let (year, month, day) = date_parts(date);
    let leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
    let days_in_month = match month {
        2 => 28 + i32::from(leap),
        4 | 6 | 9 | 11 => 30,
        1..=12 => 31,
        _ => 0,
    };
    if !(1..=days_in_month).contains(&day) {
        return None;
    }
    // Years start in March here, which puts the leap day last.
    let (year, month) = if month > 2 { (year, month - 3) } else { (year - 1, month + 9) };
    let leap_days = year.div_euclid(4) - year.div_euclid(100) + year.div_euclid(400);
    Some(year * 365 + leap_days + (153 * month + 2) / 5 + day - 1 - EPOCH_OFFSET as i32)
}

/// A DATETIME read as UTC, in microseconds since 1970, unless its date is on no calendar.
#[inline]
pub fn epoch_micros(datetime: i64) -> Option<i64> {
    Some(i64::from(epoch_days((datetime / DAY) as i32)?) * DAY + datetime % DAY)
}

/// Whether a date's text, with or without a time, is on no calendar.
pub fn is_zero_date(text: &[u8]) -> bool {
    if text.get(4) != Some(&b'-') || text.ends_with(b"BC") {
        return false;
    }
    let digits = text.iter().take(10).filter(|byte| byte.is_ascii_digit());
    epoch_days(digits.fold(0, |date, digit| date % 10_000_000 * 10 + i32::from(digit - b'0')))
        .is_none()
}

/// The UTC DATETIME of a TIMESTAMP between the years 0 and 9999, or of one of the [`crate::extremes`].
pub fn timestamp_to_datetime(timestamp: i64) -> i64 {
    if timestamp < TIMESTAMPS.start {
        return if timestamp == ZERO_TIMESTAMP { 0 } else { timestamp };
    }
    let days = timestamp.div_euclid(DAY) + EPOCH_OFFSET;
    let (cycle, day) = (days.div_euclid(DAYS_IN_CYCLE), days.rem_euclid(DAYS_IN_CYCLE));
    let year = (day - day / 1460 + day / 36_524 - day / 146_096) / 365;
    let day = day - (year * 365 + year / 4 - year / 100);
    let month = (5 * day + 2) / 153;
    let day = day - (153 * month + 2) / 5 + 1;
    let (year, month) = if month < 10 { (year, month + 3) } else { (year + 1, month - 9) };
    ((cycle * 400 + year) * 10_000 + month * 100 + day) * DAY + timestamp.rem_euclid(DAY)
}

pub(crate) fn write_date(out: &mut Vec<u8>, date: i32) {
    let (year, month, day) = date_parts(date);
    let ([a, b], [c, d]) = (two(year / 100), two(year % 100));
    let ([e, f], [g, h]) = (two(month), two(day));
    out.extend_from_slice(&[a, b, c, d, b'-', e, f, b'-', g, h]);
}

pub(crate) fn write_datetime(out: &mut Vec<u8>, datetime: i64, precision: u8) {
    write_date(out, (datetime / DAY) as i32);
    out.push(b' ');
    write_time(out, datetime % DAY, precision);
}

pub(crate) fn write_time(out: &mut Vec<u8>, time: i64, precision: u8) {
    if time < 0 {
        out.push(b'-');
    }
    let (seconds, micros) = ((time.abs() / SECOND) as i32, (time.abs() % SECOND) as i32);
    let hours = seconds / 3600;
    if hours >= 100 {
        out.push(two(hours / 100)[1]);
    }
    let ([a, b], [c, d], [e, f]) = (two(hours % 100), two(seconds / 60 % 60), two(seconds % 60));
    out.extend_from_slice(&[a, b, b':', c, d, b':', e, f]);
    if precision > 0 {
        let ([a, b], [c, d]) = (two(micros / 10_000), two(micros / 100 % 100));
        let [e, f] = two(micros % 100);
        out.extend_from_slice(&[b'.', a, b, c, d, e, f][..=usize::from(precision)]);
    }
}

fn two(number: i32) -> [u8; 2] {
    [b'0' + (number / 10) as u8, b'0' + (number % 10) as u8]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn days_agree_with_mysql() {
        // DATEDIFF(date, '1970-01-01')
        for (date, days) in
            [(10000101, -354_285), (15821010, -141_432), (20000229, 11_016), (99991231, 2_932_896)]
        {
            assert_eq!(epoch_days(date), Some(days));
        }
        for date in [0, 20240200, 20240001, 20230229, 19000229, 20240431] {
            assert_eq!(epoch_days(date), None);
        }
    }

    #[test]
    fn every_day_converts_there_and_back() {
        for day in -719_528..=2_932_896 {
            let timestamp = day * DAY + 1;
            assert_eq!(epoch_micros(timestamp_to_datetime(timestamp)), Some(timestamp));
        }
    }
}
