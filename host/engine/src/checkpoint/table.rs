//! The life of one source table.
//!
//! ```text
//! Pending --a snapshot opens--> Backfilling --its targets are reviewed--> Streaming
//!    ^                               ^----DDL, a rule, a gap, a request------|
//!    '---------------`--resnapshot`, or its targets are dropped--------------'
//! ```

use std::collections::BTreeSet;
use std::ops::Not;

use millrace_model::{Cascades, KeyCursor, Position, Schema, Shard, TableId};
use millrace_plan::Flow;
use serde::{Deserialize, Serialize};

use super::recipe::Recipe;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct TableEntry {
    pub(crate) phase: TablePhase,
    /// What has made its target rows.
    pub(crate) recipe: Recipe,
    /// [`Flow::passed_key`] under that recipe.
    pub(crate) passed_key: Option<Vec<String>>,
    /// The columns that the recipe hides, in lower case. Checkpoints before format 3 lack them.
    #[serde(default)]
    pub(crate) hidden: Option<BTreeSet<String>>,
    /// The same for each target, where routes have steps of their own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) hidden_by_target: Vec<(TableId, BTreeSet<String>)>,
    /// Each with its `shard-column`.
    pub(crate) targets: Vec<(TableId, Option<String>)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum TablePhase {
    /// Its changes are not read. It waits for a backfill, and gets that snapshot's schema.
    #[default]
    Pending,
    /// Its changes are applied, and its targets lack the rows after `cursor`. At
    /// [`KeyCursor::End`] it waits for their review.
    Backfilling {
        tracked: Tracked,
        cursor: KeyCursor,
        /// A snapshot has begun to write, so rows after the cursor may be in the targets too.
        has_begun: bool,
        /// How many rows are before the cursor.
        #[serde(default)]
        rows: u64,
        /// See [`TablePhase::is_first_copy`].
        #[serde(default)]
        is_first_copy: bool,
    },
    Streaming(Tracked),
    /// The working copy that an online schema change makes of a selected table. It has no targets.
    Ghost {
        tracked: Tracked,
        /// The name that each of its columns has in the real table.
        ancestors: Vec<Option<String>>,
    },
    /// An online schema change has renamed it to `ghost`, and is about to put its copy in its place.
    SwappedOut {
        ghost: TableId,
        phase: Box<TablePhase>,
    },
    /// The pipeline no longer selects it. If it returns, it goes on in that phase.
    Parked(Box<TablePhase>),
}

/// What is known of a table whose changes are read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tracked {
    /// [`super::Checkpoint::position_of`] may be later.
    pub(crate) position: Position,
    /// As of the position. Only this version is kept: no change before it is ever decoded again.
    pub(crate) schema: Schema,
    /// Where the log ended when its last chunk had been read. DDL before that may have reached the
    /// backfill, which then read other columns than it took them for.
    pub(crate) backfill_end: Option<Position>,
    /// The schema is from before format 3, and does not say what its columns are derived from.
    pub(crate) lacks_derivations: bool,
    /// `None` until the source has been asked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) ancestry: Option<Ancestry>,
    /// The log has had changes for it that could not be applied, so it waits for another backfill.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) missed: Option<Missed>,
    /// `schema` is only what it has been. Its changes are not read until a backfill has described it.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(crate) lacks_schema: bool,
    /// Its backfill is only for [`Missed::Deletes`], so its targets have all of its rows meanwhile.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(crate) is_pruning: bool,
    /// The job has begun at a position without a copy of it, and has made none since.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(crate) is_uncopied: bool,
}

/// The foreign keys that cascade into one table, at its position.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ancestry {
    pub(crate) cascades: Cascades,
    /// Where the log ended when the source was asked. DDL before that may have made them what they are.
    pub(crate) as_of: Option<Position>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Missed {
    /// What foreign keys do when a parent row is deleted.
    Deletes,
    Changes,
}

/// What a round of a backfill has done to one table.
pub(crate) struct Progress {
    pub(crate) cursor: KeyCursor,
    pub(crate) more_rows: u64,
    pub(crate) is_first_copy: bool,
}

impl Tracked {
    pub(crate) fn new(position: Position, schema: Schema) -> Self {
        Tracked {
            position,
            schema,
            backfill_end: None,
            lacks_derivations: false,
            ancestry: None,
            missed: None,
            lacks_schema: false,
            is_pruning: false,
            is_uncopied: false,
        }
    }

    /// The foreign keys that are known to cascade into it.
    pub(crate) fn cascades(&self) -> Option<&Cascades> {
        self.ancestry
            .as_ref()
            .map(|ancestry| &ancestry.cascades)
            .filter(|cascades| !cascades.keys.is_empty())
    }
}

impl TablePhase {
    pub(crate) fn backfilling(tracked: Tracked, is_first_copy: bool) -> Self {
        let cursor = KeyCursor::Start;
        TablePhase::Backfilling { tracked, cursor, has_begun: false, rows: 0, is_first_copy }
    }

    /// The phase that a parked or swapped-out table will go on in; for any other, its own.
    pub(crate) fn resumed(&self) -> &TablePhase {
        match self {
            TablePhase::Parked(phase) | TablePhase::SwappedOut { phase, .. } => phase,
            phase => phase,
        }
    }

