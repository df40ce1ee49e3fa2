//! Tables, types, batches and the traits that connectors implement.
//!
//! Does no I/O and names no connector. Every other crate depends on this one.

mod alteration;
mod batch;
mod cells;
mod charset;
mod confinement;
mod connector;
mod ddl;
mod decimal;
pub mod definitions;
mod diagnostic;
pub mod extremes;
mod foreign_key;
mod guest;
mod json;
mod native;
mod network;
mod open_calls;
mod options;
mod parse;
mod pattern;
mod position;
mod reading;
mod run_overrides;
mod secrecy;
mod table;
pub mod temporal;
mod types;
mod widen;
mod worker;
mod zero_dates;

pub use alteration::{Alteration, Archival, Constant, Fate, Filling, Reshape, Shard};
pub use batch::{
    Batch, Change, ChangeBatch, Gap, GapCause, Image, LogBatch, Operation, TableImages,
    Transaction, arrow_schema, record_batch,
};
pub use cells::{Cells, Value, describe_key, write_key};
pub use charset::{Charset, Encoding};
pub use confinement::{Confinement, HostRule};
pub use connector::*;
pub use ddl::{Ddl, Edit, Edited, Event, Origin};
pub use decimal::{decimal_array, parse_decimal};
pub use diagnostic::{Diagnostic, ErrorKind, Excerpt, Location, Unstorable, nearest};
pub use foreign_key::{Action, Cascades, ForeignKey};
pub use guest::{Answer, Limits, OutputColumn, Rejection, RouterPlan, TransformPlan};
pub use json::normal_json;
pub use native::{Identity, KnownTable, NativeType, TypeDefinition};
pub use network::{address_text, uuid_text};
pub use open_calls::{OpenCall, OpenCalls};
pub use options::{Options, Setting, parse_duration};
pub use parse::{parse_column, parse_stored, parse_value};
pub use pattern::{Pattern, Patterns};
pub use position::{LogPosition, Position, StartPosition};
pub use reading::{Comparison, Condition, Literal, Reading};
pub use run_overrides::RunOverrides;
pub use secrecy::{PUBLIC_LOG, has_url_password, is_public};
pub use table::{
    Automatic, Column, Index, IndexKind, IndexPart, Schema, Table, TableId, Versioning,
};
pub use types::{LogicalType, Size};
pub use widen::{holds, widest};
pub use worker::Worker;
pub use zero_dates::ZeroDates;
