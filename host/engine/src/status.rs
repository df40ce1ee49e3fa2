//! How far a job has come.

use anyhow::Result;
use millrace_model::{Copied, Position};

use crate::Job;

pub struct Status {
    pub log_end: Position,
    /// One for each flow.
    pub tables: Vec<TableStatus>,
}

pub struct TableStatus {
    pub copied: Copied,
    /// `None` until the job has begun the table.
    pub position: Option<Position>,
    pub bytes_behind: Option<u64>,
}

impl Job {
    /// `None` for a job that does not read the log, and so keeps no progress.
    pub async fn status(&mut self) -> Result<Option<Status>> {
        let Some(course) = &self.course else { return Ok(None) };
        let mut tables: Vec<TableStatus> = Vec::new();
        for flow in course.flows() {
            let flow = Some(flow).filter(|_| !course.stored.is_empty());
            let position = flow.and_then(|flow| flow.position.clone());
            let bytes_behind =
                match (tables.last().filter(|last| last.position == position), &position) {
                    (Some(last), _) => last.bytes_behind,
                    (None, Some(position)) => self.source.bytes_after(position).await?,
                    (None, None) => None,
                };
            tables.push(TableStatus {
                copied: flow.map_or(Copied::Nothing, |flow| flow.copied.clone()),
                position,
                bytes_behind,
            });
        }
        Ok(Some(Status { log_end: self.source.log_end().await?, tables }))
    }
}
