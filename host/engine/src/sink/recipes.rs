//! Records which rules and components have made a table's target rows, and decides whether the job
//! can go on once those change.

use anyhow::Result;
use millrace_model::{Diagnostic, TableId};
use millrace_plan::Flow;
use serde_json::json;

use super::scope::{Purpose, Scope};
use crate::checkpoint::{Recipe, TableEntry, TablePhase, hash};

/// Empty for a job that keeps no checkpoint, since fingerprints take time.
pub(crate) fn current(scope: &Scope, id: &TableId) -> Result<Recipe> {
    if !scope.has_checkpoint() {
        return Ok(Recipe::default());
    }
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
    Ok(TableEntry {
        phase,
        recipe: current(scope, flow.id())?,
        passed_key: flow.passed_key(),
        targets: TableEntry::targets_of(flow),
    })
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

/// Whether `entry` is to be rewritten with the recipe of `flow`. Unless the change `is_accepted`,
/// fails where the table's old rows may now map to other keys, filters or routes, so that deletes
/// would miss them.
pub(crate) fn adopts(
    scope: &Scope,
    flow: &Flow,
    entry: &TableEntry,
    is_accepted: bool,
) -> Result<bool> {
    let (id, new) = (flow.id(), current(scope, flow.id())?);
    if entry.recipe == new || scope.purpose == Purpose::Retry {
        return Ok(false);
    }
    let old = respelled(scope, id, Some(flow), &entry.recipe, &new)?;
    if old == new {
        return Ok(true);
    }
    let mut undo = String::new();
    let (what, is_only_components) = if old.rules != new.rules {
        ("the steps, expressions or shard columns", false)
    } else if old.variables != new.variables {
        ("the variables in the expressions", false)
    } else if old.has_sql_text_operators != new.has_sql_text_operators {
        let value = if old.has_sql_text_operators { "sql" } else { "flink-cdc" };
        undo = format!(
            "set `transform.text-operators: {value}` under `pipeline` to go on as before; or "
        );
        ("the rules for `LIKE`, `||` and `CONCAT` in the expressions", false)
    } else if old.routers != new.routers {
        ("the routers", false)
    } else {
        ("the components or their config", true)
    };
    let changed = format!("{what} of {id} have changed since the job copied it");
    let keeps_keys =
        is_only_components && entry.passed_key.is_some() && entry.passed_key == flow.passed_key();
    let consequence = if keeps_keys {
        "the job goes on, since each row keeps its key; rows written before keep their old values"
    } else if is_accepted {
        "the job goes on as told; deletes may miss rows written before"
    } else {
        let help = format!(
            "{undo}{}, or with `--accept-changes` to go on although deletes may miss old rows",
            Diagnostic::resnapshot(id)
        );
        return Err(Diagnostic::new(changed).help(help).into());
    };
    scope.warn([format!(
        "{changed}: {consequence}, until `verify --repair` or `--resnapshot {id}`"
    )]);
    Ok(true)
}
