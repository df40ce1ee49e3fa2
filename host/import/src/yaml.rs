//! Writes the pipeline file.

use millrace_model::Diagnostic;
use serde_json::{Value, json};

pub(crate) fn one_or_list(mut texts: Vec<String>) -> Value {
    if texts.len() == 1 { texts.remove(0).into() } else { texts.into() }
}

/// The text of a pipeline file, with a blank line between its sections. Empty ones are left out.
pub fn pipeline_text(file: &Value) -> Result<String, Diagnostic> {
    let is_empty = |value: &Value| {
        value.as_array().is_some_and(Vec::is_empty)
            || value.as_object().is_some_and(|fields| fields.is_empty())
    };
    let sections = file.as_object().into_iter().flatten().filter(|(_, value)| !is_empty(value));
    let sections = sections.map(|(key, value)| serde_saphyr::to_string(&json!({ key: value })));
    Ok(sections
        .collect::<Result<Vec<_>, _>>()
        .map_err(|error| Diagnostic::new(error.to_string()))?
        .join("\n"))
}
