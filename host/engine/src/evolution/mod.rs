//! Schema evolution: from a change of source tables to the steps that make their targets right.
//!
//! Deciding is pure. It takes the checkpoint and the change, and touches no connector:
//!
//! ```text
//! effects  a statement        -> what is under each table name afterwards
//! sources  those effects      -> new flows, and whose rows each one continues
//! targets  the source changes -> which rows stay, go, or are backfilled again
//! columns  each column        -> kept, filled, or backfilled
//! voiding  the rows that go   -> removed now, or left to their backfill
//! steps    each target        -> its ALTERs and fills
//! ```
//!
//! The `executor` checks the resulting [`Migration`] against the sink, and takes its steps. A sink
//! cannot commit DDL with a checkpoint, so after a crash the same decision is made again from the
//! same checkpoint, and each step leaves out what it finds done.

pub(crate) mod archiving;
mod columns;
mod effects;
pub(crate) mod executor;
pub(crate) mod exposure;
pub(crate) mod gaps;
pub(crate) mod kept;
pub(crate) mod leaks;
mod migration;
pub(crate) mod pending_ddl;
pub(crate) mod placement;
mod removals;
mod reruns;
pub(crate) mod save_modes;
mod sources;
mod steps;
mod targets;
mod voiding;

pub(crate) use effects::DdlEffects;
pub(crate) use migration::{Creation, Planner, Rows, SourceChange, TargetMigration};
pub(crate) use targets::plan_targets;
pub(crate) use voiding::obstacle_to_removal;
