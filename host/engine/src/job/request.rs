//! What the command line asks of one run, beyond the pipeline file.

use millrace_model::{StartPosition, Worker};

use crate::evolution::exposure::HiddenValues;
use crate::sink::Purpose;

#[derive(Clone, Default)]
pub struct Request {
    pub from: Option<StartPosition>,
    pub to: Option<StartPosition>,
    /// Allows a gap before `from`, and a `to` before the committed position.
    pub force: bool,
    /// Forgets the checkpoint.
    pub restart: bool,
    /// Goes on without a backfill although components or expressions have changed.
    pub accept_changes: bool,
    /// What becomes of old values that a changed rule hides, where a backfill does not reach them.
    pub hidden_values: Option<HiddenValues>,
    /// Source tables, as `database.table`, that start over with the schemas that they have now.
    /// `all` stands for every table of the checkpoint.
    pub resnapshot: Vec<String>,
    pub purpose: Purpose,
    pub worker: Worker,
    pub role: Role,
    /// The sink may still have the connections that this process has given up on, with their locks.
    pub is_after_stall: bool,
    /// It goes on from a run of this process, so its settings are known to reach the servers.
    pub is_after_reload: bool,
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

pub(super) const EVERY_TABLE: &str = "all";
