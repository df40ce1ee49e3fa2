//! Positions in the write-ahead log.

use std::fmt;

use millrace_model::LogPosition;
use pgwire_replication::Lsn;
use serde::{Deserialize, Serialize};

/// Has every transaction whose commit record starts before `lsn`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct WalPosition {
    /// The cluster's system identifier.
    pub(super) system: i64,
    pub(super) lsn: u64,
    /// It also has the TRUNCATEs of the transaction that commits at `lsn`, and none of its rows.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) has_truncations: bool,
    /// Known only right after a transaction.
    pub(super) time: Option<i64>,
    /// Known to a reader of the log. A later reader that finds otherwise has another history before it.
    pub(super) previous: Option<Previous>,
}

/// The last of what the log has had before a position.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Previous {
    Commit { lsn: u64, time: i64 },
    NothingSince(u64),
}

impl WalPosition {
    pub(super) fn new(system: i64, lsn: u64) -> Self {
        WalPosition { system, lsn, has_truncations: false, time: None, previous: None }
    }

    pub(super) fn order(&self) -> (u64, bool) {
        (self.lsn, self.has_truncations)
    }
}

pub(super) fn parse_lsn(text: &str) -> Option<u64> {
    let (high, low) = text.split_once('/')?;
    let half = |digits: &str| u32::from_str_radix(digits, 16).ok().map(u64::from);
    Some(half(high)? << 32 | half(low)?)
}

impl PartialEq for WalPosition {
    fn eq(&self, other: &Self) -> bool {
        self.order() == other.order()
    }
}

impl fmt::Display for WalPosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Lsn(self.lsn).fmt(f)
    }
}

impl LogPosition for WalPosition {
    const NOTATION: &str = "an LSN such as `16/B374D848`";

    fn is_notation(text: &str) -> bool {
        parse_lsn(text).is_some()
    }

    fn includes(&self, other: &Self) -> bool {
        self.order() >= other.order()
    }

    fn has_transactions_of(&self, other: &Self) -> bool {
        match other.previous.filter(|_| !other.has_truncations) {
            Some(Previous::Commit { lsn, .. }) => self.lsn > lsn,
            Some(Previous::NothingSince(lsn)) => self.lsn >= lsn,
            None => self.includes(other),
        }
    }

    fn time(&self) -> Option<i64> {
        self.time
    }

    fn short_name(&self) -> String {
        format!("{:x}", self.lsn)
    }
}
