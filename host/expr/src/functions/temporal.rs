//! The clock, the parts of a time, and times to and from text.

use millrace_model::temporal::{self, DAY, SECOND};

use super::Want::{Integer, Temporal, Text};
use super::call_site::Prepared;
use super::{CallSite, Family};
use crate::date_format::{DateFormat, Flavour};
use crate::kernel::{Call, Exact, Refusal, kernel, text_kernel};
use crate::mistake::Result;
use crate::moment::Day;
use crate::node::Node;
use crate::{Clock, Fraction, Moment, Type, Zone};

pub(super) const ALL: Family = &[
    ("NOW", |call_site| now(call_site, INSTANT)),
    ("CURRENT_TIMESTAMP", |call_site| now(call_site, INSTANT)),
    ("LOCALTIMESTAMP", |call_site| now(call_site, Type::Timestamp(Clock::Plain, Fraction::of(3)))),
    ("LOCALTIME", |call_site| now(call_site, Type::Time(Fraction::of(0)))),
    ("CURRENT_TIME", |call_site| now(call_site, Type::Time(Fraction::of(0)))),
    ("CURRENT_DATE", |call_site| now(call_site, Type::Date)),
    ("EXTRACT", extract),
    ("YEAR", |call_site| part(call_site, "YEAR")),
    ("QUARTER", |call_site| part(call_site, "QUARTER")),
    ("MONTH", |call_site| part(call_site, "MONTH")),
    ("WEEK", |call_site| part(call_site, "WEEK")),
    ("DAYOFYEAR", |call_site| part(call_site, "DOY")),
    ("DAYOFMONTH", |call_site| part(call_site, "DAY")),
    ("DAYOFWEEK", |call_site| part(call_site, "DOW")),
    ("HOUR", |call_site| part(call_site, "HOUR")),
    ("MINUTE", |call_site| part(call_site, "MINUTE")),
    ("SECOND", |call_site| part(call_site, "SECOND")),
    ("DATE_FORMAT", date_format),
    ("DATE_FORMAT_TZ", date_format_in_zone),
    ("FROM_UNIXTIME", from_unix_time),
    ("UNIX_TIMESTAMP", unix_timestamp),
    ("TO_DATE", to_date),
    ("TO_TIMESTAMP", to_timestamp),
    ("TO_TIMESTAMP_LTZ", to_instant),
];

const INSTANT: Type = Type::Timestamp(Clock::Instant, Fraction::of(3));
const DATE_AND_TIME: &str = "yyyy-MM-dd HH:mm:ss";
const MISMATCH: &Refusal = &Refusal::new(
    "the text is no date in that format",
    "mend the row or the format; `TRY_CAST` gives NULL for text that is no ISO date",
);

/// Makes argument `index` a timestamp of `clock`. One that has an offset of its own keeps its reading.
pub(super) fn as_timestamp(call_site: &mut CallSite, index: usize, clock: Clock) -> Result<()> {
    match *call_site.type_of(index) {
        Type::Timestamp(Clock::Zoned, _) if clock == Clock::Plain => Ok(()),
        ref other => call_site.convert(index, &Type::Timestamp(clock, other.fraction())),
    }
}

fn now(call_site: CallSite, data_type: Type) -> Result<Node> {
    let outer = call_site.inner(call_site.at, Vec::new());
    outer.converted(
        call_site.gives_anew(
            INSTANT,
            Box::new(|call| call.each(|_| Ok(Moment::at(call.context.now)))),
        )?,
        &data_type,
    )
}

fn extract(mut call_site: CallSite) -> Result<Node> {
    call_site.takes(&[Text, Temporal], &[])?;
    let unit = call_site.arguments.remove(0);
    call_site.at = unit.at;
    part(call_site, unit.as_text().unwrap_or_default())
}

fn part(mut call_site: CallSite, unit: &str) -> Result<Node> {
    call_site.takes(&[Temporal], &[])?;
    if matches!(call_site.type_of(0), Type::Time(_))
        && !matches!(unit, "HOUR" | "MINUTE" | "SECOND")
    {
        return Err(call_site.misfit(&call_site.arguments[0], "a date"));
    }
    as_timestamp(&mut call_site, 0, Clock::Plain)?;
    // A part of a zero date is zero, as in MySQL.
    let part: fn(Moment) -> Exact<i32> = match unit {
        "YEAR" => |moment| Ok(moment.date() / 10_000),
        "QUARTER" => |moment| Ok((temporal::date_parts(moment.date()).1 + 2) / 3),
        "MONTH" => |moment| Ok(temporal::date_parts(moment.date()).1),
        "DAY" => |moment| Ok(moment.date() % 100),
        "WEEK" => {
            |moment| Day::of(moment.date()).and_then(|day| Ok(day.week(4 - day.of_week())?.1))
        }
        "DOY" => |moment| Ok(Day::of(moment.date())?.of_year),
        "DOW" => |moment| Ok(Day::of(moment.date())?.of_week() % 7 + 1),
        "HOUR" => |moment| Ok((moment.micros % DAY / SECOND / 3600) as i32),
        "MINUTE" => |moment| Ok((moment.micros / SECOND / 60 % 60) as i32),
        "SECOND" => |moment| Ok((moment.micros / SECOND % 60) as i32),
        _ => {
            return Err(call_site.at.mistake(
                "expected YEAR, QUARTER, MONTH, WEEK, DAY, DOY, DOW, HOUR, MINUTE or SECOND",
            ));
        }
    };
    call_site.gives(Type::BIGINT, kernel!(|moment: Moment| part(moment).map(i64::from)))
}

