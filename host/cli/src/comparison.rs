//! What `preview --against` prints.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use millrace_engine::{Comparison, DifferingRow};
use millrace_model::{Column, TableId};
use serde::Serialize;

use crate::grid::{self, Heading, Row};
use crate::logger::printable;

#[derive(Serialize)]
pub(crate) struct ComparisonReport {
    /// Only those that differ.
    tables: Vec<ComparedTable>,
}

#[derive(Serialize)]
struct ComparedTable {
    table: String,
    sink: String,
    /// `added`, `removed` or `changed`.
    change: &'static str,
    changed_columns: Vec<ChangedColumn>,
    old_key: Vec<String>,
    new_key: Vec<String>,
    /// These two count source rows.
    compared_rows: usize,
    differing_rows: usize,
    /// Those of either version, which each row has.
    columns: Vec<Heading>,
    rows: Vec<ComparedRow>,
}

/// A version that lacks the column has no type for it.
#[derive(Serialize)]
struct ChangedColumn {
    name: String,
    old_type: Option<String>,
    new_type: Option<String>,
}

#[derive(Serialize)]
struct ComparedRow {
    source: String,
    key: String,
    old: Given,
    new: Given,
}

/// What one source row gives in one version.
#[derive(Serialize)]
struct Given {
    rows: Vec<Row>,
    rejected: Option<String>,
}

impl ComparisonReport {
    pub(crate) fn new(comparisons: BTreeMap<(String, TableId), Comparison>) -> Self {
        let tables = comparisons
            .into_iter()
            .map(|((sink, id), comparison)| ComparedTable::new(sink, &id, comparison));
        ComparisonReport { tables: tables.collect() }
    }
}

fn position(columns: &[Column], name: &str) -> Option<usize> {
    columns.iter().position(|column| column.is_named(name))
}

impl ComparedTable {
    fn new(sink: String, id: &TableId, comparison: Comparison) -> Self {
        let Comparison { columns: [old, new], keys: [old_key, new_key], examples, .. } = comparison;
        let dropped = old.iter().filter(|column| position(&new, &column.name).is_none());
        let columns = Vec::from_iter(new.iter().chain(dropped).cloned());
        let changed_columns = columns.iter().map(|Column { name, .. }| {
            let [old_type, new_type] = [&old, &new].map(|version| {
                let Column { data_type, nullable, .. } = &version[position(version, name)?];
                Some(format!("{data_type}{}", if *nullable { "" } else { " NOT NULL" }))
            });
            ChangedColumn { name: name.clone(), old_type, new_type }
        });
        let given = |outcome: Result<Vec<_>, String>, version: &[Column]| {
            let widened = |cells| {
                let row = grid::row(cells, version);
                columns.iter().map(|column| row[position(version, &column.name)?].clone()).collect()
            };
            let rejected = outcome.as_ref().err().cloned();
            Given { rows: outcome.into_iter().flatten().map(widened).collect(), rejected }
        };
        let rows =
            examples.into_iter().map(|DifferingRow { source, key, outcomes: [before, after] }| {
                ComparedRow {
                    source: source.to_string(),
                    key,
                    old: given(before, &old),
                    new: given(after, &new),
                }
            });
        ComparedTable {
            table: id.to_string(),
            sink,
            change: match (old.is_empty(), new.is_empty()) {
                (true, _) => "added",
                (_, true) => "removed",
                _ => "changed",
            },
            changed_columns: changed_columns
                .filter(|column| column.old_type != column.new_type)
                .collect(),
            old_key,
            new_key,
            compared_rows: comparison.compared_rows,
            differing_rows: comparison.differing_rows,
            rows: rows.collect(),
            columns: grid::headings(&columns),
        }
    }

    fn write_changes(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for ChangedColumn { name, old_type, new_type } in &self.changed_columns {
            let change = match (old_type, new_type) {
                (Some(old), Some(new)) => format!("changes from {old} to {new}"),
                (None, Some(new)) => format!("is added, as {new}"),
                (_, None) => "is removed".into(),
            };
            writeln!(f, "  The column `{}` {change}.", printable(name))?;
        }
        if self.old_key != self.new_key {
            let [old, new] = [&self.old_key, &self.new_key].map(|key| printable(&key.join(", ")));
            writeln!(f, "  The key changes from ({old}) to ({new}).")?;
        }
        Ok(())
    }

    fn write_rows(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "  {} of {} source rows give something else.",
            self.differing_rows, self.compared_rows
        )?;
        // Each line's sign, and its row or why there is none.
        let mut lines = Vec::new();
        for (sign, given) in self.rows.iter().flat_map(|row| [('-', &row.old), ('+', &row.new)]) {
            lines.extend(given.rows.iter().map(|row| (sign, Ok(row))));
            lines.extend(given.rejected.iter().map(|why| (sign, Err(why))));
        }
        if lines.is_empty() {
            return Ok(());
        }
        let texts = grid::lines(&self.columns, lines.iter().map(|(_, row)| row.ok()));
        let (headings, rows) = texts.split_at(texts.len() - lines.len());
        let rows = lines.iter().zip(rows).map(|((sign, row), text)| match row {
            Ok(_) => format!("{sign} {text}"),
            Err(why) => format!("{sign} {}", printable(why)),
        });
        grid::write(f, headings.iter().map(|text| format!("  {text}")).chain(rows))
    }
}

impl Display for ComparisonReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for table in &self.tables {
            writeln!(
                f,
                "{} in {} is {}",
                printable(&table.table),
                printable(&table.sink),
                table.change
            )?;
            if table.change == "changed" {
                table.write_changes(f)?;
            }
            table.write_rows(f)?;
            writeln!(f)?;
        }
        match self.tables.len() {
            0 => writeln!(f, "No column differs, and none of the first rows of any table."),
            count => writeln!(f, "Target tables that differ: {count}."),
        }
    }
}
