//! Plans the tables that a statement has changed again, and says whose rows each one continues.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use millrace_model::{
    Copied, Ddl, Diagnostic, Index, Origin, Position, Schema, Table, TableId, holds,
};
use millrace_plan::{Change, Flow};

use crate::branch::Branch;
use crate::history::{Fate, Fates};
use crate::revise::{Move, Rows};
use crate::state::{Standing, TableEntry};

struct Succession<'a> {
    branch: &'a mut Branch,
    ddl: &'a Ddl,
    fates: &'a Fates,
    /// From where the tables' changes are read under their new schemas.
    position: Position,
    moves: Vec<Move>,
    /// Old names whose rows go on under a new one.
    continued: BTreeSet<TableId>,
}

impl Branch {
    /// Brings the tables' entries up to after the statement. Their targets are still to be revised.
    pub(crate) async fn succeed(&mut self, ddl: &Ddl, fates: &Fates) -> Result<Vec<Move>> {
        for (name, encoding) in &fates.databases {
            match encoding {
                Some(encoding) => self.state.notes.databases.insert(name.clone(), encoding.clone()),
                None => self.state.notes.databases.remove(name),
            };
        }
        let position = ddl.end.clone().unwrap_or_else(|| ddl.start.clone());
        let mut succession = Succession {
            branch: self,
            ddl,
            fates,
            position,
            moves: Vec::new(),
            continued: BTreeSet::new(),
        };
        let taken = fates.tables.iter().filter_map(|(id, fate)| Some((id, fate.as_ref()?)));
        let (selected, ghosts): (Vec<_>, Vec<_>) =
            taken.partition(|(id, _)| succession.branch.selects(id));
        for (id, fate) in selected {
            succession.take_over(id, fate).await?;
        }
        ghosts.into_iter().for_each(|(id, fate)| succession.track_ghost(id, fate));
        fates
            .tables
            .iter()
            .filter(|(_, fate)| fate.is_none())
            .for_each(|(id, _)| succession.vacate(id));
        Ok(succession.moves)
    }
}

