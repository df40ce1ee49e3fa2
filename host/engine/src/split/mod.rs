//! A job's copy as tasks that need no coordinator.
//!
//! ```text
//! split:  save modes, a place in the log, shares -> the shelf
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
use millrace_model::{Amendments, Cause, Diagnostic, Position, Shelf, SourceTable, TableId};
use millrace_plan::{Pipeline, Target};
use serde::{Deserialize, Serialize};

use self::shares::Piece;
pub use self::task::Task;
use crate::branch::Branch;
use crate::recipe::Version;
use crate::state::hash;

const FORMAT_VERSION: u64 = 1;
const PLAN: &str = "plan.json";
const CHECKSUM: &str = "checksum";
const RECEIPT: &str = "receipt";

/// All that a task needs, apart from the variables and the files that lie beside this on the shelf.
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
    versions: Vec<Version>,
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
    /// That of its rows, if it has tables without a key.
    moment: Option<Position>,
    /// Where the log ended once it had read them.
    end: Position,
    /// Indices of the tables that were no longer as planned, and which it has left out.
    skipped: Vec<usize>,
    /// The name on the shelf of the rows that it has rejected.
    letters: Option<String>,
}

impl Split {
    /// `None` if nothing has been split there.
    pub async fn find(shelf: &dyn Shelf) -> Result<Option<Split>> {
        let Some(bytes) = fetch(shelf, PLAN).await? else { return Ok(None) };
        let what = format!("the plan in {}", shelf.location());
        let damaged = || Diagnostic::new(format!("{what} is damaged")).help(SPLIT_AGAIN);
        let mut json: serde_json::Value = serde_json::from_slice(&bytes).with_context(damaged)?;
        Diagnostic::check_format(&what, json["format_version"].as_u64(), FORMAT_VERSION)?;
        // One wrong digit in a key would leave rows to no task.
        let stored = json.as_object_mut().and_then(|own| own.shift_remove(CHECKSUM));
        let is_intact = stored.is_some_and(|stored| stored == hash(&json));
        serde_json::from_value(json).ok().filter(|_| is_intact).map(Some).with_context(damaged)
    }

    pub async fn read(shelf: &dyn Shelf) -> Result<Split> {
        Split::find(shelf).await?.with_context(|| {
            Diagnostic::new(format!("there is no plan in {}", shelf.location()))
                .help("run `millrace split FILE` first, with the same `--plan`")
                .because(Cause::Early)
        })
    }

    /// The pipeline, with its components and their files fetched into `scratch`.
    pub async fn pipeline(&self, shelf: &dyn Shelf, scratch: &Path) -> Result<Pipeline> {
        let base = self.file.parent().unwrap_or(Path::new("/"));
        let mut pipeline = Pipeline::parse(&self.text, base, Amendments::default())?;
        for (index, rule) in pipeline.components.iter_mut().enumerate() {
            for (number, path) in rule.paths_mut().enumerate() {
                let name = component_file(index, number);
                let content = fetch(shelf, &name).await?.with_context(|| {
                    Diagnostic::new(format!("{name} is gone from {}", shelf.location()))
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
    async fn store(&self, shelf: &dyn Shelf, pipeline: &Pipeline) -> Result<()> {
        for (index, rule) in pipeline.components.iter().enumerate() {
            for (number, path) in rule.paths().enumerate() {
                let content =
                    fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
                store(shelf, &component_file(index, number), content).await?;
            }
        }
        let mut json = serde_json::to_value(self)?;
        json[CHECKSUM] = hash(&json).into();
        store(shelf, PLAN, serde_json::to_vec(&json)?).await
    }

    /// Whether the sink still waits for this split's tasks.
    fn is_pending_in(&self, branch: &Branch) -> Result<bool, Diagnostic> {
        let components = &branch.shared.components;
        if let Some(index) = components.first_change(&self.versions) {
            let name = components.name(index);
            return Err(Diagnostic::new(format!(
                "{name} or its config is not what it was at the split"
            ))
            .help("give every step the same variables"));
        }
        match branch.state.notes.split.as_ref().filter(|note| note.id == self.id) {
            Some(note) => Ok(!note.is_committed),
            None => Err(Diagnostic::new(format!(
                "the sink `{}` knows nothing of this plan: the split has not ended, or the job has started over",
                branch.name()
            ))
            .help(format!("every step must reach {}; if they do, run `millrace split` again", branch.sink.location()))
            .because(Cause::Early)),
        }
    }
}

const SPLIT_AGAIN: &str = "run `millrace split --restart`";

/// Number 0 is the component itself.
fn component_file(component: usize, number: usize) -> String {
    format!("component-{component}-{number}")
}

async fn fetch(shelf: &dyn Shelf, name: &str) -> Result<Option<Vec<u8>>> {
    shelf.get(name).await.with_context(|| format!("cannot read {name} in {}", shelf.location()))
}

async fn store(shelf: &dyn Shelf, name: &str, content: Vec<u8>) -> Result<()> {
    let stored = shelf.put(name, content).await;
    stored.with_context(|| format!("cannot write {name} in {}", shelf.location()))
}

pub(crate) fn unfinished() -> Diagnostic {
    Diagnostic::new("the job has been split, and waits for its tasks")
        .help("run them and then `millrace commit`; `--restart` gives that up")
}

impl Branch {
    /// The name of a task's progress.
    fn task(&self, index: usize) -> String {
        format!("{}@task-{index}", self.crew.job())
    }

    async fn receipt(&mut self, split: &Split, index: usize) -> Result<Option<Receipt>> {
        let entries = self.sink.progress(&self.task(index)).await?;
        let receipt = entries.get(RECEIPT).map(|text| serde_json::from_str::<Receipt>(text));
        let damaged =
            || Diagnostic::new(format!("the receipt of task {index} is damaged")).help(SPLIT_AGAIN);
        Ok(receipt.transpose().with_context(damaged)?.filter(|receipt| receipt.split == split.id))
    }

    /// Its tasks must not write into a job that has started over.
    pub(crate) async fn abandon_split(&mut self) -> Result<()> {
        let Some(note) = self.abandoned.take() else { return Ok(()) };
        let entries = self.state.disowning(&note)?;
        self.load()?.commit(&entries).await?;
        for index in 0..note.tasks {
            self.fence(&self.task(index)).await?;
        }
        self.sink.release(&note.id, false).await
    }
}
