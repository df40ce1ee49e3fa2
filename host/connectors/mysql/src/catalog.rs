//! Reads tables' schemas, in a number of queries that does not grow with the tables.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use millrace_model::{
    Automatic, Column, Encoding, Index, IndexKind, IndexPart, LogicalType, Schema, TableId,
    Uncopyable, Versioning,
};
use mysql_async::Conn;
use mysql_async::prelude::Queryable;

use crate::connect::{Plainly, is_mariadb, select};
use crate::ddl::session::folded;
use crate::ddl::tokens::{Token, tokens};
use crate::{QUOTE, column_type, literal};

#[derive(Default)]
pub(crate) struct Described {
    pub(crate) schema: Schema,
    pub(crate) is_view: bool,
    pub(crate) transactional: bool,
    /// The MEMORY engine has hash indexes of its own.
    is_in_memory: bool,
    /// Under `lower_case_table_names=2`, the catalog may spell its name otherwise than the job does.
    ignores_case: bool,
    pub(crate) estimated_rows: u64,
    /// One for each of the schema's columns.
    pub(crate) traits: Vec<ColumnTraits>,
    /// The name and type of each column that the schema lacks because its type is unknown.
    pub(crate) unsupported: Vec<(String, String)>,
    /// A column in whose labels a `?` may stand for another character.
    pub(crate) doubtful_labels: Option<String>,
}

impl Described {
    /// It has no key, or an index of columns that it lacks.
    pub(crate) fn may_be_torn(&self) -> bool {
        let Schema { key, indexes, .. } = &self.schema;
        let mut parts = key.iter().chain(indexes).flat_map(|index| &index.parts);
        key.is_none()
            || parts.any(|part| !part.expression && self.schema.column(&part.column).is_none())
    }
}

pub(crate) struct ColumnTraits {
    pub(crate) readable: bool,
    pub(crate) generated: bool,
    /// A row can be inserted without it.
    pub(crate) optional: bool,
}

type Tables = HashMap<TableId, Described>;

pub(crate) const OWN_DATABASES: &str =
    "'mysql', 'sys', 'performance_schema', 'information_schema', '_millrace', '_millrace_archive'";

const TABLE_TYPES: &str = "'BASE TABLE', 'SYSTEM VERSIONED'";

pub(crate) async fn list_tables(conn: &mut Conn) -> Result<Vec<TableId>> {
    let query = format!(
        "SELECT TABLE_SCHEMA, TABLE_NAME FROM information_schema.TABLES WHERE TABLE_TYPE IN ({TABLE_TYPES}) \
         AND TABLE_SCHEMA NOT IN ({OWN_DATABASES})"
    );
    let rows: Vec<(String, String)> = select(conn, &query).await?;
    Ok(rows.into_iter().map(|(database, table)| TableId { database, table }).collect())
}

pub(crate) async fn list_uncopyable(conn: &mut Conn) -> Result<Vec<Uncopyable>> {
    let query = format!(
        "SELECT TABLE_SCHEMA, TABLE_NAME, TABLE_TYPE FROM information_schema.TABLES \
         WHERE TABLE_TYPE NOT IN ({TABLE_TYPES}) AND TABLE_SCHEMA NOT IN ({OWN_DATABASES}) ORDER BY 1, 2"
    );
    let rows: Vec<(String, String, String)> = select(conn, &query).await?;
    let objects = rows.into_iter().map(|(database, table, table_type)| {
        let (kind, stores_rows) = match table_type.as_str() {
            "VIEW" => ("a view".into(), false),
            "SEQUENCE" => ("a sequence".into(), false),
            other => (format!("a table of the type {other}"), true),
        };
        Uncopyable { id: TableId { database, table }, kind, stores_rows }
    });
    Ok(objects.collect())
}

/// Also lets through tables that have one's database and another's name.
pub(crate) fn filter(ids: &[TableId]) -> String {
    let databases = literal::strings(ids.iter().map(|id| &id.database).collect::<BTreeSet<_>>());
    let names = literal::strings(ids.iter().map(|id| &id.table).collect::<BTreeSet<_>>());
    format!("WHERE TABLE_SCHEMA IN ({databases}) AND TABLE_NAME IN ({names})")
}

