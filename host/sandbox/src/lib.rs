//! Loads WebAssembly components and calls them under limits.
//!
//! Trusts nothing that a guest returns, and is the only crate that knows wasmtime or WIT.
//! Text crosses its surface as UTF-8, whatever the column's character set.

mod arrays;
mod bindings;
mod bundle;
mod cache;
mod compiler;
mod component;
mod filesystem;
mod function;
mod guest_log;
mod instance;
mod router;
mod runtime;
mod schema;
mod separated;
mod session;
mod settings;
mod stacks;
mod transform;
mod usage;
mod values;
mod wasi;

pub use bundle::Attachment;
pub use cache::Cache;
pub use compiler::compile_if_asked;
pub use component::{Component, World};
pub use function::{Function, FunctionCall};
pub use router::{Router, TableRouter};
pub use runtime::Sandbox;
pub use settings::Settings;
pub use stacks::CallSite;
pub use transform::{TableTransform, Transform, Transformed};
pub use usage::Usage;
pub use values::check as check_column;
