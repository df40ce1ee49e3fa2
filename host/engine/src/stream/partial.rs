//! Row images that lack columns, as under MySQL's `binlog_row_image = MINIMAL` and PostgreSQL's
//! default replica identity.
//!
//! An image after a change gets the rest from its row in the source. That may be later than the
//! change, as a backfill's rows are, and the log then brings whatever came between. An image before a
//! change need only lead to the rows that it has given.

use std::collections::HashSet;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Result;
use arrow_array::{ArrayRef, StringArray, UInt32Array, new_null_array};
use arrow_select::interleave::interleave;
use arrow_select::take::take;
use millrace_model::{
    Diagnostic, LogBatch, Operation, Source, Table, TableId, TableImages, record_batch, write_key,
};
use millrace_plan::{Branch, ColumnSource, Flow};

use crate::operators::coerce::recode;
use crate::operators::{Routed, events, explain};
use crate::sink::SinkTask;

/// Beyond this, a backfill reads the rows, a few at a time.
const MOST_FILLED_BYTES: usize = 128 << 20;

/// See [`Source::advise_full_images`].
pub(super) type Advice<'a> = dyn Fn(&TableId) -> String + Sync + 'a;

/// What reading one table's rows again has come to.
pub(super) struct Reread {
    /// The images that could not be completed, by their index in the batch.
    pub(super) unfilled: BTreeSet<u32>,
    /// The source has answered, so those images' rows are gone from it.
    pub(super) is_answered: bool,
}

/// Fills in what the images after changes lack. `None` if they lack nothing.
pub(super) async fn fill(
    source: &mut dyn Source,
    table: &Table,
    images: &mut TableImages,
    batch: &LogBatch,
) -> Result<Option<Reread>> {
    let wanted = Vec::from_iter(
        images
            .missing
            .iter()
            .copied()
            .filter(|(row, _)| batch.operation_of(images.images[*row]).adds()),
    );
    if wanted.is_empty() {
        return Ok(None);
    }
    let (schema, key) = (&table.schema, table.schema.key_columns());
    let mut reread = Reread {
        unfilled: wanted.iter().map(|(row, _)| images.images[*row]).collect(),
        is_answered: false,
    };
    if key.is_empty() || wanted.iter().any(|(_, column)| key.contains(column)) {
        return Ok(Some(reread));
    }
    match &batch.end {
        Some(end) => source.await_visible(end).await?,
        None => drop(source.current_position().await?),
    }
    let keys = events::only(images, |row| reread.unfilled.contains(&images.images[row]))?.rows;
    let Some(found) = source.rows_by_key(table, &keys).await? else { return Ok(Some(reread)) };
    if found.num_rows() > 0
        && found.get_array_memory_size() / found.num_rows() * keys.num_rows() > MOST_FILLED_BYTES
    {
        return Ok(Some(reread));
    }
    let key_of = |cells: &[_], row| {
        let mut bytes = Vec::new();
        write_key(&mut bytes, cells, row);
        bytes
    };
    let (logged_keys, found_keys) =
        (events::key_cells(schema, &images.rows), events::key_cells(schema, &found));
    let by_key: HashMap<_, _> =
        (0..found.num_rows()).map(|row| (key_of(&found_keys, row), row)).collect();
    // For each column: from which of the two batches, and from which row of it, each value comes.
    let mut picks = BTreeMap::<usize, Vec<(usize, usize)>>::new();
    for cells in wanted.chunk_by(|a, b| a.0 == b.0) {
        let Some(&found_row) = by_key.get(&key_of(&logged_keys, cells[0].0)) else { continue };
        reread.unfilled.remove(&images.images[cells[0].0]);
        for &(row, column) in cells {
            picks
                .entry(column)
                .or_insert_with(|| (0..images.images.len()).map(|row| (0, row)).collect())[row] =
                (1, found_row);
        }
    }
    let mut columns = images.rows.columns().to_vec();
    for (column, picks) in picks {
        columns[column] = interleave(&[&columns[column], found.column(column)], &picks)?;
    }
    images.rows = record_batch(&images.rows.schema(), columns, images.images.len())?;
    Ok(Some(Reread { is_answered: true, ..reread }))
}

