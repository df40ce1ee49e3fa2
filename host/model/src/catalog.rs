//! Looking at, making and emptying the tables of a connector.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::{Alteration, Table, TableId};

/// What a source and a sink can both tell.
#[async_trait]
pub trait Browse: Send {
    /// Where the data is, for people to read. Holds no secret.
    fn location(&self) -> String;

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

#[async_trait]
pub trait Catalog: Browse {
    fn server_identity(&self) -> Option<&str> {
        None
    }

    /// Whether each of `tables` exists.
    async fn exist(&mut self, tables: &[TableId]) -> Result<Vec<bool>>;

    /// Whether each of `tables`, which exist, has rows.
    async fn have_rows(&mut self, tables: &[TableId]) -> Result<Vec<bool>>;

    /// How a table would be stored if it did not exist yet.
    fn design(&self, table: &Table) -> Result<Placement>;

    /// Says how each table would be stored, or refuses one that cannot be. Writes nothing.
    async fn place(&mut self, tables: &[Table]) -> Result<Vec<Placement>> {
        let ids = Vec::from_iter(tables.iter().map(|table| table.id.clone()));
        let found = tables.iter().zip(self.exist(&ids).await?);
        found.map(|(table, exists)| Ok(Placement { exists, ..self.design(table)? })).collect()
    }

    /// Creates the tables that are missing.
    async fn create(&mut self, placements: &[Placement]) -> Result<()>;

    /// Fails if one of a save mode's steps would, or if its table could not be made anew. Writes nothing.
    async fn check(&mut self, steps: &[Alteration]) -> Result<()>;

    /// Runs between two commits. A [`crate::Diagnostic`] says that the sink refuses the step.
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
            partition_keys,
            warnings,
        }
    }
}

/// What becomes of a target that is there before the job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SaveMode {
    DropSchema,
    KeepSchemaDropData,
    #[default]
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

/// What a sink can do.
#[derive(Clone, Copy)]
pub struct Abilities {
    /// Rows are only ever added: changes become a log, and a key keeps no row from being there twice.
    pub appends: bool,
    /// What is written can be read back.
    pub keeps_rows: bool,
    pub keeps_progress: bool,
    pub save_modes: &'static [SaveMode],
    /// The key that holds the text of [`SaveMode::CustomProcessing`].
    pub custom_key: &'static str,
    /// It takes [`Alteration::Swap`].
    pub swaps: bool,
    pub partitions: bool,
    /// Two sinks can write to its location at once.
    pub shares_location: bool,
    /// Changes become durable together with the progress. Otherwise they may before it, and then
    /// come again after a crash, which only a table with a key can bear.
    pub commits_whole: bool,
    /// How long changes wait for their commit, unless the pipeline says.
    pub commit_interval: Duration,
}

impl Abilities {
    pub const CUSTOM_SQL: &str = "custom-sql";
    pub const CUSTOM_COMMAND: &str = "custom-command";

    pub const DATABASE: Abilities = Abilities {
        appends: false,
        keeps_rows: true,
        keeps_progress: true,
        save_modes: &SaveMode::ALL,
        custom_key: Self::CUSTOM_SQL,
        swaps: true,
        partitions: false,
        shares_location: true,
        commits_whole: true,
        commit_interval: Duration::ZERO,
    };
}
