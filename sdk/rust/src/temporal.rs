//! Dates and times, with room for MySQL's zero dates and long times.

use std::fmt;

pub(crate) const DAY: i64 = 86_400_000_000;

/// Any part may be zero, as in `0000-00-00` or `2024-02-00`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Date {
    pub year: u16,
    pub month: u8,
    pub day: u8,
}

/// A wall clock, in no time zone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DateTime {
    pub date: Date,
    /// Since midnight.
    pub time: Time,
}

/// An instant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp {
    /// Since 1970 in UTC.
    pub micros: i64,
}

/// Up to 838:59:59 either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time {
    pub micros: i64,
}

impl Date {
    fn unpack(packed: i32) -> Self {
        Date {
            year: (packed / 10_000) as u16,
            month: (packed / 100 % 100) as u8,
            day: (packed % 100) as u8,
        }
    }

    fn pack(self) -> i32 {
        assert!(self.year <= 9999 && self.month <= 12 && self.day <= 31, "{self:?} is no date");
        i32::from(self.year) * 10_000 + i32::from(self.month) * 100 + i32::from(self.day)
    }

    pub(crate) fn from_le_bytes(bytes: [u8; 4]) -> Self {
        Self::unpack(i32::from_le_bytes(bytes))
    }

    pub(crate) fn to_le_bytes(self) -> [u8; 4] {
        self.pack().to_le_bytes()
    }
}

impl DateTime {
    pub(crate) fn from_le_bytes(bytes: [u8; 8]) -> Self {
        let packed = i64::from_le_bytes(bytes);
        DateTime { date: Date::unpack((packed / DAY) as i32), time: Time { micros: packed % DAY } }
    }

    pub(crate) fn to_le_bytes(self) -> [u8; 8] {
        assert!((0..DAY).contains(&self.time.micros), "{} is no time of day", self.time);
        (i64::from(self.date.pack()) * DAY + self.time.micros).to_le_bytes()
    }
}

impl Timestamp {
    /// MySQL's `0000-00-00 00:00:00`.
    pub const ZERO: Timestamp = Timestamp { micros: i64::MIN };

    /// `None` for a date that the calendar lacks.
    pub fn from_utc(DateTime { date, time }: DateTime) -> Option<Self> {
        if date.pack() == 0 && time.micros == 0 {
            return Some(Self::ZERO);
        }
        let (year, month, day) =
            (date.year.into(), usize::from(date.month).checked_sub(1)?, i64::from(date.day));
        let lengths = month_lengths(year);
        let days =
            days_before(year) - days_before(1970) + lengths[..month].iter().sum::<i64>() + day - 1;
        (1..=lengths[month])
            .contains(&day)
            .then_some(Timestamp { micros: days * DAY + time.micros })
    }

    /// The wall clock in UTC.
    pub fn to_utc(self) -> DateTime {
        if self == Self::ZERO {
            return DateTime::from_le_bytes([0; 8]);
        }
        let days = self.micros.div_euclid(DAY) + days_before(1970);
        let mut year = days / 365;
        while days_before(year) > days {
            year -= 1;
        }
        let (mut month, mut day) = (1, days - days_before(year));
        for length in month_lengths(year) {
            if day < length {
                break;
            }
            (month, day) = (month + 1, day - length);
        }
        let date = Date { year: year as u16, month, day: day as u8 + 1 };
        DateTime { date, time: Time { micros: self.micros.rem_euclid(DAY) } }
    }

    pub(crate) fn from_le_bytes(bytes: [u8; 8]) -> Self {
        Timestamp { micros: i64::from_le_bytes(bytes) }
    }

    pub(crate) fn to_le_bytes(self) -> [u8; 8] {
        self.micros.to_le_bytes()
    }
}

fn days_before(year: i64) -> i64 {
    year * 365 + (year + 3) / 4 - (year + 99) / 100 + (year + 399) / 400
}

fn month_lengths(year: i64) -> [i64; 12] {
    let is_leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
    [31, 28 + i64::from(is_leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31]
}

impl Time {
    pub(crate) fn from_le_bytes(bytes: [u8; 8]) -> Self {
        Time { micros: i64::from_le_bytes(bytes) }
    }

    pub(crate) fn to_le_bytes(self) -> [u8; 8] {
        self.micros.to_le_bytes()
    }
}

impl fmt::Display for Date {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04}-{:02}-{:02}", self.year, self.month, self.day)
    }
}

impl fmt::Display for DateTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.date, self.time)
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_utc().fmt(f)
    }
}

/// With six decimal places, or none for a whole second.
impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = if self.micros < 0 { "-" } else { "" };
        let (seconds, micros) =
            (self.micros.unsigned_abs() / 1_000_000, self.micros.unsigned_abs() % 1_000_000);
        write!(f, "{sign}{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)?;
        if micros == 0 { Ok(()) } else { write!(f, ".{micros:06}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timestamps_print_as_from_unixtime_does() {
        for (micros, text) in [
            (1_000_000, "1970-01-01 00:00:01"),
            (951_868_799_000_001, "2000-02-29 23:59:59.000001"),
            (1_735_689_599_000_000, "2024-12-31 23:59:59"),
            (2_147_483_647_000_000, "2038-01-19 03:14:07"),
            (i64::MIN, "0000-00-00 00:00:00"),
        ] {
            assert_eq!(Timestamp { micros }.to_string(), text);
            assert_eq!(
                Timestamp::from_utc(Timestamp { micros }.to_utc()),
                Some(Timestamp { micros })
            );
        }
    }
}
