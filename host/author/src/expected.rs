//! Compares a trial's output with a file.

use std::path::Path;

use anyhow::{Context, Result};
use millrace_model::{Cells, Column, LogicalType, Value};

use crate::Trial;
use crate::sample::Sheet;

const MOST_DIFFERENCES: usize = 20;

/// How the output differs from the rows in `path`, which are read as the output's types.
pub fn compare(trial: &Trial, path: &Path) -> Result<Vec<String>> {
    let (sheet, file) = (Sheet::read(path)?, path.display());
    let rows = Vec::from_iter(trial.outcomes.iter().flatten().flatten());
    let absent = sheet
        .columns
        .iter()
        .filter(|own| !trial.columns.iter().any(|column| column.is_named(&own.name)));
    let mut differences = Vec::from_iter(
        absent.map(|own| format!("the output has no column `{}`, which {file} has", own.name)),
    );
    if rows.len() != sheet.rows() {
        differences.push(format!(
            "the output has {} rows, and {file} has {}",
            rows.len(),
            sheet.rows()
        ));
    }
    for (index, column) in trial.columns.iter().enumerate() {
        let Some(own) = sheet.columns.iter().find(|own| column.is_named(&own.name)) else {
            differences
                .push(format!("the output has a column `{}`, which {file} lacks", column.name));
            continue;
        };
        let data_type = column.data_type.decoded();
        let array = sheet
            .parse(own, &Column::new(&column.name, data_type.clone(), true))
            .with_context(|| format!("cannot read {file}"))?;
        let expected = Cells::new(&array, &data_type).texts(array.len());
        for (row, (actual, expected)) in
            rows.iter().map(|row| row[index].as_deref()).zip(expected).enumerate()
        {
            let json =
                |text: Option<&[u8]>| serde_json::from_slice::<serde_json::Value>(text?).ok();
            let is_same = actual == expected.as_deref()
                || sheet.is_csv && expected.is_none() && actual == Some(b"")
                || data_type == LogicalType::Json
                    && json(actual).is_some_and(|own| Some(own) == json(expected.as_deref()));
            if !is_same {
                let (actual, expected) = (shown(actual), shown(expected.as_deref()));
                differences.push(format!(
                    "output row {} has {actual} in `{}`, and {file} has {expected}",
                    row + 1,
                    column.name
                ));
            }
        }
    }
    differences.truncate(MOST_DIFFERENCES);
    Ok(differences)
}

fn shown(text: Option<&[u8]>) -> Value<'_> {
    text.map_or(Value::Null, |text| str::from_utf8(text).map_or(Value::Bytes(text), Value::Text))
}
