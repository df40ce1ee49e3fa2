//! Merges a table's small files. Each row stays as it is, in a file with the same columns.

use std::collections::BTreeMap;
use std::fs::File;

use anyhow::{Context, Result};
use async_trait::async_trait;
use millrace_model::{Compaction, Folders, Placement, Views};
use tokio::task::block_in_place;

use crate::store::{Rename, Transaction};
use crate::{FileSink, folders, views};

/// The lease that keeps two compactions from merging the same files.
const LEASE: &str = "@compaction";
/// A file is small below this part of `file-size`. So a row is not written again at every compaction for long.
const SMALL_PART: u64 = 4;
const NOT_ATOMIC: &str =
    "S3 cannot replace files in one step, and rows that are there twice would count twice";

#[async_trait]
impl Folders for FileSink {
    fn views(&self, table: &Placement, shard_column: Option<&str>) -> Views {
        views::views(table, (self.store.root(), &self.format), self.is_change_log, shard_column)
    }

    async fn compact(&mut self, tables: &[Placement]) -> Result<Vec<Compaction>> {
        let transaction = self.begin(Some(LEASE)).await?;
        let work = async {
            let mut compactions = Vec::new();
            for (index, table) in tables.iter().enumerate() {
                let compaction = self.compact_table(&*transaction, table, index).await;
                compactions.push(compaction.with_context(|| {
                    format!("cannot compact {} in {}", table.table.id, self.store.root())
                })?);
            }
            Ok(compactions)
        };
        let compactions = work.await;
        transaction.close().await.and(compactions)
    }
}

impl FileSink {
    async fn compact_table(
        &self,
        transaction: &dyn Transaction,
        table: &Placement,
        index: usize,
    ) -> Result<Compaction> {
        let (extension, mut files) =
            (self.format.extension(), self.store.sizes(&table.name).await?);
        files.retain(|(path, _)| folders::is_data(path, extension));
        let mut compaction =
            Compaction { files_before: files.len(), files_after: files.len(), skipped: None };
        // The entries of a change log with a key have numbers, so their repeats do no harm.
        if !self.store.can_exchange() && (!self.is_change_log || table.table.schema.key.is_none()) {
            return Ok(Compaction { skipped: Some(NOT_ATOMIC), ..compaction });
        }
        files.retain(|(path, bytes)| {
            folders::is_ours(path, extension) && *bytes < self.file_bytes / SMALL_PART
        });
        files.sort();
        let (mut renames, mut replaced) = (Vec::new(), Vec::new());
        for group in self.groups(files).await?.into_iter().filter(|group| group.len() > 1) {
            let from = format!("{index}-{}.staged", renames.len());
            let mut merger = self.format.merger(File::create(transaction.scratch().join(&from))?);
            for path in &group {
                let file = self.store.fetch(path).await?;
                block_in_place(|| merger.append(file))
                    .with_context(|| format!("cannot read {path}"))?;
            }
            block_in_place(|| merger.finish())?;
            transaction.stage(&from).await?;
            renames.push(Rename {
                from,
                to: folders::merged(&group[group.len() - 1], transaction.run()),
            });
            compaction.files_after -= group.len() - 1;
            replaced.extend(group);
        }
        if !renames.is_empty() {
            transaction.replace(&table.name, renames, replaced).await?;
        }
        Ok(compaction)
    }

    /// Files of one folder that have the same columns, and about `file-size` between them.
    async fn groups(&self, files: Vec<(String, u64)>) -> Result<Vec<Vec<String>>> {
        let (mut open, mut groups) = (BTreeMap::<_, (Vec<String>, u64)>::new(), Vec::new());
        for (path, bytes) in files {
            let file = self.store.fetch(&path).await?;
            let layout = block_in_place(|| self.format.layout(file))
                .with_context(|| format!("cannot read {path}"))?;
            let (group, total) = open
                .entry((path[..path.len() - folders::file_name(&path).len()].to_owned(), layout))
                .or_default();
            if *total + bytes > self.file_bytes {
                groups.push(std::mem::take(group));
                *total = 0;
            }
            group.push(path);
            *total += bytes;
        }
        Ok(groups.into_iter().chain(open.into_values().map(|(group, _)| group)).collect())
    }
}
