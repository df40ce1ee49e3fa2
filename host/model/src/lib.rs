//! Tables, types, batches and the traits that connectors implement.
//!
//! Does no I/O and names no connector. Every other crate depends on this one.

mod batch;
mod cells;
mod charset;
mod connector;
mod decimal;
mod diagnostic;
mod guest;
mod options;
mod position;
mod table;
pub mod temporal;
mod types;
mod widen;

pub use batch::{Batch, Changes, Operation, arrow_schema, record_batch};
pub use cells::{Cells, Value, describe_key, write_key};
pub use charset::{Charset, Encoding};
pub use connector::{
    BatchReader, Catalog, ChangeReader, Copied, Cursor, Description, Entries, Load, Placement,
    Sink, Snapshot, Source, SourceTable, Writer, Written,
};
pub use decimal::{decimal_array, parse_decimal};
pub use diagnostic::{Diagnostic, Location, Unstorable, nearest};
pub use guest::{OutputColumn, RouterPlan, TransformPlan};
pub use options::{Options, Setting};
pub use position::{GtidSet, Place, Position};
pub use table::{Column, Index, IndexKind, IndexPart, Schema, Table, TableId};
pub use types::{LogicalType, Size};
pub use widen::{holds, widest};
