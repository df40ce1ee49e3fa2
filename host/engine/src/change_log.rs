//! The columns that turn a table into a log of its changes, for sinks that only append.

use std::iter::repeat_n;
use std::sync::Arc;

use anyhow::Result;
use arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray, new_null_array};
use millrace_model::{
    Changes, Column, Diagnostic, LogicalType, Operation, Shard, Table, record_batch,
};

use crate::wiring::Stored;

const NAMES: [&str; 3] = ["_op", "_position", "_sequence"];

pub(crate) fn add_columns(table: &mut Table) -> Result<(), Diagnostic> {
    let types = [
        LogicalType::long_text(),
        LogicalType::long_text(),
        LogicalType::Int { bits: 64, signed: true },
    ];
    // A `truncate` row has no values.
    table.schema.columns.iter_mut().for_each(|column| column.nullable = true);
    for (name, data_type) in NAMES.into_iter().zip(types) {
        if table.schema.position(name).is_some() {
            let message = format!(
                "{} has a column `{name}`, which its change log needs for itself",
                table.id
            );
            return Err(Diagnostic::new(message).help("rename it with a transform"));
        }
        table.schema.columns.push(Column::new(name, data_type, false));
    }
    Ok(())
}

pub(crate) fn label(operation: &str, position: &str, sequence: u64, rows: usize) -> [ArrayRef; 3] {
    let text = |text| Arc::new(StringArray::from_iter_values(repeat_n(text, rows)));
    [text(operation), text(position), Arc::new(Int64Array::from_value(sequence as i64, rows))]
}

/// The row that voids all before it, or all of one shard.
pub(crate) fn truncation(
    stored: &Stored,
    shard: Option<&Shard>,
    position: &str,
    sequence: u64,
) -> Result<RecordBatch> {
    let columns = &stored.schema().columns;
    let values = columns[..columns.len() - NAMES.len()].iter().map(|column| -> ArrayRef {
        match shard.filter(|shard| column.is_named(&shard.column)) {
            Some(shard) => Arc::new(StringArray::from(vec![shard.source.as_str()])),
            None => new_null_array(&column.data_type.arrow(), 1),
        }
    });
    record_batch(&stored.arrow, values.chain(label("truncate", position, sequence, 1)).collect(), 1)
}

/// `images` are indices into the log of `changes`, whose first comes after `sequence`. Each has what it does to the target.
pub(crate) fn of_changes(
    changes: &Changes,
    images: &[(u32, Operation)],
    sequence: u64,
) -> [ArrayRef; 3] {
    let operations = images.iter().map(|(_, operation)| match operation {
        Operation::Insert => "insert",
        Operation::Delete => "delete",
        Operation::UpdateBefore => "update_before",
        Operation::UpdateAfter => "update_after",
    });
    let positions = images
        .iter()
        .map(|&(image, _)| &changes.transactions[changes.log[image as usize].1 as usize]);
    [
        Arc::new(StringArray::from_iter_values(operations)),
        Arc::new(StringArray::from_iter_values(positions)),
        Arc::new(Int64Array::from_iter_values(
            images.iter().map(|&(image, _)| (sequence + 1 + u64::from(image)) as i64),
        )),
    ]
}

/// What a change log's own columns say of a row.
pub(crate) struct Logged {
    pub(crate) sequence: i64,
    pub(crate) adds: bool,
    pub(crate) is_truncation: bool,
}

/// `None` unless `cells` are the texts of those columns.
pub(crate) fn read(cells: &[Option<Vec<u8>>]) -> Option<Logged> {
    let [Some(operation), _, Some(sequence)] = cells else { return None };
    let adds = !matches!(&operation[..], b"delete" | b"update_before");
    Some(Logged {
        sequence: str::from_utf8(sequence).ok()?.parse().ok()?,
        adds,
        is_truncation: operation == b"truncate",
    })
}
