//! Makes sure that a snapshot has read the columns that the job was planned with.
//!
//! MySQL renames columns in place. A read view from before that then gives whichever column has a
//! name now, with no error, and a hidden value could pass for a visible one. A transaction holds DDL
//! off only the tables that it has read, so each table is checked after its first query, and before
//! any of its rows is passed on.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use millrace_model::{Column, LogicalType, Table};
use mysql_async::Conn;
use tokio::sync::Mutex;

use crate::catalog;

/// Shared by the readers of one snapshot, which name tables by their index in it.
pub(super) struct ColumnCheck {
    /// The source's own connection. A reader's is in its read view, and perhaps amid a result.
    conn: Arc<Mutex<Conn>>,
    passed: Mutex<BTreeSet<usize>>,
}

impl ColumnCheck {
    pub(super) fn new(conn: Arc<Mutex<Conn>>) -> Self {
        ColumnCheck { conn, passed: Mutex::default() }
    }

    pub(super) async fn has_passed(&self, table: usize) -> bool {
        self.passed.lock().await.contains(&table)
    }

    /// Those of `queried` whose columns are no longer the ones in `planned`.
    pub(super) async fn find_altered(
        &self,
        planned: &[Table],
        queried: BTreeSet<usize>,
    ) -> Result<BTreeSet<usize>> {
        let ids = Vec::from_iter(queried.iter().map(|&table| planned[table].id.clone()));
        let present = catalog::describe_columns(&mut *self.conn.lock().await, &ids).await?;
        let (passed, altered): (BTreeSet<_>, _) = queried.into_iter().partition(|&table| {
            let Table { id, schema } = &planned[table];
            present.get(id).is_some_and(|now| keeps_columns(&schema.columns, &now.schema.columns))
        });
        self.passed.lock().await.extend(passed);
        Ok(altered)
    }
}

/// Whether `present` has every planned column, in the same order. More columns do no harm.
pub(super) fn keeps_columns(planned: &[Column], present: &[Column]) -> bool {
    let mut present = present.iter();
    planned.iter().all(|old| {
        present.find(|new| new.name == old.name).is_some_and(|new| {
            new.nullable == old.nullable && keeps_values(&old.data_type, &new.data_type)
        })
    })
}

/// These types can be widened in place, which changes no value in the read view. Any other change
/// of type rebuilds the table, and the server then refuses the query.
fn keeps_values(old: &LogicalType, new: &LogicalType) -> bool {
    use LogicalType::{Binary, Enum, Set, Text};
    old == new
        || matches!(
            (old, new),
            (Text { .. }, Text { .. })
                | (Binary { .. }, Binary { .. })
                | (Enum { .. }, Enum { .. })
                | (Set { .. }, Set { .. })
        )
}
