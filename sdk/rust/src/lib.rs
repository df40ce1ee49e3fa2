//! Write Millrace transforms, routers and functions in Rust.
//!
//! A component plans once for each table, which gives it typed handles on columns, and then uses
//! those handles on each batch:
//!
//! ```
//! use millrace_guest::{Batch, Input, Output, Result, Rows, Text, Transform, TransformPlan};
//!
//! struct Lowercase {
//!     from: Input<Text>,
//!     to: Output<Text>,
//! }
//!
//! impl Transform for Lowercase {
//!     type Config = String;
//!
//!     fn plan(column: String, plan: &mut TransformPlan) -> Result<Self> {
//!         let from = plan.read(&column)?;
//!         let to = plan.write(plan.column(&column)?.clone())?;
//!         Ok(Lowercase { from, to })
//!     }
//!
//!     fn apply(&self, batch: &Batch, rows: &mut Rows) -> Result<()> {
//!         for text in batch.values(self.from) {
//!             rows.push(self.to, text.map(str::to_lowercase).as_deref());
//!         }
//!         Ok(())
//!     }
//! }
//!
//! millrace_guest::export_transform!(Lowercase);
//! ```
//!
//! Knows nothing of the host's crates, and links no Arrow library.

mod batch;
#[doc(hidden)]
pub mod bindings;
mod buffers;
mod function;
mod kinds;
mod plan;
mod router;
mod temporal;
mod transform;
mod value;

pub use batch::{Batch, Input, Output, Rows};
pub use bindings::host::Level;
pub use bindings::types::{
    Column, DataType, Decimal as DecimalType, Encoding, Geometry as GeometryType,
    Integer as IntegerType, Labels, Schema, Size, TableId, Text as TextType,
};
#[doc(hidden)]
pub use function::OpenFunction;
pub use function::{Function, FunctionPlan};
pub use kinds::{Bytes, Kind, Text};
pub use plan::TablePlan;
#[doc(hidden)]
pub use router::OpenRouter;
pub use router::{Destination, Router, RouterPlan};
pub use temporal::{Date, DateTime, Time, Timestamp};
#[doc(hidden)]
pub use transform::OpenTransform;
pub use transform::{Transform, TransformPlan};
pub use value::{Any, Decimal, Value};

/// Any error, or a message through `.into()`.
pub type Error = Box<dyn std::error::Error>;
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The config of a component that takes none.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NoConfig {}

/// Writes to the job's log; outside a component, to standard error.
pub fn log(level: Level, message: &str) {
    if cfg!(target_arch = "wasm32") {
        bindings::host::log(level, message);
    } else {
        eprintln!("{level:?}: {message}");
    }
}
