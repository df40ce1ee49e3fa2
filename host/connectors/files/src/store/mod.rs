//! Where files are kept. All paths are below the sink's, with `/` between their parts.

mod journal;
mod local;
pub(crate) mod s3;
mod staging;

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use millrace_model::{Confinement, Diagnostic, Options, StoredCheckpoint};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(crate) const JOBS: &str = ".millrace-jobs";
/// A file without content in a table's folder. Spark and Hive pass over names that start so.
pub(crate) const MARKER: &str = "_millrace";
const STAGING: &str = ".millrace-staging";
const MANIFEST: &str = "manifest.json";
/// Of manifests and of jobs' files.
const FORMAT_VERSION: u64 = 2;

#[async_trait]
pub(crate) trait Store: Send + Sync {
    fn root(&self) -> String;

    /// Fails if the store cannot be reached, or holds a commit that cannot be finished.
    async fn check(&self) -> Result<()>;

    /// The names of the folders in `parent`.
    async fn folders(&self, parent: &str) -> Result<Vec<String>>;

    async fn exists(&self, folder: &str) -> Result<bool>;

    async fn create(&self, folder: &str) -> Result<()>;

    /// Every file below `folder`, with those that are committed and not in place yet.
    async fn list(&self, folder: &str) -> Result<Vec<String>>;

    async fn fetch(&self, path: &str) -> Result<File>;

    /// The files below `folder` that are in place, each with its bytes.
    async fn sizes(&self, folder: &str) -> Result<Vec<(String, u64)>>;

    /// While the result lives, no compaction replaces files of this table's folder, where the store can see to that.
    async fn hold(&self, _folder: &str) -> Result<Option<File>> {
        Ok(None)
    }

    /// Removes `files` and the folders that they leave empty below `folder`, and perhaps that too.
    async fn remove(&self, folder: &str, files: Vec<String>, with_folder: bool) -> Result<()>;

    /// Moves files, whose paths are both below the sink's. Is safe to do again.
    async fn rename(&self, renames: Vec<Rename>) -> Result<()>;

    fn can_exchange(&self) -> bool;

    /// Gives `folder` the files of `shadow` in one step, and `shadow` the old ones. Does nothing
    /// if that is done already.
    async fn exchange(&self, shadow: &str, folder: &str) -> Result<()>;

    /// What the job with this file has committed.
    async fn checkpoint(&self, job_file: &str) -> Result<StoredCheckpoint>;

    /// Finishes what dead runs have committed, and takes the lease of the job with this name and file.
    async fn begin(&self, job: Option<(&str, String)>) -> Result<Box<dyn Transaction>>;
}

/// One run's writing.
#[async_trait]
pub(crate) trait Transaction: Send + Sync {
    /// Sorts by time, and differs between runs.
    fn run(&self) -> &str;

    /// A local folder in which files are written.
    fn scratch(&self) -> &Path;

    /// Sees to it that a finished file of that folder is durable by the next commit.
    async fn stage(&self, name: &str) -> Result<()>;

    /// Publishes staged files, all or none, together with the job's checkpoint.
    async fn commit(&self, renames: Vec<Rename>, entries: &StoredCheckpoint) -> Result<()>;

    /// Publishes staged files in a table's `folder`, in the place of the `replaced` ones. A store that
    /// [`Store::can_exchange`] does that in one step. Any other removes those afterwards, also after a crash.
    async fn replace(
        &self,
        folder: &str,
        renames: Vec<Rename>,
        replaced: Vec<String>,
    ) -> Result<()>;

    /// Removes what is not committed.
    async fn close(&self) -> Result<()>;
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Rename {
    /// Below the run's staging folder.
    pub(crate) from: String,
    /// Below the sink's path.
    pub(crate) to: String,
}

/// The bucket and prefix of a path in S3.
pub(crate) fn in_s3(path: &str) -> Option<&str> {
    ["s3://", "s3a://"].iter().find_map(|scheme| path.strip_prefix(scheme))
}

pub(crate) async fn open(options: &Options) -> Result<Arc<dyn Store>, Diagnostic> {
    if let Some(path) = options.text("path").and_then(in_s3) {
        return Ok(Arc::new(s3::S3::new(path, options).await?));
    }
    if let Some(idle) = Confinement::S3_KEYS.iter().find_map(|key| options.get(key)) {
        return Err(Diagnostic::new(format!("`{}` has no effect on a local path", idle.key))
            .help("write `path: s3://bucket/prefix`")
            .at(idle.key_location));
    }
    let root = options.output_path("path")?;
    if root.is_file() {
        return Err(options.required("path")?.invalid("a folder, but it names a file"));
    }
    Ok(Arc::new(local::Local(root)))
}

fn new_run() -> Result<String> {
    Ok(format!(
        "{}-{}",
        SystemTime::now().duration_since(UNIX_EPOCH)?.as_micros(),
        std::process::id()
    ))
}

/// Reads a document that lists renames, which must not lead out of the sink's path.
fn parse_manifest<T: DeserializeOwned>(
    bytes: &[u8],
    name: &str,
    renames: impl Fn(&T) -> &[Rename],
) -> Result<T> {
    let damaged = || format!("{name} is damaged; remove it to discard that job's files");
    let json: serde_json::Value = serde_json::from_slice(bytes).with_context(damaged)?;
    Diagnostic::check_format(name, json["format_version"].as_u64(), FORMAT_VERSION)?;
    let manifest = serde_json::from_value(json).with_context(damaged)?;
    let stays_below = |path: &String| path.split('/').all(|part| !["", ".", ".."].contains(&part));
    ensure!(
        renames(&manifest)
            .iter()
            .all(|rename| stays_below(&rename.from) && stays_below(&rename.to)),
        damaged()
    );
    Ok(manifest)
}
