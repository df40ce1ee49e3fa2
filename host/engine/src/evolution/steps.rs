//! The steps that give one target its new columns, and the right values in them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use millrace_model::{
    Alteration, Column, Constant, Diagnostic, Filling, Index, Position, Reshape, Schema, Shard,
    Table, TableId,
};
use millrace_plan::{Behavior, Change, Evolution, Evolved, Target};

use super::migration::TargetMigration;
use super::targets::Draft;
use super::voiding::has_same_key;
use crate::checkpoint::TargetEntry;
use crate::operators::coerce::fit;

/// What is known so far of one target's needs. Names in sets are in lower case.
#[derive(Default)]
pub(super) struct TargetWork {
    pub(super) renamed_from: Option<TableId>,
    pub(super) drops: bool,
    /// Its entry, if it is dropped.
    pub(super) dropped: Option<TargetEntry>,
    pub(super) clears: Vec<Option<Shard>>,
    /// The sources whose rows a backfill replaces, each with what tells them from those of others.
    pub(super) voided: BTreeMap<TableId, Option<Shard>>,
    /// Columns that DDL has retyped, and whose values a backfill overwrites. By their old names.
    pub(super) converted: BTreeSet<String>,
    /// A backfill relies on the clearing.
    pub(super) is_forced: bool,
    pub(super) renames: Vec<(String, String)>,
    /// Each column's value in the source's type.
    pub(super) defaults: Vec<(String, Constant)>,
    pub(super) fills: Vec<(String, Filling, Option<Shard>)>,
    /// Columns whose old values are wrong until a backfill has overwritten them.
    pub(super) unreliable: BTreeSet<String>,
    /// Columns that a source has stopped filling.
    pub(super) lost: BTreeSet<String>,
}

