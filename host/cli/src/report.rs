//! What `plan` and `run` print on standard output, as text or as JSON.

use std::fmt::{self, Display};
use std::io::{ErrorKind, Write};
use std::time::Duration;

use anyhow::Result;
use indicatif::HumanCount;
use millrace_engine::{Outcome, Progress};
use millrace_plan::{Pipeline, Plan, Target};
use serde::Serialize;

use crate::logger::printable;

pub(crate) fn print(report: &(impl Serialize + Display), json: bool) -> Result<()> {
    let text = if json { serde_json::to_string_pretty(report)? + "\n" } else { report.to_string() };
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

#[derive(Serialize)]
pub(crate) struct PlanReport<'a> {
    name: Option<&'a str>,
    sources: Vec<PlannedSource<'a>>,
    /// One for each target in each sink.
    tables: Vec<PlannedTable<'a>>,
    components: Vec<PlannedComponent<'a>>,
    warnings: &'a [String],
}

#[derive(Serialize)]
struct PlannedSource<'a> {
    table: String,
    estimated_rows: u64,
    components: Vec<&'a str>,
}

#[derive(Serialize)]
struct PlannedTable<'a> {
    table: String,
    sink: &'a str,
    location: &'a str,
    sources: Vec<String>,
    columns: Vec<PlannedColumn<'a>>,
    key: Vec<String>,
    exists: bool,
    ddl: &'a [String],
}

#[derive(Serialize)]
struct PlannedColumn<'a> {
    name: &'a str,
    r#type: String,
    nullable: bool,
}

#[derive(Serialize)]
struct PlannedComponent<'a> {
    name: &'a str,
    sha256: &'a str,
}

fn source_names(target: &Target) -> Vec<String> {
    target.sources.iter().map(ToString::to_string).collect()
}

impl<'a> PlanReport<'a> {
    pub(crate) fn new(pipeline: &'a Pipeline, plan: &'a Plan) -> Self {
        let sources = plan.flows.iter().map(|flow| PlannedSource {
            table: flow.source.table.id.to_string(),
            estimated_rows: flow.source.estimated_rows,
            components: flow
                .components()
                .map(|index| plan.components[index].name.as_str())
                .collect(),
        });
        let tables = plan.sinks.iter().flat_map(|sink| {
            plan.targets.iter().zip(&sink.placements).map(|(target, placement)| {
                let columns = target.table.schema.columns.iter().map(|column| PlannedColumn {
                    name: &column.name,
                    r#type: column.data_type.to_string(),
                    nullable: column.nullable,
                });
                PlannedTable {
                    table: target.table.id.to_string(),
                    sink: &sink.name,
                    location: &sink.location,
                    sources: source_names(target),
                    columns: columns.collect(),
                    key: target.table.schema.key_names(),
                    exists: placement.exists,
                    ddl: &placement.ddl,
                }
            })
        });
        let components = plan
            .components
            .iter()
            .map(|used| PlannedComponent { name: &used.name, sha256: &used.sha256 });
        PlanReport {
            name: pipeline.name.as_deref(),
            sources: sources.collect(),
            tables: tables.collect(),
            components: components.collect(),
            warnings: &plan.warnings,
        }
    }
}

impl Display for PlanReport<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sources: std::collections::HashMap<_, _> =
            self.sources.iter().map(|source| (&source.table, source)).collect();
        for table in &self.tables {
            let state =
                if table.exists { "exists, and is written into" } else { "will be created" };
            writeln!(f, "{} in {} ({state})", printable(&table.table), table.location)?;
            for source in table.sources.iter().filter_map(|name| sources.get(name)) {
                let through = source
                    .components
                    .iter()
                    .map(|name| format!(", through {name}"))
                    .collect::<String>();
                writeln!(
                    f,
                    "  from {} (about {} rows){through}",
                    printable(&source.table),
                    HumanCount(source.estimated_rows)
                )?;
            }
            table
                .ddl
                .iter()
                .flat_map(|ddl| ddl.lines())
                .try_for_each(|line| writeln!(f, "    {}", printable(line)))?;
            writeln!(f)?;
        }
        let (sources, targets) = (self.sources.len(), self.tables.len());
        writeln!(
            f,
            "Source tables: {sources}. Target tables: {targets}. A run drops and empties nothing."
        )
    }
}

