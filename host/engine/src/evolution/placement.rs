//! Asks the sink how it stores each target, and enters the answer into the dataflow.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::iter::zip;
use std::sync::Arc;

use anyhow::Result;
use millrace_model::{Alteration, Diagnostic, ErrorKind, Placement, Source, Table, TableId};
use millrace_plan::{Change, Custom, Target};

use super::migration::TargetMigration;
use crate::history;
use crate::operators::{PlacedTarget, partition_filter};
use crate::runtime::Party;
use crate::sink::{Purpose, SinkTask};

/// The columns of a target that the job fills, under the name that it writes to for now.
pub(super) fn written_table(task: &SinkTask, target: &Target) -> Result<Table, Diagnostic> {
    let entry = task.checkpoint.targets.get(&target.table.id);
    let held = entry.map_or(&target.table.schema, |entry| &entry.schema);
    let mut table = millrace_plan::written(held, &target.table)?;
    table.id = task.checkpoint.written_id(&table.id);
    // A truncation's row has no values.
    table
        .schema
        .columns
        .iter_mut()
        .for_each(|column| column.nullable |= task.scope.is_change_log());
    Ok(table)
}

/// What the sink is asked to place.
fn placed_table(task: &SinkTask, target: &Target) -> Result<Table, Diagnostic> {
    let written = written_table(task, target)?;
    match task.checkpoint.targets.get(&target.table.id).filter(|entry| entry.keeps_history) {
        Some(entry) => history::placed_table(written, &entry.schema),
        None => Ok(written),
    }
}

/// Has the sink index the targets that have all their rows now. Comes right after a commit.
pub(crate) async fn build_indexes(task: &mut SinkTask) -> Result<()> {
    let SinkTask { scope, checkpoint, dataflow, unindexed, .. } = task;
    let is_complete = |id: &TableId| {
        dataflow.targets.get(id).is_none_or(|placed| {
            let has_rows = !scope.has_checkpoint()
                || placed.target.sources.iter().all(|source| checkpoint.is_backfilled(source));
            has_rows
                && placed.obstacle.is_none()
                && checkpoint.written_id(id) == *id
                && !checkpoint.pending_ddl.contains_key(id)
        })
    };
    let complete = Vec::from_iter(unindexed.extract_if(.., is_complete));
    let targets = complete.iter().filter_map(|id| task.dataflow.targets.get(id));
    let tables =
        targets.map(|placed| placed_table(task, &placed.target)).collect::<Result<Vec<_>, _>>()?;
    let warnings = task.client.build_indexes(&tables).await?;
    task.scope.warn(warnings);
    Ok(())
}

pub(super) fn has_pending_ddl(task: &SinkTask, migration: &TargetMigration) -> bool {
    task.checkpoint.pending_ddl.contains_key(&migration.id) && !migration.is_new
}

/// Places each target before its steps are taken. One that they will change is taken as it will be.
pub(super) async fn place_ahead(
    task: &mut SinkTask,
    migrations: &[TargetMigration],
    source: &mut dyn Source,
) -> Result<()> {
    let (mut unaltered, mut untouched) = (Vec::new(), Vec::new());
    for migration in migrations {
        let Some(target) = &migration.target else { continue };
        let is_remade = migration.save_mode_steps.iter().any(
            |step| matches!(step, Alteration::Drop(id) if id.database == migration.id.database),
        );
        let runs_save_mode = migration.is_new && task.scope.purpose == Purpose::Run;
        let custom = task.scope.settings(target).custom.as_ref().filter(|_| runs_save_mode);
        // After a cut-over, a target has triggers and generated columns, into which no sink would write.
        let is_imagined = task.scope.purpose == Purpose::Preview || task.scope.cutover.is_some();
        if is_imagined || is_remade || !migration.steps.is_empty() && !task.scope.is_change_log() {
            let designed = task.client.design(&placed_table(task, target)?)?;
            enter(
                task,
                target,
                Placement { exists: !migration.is_new || task.scope.cutover.is_some(), ..designed },
                None,
            )?;
        } else if has_pending_ddl(task, migration) || custom.is_some_and(may_define_tables) {
            place_unsure(task, target, source).await?;
        } else {
            if runs_save_mode && migration.save_mode_steps.is_empty() && custom.is_none() {
                untouched.push(&migration.id);
            }
            unaltered.push(target);
        }
    }
    place(task, &unaltered, source).await?;
    check_names(task)?;
    check_new(task, &untouched).await
}

/// Places targets as the sink has them now, and fetches the character sets that their rows need.
pub(crate) async fn place(
    task: &mut SinkTask,
    targets: &[&Target],
    source: &mut dyn Source,
) -> Result<()> {
    let tables = targets.iter().map(|target| placed_table(task, target));
    let placements = task.client.place(&tables.collect::<Result<Vec<_>, _>>()?).await?;
    let job = task.scope.job.clone();
    for (target, placement) in zip(targets, placements) {
        let names = job.pipeline.run_overrides.partition.keys();
        let filtered =
            Vec::from_iter(names.filter_map(|name| placement.table.schema.column(name).cloned()));
        job.text.load_for(&filtered, source).await?;
        enter(task, target, placement, None)?;
    }
    let sources = BTreeSet::from_iter(targets.iter().flat_map(|target| &target.sources));
    job.text.load(task.dataflow.charsets(sources), source).await
}

