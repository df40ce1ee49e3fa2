//! Finds the cell that keeps a column of numbers or dates from being one.

use millrace_model::{Diagnostic, LogicalType};

use super::infer::temporal_types;
use super::{Sheet, SheetColumn};

const MONTHS: [&str; 12] =
    ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];

impl Sheet {
    /// Refuses to take a column for text if most of its values look like numbers or dates.
    pub(super) fn check_text(
        &self,
        column: &SheetColumn,
        may_be_numbers: bool,
    ) -> Result<(), Diagnostic> {
        let texts =
            column.cells.iter().map(|cell| str::from_utf8(cell.as_ref()?).ok().map(str::trim));
        let texts = Vec::from_iter(
            texts
                .enumerate()
                .filter_map(|(row, text)| Some((row, text.filter(|text| !text.is_empty())?))),
        );
        let is_most = |test: fn(&str) -> bool| {
            2 * texts.iter().filter(|(_, text)| test(text)).count() > texts.len()
        };
        let (kind, spelling, types): (_, _, Vec<_>) = if is_most(looks_like_date) {
            ("dates", "as 2024-12-31 or 2024-12-31 23:59:59", temporal_types().collect())
        } else if may_be_numbers && is_most(looks_like_number) {
            (
                "numbers",
                if self.has_decimal_commas { "as 1234,5" } else { "as 1234.5" },
                vec![LogicalType::Double],
            )
        } else {
            return Ok(());
        };
        let is_misfit = |(row, text): &&(usize, &str)| {
            text.parse::<f64>().is_ok_and(|number| !number.is_finite())
                || !types.iter().any(|data_type| self.fits(&column.cells[*row..=*row], data_type))
        };
        let Some((row, text)) = texts.iter().find(is_misfit) else { return Ok(()) };
        let name = &column.name;
        Err(Diagnostic::new(format!(
            "row {} has `{text:.60}` in `{name}`, which seems to be a column of {kind}",
            row + 1
        ))
        .help(format!("write it {spelling}, or leave it empty for NULL; if the column is text, add `--type '{name}=TEXT'`")))
    }
}

/// Also with thousands marks, a decimal comma, a currency or a percent sign.
fn looks_like_number(text: &str) -> bool {
    let bare = text.trim_matches(|character| "-−$€£¥% \u{A0}".contains(character));
    let groups = Vec::from_iter(bare.split(['.', ',', '\'', ' ', '\u{A0}', '\u{202F}']));
    let is_digits =
        |group: &&str| !group.is_empty() && group.bytes().all(|byte| byte.is_ascii_digit());
    let has_decimals =
        bare.trim_end_matches(|character: char| character.is_ascii_digit()).ends_with(['.', ',']);
    let is_grouped = match &groups[..] {
        [first, thousands @ .., last] => {
            (first.len() <= 3 || thousands.is_empty() && has_decimals)
                && thousands.iter().all(|group| group.len() == 3)
                && (last.len() == 3 || has_decimals)
        }
        _ => true,
    };
    groups.iter().all(is_digits) && is_grouped
}

/// As `31/12/2024`, `2024.12.31 23:59`, `31.12.24` or `Dec 31, 2024`.
fn looks_like_date(text: &str) -> bool {
    let parts = text.split(['/', '.', '-', ' ', ',', 'T']).filter(|part| !part.is_empty());
    let parts = Vec::from_iter(parts.take(3));
    let is_month = |part: &str| {
        part.len() <= "september".len()
            && MONTHS.iter().any(|month| part.to_lowercase().starts_with(month))
    };
    let digits = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit()).then_some(part.len());
    let [first, second, third] = parts[..] else { return false };
    match [first, second, third].map(digits) {
        [Some(4), Some(1 | 2), Some(1 | 2)] | [Some(1 | 2), Some(1 | 2), Some(4)] => true,
        [Some(1 | 2), Some(1 | 2), Some(2)] => {
            text.contains('/') || first.len() + second.len() == 4
        }
        [Some(1 | 2), None, Some(2 | 4)] => is_month(second),
        [None, Some(1 | 2), Some(4)] => is_month(first),
        _ => false,
    }
}
