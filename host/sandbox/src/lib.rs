//! Loads WebAssembly components and calls them under limits.
//!
//! Trusts nothing that a guest returns, and is the only crate that knows wasmtime or WIT.
//! Text crosses its surface as UTF-8, whatever the column's character set.

mod arrays;
mod bindings;
mod cache;
mod function;
mod instance;
mod router;
mod runtime;
mod schema;
mod transform;
mod values;

pub use function::{Function, FunctionCall};
pub use instance::{Rejection, Settings};
pub use router::{Router, TableRouter};
pub use runtime::{Component, Sandbox};
pub use transform::{TableTransform, Transform, Transformed};
