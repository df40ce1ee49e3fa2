//! The list of the tables in a sink's archive. All jobs of the sink keep it beside their checkpoints.

use std::iter::zip;

use anyhow::Result;
use millrace_model::{Alteration, Archival, StoredCheckpoint, TableId};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Scope, SinkTask};
use crate::checkpoint::hash;
use crate::runtime::now;

/// The list is stored like the checkpoint of a job with this name.
const LIST: &str = "@archive";
const FORMAT_VERSION: u64 = 1;
/// With its digest and a sink's own suffix, a name stays within PostgreSQL's 63 bytes.
const STEM_BYTES: usize = 42;

#[derive(Clone, Serialize, Deserialize)]
pub struct ArchivedTable {
    format_version: u64,
    job: String,
    pub table: TableId,
    /// Where its rows come from.
    pub target: TableId,
    pub cause: Cause,
    /// `None` if it has all that the target had.
    pub columns: Option<Vec<String>>,
    /// In seconds since 1970.
    pub time: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Dropped,
    Emptied,
    ColumnsChanged,
    /// A copy has found that the source no longer gives these rows.
    RowsGone,
}

/// The same `occasion` gives the same name.
pub(crate) fn name_for(scope: &Scope, target: &TableId, occasion: &serde_json::Value) -> TableId {
    let stem = format!("{}_{}", target.database, target.table);
    let digest = hash(&json!([scope.job.name, target, occasion]));
    let name = format!("{}_{digest:.12}", &stem[..stem.floor_char_boundary(STEM_BYTES)]);
    TableId::new(scope.capabilities.archive, name)
}

/// Comes before the table is made, so that none is left out of the list.
pub(crate) async fn record(task: &mut SinkTask, archival: &Archival, cause: Cause) -> Result<()> {
    let Archival { table: target, to, columns, .. } = archival.clone();
    task.scope.warn([format!("what {target} loses is kept in {to}")]);
    let (job, name) = (task.scope.job.name.clone(), hash(&json!(to)));
    let entry = ArchivedTable {
        format_version: FORMAT_VERSION,
        job,
        table: to,
        target,
        cause,
        columns,
        time: now(),
    };
    task.client.post(LIST, &[(name, serde_json::to_string(&entry)?)].into()).await
}

/// This job's entries by their names, the oldest first. A user may have dropped their tables.
async fn entries(task: &mut SinkTask) -> Result<Vec<(String, ArchivedTable)>> {
    if task.scope.appends() || !task.ownership.is_recorded {
        return Ok(Vec::new());
    }
    let mut entries: Vec<(_, ArchivedTable)> =
        task.client.read_list(LIST, "the list of archived tables", FORMAT_VERSION).await?;
    entries.retain(|(_, entry)| entry.job == task.scope.job.name);
    entries.sort_by_key(|(_, entry)| entry.time);
    Ok(entries)
}

/// This job's tables, the oldest first.
pub(crate) async fn list(task: &mut SinkTask) -> Result<Vec<ArchivedTable>> {
    let entries = entries(task).await?;
    let tables = Vec::from_iter(entries.iter().map(|(_, entry)| entry.table.clone()));
    let exist = if tables.is_empty() { Vec::new() } else { task.client.exist(&tables).await? };
    Ok(zip(entries, exist).filter_map(|((_, entry), exists)| exists.then_some(entry)).collect())
}

/// Drops this job's tables that are older than `archive-retention`. Comes between two commits.
pub(crate) async fn expire(task: &mut SinkTask) -> Result<()> {
    let Some(retention) = task.scope.rule().archive_retention else { return Ok(()) };
    let mut obsolete = StoredCheckpoint::new();
    for (name, entry) in entries(task).await? {
        let is_mine = task.scope.belongs_to(task.scope.worker, &entry.target);
        if is_mine && entry.time + retention.as_secs() <= now() {
            task.client.alter(&Alteration::Drop(entry.table.clone())).await?;
            tracing::info!(
                "{} is older than `archive-retention`, and has been dropped",
                entry.table
            );
            obsolete.insert(name, String::new());
        }
    }
    if obsolete.is_empty() { Ok(()) } else { task.client.post(LIST, &obsolete).await }
}
