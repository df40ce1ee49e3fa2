//! The multi-tenant server: an HTTP API, a Flink SQL Gateway, schedules and a web page.
//!
//! Never plans a pipeline, loads a component or connects to a tenant's host. All of that happens in
//! worker processes, each of which gets one [`WorkerRequest`].

mod access;
mod api;
mod app;
mod error;
mod execution;
mod gateway;
mod governor;
mod listen;
mod metrics;
mod queue;
mod records;
mod redaction;
mod run;
mod runs;
mod schedule;
mod secrets;
mod server;
mod store;
mod tenant;
mod web;
mod worker;
mod worker_protocol;

pub use metrics::serve_metrics;
pub use server::{Server, Settings};
pub use worker_protocol::{
    Activity, ComponentActivity, SourceActivity, TargetActivity, Task, WORKER_COMMAND,
    WorkerRequest,
};
