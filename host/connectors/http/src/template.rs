//! Addresses and headers with places for a table's names and a row's values.

use millrace_model::{Cells, Table, Unstorable};
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, percent_encode};

/// All but RFC 3986's unreserved characters.
const IN_URL: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// A space could be trimmed, and the others part or quote a header's values.
const IN_HEADER: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b',').add(b';').add(b'"').add(b'\\');
/// Servers refuse request lines and headers that are much longer.
const LONGEST_VALUE: usize = 2048;

enum Part {
    Literal(String),
    Database,
    Table,
    Column(String),
}

/// Has no `Debug`, because it may hold a secret.
pub(crate) struct Template {
    parts: Vec<Part>,
    is_url: bool,
}

impl Template {
    /// Braces around anything but a place's name are text.
    pub(crate) fn parse(text: &str, is_url: bool) -> Self {
        let mut pieces = text.split('{');
        let mut parts = vec![Part::Literal(pieces.next().unwrap_or_default().into())];
        for piece in pieces {
            let place = piece.split_once('}').and_then(|(name, rest)| match name {
                "database" => Some((Part::Database, rest)),
                "table" => Some((Part::Table, rest)),
                _ => Some((Part::Column(name.strip_prefix("column.")?.into()), rest)),
            });
            match place {
                Some((place, rest)) => parts.extend([place, Part::Literal(rest.into())]),
                None => parts.push(Part::Literal(format!("{{{piece}"))),
            }
        }
        Template { parts, is_url }
    }

    /// All of it that is no place.
    pub(crate) fn literals(&self) -> impl Iterator<Item = &str> {
        self.parts
            .iter()
            .filter_map(|part| if let Part::Literal(text) = part { Some(&**text) } else { None })
    }

    pub(crate) fn columns(&self) -> impl Iterator<Item = &str> {
        self.parts
            .iter()
            .filter_map(|part| if let Part::Column(name) = part { Some(&**name) } else { None })
    }

    /// Each value is percent-encoded, so that it stays text. Without a row, the template has no columns.
    pub(crate) fn fill(
        &self,
        table: &Table,
        row: Option<(&[Cells], usize)>,
    ) -> Result<String, Unstorable> {
        let mut filled = String::new();
        for part in &self.parts {
            let (value, column) = match part {
                Part::Literal(text) => {
                    filled += text;
                    continue;
                }
                Part::Database => (Some(table.id.database.clone().into()), None),
                Part::Table => (Some(table.id.table.clone().into()), None),
                Part::Column(name) => {
                    let column = table.schema.position(name);
                    (
                        column
                            .zip(row)
                            .and_then(|(column, (cells, row))| cells[column].get(row).cell()),
                        column,
                    )
                }
            };
            // No escape keeps these from leading to another path.
            let is_in_path = self.is_url && !filled.contains('?');
            let fits = |value: &Vec<u8>| {
                value.len() <= LONGEST_VALUE
                    && !(is_in_path && matches!(&value[..], b"" | b"." | b".."))
            };
            let Some(value) = value.filter(fits) else {
                let reason = format!(
                    "cannot stand in {}",
                    if self.is_url { "the address" } else { "a header" }
                );
                let help = "give it another value with a transform".into();
                return Err(Unstorable {
                    column,
                    row: Some(row.map_or(0, |(_, row)| row)),
                    reason,
                    help,
                });
            };
            filled.extend(percent_encode(&value, if self.is_url { IN_URL } else { IN_HEADER }));
        }
        Ok(filled)
    }
}
