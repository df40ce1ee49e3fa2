//! `write-mode: history`: a target that keeps every version of its rows.
//!
//! To the rest of the engine it is a table of the present rows, which are its *open* versions. In the
//! sink it is an ordinary table with three more columns, so no connector knows of history.
//!
//! ```text
//! changes -> lookup: the open versions of their keys -> versions: what to close and open -> one write
//! ```

mod layout;
mod lookup;
mod versions;

use std::collections::HashMap;
use std::iter::zip;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result};
use arrow_array::{ArrayRef, Int64Array, RecordBatch, UInt32Array, new_null_array};
use arrow_select::concat::concat;
use arrow_select::take::{take, take_record_batch};
pub(crate) use layout::{placed_table, present_rows, stored_step};
use lookup::Finder;
use millrace_model::{
    AsStored, Cells, Change, ChangeBatch, Operation, Placement, Scan, ScannedRow, Schema,
    Unstorable, Visit, Writer, Written, arrow_schema, record_batch, write_key,
};
use versions::{Content, Timelines, Version};

use crate::runtime::keys::{comparable_parts, keyed};
use crate::runtime::scanned::{is_same_value, to_batch};
use crate::runtime::spill::Cell;

pub(crate) struct History {
    /// The table in the sink. It begins with the columns that the job fills.
    pub(crate) stored: Placement,
    /// For each of those: whether it differs between runs, and so tells a backfill nothing.
    varies: Vec<bool>,
    as_stored: AsStored,
    finder: Finder,
    /// The target may already have the changes that are being applied.
    replays: AtomicBool,
}

impl History {
    /// `scanner` and the scratch `folder` serve a sink that cannot look rows up.
    pub(crate) fn new(
        stored: Placement,
        varies: Vec<bool>,
        as_stored: AsStored,
        (scanner, folder): (Box<dyn Scan>, PathBuf),
    ) -> Self {
        History {
            stored,
            varies,
            as_stored,
            finder: Finder::new(scanner, folder),
            replays: false.into(),
        }
    }

    pub(crate) fn set_replays(&self, replays: bool) {
        self.replays.store(replays, Relaxed);
    }

    /// How many columns the job fills.
    pub(crate) fn width(&self) -> usize {
        self.varies.len()
    }

    fn schema(&self) -> &Schema {
        &self.stored.table.schema
    }

    /// The key of the present rows.
    fn key_columns(&self) -> Vec<usize> {
        let mut key = self.schema().key_columns();
        key.pop();
        key
    }

    /// Takes changes in log order, each with its time. As [`Writer::write`], it writes none of them
    /// if one is refused.
    pub(crate) async fn write(
        &self,
        writer: &mut dyn Writer,
        batch: &ChangeBatch<'_>,
    ) -> Result<Written> {
        let (mut numbers, mut first_rows, mut keys) = (HashMap::new(), Vec::new(), Vec::new());
        for (row, identity) in self.identities(writer, &batch.rows).await?.into_iter().enumerate() {
            keys.push(*numbers.entry(identity).or_insert_with(|| {
                first_rows.push(row as u32);
                first_rows.len() - 1
            }));
        }
        let sought = self.as_open(&batch.rows, &first_rows)?;
        let found = self.finder.open_versions(writer, &self.stored, &sought).await;
        let found =
            found.map_err(|error| self.blame(error, |index| Some(first_rows[index] as usize)))?;
        let found_rows = to_batch(self.schema(), &Vec::from_iter(found.iter().map(Vec::as_slice)))?;

        let given = Cells::of(&batch.rows, self.schema());
        let is_same = |content: Content, row: usize| match content {
            Content::Given(other) => given.iter().all(|cells| cells.get(other) == cells.get(row)),
            Content::Found(index) => self.has_values(&found[index], &given, row, batch.change(row)),
        };
        let mut timelines = Timelines::new(first_rows.len(), self.replays.load(Relaxed), is_same);
        let starts = layout::starts(&found_rows);
        for (index, identity) in self.identities(writer, &found_rows).await?.iter().enumerate() {
            numbers
                .get(identity)
                .into_iter()
                .for_each(|&key| timelines.begin(key, index, starts[index]));
        }
        for (row, change) in batch.changes().enumerate() {
            let time = change.time.context("a change to a history has no time")?;
            timelines.add(keys[row], row, change.operation.adds(), time);
        }
        let (mut versions, ended) = timelines.finish();
        versions.sort_by_key(|version| matches!(version.content, Content::Given(_)));

        let rows = self.rows_of(&versions, &found_rows, &batch.rows)?;
        let mut written = Written::default();
        if !versions.is_empty() {
            let insert = Change { operation: Operation::Insert, ..Change::UNLOGGED };
            let result =
                writer.write(&self.stored, &ChangeBatch::uniform(rows.clone(), insert)).await;
            written = result
                .map_err(|error| self.blame(error, |index| versions[index].content.given()))?;
        }
        let ended = take_record_batch(&found_rows, &UInt32Array::from(ended))?;
        if ended.num_rows() > 0 {
            keyed(writer)?.delete(&self.stored, &ended).await?;
        }
        self.finder.note(&rows, &ended).await.map(|()| written)
    }

