//! Checks that a table which exists already can hold the planned rows exactly.

use millrace_model::{Index, IndexKind, LogicalType, Table, holds};
use millrace_sql::Differences;

use super::ddl::column_type;
use crate::catalog::Described;

/// Gives `table` the types and keys of `existing`, and lists what stands in the way.
pub(super) fn adopt(table: &mut Table, existing: &Described) -> Differences {
    let (actual, mut differences) = (&existing.schema, Differences::default());
    if existing.is_view {
        differences.add("it is a view".into());
        return differences;
    }
    let mut recollated = Vec::new();
    for column in &mut table.schema.columns {
        let Some(position) = actual.position(&column.name) else {
            differences.missing_column(&column.name);
            continue;
        };
        let stored = &actual.columns[position];
        // A float with a fixed number of places rounds without a warning.
        let rounds = matches!(stored.data_type, LogicalType::Float | LogicalType::Double)
            && stored.declared.as_ref().is_some_and(|declared| declared.contains('('))
            && stored.declared != column.declared;
        if rounds || !holds(&stored.data_type, &column.data_type) {
            differences.wrong_type(
                &column.name,
                &column_type(stored, None),
                &column_type(column, None),
            );
        }
        if column.nullable && !stored.nullable {
            differences.not_nullable(&column.name);
        }
        if existing.traits[position].generated {
            differences.add(format!("`{}` is generated", column.name));
        }
        if stored.data_type.encoding() != column.data_type.encoding() {
            recollated.push(&stored.name);
        }
        column.data_type = stored.data_type.clone();
    }
    for (stored, traits) in actual.columns.iter().zip(&existing.traits) {
        if !traits.optional && table.schema.column(&stored.name).is_none() {
            differences.unfilled_column(&stored.name);
        }
    }

    // A key that the table numbers by itself does no harm to keyless rows.
    let is_filled = |index: &Index| {
        index
            .parts
            .iter()
            .any(|part| part.expression || table.schema.column(&part.column).is_some())
    };
    let mut uniques: Vec<_> = actual
        .key
        .iter()
        .chain(&actual.indexes)
        .filter(|index| is_filled(index))
        .cloned()
        .collect();
    uniques.retain(|index| matches!(index.kind, IndexKind::Primary | IndexKind::Unique));
    let key = table.schema.key.as_ref();
    match uniques.iter().position(|index| Index::same_key(Some(index), key)) {
        Some(position) => drop(uniques.remove(position)),
        None => {
            let stored_key = actual.key.as_ref().filter(|key| is_filled(key));
            differences.compare_keys(stored_key, key);
            uniques.retain(|index| Some(index) != stored_key);
        }
    }
    for index in &uniques {
        let planned = |other: &Index| other.kind == IndexKind::Unique && other.covers_same(index);
        let stricter = index.parts.iter().any(|part| recollated.contains(&&part.column));
        if key.is_some() && (stricter || !table.schema.indexes.iter().any(planned)) {
            differences
                .add(format!("its unique key `{}` could make one row replace another", index.name));
        }
    }
    if key.is_some() && !uniques.is_empty() && has_own_columns(table, existing) {
        differences.add("it has both columns of its own and a second unique key, so its rows cannot be upserted".into());
    }
    table.schema.indexes =
        uniques.into_iter().map(|index| Index { kind: IndexKind::Unique, ..index }).collect();
    differences
}

pub(super) fn has_own_columns(table: &Table, existing: &Described) -> bool {
    let mut columns = existing.schema.columns.iter().zip(&existing.traits);
    columns.any(|(column, traits)| !traits.generated && table.schema.column(&column.name).is_none())
}
