//! Prepares the sinks, and stores the plan with its shares.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;
use millrace_model::{Diagnostic, Position, SourceTable, StagingStore, TableId};
use millrace_plan::Startup;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::shares::{Piece, deal};
use super::{FORMAT_VERSION, Split, store};
use crate::backfill::{describe_unaltered, phases};
use crate::checkpoint::SplitNote;
use crate::job::Job;
use crate::job::load::unfinished_split;
use crate::runtime::unless_stopped;
use crate::sink::SinkTask;

impl Split {
    /// Splits a job into `count` tasks. It must have been planned for [`crate::Role::Split`]. While
    /// the same file's tasks are at work, this changes nothing and gives their plan.
    pub async fn create(
        mut job: Job,
        file: &Path,
        count: usize,
        staging: &dyn StagingStore,
        stop: &CancellationToken,
    ) -> Result<Split> {
        job.tasks.iter().try_for_each(check_sink)?;
        if job.tasks.iter().any(|sink| sink.checkpoint.pending_split().is_some()) {
            let split = Split::find(staging).await?.filter(|split| {
                (&split.text, split.shares.len()) == (&job.context.pipeline.text, count)
                    && job.tasks.iter().all(|sink| split.is_pending_in(sink).unwrap_or(false))
            });
            return Ok(split.ok_or_else(unfinished_split)?);
        }
        // A store that cannot be written is found out before any save mode runs.
        store(staging, "probe", Vec::new()).await?;
        let span = job.context.span();
        let work = async {
            job.take_leases().await?;
            job.begin(stop).await?;
            let split = divide(&mut job, file, count).await?;
            split.store(staging, &job.context).await?;
            for sink in &mut job.tasks {
                sink.checkpoint.notes.split = Some(SplitNote {
                    id: split.id.clone(),
                    tasks: count,
                    is_committed: false,
                    is_finished: false,
                });
                sink.commit().await?;
            }
            Ok(split)
        };
        let result = unless_stopped(stop, work.instrument(span)).await;
        job.close(result).await
    }
}

async fn divide(job: &mut Job, file: &Path, count: usize) -> Result<Split> {
    let tables = tables_for_tasks(job).await?;
    let position = begin_backfill(job, &tables).await?;
    let (shares, context) = (share_out(job, &tables, count).await?, &job.context);
    let targets = |sink: &SinkTask| {
        sink.dataflow.targets.values().map(|placed| placed.target.clone()).collect()
    };
    let version = |index| context.components.version(index, &context.fingerprints);
    Ok(Split {
        format_version: FORMAT_VERSION,
        id: uuid::Uuid::new_v4().simple().to_string(),
        name: context.name.clone(),
        file: std::path::absolute(file)?,
        folder: context.folder.clone(),
        text: context.pipeline.text.clone(),
        versions: (0..context.pipeline.components.len()).map(version).collect::<Result<_>>()?,
        position,
        targets: job.tasks.iter().map(targets).collect(),
        shares,
        tables,
    })
}

/// Tracks the tables from a position at which the new ones have their planned schemas.
async fn begin_backfill(job: &mut Job, tables: &[SourceTable]) -> Result<Position> {
    let is_new = |source: &&SourceTable| {
        let mut entries =
            job.tasks.iter().filter_map(|sink| sink.checkpoint.tables.get(&source.table.id));
        entries.any(|entry| entry.phase.tracked().is_none())
    };
    let new = Vec::from_iter(tables.iter().filter(is_new).map(|source| &source.table));
    let position = job.source.current_position().await?;
    describe_unaltered(job.source.as_mut(), &new).await?;
    let listed = job.source.list_tables().await?;
    let ids = Vec::from_iter(tables.iter().map(|source| source.table.id.clone()));
    for sink in &mut job.tasks {
        phases::note_latecomers(sink, &listed);
        phases::bookmark_outdated(sink).await?;
        phases::number_snapshot(sink);
        for id in &ids {
            if !sink.checkpoint.is_backfilled(id) {
                phases::mark_begun(sink, id, &position);
            }
        }
        if sink.checkpoint.log.seen.is_none() {
            sink.checkpoint.advance(&position);
        }
    }
    Ok(position)
}

