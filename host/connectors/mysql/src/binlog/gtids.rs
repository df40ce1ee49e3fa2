//! Sets of global transaction ids.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::bytes::Bytes;

/// Sorted, disjoint, inclusive ranges of transaction numbers for each `uuid` or `uuid:tag`.
///
/// MariaDB numbers the transactions of a domain through, whichever server commits them. A server's
/// range there is from 1 up to its last, so two histories that have parted do not include each other.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct GtidSet(BTreeMap<String, Vec<(u64, u64)>>);

pub(super) fn mariadb_origin(domain: u64, server_id: u64) -> String {
    format!("{domain}-{server_id}")
}

impl GtidSet {
    /// From `gtid_binlog_state`, as in `0-1-100,0-2-130`.
    pub(super) fn of_mariadb_state(text: &str) -> Option<Self> {
        let mut set = GtidSet::default();
        for gtid in text.split(',').filter(|gtid| !gtid.is_empty()) {
            let (origin, number) = gtid.rsplit_once('-')?;
            set.add(origin, 1, number.parse().ok()?);
        }
        Some(set)
    }

    /// From the event that lists the same at the start of a file.
    pub(super) fn of_mariadb_list(event: &[u8]) -> Option<Self> {
        const COUNT_BITS: u64 = 0x0FFF_FFFF;
        let (mut set, mut bytes) = (GtidSet::default(), Bytes(event));
        for _ in 0..bytes.little(4)? & COUNT_BITS {
            set.add(&mariadb_origin(bytes.little(4)?, bytes.little(4)?), 1, bytes.little(8)?);
        }
        Some(set)
    }

    pub(crate) fn add(&mut self, origin: &str, first: u64, last: u64) {
        if let Some(range) = self.0.get_mut(origin).and_then(|ranges| ranges.last_mut())
            && (range.0..=range.1.saturating_add(1)).contains(&first)
        {
            range.1 = range.1.max(last);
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

    pub(crate) fn contains(&self, origin: &str, first: u64, last: u64) -> bool {
        self.0.get(origin).is_some_and(|ranges| ranges.iter().any(|r| r.0 <= first && last <= r.1))
    }

    pub(crate) fn includes(&self, other: &GtidSet) -> bool {
        other.ranges().all(|(origin, first, last)| self.contains(origin, first, last))
    }

    /// The transactions that were first committed on the server with this UUID or `server_id`.
    pub(crate) fn of_server(&self, server: &str) -> GtidSet {
        let mut set = self.clone();
        set.0.retain(|origin, _| {
            origin.split(':').next() == Some(server)
                || origin.split_once('-').is_some_and(|(_, id)| id == server)
        });
        set
    }

    pub(crate) fn extend(&mut self, other: &GtidSet) {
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
