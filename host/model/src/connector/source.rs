//! What the engine asks of a source: its tables, snapshots of them, and its log.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use arrow_array::{ArrayRef, RecordBatch};
use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::definitions::Definitions;
use crate::{
    Batch, Browse, Cascades, Charset, Ddl, Encoding, KnownTable, LogBatch, LogicalType, Position,
    Reading, Schema, StartPosition, Table, TableId,
};

#[async_trait]
pub trait Source: Browse {
    /// Where the data is, for people to read. Holds no secret.
    fn location(&self) -> String;

    /// Equal to a sink's [`crate::Catalog::server_identity`] when both are the same server.
    fn server_identity(&self) -> &str;

    /// The job's own spellings, for a source that takes other spellings for the same name.
    fn adopt_names(&mut self, _known: &[TableId]) {}

    /// The job's tables that have an [`crate::Identity`], so that the source can report their renames
    /// and drops. It comes before the tables are listed, and before each subscription.
    async fn recall(&mut self, _tables: Vec<KnownTable>) {}

    /// Every table that holds rows of its own.
    async fn list_tables(&mut self) -> Result<Vec<TableId>>;

    /// Whatever else a table pattern can match.
    async fn list_uncopyable(&mut self) -> Result<Vec<Uncopyable>>;

    /// The schemas of `tables`, in that order. Fails for one that cannot be read exactly, and with
    /// [`crate::ErrorKind::StalePlan`] for one that is gone.
    async fn describe(&mut self, tables: &[TableId]) -> Result<Description>;

    /// Those of `tables` that exist, in order.
    async fn describe_existing(&mut self, tables: &BTreeSet<TableId>) -> Result<Description> {
        let listed = BTreeSet::from_iter(self.list_tables().await?);
        self.describe(&Vec::from_iter(listed.intersection(tables).cloned())).await
    }

    /// Each database's default for new tables.
    async fn database_encodings(&mut self) -> Result<BTreeMap<String, Encoding>>;

    async fn charset(&mut self, name: &str) -> Result<Charset>;

