//! Flink CDC's expression language.
//!
//! ```text
//! text -> syntax -> bind (names, types, kernels) -> Program -> evaluate, a column at a time
//! ```
//!
//! The evaluator is our own because the language is Java's rather than SQL's: a comparison with NULL
//! is false, `LIKE` may take a regular expression, and casts wrap. Knows neither the pipeline file nor
//! the sandbox: user-defined functions answer through [`Functions`].

mod bind;
mod condition;
mod date_format;
mod decimal;
mod dialect;
mod evaluate;
mod functions;
mod kernel;
mod layout;
mod mistake;
mod moment;
mod node;
mod program;
mod render;
mod syntax;
#[cfg(test)]
mod tests;
mod types;

pub use evaluate::{Caller, Evaluated, Events, RejectedCall};
pub use layout::{from_stored, to_stored};
pub use mistake::{Fault, Mistake, Part, Spot};
pub use moment::{Moment, Zone};
pub use program::{
    Field, Functions, Output, Program, Scope, Settings, TextOperators, UserCall, Variance,
};
pub use render::text;
pub use syntax::{Filter, Projection, Variables};
pub use types::{Clock, Fraction, Type};
