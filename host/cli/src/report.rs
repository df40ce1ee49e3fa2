//! What `plan` and `run` print on standard output, as text or as JSON.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::io::{ErrorKind, Write};
use std::time::Duration;

use anyhow::Result;
use indicatif::{HumanBytes, HumanCount};
use millrace_engine::{Metrics, Outcome};
use millrace_model::TableId;
use millrace_plan::{Pipeline, Plan, PlannedTarget};
use millrace_server::ComponentActivity;
use serde::Serialize;

use crate::activity;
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
    /// One for each source table that hides columns from a sink.
    hidden: Vec<HiddenColumns<'a>>,
    components: Vec<PlannedComponent<'a>>,
    warnings: &'a [String],
}

#[derive(Serialize)]
struct PlannedSource<'a> {
    table: String,
    estimated_rows: u64,
    components: Vec<&'a str>,
    /// The same for each sink's index and target.
    #[serde(skip)]
    by_target: BTreeMap<(usize, String), Vec<&'a str>>,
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
    /// What a run does to the table that is there, before it writes.
    preparations: &'a [String],
    #[serde(skip)]
    sink_index: usize,
}

#[derive(Serialize)]
struct PlannedColumn<'a> {
    name: &'a str,
    r#type: String,
    nullable: bool,
}

/// The columns that a rule drops or replaces.
#[derive(Serialize)]
struct HiddenColumns<'a> {
    table: String,
    sink: &'a str,
    columns: Vec<&'a str>,
}

#[derive(Serialize)]
struct PlannedComponent<'a> {
    name: &'a str,
    sha256: &'a str,
}

fn names(tables: &[TableId]) -> Vec<String> {
    tables.iter().map(ToString::to_string).collect()
}

impl<'a> PlanReport<'a> {
    pub(crate) fn new(pipeline: &'a Pipeline, plan: &'a Plan) -> Self {
        let mut sources = BTreeMap::new();
        for (sink, flow) in plan
            .sinks
            .iter()
            .enumerate()
            .flat_map(|(index, sink)| sink.flows.iter().map(move |flow| (index, flow)))
        {
            let (table, estimated_rows) = (flow.id().to_string(), flow.source.estimated_rows);
            let new = PlannedSource {
                table,
                estimated_rows,
                components: Vec::new(),
                by_target: BTreeMap::new(),
            };
            let source = sources.entry(flow.id()).or_insert(new);
            for branch in &flow.branches {
                let used = Vec::from_iter(
                    branch.components().map(|index| plan.components[index].name.as_str()),
                );
                for name in &used {
                    source.components.extend((!source.components.contains(name)).then_some(name));
                }
                source
                    .by_target
                    .extend(branch.targets().map(|id| ((sink, id.to_string()), used.clone())));
            }
        }
        let tables = plan.sinks.iter().enumerate().flat_map(|(sink_index, sink)| {
            sink.targets.iter().map(move |PlannedTarget { target, placement, preparations }| {
                let columns = target.table.schema.columns.iter().map(|column| PlannedColumn {
                    name: &column.name,
                    r#type: column.data_type.to_string(),
                    nullable: column.nullable,
                });
                PlannedTable {
                    table: target.table.id.to_string(),
                    sink: &sink.name,
                    location: &sink.location,
                    sources: names(&target.sources),
                    columns: columns.collect(),
                    key: target.table.schema.key_names(),
                    exists: placement.exists,
                    ddl: &placement.ddl,
                    preparations,
                    sink_index,
                }
            })
        });
        let components = plan
            .components
            .iter()
            .map(|used| PlannedComponent { name: &used.name, sha256: &used.sha256 });
        let hidden = plan.sinks.iter().flat_map(|sink| {
            sink.flows.iter().map(|flow| HiddenColumns {
                table: flow.id().to_string(),
                sink: &sink.name,
                columns: flow.hidden_columns().iter().map(|column| column.name.as_str()).collect(),
            })
        });
        PlanReport {
            hidden: hidden.filter(|table| !table.columns.is_empty()).collect(),
            name: pipeline.name.as_deref(),
            sources: sources.into_values().collect(),
            tables: tables.collect(),
            components: components.collect(),
            warnings: &plan.warnings,
        }
    }

