//! Scans a target for the rows that have no mark.
//!
//! A first scan reads only their keys. If it finds any, a second reads those rows whole.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use millrace_model::{Diagnostic, Operation, Scan, ScannedRow};
use tokio_util::sync::CancellationToken;

use super::marks::{Marks, fingerprint};
use crate::operators::collisions::{Fingerprint, list_of};
use crate::runtime::scanned::respell;
use crate::runtime::spill::{Cell, QueuedRows, RowQueue, Spill, read_bytes, read_cell, write_cell};

/// The size of the filter that tells the second scan which rows to keep.
const FILTER_BITS: usize = 1 << 24;
const MOST_MISSING: usize = 100_000;

pub(super) struct Search {
    pub(super) marks: Arc<Marks>,
    pub(super) present: Spill,
    pub(super) scanner: Box<dyn Scan>,
    /// The shard column, and the values of the shards that are swept. Without it, all rows are.
    pub(super) shards: Option<(usize, BTreeSet<Vec<u8>>)>,
    /// A row stays if its text in this column starts with `-`.
    pub(super) spared: Option<usize>,
    pub(super) folder: PathBuf,
    pub(super) cancel: CancellationToken,
}

/// The rows that the source no longer gives.
pub(super) struct StaleRows {
    pub(super) rows: QueuedRows,
    /// Keys that a chunk has given, and that the target lacks.
    pub(super) missing: Vec<Fingerprint>,
}

/// A row of a table, or an entry of a change log.
struct Entry {
    sequence: u64,
    adds: bool,
    shard: Cell,
    /// Its cells, in the second scan.
    row: Cell,
}

/// What a scan has found.
struct Scanned {
    entries: Spill,
    /// The number of a change log's last truncation, for each shard and for the whole table.
    truncations: BTreeMap<Cell, u64>,
}

fn filter_bit(fingerprint: &Fingerprint) -> (usize, u8) {
    let bit = u128::from_le_bytes(*fingerprint).rotate_right(64) as usize % FILTER_BITS;
    (bit / 8, 1 << (bit % 8))
}

impl Search {
    pub(super) async fn run(mut self) -> Result<Option<StaleRows>> {
        let (scanned, mut filter) = (self.scan(None).await?, Vec::new());
        let missing = self.compare(&scanned, |fingerprint, _| {
            let (byte, bit) = filter_bit(fingerprint);
            filter.resize(FILTER_BITS / 8, 0);
            filter[byte] |= bit;
            Ok(())
        })?;
        if filter.is_empty() {
            return Ok(None);
        }
        let (scanned, mut rows) = (self.scan(Some(&filter)).await?, RowQueue::new(&self.folder));
        self.compare(&scanned, |_, entry| rows.push(entry.row.as_deref().unwrap_or_default()))
            .with_context(|| self.marks.scratch_error.clone())?;
        Ok(Some(StaleRows {
            rows: rows.finish(self.marks.placed.schema().columns.len())?,
            missing,
        }))
    }

