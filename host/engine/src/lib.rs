//! Plans a job against its connectors, and runs it.
//!
//! ```text
//! snapshot: source -> transform -> route -> coerce -> partition -> write
//! log:      source -> transform -> route -> coerce -> fold -> apply
//! DDL:      history -> succession -> revise -> reshape -> prepare
//! ```
//!
//! Names no connector, and prints nothing: progress is counters that the caller reads.

mod apply;
mod branch;
mod change_log;
mod channel;
mod coerce;
mod collisions;
mod components;
mod copy;
mod course;
mod crew;
mod dead_letters;
mod doubt;
mod due;
mod evaluate;
mod events;
mod fold;
mod follow;
mod history;
mod inherit;
mod job;
mod lane;
mod partition;
mod prepare;
mod preview;
mod progress;
mod recipe;
mod reshape;
mod revise;
mod route;
mod run;
mod saving;
mod slice;
mod spill;
mod split;
mod state;
mod status;
mod succession;
mod text;
mod throttle;
mod transform;
mod verify;
mod wiring;
mod write;

pub use course::{Purpose, Request, Role};
pub use job::{Connections, Job};
pub use preview::{Preview, sample};
pub use progress::{Count, Progress, Stage};
pub use run::{Interrupted, Outcome, Overtaken};
pub use split::{Split, Task};
pub use status::{Status, TableStatus};
pub use verify::{ColumnDifference, Difference, Mending, Verdict};
