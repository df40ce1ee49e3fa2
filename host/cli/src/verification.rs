//! What `verify` and `retry` print.

use std::fmt::{self, Display};

use indicatif::HumanCount;
use millrace_engine::Verdict;
use serde::Serialize;

use crate::logger::printable;

#[derive(Serialize)]
pub(crate) struct VerifyReport {
    missing: u64,
    extra: u64,
    differing: u64,
    rejected: u64,
    repaired: u64,
    /// The rows that are still wrong.
    pub(crate) remaining: u64,
    /// The tables that could not be compared.
    pub(crate) skipped: usize,
    tables: Vec<Verdict>,
    warnings: Vec<String>,
}

impl VerifyReport {
    pub(crate) fn new(tables: Vec<Verdict>, warnings: Vec<String>) -> Self {
        let sum = |count: fn(&Verdict) -> u64| tables.iter().map(count).sum();
        VerifyReport {
            missing: sum(|table| table.missing),
            extra: sum(|table| table.extra),
            differing: sum(|table| table.differing),
            rejected: sum(|table| table.rejected),
            repaired: sum(|table| table.repaired),
            remaining: sum(Verdict::remaining),
            skipped: tables.iter().filter(|table| table.skipped.is_some()).count(),
            tables,
            warnings,
        }
    }
}

impl Display for VerifyReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for table in &self.tables {
            write!(f, "{} in {}: ", printable(&table.table), table.sink)?;
            if let Some(reason) = &table.skipped {
                writeln!(f, "not compared, since {}", printable(reason))?;
                continue;
            }
            let counts = [
                (table.missing, "missing"),
                (table.extra, "extra"),
                (table.differing, "differing"),
                (table.rejected, "rejected"),
                (table.repaired, "repaired"),
                (table.in_flight, "changed since the job's position"),
                (table.kept, "kept after their source lost them"),
            ];
            let counts = counts
                .iter()
                .filter(|(count, _)| *count > 0)
                .map(|(count, what)| format!(", {} {what}", HumanCount(*count)));
            writeln!(f, "{} equal{}", HumanCount(table.equal), counts.collect::<String>())?;
            for difference in &table.differences {
                writeln!(f, "  {:9}  {}", difference.kind, printable(&difference.key))?;
                for own in &difference.columns {
                    let line = format!(
                        "{} is {} at the source, and {} here",
                        own.column, own.source, own.target
                    );
                    writeln!(f, "{:13}{}", "", printable(&line))?;
                }
            }
            match table.missing + table.extra + table.differing + table.rejected
                - table.differences.len() as u64
            {
                0 => {}
                more => writeln!(f, "  and {} more; `--limit` lists them", HumanCount(more))?,
            }
        }
        match (self.remaining, self.skipped, self.repaired) {
            _ if self.tables.is_empty() => writeln!(f, "There is no table to compare."),
            (0, 0, 0) => writeln!(f, "No row differs."),
            (0, 0, repaired) => writeln!(f, "Rows repaired: {}.", HumanCount(repaired)),
            (0, skipped, _) => writeln!(f, "Tables not compared: {skipped}."),
            (remaining, ..) => writeln!(f, "Rows that differ: {}.", HumanCount(remaining)),
        }
    }
}
