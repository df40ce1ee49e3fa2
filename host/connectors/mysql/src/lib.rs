//! MySQL as a source and as a sink.
//!
//! Every session is in UTC and gets each column's own bytes, so no server setting alters a value.

mod binlog;
mod browse;
mod bytes;
mod catalog;
mod charsets;
mod column_type;
mod columns;
mod connect;
mod ddl;
mod definitions;
mod foreign_keys;
mod hosting;
mod json_double;
mod literal;
mod server_errors;
mod sink;
mod source;
mod trigger_rights;
mod weights;
mod wire;

pub use column_type::parse_type;
pub use sink::MySqlSinkConnector;
pub use source::MySqlSourceConnector;

const QUOTE: millrace_sql::Quote = millrace_sql::Quote('`');
