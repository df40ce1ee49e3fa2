//! Applies one DDL statement to the tracked schemas, to find what is under each name afterwards.

use std::collections::BTreeMap;

use millrace_model::{Ddl, Diagnostic, Edit, Encoding, Event, Origin, Schema, TableId};

use crate::branch::Branch;
use crate::revise::Rows;
use crate::state::Standing;

/// The table that has some name after a statement.
#[derive(Clone)]
pub(crate) struct Fate {
    /// Its name before; `None` if the statement has created it.
    pub(crate) origin: Option<TableId>,
    /// `None` if it is not known.
    pub(crate) schema: Option<Schema>,
    /// Those of its columns, if it has been altered.
    pub(crate) origins: Option<Vec<Origin>>,
    pub(crate) rows: Rows,
    pub(crate) needs_check: bool,
}

/// What a statement does to the tables and databases that a branch follows.
#[derive(Default)]
pub(crate) struct Fates {
    /// `None` for a name that is free now.
    pub(crate) tables: BTreeMap<TableId, Option<Fate>>,
    /// `None` for one that is gone, or whose default is not known.
    pub(crate) databases: Vec<(String, Option<Encoding>)>,
}

struct Reading<'a> {
    branch: &'a Branch,
    ddl: &'a Ddl,
    fates: Fates,
}

impl Branch {
    /// Changes nothing. `None` if the statement is of no concern here.
    pub(crate) fn fates(&self, ddl: &Ddl) -> Result<Option<Fates>, Diagnostic> {
        let mut reading = Reading { branch: self, ddl, fates: Fates::default() };
        ddl.events.iter().try_for_each(|event| reading.follow(event))?;
        let mut fates = reading.fates;
        fates.tables.retain(|id, _| self.is_news(id, ddl));
        let unwanted = fates
            .tables
            .extract_if(.., |id, fate| fate.as_ref().is_some_and(|fate| !self.takes_up(id, fate)));
        let created = unwanted.filter(|(id, fate)| {
            fate.as_ref().is_some_and(|fate| fate.origin.as_ref() != Some(id))
        });
        self.shared.progress.warn(created.map(|(id, _)| {
            format!("{id} is not followed, since `scan.binlog.newly-added-table.enabled` is false")
        }));
        Ok((!fates.tables.is_empty() || !fates.databases.is_empty()).then_some(fates))
    }

    pub(crate) fn ghost_base(&self, id: &TableId) -> Option<TableId> {
        self.shared
            .pipeline
            .ghost_base(self.index, id, |base| self.state.tables.get(base).is_some())
    }

    /// A table that is renamed is not new.
    fn takes_up(&self, id: &TableId, fate: &Fate) -> bool {
        let (newcomers, is_known) =
            (self.shared.pipeline.newcomers, |id| self.state.tables.get(id).is_some());
        is_known(id)
            || !self.selects(id)
            || match &fate.origin {
                Some(origin) if origin == id => newcomers.at_start && newcomers.in_log,
                Some(origin) => newcomers.in_log || is_known(origin) || self.is_anothers(origin),
                None => newcomers.in_log,
            }
    }

    /// Whether the branch follows the name, and has not come past `ddl` for it.
    fn is_news(&self, id: &TableId, ddl: &Ddl) -> bool {
        let entry = self.state.tables.get(id);
        let is_followed = entry.map_or_else(
            || self.selects(id) || self.ghost_base(id).is_some(),
            |entry| entry.standing != Standing::Parked,
        );
        let position = entry.and_then(|entry| self.state.position(entry)).or_else(|| self.seen(id));
        is_followed && position.is_some_and(|position| !ddl.is_before(position))
    }
}

