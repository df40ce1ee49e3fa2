//! What the engine asks of a sink.
//!
//! ```text
//! Sink --open--> Session --writer--> Writer::write(change batch) ... flush
//!                Session::commit(checkpoint)
//! ```
//!
//! Those three traits are all that a sink must have. [`Catalog`], [`CheckpointStore`], [`Scan`],
//! [`Staging`], [`KeyedWriter`] and [`Retractor`] each add something that it can do.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use arrow_array::{ArrayRef, RecordBatch};
use async_trait::async_trait;

use crate::definitions::{Addition, Additions};
use crate::{
    Catalog, ChangeBatch, LogicalType, Operation, Placement, Position, Shard, Sieve, Table,
    Unstorable,
};

#[async_trait]
pub trait Sink: Send {
    /// Where the data is, for people to read. Holds no secret.
    fn location(&self) -> String;

    fn capabilities(&self) -> Capabilities {
        Capabilities::APPEND_ONLY
    }

    /// How a table would be stored if it did not exist yet. Refuses one that cannot be.
    fn design(&self, table: &Table) -> Result<Placement>;

    /// Creates those of the tables that do not exist. It is also called after each schema change.
    async fn create(&mut self, placements: &[Placement]) -> Result<()>;

    /// Starts writing. With a `job`, a sink that has a [`CheckpointStore`] takes that job's lease:
    /// this fails while another holder is alive, and one that was taken for dead can commit
    /// nothing afterwards.
    async fn open(&mut self, job: Option<&str>) -> Result<Box<dyn Session>>;

    fn as_stored(&self) -> AsStored {
        Arc::new(|_, _| {})
    }

    /// Without it, every table counts as new, and the only save mode is the default.
    fn catalog(&mut self) -> Option<&mut dyn Catalog> {
        None
    }

    /// Without it, each run starts afresh.
    fn checkpoints(&mut self) -> Option<&mut dyn CheckpointStore> {
        None
    }

    /// Without it, there is no `verify`, and only a [`Retractor`] removes what a backfill has not found.
    fn scanner(&self) -> Option<Box<dyn Scan>> {
        None
    }

    /// Without it, `millrace cutover` passes the sink over.
    fn handover(&mut self) -> Option<&mut dyn Handover> {
        None
    }

    /// Only for a sink whose tables are folders of files.
    fn folders(&mut self) -> Option<&mut dyn Folders> {
        None
    }

    /// Without it, a task's rows show as soon as that task commits.
    fn staging(&mut self) -> Option<&mut dyn Staging> {
        None
    }
}

/// Changes a value's text as a sink's options would on writing it.
pub type AsStored = Arc<dyn Fn(&LogicalType, &mut Option<Vec<u8>>) + Send + Sync>;

/// The facts about a sink that no trait of it shows.
#[derive(Clone, Copy)]
pub struct Capabilities {
    pub delivery: Delivery,
    /// How long changes wait for their commit, unless the pipeline says.
    pub commit_interval: Duration,
    /// A backfill commits at least this often, since the sink gives up on longer transactions.
    pub longest_transaction: Option<Duration>,
    /// The database of its archive, if it is a sink that applies changes to tables.
    pub archive: &'static str,
    /// Its change logs take [`Operation::Truncate`]. Otherwise it must retract the rows.
    pub marks_truncations: bool,
    /// Readers get the entries of its change logs before their commit, and so some again after a crash.
    /// Each backfill's rows share their position and number with those of a repeat.
    pub delivers_early: bool,
    /// It has no place for a checkpoint, and must be lent another sink's [`CheckpointStore`].
    pub borrows_checkpoints: bool,
    /// Its sessions have a [`Retractor`].
    pub retracts: bool,
    /// [`Sink::open`] fails while another run holds the lease, where other sinks put that run out.
    pub refuses_second_run: bool,
    /// Where values stay readable after their rows have been replaced, as in "the topic".
    pub history: Option<&'static str>,
    /// The key that holds the text of [`crate::SaveMode::CustomProcessing`], if it has that mode.
    pub custom_key: Option<&'static str>,
    /// It takes [`crate::Alteration::Swap`].
    pub swaps: bool,
    /// It takes `partition-keys`.
    pub partitions: bool,
    /// Two sessions can write to its location at once.
    pub shares_location: bool,
    /// If its sessions have [`Session::sibling`]s: the fewest rows that are worth a commit of their own.
    pub parallel_rows: Option<usize>,
    /// It stores the [`crate::extremes`].
    pub holds_extremes: bool,
}