fn writer(call_site: &CallSite, flavour: Flavour) -> Result<Prepared<DateFormat>> {
    call_site.prepare(1, "date format", move |pattern| DateFormat::for_writing(pattern, flavour))
}

fn reader(call_site: &CallSite, flavour: Flavour) -> Result<Prepared<DateFormat>> {
    call_site.prepare(1, "date format", move |pattern| DateFormat::for_reading(pattern, flavour))
}

fn zone(call_site: &CallSite) -> Result<Prepared<Zone>> {
    call_site.prepare(2, "time zone", |name| {
        Zone::parse(name).ok_or_else(|| "write one such as `Asia/Shanghai` or `+08:00`".into())
    })
}

/// The clock of the first argument, once that is a timestamp.
fn own_clock(call_site: &mut CallSite) -> Result<Clock> {
    if let Type::Timestamp(clock, _) = *call_site.type_of(0) {
        return Ok(clock);
    }
    as_timestamp(call_site, 0, Clock::Plain).map(|()| Clock::Plain)
}

fn date_format(mut call_site: CallSite) -> Result<Node> {
    call_site.takes(&[Temporal, Text], &[])?;
    let flavour = if matches!(call_site.type_of(0), Type::Timestamp(..)) {
        Flavour::SimpleDateFormat
    } else {
        Flavour::DateTimeFormatter
    };
    let (format, clock, zone) =
        (writer(&call_site, flavour)?, own_clock(&mut call_site)?, call_site.settings.zone.clone());
    let kernel = text_kernel!(out => |moment: Moment, pattern: &str| format.with(pattern, |format| format.write(out, moment.convert(clock, Clock::Zoned, &zone)?, &zone)));
    call_site.gives(Type::Text, kernel)
}

fn date_format_in_zone(mut call_site: CallSite) -> Result<Node> {
    call_site.takes(&[Temporal, Text], &[Text])?;
    if call_site.arguments.len() == 2 {
        call_site.arguments.insert(1, Node::text(DATE_AND_TIME, call_site.at));
    }
    let (format, zone, clock) = (
        writer(&call_site, Flavour::DateTimeFormatter)?,
        zone(&call_site)?,
        own_clock(&mut call_site)?,
    );
    let kernel = text_kernel!(out => |moment: Moment, pattern: &str, name: &str| {
        zone.with(name, |zone| format.with(pattern, |format| format.write(out, moment.convert(clock, Clock::Zoned, zone)?, zone)))
    });
    call_site.gives(Type::Text, kernel)
}

fn from_unix_time(mut call_site: CallSite) -> Result<Node> {
    call_site.takes(&[Integer], &[Text])?;
    call_site.or_text(1, DATE_AND_TIME);
    let seconds = call_site.arguments.remove(0);
    let instant = kernel!(|seconds: i64| Moment::instant(i128::from(seconds) * i128::from(SECOND)));
    call_site
        .arguments
        .insert(0, call_site.inner(call_site.at, vec![seconds]).gives(INSTANT, instant)?);
    date_format(call_site)
}

/// Java's older class passes over whatever follows the date.
fn read(
    call: &Call,
    format: &DateFormat,
    text: &str,
    (clock, zone): (Clock, &Zone),
) -> Exact<Moment> {
    let (moment, read_clock, _) = format
        .read(text)
        .filter(|(.., rest)| rest.is_empty() || call.may_lose())
        .ok_or(MISMATCH)?;
    moment.convert(read_clock, clock, zone)
}

fn unix_timestamp(mut call_site: CallSite) -> Result<Node> {
    if call_site.arguments.is_empty() {
        return call_site.gives_anew(
            Type::BIGINT,
            Box::new(|call| call.each(|_| Ok(call.context.now / SECOND))),
        );
    }
    let zone = call_site.settings.zone.clone();
    if call_site.arguments.len() == 1 && call_site.type_of(0).is_temporal() {
        as_timestamp(&mut call_site, 0, Clock::Instant)?;
        return call_site.gives(
            Type::BIGINT,
            kernel!(|moment: Moment| moment
                .convert(Clock::Instant, Clock::Zoned, &zone)
                .map(|_| moment.micros / SECOND)),
        );
    }
    call_site.takes(&[Text], &[Text])?;
    call_site.or_text(1, DATE_AND_TIME);
    let format = reader(&call_site, Flavour::SimpleDateFormat)?;
    let kernel = kernel!(call => |text: &str, pattern: &str| match format.with(pattern, |format| read(call, format, text, (Clock::Instant, &zone))) {
        Err(_) if call.may_lose() => Ok(i64::MIN),
        instant => Ok(instant?.micros / SECOND),
    });
    call_site.gives(Type::BIGINT, kernel)
}

