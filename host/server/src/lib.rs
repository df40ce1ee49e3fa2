//! The multi-tenant server: an HTTP API, a Flink SQL Gateway, schedules and a web page.
//!
//! Never plans a pipeline, loads a component or connects to a tenant's host. All of that happens in
//! worker processes, each of which gets one [`WorkerRequest`].

mod access;
mod activity;
mod api;
mod app;
mod cgroups;
mod disk;
mod error;
mod execution;
mod gateway;
mod governor;
mod listen;
mod lockdown;
mod metrics;
mod notifications;
mod queue;
mod records;
mod redaction;
mod run;
mod run_control;
mod runs;
mod schedule;
mod secrets;
mod server;
mod sign_ins;
mod store;
mod tenant;
mod web;
mod worker;
mod worker_protocol;

pub use activity::{
    Activity, ComponentActivity, SinkActivity, SourceActivity, TargetActivity, Waiting,
};
pub use lockdown::lock_down;
pub use metrics::serve_metrics;
pub use server::{Server, Settings};
pub use worker_protocol::{Task, WORKER_COMMAND, WorkerRequest};
