//! What a job keeps in each sink: how far it has read the log, and the schemas that hold there.
//!
//! Plain data, with no I/O. A sink stores it as named texts, so that a commit of mere rows rewrites
//! only the small entry of [`LogState`].

mod clock;
mod format;
mod ledger;
mod legacy;
mod recipe;
mod table;
mod target;

use std::collections::{BTreeMap, BTreeSet};

use clock::Clock;
pub(crate) use format::{about_tables, hash, read_notes};
use ledger::Ledger;
use millrace_model::{Encoding, KeyCursor, KnownTable, Position, StoredCheckpoint, TableId};
pub(crate) use recipe::{ComponentVersion, Recipe};
use serde::{Deserialize, Serialize};
pub(crate) use table::{Ancestry, Missed, Progress, TableEntry, TablePhase, Tracked};
pub(crate) use target::{PendingDdl, Shadow, TargetEntry};

#[derive(Default)]
pub(crate) struct Checkpoint {
    pub(crate) log: LogState,
    pub(crate) notes: Notes,
    /// By source table.
    pub(crate) tables: Ledger<TableEntry>,
    pub(crate) targets: Ledger<TargetEntry>,
    /// The targets that a run has begun to alter. After a crash they may be ahead of their entries.
    pub(crate) pending_ddl: BTreeMap<TableId, PendingDdl>,
    /// What the sink holds of the entries outside the ledgers, and the entries to remove from it.
    committed: StoredCheckpoint,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct LogState {
    format_version: u64,
    /// Every table that is not parked has come at least this far.
    pub(crate) position: Option<Position>,
    /// The furthest that the job has ever read. Which tables there are is known as of here.
    pub(crate) seen: Option<Position>,
    /// The targets may already hold the effect of changes up to here. Until the job has passed it,
    /// it replays: keys are not checked for collisions, and targets keep loose schemas.
    #[serde(rename = "boundary")]
    pub(crate) replay_boundary: Option<Position>,
    /// A run with parallel apply, or into an at-least-once sink, has not ended in order. So the sink
    /// may hold changes beyond `position`.
    #[serde(default, rename = "is_unsettled")]
    pub(crate) may_be_ahead: bool,
    /// The two above concern only the targets that are applied in parallel. Those that keep history or
    /// have their keys checked never are, and so are exact.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_ahead_only_in_parallel: bool,
    /// The last number that a change log has given to a change.
    pub(crate) sequence: u64,
    #[serde(default, skip_serializing_if = "Clock::is_unused")]
    pub(crate) clock: Clock,
    /// Higher than that of every worker whose tables this one has taken over.
    #[serde(default)]
    pub(crate) generation: u64,
    /// A run that is still at work will have committed again by then, in seconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) alive_until: Option<u64>,
}

/// What rarely changes.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Notes {
    /// Each database's default for new tables.
    pub(crate) databases: BTreeMap<String, Encoding>,
    /// The patterns that have matched a table.
    pub(crate) patterns: BTreeSet<String>,
    /// The hashes of the `custom-sql` texts that have run.
    pub(crate) custom_sql: BTreeSet<String>,
    /// The targets that the job has dropped from a change log. Their entries are still there, but
    /// end in a truncation, so a table that takes the name again starts from no rows.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) dropped_logs: BTreeSet<TableId>,
    /// The last run had `schema.change.behavior: preserve`.
    #[serde(default)]
    pub(crate) preserves: bool,
    /// The name of the sink whose checkpoint this is.
    pub(crate) sink: String,
    /// The job's last split.
    #[serde(default)]
    pub(crate) split: Option<SplitNote>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SplitNote {
    pub(crate) id: String,
    pub(crate) tasks: usize,
    pub(crate) is_committed: bool,
    /// It was of a `snapshot` job, and its source has been told to keep no more log for it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_finished: bool,
}

impl Checkpoint {
    /// How far a table has come: the later of its own position and the job's.
    pub(crate) fn position_of<'a>(&'a self, table: &'a TableEntry) -> Option<&'a Position> {
        let position = &table.phase.tracked()?.position;
        let common = self.log.position.as_ref().filter(|_| !table.phase.is_parked());
        Some(common.filter(|common| !position.includes(common)).unwrap_or(position))
    }

    /// For [`millrace_model::Source::recall`].
    pub(crate) fn known_tables(&self) -> impl Iterator<Item = KnownTable> {
        self.tables.iter().filter(|(_, table)| table.phase.is_selected()).filter_map(
            |(id, table)| {
                let number = table.phase.tracked()?.schema.identity.as_ref()?.table;
                Some(KnownTable {
                    id: id.clone(),
                    number,
                    position: self.position_of(table)?.clone(),
                })
            },
        )
    }

