//! Turns a change log's rows into messages: the halves of an update become one, if they have the same key.

use std::collections::VecDeque;

use millrace_model::{Change, Operation};

use crate::{Image, Verb};

pub struct Message<'a> {
    pub verb: Verb,
    /// The row that it is about: the new one, if there are two.
    pub subject: &'a Image,
    /// The row before and after the change.
    pub rows: [Option<&'a [u8]>; 2],
    pub position: &'a str,
}

/// One table's.
#[derive(Default)]
pub struct Pairing {
    /// What one update has removed, until it shows whether it brings the same keys back.
    removed: VecDeque<Image>,
    /// That update's number and position.
    update: (u64, String),
}

impl Pairing {
    /// The keys that an update has not brought back are deleted.
    pub fn settle(&mut self, emit: &mut impl FnMut(Message)) {
        for old in self.removed.drain(..) {
            emit(Message {
                verb: Verb::Delete,
                subject: &old,
                rows: [Some(&old.row), None],
                position: &self.update.1,
            });
        }
    }

    /// An update whose key and rows take more than `room` becomes a delete and an insert.
    pub fn take(
        &mut self,
        change: Change,
        image: Image,
        room: usize,
        emit: &mut impl FnMut(Message),
    ) {
        let Change { operation, position, sequence, .. } = change;
        let is_same_update = match operation {
            Operation::UpdateBefore => sequence == self.update.0,
            Operation::UpdateAfter => {
                sequence == self.update.0 + 1
                    && self.removed.front().is_some_and(|old| old.key == image.key)
            }
            _ => false,
        };
        if !is_same_update {
            self.settle(emit);
        }
        let row = Some(&image.row[..]);
        let mut emit = |verb, rows: [Option<&[u8]>; 2]| {
            emit(Message { verb, subject: &image, rows, position })
        };
        match operation {
            Operation::UpdateBefore => {
                self.update.0 = sequence;
                position.clone_into(&mut self.update.1);
                self.removed.push_back(image);
            }
            Operation::UpdateAfter if let Some(old) = self.removed.pop_front() => {
                if image.key.len() + old.row.len() + image.row.len() <= room {
                    return emit(Verb::Update, [Some(&old.row), row]);
                }
                emit(Verb::Delete, [Some(&old.row), None]);
                emit(Verb::Insert, [None, row])
            }
            // The source has not logged the row as it was.
            Operation::UpdateAfter if sequence != self.update.0 + 1 => {
                emit(Verb::Update, [None, row])
            }
            Operation::Insert | Operation::UpdateAfter => emit(Verb::Insert, [None, row]),
            Operation::Delete => emit(Verb::Delete, [row, None]),
            // For one shard of a merged table, the row has the shard's name and nothing else.
            Operation::Truncate => emit(
                Verb::Truncate,
                [row.filter(|row| row.windows(3).any(|window| window == br#"":""#)), None],
            ),
            Operation::Snapshot => emit(Verb::Read, [None, row]),
        }
    }
}
