//! Positions in a source's log. Only the source knows what one holds.

use std::any::Any;
use std::fmt::{self, Debug, Display};
use std::str::FromStr;
use std::sync::Arc;

use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use crate::{Diagnostic, Spec};

/// A boundary between two transactions in one kind of log. It is stored as its JSON, and shown to
/// users as its text.
pub trait LogPosition:
    Any + Debug + Display + PartialEq + Serialize + DeserializeOwned + Send + Sync
{
    /// Completes "a position is ...", for a user who has typed something else.
    const NOTATION: &str;

    /// Whether a user's text names a position in such a log.
    fn is_notation(text: &str) -> bool;

    /// Whether everything before `other` is before this too.
    fn includes(&self, other: &Self) -> bool;

    /// Like [`LogPosition::includes`], but positions with no transaction between them are the same.
    fn has_transactions_of(&self, other: &Self) -> bool {
        self.includes(other)
    }

    /// When the last transaction before it committed, in microseconds since 1970.
    fn time(&self) -> Option<i64>;

    /// Up to 25 letters, digits and `_`, for the name of a table.
    fn short_name(&self) -> String;
}

/// Any source's [`LogPosition`]. The engine can order, show and store it, and nothing else.
#[derive(Clone, Debug)]
pub struct Position(Arc<dyn AnyPosition>);

/// The part of [`LogPosition`] that works behind a pointer. Positions of different kinds of log
/// are unequal and unordered.
trait AnyPosition: Any + Debug + Display + Send + Sync {
    fn equals(&self, other: &Position) -> bool;
    fn is_at_least(&self, other: &Position) -> bool;
    fn has_all_of(&self, other: &Position) -> bool;
    fn commit_time(&self) -> Option<i64>;
    fn name_part(&self) -> String;
    fn to_json(&self) -> serde_json::Result<Value>;
}

impl<P: LogPosition> AnyPosition for P {
    fn equals(&self, other: &Position) -> bool {
        other.as_kind() == Some(self)
    }

    fn is_at_least(&self, other: &Position) -> bool {
        other.as_kind().is_some_and(|other| self.includes(other))
    }

    fn has_all_of(&self, other: &Position) -> bool {
        other.as_kind().is_some_and(|other| self.has_transactions_of(other))
    }

    fn commit_time(&self) -> Option<i64> {
        self.time()
    }

    fn name_part(&self) -> String {
        self.short_name()
    }

    fn to_json(&self) -> serde_json::Result<Value> {
        serde_json::to_value(self)
    }
}

impl Position {
    /// For a source, which gets back the positions that it has given.
    pub fn get<P: LogPosition>(&self) -> Result<&P, Diagnostic> {
        self.as_kind().ok_or_else(|| {
            Diagnostic::new("the job's checkpoint is from another type of source")
                .help("give the job another `pipeline.name`, or run with `--restart`")
        })
    }

    fn as_kind<P: LogPosition>(&self) -> Option<&P> {
        (&*self.0 as &dyn Any).downcast_ref()
    }

    pub fn includes(&self, other: &Position) -> bool {
        self.0.is_at_least(other)
    }

    pub fn has_transactions_of(&self, other: &Position) -> bool {
        self.0.has_all_of(other)
    }

    pub fn time(&self) -> Option<i64> {
        self.0.commit_time()
    }

    pub fn short_name(&self) -> String {
        self.0.name_part()
    }

    pub fn later(self, other: Option<&Position>) -> Position {
        other.filter(|other| !self.includes(other)).cloned().unwrap_or(self)
    }

    pub fn earliest<'a>(positions: impl IntoIterator<Item = &'a Position>) -> Option<&'a Position> {
        let earlier = |a: &'a Position, b: &'a Position| if b.includes(a) { a } else { b };
        positions.into_iter().reduce(earlier)
    }
}

impl<P: LogPosition> From<P> for Position {
    fn from(position: P) -> Self {
        Position(Arc::new(position))
    }
}

impl PartialEq for Position {
    fn eq(&self, other: &Self) -> bool {
        self.0.equals(other)
    }
}

impl Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(&self.0, f)
    }
}

impl Serialize for Position {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.to_json().map_err(serde::ser::Error::custom)?.serialize(serializer)
    }
}

/// Stored positions do not name their kind, so each installed source is asked in turn.
impl<'de> Deserialize<'de> for Position {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Value::deserialize(deserializer)?;
        let position = PositionFormat::installed().find_map(|format| (format.read)(&json));
        position.ok_or_else(|| D::Error::custom("a position is of no known source"))
    }
}

/// How to read one source's positions, for its [`Spec`].
pub(crate) struct PositionFormat {
    notation: &'static str,
    is_notation: fn(&str) -> bool,
    read: fn(&Value) -> Option<Position>,
}

impl PositionFormat {
    pub(crate) fn of<P: LogPosition>() -> Self {
        let read = |json: &Value| P::deserialize(json).ok().map(Position::from);
        PositionFormat { notation: P::NOTATION, is_notation: P::is_notation, read }
    }

    fn installed() -> impl Iterator<Item = &'static PositionFormat> {
        Spec::installed().iter().filter_map(|spec| spec.position_format.as_ref())
    }
}

/// A position as a user names it.
#[derive(Clone, Debug, PartialEq)]
pub enum StartPosition {
    Earliest,
    Latest,
    /// As far as the source has been told that its log is no longer needed.
    Acknowledged,
    /// After every transaction that committed before this many microseconds since 1970.
    Time(i64),
    /// In the source's own notation.
    Named(String),
}

impl FromStr for StartPosition {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if let Ok(time) = text.parse::<jiff::Timestamp>() {
            return Ok(StartPosition::Time(time.as_microsecond()));
        }
        if PositionFormat::installed().any(|format| (format.is_notation)(text)) {
            return Ok(StartPosition::Named(text.into()));
        }
        let notations = PositionFormat::installed().map(|format| format!("{}, ", format.notation));
        Err(format!(
            "a position is {}or a time with its zone such as `2025-03-01T09:30:00Z`",
            String::from_iter(notations)
        ))
    }
}
