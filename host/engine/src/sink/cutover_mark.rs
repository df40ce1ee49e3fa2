//! The mark that a cut-over leaves in a sink. A run that finds it stops, and no other begins.

use anyhow::Result;
use millrace_model::{Diagnostic, StoredCheckpoint, TableId};
use serde::{Deserialize, Serialize};

use super::SinkTask;

const FORMAT_VERSION: u64 = 1;
const ENTRY: &str = "mark";

/// In the order in which they come.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CutoverStage {
    /// The targets have been verified, and the job is being stopped. Nothing has been added to them.
    Stopping,
    /// An application may have written to them.
    HandedOver,
}

#[derive(Serialize, Deserialize)]
struct Mark {
    format_version: u64,
    stage: CutoverStage,
    /// Once they have all been dropped, the job may copy them anew.
    tables: Vec<TableId>,
}

fn list_name(task: &SinkTask) -> String {
    format!("{}@cutover", task.scope.job.name)
}

async fn read_mark(task: &mut SinkTask) -> Result<Option<Mark>> {
    if task.client.handover().is_none() {
        return Ok(None);
    }
    match task.client.read_list(&list_name(task), "the mark of a cut-over", FORMAT_VERSION).await {
        Ok(mut entries) => Ok(entries.pop().map(|(_, mark)| mark)),
        // A `snapshot` job needs no right to the table that holds the mark, and without it has made none.
        Err(error) if !task.scope.has_checkpoint() && error.is::<Diagnostic>() => Ok(None),
        Err(error) => Err(error),
    }
}

/// For a running job.
pub(crate) async fn is_set(task: &mut SinkTask) -> Result<bool> {
    Ok(read_mark(task).await?.is_some())
}

/// Enters the mark into the task's scope, unless its tables are gone.
pub(crate) async fn load(task: &mut SinkTask) -> Result<()> {
    if let Some(Mark { stage, tables, .. }) = read_mark(task).await? {
        task.scope.cutover = task.client.exist(&tables).await?.contains(&true).then_some(stage);
        task.has_lapsed_cutover = task.scope.cutover.is_none();
    }
    Ok(())
}

/// `None` removes the mark.
pub(crate) async fn set(task: &mut SinkTask, stage: Option<CutoverStage>) -> Result<()> {
    let tables = Vec::from_iter(task.dataflow.targets.keys().cloned());
    let mark = stage.map(|stage| {
        serde_json::to_string(&Mark { format_version: FORMAT_VERSION, stage, tables })
    });
    let entries = StoredCheckpoint::from([(ENTRY.into(), mark.transpose()?.unwrap_or_default())]);
    task.client.post(&list_name(task), &entries).await
}

/// For whatever would write.
pub(crate) fn refuse_if_set(task: &SinkTask) -> Result<(), Diagnostic> {
    let (problem, help) = match task.scope.cutover {
        None => return Ok(()),
        Some(CutoverStage::Stopping) => (
            "is being cut over",
            "run `millrace cutover` again, which finishes that or gives the sink back to the job",
        ),
        Some(CutoverStage::HandedOver) => (
            "has been cut over",
            "its tables are an application's now; to have them copied anew, drop them all there",
        ),
    };
    Err(Diagnostic::new(format!(
        "the sink `{}` {problem}, so the job writes no more",
        task.scope.name()
    ))
    .help(help))
}