impl Draft<'_> {
    /// Turns a target's work into steps, and records the target as it will be after them.
    pub(super) fn conclude(
        &mut self,
        id: TableId,
        mut work: TargetWork,
        target: Option<Target>,
    ) -> Result<TargetMigration> {
        self.settle_voided(&id, &mut work, target.as_ref());
        let mut steps = Vec::from_iter(
            work.renamed_from.clone().map(|from| Alteration::Rename { from, to: id.clone() }),
        );
        let (flows, mut entry) = (self.feeders(&id), self.checkpoint.targets.get(&id).cloned());
        let keeps_history = target.as_ref().map(|target| self.scope.settings(target).keeps_history);
        if entry
            .as_ref()
            .zip(keeps_history)
            .is_some_and(|(entry, wanted)| entry.keeps_history != wanted)
        {
            let message = format!(
                "{id} in the sink `{}` has been written with another `write-mode`",
                self.scope.name()
            );
            let help =
                "set it as it was; or rename or drop that table there, and the job copies it anew";
            return Err(Diagnostic::new(message).help(help).into());
        }
        let keeps_history = keeps_history.unwrap_or_default();
        // A history that a killed run has renamed to it is gone on with, since nothing could bring it back.
        let inherits = entry.is_none() && keeps_history && self.checkpoint.has_just_renamed_to(&id);
        let before = work.dropped.take().or_else(|| entry.clone());
        // A killed run may have created it for a schema that has changed since, or renamed a table to it.
        let is_remnant = entry.is_none()
            && !inherits
            && (target.is_some() && self.checkpoint.has_just_created(&id)
                || self.checkpoint.has_just_renamed_to(&id))
            && !self.ownership.is_shared(self.scope, &id)
            && !self.scope.appends();
        steps.extend((work.drops || is_remnant).then(|| Alteration::Drop(id.clone())));
        let (is_cleared, has_rows) =
            (work.clears.contains(&None), flows.iter().any(|flow| self.has_written(flow)));
        if let Some(aside) = entry.as_ref().and_then(|entry| match entry.keeps_history {
            true => self.name_history_aside(
                &id,
                entry,
                &work,
                target.as_ref().filter(|_| is_cleared || !has_rows),
            ),
            false => self.name_aside(&id, entry, &work, target.as_ref().filter(|_| !has_rows)),
        }) {
            self.warnings.push(format!("{id} starts anew, and what it held is kept in {aside}"));
            steps.push(Alteration::Rename { from: id.clone(), to: aside });
            self.checkpoint.targets.remove(&id);
            (entry, work.is_forced) = (None, true);
        }
        let (mut is_loose, mut is_unwritten) = (false, false);
        let (is_new, written_id) = (entry.is_none(), self.checkpoint.written_id(&id));
        let cleared = entry.as_ref().filter(|_| !work.clears.is_empty());
        let cleared_sources = cleared.map(|entry| entry.sources.clone()).unwrap_or_default();
        if let Some(entry) = &mut entry {
            steps.extend(work.clears.iter().map(|shard| Alteration::Clear {
                table: written_id.clone(),
                shard: shard.clone(),
            }));
            if is_cleared {
                entry.leftovers.clear();
                entry.sources.retain(|source| self.checkpoint.is_pending(source));
                (entry.outdated, entry.bookmarks, entry.exposed) = Default::default();
            }
            if let Some(target) = &target {
                let is_outdated = !entry.outdated.is_empty();
                let is_empty =
                    is_cleared || !has_rows && entry.leftovers.is_empty() && !is_outdated;
                is_loose = !is_empty && self.may_hold_other_rows(&id);
                is_unwritten = (is_empty || is_outdated)
                    && flows.iter().all(|flow| self.checkpoint.tracked(flow.id()).is_none());
                if is_unwritten {
                    steps.extend(self.finish_pending(&id, entry));
                }
                steps.extend(self.reshape(
                    entry,
                    &target.table,
                    &work,
                    (is_empty && !keeps_history, is_loose),
                )?);
            } else if !work.drops {
                // Its source is planned further on in the log, and must then find the schema that the entry says.
                is_unwritten = true;
                steps.extend(self.finish_pending(&id, entry));
            }
        }
        let new = |target: &Target| TargetEntry {
            schema: target.table.schema.clone(),
            keeps_history,
            outdated: target.sources.iter().filter(|_| inherits).cloned().collect(),
            ..TargetEntry::default()
        };
        if let Some(mut entry) = entry.or_else(|| target.as_ref().map(new)) {
            entry.is_merged |=
                flows.len() > 1 || flows.iter().any(|flow| flow.shard(&id).is_some());
            entry.sources.extend(flows.iter().map(|flow| flow.id().clone()));
            entry.leftovers.extend(
                flows.iter().filter(|flow| flow.keeps_rows_in(&id)).map(|flow| flow.id().clone()),
            );
            if self.checkpoint.targets.get(&id) != Some(&entry) {
                self.checkpoint.targets.insert(id.clone(), entry);
            }
        }
        if let Some(before) = &before {
            steps = self.with_archiving((&id, before), &work, steps);
        }
        Ok(TargetMigration {
            before,
            is_forced: work.is_forced || work.renamed_from.is_some(),
            replays: self.replays_into(&id),
            id,
            target,
            steps,
            save_mode_steps: Vec::new(),
            renamed_from: work.renamed_from,
            cleared_sources,
            is_loose,
            is_unwritten,
            is_new,
        })
    }

    /// Takes the steps that a killed run has announced, so that the target's schema is known again.
    fn finish_pending(&self, id: &TableId, entry: &mut TargetEntry) -> Vec<Alteration> {
        let schemas =
            self.checkpoint.pending_ddl.get(id).into_iter().flat_map(|pending| &pending.schemas);
        let written_id = self.checkpoint.written_id(id);
        let reshapes = schemas.filter_map(|after| {
            let before = std::mem::replace(&mut entry.schema, after.clone());
            reshape_step(&written_id, [&before, after], &[], Vec::new())
        });
        let mut steps = Vec::from_iter(reshapes);
        // Those of a source with types of its own are announced looser than the killed run took them.
        if !steps.is_empty() && entry.schema.columns.iter().any(|column| column.native.is_some()) {
            let mut strict = entry.schema.clone();
            strict.columns.iter_mut().for_each(|column| column.nullable = false);
            steps.extend(reshape_step(&written_id, [&strict, &entry.schema], &[], Vec::new()));
        }
        steps
    }

    /// Whether the target may hold rows that are not those of its sources at the job's position. Its
    /// schema must then stay wide enough for them.
    fn may_hold_other_rows(&self, id: &TableId) -> bool {
        self.replays_into(id)
            || self.feeders(id).iter().any(|flow| !self.checkpoint.is_backfilled(flow.id()))
    }

    /// For a target that a killed run was altering, this is as that run found it, wherever the replay
    /// boundary is now. So both runs come to the same steps.
    fn replays_into(&self, id: &TableId) -> bool {
        self.replays && self.checkpoint.pending_ddl.get(id).is_none_or(|pending| pending.replays)
    }

    /// Whether a killed run may have followed this same statement in the target.
    fn repeats_statement(&self, id: &TableId) -> bool {
        let feeders = self.feeders(id);
        let mut branches = feeders.iter().filter_map(|flow| flow.branch_to(id));
        self.checkpoint.pending_ddl.contains_key(id)
            && branches.any(|branch| self.trace_of(branch).is_some())
    }

    /// A name for the old table, where a policy has kept something in it that cannot stay.
    /// `successor` is its plan, if none of its rows are those of its present sources.
    fn name_aside(
        &self,
        id: &TableId,
        entry: &TargetEntry,
        work: &TargetWork,
        successor: Option<&Target>,
    ) -> Option<TableId> {
        let is_cleared = work.clears.contains(&None);
        let has_other_key = |target: &Target| {
            !Index::same_key(entry.schema.key.as_ref(), target.table.schema.key.as_ref())
        };
        let is_lenient = self.scope.policy().behavior == Behavior::Lenient;
        let would_lose = is_cleared
            && work.is_forced
            && !self.scope.archives_for_ddl()
            && (!entry.leftovers.is_empty() || is_lenient && !entry.retired.is_empty());
        let would_clash =
            !is_cleared && !entry.leftovers.is_empty() && successor.is_some_and(has_other_key);
        let is_allowed = !self.scope.is_change_log()
            && self.scope.policy().allows(Change::CreateTable)
            && self.scope.policy().allows(Change::AddColumn);
        let position =
            (is_allowed && (would_lose || would_clash)).then(|| self.checkpoint.start())??;
        Some(until(id, &position.short_name()))
    }

    /// A name for a history whose versions cannot be found by the key of `successor`, which is its
    /// plan if it is to get all rows anew.
    fn name_history_aside(
        &self,
        id: &TableId,
        entry: &TargetEntry,
        work: &TargetWork,
        successor: Option<&Target>,
    ) -> Option<TableId> {
        let mut held = entry.schema.clone();
        work.renames.iter().for_each(|(from, to)| held.rename_column(from, to));
        successor.filter(|target| !has_same_key(&held, &target.table.schema))?;
        let end = self
            .checkpoint
            .start()
            .map_or_else(|| self.checkpoint.log.clock.latest().to_string(), Position::short_name);
        Some(until(id, &end))
    }

    /// Columns that are filled by an update come first as loose ones, and get their exact form afterwards.
    fn reshape(
        &mut self,
        entry: &mut TargetEntry,
        planned: &Table,
        work: &TargetWork,
        (is_empty, is_loose): (bool, bool),
    ) -> Result<Vec<Alteration>> {
        let written_id = self.checkpoint.written_id(&planned.id);
        let fills = if is_empty { &[][..] } else { &work.fills };
        let filled = work.defaults.iter().map(|(name, _)| name.to_lowercase()).collect();
        let evolution = Evolution {
            policy: self.scope.policy(),
            held: &entry.schema,
            planned,
            is_merged: entry.is_merged,
            is_empty,
            is_loose: is_loose || !fills.is_empty(),
            has_leftovers: !entry.leftovers.is_empty(),
            keeps_history: entry.keeps_history,
            retired: &entry.retired,
            refused: &entry.refused,
            unreliable: &work.unreliable,
            filled: &filled,
            renames: &work.renames,
        };
        let Evolved { cleared, set_aside, mut schema, warnings } = evolution.evolve()?;
        let mut steps = Vec::from_iter(reshape_step(
            &written_id,
            [&entry.schema, &cleared],
            &set_aside,
            Vec::new(),
        ));
        if let Some(Alteration::Reshape(reshape)) =
            steps.first_mut().filter(|_| set_aside.is_empty())
        {
            let returns = |column: &&Column| {
                entry.schema.column(&column.name).is_some()
                    && cleared.column(&column.name).is_none()
                    && column.nullable
                    && !filled.contains(&column.name.to_lowercase())
            };
            reshape.returning = schema.columns.iter().filter(returns).cloned().collect();
        }
        let key = schema
            .key_columns()
            .into_iter()
            .filter(|&key| fills.iter().any(|(name, ..)| schema.columns[key].is_named(name)));
        let retired: BTreeSet<_> = schema
            .columns
            .iter()
            .map(|column| column.name.to_lowercase())
            .filter(|name| planned.schema.column(name).is_none())
            .collect();
        let settled = |is_loose| {
            let again =
                Evolution { held: &schema, is_loose, retired: &retired, renames: &[], ..evolution };
            again.evolve().map(|evolved| evolved.schema)
        };
        let exact = (!fills.is_empty()).then(|| settled(is_loose)).transpose()?;
        let overshot = (is_loose && self.repeats_statement(&planned.id))
            .then(|| settled(false))
            .transpose()?;
        for column in key.collect::<Vec<_>>() {
            (schema.columns[column].nullable, schema.key) = (true, None);
        }
        let defaults = work
            .defaults
            .iter()
            .map(|(name, constant)| Ok((name.clone(), in_type_of(&schema, name, constant)?)));
        let defaults = defaults.collect::<Result<_>>()?;
        steps.extend(reshape_step(&written_id, [&cleared, &schema], &work.renames, defaults));
        for (column, with, shard) in fills.iter().cloned() {
            let with = match with {
                Filling::Constant(constant) => {
                    Filling::Constant(in_type_of(&schema, &column, &constant)?)
                }
                other => other,
            };
            steps.push(Alteration::Fill { table: written_id.clone(), column, with, shard });
        }
        if let Some(exact) = &exact {
            steps.extend(reshape_step(&written_id, [&schema, exact], &[], Vec::new()));
        }
        // A killed run may have tightened the target before a backfill became due, which needs it loose.
        if let Some(overshot) = &overshot {
            let wanted = exact.as_ref().unwrap_or(&schema);
            steps.extend(reshape_step(&written_id, [overshot, wanted], &[], Vec::new()));
        }

        let kept = entry.retired.union(&work.lost).filter(|_| entry.is_merged).cloned();
        (entry.retired, entry.schema) = (kept.chain(retired).collect(), exact.unwrap_or(schema));
        self.warnings.extend(warnings);
        Ok(steps)
    }
}

fn until(id: &TableId, end: &str) -> TableId {
    TableId::new(&id.database, format!("{:.30}_until_{end}", id.table))
}

/// `None` if the two schemas are the same.
fn reshape_step(
    id: &TableId,
    [before, after]: [&Schema; 2],
    renames: &[(String, String)],
    defaults: Vec<(String, Constant)>,
) -> Option<Alteration> {
    (before != after).then(|| {
        let after = Table { id: id.clone(), schema: after.clone() };
        let reshape = Reshape {
            before: before.clone(),
            after,
            renames: renames.into(),
            defaults,
            returning: Vec::new(),
        };
        Alteration::Reshape(Box::new(reshape))
    })
}

fn in_type_of(schema: &Schema, column: &str, constant: &Constant) -> Result<Constant> {
    let data_type = schema
        .column(column)
        .map_or(constant.data_type.clone(), |stored| stored.data_type.decoded());
    let array = fit(&constant.array, &constant.data_type, &data_type, 0).map_err(|error| {
        Diagnostic::new(format!(
            "the new column `{column}` holds {}, which {}",
            constant.value(),
            error.reason
        ))
        .help(error.help)
    })?;
    Ok(Constant { array, data_type })
}
