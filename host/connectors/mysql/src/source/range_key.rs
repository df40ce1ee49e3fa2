//! Ranges of a table's key, in SQL.
//!
//! The server finds each boundary by skipping rows along the key, so skew, collations and
//! composite keys need no arithmetic here, and the pages are in its cache when the range is read.

use std::iter::zip;

use anyhow::{Result, anyhow};
use arrow_array::RecordBatch;
use millrace_model::{Cells, Column, Diagnostic, IndexPart, LogicalType, Table, Value};
use mysql_async::Conn;

use crate::columns::ColumnBuilder;
use crate::connect::{Endpoint, read_error, select_one};
use crate::wire::{Cell, Wire};
use crate::{QUOTE, literal};

/// With the longest keys, such a query stays under the default `max_allowed_packet`.
const KEYS_PER_QUERY: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    After,
    Through,
}

/// The leading parts of a table's key that compare as they sort. A table with none is read whole.
pub(super) struct RangeKey<'a> {
    table: &'a Table,
    pub(super) parts: Vec<(&'a IndexPart, &'a Column)>,
}

impl<'a> RangeKey<'a> {
    pub(super) fn of(table: &'a Table) -> Self {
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
    pub(super) fn range(&self, conditions: &[String]) -> String {
        let table = QUOTE.table(&self.table.id);
        match (&self.table.schema.key, conditions) {
            (Some(key), [_, ..]) => {
                format!(
                    "{table} FORCE INDEX ({}) WHERE {}",
                    QUOTE.name(&key.name),
                    conditions.join(" AND ")
                )
            }
            _ => table,
        }
    }

    pub(super) fn compare(&self, bound: &[String], side: Side) -> String {
        let names = Vec::from_iter(self.parts.iter().map(|(_, column)| QUOTE.name(&column.name)));
        self.compare_operands(&names, bound, side)
    }

    /// Spelled out with OR, since MySQL uses no index range for `(a, b) > (1, 2)`.
    fn compare_operands(&self, operands: &[String], bound: &[String], side: Side) -> String {
        let mut equal = String::new();
        let parts = zip(&self.parts, zip(operands, bound)).enumerate();
        let terms = parts.map(|(index, ((part, _), (operand, value)))| {
            let operator = if (side == Side::After) != part.descending { ">" } else { "<" };
            let inclusive =
                if side == Side::Through && index + 1 == bound.len() { "=" } else { "" };
            let term = format!("{equal}{operand} {operator}{inclusive} {value}");
            equal += &format!("{operand} = {value} AND ");
            term
        });
        format!("({})", terms.collect::<Vec<_>>().join(" OR "))
    }

    /// For each of `rows`, whether its key is after `bound`. Only the server knows its collations.
    pub(super) async fn are_after(
        &self,
        conn: &mut Conn,
        rows: &RecordBatch,
        bound: &[String],
    ) -> Result<Vec<bool>> {
        check_stored(bound)?;
        let cells = Cells::of(rows, &self.table.schema);
        let key = self.table.schema.key_columns();
        let literals = |row: usize| {
            let parts = zip(&self.parts, &key);
            parts
                .map(|((_, column), &index)| value_literal(column, cells[index].get(row)))
                .collect()
        };
        let keys: Vec<Vec<String>> = (0..rows.num_rows()).map(literals).collect();
        if self.integer().is_some() {
            let number = |key: &[String]| key.concat().parse::<i128>();
            return keys.iter().map(|key| Ok(number(key)? > number(bound)?)).collect();
        }
        let typed = |key: &[String]| {
            Vec::from_iter(
                zip(&self.parts, key).map(|((_, column), text)| with_order(column, text)),
            )
        };
        let (bound, mut answers) = (typed(bound), Vec::new());
        for keys in keys.chunks(KEYS_PER_QUERY) {
            let tests =
                keys.iter().map(|key| self.compare_operands(&typed(key), &bound, Side::After));
            let query = format!("SELECT CONCAT({})", Vec::from_iter(tests).join(", "));
            let digits: String = select_one(conn, &query).await?;
            answers.extend(digits.bytes().map(|digit| digit == b'1'));
        }
        Ok(answers)
    }

    /// The key's column, if it is one ascending integer, with its highest value.
    fn integer(&self) -> Option<(&Column, i128)> {
        let ([(part, column)], 1) = (&self.parts[..], self.table.schema.key_parts().len()) else {
            return None;
        };
        let (_, highest) = column.data_type.integer_range().filter(|_| !part.descending)?;
        Some((column, highest))
    }

    /// The integer key `rows` after `bound`, unless that is beyond `limit`.
    pub(super) fn advance(
        &self,
        bound: Option<&[String]>,
        rows: u64,
        limit: Option<&[String]>,
    ) -> Option<Vec<String>> {
        let number = |key: &[String]| key.first()?.parse::<i128>().ok();
        let ((_, highest), key) = (self.integer()?, number(bound?)? + i128::from(rows));
        (key <= limit.map_or(Some(highest), number)?).then(|| vec![key.to_string()])
    }

    /// The keys that end pieces of these sizes. Skipping rows reads the whole table, so integers
    /// that fill at least half of their range are divided by arithmetic.
    pub(super) async fn cut(
        &self,
        conn: &mut Conn,
        endpoint: &Endpoint,
        estimated_rows: u64,
        sizes: &[u64],
    ) -> Result<Vec<Vec<String>>> {
        if let Some((column, _)) = self.integer() {
            let (name, table) = (QUOTE.name(&column.name), QUOTE.table(&self.table.id));
            let query = format!("SELECT MIN({name}), MAX({name}) FROM {table}");
            let (total, mut passed) = (i128::from(estimated_rows), 0);
            if let (Some::<i128>(low), Some::<i128>(high)) = select_one(conn, &query).await?
                && high - low < 2 * total
            {
                let ends = sizes.iter().map(|&rows| {
                    passed += i128::from(rows);
                    vec![(low + (high - low) * passed.min(total) / total).to_string()]
                });
                return Ok(ends.collect());
            }
        }
        let (mut ends, mut wire) = (Vec::<Vec<String>>::new(), endpoint.wire().await?);
        for &rows in sizes {
            let lower = Vec::from_iter(ends.last().map(|bound| self.compare(bound, Side::After)));
            let Some(end) = self.boundary(&mut wire, &lower, rows.max(1)).await? else { break };
            ends.push(end);
        }
        Ok(ends)
    }

    /// The key of the `rows`th row that meets `conditions`, if there are that many.
    pub(super) async fn boundary(
        &self,
        wire: &mut Wire,
        conditions: &[String],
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
            self.range(&[conditions, &["TRUE".into()]].concat()),
            order.collect::<Vec<_>>().join(", "),
            rows - 1
        );
        wire.query(&query).await.map_err(read_error)?;
        let mut key = None;
        while let Some(row) = wire.row().await.map_err(read_error)? {
            let (literals, columns) =
                (key.insert(Vec::new()), self.parts.iter().map(|(_, column)| *column));
            row.read(columns, |column, cell| {
                key_literal(column, cell).map(|literal| literals.push(literal))
            })
            .map_err(|part| anyhow!("`{}` has a value of another type", self.parts[part].1.name))?;
        }
        Ok(key)
    }
}

