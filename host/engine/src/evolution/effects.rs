//! Applies one DDL statement to the tracked schemas, to find what is under each name afterwards.

use std::collections::BTreeMap;

use millrace_model::{Ddl, Edit, Encoding, Event, Origin, Position, Schema, TableId};

use super::migration::Rows;
use crate::checkpoint::{Checkpoint, TablePhase};
use crate::sink::Scope;

/// What a statement does to the tables and databases that one sink follows.
#[derive(Default)]
pub(crate) struct DdlEffects {
    /// `None` for a name that is free now.
    pub(super) tables: BTreeMap<TableId, Option<TableEffect>>,
    /// Each with its default for new tables; `None` if it is gone, or that is not known.
    pub(super) databases: Vec<(String, Option<Encoding>)>,
    pub(crate) warnings: Vec<String>,
}

/// The table that has some name after a statement.
#[derive(Clone)]
pub(super) struct TableEffect {
    /// `None` if the statement has created it.
    pub(super) old_name: Option<TableId>,
    /// `None` if it is not known.
    pub(super) schema: Option<Schema>,
    /// Where each of its columns comes from, if it has been altered.
    pub(super) origins: Option<Vec<Origin>>,
    pub(super) rows: Rows,
    /// Why `schema` is only what it has been, as a sentence that names the table.
    pub(super) is_unknown: Option<String>,
}

impl DdlEffects {
    pub(crate) fn of(scope: &Scope, checkpoint: &Checkpoint, ddl: &Ddl) -> Self {
        let mut reader = EventReader { scope, checkpoint, ddl, effects: DdlEffects::default() };
        ddl.events.iter().for_each(|event| reader.follow(event));
        let mut effects = reader.effects;
        effects.tables.retain(|id, _| is_news(scope, checkpoint, id, ddl));
        let unwanted = effects.tables.extract_if(.., |id, effect| {
            effect.as_ref().is_some_and(|effect| !takes_up(scope, checkpoint, id, effect))
        });
        let created = unwanted.filter(|(id, effect)| {
            effect.as_ref().is_some_and(|effect| effect.old_name.as_ref() != Some(id))
        });
        effects.warnings.extend(created.map(|(id, _)| {
            format!("{id} is not followed, since `scan.binlog.newly-added-table.enabled` is false")
        }));
        effects
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.tables.is_empty() && self.databases.is_empty()
    }

    /// The names that a table has afterwards, each with that table.
    pub(super) fn present(&self) -> impl Iterator<Item = (&TableId, &TableEffect)> {
        self.tables.iter().filter_map(|(id, effect)| Some((id, effect.as_ref()?)))
    }
}

/// Whether the job may follow the table. One that is only renamed does not count as newly added.
fn takes_up(scope: &Scope, checkpoint: &Checkpoint, id: &TableId, effect: &TableEffect) -> bool {
    let (newcomers, tables) = (scope.pipeline().newcomers, &checkpoint.tables);
    tables.contains(id)
        || !scope.selects(id)
        || match &effect.old_name {
            Some(old) if old == id => newcomers.at_start && newcomers.in_log,
            Some(old) => newcomers.in_log || tables.contains(old) || scope.is_siblings(old),
            None => newcomers.in_log,
        }
}

/// Whether the sink follows the name, and has not come past `ddl` for it.
pub(super) fn is_news(scope: &Scope, checkpoint: &Checkpoint, id: &TableId, ddl: &Ddl) -> bool {
    let entry = checkpoint.tables.get(id);
    let is_followed = match entry {
        Some(entry) => !entry.phase.is_parked(),
        None => scope.selects(id) || scope.ghost_base(checkpoint, id).is_some(),
    };
    let position = entry.and_then(|entry| checkpoint.position_of(entry));
    let position = position.or_else(|| position_of_name(scope, checkpoint, id));
    is_followed && position.is_some_and(|position| !ddl.is_before(position))
}

/// How far DDL has been followed for a name without a position of its own. An earlier worker that
/// had the name may have come further than this one.
fn position_of_name<'a>(
    scope: &'a Scope,
    checkpoint: &'a Checkpoint,
    id: &TableId,
) -> Option<&'a Position> {
    let (seen, base) = (checkpoint.log.seen.as_ref()?, scope.ghost_base(checkpoint, id));
    let further = scope.rival_positions.iter().filter(|(worker, position)| {
        !seen.includes(position) && scope.belongs_to(*worker, base.as_ref().unwrap_or(id))
    });
    Some(
        further
            .fold(seen, |latest, (_, other)| if latest.includes(other) { latest } else { other }),
    )
}

struct EventReader<'a> {
    scope: &'a Scope,
    checkpoint: &'a Checkpoint,
    ddl: &'a Ddl,
    effects: DdlEffects,
}