    /// A table whose schema is no longer the one given is dealt with as
    /// [`SnapshotRequest::skips_altered`] says.
    async fn snapshot(&mut self, request: SnapshotRequest<'_>) -> Result<Snapshot>;

    /// The keys that end pieces of about these numbers of rows. Fewer if the table ends before, and
    /// none if it cannot be read in ranges.
    async fn cut(&mut self, table: &SourceTable, rows: &[u64]) -> Result<Vec<Vec<String>>>;

    /// For each of the table's `rows`, whether a snapshot from [`KeyCursor::After`] this key would give it.
    async fn are_after(
        &mut self,
        table: &Table,
        rows: &RecordBatch,
        key: &[String],
    ) -> Result<Vec<bool>>;

    /// Up to `limit` rows from the start of a table's key. Takes no lock.
    async fn first_rows(&mut self, table: &Table, limit: usize) -> Result<Box<dyn BatchReader>>;

    /// Those rows of the table that have the keys of `rows` now, in any order. `None` if DDL has
    /// changed the table, or if they would take too much memory.
    async fn rows_by_key(
        &mut self,
        table: &Table,
        rows: &RecordBatch,
    ) -> Result<Option<RecordBatch>>;

    /// For text of this type: values whose bytes are equal exactly when the source takes the
    /// originals for equal.
    async fn comparable(&mut self, _data_type: &LogicalType, values: ArrayRef) -> Result<ArrayRef> {
        Ok(values)
    }

    /// The foreign keys that cascade into `tables`, as they are now.
    async fn cascades(&mut self, _tables: &[TableId]) -> Result<Cascades> {
        Ok(Cascades::default())
    }

    /// The rules of `tables`, and the programs of their databases.
    async fn definitions(&mut self, _tables: &[TableId]) -> Result<Definitions> {
        anyhow::bail!("the source does not tell its definitions")
    }

    /// The columns whose old values the log lacks, unless a session says otherwise.
    fn unlogged_columns(&self, _schema: &Schema) -> Vec<usize> {
        Vec::new()
    }

    /// Whether the log may lack a value of a row as it is after a change, so that it must be read again.
    fn omits_new_values(&self, schema: &Schema) -> bool {
        !self.unlogged_columns(schema).is_empty()
    }

    /// How a user has the log carry every column of the table, in the source's own words.
    fn advise_full_images(&self, table: &TableId) -> String;

    /// Fails, saying how to mend it, unless the log has every change of `tables`. Gives warnings.
    async fn check_log(&mut self, tables: &[TableId]) -> Result<Vec<String>>;

    /// For a run that holds its leases: has the source keep the changes of `tables` for the job. Fails
    /// if it no longer has those from `start` on. Says whether that has changed the source, which
    /// voids earlier descriptions of the tables.
    async fn keep_log(&mut self, _tables: &[TableId], _start: Option<&Position>) -> Result<bool> {
        Ok(false)
    }

    /// For a process that is to read the log beside a run: has the source keep what the run has yet
    /// to acknowledge, for as long as this connection lasts.
    async fn hold_log(&mut self) -> Result<()> {
        Ok(())
    }

    /// Undoes [`Source::keep_log`] for all of the job's workers, and names what it has removed.
    async fn release_log(&mut self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// How the source keeps its log for the job. It is asked after each commit, so it should be cheap.
    async fn retention(&mut self) -> Result<Retention> {
        Ok(Retention::default())
    }

    /// The end of the log, as a position that a job can start from and store. Every later read sees
    /// what is before it.
    async fn current_position(&mut self) -> Result<Position>;

    /// Quicker than [`Source::current_position`], but good only as a position to stop at.
    async fn log_end(&mut self) -> Result<Position>;

    /// The source's clock, in microseconds since 1970.
    async fn current_time(&mut self) -> Result<i64>;

    /// Waits until every later read, of rows or of schemas, sees all changes before `position`. A
    /// server may give a transaction to a reader of its log before any query sees it.
    async fn await_visible(&mut self, position: &Position) -> Result<()>;

    /// A stored position as this server has it. Fails if its log cannot go on from there.
    async fn resume(&mut self, position: &Position) -> Result<Position>;

    /// How much log follows `position`, if the source can tell.
    async fn bytes_after(&mut self, position: &Position) -> Result<Option<u64>>;

    /// Reads the log from `start`, which is not before what has been acknowledged.
    async fn changes(&mut self, start: &Position) -> Result<Box<dyn ChangeReader>>;

    /// The DDL between two positions, found by reading the log without its rows.
    async fn ddl_between(&mut self, start: &Position, end: &Position) -> Result<Vec<Ddl>>;

    /// Says that every sink of this worker has committed all before `position`, for every table
    /// that the pipeline selects. A source that keeps its log for the job may drop that part.
    async fn acknowledge(&mut self, _position: &Position) -> Result<()> {
        Ok(())
    }

    /// Ends the reading of the log, once the source has taken the last acknowledgement.
    async fn close(&mut self) {}

    /// Without it, a job starts only at its checkpoint or at the end of the log.
    fn rewind(&mut self) -> Option<&mut dyn Rewind> {
        None
    }
}

/// What a source tells of how long its log lasts. Each part is `None` where it has no such rule.
#[derive(Clone, Copy, Default)]
pub struct Retention {
    /// How much log it holds back for the job.
    pub retained_bytes: Option<u64>,
    /// How much more log may be written before it drops what the job needs.
    pub remaining_bytes: Option<u64>,
    /// The age at which it purges its log.
    pub period: Option<Duration>,
}

/// A source that can find earlier positions in its log.
#[async_trait]
pub trait Rewind: Send {
    async fn locate(&mut self, wanted: &StartPosition) -> Result<Position>;

    /// For a position to stop at. A time before all that the log still has may give its beginning.
    async fn locate_end(&mut self, time: i64) -> Result<Position> {
        self.locate(&StartPosition::Time(time)).await
    }
}

/// Asks for up to `parallelism` readers that between them give once each row after the `cursors`,
/// or as much of it as the `readings` ask for. Both lists have one item for each table.
pub struct SnapshotRequest<'a> {
    pub tables: &'a [SourceTable],
    pub readings: &'a [Reading],
    pub cursors: &'a [KeyCursor],
    pub parallelism: usize,
    pub timing: Timing<'a>,
    /// A table that DDL changes before its first row is read is left out, and named by
    /// [`SnapshotCursor::skipped`]. Otherwise that is a [`crate::ErrorKind::StalePlan`].
    pub skips_altered: bool,
    /// Without it, the readers go on to the end of every table.
    pub budget: Option<Budget>,
}

/// As of when a snapshot's rows must be.
#[derive(Clone, Copy, PartialEq)]
pub enum Timing<'a> {
    /// All of one moment. This alone may lock the whole source.
    OneMoment,
    /// Each chunk as of some moment while the snapshot was opened. Applying the log makes the rows consistent.
    FromNow,
    /// As `FromNow`, but the tables with these indices are exactly as of [`Snapshot::position`], and
    /// each is read whole or not at all. With `skips_altered`, some but not all of them may be left
    /// out. Fails, saying why, if the source cannot find such a position.
    Exact(&'a [usize]),
}

/// Readers begin no further chunk once either part is used up, except the snapshot's first.
#[derive(Clone, Copy)]
pub struct Budget {
    pub time: Duration,
    pub rows: u64,
}

/// How much of a table a snapshot has read, in the order of its key.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyCursor {
    #[default]
    Start,
    /// Up to and with a key, in the source's own notation.
    After(Vec<String>),
    End,
}