/// Stored keys go into queries, and whoever can write to the sink could have changed them.
pub(super) fn check_stored(key: &[String]) -> Result<(), Diagnostic> {
    let is_literal = |part: &String| {
        let body = part.split_once(" x'").map_or(part.as_str(), |(_, digits)| digits);
        let body = body.trim_start_matches('x');
        let prefix = &part[..part.len() - body.len()];
        part.len() < 8192
            && !part.contains("--")
            && body.trim_matches('\'').chars().all(|c| c.is_ascii_hexdigit() || " .:-".contains(c))
            && prefix.chars().all(|c| c.is_ascii_alphanumeric() || "_ '".contains(c))
    };
    if key.iter().all(is_literal) { Ok(()) } else { Err(Diagnostic::damaged_progress(None)) }
}

fn key_literal(column: &Column, cell: Cell) -> Option<String> {
    let mut builder = ColumnBuilder::new(&column.data_type, 1, 0);
    builder.push(cell)?;
    Some(value_literal(column, Cells::new(&builder.finish().ok()?, &column.data_type).get(0)))
}

fn value_literal(column: &Column, value: Value) -> String {
    let bytes = match value {
        Value::Text(text) => text.as_bytes(),
        Value::Bytes(bytes) => bytes,
        _ => {
            let mut text = Vec::new();
            literal::write_value(&mut text, value);
            return String::from_utf8_lossy(&text).into_owned();
        }
    };
    let introducer = column.data_type.encoding().map(|encoding| format!("_{} ", encoding.charset));
    format!("{}x'{}'", introducer.unwrap_or_default(), literal::hexadecimal(bytes))
}

/// Makes a literal compare with another as the column's values do. Dates sort as their text.
fn with_order(column: &Column, literal: &str) -> String {
    if let Some(declared) = column.textual_type() {
        return format!("CAST({literal} AS {declared})");
    }
    match &column.data_type {
        LogicalType::Text { encoding, .. } => {
            format!("{literal} COLLATE {}", QUOTE.name(&encoding.collation))
        }
        LogicalType::Time { .. } => format!("CAST({literal} AS TIME(6))"),
        _ => literal.into(),
    }
}
