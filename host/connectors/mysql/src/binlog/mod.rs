//! The binlog.
//!
//! ```text
//! dump (packets, checksums) -> stream (transactions' bounds, positions) -> reader (what commits)
//!     -> rows -> values, json
//! ```

pub(crate) mod checks;
mod compressed;
pub(crate) mod definitions;
mod drift;
mod dump;
mod event;
mod event_type;
mod gtids;
mod held;
mod indirect;
mod json;
pub(crate) mod locate;
pub(crate) mod log;
pub(crate) mod position;
pub(crate) mod reader;
mod resume;
mod rows;
mod statement;
mod stored_programs;
mod stream;
mod table_map;
mod values;
pub(crate) mod visibility;
mod written;
