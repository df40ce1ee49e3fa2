//! What a job's sinks of files offer to their readers. The job must have been planned for
//! [`crate::Purpose::Inspect`].

use std::collections::BTreeSet;
use std::iter::zip;

use anyhow::Result;
use millrace_model::{Compaction, Diagnostic, TableId, Views, nearest};
use serde::Serialize;

use super::Job;

/// Something about one target in one sink.
#[derive(Serialize)]
pub struct FolderReport<T> {
    pub sink: String,
    pub table: String,
    #[serde(flatten)]
    pub detail: T,
}

fn report<T>(sink: &str, id: &TableId, detail: T) -> FolderReport<T> {
    FolderReport { sink: sink.into(), table: id.to_string(), detail }
}

impl Job {
    pub fn views(&mut self) -> Vec<FolderReport<Views>> {
        let mut views = Vec::new();
        for task in &mut self.tasks {
            let Some(folders) = task.client.folders() else { continue };
            for (id, placed) in &task.dataflow.targets {
                let shard = task.dataflow.sources_of(placed).find_map(|branch| branch.shard(id));
                let detail =
                    folders.views(&placed.placement, shard.as_ref().map(|shard| &*shard.column));
                views.push(report(task.scope.name(), id, detail));
            }
        }
        views
    }

    /// The targets with these names, or without any all of them.
    pub async fn compact(&mut self, names: &[String]) -> Result<Vec<FolderReport<Compaction>>> {
        let mut known = BTreeSet::new();
        for task in &mut self.tasks {
            if task.client.folders().is_some() {
                known.extend(task.dataflow.targets.keys().map(ToString::to_string));
            }
        }
        if known.is_empty() {
            return Err(Diagnostic::new("the pipeline has no sink of files")
                .help("Iceberg's tables are compacted as they are written")
                .into());
        }
        if let Some(name) = names.iter().find(|name| !known.contains(*name)) {
            let help = format!("the nearest tables are {}", nearest(name, known, 3).join(", "));
            return Err(Diagnostic::new(format!("the job writes no files for {name}"))
                .help(help)
                .into());
        }
        let mut reports = Vec::new();
        for task in &mut self.tasks {
            let Some(folders) = task.client.folders() else { continue };
            let targets = task
                .dataflow
                .targets
                .values()
                .filter(|placed| names.is_empty() || names.contains(&placed.id().to_string()));
            let tables = Vec::from_iter(targets.map(|placed| placed.placement.clone()));
            let compactions = zip(&tables, folders.compact(&tables).await?);
            reports.extend(
                compactions.map(|(placement, detail)| {
                    report(task.scope.name(), &placement.table.id, detail)
                }),
            );
        }
        Ok(reports)
    }
}
