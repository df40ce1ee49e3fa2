//! Removes a target's stale rows, a few at a time, so that the log goes on in between.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::{BooleanArray, RecordBatch};
use arrow_select::filter::filter_record_batch;
use millrace_model::{
    Archival, Change, ChangeBatch, Fate, Operation, Placement, Retracted, Retraction, Schema,
    Shard, Table, TableId, Writer,
};
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::marks::{Marks, fingerprints, folded_fingerprints};
use super::search::{Search, StaleRows};
use crate::operators::PlacedTarget;
use crate::operators::collisions::Fingerprint;
use crate::runtime::{cpu, scanned};
use crate::sink::archive::{self, Cause};
use crate::sink::write::{delete, write};
use crate::sink::{Ownership, SinkTask};

/// Which of a target's rows a sweep is for.
pub(super) struct Extent {
    /// Each with what tells its rows from those of other sources.
    pub(super) sources: Vec<(TableId, Option<Shard>)>,
    /// The column that marks a softly deleted row with `-`.
    pub(super) spared: Option<String>,
}

pub(super) enum Sweep {
    Scan(Box<ScanSweep>),
    /// The shards that are left, and the retraction of the one before.
    Retract(Extent, Option<Box<dyn Retraction>>),
}

pub(super) enum Outcome {
    Unfinished,
    Done,
    /// Another job has come to the target, so nothing more is removed.
    Shared,
    /// The target has rows without a mark, and lacks rows that have one. It may spell keys in
    /// its own way, so nothing has been removed.
    Mismatch,
}

pub(super) struct ScanSweep {
    marks: Arc<Marks>,
    sources: Vec<(TableId, Option<Shard>)>,
    searching: JoinSet<Result<Option<StaleRows>>>,
    _cancel: DropGuard,
    stale: Option<StaleRows>,
    /// The keys that the log has changed since the search began, both exact and folded.
    changed: HashSet<Fingerprint>,
    /// The table for the rows, and the target's columns that it has.
    archive: Option<(Placement, Vec<usize>)>,
}

impl Sweep {
    pub(super) fn start(task: &SinkTask, marks: &Arc<Marks>, extent: Extent) -> Result<Self> {
        let Some(present) = marks.records().present.take() else {
            return Ok(Sweep::Retract(extent, None));
        };
        let (schema, cancel) = (marks.placed.schema(), CancellationToken::new());
        let shards = Vec::from_iter(extent.sources.iter().filter_map(|(_, shard)| shard.as_ref()));
        let names = BTreeSet::from_iter(shards.iter().map(|shard| shard.source.clone().into()));
        let search = Search {
            marks: marks.clone(),
            present,
            scanner: task.client.scanner_of(&marks.placed)?,
            shards: shards
                .first()
                .and_then(|shard| schema.position(&shard.column))
                .zip(Some(names)),
            spared: extent.spared.and_then(|column| schema.position(&column)),
            folder: task.scope.job.folder.clone(),
            cancel: cancel.clone(),
        };
        let mut searching = JoinSet::new();
        cpu::spawn_on_thread(&mut searching, search.run());
        let (marks, _cancel) = (marks.clone(), cancel.drop_guard());
        let (stale, changed, archive) = Default::default();
        Ok(Sweep::Scan(Box::new(ScanSweep {
            marks,
            sources: extent.sources,
            searching,
            _cancel,
            stale,
            changed,
            archive,
        })))
    }

    /// The log gives the target these rows, or takes them away.
    pub(super) async fn note_changes(
        &mut self,
        writer: &mut dyn Writer,
        rows: &RecordBatch,
    ) -> Result<()> {
        if let Sweep::Scan(sweep) = self {
            let Marks { placed, identity, .. } = &*sweep.marks;
            sweep.changed.extend(fingerprints(placed, rows, identity));
            sweep.changed.extend(folded_fingerprints(writer, placed, rows).await?);
        }
        Ok(())
    }

    /// Works until `deadline`, and waits for its scan until `wait_until`. All before must have been
    /// committed.
    pub(super) async fn advance(
        &mut self,
        task: &mut SinkTask,
        placed: &PlacedTarget,
        [wait_until, deadline]: [Instant; 2],
    ) -> Result<Outcome> {
        match self {
            Sweep::Scan(sweep) => sweep.advance(task, wait_until, deadline).await,
            Sweep::Retract(extent, open) => loop {
                let retraction = match open {
                    Some(retraction) => retraction,
                    None if extent.sources.is_empty() => return Ok(Outcome::Done),
                    None if has_gained_rival(task, placed, &extent.sources).await? => {
                        return Ok(Outcome::Shared);
                    }
                    None => open.insert(retract_next(task, placed, extent).await?),
                };
                let is_done =
                    retraction.advance(deadline.saturating_duration_since(Instant::now())).await?;
                task.commit().await?;
                if !is_done {
                    return Ok(Outcome::Unfinished);
                }
                *open = None;
            },
        }
    }
}

/// Whether another job has come to the rows of `sources` during the backfill. To be asked once the rows
/// to remove are settled: a job enters the list of writers before it writes.
async fn has_gained_rival(
    task: &mut SinkTask,
    placed: &PlacedTarget,
    sources: &[(TableId, Option<Shard>)],
) -> Result<bool> {
    let (ownership, id) = (Ownership::read(&task.scope, &mut task.client).await?, placed.id());
    let rival =
        sources.iter().find_map(|(_, shard)| ownership.rival(&task.scope, id, shard.as_ref()));
    let obstacle = rival.map(|rival| rival.as_obstacle());
    task.scope
        .warn(obstacle.map(|why| format!("the backfill removes no row from {id}, since {why}")));
    Ok(rival.is_some())
}

