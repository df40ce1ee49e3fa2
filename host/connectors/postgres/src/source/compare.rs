//! Finds what DDL has done to a table, from the schema that a job has, the catalog, and the log's
//! description. These are pure functions.
//!
//! The catalog may be ahead of the log. So before a row that needs it, a table gets an *interim*
//! schema, which has the new columns and is no stricter than the old one. It gets the exact one
//! once the log has passed the moment at which the catalog was read.

use std::collections::HashMap;

use anyhow::Result;
use arrow_array::{ArrayRef, new_null_array};
use millrace_model::{
    Automatic, Cells, Column, Edit, Edited, Encoding, Identity, LogicalType, Origin, Schema, Value,
    extremes, holds,
};

use super::describe::Described;
use super::pgoutput::Relation;
use super::values::ColumnBuilder;
use super::version::{ColumnVersion, Identified};

/// For each of the columns, its place among the relation's, which may lack a generated
/// one. `None` if they are not the relation's columns. A partition may have them in another order.
pub(super) fn places_in(
    relation: &Relation,
    columns: &[Column],
    versions: &[ColumnVersion],
) -> Option<Vec<Option<usize>>> {
    let by_name = HashMap::<&str, usize>::from_iter(
        relation.columns.iter().enumerate().map(|(place, column)| (&*column.name, place)),
    );
    let places =
        columns.iter().zip(versions).map(|(column, version)| match by_name.get(&*column.name) {
            Some(&place) => {
                let logged = &relation.columns[place];
                ((logged.type_oid, logged.modifier) == (version.type_oid, version.modifier))
                    .then_some(Some(place))
            }
            None => (column.automatic == Some(Automatic::Expression)).then_some(None),
        });
    places
        .collect::<Option<Vec<_>>>()
        .filter(|places| places.iter().flatten().count() == relation.columns.len())
}

/// Whether one of the columns' names has gone to another column.
pub(super) fn has_moved_names(old: &Identified, new: &Identified) -> bool {
    let numbers = HashMap::<&str, u16>::from_iter(
        new.schema
            .columns
            .iter()
            .map(|column| &*column.name)
            .zip(new.identity.columns.iter().copied()),
    );
    old.schema
        .columns
        .iter()
        .zip(&old.identity.columns)
        .any(|(column, number)| numbers.get(&*column.name).is_some_and(|now| now != number))
}

/// The schema under which a relation's rows can be read. `None` if they are of one that neither the
/// job nor the catalog has, or if it cannot be told which column is which.
pub(super) fn interim(
    tracked: &Identified,
    current: &Described,
    relation: &Relation,
) -> Result<Option<Schema>> {
    let now = Identified::of(&current.schema)?;
    let fits = |table: &Identified, count: usize| {
        places_in(relation, &table.schema.columns[..count], &table.version.columns).is_some()
    };
    // The rows may be from between two statements that add columns.
    let old_count =
        now.identity.columns.partition_point(|number| *number <= tracked.version.last_number);
    let least = if tracked.version.is_rewritten_in(&now.version) {
        now.schema.columns.len()
    } else {
        old_count
    };
    let (base, count) = match (least..=now.schema.columns.len())
        .rev()
        .find(|&count| fits(&now, count))
    {
        Some(count) => (&now, count),
        None if fits(tracked, tracked.schema.columns.len()) && !has_moved_names(tracked, &now) => {
            (tracked, tracked.schema.columns.len())
        }
        None => return Ok(None),
    };
    let kept = &base.schema.columns[..count];
    let mut schema =
        base.schema.restricted(|column| kept.iter().any(|other| other.name == column.name));
    let (mut version, numbers, key) =
        (base.version.clone(), base.identity.columns[..count].to_vec(), schema.key_columns());
    if count < base.schema.columns.len() {
        version.columns.truncate(count);
        version.last_number = tracked.version.last_number.max(numbers.last().copied().unwrap_or(0));
    }
    for (index, column) in schema.columns.iter_mut().enumerate() {
        let was_nullable = match base.identity.continues(index, tracked.identity) {
            Some(old) => tracked.schema.columns[old].nullable,
            None => !current.constants.contains_key(&column.name),
        };
        let latest = base.identity.continues(index, now.identity);
        let may_be_null =
            was_nullable || latest.is_none_or(|latest| now.schema.columns[latest].nullable);
        column.nullable = may_be_null && !key.contains(&index);
        let own = &mut version.columns[index];
        if let Some(latest) = latest.filter(|&latest| {
            (now.version.columns[latest].type_oid, now.version.columns[latest].modifier)
                == (own.type_oid, own.modifier)
        }) {
            own.meaning.clone_from(&now.version.columns[latest].meaning);
            (column.native, column.data_type) = (
                now.schema.columns[latest].native.clone(),
                now.schema.columns[latest].data_type.clone(),
            );
        }
    }
    // A partition that has gone since may still have rows in the log.
    let gone = tracked.version.parts.iter().filter(|part| version.part(part.oid).is_none());
    version.parts.extend(Vec::from_iter(gone.cloned()));
    version.parts.sort_by_key(|part| part.oid);
    schema.identity =
        Some(Identity { columns: numbers, version: version.text()?, ..base.identity.clone() });
    Ok(Some(schema))
}