fn to_date(mut call_site: CallSite) -> Result<Node> {
    const NO_DATE: &Refusal = &Refusal::null_in_flink(MISMATCH.problem, MISMATCH.help);
    if call_site.arguments.len() == 1
        && matches!(call_site.type_of(0), Type::Date | Type::Timestamp(..))
    {
        // Flink CDC takes an instant's date in UTC, whatever the job's zone.
        let clock = if own_clock(&mut call_site)? == Clock::Instant {
            Clock::Instant
        } else {
            Clock::Plain
        };
        return call_site.gives(
            Type::Date,
            kernel!(|moment: Moment| Ok(
                moment.convert(clock, Clock::Plain, &Zone::UTC)?.micros / DAY
            )),
        );
    }
    call_site.takes(&[Text], &[Text])?;
    call_site.or_text(1, "yyyy-MM-dd");
    let format = reader(&call_site, Flavour::DateTimeFormatter)?;
    let kernel = kernel!(|text: &str, pattern: &str| format.with(pattern, |format| {
        match format.read(text) {
            Some((moment, _, "")) => Ok(moment.micros / DAY),
            _ => Err(NO_DATE),
        }
    }));
    call_site.gives(Type::Date, kernel)
}

/// That of times which are read by the format in the second argument.
fn fraction_read(call_site: &CallSite) -> Fraction {
    let has_micros =
        call_site.arguments[1].as_text().is_none_or(|pattern| pattern.contains("SSSS"));
    Fraction::of(if has_micros { 6 } else { 3 })
}

/// Refuses decimal places that the column would not keep.
fn storable(call: &Call, moment: Moment, fraction: Fraction) -> Exact<Moment> {
    const TOO_FINE: &Refusal = &Refusal::new(
        "the time has more decimal places than its column",
        "cut them off with `SUBSTR`, or write `SSSSSS` in the format",
    );
    let is_finer = moment.nanos != 0 || fraction.stored < 6 && moment.micros % 1000 != 0;
    if is_finer && !call.may_lose() { Err(TOO_FINE) } else { Ok(moment) }
}

fn to_timestamp(mut call_site: CallSite) -> Result<Node> {
    call_site.takes(&[Text], &[Text])?;
    call_site.or_text(1, DATE_AND_TIME);
    let (format, zone, fraction) = (
        reader(&call_site, Flavour::SimpleDateFormat)?,
        call_site.settings.zone.clone(),
        fraction_read(&call_site),
    );
    let kernel = kernel!(call => |text: &str, pattern: &str| storable(call, format.with(pattern, |format| read(call, format, text, (Clock::Plain, &zone)))?, fraction));
    call_site.gives(Type::Timestamp(Clock::Plain, fraction), kernel)
}

fn to_instant(mut call_site: CallSite) -> Result<Node> {
    const NO_PRECISION: &Refusal = &Refusal::new(
        "the precision is neither 0 nor 3",
        "0 is for seconds, and 3 for milliseconds",
    );
    if call_site.type_of(0).is_number() {
        call_site.takes(&[Integer], &[Integer])?;
        call_site.or_integer(1, 3);
        let kernel = kernel!(|count: i64, precision: i64| match precision {
            0 | 3 => Moment::instant(i128::from(count) * 10_i128.pow(6 - precision as u32)),
            _ => Err(NO_PRECISION),
        });
        return call_site.gives(INSTANT, kernel);
    }
    call_site.takes(&[Text], &[Text; 2])?;
    // Flink CDC documents this format without its milliseconds, and reads it with them.
    let plain = (call_site.arguments.len() == 1)
        .then(|| DateFormat::for_reading(DATE_AND_TIME, Flavour::DateTimeFormatter).ok())
        .flatten();
    call_site.or_text(1, "yyyy-MM-dd HH:mm:ss.SSS");
    call_site.or_text(2, "UTC");
    let (format, zone, fraction) = (
        reader(&call_site, Flavour::DateTimeFormatter)?,
        zone(&call_site)?,
        fraction_read(&call_site),
    );
    let kernel = kernel!(call => |text: &str, pattern: &str, name: &str| zone.with(name, |zone| {
        let instant = format.with(pattern, |format| read(call, format, text, (Clock::Instant, zone)));
        storable(call, instant.or_else(|refusal| read(call, plain.as_ref().ok_or(refusal)?, text, (Clock::Instant, zone)))?, fraction)
    }));
    call_site.gives(Type::Timestamp(Clock::Instant, fraction), kernel)
}
