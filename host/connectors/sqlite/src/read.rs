//! Reads tables and their rows back.

use anyhow::Result;
use millrace_model::{Outline, OutlineColumn, Table, Value, Visit};
use rusqlite::types::ValueRef;
use rusqlite::{Connection, Rows};

use crate::QUOTE;
use crate::schema::table_name;

pub(crate) fn tables(database: &Connection) -> Result<Vec<String>> {
    let query = r"SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE 'sqlite\_%' ESCAPE '\' AND name <> '_millrace_progress'";
    Ok(database.prepare(query)?.query_map((), |row| row.get(0))?.collect::<Result<_, _>>()?)
}

pub(crate) fn outline(database: &Connection, name: &str) -> Result<Option<Outline>> {
    let query = r#"SELECT name, type, NOT "notnull", pk FROM pragma_table_info(?)"#;
    let rows: Vec<(String, String, bool, u32)> = database
        .prepare(query)?
        .query_map([name], |row| row.try_into())?
        .collect::<Result<_, _>>()?;
    let mut key: Vec<_> = rows
        .iter()
        .filter(|(.., place)| *place > 0)
        .map(|(name, .., place)| (*place, name.clone()))
        .collect();
    key.sort();
    let columns: Vec<_> = rows
        .into_iter()
        .map(|(name, r#type, nullable, _)| OutlineColumn { name, r#type, nullable })
        .collect();
    Ok((!columns.is_empty())
        .then(|| Outline { columns, key: key.into_iter().map(|(_, name)| name).collect() }))
}

pub(crate) fn select(table: &Table) -> String {
    format!("SELECT {} FROM {}", QUOTE.columns(&table.schema), QUOTE.name(&table_name(&table.id)))
}

pub(crate) fn scan(database: &Connection, table: &Table, visit: &mut Visit<'_>) -> Result<()> {
    visit_rows(database.prepare(&select(table))?.query(())?, table, visit)
}

/// `rows` are those of [`select`].
pub(crate) fn visit_rows(mut rows: Rows, table: &Table, visit: &mut Visit<'_>) -> Result<()> {
    while let Some(row) = rows.next()? {
        let cells = (0..table.schema.columns.len()).map(|index| {
            Ok(match row.get_ref(index)? {
                ValueRef::Null => None,
                ValueRef::Integer(value) => Value::Int(value).cell(),
                ValueRef::Real(value) => Value::Float(value).cell(),
                ValueRef::Text(bytes) | ValueRef::Blob(bytes) => Some(bytes.into()),
            })
        });
        visit(cells.collect::<Result<Vec<_>>>()?.into())?;
    }
    Ok(())
}
