//! What `preview` prints.

use std::fmt::{self, Display};

use millrace_engine::Preview;
use serde::Serialize;

use crate::grid::{self, Heading, Row};
use crate::logger::printable;

#[derive(Serialize)]
pub(crate) struct PreviewReport {
    tables: Vec<PreviewedTable>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct PreviewedTable {
    table: String,
    sink: String,
    columns: Vec<Heading>,
    rows: Vec<Row>,
}

impl PreviewReport {
    pub(crate) fn new(previews: Vec<Preview>, warnings: Vec<String>) -> Self {
        let tables =
            previews.into_iter().map(|Preview { sink, table, columns, rows }| PreviewedTable {
                table: table.to_string(),
                sink,
                columns: grid::headings(&columns),
                rows: rows.into_iter().map(|row| grid::row(row, &columns)).collect(),
            });
        PreviewReport { tables: tables.collect(), warnings }
    }
}

impl Display for PreviewReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for PreviewedTable { table, sink, columns, rows } in &self.tables {
            writeln!(f, "{} in {}", printable(table), printable(sink))?;
            grid::write(f, grid::lines(columns, rows.iter().map(Some)))?;
            writeln!(
                f,
                "{}",
                if rows.is_empty() {
                    "  (none of the sources' first rows goes here)\n"
                } else {
                    ""
                }
            )?;
        }
        Ok(())
    }
}