pub struct Snapshot {
    pub readers: Vec<Box<dyn BatchReader>>,
    pub cursor: Arc<dyn SnapshotCursor>,
    /// Always known under [`Timing::Exact`], and good for storing there.
    pub position: Option<Position>,
}

/// Says how far a snapshot's readers have come.
#[async_trait]
pub trait SnapshotCursor: Send + Sync {
    /// Comes once every reader has ended. The source may use their connections for the next snapshot.
    async fn close(&self) -> Result<()>;

    /// One for each table. They hold once every reader has ended.
    async fn cursors(&self) -> Vec<KeyCursor>;

    /// The indices of the tables that have been left out. Their cursors have not moved.
    async fn skipped(&self) -> BTreeSet<usize>;
}

#[async_trait]
pub trait BatchReader: Send {
    /// The next batch, which is never empty. A cancelled call leaves the reader unusable.
    async fn next(&mut self) -> Result<Option<Batch>>;
}

#[async_trait]
pub trait ChangeReader: Send {
    /// From now on gives the changes of these tables. A table may be listed more than once.
    fn subscribe(&mut self, subscriptions: Vec<Subscription>);

    /// The next batch, which may be empty; an idle log gives one about every second. It ends at
    /// `until` at the latest, and before any DDL. `None` once `until` is reached.
    async fn next(&mut self, until: Option<&Position>) -> Result<Option<LogBatch>>;
}

#[derive(Clone)]
pub struct Subscription {
    pub table: Arc<Table>,
    /// Changes before it are left out.
    pub from: Position,
    /// Columns that may be NULL in every row.
    pub unused: Vec<usize>,
}

impl Subscription {
    pub fn new(table: &Table, from: &Position) -> Self {
        Subscription { table: Arc::new(table.clone()), from: from.clone(), unused: Vec::new() }
    }
}

/// Something that is named like a table, and that the source cannot give.
pub struct Uncopyable {
    pub id: TableId,
    /// What it is, as in "a view".
    pub kind: String,
    /// It stores rows that no other table has, so a target without it is incomplete.
    pub stores_rows: bool,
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
