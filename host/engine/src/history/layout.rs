//! The table in which a sink holds a history.

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use millrace_model::{
    Alteration, Column, Diagnostic, IndexKind, IndexPart, LogicalType, Placement, Schema, Table,
};

/// They are the table's last. The third ends its key, so that an open version is found at once,
/// however many closed ones its row has. In those it is `_valid_from`, in microseconds since 1970.
pub(super) const COLUMNS: [&str; 3] = ["_valid_from", "_valid_to", VERSION_KEY];
pub(super) const VERSION_KEY: &str = "_version_key";
pub(super) const OPEN: i64 = 0;

fn with_versions(schema: &mut Schema) {
    let time = LogicalType::Timestamp { precision: 6 };
    let types =
        [(time.clone(), false), (time, true), (LogicalType::Int { bits: 64, signed: true }, false)];
    let columns = COLUMNS.into_iter().zip(types);
    schema.columns.extend(
        columns.map(|(name, (data_type, nullable))| Column::new(name, data_type, nullable)),
    );
    schema.key.iter_mut().for_each(|key| key.parts.push(IndexPart::whole(VERSION_KEY)));
    for index in schema.indexes.iter_mut().filter(|index| index.kind == IndexKind::Unique) {
        (index.kind, index.is_hashed) = (IndexKind::Plain, false);
    }
}

/// What the sink is asked to place. It has the columns that the job no longer fills too, since closing
/// a version moves their values. `held` is the target's whole schema.
pub(crate) fn placed_table(mut written: Table, held: &Schema) -> Result<Table, Diagnostic> {
    let id = &written.id;
    if written.schema.key.is_none() {
        return Err(Diagnostic::new(format!("{id} has no key, so `write-mode: history` cannot tell which row a version is of"))
            .help("name columns that tell its rows apart in `primary-keys`, or give it `write-mode: current` in `overrides`"));
    }
    if let Some(name) = COLUMNS.iter().find(|name| held.column(name).is_some()) {
        return Err(Diagnostic::new(format!(
            "{id} has a column `{name}`, which its history needs for itself"
        ))
        .help("rename it with a transform"));
    }
    let retired =
        held.columns.iter().filter(|column| written.schema.column(&column.name).is_none());
    written.schema.columns.extend(Vec::from_iter(retired.cloned()));
    with_versions(&mut written.schema);
    Ok(written)
}

/// The history as a table of its present rows, with the first `width` columns.
pub(crate) fn present_rows(stored: &Placement, width: usize) -> Placement {
    let mut present = stored.clone();
    let schema = &mut present.table.schema;
    schema.key.iter_mut().for_each(|key| drop(key.parts.pop()));
    schema.columns.truncate(width);
    *schema = schema.restricted(|_| true);
    present
}

/// A step for the present rows, as the sink must take it.
pub(crate) fn stored_step(step: &Alteration) -> Alteration {
    let mut step = step.clone();
    if let Alteration::Reshape(reshape) = &mut step {
        with_versions(&mut reshape.before);
        with_versions(&mut reshape.after.schema);
    }
    step
}

/// The `_valid_from` of rows of the stored table.
pub(super) fn starts(rows: &RecordBatch) -> &[i64] {
    rows.column(rows.num_columns() - COLUMNS.len()).as_primitive::<Int64Type>().values()
}

/// The `_version_key` of rows of the stored table.
pub(super) fn version_keys(rows: &RecordBatch) -> &[i64] {
    rows.column(rows.num_columns() - 1).as_primitive::<Int64Type>().values()
}
