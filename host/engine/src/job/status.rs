//! How far a job has come.

use anyhow::Result;
use millrace_model::{Position, TableId};

use super::Job;

pub struct Status {
    pub log_end: Position,
    /// One for each source table of each sink.
    pub tables: Vec<TableStatus>,
}

pub struct TableStatus {
    pub table: TableId,
    pub sink: String,
    pub is_backfilled: bool,
    /// `None` until the job has begun the table.
    pub position: Option<Position>,
    pub bytes_behind: Option<u64>,
}

impl Status {
    /// `None` for a job that does not read the log, and so keeps no checkpoint.
    pub async fn of(job: &mut Job) -> Result<Option<Status>> {
        let mut tables = Vec::<TableStatus>::new();
        for task in &job.tasks {
            if !task.scope.has_checkpoint() {
                return Ok(None);
            }
            for (id, entry) in
                task.checkpoint.tables.iter().filter(|(_, entry)| entry.phase.is_selected())
            {
                let position =
                    task.checkpoint.position_of(entry).filter(|_| !task.loaded.is_empty()).cloned();
                let bytes_behind =
                    match (tables.last().filter(|last| last.position == position), &position) {
                        (Some(last), _) => last.bytes_behind,
                        (None, Some(position)) => job.source.bytes_after(position).await?,
                        (None, None) => None,
                    };
                let (sink, is_backfilled) = (task.scope.name().into(), entry.phase.is_backfilled());
                tables.push(TableStatus {
                    table: id.clone(),
                    sink,
                    is_backfilled,
                    position,
                    bytes_behind,
                });
            }
        }
        Ok(Some(Status { log_end: job.source.log_end().await?, tables }))
    }
}