impl EventReader<'_> {
    fn follow(&mut self, event: &Event) {
        let checkpoint = self.checkpoint;
        let phase_of = |id: &TableId| checkpoint.tables.get(id).map(|entry| &entry.phase);
        match event {
            Event::Create { table, if_absent, like, edit } => {
                // A table that is tracked already means that the statement did nothing, or that the
                // job has stopped among the rows of a CREATE TABLE ... SELECT.
                let phase =
                    phase_of(table).filter(|phase| !matches!(phase, TablePhase::SwappedOut { .. }));
                let exists = phase.is_some_and(|phase| *if_absent || phase.tracked().is_some());
                if exists && !self.effects.tables.contains_key(table) || !self.is_news(table) {
                    return;
                }
                let model = like.as_ref().map(|like| self.current(like));
                let schema = model.map_or(Some(Schema::default()), |like| {
                    like.schema.filter(|_| like.is_unknown.is_none())
                });
                let blank =
                    TableEffect { old_name: None, schema, is_unknown: None, ..self.current(table) };
                let created = self.edited(table, blank, edit.as_ref());
                self.set(table, Some(TableEffect { origins: None, ..created }));
            }
            Event::Alter { table, edit } => {
                self.set(table, Some(self.edited(table, self.current(table), edit.as_ref())))
            }
            Event::Rename { from, to } => {
                let mut renamed = self.current(from);
                // The table stays tracked through a swap, so that its hidden columns are guarded.
                if renamed.schema.is_none()
                    && self.scope.ghost_base(checkpoint, from).as_ref() == Some(to)
                    && let Some(tracked) = checkpoint.tracked(to)
                {
                    renamed.schema = Some(tracked.schema.clone());
                    renamed.is_unknown =
                        Some(format!("the job has not seen how the new {to} was made"));
                }
                self.set(to, Some(renamed));
                self.set(from, None);
            }
            Event::Drop(table) => {
                self.set(table, None);
                // Dropping the old copy of a table that was never swapped back drops that table.
                if let Some(base) = self.scope.ghost_base(checkpoint, table)
                    && matches!(phase_of(&base), Some(TablePhase::SwappedOut { ghost, .. }) if ghost == table)
                {
                    self.set(&base, None);
                }
            }
            Event::Truncate(table) => self.set_rows(table, Rows::Truncated),
            Event::RemoveRows { table, adds } => self.set_rows(table, Rows::Fewer { adds: *adds }),
            Event::MoveRows { .. } => {}
            Event::Database { name, encoding, if_absent } => {
                if !(*if_absent && checkpoint.notes.databases.contains_key(name)) {
                    self.set_database(name, encoding.clone());
                }
            }
            Event::DropDatabase(name) => {
                let dropped = checkpoint.tables.iter().filter(|(id, _)| id.database == *name);
                dropped.for_each(|(id, _)| self.set(id, None));
                self.set_database(name, None);
            }
        }
    }

    fn is_news(&self, id: &TableId) -> bool {
        is_news(self.scope, self.checkpoint, id, self.ddl)
    }

    fn set(&mut self, id: &TableId, effect: Option<TableEffect>) {
        self.effects.tables.insert(id.clone(), effect);
    }

    fn set_rows(&mut self, id: &TableId, rows: Rows) {
        self.set(id, Some(TableEffect { rows, ..self.current(id) }));
    }

    fn set_database(&mut self, name: &str, encoding: Option<Encoding>) {
        let is_news =
            self.checkpoint.log.seen.as_ref().is_some_and(|seen| !self.ddl.is_before(seen));
        if is_news && self.scope.pipeline().may_select_in(name) {
            self.effects.databases.push((name.into(), encoding));
        }
    }

    /// The table that has this name, as far as the statement has been read.
    fn current(&self, id: &TableId) -> TableEffect {
        self.effects.tables.get(id).cloned().flatten().unwrap_or_else(|| {
            let tracked = self.checkpoint.tracked(id).filter(|_| self.is_news(id));
            TableEffect {
                old_name: Some(id.clone()),
                schema: tracked.map(|tracked| tracked.schema.clone()),
                origins: None,
                rows: Rows::Same,
                is_unknown: tracked
                    .filter(|tracked| tracked.lacks_schema)
                    .map(|_| format!("the job has no schema for {id}")),
            }
        })
    }

    /// A table whose statement cannot be read gets its schema from its backfill.
    fn edited(&self, id: &TableId, table: TableEffect, edit: &dyn Edit) -> TableEffect {
        let Some(schema) = table.schema.as_ref().filter(|_| table.is_unknown.is_none()) else {
            return table;
        };
        let reason = match edit.apply(schema, self.checkpoint.notes.databases.get(&id.database)) {
            Ok(Some(edited)) => {
                return TableEffect {
                    schema: Some(edited.schema),
                    origins: Some(edited.origins),
                    ..table
                };
            }
            Ok(None) => "its result depends on what the log does not say".into(),
            Err(reason) => reason,
        };
        if table.old_name.is_none() || !self.scope.selects(id) || self.scope.resnapshot.contains(id)
        {
            return TableEffect { schema: None, ..table };
        }
        let cause = format!(
            "the job cannot read the statement at {} that changes {id} ({reason})",
            self.ddl.start
        );
        TableEffect { is_unknown: Some(cause), ..table }
    }
}
