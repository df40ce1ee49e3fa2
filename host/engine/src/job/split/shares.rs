//! Deals tables out to tasks, so that each gets about as many rows.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

/// Smaller pieces are not worth their queries.
const FEWEST_ROWS: u64 = 1000;
/// What a table costs beside its rows, in rows.
const TABLE_COST: u64 = 100;

/// A range of one table's key, in the source's own notation. A task has at most one of each table.
#[derive(Serialize, Deserialize)]
pub(super) struct Piece {
    pub(super) table: usize,
    pub(super) after: Option<Vec<String>>,
    pub(super) through: Option<Vec<String>>,
    /// An estimate.
    pub(super) rows: u64,
}

/// For each table, the tasks that read it, each with its rows. The tables of one of the `groups`
/// are read whole, by one task.
pub(super) fn deal(rows: &[u64], groups: &[Vec<usize>], tasks: usize) -> Vec<Vec<(usize, u64)>> {
    let (mut loads, mut dealt) = (vec![0; tasks], vec![Vec::new(); rows.len()]);
    let idlest = |loads: &[u64]| (0..tasks).min_by_key(|&task| loads[task]).unwrap_or(0);
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|group| Reverse(group.iter().map(|&table| rows[table]).sum::<u64>()));
    for group in groups {
        let task = idlest(&loads);
        for &table in group {
            loads[task] += rows[table] + TABLE_COST;
            dealt[table].push((task, rows[table]));
        }
    }
    // The large tables come last, and level out what the others have left.
    let mut loose = Vec::from_iter((0..rows.len()).filter(|&table| dealt[table].is_empty()));
    loose.sort_by_key(|&table| rows[table]);
    let level = level(&loads, loose.iter().map(|&table| rows[table] + TABLE_COST).sum());
    for table in loose {
        let (mut left, mut free) = (rows[table], Vec::from_iter(0..tasks));
        free.sort_by_key(|&task| Reverse(loads[task]));
        while let Some(task) = free.pop() {
            let room = level.saturating_sub(loads[task]).max(FEWEST_ROWS);
            let piece = if free.is_empty() || left < room + FEWEST_ROWS { left } else { room };
            loads[task] += piece + TABLE_COST;
            dealt[table].push((task, piece));
            left -= piece;
            if left == 0 {
                break;
            }
        }
    }
    dealt
}

/// The load up to which `more` fills the tasks that have less.
fn level(loads: &[u64], more: u64) -> u64 {
    let mut loads = loads.to_vec();
    loads.sort_unstable();
    let levels = (1..=loads.len())
        .map(|count| (loads[..count].iter().sum::<u64>() + more).div_ceil(count as u64));
    levels.min().unwrap_or(more)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_tables_level_out_what_cannot_be_cut() {
        let rows = [3_000_000, 40, 0, 500_000, 200_000, 900_000, 2_000_000];
        let (dealt, mut loads) = (deal(&rows, &[vec![3, 4], vec![6]], 4), [0; 4]);
        for (table, pieces) in dealt.iter().enumerate() {
            assert_eq!(pieces.iter().map(|(_, rows)| rows).sum::<u64>(), rows[table]);
            pieces.iter().for_each(|(task, rows)| loads[*task] += rows);
        }
        assert_eq!((dealt[3].len(), dealt[3][0].0), (1, dealt[4][0].0));
        loads.sort_unstable();
        // The table that stays whole, and a third of the rest each.
        assert!(
            loads[3] == 2_000_000 && loads[..3].iter().all(|load| load.abs_diff(1_533_347) < 2000)
        );
    }
}
