//! Alters tables. What SQLite cannot change in place, it gets as a copy of the table.

use anyhow::Result;
use millrace_model::{
    Alteration, Archival, Constant, Diagnostic, Fate, Filling, Index, LogicalType, Reshape, Shard,
    Value,
};
use rusqlite::Connection;

use crate::QUOTE;
use crate::schema::{BIG_UNSIGNED, Layout, Storage, table_name};

/// Name, type, NOT NULL, and the default's SQL.
type Declared = (String, String, bool, Option<String>);

impl Layout {
    /// Runs in the caller's transaction.
    pub(crate) fn alter(self, database: &Connection, alteration: &Alteration) -> Result<()> {
        let stored = table_name(alteration.table());
        let (name, exists) = (QUOTE.name(&stored), database.table_exists(None::<&str>, &*stored)?);
        let sql = match alteration {
            Alteration::Rename { from, .. }
                if !exists && database.table_exists(None::<&str>, &*table_name(from))? =>
            {
                format!("ALTER TABLE {} RENAME TO {name}", QUOTE.name(&table_name(from)))
            }
            Alteration::Swap { shadow, table, keeps_schema }
                if database.table_exists(None::<&str>, &*table_name(shadow))? =>
            {
                let shadow = QUOTE.name(&table_name(shadow));
                match exists && *keeps_schema {
                    true => format!(
                        "{}; DROP TABLE {shadow}",
                        millrace_sql::refill(&name, &shadow, &QUOTE.columns(&table.schema))
                            .join("; ")
                    ),
                    false => replace(&name, &shadow),
                }
            }
            Alteration::Rename { .. } | Alteration::Swap { .. } | Alteration::Custom { .. } => {
                return Ok(());
            }
            _ if !exists => return Ok(()),
            Alteration::Archive(archival) => return archive(database, archival),
            Alteration::Drop(_) => format!("DROP TABLE {name}"),
            Alteration::Clear { shard, .. } => format!("DELETE FROM {name}{}", only(shard)),
            Alteration::ClearPartition { values, .. } => {
                let equals = |(column, constant): &(String, Constant)| {
                    Ok(format!(
                        "{} = {} COLLATE BINARY",
                        QUOTE.name(column),
                        self.literal(constant)?
                    ))
                };
                let conditions = values.iter().map(equals).collect::<Result<Vec<_>>>()?;
                format!("DELETE FROM {name} WHERE {}", conditions.join(" AND "))
            }
            Alteration::Fill { column, with, shard, .. } => {
                let value = match with {
                    Filling::Constant(constant) => self.literal(constant)?,
                    Filling::Column(other) => QUOTE.name(other),
                };
                format!("UPDATE {name} SET {} = {value}{}", QUOTE.name(column), only(shard))
            }
            Alteration::Reshape(reshape) => return self.reshape(database, &stored, reshape),
        };
        Ok(database.execute_batch(&sql)?)
    }

    fn reshape(self, database: &Connection, stored: &str, reshape: &Reshape) -> Result<()> {
        let (name, before, after) =
            (QUOTE.name(stored), reshape.renamed(), reshape.after.in_unicode().schema);
        let has = |column: &str| database.column_exists(None::<&str>, stored, column);
        for (from, to) in &reshape.renames {
            if has(from)? && !has(to)? {
                database.execute_batch(&format!(
                    "ALTER TABLE {name} RENAME {} TO {}",
                    QUOTE.name(from),
                    QUOTE.name(to)
                ))?;
            }
        }
        let query = r#"SELECT name, type, "notnull", dflt_value FROM pragma_table_info(?)"#;
        let actual: Vec<Declared> = database
            .prepare(query)?
            .query_map([stored], |row| row.try_into())?
            .collect::<Result<_, _>>()?;

        // Each column's definition, with what fills it.
        let mut columns: Vec<(String, String)> = Vec::new();
        let mut additions = Vec::new();
        let mut is_in_place = before.key_names() == after.key_names()
            || Index::same_key(before.key.as_ref(), after.key.as_ref());
        for column in &after.columns {
            let (definition, quoted) = (self.column_definition(column), QUOTE.name(&column.name));
            let Some((_, declared, required, _)) =
                actual.iter().find(|(name, ..)| column.is_named(name))
            else {
                let default = reshape.default_of(&column.name);
                is_in_place &= default.is_none() && column.nullable;
                additions.push(format!("ALTER TABLE {name} ADD {definition}"));
                columns.push((
                    definition,
                    default.map_or(Ok("NULL".into()), |constant| self.literal(constant))?,
                ));
                continue;
            };
            let old = before.column(&column.name).map_or(&column.data_type, |old| &old.data_type);
            let value = respelled(&quoted, old, &column.data_type);
            let is_kept = self.storage(&column.data_type).is_kept_by(declared);
            is_in_place &=
                additions.is_empty() && value == quoted && is_kept && *required != column.nullable;
            columns.push((definition, value));
        }
        for (name, declared, required, default) in
            actual.iter().filter(|(name, ..)| after.column(name).is_none())
        {
            if before.column(name).is_some() {
                is_in_place = false;
                continue;
            }
            let default =
                default.as_ref().map(|sql| format!(" DEFAULT ({sql})")).unwrap_or_default();
            let required = if *required { " NOT NULL" } else { "" };
            columns.push((
                format!("{} {declared}{required}{default}", QUOTE.name(name)),
                QUOTE.name(name),
            ));
        }
        if is_in_place {
            return Ok(additions.iter().try_for_each(|sql| database.execute_batch(sql))?);
        }

        let (mut definitions, values): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
        definitions.extend(
            after.key.iter().map(|_| format!("PRIMARY KEY ({})", QUOTE.list(after.key_names()))),
        );
        // The job makes its own indexes again, if their columns are still there.
        let query = "SELECT sql FROM sqlite_schema WHERE tbl_name = ? COLLATE NOCASE AND type <> 'table' \
            AND sql IS NOT NULL AND name NOT GLOB '_millrace_index_*'";
        let companions: Vec<String> = database
            .prepare(query)?
            .query_map([stored], |row| row.get(0))?
            .collect::<Result<_, _>>()?;
        database.execute_batch(&format!(
            "{}; INSERT INTO _millrace_copy SELECT {} FROM {name}; {}; {}",
            millrace_sql::create_table("_millrace_copy", &definitions, ""),
            values.join(", "),
            replace(&name, "_millrace_copy"),
            companions.join("; ")
        ))?;
        Ok(())
    }

