//! Finds two source rows that give a target the same key, while the log moves keys between rows.
//!
//! Chunks are read at different moments, so one key in two of them proves nothing. But once the log
//! has passed every chunk, the last event of each source row says whether that row has the key.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use crate::operators::collisions::{Fingerprint, list_of};
use crate::runtime::spill::{Spill, read_bytes, read_cell, write_cell};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Event {
    /// By a chunk.
    Read,
    Added,
    Removed,
    /// The key is not checked.
    Excused,
}

/// The index of a table among the target's sources, and the id of one of its rows.
type Owner = (u32, u64);

struct Record {
    fingerprint: Fingerprint,
    number: u64,
    event: Event,
    owner: Owner,
    key: Vec<u8>,
}

pub(super) struct Owners {
    spill: Spill,
    pub(super) events: u64,
}

/// The indices of two sources, and the key in words.
pub(super) type Collision = ([usize; 2], String);

impl Owners {
    pub(super) fn new(folder: &Path) -> Self {
        Owners { spill: Spill::new(folder), events: 0 }
    }

    pub(super) fn add(
        &mut self,
        fingerprint: &Fingerprint,
        event: Event,
        owner: Owner,
        key: &str,
    ) -> io::Result<()> {
        self.events += 1;
        let mut rest = vec![event as u8];
        rest.extend(owner.0.to_le_bytes().into_iter().chain(owner.1.to_le_bytes()));
        write_cell(&mut rest, Some(key.as_bytes()));
        self.spill.append(list_of(fingerprint), &[fingerprint, &self.events.to_le_bytes(), &rest])
    }

    pub(super) fn find_collision(&self) -> io::Result<Option<Collision>> {
        for list in self.spill.numbers() {
            let (bytes, mut records) = (self.spill.read(list)?, Vec::new());
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                records.push(Record::read(&mut rest)?);
            }
            records.sort_unstable_by_key(|record| (record.fingerprint, record.number));
            let mut keys = records.chunk_by(|a, b| a.fingerprint == b.fingerprint);
            if let Some(collision) = keys.find_map(collision_in) {
                return Ok(Some(collision));
            }
        }
        Ok(None)
    }
}

impl Record {
    fn read(input: &mut &[u8]) -> io::Result<Self> {
        const EVENTS: [Event; 4] = [Event::Read, Event::Added, Event::Removed, Event::Excused];
        Ok(Record {
            fingerprint: read_bytes(input)?,
            number: u64::from_le_bytes(read_bytes(input)?),
            event: EVENTS[usize::from(read_bytes::<1>(input)?[0]) % EVENTS.len()],
            owner: (u32::from_le_bytes(read_bytes(input)?), u64::from_le_bytes(read_bytes(input)?)),
            key: read_cell(input)?.unwrap_or_default(),
        })
    }
}

/// `records` are those of one key, in order.
fn collision_in(records: &[Record]) -> Option<Collision> {
    let [_, .., last] = records else { return None };
    let collision = |a: &Owner, b: &Owner| {
        Some(([a.0 as usize, b.0 as usize], String::from_utf8_lossy(&last.key).into()))
    };
    let (mut read, mut owners) = (BTreeSet::new(), BTreeSet::new());
    for Record { event, owner, .. } in records {
        match event {
            Event::Excused => return None,
            // Each source row is in one chunk, so this one has given the key twice.
            Event::Read if !read.insert(owner) => return collision(owner, owner),
            Event::Read | Event::Added => owners.insert(owner),
            Event::Removed => owners.remove(owner),
        };
    }
    match Vec::from_iter(owners)[..] {
        [first, second, ..] => collision(first, second),
        // The other row has taken the key with it.
        [only] if last.event == Event::Removed => collision(only, &last.owner),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::Event::*;
    use super::*;

    fn collides(events: &[(Event, u64)]) -> bool {
        let mut owners = Owners::new(Path::new(""));
        events.iter().for_each(|&(event, row)| owners.add(&[0; 16], event, (0, row), "").unwrap());
        owners.find_collision().unwrap().is_some()
    }

    #[test]
    fn a_key_that_has_moved_between_chunks_is_no_collision() {
        assert!(!collides(&[(Read, 1), (Removed, 1), (Added, 2), (Read, 2)]));
        assert!(!collides(&[(Read, 1), (Read, 2), (Removed, 1), (Added, 2)]));
    }

    #[test]
    fn a_key_that_two_rows_have_had_at_once_is_one() {
        assert!(collides(&[(Read, 1), (Read, 2)]));
        assert!(collides(&[(Read, 1), (Read, 1)]));
        assert!(collides(&[(Read, 1), (Added, 2)]));
        assert!(collides(&[(Read, 1), (Added, 2), (Removed, 2)]));
    }
}
