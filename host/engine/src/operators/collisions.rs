//! Finds rows that give a target the same key, in bounded memory.
//!
//! The first keys stay in memory, and every later one is checked against them before it is
//! written. That catches shards with overlapping ids at once. Later keys go to a scratch file
//! and are checked against each other before the job commits.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;

use millrace_model::{Diagnostic, TableId};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::runtime::spill::Spill;

/// One list is in memory at a time, so the marks of ten billion keys take 170 MB.
const SPILL_LISTS: usize = 1024;

/// Two of 2^32 keys have the same one with a chance of 2^-65.
pub(crate) type Fingerprint = [u8; 16];

/// The list of a [`Spill`] that holds the key's records.
pub(crate) fn list_of(fingerprint: &Fingerprint) -> usize {
    usize::from(u16::from_le_bytes([fingerprint[0], fingerprint[1]])) % SPILL_LISTS
}

pub(crate) struct SeenKeys {
    /// Each key with the flow that brought it.
    first: HashMap<Fingerprint, u32>,
    capacity: usize,
    later: Spill,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Collision {
    pub(crate) target: usize,
    pub(crate) flows: [usize; 2],
    pub(crate) key: String,
}

/// `key` is as [`millrace_model::describe_key`] words it.
pub(crate) fn collided(target: &TableId, mut sources: [&TableId; 2], key: &str) -> Diagnostic {
    sources.sort();
    let [first, second] = sources;
    if first == second {
        Diagnostic::new(format!("two rows of {first} give {target} the same key ({key})"))
            .help("the key that a transform declares must tell rows apart, also under the target's collation")
    } else {
        Diagnostic::new(format!("{first} and {second} both give {target} the key ({key})")).help(
            "add `shard-column: shard` to the route, which puts the source table's name into the key, \
             and drop the target table if it exists",
        )
    }
}

impl SeenKeys {
    pub(crate) fn new(capacity: usize, folder: PathBuf) -> Self {
        SeenKeys { first: HashMap::new(), capacity, later: Spill::new(&folder) }
    }

    /// `describe` words the key for a message.
    pub(crate) fn insert(
        &mut self,
        target: usize,
        flow: usize,
        key: &[u8],
        describe: impl FnOnce() -> String,
    ) -> io::Result<Option<Collision>> {
        let fingerprint = xxh3_128_with_seed(key, target as u64).to_le_bytes();
        if let Some(&other) = self.first.get(&fingerprint) {
            return Ok(Some(Collision { target, flows: [other as usize, flow], key: describe() }));
        }
        if self.first.len() < self.capacity {
            self.first.insert(fingerprint, flow as u32);
            return Ok(None);
        }
        let described = describe();
        let numbers = [target, flow, described.len()].map(|number| (number as u32).to_le_bytes());
        let list = list_of(&fingerprint);
        self.later.append(list, &[&fingerprint, numbers.as_flattened(), described.as_bytes()])?;
        Ok(None)
    }

    pub(crate) fn finish(self) -> io::Result<Option<Collision>> {
        let SeenKeys { first: mut seen, later, .. } = self;
        for records in later.into_lists() {
            let records = records?;
            let mut rest = records.as_slice();
            seen.clear();
            while let Some((fingerprint, after)) = rest.split_first_chunk() {
                let (numbers, after) = after.split_at(12);
                let [target, flow, length] =
                    [0, 1, 2].map(|i| u32::from_le_bytes(numbers.as_chunks().0[i]));
                let (key, after) = after.split_at(length as usize);
                if let Some(other) = seen.insert(*fingerprint, flow) {
                    let (target, flows) = (target as usize, [other as usize, flow as usize]);
                    return Ok(Some(Collision {
                        target,
                        flows,
                        key: String::from_utf8_lossy(key).into(),
                    }));
                }
                rest = after;
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(repeated: Option<u32>) -> Option<Collision> {
        let folder = tempfile::tempdir().unwrap();
        let mut seen = SeenKeys::new(10, folder.path().into());
        let keys = (0..200_000)
            .map(|id| (0, 1, id))
            .chain([(5, 1, 7)])
            .chain(repeated.map(|id| (0, 2, id)));
        for (target, flow, id) in keys {
            if let Some(collision) =
                seen.insert(target, flow, &id.to_le_bytes(), || format!("id = {id}")).unwrap()
            {
                return Some(collision);
            }
        }
        seen.finish().unwrap()
    }

    #[test]
    fn finds_a_repeated_key_in_memory_and_on_disk() {
        assert_eq!(check(None), None);
        for id in [3, 11, 199_999] {
            let mut collision = check(Some(id)).unwrap();
            collision.flows.sort();
            assert_eq!(
                collision,
                Collision { target: 0, flows: [1, 2], key: format!("id = {id}") }
            );
        }
    }
}
