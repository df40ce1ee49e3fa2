//! How far a job has come.

use anyhow::Result;
use millrace_model::{Copied, Position, TableId};

use crate::Job;
use crate::state::Standing;

pub struct Status {
    pub log_end: Position,
    /// One for each source table of each sink.
    pub tables: Vec<TableStatus>,
}

pub struct TableStatus {
    pub table: TableId,
    pub sink: String,
    pub copied: Copied,
    /// `None` until the job has begun the table.
    pub position: Option<Position>,
    pub bytes_behind: Option<u64>,
}

impl Job {
    /// `None` for a job that does not read the log, and so keeps no progress.
    pub async fn status(&mut self) -> Result<Option<Status>> {
        let mut tables: Vec<TableStatus> = Vec::new();
        for branch in &self.branches {
            if branch.job.is_none() {
                return Ok(None);
            }
            let followed = branch.state.tables.iter().filter(|(_, entry)| {
                matches!(entry.standing, Standing::Followed | Standing::Away(_))
            });
            for (id, entry) in followed {
                let position =
                    branch.state.position(entry).filter(|_| !branch.found.is_empty()).cloned();
                let bytes_behind =
                    match (tables.last().filter(|last| last.position == position), &position) {
                        (Some(last), _) => last.bytes_behind,
                        (None, Some(position)) => self.source.bytes_after(position).await?,
                        (None, None) => None,
                    };
                tables.push(TableStatus {
                    table: id.clone(),
                    sink: branch.name().into(),
                    copied: entry.copied.clone(),
                    position,
                    bytes_behind,
                });
            }
        }
        Ok(Some(Status { log_end: self.source.log_end().await?, tables }))
    }
}
