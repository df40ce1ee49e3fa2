//! One JSON object a line.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use millrace_model::LogicalType;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::SheetColumn;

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
            rows.iter()
                .map(|row| row.get(&name).map(|raw| raw.get()).filter(|text| *text != "null")),
        );
        let is_nested = values.iter().flatten().any(|value| value.starts_with(['{', '[']));
        let unquoted = |json: &str| {
            serde_json::from_str::<String>(json)
                .ok()
                .filter(|_| !is_nested)
                .unwrap_or(json.into())
                .into_bytes()
        };
        SheetColumn {
            name,
            data_type: is_nested.then_some(LogicalType::Json),
            is_quoted: values.iter().flatten().all(|value| value.starts_with('"')),
            cells: values.iter().map(|value| value.map(unquoted)).collect(),
        }
    });
    Ok(columns.collect())
}
