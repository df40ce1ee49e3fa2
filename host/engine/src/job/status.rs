//! How far a job has come, and what its archives hold.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use millrace_model::{KeyCursor, Position, Retention, TableId};

use super::Job;
use crate::backfill::phases;
use crate::runtime::BackfillProgress;
use crate::sink::archive::{self, ArchivedTable};
use crate::sink::requests::Requests;

pub struct Status {
    /// `None` for a job that does not read the log, and so has no tables to show.
    pub log_end: Option<Position>,
    pub retention: Retention,
    /// The time of the latest commit in seconds since 1970, if it is recent and its run has not ended in order.
    pub heartbeat: Option<u64>,
    /// One for each source table of each sink.
    pub tables: Vec<TableStatus>,
    pub archive: Vec<ArchiveStatus>,
}

pub struct TableStatus {
    pub table: TableId,
    pub sink: String,
    /// `None` once its targets have all its rows.
    pub backfill: Option<BackfillProgress>,
    /// All its rows are written, and its targets are being swept or checked.
    pub is_in_review: bool,
    /// A user has asked for a backfill that no run has begun.
    pub is_requested: bool,
    /// `None` until the job has begun the table.
    pub position: Option<Position>,
    pub bytes_behind: Option<u64>,
}

pub struct ArchiveStatus {
    pub sink: String,
    pub archived: ArchivedTable,
    pub bytes: Option<u64>,
}

impl Status {
    pub async fn of(job: &mut Job) -> Result<Status> {
        let mut archive = Vec::new();
        for task in &mut job.tasks {
            for archived in archive::list(task).await? {
                let bytes = task.client.size(&archived.table).await?;
                archive.push(ArchiveStatus { sink: task.scope.name().into(), archived, bytes });
            }
        }
        if !job.tasks.iter().all(|task| task.scope.has_checkpoint()) {
            return Ok(Status {
                log_end: None,
                retention: Retention::default(),
                heartbeat: None,
                tables: Vec::new(),
                archive,
            });
        }
        let tables = tables_of(job).await?;
        let (retention, heartbeat) = (job.source.retention().await?, job.heartbeat());
        Ok(Status {
            log_end: Some(job.source.log_end().await?),
            retention,
            heartbeat,
            tables,
            archive,
        })
    }
}

async fn tables_of(job: &mut Job) -> Result<Vec<TableStatus>> {
    let wanted = job.tasks.iter().flat_map(|task| task.checkpoint.needing_backfill());
    let estimates = job.estimate(&wanted.map(|(id, _)| id.clone()).collect()).await?;
    let mut tables = Vec::<TableStatus>::new();
    for task in &mut job.tasks {
        let requested = Requests::read(task).await?.tables;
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
            let backfill = (!entry.phase.is_backfilled())
                .then(|| phases::progress(&entry.phase, estimates.get(id).copied()));
            tables.push(TableStatus {
                table: id.clone(),
                sink: task.scope.name().into(),
                is_in_review: backfill.is_some() && entry.phase.cursor() == KeyCursor::End,
                is_requested: requested.contains(id)
                    || entry.phase.tracked().is_some_and(|tracked| tracked.missed.is_some()),
                backfill,
                position,
                bytes_behind,
            });
        }
    }
    Ok(tables)
}

impl Job {
    /// How many rows the source expects in those of `tables` that exist.
    pub(super) async fn estimate(
        &mut self,
        tables: &BTreeSet<TableId>,
    ) -> Result<BTreeMap<TableId, u64>> {
        if tables.is_empty() {
            return Ok(BTreeMap::new());
        }
        let described = self.source.describe_existing(tables).await?.tables;
        Ok(described.into_iter().map(|source| (source.table.id, source.estimated_rows)).collect())
    }
}
