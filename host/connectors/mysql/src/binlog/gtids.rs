//! Sets of global transaction ids.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Sorted, disjoint, inclusive ranges of transaction numbers for each `uuid` or `uuid:tag`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct GtidSet(BTreeMap<String, Vec<(u64, u64)>>);

impl GtidSet {
    pub(crate) fn add(&mut self, origin: &str, first: u64, last: u64) {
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

    pub(crate) fn contains(&self, origin: &str, first: u64, last: u64) -> bool {
        self.0.get(origin).is_some_and(|ranges| ranges.iter().any(|r| r.0 <= first && last <= r.1))
    }

    pub(crate) fn includes(&self, other: &GtidSet) -> bool {
        other.ranges().all(|(origin, first, last)| self.contains(origin, first, last))
    }

    /// The transactions that were first committed on the server with this UUID.
    pub(crate) fn of_server(&self, uuid: &str) -> GtidSet {
        let mut set = self.clone();
        set.0.retain(|origin, _| origin.starts_with(uuid));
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
