//! Tables, types, batches and the traits that connectors implement.
//!
//! Does no I/O and names no connector. Every other crate depends on this one.

mod alteration;
mod amendments;
mod batch;
mod catalog;
mod cells;
mod charset;
mod confinement;
mod connector;
mod ddl;
mod decimal;
mod diagnostic;
mod guest;
mod options;
mod parse;
mod pattern;
mod position;
mod reading;
mod table;
pub mod temporal;
mod types;
mod widen;
mod worker;
mod zero_dates;

pub use alteration::{Alteration, Constant, Filling, Reshape, Shard};
pub use amendments::Amendments;
pub use batch::{Batch, Changes, Operation, arrow_schema, record_batch};
pub use catalog::{Abilities, Browse, Catalog, Outline, OutlineColumn, Placement, SaveMode};
pub use cells::{Cells, Value, describe_key, write_key};
pub use charset::{Charset, Encoding};
pub use confinement::{Confinement, HostRule};
pub use connector::{
    BatchReader, ChangeReader, Copied, Cursor, Description, Entries, Load, Shelf, Sink, Snapshot,
    Source, SourceTable, Timing, Visit, Writer, Written, apply_entries,
};
pub use ddl::{Ddl, Edit, Edited, Event, Origin};
pub use decimal::{decimal_array, parse_decimal};
pub use diagnostic::{Cause, Diagnostic, Excerpt, Location, Unstorable, nearest};
pub use guest::{Limits, OutputColumn, RouterPlan, TransformPlan};
pub use options::{Options, Setting, parse_duration};
pub use parse::parse_column;
pub use pattern::{Pattern, Patterns};
pub use position::{GtidSet, Place, Position};
pub use reading::{Comparison, Condition, Literal, Reading};
pub use table::{Automatic, Column, Index, IndexKind, IndexPart, Schema, Table, TableId};
pub use types::{LogicalType, Size};
pub use widen::{holds, widest};
pub use worker::Worker;
pub use zero_dates::ZeroDates;