    fn literal(self, constant: &Constant) -> Result<String, Diagnostic> {
        Ok(match (constant.value(), self.storage(&constant.data_type)) {
            (Value::Null, _) => "NULL".into(),
            (Value::Bytes(bytes), _) => blob(bytes),
            (value @ Value::Float(_), _)
            | (value @ (Value::Int(_) | Value::UInt(..=0x7FFF_FFFF_FFFF_FFFF)), Storage::Integer) => {
                value.to_text()
            }
            (value @ Value::UInt(_), Storage::Integer) => {
                return Err(Diagnostic::new(format!("SQLite cannot store the default {value}"))
                    .help(BIG_UNSIGNED));
            }
            (value, _) => text(&value.to_text()),
        })
    }
}

/// A table that stays is copied, so that it keeps its indexes and triggers.
fn archive(database: &Connection, archival: &Archival) -> Result<()> {
    let (stored, to) = (table_name(&archival.table), table_name(&archival.to));
    if database.table_exists(None::<&str>, &*to)? {
        return Ok(());
    }
    let (name, to) = (QUOTE.name(&stored), QUOTE.name(&to));
    if archival.may_move() && archival.fate == Fate::Dropped {
        return Ok(database.execute_batch(&replace(&to, &name))?);
    }
    let mut columns: Vec<String> = database
        .prepare("SELECT name FROM pragma_table_info(?)")?
        .query_map([&stored], |row| row.get(0))?
        .collect::<Result<_, _>>()?;
    columns.retain(|column| archival.has_column(column));
    let (columns, only) = (QUOTE.list(columns), only(&archival.shard));
    Ok(database
        .execute_batch(&format!("CREATE TABLE {to} AS SELECT {columns} FROM {name}{only}"))?)
}

/// In the legacy mode, views that name the table do not stand in the way.
fn replace(table: &str, successor: &str) -> String {
    format!(
        "DROP TABLE IF EXISTS {table}; PRAGMA legacy_alter_table = ON; ALTER TABLE {successor} RENAME TO {table}; \
         PRAGMA legacy_alter_table = OFF"
    )
}

/// Decimals and times are text, so a value must gain or lose the zeros that its new type prints.
fn respelled(column: &str, from: &LogicalType, to: &LogicalType) -> String {
    use LogicalType::*;
    let places = |data_type: &LogicalType| match *data_type {
        Decimal { scale: places, .. }
        | DateTime { precision: places }
        | Timestamp { precision: places }
        | Time { precision: places } => Some(usize::from(places)),
        _ => None,
    };
    let whole = match (from, to) {
        (Date, DateTime { .. }) => format!("substr({column} || ' 00:00:00', 1, 19)"),
        (DateTime { .. }, Date) => return format!("substr({column}, 1, 10)"),
        _ if places(from).unwrap_or(0) == places(to).unwrap_or(0) => return column.into(),
        _ => column.into(),
    };
    let point = format!("instr({whole} || '.', '.')");
    match places(to).unwrap_or(0) {
        0 => format!("substr({whole}, 1, {point} - 1)"),
        places => format!(
            "substr({whole} || iif(instr({whole}, '.'), '', '.') || '{}', 1, {point} + {places})",
            "0".repeat(places)
        ),
    }
}

fn blob(bytes: &[u8]) -> String {
    format!("x'{}'", bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>())
}

/// Through hexadecimal, which also carries a NUL.
fn text(text: &str) -> String {
    format!("CAST({} AS TEXT)", blob(text.as_bytes()))
}

pub(crate) fn only(shard: &Option<Shard>) -> String {
    let condition = |Shard { column, source }: &Shard| {
        format!(" WHERE {} = {}", QUOTE.name(column), text(source))
    };
    shard.as_ref().map(condition).unwrap_or_default()
}
