//! Gives a file's texts their types.

use std::borrow::Cow;

use arrow_array::ArrayRef;
use millrace_model::{Column, Diagnostic, LogicalType, parse_column};
use millrace_sandbox::check_column;

use super::{Sheet, SheetColumn};

const BIGINT: LogicalType = LogicalType::Int { bits: 64, signed: true };

impl Sheet {
    /// The first type that takes all its values. `007` and `+49` stay text.
    pub(super) fn infer(&self, column: &SheetColumn) -> LogicalType {
        let cells = || column.cells.iter().flatten();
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
        let candidates =
            candidates.into_iter().filter(|(_, is_possible)| *is_possible).map(|(own, _)| own);
        self.first_fit(column, candidates.chain(temporal_types()))
    }

    pub(super) fn first_fit(
        &self,
        column: &SheetColumn,
        candidates: impl Iterator<Item = LogicalType>,
    ) -> LogicalType {
        let mut candidates = candidates.filter(|_| column.cells.iter().any(Option::is_some));
        let fit = candidates.find(|own| {
            self.parse_cells(&column.cells, &Column::new("", own.clone(), true)).is_some()
        });
        fit.unwrap_or_else(LogicalType::long_text)
    }

    pub(crate) fn parse(&self, own: &SheetColumn, column: &Column) -> Result<ArrayRef, Diagnostic> {
        self.parse_cells(&own.cells, column).ok_or_else(|| {
            let row = own.cells.chunks(1).position(|cell| self.parse_cells(cell, column).is_none()).unwrap_or(0);
            let text = own.cells[row].as_deref().map_or("NULL".into(), String::from_utf8_lossy);
            Diagnostic::new(format!("row {} has `{text:.60}` in `{}`, which is no {}", row + 1, own.name, column.data_type))
                .help("dates are written as 2024-12-31, numbers without thousands marks, and bytes as 0x00FF")
        })
    }

    fn parse_cells(&self, cells: &[Option<Vec<u8>>], column: &Column) -> Option<ArrayRef> {
        let texts = Vec::from_iter(
            cells.iter().map(|cell| Some(self.standard(cell.as_ref()?, &column.data_type))),
        );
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

fn hexadecimal(text: &str) -> Option<Vec<u8>> {
    let digits = text.strip_prefix("0x")?;
    (0..digits.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(digits.get(at..at + 2)?, 16).ok())
        .collect()
}
