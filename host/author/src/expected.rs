//! Compares a trial's output with a file.

use std::path::Path;

use anyhow::{Context, Result};
use encoding_rs::Encoding;
use millrace_model::{Cells, Column, LogicalType, Value};

use crate::Trial;
use crate::sample::Sheet;

const MOST_DIFFERENCES: usize = 20;

/// How the output differs from the rows in `path`, which are read as the output's types.
pub fn compare(trial: &Trial, path: &Path, encoding: &'static Encoding) -> Result<Vec<String>> {
    let (sheet, file) = (Sheet::read(path, encoding)?, path.display());
    let rows = Vec::from_iter(trial.outcomes.iter().flatten().flatten());
    let absent = sheet
        .columns
        .iter()
        .filter(|wanted| !trial.columns.iter().any(|column| column.is_named(&wanted.name)));
    let mut differences = Vec::from_iter(
        absent
            .map(|wanted| format!("the output has no column `{}`, which {file} has", wanted.name)),
    );
    if rows.len() != sheet.rows() {
        differences.push(format!(
            "the output has {} rows, and {file} has {}",
            rows.len(),
            sheet.rows()
        ));
    }
    for (index, column) in trial.columns.iter().enumerate() {
        let Some(wanted) = sheet.columns.iter().find(|wanted| column.is_named(&wanted.name)) else {
            differences
                .push(format!("the output has a column `{}`, which {file} lacks", column.name));
            continue;
        };
        let data_type = column.data_type.decoded();
        let array = sheet
            .parse(wanted, &Column::new(&column.name, data_type.clone(), true))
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
                    && json(actual).is_some_and(|parsed| Some(parsed) == json(expected.as_deref()));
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
