//! The binlog. The driver supplies the stream and frames its events; rows are decoded here.
//!
//! ```text
//! stream (events, checksums, positions) -> reader (transactions) -> rows -> values, json
//! ```

pub(crate) mod checks;
pub(crate) mod definitions;
mod event_type;
mod gtids;
mod indirect;
mod json;
pub(crate) mod locate;
pub(crate) mod position;
pub(crate) mod reader;
mod resume;
mod rows;
mod statement;
pub(crate) mod stream;
mod table_map;
mod values;
pub(crate) mod visibility;
