//! What the server and a worker tell each other.
//!
//! A worker reads one [`WorkerRequest`] as a line on standard input, and ends when that is closed. It writes
//! its result to standard output, and log lines and `{"activity": ...}` lines to standard error.

use std::collections::BTreeMap;
use std::path::PathBuf;

use millrace_model::{Confinement, RunOverrides};
use serde::{Deserialize, Serialize};

/// The hidden subcommand that makes this program a worker.
pub const WORKER_COMMAND: &str = "worker";

/// Has no `Debug`, because it holds secrets.
#[derive(Serialize, Deserialize)]
pub struct WorkerRequest {
    pub task: Task,
    /// The tenant's. The worker gives up all other files.
    pub folder: PathBuf,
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
    /// Attaches a script to the interpreter in the file `component`.
    Link { script: PathBuf, component: PathBuf },
    /// `guest test`, with these arguments.
    TryComponent(Vec<String>),
    /// Connects with these settings, as a source or sink would. S3 needs a bucket to look at.
    TestConnection { r#type: String, settings: BTreeMap<String, String>, bucket: Option<String> },
    /// Tries the pipeline as a reload does, with these flags of `millrace reload`.
    Rehearse { running_text: String, flags: Vec<String> },
    /// Posts JSON to an address. Without a body, it only checks that the tenant may.
    Notify { url: String, body: Option<serde_json::Value> },
    /// A command and its flags, without the file. The result is JSON unless it `is_text`.
    Command { arguments: Vec<String>, is_text: bool },
}
