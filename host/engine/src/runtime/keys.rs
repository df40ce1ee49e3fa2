//! Asks a sink's writer about keys.

use anyhow::{Context, Result};
use arrow_array::{ArrayRef, RecordBatch};
use millrace_model::{KeyedWriter, Placement, Writer};

pub(crate) fn keyed(writer: &mut dyn Writer) -> Result<&mut dyn KeyedWriter> {
    writer.keyed().context("the sink's writer cannot find rows by their key")
}

/// The `columns` of `rows`, which begin the key of `stored`. Their bytes are equal exactly when the
/// sink takes the values for equal.
pub(crate) async fn comparable_parts(
    writer: &mut dyn Writer,
    stored: &Placement,
    columns: &[usize],
    rows: &RecordBatch,
) -> Result<Vec<ArrayRef>> {
    let mut parts = Vec::new();
    for (part, &column) in columns.iter().enumerate() {
        let values = rows.column(column).clone();
        parts.push(match writer.keyed() {
            Some(keyed) => keyed.comparable(stored, part, values).await?,
            None => values,
        });
    }
    Ok(parts)
}
