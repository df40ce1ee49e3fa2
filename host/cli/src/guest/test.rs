//! `millrace guest test`.

use std::fmt::{self, Display};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use clap::Args;
use millrace_author::{Project, Sample, Trial};
use millrace_model::{Diagnostic, Limits, TableId, nearest};
use millrace_plan::ExpandedConfig;
use serde::Serialize;

use super::watch::Watcher;
use crate::commands::{DIFFERS, Invocation};
use crate::grid::{self, Heading, Row};
use crate::logger::printable;
use crate::{connectors, report};

const SHOWN_ROWS: usize = 50;

#[derive(Clone, Args)]
pub(crate) struct Options {
    /// A component, a .py, .js or .ts script, or a project's folder, whose guest.json has defaults for the options
    #[arg(default_value = ".")]
    path: PathBuf,
    /// Test again whenever a file is saved, until Ctrl-C
    #[arg(long)]
    watch: bool,
    /// A .csv, .tsv, .jsonl or .parquet file
    #[arg(long, value_name = "FILE")]
    sample: Option<PathBuf>,
    /// Take the rows of --table from this pipeline's source instead
    #[arg(long, value_name = "PIPELINE", requires = "table", conflicts_with_all = ["sample", "types", "key"])]
    source: Option<PathBuf>,
    /// The table that the component is told of [default: test.sample]
    #[arg(long, value_name = "DB.TABLE")]
    table: Option<String>,
    /// How many rows to take from the source [default: 20]
    #[arg(long, requires = "source", value_parser = clap::value_parser!(u16).range(1..))]
    rows: Option<u16>,
    /// A file with the rows that it must give
    #[arg(long, value_name = "FILE")]
    expected: Option<PathBuf>,
    /// That of the sample and the expected rows, unless they have a byte order mark [default: utf-8]
    #[arg(long, value_name = "NAME")]
    encoding: Option<String>,
    /// The component's config
    #[arg(long, value_name = "JSON")]
    config: Option<String>,
    /// A column's type in MySQL's words, in place of the one that its values suggest
    #[arg(long = "type", value_name = "COLUMN=TYPE", value_parser = pair)]
    types: Vec<(String, String)>,
    /// The sample's key
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',')]
    key: Vec<String>,
    /// A file that the component may read
    #[arg(long = "file", value_name = "NAME=PATH", value_parser = pair)]
    files: Vec<(String, String)>,
    /// One of a rule's `limits`, such as memory=1GB
    #[arg(long = "limit", value_name = "KEY=VALUE", value_parser = pair)]
    limits: Vec<(String, String)>,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("it has no `=`")
}

#[derive(Serialize)]
struct TestReport {
    input_columns: Vec<Heading>,
    output_columns: Vec<Heading>,
    rows: Vec<TestedRow>,
    /// The file that the output was compared with.
    expected: Option<PathBuf>,
    problems: Vec<String>,
}

#[derive(Serialize)]
struct TestedRow {
    input: Row,
    output: Vec<Row>,
    rejected: Option<String>,
}

pub(super) async fn execute(
    options: &Options,
    invocation: &mut Invocation<'_>,
) -> Result<ExitCode> {
    if !options.watch {
        return test(options.clone(), invocation).await;
    }
    anyhow::ensure!(options.path.exists(), "there is no {}", options.path.display());
    let named =
        [&options.sample, &options.expected, &options.source].into_iter().flatten().cloned();
    let files = options.files.iter().map(|(_, path)| path.into());
    let mut watcher = Watcher::new(&options.path, named.chain(files).collect());
    loop {
        let started = Instant::now();
        if let Err(error) = test(options.clone(), invocation).await {
            invocation.fail(&error);
        }
        tracing::info!("that took {:.1} s; waiting for an edit", started.elapsed().as_secs_f64());
        watcher.await_edit().await;
    }
}

async fn test(mut options: Options, invocation: &mut Invocation<'_>) -> Result<ExitCode> {
    if options.path.is_dir() {
        let project = Project::open(&options.path)?;
        if options.watch && project.script().is_none() {
            project.build()?;
        }
        options.take_defaults(project);
    }
    let config = serde_json::from_str(options.config.as_deref().unwrap_or("{}"))
        .map_err(|error| Diagnostic::new(format!("`--config` is not JSON: {error}")))?;
    let (config, sample) = (ExpandedConfig::new(&config)?, options.sample(invocation).await?);
    let files =
        Vec::from_iter(options.files.iter().map(|(name, path)| (name.clone(), path.into())));
    let (component, settings) = super::load(
        &options.path.file_name().unwrap_or_default().to_string_lossy(),
        &options.path,
        config.json,
        config.variables,
        &files,
        options.limits()?,
    )?;
    let trial = Trial::run(&component, settings, &sample)?;
    let encoding = millrace_author::encoding(options.encoding.as_deref())?;
    let differences = options
        .expected
        .as_ref()
        .map(|path| millrace_author::compare(&trial, path, encoding))
        .transpose()?;

    let Trial { columns, outcomes, problems } = trial;
    let rows = sample.texts().into_iter().zip(outcomes).map(|(input, outcome)| TestedRow {
        input: grid::row(input, &sample.table.schema.columns),
        rejected: outcome.as_ref().err().cloned(),
        output: outcome.into_iter().flatten().map(|row| grid::row(row, &columns)).collect(),
    });
    let report = TestReport {
        input_columns: grid::headings(&sample.table.schema.columns),
        output_columns: grid::headings(&columns),
        rows: rows.collect(),
        expected: options.expected,
        problems: [problems, differences.unwrap_or_default()].concat(),
    };
    report::print(&report, invocation.arguments.json)?;
    Ok(if report.problems.is_empty() { ExitCode::SUCCESS } else { DIFFERS.into() })
}

