//! Statements in a source's log that change tables without row events.

use std::sync::Arc;

use arrow_array::ArrayRef;

use crate::{Encoding, Position, Schema, TableId};

/// One statement.
#[derive(Clone)]
pub struct Ddl {
    pub text: String,
    pub start: Position,
    /// Whether a position is past the statement. Only the source can tell, since the position may
    /// be in the log of another of its servers.
    pub precedes: Arc<dyn Fn(&Position) -> bool + Send + Sync>,
    /// `None` if rows follow in its transaction, as with CREATE TABLE ... SELECT.
    pub end: Option<Position>,
    /// What it does, in order.
    pub events: Vec<Event>,
}

#[derive(Clone)]
pub enum Event {
    /// `edit` starts from an empty schema, or from that of `like`.
    Create {
        table: TableId,
        if_absent: bool,
        like: Option<TableId>,
        edit: Arc<dyn Edit>,
    },
    Alter {
        table: TableId,
        edit: Arc<dyn Edit>,
    },
    Rename {
        from: TableId,
        to: TableId,
    },
    Drop(TableId),
    Truncate(TableId),
    /// Some rows are gone, as with a partition. With `adds`, others may have come.
    RemoveRows {
        table: TableId,
        adds: bool,
    },
    /// Rows of `from` are in `to` now, as after an exchange of partitions. [`Event::RemoveRows`]
    /// comes with it for both tables.
    MoveRows {
        from: TableId,
        to: TableId,
    },
    /// A database's default for new tables is now `encoding`, which may be unknown.
    Database {
        name: String,
        encoding: Option<Encoding>,
        if_absent: bool,
    },
    DropDatabase(String),
}

/// The part of a statement that defines a table. It is read only for tables that a job follows.
pub trait Edit: Send + Sync {
    /// `database` is the default of the table's database. Gives `None` where the result depends
    /// on something unknown, and an error where the statement cannot be read.
    fn apply(&self, schema: &Schema, database: Option<&Encoding>)
    -> Result<Option<Edited>, String>;

    /// Whether it may give the table a cascading foreign key, or take one away.
    fn changes_cascades(&self) -> bool;
}

pub struct Edited {
    pub schema: Schema,
    /// One for each column.
    pub origins: Vec<Origin>,
}

/// What a column holds in the rows that were there before a change.
#[derive(Clone, Debug)]
pub enum Origin {
    /// The values of the old column of this index.
    Kept(usize),
    /// Those values, which may have been changed.
    Converted(usize),
    /// One value, or NULL, with its text in UTF-8.
    Constant(ArrayRef),
    Unknown,
}

impl Ddl {
    pub fn is_before(&self, position: &Position) -> bool {
        (self.precedes)(position)
    }

    /// Like [`Ddl::touches`] for a table that exists before it.
    pub fn changes(&self, table: &TableId) -> bool {
        self.events.iter().any(|event| {
            event.touches(table) && !matches!(event, Event::Create { if_absent: true, .. })
        })
    }

    pub fn touches(&self, table: &TableId) -> bool {
        self.events.iter().any(|event| event.touches(table))
    }
}

impl Event {
    pub fn touches(&self, id: &TableId) -> bool {
        match self {
            Event::Create { table, .. }
            | Event::Alter { table, .. }
            | Event::Drop(table)
            | Event::Truncate(table)
            | Event::RemoveRows { table, .. } => table == id,
            Event::Rename { from, to } => from == id || to == id,
            Event::DropDatabase(name) => *name == id.database,
            Event::Database { .. } | Event::MoveRows { .. } => false,
        }
    }
}

impl Origin {
    /// The old column that this one continues.
    pub fn column(&self) -> Option<usize> {
        match *self {
            Origin::Kept(index) | Origin::Converted(index) => Some(index),
            Origin::Constant(_) | Origin::Unknown => None,
        }
    }
}
