//! The records that have one identity, in memory that does not grow with their number.

use super::records::{Record, Role};

/// A record, and how many times it has come.
pub(super) type Copies = (Record, u64);

/// How a target's records add up.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Table,
    /// The last entry of a key decides.
    KeyedLog,
    /// Each delete cancels one earlier row.
    KeylessLog,
}

#[derive(Default)]
pub(super) struct Group {
    /// The log has changed one of its rows meanwhile.
    pub(super) is_touched: bool,
    pub(super) expected: Vec<Copies>,
    actual: Vec<Copies>,
    /// Of a change log without a key: each sequence number, with the rows that it adds or removes.
    balances: Vec<(u64, i64)>,
}

fn count(list: &mut Vec<Copies>, record: Record) {
    match list.last_mut() {
        Some((last, copies)) if (&last.cells, &last.letter) == (&record.cells, &record.letter) => {
            *copies += 1
        }
        _ => list.push((record, 1)),
    }
}

/// An entry's sequence number, and whether it adds its row.
fn effect(record: &Record) -> (u64, bool) {
    record.change.map_or((0, true), |(operation, sequence)| (sequence, operation.adds()))
}

impl Group {
    pub(super) fn add(&mut self, record: Record, kind: Kind) {
        match (record.role, kind) {
            (Role::Touched, _) => self.is_touched = true,
            (Role::Expected, _) => count(&mut self.expected, record),
            (_, Kind::Table) => count(&mut self.actual, record),
            (_, Kind::KeyedLog) => {
                if self.actual.first().is_none_or(|(latest, _)| effect(latest) <= effect(&record)) {
                    self.actual = vec![(record, 1)];
                }
            }
            (_, Kind::KeylessLog) => {
                let (sequence, adds) = effect(&record);
                let step = if adds { 1 } else { -1 };
                match self.balances.last_mut() {
                    Some((last, rows)) if *last == sequence && rows.signum() == step => {
                        *rows += step
                    }
                    _ => self.balances.push((sequence, step)),
                }
                if adds {
                    count(&mut self.actual, record);
                }
            }
        }
    }

    /// The rows that the target has now.
    pub(super) fn take_actual(&mut self, kind: Kind) -> Vec<Copies> {
        let mut actual = std::mem::take(&mut self.actual);
        match kind {
            Kind::Table => {}
            Kind::KeyedLog => actual.retain(|(latest, _)| effect(latest).1),
            Kind::KeylessLog => {
                self.balances.sort_unstable();
                let steps = self.balances.iter().map(|(_, step)| *step);
                let mut left = steps.fold(0, u64::saturating_add_signed);
                for (_, copies) in &mut actual {
                    *copies = left.min(*copies);
                    left -= *copies;
                }
                actual.retain(|(_, copies)| *copies > 0);
            }
        }
        actual
    }
}
