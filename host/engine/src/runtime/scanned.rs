//! Turns the texts that a scan gives back into values.

use anyhow::{Context, Result};
use arrow_array::RecordBatch;
use millrace_model::{
    Cells, LogicalType, Schema, arrow_schema, normal_json, parse_column, parse_stored, record_batch,
};

use crate::runtime::spill::Cell;

/// A sink may spell a value in its own way, or in a wider type that the column once had.
/// One that is no value of the type stays as it is.
pub(crate) fn respell(cell: &mut Cell, data_type: &LogicalType) {
    use LogicalType::*;
    let parse = |data_type: &LogicalType, text: &Cell| {
        let array = parse_column(data_type, &[text.as_deref()])?;
        Cells::new(&array, data_type).get(0).cell()
    };
    let respelt = match data_type {
        Boolean | Int { .. } => cell.as_deref().and_then(whole_number),
        Date => parse(&DateTime { precision: 0 }, cell)
            .and_then(|text| Some(text.strip_suffix(b" 00:00:00")?.to_vec())),
        Float | Double | Decimal { .. } | DateTime { .. } | Timestamp { .. } | Time { .. } => {
            parse(data_type, cell)
        }
        _ => None,
    };
    *cell = respelt.or(cell.take());
}

pub(crate) fn respell_row(cells: &mut [Cell], schema: &Schema) {
    cells
        .iter_mut()
        .zip(&schema.columns)
        .for_each(|(cell, column)| respell(cell, &column.data_type));
}

/// The digits of a decimal or a float that has no fraction.
fn whole_number(text: &[u8]) -> Option<Vec<u8>> {
    let text = str::from_utf8(text).ok()?;
    if text.contains('e') {
        let float = text.parse::<f64>().ok().filter(|float| float.fract() == 0.0)?;
        return Some((float as i128).to_string().into());
    }
    let (whole, fraction) = text.split_once('.')?;
    fraction.bytes().all(|digit| digit == b'0').then(|| whole.into())
}

/// Each row has the texts of the schema's columns.
pub(crate) fn to_batch(schema: &Schema, rows: &[&[Cell]]) -> Result<RecordBatch> {
    let columns = schema.columns.iter().enumerate().map(|(index, column)| {
        let texts = Vec::from_iter(rows.iter().map(|row| row[index].as_deref()));
        parse_stored(&column.data_type, &texts).with_context(|| {
            format!("`{}` has a value that is no {}", column.name, column.data_type)
        })
    });
    record_batch(&arrow_schema(schema), columns.collect::<Result<_>>()?, rows.len())
}

/// Whether a sink that has been given `expected` may give it back as `actual`.
pub(crate) fn is_same_value(expected: &Cell, actual: &Cell, data_type: &LogicalType) -> bool {
    let mut actual = actual.clone();
    respell(&mut actual, data_type);
    // A column that stores parsed JSON prints it in its own way.
    let normal = |cell: &Cell| normal_json(cell.as_ref()?);
    *expected == actual
        || *data_type == LogicalType::Json
            && normal(expected).is_some_and(|json| Some(json) == normal(&actual))
}