/// How an image before a change leads to its target rows.
#[derive(PartialEq)]
enum Way {
    /// Nothing that decides on them is missing.
    Operators,
    /// Its key is passed on unchanged, and is removed from every target.
    Key,
}

/// Fails, completing "since ...", if old values among the `missing` columns are needed.
fn way_for(task: &SinkTask, flow: &Flow, missing: &BTreeSet<usize>) -> Result<Way, String> {
    let schema = &flow.source.table.schema;
    let first_of = |columns: &BTreeSet<usize>| {
        columns.intersection(missing).next().map(|&column| &schema.columns[column].name)
    };
    // The first missing column that the operators need, and whether the key finds all target rows.
    let (mut needed, mut is_key_enough) = (None, true);
    for branch in &flow.branches {
        let (dependence, output) = (branch.dependence(), branch.output());
        let identity = match output.key {
            Some(_) => output.key_columns(),
            None => (0..output.columns.len()).collect(),
        };
        if let Some(name) = first_of(&dependence.inputs_of(&identity)) {
            return Err(format!("the target's row is found by the old value of `{name}`"));
        }
        needed = needed.or(first_of(&dependence.selectors)).or(first_of(&dependence.guest_inputs));
        let is_own = |target: &TableId| {
            let is_alone = task.checkpoint.targets.get(target).is_none_or(|entry| !entry.is_merged);
            is_alone || branch.shard(target).is_some() || first_of(&dependence.selectors).is_none()
        };
        let passed = BTreeSet::from_iter(identity.iter().map(|&column| dependence.passed[column]));
        // Otherwise a row that the filter has left out could take another's key with it.
        let has_source_key =
            schema.key_columns().iter().all(|column| passed.contains(&Some(*column)));
        is_key_enough &= !passed.contains(&None)
            && has_source_key
            && !branch.keeps_rows()
            && branch.targets().all(is_own);
    }
    match needed {
        None => Ok(Way::Operators),
        Some(_) if is_key_enough => Ok(Way::Key),
        Some(name) => {
            Err(format!("only the old value of `{name}` tells which target rows are its own"))
        }
    }
}

const KEEPS_ROWS: &str = "its rule keeps a deleted row with its old values";

/// For a job that is being planned: refuses a table whose changes the log never spells out well enough.
pub(crate) fn check_flows(task: &SinkTask, source: &dyn Source) -> Result<(), Diagnostic> {
    for (id, flow) in &task.dataflow.flows {
        let missing = BTreeSet::from_iter(source.unlogged_columns(&flow.source.table.schema));
        let problem = match () {
            () if missing.is_empty() => None,
            () if flow.soft_deletes => Some(KEEPS_ROWS.into()),
            () if source.omits_new_values(&flow.source.table.schema)
                && task.dataflow.targets_of(id).any(|placed| placed.history.is_some()) =>
            {
                Some("its history needs every version whole".into())
            }
            () => way_for(task, flow, &missing).err(),
        };
        if let Some(why) = problem {
            return Err(Diagnostic::new(format!(
                "the source logs rows of {id} without all their old values, but {why}"
            ))
            .help(source.advise_full_images(id)));
        }
    }
    Ok(())
}

/// The images before updates that lack values, in a source for which that is the rule.
pub(super) fn key_only_images(
    task: &SinkTask,
    tables: &[(&TableId, &TableImages)],
    batch: &LogBatch,
) -> HashSet<u32> {
    let is_usual = |id: &TableId| {
        task.dataflow.flows.get(id).is_some_and(|flow| flow.source.table.schema.identity.is_some())
    };
    let tables = tables.iter().filter(|(id, _)| task.scope.is_change_log() && is_usual(id));
    let rows = tables.flat_map(|(_, images)| {
        images.missing.chunk_by(|a, b| a.0 == b.0).map(|cells| images.images[cells[0].0])
    });
    rows.filter(|&image| batch.operation_of(image) == Operation::UpdateBefore).collect()
}

