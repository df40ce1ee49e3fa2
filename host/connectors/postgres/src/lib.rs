//! PostgreSQL as a source and as a sink. A [`millrace_model::TableId`] names a schema and a table of
//! the one database that is connected to.

mod connect;
mod sink;
mod source;
mod sql;

pub use self::connect::Endpoint;
pub use self::sink::PostgresSinkConnector;
pub use self::source::PostgresSourceConnector;