    /// Whether any of these rows' keys has an open version.
    pub(crate) async fn has_any(
        &self,
        writer: &mut dyn Writer,
        rows: &RecordBatch,
    ) -> Result<bool> {
        let sought = self.as_open(rows, &Vec::from_iter(0..rows.num_rows() as u32))?;
        Ok(!self.finder.open_versions(writer, &self.stored, &sought).await?.is_empty())
    }

    /// As [`millrace_model::KeyedWriter::find`], among the open versions.
    pub(crate) async fn find(
        &self,
        writer: &mut dyn Writer,
        columns: &[usize],
        rows: &RecordBatch,
        visit: &mut Visit<'_>,
    ) -> Result<()> {
        let sought = self.as_open(rows, &Vec::from_iter(0..rows.num_rows() as u32))?;
        let columns = [columns, &[self.schema().columns.len() - 1]].concat();
        let mut narrowed = |mut row: ScannedRow| {
            row.cells.truncate(self.width());
            visit(row)
        };
        keyed(writer)?.find(&self.stored, &columns, &sought, &mut narrowed).await
    }

    /// A scan that gives only the open versions.
    pub(crate) fn scanner(&self, whole: Box<dyn Scan>) -> Box<dyn Scan> {
        Box::new(lookup::OpenVersions::new(whole, &self.stored))
    }

    /// For each row, bytes that are equal exactly when the sink takes the keys for equal.
    async fn identities(
        &self,
        writer: &mut dyn Writer,
        rows: &RecordBatch,
    ) -> Result<Vec<Vec<u8>>> {
        if rows.num_rows() == 0 {
            return Ok(Vec::new());
        }
        let key = self.key_columns();
        let parts = comparable_parts(writer, &self.stored, &key, rows).await?;
        let types = key.iter().map(|&column| &self.schema().columns[column].data_type);
        let cells =
            Vec::from_iter(zip(&parts, types).map(|(part, data_type)| Cells::new(part, data_type)));
        let identity = |row| {
            let mut bytes = Vec::new();
            write_key(&mut bytes, &cells, row);
            bytes
        };
        Ok((0..rows.num_rows()).map(identity).collect())
    }

    /// Whether a version that the sink holds has the values of the given row.
    fn has_values(&self, version: &[Cell], given: &[Cells], row: usize, change: Change) -> bool {
        let is_logged = change.operation != Operation::Snapshot;
        (0..given.len()).filter(|&column| is_logged || !self.varies[column]).all(|column| {
            let (mut cell, data_type) =
                (given[column].get(row).cell(), &self.schema().columns[column].data_type);
            cell == version[column] || {
                (self.as_stored)(data_type, &mut cell);
                is_same_value(&cell, &version[column], data_type)
            }
        })
    }

    /// These of the given rows with the keys that their open versions have.
    fn as_open(&self, given: &RecordBatch, rows: &[u32]) -> Result<RecordBatch> {
        let open =
            |&row: &u32| Version { content: Content::Given(row as usize), from: 0, to: None };
        let nothing = RecordBatch::new_empty(arrow_schema(self.schema()));
        self.rows_of(&Vec::from_iter(rows.iter().map(open)), &nothing, given)
    }

    /// Of `versions`, those with found content come first.
    fn rows_of(
        &self,
        versions: &[Version],
        found: &RecordBatch,
        given: &RecordBatch,
    ) -> Result<RecordBatch> {
        let indices = |pick: fn(Content) -> Option<usize>| {
            UInt32Array::from_iter_values(
                versions.iter().filter_map(|version| Some(pick(version.content)? as u32)),
            )
        };
        let (of_found, of_given) = (indices(Content::found), indices(Content::given));
        let mut columns = Vec::new();
        for (column, old) in
            found.columns()[..found.num_columns() - layout::COLUMNS.len()].iter().enumerate()
        {
            let new = match given.columns().get(column) {
                Some(values) => take(values, &of_given, None)?,
                None => new_null_array(old.data_type(), of_given.len()),
            };
            columns.push(concat(&[&take(old, &of_found, None)?, &new])?);
        }
        let numbers = |number: fn(&Version) -> Option<i64>| -> ArrayRef {
            Arc::new(Int64Array::from_iter(versions.iter().map(number)))
        };
        columns.extend([
            numbers(|version| Some(version.from)),
            numbers(|version| version.to),
            numbers(|version| Some(version.to.map_or(layout::OPEN, |_| version.from))),
        ]);
        record_batch(&found.schema(), columns, versions.len())
    }

    /// Lets a refusal name a row and a column of the given batch, or none.
    fn blame(
        &self,
        mut error: anyhow::Error,
        given_row: impl Fn(usize) -> Option<usize>,
    ) -> anyhow::Error {
        if let Some(value) = error.downcast_mut::<Unstorable>() {
            value.row = value.row.and_then(given_row);
            value.column = value.column.filter(|&column| column < self.width());
        }
        error
    }
}
