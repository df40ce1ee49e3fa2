//! Which rows a topic's messages leave, for one table. They are kept on disk, since they may be many.

use std::collections::BTreeMap;

use anyhow::Result;
use millrace_model::{Retracted, Shard, Table};
use rusqlite::Connection;
use serde::Deserialize;
use serde_json::value::RawValue;

/// What the formats' messages have between them.
#[derive(Deserialize)]
struct Message<'a> {
    #[serde(borrow)]
    payload: Option<Box<Message<'a>>>,
    #[serde(alias = "type")]
    op: Option<&'a str>,
    before: Option<&'a RawValue>,
    after: Option<&'a RawValue>,
    source: Option<Origin>,
    old: Option<[&'a RawValue; 1]>,
    data: Option<[&'a RawValue; 1]>,
    database: Option<String>,
    table: Option<String>,
}

#[derive(Deserialize)]
struct Origin {
    db: String,
    /// Where the source has schemas, this is the first part of a table's name.
    schema: Option<String>,
    table: String,
}

type Fields<'a> = BTreeMap<String, &'a RawValue>;

/// A row that is to be deleted, as its last message has it.
pub(crate) struct LiveRow {
    pub(crate) partition: i32,
    pub(crate) key: Vec<u8>,
    pub(crate) json: Vec<u8>,
}

pub(crate) struct LiveRows {
    database: Connection,
    table: Table,
    shard: Option<Shard>,
    spared: Option<String>,
}

impl LiveRows {
    pub(crate) fn new(table: &Table, rows: Retracted) -> Result<Self> {
        // Without a name, SQLite makes a file that vanishes with the connection.
        let database = Connection::open("")?;
        database.execute_batch(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -16384; BEGIN; \
             CREATE TABLE live (identity BLOB, partition INTEGER, key BLOB, json BLOB); \
             CREATE INDEX by_identity ON live (identity)",
        )?;
        let (shard, spared) = (rows.shard.cloned(), rows.spared.map(String::from));
        Ok(LiveRows { database, table: table.clone(), shard, spared })
    }

    /// Takes a partition's next message. Unless it `is_old`, the row that it leaves is to stay.
    pub(crate) fn follow(
        &self,
        partition: i32,
        key: &[u8],
        value: &[u8],
        is_old: bool,
    ) -> Result<()> {
        let Ok(mut message) = serde_json::from_slice::<Message>(value) else { return Ok(()) };
        if let Some(payload) = message.payload.take() {
            message = *payload;
        }
        let Message { op, before, after, source, old, data, database, table, .. } = message;
        let name = source
            .map(|source| (source.schema.unwrap_or(source.db), source.table))
            .or(database.zip(table));
        if name.is_none_or(|name| {
            (&name.0, &name.1) != (&self.table.id.database, &self.table.id.table)
        }) {
            return Ok(());
        }
        let (old, data) = (old.map(|[row]| row), data.map(|[row]| row));
        let (removed, added) = match op {
            Some("t" | "TRUNCATE") => return self.truncate(partition, before.or(data)),
            Some("DELETE") => (data, None),
            _ => (before.or(old), after.or(data)),
        };
        let has_key = self.table.schema.key.is_some();
        if let Some(row) = removed.or(added.filter(|_| has_key)) {
            let remove =
                "DELETE FROM live WHERE rowid = (SELECT rowid FROM live WHERE identity = ?)";
            self.database.prepare_cached(remove)?.execute([self.identity(key, row)?])?;
        }
        if let Some(row) = added.filter(|_| is_old)
            && self.is_meant(row)?
        {
            let values = (self.identity(key, row)?, partition, key, row.get().as_bytes());
            self.database
                .prepare_cached("INSERT INTO live VALUES (?, ?, ?, ?)")?
                .execute(values)?;
        }
        Ok(())
    }

    /// `row` names the shard that is meant, if just one is.
    fn truncate(&self, partition: i32, row: Option<&RawValue>) -> Result<()> {
        let fields: Fields =
            row.map_or(Ok(Fields::new()), |row| serde_json::from_str(row.get()))?;
        let (column, source) = fields.iter().find(|(_, value)| value.get() != "null").unzip();
        let remove = "DELETE FROM live WHERE partition = ?1 AND (?2 IS NULL OR EXISTS \
            (SELECT 1 FROM json_each(CAST(json AS TEXT)) field WHERE field.key = ?2 AND field.value = ?3 ->> '$'))";
        self.database.execute(remove, (partition, column, source.map(|source| source.get())))?;
        Ok(())
    }

    /// Without a key, a row is known by its values. A message lacks the columns that came after it,
    /// and has those that have gone since.
    fn identity(&self, key: &[u8], row: &RawValue) -> Result<Vec<u8>> {
        if self.table.schema.key.is_some() {
            return Ok(key.into());
        }
        let mut fields: Fields = serde_json::from_str(row.get())?;
        fields.retain(|name, value| {
            value.get() != "null" && self.table.schema.column(name).is_some()
        });
        Ok(serde_json::to_vec(&fields)?)
    }

    fn is_meant(&self, row: &RawValue) -> Result<bool> {
        if self.shard.is_none() && self.spared.is_none() {
            return Ok(true);
        }
        let fields: Fields = serde_json::from_str(row.get())?;
        let text = |column: &String| serde_json::from_str::<String>(fields.get(column)?.get()).ok();
        let is_spared =
            self.spared.as_ref().and_then(text).is_some_and(|event| event.starts_with('-'));
        let is_of_shard = |shard: &Shard| text(&shard.column).as_ref() == Some(&shard.source);
        Ok(!is_spared && self.shard.as_ref().is_none_or(is_of_shard))
    }

    /// Removes up to `count` rows, and gives them.
    pub(crate) fn take(&self, count: u32) -> Result<Vec<LiveRow>> {
        let take = "DELETE FROM live WHERE rowid IN (SELECT rowid FROM live LIMIT ?) RETURNING partition, key, json";
        let mut statement = self.database.prepare_cached(take)?;
        let rows = statement.query_map([count], |row| {
            Ok(LiveRow { partition: row.get(0)?, key: row.get(1)?, json: row.get(2)? })
        })?;
        Ok(rows.collect::<Result<_, _>>()?)
    }
}
