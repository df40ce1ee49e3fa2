//! Finds a child's rows in a target by the values of a foreign key: through the sink's own index, or
//! else through a mirror.

use std::iter::zip;

use anyhow::{Context, Result};
use arrow_array::new_null_array;
use millrace_model::{Cells, LogicalType, ScannedRow, Source, parse_column, record_batch};

use super::child::{Child, ChildTarget, folds};
use super::indexes::has_index;
use super::mirrors::{self, link_number, with_mirror};
use crate::operators::PlacedTarget;
use crate::operators::coerce::recode;
use crate::runtime::keys::keyed;
use crate::runtime::scanned::respell_row;
use crate::runtime::spill::{Cell, QueuedRows, RowQueue, join_cells, read_cell};
use crate::sink::SinkTask;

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

/// Whether [`find`] can be called for the target.
pub(super) async fn can_find(
    task: &mut SinkTask,
    child: &Child,
    target: &ChildTarget,
) -> Result<bool> {
    Ok(link_number(child, target).is_some() || has_index(task, child, target).await?)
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
            mirrors::load(task, target, None).await?;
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
            let stored = convert(task, values, &own_types, &stored_types)?;
            mirrors::load(task, target, Some(&stored)).await?;
            let stored = Vec::from_iter(stored.iter().map(join_cells));
            with_mirror(placed, |mirror| mirror.find(link, &stored, &mut found))?;
        }
        None => {
            let stored = convert(task, values, &own_types, &stored_types)?;
            ask_sink(task, target, &stored, &mut found).await?;
        }
    }
    Ok(found.finish(placed.schema().columns.len())?)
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
        respell_row(&mut row.cells, schema);
        Ok(found.push(&join_cells(&row.cells))?)
    };
    let (writer, columns) = (task.client.writer()?, &target.columns);
    let finding = async {
        match &placed.history {
            Some(history) => history.find(writer, columns, &rows, &mut visit).await,
            None => keyed(writer)?.find(&placed.placement, columns, &rows, &mut visit).await,
        }
    };
    let result = metrics.however_long(finding).await;
    result.with_context(|| format!("cannot search {} in {}", placed.id(), placed.location))
}
