//! Reads tables' definitions, in a number of queries that does not grow with the tables.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use millrace_model::TableId;
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::connection::Connection;

/// The wanted tables as `c`, with their schemas as `n`.
pub(super) const WANTED: &str = "FROM unnest($1, $2) wanted(space, name) JOIN pg_namespace n ON n.nspname = wanted.space::name \
    JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = wanted.name::name";

/// The type of the attribute `a`, with its schema whatever the session's search path.
pub(super) const QUALIFIED_TYPE: &str = "(SELECT CASE WHEN own.typnamespace <> 'pg_catalog'::regnamespace AND pg_type_is_visible(own.oid) \
    THEN own.typnamespace::regnamespace::text || '.' ELSE '' END || format_type(own.oid, a.atttypmod) FROM pg_type own WHERE own.oid = a.atttypid)";

pub(super) struct Relation {
    pub(super) is_table: bool,
    pub(super) is_writable: bool,
    is_owned: bool,
    may_truncate: bool,
    pub(super) has_views: bool,
    /// A view on it that the user could not make again, and that view's owner.
    pub(super) foreign_view: Option<Vec<String>>,
    pub(super) is_referenced: bool,
}

pub(super) struct Existing {
    pub(super) relation: Relation,
    pub(super) columns: Vec<Attribute>,
    /// The unique indexes that ON CONFLICT can use.
    pub(super) keys: Vec<Key>,
}

pub(super) struct Attribute {
    pub(super) name: String,
    /// With its collation, if that is one of the sink's own.
    pub(super) declared: String,
    /// As a [`millrace_model::NativeType`] names it.
    pub(super) qualified: String,
    pub(super) nullable: bool,
    pub(super) has_default: bool,
    pub(super) is_generated: bool,
    /// Its collation takes some different texts for equal.
    pub(super) folds: bool,
}

pub(super) struct Key {
    pub(super) name: String,
    pub(super) is_primary: bool,
    pub(super) columns: Vec<String>,
}

impl Relation {
    /// Why it cannot be emptied or, unless it `keeps_schema`, dropped.
    pub(super) fn obstacle(&self, keeps_schema: bool) -> Option<&'static str> {
        let obstacles = [
            (!self.is_table, "it is not a table"),
            (self.is_referenced, "a foreign key refers to it"),
            (keeps_schema && !self.may_truncate, "the user may not truncate it"),
            (!keeps_schema && !self.is_owned, "the user does not own it"),
            (!keeps_schema && self.has_views, "a view depends on it"),
        ];
        obstacles.into_iter().find(|(holds, _)| *holds).map(|(_, why)| why)
    }
}

impl Attribute {
    pub(super) fn has_type(&self, name: &str) -> bool {
        self.declared == name || self.qualified == name && !self.declared.contains(" COLLATE ")
    }
}

impl Existing {
    pub(super) fn column(&self, name: &str) -> Option<&Attribute> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub(super) fn primary_key(&self) -> Option<&[String]> {
        self.keys.iter().find(|key| key.is_primary).map(|key| &key.columns[..])
    }
}

pub(super) async fn query(
    connection: &Connection,
    sql: &str,
    ids: &[TableId],
) -> Result<Vec<(TableId, Row)>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let (schemas, names): (Vec<_>, Vec<_>) = ids.iter().map(|id| (&id.database, &id.table)).unzip();
    let rows =
        connection.query(sql, &[(&schemas, Type::TEXT_ARRAY), (&names, Type::TEXT_ARRAY)]).await?;
    rows.into_iter()
        .map(|row| Ok((TableId { database: row.try_get(0)?, table: row.try_get(1)? }, row)))
        .collect()
}

pub(super) async fn relations(
    connection: &Connection,
    ids: &[TableId],
) -> Result<HashMap<TableId, Relation>> {
    let sql = format!(
        "SELECT wanted.space, wanted.name, c.relkind IN ('r', 'p'), has_schema_privilege(n.oid, 'USAGE') AND \
         (SELECT bool_and(has_table_privilege(c.oid, needed)) FROM unnest('{{SELECT,INSERT,UPDATE,DELETE}}'::text[]) needed), \
         pg_has_role(c.relowner, 'USAGE'), has_table_privilege(c.oid, 'TRUNCATE'), \
         c.oid IN (SELECT refobjid FROM pg_depend WHERE classid = 'pg_rewrite'::regclass AND refclassid = 'pg_class'::regclass), \
         c.oid IN (SELECT confrelid FROM pg_constraint WHERE contype = 'f' AND conrelid <> confrelid), \
         (SELECT ARRAY[v.oid::regclass::text, v.relowner::regrole::text] FROM pg_depend d JOIN pg_rewrite r ON r.oid = d.objid JOIN pg_class v ON v.oid = r.ev_class \
         WHERE (d.classid, d.refclassid, d.refobjid) = ('pg_rewrite'::regclass, 'pg_class'::regclass, c.oid) AND v.oid <> c.oid \
         AND NOT pg_has_role(v.relowner, 'USAGE') LIMIT 1) {WANTED}"
    );
    let relations = query(connection, &sql, ids).await?.into_iter().map(|(id, row)| {
        let flag = |index: usize| row.try_get::<_, bool>(index);
        let (is_table, is_writable, is_owned) = (flag(2)?, flag(3)?, flag(4)?);
        Ok((
            id,
            Relation {
                is_table,
                is_writable,
                is_owned,
                may_truncate: flag(5)?,
                has_views: flag(6)?,
                is_referenced: flag(7)?,
                foreign_view: row.try_get(8)?,
            },
        ))
    });
    relations.collect()
}

