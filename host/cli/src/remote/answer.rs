//! A server's answer, as it is or as a table.

use std::fmt::{self, Display};

use serde::Serialize;
use serde_json::Value;
use unicode_width::UnicodeWidthStr;

use crate::logger::printable;

#[derive(Serialize)]
#[serde(transparent)]
pub(super) struct Answer {
    pub(super) value: Value,
    /// The fields that people see, with `/` before an inner one. With none, it is shown as text.
    #[serde(skip)]
    pub(super) fields: &'static [&'static str],
}

fn cell(record: &Value, field: &str) -> String {
    fn text(value: &Value) -> String {
        match value {
            Value::Null => "-".into(),
            Value::String(text) => text.clone(),
            Value::Array(items) => Vec::from_iter(items.iter().map(text)).join(", "),
            Value::Object(map) => {
                Vec::from_iter(map.iter().map(|(key, value)| format!("{key}={}", text(value))))
                    .join(" ")
            }
            other => other.to_string(),
        }
    }
    let value = record.pointer(&format!("/{field}")).unwrap_or(&Value::Null);
    match value.as_str().and_then(|text| text.parse::<jiff::Timestamp>().ok()) {
        Some(time) => format!("{time:.0}"),
        None => printable(&text(value)),
    }
}

impl Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let label = |field: &str| field.replace(['_', '/'], " ");
        let lines: Vec<Vec<String>> = match &self.value {
            Value::Null => return writeln!(f, "Done."),
            Value::String(text) => {
                return text.lines().try_for_each(|line| writeln!(f, "{}", printable(line)));
            }
            Value::Array(records) if records.is_empty() => return writeln!(f, "There are none."),
            Value::Array(records) => {
                let rows = records
                    .iter()
                    .map(|record| self.fields.iter().map(|field| cell(record, field)).collect());
                [self.fields.iter().map(|field| label(field)).collect()]
                    .into_iter()
                    .chain(rows)
                    .collect()
            }
            record => {
                let pairs = self.fields.iter().map(|field| vec![label(field), cell(record, field)]);
                pairs.filter(|pair| !["-", ""].contains(&&*pair[1])).collect()
            }
        };
        let width =
            |column: usize| lines.iter().map(|line| line[column].width()).max().unwrap_or(0);
        let widths = Vec::from_iter((0..lines.first().map_or(0, Vec::len)).map(width));
        for line in &lines {
            let padded = line
                .iter()
                .zip(&widths)
                .map(|(cell, width)| format!("{cell}{}", " ".repeat(width - cell.width() + 2)));
            writeln!(f, "{}", String::from_iter(padded).trim_end())?;
        }
        Ok(())
    }
}
