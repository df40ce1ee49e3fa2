//! Plans the tables that a statement has changed again, and says whose rows each one continues.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use millrace_model::{
    Ddl, Diagnostic, IndexPart, LogicalType, Origin, Position, Schema, SourceTable, Table, TableId,
    holds,
};
use millrace_plan::{Change, Flow};

use super::effects::{DdlEffects, TableEffect};
use super::migration::{Creation, Migration, Planner, Rows, SourceChange};
use super::targets::plan_targets;
use crate::checkpoint::{TableEntry, TablePhase, Tracked};
use crate::sink::{Scope, recipes};

/// The targets that renamed tables would get. [`plan_ddl`] must be told which of them exist.
pub(super) fn rename_destinations(scope: &Scope, effects: &DdlEffects) -> Vec<TableId> {
    let renamed = effects.present().filter(|(id, effect)| {
        effect.old_name.as_ref().is_some_and(|old| old != *id) && scope.selects(id)
    });
    // A table that its rule does not fit is refused when the statement is planned.
    let flows = renamed.filter_map(|(id, effect)| {
        let table = Table { id: id.clone(), schema: effect.schema.clone()? };
        scope.derive_quietly(SourceTable { table, estimated_rows: 0 }).ok()
    });
    flows.flat_map(|flow| Vec::from_iter(flow.targets().cloned())).collect()
}

/// Brings the checkpoint and the flows up to after the statement, and says what the targets need.
/// `existing` are those of the [`rename_destinations`] that the sink has.
pub(super) fn plan_ddl(
    mut planner: Planner,
    ddl: &Ddl,
    effects: &DdlEffects,
    existing: &BTreeSet<TableId>,
) -> Result<Migration> {
    let databases = &mut planner.checkpoint.notes.databases;
    for (name, encoding) in &effects.databases {
        match encoding {
            Some(encoding) => databases.insert(name.clone(), encoding.clone()),
            None => databases.remove(name),
        };
    }
    let (selected, ghosts): (Vec<_>, Vec<_>) =
        effects.present().partition(|(id, _)| planner.scope.selects(id));
    let mut statement = Statement {
        planner: &mut planner,
        ddl,
        effects,
        existing,
        position: ddl.end.as_ref().unwrap_or(&ddl.start),
        changes: Vec::new(),
        continued: BTreeSet::new(),
    };
    selected.into_iter().try_for_each(|(id, effect)| statement.follow_table(id, effect))?;
    ghosts.into_iter().for_each(|(id, effect)| statement.track_ghost(id, effect));
    let vacated = effects.tables.iter().filter(|(_, effect)| effect.is_none());
    vacated.for_each(|(id, _)| statement.vacate(id));
    let changes = statement.changes;
    plan_targets(planner, changes, BTreeSet::new())
}

/// What the order of a table's rows goes by.
fn key_of(schema: &Schema) -> Vec<(&IndexPart, Option<&LogicalType>)> {
    let parts = schema.key_parts().iter();
    parts.map(|part| (part, schema.column(&part.column).map(|column| &column.data_type))).collect()
}

/// One statement while it is being planned.
struct Statement<'a, 'b> {
    planner: &'a mut Planner<'b>,
    ddl: &'a Ddl,
    effects: &'a DdlEffects,
    existing: &'a BTreeSet<TableId>,
    /// From where the tables' changes are read under their new schemas.
    position: &'a Position,
    changes: Vec<SourceChange>,
    /// Old names whose rows go on under a new one.
    continued: BTreeSet<TableId>,
}

/// The table whose target rows another one goes on with.
struct Predecessor {
    flow: Arc<Flow>,
    origins: Option<Vec<Origin>>,
    rows: Rows,
}

impl Statement<'_, '_> {
    fn entry(&self, id: &TableId) -> TableEntry {
        self.planner.checkpoint.tables.get(id).cloned().unwrap_or_default()
    }

    fn tracked_flow(&self, id: &TableId) -> Option<Arc<Flow>> {
        self.planner.checkpoint.tracked(id)?;
        self.planner.flows.get(id).cloned()
    }

    fn ghost_base(&self, id: &TableId) -> Option<TableId> {
        self.planner.scope.ghost_base(self.planner.checkpoint, id)
    }

    fn record(&mut self, flow: &Flow, phase: TablePhase) -> Result<()> {
        let entry = recipes::entry_for(self.planner.scope, flow, phase)?;
        self.planner.checkpoint.tables.insert(flow.id().clone(), entry);
        Ok(())
    }