    /// Where the reading of the log goes on.
    pub(crate) fn start(&self) -> Option<&Position> {
        let tables = self.tables.values().filter(|table| !table.phase.is_parked());
        let positions = tables.filter_map(|table| self.position_of(table));
        Position::earliest(positions.chain(self.log.position.as_ref().or(self.log.seen.as_ref())))
    }

    /// Writes each table's position into its own entry, so that one table can be moved alone.
    pub(crate) fn separate_positions(&mut self) {
        for id in self.tables.ids() {
            let position = self.tables.get(&id).and_then(|table| self.position_of(table)).cloned();
            position.into_iter().for_each(|position| self.move_table(&id, position));
        }
        self.log.position = None;
    }

    /// Sets the position of a table that has one.
    pub(crate) fn move_table(&mut self, id: &TableId, position: Position) {
        if let Some(tracked) = self.tracked_mut(id) {
            tracked.position = position;
        }
    }

    pub(crate) fn advance(&mut self, reached: &Position) {
        self.log.position = Some(reached.clone().later(self.log.position.as_ref()));
        self.log.seen = Some(reached.clone().later(self.log.seen.as_ref()));
    }

    /// Empty before the job has a position.
    pub(crate) fn position_text(&self) -> String {
        self.start().map(ToString::to_string).unwrap_or_default()
    }

    /// The number for a change log's entry that is not from the source's log.
    pub(crate) fn next_sequence(&mut self) -> u64 {
        self.log.sequence += 1;
        self.log.sequence
    }

    /// Notes that the targets may hold changes up to `position`, if not further.
    pub(crate) fn raise_replay_boundary(&mut self, position: &Position) {
        self.log.replay_boundary = Some(position.clone().later(self.log.replay_boundary.as_ref()));
        self.log.is_ahead_only_in_parallel = false;
    }

    /// Whether the targets may hold changes that come after `reached`.
    pub(crate) fn replays_at(&self, reached: Option<&Position>) -> bool {
        let is_passed = |boundary| reached.is_some_and(|reached| reached.includes(boundary));
        self.log.replay_boundary.as_ref().is_some_and(|boundary| !is_passed(boundary))
    }

    /// Whether the targets may hold changes that the job has yet to read.
    pub(crate) fn replays(&self) -> bool {
        self.replays_at(self.start())
    }

    pub(crate) fn needing_backfill(&self) -> impl Iterator<Item = (&TableId, &TableEntry)> {
        self.tables.iter().filter(|(_, table)| table.phase.needs_backfill())
    }

    /// Whether the table's targets have all of its rows.
    pub(crate) fn is_backfilled(&self, id: &TableId) -> bool {
        self.tables.get(id).is_some_and(|table| table.phase.is_backfilled())
    }

    /// Such a table may be unplanned, and still feeds its targets.
    pub(crate) fn is_pending(&self, id: &TableId) -> bool {
        self.tables.get(id).is_some_and(|table| table.phase == TablePhase::Pending)
    }

    pub(crate) fn cursor(&self, id: &TableId) -> KeyCursor {
        self.tables.get(id).map_or(KeyCursor::End, |table| table.phase.cursor())
    }

    /// Whether the target may hold rows that `source` no longer gives.
    pub(crate) fn is_outdated(&self, target: &TableId, source: &TableId) -> bool {
        self.targets.get(target).is_some_and(|entry| entry.outdated.contains(source))
    }

    pub(crate) fn tracked(&self, id: &TableId) -> Option<&Tracked> {
        self.tables.get(id)?.phase.tracked()
    }

    pub(crate) fn tracked_mut(&mut self, id: &TableId) -> Option<&mut Tracked> {
        self.tables.get_mut(id)?.phase.tracked_mut()
    }

    /// Whether the table's targets are exactly as of the job's position.
    pub(crate) fn is_exact(&self, id: &TableId) -> bool {
        self.is_backfilled(id) && self.tracked(id).is_some_and(|tracked| tracked.missed.is_none())
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.notes.split.as_ref().is_some_and(|split| split.is_finished)
    }

    pub(crate) fn pending_split(&self) -> Option<&SplitNote> {
        self.notes.split.as_ref().filter(|split| !split.is_committed)
    }

    /// Whether a run that was cut short was creating the target.
    pub(crate) fn has_just_created(&self, target: &TableId) -> bool {
        self.pending_ddl.get(target).is_some_and(|pending| pending.is_created)
    }

    /// Whether a run that was cut short was renaming another target to this one.
    pub(crate) fn has_just_renamed_to(&self, target: &TableId) -> bool {
        self.pending_ddl.get(target).is_some_and(|pending| pending.is_renamed)
    }

    /// The name under which a target is written for now: its own, or that of its shadow table.
    pub(crate) fn written_id(&self, target: &TableId) -> TableId {
        match self.targets.get(target).and_then(|entry| entry.shadow) {
            Some(_) => target.shadow(),
            None => target.clone(),
        }
    }
}
