//! The connectors that this binary has. A new one joins with one line in a list.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use millrace_engine::{connector_pause, with_checkpoints_in};
use millrace_files::FileType;
use millrace_model::{
    Capabilities, Connector, Diagnostic, JobFacts, OptionKind, Options, Setting, Sink, Source,
    Spec, Worker,
};
use millrace_plan::{Pipeline, SinkRule, Startup};
use tokio_util::sync::CancellationToken;

use crate::logger::printable;

type List<End> = &'static [&'static dyn Connector<End>];

const SOURCES: List<dyn Source> =
    &[&millrace_mysql::MySqlSourceConnector, &millrace_postgres::PostgresSourceConnector];

const SINKS: List<dyn Sink> = &[
    &millrace_mysql::MySqlSinkConnector,
    &millrace_postgres::PostgresSinkConnector,
    &millrace_sqlite::Sqlite,
    &FileType::Parquet,
    &FileType::Csv,
    &FileType::Jsonl,
    &millrace_values::Values,
    &millrace_http::Http,
    #[cfg(feature = "kafka")]
    &millrace_kafka::Kafka,
    #[cfg(feature = "iceberg")]
    &millrace_iceberg::Iceberg,
    #[cfg(feature = "doris")]
    &millrace_doris::Dialect::Doris,
    #[cfg(feature = "doris")]
    &millrace_doris::Dialect::StarRocks,
];

pub(crate) fn source_specs() -> Vec<Spec> {
    SOURCES.iter().map(|connector| connector.spec()).collect()
}

pub(crate) fn sink_specs() -> Vec<Spec> {
    SINKS.iter().map(|connector| connector.spec()).collect()
}

/// Must come before the arguments are parsed, since a position's notation is its source's.
pub(crate) fn install_specs() {
    Spec::install(source_specs().into_iter().chain(sink_specs()).collect());
}

pub(crate) fn json_schema() -> serde_json::Value {
    millrace_plan::json_schema(&source_specs(), &sink_specs())
}

/// The connector that the `type` of a source or sink names.
fn choose<End: ?Sized>(
    list: List<End>,
    options: &Options,
) -> Result<&'static dyn Connector<End>, Diagnostic> {
    let choices = list.iter().map(|connector| (connector.spec().name, *connector));
    options.required_choice("type", &Vec::from_iter(choices))
}

/// Needs no connection, so it comes before any.
pub(crate) fn check_types(pipeline: &Pipeline) -> Result<()> {
    choose(SOURCES, &pipeline.source)?;
    Ok(pipeline.sinks.iter().try_for_each(|sink| choose(SINKS, &sink.options).map(drop))?)
}

/// For a file that will connect elsewhere. Connecting checks the values too.
pub(crate) fn check_keys(pipeline: &Pipeline) -> Result<()> {
    choose(SOURCES, &pipeline.source)?.check_keys(&pipeline.source, Pipeline::SOURCE_KEYS)?;
    for sink in &pipeline.sinks {
        choose(SINKS, &sink.options)?.check_keys(&sink.options, Pipeline::SINK_KEYS)?;
    }
    Ok(())
}

/// The settings of a source or sink that name a file of certificates or keys.
pub(crate) fn tls_files(end: &Options) -> Vec<Setting> {
    let is_pem = |key: &str| {
        Spec::installed().iter().any(|spec| spec.kind_of(key) == Some(OptionKind::PemFile))
    };
    let mut settings = end.clone().take_prefixed("");
    settings.retain(|setting| is_pem(&setting.key) && !setting.value.contains("-----BEGIN "));
    settings
}

/// The setting that names the file or folder that a sink writes, if that is on this machine.
pub(crate) fn local_output(sink: &Options) -> Option<&Setting> {
    let output = sink.get((choose(SINKS, sink).ok()?.spec().output_key)(sink)?)?;
    (!output.value.contains("://") || output.value.starts_with("file://")).then_some(output)
}

