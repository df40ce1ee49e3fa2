//! Upserts and deletes rows.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use arrow_array::RecordBatch;
use async_trait::async_trait;
use millrace_model::{
    Cells, ChangeBatch, KeyedWriter, Placement, Session, Shard, StoredCheckpoint, Table,
    Unstorable, Value, Visit, Writer, Written, extremes,
};
use rusqlite::types::ValueRef;
use rusqlite::{Connection, Statement};
use tokio::task::block_in_place;

use crate::checkpoint::Lease;
use crate::schema::{BIG_UNSIGNED, Layout, Storage, table_name};
use crate::{QUOTE, read};

/// Both the session and its only writer. Dropping it rolls back.
#[derive(Clone)]
pub(crate) struct Transaction(Arc<Shared>);

struct Shared {
    connection: Mutex<Connection>,
    layout: Layout,

    lease: Option<Lease>,
}

pub(crate) fn open(
    connection: Connection,
    layout: Layout,
    lease: Option<Lease>,
) -> Result<Transaction> {
    // A cache of 32 MB. Rows arrive in any order, so foreign keys cannot be checked.
    connection.execute_batch("PRAGMA cache_size = -32768; PRAGMA foreign_keys = OFF")?;
    if lease.is_some() {
        // A job that commits again and again must not lock its readers out.
        connection.pragma_update(None, "journal_mode", "WAL")?;
    }
    Ok(Transaction(Arc::new(Shared { connection: Mutex::new(connection), layout, lease })))
}

/// The columns that find a row, which are its key or else all, and the FROM clause that takes them.
fn finder(table: &Table) -> (Vec<usize>, String) {
    let columns = &table.schema.columns;
    let identity = if table.schema.key.is_some() {
        table.schema.key_columns()
    } else {
        (0..columns.len()).collect()
    };
    let conditions: Vec<_> = identity
        .iter()
        .map(|&index| format!("{} IS ?", QUOTE.name(&columns[index].name)))
        .collect();
    (
        identity,
        format!("FROM {} WHERE {}", QUOTE.name(&table_name(&table.id)), conditions.join(" AND ")),
    )
}

fn upsert(table: &Table) -> String {
    let schema = &table.schema;
    let (name, columns) = (QUOTE.name(&table_name(&table.id)), QUOTE.columns(schema));
    // OR ABORT overrides a conflict clause of an existing table that would skip or replace rows.
    let insert = format!(
        "INSERT OR ABORT INTO {name} ({columns}) VALUES ({})",
        vec!["?"; schema.columns.len()].join(", ")
    );
    if schema.key.is_none() {
        return insert;
    }
    let updates =
        schema.columns.iter().map(|column| format!("{0} = excluded.{0}", QUOTE.name(&column.name)));
    format!(
        "{insert} ON CONFLICT ({}) DO UPDATE SET {}",
        QUOTE.list(schema.key_names()),
        updates.collect::<Vec<_>>().join(", ")
    )
}

impl Transaction {
    fn with_connection<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        block_in_place(|| {
            let connection = self.0.connection.lock().unwrap_or_else(PoisonError::into_inner);
            if connection.is_autocommit() {
                connection.execute_batch("BEGIN IMMEDIATE")?;
            }
            work(&connection)
        })
    }

    /// Makes an index on `columns`, unless one begins with the first `needed` of them.
    fn make_index(&self, table: &Table, columns: &[usize], needed: usize) -> Result<()> {
        let stored = table_name(&table.id);
        let names =
            Vec::from_iter(columns.iter().map(|&column| &table.schema.columns[column].name));
        let wanted =
            Vec::from_iter(names.iter().take(needed).map(|name| name.to_ascii_lowercase()))
                .join(",");
        self.with_connection(|connection| {
            let query = "SELECT EXISTS (SELECT 1 FROM pragma_index_list(?1) i WHERE NOT i.partial AND ?3 = \
                (SELECT group_concat(lower(name), ',' ORDER BY seqno) FROM pragma_index_info(i.name) WHERE seqno < ?2))";
            if !connection.prepare_cached(query)?.query_row((&stored, needed as i64, wanted), |row| row.get(0))? {
                // An index keeps its name when its table is renamed.
                let version: i64 = connection.query_row("PRAGMA schema_version", (), |row| row.get(0))?;
                let (table, columns) = (QUOTE.name(&stored), QUOTE.list(&names));
                connection.execute_batch(&format!("CREATE INDEX _millrace_index_{version} ON {table} ({columns})"))?;
            }
            Ok(())
        })
    }

    /// Runs `sql` for each row with its `columns` as parameters, and adds up what `run` returns.
    fn for_each_row(
        &self,
        (sql, columns): (&str, &[usize]),
        table: &Table,
        rows: &RecordBatch,
        mut run: impl FnMut(&mut Statement) -> rusqlite::Result<usize>,
    ) -> Result<u64> {
        let storage: Vec<_> = table
            .schema
            .columns
            .iter()
            .map(|column| self.0.layout.storage(&column.data_type))
            .collect();
        let mut batch = |connection: &Connection| -> Result<u64> {
            let (mut statement, mut text, mut total) =
                (connection.prepare_cached(sql)?, Vec::new(), 0);
            let cells = Cells::of(rows, &table.schema);
            for row in 0..rows.num_rows() {
                for (parameter, &column) in columns.iter().enumerate() {
                    let value = convert(cells[column].get(row), storage[column], &mut text)
                        .map_err(|help| {
                            Unstorable::new(column, row, "SQLite cannot store", help)
                        })?;
                    statement.raw_bind_parameter(parameter + 1, value)?;
                }
                total += run(&mut statement).map_err(|error| match error.sqlite_error_code() {
                    Some(
                        rusqlite::ErrorCode::ConstraintViolation | rusqlite::ErrorCode::TooBig,
                    ) => {
                        let help = millrace_sql::MAKE_ROOM.into();
                        Unstorable {
                            column: None,
                            row: Some(row),
                            reason: format!("SQLite refuses: {error}"),
                            help,
                        }
                        .into()
                    }
                    _ => anyhow::anyhow!("{error}"),
                })? as u64;
            }
            Ok(total)
        };
        self.with_connection(|connection| {
            connection.prepare_cached("SAVEPOINT batch")?.execute(())?;
            let result = batch(connection);
            match &result {
                Ok(_) => drop(connection.prepare_cached("RELEASE batch")?.execute(())?),
                Err(error) if error.is::<Unstorable>() => {
                    connection.execute_batch("ROLLBACK TO batch; RELEASE batch")?
                }
                Err(_) => {}
            }
            result
        })
    }
}

