//! The shapes in which rows travel: out of a snapshot, out of the log, and into a sink.

use std::sync::Arc;

use anyhow::Result;
use arrow_array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow_schema::{Field, SchemaRef};

use crate::{Ddl, Position, Schema, TableId};

/// Rows of one source table.
#[derive(Debug)]
pub struct Batch {
    /// The table's index among those that the source was asked for.
    pub table: usize,
    pub rows: RecordBatch,
}

/// What a row of a change batch does. An update is two rows, one after the other. A change log
/// gets only the second if nothing is known of the first but a key that has stayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// A row that a backfill has read.
    Snapshot,
    Insert,
    Delete,
    UpdateBefore,
    UpdateAfter,
    /// Voids all rows before it. Its values are NULL, except that a shard column may name the one
    /// shard that is meant.
    Truncate,
}

impl Operation {
    pub const ALL: [Operation; 6] = [
        Operation::Snapshot,
        Operation::Insert,
        Operation::Delete,
        Operation::UpdateBefore,
        Operation::UpdateAfter,
        Operation::Truncate,
    ];

    /// Whether the table has this row afterwards.
    pub fn adds(self) -> bool {
        matches!(self, Operation::Snapshot | Operation::Insert | Operation::UpdateAfter)
    }
}

/// What one row of a [`ChangeBatch`] does, and where that stands in the log.
#[derive(Clone, Copy, Debug)]
pub struct Change<'a> {
    pub operation: Operation,
    /// Where its transaction starts, or the position of its backfill. Empty in a `snapshot` job.
    pub position: &'a str,
    /// Rises in log order. The halves of an update have consecutive numbers.
    pub sequence: u64,
    /// When its transaction committed, in microseconds since 1970. `None` unless it is from the log.
    pub time: Option<i64>,
}

impl Change<'_> {
    /// For rows that have no place in a change log.
    pub const UNLOGGED: Change<'static> =
        Change { operation: Operation::Snapshot, position: "", sequence: 0, time: None };
}

/// Rows for one target, in log order, each with its [`Change`].
#[derive(Clone)]
pub struct ChangeBatch<'a> {
    pub rows: RecordBatch,
    /// Refused rows become dead letters, so the others should be written.
    pub skips_refused: bool,
    changes: RowChanges<'a>,
}

#[derive(Clone, Copy)]
enum RowChanges<'a> {
    Same(Change<'a>),
    Each(&'a [Change<'a>]),
}

impl<'a> ChangeBatch<'a> {
    /// `changes` has one item for each row.
    pub fn new(rows: RecordBatch, changes: &'a [Change<'a>]) -> Self {
        ChangeBatch { rows, skips_refused: false, changes: RowChanges::Each(changes) }
    }

    pub fn uniform(rows: RecordBatch, change: Change<'a>) -> Self {
        ChangeBatch { rows, skips_refused: false, changes: RowChanges::Same(change) }
    }

    pub fn change(&self, row: usize) -> Change<'a> {
        match self.changes {
            RowChanges::Same(change) => change,
            RowChanges::Each(changes) => changes[row],
        }
    }

    pub fn changes(&self) -> impl Iterator<Item = Change<'a>> {
        (0..self.rows.num_rows()).map(|row| self.change(row))
    }

    /// The first row from `row` on before which the batch can be cut without parting an update's halves.
    pub fn next_boundary(&self, row: usize) -> usize {
        let is_within_update = |row: &usize| {
            let (previous, next) = (self.change(row - 1), self.change(*row));
            match (previous.operation, next.operation) {
                (Operation::UpdateBefore, Operation::UpdateAfter) => true,
                (Operation::UpdateBefore | Operation::UpdateAfter, operation) => {
                    operation == previous.operation && next.sequence == previous.sequence
                }
                _ => false,
            }
        };
        let count = self.rows.num_rows();
        (row.max(1)..count).find(|row| !is_within_update(row)).unwrap_or(count)
    }

    pub fn slice(&self, start: usize, count: usize) -> Self {
        let changes = match self.changes {
            RowChanges::Each(changes) => RowChanges::Each(&changes[start..start + count]),
            same => same,
        };
        ChangeBatch { rows: self.rows.slice(start, count), changes, ..*self }
    }
}

/// A part of the source's log, with the row images of all subscribed tables.
#[derive(Default)]
pub struct LogBatch {
    pub tables: Vec<TableImages>,
    /// Every row image, in log order.
    pub images: Vec<Image>,
    pub transactions: Vec<Transaction>,
    /// `None` if the batch ends inside a transaction.
    pub end: Option<Position>,
    /// The statement that follows `end`.
    pub ddl: Option<Ddl>,
    pub gaps: Vec<Gap>,
    /// Tables without a subscription that have had rows. A reader names each of them once.
    pub strangers: Vec<TableId>,
}

/// One that has rows in a [`LogBatch`]. It may go on in the next batch.
pub struct Transaction {
    /// The text of the position at which it starts.
    pub start: String,
    /// In microseconds since 1970. Some sources give only whole seconds.
    pub commit_time: i64,
}

/// Changes to a subscribed table that the log does not spell out.
pub struct Gap {
    /// The index of the table's subscription.
    pub table: usize,
    pub cause: GapCause,
    /// Where its transaction starts.
    pub position: String,
}

#[derive(Clone, PartialEq)]
pub enum GapCause {
    /// A write is logged as a statement. The text completes "it may reach the table ...".
    Statement(String),
    /// The table may have changed without rows in the log. The text completes "the table ...".
    Unlogged(&'static str),
    /// The table's rows do not fit the subscription's schema, and the batch has none of them.
    OtherSchema,
}

/// A row as it was before a change, or as it is after one.
#[derive(Clone, Copy)]
pub struct Image {
    pub operation: Operation,
    /// An index into [`LogBatch::transactions`].
    pub transaction: u32,
    /// When it was logged, in seconds since 1970.
    pub time: u32,
    /// The source has taken the actions of foreign keys for this change, and has not logged them.
    pub cascades: bool,
}

/// One table's rows in a [`LogBatch`].
#[derive(Clone)]
pub struct TableImages {
    /// The index of the table's subscription.
    pub table: usize,
    pub rows: RecordBatch,
    /// For each row, its index into [`LogBatch::images`].
    pub images: Vec<u32>,
    /// The rows and columns whose values the log lacks, in order. `rows` has NULL there. A column
    /// that the image after an update lacks is unchanged.
    pub missing: Vec<(usize, usize)>,
}

impl LogBatch {
    /// Where the transaction of the image with this index starts.
    pub fn position_of(&self, image: u32) -> &str {
        &self.transaction_of(image).start
    }

    pub fn transaction_of(&self, image: u32) -> &Transaction {
        &self.transactions[self.images[image as usize].transaction as usize]
    }

    pub fn operation_of(&self, image: u32) -> Operation {
        self.images[image as usize].operation
    }
}

/// Every field is nullable here; [`Schema`] is what says where NULL may stand.
pub fn arrow_schema(schema: &Schema) -> SchemaRef {
    let fields = schema.columns.iter().map(|c| Field::new(&c.name, c.data_type.arrow(), true));
    Arc::new(arrow_schema::Schema::new(fields.collect::<Vec<_>>()))
}

pub fn record_batch(
    schema: &SchemaRef,
    columns: Vec<ArrayRef>,
    rows: usize,
) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns, &options)?)
}
