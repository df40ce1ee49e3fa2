//! What becomes of old values that a changed rule hides.
//!
//! A backfill overwrites them in a target's present rows. Where they would stay readable all the
//! same, the user must choose between purging and keeping them.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::zip;

use anyhow::Result;
use millrace_model::{Alteration, Capabilities, Diagnostic, Reshape, SourceTable, Table, TableId};

use super::migration::TargetMigration;
use crate::checkpoint::{Checkpoint, TargetEntry};
use crate::sink::{Ownership, Purpose, SinkTask, archive, recipes};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HiddenValues {
    Purge,
    Keep,
}

/// What a run does about the values that it purges.
#[derive(Default)]
pub(crate) struct Purge {
    /// By target.
    steps: BTreeMap<TableId, Vec<Alteration>>,
    /// The tables that start over, since their targets lose rows or columns.
    pub(crate) sources: BTreeSet<TableId>,
}

/// One target with values that are now hidden.
struct Exposure {
    target: TableId,
    entry: TargetEntry,
    /// Its columns that hold them, in lower case.
    columns: BTreeSet<String>,
    /// The target has rows or columns that a backfill does not overwrite.
    is_kept: bool,
}

/// Changes the checkpoint only in memory. With `is_accepted`, old rows stay as they are.
pub(crate) async fn decide(
    task: &mut SinkTask,
    choice: Option<HiddenValues>,
    is_accepted: bool,
) -> Result<Purge> {
    let mut purge = Purge::default();
    let exposures = match task.scope.restarts.then(|| Checkpoint::read(&task.loaded)) {
        _ if task.scope.purpose != Purpose::Run || choice == Some(HiddenValues::Keep) => Vec::new(),
        None => find(task, &task.checkpoint)?,
        Some(forgotten) => {
            forgotten.map_or(Ok(Vec::new()), |checkpoint| find(task, &checkpoint))?
        }
    };
    if exposures.is_empty() {
        return Ok(purge);
    }
    task.ownership = Ownership::read(&task.scope, &mut task.client).await?;
    let archived = archive::list(task).await?;
    let exist = task
        .client
        .exist(&Vec::from_iter(exposures.iter().map(|exposure| exposure.target.clone())))
        .await?;
    for (exposure, exists) in zip(exposures, exist) {
        let Exposure { target, columns, is_kept, .. } = &exposure;
        task.checkpoint.targets.update(target, |entry| entry.exposed.extend(columns.clone()));
        let archived = archived.iter().filter(|archived| {
            let has = |names: &Vec<String>| {
                names.iter().any(|name| columns.contains(&name.to_lowercase()))
            };
            archived.target == *target && archived.columns.as_ref().is_none_or(has)
        });
        let archived = Vec::from_iter(archived.map(|archived| archived.table.clone()));
        let in_target = history_of(task.scope.capabilities, &exposure.entry)
            .or(is_kept.then_some("the rows and columns that it keeps"));
        let in_target = in_target.filter(|_| exists);
        let places = Vec::from_iter(
            in_target.map(String::from).into_iter().chain(archived.iter().map(TableId::to_string)),
        );
        if places.is_empty() || choice.is_none() && is_accepted {
            continue;
        }
        if choice.is_none() {
            return Err(question(task, &exposure, &places).into());
        }
        let mut steps = Vec::from_iter(archived.into_iter().map(Alteration::Drop));
        if in_target.is_some() {
            steps.push(purge_target(task, &exposure).await?);
            purge
                .sources
                .extend(exposure.entry.sources.iter().filter(|id| task.scope.selects(id)).cloned());
        }
        purge.steps.insert(exposure.target, steps);
    }
    Ok(purge)
}

/// Where a target's values stay readable after their rows have been replaced.
fn history_of(capabilities: Capabilities, entry: &TargetEntry) -> Option<&'static str> {
    entry.keeps_history.then_some("the earlier versions of its rows").or(capabilities.history)
}

