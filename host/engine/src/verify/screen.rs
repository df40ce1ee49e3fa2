//! Settles by their hashes the rows that are plainly equal at both ends, so that only the others are
//! compared value by value. It never decides that a row differs.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use arrow_array::RecordBatch;
use millrace_model::{Cells, Operation};
use rustc_hash::FxHashMap;

use super::digests::{Digest, Digester};
use super::records::{PARTS, Record, Role, Sorter};
use super::stash::{Stash, Stashed};
use super::subject::Subject;
use crate::runtime::spill::{Spill, scratch_error};
use crate::sink::SinkTask;

/// The numbers of unsettled rows are sorted in ranges of this many.
const RANGE_ROWS: u64 = 1 << 22;

pub(super) struct Screen {
    folder: PathBuf,
    /// One for each subject.
    digesters: Vec<Digester>,
    /// An [`Entry`] for each row, by identity.
    entries: Spill,
    stash: Stash,
    /// Takes the rows that are not settled here.
    pub(super) sorter: Sorter,
}

/// What is known of a row without its values.
#[derive(Clone, Copy)]
struct Entry {
    digest: Digest,
    /// In the stash.
    number: u64,
    subject: u32,
    role: Role,
    /// Unless it is a change log's entry that removes its row.
    adds: bool,
    /// In a change log.
    sequence: Option<u64>,
}

/// The rows with one identity, in memory that does not grow with their number.
#[derive(Default)]
struct Tally {
    /// How many there are, and the sum of their hashes.
    expected: (u64, u128),
    actual: (u64, u128),
    /// In a change log with a key: the sequence number of the entry that decides.
    latest: u64,
    /// Hashes cannot settle them. In a change log with a key, a later entry may still do that.
    is_doubtful: bool,
    is_touched: bool,
}

impl Entry {
    const BYTES: usize = 54;

    fn write(&self, entries: &mut Spill) -> std::io::Result<()> {
        let Entry { digest, number, subject, role, adds, sequence } = *self;
        let mut bytes = [0; Self::BYTES];
        bytes[..16].copy_from_slice(&digest.identity.to_le_bytes());
        bytes[16..32].copy_from_slice(&digest.values.to_le_bytes());
        bytes[32..40].copy_from_slice(&number.to_le_bytes());
        bytes[40..48].copy_from_slice(&sequence.unwrap_or(u64::MAX).to_le_bytes());
        bytes[48..52].copy_from_slice(&subject.to_le_bytes());
        bytes[52..].copy_from_slice(&[role as u8, adds.into()]);
        entries.append((digest.identity as usize).wrapping_add(subject as usize) % PARTS, &[&bytes])
    }

    fn read(bytes: &[u8; Self::BYTES]) -> Self {
        let [identity, values] =
            [0, 1].map(|index| u128::from_le_bytes(bytes.as_chunks().0[index]));
        let [number, sequence] = [4, 5].map(|index| u64::from_le_bytes(bytes.as_chunks().0[index]));
        Entry {
            digest: Digest { identity, values },
            number,
            subject: u32::from_le_bytes(bytes.as_chunks().0[12]),
            role: Role::ALL[usize::from(bytes[52])],
            adds: bytes[53] == 1,
            sequence: Some(sequence).filter(|sequence| *sequence != u64::MAX),
        }
    }
}

impl Tally {
    /// Entries up to the sequence number `truncation` may be void.
    fn add(&mut self, entry: &Entry, is_keyed_log: bool, truncation: Option<u64>) {
        let count = |(rows, sum): (u64, u128)| (rows + 1, sum.wrapping_add(entry.digest.values));
        let may_be_void = entry.sequence.zip(truncation).is_some_and(|(own, void)| own <= void);
        let (is_doubtful, sequence) = (!entry.adds || may_be_void, entry.sequence.unwrap_or(0));
        match entry.role {
            Role::Expected => self.expected = count(self.expected),
            Role::Touched | Role::Right => self.is_touched = true,
            Role::Actual if is_keyed_log && sequence < self.latest => {}
            Role::Actual if is_keyed_log && sequence > self.latest => {
                (self.actual, self.latest, self.is_doubtful) =
                    (count((0, 0)), sequence, is_doubtful)
            }
            Role::Actual => {
                self.is_doubtful |= is_doubtful || is_keyed_log && self.actual.0 > 0;
                self.actual = count(self.actual);
            }
        }
    }

    fn is_equal(&self) -> bool {
        !self.is_doubtful && !self.is_touched && self.expected == self.actual
    }
}

impl Screen {
    pub(super) fn new(subjects: &[Subject], folder: &Path) -> Self {
        let digester = |subject: &Subject| Digester::new(&subject.identity(), &subject.varies);
        Screen {
            folder: folder.into(),
            digesters: subjects.iter().map(digester).collect(),
            entries: Spill::new(folder),
            stash: Stash::new(folder),
            sorter: Sorter::new(folder),
        }
    }

