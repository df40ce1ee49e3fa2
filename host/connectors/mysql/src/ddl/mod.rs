//! Reads DDL as the server does, under the settings of the session that ran it.
//!
//! ```text
//! tokens -> statement (which tables, which events) -> edit -> column, index, constant
//! ```

mod arrangement;
mod column;
mod constant;
mod edit;
pub(crate) mod foreign_key;
mod index;
mod options;
pub(crate) mod program;
pub(crate) mod rules;
pub(crate) mod session;
pub(crate) mod statement;
#[cfg(test)]
mod tests;
pub(crate) mod tokens;

/// The error says what could not be read.
type Read<T> = Result<T, String>;