/// Places targets whose sources are planned only further on in the log, as the checkpoint has them.
pub(super) async fn place_unplanned(
    task: &mut SinkTask,
    migrations: impl Iterator<Item = &TargetMigration>,
    source: &mut dyn Source,
) -> Result<()> {
    let unplaced =
        migrations.filter(|migration| !task.dataflow.targets.contains_key(&migration.id));
    let mut targets =
        BTreeMap::from_iter(unplaced.filter_map(|TargetMigration { id, before, .. }| {
            // The checkpoint no longer has a target that is being dropped.
            let entry = task.checkpoint.targets.get(id).or(before.as_ref())?;
            let table = Table { id: id.clone(), schema: entry.schema.clone() };
            Some((id, Target { table, sources: Vec::new(), keys_may_collide: false }))
        }));
    if targets.is_empty() {
        return Ok(());
    }
    for (source_id, entry) in task.checkpoint.tables.iter() {
        for (target_id, _) in &entry.targets {
            if let Some(target) = targets.get_mut(target_id) {
                target.sources.push(source_id.clone());
            }
        }
    }
    place(task, &Vec::from_iter(targets.values()), source).await
}

/// Places a target that may not match its plan yet: a killed run has altered it for a statement
/// that comes next in the log, or the user's own SQL is about to. A mismatch then stops the job
/// only if a row comes first.
pub(super) async fn place_unsure(
    task: &mut SinkTask,
    target: &Target,
    source: &mut dyn Source,
) -> Result<()> {
    let id = &target.table.id;
    let obstacle = match place(task, &[target], source).await {
        Ok(()) => {
            let exists =
                task.dataflow.targets.get(id).is_some_and(|placed| placed.placement.exists);
            if exists || !task.client.has_catalog || !task.checkpoint.pending_ddl.contains_key(id) {
                return Ok(());
            }
            Diagnostic::new(format!("{id} is gone from {}", task.client.location()))
                .help("run with `--restart`")
        }
        Err(error) if ErrorKind::of(&error) == ErrorKind::Fatal => error.downcast()?,
        Err(error) => return Err(error),
    };
    let designed = task.client.design(&placed_table(task, target)?)?;
    enter(task, target, Placement { exists: true, ..designed }, Some(obstacle))
}

fn enter(
    task: &mut SinkTask,
    target: &Target,
    mut placement: Placement,
    obstacle: Option<Diagnostic>,
) -> Result<()> {
    let (scope, id) = (&task.scope, &target.table.id);
    placement.partition_keys = partition_keys(task, target, &placement)?;
    let partition = partition_filter::values(scope.pipeline(), id, &placement.table.schema)?;
    let has_no_folder = |column: &usize| {
        scope.capabilities.partitions && !placement.partition_keys.contains(column)
    };
    if let Some(column) = partition.iter().map(|(column, _)| *column).find(has_no_folder) {
        let name = &placement.table.schema.columns[column].name;
        return Err(Diagnostic::new(format!("the files of {id} are not partitioned by `{name}`"))
            .help("add it to `partition-keys`")
            .into());
    }
    scope.warn(placement.warnings.clone());
    let written = scope.job.metrics.target(scope.index, id, &target.sources);
    let (location, settings) = (task.client.location(), scope.settings(target).clone());
    let mut history = None;
    if task.checkpoint.targets.get(id).is_some_and(|entry| entry.keeps_history) {
        let branches = target
            .sources
            .iter()
            .filter_map(|source| task.dataflow.flows.get(source)?.branch_to(id));
        let columns = written_table(task, target)?.schema.columns;
        let varies =
            columns.iter().map(|column| branches.clone().any(|branch| branch.varies(&column.name)));
        let stored = placement;
        placement = history::present_rows(&stored, columns.len());
        history = Some(task.client.history(stored, varies.collect(), &scope.job.folder)?);
    }
    let mut placed = PlacedTarget::new(target.clone(), placement, location, settings, written);
    placed.open_calls = scope
        .job
        .metrics
        .waits
        .calls_to(Party::Target { sink: scope.name().into(), table: id.clone() });
    placed.holds_extremes = task.scope.capabilities.holds_extremes;
    (placed.partition, placed.obstacle, placed.history) = (partition, obstacle, history);
    if let Some(connections) = placed.settings.apply_parallelism {
        match obstacle_to_parallel_apply(&placed) {
            Some(reason) => {
                scope.warn([format!("{id} is not applied in parallel, since {reason}")])
            }
            None => placed.placement.apply_parallelism = connections,
        }
    }
    task.dataflow.targets.insert(id.clone(), Arc::new(placed));
    task.unindexed.insert(id.clone());
    Ok(())
}

