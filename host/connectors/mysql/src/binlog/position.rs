//! Positions in the binlog.

use std::fmt;

use millrace_model::{Diagnostic, LogPosition, StartPosition};
use serde::{Deserialize, Serialize};

use super::gtids::GtidSet;

/// A boundary between two transactions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct BinlogPosition {
    /// The server whose files these are.
    pub(crate) server: String,
    pub(crate) file: String,
    /// When the file was created, in microseconds since 1970. It tells the file from one that has
    /// got its name after a reset or a restore. Unknown for a position that is only an end to stop at.
    #[serde(default)]
    pub(crate) file_created: Option<i64>,
    pub(crate) offset: u64,
    /// Every transaction before this place. It is what carries over to another server.
    pub(crate) gtids: Option<GtidSet>,
    /// When the last transaction before this place committed, in microseconds since 1970.
    pub(crate) time: Option<i64>,
}

impl LogPosition for BinlogPosition {
    const NOTATION: &str = "`binlog.000003:157`, a GTID set";

    fn is_notation(text: &str) -> bool {
        Locator::parse(text).is_some()
    }

    fn includes(&self, other: &Self) -> bool {
        match (&self.gtids, &other.gtids) {
            (Some(gtids), Some(others)) if self.server != other.server => gtids.includes(others),
            _ => self.order() >= other.order(),
        }
    }

    fn has_transactions_of(&self, other: &Self) -> bool {
        let both_gtids = self.gtids.as_ref().zip(other.gtids.as_ref());
        self.includes(other) || both_gtids.is_some_and(|(gtids, others)| gtids.includes(others))
    }

    fn time(&self) -> Option<i64> {
        self.time
    }

    fn short_name(&self) -> String {
        format!("{}_{}", self.file.rsplit('.').next().unwrap_or_default(), self.offset)
    }
}

impl BinlogPosition {
    /// Whether the transaction that starts at `start` is before this.
    pub(crate) fn covers(&self, start: &Self, gtid: Option<&(String, u64)>) -> bool {
        match (&self.gtids, gtid) {
            (Some(gtids), Some((origin, number))) => gtids.contains(origin, *number, *number),
            _ => start.order() < self.order(),
        }
    }

    /// A file's number can outgrow its six digits.
    fn order(&self) -> (usize, &str, u64) {
        (self.file.len(), &self.file, self.offset)
    }
}

impl fmt::Display for BinlogPosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.offset)
    }
}

/// What to look for in the binlog.
pub(crate) enum Locator {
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

impl Locator {
    pub(crate) fn of(wanted: &StartPosition) -> Result<Self, Diagnostic> {
        Ok(match wanted {
            StartPosition::Earliest => Locator::Earliest,
            StartPosition::Latest => Locator::Latest,
            StartPosition::Acknowledged => return Err(Diagnostic::new("`committed-offset` is the position of a replication slot, which MySQL does not have").help("use `specific-offset` or `latest-offset`")),
            StartPosition::Time(time) => Locator::Time(*time),
            StartPosition::Named(text) => Locator::parse(text).ok_or_else(|| {
                Diagnostic::new(format!("the binlog has no position {text}"))
                    .help("a position is `binlog.000003:157`, or a GTID set")
            })?,
        })
    }

    fn parse(text: &str) -> Option<Self> {
        if let Some(set) = text.parse().ok().filter(|set| *set != GtidSet::default()) {
            return Some(Locator::Gtids(set));
        }
        let (file, offset) = text.rsplit_once(':')?;
        let offset = offset.parse().ok().filter(|_| file.contains('.') && !file.contains(':'))?;
        Some(Locator::Offset { file: file.into(), offset })
    }
}
