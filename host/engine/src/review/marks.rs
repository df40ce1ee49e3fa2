//! Which keys a target has been given since its review began, by chunks and by the log.
//!
//! A source row that is there once the log has passed every chunk has been read by a chunk, or
//! else changed since the review began. Either way its target rows have a mark.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use arrow_array::{RecordBatch, UInt32Array};
use millrace_model::{Cells, TableId, Value, Writer, describe_key, write_key};
use millrace_plan::{Branch, Flow};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::owners::{Event, Owners};
use crate::operators::collisions::{Fingerprint, list_of};
use crate::operators::{PlacedTarget, events};
use crate::runtime::spill::{Spill, scratch_error, write_cell};
use crate::sink::write::{comparable_key, key_cells};

/// Of the texts of the columns that tell a row from others.
pub(super) fn fingerprint<'a>(
    texts: impl IntoIterator<Item = Option<&'a [u8]>>,
    buffer: &mut Vec<u8>,
) -> Fingerprint {
    buffer.clear();
    texts.into_iter().for_each(|text| write_cell(buffer, text));
    xxh3_128(buffer).to_le_bytes()
}

pub(super) fn fingerprints(
    placed: &PlacedTarget,
    rows: &RecordBatch,
    columns: &[usize],
) -> Vec<Fingerprint> {
    let cells = Cells::of(rows, placed.schema());
    let (mut text, mut buffer) = (Vec::new(), Vec::new());
    let of_row = |row| {
        buffer.clear();
        for value in columns.iter().map(|&column| cells[column].get(row)) {
            text.clear();
            value.write_text(&mut text);
            write_cell(&mut buffer, (value != Value::Null).then_some(&text));
        }
        xxh3_128(&buffer).to_le_bytes()
    };
    (0..rows.num_rows()).map(of_row).collect()
}

/// These are equal for keys that the sink takes for equal.
pub(super) async fn folded_fingerprints(
    writer: &mut dyn Writer,
    placed: &PlacedTarget,
    rows: &RecordBatch,
) -> Result<Vec<Fingerprint>> {
    let parts = comparable_key(writer, placed, rows).await?;
    let (parts, mut key) = (key_cells(placed, &parts), Vec::new());
    let of_row = |row| {
        write_key(&mut key, &parts, row);
        xxh3_128(&key).to_le_bytes()
    };
    Ok((0..rows.num_rows()).map(of_row).collect())
}

/// For each of `parents`, a number that tells that source row from the others of its table.
pub(crate) fn source_row_ids(flow: &Flow, rows: &RecordBatch, parents: &UInt32Array) -> Vec<u64> {
    let schema = &flow.source.table.schema;
    let cells = match schema.key {
        Some(_) => events::key_cells(schema, rows),
        None => Cells::of(rows, schema),
    };
    let mut key = Vec::new();
    let id = |parent: &u32| {
        write_key(&mut key, &cells, *parent as usize);
        xxh3_64(&key)
    };
    parents.values().iter().map(id).collect()
}

/// One row that a target is given, or loses.
pub(crate) struct Given<'a> {
    /// Its index in its batch.
    pub(crate) row: usize,
    pub(crate) source: &'a TableId,
    /// See [`source_row_ids`]. It matters only if the marks check keys.
    pub(crate) source_row: u64,
    pub(crate) event: Event,
}

/// Shared by a backfill's writers and the stream.
pub(crate) struct Marks {
    pub(super) placed: Arc<PlacedTarget>,
    /// The columns that tell the target's rows apart: its key, or else all that the source decides.
    pub(super) identity: Vec<usize>,
    /// The sources whose keys are checked against each other, each with its index in the target.
    checked: BTreeMap<TableId, u32>,
    /// A source keeps rows that it has lost, so it may rightly use their keys again.
    reuses_keys: bool,
    pub(super) scratch_error: String,
    records: Mutex<Records>,
}

#[derive(Default)]
pub(super) struct Records {
    /// For a sweep. Each record is a fingerprint, and then 1 for a chunk's row or 0 for a change.
    pub(super) present: Option<Spill>,
    pub(super) owners: Option<Owners>,
}

impl Marks {
    /// `branches` are those that feed the target.
    pub(super) fn new(
        placed: Arc<PlacedTarget>,
        branches: &[&Branch],
        checked: BTreeSet<TableId>,
        sweeps: bool,
        folder: &Path,
    ) -> Self {
        let columns = &placed.schema().columns;
        let is_decided =
            |column: &usize| !branches.iter().any(|branch| branch.varies(&columns[*column].name));
        let identity = match placed.is_keyless() {
            true => (0..columns.len()).filter(is_decided).collect(),
            false => placed.schema().key_columns(),
        };
        let records = Mutex::new(Records {
            present: sweeps.then(|| Spill::new(folder)),
            owners: (!checked.is_empty()).then(|| Owners::new(folder)),
        });
        let sources = placed.target.sources.iter().cloned().zip(0..);
        let checked = sources.filter(|(source, _)| checked.contains(source)).collect();
        let reuses_keys = branches.iter().any(|branch| branch.keeps_rows());
        Marks {
            placed,
            identity,
            checked,
            reuses_keys,
            scratch_error: scratch_error(folder),
            records,
        }
    }

    pub(super) fn records(&self) -> MutexGuard<'_, Records> {
        self.records.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn checks_keys(&self) -> bool {
        !self.checked.is_empty()
    }

    /// `given` is in the order in which the rows are applied.
    pub(crate) async fn add(
        &self,
        writer: &mut dyn Writer,
        rows: &RecordBatch,
        given: &[Given<'_>],
    ) -> Result<()> {
        let is_swept = self.records().present.is_some();
        let exact = is_swept.then(|| fingerprints(&self.placed, rows, &self.identity));
        if let Some((present, exact)) = self.records().present.as_mut().zip(exact) {
            for Given { row, event, .. } in given {
                let record: [&[u8]; 2] = [&exact[*row], &[u8::from(*event == Event::Read)]];
                present
                    .append(list_of(&exact[*row]), &record)
                    .with_context(|| self.scratch_error.clone())?;
            }
        }
        if self.records().owners.is_none() {
            return Ok(());
        }
        let folded = folded_fingerprints(writer, &self.placed, rows).await?;
        let Some(owners) = &mut self.records().owners else { return Ok(()) };
        for given in given {
            let Some(&source) = self.checked.get(given.source) else { continue };
            let event = if self.reuses_keys && given.event != Event::Read {
                Event::Excused
            } else {
                given.event
            };
            let key = describe_key(self.placed.schema(), rows, given.row);
            owners
                .add(&folded[given.row], event, (source, given.source_row), &key)
                .with_context(|| self.scratch_error.clone())?;
        }
        Ok(())
    }
}
