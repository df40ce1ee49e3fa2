//! Makes one row of each element of the JSON array in `column`. The element takes the array's
//! place, and its index, counted from 0, joins the key as `<column>_index`.
//!
//! NULL, JSON's `null` and `[]` give no rows. Any other value that is no array is rejected.

use millrace_guest::{
    Batch, Column, DataType, Input, Output, Result, Rows, Text, Transform, TransformPlan,
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::value::RawValue;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    column: String,
}

pub struct ExplodeJson {
    array: Input<Text>,
    element: Output<Text>,
    index: Output<i32>,
}

impl Transform for ExplodeJson {
    type Config = Config;

    fn plan(config: Config, plan: &mut TransformPlan) -> Result<Self> {
        let column = plan.column(&config.column)?.clone();
        let index_name = format!("{}_index", column.name);
        if plan.column(&index_name).is_ok() {
            return Err(format!("the table has a column `{index_name}` already").into());
        }
        plan.change_row_count();
        if !plan.key().is_empty() {
            plan.key().push(index_name.clone());
        }
        Ok(ExplodeJson {
            array: plan.read(&column.name)?,
            element: plan.write(Column { data_type: DataType::Json, nullable: false, ..column })?,
            index: plan.write(Column::new(index_name, DataType::INT))?,
        })
    }

    fn apply(&self, batch: &Batch, rows: &mut Rows) -> Result<()> {
        for (row, json) in batch.values(self.array).enumerate() {
            // Raw values keep each number's digits as they are.
            let Ok(elements) =
                serde_json::from_str::<Option<Vec<&RawValue>>>(json.unwrap_or("null"))
            else {
                rows.reject(row, "the value is not a JSON array");
                continue;
            };
            for (index, element) in (0..).zip(elements.unwrap_or_default()) {
                rows.add_row(row);
                rows.push(self.element, Some(element.get()));
                rows.push(self.index, Some(index));
            }
        }
        Ok(())
    }
}

millrace_guest::export_transform!(ExplodeJson);
