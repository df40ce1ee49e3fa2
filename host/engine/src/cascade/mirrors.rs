//! Makes the mirrors of targets that have no index, and loads what a search needs into them.
//!
//! The first few searches each pick their rows out of a columnar target, which is enough for a short
//! run. After that, the whole target is loaded once, and no search reads it again.

use std::collections::{BTreeMap, HashSet};
use std::iter::zip;
use std::sync::Arc;

use anyhow::{Context, Result};
use millrace_model::{Scan, ScannedRow, Sieve, TableId};

use super::child::{Child, ChildTarget};
use super::graph::Graph;
use super::indexes::has_index;
use super::triggers::{Trigger, edges_of};
use crate::operators::PlacedTarget;
use crate::runtime::cpu::compute;
use crate::runtime::mirror::{Link, Loader, Mirror};
use crate::runtime::scanned::respell;
use crate::runtime::spill::{Cell, scratch_error};
use crate::sink::SinkTask;

/// About as many as cost the same as loading the whole target.
const MOST_SIEVED_SEARCHES: usize = 32;
/// With more rows than this in a search, the sieve for their keys would take too much memory.
const MOST_SIEVED_KEYS: usize = 500_000;

fn link_of(child: &Child, target: &ChildTarget) -> Link {
    Link { columns: target.columns.clone(), folds: child.folds() }
}

pub(super) fn link_number(child: &Child, target: &ChildTarget) -> Option<usize> {
    let link = link_of(child, target);
    target.placed.finders().mirror.as_ref()?.links.iter().position(|known| *known == link)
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
                && link_number(&child, &target).is_none()
                && !has_index(task, &child, &target).await?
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

/// Everything must be committed: a mirror is told only of later writes, and a scan gives the rest.
pub(crate) async fn begin_mirrors(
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
        placed.finders().mirror = Some(mirror);
    }
    Ok(())
}

/// Afterwards the mirror has each row with one of these values in the foreign key's columns, as they
/// are stored. `None` stands for any value.
pub(super) async fn load(
    task: &mut SinkTask,
    target: &ChildTarget,
    values: Option<&[Vec<Cell>]>,
) -> Result<()> {
    let (placed, metrics) = (&target.placed, task.scope.job.metrics.clone());
    let (is_whole, searches) = with_mirror(placed, |mirror| {
        mirror.searches += 1;
        Ok((mirror.is_whole, mirror.searches))
    })?;
    if is_whole {
        return Ok(());
    }
    let mut scanner = task.client.scanner_of(placed)?;
    let loading = async {
        let sieve = match values.filter(|_| scanner.sieves() && searches <= MOST_SIEVED_SEARCHES) {
            Some(values) => sieve_for(&mut *scanner, target, values).await?,
            None => None,
        };
        fill(&mut *scanner, placed, sieve).await
    };
    let loaded = metrics.however_long(loading).await;
    loaded.with_context(|| format!("cannot read {} in {}", placed.id(), placed.location))
}

/// A row of a change log may since have moved to another parent, so all entries of its key must pass.
async fn sieve_for(
    scanner: &mut dyn Scan,
    target: &ChildTarget,
    values: &[Vec<Cell>],
) -> Result<Option<Arc<Sieve>>> {
    let (schema, key) = (target.placed.schema(), target.placed.schema().key_columns());
    let takes = |column: &usize| Sieve::takes(&schema.columns[*column].data_type);
    let parts = target.columns.iter().enumerate().filter(|(_, column)| takes(column));
    let sought = parts.map(|(part, &column)| {
        (column, HashSet::from_iter(values.iter().filter_map(|value| value[part].clone())))
    });
    let sieve_of =
        |(column, texts): (usize, _)| Arc::new(Sieve::new(&schema.columns[column].name, texts));
    let Some((column, texts)) = sought.max_by_key(|(_, texts)| texts.len()) else {
        return Ok(None);
    };
    let sieve = sieve_of((column, texts));
    if key.contains(&column) {
        return Ok(Some(sieve));
    }
    let mut keys =
        Vec::from_iter(key.into_iter().filter(takes).map(|column| (column, HashSet::new())));
    let mut narrow = target.placed.placement.clone();
    narrow.table.schema = schema.restricted(|other| {
        other.name == sieve.column
            || keys.iter().any(|(column, _)| schema.columns[*column].name == other.name)
    });
    let places = Vec::from_iter(
        keys.iter()
            .filter_map(|(column, _)| narrow.table.schema.position(&schema.columns[*column].name)),
    );
    let mut visit = |mut row: ScannedRow| {
        for ((column, texts), &place) in
            zip(&mut keys, &places).filter(|((_, texts), _)| texts.len() <= MOST_SIEVED_KEYS)
        {
            respell(&mut row.cells[place], &schema.columns[*column].data_type);
            texts.extend(row.cells[place].take());
        }
        Ok(())
    };
    scanner.scan_sieved(&narrow, &sieve, &mut visit).await?;
    let best = keys.into_iter().max_by_key(|(_, texts)| texts.len());
    Ok(best.filter(|(_, texts)| texts.len() <= MOST_SIEVED_KEYS).map(sieve_of))
}

async fn fill(
    scanner: &mut dyn Scan,
    placed: &PlacedTarget,
    sieve: Option<Arc<Sieve>>,
) -> Result<()> {
    let mut loader = Loader::default();
    let mut visit = |row: ScannedRow| {
        loader.add(row, placed.finders().mirror.as_mut().context("the mirror is gone")?)
    };
    match &sieve {
        Some(sieve) => scanner.scan_sieved(&placed.placement, sieve, &mut visit).await?,
        None => scanner.scan(&placed.placement, &mut visit).await?,
    }
    with_mirror(placed, |mirror| loader.finish(mirror).map(|()| mirror.is_whole = sieve.is_none()))
}

pub(super) fn with_mirror<T>(
    placed: &PlacedTarget,
    work: impl FnOnce(&mut Mirror) -> Result<T>,
) -> Result<T> {
    let result = compute(|| work(placed.finders().mirror.as_mut().context("it is gone")?));
    result.with_context(|| format!("cannot use the scratch copy of {}", placed.id()))
}