#[async_trait]
impl Writer for Transaction {
    async fn write(
        &mut self,
        Placement { table, .. }: &Placement,
        batch: &ChangeBatch<'_>,
    ) -> Result<Written> {
        let rows = &batch.rows;
        let all = Vec::from_iter(0..rows.num_columns());
        self.for_each_row((&upsert(table), &all), table, rows, |statement| {
            statement.raw_execute()
        })?;
        Ok(Written::default())
    }

    fn keyed(&mut self) -> Option<&mut dyn KeyedWriter> {
        Some(self)
    }
}

#[async_trait]
impl KeyedWriter for Transaction {
    async fn delete(
        &mut self,
        Placement { table, .. }: &Placement,
        rows: &RecordBatch,
    ) -> Result<u64> {
        let (identity, found) = finder(table);
        if table.schema.key.is_none() {
            // Without it, each delete would read the whole table.
            self.make_index(table, &identity, identity.len())?;
        }
        let delete = match table.schema.key {
            Some(_) => format!("DELETE {found}"),
            None => format!(
                "DELETE FROM {} WHERE _rowid_ = (SELECT _rowid_ {found})",
                QUOTE.name(&table_name(&table.id))
            ),
        };
        self.for_each_row((&delete, &identity), table, rows, |statement| statement.raw_execute())
    }

    async fn clear(&mut self, to: &Placement, shard: Option<&Shard>) -> Result<bool> {
        let name = QUOTE.name(&table_name(&to.table.id));
        let delete = format!("DELETE FROM {name}{}", crate::alter::only(&shard.cloned()));
        self.with_connection(|connection| Ok(connection.execute_batch(&delete)?)).map(|()| true)
    }

    async fn has_any(
        &mut self,
        Placement { table, .. }: &Placement,
        rows: &RecordBatch,
    ) -> Result<bool> {
        let (identity, found) = finder(table);
        let finds = |statement: &mut Statement| Ok(statement.raw_query().next()?.is_some().into());
        Ok(self.for_each_row((&format!("SELECT 1 {found}"), &identity), table, rows, finds)? > 0)
    }

    async fn index(
        &mut self,
        Placement { table, .. }: &Placement,
        columns: &[usize],
    ) -> Result<bool> {
        self.make_index(table, columns, 1).map(|()| true)
    }

    async fn find(
        &mut self,
        Placement { table, .. }: &Placement,
        columns: &[usize],
        rows: &RecordBatch,
        visit: &mut Visit<'_>,
    ) -> Result<()> {
        let conditions = columns
            .iter()
            .map(|&column| format!("{} = ?", QUOTE.name(&table.schema.columns[column].name)));
        let (query, mut visited) = (
            format!("{} WHERE {}", read::select(table), Vec::from_iter(conditions).join(" AND ")),
            Ok(()),
        );
        self.for_each_row((&query, columns), table, rows, |statement| {
            if visited.is_ok() {
                visited = read::visit_rows(statement.raw_query(), table, visit);
            }
            Ok(0)
        })?;
        visited
    }
}

/// The error is advice.
fn convert<'a>(
    value: Value<'a>,
    storage: Storage,
    text: &'a mut Vec<u8>,
) -> Result<ValueRef<'a>, &'static str> {
    Ok(match value {
        Value::Null => ValueRef::Null,
        Value::Int(value) => ValueRef::Integer(value),
        Value::UInt(value) if storage == Storage::Integer => {
            ValueRef::Integer(value.try_into().map_err(|_| BIG_UNSIGNED)?)
        }
        // SQLite would store NULL.
        Value::Float(value) if value.is_nan() => {
            return Err(extremes::ADVICE_FOR_FLOATS);
        }
        Value::Float(value) => ValueRef::Real(value),
        Value::Text(value) => ValueRef::Text(value.as_bytes()),
        Value::Bytes(value) => ValueRef::Blob(value),
        other => {
            text.clear();
            other.write_text(text);
            ValueRef::Text(text)
        }
    })
}

#[async_trait]
impl Session for Transaction {
    async fn writer(&mut self) -> Result<Box<dyn Writer>> {
        Ok(Box::new(self.clone()))
    }

    async fn commit(&mut self, entries: &StoredCheckpoint) -> Result<()> {
        self.with_connection(|connection| {
            if let Some(lease) = &self.0.lease {
                crate::checkpoint::write(connection, &lease.job, entries)?;
            }
            Ok(connection.execute_batch("COMMIT")?)
        })
    }
}