impl Reading<'_> {
    fn follow(&mut self, event: &Event) -> Result<(), Diagnostic> {
        let state = &self.branch.state;
        match event {
            Event::Create { table, if_absent, like, edit } => {
                // Either the statement did nothing, or the job has stopped among the rows that follow it.
                let entry = state
                    .tables
                    .get(table)
                    .filter(|entry| !matches!(entry.standing, Standing::Away(_)));
                let exists = entry.is_some_and(|entry| *if_absent || entry.schema.is_some());
                if exists && !self.fates.tables.contains_key(table)
                    || !self.branch.is_news(table, self.ddl)
                {
                    return Ok(());
                }
                let schema =
                    like.as_ref().map_or(Some(Schema::default()), |like| self.current(like).schema);
                let fate = self.edited(
                    table,
                    Fate { origin: None, schema, ..self.current(table) },
                    edit.as_ref(),
                )?;
                self.set(table, Some(Fate { origins: None, ..fate }));
            }
            Event::Alter { table, edit } => {
                self.set(table, Some(self.edited(table, self.current(table), edit.as_ref())?))
            }
            Event::Rename { from, to } => {
                self.set(to, Some(self.current(from)));
                self.set(from, None);
            }
            Event::Drop(table) => {
                self.set(table, None);
                let base = self.branch.ghost_base(table);
                let is_away = |base: &TableId| {
                    state
                        .tables
                        .get(base)
                        .is_some_and(|entry| entry.standing == Standing::Away(table.clone()))
                };
                base.filter(is_away).iter().for_each(|base| self.set(base, None));
            }
            Event::Truncate(table) => {
                self.set(table, Some(Fate { rows: Rows::Truncated, ..self.current(table) }))
            }
            Event::RemoveRows { table, adds } => self.set(
                table,
                Some(Fate { rows: Rows::Fewer { adds: *adds }, ..self.current(table) }),
            ),
            Event::Database { name, encoding, if_absent } => {
                if !(*if_absent && state.notes.databases.contains_key(name)) {
                    self.set_database(name, encoding.clone());
                }
            }
            Event::DropDatabase(name) => {
                state
                    .tables
                    .iter()
                    .filter(|(id, _)| id.database == *name)
                    .for_each(|(id, _)| self.set(id, None));
                self.set_database(name, None);
            }
        }
        Ok(())
    }

    fn set(&mut self, id: &TableId, fate: Option<Fate>) {
        self.fates.tables.insert(id.clone(), fate);
    }

    fn set_database(&mut self, name: &str, encoding: Option<Encoding>) {
        let is_news =
            self.branch.state.job.seen.as_ref().is_some_and(|seen| !self.ddl.is_before(seen));
        if is_news && self.branch.shared.pipeline.may_select_in(name) {
            self.fates.databases.push((name.into(), encoding));
        }
    }

    /// The table that has this name, as far as the statement has been read.
    fn current(&self, id: &TableId) -> Fate {
        self.fates.tables.get(id).cloned().flatten().unwrap_or_else(|| {
            let entry =
                self.branch.state.tables.get(id).filter(|_| self.branch.is_news(id, self.ddl));
            let schema = entry.and_then(|entry| entry.schema.clone());
            Fate {
                origin: Some(id.clone()),
                schema,
                origins: None,
                rows: Rows::Same,
                needs_check: false,
            }
        })
    }

    fn edited(&self, id: &TableId, fate: Fate, edit: &dyn Edit) -> Result<Fate, Diagnostic> {
        let Some(schema) = &fate.schema else { return Ok(fate) };
        match edit.apply(schema, self.branch.state.notes.databases.get(&id.database)) {
            Ok(Some(edited)) => Ok(Fate {
                schema: Some(edited.schema),
                origins: Some(edited.origins),
                needs_check: edited.needs_check,
                ..fate
            }),
            Err(reason) if self.branch.selects(id) && !self.branch.resnapshot.contains(id) => {
                let Ddl { start, text, .. } = self.ddl;
                let message = format!(
                    "cannot read the statement at {start} that changes {id}: {reason}: {text:.1000}"
                );
                Err(Diagnostic::new(message).help(Diagnostic::resnapshot(id)))
            }
            Ok(None) | Err(_) => Ok(Fate { schema: None, ..fate }),
        }
    }
}