    pub(crate) fn resumed_mut(&mut self) -> &mut TablePhase {
        match self {
            TablePhase::Parked(phase) | TablePhase::SwappedOut { phase, .. } => phase,
            phase => phase,
        }
    }

    pub(crate) fn tracked(&self) -> Option<&Tracked> {
        match self.resumed() {
            TablePhase::Backfilling { tracked, .. }
            | TablePhase::Streaming(tracked)
            | TablePhase::Ghost { tracked, .. } => Some(tracked),
            _ => None,
        }
    }

    pub(crate) fn tracked_mut(&mut self) -> Option<&mut Tracked> {
        match self.resumed_mut() {
            TablePhase::Backfilling { tracked, .. }
            | TablePhase::Streaming(tracked)
            | TablePhase::Ghost { tracked, .. } => Some(tracked),
            _ => None,
        }
    }

    pub(crate) fn cursor(&self) -> KeyCursor {
        match self.resumed() {
            TablePhase::Pending => KeyCursor::Start,
            TablePhase::Backfilling { cursor, .. } => cursor.clone(),
            _ => KeyCursor::End,
        }
    }

    pub(crate) fn needs_backfill(&self) -> bool {
        matches!(self, TablePhase::Pending | TablePhase::Backfilling { .. })
    }

    pub(crate) fn is_backfilled(&self) -> bool {
        !self.resumed().needs_backfill()
    }

    pub(crate) fn has_begun_backfill(&self) -> bool {
        matches!(self.resumed(), TablePhase::Backfilling { has_begun: true, .. })
    }

    /// Whether a change log has nothing of this table's rows after the cursor, so that their changes
    /// can be left to their chunks.
    pub(crate) fn is_first_copy(&self) -> bool {
        matches!(
            self.resumed(),
            TablePhase::Pending | TablePhase::Backfilling { is_first_copy: true, .. }
        )
    }

    pub(crate) fn is_parked(&self) -> bool {
        matches!(self, TablePhase::Parked(_))
    }

    /// Whether the pipeline selects the table.
    pub(crate) fn is_selected(&self) -> bool {
        !matches!(self, TablePhase::Parked(_) | TablePhase::Ghost { .. })
    }

    pub(crate) fn park(&mut self) {
        *self = TablePhase::Parked(Box::new(std::mem::take(self.resumed_mut())));
    }

    pub(crate) fn swap_out(&mut self, ghost: TableId) {
        let phase = Box::new(std::mem::take(self.resumed_mut()));
        *self = TablePhase::SwappedOut { ghost, phase };
    }

    pub(crate) fn resume(&mut self) {
        *self = std::mem::take(self.resumed_mut());
    }

    /// Asks for all of the table's rows again. Its changes go on being applied meanwhile.
    pub(crate) fn restart_backfill(&mut self) {
        self.tracked_mut().into_iter().for_each(|tracked| tracked.is_pruning = false);
        match self.resumed_mut() {
            TablePhase::Backfilling { cursor, rows, has_begun, is_first_copy, .. } => {
                (*cursor, *rows) = (KeyCursor::Start, 0);
                *is_first_copy &= !*has_begun;
            }
            TablePhase::Streaming(tracked) => {
                *self.resumed_mut() = TablePhase::backfilling(tracked.clone(), false)
            }
            _ => {}
        }
    }

    /// A pending table is tracked as `first` says.
    pub(crate) fn advance_backfill(
        &mut self,
        Progress { cursor, more_rows, is_first_copy }: Progress,
        first: impl FnOnce() -> Tracked,
    ) {
        let (tracked, rows) =
            (self.tracked().cloned().unwrap_or_else(first), self.rows() + more_rows);
        *self.resumed_mut() =
            TablePhase::Backfilling { tracked, cursor, has_begun: true, rows, is_first_copy };
    }

    pub(crate) fn end_backfill(&mut self) {
        if let Some(tracked) = self.tracked().cloned() {
            *self.resumed_mut() =
                TablePhase::Streaming(Tracked { is_pruning: false, is_uncopied: false, ..tracked });
        }
    }

    /// How many rows the backfill has written.
    pub(crate) fn rows(&self) -> u64 {
        if let TablePhase::Backfilling { rows, .. } = self.resumed() { *rows } else { 0 }
    }
}

impl TableEntry {
    /// Forgets the table's position and schema. Its targets are remembered, so that their rows can
    /// be removed.
    pub(crate) fn reset(&mut self) {
        let was_parked = std::mem::take(&mut self.phase).is_parked();
        self.passed_key = None;
        if was_parked {
            self.phase.park();
        }
    }

    pub(crate) fn targets_of(flow: &Flow) -> Vec<(TableId, Option<String>)> {
        flow.targets().map(|id| (id.clone(), flow.shard(id).map(|shard| shard.column))).collect()
    }

    /// Its targets, each with what tells the rows of `id` there from those of other sources.
    pub(crate) fn shards(&self, id: &TableId) -> Vec<(TableId, Option<Shard>)> {
        let shard = |column: &String| Shard { column: column.clone(), source: id.to_string() };
        let targets = self.targets.iter();
        targets.map(|(target, column)| (target.clone(), column.as_ref().map(shard))).collect()
    }
}
