//! Adds columns from the CSV file that the rule lists as `files: { table: PATH }`.
//!
//! The file is UTF-8, with a header. Its first column is matched exactly against the text of
//! `column`. An empty cell is NULL.

use std::collections::HashMap;

use millrace_guest::{
    Any, Batch, Column, DataType, Input, Output, Result, Rows, Transform, TransformPlan, Value,
};
use rustc_hash::FxBuildHasher;
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    column: String,
    /// The file's columns to add.
    add: Vec<Added>,
    /// Rejects a row whose value the file lacks, instead of adding NULL.
    #[serde(default)]
    required: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Added {
    name: String,
    /// As in MySQL, such as `VARCHAR(50)`.
    r#type: String,
}

pub struct Lookup {
    column: Input<Any>,
    added: Vec<(DataType, Output<Any>)>,
    /// The added cells, by key.
    table: HashMap<String, Vec<String>, FxBuildHasher>,
    required: bool,
}

impl Transform for Lookup {
    type Config = Config;

    fn plan(config: Config, plan: &mut TransformPlan) -> Result<Self> {
        let content = millrace_guest::read_file("table")?;
        let first_line = content.split(|byte| *byte == b'\n').next().unwrap_or_default();
        let delimiter = first_line.iter().find(|byte| b",;\t".contains(byte)).unwrap_or(&b',');
        let mut file =
            csv::ReaderBuilder::new().delimiter(*delimiter).from_reader(content.as_slice());
        let (header, mut positions, mut added) = (file.headers()?.clone(), Vec::new(), Vec::new());
        for Added { name, r#type } in &config.add {
            if plan.column(name).is_ok() {
                return Err(format!("the table has a column `{name}` already").into());
            }
            let data_type: DataType = r#type.parse()?;
            positions.push(
                header
                    .iter()
                    .position(|heading| heading == name)
                    .ok_or(format!("the file has no column `{name}`"))?,
            );
            added.push((data_type.clone(), plan.write(Column::new(name, data_type).nullable())?));
        }
        let mut table = HashMap::default();
        for record in file.records() {
            let record = record?;
            let line = record.position().map_or(0, csv::Position::line);
            let cells =
                positions.iter().zip(&added).map(|(&position, (data_type, _))| {
                    match &record[position] {
                        cell if cell.is_empty() || Value::parse(data_type, cell).is_some() => {
                            Ok(cell.into())
                        }
                        cell => Err(format!(
                            "line {line} of the file has `{cell}`, which is no {data_type}"
                        )),
                    }
                });
            if table.insert(record[0].into(), cells.collect::<Result<_, _>>()?).is_some() {
                return Err(
                    format!("line {line} of the file repeats the key `{}`", &record[0]).into()
                );
            }
        }
        Ok(Lookup { column: plan.read(&config.column)?, added, table, required: config.required })
    }

    fn apply(&self, batch: &Batch, rows: &mut Rows) -> Result<()> {
        for (row, key) in batch.values(self.column).enumerate() {
            let cells = key.and_then(|key| match key {
                Value::Text(text) => self.table.get(text),
                other => self.table.get(&other.to_string()),
            });
            if let (Some(key), None, true) = (key, cells, self.required) {
                rows.reject(row, format!("the file has no `{key}`"));
            }
            for (index, (data_type, output)) in self.added.iter().enumerate() {
                let cell = cells.map(|cells| &cells[index]).filter(|cell| !cell.is_empty());
                rows.push(*output, cell.and_then(|cell| Value::parse(data_type, cell)));
            }
        }
        Ok(())
    }
}

millrace_guest::export_transform!(Lookup);
