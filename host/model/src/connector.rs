//! What the engine asks of a source and of a sink.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use arrow_array::{ArrayRef, RecordBatch};
use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::{
    Abilities, Batch, Browse, Catalog, Changes, Charset, Ddl, Encoding, LogicalType, Place,
    Placement, Position, Reading, Table, TableId,
};

#[async_trait]
pub trait Source: Browse {
    /// Equal to a sink's [`Catalog::server_identity`] when both are the same server.
    fn server_identity(&self) -> &str;

    /// Every table that holds rows of its own.
    async fn list_tables(&mut self) -> Result<Vec<TableId>>;

    /// The schemas of `tables`, in that order. Fails for one that cannot be read exactly.
    async fn describe(&mut self, tables: &[TableId]) -> Result<Description>;

    /// Those of `tables` that exist, in order.
    async fn describe_existing(&mut self, tables: &BTreeSet<TableId>) -> Result<Description> {
        let listed = BTreeSet::from_iter(self.list_tables().await?);
        self.describe(&Vec::from_iter(listed.intersection(tables).cloned())).await
    }

    /// Each database's default for new tables.
    async fn database_encodings(&mut self) -> Result<BTreeMap<String, Encoding>>;

    async fn charset(&mut self, name: &str) -> Result<Charset>;

    /// Opens up to `parallelism` readers that between them give once each row of `tables` that is
    /// not `copied` yet, or as much of it as its `readings` ask for. Fails if a schema is no longer
    /// the one given.
    async fn snapshot(
        &mut self,
        tables: &[SourceTable],
        readings: &[Reading],
        copied: &[Copied],
        parallelism: usize,
        timing: Timing,
    ) -> Result<Snapshot>;

    /// The keys that end pieces of about these numbers of rows. Fewer if the table ends before, and
    /// none if it cannot be read in ranges.
    async fn cut(&mut self, table: &SourceTable, rows: &[u64]) -> Result<Vec<Vec<String>>>;

    /// Up to `limit` rows from the start of a table's key. Takes no lock.
    async fn first_rows(&mut self, table: &Table, limit: usize) -> Result<Box<dyn BatchReader>>;

    /// Fails, saying how to mend it, unless the log has every change of `tables`. Gives warnings.
    async fn check_log(&mut self, tables: &[TableId]) -> Result<Vec<String>>;

    async fn locate(&mut self, place: &Place) -> Result<Position>;

    /// A stored position as this server has it. Fails if its log cannot go on from there.
    async fn resume(&mut self, position: &Position) -> Result<Position>;

    /// Quicker than locating [`Place::Latest`], but good only as a place to stop at.
    async fn log_end(&mut self) -> Result<Position>;

    /// How much log follows `position`, if that is in this server's files.
    async fn bytes_after(&mut self, position: &Position) -> Result<Option<u64>>;

    async fn changes(&mut self, start: &Position) -> Result<Box<dyn ChangeReader>>;

    /// The DDL between two positions, found by reading the log without its rows.
    async fn ddl_between(&mut self, start: &Position, end: &Position) -> Result<Vec<Ddl>>;
}

/// As of when a snapshot's rows must be.
#[derive(Clone, Copy, PartialEq)]
pub enum Timing {
    OneMoment,
    /// A known place in the log or later. The log follows, and will even them out.
    FromPosition,
    /// Now or later, which takes no lock.
    FromNow,
}

/// How much of a table a snapshot has read.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Copied {
    #[default]
    Nothing,
    /// Up to a key, in the source's own notation.
    Through(Vec<String>),
    All,
}

#[async_trait]
pub trait ChangeReader: Send {
    /// From now on gives the changes of `tables`, each with its schema and the position before
    /// which its changes are left out. A table may be listed more than once.
    fn subscribe(&mut self, tables: Vec<(Arc<Table>, Position)>);

    /// The next stretch, which may be empty; an idle log gives one about every second. It ends at
    /// `until` at the latest, and before any DDL. `None` once `until` is reached.
    async fn next(&mut self, until: Option<&Position>) -> Result<Option<Changes>>;
}

/// Lets a snapshot's readers pause between chunks, so that progress can be committed.
#[async_trait]
pub trait Cursor: Send + Sync {
    /// From `deadline` on, each reader ends at the end of its chunk. A later call lets it go on.
    async fn pause_at(&self, deadline: Instant);

    /// For each table. Holds once every reader has ended.
    async fn copied(&self) -> Vec<Copied>;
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
    pub cursor: Arc<dyn Cursor>,
    /// A place in the log before which every change is in the rows. Known if the log follows.
    pub position: Option<Position>,
    /// No change after `position` is in the rows either.
    pub exact: bool,
}

#[async_trait]
pub trait BatchReader: Send {
    /// The next batch, which is never empty. A cancelled call leaves the reader unusable.
    async fn next(&mut self) -> Result<Option<Batch>>;
}