#[derive(Serialize)]
pub(crate) struct RunReport<'a> {
    name: Option<&'a str>,
    rows_read: u64,
    rows_written: u64,
    start_position: Option<String>,
    end_position: Option<String>,
    seconds: f64,
    sources: Vec<CopiedSource>,
    /// One for each target in each sink.
    tables: Vec<CopiedTable<'a>>,
    warnings: &'a [String],
}

#[derive(Serialize)]
struct CopiedSource {
    table: String,
    rows_read: u64,
    altered_values: u64,
}

#[derive(Serialize)]
struct CopiedTable<'a> {
    table: String,
    sink: &'a str,
    sources: Vec<String>,
    rows_written: u64,
    altered_values: u64,
}

impl<'a> RunReport<'a> {
    pub(crate) fn new(
        pipeline: &'a Pipeline,
        plan: &'a Plan,
        progress: &Progress,
        outcome: Outcome,
        time: Duration,
    ) -> Self {
        let sources = plan.flows.iter().enumerate().map(|(index, flow)| CopiedSource {
            table: flow.source.table.id.to_string(),
            rows_read: progress.rows_read(index),
            altered_values: progress.replaced_values(index),
        });
        let tables = plan.sinks.iter().enumerate().flat_map(|(sink, planned)| {
            plan.targets.iter().enumerate().map(move |(index, target)| CopiedTable {
                table: target.table.id.to_string(),
                sink: &planned.name,
                sources: source_names(target),
                rows_written: progress.rows_written(sink, index),
                altered_values: progress.altered_values(sink, index),
            })
        });
        RunReport {
            name: pipeline.name.as_deref(),
            rows_read: progress.total_read(),
            rows_written: progress.total_written(),
            start_position: outcome.start.map(|position| position.to_string()),
            end_position: outcome.end.map(|position| position.to_string()),
            seconds: time.as_secs_f64(),
            sources: sources.collect(),
            tables: tables.collect(),
            warnings: &plan.warnings,
        }
    }
}

impl Display for RunReport<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let table_width =
            self.tables.iter().map(|table| table.table.chars().count()).fold(5, usize::max);
        let sink_width =
            self.tables.iter().map(|table| table.sink.chars().count()).fold(4, usize::max);
        writeln!(f, "{:table_width$}  {:sink_width$}  {:>13}", "table", "sink", "rows")?;
        for table in &self.tables {
            let rows = HumanCount(table.rows_written).to_string();
            write!(
                f,
                "{:table_width$}  {:sink_width$}  {rows:>13}",
                printable(&table.table),
                table.sink
            )?;
            match table.altered_values {
                0 => writeln!(f)?,
                altered => writeln!(
                    f,
                    "  (values changed by the sink's options: {})",
                    HumanCount(altered)
                )?,
            }
        }
        for source in self.sources.iter().filter(|source| source.altered_values > 0) {
            writeln!(
                f,
                "Values of {} with characters replaced: {}.",
                printable(&source.table),
                HumanCount(source.altered_values)
            )?;
        }
        let (read, written) = (HumanCount(self.rows_read), HumanCount(self.rows_written));
        let rate = HumanCount((self.rows_read as f64 / self.seconds) as u64);
        let position = self
            .end_position
            .as_ref()
            .map(|position| format!(", as of {position}"))
            .unwrap_or_default();
        writeln!(
            f,
            "Read {read} rows and wrote {written} in {:.1} s ({rate} rows/s){position}.",
            self.seconds
        )
    }
}
