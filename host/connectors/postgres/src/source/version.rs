//! What the catalog says of a table beyond its schema. It is stored with the schema, and comparing two
//! of them shows what DDL has done in between.

use anyhow::{Context, Result};
use millrace_model::{Diagnostic, Identity, Schema};
use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Version {
    /// One for each of the schema's.
    pub(super) columns: Vec<ColumnVersion>,
    /// The highest that any column has had. No number is used twice.
    pub(super) last_number: u16,
    /// The oid of the primary key's constraint, or 0.
    pub(super) key: u32,
    pub(super) is_partitioned: bool,
    /// Where its rows are: in the table itself, or in its partitions. In the order of their oids.
    pub(super) parts: Vec<Part>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct ColumnVersion {
    pub(super) type_oid: u32,
    pub(super) modifier: i32,
    /// The transaction that has last altered it.
    pub(super) altered_by: u32,
    /// See [`super::types::ColumnType::meaning`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) meaning: Vec<String>,
    /// A hash of what generates it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) expression: Option<i32>,
    /// Unless it is its type's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) collation: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Part {
    pub(super) oid: u32,
    /// It gets another whenever its rows are rewritten or truncated.
    pub(super) file: u32,
    /// The transaction that has made it a partition, or 0.
    pub(super) attached_by: u32,
    /// The oid of the catalog's entry that publishes it, or 0.
    pub(super) published_by: u32,
}

/// A schema's identity, with its version read.
pub(super) struct Identified<'a> {
    pub(super) schema: &'a Schema,
    pub(super) identity: &'a Identity,
    pub(super) version: Version,
}

impl<'a> Identified<'a> {
    pub(super) fn of(schema: &'a Schema) -> Result<Self> {
        let damaged = || Diagnostic::damaged_progress(Some(&"a table is not one of PostgreSQL's"));
        let identity = schema.identity.as_ref().with_context(damaged)?;
        let version: Version =
            serde_json::from_str(&identity.version).ok().with_context(damaged)?;
        let counts = [identity.columns.len(), version.columns.len()];
        (counts == [schema.columns.len(); 2])
            .then_some(Identified { schema, identity, version })
            .with_context(damaged)
    }
}

impl Version {
    pub(super) fn text(&self) -> Result<String> {
        Ok(serde_json::to_string(self)?)
    }

    pub(super) fn part(&self, oid: u32) -> Option<&Part> {
        Some(&self.parts[self.parts.binary_search_by_key(&oid, |part| part.oid).ok()?])
    }

    pub(super) fn is_rewritten_in(&self, later: &Version) -> bool {
        self.parts.iter().any(|part| later.part(part.oid).is_some_and(|now| now.file != part.file))
    }
}