/// Parallel apply changes the order of different rows' changes, and repeats some after a kill.
fn obstacle_to_parallel_apply(placed: &PlacedTarget) -> Option<String> {
    Some(match &placed.placement.order_constraint {
        _ if placed.is_keyless() => "it has no key".into(),
        _ if placed.history.is_some() => "it keeps history".into(),
        _ if placed.check_keys => "two of its rows could get the same key, which is checked".into(),
        _ if placed.placement.single_writer => "it has a second unique key".into(),
        constraint => format!("it has {}", constraint.as_ref()?),
    })
}

/// The columns that a source's transform rule names, or else those that the sink has for the table.
fn partition_keys(
    task: &SinkTask,
    target: &Target,
    placement: &Placement,
) -> Result<Vec<usize>, Diagnostic> {
    let (scope, id) = (&task.scope, &target.table.id);
    let keys =
        target.sources.iter().map(|source| scope.pipeline().partition_keys(scope.index, source));
    let mut of_rules = BTreeSet::from_iter(keys.filter(|keys| !keys.is_empty()));
    if of_rules.len() > 1 {
        return Err(Diagnostic::new(format!(
            "the sources of {id} have different `partition-keys`"
        ))
        .help("give them the same"));
    }
    if !scope.capabilities.partitions && of_rules.pop_first().is_some() {
        scope.warn([format!(
            "`partition-keys` do not apply to {id} in the sink `{}`, which has no folders",
            scope.name()
        )]);
    }
    let find = |name: &String| {
        placement.table.schema.position(name).ok_or_else(|| {
            Diagnostic::new(format!("{id} has no column `{name}`, which `partition-keys` names"))
                .help("name one of its columns; `overrides` gives single tables keys of their own")
        })
    };
    of_rules
        .pop_first()
        .unwrap_or(&scope.settings(target).partition_keys)
        .iter()
        .map(find)
        .collect()
}

/// Refuses a target that is a source too, and two targets that get one name in the sink.
fn check_names(task: &SinkTask) -> Result<(), Diagnostic> {
    // Without case, as some servers compare names.
    let folded = |id: &TableId| (id.database.to_lowercase(), id.table.to_lowercase());
    let sources = if task.client.is_at_source { task.scope.job.metrics.read() } else { Vec::new() };
    let sources: HashMap<_, _> =
        sources.into_iter().map(|source| (folded(&source.table), source.table)).collect();
    let mut names = HashMap::new();
    for (id, placed) in
        task.dataflow.targets.iter().filter(|(id, _)| task.checkpoint.targets.contains(id))
    {
        if let Some(source) = sources.get(&folded(id)) {
            return Err(Diagnostic::new(format!(
                "{source} is both a source and a target on the same server"
            ))
            .help("route it elsewhere, as with `sink-table: copy.<>` and `replace-symbol: <>`"));
        }
        let (name, sink) = (&placed.placement.name, task.scope.name());
        if let Some(other) = names.insert(name, id) {
            let message = format!("{other} and {id} would both be {name} in the sink `{sink}`");
            return Err(Diagnostic::new(message).help("give one of them another name with a route"));
        }
    }
    Ok(())
}

/// `targets` are new to the job, and no save mode touches them.
async fn check_new(task: &mut SinkTask, targets: &[&TableId]) -> Result<()> {
    let (scope, sink, mut at_risk) = (&task.scope, task.scope.name(), Vec::new());
    for placed in targets.iter().filter_map(|id| task.dataflow.targets.get(id)) {
        let (id, exists) = (placed.id(), placed.placement.exists);
        if !exists && !scope.policy().allows(Change::CreateTable) {
            let message = format!(
                "{id} does not exist in the sink `{sink}`, whose schema changes leave out `create.table`"
            );
            return Err(Diagnostic::new(message)
                .help("create it there, or let the job do so")
                .into());
        }
        let gets_backfill =
            !placed.target.sources.iter().any(|source| task.checkpoint.is_backfilled(source));
        let may_have_rows = exists && !task.checkpoint.notes.dropped_logs.contains(id);
        let is_rerun =
            task.checkpoint.targets.get(id).is_some_and(|entry| !entry.outdated.is_empty());
        if may_have_rows && gets_backfill && !is_rerun && (placed.is_keyless() || scope.appends()) {
            at_risk.push(id.clone());
        }
    }
    for (id, _) in
        zip(&at_risk, task.client.have_rows(&at_risk).await?).filter(|(_, has_rows)| *has_rows)
    {
        if task.dataflow.targets[id].is_keyless() {
            let message = format!(
                "{id} has no key and has rows already in the sink `{sink}`, so copying it would repeat them"
            );
            let help = "set `save-mode: keep-schema-drop-data`, or leave its source out with `tables.exclude`";
            return Err(Diagnostic::new(message).help(help).into());
        }
        scope.warn([format!("{id} has files already in the sink `{sink}`; the new ones go beside them, and readers see both")]);
    }
    Ok(())
}

/// Whether the user's SQL may change the tables that are there now.
fn may_define_tables(custom: &Custom) -> bool {
    const VERBS: [&str; 5] = ["ALTER", "CREATE", "DROP", "RENAME", "CALL"];
    let mut words =
        custom.text.split(|character: char| !character.is_alphanumeric() && character != '_');
    words.any(|word| VERBS.iter().any(|verb| word.eq_ignore_ascii_case(verb)))
}
