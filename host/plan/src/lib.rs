//! Turns a pipeline file and source schemas into a [`Plan`].
//!
//! Reads no rows and writes nothing, so it is safe to call in the middle of a job. Knows no
//! connector and no WebAssembly runtime: components answer through [`Guests`].

mod amend;
mod dependence;
mod derive;
mod env;
mod evolve;
mod expressions;
mod flink;
mod ghost;
mod hiding;
mod json_schema;
mod lineage;
mod merge;
mod pipeline;
mod plan;
mod policy;
mod pushdown;
mod redact;
mod references;
mod route_rule;
mod rules;
mod section;
mod select;
mod shadowing;
mod shipping;
mod sink;
mod startup;
mod transform_rule;
mod written;
mod yaml;

pub use dependence::Dependence;
pub use derive::{Guests, derive};
pub use env::ExpandedConfig;
pub use evolve::{Evolution, Evolved, common_type, written};
pub use flink::Newcomers;
pub use hiding::{Hiders, Resemblance};
pub use json_schema::json_schema;
pub use lineage::{Trace, trace};
pub use merge::merge;
pub use pipeline::{Pipeline, UnmappedText};
pub use plan::{
    Branch, ColumnSource, ComponentUse, Evaluation, Flow, Plan, PlannedTarget, Route, Router,
    SinkPlan, Step, Target, Work,
};
pub use policy::{Behavior, Change, Policy};
pub use redact::{redact, secret_values};
pub use references::References;
pub use rules::{ComponentRule, PythonCode};
pub use shipping::{Shipment, refuse_secrets};
pub use sink::{Custom, SinkRule, TableSettings};
pub use startup::Startup;
pub use yaml::decode_file;
