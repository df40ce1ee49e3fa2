//! Java's date patterns, such as `yyyy-MM-dd HH:mm:ss`, in English.

use std::fmt::Write;

use millrace_model::temporal::{self, DAY, SECOND};

use crate::kernel::Exact;
use crate::moment::{Day, read_digits, read_fraction, read_offset, reading};
use crate::render::write_offset;
use crate::{Clock, Moment, Zone};

const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
const WEEKDAYS: [&str; 7] =
    ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];

/// Flink CDC uses two of Java's classes, in which `S` and `u` differ.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Flavour {
    SimpleDateFormat,
    DateTimeFormatter,
}

pub(crate) struct DateFormat {
    pieces: Vec<Piece>,
    is_simple: bool,
}

enum Piece {
    Literal(char),
    /// A letter, and how often it stands.
    Field(char, usize),
}

impl DateFormat {
    pub(crate) fn for_writing(pattern: &str, flavour: Flavour) -> Result<Self, String> {
        DateFormat::new(pattern, flavour, "GyYuQMLwWdDFEaHkKhmsSnXxZzV")
    }

    pub(crate) fn for_reading(pattern: &str, flavour: Flavour) -> Result<Self, String> {
        DateFormat::new(
            pattern,
            flavour,
            if flavour == Flavour::SimpleDateFormat {
                "yMLdDEaHkKhmsSXZ"
            } else {
                "yuMLdDEaHkKhmsSXxZ"
            },
        )
    }

    fn new(pattern: &str, flavour: Flavour, letters: &str) -> Result<Self, String> {
        let (mut pieces, mut is_quoted, mut characters) =
            (Vec::new(), false, pattern.chars().peekable());
        while let Some(character) = characters.next() {
            match character {
                '\'' if characters.next_if_eq(&'\'').is_some() => pieces.push(Piece::Literal('\'')),
                '\'' => is_quoted = !is_quoted,
                '%' if !is_quoted && characters.peek().is_some_and(char::is_ascii_alphabetic) => {
                    return Err(
                        "it is in MySQL's notation; Java's is like `yyyy-MM-dd HH:mm:ss`".into()
                    );
                }
                '[' | ']' if !is_quoted && flavour == Flavour::DateTimeFormatter => {
                    return Err("it has an optional section".into());
                }
                _ if is_quoted || !character.is_ascii_alphabetic() => {
                    pieces.push(Piece::Literal(character))
                }
                _ if !letters.contains(character) => {
                    return Err(format!(
                        "`{character}` stands for no field here; plain letters go in single quotes"
                    ));
                }
                _ => pieces.push(Piece::Field(
                    character,
                    1 + std::iter::from_fn(|| characters.next_if_eq(&character)).take(99).count(),
                )),
            }
        }
        if is_quoted {
            return Err("a quote is not closed".into());
        }
        Ok(DateFormat { pieces, is_simple: flavour == Flavour::SimpleDateFormat })
    }

    /// `moment` is of [`Clock::Zoned`].
    pub(crate) fn write(&self, out: &mut String, moment: Moment, zone: &Zone) -> Exact<()> {
        let ((year, month, day), clock) =
            (temporal::date_parts(moment.date()), moment.micros % DAY);
        let (seconds, nanos) =
            ((clock / SECOND) as i32, (clock % SECOND) as i32 * 1000 + i32::from(moment.nanos));
        let (hour, place) = (seconds / 3600, || Day::of(moment.date()));
        // Weeks are those of the United States: they end on Saturday.
        let week = || place().and_then(|day| day.week(6 - day.of_week() % 7));
        for piece in &self.pieces {
            let (letter, count) = match *piece {
                Piece::Literal(character) => {
                    out.push(character);
                    continue;
                }
                Piece::Field(letter, count) => (letter, count),
            };
            let name = |name: &'static str| if count < 4 { &name[..3] } else { name };
            match letter {
                'u' if self.is_simple => write_number(out, place()?.of_week(), count),
                'y' | 'u' | 'Y' => {
                    let year = if letter == 'Y' { week()?.0 } else { year };
                    write_number(out, if count == 2 { year % 100 } else { year }, count)
                }
                'G' => out.push_str("AD"),
                'Q' => write_number(out, (month + 2) / 3, count),
                'M' | 'L' if count >= 3 => {
                    out.push_str(name(MONTHS[place().map(|_| month as usize - 1)?]))
                }
                'M' | 'L' => write_number(out, month, count),
                'w' => write_number(out, week()?.1, count),
                'W' => write_number(out, (day + 5 - place()?.of_week() % 7) / 7 + 1, count),
                'd' => write_number(out, day, count),
                'D' => write_number(out, place()?.of_year, count),
                'F' => write_number(out, (day + 6) / 7, count),
                'E' => out.push_str(name(WEEKDAYS[place()?.of_week() as usize - 1])),
                'a' => out.push_str(if hour < 12 { "AM" } else { "PM" }),
                'H' => write_number(out, hour, count),
                'k' => write_number(out, (hour + 23) % 24 + 1, count),
                'K' => write_number(out, hour % 12, count),
                'h' => write_number(out, (hour + 11) % 12 + 1, count),
                'm' => write_number(out, seconds / 60 % 60, count),
                's' => write_number(out, seconds % 60, count),
                'S' if self.is_simple => write_number(out, nanos / 1_000_000, count),
                'S' => _ = write!(out, "{:0<count$.count$}", format!("{nanos:09}")),
                'n' => write_number(out, nanos, count),
                'X' | 'x' => {
                    write_offset(
                        out,
                        moment.offset,
                        if count > 2 { ":" } else { "" },
                        letter == 'X',
                    );
                    if count == 1 && out.ends_with("00") {
                        out.truncate(out.len() - 2);
                    }
                }
                'Z' => {
                    write_offset(out, moment.offset, if count == 5 { ":" } else { "" }, count == 5)
                }
                'z' => {
                    *out += &zone
                        .abbreviation(moment.convert(Clock::Zoned, Clock::Instant, zone)?.micros)
                }
                _ => *out += &zone.name(),
            }
        }
        Ok(())
    }