    /// `id` is a selected name that has a table after the statement.
    fn follow_table(&mut self, id: &TableId, effect: &TableEffect) -> Result<()> {
        let (mut old, old_name) = (self.entry(id), effect.old_name.as_ref());
        if let Some(old_name) = old_name.filter(|old_name| *old_name != id) {
            self.check_transform(old_name, id)?;
        }
        // What becomes of the rows that the name had, unless the table goes on with them.
        let old_rows = match old_name {
            None => Rows::Dropped,
            Some(name)
                if name == id && effect.schema.is_none() && old.phase.tracked().is_none() =>
            {
                effect.rows
            }
            Some(_) => Rows::Replaced,
        };
        let Some(schema) = &effect.schema else {
            self.changes.push(SourceChange::leaving(id, &old, old_rows));
            old.reset();
            self.planner.checkpoint.tables.insert(id.clone(), old);
            return Ok(());
        };
        let table = Table { id: id.clone(), schema: schema.clone() };
        let after = self.planner.scope.derive(table, 0).map_err(|error| self.refusal(id, error))?;
        if let Some(predecessor) = self.predecessor(&after, effect) {
            return self.continue_table(predecessor, after);
        }
        let creation = match old_name {
            None if self.ddl.end.is_none() => Some(Creation::FromQuery),
            Some(name) if !self.entry(name).targets.is_empty() => None,
            _ => old.targets.is_empty().then_some(Creation::Defined),
        };
        let arrival =
            SourceChange { creation, ..SourceChange::arriving(after.clone(), Rows::Same) };
        self.changes.extend([SourceChange::leaving(id, &old, old_rows), arrival]);
        // The log has all rows of a table that it creates, but not those that a rename brings along.
        let tracked = Tracked::new(self.position.clone(), schema.clone());
        let phase = if old_name.is_none() {
            TablePhase::Streaming(tracked)
        } else {
            TablePhase::backfilling(tracked, true)
        };
        self.record(&after, phase)
    }

    fn predecessor(&self, after: &Flow, effect: &TableEffect) -> Option<Predecessor> {
        let (id, old_name) = (after.id(), effect.old_name.as_ref()?);
        let (origins, rows) = (effect.origins.clone(), effect.rows);
        if old_name == id {
            return Some(Predecessor { flow: self.tracked_flow(id)?, origins, rows });
        }
        if self.ghost_base(old_name).as_ref() == Some(id) {
            let flow = self.tracked_flow(id)?;
            let origins = self.origins_in_ghost(
                old_name,
                &flow.source.table.schema,
                &after.source.table.schema,
            );
            return Some(Predecessor { flow, origins: Some(origins), rows: Rows::Swapped });
        }
        let is_vacated = matches!(self.effects.tables.get(old_name), Some(None));
        let flow = self
            .tracked_flow(old_name)
            .filter(|_| is_vacated && self.entry(id).targets.is_empty())?;
        self.can_move_targets(&flow, after).then_some(Predecessor { flow, origins, rows })
    }

    fn continue_table(&mut self, predecessor: Predecessor, after: Arc<Flow>) -> Result<()> {
        let Predecessor { flow: before, origins, rows } = predecessor;
        let entry = self.entry(before.id());
        let mut change = SourceChange {
            before: Some(before.clone()),
            after: Some(after.clone()),
            origins,
            ..SourceChange::leaving(before.id(), &entry, rows)
        };
        let mut phase = entry.phase;
        let backfill_end = phase.tracked().and_then(|tracked| tracked.backfill_end.as_ref());
        let [old_key, new_key] = [&before, &after].map(|flow| key_of(&flow.source.table.schema));
        let keeps_key = old_key == new_key;
        // A cursor means nothing under another key.
        let has_met_backfill = backfill_end.is_some_and(|end| self.ddl.is_before(end))
            || phase.has_begun_backfill() && !keeps_key;
        if has_met_backfill && rows != Rows::Truncated {
            // The backfill may have read other columns, or another table, than it took them for.
            let keeps_rows = keeps_key && before.id() == after.id();
            (change.is_stale, change.rows) = (true, if keeps_rows { rows } else { Rows::Replaced });
        }
        self.changes.push(change);
        self.continued.insert(before.id().clone());
        phase.resume();
        phase
            .tracked_mut()
            .into_iter()
            .for_each(|tracked| tracked.position = self.position.clone());
        self.record(&after, phase)
    }

    /// A rename must not take rows around the transform that was meant for them.
    fn check_transform(&self, from: &TableId, to: &TableId) -> Result<(), Diagnostic> {
        let (scope, real) =
            (self.planner.scope, self.ghost_base(from).unwrap_or_else(|| from.clone()));
        if !scope.pipeline().feeds(scope.index, &real)
            || scope.resnapshot.contains(to)
            || scope.pipeline().has_same_transform(scope.index, &real, to)
        {
            return Ok(());
        }
        let message = format!(
            "{from} was renamed to {to} at {}, which changes the transform that applies to its rows",
            self.ddl.start
        );
        Err(Diagnostic::new(message).help(format!(
            "make one rule match both names; or, if that change is meant, {}",
            Diagnostic::resnapshot(to)
        )))
    }

