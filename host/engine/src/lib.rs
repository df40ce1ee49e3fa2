//! Plans a job against its connectors, and runs it.
//!
//! Each folder uses only those below it:
//!
//! | Folder | Job |
//! |---|---|
//! | `job` | Plans, picks the start, retries, and drives the rest |
//! | `workers` | Which workers there are, and handing tables from one to another |
//! | `cutover` | Which of the source's definitions a target can have |
//! | `verify` | Compares and repairs |
//! | `stream` | The loop that applies the log |
//! | `backfill` | Reads tables in chunks, for a first copy or a later one |
//! | `review` | Sweeps a backfill's targets of stale rows, and checks their keys |
//! | `evolution` | Turns a schema change into steps, and takes them |
//! | `sink` | One sink's side of a job: its scope, its connection and its commits |
//! | `operators` | Transform, route, coerce and partition |
//! | `history` | Keeps every version of a target's rows, in any sink that can find them by key |
//! | `runtime` | What all sinks share: components, metrics, dead letters |
//! | `checkpoint` | The stored state and its formats |
//!
//! The engine names no connector, knows no binlog, and prints nothing.

mod backfill;
mod cascade;
mod checkpoint;
mod cutover;
mod evolution;
mod history;
mod job;
mod operators;
mod review;
mod runtime;
mod sink;
mod stream;
mod verify;
mod workers;

pub use evolution::exposure::HiddenValues;
pub use job::{
    ArchiveStatus, Asked, BackfillRequest, Comparison, Connections, DifferingRow, FolderReport,
    Handed, Job, Outcome, Preview, Request, Restarts, Role, Split, Status, TableStatus, Task,
    has_panicked, is_retryable, note_panic, replan_while_stale, sample,
};
pub use runtime::{
    BackfillProgress, ComponentCost, ComponentStore, Count, Metrics, Party, ScriptLinker,
    SinkProgress, Stage, Wait, connector_pause, pause, unless_stopped,
};
pub use sink::archive::{ArchivedTable, Cause};
pub use sink::cutover_mark::CutoverStage;
pub use sink::{Purpose, with_checkpoints_in};
pub use verify::{ColumnDifference, Difference, Verdict, VerifyMode};