    async fn scan(&mut self, filter: Option<&[u8]>) -> Result<Scanned> {
        let Search { marks, scanner, shards, spared, cancel, .. } = self;
        let (placed, schema) = (&marks.placed, marks.placed.schema());
        let shard_column = shards.as_ref().map(|(column, _)| *column);
        let needed = |column: &usize| {
            filter.is_some()
                || marks.identity.contains(column)
                || [shard_column, *spared].contains(&Some(*column))
        };
        let read = Vec::from_iter((0..schema.columns.len()).filter(needed));
        let mut placement = placed.placement.clone();
        placement.table.schema = schema.restricted(|column| {
            read.iter().any(|&index| schema.columns[index].name == column.name)
        });
        let place = |column: usize| read.binary_search(&column).unwrap_or_default();
        let mut scanned =
            Scanned { entries: Spill::new(&self.folder), truncations: BTreeMap::new() };
        let (mut buffer, mut row) = (Vec::new(), Vec::new());
        let mut visit = |ScannedRow { mut cells, change }| {
            ensure!(!cancel.is_cancelled(), Diagnostic::interrupted());
            let shard = shard_column.and_then(|column| cells[place(column)].clone());
            let (operation, sequence) = change.unwrap_or((Operation::Snapshot, 0));
            if operation == Operation::Truncate {
                let last = scanned.truncations.entry(shard).or_default();
                *last = sequence.max(*last);
                return Ok(());
            }
            if shards.as_ref().is_some_and(|(_, swept)| {
                !shard.as_ref().is_some_and(|shard| swept.contains(shard))
            }) {
                return Ok(());
            }
            for &column in &marks.identity {
                respell(&mut cells[place(column)], &schema.columns[column].data_type);
            }
            let identity = marks.identity.iter().map(|&column| cells[place(column)].as_deref());
            let fingerprint = fingerprint(identity, &mut buffer);
            let (byte, bit) = filter_bit(&fingerprint);
            if filter.is_some_and(|filter| filter[byte] & bit == 0) {
                return Ok(());
            }
            row.clear();
            for (cell, column) in cells.iter_mut().zip(&schema.columns).filter(|_| filter.is_some())
            {
                respell(cell, &column.data_type);
                write_cell(&mut row, cell.as_deref());
            }
            let event = spared.and_then(|column| cells[place(column)].as_ref());
            let adds = operation.adds() && !event.is_some_and(|event| event.starts_with(b"-"));
            buffer.clear();
            buffer.extend(sequence.to_le_bytes().into_iter().chain([u8::from(adds)]));
            write_cell(&mut buffer, shard.as_deref());
            write_cell(&mut buffer, Some(&row));
            let appended = scanned.entries.append(list_of(&fingerprint), &[&fingerprint, &buffer]);
            appended.with_context(|| marks.scratch_error.clone())
        };
        let result = scanner.scan(&placement, &mut visit).await;
        result.with_context(|| format!("cannot read {} in {}", placed.id(), placed.location))?;
        Ok(scanned)
    }

    /// Calls `visit` with each row that has no mark. Gives keys that a chunk has marked and the scan lacks.
    fn compare(
        &self,
        scanned: &Scanned,
        mut visit: impl FnMut(&Fingerprint, &Entry) -> io::Result<()>,
    ) -> Result<Vec<Fingerprint>> {
        let (is_keyless, mut missing) = (self.marks.placed.is_keyless(), Vec::new());
        for list in BTreeSet::from_iter(scanned.entries.numbers().chain(self.present.numbers())) {
            // How often each key is marked, and whether only by chunks.
            let mut marked = HashMap::<Fingerprint, (usize, bool)>::new();
            for [fingerprint @ .., is_read] in self.present.read(list)?.as_chunks::<17>().0 {
                let (count, is_only_read) = marked.entry(*fingerprint).or_insert((0, true));
                (*count, *is_only_read) = (*count + 1, *is_only_read && *is_read == 1);
            }
            let entries = scanned.live_entries(list)?;
            for same in entries.chunk_by(|a, b| a.0 == b.0) {
                let marks = marked.remove(&same[0].0).map_or(0, |(count, _)| count);
                let stale = match is_keyless {
                    true => same.get(marks..).unwrap_or_default(),
                    false => &same[if marks == 0 { same.len() - 1 } else { same.len() }..],
                };
                let mut stale = stale.iter().filter(|(_, entry)| entry.adds);
                stale.try_for_each(|(fingerprint, entry)| visit(fingerprint, entry))?;
            }
            let unseen =
                marked.into_iter().filter(|(_, (_, is_only_read))| *is_only_read && !is_keyless);
            missing.extend(
                unseen.map(|(fingerprint, _)| fingerprint).take(MOST_MISSING - missing.len()),
            );
        }
        Ok(missing)
    }
}

impl Scanned {
    /// Those that no truncation has voided, by key and then in the log's order.
    fn live_entries(&self, list: usize) -> io::Result<Vec<(Fingerprint, Entry)>> {
        let (bytes, mut entries) = (self.entries.read(list)?, Vec::new());
        let input = &mut &bytes[..];
        while !input.is_empty() {
            let fingerprint = read_bytes(input)?;
            let entry = Entry {
                sequence: u64::from_le_bytes(read_bytes(input)?),
                adds: read_bytes(input)? == [1],
                shard: read_cell(input)?,
                row: read_cell(input)?,
            };
            let truncated = self.truncations.get(&entry.shard).max(self.truncations.get(&None));
            if truncated.is_none_or(|truncated| entry.sequence > *truncated) {
                entries.push((fingerprint, entry));
            }
        }
        entries.sort_by_key(|(fingerprint, entry)| (*fingerprint, entry.sequence));
        Ok(entries)
    }
}
