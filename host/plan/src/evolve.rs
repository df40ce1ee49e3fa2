//! The schema that a target gets, given the one it has and the one that is planned now.

use std::collections::BTreeSet;

use millrace_model::{
    Column, Diagnostic, Index, IndexKind, LogicalType, Schema, Table, holds, widest,
};

use crate::{Behavior, Change, Policy};

/// One target's change. Names in sets are in lower case.
pub struct Evolution<'a> {
    pub policy: &'a Policy,
    pub held: &'a Schema,
    pub planned: &'a Table,
    /// The target has, or has had, several sources.
    pub is_merged: bool,
    pub is_empty: bool,
    /// It may hold rows or values that the planned schema does not allow.
    pub is_loose: bool,
    /// It holds rows that no source has any more.
    pub has_leftovers: bool,
    /// It holds earlier versions of its rows, whose values must all stay.
    pub keeps_history: bool,
    /// Columns that it keeps although a source has stopped filling them.
    pub retired: &'a BTreeSet<String>,
    /// Columns that the sink has refused to add.
    pub refused: &'a BTreeSet<String>,
    /// Columns whose values are wrong until a source is copied again.
    pub unreliable: &'a BTreeSet<String>,
    /// New columns that get a value in every row at once.
    pub filled: &'a BTreeSet<String>,
    /// Old and new names of the columns that are renamed in place.
    pub renames: &'a [(String, String)],
}

pub struct Evolved {
    /// A first step, which moves away the columns whose values do not fit their new types: under
    /// these new names, or else for good.
    pub cleared: Schema,
    pub set_aside: Vec<(String, String)>,
    pub schema: Schema,
    pub warnings: Vec<String>,
}