fn find(task: &SinkTask, checkpoint: &Checkpoint) -> Result<Vec<Exposure>> {
    let (scope, mut exposures) = (&task.scope, BTreeMap::<TableId, Exposure>::new());
    for (id, table) in checkpoint.tables.iter().filter(|(id, _)| scope.selects(id)) {
        let Some(tracked) = table.phase.tracked() else { continue };
        if !scope.pipeline().has_transform(scope.index, id)
            || !recipes::has_changed(scope, id, None, table)?
        {
            continue;
        }
        let source = SourceTable {
            table: Table { id: id.clone(), schema: tracked.schema.clone() },
            estimated_rows: 0,
        };
        // A rule that does not fit the table is refused when that is planned.
        let Ok(flow) = scope.derive_quietly(source) else { continue };
        for (target, shard_column) in &table.targets {
            let hidden = recipes::exposed_columns(scope, &flow, table, target)?;
            let Some(entry) = checkpoint.targets.get(target).filter(|_| !hidden.is_empty()) else {
                continue;
            };
            // A column that the rule no longer fills may have held the values under another name.
            let names = entry.schema.columns.iter().map(|column| &column.name);
            let is_given = |name: &String| {
                recipes::gives(&flow, target, name) || shard_column.as_ref() == Some(name)
            };
            let is_foreign =
                |name: &String| entry.is_merged || entry.retired.contains(&name.to_lowercase());
            let names = names.filter(|name| {
                hidden.contains(&name.to_lowercase()) || !is_given(name) && !is_foreign(name)
            });
            let only_grows = entry.is_merged || !scope.policy().drops_columns();
            for name in names {
                let new = || Exposure {
                    target: target.clone(),
                    entry: entry.clone(),
                    columns: BTreeSet::new(),
                    is_kept: false,
                };
                let exposure = exposures.entry(target.clone()).or_insert_with(new);
                exposure.columns.insert(name.to_lowercase());
                exposure.is_kept |= !entry.leftovers.is_empty() || only_grows && !is_given(name);
            }
        }
    }
    Ok(exposures.into_values().collect())
}

fn question(
    task: &SinkTask,
    Exposure { target, columns, entry, .. }: &Exposure,
    places: &[String],
) -> Diagnostic {
    let columns = Vec::from_iter(columns.iter().map(|name| format!("`{name}`"))).join(", ");
    let purging = match history_of(task.scope.capabilities, entry) {
        Some(_) => format!("removes {target} with its history and copies it anew"),
        None => "removes them there".into(),
    };
    Diagnostic::new(format!(
        "the rules now hide more of {columns} in {target} in the sink `{}`, and its old values would stay readable in {}",
        task.scope.name(),
        places.join(", ")
    ))
    .help(format!("run once with `--hidden-values purge`, which {purging}, or with `--hidden-values keep`"))
}

async fn purge_target(
    task: &mut SinkTask,
    Exposure { target, entry, columns, .. }: &Exposure,
) -> Result<Alteration> {
    let SinkTask { scope, ownership, checkpoint, client, .. } = task;
    if !ownership.owns(scope, checkpoint, target, None) {
        let message = format!(
            "cannot purge {target} in the sink `{}`, which may have rows that are not this job's",
            scope.name()
        );
        return Err(Diagnostic::new(message)
            .help("purge it by hand, and run with `--hidden-values keep`")
            .into());
    }
    let schema = entry.schema.restricted(|column| !columns.contains(&column.name.to_lowercase()));
    if history_of(scope.capabilities, entry).is_none()
        && !scope.restarts
        && !schema.columns.is_empty()
    {
        checkpoint.targets.update(target, |entry| entry.schema = schema.clone());
        let (before, after) = (entry.schema.clone(), Table { id: target.clone(), schema });
        return Ok(Alteration::Reshape(Box::new(Reshape {
            before,
            after,
            renames: Vec::new(),
            defaults: Vec::new(),
            returning: Vec::new(),
        })));
    }
    checkpoint.targets.remove(target);
    let step = match scope.appends() {
        true => Alteration::Clear { table: target.clone(), shard: None },
        false => Alteration::Drop(target.clone()),
    };
    client.check(std::slice::from_ref(&step)).await.map(|()| step)
}

impl Purge {
    pub(crate) fn add_steps(self, migrations: &mut Vec<TargetMigration>) {
        for (id, steps) in self.steps {
            match migrations.iter_mut().find(|migration| migration.id == id) {
                Some(migration) => migration.save_mode_steps.extend(steps),
                None => migrations.push(TargetMigration {
                    id,
                    save_mode_steps: steps,
                    ..TargetMigration::default()
                }),
            }
        }
    }
}