    /// Adds the statement to a rule's refusal of the table's new schema.
    fn refusal(&self, id: &TableId, mut error: anyhow::Error) -> anyhow::Error {
        if let Some(refusal) = error.downcast_mut::<Diagnostic>() {
            let Ddl { start, text, .. } = self.ddl;
            refusal.message =
                format!("after the statement at {start}, {}: {text:.300}", refusal.message);
            refusal.help = Some(format!("mend the rule, then {}", Diagnostic::resnapshot(id)));
        }
        error
    }

    /// Whether each target of a renamed table can stay, or be renamed to the one that it has now.
    fn can_move_targets(&self, before: &Flow, after: &Flow) -> bool {
        let (scope, checkpoint) = (self.planner.scope, &*self.planner.checkpoint);
        let policy = scope.policy();
        let may_rename = policy.mirrors()
            && policy.allows(Change::DropTable)
            && policy.allows(Change::CreateTable)
            && !scope.is_change_log()
            // After a crash in between, the two names could be with different workers.
            && scope.worker.count == 1;
        let can_rename = |from: &TableId, to: &TableId| {
            // A killed run may have done the rename already.
            let is_free = !self.existing.contains(to)
                || checkpoint.pending_ddl.get(to).is_some_and(|pending| !pending.is_created);
            let is_plain = checkpoint
                .targets
                .get(from)
                .is_some_and(|entry| !entry.is_merged && entry.shadow.is_none());
            may_rename && is_plain && is_free && !checkpoint.targets.contains(to)
        };
        let (old, new) = (TableEntry::targets_of(before), TableEntry::targets_of(after));
        old.len() == new.len()
            && old.iter().zip(&new).all(|((from, old_shard), (to, shard))| {
                old_shard.is_none() && shard.is_none() && (from == to || can_rename(from, to))
            })
    }

    /// Where each column of a ghost table comes from in the real table, whose schema is `old`.
    fn origins_in_ghost(&self, ghost: &TableId, old: &Schema, new: &Schema) -> Vec<Origin> {
        let TablePhase::Ghost { ancestors, .. } = self.entry(ghost).phase else {
            return vec![Origin::Unknown; new.columns.len()];
        };
        let origins = new.columns.iter().enumerate().map(|(index, column)| {
            match ancestors.get(index).and_then(|name| old.position(name.as_ref()?)) {
                Some(ancestor) if holds(&column.data_type, &old.columns[ancestor].data_type) => {
                    Origin::Kept(ancestor)
                }
                Some(ancestor) => Origin::Converted(ancestor),
                None => Origin::Unknown,
            }
        });
        origins.collect()
    }

    /// A ghost table's schema is tracked, so that the rows after the swap can be read. It gets no flow.
    fn track_ghost(&mut self, id: &TableId, effect: &TableEffect) {
        let (schema, ancestors) = match (&effect.schema, &effect.old_name, self.entry(id).phase) {
            (Some(schema), None, _) => {
                (schema, schema.columns.iter().map(|column| Some(column.name.clone())).collect())
            }
            (Some(schema), Some(old_name), TablePhase::Ghost { ancestors, .. })
                if old_name == id =>
            {
                let ancestor = |origin: &Origin| ancestors.get(origin.column()?).cloned().flatten();
                let altered =
                    effect.origins.as_ref().map(|origins| origins.iter().map(ancestor).collect());
                (schema, altered.unwrap_or(ancestors))
            }
            _ => return drop(self.planner.checkpoint.tables.remove(id)),
        };
        let phase = TablePhase::Ghost {
            tracked: Tracked::new(self.position.clone(), schema.clone()),
            ancestors,
        };
        self.planner
            .checkpoint
            .tables
            .insert(id.clone(), TableEntry { phase, ..TableEntry::default() });
    }

    /// `id` is a name that has no table after the statement.
    fn vacate(&mut self, id: &TableId) {
        let new_name =
            self.effects.present().find(|(_, effect)| effect.old_name.as_ref() == Some(id));
        if let Some((ghost, _)) =
            new_name.filter(|(name, _)| self.ghost_base(name).as_ref() == Some(id))
        {
            return self
                .planner
                .checkpoint
                .tables
                .update(id, |entry| entry.phase.swap_out(ghost.clone()));
        }
        let Planner { scope, checkpoint, .. } = self.planner;
        let removed = checkpoint.tables.remove(id);
        let Some(mut entry) = removed.filter(|_| !self.continued.contains(id)) else { return };
        if entry.targets.is_empty() {
            // The table was never planned under this name, but a killed run may have renamed a target for it.
            let named = scope.pipeline().named_targets(scope.index, id).into_iter();
            entry.targets.extend(
                named
                    .filter(|target| checkpoint.has_just_renamed_to(target))
                    .map(|target| (target, None)),
            );
        }
        self.changes.push(SourceChange::leaving(id, &entry, Rows::Dropped));
    }
}
