//! One target under comparison.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_model::{Cells, Delivery, TableId};

use super::VerifyMode;
use super::records::Role;
use super::verdict::Verdict;
use crate::evolution::TargetMigration;
use crate::operators::PlacedTarget;
use crate::runtime::spill::Cell;
use crate::sink::SinkTask;

pub(super) struct Subject {
    /// An index into the job's sink tasks.
    pub(super) sink: usize,
    pub(super) placed: Arc<PlacedTarget>,
    /// For each column, whether it differs between runs, and so is not compared.
    pub(super) varies: Vec<bool>,
    /// The index of its `shard-column`.
    pub(super) shard_column: Option<usize>,
    pub(super) is_repaired: bool,
    /// Files without a change log, or a keyless table in a sink that deletes only by key.
    pub(super) cannot_delete: bool,
    /// Its equal rows are only counted. A repair that writes it anew needs their values, and a retry
    /// their source rows.
    pub(super) is_screened: bool,
    pub(super) verdict: Verdict,
    /// The sequence number of the last truncation in a change log, for the whole table and for each shard.
    pub(super) truncations: BTreeMap<Option<Vec<u8>>, u64>,
    /// Plain files have a row that is wrong, which only writing them anew removes.
    pub(super) is_rewritten: bool,
    /// It has extra rows that may be from before the job, which a repair leaves.
    pub(super) has_spared_rows: bool,
}

impl Subject {
    pub(super) fn new(
        task: &SinkTask,
        migration: &TargetMigration,
        placed: &Arc<PlacedTarget>,
        mode: VerifyMode,
    ) -> Self {
        let repairs = mode != VerifyMode::Compare;
        let (id, branches) = (placed.id(), || task.dataflow.sources_of(placed));
        let is_complete = !task.scope.has_checkpoint()
            || placed.target.sources.iter().all(|source| task.checkpoint.is_backfilled(source));
        if repairs && !is_complete {
            task.scope.warn([format!("{id} is not repaired, since the next run copies it")]);
        }
        let skipped = obstacle(task, migration, placed, mode).map(String::from);
        let cannot_delete = task.scope.is_snapshot_only()
            || task.scope.capabilities.delivery == Delivery::AtLeastOnce && placed.is_keyless();
        Subject {
            sink: task.scope.index,
            placed: placed.clone(),
            varies: placed
                .schema()
                .columns
                .iter()
                .map(|column| branches().any(|branch| branch.varies(&column.name)))
                .collect(),
            shard_column: branches()
                .find_map(|branch| branch.shard(id))
                .and_then(|shard| placed.schema().position(&shard.column)),
            is_repaired: repairs && is_complete,
            cannot_delete,
            is_screened: mode != VerifyMode::Retry && !(repairs && cannot_delete),
            verdict: Verdict {
                table: id.to_string(),
                sink: task.scope.name().into(),
                skipped,
                ..Verdict::default()
            },
            truncations: BTreeMap::new(),
            is_rewritten: false,
            has_spared_rows: false,
        }
    }

    /// The columns that tell its rows apart: its key, or else all that the source decides.
    pub(super) fn identity(&self) -> Vec<usize> {
        match self.placed.is_keyless() {
            true => (0..self.varies.len()).filter(|&column| !self.varies[column]).collect(),
            false => self.placed.schema().key_columns(),
        }
    }

    /// One row's texts. Those of a source's row are as the sink would store them.
    pub(super) fn texts(
        &self,
        task: &SinkTask,
        role: Role,
        values: &[Cells],
        row: usize,
    ) -> Vec<Cell> {
        let texts = values.iter().zip(&self.placed.schema().columns).map(|(cells, column)| {
            let mut text = cells.get(row).cell();
            if role != Role::Actual {
                task.client.as_stored(&column.data_type, &mut text);
            }
            text
        });
        texts.collect()
    }

    pub(super) fn is_compared(&self) -> bool {
        self.verdict.skipped.is_none()
    }

    pub(super) fn sources(&self) -> &[TableId] {
        &self.placed.target.sources
    }
}

/// Why a target cannot be compared as it stands.
fn obstacle(
    task: &SinkTask,
    migration: &TargetMigration,
    placed: &PlacedTarget,
    mode: VerifyMode,
) -> Option<&'static str> {
    // To a sink that cannot be read, every row counts as missing. With a key, sending one again is harmless.
    let is_sent_again =
        mode == VerifyMode::Retry && !task.scope.has_checkpoint() && !placed.is_keyless();
    let checkpoint = &task.checkpoint;
    let is_midway =
        |id: &TableId| checkpoint.tracked(id).is_some() && !checkpoint.is_backfilled(id);
    if !migration.steps.is_empty() || placed.obstacle.is_some() {
        Some("its columns are not those that are planned now")
    } else if task.dataflow.sources_of(placed).any(|branch| branch.has_varying_filter()) {
        Some("its filter depends on more than the source's rows")
    } else if !task.client.can_scan && !is_sent_again {
        Some("its sink keeps no rows")
    } else if placed.target.sources.iter().any(is_midway)
        || checkpoint.written_id(placed.id()) != *placed.id()
    {
        Some("it is still being copied")
    } else {
        None
    }
}
