//! Switching a running job to a new version of its pipeline file and components.

mod ask;
mod hangup;
mod mailbox;
mod switch;

pub(crate) use ask::ask;
pub(crate) use switch::{run, try_out};