/// With `json`, standard output is the result's alone.
pub(crate) fn job_facts(
    pipeline: &Pipeline,
    worker: Worker,
    folder: PathBuf,
    json: bool,
) -> JobFacts {
    let print: fn(&[String]) -> io::Result<()> = match json {
        true => |lines| print(io::stderr(), lines),
        false => |lines| print(io::stdout(), lines),
    };
    JobFacts {
        reads_log: pipeline.startup != Startup::Snapshot,
        name: pipeline.name.clone().unwrap_or_default(),
        database: pipeline.database.clone(),
        worker,
        folder,
        print,
        ..facts_without_pipeline()
    }
}

/// For a connection that only looks around.
pub(crate) fn facts_without_pipeline() -> JobFacts {
    let pause = connector_pause(Arc::default(), CancellationToken::new());
    JobFacts {
        reads_log: false,
        name: String::new(),
        database: None,
        worker: Worker::ALONE,
        folder: std::env::temp_dir(),
        print: |_| Ok(()),
        pause,
    }
}

fn print(mut out: impl Write, lines: &[String]) -> io::Result<()> {
    let text = String::from_iter(lines.iter().map(|line| format!("{}\n", printable(line))));
    out.write_all(text.as_bytes())
}

pub(crate) async fn source(options: &Options, job: &JobFacts) -> Result<Box<dyn Source>> {
    let connector = choose(SOURCES, options)?;
    connector.check_keys(options, Pipeline::SOURCE_KEYS)?;
    connector.connect(options, job).await
}

pub(crate) async fn sink(options: &Options, job: &JobFacts) -> Result<Box<dyn Sink>> {
    let connector = choose(SINKS, options)?;
    connector.check_keys(options, Pipeline::SINK_KEYS)?;
    connector.connect(options, job).await
}

/// One of the pipeline's sinks, with a place for its checkpoint.
pub(crate) async fn sink_of(
    pipeline: &Pipeline,
    rule: &SinkRule,
    job: &JobFacts,
) -> Result<Box<dyn Sink>> {
    let borrower = sink(&rule.options, job).await?;
    if !borrower.capabilities().borrows_checkpoints {
        return Ok(borrower);
    }
    let lender = match rule.options.get(Capabilities::CHECKPOINT_SINK) {
        Some(named) => {
            let other = pipeline.sinks.iter().find(|other| other.name == named.value);
            let mut lender = sink(
                &other.ok_or_else(|| named.invalid("the `name` of another sink"))?.options,
                job,
            )
            .await?;
            if lender.checkpoints().is_none() || !lender.capabilities().shares_location {
                return Err(named.invalid("a sink that keeps progress, other than SQLite").into());
            }
            lender
        }
        None => {
            let location = rule.options.location();
            let path = Setting {
                key: "path".into(),
                value: "checkpoints".into(),
                key_location: location,
                location,
            };
            FileType::Jsonl
                .connect(&Options::new("", location, job.folder.clone(), vec![path]), job)
                .await?
        }
    };
    Ok(with_checkpoints_in(borrower, &rule.name, lender))
}

#[cfg(test)]
mod tests {
    use millrace_model::is_public;

    #[test]
    fn a_value_is_secret_unless_its_option_is_known_not_to_be() {
        super::install_specs();
        for (key, value) in [
            ("Password", "x"),
            ("jdbc-url", "jdbc:mysql://db:9030?password=x"),
            ("catalog.properties.uri", "http://user:x@host"),
            ("catalog.properties.client-secret", "x"),
            ("properties.sasl.oauthbearer.client.secret", "x"),
            ("an-option-of-tomorrow", "x"),
            ("", "x"),
            ("password", "x"),
            ("ssl-key", "x"),
            ("s3.secret-key", "x"),
            ("properties.sasl.jaas.config", "x"),
            ("properties.sasl.password", "x"),
            ("properties.ssl.keystore.key", "x"),
            ("sink.custom-header", "x"),
            ("catalog.properties.token", "x"),
            ("catalog.properties.credential", "x"),
            ("catalog.properties.s3.secret-access-key", "x"),
            ("sink.properties.anything", "x"),
        ] {
            assert!(!is_public(key, value), "{key}");
        }
        assert!(is_public("jdbc-url", "jdbc:mysql://db:9030") && is_public("username", "a@b"));
    }
}