/// Those of `ids` that exist.
pub(super) async fn describe(
    connection: &Connection,
    ids: &[TableId],
) -> Result<HashMap<TableId, Existing>> {
    let relations = relations(connection, ids).await?.into_iter();
    let mut tables: HashMap<_, _> = relations
        .map(|(id, relation)| (id, Existing { relation, columns: Vec::new(), keys: Vec::new() }))
        .collect();
    let sql = format!(
        "SELECT wanted.space, wanted.name, a.attname::text, regexp_replace(format_type(a.atttypid, a.atttypmod), '^.*[.]citext$', 'citext') || \
         coalesce((SELECT ' COLLATE _millrace.' || collname FROM pg_collation WHERE oid = a.attcollation AND collnamespace = to_regnamespace('_millrace')), ''), NOT a.attnotnull, \
         a.atthasdef OR a.attidentity <> '', a.attgenerated <> '', \
         a.attcollation IN (SELECT oid FROM pg_collation WHERE NOT collisdeterministic), {QUALIFIED_TYPE} \
         {WANTED} JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum"
    );
    for (id, row) in query(connection, &sql, ids).await? {
        let (name, declared, nullable) = (row.try_get(2)?, row.try_get(3)?, row.try_get(4)?);
        let column = Attribute {
            name,
            declared,
            nullable,
            has_default: row.try_get(5)?,
            is_generated: row.try_get(6)?,
            folds: row.try_get(7)?,
            qualified: row.try_get(8)?,
        };
        tables.entry(id).and_modify(|table| table.columns.push(column));
    }
    let sql = format!(
        "SELECT wanted.space, wanted.name, own.relname::text, i.indisprimary, ARRAY(SELECT a.attname::text \
         FROM unnest(i.indkey[0:i.indnkeyatts - 1]) WITH ORDINALITY part(number, place) \
         JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = part.number ORDER BY place) \
         {WANTED} JOIN pg_index i ON i.indrelid = c.oid JOIN pg_class own ON own.oid = i.indexrelid \
         WHERE i.indisunique AND i.indimmediate AND i.indisvalid AND i.indpred IS NULL AND i.indexprs IS NULL"
    );
    for (id, row) in query(connection, &sql, ids).await? {
        let key =
            Key { name: row.try_get(2)?, is_primary: row.try_get(3)?, columns: row.try_get(4)? };
        tables.entry(id).and_modify(|table| table.keys.push(key));
    }
    Ok(tables)
}

/// One of `ids` that the user may not create.
pub(super) async fn uncreatable(
    connection: &Connection,
    ids: &[TableId],
) -> Result<Option<TableId>> {
    let sql = "SELECT wanted.space, wanted.name FROM unnest($1, $2) wanted(space, name) LEFT JOIN pg_namespace n ON n.nspname = wanted.space::name \
        WHERE NOT coalesce(has_schema_privilege(n.oid, 'CREATE'), has_database_privilege(current_database(), 'CREATE')) LIMIT 1";
    Ok(query(connection, sql, ids).await?.pop().map(|(id, _)| id))
}

pub(super) async fn list(connection: &Connection) -> Result<BTreeMap<String, Vec<String>>> {
    let sql = "SELECT n.nspname::text, array_remove(array_agg(c.relname::text), NULL) FROM pg_namespace n \
        LEFT JOIN pg_class c ON c.relnamespace = n.oid AND c.relkind IN ('r', 'p') \
        WHERE n.nspname !~ '^pg_' AND n.nspname NOT IN ('information_schema', '_millrace') GROUP BY 1";
    connection
        .query(sql, &[])
        .await?
        .iter()
        .map(|row| Ok((row.try_get(0)?, row.try_get(1)?)))
        .collect()
}
