//! Adding to times, and the distance between two.

use millrace_model::Value;
use millrace_model::temporal::{self, DAY, SECOND};

use super::Want::{Any, Integer, Temporal, Text};
use super::cast::NO_TIME_OF_DAY;
use super::temporal::as_timestamp;
use super::{CallSite, Family};
use crate::kernel::{Exact, Refusal, kernel};
use crate::mistake::Result;
use crate::moment::{read_digits, read_fraction};
use crate::node::Node;
use crate::{Clock, Fraction, Moment, Type, Zone};

/// With a space, so that no function has this name.
pub(crate) const NAME: &str = "INTERVAL ";

pub(super) const ALL: Family = &[
    (NAME, |call_site| {
        Err(call_site
            .at
            .mistake("an interval can only be added to a date or time, or taken from one"))
    }),
    ("TIMESTAMPADD", add),
    ("TIMESTAMPDIFF", difference),
    ("TIMESTAMP_DIFF", difference),
    ("DATE_ADD", add_days),
];

#[derive(Clone, Copy)]
enum Length {
    Months(i128),
    Micros(i128),
}

impl Length {
    fn of(unit: &Node) -> Result<Self> {
        let seconds = |count: i128| Length::Micros(count * i128::from(SECOND));
        Ok(match unit.as_text().map(|name| name.strip_suffix('S').unwrap_or(name)) {
            Some("YEAR") => Length::Months(12),
            Some("QUARTER") => Length::Months(3),
            Some("MONTH") => Length::Months(1),
            Some("WEEK") => seconds(7 * 86_400),
            Some("DAY") => seconds(86_400),
            Some("HOUR") => seconds(3600),
            Some("MINUTE") => seconds(60),
            Some("SECOND") => seconds(1),
            _ => {
                return Err(unit
                    .at
                    .mistake("expected YEAR, QUARTER, MONTH, WEEK, DAY, HOUR, MINUTE or SECOND"));
            }
        })
    }

    fn times(self, count: i64) -> Self {
        match self {
            Length::Months(months) => Length::Months(months * i128::from(count)),
            Length::Micros(micros) => Length::Micros(micros * i128::from(count)),
        }
    }

    fn is_whole_days(self) -> bool {
        !matches!(self, Length::Micros(micros) if micros % i128::from(DAY) != 0)
    }

    /// An instant moves along the calendar of UTC.
    fn after(self, moment: Moment, clock: Clock) -> Exact<Moment> {
        let reading = if clock == Clock::Instant {
            moment.convert(clock, Clock::Plain, &Zone::UTC)?
        } else {
            moment
        };
        let moved = match self {
            Length::Months(months) => reading.plus_months(months),
            Length::Micros(micros) => reading.plus_micros(micros),
        }?;
        if clock == Clock::Instant {
            moved.convert(Clock::Plain, clock, &Zone::UTC)
        } else {
            Ok(moved)
        }
    }

    /// The length of a literal such as `'1 02:03:04.5' DAY TO SECOND`.
    fn parse(value: &Node, first: &Node, last: &Node) -> Result<Self> {
        const FIELDS: [(&str, i128, &str); 6] = [
            ("YEAR", 12, ""),
            ("MONTH", 1, "-"),
            ("DAY", 86_400, ""),
            ("HOUR", 3600, " "),
            ("MINUTE", 60, ":"),
            ("SECOND", 1, ":"),
        ];
        let (unit, text) = (Length::of(first)?, value.as_text().unwrap_or_default().trim());
        let (sign, text) = (
            if text.starts_with('-') { -1 } else { 1 },
            text.strip_prefix(['+', '-']).unwrap_or(text),
        );
        let place = |unit: &Node| {
            FIELDS
                .iter()
                .position(|(name, ..)| unit.as_text().is_some_and(|text| text.starts_with(name)))
        };
        let read = || {
            let (leading, mut rest) = read_digits(text, 15)?;
            let (Length::Months(mut total) | Length::Micros(mut total)) = unit.times(leading);
            let scale = if let Length::Months(_) = unit { 1 } else { SECOND.into() };
            let later = if first.as_text() == last.as_text() {
                &[]
            } else {
                FIELDS.get(place(first)? + 1..=place(last)?).filter(|fields| !fields.is_empty())?
            };
            for (_, size, separator) in later {
                let (count, after) = read_digits(
                    rest.strip_prefix(separator).filter(|_| !separator.is_empty())?,
                    2,
                )?;
                (total, rest) = (total + i128::from(count) * size * scale, after);
            }
            if let Some(places) = rest.strip_prefix('.').filter(|_| place(last) == Some(5)) {
                let (nanos, after) = read_fraction(places, 6)?;
                (total, rest) = (total + i128::from(nanos / 1000), after);
            }
            rest.is_empty().then_some(
                if scale == 1 { Length::Months(total) } else { Length::Micros(total) }.times(sign),
            )
        };
        read().ok_or_else(|| {
            value.at.mistake("this is not an interval of those units").help(
                "write it like `'3' DAY`, `'1-2' YEAR TO MONTH` or `'1 02:03:04' DAY TO SECOND`",
            )
        })
    }
}