impl Evolution<'_> {
    pub fn evolve(&self) -> Result<Evolved, Diagnostic> {
        let (id, planned) = (&self.planned.id, &self.planned.schema);
        let mut warnings = Vec::new();
        let (cleared, set_aside) = self.clear_misfits(&mut warnings)?;
        let mut held = cleared.clone();
        self.renames.iter().for_each(|(from, to)| held.rename_column(from, to));

        let mut columns = Vec::new();
        for column in &planned.columns {
            let name = column.name.to_lowercase();
            match held.column(&column.name) {
                Some(stored) => columns.push(self.follow(stored, column, &mut warnings)?),
                None if self.policy.behavior == Behavior::TryEvolve
                    && self.refused.contains(&name) => {}
                None if self.held.column(&name).is_some()
                    || self.policy.admits(
                        Change::AddColumn,
                        &format!("add `{}` to {id}", column.name),
                        &mut warnings,
                    )? =>
                {
                    let has_values = self.is_empty || self.filled.contains(&name);
                    columns.push(Column {
                        nullable: column.nullable || self.only_grows() || !has_values,
                        ..column.clone()
                    });
                }
                None => {}
            }
        }
        let mut has_retired = false;
        for stored in held.columns.iter().filter(|stored| planned.column(&stored.name).is_none()) {
            let what = format!("drop `{}` from {id}", stored.name);
            let is_due = !self.only_grows()
                && !self.keeps_history
                && !self.retired.contains(&stored.name.to_lowercase());
            if !is_due || !self.policy.admits(Change::DropColumn, &what, &mut warnings)? {
                has_retired = true;
                // New rows have no value for it, whatever the policy.
                columns.push(Column { nullable: true, ..stored.clone() });
            }
        }
        if self.only_grows() || self.is_frozen() || has_retired {
            columns.sort_by_key(|column| held.position(&column.name).unwrap_or(usize::MAX));
        }
        let follows_comment = self.policy.allows(Change::AlterTableComment);
        let mut schema = Schema {
            columns,
            key: self.key(&held)?,
            indexes: Vec::new(),
            comment: if follows_comment { &planned.comment } else { &held.comment }.clone(),
            encoding: if self.is_frozen() || self.is_merged {
                &held.encoding
            } else {
                &planned.encoding
            }
            .clone(),
            versioning: None,
            identity: None,
        };
        for position in schema.key_columns() {
            schema.columns[position].nullable = false;
        }
        schema.indexes = self.indexes(&held, &schema, has_retired);
        Ok(Evolved { cleared, set_aside, schema, warnings })
    }

    /// Nothing is dropped or narrowed.
    fn only_grows(&self) -> bool {
        self.is_merged || self.policy.behavior == Behavior::Lenient
    }

    fn is_frozen(&self) -> bool {
        matches!(self.policy.behavior, Behavior::Ignore | Behavior::Exception)
    }

    fn clear_misfits(
        &self,
        warnings: &mut Vec<String>,
    ) -> Result<(Schema, Vec<(String, String)>), Diagnostic> {
        let (mut cleared, mut set_aside) = (self.held.clone(), Vec::new());
        if self.is_empty || !self.policy.allows(Change::AlterColumnType) {
            return Ok((cleared, set_aside));
        }
        for stored in &self.held.columns {
            let planned = self.planned.schema.column(&stored.name);
            if planned.is_none_or(|planned| {
                common_type(&stored.data_type, &planned.data_type).is_some()
                    && stored.converts_to(planned)
            }) {
                continue;
            }
            if !self.only_grows() && !self.keeps_history {
                cleared = cleared.restricted(|column| column.name != stored.name);
                continue;
            }
            let is_free =
                |name: &String| cleared.column(name).or(self.planned.schema.column(name)).is_none();
            let name = (1..)
                .map(|number| format!("{:.54}_old_{number}", stored.name))
                .find(is_free)
                .unwrap_or_default();
            warnings.push(format!(
                "{} keeps the {} values of `{}` in `{name}`",
                self.planned.id, stored.data_type, stored.name
            ));
            cleared.rename_column(&stored.name, &name);
            set_aside.push((stored.name.clone(), name));
        }
        Ok((cleared, set_aside))
    }

    /// A column that the target has already.
    fn follow(
        &self,
        stored: &Column,
        planned: &Column,
        warnings: &mut Vec<String>,
    ) -> Result<Column, Diagnostic> {
        let mut column = planned.clone();
        if self.only_grows()
            || self.is_loose
            || self.keeps_history
            || self.has_leftovers
            || self.policy.behavior == Behavior::Ignore
        {
            column.nullable |= stored.nullable;
            let takes_planned = !self.is_merged
                && !self.has_leftovers
                && holds(&planned.data_type, &stored.data_type);
            if let Some(common) =
                common_type(&stored.data_type, &planned.data_type).filter(|_| !takes_planned)
            {
                column.declared = (common == stored.data_type
                    && stored.declared == planned.declared)
                    .then(|| stored.declared.clone())
                    .flatten();
                if common != planned.data_type {
                    column.native = stored.native.clone().filter(|_| common == stored.data_type);
                }
                column.data_type = common;
            }
        }
        if column.data_type != stored.data_type || column.nullable != stored.nullable {
            let what =
                format!("change `{}` in {} to {}", stored.name, self.planned.id, describe(&column));
            if !self.policy.admits(Change::AlterColumnType, &what, warnings)? {
                return Ok(stored.clone());
            }
        }
        Ok(if self.is_frozen() { stored.clone() } else { column })
    }

    fn key(&self, held: &Schema) -> Result<Option<Index>, Diagnostic> {
        let (held_key, planned) = (held.key.as_ref(), self.planned.schema.key.as_ref());
        match (self.is_frozen(), Index::same_key(held_key, planned)) {
            (true, false) => Err(key_conflict(self.planned, held)),
            (true, true) => Ok(held_key.cloned()),
            (false, true) if self.is_merged => Ok(held_key.cloned()),
            (false, _) => Ok(planned.cloned()),
        }
    }

    /// A unique key stays unique only while all rows are the source's, or an upsert could replace another row.
    fn indexes(&self, held: &Schema, schema: &Schema, has_retired: bool) -> Vec<Index> {
        let planned = &self.planned.schema;
        let mut indexes = if self.is_frozen() { &held.indexes } else { &planned.indexes }.clone();
        indexes.retain(|index| {
            index.parts.iter().all(|part| {
                let is_usable =
                    |column: &Column| index.kind != IndexKind::Spatial || !column.nullable;
                let has_all_columns =
                    || planned.columns.iter().all(|column| schema.column(&column.name).is_some());
                if part.expression {
                    has_all_columns()
                } else {
                    schema.column(&part.column).is_some_and(is_usable)
                }
            })
        });
        for index in indexes.iter_mut().filter(|index| index.kind == IndexKind::Unique) {
            let is_in = |schema: &Schema| {
                schema
                    .indexes
                    .iter()
                    .any(|other| other.kind == index.kind && other.covers_same(index))
            };
            let is_reliable = |name: &str| !self.unreliable.contains(&name.to_lowercase());
            let collates_alike = |name: &str| {
                let encoding = |schema: &Schema| {
                    schema.column(name).and_then(|column| column.data_type.encoding().cloned())
                };
                encoding(schema) == encoding(planned)
            };
            let is_sound = index
                .parts
                .iter()
                .all(|part| is_reliable(&part.column) && collates_alike(&part.column));
            if has_retired
                || self.has_leftovers
                || !is_in(planned)
                || !is_sound
                || self.is_loose && !is_in(held)
            {
                index.kind = IndexKind::Plain;
            }
        }
        indexes
    }
}

/// A type that holds the values of both, and tells apart all that `planned` does.
pub fn common_type(stored: &LogicalType, planned: &LogicalType) -> Option<LogicalType> {
    let collates_alike = stored.encoding() == planned.encoding()
        || stored.encoding().is_some_and(|encoding| !encoding.folds());
    if collates_alike && holds(stored, planned) {
        Some(stored.clone())
    } else {
        widest(&[stored, planned])
    }
}

/// The part of a target that the job fills: the planned columns that it has, in its own types.
pub fn written(held: &Schema, planned: &Table) -> Result<Table, Diagnostic> {
    let schema = held.restricted(|column| planned.schema.column(&column.name).is_some());
    if !Index::same_key(schema.key.as_ref(), planned.schema.key.as_ref())
        || schema.columns.is_empty()
    {
        return Err(key_conflict(planned, held));
    }
    Ok(Table { id: planned.id.clone(), schema })
}

fn key_conflict(planned: &Table, held: &Schema) -> Diagnostic {
    let (held_key, needed) =
        (Index::describe(held.key.as_ref()), Index::describe(planned.schema.key.as_ref()));
    Diagnostic::new(format!("{} has {held_key}, and its rows now have {needed}, which the job may not give it", planned.id))
        .help("allow the change with `schema.change.behavior: evolve`, or drop that table to have it copied again")
}

fn describe(column: &Column) -> String {
    format!("{}{}", column.data_type, if column.nullable { "" } else { " NOT NULL" })
}
