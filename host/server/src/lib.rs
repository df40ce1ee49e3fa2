//! The multi-tenant server: an HTTP API, a Flink SQL Gateway, schedules and a web page.
//!
//! Never reads a pipeline, loads a component or connects to a tenant's host. All of that happens in
//! worker processes, each of which gets one [`Order`].

mod access;
mod api;
mod app;
mod error;
mod execution;
mod gateway;
mod governor;
mod listen;
mod metrics;
mod order;
mod queue;
mod records;
mod run;
mod runs;
mod schedule;
mod secrets;
mod server;
mod store;
mod tenant;
mod web;
mod worker;

pub use metrics::serve_metrics;
pub use order::{Activity, Order, SourceActivity, TargetActivity, Task, WORKER_COMMAND};
pub use server::{Journal, Server, Settings};
