//! One of the processes that share a job's tables.

use std::fmt;
use std::str::FromStr;

const MOST_WORKERS: u32 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Worker {
    pub count: u32,
    pub index: u32,
}

impl Worker {
    pub const ALONE: Worker = Worker { count: 1, index: 0 };

    /// By Lamping and Veach's jump consistent hash: one more worker takes an equal part of each
    /// other's share, and nothing else moves. Stored progress relies on it, so it must not change.
    pub fn owner(mut hash: u64, count: u32) -> Worker {
        let (mut owner, mut next) = (0, 0);
        while next < u64::from(count) {
            owner = next;
            hash = hash.wrapping_mul(2_862_933_555_777_941_757).wrapping_add(1);
            next = ((owner + 1) << 31) / ((hash >> 33) + 1);
        }
        Worker { count, index: owner as u32 }
    }

    /// Whether some table could be in both shares.
    pub fn overlaps(self, other: Worker) -> bool {
        let (fewer, more) = (self.min(other), self.max(other));
        fewer.index == more.index || more.index >= fewer.count
    }

    /// Itself among them.
    pub fn group(self) -> impl Iterator<Item = Worker> {
        (0..self.count).map(move |index| Worker { index, ..self })
    }
}

impl Default for Worker {
    fn default() -> Self {
        Worker::ALONE
    }
}

impl fmt::Display for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

impl FromStr for Worker {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = text.trim().split_once('/').and_then(|(index, count)| {
            Some(Worker { index: index.parse().ok()?, count: count.parse().ok()? })
        });
        parsed.filter(|worker| worker.index < worker.count && worker.count <= MOST_WORKERS).ok_or_else(|| {
            format!("write I/N, with I from 0 to N - 1 and N up to {MOST_WORKERS}: 0/2 and 1/2 are two workers")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_more_worker_takes_its_part_and_nothing_else_moves() {
        let hashes = (1..=6000_u64).map(|n| n.wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(29));
        let owner = Worker::owner;
        for count in 1..8 {
            let mut moved = 0_u32;
            for hash in hashes.clone() {
                let (before, after) = (owner(hash, count), owner(hash, count + 1));
                assert!(after.index == before.index || after.index == count);
                assert!(before.overlaps(after) && owner(hash, 11).overlaps(before));
                moved += u32::from(after.index != before.index);
            }
            assert!(moved.abs_diff(6000 / (count + 1)) < 150, "{moved} of 6000 for {count}");
        }
    }
}