/// `time + interval`. The arguments are the time and the interval's parts.
pub(crate) fn bind(mut call_site: CallSite) -> Result<Node> {
    call_site.takes(&[Temporal, Any, Any, Any, Any], &[])?;
    let parts = call_site.arguments.split_off(1);
    let is_negative = (call_site.name == "-") != (parts[0].as_text() == Some("-"));
    let length =
        Length::parse(&parts[1], &parts[2], &parts[3])?.times(if is_negative { -1 } else { 1 });
    let micros = if let Length::Micros(micros) = length { micros } else { 0 };
    let finer = |fraction: Fraction| Fraction {
        stored: (fraction.stored..6)
            .find(|digits| micros % 10_i128.pow(6 - u32::from(*digits)) == 0)
            .unwrap_or(6),
        ..fraction
    };
    match *call_site.type_of(0) {
        Type::Timestamp(clock, fraction) => call_site.gives(
            Type::Timestamp(clock, finer(fraction)),
            kernel!(|moment: Moment| length.after(moment, clock)),
        ),
        Type::Time(fraction) => {
            let kernel = kernel!(|time: i64| if (0..DAY).contains(&time) {
                Ok((i128::from(time) + micros).rem_euclid(DAY.into()) as i64)
            } else {
                Err(NO_TIME_OF_DAY)
            });
            call_site.gives(Type::Time(finer(fraction)), kernel)
        }
        _ => {
            const PART_OF_A_DAY: &Refusal = &Refusal::new(
                "a date cannot move by a part of a day",
                "`CAST` it to TIMESTAMP first",
            );
            if !length.is_whole_days() && !call_site.settings.is_lossy {
                return Err(call_site.at.mistake(PART_OF_A_DAY.problem).help(PART_OF_A_DAY.help));
            }
            let days = if let Length::Micros(micros) = length {
                Length::Micros(micros - micros % i128::from(DAY))
            } else {
                length
            };
            let kernel = kernel!(call => |date: i64| match length.is_whole_days() || call.may_lose() {
                true => Ok(days.after(Moment::at(date * DAY), Clock::Plain)?.micros / DAY),
                false => Err(PART_OF_A_DAY),
            });
            call_site.gives(Type::Date, kernel)
        }
    }
}

/// The clock of an argument, once it is a timestamp.
fn clock_of(call_site: &mut CallSite, index: usize) -> Result<Clock> {
    match *call_site.type_of(index) {
        Type::Timestamp(clock, _) => Ok(clock),
        Type::Date => as_timestamp(call_site, index, Clock::Plain).map(|()| Clock::Plain),
        _ => Err(call_site.misfit(&call_site.arguments[index], "a date or timestamp")),
    }
}

fn add(mut call_site: CallSite) -> Result<Node> {
    call_site.takes(&[Text, Integer, Temporal], &[])?;
    let (unit, zone) =
        (Length::of(&call_site.arguments.remove(0))?, call_site.settings.zone.clone());
    if *call_site.type_of(1) == Type::Date && unit.is_whole_days() {
        return call_site.gives(
            Type::Date,
            kernel!(|count: i64, date: i64| Ok(unit
                .times(count)
                .after(Moment::at(date * DAY), Clock::Plain)?
                .micros
                / DAY)),
        );
    }
    let (clock, data_type) = (clock_of(&mut call_site, 1)?, call_site.type_of(1).clone());
    // Hours are elapsed time, also where the clocks change between.
    let along = if unit.is_whole_days() || clock == Clock::Zoned { clock } else { Clock::Instant };
    let kernel = kernel!(call => |count: i64, moment: Moment| {
        let moved = unit.times(count).after(moment.convert(clock, along, &zone)?, along)?.convert(along, clock, &zone)?;
        let in_millis = Moment { micros: moved.micros - moved.micros.rem_euclid(1000), nanos: 0, ..moved };
        Ok(if moved != in_millis && call.may_lose() { in_millis } else { moved })
    });
    call_site.gives(data_type, kernel)
}

/// As in Flink CDC, months and years are the difference of those numbers alone, and an instant's are those of UTC.
fn difference(mut call_site: CallSite) -> Result<Node> {
    const TOO_FAR: &Refusal = &Refusal::null_in_flink(
        "the difference is too big for an INT",
        "count in a larger unit, or subtract two `UNIX_TIMESTAMP`s",
    );
    call_site.takes(&[Text, Temporal, Temporal], &[])?;
    let (unit, zone) =
        (Length::of(&call_site.arguments.remove(0))?, call_site.settings.zone.clone());
    let clocks = [clock_of(&mut call_site, 0)?, clock_of(&mut call_site, 1)?];
    let place = move |moment: Moment, clock: Clock| -> Exact<i64> {
        let reading = if clock == Clock::Instant {
            moment.convert(clock, Clock::Plain, &Zone::UTC)?
        } else {
            moment
        };
        let (year, month, _) = reading.epoch().map(|_| temporal::date_parts(reading.date()))?;
        Ok(match unit {
            Length::Months(months) => i64::from(year * 12 + month - 1) / months as i64,
            Length::Micros(_) => {
                moment.convert(clock, Clock::Instant, &zone)?.micros.div_euclid(1000)
            }
        })
    };
    let divisor = if let Length::Micros(micros) = unit { micros as i64 / 1000 } else { 1 };
    let kernel = kernel!(|from: Moment, to: Moment| {
        let count = (place(to, clocks[1])? - place(from, clocks[0])?) / divisor;
        i32::try_from(count).map(i64::from).map_err(|_| TOO_FAR)
    });
    call_site.gives(Type::INT, kernel)
}

/// Gives text, as in Flink CDC.
fn add_days(mut call_site: CallSite) -> Result<Node> {
    call_site.takes(&[Temporal, Integer], &[])?;
    clock_of(&mut call_site, 0)?;
    as_timestamp(&mut call_site, 0, Clock::Plain)?;
    let kernel = kernel!(|moment: Moment, days: i64| Ok(Value::Date(
        moment.plus_micros(i128::from(days) * i128::from(DAY))?.date()
    )
    .to_text()));
    call_site.gives(Type::Text, kernel)
}
