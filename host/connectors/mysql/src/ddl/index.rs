//! An index's definition, and how indexes follow their columns.

use millrace_model::{Column, Index, IndexKind, IndexPart, LogicalType, Size};

use super::Read;
use super::column::comment;
use super::foreign_key::references;
use super::tokens::{Cursor, render};

pub(super) struct IndexDefinition {
    /// Its name is empty if the server chooses one.
    pub(super) index: Index,
}

const KINDS: [&str; 8] =
    ["PRIMARY KEY", "UNIQUE", "FOREIGN KEY", "CHECK", "INDEX", "KEY", "FULLTEXT", "SPATIAL"];

/// Whether an index or a constraint comes next, rather than a column.
pub(super) fn comes_next(cursor: Cursor) -> bool {
    cursor.sees("CONSTRAINT") || KINDS.iter().any(|kind| cursor.sees(kind))
}

impl IndexDefinition {
    pub(super) fn on(column: &str, kind: IndexKind) -> Self {
        let index = Index::primary(vec![IndexPart::whole(column)]);
        IndexDefinition { index: Index { name: String::new(), kind, ..index } }
    }

    /// `None` for a check.
    pub(super) fn read(cursor: &mut Cursor) -> Read<Option<Self>> {
        let mut symbol = None;
        if cursor.eat("CONSTRAINT") && !comes_next(*cursor) {
            symbol = Some(cursor.name()?);
        }
        let word = cursor.eat_any(&KINDS).ok_or_else(|| cursor.unexpected())?;
        let kind = match word {
            "CHECK" => {
                cursor.required_group()?;
                cursor.eat_any(&["ENFORCED", "NOT ENFORCED"]);
                return Ok(None);
            }
            "PRIMARY KEY" => IndexKind::Primary,
            "UNIQUE" => IndexKind::Unique,
            "FULLTEXT" => IndexKind::Fulltext,
            "SPATIAL" => IndexKind::Spatial,
            _ => IndexKind::Plain,
        };
        cursor.eat_any(&["INDEX", "KEY"]);
        cursor.eat("IF NOT EXISTS");
        let own_name =
            (!cursor.sees("(") && !cursor.sees("USING")).then(|| cursor.name()).transpose()?;
        let is_hashed = cursor.sees("USING HASH");
        if cursor.eat_any(&["USING", "TYPE"]).is_some() {
            cursor.next();
        }
        let is_foreign = word == "FOREIGN KEY";
        let name = if is_foreign { symbol.or(own_name) } else { own_name.or(symbol) };
        let parts =
            cursor.required_group()?.clauses().into_iter().map(part).collect::<Read<_>>()?;
        let mut index = Index {
            name: name.unwrap_or_default(),
            kind,
            parts,
            comment: String::new(),
            implied: is_foreign,
            is_hashed,
        };
        if cursor.eat("REFERENCES") {
            references(cursor)?;
        }
        let valued = [
            "USING",
            "TYPE",
            "KEY_BLOCK_SIZE",
            "WITH PARSER",
            "ENGINE_ATTRIBUTE",
            "SECONDARY_ENGINE_ATTRIBUTE",
        ];
        loop {
            index.is_hashed |= cursor.sees("USING HASH");
            if cursor.eat("COMMENT") {
                index.comment = comment(cursor)?;
            } else if cursor.eat_any(&valued).is_some() {
                cursor.eat("=");
                cursor.next();
            } else if cursor.eat_any(&["VISIBLE", "INVISIBLE", "IGNORED", "NOT IGNORED"]).is_none()
            {
                return Ok(Some(IndexDefinition { index }));
            }
        }
    }
}

fn part(mut cursor: Cursor) -> Read<IndexPart> {
    let mut part = match cursor.group() {
        Some(expression) => {
            IndexPart { expression: true, ..IndexPart::whole(render(expression.0)) }
        }
        None => IndexPart::whole(cursor.name()?),
    };
    part.prefix = cursor.group().map(|mut length| length.number()).transpose()?;
    part.descending = cursor.eat_any(&["ASC", "DESC"]) == Some("DESC");
    Ok(part)
}

