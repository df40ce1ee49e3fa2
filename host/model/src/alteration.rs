//! Changes to a sink's tables.

use arrow_array::ArrayRef;

use crate::{Cells, Column, LogicalType, Schema, Table, TableId, Value};

/// One step. A sink cannot commit it together with a job's progress, so after a crash the steps
/// for a table run again from the first. Each leaves out what it finds done.
#[derive(Clone, Debug)]
pub enum Alteration {
    /// Does nothing unless `from` exists and `to` does not.
    Rename {
        from: TableId,
        to: TableId,
    },
    /// Comes before the step that destroys what it saves.
    Archive(Box<Archival>),
    Drop(TableId),
    /// Removes all rows, or those of one shard.
    Clear {
        table: TableId,
        shard: Option<Shard>,
    },
    /// Removes the rows that have exactly these values, whatever the columns' collations.
    ClearPartition {
        table: TableId,
        values: Vec<(String, Constant)>,
    },
    Reshape(Box<Reshape>),
    /// Sets a column in all rows, or in those of one shard.
    Fill {
        table: TableId,
        column: String,
        with: Filling,
        shard: Option<Shard>,
    },
    /// Puts the rows of `shadow` in the place of those of `table` in one step, and removes `shadow`.
    /// With `keeps_schema`, a table that is there keeps all but its rows. Does nothing once `shadow` is gone.
    Swap {
        shadow: TableId,
        table: Table,
        keeps_schema: bool,
    },
    /// The user's own SQL or command.
    Custom {
        table: TableId,
        text: String,
    },
}

/// Changes what differs between `before` and `after`, and leaves the table's own columns and
/// indexes alone. A column's new type holds its values.
#[derive(Clone, Debug)]
pub struct Reshape {
    pub before: Schema,
    pub after: Table,
    /// Old and new names. No name is in both lists.
    pub renames: Vec<(String, String)>,
    /// What new columns hold in the rows that are there; NULL where none is given.
    pub defaults: Vec<(String, Constant)>,
    /// Columns that it drops, as the next step adds them again: in another type, and without values.
    /// A sink may empty and retype them in place of that, and so keep what depends on them.
    pub returning: Vec<Column>,
}

/// Makes the table `to`, with rows of `table`. It appears whole or not at all, and is left as it is
/// if it exists.
#[derive(Clone, Debug)]
pub struct Archival {
    pub table: TableId,
    pub to: TableId,
    /// Those of them that the table has; all columns if there is no list.
    pub columns: Option<Vec<String>>,
    pub shard: Option<Shard>,
    pub fate: Fate,
}

/// What the next step does to a table that is being archived.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Altered,
    Emptied,
    Dropped,
}

impl Archival {
    /// Whether the table may be renamed in place of a copy. Unless it is to be dropped, an empty one
    /// like it must then take its place.
    pub fn may_move(&self) -> bool {
        self.fate != Fate::Altered && self.columns.is_none() && self.shard.is_none()
    }

    pub fn has_column(&self, name: &str) -> bool {
        let is_named = |listed: &String| listed.to_lowercase() == name.to_lowercase();
        self.columns.as_ref().is_none_or(|columns| columns.iter().any(is_named))
    }
}

/// The rows whose `column` holds `source`.
#[derive(Clone, Debug, PartialEq)]
pub struct Shard {
    pub column: String,
    pub source: String,
}

#[derive(Clone, Debug)]
pub enum Filling {
    Constant(Constant),
    Column(String),
}

/// One value, with its text in UTF-8.
#[derive(Clone, Debug)]
pub struct Constant {
    pub array: ArrayRef,
    pub data_type: LogicalType,
}

impl Alteration {
    /// It removes rows, and leaves their table.
    pub fn clears(&self) -> bool {
        matches!(self, Alteration::Clear { .. } | Alteration::ClearPartition { .. })
    }

    /// It changes the rows of a table that stays, to which triggers and foreign keys would react.
    pub fn writes_rows(&self) -> bool {
        self.clears()
            || matches!(self, Alteration::Fill { .. } | Alteration::Swap { keeps_schema: true, .. })
    }

    /// The table as it is named afterwards.
    pub fn table(&self) -> &TableId {
        match self {
            Alteration::Rename { to: table, .. }
            | Alteration::Drop(table)
            | Alteration::Clear { table, .. }
            | Alteration::ClearPartition { table, .. }
            | Alteration::Custom { table, .. }
            | Alteration::Fill { table, .. } => table,
            Alteration::Swap { table, .. } => &table.id,
            Alteration::Reshape(reshape) => &reshape.after.id,
            Alteration::Archive(archival) => &archival.table,
        }
    }
}

impl Reshape {
    /// `before` under the new names.
    pub fn renamed(&self) -> Schema {
        let mut schema = self.before.clone();
        self.renames.iter().for_each(|(from, to)| schema.rename_column(from, to));
        schema
    }

    pub fn default_of(&self, column: &str) -> Option<&Constant> {
        self.defaults.iter().find(|(name, _)| name == column).map(|(_, constant)| constant)
    }
}

impl Constant {
    pub fn value(&self) -> Value<'_> {
        Cells::new(&self.array, &self.data_type).get(0)
    }
}
