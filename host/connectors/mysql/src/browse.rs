//! The server's databases and tables, for people to look at.

use std::collections::BTreeMap;

use anyhow::Result;
use millrace_model::{Outline, OutlineColumn, TableId};
use mysql_async::Conn;

use crate::catalog::{self, OWN_DATABASES};
use crate::connect::select;
use crate::sink::column_type;

pub(crate) async fn list(conn: &mut Conn) -> Result<BTreeMap<String, Vec<String>>> {
    let query = format!(
        "SELECT SCHEMA_NAME FROM information_schema.SCHEMATA WHERE SCHEMA_NAME NOT IN ({OWN_DATABASES})"
    );
    let mut databases: BTreeMap<_, _> =
        select::<String>(conn, &query).await?.into_iter().map(|name| (name, Vec::new())).collect();
    for TableId { database, table } in catalog::list_tables(conn).await? {
        databases.entry(database).or_default().push(table);
    }
    Ok(databases)
}

pub(crate) async fn outline(conn: &mut Conn, id: &TableId) -> Result<Option<Outline>> {
    let Some(table) = catalog::describe(conn, std::slice::from_ref(id)).await?.remove(id) else {
        return Ok(None);
    };
    let known = table.schema.columns.iter().map(|column| OutlineColumn {
        name: column.name.clone(),
        r#type: column_type(column, table.schema.encoding.as_ref()),
        nullable: column.nullable,
    });
    let unknown = table.unsupported.into_iter().map(|(name, r#type)| OutlineColumn {
        name,
        r#type,
        nullable: true,
    });
    Ok(Some(Outline { columns: known.chain(unknown).collect(), key: table.schema.key_names() }))
}
