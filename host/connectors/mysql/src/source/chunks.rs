//! Cuts tables into key ranges of equal row counts, as readers ask for them.
//!
//! The server finds each boundary by skipping rows along the key, so skew, collations and
//! composite keys need no arithmetic here, and the pages are in its cache when the range is read.

use anyhow::{Context, Result};
use millrace_model::{Cells, Column, IndexPart, LogicalType, SourceTable, Table, Value};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Row};
use tokio::sync::Mutex;

use super::columns::{ColumnBuilder, select_list};
use crate::connect::Plainly;
use crate::{QUOTE, literal};

/// Skipping rows costs the server a seventh of what sending them does. Where a chunk of integer
/// keys had no gap, this many more are counted off; none can then have too many rows.
const DENSE_CHUNKS: u32 = 8;

pub(super) struct Chunks {
    pub(super) tables: Vec<Table>,
    rows: u64,
    cursor: Mutex<Cursor>,
}

struct Cursor {
    /// The tables that are left, the largest last. It goes first, so that a big table that cannot
    /// be cut does not run alone at the end.
    tables: Vec<usize>,
    /// The key, as literals, at which the last chunk of the current table ended.
    after: Option<Vec<String>>,
    /// How many more boundaries may be counted off, because the keys have no gaps around here.
    dense_chunks: u32,
}

pub(super) struct Chunk {
    pub(super) table: usize,
    pub(super) query: String,
}

impl Chunks {
    pub(super) fn new(sources: &[SourceTable], rows: u64) -> Self {
        let mut order: Vec<_> = (0..sources.len()).rev().collect();
        order.sort_by_key(|&index| sources[index].estimated_rows);
        let tables = sources.iter().map(|source| source.table.clone()).collect();
        Chunks {
            tables,
            rows,
            cursor: Mutex::new(Cursor { tables: order, after: None, dense_chunks: 0 }),
        }
    }

    pub(super) async fn next(&self, conn: &mut Conn) -> Result<Option<Chunk>> {
        let mut cursor = self.cursor.lock().await;
        let Some(&index) = cursor.tables.last() else { return Ok(None) };
        let table = &self.tables[index];
        let key = RangeKey::of(table);
        let start = cursor.after.take();
        let lower = start.as_ref().map(|bound| key.compare(bound, Side::After));
        let counted = key.advance(start.as_deref(), self.rows);
        if cursor.dense_chunks > 0 && counted.is_some() {
            cursor.dense_chunks -= 1;
            cursor.after = counted;
        } else {
            let end = key.boundary(conn, lower.as_deref(), self.rows).await;
            cursor.after = end.with_context(|| format!("cannot read {}", table.id))?;
            let dense = counted.is_some() && counted == cursor.after;
            cursor.dense_chunks = if dense { DENSE_CHUNKS } else { 0 };
        }
        let upper = cursor.after.as_ref().map(|bound| key.compare(bound, Side::Through));
        if upper.is_none() {
            cursor.tables.pop();
        }
        let conditions: Vec<_> = lower.into_iter().chain(upper).collect();
        let query = format!(
            "SELECT {} FROM {}",
            select_list(&table.schema.columns),
            key.range(&conditions)
        );
        Ok(Some(Chunk { table: index, query }))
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
