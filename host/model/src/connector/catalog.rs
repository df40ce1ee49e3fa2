//! Looking at and altering the tables of a connector.

use std::collections::BTreeMap;

use anyhow::Result;
use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::{Alteration, Sink, Table, TableId};

/// What a source and a sink can both tell.
#[async_trait]
pub trait Browse: Send {
    /// Every database with its tables.
    async fn list(&mut self) -> Result<BTreeMap<String, Vec<String>>>;

    /// `None` if there is no such table.
    async fn outline(&mut self, table: &TableId) -> Result<Option<Outline>>;
}

/// A table as its own system describes it.
#[derive(Default, Serialize)]
pub struct Outline {
    pub columns: Vec<OutlineColumn>,
    pub key: Vec<String>,
}

#[derive(Serialize)]
pub struct OutlineColumn {
    pub name: String,
    pub r#type: String,
    pub nullable: bool,
}

/// A sink whose tables outlast the job, so that it can find them there and change them.
#[async_trait]
pub trait Catalog: Sink + Browse {
    /// See [`crate::Source::server_identity`].
    fn server_identity(&self) -> Option<&str> {
        None
    }

    /// Whether each of `tables` exists.
    async fn exist(&mut self, tables: &[TableId]) -> Result<Vec<bool>>;

    /// Whether each of `tables`, which exist, has rows.
    async fn have_rows(&mut self, tables: &[TableId]) -> Result<Vec<bool>>;

    /// About how many bytes a table takes, if the sink can tell. The table exists.
    async fn size(&mut self, _table: &TableId) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Says how each table would be stored, or refuses one that cannot be. Writes nothing.
    async fn place(&mut self, tables: &[Table]) -> Result<Vec<Placement>> {
        let ids = Vec::from_iter(tables.iter().map(|table| table.id.clone()));
        let found = tables.iter().zip(self.exist(&ids).await?);
        found.map(|(table, exists)| Ok(Placement { exists, ..self.design(table)? })).collect()
    }

    /// Fails if one of a save mode's steps would, or if its table could not be made anew. Writes
    /// nothing. A sink that cannot tell beforehand lets the step itself fail.
    async fn check(&mut self, _steps: &[Alteration]) -> Result<()> {
        Ok(())
    }

    /// Fails if the sink would refuse to make and fill this table in its archive. Writes nothing.
    async fn check_archive(&mut self, _table: &TableId) -> Result<()> {
        Ok(())
    }

    /// For a sink that makes tables without their secondary indexes: these have all their rows now, and
    /// are to have the indexes of their schemas. Runs between two commits, and gives warnings.
    async fn build_indexes(&mut self, _tables: &[Table]) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Runs between two commits. An error of [`crate::ErrorKind::Fatal`] says that the sink refuses the step.
    async fn alter(&mut self, alteration: &Alteration) -> Result<()>;
}

/// How one sink stores one target table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    /// The planned columns in their order, with the types in which the sink takes them.
    pub table: Table,
    /// The table's name in the sink. Two placements must not share one.
    pub name: String,
    /// Statements that create the table, or for files the layout.
    pub ddl: Vec<String>,
    pub exists: bool,
    /// It has other columns too, which a write must leave alone.
    pub has_own_columns: bool,
    /// Rows must not be spread over writers.
    pub single_writer: bool,
    /// What in the sink needs the table's changes in their order and only once, such as "a trigger".
    #[serde(skip)]
    pub order_constraint: Option<String>,
    /// Above 1, how many connections apply its changes. The engine sets it.
    #[serde(skip)]
    pub apply_parallelism: usize,
    /// The columns whose values choose a row's folder. The engine sets them.
    pub partition_keys: Vec<usize>,
    pub warnings: Vec<String>,
}

impl Placement {
    /// A table that does not exist yet.
    pub fn new(table: Table, name: String, ddl: Vec<String>) -> Self {
        let (exists, has_own_columns, single_writer, partition_keys, warnings) = Default::default();
        Placement {
            table,
            name,
            ddl,
            exists,
            has_own_columns,
            single_writer,
            order_constraint: None,
            apply_parallelism: 1,
            partition_keys,
            warnings,
        }
    }
}

/// What becomes of a target that is there before the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SaveMode {
    DropSchema,
    KeepSchemaDropData,
    KeepSchemaAndData,
    CustomProcessing,
    ErrorWhenExists,
}

impl SaveMode {
    pub const ALL: [SaveMode; 5] = [
        SaveMode::DropSchema,
        SaveMode::KeepSchemaDropData,
        SaveMode::KeepSchemaAndData,
        SaveMode::CustomProcessing,
        SaveMode::ErrorWhenExists,
    ];

    pub fn name(self) -> &'static str {
        match self {
            SaveMode::DropSchema => "drop-schema",
            SaveMode::KeepSchemaDropData => "keep-schema-drop-data",
            SaveMode::KeepSchemaAndData => "keep-schema-and-data",
            SaveMode::CustomProcessing => "custom-processing",
            SaveMode::ErrorWhenExists => "error-when-exists",
        }
    }

    pub fn replaces(self) -> bool {
        matches!(self, SaveMode::DropSchema | SaveMode::KeepSchemaDropData)
    }
}