    fn summarize(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MOST_NAMED: usize = 8;
        let some_of = |names: &[&str]| match names.len().saturating_sub(MOST_NAMED) {
            0 => printable(&names.join(", ")),
            more => format!("{} and {more} more", printable(&names[..MOST_NAMED].join(", "))),
        };
        let sources = Vec::from_iter(self.sources.iter().map(|source| source.table.as_str()));
        writeln!(f, "Source tables: {}. Target tables: {}.", sources.len(), self.tables.len())?;
        writeln!(f, "  {}", some_of(&sources))?;
        // Shards hide the same columns, and share a line.
        let mut groups = BTreeMap::<_, Vec<&str>>::new();
        for HiddenColumns { table, sink, columns } in &self.hidden {
            groups.entry((sink, columns)).or_default().push(table);
        }
        writeln!(f, "Hidden columns:{}", if groups.is_empty() { " none." } else { "" })?;
        for ((sink, columns), tables) in groups {
            let columns = printable(&columns.join(", "));
            writeln!(
                f,
                "  {columns} of {}, from the sink `{}`",
                some_of(&tables),
                printable(sink)
            )?;
        }
        writeln!(f)
    }
}

impl Display for PlanReport<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.summarize(f)?;
        let sources: std::collections::HashMap<_, _> =
            self.sources.iter().map(|source| (&source.table, source)).collect();
        for table in &self.tables {
            let state = match (table.preparations, table.exists) {
                ([], true) => "exists, and is written into".into(),
                ([], false) => "will be created".into(),
                (steps, _) => format!("a run first {}", printable(&steps.join(", then "))),
            };
            writeln!(f, "{} in {} ({state})", printable(&table.table), table.location)?;
            for source in table.sources.iter().filter_map(|name| sources.get(name)) {
                let through = source
                    .by_target
                    .get(&(table.sink_index, table.table.clone()))
                    .into_iter()
                    .flatten()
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
        let effect = match self.tables.iter().filter(|table| !table.preparations.is_empty()).count()
        {
            0 => "A run drops and empties nothing.".into(),
            count => format!("Tables that a run changes before it writes: {count}."),
        };
        writeln!(f, "{effect}")
    }
}

#[derive(Serialize)]
pub(crate) struct RunReport<'a> {
    name: Option<&'a str>,
    rows_read: u64,
    rows_written: u64,
    rows_rejected: u64,
    start_position: Option<String>,
    end_position: Option<String>,
    seconds: f64,
    sources: Vec<CopiedSource>,
    /// One for each target in each sink.
    tables: Vec<CopiedTable<'a>>,
    components: Vec<ComponentActivity>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct CopiedSource {
    table: String,
    rows_read: u64,
    rows_rejected: u64,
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
        metrics: &Metrics,
        outcome: Outcome,
        time: Duration,
    ) -> Self {
        let sources = metrics.read().into_iter().map(|read| CopiedSource {
            table: read.table.to_string(),
            rows_read: read.rows,
            rows_rejected: read.rejected,
            altered_values: read.altered_values,
        });
        let tables = metrics.written().into_iter().map(|(sink, written, sources)| CopiedTable {
            table: written.table.to_string(),
            sink: &pipeline.sinks[sink].name,
            sources: names(&sources),
            rows_written: written.rows,
            altered_values: written.altered_values,
        });
        let (sources, tables): (Vec<_>, Vec<_>) = (sources.collect(), tables.collect());
        RunReport {
            name: pipeline.name.as_deref(),
            rows_read: sources.iter().map(|source| source.rows_read).sum(),
            rows_written: tables.iter().map(|table| table.rows_written).sum(),
            rows_rejected: sources.iter().map(|source| source.rows_rejected).sum(),
            start_position: outcome.start.map(|position| position.to_string()),
            end_position: outcome.end.map(|position| position.to_string()),
            seconds: time.as_secs_f64(),
            sources,
            tables,
            components: activity::components(metrics),
            warnings: metrics.warnings(),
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
        for ComponentActivity { name, line, rows, seconds, peak_memory_bytes } in &self.components {
            let (name, memory) = (printable(name), HumanBytes(*peak_memory_bytes));
            let rows = HumanCount(*rows);
            writeln!(
                f,
                "{name} on line {line} took {rows} rows, {seconds:.2} s and at most {memory}."
            )?;
        }
        for source in self.sources.iter().filter(|source| source.altered_values > 0) {
            writeln!(
                f,
                "Values of {} changed by the job's options: {}.",
                printable(&source.table),
                HumanCount(source.altered_values)
            )?;
        }
        for source in self.sources.iter().filter(|source| source.rows_rejected > 0) {
            writeln!(
                f,
                "Rows of {} in the dead-letter file: {}.",
                printable(&source.table),
                HumanCount(source.rows_rejected)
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
