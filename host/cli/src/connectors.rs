//! The connectors that this binary has.

use std::io::{self, Write};

use anyhow::Result;
use millrace_files::{FileSink, FileType};
use millrace_model::{Options, Setting, Sink, Source, Worker};
use millrace_mysql::{MySqlSink, MySqlSource};
use millrace_plan::{Pipeline, SinkRule};
use millrace_postgres::PostgresSink;
use millrace_sqlite::SqliteSink;
use millrace_values::{Print, ValuesSink};

use crate::logger::printable;

#[derive(Clone, Copy)]
enum SinkType {
    MySql,
    Postgres,
    Sqlite,
    Files(FileType),
    Values,
    #[cfg(feature = "kafka")]
    Kafka,
    #[cfg(feature = "iceberg")]
    Iceberg,
    #[cfg(feature = "doris")]
    Doris(millrace_doris::Dialect),
}

const SINK_TYPES: &[(&str, SinkType)] = &[
    ("mysql", SinkType::MySql),
    ("postgres", SinkType::Postgres),
    ("sqlite", SinkType::Sqlite),
    ("parquet", SinkType::Files(FileType::Parquet)),
    ("csv", SinkType::Files(FileType::Csv)),
    ("jsonl", SinkType::Files(FileType::Jsonl)),
    ("values", SinkType::Values),
    #[cfg(feature = "kafka")]
    ("kafka", SinkType::Kafka),
    #[cfg(feature = "iceberg")]
    ("iceberg", SinkType::Iceberg),
    #[cfg(feature = "doris")]
    ("doris", SinkType::Doris(millrace_doris::Dialect::Doris)),
    #[cfg(feature = "doris")]
    ("starrocks", SinkType::Doris(millrace_doris::Dialect::StarRocks)),
];

impl SinkType {
    fn keys(self) -> Vec<&'static str> {
        match self {
            SinkType::MySql => MySqlSink::keys(),
            SinkType::Postgres => PostgresSink::keys(),
            SinkType::Sqlite => SqliteSink::keys(),
            SinkType::Files(file_type) => FileSink::keys(file_type),
            SinkType::Values => ValuesSink::keys(),
            #[cfg(feature = "kafka")]
            SinkType::Kafka => millrace_kafka::KafkaSink::keys(),
            #[cfg(feature = "iceberg")]
            SinkType::Iceberg => millrace_iceberg::IcebergSink::keys(),
            #[cfg(feature = "doris")]
            SinkType::Doris(dialect) => dialect.keys(),
        }
    }

    /// The keys that it cannot do without, each with a likely value.
    fn essentials(self) -> &'static [(&'static str, &'static str)] {
        match self {
            SinkType::MySql => MYSQL_ESSENTIALS,
            SinkType::Postgres => &[
                ("hostname", "127.0.0.1"),
                ("port", "5432"),
                ("username", "postgres"),
                ("password", ""),
                ("database", "postgres"),
            ],
            SinkType::Sqlite => &[("path", "copy.db")],
            SinkType::Files(_) => &[("path", "lake")],
            SinkType::Values => &[],
            #[cfg(feature = "kafka")]
            SinkType::Kafka => &[("properties.bootstrap.servers", "127.0.0.1:9092")],
            #[cfg(feature = "iceberg")]
            SinkType::Iceberg => {
                &[("catalog.properties.type", "sql"), ("catalog.properties.warehouse", "lake")]
            }
            #[cfg(feature = "doris")]
            SinkType::Doris(millrace_doris::Dialect::Doris) => &[
                ("fenodes", "127.0.0.1:8030"),
                ("jdbc-url", "jdbc:mysql://127.0.0.1:9030"),
                ("username", "root"),
                ("password", ""),
            ],
            #[cfg(feature = "doris")]
            SinkType::Doris(_) => &[
                ("load-url", "127.0.0.1:8030"),
                ("jdbc-url", "jdbc:mysql://127.0.0.1:9030"),
                ("username", "root"),
                ("password", ""),
            ],
        }
    }
}

pub(crate) const MYSQL_ESSENTIALS: &[(&str, &str)] =
    &[("hostname", "127.0.0.1"), ("port", "3306"), ("username", "root"), ("password", "")];