/// At least those of `ids` that exist.
pub(crate) async fn existing(conn: &mut Conn, ids: &[TableId]) -> Result<BTreeSet<TableId>> {
    if ids.is_empty() {
        return Ok(BTreeSet::new());
    }
    let query =
        format!("SELECT TABLE_SCHEMA, TABLE_NAME FROM information_schema.TABLES {}", filter(ids));
    let rows: Vec<(String, String)> = select(conn, &query).await?;
    Ok(rows.into_iter().map(|(database, table)| TableId { database, table }).collect())
}

/// Those of `ids` that exist, with no estimate of their rows.
pub(crate) async fn describe(conn: &mut Conn, ids: &[TableId]) -> Result<Tables> {
    read(conn, ids, "0").await
}

/// For an estimate that it has not cached, the server opens the table and then stores the figure.
pub(crate) async fn describe_with_estimates(conn: &mut Conn, ids: &[TableId]) -> Result<Tables> {
    read(conn, ids, "TABLE_ROWS").await
}

/// Quicker than [`describe`]: it gives no keys or indexes, and labels as the server shows them.
pub(crate) async fn describe_columns(conn: &mut Conn, ids: &[TableId]) -> Result<Tables> {
    Ok(spelled_as(ids, read_tables_and_columns(conn, ids, "0").await?))
}

fn spelled_as(ids: &[TableId], tables: Tables) -> Tables {
    let spellings: HashMap<_, _> = ids.iter().map(|id| (folded(id), id)).collect();
    let respell = |(id, table): (TableId, Described)| match spellings.get(&folded(&id)) {
        Some(&spelling) if table.ignores_case => (spelling.clone(), table),
        _ => (id, table),
    };
    tables.into_iter().map(respell).collect()
}

async fn read_tables_and_columns(
    conn: &mut Conn,
    ids: &[TableId],
    estimate: &str,
) -> Result<Tables> {
    if ids.is_empty() {
        return Ok(Tables::new());
    }
    let filter = filter(ids);
    let mut tables = read_tables(conn, &filter, estimate).await?;
    let wanted: BTreeSet<_> = ids.iter().collect();
    let caseless: BTreeSet<_> = ids.iter().map(folded).collect();
    tables.retain(|id, table| {
        wanted.contains(id) || table.ignores_case && caseless.contains(&folded(id))
    });
    read_columns(conn, &filter, &mut tables).await?;
    Ok(tables)
}

async fn read(conn: &mut Conn, ids: &[TableId], estimate: &str) -> Result<Tables> {
    let mut tables = read_tables_and_columns(conn, ids, estimate).await?;
    if !tables.is_empty() {
        read_indexes(conn, &filter(ids), &mut tables).await?;
    }
    for (id, table) in &mut tables {
        choose_key(&mut table.schema);
        table.schema.resolve_derivations();
        for column in &mut table.schema.columns {
            if !restore_labels(conn, id, column).await? {
                table.doubtful_labels = Some(column.name.clone());
            }
        }
    }
    Ok(spelled_as(ids, tables))
}

pub(crate) fn encoding(collation: Option<String>) -> Option<Encoding> {
    // Before 8.0.30, MySQL calls utf8mb3 `utf8`.
    let collation = collation?.replacen("utf8_", "utf8mb3_", 1);
    let charset = collation.split('_').next()?.to_owned();
    let is_word = collation.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    is_word.then_some(Encoding { charset, collation })
}

async fn read_tables(conn: &mut Conn, filter: &str, estimate: &str) -> Result<Tables> {
    type Row =
        (String, String, String, Option<String>, Option<u64>, Option<String>, Option<String>, bool);
    let query = format!(
        "SELECT TABLE_SCHEMA, TABLE_NAME, TABLE_TYPE, ENGINE, {estimate}, TABLE_COLLATION, TABLE_COMMENT, \
         @@lower_case_table_names = 2 FROM information_schema.TABLES {filter}"
    );
    let rows = select::<Row>(conn, &query).await?.into_iter();
    let tables =
        rows.map(|(database, table, kind, engine, rows, collation, comment, ignores_case)| {
            let described = Described {
                schema: Schema {
                    comment: comment.unwrap_or_default(),
                    encoding: encoding(collation),
                    identity: None,
                    versioning: (kind == "SYSTEM VERSIONED").then_some(Versioning::Hidden),
                    ..Schema::default()
                },
                is_view: kind == "VIEW",
                transactional: matches!(engine.as_deref(), Some("InnoDB" | "ROCKSDB")),
                is_in_memory: engine.as_deref() == Some("MEMORY"),
                ignores_case,
                estimated_rows: rows.unwrap_or(0),
                ..Described::default()
            };
            (TableId { database, table }, described)
        });
    Ok(tables.collect())
}

