//! Rows as the model holds them.

use std::collections::BTreeMap;
use std::iter::zip;

use anyhow::{Context, Result};
use arrow_array::RecordBatch;
use millrace_model::{Cells, Schema, TableId, arrow_schema, parse_column, record_batch};

/// Values by column name. A NULL is left out.
pub(crate) type Row = BTreeMap<String, String>;

/// The tables that have rows, each with its rows in order.
pub(crate) type Contents = BTreeMap<TableId, Vec<Row>>;

pub(crate) fn to_batch(schema: &Schema, rows: &[Row]) -> Result<RecordBatch> {
    let columns = schema.columns.iter().map(|column| {
        let texts =
            Vec::from_iter(rows.iter().map(|row| row.get(&column.name).map(String::as_bytes)));
        parse_column(&column.data_type, &texts).context("a value is not of its column's type")
    });
    record_batch(&arrow_schema(schema), columns.collect::<Result<_>>()?, rows.len())
}

pub(crate) fn from_batch(schema: &Schema, batch: &RecordBatch) -> Vec<Row> {
    let cells = Cells::of(batch, schema);
    let row = |index| {
        let values = zip(&schema.columns, &cells);
        values
            .filter_map(|(column, cells)| {
                Some((column.name.clone(), String::from_utf8(cells.get(index).cell()?).ok()?))
            })
            .collect()
    };
    (0..batch.num_rows()).map(row).collect()
}

pub(crate) fn cells_of(schema: &Schema, row: &Row) -> Vec<Option<Vec<u8>>> {
    schema.columns.iter().map(|column| row.get(&column.name).cloned().map(Vec::from)).collect()
}

/// Whether the rows have the same key; without a key, whether they are equal.
pub(crate) fn is_same(key: &[String], a: &Row, b: &Row) -> bool {
    if key.is_empty() { a == b } else { key.iter().all(|column| a.get(column) == b.get(column)) }
}

pub(crate) fn upsert(rows: &mut Vec<Row>, key: &[String], row: Row) {
    if !key.is_empty() {
        delete(rows, key, &row);
    }
    rows.push(row);
}

/// Says whether the row was there.
pub(crate) fn delete(rows: &mut Vec<Row>, key: &[String], row: &Row) -> bool {
    rows.iter().position(|other| is_same(key, row, other)).map(|index| rows.remove(index)).is_some()
}

pub(crate) fn sorted(mut contents: Contents) -> Contents {
    contents.retain(|_, rows| !rows.is_empty());
    contents.values_mut().for_each(|rows| rows.sort());
    contents
}
