//! Records which rules and components have made a table's target rows, and says what a change of them
//! means for those rows.

use std::collections::BTreeSet;

use anyhow::Result;
use millrace_model::{Column, Diagnostic, TableId};
use millrace_plan::{Branch, Flow};
use serde_json::json;

use super::scope::Scope;
use crate::checkpoint::{Recipe, TableEntry, TablePhase, hash};

/// Empty for a job that keeps no checkpoint, since fingerprints take time.
pub(crate) fn current(scope: &Scope, id: &TableId) -> Result<Recipe> {
    if scope.has_checkpoint() { of_rules(scope, id) } else { Ok(Recipe::default()) }
}

pub(crate) fn of_rules(scope: &Scope, id: &TableId) -> Result<Recipe> {
    let (pipeline, job) = (scope.pipeline(), &scope.job);
    let [steps, routers] = pipeline.components_of(scope.index, id).map(|components| {
        let version = |index| job.components.version(index, &job.fingerprints);
        components.into_iter().map(version).collect::<Result<_>>()
    });
    let variables = match &pipeline.expression_variables(scope.index, id)[..] {
        [] => String::new(),
        variables => job.fingerprints.of(&json!(variables))?,
    };
    Ok(Recipe {
        rules: hash(&pipeline.recipe(scope.index, id)),
        variables: Some(variables),
        has_sql_text_operators: pipeline.has_sql_text_operators(),
        steps: steps?,
        routers: routers?,
    })
}

/// The entry of a table that is in `phase`, and from now on goes through `flow`.
pub(crate) fn entry_for(scope: &Scope, flow: &Flow, mut phase: TablePhase) -> Result<TableEntry> {
    if let Some(tracked) = phase.tracked_mut() {
        (tracked.schema, tracked.lacks_derivations) = (flow.source.table.schema.clone(), false);
    }
    let mut entry = TableEntry {
        phase,
        recipe: current(scope, flow.id())?,
        passed_key: flow.passed_key(),
        targets: TableEntry::targets_of(flow),
        ..TableEntry::default()
    };
    note_hidden(&mut entry, flow);
    Ok(entry)
}

pub(crate) fn note_hidden(entry: &mut TableEntry, flow: &Flow) {
    entry.hidden = Some(lowercase_names(flow.hidden_columns()));
    let targets = flow.targets().filter(|_| flow.branches.len() > 1);
    entry.hidden_by_target = targets.map(|id| (id.clone(), hidden_in(flow, id))).collect();
}

/// `stored`, with today's spelling for each part that gives the same rows as today's.
fn respelled(
    scope: &Scope,
    id: &TableId,
    flow: Option<&Flow>,
    stored: &Recipe,
    today: &Recipe,
) -> Result<Recipe> {
    let (job, mut recipe) = (&scope.job, stored.clone());
    recipe.variables = recipe.variables.or_else(|| today.variables.clone());
    if !flow.is_some_and(Flow::depends_on_text_operators) {
        recipe.has_sql_text_operators = today.has_sql_text_operators;
    }
    let components = scope.pipeline().components_of(scope.index, id);
    for (versions, components) in
        [&mut recipe.steps, &mut recipe.routers].into_iter().zip(components)
    {
        for (version, component) in versions.iter_mut().zip(components) {
            if job.components.has_version(component, version, &job.fingerprints)? {
                *version = job.components.version(component, &job.fingerprints)?;
            }
        }
    }
    Ok(recipe)
}

/// Whether the table's rows were made otherwise than they would be now. `flow` is today's, if it
/// has been planned.
pub(crate) fn has_changed(
    scope: &Scope,
    id: &TableId,
    flow: Option<&Flow>,
    entry: &TableEntry,
) -> Result<bool> {
    let today = current(scope, id)?;
    Ok(respelled(scope, id, flow, &entry.recipe, &today)? != today)
}

