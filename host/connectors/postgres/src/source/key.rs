//! A table's key in SQL: ranges of it, and rows by it. A cursor has the texts of its values.

use anyhow::Result;
use arrow_array::RecordBatch;
use millrace_model::{Cells, Column, LogicalType, Table, TypeDefinition, Value, extremes};

use super::version::Identified;
use super::wire::Wire;
use crate::sql::{QUOTE, printed, string};

pub(super) struct Key {
    /// The table, for a FROM clause. The rows of tables that inherit from it are those tables' own.
    pub(super) from: String,
    parts: Vec<KeyPart>,
}

struct KeyPart {
    /// Among the table's columns.
    index: usize,
    column: Column,
    name: String,
    /// What gives a literal the column's type and collation.
    cast: String,
    /// That of its type's operators, if they are an extension's.
    operator_schema: Option<String>,
}

impl Key {
    pub(super) fn of(table: &Table) -> Result<Self> {
        let version = Identified::of(&table.schema)?.version;
        let parts = table.schema.key_columns().into_iter().map(|index| {
            let column = table.schema.columns[index].clone();
            // A composite travels as text, and its base has its own name.
            let type_name = column
                .native
                .as_ref()
                .map(|native| if native.name == "text" { &native.base } else { &native.unbounded });
            let collation =
                version.columns[index].collation.as_ref().map(|name| format!(" COLLATE {name}"));
            let mut definitions = column.native.iter().flat_map(|native| &native.definitions);
            let operator_schema = definitions.find_map(|definition| match definition {
                TypeDefinition::Extension { schema, .. } => Some(QUOTE.name(schema)),
                _ => None,
            });
            let cast = format!(
                "::{}{}",
                type_name.map_or("text", String::as_str),
                collation.unwrap_or_default()
            );
            KeyPart { index, name: QUOTE.name(&column.name), cast, operator_schema, column }
        });
        let only = if version.is_partitioned { "" } else { "ONLY " };
        Ok(Key { from: format!("{only}{}", QUOTE.table(&table.id)), parts: parts.collect() })
    }

    /// Whether the table can be read in ranges. A comparison of rows takes one operator for all parts.
    pub(super) fn has_ranges(&self) -> bool {
        !self.parts.is_empty() && self.parts.iter().all(|part| part.operator_schema.is_none())
    }

    pub(super) fn names(&self) -> String {
        Vec::from_iter(self.parts.iter().map(|part| format!("source.{}", part.name))).join(", ")
    }

    fn literals(&self, texts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
        let literals = self
            .parts
            .iter()
            .zip(texts)
            .map(|(part, text)| format!("{}{}", string(text.as_ref()), part.cast));
        Vec::from_iter(literals).join(", ")
    }

    /// The condition for the rows of `source` after one key, up to and with another.
    pub(super) fn between(&self, after: Option<&[String]>, through: Option<&[String]>) -> String {
        let bounds = [(after, ">"), (through, "<=")].into_iter();
        let bounds = bounds.filter_map(|(key, operator)| {
            Some(format!("({}) {operator} ({})", self.names(), self.literals(key?)))
        });
        Vec::from_iter(bounds.chain(["TRUE".into()])).join(" AND ")
    }

    /// The key of the row that ends the first `rows` of a range. `None` if it has fewer.
    pub(super) async fn boundary(
        &self,
        wire: &mut Wire,
        range: &str,
        rows: u64,
    ) -> Result<Option<Vec<String>>> {
        let (names, texts) = (
            self.names(),
            Vec::from_iter(self.parts.iter().map(|part| printed(&part.name))).join(", "),
        );
        let query = format!(
            "SELECT {texts} FROM (SELECT {names} FROM {} source WHERE {range} ORDER BY {names} OFFSET {} LIMIT 1) found",
            self.from,
            rows.max(1) - 1
        );
        Ok(wire.query(&query).await?.pop().map(|row| row.into_iter().flatten().collect()))
    }

    /// For a key of one integer: the value in a cursor, and the greatest that there can be.
    pub(super) fn integer(&self, cursor: &[String]) -> Option<(i128, i128)> {
        let ([part], [text]) = (&self.parts[..], cursor) else { return None };
        matches!(part.column.data_type, LogicalType::Int { .. }).then_some(())?;
        Some((text.parse().ok()?, part.column.data_type.integer_range()?.1))
    }

    /// The keys of `rows` as a table, whose columns are `number` and then `k0`, `k1` and so on.
    fn values(&self, rows: &RecordBatch) -> String {
        let cells = Vec::from_iter(
            self.parts
                .iter()
                .map(|part| Cells::new(rows.column(part.index), &part.column.data_type)),
        );
        let tuples = (0..rows.num_rows()).map(|row| {
            format!("({row}, {})", self.literals(cells.iter().map(|cells| text_of(cells.get(row)))))
        });
        format!(
            "(VALUES {}) given(number, {})",
            Vec::from_iter(tuples).join(", "),
            self.given_names()
        )
    }

    fn given_names(&self) -> String {
        Vec::from_iter((0..self.parts.len()).map(|part| format!("k{part}"))).join(", ")
    }

    /// The condition for the rows of `source` that have the keys of `rows`, of which there is at least one.
    pub(super) fn matching(&self, rows: &RecordBatch) -> String {
        let equals = self.parts.iter().enumerate().map(|(number, part)| {
            let schema = part
                .operator_schema
                .as_deref()
                .filter(|_| !part.cast.contains("[]"))
                .unwrap_or("pg_catalog");
            format!("source.{} OPERATOR({schema}.=) given.k{number}", part.name)
        });
        format!(
            "EXISTS (SELECT FROM {} WHERE {})",
            self.values(rows),
            Vec::from_iter(equals).join(" AND ")
        )
    }

    /// See [`millrace_model::Source::are_after`]. It does not need the table, which may be gone by now.
    pub(super) async fn are_after(
        &self,
        wire: &mut Wire,
        rows: &RecordBatch,
        cursor: &[String],
    ) -> Result<Vec<bool>> {
        if let Some(((last, _), part)) = self.integer(cursor).zip(self.parts.first()) {
            let cells = Cells::new(rows.column(part.index), &part.column.data_type);
            return Ok((0..rows.num_rows())
                .map(|row| cells.get(row).integer() > Some(last))
                .collect());
        }
        if rows.num_rows() == 0 {
            return Ok(Vec::new());
        }
        let query = format!(
            "SELECT ({}) > ({}) FROM {} ORDER BY number",
            self.given_names(),
            self.literals(cursor),
            self.values(rows)
        );
        Ok(wire
            .query(&query)
            .await?
            .concat()
            .iter()
            .map(|answer| answer.as_deref() == Some("t"))
            .collect())
    }
}

/// As the server reads it.
fn text_of(value: Value) -> String {
    let mut text = Vec::new();
    match value {
        Value::Bytes(bytes) => text.extend(
            br"\x"
                .iter()
                .copied()
                .chain(bytes.iter().flat_map(|byte| format!("{byte:02x}").into_bytes())),
        ),
        Value::Date(date) if let Some(days) = extremes::days_of(date) => {
            extremes::write_days(&mut text, days)
        }
        Value::DateTime { packed, .. } if let Some(micros) = extremes::micros_of(packed) => {
            extremes::write_micros(&mut text, micros)
        }
        _ => value.write_text(&mut text),
    }
    String::from_utf8_lossy(&text).into()
}
