//! Cuts tables into key ranges of equal row counts, as readers ask for them.
//!
//! The server finds each boundary by skipping rows along the key, so skew, collations and
//! composite keys need no arithmetic here, and the pages are in its cache when the range is read.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use millrace_model::{
    Cells, Column, Copied, Cursor, Diagnostic, IndexPart, LogicalType, Reading, SourceTable, Table,
    Value,
};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Row};
use tokio::sync::Mutex;

use super::columns::{ColumnBuilder, select_list};
use super::condition;
use crate::connect::Plainly;
use crate::{QUOTE, literal};

/// Skipping rows costs the server a seventh of what sending them does. Where a chunk of integer
/// keys had no gap, this many more are counted off; none can then have too many rows.
const DENSE_CHUNKS: u32 = 8;

pub(super) struct Chunks {
    pub(super) tables: Vec<Table>,
    readings: Vec<Reading>,
    rows: u64,
    /// Ends each query.
    suffix: String,
    state: Mutex<State>,
}

struct State {
    /// The tables that are left, the largest last. It goes first, so that a big table that cannot
    /// be cut does not run alone at the end.
    left: Vec<usize>,
    /// For each table, where its last chunk ended; keys are literals.
    copied: Vec<Copied>,
    /// How many more boundaries may be counted off, because the keys have no gaps around here.
    dense_chunks: u32,
    pause: Option<Instant>,
}

pub(super) struct Chunk {
    pub(super) table: usize,
    pub(super) query: String,
}

impl Chunks {
    pub(super) fn new(
        sources: &[SourceTable],
        readings: &[Reading],
        copied: &[Copied],
        rows: u64,
    ) -> Result<Self> {
        // Stored keys go into queries, and whoever can write to the sink could have changed them.
        let is_literal = |key: &String| {
            let body = key
                .split_once(" x'")
                .map_or(key.as_str(), |(_, digits)| digits)
                .trim_start_matches('x');
            key.len() < 8192
                && !key.contains("--")
                && body
                    .trim_matches('\'')
                    .chars()
                    .all(|c| c.is_ascii_hexdigit() || " .:-".contains(c))
                && key[..key.len() - body.len()]
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "_ '".contains(c))
        };
        let valid = copied
            .iter()
            .all(|copied| !matches!(copied, Copied::Through(key) if !key.iter().all(is_literal)));
        ensure!(
            valid,
            Diagnostic::new("the job's stored progress is damaged").help("run with `--restart`")
        );
        let mut left: Vec<_> =
            (0..sources.len()).rev().filter(|&index| copied[index] != Copied::All).collect();
        left.sort_by_key(|&index| sources[index].estimated_rows);
        let tables = sources.iter().map(|source| source.table.clone()).collect();
        Ok(Chunks {
            tables,
            readings: readings.into(),
            rows,
            suffix: String::new(),
            state: Mutex::new(State { left, copied: copied.into(), dense_chunks: 0, pause: None }),
        })
    }

    /// One chunk, and so of one moment: all of `table`, or its first `limit` rows.
    pub(super) fn whole(table: &Table, limit: Option<usize>) -> Result<Self> {
        let parts = RangeKey::of(table).parts.into_iter();
        let order =
            Vec::from_iter(parts.map(|(_, column)| {
                format!("{}.{}", QUOTE.table(&table.id), QUOTE.name(&column.name))
            }));
        let suffix = match limit {
            None => String::new(),
            Some(limit) if order.is_empty() => format!(" LIMIT {limit}"),
            Some(limit) => format!(" ORDER BY {} LIMIT {limit}", order.join(", ")),
        };
        let mut keyless = SourceTable { table: table.clone(), estimated_rows: 0 };
        keyless.table.schema.key = None;
        Ok(Chunks {
            suffix,
            ..Chunks::new(&[keyless], &[Reading::default()], &[Copied::Nothing], 1)?
        })
    }

    pub(super) async fn next(&self, conn: &mut Conn) -> Result<Option<Chunk>> {
        let mut state = self.state.lock().await;
        let paused = state.pause.is_some_and(|deadline| Instant::now() >= deadline);
        let Some(&index) = state.left.last().filter(|_| !paused) else { return Ok(None) };
        let table = &self.tables[index];
        let key = RangeKey::of(table);
        let start = if let Copied::Through(key) = &state.copied[index] {
            Some(key.as_slice())
        } else {
            None
        };
        let lower = start.map(|bound| key.compare(bound, Side::After));
        let counted = key.advance(start, self.rows);
        let end = if state.dense_chunks > 0 && counted.is_some() {
            state.dense_chunks -= 1;
            counted
        } else {
            let end = key.boundary(conn, lower.as_deref(), self.rows).await;
            let end = end.with_context(|| format!("cannot read {}", table.id))?;
            state.dense_chunks = if counted.is_some() && counted == end { DENSE_CHUNKS } else { 0 };
            end
        };
        let upper = end.as_ref().map(|bound| key.compare(bound, Side::Through));
        if end.is_none() {
            state.left.pop();
        }
        state.copied[index] = end.map_or(Copied::All, Copied::Through);
        let conditions: Vec<_> = lower.into_iter().chain(upper).collect();
        let (Reading { unused, condition }, columns) =
            (&self.readings[index], &table.schema.columns);
        let mut query =
            format!("SELECT {} FROM {}", select_list(columns, unused), key.range(&conditions));
        if let Some(own) = condition {
            query += &format!(
                " {} {}",
                if conditions.is_empty() { "WHERE" } else { "AND" },
                condition::sql(own, columns)
            );
        }
        Ok(Some(Chunk { table: index, query: query + &self.suffix }))
    }
}