    /// `rows` are in the target's columns, and none is from a change log.
    pub(super) fn add_batch(
        &mut self,
        role: Role,
        (index, subject): (usize, &Subject),
        rows: &RecordBatch,
    ) -> Result<()> {
        let columns = &subject.placed.schema().columns;
        let digests = self.digesters[index].of_arrays(rows.columns(), columns, rows.num_rows());
        let added = (self.stash.next_number()..).zip(digests).try_for_each(|(number, digest)| {
            Entry { digest, number, subject: index as u32, role, adds: true, sequence: None }
                .write(&mut self.entries)
        });
        added.with_context(|| scratch_error(&self.folder))?;
        self.stash.add_batch(role, index, rows).with_context(|| scratch_error(&self.folder))
    }

    pub(super) fn add_record(&mut self, record: &Record, subject: &Subject) -> Result<()> {
        let (operation, sequence) = record.change.unzip();
        let entry = Entry {
            digest: self.digesters[record.subject]
                .of_texts(&record.cells, &subject.placed.schema().columns),
            number: self.stash.next_number(),
            subject: record.subject as u32,
            role: record.role,
            adds: operation.is_none_or(Operation::adds),
            sequence,
        };
        entry.write(&mut self.entries).with_context(|| scratch_error(&self.folder))?;
        self.stash.add_record(record).with_context(|| scratch_error(&self.folder))
    }

    /// Counts the equal rows in the subjects' verdicts, and gives all others.
    pub(super) fn finish(mut self, subjects: &mut [Subject], tasks: &[SinkTask]) -> Result<Sorter> {
        let unsettled =
            self.settle(subjects, tasks).with_context(|| scratch_error(&self.folder))?;
        drop(self.entries);
        let numbers = unsettled.into_lists().flat_map(|range| match range {
            Ok(range) => {
                let mut numbers = Vec::from_iter(
                    range.as_chunks().0.iter().map(|bytes| u64::from_le_bytes(*bytes)),
                );
                numbers.sort_unstable();
                Vec::from_iter(numbers.into_iter().map(Ok))
            }
            Err(error) => vec![Err(error)],
        });
        let identities = Vec::from_iter(subjects.iter().map(Subject::identity));
        let mut sort = |record: Record| self.sorter.add(&record, &identities[record.subject]);
        self.stash.visit(numbers, |stashed| match stashed {
            Stashed::Record(record) => sort(record),
            Stashed::Batch { role, subject: index, rows, wanted } => {
                let subject = &subjects[index];
                let (values, task) =
                    (Cells::of(&rows, subject.placed.schema()), &tasks[subject.sink]);
                wanted.iter().try_for_each(|&row| {
                    let cells = subject.texts(task, role, &values, row);
                    sort(Record { role, subject: index, cells, change: None, letter: None })
                })
            }
        })?;
        Ok(self.sorter)
    }

    /// Gives the numbers of the rows that are left, by range.
    fn settle(&self, subjects: &mut [Subject], tasks: &[SinkTask]) -> Result<Spill> {
        let logs = Vec::from_iter(subjects.iter().map(|subject| {
            let is_keyed_log =
                tasks[subject.sink].scope.is_change_log() && !subject.placed.is_keyless();
            (is_keyed_log, subject.truncations.values().max().copied())
        }));
        let (mut unsettled, mut tallies) =
            (Spill::new(&self.folder), FxHashMap::<_, Tally>::default());
        for part in self.entries.numbers() {
            tallies.clear();
            self.visit_entries(part, |entry| {
                let (is_keyed_log, truncation) = logs[entry.subject as usize];
                let tally = tallies.entry((entry.subject, entry.digest.identity)).or_default();
                tally.add(entry, is_keyed_log, truncation);
                Ok(())
            })?;
            tallies.retain(|&(subject, _), tally| {
                let subject = &mut subjects[subject as usize];
                if subject.is_compared() && tally.is_equal() {
                    subject.verdict.equal += tally.expected.0;
                }
                subject.is_compared() && !tally.is_equal()
            });
            if tallies.is_empty() {
                continue;
            }
            self.visit_entries(part, |entry| {
                match tallies.contains_key(&(entry.subject, entry.digest.identity)) {
                    true => unsettled.append(
                        (entry.number / RANGE_ROWS) as usize,
                        &[&entry.number.to_le_bytes()],
                    ),
                    false => Ok(()),
                }
            })?;
        }
        Ok(unsettled)
    }

    fn visit_entries(
        &self,
        part: usize,
        mut visit: impl FnMut(&Entry) -> std::io::Result<()>,
    ) -> std::io::Result<()> {
        for block in self.entries.blocks(part) {
            block?.as_chunks().0.iter().try_for_each(|bytes| visit(&Entry::read(bytes)))?;
        }
        Ok(())
    }
}
