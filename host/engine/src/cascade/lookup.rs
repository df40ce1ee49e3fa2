//! Finds a child's rows in a target by the values of a foreign key: through the sink's own index, or
//! else through a mirror, which costs one scan of the target.

use std::collections::BTreeMap;
use std::iter::zip;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::new_null_array;
use millrace_model::{
    Cells, LogicalType, Operation, ScannedRow, Source, TableId, parse_column, record_batch,
};

use super::child::{Child, ChildTarget, folds};
use super::graph::Graph;
use super::triggers::{Trigger, edges_of};
use crate::operators::PlacedTarget;
use crate::operators::coerce::recode;
use crate::runtime::cpu::compute;
use crate::runtime::mirror::{Link, Mirror};
use crate::runtime::spill::{
    Cell, PAGE_BYTES, PAGE_ROWS, QueuedRows, RowQueue, join_cells, read_cell, scratch_error,
};
use crate::sink::SinkTask;
use crate::sink::scanned::{respell, to_batch};

/// Lists of values, as texts.
pub(super) type Values = Vec<Vec<Cell>>;

/// The types of some columns, in the source or in a target.
pub(super) type Types<'a> = Vec<&'a LogicalType>;

pub(super) fn types_in<'a>(placed: &'a PlacedTarget, columns: &[usize]) -> Types<'a> {
    columns.iter().map(|&column| &placed.schema().columns[column].data_type).collect()
}

/// The same values in other types.
pub(super) fn convert(
    task: &SinkTask,
    mut values: Values,
    from: &Types,
    to: &Types,
) -> Result<Values> {
    for (part, types) in zip(from, to).enumerate().filter(|(_, (from, to))| from != to) {
        let texts = Vec::from_iter(values.iter().map(|value| value[part].as_deref()));
        let array = parse_column(types.0, &texts)
            .with_context(|| format!("a foreign key has a value that is no {}", types.0))?;
        let array =
            recode(&task.scope.job.text, &array, (types.0, types.1), 0, &Default::default())?;
        let cells = Cells::new(&array, types.1);
        values.iter_mut().enumerate().for_each(|(row, value)| value[part] = cells.get(row).cell());
    }
    Ok(values)
}

/// For each of the values, which are in the child's own types: bytes that are equal exactly when the
/// source takes the values for equal.
pub(super) async fn identities(
    child: &Child,
    source: &mut dyn Source,
    mut values: Values,
) -> Result<Vec<Vec<u8>>> {
    for (part, data_type) in
        child.types().enumerate().filter(|(_, data_type)| folds(data_type)).collect::<Vec<_>>()
    {
        let texts = Vec::from_iter(values.iter().map(|value| value[part].as_deref()));
        let array =
            parse_column(data_type, &texts).context("a foreign key has text that is not UTF-8")?;
        let weights = source.comparable(data_type, array).await?;
        let cells = Cells::new(&weights, data_type);
        values.iter_mut().enumerate().for_each(|(row, value)| value[part] = cells.get(row).cell());
    }
    Ok(values.iter().map(join_cells).collect())
}

/// Asks the sink once for each target.
async fn has_index(task: &mut SinkTask, child: &Child, target: &ChildTarget) -> Result<bool> {
    let known = target.placed.finders().indexes.get(&target.columns).copied();
    if known.is_some() || !child.compares_alike(task, target) {
        return Ok(known == Some(true));
    }
    let metrics = task.scope.job.metrics.clone();
    let Some(writer) = task.client.writer()?.keyed() else { return Ok(false) };
    let has_index =
        metrics.however_long(writer.index(&target.placed.placement, &target.columns)).await;
    let has_index = has_index.with_context(|| {
        format!("cannot index {} in {}", target.placed.id(), target.placed.location)
    })?;
    target.placed.finders().indexes.insert(target.columns.clone(), has_index);
    Ok(has_index)
}

