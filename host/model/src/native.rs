//! What a source knows of its tables beyond their logical schemas: its own types, and its own
//! numbers for tables and columns.

use serde::{Deserialize, Serialize};

use crate::{Position, TableId};

/// A column's type in PostgreSQL's SQL, so that a sink of that dialect can give it the same one.
/// Values that no logical type describes travel as the text that the server prints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NativeType {
    /// As in `numeric(10,2)` or `public.mood[]`.
    pub name: String,
    /// The same without its arguments, so that a cast to it cuts no value short.
    pub unbounded: String,
    /// The type under its domains, without arguments. For an enum, this is `enum`.
    pub base: String,
    /// What a database must have for `name` to exist, each after what it needs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub definitions: Vec<TypeDefinition>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TypeDefinition {
    Enum {
        id: TableId,
        labels: Vec<String>,
    },
    /// Without its constraints, which the source has checked already.
    Domain {
        id: TableId,
        base: String,
    },
    Range {
        id: TableId,
        subtype: String,
        multirange: TableId,
    },
    Extension {
        name: String,
        schema: String,
    },
}

impl NativeType {
    /// Whether any text that is short enough is a value of it.
    pub fn is_plain_text(&self) -> bool {
        ["text", "character varying", "character"].contains(&&*self.base)
    }

    /// Of the types that travel as text: whether this one can read the values of `other`.
    pub fn reads(&self, other: Option<&NativeType>) -> bool {
        self.is_plain_text()
            || other.is_some_and(|other| {
                other.base == self.base && (other.name == self.name || self.base != "enum")
            })
    }
}

/// What identifies a table and its columns through renames, in a source whose log has no DDL.
/// That source finds DDL by comparing this with its catalog.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub table: u32,
    /// One for each column.
    pub columns: Vec<u16>,
    /// Nothing shows that its columns were written out, so it may have been made from a query.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_be_from_query: bool,
    /// Whatever else the source compares, in its own notation.
    pub version: String,
}

impl Identity {
    /// Which column of `earlier` the one with this index is.
    pub fn continues(&self, column: usize, earlier: &Identity) -> Option<usize> {
        earlier.columns.iter().position(|number| *number == self.columns[column])
    }
}

/// A table with an [`Identity`], under the name that a job has for it at its position.
#[derive(Clone)]
pub struct KnownTable {
    pub id: TableId,
    pub number: u32,
    pub position: Position,
}
