//! `catalog`: what the source and the sinks hold, and how to read files. Also what `compact` prints.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use anyhow::{Context, Result};
use millrace_engine::{FolderReport, Job};
use millrace_model::{Browse, Compaction, Diagnostic, Outline, TableId, Views, nearest};
use millrace_plan::Pipeline;
use serde::Serialize;

use crate::connectors;
use crate::logger::printable;

const SOURCE: &str = "source";

#[derive(Serialize)]
pub(crate) struct CatalogReport {
    ends: Vec<End>,
    /// Of the job's tables in files.
    views: Vec<FolderReport<Views>>,
    /// The text is a script for this one.
    #[serde(skip)]
    engine: Option<Engine>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Engine {
    Duckdb,
    Spark,
}

#[derive(Serialize)]
pub(crate) struct CompactReport {
    pub(crate) tables: Vec<FolderReport<Compaction>>,
}

#[derive(Default, Serialize)]
struct End {
    name: String,
    location: String,
    /// Each with its tables. Empty when one table is asked for.
    databases: BTreeMap<String, Vec<String>>,
    table: Option<Outline>,
}

/// `name` is a database, or `database.table`. The job is planned only for views, which need its tables' keys.
pub(crate) async fn browse(
    pipeline: &Pipeline,
    (only, name): (Option<&str>, Option<&str>),
    engine: Option<Engine>,
    planning: impl Future<Output = Result<Job>>,
) -> Result<CatalogReport> {
    let mut has_files = false;
    let (is_wanted, mut ends) = (|end: &str| only.is_none_or(|only| only == end), Vec::new());
    let job = connectors::job_facts(pipeline, Default::default(), std::env::temp_dir(), true);
    if is_wanted(SOURCE) {
        let mut source = connectors::source(&pipeline.source, &job).await?;
        ends.push(look(SOURCE, source.location(), source.as_mut(), name).await?);
    }
    for rule in pipeline.sinks.iter().filter(|rule| is_wanted(&rule.name)) {
        let mut sink = connectors::sink(&rule.options, &job).await?;
        let location = sink.location();
        has_files |= sink.folders().is_some();
        ends.push(match sink.catalog() {
            Some(catalog) => look(&rule.name, location, catalog, name).await?,
            None => (End { name: rule.name.clone(), location, ..End::default() }, Vec::new()),
        });
    }
    if ends.is_empty() {
        let names: Vec<_> =
            pipeline.sinks.iter().map(|sink| format!(", `{}`", sink.name)).collect();
        let error =
            Diagnostic::new(format!("the pipeline has no end `{}`", only.unwrap_or_default()));
        return Err(error.help(format!("it has `{SOURCE}`{}", names.concat())).into());
    }
    if let Some(name) =
        name.filter(|_| ends.iter().all(|(end, _)| end.databases.is_empty() && end.table.is_none()))
    {
        let nearest =
            nearest(name, ends.iter().flat_map(|(_, names)| names.iter().cloned()), 5).join(", ");
        let help = if nearest.is_empty() {
            "there are none at all".into()
        } else {
            format!("the nearest are {nearest}")
        };
        return Err(Diagnostic::new(format!("there is no database or table `{name}`"))
            .help(help)
            .into());
    }
    if engine.is_some() && !has_files {
        return Err(Diagnostic::new("there is no sink of files")
            .help("other sinks hold each table's present rows, and need no view")
            .into());
    }
    let mut views = match has_files.then_some(planning) {
        Some(planning) => match planning.await {
            Err(error) if engine.is_none() => {
                tracing::warn!("no views are shown, since the job cannot be planned: {error:#}");
                Vec::new()
            }
            job => job?.views(),
        },
        None => Vec::new(),
    };
    let is_named = |table: &str| {
        name.is_none_or(|name| {
            table.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        })
    };
    views.retain(|view| is_wanted(&view.sink) && is_named(&view.table));
    Ok(CatalogReport { ends: ends.into_iter().map(|(end, _)| end).collect(), views, engine })
}

/// Also gives every name that the end has.
async fn look(
    end: &str,
    location: String,
    catalog: &mut dyn Browse,
    name: Option<&str>,
) -> Result<(End, Vec<String>)> {
    let mut databases =
        catalog.list().await.with_context(|| format!("cannot list the tables in {location}"))?;
    databases.values_mut().for_each(|tables| tables.sort());
    let tables = databases.iter().flat_map(|(database, tables)| {
        tables.iter().map(move |table| TableId::new(database, table))
    });
    let tables: Vec<_> = tables.collect();
    let names = databases.keys().cloned().chain(tables.iter().map(ToString::to_string)).collect();
    databases.retain(|database, _| name.is_none_or(|name| name == database));
    // A name may have dots of its own.
    let listed = tables.into_iter().find(|id| Some(id.to_string().as_str()) == name);
    let table = match listed
        .or_else(|| name?.split_once('.').map(|(database, table)| TableId::new(database, table)))
    {
        Some(id) => catalog.outline(&id).await?,
        None => None,
    };
    Ok((End { name: end.into(), location, databases, table }, names))
}

impl Display for CatalogReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for end in self.ends.iter().filter(|_| self.engine.is_none()) {
            writeln!(f, "{}: {}", end.name, end.location)?;
            for (database, tables) in &end.databases {
                writeln!(f, "  {}", printable(database))?;
                tables.iter().try_for_each(|table| writeln!(f, "    {}", printable(table)))?;
            }
            match &end.table {
                Some(table) => {
                    for column in &table.columns {
                        let required = if column.nullable { "" } else { " NOT NULL" };
                        writeln!(
                            f,
                            "  {} {}{required}",
                            printable(&column.name),
                            printable(&column.r#type)
                        )?;
                    }
                    if !table.key.is_empty() {
                        writeln!(f, "  key ({})", printable(&table.key.join(", ")))?;
                    }
                }
                None if end.databases.is_empty() => writeln!(f, "  (nothing)")?,
                None => {}
            }
        }
        for (engine, title) in [(Engine::Duckdb, "DuckDB"), (Engine::Spark, "Spark")] {
            for FolderReport { sink, table, detail } in
                self.views.iter().filter(|_| self.engine.is_none_or(|only| only == engine))
            {
                let script = if engine == Engine::Duckdb { &detail.duckdb } else { &detail.spark };
                writeln!(
                    f,
                    "\n-- {} in {}, for {title}\n{script}",
                    printable(table),
                    printable(sink)
                )?;
            }
        }
        Ok(())
    }
}

impl Display for CompactReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for FolderReport {
            sink,
            table,
            detail: Compaction { files_before, files_after, skipped },
        } in &self.tables
        {
            let outcome = match skipped {
                Some(reason) => format!("left as it is, since {reason}"),
                None => format!("files before {files_before}, after {files_after}"),
            };
            writeln!(f, "{} in {}: {outcome}", printable(table), printable(sink))?;
        }
        Ok(())
    }
}
