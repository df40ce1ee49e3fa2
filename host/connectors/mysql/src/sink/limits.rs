//! MySQL's limits on tables, checked in the plan so that no CREATE fails halfway through a job.

use millrace_model::{
    Column, Diagnostic, Index, IndexKind, IndexPart, LogicalType, Schema, Size, Table,
};

use super::Server;

const MAX_NAME_CHARS: usize = 64;
const MAX_COLUMNS: usize = 1017;
const MAX_ROW_BYTES: u64 = 65_535;
const MAX_KEY_BYTES: u64 = 3072;
const MAX_KEY_PARTS: usize = 16;

pub(super) fn check_names(table: &Table) -> Result<(), Diagnostic> {
    let mut names = table
        .schema
        .columns
        .iter()
        .map(|column| &column.name)
        .chain([&table.id.database, &table.id.table]);
    let invalid = |name: &&String| {
        name.chars().count() > MAX_NAME_CHARS
            || name.ends_with(' ')
            || name.chars().any(|c| c == '\0' || c > '\u{FFFF}')
    };
    match names.find(invalid) {
        Some(name) => Err(Diagnostic::new(format!(
            "cannot create {} in MySQL: it does not allow the name `{name}`",
            table.id
        ))
        .help("a name has at most 64 characters, no emoji, and no space at its end")),
        None => Ok(()),
    }
}

pub(super) fn check(table: &Table, server: &Server) -> Result<(), Diagnostic> {
    let schema = &table.schema;
    let refuse = |problem: String, help: &str| {
        Err(Diagnostic::new(format!("cannot create {} in MySQL: {problem}", table.id)).help(help))
    };
    let unavailable = |column: &&Column| match column.data_type {
        LogicalType::Vector { .. } => !server.has_vectors,
        LogicalType::Decimal { scale, .. } => scale > 30,
        LogicalType::Text { size: Size::Fixed(length), .. }
        | LogicalType::Binary { size: Size::Fixed(length) } => length > 255,
        _ => false,
    };
    if let Some(column) = schema.columns.iter().find(unavailable) {
        let problem = format!("the target has no type {} for `{}`", column.data_type, column.name);
        return refuse(problem, "convert the column with a transform");
    }
    let row_bytes: u64 =
        schema.columns.iter().map(|column| inline_bytes(column, None).unwrap_or(9)).sum();
    if row_bytes > MAX_ROW_BYTES || schema.columns.len() > MAX_COLUMNS {
        let problem = format!(
            "its {} columns take {row_bytes} bytes, and the limits are {MAX_COLUMNS} and {MAX_ROW_BYTES}",
            schema.columns.len()
        );
        return refuse(
            problem,
            "create the table yourself, with TEXT or BLOB for its longest columns",
        );
    }
    if schema.key.as_ref().is_some_and(|key| !fits(key, schema)) {
        let key = Index::describe(schema.key.as_ref());
        let help = "give it a key of at most 3072 bytes, without TEXT, BLOB or JSON columns";
        return refuse(format!("its {key} cannot be indexed"), help);
    }
    Ok(())
}

/// Shortens or drops the indexes that merging or a transform has made impossible.
pub(super) fn fit_indexes(table: &mut Table, warnings: &mut Vec<String>) {
    fit_key(&mut table.schema);
    let mut indexes = std::mem::take(&mut table.schema.indexes);
    let schema = &table.schema;
    indexes.retain_mut(|index| {
        if index.kind == IndexKind::Plain && !fits(index, schema) {
            let share = (MAX_KEY_BYTES / 4 / index.parts.len() as u64) as u32;
            for part in &mut index.parts {
                let longer = schema
                    .column(&part.column)
                    .and_then(size)
                    .is_some_and(|size| size.length() > share);
                part.prefix = longer.then_some(share);
            }
        }
        // The dictionary garbles an expression's characters beyond ASCII.
        let garbled = index.parts.iter().any(|part| part.expression && !part.column.is_ascii());
        let kept = !garbled
            && (matches!(index.kind, IndexKind::Fulltext | IndexKind::Spatial)
                || fits(index, schema));
        if !kept {
            warnings
                .push(format!("{} does not keep the index `{}` in MySQL", table.id, index.name));
        }
        kept
    });
    table.schema.indexes = indexes;
}

/// PostgreSQL's keys may be of unbounded types. Here they get all the room that an index has, and a
/// longer value is refused.
fn fit_key(schema: &mut Schema) {
    if schema.key.as_ref().is_none_or(|key| fits(key, schema)) {
        return;
    }
    let key = schema.key_columns();
    let is_long = |column: &Column| {
        column.native.is_some()
            && size(column)
                .is_some_and(|size| u64::from(size.length()) > MAX_KEY_BYTES / 4 / key.len() as u64)
    };
    let (long, short): (Vec<usize>, Vec<usize>) =
        key.iter().partition(|&&index| is_long(&schema.columns[index]));
    // No type without a size takes more than 32 bytes.
    let taken: u64 = short
        .iter()
        .map(|&index| inline_bytes(&schema.columns[index], None).unwrap_or(0).max(32))
        .sum();
    for &index in &long {
        let share = MAX_KEY_BYTES.saturating_sub(taken) / 4 / long.len() as u64;
        if let LogicalType::Text { size, .. } | LogicalType::Binary { size } =
            &mut schema.columns[index].data_type
        {
            *size = Size::Varying(size.length().min(share as u32));
        }
    }
}

fn fits(index: &Index, schema: &Schema) -> bool {
    let bytes = |part: &IndexPart| {
        schema.column(&part.column).map_or(Some(0), |c| inline_bytes(c, part.prefix))
    };
    let total: Option<u64> = index.parts.iter().map(bytes).sum();
    index.parts.len() <= MAX_KEY_PARTS && total.is_some_and(|total| total <= MAX_KEY_BYTES)
}

fn size(column: &Column) -> Option<Size> {
    match column.data_type {
        LogicalType::Text { size, .. } | LogicalType::Binary { size } => Some(size),
        _ => None,
    }
}

/// At least how many bytes a value takes in a row or key; `None` if it is stored apart.
fn inline_bytes(column: &Column, prefix: Option<u32>) -> Option<u64> {
    let char_bytes = column.data_type.encoding().map_or(1, |encoding| encoding.max_char_bytes());
    let length = match (&column.data_type, size(column)) {
        (LogicalType::Json | LogicalType::Geometry { .. } | LogicalType::Vector { .. }, _) => {
            prefix?
        }
        (_, Some(Size::Large(_))) => prefix?,
        (_, Some(size)) => prefix.unwrap_or(size.length()),
        (LogicalType::Int { bits, .. }, _) => u32::from(bits / 8),
        _ => return Some(1),
    };
    Some(u64::from(length) * u64::from(char_bytes))
}
