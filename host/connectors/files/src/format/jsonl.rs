//! JSON Lines: one object for each row.
//!
//! Decimals are strings, since readers would round them. So is a JSON column, whose `null` would
//! otherwise be taken for NULL.

use std::collections::BTreeMap;
use std::io::BufRead;

use anyhow::Result;
use arrow_array::RecordBatch;
use millrace_model::{Cells, LogicalType, Schema, Unstorable, Value, extremes};
use serde_json::value::RawValue;

use super::Visit;

pub(super) fn lines(schema: &Schema, rows: &RecordBatch) -> Result<Vec<u8>> {
    let (cells, mut out) = (Cells::of(rows, schema), Vec::new());
    let names = schema
        .columns
        .iter()
        .map(|column| serde_json::to_vec(&column.name))
        .collect::<Result<Vec<_>, _>>()?;
    for row in 0..rows.num_rows() {
        for (index, (name, cells)) in names.iter().zip(&cells).enumerate() {
            out.push(if index == 0 { b'{' } else { b',' });
            out.extend_from_slice(name);
            out.push(b':');
            match cells.get(row) {
                Value::Null => out.extend_from_slice(b"null"),
                Value::Int(flag) if schema.columns[index].data_type == LogicalType::Boolean => {
                    serde_json::to_writer(&mut out, &(flag != 0))?
                }
                Value::Float(float) if !float.is_finite() => {
                    return Err(Unstorable::new(
                        index,
                        row,
                        "JSON cannot store",
                        extremes::ADVICE_FOR_FLOATS,
                    )
                    .into());
                }
                number @ (Value::Int(_) | Value::UInt(_) | Value::Float(_)) => {
                    super::write_plain(&mut out, number)
                }
                Value::Text(text) => serde_json::to_writer(&mut out, text)?,
                other => {
                    out.push(b'"');
                    super::write_plain(&mut out, other);
                    out.push(b'"');
                }
            }
        }
        out.extend_from_slice(b"}\n");
    }
    Ok(out)
}

pub(super) fn names(file: impl BufRead) -> Result<Vec<String>> {
    let Some(line) = file.lines().next() else { return Ok(Vec::new()) };
    Ok(serde_json::from_str::<serde_json::Map<_, _>>(&line?)?
        .into_iter()
        .map(|(name, _)| name)
        .collect())
}

pub(super) fn scan(file: impl BufRead, schema: &Schema, visit: &mut Visit<'_>) -> Result<()> {
    for line in file.lines() {
        let line = line?;
        let fields: BTreeMap<String, &RawValue> = serde_json::from_str(&line)?;
        let cells = schema.columns.iter().map(|column| {
            let field = fields.get(&column.name).or_else(|| {
                fields.iter().find(|(name, _)| column.is_named(name)).map(|(_, value)| value)
            });
            Ok(match field.map_or("null", |field| field.get()) {
                "null" => None,
                "true" => Some("1".into()),
                "false" => Some("0".into()),
                text if text.starts_with('"') => Some(serde_json::from_str::<String>(text)?.into()),
                number => Some(number.into()),
            })
        });
        visit(cells.collect::<Result<_>>()?)?;
    }
    Ok(())
}
