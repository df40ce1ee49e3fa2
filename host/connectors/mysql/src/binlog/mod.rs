//! The binlog. The driver supplies the stream and frames its events; rows are decoded here.
//!
//! ```text
//! stream (events, checksums, positions) -> reader (transactions) -> rows -> values, json
//! ```

pub(crate) mod checks;
mod definitions;
mod json;
pub(crate) mod locate;
pub(crate) mod reader;
mod rows;
mod statement;
pub(crate) mod stream;
mod table_map;
mod values;
