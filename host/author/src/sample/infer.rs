//! Gives a file's texts their types.

use std::borrow::Cow;

use arrow_array::ArrayRef;
use millrace_model::{Column, Diagnostic, LogicalType, parse_column};
use millrace_sandbox::check_column;

use super::{Sheet, SheetColumn};

const BIGINT: LogicalType = LogicalType::Int { bits: 64, signed: true };

impl Sheet {
    /// The first type that takes all its values. `007` and `+49` stay text.
    pub(super) fn infer(&self, column: &SheetColumn) -> Result<LogicalType, Diagnostic> {
        let cells = || {
            column
                .cells
                .iter()
                .flatten()
                .map(|cell| cell.trim_ascii())
                .filter(|cell| !cell.is_empty())
        };
        let is_flag = cells()
            .all(|cell| cell.eq_ignore_ascii_case(b"true") || cell.eq_ignore_ascii_case(b"false"));
        let is_number =
            !cells().any(|cell| matches!(cell[..], [b'+', ..] | [b'0', b'0'..=b'9', ..]));
        let is_float = cells().any(|cell| cell.contains(&b'e') || cell.contains(&b'E'))
            && cells().all(|cell| cell.last().is_some_and(u8::is_ascii_digit));
        let places = cells()
            .filter_map(|cell| cell.iter().rev().position(|byte| b".,".contains(byte)))
            .max()
            .unwrap_or(0)
            .min(30) as u8;
        let decimal = |precision| LogicalType::Decimal { precision, scale: places };
        let candidates = [
            (LogicalType::Boolean, is_flag),
            (BIGINT, is_number),
            (decimal(18.max(places)), is_number),
            (decimal(65), is_number),
            (LogicalType::Double, is_number && is_float),
        ];
        let possible =
            candidates.into_iter().filter(|(_, is_possible)| *is_possible && !column.is_quoted);
        let mut candidates = possible.map(|(data_type, _)| data_type).chain(temporal_types());
        match candidates.find(|data_type| self.fits(&column.cells, data_type)) {
            Some(data_type) if cells().next().is_some() => Ok(data_type),
            _ => self
                .check_text(column, is_number && !column.is_quoted)
                .map(|()| LogicalType::long_text()),
        }
    }

    pub(super) fn fits(&self, cells: &[Option<Vec<u8>>], data_type: &LogicalType) -> bool {
        self.parse_cells(cells, &Column::new("", data_type.clone(), true)).is_some()
    }

    pub(crate) fn parse(
        &self,
        given: &SheetColumn,
        column: &Column,
    ) -> Result<ArrayRef, Diagnostic> {
        self.parse_cells(&given.cells, column).ok_or_else(|| {
            let row = given.cells.chunks(1).position(|cell| self.parse_cells(cell, column).is_none()).unwrap_or(0);
            let text = given.cells[row].as_deref().map_or("NULL".into(), String::from_utf8_lossy);
            Diagnostic::new(format!("row {} has `{text:.60}` in `{}`, which is no {}", row + 1, given.name, column.data_type))
                .help("dates are written as 2024-12-31, numbers without thousands marks, and bytes as 0x00FF")
        })
    }

    fn parse_cells(&self, cells: &[Option<Vec<u8>>], column: &Column) -> Option<ArrayRef> {
        let texts = Vec::from_iter(cells.iter().map(|cell| {
            let cell = without_padding(cell.as_ref()?, &column.data_type)?;
            Some(self.standard(cell, &column.data_type))
        }));
        let array =
            parse_column(&column.data_type, &Vec::from_iter(texts.iter().map(Option::as_deref)))?;
        check_column(&array, column).ok().map(|()| array)
    }

    /// A cell as MySQL would write it.
    fn standard<'a>(&self, cell: &'a [u8], data_type: &LogicalType) -> Cow<'a, [u8]> {
        use LogicalType::*;
        let Ok(text) = str::from_utf8(cell) else { return cell.into() };
        let changed = match data_type {
            Boolean | Int { .. } if text.eq_ignore_ascii_case("true") => "1".into(),
            Boolean | Int { .. } if text.eq_ignore_ascii_case("false") => "0".into(),
            Decimal { .. } | Float | Double if self.has_decimal_commas => text.replace(',', "."),
            DateTime { .. } | Timestamp { .. } | Time { .. } => {
                let text = text
                    .strip_suffix('Z')
                    .filter(|_| matches!(data_type, Timestamp { .. }))
                    .unwrap_or(text);
                text.replace('T', " ") + if text.matches(':').count() == 1 { ":00" } else { "" }
            }
            Binary { .. } | Geometry { .. } | Vector { .. } => {
                return hexadecimal(text).map_or(cell.into(), Cow::Owned);
            }
            _ => return cell.into(),
        };
        changed.into_bytes().into()
    }
}

pub(super) fn temporal_types() -> impl Iterator<Item = LogicalType> {
    [
        LogicalType::Date,
        LogicalType::DateTime { precision: 6 },
        LogicalType::Timestamp { precision: 6 },
    ]
    .into_iter()
}

/// Spaces round a number or a date mean nothing, and spaces alone are NULL there.
fn without_padding<'a>(cell: &'a [u8], data_type: &LogicalType) -> Option<&'a [u8]> {
    use LogicalType::*;
    match data_type {
        Text { .. }
        | Enum { .. }
        | Set { .. }
        | Json
        | Binary { .. }
        | Geometry { .. }
        | Vector { .. } => Some(cell),
        _ => Some(cell.trim_ascii()).filter(|trimmed| !trimmed.is_empty()),
    }
}

fn hexadecimal(text: &str) -> Option<Vec<u8>> {
    let digits = text.strip_prefix("0x")?;
    (0..digits.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(digits.get(at..at + 2)?, 16).ok())
        .collect()
}
