//! What happens to a batch between the source and a writer.
//!
//! ```text
//! transform -> route -> coerce -> partition
//! ```
//!
//! Operators are functions of their rows. They know no checkpoint, and call no connector.

mod chain;
pub(crate) mod coerce;
pub(crate) mod collisions;
mod context;
mod dataflow;
mod evaluate;
pub(crate) mod events;
mod partition;
pub(crate) mod partition_filter;
mod route;
mod shared;
mod transform;

pub(crate) use chain::{OperatorChain, halves, unnamed};
pub(crate) use context::{Refusals, explain};
pub(crate) use dataflow::{Dataflow, Flows, PlacedTarget, Routed};
pub(crate) use shared::SharedWork;
