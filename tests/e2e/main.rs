//! Runs the `millrace` binary against real servers. `./dev test` builds it and starts them.

mod cases;
mod changes;
mod charsets;
mod components;
mod crashes;
mod evolution;
mod evolving_shards;
mod existing;
mod files;
mod harness;
mod merging;
mod pipeline_file;
mod positions;
mod snapshot;
mod tls;
