//! Works out the columns and indexes that a statement's clauses leave a table with.

use millrace_model::{Automatic, Column, Encoding, Index, LogicalType, Origin, Schema, Size};

use super::column::{ColumnDefinition, Place, settle};
use super::index::{self, IndexDefinition, has_name};
use super::options::TableOptions;
use super::session::Session;
use super::{Read, constant};

/// A statement's clauses. All of them name columns as they were before it, but for AFTER and new indexes.
#[derive(Default)]
pub(super) struct Clauses {
    /// Each with the index of the column that it replaces.
    pub(super) columns: Vec<(Option<usize>, ColumnDefinition)>,
    pub(super) dropped: Vec<usize>,
    pub(super) renamed: Vec<(usize, String)>,
    pub(super) invisible: Vec<(String, bool)>,
    /// Each column with the words of its new default that may name columns.
    pub(super) new_defaults: Vec<(String, Vec<String>)>,
    pub(super) indexes: Vec<IndexDefinition>,
    pub(super) dropped_indexes: Vec<String>,
    pub(super) renamed_indexes: Vec<(String, String)>,
    pub(super) options: TableOptions,
    /// CREATE TABLE ... SELECT as it was typed, which a log of rows never holds.
    pub(super) selects: bool,
}

impl Clauses {
    /// The new columns in their order. Changed ones stay in place at first; then each that is new
    /// or moves finds its place, in the order of the statement.
    pub(super) fn arrange(
        &self,
        old: &Schema,
        encoding: &Encoding,
        conversion: Option<&Encoding>,
        session: &Session,
    ) -> Read<Vec<(Column, Origin)>> {
        let define = |replaces: Option<usize>, definition: &ColumnDefinition| -> Read<_> {
            let column = definition.column(encoding, session)?;
            let origin = match replaces {
                Some(index) if column.automatic == Some(Automatic::Expression) => {
                    Origin::Converted(index)
                }
                Some(index) => Origin::Kept(index),
                None if self.new_defaults.iter().any(|(name, _)| column.is_named(name)) => {
                    Origin::Unknown
                }
                None => constant::origin(&column, definition.default.as_ref()),
            };
            Ok((column, origin))
        };
        let mut columns = Vec::new();
        for (index, column) in
            old.columns.iter().enumerate().filter(|(index, _)| !self.dropped.contains(index))
        {
            let new_name =
                self.renamed.iter().find(|(renamed, _)| *renamed == index).map(|(_, name)| name);
            columns.push(
                match self.columns.iter().find(|(replaces, _)| *replaces == Some(index)) {
                    Some((_, definition)) => define(Some(index), definition)?,
                    None => {
                        let name = new_name.unwrap_or(&column.name).clone();
                        let inputs =
                            column.derived_from.iter().filter_map(|name| old.position(name));
                        let derived_from =
                            inputs.map(|input| self.name_after(old, input)).collect();
                        (Column { name, derived_from, ..column.clone() }, Origin::Kept(index))
                    }
                },
            );
        }
        for (replaces, definition) in
            self.columns.iter().filter(|(replaces, new)| replaces.is_none() || new.place.is_some())
        {
            columns.retain(|(_, origin)| replaces.is_none() || origin.column() != *replaces);
            let position = match &definition.place {
                None => columns.len(),
                Some(Place::First) => 0,
                Some(Place::After(name)) => {
                    let before = columns.iter().position(|(column, _)| column.is_named(name));
                    before.ok_or_else(|| format!("the table has no column `{name}`"))? + 1
                }
            };
            columns.insert(position, define(*replaces, definition)?);
        }
        for (column, origin) in &mut columns {
            if let Some((_, operands)) =
                self.new_defaults.iter().find(|(name, _)| column.is_named(name))
            {
                column.derived_from.clone_from(operands);
            }
            if let Some((_, invisible)) =
                self.invisible.iter().find(|(name, _)| column.is_named(name))
            {
                column.invisible = *invisible;
            }
            if let Some(encoding) = conversion
                .filter(|to| column.data_type.encoding().is_some_and(|encoding| encoding != *to))
            {
                let is_redefined = self.columns.iter().any(|(_, new)| new.name == column.name);
                column.data_type = convert(&column.data_type, encoding, !is_redefined)?;
                *origin = origin.column().map_or(Origin::Unknown, Origin::Kept);
            }
        }
        Ok(columns)
    }

    /// What the statement calls the old column of this index.
    fn name_after(&self, old: &Schema, index: usize) -> String {
        let renamed = self.renamed.iter().find(|(renamed, _)| *renamed == index);
        let redefined = self.columns.iter().find(|(replaced, _)| *replaced == Some(index));
        let name = renamed.map(|(_, name)| name).or(redefined.map(|(_, column)| &column.name));
        name.unwrap_or(&old.columns[index].name).clone()
    }

    pub(super) fn surviving_indexes(
        &self,
        old: &Schema,
        columns: &[Column],
        origins: &[Origin],
    ) -> Vec<Index> {
        let mut indexes: Vec<_> = old.key.iter().chain(&old.indexes).cloned().collect();
        indexes.retain_mut(|index| {
            let is_dropped = self.dropped_indexes.iter().any(|name| has_name(index, name));
            if let Some((_, to)) =
                self.renamed_indexes.iter().find(|(from, _)| has_name(index, from))
            {
                index.name.clone_from(to);
            }
            index.parts.retain_mut(|part| {
                if part.expression {
                    return true;
                }
                // A column that is dropped and added again under its name stays in its indexes, at its old length.
                let position = old.position(&part.column);
                let successor =
                    origins.iter().position(|origin| origin.column() == position).or_else(|| {
                        let is_new = |index: &usize| origins[*index].column().is_none();
                        columns
                            .iter()
                            .position(|column| column.is_named(&part.column))
                            .filter(is_new)
                    });
                let replaced =
                    position.filter(|_| !origins.iter().any(|origin| origin.column() == position));
                part.prefix =
                    part.prefix.or_else(|| index::whole_length(&old.columns[replaced?].data_type));
                successor.map(|position| &columns[position]).is_some_and(|column| {
                    part.column.clone_from(&column.name);
                    index::fit_prefix(part, column);
                    true
                })
            });
            !is_dropped && !index.parts.is_empty()
        });
        indexes
    }
}

/// With `grows`, a TEXT column becomes large enough for as many characters as before.
fn convert(data_type: &LogicalType, to: &Encoding, grows: bool) -> Read<LogicalType> {
    let encoding = to.clone();
    Ok(match data_type.clone() {
        LogicalType::Text { size: Size::Large(bytes), encoding: from } if grows => {
            let needed = u64::from(bytes / from.max_char_bytes()) * u64::from(to.max_char_bytes());
            settle(LogicalType::Text { size: Size::large(needed), encoding })
        }
        LogicalType::Text { size, .. } => settle(LogicalType::Text { size, encoding }),
        _ if to.charset == "binary" => return Err("a binary ENUM or SET is not supported".into()),
        LogicalType::Enum { members, .. } => LogicalType::Enum { members, encoding },
        LogicalType::Set { members, .. } => LogicalType::Set { members, encoding },
        other => other,
    })
}
