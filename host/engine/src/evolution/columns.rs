//! Decides how a target's old rows come by the right value in each column.

use arrow_array::ArrayRef;
use millrace_model::{Column, Constant, Diagnostic, Filling, Index, Origin, Table};
use millrace_plan::{Behavior, Branch, Change, Target, common_type};

use super::steps::TargetWork;
use super::targets::Draft;
use super::voiding::has_same_key;
use crate::checkpoint::TargetEntry;

impl Draft<'_> {
    /// Decides, for each column that each source gives the target, how the old rows come by its values.
    pub(super) fn assess(&mut self, target: &Target) -> Result<(), Diagnostic> {
        let id = &target.table.id;
        let Some(entry) = self.checkpoint.targets.get(id).cloned() else { return Ok(()) };
        let mut work = self.work.remove(id).unwrap_or_default();
        if !has_same_key(&entry.schema, &target.table.schema) {
            self.replaced.extend(entry.outdated.iter().cloned());
        }
        // A change log is read by its key, and by another one its old entries would show rows that are gone.
        let is_misread = self.scope.is_change_log()
            && !Index::same_key(entry.schema.key.as_ref(), target.table.schema.key.as_ref());
        for flow in self
            .feeders(id)
            .iter()
            .filter(|flow| self.has_written(flow))
            .cloned()
            .collect::<Vec<_>>()
        {
            let Some(branch) = flow.branch_to(id) else { continue };
            self.replaced.extend(is_misread.then(|| branch.id().clone()));
            for (index, column) in branch.output().columns.iter().enumerate() {
                if self.assess_column(branch, index, (&target.table, &entry), &mut work)? {
                    continue;
                }
                work.unreliable.insert(column.name.to_lowercase());
                let is_key = branch.output().key_columns().contains(&index);
                if is_key { &mut self.replaced } else { &mut self.stale }
                    .insert(branch.id().clone());
            }
            let Some((before, _)) = self.trace_of(branch) else { continue };
            let old_names = before.output().columns.iter().map(|old| old.name.to_lowercase());
            for name in
                Vec::from_iter(old_names.filter(|name| branch.output().column(name).is_none()))
            {
                work.lost.insert(name.clone());
                // Another shard keeps the column, and a row without a key is found by all its values.
                if entry.schema.key.is_none() && target.table.schema.column(&name).is_some() {
                    self.replaced.insert(branch.id().clone());
                }
            }
        }
        self.work.insert(id.clone(), work);
        Ok(())
    }

    /// Says whether the column is right, or made so by `work`, without a copy.
    fn assess_column(
        &mut self,
        branch: &Branch,
        index: usize,
        (planned, entry): (&Table, &TargetEntry),
        work: &mut TargetWork,
    ) -> Result<bool, Diagnostic> {
        let (column, policy, appends) =
            (&branch.output().columns[index], self.scope.policy(), self.scope.is_change_log());
        let (name, traced) = (column.name.to_lowercase(), self.trace_of(branch));
        let origin = traced.map_or(Origin::Kept(index), |(_, trace)| trace.columns[index].clone());
        let old_name = traced
            .zip(origin.column())
            .map(|((before, _), old)| before.output().columns[old].name.clone());
        if let (Origin::Converted(_), Some(old_name)) = (&origin, &old_name) {
            work.converted.insert(old_name.to_lowercase());
        }
        let old_name = old_name.as_ref().filter(|old| !column.is_named(old));
        let planned_column = planned.schema.column(&name).unwrap_or(column);
        let wanted = &planned_column.data_type;
        let fits = |stored: &Column| {
            !policy.allows(Change::AlterColumnType)
                || common_type(&stored.data_type, wanted).is_some()
                    && stored.converts_to(planned_column)
        };
        let (held, old) =
            (entry.schema.column(&name), old_name.and_then(|old| entry.schema.column(old)));

        let only_grows = entry.is_merged || policy.behavior == Behavior::Lenient;
        if let Some(old) = old.filter(|old| {
            !only_grows && held.is_none() && planned.schema.column(&old.name).is_none() && fits(old)
        }) {
            let what = format!("rename `{}` in {} to `{}`", old.name, planned.id, column.name);
            if policy.admits(Change::RenameColumn, &what, &mut self.warnings)? {
                work.renames.push((old.name.clone(), column.name.clone()));
                return Ok(matches!(origin, Origin::Kept(_)) && !appends);
            }
        }
        let is_refused = policy.behavior == Behavior::TryEvolve && entry.refused.contains(&name);
        if held.is_none() && (is_refused || !policy.allows(Change::AddColumn)) {
            return Ok(true);
        }
        let (is_present, shard) = (held.is_some_and(fits), branch.shard(&planned.id));
        let constant = |array: ArrayRef| Constant { array, data_type: column.data_type.decoded() };
        let filling = match origin {
            Origin::Kept(_) if is_present && old_name.is_none() => return Ok(true),
            Origin::Constant(value)
                if value.is_null(0)
                    && (!is_present || entry.is_merged && !entry.retired.contains(&name)) =>
            {
                return Ok(true);
            }
            // A fill would overwrite the values of earlier versions too.
            _ if entry.keeps_history && is_present => return Ok(false),
            _ if appends || entry.is_merged && shard.is_none() => return Ok(false),
            Origin::Constant(value) if !is_present && !entry.is_merged => {
                work.defaults.push((column.name.clone(), constant(value)));
                return Ok(true);
            }
            Origin::Constant(value) => Filling::Constant(constant(value)),
            Origin::Kept(_)
                if only_grows && held.is_none_or(|stored| stored.data_type == *wanted) =>
            {
                match old.filter(|old| {
                    old.data_type == *wanted && branch.output().column(&old.name).is_none()
                }) {
                    Some(old) => Filling::Column(old.name.clone()),
                    None => return Ok(false),
                }
            }
            _ => return Ok(false),
        };
        work.fills.push((column.name.clone(), filling, shard));
        Ok(true)
    }
}
