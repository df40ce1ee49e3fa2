//! Timestamps, time zones and the calendar.

use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use millrace_model::temporal::{self, DAY, SECOND, ZERO_TIMESTAMP};

use crate::Clock;
use crate::kernel::{Exact, Refusal};

const NO_CALENDAR: &Refusal = &Refusal::new(
    "the date is on no calendar",
    "test for it first, as in `CASE WHEN d >= DATE '1000-01-01' THEN ... END`",
);
pub(crate) const OUT_OF_RANGE: &Refusal =
    &Refusal::new("the result is outside the years 0 to 9999", "test for it first, with `CASE`");
/// Those years, in microseconds since 1970.
const YEARS: std::ops::Range<i64> = -719_528 * DAY..2_932_897 * DAY;

/// A timestamp's value. As an `i128` it keeps its order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment {
    /// For an instant, since 1970. Otherwise a DATETIME as [`temporal`] packs it.
    pub micros: i64,
    pub nanos: u16,
    /// Seconds east of UTC, for [`Clock::Zoned`].
    pub offset: i32,
}

impl From<Moment> for i128 {
    #[inline]
    fn from(moment: Moment) -> i128 {
        i128::from(moment.micros) << 48
            | i128::from(moment.nanos) << 32
            | i128::from(moment.offset as u32)
    }
}

impl From<i128> for Moment {
    #[inline]
    fn from(bits: i128) -> Moment {
        Moment { micros: (bits >> 48) as i64, nanos: (bits >> 32) as u16, offset: bits as i32 }
    }
}

impl Moment {
    pub(crate) fn at(micros: i64) -> Self {
        Moment { micros, ..Moment::default() }
    }

    pub(crate) fn instant(micros: i128) -> Exact<Self> {
        micros
            .try_into()
            .ok()
            .filter(|value| YEARS.contains(value))
            .map(Moment::at)
            .ok_or(OUT_OF_RANGE)
    }

    /// The packed date of a reading.
    pub(crate) fn date(self) -> i32 {
        (self.micros / DAY) as i32
    }

    /// A reading as if it were in UTC, in microseconds since 1970.
    pub(crate) fn epoch(self) -> Exact<i64> {
        temporal::epoch_micros(self.micros).ok_or(NO_CALENDAR)
    }

    /// The reading of UTC at that time, with this one's nanoseconds.
    fn with_epoch(self, micros: i128) -> Exact<Self> {
        Ok(Moment {
            micros: temporal::timestamp_to_datetime(Moment::instant(micros)?.micros),
            ..self
        })
    }

    /// Moves a reading along its own clock face.
    pub(crate) fn plus_micros(self, micros: i128) -> Exact<Self> {
        self.with_epoch(i128::from(self.epoch()?) + micros)
    }

    /// A day that the new month lacks becomes its last.
    pub(crate) fn plus_months(self, months: i128) -> Exact<Self> {
        self.epoch()?;
        let (year, month, day) = temporal::date_parts(self.date());
        let months = i128::from(year * 12 + month - 1) + months;
        let months = i32::try_from(months)
            .ok()
            .filter(|total| (0..120_000).contains(total))
            .ok_or(OUT_OF_RANGE)?;
        let mut dates =
            (1..=day).rev().map(|day| months / 12 * 10_000 + (months % 12 + 1) * 100 + day);
        let date = dates.find(|date| temporal::epoch_days(*date).is_some()).ok_or(OUT_OF_RANGE)?;
        Ok(Moment { micros: temporal::datetime(date, self.micros % DAY), ..self })
    }