/// The tables that tasks can copy, in order. The commit backfills whatever else needs it.
async fn tables_for_tasks(job: &mut Job) -> Result<Vec<SourceTable>> {
    let (mut tables, mut unfit) = (BTreeMap::<TableId, SourceTable>::new(), BTreeSet::new());
    for sink in &job.tasks {
        for (id, _) in sink.checkpoint.needing_backfill() {
            // Rows with a key need the log from the split on, and rows without from their task on.
            // Old rows without a key must go in the commit that brings the new ones.
            let mut targets = sink.dataflow.targets_of(id);
            let is_mixed = sink.dataflow.has_keyless_target(id)
                && targets.any(|target| {
                    !target.is_keyless() || sink.checkpoint.is_outdated(target.id(), id)
                });
            let Some(flow) = sink.dataflow.flows.get(id).filter(|_| !is_mixed) else {
                unfit.insert(id);
                continue;
            };
            if tables
                .insert(id.clone(), SourceTable::clone(&flow.source))
                .is_some_and(|other| other.table != flow.source.table)
            {
                unfit.insert(id);
            }
        }
    }
    for placed in job.tasks.iter().flat_map(|sink| sink.dataflow.targets.values()) {
        if placed.check_keys && placed.target.sources.iter().any(|id| unfit.contains(id)) {
            unfit.extend(&placed.target.sources);
        }
    }
    tables.retain(|id, _| !unfit.contains(id));
    let metrics = &job.context.metrics;
    metrics.warn(
        unfit.iter().map(|id| format!("{id} cannot be left to a task, so `commit` copies it")),
    );
    if tables.is_empty() && unfit.is_empty() {
        metrics.warn([
            "no table waits for a copy, so the tasks have nothing to do; `--restart` starts over"
                .into(),
        ]);
    }
    // A table that the job knows already has been planned without an estimate.
    let unestimated = tables.iter().filter(|(_, source)| source.estimated_rows == 0);
    let unestimated = unestimated.map(|(id, _)| id.clone()).collect();
    for now in job.source.describe_existing(&unestimated).await?.tables {
        tables.entry(now.table.id).and_modify(|source| source.estimated_rows = now.estimated_rows);
    }
    Ok(tables.into_values().collect())
}

async fn share_out(job: &mut Job, tables: &[SourceTable], count: usize) -> Result<Vec<Vec<Piece>>> {
    let rows = Vec::from_iter(tables.iter().map(|source| source.estimated_rows));
    let mut shares = Vec::from_iter((0..count).map(|_| Vec::new()));
    for (table, dealt) in deal(&rows, &inseparable(job, tables), count).into_iter().enumerate() {
        let sizes = Vec::from_iter(dealt[..dealt.len() - 1].iter().map(|(_, rows)| *rows));
        let ends = match sizes.is_empty() {
            true => Vec::new(),
            false => {
                job.context.metrics.however_long(job.source.cut(&tables[table], &sizes)).await?
            }
        };
        let starts = [None].into_iter().chain(ends.iter().cloned().map(Some));
        let ranges = starts.zip(ends.iter().cloned().map(Some).chain([None]));
        for ((after, through), (task, rows)) in ranges.zip(dealt) {
            shares[task].push(Piece { table, after, through, rows });
        }
    }
    Ok(shares)
}

/// The groups of tables that one task must read whole. Rows without a key must all be of one
/// moment, and keys that may collide must all pass through one process.
fn inseparable(job: &Job, tables: &[SourceTable]) -> Vec<Vec<usize>> {
    let index = |id: &TableId| tables.binary_search_by(|source| source.table.id.cmp(id)).ok();
    let mut groups = Vec::<BTreeSet<usize>>::new();
    let mut unite = |mut group: BTreeSet<usize>| {
        let joined = Vec::from_iter(groups.extract_if(.., |other| !other.is_disjoint(&group)));
        group.extend(joined.into_iter().flatten());
        groups.push(group);
    };
    for placed in job.tasks.iter().flat_map(|sink| sink.dataflow.targets.values()) {
        let sources = placed.target.sources.iter().filter_map(index);
        if placed.check_keys {
            unite(sources.collect());
            job.context.metrics.warn([format!(
                "one task copies all of {}, to see that no two rows share a key; for shards, `shard-column` avoids this",
                placed.id()
            )]);
        } else if placed.is_keyless() {
            sources.for_each(|source| unite([source].into()));
        }
    }
    groups.into_iter().map(Vec::from_iter).collect()
}

fn check_sink(SinkTask { scope, client, dataflow, .. }: &SinkTask) -> Result<(), Diagnostic> {
    if !client.keeps_checkpoints {
        let message = format!("the sink `{}` cannot remember which tasks are done", scope.name());
        return Err(Diagnostic::new(message).help("use `millrace run`"));
    }
    let is_evened_out = scope.pipeline().startup == Startup::Snapshot && !scope.is_snapshot_only();
    if let Some(flow) =
        dataflow.flows.values().find(|flow| is_evened_out && flow.has_varying_filter())
    {
        let id = flow.id();
        return Err(Diagnostic::new(format!(
            "the filter of {id} depends on more than its rows, so the log could not even out its shares"
        ))
        .help("filter by the row's own values, or use `millrace run`"));
    }
    scope.warn(scope.is_snapshot_only().then(|| {
        format!(
            "the sink `{}` takes no changes from a `snapshot` job, so `commit` will refuse if a table changes \
             while the tasks run; `scan.startup.mode: initial` has no such limit",
            scope.name()
        )
    }));
    Ok(())
}
