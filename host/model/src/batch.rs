//! The one shape in which rows travel.

use std::sync::Arc;

use anyhow::Result;
use arrow_array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow_schema::{Field, SchemaRef};

use crate::Schema;

/// Rows of one source table.
#[derive(Debug)]
pub struct Batch {
    /// The table's index among those that the source was asked for.
    pub table: usize,
    pub rows: RecordBatch,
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