    /// The moment at the start of a text, with the rest. What the pattern lacks is as at the start of 1970.
    pub(crate) fn read<'a>(&self, mut text: &'a str) -> Option<(Moment, Clock, &'a str)> {
        let (mut date, mut time, mut nanos) = ([1970, 1, 1], [0; 3], 0);
        let (mut offset, mut day_of_year, mut is_afternoon, mut has_half_days) =
            (None, None, false, false);
        for (index, piece) in self.pieces.iter().enumerate() {
            let &Piece::Field(letter, count) = piece else {
                text = text.strip_prefix(
                    |character| matches!(piece, Piece::Literal(expected) if *expected == character),
                )?;
                continue;
            };
            // Only their widths keep two numbers apart that touch.
            let most = if matches!(self.pieces.get(index + 1), Some(Piece::Field(..))) {
                count.max(2)
            } else {
                9
            };
            let (value, rest) = match letter {
                'M' | 'L' if count >= 3 => read_name(text, &MONTHS)?,
                'E' => read_name(text, &WEEKDAYS)?,
                'a' => read_name(text, &["AM", "PM"])?,
                'X' | 'x' | 'Z' => {
                    read_offset(text).map(|(seconds, rest)| (seconds.into(), rest))?
                }
                'S' if self.is_simple && count <= 3 => {
                    read_digits(text, 3).map(|(millis, rest)| (millis * 1_000_000, rest))?
                }
                'S' => read_fraction(text, most)?,
                _ => read_digits(text, most)?,
            };
            match letter {
                'y' | 'u' if count == 2 && text.len() - rest.len() == 2 => {
                    date[0] = value + if self.is_simple && value >= 50 { 1900 } else { 2000 }
                }
                'y' | 'u' => date[0] = value,
                'M' | 'L' => date[1] = value,
                'd' => date[2] = value,
                'D' => day_of_year = Some(value),
                'a' => is_afternoon = value == 2,
                'k' if value == 24 => time[0] = 0,
                'H' | 'k' => time[0] = value,
                'h' | 'K' => (time[0], has_half_days) = (if value == 12 { 0 } else { value }, true),
                'm' => time[1] = value,
                's' => time[2] = value,
                'S' => nanos = value,
                'E' => {}
                _ => offset = Some(value as i32),
            }
            text = rest;
        }
        let [hour, minute, second] = time;
        let hour = hour + 12 * i64::from(has_half_days && is_afternoon);
        let seconds = (hour < 24 && minute < 60 && second < 60)
            .then_some((hour * 60 + minute) * 60 + second)?;
        let mut moment = reading(date, seconds * SECOND * 1000 + nanos)?;
        if let Some(day) = day_of_year {
            let first = reading([date[0], 1, 1], seconds * SECOND * 1000 + nanos)?;
            moment = first
                .plus_micros(i128::from(day - 1) * i128::from(DAY))
                .ok()
                .filter(|moment| i64::from(moment.date() / 10_000) == date[0])?;
        }
        Some((
            Moment { offset: offset.unwrap_or(0), ..moment },
            if offset.is_some() { Clock::Zoned } else { Clock::Plain },
            text,
        ))
    }
}

#[inline]
fn write_number(out: &mut String, number: i32, width: usize) {
    let digit = |number: i32| char::from(b'0' + (number % 10) as u8);
    match (width, number) {
        (2, 0..100) => out.extend([number / 10, number].map(digit)),
        (4, 0..10_000) => out.extend([number / 1000, number / 100, number / 10, number].map(digit)),
        _ => _ = write!(out, "{number:0width$}"),
    }
}

/// The number, from 1, of the name or its first three letters at the start of a text, with the rest.
fn read_name<'a>(text: &'a str, names: &[&str]) -> Option<(i64, &'a str)> {
    let spellings = names
        .iter()
        .zip(1..)
        .flat_map(|(name, number)| [(*name, number), (&name[..name.len().min(3)], number)]);
    spellings.into_iter().find_map(|(name, number)| {
        text.split_at_checked(name.len())
            .filter(|(head, _)| head.eq_ignore_ascii_case(name))
            .map(|(_, rest)| (number, rest))
    })
}