/// How the rules for a table differ from those that have made its target rows.
pub(crate) struct RecipeChange {
    /// Says what has changed.
    pub(crate) message: String,
    /// Each source row still gives one row, with the same key and in the same targets.
    pub(crate) keeps_keys: bool,
}

/// `None` if today's recipe gives the same rows. Refuses a change that may well be unintended.
pub(crate) fn compare(
    scope: &Scope,
    flow: &Flow,
    entry: &TableEntry,
    is_accepted: bool,
) -> Result<Option<RecipeChange>> {
    let (id, new) = (flow.id(), current(scope, flow.id())?);
    let old = respelled(scope, id, Some(flow), &entry.recipe, &new)?;
    let changed = |what: &str| format!("{what} of {id} have changed since the job copied it");
    let (what, is_only_components) = if old == new {
        return Ok(None);
    } else if old.rules != new.rules {
        ("the steps, expressions or shard columns", false)
    } else if old.variables != new.variables {
        ("the variables in the expressions", false)
    } else if old.has_sql_text_operators != new.has_sql_text_operators {
        let what = "the rules for `LIKE`, `||` and `CONCAT` in the expressions";
        // These change with a release's default, although the pipeline file is the same.
        if !is_accepted && !scope.pipeline().names_text_operators {
            let help = format!(
                "set `transform.text-operators: {}` under `pipeline` to go on as before, or `{}` to have the table backfilled",
                if old.has_sql_text_operators { "sql" } else { "flink-cdc" },
                if new.has_sql_text_operators { "sql" } else { "flink-cdc" },
            );
            return Err(Diagnostic::new(changed(what)).help(help).into());
        }
        (what, false)
    } else if old.routers != new.routers {
        ("the routers", false)
    } else {
        ("the components or their config", true)
    };
    let keeps_keys =
        is_only_components && entry.passed_key.is_some() && entry.passed_key == flow.passed_key();
    Ok(Some(RecipeChange { message: changed(what), keeps_keys }))
}

fn lowercase_names(columns: Vec<&Column>) -> BTreeSet<String> {
    columns.iter().map(|column| column.name.to_lowercase()).collect()
}

/// The source columns that do not arrive in the target as they are, in lower case. For a target that
/// the flow no longer feeds, those that arrive in none.
pub(crate) fn hidden_in(flow: &Flow, target: &TableId) -> BTreeSet<String> {
    lowercase_names(
        flow.branch_to(target).map_or_else(|| flow.hidden_columns(), Branch::hidden_columns),
    )
}

/// Whether the flow fills that column of the target, or for one that it no longer feeds, of any.
pub(crate) fn gives(flow: &Flow, target: &TableId, column: &str) -> bool {
    let has_it = |branch: &Branch| branch.output().column(column).is_some();
    flow.branch_to(target).map_or_else(|| flow.branches.iter().any(has_it), has_it)
}

/// The source columns whose old values in `target` show more than today's recipe would: those that it newly
/// hides, and those whose mask may have another key. In lower case.
pub(crate) fn exposed_columns(
    scope: &Scope,
    flow: &Flow,
    entry: &TableEntry,
    target: &TableId,
) -> Result<BTreeSet<String>> {
    let (id, mut hidden) = (flow.id(), hidden_in(flow, target));
    if hidden.is_empty() {
        return Ok(hidden);
    }
    let new = current(scope, id)?;
    let old = respelled(scope, id, Some(flow), &entry.recipe, &new)?;
    let configs =
        |recipe: &Recipe| Vec::from_iter(recipe.steps.iter().map(|step| step.config.clone()));
    let may_have_new_key = old.variables != new.variables || configs(&old) != configs(&new);
    let own = entry.hidden_by_target.iter().find(|(known, _)| known == target);
    let hidden_before = own.map(|(_, names)| names).or(entry.hidden.as_ref());
    hidden.retain(|name| {
        let was_hidden = hidden_before.is_some_and(|hidden| hidden.contains(name));
        old != new && (!was_hidden || may_have_new_key && gives(flow, target, name))
    });
    Ok(hidden)
}