    /// `zone` stands in wherever a clock has no offset of its own. Zero stays zero.
    #[inline]
    pub(crate) fn convert(self, from: Clock, to: Clock, zone: &Zone) -> Exact<Self> {
        let offset = |seconds: i32| i128::from(seconds) * i128::from(SECOND);
        let moment = match (from, to) {
            _ if from == to => self,
            (Clock::Instant, Clock::Plain) if self.micros == ZERO_TIMESTAMP => Moment::at(0),
            (Clock::Plain, Clock::Instant) if self.micros == 0 => Moment::at(ZERO_TIMESTAMP),
            (Clock::Instant, _) if self.micros == ZERO_TIMESTAMP => return Err(NO_CALENDAR),
            (Clock::Instant, _) => {
                let micros_ahead = zone.offset_at(self.micros);
                Moment { offset: micros_ahead, ..self }
                    .with_epoch(i128::from(self.micros) + offset(micros_ahead))?
            }
            (Clock::Plain, Clock::Zoned) => Moment { offset: zone.offset_of(self)?, ..self },
            (Clock::Plain, _) => {
                return self.convert(from, Clock::Zoned, zone)?.convert(Clock::Zoned, to, zone);
            }
            (Clock::Zoned, _) => {
                let instant = Moment {
                    nanos: self.nanos,
                    ..Moment::instant(i128::from(self.epoch()?) - offset(self.offset))?
                };
                instant.convert(Clock::Instant, to, zone)?
            }
        };
        Ok(if to == Clock::Zoned { moment } else { Moment { offset: 0, ..moment } })
    }
}

/// A day's place in its week and year.
pub(crate) struct Day {
    pub(crate) since_1970: i32,
    pub(crate) year: i32,
    /// From 1.
    pub(crate) of_year: i32,
}

impl Day {
    pub(crate) fn of(date: i32) -> Exact<Self> {
        let (since_1970, year) = (temporal::epoch_days(date).ok_or(NO_CALENDAR)?, date / 10_000);
        Ok(Day {
            since_1970,
            year,
            of_year: since_1970 - temporal::epoch_days(year * 10_000 + 101).ok_or(NO_CALENDAR)? + 1,
        })
    }

    /// Monday is 1.
    pub(crate) fn of_week(&self) -> i32 {
        (self.since_1970 + 3).rem_euclid(7) + 1
    }

    /// The year and number of the week, which are those of the day `shift` days on.
    pub(crate) fn week(&self, shift: i32) -> Exact<(i32, i32)> {
        let decisive =
            Moment::default().with_epoch(i128::from(self.since_1970 + shift) * i128::from(DAY))?;
        let decisive = Day::of(decisive.date())?;
        Ok((decisive.year, (decisive.of_year - 1) / 7 + 1))
    }
}

/// From the zone database inside the binary, so that every machine gives the same rows.
#[derive(Clone)]
pub struct Zone {
    rules: TimeZone,
    fixed: Option<i32>,
}

impl Zone {
    pub const UTC: Zone = Zone { rules: TimeZone::UTC, fixed: Some(0) };

    /// Takes `Asia/Shanghai`, `UTC`, `+08:00` and `GMT-8`.
    pub fn parse(name: &str) -> Option<Zone> {
        let offset = ["UTC", "GMT", "UT"].iter().find_map(|prefix| name.strip_prefix(prefix));
        match offset
            .filter(|rest| rest.is_empty())
            .map(|_| (0, ""))
            .or_else(|| read_offset(offset.unwrap_or(name)))
        {
            Some((seconds, "")) => Some(Zone {
                rules: TimeZone::fixed(Offset::from_seconds(seconds).ok()?),
                fixed: Some(seconds),
            }),
            _ => Some(Zone {
                rules: TimeZone::get(name).ok().filter(|zone| !zone.is_unknown())?,
                fixed: None,
            }),
        }
    }

    /// The machine's, by its name.
    pub fn system() -> Option<Zone> {
        Zone::parse(TimeZone::system().iana_name().unwrap_or("UTC"))
    }

    pub fn name(&self) -> String {
        let mut offset = String::new();
        crate::render::write_offset(&mut offset, self.fixed.unwrap_or(0), ":", false);
        self.rules.iana_name().map_or(offset, String::from)
    }

    fn timestamp(micros: i64) -> jiff::Timestamp {
        jiff::Timestamp::from_second(micros.div_euclid(SECOND)).unwrap_or(jiff::Timestamp::MAX)
    }

    pub(crate) fn abbreviation(&self, micros: i64) -> String {
        self.rules.to_offset_info(Zone::timestamp(micros)).abbreviation().into()
    }

    #[inline]
    fn offset_at(&self, micros: i64) -> i32 {
        self.fixed.unwrap_or_else(|| self.rules.to_offset(Zone::timestamp(micros)).seconds())
    }

