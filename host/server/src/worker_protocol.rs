//! What the server and a worker tell each other.
//!
//! A worker reads one [`WorkerRequest`] as a line on standard input, and ends when that is closed. It writes
//! its result to standard output, and log lines and `{"activity": ...}` lines to standard error.

use std::path::PathBuf;

use millrace_model::{Confinement, RunOverrides};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The hidden subcommand that makes this program a worker.
pub const WORKER_COMMAND: &str = "worker";

/// Has no `Debug`, because it holds secrets.
#[derive(Serialize, Deserialize)]
pub struct WorkerRequest {
    pub task: Task,
    /// Where the pipeline is taken to be. Its paths stay below that folder.
    pub file: PathBuf,
    pub text: String,
    /// The job's own folder.
    pub state: PathBuf,
    pub run_overrides: RunOverrides,
    pub confinement: Confinement,
}

#[derive(Serialize, Deserialize)]
pub enum Task {
    /// Reads the pipeline without connecting, and says what kind of job it is.
    Check,
    /// Loads the component in this file.
    Inspect(PathBuf),
    /// A command and its flags, without the file. The result is JSON unless it `is_text`.
    Command { arguments: Vec<String>, is_text: bool },
}

/// How far a job has come.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Activity {
    pub rows_read: u64,
    pub rows_written: u64,
    pub rows_rejected: u64,
    /// The committed position, once the job reads the binlog.
    pub position: Option<String>,
    /// How long after their commit in the source the latest changes were applied.
    pub lag_seconds: Option<f64>,
    /// How much log the source holds back for the job, if it does.
    pub retained_bytes: Option<u64>,
    /// The sinks have the run's starting point.
    pub has_begun: bool,
    pub sources: Vec<SourceActivity>,
    pub targets: Vec<TargetActivity>,
    #[serde(default)]
    pub components: Vec<ComponentActivity>,
}

/// What the component of one rule has cost.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct ComponentActivity {
    pub name: String,
    /// Where the pipeline names it.
    pub line: usize,
    /// The rows that it was given.
    pub rows: u64,
    /// In all its calls, of which several may run at once.
    pub seconds: f64,
    /// Of its largest instance.
    pub peak_memory_bytes: u64,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct SourceActivity {
    pub table: String,
    pub rows_read: u64,
    pub rows_rejected: u64,
    /// The source's estimate, while the table is being copied.
    pub rows_expected: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct TargetActivity {
    pub table: String,
    pub sink: String,
    pub rows_written: u64,
}
