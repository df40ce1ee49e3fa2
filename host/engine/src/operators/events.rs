//! What kind of change a row is: for expressions that ask, and once it has reached a target.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray, UInt32Array};
use arrow_select::take::{take, take_record_batch};
use millrace_expr::Events;
use millrace_model::{Cells, LogBatch, Operation, Schema, TableImages, write_key};
use millrace_plan::Flow;

/// The events of a backfill's rows, which are all inserts.
pub(crate) fn of_backfill() -> Events {
    Events {
        types: Arc::new(StringArray::from(vec!["+I"])),
        times: Arc::new(Int64Array::from(vec![0])),
    }
}

/// `images` are the indices of `rows` in the log. As in Flink CDC, a change of the key is a delete and an insert.
pub(crate) fn of_log(
    flow: &Flow,
    rows: &RecordBatch,
    images: &[u32],
    changes: &LogBatch,
) -> Events {
    let mut steps = flow.branches.iter().flat_map(|branch| &branch.steps);
    if !steps.any(|step| step.evaluation().is_some_and(|evaluation| evaluation.reads_events)) {
        return of_backfill();
    }
    let key = key_cells(&flow.source.table.schema, rows);
    let keeps_key = |before: usize| {
        images.get(before + 1) == Some(&(images[before] + 1))
            && key.iter().all(|part| part.get(before) == part.get(before + 1))
    };
    let types = images.iter().enumerate().map(|(row, &image)| match changes.operation_of(image) {
        Operation::UpdateBefore if keeps_key(row) => "-U",
        Operation::UpdateAfter if row > 0 && keeps_key(row - 1) => "+U",
        operation if operation.adds() => "+I",
        _ => "-D",
    });
    let times = images.iter().map(|&image| i64::from(changes.images[image as usize].time) * 1000);
    Events {
        types: Arc::new(StringArray::from_iter_values(types)),
        times: Arc::new(Int64Array::from_iter_values(times)),
    }
}

/// The events of the rows that come from `parents`.
pub(crate) fn pick(events: &Events, parents: &UInt32Array) -> Result<Events> {
    let pick = |array: &ArrayRef| {
        if array.len() == 1 { Ok(array.clone()) } else { take(array, parents, None) }
    };
    Ok(Events { types: pick(&events.types)?, times: pick(&events.times)? })
}

/// Those of a table's images whose rows `keep` accepts.
pub(crate) fn only(all: &TableImages, keep: impl Fn(usize) -> bool) -> Result<TableImages> {
    let kept = Vec::from_iter((0..all.images.len()).filter(|&row| keep(row)));
    let missing = all
        .missing
        .iter()
        .filter_map(|(row, column)| Some((kept.binary_search(row).ok()?, *column)));
    Ok(TableImages {
        table: all.table,
        rows: take_record_batch(
            &all.rows,
            &UInt32Array::from_iter_values(kept.iter().map(|&row| row as u32)),
        )?,
        images: kept.iter().map(|&row| all.images[row]).collect(),
        missing: missing.collect(),
    })
}

/// Those of a table's images whose indices in the log are in `range`.
pub(crate) fn within(all: &TableImages, range: &Range<u32>) -> TableImages {
    let [start, end] =
        [range.start, range.end].map(|bound| all.images.partition_point(|image| *image < bound));
    let [first, last] =
        [start, end].map(|bound| all.missing.partition_point(|(row, _)| *row < bound));
    TableImages {
        table: all.table,
        rows: all.rows.slice(start, end - start),
        images: all.images[start..end].into(),
        missing: all.missing[first..last]
            .iter()
            .map(|(row, column)| (row - start, *column))
            .collect(),
    }
}

pub(crate) fn key_cells<'a>(schema: &Schema, rows: &'a RecordBatch) -> Vec<Cells<'a>> {
    schema
        .key_columns()
        .into_iter()
        .map(|column| Cells::new(rows.column(column), &schema.columns[column].data_type))
        .collect()
}

/// What each of a target's rows does to it. Each comes with its index in the log, and with whether its deletes are soft.
///
/// Half of an update whose other half has gone elsewhere, or nowhere, is an insert or a delete.
pub(crate) fn operations(
    schema: &Schema,
    rows: &RecordBatch,
    origins: &[(u32, bool)],
    changes: &LogBatch,
) -> Vec<Operation> {
    let mut is_present = vec![false; changes.images.len() + 1];
    origins.iter().for_each(|&(image, _)| is_present[image as usize] = true);
    let (key, operation) = (key_cells(schema, rows), |image: u32| changes.operation_of(image));
    let keyed = |row: usize, image: u32| {
        let mut bytes = Vec::new();
        write_key(&mut bytes, &key, row);
        (image, bytes)
    };
    let soft = origins
        .iter()
        .enumerate()
        .filter(|(_, (image, is_soft))| *is_soft && operation(*image) == Operation::UpdateAfter);
    let successors: HashSet<_> = soft.map(|(row, (image, _))| keyed(row, *image)).collect();
    let mut has_before = vec![false; is_present.len()];
    let removals =
        origins.iter().enumerate().map(|(row, &(image, is_soft))| match operation(image) {
            Operation::UpdateBefore
                if is_present[image as usize + 1]
                    && (!is_soft || successors.contains(&keyed(row, image + 1))) =>
            {
                has_before[image as usize + 1] = true;
                Operation::UpdateBefore
            }
            Operation::UpdateBefore | Operation::Delete if is_soft => Operation::Insert,
            Operation::UpdateBefore => Operation::Delete,
            other => other,
        });
    let mut operations: Vec<_> = removals.collect();
    for (operation, &(image, _)) in operations.iter_mut().zip(origins) {
        if *operation == Operation::UpdateAfter && !has_before[image as usize] {
            *operation = Operation::Insert;
        }
    }
    operations
}