    /// As in Java, a reading that clocks skip or repeat gets the offset from before the change.
    #[inline]
    fn offset_of(&self, reading: Moment) -> Exact<i32> {
        let micros = reading.epoch()?;
        Ok(self.fixed.unwrap_or_else(|| {
            let (AmbiguousOffset::Unambiguous { offset }
            | AmbiguousOffset::Gap { before: offset, .. }
            | AmbiguousOffset::Fold { before: offset, .. }) = self
                .rules
                .to_ambiguous_timestamp(Offset::UTC.to_datetime(Zone::timestamp(micros)))
                .offset();
            offset.seconds()
        }))
    }
}

/// `Z`, `+08`, `+0800` or `+08:00` at the start of a text, in seconds, with the rest.
pub(crate) fn read_offset(text: &str) -> Option<(i32, &str)> {
    if let Some(rest) = text.strip_prefix('Z') {
        return Some((0, rest));
    }
    let (sign, text) = (if text.starts_with('-') { -1 } else { 1 }, text.strip_prefix(['+', '-'])?);
    let (hours, rest) = read_digits(text, 2)?;
    let (minutes, rest) =
        read_digits(rest.strip_prefix(':').unwrap_or(rest), 2).unwrap_or((0, rest));
    (hours <= 18 && minutes < 60).then_some((sign * (hours * 3600 + minutes * 60) as i32, rest))
}

/// From one to `most` digits at the start of a text, with the rest.
pub(crate) fn read_digits(text: &str, most: usize) -> Option<(i64, &str)> {
    let (digits, rest) =
        text.split_at(text.bytes().take(most).take_while(u8::is_ascii_digit).count());
    Some((digits.parse().ok()?, rest))
}

/// Decimal places at the start of a text, in nanoseconds, with the rest.
pub(crate) fn read_fraction(text: &str, most: usize) -> Option<(i64, &str)> {
    let (digits, rest) = read_digits(text, most.min(9))?;
    Some((digits * 10_i64.pow(9 - (text.len() - rest.len()) as u32), rest))
}

/// `10:15`, `10:15:30` or `10:15:30.5`, in nanoseconds, with the rest.
pub(crate) fn read_clock(text: &str) -> Option<(i64, &str)> {
    let (hours, rest) = read_digits(text, 2)?;
    let (minutes, rest) = read_digits(rest.strip_prefix(':')?, 2)?;
    let (seconds, rest) =
        rest.strip_prefix(':').map_or(Some((0, rest)), |rest| read_digits(rest, 2))?;
    let (nanos, rest) =
        rest.strip_prefix('.').map_or(Some((0, rest)), |rest| read_fraction(rest, 9))?;
    (hours < 24 && minutes < 60 && seconds < 60)
        .then_some((((hours * 60 + minutes) * 60 + seconds) * SECOND * 1000 + nanos, rest))
}

/// A reading, unless it is on no calendar.
pub(crate) fn reading([year, month, day]: [i64; 3], nanos: i64) -> Option<Moment> {
    let date = temporal::date(
        u16::try_from(year).ok().filter(|number| *number < 10_000)?,
        month.try_into().ok().filter(|number| *number <= 12)?,
        day.try_into().ok().filter(|number| *number <= 31)?,
    );
    temporal::epoch_days(date)?;
    Some(Moment {
        micros: temporal::datetime(date, nanos / 1000),
        nanos: (nanos % 1000) as u16,
        offset: 0,
    })
}

/// ISO 8601, with `T` or a space, and with or without a time and an offset.
pub(crate) fn parse_iso(text: &str) -> Option<(Moment, Clock)> {
    let (year, rest) = read_digits(text, 4).filter(|(_, rest)| text.len() - rest.len() == 4)?;
    let (month, rest) = read_digits(rest.strip_prefix('-')?, 2)?;
    let (day, rest) = read_digits(rest.strip_prefix('-')?, 2)?;
    let (nanos, rest) = rest.strip_prefix(['T', ' ']).map_or(Some((0, rest)), read_clock)?;
    let moment = reading([year, month, day], nanos)?;
    if rest.is_empty() {
        return Some((moment, Clock::Plain));
    }
    let (offset, rest) = read_offset(rest)?;
    (rest.is_empty() || rest.starts_with('[') && rest.ends_with(']'))
        .then_some((Moment { offset, ..moment }, Clock::Zoned))
}
