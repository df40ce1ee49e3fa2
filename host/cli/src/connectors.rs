//! The connectors that this binary has.

use anyhow::Result;
use millrace_files::{FileSink, FileType};
use millrace_model::{Options, Sink, Source};
use millrace_mysql::{MySqlSink, MySqlSource};
use millrace_plan::Pipeline;
use millrace_postgres::PostgresSink;
use millrace_sqlite::SqliteSink;

#[derive(Clone, Copy)]
enum SinkType {
    MySql,
    Postgres,
    Sqlite,
    Files(FileType),
}

const SINK_TYPES: [(&str, SinkType); 6] = [
    ("mysql", SinkType::MySql),
    ("postgres", SinkType::Postgres),
    ("sqlite", SinkType::Sqlite),
    ("parquet", SinkType::Files(FileType::Parquet)),
    ("csv", SinkType::Files(FileType::Csv)),
    ("jsonl", SinkType::Files(FileType::Jsonl)),
];

pub(crate) async fn source(options: &Options) -> Result<Box<dyn Source>> {
    options.required_choice("type", &[("mysql", ())])?;
    Ok(Box::new(MySqlSource::connect(options, Pipeline::SOURCE_KEYS).await?))
}

pub(crate) async fn sink(options: &Options) -> Result<Box<dyn Sink>> {
    let common = Pipeline::SINK_KEYS;
    Ok(match options.required_choice("type", &SINK_TYPES)? {
        SinkType::MySql => Box::new(MySqlSink::connect(options, common).await?),
        SinkType::Sqlite => Box::new(SqliteSink::new(options, common)?),
        SinkType::Postgres => Box::new(PostgresSink::connect(options, common).await?),
        SinkType::Files(file_type) => Box::new(FileSink::new(file_type, options, common)?),
    })
}
