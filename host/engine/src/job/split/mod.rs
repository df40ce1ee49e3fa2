//! A job's copy as tasks that need no coordinator.
//!
//! ```text
//! split:  save modes, a position in the log, shares -> the staging store
//! task:   one share -> the sinks, with a receipt in the same commit
//! commit: every receipt -> the output is published -> the log since the split evens the shares out
//! ```

mod begin;
mod commit;
mod shares;
mod task;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use millrace_model::{
    Diagnostic, ErrorKind, Position, RunOverrides, SourceTable, StagingStore, TableId,
};
use millrace_plan::{Pipeline, Target};
use serde::{Deserialize, Serialize};

use self::shares::Piece;
pub use self::task::Task;
use crate::checkpoint::{ComponentVersion, hash};
use crate::runtime::JobContext;
use crate::sink::{SinkTask, recipes};

/// Format 1 has the fingerprints and schemas of checkpoints before format 3.
const FORMAT_VERSION: u64 = 2;
const PLAN: &str = "plan.json";
const CHECKSUM: &str = "checksum";
const RECEIPT: &str = "receipt";

/// All that a task needs, apart from the variables and the files that lie beside this in the staging store.
#[derive(Serialize, Deserialize)]
pub struct Split {
    format_version: u64,
    id: String,
    /// The job's.
    pub name: String,
    /// The pipeline file's absolute path, which its sinks' paths are relative to.
    pub file: PathBuf,
    /// The job's own folder.
    pub folder: PathBuf,
    /// With `${ENV}` unexpanded.
    pub text: String,
    versions: Vec<ComponentVersion>,
    /// No task reads anything older.
    pub position: Position,
    tables: Vec<SourceTable>,
    /// For each sink.
    targets: Vec<Vec<Target>>,
    shares: Vec<Vec<Piece>>,
}

/// What a task commits with its rows.
#[derive(Serialize, Deserialize)]
struct Receipt {
    split: String,
    /// The exact position of its rows, if it has tables without a key.
    moment: Option<Position>,
    /// Where the log ended once it had read them.
    end: Position,
    /// Indices of the tables that were no longer as planned, and which it has left out.
    skipped: Vec<usize>,
    /// The name in the staging store of the rows that it has rejected.
    letters: Option<String>,
}

impl Split {
    /// `None` if nothing has been split there.
    pub async fn find(staging: &dyn StagingStore) -> Result<Option<Split>> {
        let Some(bytes) = fetch(staging, PLAN).await? else { return Ok(None) };
        let what = format!("the plan in {}", staging.location());
        let damaged = || Diagnostic::new(format!("{what} is damaged")).help(SPLIT_AGAIN);
        let mut json: serde_json::Value = serde_json::from_slice(&bytes).with_context(damaged)?;
        Diagnostic::check_format(&what, json["format_version"].as_u64(), FORMAT_VERSION)?;
        // One wrong digit in a key would leave rows to no task.
        let checksum = json.as_object_mut().and_then(|fields| fields.shift_remove(CHECKSUM));
        let is_intact = checksum.is_some_and(|checksum| checksum == hash(&json));
        serde_json::from_value(json).ok().filter(|_| is_intact).map(Some).with_context(damaged)
    }

    pub async fn read(staging: &dyn StagingStore) -> Result<Split> {
        Split::find(staging).await?.with_context(|| {
            Diagnostic::new(format!("there is no plan in {}", staging.location()))
                .help("run `millrace split FILE` first, with the same `--plan`")
                .with_kind(ErrorKind::Early)
        })
    }

