//! Turns a pipeline file and source schemas into a [`Plan`].
//!
//! Reads no rows and writes nothing, so it is safe to call in the middle of a job. Knows no
//! connector and no WebAssembly runtime: components answer through [`Guests`].

mod derive;
mod env;
mod merge;
mod pattern;
mod pipeline;
mod plan;
mod rules;
mod section;
mod startup;
mod yaml;

pub use derive::{Guests, derive, select_tables};
pub use env::ExpandedConfig;
pub use pipeline::{Pipeline, UnmappedText};
pub use plan::{
    ColumnSource, ComponentUse, Flow, Limits, Outlet, Plan, Route, Router, SinkPlan, Step, Target,
};
pub use startup::Startup;
pub use yaml::decode_file;
