//! Writes YAML in block style.

use serde_json::Value;

pub(crate) fn one_or_list(mut texts: Vec<String>) -> Value {
    if texts.len() == 1 { texts.remove(0).into() } else { texts.into() }
}

/// Sections that are empty are left out.
pub(crate) fn write(file: &Value) -> String {
    let is_empty = |value: &Value| {
        value.as_array().is_some_and(Vec::is_empty)
            || value.as_object().is_some_and(|own| own.is_empty())
    };
    let sections = file.as_object().into_iter().flatten().filter(|(_, value)| !is_empty(value));
    Vec::from_iter(sections.map(|(key, value)| entry(key, value).join("\n") + "\n")).join("\n")
}

fn entry(key: &str, value: &Value) -> Vec<String> {
    match value {
        Value::String(text) => vec![format!("{key}: {}", scalar(text))],
        _ => [format!("{key}:")]
            .into_iter()
            .chain(lines(value).into_iter().map(|line| format!("  {line}")))
            .collect(),
    }
}

fn lines(value: &Value) -> Vec<String> {
    match value {
        Value::Object(keys) => keys.iter().flat_map(|(key, value)| entry(key, value)).collect(),
        Value::Array(items) => items
            .iter()
            .flat_map(|item| lines(item).into_iter().enumerate())
            .map(|(index, line)| format!("{} {line}", if index == 0 { '-' } else { ' ' }))
            .collect(),
        _ => vec![scalar(value.as_str().unwrap_or_default())],
    }
}

fn scalar(text: &str) -> String {
    let is_plain = text.starts_with(|own: char| own.is_ascii_alphanumeric() || own == '/')
        && text.chars().all(|own| own.is_ascii_alphanumeric() || "_-./".contains(own));
    match text {
        _ if is_plain && !text.eq_ignore_ascii_case("null") => text.into(),
        _ if text.contains(char::is_control) || text.contains('\'') && !text.contains('\\') => {
            Value::from(text).to_string()
        }
        _ => format!("'{}'", text.replace('\'', "''")),
    }
}