/// What a sink does with a change, and when that is durable.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Delivery {
    /// Each change is added to a change log, and is durable together with the checkpoint.
    Append,
    /// Changes are applied to tables, and are durable together with the checkpoint.
    Transactional,
    /// Changes are applied to tables, and may be durable before the checkpoint. After a crash they
    /// come again, which only a table with a key can bear.
    AtLeastOnce,
}

impl Capabilities {
    pub const ARCHIVE: &str = "_millrace_archive";
    /// The key of a sink that [`Capabilities::borrows_checkpoints`], which names the lender.
    pub const CHECKPOINT_SINK: &str = "checkpoint-sink";
    pub const CUSTOM_SQL: &str = "custom-sql";
    pub const CUSTOM_COMMAND: &str = "custom-command";

    pub const APPEND_ONLY: Capabilities = Capabilities {
        delivery: Delivery::Append,
        commit_interval: Duration::ZERO,
        longest_transaction: None,
        archive: Self::ARCHIVE,
        marks_truncations: true,
        delivers_early: false,
        borrows_checkpoints: false,
        retracts: false,
        refuses_second_run: false,
        history: None,
        custom_key: None,
        swaps: false,
        partitions: false,
        shares_location: true,
        parallel_rows: None,
        holds_extremes: false,
    };

    pub const DATABASE: Capabilities = Capabilities {
        delivery: Delivery::Transactional,
        custom_key: Some(Self::CUSTOM_SQL),
        swaps: true,
        refuses_second_run: true,
        ..Self::APPEND_ONLY
    };
}

/// One run's writing to one sink.
#[async_trait]
pub trait Session: Send {
    /// The writer of the log's changes. Its work is durable as [`Capabilities::delivery`] says.
    async fn writer(&mut self) -> Result<Box<dyn Writer>>;

    /// Between one and `parallelism` writers for a backfill. What they write to tables with a key
    /// may become visible before the commit.
    async fn backfill_writers(&mut self, _parallelism: usize) -> Result<Vec<Box<dyn Writer>>> {
        Ok(vec![self.writer().await?])
    }

    /// A further session under the same lease, whose transactions are its own. `number` is below
    /// [`MOST_SIBLINGS`]. A sink needs it only if it has [`Capabilities::parallel_rows`].
    async fn sibling(&mut self, _number: usize) -> Result<Box<dyn Session>> {
        anyhow::bail!("the sink has one connection for changes")
    }

    fn retractor(&mut self) -> Option<&mut dyn Retractor> {
        None
    }

    /// Tells where in the log the job is, for a sink that labels its commits. It is called on
    /// opening and before each commit.
    fn note_position(&mut self, _position: &Position) {}

    /// Makes all that flushed writers wrote durable, together with `entries` of the job's
    /// checkpoint, which apply as in [`apply_entries`]. Writing may go on afterwards. After an
    /// error the commit may have happened or not.
    async fn commit(&mut self, entries: &StoredCheckpoint) -> Result<()>;

    /// Fails with [`crate::ErrorKind::Fenced`] if another run has taken the lease. A sink needs it
    /// if a run can meet any other error after that, before its next commit.
    async fn check_lease(&mut self) -> Result<()> {
        Ok(())
    }

    /// Takes back what can be taken back since the last commit, where dropping the session does
    /// not. What stays is harmless to write again.
    async fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

pub const MOST_SIBLINGS: usize = 64;

/// The sink has taken back all that the session has written since its last commit.
#[derive(Debug)]
pub struct Deadlock;

impl std::fmt::Display for Deadlock {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the target rolled back over a deadlock")
    }
}

impl std::error::Error for Deadlock {}

/// The session of a sink that keeps no checkpoint, and whose writer's work is done once it is flushed.
pub struct FlushOnly<W>(pub W);

#[async_trait]
impl<W: Writer + Clone + 'static> Session for FlushOnly<W> {
    async fn writer(&mut self) -> Result<Box<dyn Writer>> {
        Ok(Box::new(self.0.clone()))
    }

    async fn commit(&mut self, _: &StoredCheckpoint) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
