//! Runs the `millrace` binary against real servers. `./dev test` builds it and starts them.

mod cases;
mod charsets;
mod components;
mod existing;
mod files;
mod harness;
mod merging;
mod pipeline_file;
mod snapshot;
mod tls;
