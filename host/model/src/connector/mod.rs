//! The contract between the engine and its connectors.
//!
//! A connector describes itself with a [`Spec`], and connects. What it gives is a [`Source`] or a
//! [`Sink`]. Nothing here knows a binlog, a driver or a file format.

mod catalog;
mod key;
mod sieve;
mod sink;
mod source;
mod spec;

use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
pub use catalog::{Browse, Catalog, Outline, OutlineColumn, Placement, SaveMode};
pub use key::{AnyKey, Key, ValueType};
pub use sieve::Sieve;
pub use sink::{
    AsStored, Capabilities, CheckpointStore, Compaction, Deadlock, Delivery, FlushOnly, Folders,
    Handover, KeyedWriter, MOST_SIBLINGS, Retracted, Retraction, Retractor, Scan, ScannedRow,
    Session, Sink, Staging, StagingStore, StoredCheckpoint, Views, Visit, VisitBatch, Writer,
    Written, apply_entries,
};
pub use source::{
    BatchReader, Budget, ChangeReader, Description, KeyCursor, Retention, Rewind, Snapshot,
    SnapshotCursor, SnapshotRequest, Source, SourceTable, Subscription, Timing, Uncopyable,
};
pub use spec::{ConnectionKeys, OptionKind, OptionSpec, Spec, look_up};

use crate::{Diagnostic, Options, Worker};

/// One `type` of source or sink. `End` is `dyn Source` or `dyn Sink`.
#[async_trait]
pub trait Connector<End: ?Sized>: Sync {
    fn spec(&self) -> Spec;

    /// Refuses an unknown key. Needs no connection.
    fn check_keys(&self, options: &Options, common_keys: &[&str]) -> Result<(), Diagnostic> {
        options.allow(&[common_keys, &self.spec().keys()])
    }

    /// Checks the options' values and reaches the server. Writes nothing.
    async fn connect(&self, options: &Options, job: &JobFacts) -> Result<Box<End>>;
}

/// What a connector may need to know of the job that uses it.
#[derive(Clone)]
pub struct JobFacts {
    /// The job delivers changes, and not only one snapshot.
    pub reads_log: bool,
    pub name: String,
    /// The source's, if its tables are named `database.schema.table`. A [`crate::TableId`] has the last two.
    pub database: Option<String>,
    pub worker: Worker,
    /// Where scratch files go. It may have to be made first.
    pub folder: PathBuf,
    /// Shows lines to the user.
    pub print: fn(&[String]) -> std::io::Result<()>,
    pub pause: Pause,
}

/// Waits on purpose, so that the job does not count as stalled. Fails once the job is told to stop.
pub type Pause =
    Arc<dyn Fn(Duration) -> Pin<Box<dyn Future<Output = Result<()>> + Send>> + Send + Sync>;
