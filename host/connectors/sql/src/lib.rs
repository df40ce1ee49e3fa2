//! What database connectors share: SQL writing, connections' keys, leases and spools.
//!
//! Knows no driver. An identifier reaches a statement only through [`Quote::name`].

mod address;
pub mod flink;
pub mod lease;
pub mod reactions;
mod spool;
mod tls;

use millrace_model::{Diagnostic, Index, Schema, TableId};

pub use address::{Address, SslMode};
pub use spool::{Spool, SpoolReader};

/// Advice for a step that a server will not take.
pub const ALTER_BY_HAND: &str =
    "make that change by hand, or drop the table there to have it copied again";
/// Advice for a row that a server will not take.
pub const MAKE_ROOM: &str = "alter the target to hold it, or change it with a transform";
/// See [`millrace_model::Capabilities::parallel_rows`].
pub const PARALLEL_ROWS: usize = 128;

/// A dialect's quote character for identifiers.
#[derive(Clone, Copy)]
pub struct Quote(pub char);

impl Quote {
    pub fn name(self, name: &str) -> String {
        let quote = self.0;
        format!("{quote}{}{quote}", name.replace(quote, &format!("{quote}{quote}")))
    }

    pub fn table(self, id: &TableId) -> String {
        format!("{}.{}", self.name(&id.database), self.name(&id.table))
    }

    /// Quoted names with commas between them.
    pub fn list(self, names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
        names.into_iter().map(|name| self.name(name.as_ref())).collect::<Vec<_>>().join(", ")
    }

    pub fn columns(self, schema: &Schema) -> String {
        self.list(schema.columns.iter().map(|column| &column.name))
    }
}

/// `table` is quoted already, and each definition is a column or a key.
pub fn create_table(table: &str, definitions: &[String], options: &str) -> String {
    format!("CREATE TABLE IF NOT EXISTS {table} (\n  {}\n){options}", definitions.join(",\n  "))
}

/// Replaces the rows of `table` by those of `shadow`, inside the caller's transaction. Both are quoted already.
pub fn refill(table: &str, shadow: &str, columns: &str) -> [String; 2] {
    [
        format!("DELETE FROM {table}"),
        format!("INSERT INTO {table} ({columns}) SELECT {columns} FROM {shadow}"),
    ]
}

/// Why a table that exists already cannot take the planned rows.
#[derive(Default)]
pub struct Differences(Vec<String>);

impl Differences {
    pub fn add(&mut self, difference: String) {
        self.0.push(difference);
    }

    pub fn missing_column(&mut self, name: &str) {
        self.add(format!("it has no column `{name}`"));
    }

    pub fn wrong_type(&mut self, name: &str, actual: &str, needed: &str) {
        self.add(format!("`{name}` is {actual}, but the rows need {needed}"));
    }

    pub fn not_nullable(&mut self, name: &str) {
        self.add(format!("`{name}` is NOT NULL, but the rows may have NULL"));
    }

    pub fn unfilled_column(&mut self, name: &str) {
        self.add(format!("`{name}` is NOT NULL with no default, and the rows do not have it"));
    }

    pub fn compare_keys(&mut self, actual: Option<&Index>, needed: Option<&Index>) {
        if !Index::same_key(actual, needed) {
            self.add(format!(
                "it has {}, but the rows have {}",
                Index::describe(actual),
                Index::describe(needed)
            ));
        }
    }

    /// `table` says which table, and where.
    pub fn refuse_if_any(self, table: &str) -> Result<(), Diagnostic> {
        if self.0.is_empty() {
            return Ok(());
        }
        Err(Diagnostic::new(format!(
            "{table} exists and cannot hold the rows: {}",
            self.0.join("; ")
        ))
        .help("alter that table, set `save-mode: drop-schema`, or route the rows to another"))
    }
}
