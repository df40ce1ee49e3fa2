//! Which SQLite type stores each column, and whether an existing table will do.

use anyhow::Result;
use millrace_model::{
    Column, Diagnostic, Index, IndexPart, LogicalType, Placement, Table, TableId,
};
use millrace_sql::Differences;
use rusqlite::Connection;

use crate::QUOTE;

pub(crate) const BIG_UNSIGNED: &str = "set `big-unsigned: text` on the sink to store 64-bit unsigned columns as text, and drop the table there";

#[derive(Clone, Copy)]
pub(crate) struct Layout {
    /// Whether 64-bit unsigned columns are TEXT, which holds the half that INTEGER does not.
    pub(crate) unsigned_as_text: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Storage {
    Integer,
    Real,
    Text,
    Blob,
}

pub(crate) fn table_name(id: &TableId) -> String {
    format!("{}_{}", id.database, id.table)
}

impl Storage {
    fn name(self) -> &'static str {
        match self {
            Storage::Integer => "INTEGER",
            Storage::Real => "REAL",
            Storage::Text => "TEXT",
            Storage::Blob => "BLOB",
        }
    }

    /// Whether a column of the type `declared` keeps such values as they are, by SQLite's rules
    /// of affinity.
    pub(crate) fn is_kept_by(self, declared: &str) -> bool {
        let has =
            |words: &[&str]| words.iter().any(|word| declared.to_ascii_uppercase().contains(word));
        match self {
            _ if has(&["INT"]) => matches!(self, Storage::Integer | Storage::Blob),
            _ if has(&["CHAR", "CLOB", "TEXT"]) => matches!(self, Storage::Text | Storage::Blob),
            _ if has(&["BLOB"]) || declared.is_empty() => true,
            _ if has(&["REAL", "FLOA", "DOUB"]) => matches!(self, Storage::Real | Storage::Blob),
            _ => matches!(self, Storage::Integer | Storage::Blob),
        }
    }
}

impl Layout {
    pub(crate) fn storage(self, data_type: &LogicalType) -> Storage {
        use LogicalType::*;
        match data_type {
            Int { bits: 64, signed: false } | Bit { width: 64 } if self.unsigned_as_text => {
                Storage::Text
            }
            Boolean | Int { .. } | Bit { .. } | Year => Storage::Integer,
            Float | Double => Storage::Real,
            Binary { .. } | Geometry { .. } | Vector { .. } => Storage::Blob,
            // Under any other type, SQLite would turn a decimal into a float.
            Decimal { .. } | Date | DateTime { .. } | Timestamp { .. } | Time { .. } => {
                Storage::Text
            }
            Text { .. } | Enum { .. } | Set { .. } | Json => Storage::Text,
        }
    }

    pub(crate) fn column_definition(self, column: &Column) -> String {
        let required = if column.nullable { "" } else { " NOT NULL" };
        format!("{} {}{required}", QUOTE.name(&column.name), self.storage(&column.data_type).name())
    }

    pub(crate) fn place(self, planned: &Table, database: Option<&Connection>) -> Result<Placement> {
        let (table, name) = (planned.in_unicode(), table_name(&planned.id));
        if name.to_ascii_lowercase().starts_with("sqlite_") {
            let message =
                format!("SQLite reserves the name `{name}`, which {} would get", table.id);
            return Err(Diagnostic::new(message).help("give it another name with a route").into());
        }
        let columns = table.schema.columns.iter().map(|column| self.column_definition(column));
        let key = table
            .schema
            .key
            .iter()
            .map(|_| format!("PRIMARY KEY ({})", QUOTE.list(table.schema.key_names())));
        let ddl = vec![millrace_sql::create_table(
            &QUOTE.name(&name),
            &columns.chain(key).collect::<Vec<_>>(),
            "",
        )];

        let mut placement = Placement::new(table, name.to_ascii_lowercase(), ddl);
        if let Some(database) = database {
            placement.exists = self.check_existing(&placement.table, &name, database)?;
        }
        Ok(placement)
    }

    /// Whether the table exists. Fails if it does and cannot hold the rows.
    fn check_existing(self, table: &Table, name: &str, database: &Connection) -> Result<bool> {
        let query = r#"SELECT name, type, "notnull", dflt_value IS NOT NULL, pk > 0 FROM pragma_table_info(?) ORDER BY pk"#;
        let actual: Vec<(String, String, bool, bool, bool)> = database
            .prepare_cached(query)?
            .query_map([name], |row| row.try_into())?
            .collect::<Result<_, _>>()?;
        if actual.is_empty() {
            return Ok(false);
        }
        let mut differences = Differences::default();
        for column in &table.schema.columns {
            let Some((_, declared, required, ..)) =
                actual.iter().find(|(name, ..)| name.eq_ignore_ascii_case(&column.name))
            else {
                differences.missing_column(&column.name);
                continue;
            };
            let storage = self.storage(&column.data_type);
            if !storage.is_kept_by(declared) {
                differences.wrong_type(&column.name, declared, storage.name());
            }
            if column.nullable && *required {
                differences.not_nullable(&column.name);
            }
        }
        for (name, _, required, has_default, _) in &actual {
            if *required && !has_default && table.schema.column(name).is_none() {
                differences.unfilled_column(name);
            }
        }
        let parts: Vec<_> = actual
            .iter()
            .filter(|(.., in_key)| *in_key)
            .map(|(name, ..)| IndexPart::whole(name))
            .collect();
        differences.compare_keys(
            (!parts.is_empty()).then(|| Index::primary(parts)).as_ref(),
            table.schema.key.as_ref(),
        );
        let folding = "SELECT EXISTS (SELECT 1 FROM pragma_index_list(?) i, pragma_index_xinfo(i.name) c \
            WHERE i.origin = 'pk' AND c.key AND upper(c.coll) <> 'BINARY')";
        if database.query_row(folding, [name], |row| row.get(0))? {
            differences
                .add("its key has a collation that could make one row replace another".into());
        }
        differences.refuse_if_any(&format!("the SQLite table `{name}`"))?;
        Ok(true)
    }
}
