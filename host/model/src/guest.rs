//! Components' limits, and what they answer, after the sandbox has checked it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Column, Diagnostic, Options, TableId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TransformPlan {
    /// The input columns that cross into the guest.
    pub reads: Vec<usize>,
    pub columns: Vec<OutputColumn>,
    /// Indices into `columns`; empty for no key.
    pub key: Vec<usize>,
    pub one_to_one: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutputColumn {
    /// An input column that never leaves the host.
    Passed {
        input: usize,
        name: String,
    },
    Computed(Column),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RouterPlan {
    pub reads: Vec<usize>,
    pub destinations: Vec<TableId>,
}

/// An input row that a guest would not take.
#[derive(Clone, Debug)]
pub struct Rejection {
    pub row: usize,
    pub message: String,
    /// As in [`Diagnostic`]. Only an exception has one.
    pub stack: Vec<String>,
}

/// What a guest has made of the rows that it takes, and the others in their order.
pub struct Answer<T> {
    pub output: T,
    pub rejected: Vec<Rejection>,
}

/// What one use of a component may take.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    /// Of one instance's memories and tables together.
    pub memory_bytes: u64,
    pub call_time: Duration,
    /// These two for one batch.
    pub output_bytes: u64,
    pub output_rows: u64,
    /// In a minute, for all instances together.
    pub log_lines: u32,
    /// Of the component's file.
    pub size_bytes: u64,
    pub compile_time: Duration,
    pub compile_memory_bytes: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Limits {
            memory_bytes: 256 << 20,
            call_time: Duration::from_secs(10),
            output_bytes: 256 << 20,
            output_rows: 4_000_000,
            log_lines: 100,
            size_bytes: 64 << 20,
            compile_time: Duration::from_secs(300),
            compile_memory_bytes: 2 << 30,
        }
    }
}

impl Limits {
    pub const KEYS: &[&str] = &[
        "memory",
        "timeout",
        "output",
        "rows",
        "log-lines",
        "size",
        "compile-timeout",
        "compile-memory",
    ];

    /// Reads a rule's `limits`.
    pub fn read(options: &Options) -> Result<Self, Diagnostic> {
        options.allow(&[Self::KEYS])?;
        let default = Limits::default();
        Ok(Limits {
            memory_bytes: options.bytes("memory")?.unwrap_or(default.memory_bytes),
            call_time: options.duration("timeout")?.unwrap_or(default.call_time),
            output_bytes: options.bytes("output")?.unwrap_or(default.output_bytes),
            output_rows: options
                .number("rows", 1..=u64::from(u32::MAX))?
                .unwrap_or(default.output_rows),
            log_lines: options.number("log-lines", 0..=u32::MAX)?.unwrap_or(default.log_lines),
            size_bytes: options.bytes("size")?.unwrap_or(default.size_bytes),
            compile_time: options.duration("compile-timeout")?.unwrap_or(default.compile_time),
            compile_memory_bytes: options
                .bytes("compile-memory")?
                .unwrap_or(default.compile_memory_bytes),
        })
    }

    /// The advice for a component that has gone over the limit `key`.
    pub fn advice(key: &str) -> String {
        format!("if it needs that much, raise `{key}` under `limits` on its rule")
    }

    /// Bytes as a limit is written.
    pub fn megabytes(bytes: u64) -> String {
        format!("{} MB", (bytes as f64 / f64::from(1 << 20) * 1000.0).round() / 1000.0)
    }
}