/// A job's progress, as texts by name. The sink stores them and does not read them.
pub type Entries = BTreeMap<String, String>;

/// Does to `entries` what a commit of `changes` does, in which an empty text removes its name.
pub fn apply_entries(entries: &mut Entries, changes: &Entries) {
    entries.extend(changes.clone());
    entries.retain(|_, value| !value.is_empty());
}

/// Takes one row's values, as texts that [`crate::parse_column`] reads.
pub type Visit<'a> = dyn FnMut(Vec<Option<Vec<u8>>>) -> Result<()> + Send + 'a;

#[async_trait]
pub trait Sink: Catalog {
    fn abilities(&self) -> Abilities;

    /// Calls `visit` with each row of a table, in the columns of `placement`.
    async fn scan(&mut self, placement: &Placement, visit: &mut Visit<'_>) -> Result<()>;

    /// Changes a value's text as the sink's options would on writing it.
    fn as_stored(&self, _data_type: &LogicalType, _text: &mut Option<Vec<u8>>) {}

    /// What `job` has committed. Writes nothing.
    async fn progress(&mut self, job: &str) -> Result<Entries>;

    /// Starts writing. With a `job`, this becomes its only writer: it fails while another is
    /// alive, and one that was taken for dead can commit nothing afterwards.
    async fn open(&mut self, job: Option<&str>) -> Result<Box<dyn Load>>;

    /// Sees to it that whoever has `job` now can commit nothing more. Fails as [`Sink::open`] does
    /// where a live run cannot be put out.
    async fn fence(&mut self, job: &str) -> Result<()> {
        self.open(Some(job)).await?.close().await
    }

    /// Commits entries of a job that no run keeps. May fail while another process does the same.
    async fn post(&mut self, job: &str, entries: &Entries) -> Result<()> {
        let mut load = self.open(Some(job)).await?;
        let committed = load.commit(entries).await;
        load.close().await.and(committed)
    }

    /// Publishes or discards what was committed under [`Load::hold`]. Is safe to do again.
    async fn release(&mut self, _hold: &str, _publishes: bool) -> Result<()> {
        Ok(())
    }
}

/// A place that every process of a split job can reach. Names have `/` between their parts.
#[async_trait]
pub trait Shelf: Send + Sync {
    fn location(&self) -> String;

    /// Readers get the old content or the new, never a part.
    async fn put(&self, name: &str, content: Vec<u8>) -> Result<()>;

    async fn get(&self, name: &str) -> Result<Option<Vec<u8>>>;
}

/// One job's writing to one sink.
#[async_trait]
pub trait Load: Send {
    /// Between one and `parallelism` writers for a snapshot. What they write to tables with a key
    /// may become visible before the commit.
    async fn writers(&mut self, parallelism: usize) -> Result<Vec<Box<dyn Writer>>>;

    /// A writer whose work becomes visible with the next commit or never, if the sink commits whole.
    async fn atomic_writer(&mut self) -> Result<Box<dyn Writer>>;

    /// Tells where in the log the job is: on opening, and before each commit.
    fn note_position(&mut self, _position: &Position) {}

    /// Asks that what is committed stay hidden from readers until [`Sink::release`], if the sink
    /// can. The name has only letters and digits.
    fn hold(&mut self, _name: &str) {}

    /// Makes all that flushed writers wrote durable together with `progress`, whose entries replace
    /// those of the same names; an empty one removes its namesake. Writing may go on afterwards.
    async fn commit(&mut self, progress: &Entries) -> Result<()>;

    /// Takes back what can be taken back since the last commit. What stays is harmless to write again.
    async fn close(self: Box<Self>) -> Result<()>;
}

#[async_trait]
pub trait Writer: Send {
    /// Upserts rows by key, or appends them where there is none. A value that cannot be stored
    /// exactly is an [`crate::Unstorable`] error, after which none of the rows is written. A
    /// cancelled call must be followed by closing.
    async fn write(&mut self, table: &Placement, rows: &RecordBatch) -> Result<Written>;

    /// Deletes the rows with these rows' keys; without a key, one equal row for each.
    /// Returns how many there were. After an [`crate::Unstorable`] error, none is deleted.
    async fn delete(&mut self, table: &Placement, rows: &RecordBatch) -> Result<u64>;

    /// Whether the table has any of these rows' keys.
    async fn has_any(&mut self, table: &Placement, rows: &RecordBatch) -> Result<bool>;

    /// For part `part` of a table's key, values whose bytes are equal exactly when the sink takes
    /// the originals for equal. Matters where it has collations or key prefixes.
    async fn comparable(
        &mut self,
        _table: &Placement,
        _part: usize,
        values: ArrayRef,
    ) -> Result<ArrayRef> {
        Ok(values)
    }

    /// Hands over whatever is still buffered.
    async fn flush(&mut self) -> Result<()> {
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Written {
    /// Values that the user's options let the sink change.
    pub altered_values: u64,
}