/// Adds the new indexes as the server would: those for foreign keys only where none serves.
pub(super) fn add(
    indexes: &mut Vec<Index>,
    new: Vec<IndexDefinition>,
    columns: &[Column],
) -> Read<()> {
    let serves = |index: &Index, key: &Index| {
        let alike = |(part, other): (&IndexPart, &IndexPart)| {
            part.prefix.is_none() && part.column.to_lowercase() == other.column.to_lowercase()
        };
        index.parts.len() >= key.parts.len() && index.parts.iter().zip(&key.parts).all(alike)
    };
    let declared: Vec<_> = new
        .iter()
        .map(|definition| &definition.index)
        .chain(&*indexes)
        .filter(|index| !index.implied)
        .cloned()
        .collect();
    indexes.retain(|index| !index.implied || !declared.iter().any(|other| serves(other, index)));
    for IndexDefinition { mut index } in new {
        if index.implied && indexes.iter().chain(&declared).any(|other| serves(other, &index)) {
            continue;
        }
        for part in index.parts.iter_mut().filter(|part| !part.expression) {
            let column = columns.iter().find(|column| column.is_named(&part.column));
            let column =
                column.ok_or_else(|| format!("the table has no column `{}`", part.column))?;
            part.column.clone_from(&column.name);
            fit_prefix(part, column);
        }
        if index.kind == IndexKind::Primary {
            index.name = "PRIMARY".into();
        } else if index.name.is_empty() {
            index.name = free_name(indexes, &index.parts);
        }
        indexes.retain(|other| !has_name(other, &index.name));
        indexes.push(index);
    }
    Ok(())
}

/// MariaDB hashes a unique key that asks for it, or that is too long for an index.
pub(super) fn settle_hashing(index: &mut Index, columns: &[Column], is_mariadb: bool) {
    const MOST_KEY_BYTES: u64 = 3072;
    let bytes = |part: &IndexPart| {
        let data_type = &columns.iter().find(|column| column.is_named(&part.column))?.data_type;
        if part.prefix.is_none()
            && let LogicalType::Text { size: Size::Large(_), .. }
            | LogicalType::Binary { size: Size::Large(_) } = data_type
        {
            return Some(MOST_KEY_BYTES + 1);
        }
        let width = data_type.encoding().map_or(1, |encoding| encoding.max_char_bytes());
        Some(u64::from(part.prefix.or(whole_length(data_type))?) * u64::from(width))
    };
    let is_long = index.parts.iter().filter_map(bytes).sum::<u64>() > MOST_KEY_BYTES;
    index.is_hashed = is_mariadb && index.kind == IndexKind::Unique && (index.is_hashed || is_long);
}

/// What a whole column takes in an index: characters for text, and otherwise bytes.
pub(super) fn whole_length(data_type: &LogicalType) -> Option<u32> {
    use LogicalType::*;
    let digits = |count: u8| count / 9 * 4 + (count % 9).div_ceil(2);
    let bytes = match *data_type {
        Text { size, .. } | Binary { size } => return Some(size.length()),
        Enum { ref members, .. } => 1 + u8::from(members.len() > 255),
        Set { ref members, .. } => {
            if members.len() > 32 {
                8
            } else {
                members.len().div_ceil(8) as u8
            }
        }
        Boolean | Year => 1,
        Int { bits, .. } | Bit { width: bits } => bits.div_ceil(8),
        Float => 4,
        Double => 8,
        Decimal { precision, scale } => digits(precision.saturating_sub(scale)) + digits(scale),
        Date => 3,
        Time { precision } => 3 + precision.div_ceil(2),
        Timestamp { precision } => 4 + precision.div_ceil(2),
        DateTime { precision } => 5 + precision.div_ceil(2),
        Json | Geometry { .. } | Vector { .. } => 0,
    };
    Some(u32::from(bytes) / data_type.encoding().map_or(1, |encoding| encoding.max_char_bytes()))
        .filter(|length| *length > 0)
}

/// A prefix that covers its column is none.
pub(super) fn fit_prefix(part: &mut IndexPart, column: &Column) {
    part.prefix = part.prefix.filter(|prefix| match column.data_type {
        LogicalType::Text { size, .. } | LogicalType::Binary { size } => {
            matches!(size, Size::Large(_)) || *prefix < size.length()
        }
        _ => false,
    });
}

pub(super) fn has_name(index: &Index, name: &str) -> bool {
    index.name.to_lowercase() == name.to_lowercase()
}

fn free_name(indexes: &[Index], parts: &[IndexPart]) -> String {
    let is_plain = parts.iter().all(|part| !part.expression);
    let stem = parts.first().filter(|_| is_plain).map_or("functional_index", |first| &first.column);
    let is_free = |name: &String| {
        !name.eq_ignore_ascii_case("PRIMARY") && !indexes.iter().any(|index| has_name(index, name))
    };
    let numbered = (2..).map(|number| format!("{stem}_{number}"));
    [stem.to_owned()].into_iter().chain(numbered).find(is_free).unwrap_or_default()
}