pub trait Writer: Send {
    /// Under [`Delivery::Append`], adds each change. Otherwise the batch holds only rows to add,
    /// which replace those with the same key.
    ///
    /// A value that cannot be stored exactly is an [`crate::Unstorable`] error, after which none
    /// of the rows is written. A cancelled call must be followed by closing the session.
    async fn write(&mut self, table: &Placement, batch: &ChangeBatch<'_>) -> Result<Written>;

    /// Rows that [`Writer::write`] would refuse, as far as the sink can tell without
    /// writing. Each names its row. Any others are found by halving the batch, which is slow if they are many.
    async fn screen(&mut self, _table: &Placement, _rows: &RecordBatch) -> Result<Vec<Unstorable>> {
        Ok(Vec::new())
    }

    /// Hands over whatever is still buffered.
    async fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    /// The [`Session::writer`] of a sink that applies changes to tables must have it.
    fn keyed(&mut self) -> Option<&mut dyn KeyedWriter> {
        None
    }
}

#[derive(Debug, Default)]
pub struct Written {
    /// Values that the user's options let the sink change.
    pub altered_values: u64,
    /// For a sink that cannot take back what it has sent: the rows that were refused, in order. Unless
    /// the batch [`ChangeBatch::skips_refused`], it has stopped at the first.
    pub refused: Vec<Unstorable>,
}

impl Written {
    pub fn altered(altered_values: u64) -> Self {
        Written { altered_values, refused: Vec::new() }
    }
}

/// Finds rows by their key. It sees what its writer has written, committed or not.
#[async_trait]
pub trait KeyedWriter: Send {
    /// Deletes the rows with these rows' keys; without a key, one equal row for each.
    /// Returns how many there were. A table without a key gets a transaction's deletes at once. After an [`crate::Unstorable`] error, none is deleted.
    async fn delete(&mut self, table: &Placement, rows: &RecordBatch) -> Result<u64>;

    /// Deletes all rows, or those of one shard, as a part of the next commit. Says `false`, with
    /// nothing done, if the sink cannot do that in one step with what is written afterwards.
    async fn clear(&mut self, _table: &Placement, _shard: Option<&Shard>) -> Result<bool> {
        Ok(false)
    }

    /// Whether the table has any of these rows' keys.
    async fn has_any(&mut self, table: &Placement, rows: &RecordBatch) -> Result<bool>;

    /// Whether [`KeyedWriter::find`] has an index on these columns. It may make one, as a part of
    /// the next commit.
    async fn index(&mut self, _table: &Placement, _columns: &[usize]) -> Result<bool> {
        Ok(false)
    }

    /// Calls `visit` once with each row that is equal in `columns` to one of `rows`, which differ
    /// from each other there. A sink needs it only if it has an [`KeyedWriter::index`].
    async fn find(
        &mut self,
        _table: &Placement,
        _columns: &[usize],
        _rows: &RecordBatch,
        _visit: &mut Visit<'_>,
    ) -> Result<()> {
        anyhow::bail!("the sink finds rows only by their key")
    }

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
}

/// Removes rows from a change log that has no [`Scan`]: it reads the log back, and adds a delete for
/// each of them.
#[async_trait]
pub trait Retractor: Send {
    /// Names the end of what the table's log has been given so far.
    async fn bookmark(&mut self, table: &Placement) -> Result<String>;

    async fn retract(
        &mut self,
        table: &Placement,
        rows: Retracted<'_>,
    ) -> Result<Box<dyn Retraction>>;
}

/// Which rows to retract.
#[derive(Clone, Copy)]
pub struct Retracted<'a> {
    /// A bookmark before which no row that is still there has its last entry.
    pub since: Option<&'a str>,
    /// Only rows whose last entry is before this bookmark.
    pub before: Option<&'a str>,
    pub shard: Option<&'a Shard>,
    /// A row stays if its text in this column starts with `-`.
    pub spared: Option<&'a str>,
}

#[async_trait]
pub trait Retraction: Send {
    /// Works for about `time`, and says whether no such row is left. The session commits before
    /// each call, and writes nothing else during it.
    async fn advance(&mut self, time: Duration) -> Result<bool>;
}

/// A job's checkpoint, as texts by name. The sink stores them and does not read them.
pub type StoredCheckpoint = BTreeMap<String, String>;

/// Does to `stored` what a commit of `entries` does: each replaces its namesake, and an empty one
/// removes it.
pub fn apply_entries(stored: &mut StoredCheckpoint, entries: &StoredCheckpoint) {
    stored.extend(entries.clone());
    stored.retain(|_, value| !value.is_empty());
}

/// Keeps what [`Session::commit`] is given, under the name of the job that holds the lease.
#[async_trait]
pub trait CheckpointStore: Sink {
    /// What `job` has committed. Writes nothing.
    async fn checkpoint(&mut self, job: &str) -> Result<StoredCheckpoint>;

