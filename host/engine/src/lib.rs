//! Plans a job against its connectors, and runs it.
//!
//! ```text
//! snapshot: source -> transform -> route -> coerce -> partition -> write
//! log:      source -> transform -> route -> coerce -> fold -> apply
//! ```
//!
//! Names no connector, and prints nothing: progress is counters that the caller reads.

mod apply;
mod change_log;
mod coerce;
mod collisions;
mod components;
mod copy;
mod course;
mod fold;
mod follow;
mod job;
mod lane;
mod partition;
mod progress;
mod route;
mod run;
mod spill;
mod state;
mod status;
mod text;
mod throttle;
mod transform;
mod write;

pub use course::Request;
pub use job::Job;
pub use progress::{Progress, Stage};
pub use run::{Interrupted, Outcome};
pub use status::{Status, TableStatus};