async fn read_columns(conn: &mut Conn, filter: &str, tables: &mut Tables) -> Result<()> {
    type Row = (
        String,
        String,
        String,
        String,
        Option<String>,
        Option<u32>,
        bool,
        bool,
        String,
        String,
        String,
        Option<Vec<u8>>,
    );
    let query = format!(
        "SELECT TABLE_SCHEMA, TABLE_NAME, COLUMN_NAME, COLUMN_TYPE, COLLATION_NAME, COALESCE(/*!80000 SRS_ID, */ NULL), \
         IS_NULLABLE = 'YES', COLUMN_DEFAULT IS NOT NULL, EXTRA, PRIVILEGES, COLUMN_COMMENT, \
         CONCAT_WS(' ', GENERATION_EXPRESSION, IF(EXTRA LIKE '%DEFAULT_GENERATED%' /*M! OR TRUE */, COLUMN_DEFAULT, NULL)) \
         FROM information_schema.COLUMNS {filter} ORDER BY ORDINAL_POSITION"
    );
    let is_mariadb = is_mariadb(conn);
    for row in select::<Row>(conn, &query).await? {
        let (
            database,
            table,
            name,
            spelling,
            collation,
            srid,
            nullable,
            has_default,
            extra,
            rights,
            comment,
            expression,
        ) = row;
        let Some(table) = tables.get_mut(&TableId { database, table }) else { continue };
        let encoding = encoding(collation).filter(|encoding| encoding.charset != "binary");
        let Some(data_type) = column_type::parse(&spelling, encoding, srid) else {
            table.unsupported.push((name, spelling));
            continue;
        };
        if expression.as_deref() == Some(b"ROW END") {
            table.schema.versioning = Some(Versioning::Column(name.clone()));
        }
        let generated = extra.contains("VIRTUAL GENERATED") || extra.contains("STORED GENERATED");
        table.traits.push(ColumnTraits {
            readable: rights.contains("select"),
            generated,
            optional: nullable || has_default || generated || extra.contains("auto_increment"),
        });
        let (invisible, declared) =
            (extra.contains("INVISIBLE"), column_type::declared(&spelling, &data_type));
        table.schema.columns.push(Column {
            name,
            data_type,
            nullable,
            comment,
            invisible,
            declared,
            native: None,
            derived_from: names_in(&expression.unwrap_or_default(), is_mariadb),
            automatic: generated
                .then_some(Automatic::Expression)
                .or(extra.contains("auto_increment").then_some(Automatic::Increment)),
        });
    }
    Ok(())
}

async fn read_indexes(conn: &mut Conn, filter: &str, tables: &mut Tables) -> Result<()> {
    type Row =
        (String, String, String, bool, String, String, bool, Option<u32>, Option<String>, String);
    let query = format!(
        "SELECT TABLE_SCHEMA, TABLE_NAME, INDEX_NAME, NON_UNIQUE, INDEX_TYPE, \
         COALESCE(COLUMN_NAME /*!80013 , EXPRESSION */), COLUMN_NAME IS NULL, SUB_PART, COLLATION, INDEX_COMMENT \
         FROM information_schema.STATISTICS {filter} ORDER BY INDEX_NAME, SEQ_IN_INDEX"
    );
    for row in select::<Row>(conn, &query).await? {
        let (database, table, name, non_unique, method, column, expression, prefix, order, comment) =
            row;
        let Some(table) = tables.get_mut(&TableId { database, table }) else { continue };
        let kind = match method.as_str() {
            "FULLTEXT" => IndexKind::Fulltext,
            "SPATIAL" => IndexKind::Spatial,
            _ if name == "PRIMARY" => IndexKind::Primary,
            _ if non_unique => IndexKind::Plain,
            _ => IndexKind::Unique,
        };
        let part = IndexPart {
            column: if expression { unescape(&column) } else { column },
            expression,
            prefix: prefix.filter(|_| kind != IndexKind::Spatial),
            descending: order.as_deref() == Some("D"),
        };
        match table.schema.indexes.iter_mut().find(|index| index.name == name) {
            Some(index) => index.parts.push(part),
            None => table.schema.indexes.push(Index {
                name,
                kind,
                parts: vec![part],
                comment,
                implied: false,
                is_hashed: kind == IndexKind::Unique && method == "HASH" && !table.is_in_memory,
            }),
        }
    }
    Ok(())
}