/// Why the table may have rows that the log has not brought, completing "the table ...".
pub(super) fn unlogged_change(
    old: &Identified,
    new: &Identified,
    current: &Described,
) -> Option<&'static str> {
    let same_key = old.schema.key.is_some()
        && old.schema.key_columns().iter().map(|&column| old.identity.columns[column]).eq(new
            .schema
            .key_columns()
            .iter()
            .map(|&column| new.identity.columns[column]));
    if same_key && old.version.key != new.version.key && old.version.key != 0 {
        return Some("has been without its key for a while");
    }
    if has_moved_names(old, new) {
        return Some("has given a column's name to another column");
    }
    new.version.parts.iter().find_map(|part| match old.version.part(part.oid) {
        None if current.created_parts.contains(&part.oid) && current.has_primary_key => None,
        Some(was)
            if was.attached_by == part.attached_by && was.published_by != part.published_by =>
        {
            Some("has been out of the publication for a while")
        }
        Some(was) if was.attached_by == part.attached_by => (was.file != part.file
            && !current.shows_truncations)
            .then_some("has been rewritten, which its publication would not show"),
        _ => Some("has a new partition that may have come with rows"),
    })
}

/// Gives a table another schema. Each sink applies it to the one that it has.
pub(super) struct Replacement {
    pub(super) schema: Schema,
    /// See [`Described::constants`].
    pub(super) constants: HashMap<String, String>,
}

impl Edit for Replacement {
    fn apply(&self, schema: &Schema, _: Option<&Encoding>) -> Result<Option<Edited>, String> {
        let [old, new] = [schema, &self.schema]
            .map(|schema| Identified::of(schema).map_err(|error| error.to_string()));
        let (old, new) = (old?, new?);
        if old.identity.table != new.identity.table {
            return Ok(None);
        }
        let origins = (0..self.schema.columns.len()).map(|index| self.origin(&old, &new, index));
        Ok(Some(Edited { schema: self.schema.clone(), origins: origins.collect() }))
    }

    fn changes_cascades(&self) -> bool {
        false
    }
}

impl Replacement {
    fn origin(&self, old: &Identified, new: &Identified, index: usize) -> Origin {
        let (column, is) = (&new.schema.columns[index], &new.version.columns[index]);
        let is_rewritten = old.version.is_rewritten_in(&new.version);
        let Some(earlier) = new.identity.continues(index, old.identity) else {
            let added = new
                .identity
                .columns
                .iter()
                .filter(|number| **number > old.version.last_number)
                .count();
            // The log may have brought the values of a dropped namesake.
            let has_lost_some = added
                != usize::from(new.version.last_number.saturating_sub(old.version.last_number));
            let is_known = !is_rewritten
                && !has_lost_some
                && is.expression.is_none()
                && old.schema.column(&column.name).is_none();
            return self
                .constant(column)
                .filter(|_| is_known)
                .map_or(Origin::Unknown, Origin::Constant);
        };
        let (before, was) = (&old.schema.columns[earlier], &old.version.columns[earlier]);
        let prints_alike =
            before.native.as_ref().zip(column.native.as_ref()).is_some_and(|(before, after)| {
                before.base == after.base || before.is_plain_text() && after.is_plain_text()
            });
        // The catalog does not say whether a rewrite has had USING, so any column that was altered with one counts.
        let is_converted = is_rewritten && was.altered_by != is.altered_by
            || !prints_alike
            || !holds(&column.data_type, &before.data_type)
            || was.meaning.iter().any(|item| !is.meaning.contains(item))
            || was.expression.zip(is.expression).is_some_and(|(was, is)| was != is);
        if is_converted { Origin::Converted(earlier) } else { Origin::Kept(earlier) }
    }

    /// `None` for a value that only some sinks can take as a default.
    fn constant(&self, column: &Column) -> Option<ArrayRef> {
        let Some(text) = self.constants.get(&column.name) else {
            return Some(new_null_array(&column.data_type.arrow(), 1));
        };
        let mut builder = ColumnBuilder::new(column, 1);
        builder.push_text(text.as_bytes())?;
        let array = builder.finish().ok()?;
        let is_finite = !matches!(Cells::new(&array, &column.data_type).get(0), Value::Float(float) if !float.is_finite());
        (is_finite
            && column.data_type != LogicalType::Json
            && extremes::refuse(&array, &column.data_type, 0, "").is_ok())
        .then_some(array)
    }
}

/// What has changed, for the job's log.
pub(super) fn summary(old: &Identified, new: &Identified) -> String {
    let type_of = |column: &Column| {
        column
            .native
            .as_ref()
            .map_or_else(|| column.data_type.to_string(), |native| native.name.clone())
    };
    let dropped = (0..old.schema.columns.len())
        .filter(|&index| old.identity.continues(index, new.identity).is_none());
    let mut clauses =
        Vec::from_iter(dropped.map(|index| format!("DROP {}", old.schema.columns[index].name)));
    for (index, column) in new.schema.columns.iter().enumerate() {
        clauses.extend(
            match new
                .identity
                .continues(index, old.identity)
                .map(|earlier| &old.schema.columns[earlier])
            {
                None => Some(format!("ADD {} {}", column.name, type_of(column))),
                Some(before) if before.name != column.name => {
                    Some(format!("RENAME {} TO {}", before.name, column.name))
                }
                Some(before) => {
                    (before != column).then(|| format!("ALTER {} {}", column.name, type_of(column)))
                }
            },
        );
    }
    if clauses.is_empty() { "(its storage, keys or partitions)".into() } else { clauses.join(", ") }
}