/// Has the sink index each target that a cascade would search, so that the first one need not wait.
/// The caller commits.
pub(crate) async fn make_indexes(task: &mut SinkTask) -> Result<()> {
    let graph = Graph::of(task);
    for edge in graph.edges() {
        let is_needed = task
            .checkpoint
            .tracked(&graph.key(edge).child)
            .and_then(|tracked| tracked.cascades())
            .is_some_and(|cascades| !cascades.are_logged);
        if let Some(child) = Child::study(task, &graph, edge).ok().filter(|_| is_needed) {
            for target in &child.targets {
                has_index(task, &child, target).await?;
            }
        }
    }
    Ok(())
}

fn link_of(child: &Child, target: &ChildTarget) -> Link {
    Link { columns: target.columns.clone(), folds: child.folds() }
}

fn link_number(child: &Child, target: &ChildTarget) -> Option<usize> {
    let link = link_of(child, target);
    target.placed.finders().mirror.as_ref()?.links.iter().position(|known| *known == link)
}

/// Whether [`find`] can be called for the target.
pub(super) async fn can_find(
    task: &mut SinkTask,
    child: &Child,
    target: &ChildTarget,
) -> Result<bool> {
    Ok(link_number(child, target).is_some() || has_index(task, child, target).await?)
}

/// The targets that the triggers may search and that cannot be searched yet, each with its shard column.
async fn unmirrored(
    task: &mut SinkTask,
    graph: &Graph,
    triggers: &[Trigger<'_>],
) -> Result<BTreeMap<TableId, ChildTarget>> {
    let mut targets = BTreeMap::new();
    for edge in edges_of(graph, triggers) {
        let Ok(mut child) = Child::study(task, graph, edge) else { continue };
        for target in std::mem::take(&mut child.targets) {
            if task.checkpoint.tracked(child.id()).is_some()
                && !target.placed.is_keyless()
                && !can_find(task, &child, &target).await?
            {
                targets.insert(target.placed.id().clone(), target);
            }
        }
    }
    Ok(targets)
}

pub(crate) async fn lacks_mirrors(
    task: &mut SinkTask,
    graph: &Graph,
    triggers: &[Trigger<'_>],
) -> Result<bool> {
    Ok(!unmirrored(task, graph, triggers).await?.is_empty())
}

/// A scan gives only what is committed, so everything must be.
pub(crate) async fn load_mirrors(
    task: &mut SinkTask,
    graph: &Graph,
    triggers: &[Trigger<'_>],
) -> Result<()> {
    for ChildTarget { placed, shard_column, .. } in
        unmirrored(task, graph, triggers).await?.into_values()
    {
        let mut links = Vec::new();
        for child in graph
            .edges()
            .filter(|edge| placed.target.sources.contains(&graph.key(*edge).child))
            .filter_map(|edge| Child::study(task, graph, edge).ok())
        {
            for target in child.targets.iter().filter(|target| Arc::ptr_eq(&target.placed, &placed))
            {
                links.extend(Some(link_of(&child, target)).filter(|link| !links.contains(link)));
            }
        }
        let job = task.scope.job.clone();
        let mirror = Mirror::new(placed.schema(), shard_column, links, &job.folder)
            .with_context(|| scratch_error(&job.folder))?;
        let loaded = job.metrics.however_long(fill(mirror, task, &placed)).await;
        placed.finders().mirror = Some(
            loaded
                .with_context(|| format!("cannot read {} in {}", placed.id(), placed.location))?,
        );
    }
    Ok(())
}

async fn fill(mut mirror: Mirror, task: &mut SinkTask, placed: &PlacedTarget) -> Result<Mirror> {
    let (schema, mut page, mut bytes) = (placed.schema(), Vec::new(), 0);
    let mut load = |page: &mut Vec<ScannedRow>| {
        let rows = to_batch(schema, &Vec::from_iter(page.iter().map(|row| &row.cells[..])))?;
        mirror.load(&rows, page.drain(..).map(|row| row.change.unwrap_or((Operation::Snapshot, 0))))
    };
    let mut visit = |mut row: ScannedRow| {
        zip(&mut row.cells, &schema.columns)
            .for_each(|(cell, column)| respell(cell, &column.data_type));
        bytes += row.cells.iter().flatten().map(Vec::len).sum::<usize>();
        page.push(row);
        if page.len() < PAGE_ROWS && bytes < PAGE_BYTES {
            return Ok(());
        }
        bytes = 0;
        load(&mut page)
    };
    task.client.scanner()?.scan(&placed.placement, &mut visit).await?;
    load(&mut page)?;
    compute(|| mirror.finish_loading()).map(|()| mirror)
}

/// At least the target's rows that have one of the `values`, each once. Those are in the child's own
/// types, and have these distinct `sought` identities.
pub(super) async fn find(
    (task, source): (&mut SinkTask, &mut dyn Source),
    (child, target): (&Child, &ChildTarget),
    values: Values,
    sought: &[Vec<u8>],
) -> Result<QueuedRows> {
    let (placed, mut found) = (&target.placed, RowQueue::new(&task.scope.job.folder));
    let (own_types, stored_types) =
        (Vec::from_iter(child.types()), types_in(placed, &target.columns));
    match link_number(child, target) {
        Some(link) if child.folds() => {
            while let spellings @ [_, ..] =
                &with_mirror(placed, |mirror| mirror.unidentified(link))?[..]
            {
                let split = |mut joined: &[u8]| {
                    target.columns.iter().map(|_| read_cell(&mut joined)).collect()
                };
                let stored =
                    spellings.iter().map(|joined| split(joined)).collect::<Result<_, _>>()?;
                let own = convert(task, stored, &stored_types, &own_types)?;
                let identities = identities(child, source, own).await?;
                with_mirror(placed, |mirror| mirror.identify(link, spellings, &identities))?;
                task.scope.job.metrics.beat();
            }
            with_mirror(placed, |mirror| mirror.find(link, sought, &mut found))?;
        }
        Some(link) => {
            let stored = Vec::from_iter(
                convert(task, values, &own_types, &stored_types)?.iter().map(join_cells),
            );
            with_mirror(placed, |mirror| mirror.find(link, &stored, &mut found))?;
        }
        None => {
            let stored = convert(task, values, &own_types, &stored_types)?;
            ask_sink(task, target, &stored, &mut found).await?;
        }
    }
    Ok(found.finish(placed.schema().columns.len())?)
}

fn with_mirror<T>(placed: &PlacedTarget, work: impl FnOnce(&Mirror) -> Result<T>) -> Result<T> {
    let result = compute(|| work(placed.finders().mirror.as_ref().context("it is gone")?));
    result.with_context(|| format!("cannot search the scratch copy of {}", placed.id()))
}

async fn ask_sink(
    task: &mut SinkTask,
    target: &ChildTarget,
    values: &Values,
    found: &mut RowQueue,
) -> Result<()> {
    let (placed, schema) = (&target.placed, target.placed.schema());
    let arrays = schema.columns.iter().enumerate().map(|(index, column)| {
        match target.columns.iter().position(|&sought| sought == index) {
            Some(part) => parse_column(
                &column.data_type,
                &Vec::from_iter(values.iter().map(|value| value[part].as_deref())),
            ),
            None => Some(new_null_array(&column.data_type.arrow(), values.len())),
        }
    });
    let rows = record_batch(
        &placed.arrow,
        arrays.collect::<Option<_>>().context("a value has another type")?,
        values.len(),
    )?;
    let metrics = task.scope.job.metrics.clone();
    let mut visit = |mut row: ScannedRow| {
        zip(&mut row.cells, &schema.columns)
            .for_each(|(cell, column)| respell(cell, &column.data_type));
        Ok(found.push(&join_cells(&row.cells))?)
    };
    let writer = crate::sink::write::keyed(task.client.writer()?)?;
    let result = metrics
        .however_long(writer.find(&placed.placement, &target.columns, &rows, &mut visit))
        .await;
    result.with_context(|| format!("cannot search {} in {}", placed.id(), placed.location))
}