impl Succession<'_> {
    fn entry(&self, id: &TableId) -> TableEntry {
        self.branch.state.tables.get(id).cloned().unwrap_or_default()
    }

    /// The flow of a table whose schema is tracked.
    fn tracked(&self, id: &TableId) -> Option<Arc<Flow>> {
        self.branch.state.tables.get(id)?.schema.as_ref()?;
        self.branch.wiring.flows.get(id).cloned()
    }

    async fn take_over(&mut self, id: &TableId, fate: &Fate) -> Result<()> {
        let (old, origin) = (self.entry(id), fate.origin.as_ref());
        origin
            .filter(|origin| *origin != id)
            .map_or(Ok(()), |origin| self.check_transform(origin, id))?;
        let rows = match origin {
            None => Rows::Dropped,
            Some(origin) if origin == id && fate.schema.is_none() && old.schema.is_none() => {
                fate.rows
            }
            Some(_) => Rows::Replaced,
        };
        let Some(schema) = &fate.schema else {
            self.moves.push(Move::leaving(id, &old, rows));
            self.branch.state.tables.insert(id.clone(), old.pending());
            return Ok(());
        };
        let after = self
            .branch
            .derive(Table { id: id.clone(), schema: schema.clone() }, 0)
            .map_err(|error| self.refusal(id, error))?;
        let predecessor = match origin {
            Some(origin) if origin == id => {
                self.tracked(id).map(|before| (before, fate.origins.clone(), fate.rows))
            }
            Some(origin) if self.branch.ghost_base(origin).as_ref() == Some(id) => {
                self.tracked(id).map(|before| {
                    let origins =
                        self.origins_in_ghost(origin, &before.source.table.schema, schema);
                    (before, Some(origins), Rows::Swapped)
                })
            }
            Some(origin) if old.targets.is_empty() => self
                .renamed(origin, &after)
                .await?
                .map(|before| (before, fate.origins.clone(), fate.rows)),
            _ => None,
        };
        let position = Some(self.position.clone());
        let Some((before, origins, rows)) = predecessor else {
            self.moves
                .extend([Move::leaving(id, &old, rows), Move::arriving(after.clone(), Rows::Same)]);
            let copied = if origin.is_none() { Copied::All } else { Copied::Nothing };
            self.branch.enter(&after, TableEntry { position, copied, ..TableEntry::default() });
            return Ok(());
        };
        let entry = self.entry(before.id());
        let is_unsettled =
            entry.copying || entry.unsettled.as_ref().is_some_and(|end| self.ddl.is_before(end));
        let keeps_key =
            Index::same_key(before.source.table.schema.key.as_ref(), schema.key.as_ref());
        let mut step = Move {
            before: Some(before.clone()),
            after: Some(after.clone()),
            origins,
            ..Move::leaving(before.id(), &entry, rows)
        };
        if is_unsettled && rows != Rows::Truncated {
            // The copy may have read other columns, or another table, than it took them for.
            step.is_stale = true;
            step.rows = if keeps_key && before.id() == id { rows } else { Rows::Replaced };
        }
        self.moves.push(step);
        self.continued.insert(before.id().clone());
        self.branch.enter(&after, TableEntry { position, standing: Standing::Followed, ..entry });
        Ok(())
    }

    /// A rename must not take rows around the transform that was meant for them.
    fn check_transform(&self, from: &TableId, to: &TableId) -> Result<(), Diagnostic> {
        let (branch, real) =
            (&self.branch, self.branch.ghost_base(from).unwrap_or_else(|| from.clone()));
        if !branch.shared.pipeline.feeds(branch.index, &real)
            || branch.resnapshot.contains(to)
            || branch.shared.pipeline.has_same_transform(branch.index, &real, to)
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

    fn refusal(&self, id: &TableId, error: anyhow::Error) -> anyhow::Error {
        error.downcast::<Diagnostic>().map_or_else(
            |error| error,
            |error| {
                let message = format!(
                    "after the statement at {}, {}: {:.300}",
                    self.ddl.start, error.message, self.ddl.text
                );
                Diagnostic { message, ..error }
                    .help(format!("mend the rule, then {}", Diagnostic::resnapshot(id)))
                    .into()
            },
        )
    }

    /// The flow of `from`, if its targets can stay or be renamed to those of `after`.
    async fn renamed(&mut self, from: &TableId, after: &Flow) -> Result<Option<Arc<Flow>>> {
        let Some(before) =
            self.tracked(from).filter(|_| matches!(self.fates.tables.get(from), Some(None)))
        else {
            return Ok(None);
        };
        let (old, new) = (TableEntry::targets_of(&before), TableEntry::targets_of(after));
        let (policy, state) = (self.branch.policy(), &self.branch.state);
        let may_rename = policy.mirrors()
            && policy.allows(Change::DropTable)
            && policy.allows(Change::CreateTable)
            && !self.branch.appends()
            // After a crash in between, the two names could be with different workers.
            && self.branch.crew.worker.count == 1;
        let mut arrivals = Vec::new();
        for ((from, old_shard), (to, shard)) in old.iter().zip(&new) {
            let is_movable = may_rename
                && state
                    .targets
                    .get(from)
                    .is_some_and(|own| !own.is_merged && own.shadow.is_none())
                && state.targets.get(to).is_none();
            if old_shard.is_some() || shard.is_some() || from != to && !is_movable {
                return Ok(None);
            }
            arrivals.extend((from != to && !state.altering.contains_key(to)).then(|| to.clone()));
        }
        let is_free =
            old.len() == new.len() && !self.branch.sink.exist(&arrivals).await?.contains(&true);
        Ok(is_free.then_some(before))
    }

    fn origins_in_ghost(&self, ghost: &TableId, old: &Schema, new: &Schema) -> Vec<Origin> {
        let Standing::Ghost(ancestors) = self.entry(ghost).standing else {
            return vec![Origin::Unknown; new.columns.len()];
        };
        let origins = new.columns.iter().enumerate().map(|(index, column)| {
            match ancestors.get(index).and_then(|name| old.position(name.as_ref()?)) {
                Some(own) if holds(&column.data_type, &old.columns[own].data_type) => {
                    Origin::Kept(own)
                }
                Some(own) => Origin::Converted(own),
                None => Origin::Unknown,
            }
        });
        origins.collect()
    }

    /// Its schema is tracked, so that the rows after the swap can be read. It gets no flow.
    fn track_ghost(&mut self, id: &TableId, fate: &Fate) {
        let ancestors = match (&fate.schema, &fate.origin, self.entry(id).standing) {
            (Some(schema), None, _) => {
                schema.columns.iter().map(|column| Some(column.name.clone())).collect()
            }
            (Some(_), Some(origin), Standing::Ghost(old)) if origin == id => match &fate.origins {
                Some(origins) => origins
                    .iter()
                    .map(|origin| old.get(origin.column()?).cloned().flatten())
                    .collect(),
                None => old,
            },
            _ => return drop(self.branch.state.tables.remove(id)),
        };
        let (position, schema) = (Some(self.position.clone()), fate.schema.clone());
        let entry = TableEntry {
            position,
            schema,
            copied: Copied::All,
            standing: Standing::Ghost(ancestors),
            ..TableEntry::default()
        };
        self.branch.state.tables.insert(id.clone(), entry);
    }

    fn vacate(&mut self, id: &TableId) {
        let heir =
            self.fates.tables.iter().find(|(_, fate)| {
                fate.as_ref().is_some_and(|fate| fate.origin.as_ref() == Some(id))
            });
        if let Some((ghost, _)) =
            heir.filter(|(name, _)| self.branch.ghost_base(name).as_ref() == Some(id))
        {
            return self
                .branch
                .state
                .tables
                .update(id, |entry| entry.standing = Standing::Away(ghost.clone()));
        }
        if let Some(entry) =
            self.branch.state.tables.remove(id).filter(|_| !self.continued.contains(id))
        {
            self.moves.push(Move::leaving(id, &entry, Rows::Dropped));
        }
    }
}
