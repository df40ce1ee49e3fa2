//! The connectors that this binary has.

use std::io::{self, Write};

use anyhow::Result;
use millrace_files::{FileSink, FileType};
use millrace_model::{Options, Sink, Source, Worker};
use millrace_mysql::{MySqlSink, MySqlSource};
use millrace_plan::Pipeline;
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

/// Needs no connection, so it comes before any.
pub(crate) fn check_types(pipeline: &Pipeline) -> Result<()> {
    pipeline.source.required_choice("type", &[("mysql", ())])?;
    Ok(pipeline
        .sinks
        .iter()
        .try_for_each(|sink| sink.options.required_choice("type", SINK_TYPES).map(drop))?)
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