/// The names in an expression as the server prints it, where each has its backticks.
fn names_in(expression: &[u8], is_mariadb: bool) -> Vec<String> {
    let text = String::from_utf8_lossy(expression);
    let text = if is_mariadb { text.into() } else { unescape(&text) };
    let names = tokens(&text, Default::default(), is_mariadb).into_iter();
    let names =
        names.filter_map(|token| if let Token::Name(name) = token { Some(name) } else { None });
    // MySQL shows each byte of a name's UTF-8 as the character with that number.
    let restored = |name: &String| {
        let bytes = name.chars().map(|character| u8::try_from(character).ok());
        String::from_utf8(bytes.collect::<Option<_>>()?).ok()
    };
    names.flat_map(|name| restored(&name).into_iter().chain([name])).collect()
}

/// The dictionary keeps an expression escaped as if it stood in a string.
fn unescape(expression: &str) -> String {
    let mut escaped = false;
    let kept = expression.chars().filter(|&character| {
        escaped = character == '\\' && !escaped;
        !escaped
    });
    kept.collect()
}

/// Takes the primary key out of the indexes, or else a unique key that has no NULLs.
pub(crate) fn choose_key(schema: &mut Schema) {
    schema.indexes.sort_by_cached_key(|index| index.name.to_lowercase());
    let identifies = |index: &Index| {
        let required =
            |part: &IndexPart| schema.column(&part.column).is_some_and(|column| !column.nullable);
        index.kind == IndexKind::Unique && !index.is_hashed && index.parts.iter().all(required)
    };
    let primary = schema.indexes.iter().position(|index| index.kind == IndexKind::Primary);
    let chosen = primary.or_else(|| schema.indexes.iter().position(identifies));
    schema.key = chosen.map(|position| schema.indexes.remove(position));
}

/// `information_schema` is in utf8mb3, and shows `?` for an emoji in a label. The true labels come
/// from a temporary copy of the column. Says `false` if they stay as shown, for lack of the right to make one.
async fn restore_labels(conn: &mut Conn, id: &TableId, column: &mut Column) -> Result<bool> {
    let is_set = matches!(column.data_type, LogicalType::Set { .. });
    let (LogicalType::Enum { members, encoding } | LogicalType::Set { members, encoding }) =
        &mut column.data_type
    else {
        return Ok(true);
    };
    if encoding.max_char_bytes() < 4 || !members.iter().any(|label| label.contains('?')) {
        return Ok(true);
    }
    let copy = QUOTE.table(&TableId::new(&id.database, "_millrace_labels"));
    let (name, table) = (QUOTE.name(&column.name), QUOTE.table(id));
    let create =
        format!("CREATE TEMPORARY TABLE {copy} SELECT {name} AS label FROM {table} LIMIT 0");
    if conn.query_drop(create).await.is_err() {
        return Ok(false);
    }
    let numbers = (0..members.len())
        .map(|index| format!("({})", if is_set { 1 << index } else { index as u64 + 1 }));
    conn.query_drop(format!(
        "INSERT INTO {copy} (label) VALUES {}",
        numbers.collect::<Vec<_>>().join(",")
    ))
    .await
    .plainly()?;
    *members = select(
        conn,
        &format!(
            "SELECT CONVERT(label USING utf8mb4) FROM {copy} ORDER BY CAST(label AS UNSIGNED)"
        ),
    )
    .await?;
    conn.query_drop(format!("DROP TEMPORARY TABLE {copy}")).await.plainly().map(|()| true)
}
