//! PostgreSQL as a source.

mod cases;
