//! Applies what foreign keys do to child rows, where the source logs only the parent's change.
//!
//! The source no longer has those rows as they were, but their targets do. So they are found there, by
//! the foreign key's columns, and deleted or patched; their own values then lead to the next level.
//!
//! ```text
//! ancestry  the keys that reach each table, as of its position
//! graph     which action leads to which
//! triggers  the parents' changes in a batch, and where the batch must pause for them
//! child     whether a table's flow lets its rows be found and patched
//! lookup    finding them, through the sink's `indexes` or through `mirrors`
//! actions   level by level: what is applied, and what is left to a backfill
//! patch     writing one page of rows
//! ```
//!
//! Wherever the targets cannot tell which rows an action has changed, the table is marked for a backfill.

mod actions;
pub(crate) mod ancestry;
mod child;
mod graph;
mod indexes;
mod lookup;
mod mirrors;
mod patch;
mod report;
mod triggers;
mod watch;

pub(crate) use actions::{Cascader, Doubts};
pub(crate) use graph::Graph;
pub(crate) use indexes::make_indexes;
pub(crate) use mirrors::{begin_mirrors, lacks_mirrors};
pub(crate) use report::warn_of_detours;
pub(crate) use triggers::{reached_by, segments, triggers};
pub(crate) use watch::changed_unseen;