async fn retract_next(
    task: &mut SinkTask,
    placed: &PlacedTarget,
    extent: &mut Extent,
) -> Result<Box<dyn Retraction>> {
    let (source, shard) = extent.sources.pop().context("no shard is left")?;
    // Without a shard column, the sources have one bookmark between them.
    extent.sources.retain(|_| shard.is_some());
    let entry = task.checkpoint.targets.get(placed.id()).context("the target is gone")?;
    let rows = Retracted {
        since: entry.complete_since.as_deref(),
        before: Some(
            entry.bookmarks.get(&source.to_string()).context("the backfill has no bookmark")?,
        ),
        shard: shard.as_ref(),
        spared: extent.spared.as_deref(),
    };
    task.client.retractor()?.retract(&placed.placement, rows).await
}

impl ScanSweep {
    async fn advance(
        &mut self,
        task: &mut SinkTask,
        wait_until: Instant,
        deadline: Instant,
    ) -> Result<Outcome> {
        if self.stale.is_none() {
            let Ok(searched) = timeout_at(wait_until, self.searching.join_next()).await else {
                return Ok(Outcome::Unfinished);
            };
            let Some(stale) = searched.transpose()?.transpose()?.flatten() else {
                return Ok(Outcome::Done);
            };
            if has_gained_rival(task, &self.marks.placed, &self.sources).await? {
                return Ok(Outcome::Shared);
            }
            if stale.missing.iter().any(|key| !self.changed.contains(key)) {
                return Ok(Outcome::Mismatch);
            }
            self.stale = Some(stale);
        }
        while let Some(rows) = self.next_rows(task).await? {
            if rows.num_rows() > 0 {
                self.archive(task, &rows).await?;
                remove(task, &self.marks.placed, rows).await?;
            }
            if Instant::now() >= deadline {
                return Ok(Outcome::Unfinished);
            }
        }
        Ok(Outcome::Done)
    }

    /// Without those whose key the log has changed meanwhile.
    async fn next_rows(&mut self, task: &mut SinkTask) -> Result<Option<RecordBatch>> {
        let placed = &self.marks.placed;
        let rows =
            self.stale.as_mut().map(|stale| stale.rows.take()).transpose()?.unwrap_or_default();
        if rows.is_empty() {
            return Ok(None);
        }
        let rows =
            scanned::to_batch(placed.schema(), &Vec::from_iter(rows.iter().map(Vec::as_slice)))
                .with_context(|| format!("cannot read {} in {}", placed.id(), placed.location))?;
        if self.changed.is_empty() {
            return Ok(Some(rows));
        }
        let keys = folded_fingerprints(task.client.writer()?, placed, &rows).await?;
        let is_stale =
            BooleanArray::from_iter(keys.iter().map(|key| Some(!self.changed.contains(key))));
        Ok(Some(filter_record_batch(&rows, &is_stale)?))
    }

    async fn archive(&mut self, task: &mut SinkTask, rows: &RecordBatch) -> Result<()> {
        if !task.scope.archives_swept_rows() || self.marks.placed.history.is_some() {
            return Ok(());
        }
        let (placement, columns) = match &mut self.archive {
            Some(archive) => archive,
            none => none.insert(create_archive(task, &self.marks.placed).await?),
        };
        let batch = ChangeBatch::uniform(rows.project(columns)?, Change::UNLOGGED);
        let written = task.client.writer()?.write(placement, &batch).await;
        written.with_context(|| {
            format!("cannot write {} to {}", placement.table.id, task.client.location())
        })?;
        // Where tables commit one by one, the rows must be in the archive before they leave the target.
        task.commit().await
    }
}

async fn create_archive(
    task: &mut SinkTask,
    placed: &PlacedTarget,
) -> Result<(Placement, Vec<usize>)> {
    // Looking keys up may have begun a transaction, which DDL would wait for.
    task.commit().await?;
    let exposed = task
        .checkpoint
        .targets
        .get(placed.id())
        .map(|entry| entry.exposed.clone())
        .unwrap_or_default();
    let schema =
        placed.schema().restricted(|column| !exposed.contains(&column.name.to_lowercase()));
    let names = Vec::from_iter(schema.columns.iter().map(|column| column.name.clone()));
    let columns = names.iter().filter_map(|name| placed.schema().position(name)).collect();
    let to = archive::name_for(&task.scope, placed.id(), &json!(uuid::Uuid::new_v4().to_string()));
    let table = Table { id: to.clone(), schema: Schema { indexes: Vec::new(), ..schema } };
    let placement = task.client.place(&[table]).await?.pop().context("the archive has no place")?;
    let archival = Archival {
        table: placed.id().clone(),
        to,
        columns: Some(names),
        shard: None,
        fate: Fate::Altered,
    };
    archive::record(task, &archival, Cause::RowsGone).await?;
    task.client.create(std::slice::from_ref(&placement)).await?;
    Ok((placement, columns))
}

/// A table without a key loses its rows when its copy replaces them.
async fn remove(task: &mut SinkTask, placed: &PlacedTarget, rows: RecordBatch) -> Result<()> {
    if placed.is_keyless() {
        return Ok(());
    }
    if task.takes_each_change(placed) {
        let position = task.checkpoint.position_text();
        let change = task.unlogged_change(placed, Operation::Delete, &position);
        write(task.client.writer()?, placed, &ChangeBatch::uniform(rows, change), false, |_| {
            placed.id()
        })
        .await?;
    } else {
        delete(task.client.writer()?, placed, &rows, false, |_| placed.id()).await?;
    }
    task.commit().await
}