    /// The pipeline, with its components and their files fetched into `scratch`.
    pub async fn pipeline(&self, staging: &dyn StagingStore, scratch: &Path) -> Result<Pipeline> {
        let base = self.file.parent().unwrap_or(Path::new("/"));
        let mut pipeline = Pipeline::parse(&self.text, base, RunOverrides::default())?;
        for (index, rule) in pipeline.components.iter_mut().enumerate() {
            // A script has been stored together with its interpreter.
            rule.python_code = None;
            for (number, path) in rule.paths_mut().enumerate() {
                let name = component_file(index, number);
                let content = fetch(staging, &name).await?.with_context(|| {
                    Diagnostic::new(format!("{name} is gone from {}", staging.location()))
                        .help(SPLIT_AGAIN)
                })?;
                *path = scratch.join(name);
                fs::write(&*path, content)
                    .with_context(|| format!("cannot write {}", path.display()))?;
            }
        }
        Ok(pipeline)
    }

    /// A task's tables, each with about how many of its rows.
    pub fn share(&self, index: usize) -> impl Iterator<Item = (TableId, u64)> {
        let pieces = self.shares.get(index).into_iter().flatten();
        pieces.map(|piece| (self.tables[piece.table].table.id.clone(), piece.rows))
    }

    /// The plan goes last, so that whoever finds it finds the rest.
    async fn store(&self, staging: &dyn StagingStore, job: &JobContext) -> Result<()> {
        for (index, rule) in job.pipeline.components.iter().enumerate() {
            store(staging, &component_file(index, 0), job.components.file(rule)?).await?;
            for (number, path) in rule.paths().enumerate().skip(1) {
                let content =
                    fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
                store(staging, &component_file(index, number), content).await?;
            }
        }
        let mut json = serde_json::to_value(self)?;
        json[CHECKSUM] = hash(&json).into();
        store(staging, PLAN, serde_json::to_vec(&json)?).await
    }

    /// Whether the sink still waits for this split's tasks.
    fn is_pending_in(&self, SinkTask { scope, client, checkpoint, .. }: &SinkTask) -> Result<bool> {
        let changed = |what: String| {
            let message = format!("{what} is not what it was at the split");
            Err(Diagnostic::new(message).help("give every step the same variables").into())
        };
        let job = &scope.job;
        for (index, version) in self.versions.iter().enumerate().take(job.pipeline.components.len())
        {
            if !job.components.has_version(index, version, &job.fingerprints)? {
                return changed(format!("{} or its config", job.components.name(index)));
            }
        }
        for (id, entry) in
            checkpoint.tables.iter().filter(|(_, entry)| entry.phase.has_begun_backfill())
        {
            if recipes::has_changed(scope, id, None, entry)? {
                return changed(format!("a variable in the rule of {id}"));
            }
        }
        match checkpoint.notes.split.as_ref().filter(|note| note.id == self.id) {
            Some(note) => Ok(!note.is_committed),
            None => Err(Diagnostic::new(format!(
                "the sink `{}` knows nothing of this plan: the split has not ended, or the job has started over",
                scope.name()
            ))
            .help(format!("every step must reach {}; if they do, run `millrace split` again", client.location()))
            .with_kind(ErrorKind::Early)
            .into()),
        }
    }

    /// What task `index` has committed to one sink.
    async fn receipt(&self, sink: &mut SinkTask, index: usize) -> Result<Option<Receipt>> {
        let entries = sink.client.read_checkpoint(&sink.scope.receipt_name(index)).await?;
        let receipt = entries.get(RECEIPT).map(|text| serde_json::from_str::<Receipt>(text));
        let damaged =
            || Diagnostic::new(format!("the receipt of task {index} is damaged")).help(SPLIT_AGAIN);
        Ok(receipt.transpose().with_context(damaged)?.filter(|receipt| receipt.split == self.id))
    }
}

const SPLIT_AGAIN: &str = "run `millrace split --restart`";

/// Number 0 is the component itself.
fn component_file(component: usize, number: usize) -> String {
    format!("component-{component}-{number}")
}

async fn fetch(staging: &dyn StagingStore, name: &str) -> Result<Option<Vec<u8>>> {
    staging.get(name).await.with_context(|| format!("cannot read {name} in {}", staging.location()))
}

async fn store(staging: &dyn StagingStore, name: &str, content: Vec<u8>) -> Result<()> {
    let stored = staging.put(name, content).await;
    stored.with_context(|| format!("cannot write {name} in {}", staging.location()))
}
