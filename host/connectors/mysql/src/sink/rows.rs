//! Rows as the text of LOAD DATA and of multi-row statements.

use arrow_array::RecordBatch;
use millrace_model::{Cells, Column, LogicalType, Placement, Table, Unstorable, Value, extremes};

use super::json;
use crate::{QUOTE, literal};

/// A target table with the statements that fill it.
pub(super) struct Destination<'a> {
    pub(super) table: &'a Table,
    /// `None` where only statements can leave the table's own columns alone.
    pub(super) load: Option<String>,
    /// What stands before and after the rows of a statement.
    pub(super) insert: (String, String),
    /// For each ENUM, the text that stores MySQL's empty stand-in for a refused value.
    empty_labels: Vec<Option<&'static str>>,
}

impl<'t> Destination<'t> {
    pub(super) fn new(Placement { table, has_own_columns, .. }: &'t Placement) -> Self {
        let (name, schema) = (QUOTE.table(&table.id), &table.schema);
        let keyed = schema.key.is_some();
        let merges = keyed && *has_own_columns;

        let (mut fields, mut conversions) = (Vec::new(), Vec::new());
        for (index, column) in schema.columns.iter().enumerate() {
            // The file is binary, which suits every column but these.
            let labelled =
                matches!(column.data_type, LogicalType::Enum { .. } | LogicalType::Set { .. });
            if column.data_type == LogicalType::Json
                || labelled && column.data_type.encoding().is_some_and(|e| !e.is_utf8())
            {
                fields.push(format!("@v{index}"));
                conversions.push(format!(
                    "{} = CONVERT(@v{index} USING utf8mb4)",
                    QUOTE.name(&column.name)
                ));
            } else {
                fields.push(QUOTE.name(&column.name));
            }
        }
        let load = format!(
            "LOAD DATA LOCAL INFILE 'rows' {}INTO TABLE {name} CHARACTER SET binary ({}){}{}",
            if keyed { "REPLACE " } else { "" },
            fields.join(", "),
            if conversions.is_empty() { "" } else { " SET " },
            conversions.join(", ")
        );

        let verb = if keyed && !merges { "REPLACE" } else { "INSERT" };
        let updates =
            schema.columns.iter().map(|column| format!("{0} = _new.{0}", QUOTE.name(&column.name)));
        let tail = merges.then(|| {
            format!(" AS _new ON DUPLICATE KEY UPDATE {}", updates.collect::<Vec<_>>().join(", "))
        });
        Destination {
            load: (!merges).then_some(load),
            insert: (
                format!("{verb} INTO {name} ({}) VALUES ", QUOTE.columns(schema)),
                tail.unwrap_or_default(),
            ),
            empty_labels: schema.columns.iter().map(empty_label).collect(),
            table,
        }
    }

