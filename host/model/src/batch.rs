//! The one shape in which rows travel.

use std::sync::Arc;

use anyhow::Result;
use arrow_array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow_schema::{Field, SchemaRef};

use crate::{Ddl, Position, Schema};

/// Rows of one source table.
#[derive(Debug)]
pub struct Batch {
    /// The table's index among those that the source was asked for.
    pub table: usize,
    pub rows: RecordBatch,
}

/// What one row image of the log means. An update is two images, one after the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Insert,
    Delete,
    UpdateBefore,
    UpdateAfter,
}

impl Operation {
    /// Whether the table has this row afterwards, rather than before.
    pub fn adds(self) -> bool {
        matches!(self, Operation::Insert | Operation::UpdateAfter)
    }
}

/// A stretch of the log.
#[derive(Default)]
pub struct Changes {
    /// Row images by table, each with its index into `log`.
    pub batches: Vec<(Batch, Vec<u32>)>,
    /// Every image's operation in log order, with its index into `transactions`.
    pub log: Vec<(Operation, u32)>,
    /// When each image was logged, in seconds since 1970.
    pub times: Vec<u32>,
    /// Where each transaction starts, as file and offset.
    pub transactions: Vec<String>,
    /// `None` if the stretch ends inside a transaction.
    pub end: Option<Position>,
    /// The statement that follows `end`.
    pub ddl: Option<Ddl>,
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
