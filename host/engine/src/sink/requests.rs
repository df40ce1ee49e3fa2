//! Requests for backfills. They wait in a list beside the job's checkpoint, so they reach whichever
//! process has the table: on another machine, on a server, or one that starts later.

use std::collections::BTreeSet;

use anyhow::Result;
use millrace_model::{StoredCheckpoint, TableId};
use serde::{Deserialize, Serialize};

use super::SinkTask;

const LIST: &str = "requests";
const FORMAT_VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Request {
    format_version: u64,
    table: TableId,
}

/// Each has a name of its own, so removing those that are served loses none that has come meanwhile.
#[derive(Default)]
pub(crate) struct Requests {
    pub(crate) tables: BTreeSet<TableId>,
    names: Vec<String>,
}

impl Requests {
    pub(crate) async fn post(task: &mut SinkTask, tables: &BTreeSet<TableId>) -> Result<()> {
        let mut entries = StoredCheckpoint::new();
        for table in tables.iter().cloned() {
            let request =
                serde_json::to_string(&Request { format_version: FORMAT_VERSION, table })?;
            entries.insert(uuid::Uuid::new_v4().to_string(), request);
        }
        task.client.post(&task.scope.companion_name(LIST), &entries).await
    }

    /// Those for this worker's tables.
    pub(crate) async fn read(task: &mut SinkTask) -> Result<Self> {
        let list = task.scope.companion_name(LIST);
        let entries: Vec<(_, Request)> =
            task.client.read_list(&list, "the list of requests", FORMAT_VERSION).await?;
        let mine = entries.into_iter().filter(|(_, request)| task.scope.selects(&request.table));
        let (names, tables) = mine.map(|(name, request)| (name, request.table)).unzip();
        Ok(Requests { tables, names })
    }

    /// Follows the commit of their backfills.
    pub(crate) async fn remove(self, task: &mut SinkTask) -> Result<()> {
        let entries = self.names.into_iter().map(|name| (name, String::new())).collect();
        task.client.post(&task.scope.companion_name(LIST), &entries).await
    }
}