    /// Sees to it that whoever holds the lease of `job` can commit nothing more. Fails as
    /// [`Sink::open`] does where a live run cannot be put out.
    async fn fence(&mut self, job: &str) -> Result<()> {
        self.open(Some(job)).await?.close().await
    }

    /// Commits entries of a list that no run holds a lease on. May fail while another process does
    /// the same.
    async fn post(&mut self, list: &str, entries: &StoredCheckpoint) -> Result<()> {
        let mut session = self.open(Some(list)).await?;
        let committed = session.commit(entries).await;
        session.close().await.and(committed)
    }
}

/// Reads back what is committed. A session may go on writing meanwhile.
#[async_trait]
pub trait Scan: Send {
    /// Calls `visit` with each row of a table, in any order. `placement` may lack some of its columns.
    async fn scan(&mut self, placement: &Placement, visit: &mut Visit<'_>) -> Result<()>;

    /// As [`Scan::scan`], for a sink that has its tables' rows in the placement's own types. Any other
    /// says `false`, with nothing visited.
    async fn scan_batches(
        &mut self,
        _placement: &Placement,
        _visit: &mut VisitBatch<'_>,
    ) -> Result<bool> {
        Ok(false)
    }

    /// Whether it has [`Scan::scan_sieved`], which must then be many times faster than a whole scan.
    fn sieves(&self) -> bool {
        false
    }

    /// As [`Scan::scan`], but may leave out the rows that do not pass. It leaves out no truncation.
    async fn scan_sieved(
        &mut self,
        placement: &Placement,
        _sieve: &Arc<Sieve>,
        visit: &mut Visit<'_>,
    ) -> Result<()> {
        self.scan(placement, visit).await
    }
}

pub type Visit<'a> = dyn FnMut(ScannedRow) -> Result<()> + Send + 'a;
pub type VisitBatch<'a> = dyn FnMut(&RecordBatch) -> Result<()> + Send + 'a;

pub struct ScannedRow {
    /// In the placement's columns, as texts that [`crate::parse_column`] reads.
    pub cells: Vec<Option<Vec<u8>>>,
    /// In a change log: the row's operation and [`crate::Change::sequence`].
    pub change: Option<(Operation, u64)>,
}

impl From<Vec<Option<Vec<u8>>>> for ScannedRow {
    fn from(cells: Vec<Option<Vec<u8>>>) -> Self {
        ScannedRow { cells, change: None }
    }
}

/// Makes tables ready for an application to write to.
#[async_trait]
pub trait Handover: Send {
    /// Whether it takes views, routines, triggers and events.
    fn takes_programs(&self) -> bool;

    /// Adds those that the target lacks, and so is safe to do again. Each comes after what it needs. A
    /// dry run only gives the statements.
    async fn add(&mut self, additions: &[Addition], is_dry_run: bool) -> Result<Additions>;
}

/// Makes tables that are folders of files easy to read.
#[async_trait]
pub trait Folders: Send {
    /// `shard_column` tells whose rows a truncation voids.
    fn views(&self, table: &Placement, shard_column: Option<&str>) -> Views;

    /// Merges each table's small files. A job may write meanwhile, and a reader gets the right rows or an error.
    async fn compact(&mut self, tables: &[Placement]) -> Result<Vec<Compaction>>;
}

/// The statements that show a table's present rows under its name.
#[derive(serde::Serialize)]
pub struct Views {
    pub duckdb: String,
    pub spark: String,
}

#[derive(serde::Serialize)]
pub struct Compaction {
    pub files_before: usize,
    pub files_after: usize,
    /// Why the table has been left as it is.
    pub skipped: Option<&'static str>,
}

/// Hides the commits of a split job's tasks from readers until all of them are done.
#[async_trait]
pub trait Staging: Send {
    /// As [`Sink::open`], but commits go to the stage `stage`, a name of letters and digits.
    async fn open_staged(&mut self, job: &str, stage: &str) -> Result<Box<dyn Session>>;

    /// Publishes or discards what a stage holds. Is safe to do again.
    async fn release(&mut self, stage: &str, publishes: bool) -> Result<()>;
}

/// Files that every process of a split job can reach.
#[async_trait]
pub trait StagingStore: Send + Sync {
    fn location(&self) -> String;

    /// Readers get the old content or the new, never a part.
    async fn put(&self, name: &str, content: Vec<u8>) -> Result<()>;

    async fn get(&self, name: &str) -> Result<Option<Vec<u8>>>;
}
