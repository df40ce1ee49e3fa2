//! One JSON object a line.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use millrace_model::LogicalType;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::infer::temporal_types;
use super::{Sheet, SheetColumn};

pub(super) fn read(text: &str) -> Result<Vec<SheetColumn>> {
    let (mut names, mut rows) = (Vec::new(), Vec::new());
    for (index, line) in text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty()) {
        let context = || format!("line {} is not a JSON object", index + 1);
        // One parse keeps the keys' order, and the other the numbers' digits.
        for (name, _) in serde_json::from_str::<Map<String, Value>>(line).with_context(context)? {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        rows.push(serde_json::from_str::<BTreeMap<String, &RawValue>>(line).with_context(context)?);
    }
    let columns = names.into_iter().map(|name| {
        let values = Vec::from_iter(
            rows.iter().map(|row| row.get(&name).map(|own| own.get()).filter(|own| *own != "null")),
        );
        let has = |starts: &[char]| values.iter().flatten().any(|own| own.starts_with(starts));
        let is_nested = has(&['{', '[']);
        let unquoted = |json: &str| {
            serde_json::from_str::<String>(json)
                .ok()
                .filter(|_| !is_nested)
                .unwrap_or(json.into())
                .into_bytes()
        };
        let mut column = SheetColumn {
            name,
            data_type: is_nested.then_some(LogicalType::Json),
            cells: values.iter().map(|own| own.map(unquoted)).collect(),
        };
        if has(&['"']) && !is_nested {
            let sheet = Sheet { columns: Vec::new(), is_csv: false, has_decimal_commas: false };
            column.data_type = Some(sheet.first_fit(&column, temporal_types()));
        }
        column
    });
    Ok(columns.collect())
}
