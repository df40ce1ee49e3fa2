//! The connectors that this binary has.

use anyhow::Result;
use millrace_files::ParquetSink;
use millrace_model::{Options, Sink, Source};
use millrace_mysql::{MySqlSink, MySqlSource};
use millrace_plan::Pipeline;
use millrace_sqlite::SqliteSink;

#[derive(Clone, Copy)]
enum SinkType {
    MySql,
    Sqlite,
    Parquet,
}

const SINK_TYPES: [(&str, SinkType); 3] =
    [("mysql", SinkType::MySql), ("sqlite", SinkType::Sqlite), ("parquet", SinkType::Parquet)];

pub(crate) async fn source(options: &Options) -> Result<Box<dyn Source>> {
    options.required_choice("type", &[("mysql", ())])?;
    Ok(Box::new(MySqlSource::connect(options, Pipeline::SOURCE_KEYS).await?))
}

pub(crate) async fn sink(options: &Options) -> Result<Box<dyn Sink>> {
    let common = Pipeline::SINK_KEYS;
    Ok(match options.required_choice("type", &SINK_TYPES)? {
        SinkType::MySql => Box::new(MySqlSink::connect(options, common).await?),
        SinkType::Sqlite => Box::new(SqliteSink::new(options, common)?),
        SinkType::Parquet => Box::new(ParquetSink::new(options, common)?),
    })
}
