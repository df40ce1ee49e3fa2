//! Write Millrace transforms, routers and functions in Rust.
//!
//! [`RowTransform`], [`RowRouter`] and [`RowFunction`] work on one plain struct at a time.
//!
//! [`Transform`], [`Router`] and [`Function`] work on columns, which they may choose by their config.
//! They plan once for each table, which gives them typed handles, and use those on each batch:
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
mod by_row;
mod field;
mod function;
mod kinds;
mod parse;
mod plan;
mod router;
mod row;
mod temporal;
pub mod testing;
mod transform;
mod type_name;
mod value;

pub use batch::{Batch, Input, Output, Rows};
pub use bindings::host::Level;
pub use bindings::types::{
    Column, DataType, Decimal as DecimalType, Encoding, Geometry as GeometryType,
    Integer as IntegerType, Labels, Schema, Size, TableId, Text as TextType,
};
pub use by_row::{ByRow, Outputs, RowFunction, RowRouter, RowTransform};
pub use field::Field;
#[doc(hidden)]
pub use function::OpenFunction;
pub use function::{Function, FunctionPlan};
pub use kinds::{Bytes, Kind, Text};
pub use plan::TablePlan;
#[doc(hidden)]
pub use router::OpenRouter;
pub use router::{Destination, Router, RouterPlan};
pub use row::{Declared, Row};
pub use temporal::{Date, DateTime, Time, Timestamp};
#[doc(hidden)]
pub use transform::OpenTransform;
pub use transform::{Transform, TransformPlan};
pub use value::{Any, Decimal, Value};

/// Any error, or a message through `.into()`.
pub type Error = Box<dyn std::error::Error>;
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The config of a component that takes none.
#[derive(serde::Deserialize, schemars::JsonSchema)]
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

/// The content of a file that the component's rule lists under `files`. Read it while planning.
/// Outside a component, `name` is a path.
pub fn read_file(name: &str) -> Result<Vec<u8>> {
    if cfg!(target_arch = "wasm32") {
        Ok(bindings::host::read_file(name)?)
    } else {
        std::fs::read(name).map_err(|error| format!("cannot read {name}: {error}").into())
    }
}