    fn value<'a>(
        &self,
        cells: &[Cells<'a>],
        column: usize,
        row: usize,
    ) -> Result<Value<'a>, Unstorable> {
        match cells[column].get(row) {
            Value::Float(float) if !float.is_finite() => {
                Err(Unstorable::new(column, row, "MySQL cannot store", extremes::ADVICE_FOR_FLOATS))
            }
            Value::Text(text)
                if self.table.schema.columns[column].data_type == LogicalType::Json
                    && json::would_round(text) =>
            {
                Err(Unstorable::new(
                    column,
                    row,
                    "has a number that MySQL would round",
                    "set `types.as-text: jsonb` on a PostgreSQL source",
                ))
            }
            Value::Text("") => Ok(Value::Text(self.empty_labels[column].unwrap_or(""))),
            value => Ok(value),
        }
    }

    /// Whether a row has JSON that only a statement can store exactly.
    pub(super) fn needs_statement(&self, cells: &[Cells], row: usize) -> bool {
        self.table
            .schema
            .columns
            .iter()
            .zip(cells)
            .any(|(column, cells)| exact_json(column, cells, row).is_some())
    }

    pub(super) fn write_line(
        &self,
        out: &mut Vec<u8>,
        cells: &[Cells],
        row: usize,
    ) -> Result<(), Unstorable> {
        let escaped = |out: &mut Vec<u8>, bytes: &[u8]| {
            literal::write_escaped(out, bytes, |byte| match byte {
                b'\\' => Some(b'\\'),
                b'\t' => Some(b't'),
                b'\n' => Some(b'n'),
                _ => None,
            });
        };
        for (index, column) in self.table.schema.columns.iter().enumerate() {
            match (self.value(cells, index, row)?, &column.data_type) {
                (Value::Null, _) => out.extend_from_slice(b"\\N"),
                (Value::Text(text), _) => escaped(out, text.as_bytes()),
                (Value::Bytes(bytes), _) => escaped(out, bytes),
                (Value::UInt(bits), LogicalType::Bit { .. }) => escaped(out, &bits.to_be_bytes()),
                // As text, a single zero is the year 2000.
                (Value::UInt(0), LogicalType::Year) => out.extend_from_slice(b"0000"),
                (value, _) => value.write_text(out),
            }
            out.push(if index + 1 < cells.len() { b'\t' } else { b'\n' });
        }
        Ok(())
    }

    /// Statements that start with `verb` and between them find these rows by their key.
    pub(super) fn matching(&self, verb: &str, rows: &RecordBatch) -> Vec<Vec<u8>> {
        let schema = &self.table.schema;
        let (cells, key) = (Cells::of(rows, schema), schema.key_columns());
        let head = format!("{verb} FROM {} WHERE ", QUOTE.table(&self.table.id));
        let conditions = literal::matching(schema, &key, &cells, rows.num_rows());
        conditions.iter().map(|condition| [head.as_bytes(), condition].concat()).collect()
    }

    /// A statement that deletes up to `copies` rows that equal this one byte for byte.
    pub(super) fn delete_equal(&self, cells: &[Cells], row: usize, copies: u64) -> Vec<u8> {
        let mut sql = format!("DELETE FROM {} WHERE ", QUOTE.table(&self.table.id)).into_bytes();
        for (column, cells) in self.table.schema.columns.iter().zip(cells) {
            write_sameness(&mut sql, column, cells, row);
            sql.extend(b" AND ");
        }
        sql.extend(format!("TRUE LIMIT {copies}").bytes());
        sql
    }

    pub(super) fn write_tuple(
        &self,
        out: &mut Vec<u8>,
        cells: &[Cells],
        row: usize,
    ) -> Result<(), Unstorable> {
        for (index, column) in self.table.schema.columns.iter().enumerate() {
            out.push(if index == 0 { b'(' } else { b',' });
            match exact_json(column, &cells[index], row) {
                Some(expression) => out.extend_from_slice(expression.as_bytes()),
                None => literal::write_value(out, self.value(cells, index, row)?),
            }
        }
        out.push(b')');
        Ok(())
    }
}

/// A condition that a column holds just this row's value, whatever its collation takes for equal.
fn write_sameness(sql: &mut Vec<u8>, column: &Column, cells: &Cells, row: usize) {
    let (name, value) = (QUOTE.name(&column.name), cells.get(row));
    let (before, after) = match value {
        Value::Text(_) if column.data_type == LogicalType::Json => {
            (format!("CAST({name} AS BINARY) = CAST(CAST("), " AS JSON) AS BINARY)")
        }
        Value::Text(_) => (format!("CAST(CONVERT({name} USING utf8mb4) AS BINARY) = "), ""),
        Value::Bytes(_) => (format!("CAST({name} AS BINARY) = "), ""),
        _ => (format!("{name} <=> "), ""),
    };
    sql.extend(before.bytes());
    match exact_json(column, cells, row) {
        Some(expression) => sql.extend(expression.bytes()),
        None => literal::write_value(sql, value),
    }
    sql.extend(after.bytes());
}

fn exact_json(column: &Column, cells: &Cells, row: usize) -> Option<String> {
    match matches!(column.data_type, LogicalType::Json).then(|| cells.get(row))? {
        Value::Text(text) => json::exact_expression(text),
        _ => None,
    }
}

/// Text that is no member is read as a member's number, and number 0 is stored without a warning.
fn empty_label(column: &Column) -> Option<&'static str> {
    let LogicalType::Enum { members, .. } = &column.data_type else { return None };
    ["", "0", "00", "000", "0000", "00000"]
        .into_iter()
        .find(|text| members.iter().any(|member| member == text) == text.is_empty())
}
