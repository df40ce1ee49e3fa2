//! The clock, the parts of a time, and times to and from text.

use millrace_model::temporal::{self, DAY, SECOND};

use super::Want::{Integer, Temporal, Text};
use super::site::Prepared;
use super::{Family, Site};
use crate::date_format::{DateFormat, Flavour};
use crate::kernel::{Call, Exact, Refusal, kernel, text_kernel};
use crate::mistake::Result;
use crate::moment::Day;
use crate::node::Node;
use crate::{Clock, Fraction, Moment, Type, Zone};

pub(super) const ALL: Family = &[
    ("NOW", |site| now(site, INSTANT)),
    ("CURRENT_TIMESTAMP", |site| now(site, INSTANT)),
    ("LOCALTIMESTAMP", |site| now(site, Type::Timestamp(Clock::Plain, Fraction::of(3)))),
    ("LOCALTIME", |site| now(site, Type::Time(Fraction::of(0)))),
    ("CURRENT_TIME", |site| now(site, Type::Time(Fraction::of(0)))),
    ("CURRENT_DATE", |site| now(site, Type::Date)),
    ("EXTRACT", extract),
    ("YEAR", |site| part(site, "YEAR")),
    ("QUARTER", |site| part(site, "QUARTER")),
    ("MONTH", |site| part(site, "MONTH")),
    ("WEEK", |site| part(site, "WEEK")),
    ("DAYOFYEAR", |site| part(site, "DOY")),
    ("DAYOFMONTH", |site| part(site, "DAY")),
    ("DAYOFWEEK", |site| part(site, "DOW")),
    ("HOUR", |site| part(site, "HOUR")),
    ("MINUTE", |site| part(site, "MINUTE")),
    ("SECOND", |site| part(site, "SECOND")),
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
pub(super) fn as_timestamp(site: &mut Site, index: usize, clock: Clock) -> Result<()> {
    match *site.type_of(index) {
        Type::Timestamp(Clock::Zoned, _) if clock == Clock::Plain => Ok(()),
        ref own => site.convert(index, &Type::Timestamp(clock, own.fraction())),
    }
}

fn now(site: Site, data_type: Type) -> Result<Node> {
    let outer = site.inner(site.at, Vec::new());
    outer.converted(
        site.gives_anew(INSTANT, Box::new(|call| call.each(|_| Ok(Moment::at(call.context.now)))))?,
        &data_type,
    )
}

fn extract(mut site: Site) -> Result<Node> {
    site.takes(&[Text, Temporal], &[])?;
    let unit = site.arguments.remove(0);
    site.at = unit.at;
    part(site, unit.as_text().unwrap_or_default())
}

fn part(mut site: Site, unit: &str) -> Result<Node> {
    site.takes(&[Temporal], &[])?;
    if matches!(site.type_of(0), Type::Time(_)) && !matches!(unit, "HOUR" | "MINUTE" | "SECOND") {
        return Err(site.misfit(&site.arguments[0], "a date"));
    }
    as_timestamp(&mut site, 0, Clock::Plain)?;
    // A part of a zero date is zero, as in MySQL.
    let part: fn(Moment) -> Exact<i32> = match unit {
        "YEAR" => |own| Ok(own.date() / 10_000),
        "QUARTER" => |own| Ok((temporal::date_parts(own.date()).1 + 2) / 3),
        "MONTH" => |own| Ok(temporal::date_parts(own.date()).1),
        "DAY" => |own| Ok(own.date() % 100),
        "WEEK" => |own| Day::of(own.date()).and_then(|day| Ok(day.week(4 - day.of_week())?.1)),
        "DOY" => |own| Ok(Day::of(own.date())?.of_year),
        "DOW" => |own| Ok(Day::of(own.date())?.of_week() % 7 + 1),
        "HOUR" => |own| Ok((own.micros % DAY / SECOND / 3600) as i32),
        "MINUTE" => |own| Ok((own.micros / SECOND / 60 % 60) as i32),
        "SECOND" => |own| Ok((own.micros / SECOND % 60) as i32),
        _ => {
            return Err(site.at.mistake(
                "expected YEAR, QUARTER, MONTH, WEEK, DAY, DOY, DOW, HOUR, MINUTE or SECOND",
            ));
        }
    };
    site.gives(Type::BIGINT, kernel!(|moment: Moment| part(moment).map(i64::from)))
}

fn writer(site: &Site, flavour: Flavour) -> Result<Prepared<DateFormat>> {
    site.prepare(1, "date format", move |pattern| DateFormat::for_writing(pattern, flavour))
}

fn reader(site: &Site, flavour: Flavour) -> Result<Prepared<DateFormat>> {
    site.prepare(1, "date format", move |pattern| DateFormat::for_reading(pattern, flavour))
}

fn zone(site: &Site) -> Result<Prepared<Zone>> {
    site.prepare(2, "time zone", |name| {
        Zone::parse(name).ok_or_else(|| "write one such as `Asia/Shanghai` or `+08:00`".into())
    })
}

/// The clock of the first argument, once that is a timestamp.
fn own_clock(site: &mut Site) -> Result<Clock> {
    if let Type::Timestamp(clock, _) = *site.type_of(0) {
        return Ok(clock);
    }
    as_timestamp(site, 0, Clock::Plain).map(|()| Clock::Plain)
}

fn date_format(mut site: Site) -> Result<Node> {
    site.takes(&[Temporal, Text], &[])?;
    let flavour = if matches!(site.type_of(0), Type::Timestamp(..)) {
        Flavour::SimpleDateFormat
    } else {
        Flavour::DateTimeFormatter
    };
    let (format, clock, zone) =
        (writer(&site, flavour)?, own_clock(&mut site)?, site.settings.zone.clone());
    let kernel = text_kernel!(out => |moment: Moment, pattern: &str| format.with(pattern, |format| format.write(out, moment.convert(clock, Clock::Zoned, &zone)?, &zone)));
    site.gives(Type::Text, kernel)
}

fn date_format_in_zone(mut site: Site) -> Result<Node> {
    site.takes(&[Temporal, Text], &[Text])?;
    if site.arguments.len() == 2 {
        site.arguments.insert(1, Node::text(DATE_AND_TIME, site.at));
    }
    let (format, zone, clock) =
        (writer(&site, Flavour::DateTimeFormatter)?, zone(&site)?, own_clock(&mut site)?);
    let kernel = text_kernel!(out => |moment: Moment, pattern: &str, name: &str| {
        zone.with(name, |zone| format.with(pattern, |format| format.write(out, moment.convert(clock, Clock::Zoned, zone)?, zone)))
    });
    site.gives(Type::Text, kernel)
}

fn from_unix_time(mut site: Site) -> Result<Node> {
    site.takes(&[Integer], &[Text])?;
    site.or_text(1, DATE_AND_TIME);
    let seconds = site.arguments.remove(0);
    let instant = kernel!(|seconds: i64| Moment::instant(i128::from(seconds) * i128::from(SECOND)));
    site.arguments.insert(0, site.inner(site.at, vec![seconds]).gives(INSTANT, instant)?);
    date_format(site)
}

/// Java's older class passes over whatever follows the date.
fn read(
    call: &Call,
    format: &DateFormat,
    text: &str,
    (clock, zone): (Clock, &Zone),
) -> Exact<Moment> {
    let (moment, own, _) = format
        .read(text)
        .filter(|(.., rest)| rest.is_empty() || call.may_lose())
        .ok_or(MISMATCH)?;
    moment.convert(own, clock, zone)
}

fn unix_timestamp(mut site: Site) -> Result<Node> {
    if site.arguments.is_empty() {
        return site.gives_anew(
            Type::BIGINT,
            Box::new(|call| call.each(|_| Ok(call.context.now / SECOND))),
        );
    }
    let zone = site.settings.zone.clone();
    if site.arguments.len() == 1 && site.type_of(0).is_temporal() {
        as_timestamp(&mut site, 0, Clock::Instant)?;
        return site.gives(
            Type::BIGINT,
            kernel!(|moment: Moment| moment
                .convert(Clock::Instant, Clock::Zoned, &zone)
                .map(|_| moment.micros / SECOND)),
        );
    }
    site.takes(&[Text], &[Text])?;
    site.or_text(1, DATE_AND_TIME);
    let format = reader(&site, Flavour::SimpleDateFormat)?;
    let kernel = kernel!(call => |text: &str, pattern: &str| match format.with(pattern, |format| read(call, format, text, (Clock::Instant, &zone))) {
        Err(_) if call.may_lose() => Ok(i64::MIN),
        instant => Ok(instant?.micros / SECOND),
    });
    site.gives(Type::BIGINT, kernel)
}

fn to_date(mut site: Site) -> Result<Node> {
    const NO_DATE: &Refusal = &Refusal::null_in_flink(MISMATCH.problem, MISMATCH.help);
    if site.arguments.len() == 1 && matches!(site.type_of(0), Type::Date | Type::Timestamp(..)) {
        // Flink CDC takes an instant's date in UTC, whatever the job's zone.
        let clock =
            if own_clock(&mut site)? == Clock::Instant { Clock::Instant } else { Clock::Plain };
        return site.gives(
            Type::Date,
            kernel!(|moment: Moment| Ok(
                moment.convert(clock, Clock::Plain, &Zone::UTC)?.micros / DAY
            )),
        );
    }
    site.takes(&[Text], &[Text])?;
    site.or_text(1, "yyyy-MM-dd");
    let format = reader(&site, Flavour::DateTimeFormatter)?;
    let kernel = kernel!(|text: &str, pattern: &str| format.with(pattern, |format| {
        match format.read(text) {
            Some((moment, _, "")) => Ok(moment.micros / DAY),
            _ => Err(NO_DATE),
        }
    }));
    site.gives(Type::Date, kernel)
}

/// That of times which are read by the format in the second argument.
fn fraction_read(site: &Site) -> Fraction {
    let has_micros = site.arguments[1].as_text().is_none_or(|pattern| pattern.contains("SSSS"));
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

fn to_timestamp(mut site: Site) -> Result<Node> {
    site.takes(&[Text], &[Text])?;
    site.or_text(1, DATE_AND_TIME);
    let (format, zone, fraction) = (
        reader(&site, Flavour::SimpleDateFormat)?,
        site.settings.zone.clone(),
        fraction_read(&site),
    );
    let kernel = kernel!(call => |text: &str, pattern: &str| storable(call, format.with(pattern, |format| read(call, format, text, (Clock::Plain, &zone)))?, fraction));
    site.gives(Type::Timestamp(Clock::Plain, fraction), kernel)
}

fn to_instant(mut site: Site) -> Result<Node> {
    const NO_PRECISION: &Refusal = &Refusal::new(
        "the precision is neither 0 nor 3",
        "0 is for seconds, and 3 for milliseconds",
    );
    if site.type_of(0).is_number() {
        site.takes(&[Integer], &[Integer])?;
        site.or_integer(1, 3);
        let kernel = kernel!(|count: i64, precision: i64| match precision {
            0 | 3 => Moment::instant(i128::from(count) * 10_i128.pow(6 - precision as u32)),
            _ => Err(NO_PRECISION),
        });
        return site.gives(INSTANT, kernel);
    }
    site.takes(&[Text], &[Text; 2])?;
    // Flink CDC documents this format without its milliseconds, and reads it with them.
    let plain = (site.arguments.len() == 1)
        .then(|| DateFormat::for_reading(DATE_AND_TIME, Flavour::DateTimeFormatter).ok())
        .flatten();
    site.or_text(1, "yyyy-MM-dd HH:mm:ss.SSS");
    site.or_text(2, "UTC");
    let (format, zone, fraction) =
        (reader(&site, Flavour::DateTimeFormatter)?, zone(&site)?, fraction_read(&site));
    let kernel = kernel!(call => |text: &str, pattern: &str, name: &str| zone.with(name, |zone| {
        let instant = format.with(pattern, |format| read(call, format, text, (Clock::Instant, zone)));
        storable(call, instant.or_else(|refusal| read(call, plain.as_ref().ok_or(refusal)?, text, (Clock::Instant, zone)))?, fraction)
    }));
    site.gives(Type::Timestamp(Clock::Instant, fraction), kernel)
}
