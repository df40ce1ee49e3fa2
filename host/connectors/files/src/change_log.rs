//! The columns with which a file records each row's change.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::Result;
use arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use millrace_model::{
    ChangeBatch, Column, Diagnostic, LogicalType, Operation, ScannedRow, Schema, Table,
    arrow_schema, record_batch,
};

pub(crate) const COLUMNS: [&str; 4] = ["_op", "_position", "_sequence", "_commit_time"];

pub(crate) fn name_of(operation: Operation) -> &'static str {
    match operation {
        Operation::Snapshot => "snapshot",
        Operation::Insert => "insert",
        Operation::Delete => "delete",
        Operation::UpdateBefore => "update_before",
        Operation::UpdateAfter => "update_after",
        Operation::Truncate => "truncate",
    }
}

pub(crate) fn check_names(table: &Table) -> Result<(), Diagnostic> {
    let Some(name) = COLUMNS.iter().find(|name| table.schema.position(name).is_some()) else {
        return Ok(());
    };
    let message =
        format!("{} has a column `{name}`, which its change log needs for itself", table.id);
    Err(Diagnostic::new(message).help("rename it with a transform"))
}

/// The columns of a table's files.
pub(crate) fn file_schema(table: &Schema, is_change_log: bool) -> Cow<'_, Schema> {
    let mut schema = Cow::Borrowed(table);
    if is_change_log {
        let number = LogicalType::Int { bits: 64, signed: true };
        let (text, time) = (LogicalType::long_text(), LogicalType::Timestamp { precision: 6 });
        let types = [(text.clone(), false), (text, false), (number, false), (time, true)];
        let columns = COLUMNS.into_iter().zip(types);
        schema
            .to_mut()
            .columns
            .extend(columns.map(|(name, (kind, nullable))| Column::new(name, kind, nullable)));
    }
    schema
}

/// The batch in the columns of `file_schema`, which is that of a change log.
pub(crate) fn file_rows(batch: &ChangeBatch, file_schema: &Schema) -> Result<RecordBatch> {
    let operations = batch.changes().map(|change| name_of(change.operation));
    let positions = batch.changes().map(|change| change.position);
    let sequences = batch.changes().map(|change| change.sequence as i64);
    let labels: [ArrayRef; 4] = [
        Arc::new(StringArray::from_iter_values(operations)),
        Arc::new(StringArray::from_iter_values(positions)),
        Arc::new(Int64Array::from_iter_values(sequences)),
        Arc::new(Int64Array::from_iter(batch.changes().map(|change| change.time))),
    ];
    let columns = [batch.rows.columns(), &labels].concat();
    record_batch(&arrow_schema(file_schema), columns, batch.rows.num_rows())
}

/// `cells` are in the columns of a change log's file. A `snapshot` job's file beside those has no change.
pub(crate) fn scanned_row(mut cells: Vec<Option<Vec<u8>>>) -> ScannedRow {
    let labels = cells.split_off(cells.len() - COLUMNS.len());
    let change = || {
        let [Some(name), _, Some(sequence), _] = &labels[..] else { return None };
        let operation = Operation::ALL.into_iter().find(|known| name_of(*known).as_bytes() == name);
        Some((operation?, str::from_utf8(sequence).ok()?.parse().ok()?))
    };
    ScannedRow { change: change(), cells }
}
