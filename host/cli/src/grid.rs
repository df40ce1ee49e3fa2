//! Rows as aligned text, and as JSON.

use std::fmt;

use millrace_model::{Column, LogicalType};
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use crate::logger::printable;

const MOST_CHARS: usize = 40;

#[derive(Serialize)]
pub(crate) struct Heading {
    name: String,
    r#type: String,
}

/// Text keeps every digit. Bytes are in hexadecimal, after `0x`.
pub(crate) type Row = Vec<Option<String>>;

pub(crate) fn headings(columns: &[Column]) -> Vec<Heading> {
    columns
        .iter()
        .map(|column| Heading { name: column.name.clone(), r#type: column.data_type.to_string() })
        .collect()
}

pub(crate) fn row(cells: Vec<Option<Vec<u8>>>, columns: &[Column]) -> Row {
    use LogicalType::*;
    let texts = cells.into_iter().zip(columns).map(|(cell, column)| {
        let cell = cell?;
        let text = String::from_utf8_lossy(&cell);
        Some(match column.data_type {
            Binary { .. } | Geometry { .. } | Vector { .. } => {
                format!("0x{}", String::from_iter(cell.iter().map(|byte| format!("{byte:02X}"))))
            }
            Float => text.parse::<f32>().map_or(text.into(), |number| format!("{number:?}")),
            Double => text.parse::<f64>().map_or(text.into(), |number| format!("{number:?}")),
            _ => text.into(),
        })
    });
    texts.collect()
}

/// The names and the types, and then each row.
pub(crate) fn lines<'a>(
    headings: &[Heading],
    rows: impl Iterator<Item = Option<&'a Row>>,
) -> Vec<String> {
    let heads = [
        headings.iter().map(|heading| short(&heading.name)).collect(),
        headings.iter().map(|heading| heading.r#type.clone()).collect(),
    ];
    let rows = rows.map(|row| {
        row.into_iter().flatten().map(|cell| cell.as_deref().map_or("NULL".into(), short)).collect()
    });
    let cells: Vec<Vec<String>> = heads.into_iter().chain(rows).collect();
    let widths = Vec::from_iter((0..headings.len()).map(|column| {
        cells.iter().filter_map(|row| row.get(column)).map(|cell| cell.width()).max().unwrap_or(0)
    }));
    let line = |row: &Vec<String>| {
        let padded = widths.iter().enumerate().map(|(column, width)| {
            let cell = row.get(column).map_or("", String::as_str);
            format!("{cell}{}", " ".repeat(width - cell.width()))
        });
        Vec::from_iter(padded).join("  ")
    };
    cells.iter().map(line).collect()
}

pub(crate) fn write(
    f: &mut fmt::Formatter<'_>,
    lines: impl IntoIterator<Item = String>,
) -> fmt::Result {
    lines.into_iter().try_for_each(|line| writeln!(f, "  {}", line.trim_end()))
}

fn short(text: &str) -> String {
    let cut = text.char_indices().nth(MOST_CHARS).map(|(end, _)| format!("{}...", &text[..end]));
    printable(cut.as_deref().unwrap_or(text))
}