impl Options {
    fn take_defaults(&mut self, project: Project) {
        self.path = project.script().unwrap_or_else(|| project.component());
        let Project { folder, config, sample, expected, encoding, types, files, .. } = project;
        self.config = self.config.take().or(config.map(|json| json.to_string()));
        self.files.splice(
            ..0,
            files.into_iter().map(|(name, path)| (name, folder.join(path).display().to_string())),
        );
        // The project's types and expected rows are those of its own sample.
        if self.sample.is_none() && self.source.is_none() {
            self.sample = sample.map(|path| folder.join(path));
            self.expected = self.expected.take().or(expected.map(|path| folder.join(path)));
            self.encoding = self.encoding.take().or(encoding);
            self.types.splice(..0, types);
        }
    }

    async fn sample(&self, invocation: &mut Invocation<'_>) -> Result<Sample> {
        let name = self.table.as_deref().unwrap_or("test.sample");
        let (database, table) = name.split_once('.').ok_or_else(|| {
            Diagnostic::new(format!("`{name}` is not of the form `database.table`"))
        })?;
        let id = TableId::new(database, table);
        let sample = if let Some(file) = &self.source {
            let pipeline = invocation.pipeline(file)?;
            let job = connectors::job_facts(
                &pipeline,
                Default::default(),
                std::env::temp_dir(),
                invocation.arguments.json,
            );
            let mut source = connectors::source(&pipeline.source, &job).await?;
            let tables = source.list_tables().await?;
            if !tables.contains(&id) {
                let nearest = nearest(name, tables.iter().map(ToString::to_string), 3).join(", ");
                return Err(Diagnostic::new(format!("the source has no table {id}"))
                    .help(format!("the nearest are {nearest}"))
                    .into());
            }
            let (table, rows) =
                millrace_engine::sample(source.as_mut(), &id, self.rows.unwrap_or(20).into())
                    .await?;
            Sample { table, rows }
        } else {
            let path = self.sample.as_ref().ok_or_else(|| {
                Diagnostic::new("there are no rows to test with")
                    .help("give `--sample FILE`, or `--source PIPELINE --table DB.TABLE`")
            })?;
            let types = self.types.iter().map(|(name, text)| {
                let refusal = || {
                    Diagnostic::new(format!("`{text}` is no type"))
                        .help("write one as in MySQL, such as BIGINT, DECIMAL(10,2) or VARCHAR(50)")
                };
                Ok((name.clone(), millrace_mysql::parse_type(text).ok_or_else(refusal)?))
            });
            let encoding = millrace_author::encoding(self.encoding.as_deref())?;
            Sample::read(path, encoding, id, &types.collect::<Result<Vec<_>>>()?, &self.key)?
        };
        anyhow::ensure!(sample.rows.num_rows() > 0, "the sample has no rows");
        Ok(sample)
    }

    fn limits(&self) -> Result<Limits, Diagnostic> {
        let options =
            millrace_model::Options::of_pairs("`--limit`", PathBuf::new(), self.limits.clone());
        Limits::read(&options).map_err(|error| Diagnostic { location: None, ..error })
    }
}

impl Display for TestReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = self.rows.iter().take(SHOWN_ROWS);
        let lines = Vec::from_iter(
            shown.flat_map(|row| (0..row.output.len().max(1)).map(move |index| (row, index))),
        );
        let inputs = grid::lines(
            &self.input_columns,
            lines.iter().map(|(row, index)| (*index == 0).then_some(&row.input)),
        );
        let mut outputs = grid::lines(
            &self.output_columns,
            lines.iter().map(|(row, index)| row.output.get(*index)),
        );
        for (text, (row, _)) in
            outputs[2..].iter_mut().zip(&lines).filter(|(_, (row, _))| row.output.is_empty())
        {
            *text = row
                .rejected
                .as_ref()
                .map_or("(no row)".into(), |why| format!("rejected: {}", printable(why)));
        }
        grid::write(
            f,
            inputs.iter().zip(outputs).map(|(input, output)| format!("{input}  |  {output}")),
        )?;
        if self.rows.len() > SHOWN_ROWS {
            writeln!(f, "  ... `--json` shows all")?;
        }
        let made: usize = self.rows.iter().map(|row| row.output.len()).sum();
        let rejected = self.rows.iter().filter(|row| row.rejected.is_some()).count();
        writeln!(f, "\n{} rows in, {made} out, {rejected} rejected", self.rows.len())?;
        self.problems
            .iter()
            .try_for_each(|problem| writeln!(f, "FAILED: {}", printable(problem)))?;
        match (&self.expected, self.problems.is_empty()) {
            (_, false) => Ok(()),
            (Some(file), _) => writeln!(
                f,
                "Passed: deterministic, independent of batches, and equal to {}",
                file.display()
            ),
            (None, _) => writeln!(f, "Passed: deterministic, and independent of batches"),
        }
    }
}
