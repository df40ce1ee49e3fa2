//! What the command line asks of one run, beyond the pipeline file.

use millrace_model::{StartPosition, Worker};

use crate::sink::Purpose;

#[derive(Clone, Default)]
pub struct Request {
    pub from: Option<StartPosition>,
    pub to: Option<StartPosition>,
    /// Allows a gap before `from`, and a `to` before the committed position.
    pub force: bool,
    /// Forgets the checkpoint.
    pub restart: bool,
    /// Goes on although components or expressions have changed.
    pub accept_changes: bool,
    /// Source tables, as `database.table`, whose target rows are removed and backfilled again.
    pub resnapshot: Vec<String>,
    pub purpose: Purpose,
    pub worker: Worker,
    pub role: Role,
    /// The sink may still have the connections that this process has given up on, with their locks.
    pub is_after_stall: bool,
}

/// A run's part in a job that is split into tasks.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Role {
    #[default]
    Whole,
    Split,
    /// A task, or the commit.
    Part,
}
