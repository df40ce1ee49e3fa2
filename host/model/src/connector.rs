//! What the engine asks of a source and of a sink.

use anyhow::Result;
use arrow_array::{ArrayRef, RecordBatch};
use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::{Batch, Charset, Table, TableId};

#[async_trait]
pub trait Source: Send {
    /// Equal to a sink's [`Catalog::server_identity`] when both are the same server.
    fn server_identity(&self) -> &str;

    /// Every table that holds rows of its own.
    async fn list_tables(&mut self) -> Result<Vec<TableId>>;

    /// The schemas of `tables`, in that order. Fails for one that cannot be read exactly.
    async fn describe(&mut self, tables: &[TableId]) -> Result<Description>;

    async fn charset(&mut self, name: &str) -> Result<Charset>;

    /// Opens up to `parallelism` readers that between them give each row of `tables` once,
    /// all as of one moment. Fails if a schema is no longer the one given.
    async fn snapshot(&mut self, tables: &[SourceTable], parallelism: usize) -> Result<Snapshot>;
}

pub struct Description {
    pub tables: Vec<SourceTable>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceTable {
    pub table: Table,
    pub estimated_rows: u64,
}

pub struct Snapshot {
    pub readers: Vec<Box<dyn BatchReader>>,
    /// The moment's place in the source's log, where that can be known exactly.
    pub position: Option<String>,
}

#[async_trait]
pub trait BatchReader: Send {
    /// The next batch, which is never empty. A cancelled call leaves the reader unusable.
    async fn next(&mut self) -> Result<Option<Batch>>;
}

#[async_trait]
pub trait Catalog: Send {
    /// Where the data goes, for people to read. Holds no secret.
    fn location(&self) -> String;

    fn server_identity(&self) -> Option<&str> {
        None
    }

    /// Says how each table would be stored, or refuses one that cannot be. Writes nothing.
    async fn place(&mut self, tables: &[Table]) -> Result<Vec<Placement>>;

    /// Creates the tables that are missing.
    async fn create(&mut self, placements: &[Placement]) -> Result<()>;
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
    /// The table has no key and has rows already, so loading it would repeat them.
    pub keyless_with_rows: bool,
    /// Rows must not be spread over writers.
    pub single_writer: bool,
    pub warnings: Vec<String>,
}

impl Placement {
    /// A table that does not exist yet.
    pub fn new(table: Table, name: String, ddl: Vec<String>) -> Self {
        let (exists, keyless_with_rows, single_writer, warnings) = Default::default();
        Placement { table, name, ddl, exists, keyless_with_rows, single_writer, warnings }
    }
}

#[async_trait]
pub trait Sink: Catalog {
    /// Starts loading tables that [`Catalog::create`] has made. Writers name a table by its index
    /// in `placements`. Returns between one and `parallelism` writers.
    async fn open(
        &mut self,
        placements: &[Placement],
        parallelism: usize,
    ) -> Result<(Box<dyn Load>, Vec<Box<dyn Writer>>)>;
}

/// One job's writing to one sink.
#[async_trait]
pub trait Load: Send {
    /// Makes everything durable and visible. Called once every writer has finished.
    async fn commit(self: Box<Self>) -> Result<()>;

    /// Takes back what can be taken back. What stays is harmless to write again.
    async fn abort(self: Box<Self>) -> Result<()>;
}

#[async_trait]
pub trait Writer: Send {
    /// Upserts rows by key, or appends them where there is none. A value that cannot be stored
    /// exactly is an [`crate::Unstorable`] error. A cancelled call must be followed by an abort.
    async fn write(&mut self, table: usize, rows: &RecordBatch) -> Result<Written>;

    /// For part `part` of a table's key, values whose bytes are equal exactly when the sink takes
    /// the originals for equal. Matters where it has collations or key prefixes.
    async fn comparable(
        &mut self,
        _table: usize,
        _part: usize,
        values: ArrayRef,
    ) -> Result<ArrayRef> {
        Ok(values)
    }

    /// Hands over whatever is still buffered.
    async fn finish(self: Box<Self>) -> Result<()>;
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Written {
    /// Values that the user's options let the sink change.
    pub altered_values: u64,
}