#[async_trait]
impl Cursor for Chunks {
    async fn pause_at(&self, deadline: Instant) {
        self.state.lock().await.pause = Some(deadline);
    }

    async fn copied(&self) -> Vec<Copied> {
        self.state.lock().await.copied.clone()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    After,
    Through,
}

/// The leading parts of a table's key that compare as they sort. A table with none is read whole.
struct RangeKey<'a> {
    table: &'a Table,
    parts: Vec<(&'a IndexPart, &'a Column)>,
}

impl<'a> RangeKey<'a> {
    fn of(table: &'a Table) -> Self {
        use LogicalType::{Bit, Enum, Set};
        let parts = table.schema.key_parts().iter().map_while(|part| {
            let column = table.schema.column(&part.column)?;
            let usable = part.prefix.is_none()
                && !matches!(column.data_type, Enum { .. } | Set { .. } | Bit { .. });
            usable.then_some((part, column))
        });
        RangeKey { table, parts: parts.collect() }
    }

    /// The table with a WHERE clause. Left to its statistics, the server may scan all of it.
    fn range(&self, conditions: &[impl AsRef<str>]) -> String {
        let table = QUOTE.table(&self.table.id);
        match (&self.table.schema.key, conditions) {
            (Some(key), [_, ..]) => {
                let conditions: Vec<_> = conditions.iter().map(AsRef::as_ref).collect();
                format!(
                    "{table} FORCE INDEX ({}) WHERE {}",
                    QUOTE.name(&key.name),
                    conditions.join(" AND ")
                )
            }
            _ => table,
        }
    }

    /// Spelled out with OR, since MySQL uses no index range for `(a, b) > (1, 2)`.
    fn compare(&self, bound: &[String], side: Side) -> String {
        let mut equal = String::new();
        let terms =
            self.parts.iter().zip(bound).enumerate().map(|(index, ((part, column), value))| {
                let name = QUOTE.name(&column.name);
                let operator = if (side == Side::After) != part.descending { ">" } else { "<" };
                let inclusive =
                    if side == Side::Through && index + 1 == bound.len() { "=" } else { "" };
                let term = format!("{equal}{name} {operator}{inclusive} {value}");
                equal += &format!("{name} = {value} AND ");
                term
            });
        format!("({})", terms.collect::<Vec<_>>().join(" OR "))
    }

    /// The key `rows` after `bound`, if the key is one ascending integer.
    fn advance(&self, bound: Option<&[String]>, rows: u64) -> Option<Vec<String>> {
        let ([(part, column)], [bound], 1) =
            (&self.parts[..], bound?, self.table.schema.key_parts().len())
        else {
            return None;
        };
        let (_, highest) = column.data_type.integer_range().filter(|_| !part.descending)?;
        let key = bound.parse::<i128>().ok()? + i128::from(rows);
        (key <= highest).then(|| vec![key.to_string()])
    }

    /// The key of the `rows`th row that meets `lower`, if there are that many.
    async fn boundary(
        &self,
        conn: &mut Conn,
        lower: Option<&str>,
        rows: u64,
    ) -> Result<Option<Vec<String>>> {
        if self.parts.is_empty() {
            return Ok(None);
        }
        let order = self.parts.iter().map(|(part, column)| {
            QUOTE.name(&column.name) + if part.descending { " DESC" } else { "" }
        });
        let query = format!(
            "SELECT {} FROM {} ORDER BY {} LIMIT 1 OFFSET {}",
            QUOTE.list(self.parts.iter().map(|(_, column)| &column.name)),
            self.range(&[lower.unwrap_or("TRUE")]),
            order.collect::<Vec<_>>().join(", "),
            rows - 1
        );
        let statement = conn.prep(query).await.plainly()?;
        let row: Option<Row> = conn.exec_first(&statement, ()).await.plainly()?;
        conn.close(statement).await.plainly()?;
        let literals = row.map(|row| {
            self.parts
                .iter()
                .zip(row.unwrap())
                .map(|((_, column), value)| key_literal(column, value))
                .collect()
        });
        literals.transpose()
    }
}

fn key_literal(column: &Column, value: mysql_async::Value) -> Result<String> {
    if let (Some(encoding), mysql_async::Value::Bytes(bytes)) =
        (column.data_type.encoding(), &value)
    {
        return Ok(format!("_{} x'{}'", encoding.charset, literal::hexadecimal(bytes)));
    }
    let mut builder = ColumnBuilder::new(&column.data_type, 1, 0);
    builder
        .push(&value)
        .with_context(|| format!("`{}` has a value of another type", column.name))?;
    let array = builder.finish()?;
    Ok(match Cells::new(&array, &column.data_type).get(0) {
        Value::Bytes(bytes) => format!("x'{}'", literal::hexadecimal(bytes)),
        value => {
            let mut text = Vec::new();
            literal::write_value(&mut text, value);
            String::from_utf8(text)?
        }
    })
}
