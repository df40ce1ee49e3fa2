//! Places in a source's log.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::temporal;

/// A boundary between two transactions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// The server whose files these are.
    pub server: String,
    pub file: String,
    pub offset: u64,
    /// Every transaction before this place. It is what carries over to another server.
    pub gtids: Option<GtidSet>,
    /// When the last transaction before this place committed, in microseconds since 1970.
    pub time: Option<i64>,
}

/// A position as a user names it.
#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    Earliest,
    Latest,
    Offset {
        file: String,
        offset: u64,
    },
    Gtids(GtidSet),
    /// After every transaction that committed before this many microseconds since 1970.
    Time(i64),
}

/// Sorted, disjoint, inclusive ranges of transaction numbers for each `uuid` or `uuid:tag`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GtidSet(BTreeMap<String, Vec<(u64, u64)>>);

impl Position {
    /// Whether everything before `other` is before this too.
    pub fn includes(&self, other: &Position) -> bool {
        match (&self.gtids, &other.gtids) {
            (Some(own), Some(others)) if self.server != other.server => own.includes(others),
            _ => self.order() >= other.order(),
        }
    }

    /// Whether the transaction that starts at `start` is before this.
    pub fn covers(&self, start: &Position, gtid: Option<&(String, u64)>) -> bool {
        match (&self.gtids, gtid) {
            (Some(own), Some((origin, number))) => own.contains(origin, *number, *number),
            _ => start.order() < self.order(),
        }
    }

    pub fn later(self, other: Option<&Position>) -> Position {
        other.filter(|other| !self.includes(other)).cloned().unwrap_or(self)
    }

    /// A file's number can outgrow its six digits.
    fn order(&self) -> (usize, &str, u64) {
        (self.file.len(), &self.file, self.offset)
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.offset)
    }
}

impl GtidSet {
    pub fn add(&mut self, origin: &str, first: u64, last: u64) {
        if let Some(range) = self.0.get_mut(origin).and_then(|ranges| ranges.last_mut())
            && range.1.checked_add(1) == Some(first)
        {
            range.1 = last;
            return;
        }
        let ranges = self.0.entry(origin.into()).or_default();
        ranges.push((first, last));
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1.saturating_add(1);
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
    }

    pub fn contains(&self, origin: &str, first: u64, last: u64) -> bool {
        self.0.get(origin).is_some_and(|ranges| ranges.iter().any(|r| r.0 <= first && last <= r.1))
    }

    pub fn includes(&self, other: &GtidSet) -> bool {
        other.ranges().all(|(origin, first, last)| self.contains(origin, first, last))
    }

    pub fn extend(&mut self, other: &GtidSet) {
        other.ranges().for_each(|(origin, first, last)| self.add(origin, first, last));
    }

    fn ranges(&self) -> impl Iterator<Item = (&str, u64, u64)> {
        self.0.iter().flat_map(|(origin, ranges)| ranges.iter().map(move |r| (&**origin, r.0, r.1)))
    }
}

impl FromStr for GtidSet {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (mut set, text) = (GtidSet::default(), text.to_ascii_lowercase());
        for server in text.split(',').map(str::trim).filter(|server| !server.is_empty()) {
            let (uuid, parts) = server.split_once(':').ok_or(())?;
            if uuid.len() != 36 || !uuid.chars().all(|c| c == '-' || c.is_ascii_hexdigit()) {
                return Err(());
            }
            let mut origin = uuid.to_owned();
            for part in parts.split(':') {
                let (first, last) = part.split_once('-').unwrap_or((part, part));
                match (first.parse(), last.parse()) {
                    (Ok(first @ 1..), Ok(last)) if first <= last => set.add(&origin, first, last),
                    _ if part.starts_with(|c: char| c == '_' || c.is_ascii_alphabetic()) => {
                        origin = format!("{uuid}:{part}")
                    }
                    _ => return Err(()),
                }
            }
        }
        Ok(set)
    }
}

impl FromStr for Place {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let gtids = || text.parse().ok().filter(|set| *set != GtidSet::default()).map(Place::Gtids);
        let offset = || {
            let (file, offset) = text
                .rsplit_once(':')
                .filter(|(file, _)| file.contains('.') && !file.contains(':'))?;
            Some(Place::Offset { file: file.into(), offset: offset.parse().ok()? })
        };
        gtids().or_else(offset).or_else(|| rfc_3339(text).map(Place::Time)).ok_or(
            "a position is `binlog.000003:157`, a GTID set, or a time with its zone such as `2025-03-01T09:30:00Z`",
        )
    }
}

fn rfc_3339(text: &str) -> Option<i64> {
    fn numbers<const N: usize>(text: &str, separator: char) -> Option<[u16; N]> {
        let numbers = text.split(separator).map(|number| number.parse().ok());
        numbers.collect::<Option<Vec<_>>>()?.try_into().ok()
    }
    let (date, rest) = text.split_once(['T', 't', ' '])?;
    let (clock, zone) = rest.split_at(rest.find(['Z', 'z', '+', '-'])?);
    let (clock, fraction) = clock.split_once('.').unwrap_or((clock, "0"));
    let ([year @ ..=9999, month @ ..=12, day @ ..=31], [hour @ ..24, minute @ ..60, second @ ..60]) =
        (numbers(date, '-')?, numbers(clock, ':')?)
    else {
        return None;
    };
    let east = match zone.split_at(1) {
        ("Z" | "z", "") => 0,
        (sign @ ("+" | "-"), zone) => {
            let [hours @ ..24, minutes @ ..60] = numbers(zone, ':')? else { return None };
            temporal::clock(hours.into(), minutes as u8, 0, 0) * if sign == "-" { -1 } else { 1 }
        }
        _ => return None,
    };
    let clock = temporal::clock(
        hour.into(),
        minute as u8,
        second as u8,
        format!("{fraction:0<6.6}").parse().ok()?,
    );
    Some(
        temporal::epoch_micros(temporal::datetime(
            temporal::date(year, month as u8, day as u8),
            clock,
        ))? - east,
    )
}
