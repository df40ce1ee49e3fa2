//! What `verify` and `retry` print.

use std::fmt::{self, Display};
use std::process::ExitCode;

use indicatif::HumanCount;
use millrace_engine::Verdict;
use serde::Serialize;

use crate::commands::{DIFFERS, FAILED};
use crate::logger::printable;

#[derive(Serialize)]
pub(crate) struct VerifyReport {
    equal: u64,
    missing: u64,
    extra: u64,
    differing: u64,
    rejected: u64,
    repaired: u64,
    in_flight: u64,
    kept: u64,
    others: u64,
    /// The rows that are still wrong.
    remaining: u64,
    /// The tables that could not be compared.
    skipped: usize,
    /// All that in a sentence or two.
    summary: String,
    tables: Vec<Verdict>,
    warnings: Vec<String>,
}

impl VerifyReport {
    pub(crate) fn new(tables: Vec<Verdict>, warnings: Vec<String>) -> Self {
        let sum = |count: fn(&Verdict) -> u64| tables.iter().map(count).sum();
        let report = VerifyReport {
            summary: String::new(),
            equal: sum(|table| table.equal),
            in_flight: sum(|table| table.in_flight),
            kept: sum(|table| table.kept),
            others: sum(|table| table.others),
            missing: sum(|table| table.missing),
            extra: sum(|table| table.extra),
            differing: sum(|table| table.differing),
            rejected: sum(|table| table.rejected),
            repaired: sum(|table| table.repaired),
            remaining: sum(Verdict::remaining),
            skipped: tables.iter().filter(|table| table.skipped.is_some()).count(),
            tables,
            warnings,
        };
        VerifyReport { summary: report.summarize(), ..report }
    }

    pub(crate) fn exit_status(&self, is_strict: bool) -> ExitCode {
        let is_incomplete = self.skipped > 0 || self.in_flight + self.kept > 0;
        match (self.remaining, self.skipped) {
            _ if is_strict && is_incomplete => DIFFERS.into(),
            (0, 0) => ExitCode::SUCCESS,
            (0, _) => FAILED.into(),
            _ => DIFFERS.into(),
        }
    }

    /// What was compared, and then what was not.
    fn summarize(&self) -> String {
        if self.tables.is_empty() {
            return "There is no table to compare.".into();
        }
        let compared = self.equal + self.missing + self.extra + self.differing + self.rejected;
        let repaired = listed(&[(self.repaired, "repaired")]);
        let omitted = listed(&[
            (self.in_flight, "changed since the job's position"),
            (self.kept, "kept"),
            (self.others, "of other jobs"),
            (self.skipped as u64, if self.skipped == 1 { "whole table" } else { "whole tables" }),
        ]);
        let omitted = omitted.strip_prefix(", ");
        let verdict = match (self.remaining, omitted) {
            (_, Some(omitted)) => format!(" Not compared: {omitted}."),
            (0, None) if self.repaired == 0 => " No row differs.".into(),
            _ => String::new(),
        };
        format!(
            "Rows compared: {}, of which {} equal{repaired}{}.{verdict}",
            HumanCount(compared),
            HumanCount(self.equal),
            listed(&[(self.remaining, "wrong")])
        )
    }
}

/// Each count that is not zero, after a comma.
fn listed(counts: &[(u64, &str)]) -> String {
    let present = counts.iter().filter(|(count, _)| *count > 0);
    present.map(|(count, what)| format!(", {} {what}", HumanCount(*count))).collect()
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
                (table.kept, "kept although the source lacks them"),
                (table.others, "of other jobs"),
            ];
            writeln!(f, "{} equal{}", HumanCount(table.equal), listed(&counts))?;
            for difference in &table.differences {
                writeln!(f, "  {:9}  {}", difference.kind, printable(&difference.key))?;
                for column in &difference.columns {
                    let line = format!(
                        "{} is {} at the source, and {} here",
                        column.column, column.source, column.target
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
        writeln!(f, "{}", self.summary)
    }
}
