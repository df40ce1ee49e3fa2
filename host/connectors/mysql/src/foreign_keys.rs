//! Reads the foreign keys that cascade into some tables, and then those into their parents.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use millrace_model::{Diagnostic, ForeignKey, TableId};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Row};

use crate::connect::{is_denied, is_mariadb, read_error, select};
use crate::ddl::foreign_key::{Rules, action, rules_in};
use crate::ddl::session::Names;
use crate::{QUOTE, catalog, literal};

pub(crate) async fn reaching(
    conn: &mut Conn,
    names: &Names,
    tables: &[TableId],
) -> Result<Vec<ForeignKey>> {
    let (mut seen, mut keys) = (BTreeSet::from_iter(tables.iter().cloned()), Vec::new());
    let mut children = seen.clone();
    while !children.is_empty() {
        let found = of_children(conn, names, &children).await?;
        let parents = found.iter().map(|key| key.parent.clone());
        children = parents.filter(|parent| seen.insert(parent.clone())).collect();
        keys.extend(found);
    }
    Ok(keys)
}

async fn of_children(
    conn: &mut Conn,
    names: &Names,
    children: &BTreeSet<TableId>,
) -> Result<Vec<ForeignKey>> {
    let filter = catalog::filter(&Vec::from_iter(children.iter().cloned()));
    let query = format!(
        "SELECT TABLE_SCHEMA, TABLE_NAME, CONSTRAINT_NAME, COLUMN_NAME, REFERENCED_TABLE_SCHEMA, REFERENCED_TABLE_NAME, \
         REFERENCED_COLUMN_NAME FROM information_schema.KEY_COLUMN_USAGE {filter} \
         AND REFERENCED_TABLE_NAME IS NOT NULL ORDER BY ORDINAL_POSITION"
    );
    let mut keys = BTreeMap::<(TableId, String), ForeignKey>::new();
    for (database, table, name, column, parent_database, parent, parent_column) in
        select::<(String, String, String, String, String, String, String)>(conn, &query).await?
    {
        let child = names.table(TableId { database, table });
        let key = keys.entry((child.clone(), name.clone())).or_insert_with(|| ForeignKey {
            name,
            child,
            columns: Vec::new(),
            parent: names.table(TableId::new(parent_database, parent)),
            parent_columns: Vec::new(),
            on_delete: None,
            on_update: None,
        });
        key.columns.push(column);
        key.parent_columns.push(parent_column);
    }
    keys.retain(|(child, _), _| children.contains(child));
    if keys.is_empty() {
        return Ok(Vec::new());
    }
    let mut rules = listed_rules(conn, children).await?;
    for (name @ (child, _), key) in &mut keys {
        if !rules.contains_key(name) {
            let defined = defined_rules(conn, child).await?;
            rules.extend(defined.into_iter().map(|(name, rules)| ((child.clone(), name), rules)));
        }
        (key.on_delete, key.on_update) = rules.get(name).copied().unwrap_or_default();
    }
    Ok(keys.into_values().filter(|key| key.on_delete.or(key.on_update).is_some()).collect())
}

/// Some servers list these only to a user with more rights than SELECT.
async fn listed_rules(
    conn: &mut Conn,
    children: &BTreeSet<TableId>,
) -> Result<BTreeMap<(TableId, String), Rules>> {
    let query = format!(
        "SELECT CONSTRAINT_SCHEMA, TABLE_NAME, CONSTRAINT_NAME, DELETE_RULE, UPDATE_RULE \
         FROM information_schema.REFERENTIAL_CONSTRAINTS WHERE CONSTRAINT_SCHEMA IN ({})",
        literal::strings(BTreeSet::from_iter(children.iter().map(|id| &id.database)))
    );
    let rows = select::<(String, String, String, String, String)>(conn, &query).await?.into_iter();
    let rules = rows.map(|(database, table, name, on_delete, on_update)| {
        ((TableId { database, table }, name), (action(&on_delete), action(&on_update)))
    });
    Ok(rules.collect())
}

async fn defined_rules(conn: &mut Conn, child: &TableId) -> Result<Vec<(String, Rules)>> {
    let shown =
        conn.query_first::<Row, _>(format!("SHOW CREATE TABLE {}", QUOTE.table(child))).await;
    let context = || format!("cannot read the foreign keys of {child}");
    let text: Option<Vec<u8>> =
        shown.map_err(read_error).with_context(context)?.and_then(|row| row.get_opt(1)?.ok());
    Ok(rules_in(&String::from_utf8_lossy(&text.with_context(context)?), is_mariadb(conn)))
}

/// For a key whose parent the catalog does not list. It may have been dropped, and then nothing
/// cascades. If the user may not see it, its rows cannot be read and its own parents are unknown.
pub(crate) async fn check_is_gone(conn: &mut Conn, key: &ForeignKey) -> Result<()> {
    let ForeignKey { name, child, parent, .. } = key;
    match conn.query_drop(format!("SELECT 1 FROM {} LIMIT 0", QUOTE.table(parent))).await {
        Err(error) if is_denied(&error) => Err(Diagnostic::new(format!(
            "the foreign key `{name}` of {child} cascades from {parent}, which the source's user may not see"
        ))
        .help(format!("run `GRANT SELECT ON {} TO ...`; that table need not be copied", QUOTE.table(parent)))
        .into()),
        _ => Ok(()),
    }
}
