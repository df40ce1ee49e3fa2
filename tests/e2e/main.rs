//! Runs the `millrace` binary against real servers. `./dev test` builds it and starts them.

mod cases;
mod changes;
mod charsets;
mod components;
mod conformance;
mod crashes;
mod dead_letters;
mod evolution;
mod evolving_shards;
mod existing;
mod expressions;
mod files;
mod harness;
mod merging;
mod migration;
mod pipeline_file;
mod positions;
mod postgres;
mod save_modes;
mod sinks;
mod snapshot;
mod tls;
mod verify;