/// Each type of sink with its [`SinkType::essentials`].
pub(crate) fn sink_essentials() -> Vec<(&'static str, &'static [(&'static str, &'static str)])> {
    SINK_TYPES.iter().map(|(name, own)| (*name, own.essentials())).collect()
}

pub(crate) fn json_schema() -> serde_json::Value {
    let sinks = Vec::from_iter(SINK_TYPES.iter().map(|(name, own)| (*name, own.keys())));
    millrace_plan::json_schema(&MySqlSource::keys(), &sinks)
}

/// Needs no connection, so it comes before any.
pub(crate) fn check_types(pipeline: &Pipeline) -> Result<()> {
    sink_types(pipeline).map(drop)
}

fn sink_types(pipeline: &Pipeline) -> Result<Vec<SinkType>> {
    pipeline.source.required_choice("type", &[("mysql", ())])?;
    pipeline
        .sinks
        .iter()
        .map(|sink| Ok(sink.options.required_choice("type", SINK_TYPES)?))
        .collect()
}

/// For a file that will connect elsewhere. Connecting checks the values too.
pub(crate) fn check_keys(pipeline: &Pipeline) -> Result<()> {
    let types = sink_types(pipeline)?;
    pipeline.source.allow(&[Pipeline::SOURCE_KEYS, &MySqlSource::keys()])?;
    for (SinkRule { options, .. }, sink_type) in pipeline.sinks.iter().zip(types) {
        options.allow(&[Pipeline::SINK_KEYS, &sink_type.keys()])?;
    }
    Ok(())
}

/// The settings that name a file of certificates or keys.
pub(crate) fn tls_files(end: &Options) -> Vec<Setting> {
    let is_tls =
        |key: &str| ["ssl-ca", "ssl-cert", "ssl-key"].contains(&key) || key.ends_with(".location");
    let mut settings = end.clone().take_prefixed("");
    settings.retain(|own| is_tls(&own.key) && !own.value.contains("-----BEGIN "));
    settings
}

/// The setting that names the file or folder that a sink writes, if that is on this machine.
pub(crate) fn local_output(sink: &Options) -> Option<&Setting> {
    // A REST catalog's warehouse is only a name.
    let is_rest = sink.text("catalog.properties.uri").is_some_and(|uri| uri.starts_with("http"));
    let warehouse = sink.get("catalog.properties.warehouse").filter(|_| !is_rest);
    let is_local = |own: &&Setting| !own.value.contains("://") || own.value.starts_with("file://");
    sink.get("path").or(warehouse).filter(is_local)
}

pub(crate) async fn source(options: &Options, worker: Worker) -> Result<Box<dyn Source>> {
    Ok(Box::new(MySqlSource::connect(options, Pipeline::SOURCE_KEYS, worker).await?))
}

/// With `json`, standard output is the result's alone.
pub(crate) async fn sink(options: &Options, json: bool) -> Result<Box<dyn Sink>> {
    let common = Pipeline::SINK_KEYS;
    Ok(match options.required_choice("type", SINK_TYPES)? {
        SinkType::MySql => Box::new(MySqlSink::connect(options, common).await?),
        SinkType::Sqlite => Box::new(SqliteSink::new(options, common)?),
        SinkType::Postgres => Box::new(PostgresSink::connect(options, common).await?),
        SinkType::Files(file_type) => Box::new(FileSink::new(file_type, options, common)?),
        #[cfg(feature = "kafka")]
        SinkType::Kafka => Box::new(millrace_kafka::KafkaSink::connect(options, common).await?),
        #[cfg(feature = "iceberg")]
        SinkType::Iceberg => {
            Box::new(millrace_iceberg::IcebergSink::connect(options, common).await?)
        }
        #[cfg(feature = "doris")]
        SinkType::Doris(dialect) => {
            Box::new(millrace_doris::DorisSink::connect(dialect, options, common).await?)
        }
        SinkType::Values => {
            let print: Print = if json {
                |lines| print(io::stderr(), lines)
            } else {
                |lines| print(io::stdout(), lines)
            };
            Box::new(ValuesSink::new(options, common, print)?)
        }
    })
}

fn print(mut out: impl Write, lines: &[String]) -> io::Result<()> {
    out.write_all(
        String::from_iter(lines.iter().map(|line| format!("{}\n", printable(line)))).as_bytes(),
    )
}
