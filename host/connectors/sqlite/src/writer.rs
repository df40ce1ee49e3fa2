//! Upserts rows in the job's one transaction.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use arrow_array::RecordBatch;
use async_trait::async_trait;
use millrace_model::{Cells, Load, Placement, Table, Unstorable, Value, Writer, Written};
use rusqlite::Connection;
use rusqlite::types::ValueRef;
use tokio::task::block_in_place;

use crate::QUOTE;
use crate::schema::{Layout, Storage, table_name};

/// Both the load and its only writer.
#[derive(Clone)]
pub(crate) struct Transaction(Arc<Shared>);

struct Shared {
    connection: Mutex<Connection>,
    layout: Layout,
    /// Each with its upsert.
    tables: Vec<(Table, String)>,
}

pub(crate) fn begin(
    connection: Connection,
    layout: Layout,
    placements: &[Placement],
) -> Result<Transaction> {
    // A cache of 32 MB. Rows arrive in any order, so foreign keys cannot be checked.
    connection
        .execute_batch("PRAGMA cache_size = -32768; PRAGMA foreign_keys = OFF; BEGIN IMMEDIATE")?;
    let tables = placements
        .iter()
        .map(|placement| (placement.table.clone(), upsert(&placement.table)))
        .collect();
    Ok(Transaction(Arc::new(Shared { connection: Mutex::new(connection), layout, tables })))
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
        block_in_place(|| work(&self.0.connection.lock().unwrap_or_else(PoisonError::into_inner)))
    }
}

#[async_trait]
impl Writer for Transaction {
    async fn write(&mut self, table: usize, rows: &RecordBatch) -> Result<Written> {
        let (Table { schema, .. }, upsert) = &self.0.tables[table];
        let storage: Vec<_> =
            schema.columns.iter().map(|column| self.0.layout.storage(&column.data_type)).collect();
        self.with_connection(|connection| {
            let (mut statement, mut text) = (connection.prepare_cached(upsert)?, Vec::new());
            let columns = Cells::of(rows, schema);
            for row in 0..rows.num_rows() {
                for (column, cells) in columns.iter().enumerate() {
                    let value =
                        convert(cells.get(row), storage[column], &mut text).map_err(|help| {
                            Unstorable::new(column, row, "SQLite cannot store", help)
                        })?;
                    statement.raw_bind_parameter(column + 1, value)?;
                }
                statement.raw_execute().map_err(|error| match error.sqlite_error_code() {
                    Some(
                        rusqlite::ErrorCode::ConstraintViolation | rusqlite::ErrorCode::TooBig,
                    ) => {
                        let help =
                            "alter the target table to take it, or change it with a transform"
                                .into();
                        Unstorable {
                            column: None,
                            row,
                            reason: format!("SQLite refuses: {error}"),
                            help,
                        }
                        .into()
                    }
                    _ => anyhow::anyhow!("{error}"),
                })?;
            }
            Ok(Written::default())
        })
    }

    async fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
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
        Value::UInt(value) if storage == Storage::Integer => ValueRef::Integer(value.try_into().map_err(|_| {
            "set `big-unsigned: text` on the sink to store 64-bit unsigned columns as text, and drop the table there"
        })?),
        // SQLite would store NULL.
        Value::Float(value) if value.is_nan() => return Err("have the component write NULL instead"),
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
impl Load for Transaction {
    async fn commit(self: Box<Self>) -> Result<()> {
        self.with_connection(|connection| Ok(connection.execute_batch("COMMIT")?))
    }

    async fn abort(self: Box<Self>) -> Result<()> {
        // Some errors, such as a full disk, have rolled back already.
        self.with_connection(|connection| {
            if connection.is_autocommit() {
                Ok(())
            } else {
                Ok(connection.execute_batch("ROLLBACK")?)
            }
        })
    }
}