/// Takes the images that cannot go through the operators out of `images`. Gives the rest, and the
/// target rows that those images remove, of which only the key is known.
pub(super) fn split(
    task: &SinkTask,
    (id, images): (&TableId, &TableImages),
    batch: &LogBatch,
    advice: &Advice,
) -> Result<Option<(TableImages, Vec<Routed>)>> {
    let lacking = Vec::from_iter(
        images.missing.iter().filter(|(row, _)| !batch.operation_of(images.images[*row]).adds()),
    );
    let Some((flow, (first, _))) = task.dataflow.flows.get(id).zip(lacking.first()) else {
        return Ok(None);
    };
    let rows = BTreeSet::from_iter(lacking.iter().map(|(row, _)| *row));
    let key = events::key_cells(&flow.source.table.schema, &images.rows);
    let keeps_key = |&row: &usize| {
        batch.operation_of(images.images[row]) == Operation::UpdateBefore
            && images.images.get(row + 1) == Some(&(images.images[row] + 1))
            && key.iter().all(|part| part.get(row) == part.get(row + 1))
    };
    let way = match flow.soft_deletes && !rows.iter().all(keeps_key) {
        true => Err(KEEPS_ROWS.into()),
        false => way_for(task, flow, &lacking.iter().map(|(_, column)| *column).collect()),
    };
    let way = way.map_err(|why| {
        let position = batch.position_of(images.images[*first]);
        Diagnostic::new(format!(
            "a row of {id} at {position} is logged without all its old values, but {why}"
        ))
        .help(format!("{}, then {}", advice(id), Diagnostic::resnapshot(id)))
    })?;
    if way == Way::Operators {
        return Ok(None);
    }
    let parents = UInt32Array::from_iter_values(rows.iter().map(|&row| row as u32));
    let (text, schema, read) =
        (&task.scope.job.text, &flow.source.table.schema, task.scope.job.metrics.source(id));
    let mut removals = Vec::new();
    for placed in task.dataflow.targets_of(id) {
        let Some(branch) = flow.branch_to(placed.id()) else { continue };
        let (columns, key) = (&placed.schema().columns, placed.schema().key_columns());
        let passed = branch.dependence().passed;
        let arrays = branch
            .column_sources(placed.id(), columns)
            .into_iter()
            .zip(columns)
            .enumerate()
            .map(|(index, (source, stored))| -> Result<ArrayRef> {
                Ok(match source {
                    ColumnSource::SourceName => text.encode(
                        Arc::new(StringArray::from(vec![id.to_string(); rows.len()])),
                        &stored.data_type,
                        0,
                    )?,
                    ColumnSource::Column(output)
                        if key.contains(&index)
                            && let Some(column) = passed[output] =>
                    {
                        let types = (&schema.columns[column].data_type, &stored.data_type);
                        let values = recode(text, images.rows.column(column), types, column, &read);
                        take(
                            &values.map_err(|error| explain(id, error, schema, &images.rows))?,
                            &parents,
                            None,
                        )?
                    }
                    _ => new_null_array(&stored.data_type.arrow(), rows.len()),
                })
            });
        removals.push(Routed {
            placed: placed.clone(),
            columns: arrays.collect::<Result<_>>()?,
            parents: parents.clone(),
        });
    }
    Ok(Some((events::only(images, |row| !rows.contains(&row))?, removals)))
}

/// The images without those that are unfilled. The row of an unfilled update stays in its targets until
/// its delete comes, if that is sure to find it there.
pub(super) fn without_unfilled(
    task: &SinkTask,
    (id, images): (&TableId, &TableImages),
    batch: &LogBatch,
    reread: &Reread,
) -> Result<TableImages> {
    let Some(flow) = task.dataflow.flows.get(id) else { return Ok(images.clone()) };
    let key = flow.source.table.schema.key_columns();
    let goes_by_key = |branch: &Branch| {
        let (dependence, output) = (branch.dependence(), branch.output());
        dependence.selectors.is_empty()
            && output.key.is_some()
            && dependence.inputs_of(&output.key_columns()).iter().all(|column| key.contains(column))
    };
    let is_found_by_key = flow.branches.iter().all(goes_by_key)
        && task.checkpoint.tracked(id).is_none_or(|tracked| tracked.cascades().is_none());
    let cells = events::key_cells(&flow.source.table.schema, &images.rows);
    let stays = |row: usize| {
        batch.operation_of(images.images[row]) == Operation::UpdateBefore
            && reread.unfilled.contains(&(images.images[row] + 1))
            && (!reread.is_answered
                || is_found_by_key && cells.iter().all(|part| part.get(row) == part.get(row + 1)))
    };
    events::only(images, |row| !reread.unfilled.contains(&images.images[row]) && !stays(row))
}
