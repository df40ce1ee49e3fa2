//! Plans a job against its connectors, and runs it.
//!
//! ```text
//! source -> transform -> route -> coerce -> partition -> write
//! ```
//!
//! Names no connector, and prints nothing: progress is counters that the caller reads.

mod coerce;
mod collisions;
mod components;
mod job;
mod lane;
mod partition;
mod progress;
mod route;
mod run;
mod spill;
mod text;
mod transform;
mod write;

pub use job::Job;
pub use progress::Progress;
pub use run::{Interrupted, Outcome};
