//! Changes a table's columns and key. Columns keep their order, which PostgreSQL cannot change.

use anyhow::Result;
use millrace_model::{Column, Diagnostic, Reshape, widest};
use tokio_postgres::{Client, Error};

use super::catalog::{Attribute, Existing};
use super::layout::Layout;
use super::mapping::chosen;
use super::{indexes, views};
use crate::sql::QUOTE;
use crate::sql::printed;

/// Those of ALTER TABLE.
#[derive(Default)]
struct Clauses {
    /// Drops and renames. Views are read after these, and so have the columns' new names.
    first: Vec<String>,
    rest: Vec<String>,
    /// The stored names of the columns that `rest` gives another type.
    retyped: Vec<String>,
}

/// Comes inside a transaction. The inner error is the server's answer to a change of the table itself.
pub(super) async fn apply(
    client: &Client,
    layout: Layout,
    reshape: &Reshape,
    actual: &Existing,
) -> Result<Result<(), Error>> {
    let (Clauses { first, rest, retyped }, name) =
        (layout.clauses(reshape, actual)?, QUOTE.table(&layout.stored_id(&reshape.after.id)));
    let altering = |clauses: Vec<String>| {
        Vec::from_iter(clauses.iter().map(|clause| format!("ALTER TABLE {name} {clause}")))
    };
    if let Err(error) = client.batch_execute(&altering(first).join("; ")).await {
        return Ok(Err(error));
    }
    // An index that is going may not hold a column's new values.
    let changes = indexes::changes(client, layout, std::slice::from_ref(&reshape.after)).await?;
    let drops = Vec::from_iter(changes.into_iter().flat_map(|(_, changes)| changes.drops));
    let views = views::set_aside(client, &name, &retyped).await?;
    match client.batch_execute(&[drops, altering(rest)].concat().join("; ")).await {
        Ok(()) => views::restore(client, views).await.map(Ok),
        failure => Ok(failure),
    }
}

impl Layout {
    fn clauses(self, reshape: &Reshape, actual: &Existing) -> Result<Clauses, Diagnostic> {
        let (before, after) = (reshape.renamed(), &reshape.after.schema);
        let stored = |name: &str| actual.column(&self.stored_name(name));
        let Clauses { mut first, mut rest, mut retyped } = Clauses::default();
        let (old_key, key) = (before.key_names(), after.key_names());
        let primary = actual.keys.iter().find(|index| index.is_primary);
        let has_key = primary.is_some_and(|index| {
            index.columns.iter().cloned().eq(key.iter().map(|name| self.stored_name(name)))
        });
        let changes_key = old_key != key && !has_key;
        first.extend(
            primary
                .filter(|_| changes_key)
                .map(|index| format!("DROP CONSTRAINT {}", QUOTE.name(&index.name))),
        );
        for old in before.columns.iter().filter(|old| after.column(&old.name).is_none()) {
            let (name, successor) = (
                self.quoted(&old.name),
                reshape.returning.iter().find(|column| column.name == old.name),
            );
            match successor.zip(stored(&old.name)) {
                Some((successor, stored)) => {
                    rest.extend([
                        format!("ALTER {name} DROP NOT NULL"),
                        format!("ALTER {name} TYPE {} USING NULL", self.declared(successor)),
                    ]);
                    retyped.push(stored.name.clone());
                }
                None => first.push(format!("DROP COLUMN IF EXISTS {name}")),
            }
        }
        for column in &after.columns {
            let (name, declared, old) =
                (self.quoted(&column.name), self.declared(column), before.column(&column.name));
            let nullable = self.is_nullable(column, key.contains(&column.name));
            // Names have case here, so a change of case alone is a rename too.
            let renamed =
                reshape.renames.iter().find(|(_, to)| column.is_named(to)).map(|(from, _)| from);
            let Some(stored) =
                stored(&column.name).or_else(|| stored(renamed.or(old.map(|old| &old.name))?))
            else {
                let default = reshape
                    .default_of(&column.name)
                    .map(|constant| self.constant(constant))
                    .transpose()?;
                let required = if nullable { "" } else { " NOT NULL" };
                rest.push(format!(
                    "ADD {name} {declared}{required} DEFAULT {}",
                    default.as_deref().unwrap_or("NULL")
                ));
                rest.push(format!("ALTER {name} DROP DEFAULT"));
                continue;
            };
            first.extend(
                (QUOTE.name(&stored.name) != name)
                    .then(|| format!("RENAME {} TO {name}", QUOTE.name(&stored.name))),
            );
            let Some(old) = old.filter(|old| *old != column) else { continue };
            // A table that was made by hand may be wider than planned, and stays so.
            let is_wider = !stored.has_type(&self.declared(old))
                && chosen(column).is_none()
                && self.taken_as(&stored.declared, &column.data_type).is_some();
            if !stored.has_type(&declared) && !is_wider {
                rest.push(format!(
                    "ALTER {name} TYPE {declared} USING {}::{declared}",
                    converted(stored, [old, column], &name, &declared)
                ));
                retyped.push(self.stored_name(&column.name));
            }
            if stored.nullable != nullable && old.nullable != column.nullable {
                rest.push(format!(
                    "ALTER {name} {} NOT NULL",
                    if nullable { "DROP" } else { "SET" }
                ));
            }
        }
        rest.extend(
            (changes_key && !key.is_empty())
                .then(|| format!("ADD PRIMARY KEY ({})", self.quoted_list(&key))),
        );
        Ok(Clauses { first, rest, retyped })
    }
}

/// The values of the column `name`, in a form that can be cast to the type `declared`.
fn converted(stored: &Attribute, [old, new]: [&Column; 2], name: &str, declared: &str) -> String {
    match widest(&[&old.data_type, &new.data_type]) {
        // Types that have nothing in common change only in an empty table.
        None => "NULL".into(),
        Some(_) if !old.converts_to(new) => "NULL".into(),
        Some(_) if old.native.is_some() && old.data_type.encoding().is_some() => printed(name),
        Some(_) if stored.declared == "inet" => format!("host({name})"),
        Some(_) if stored.declared == "boolean" => format!("{name}::int"),
        // As a number, 2 would become true. As text it is refused.
        Some(_) if declared == "boolean" => format!("{name}::text"),
        Some(_) => name.into(),
    }
}
