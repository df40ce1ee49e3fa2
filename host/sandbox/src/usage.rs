//! What one rule's instances have cost.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use millrace_model::OpenCalls;

#[derive(Default)]
pub struct Usage {
    rows: AtomicU64,
    nanoseconds: AtomicU64,
    peak_memory_bytes: AtomicU64,
    pub open_calls: OpenCalls,
}

impl Usage {
    /// The input rows that it has answered for.
    pub fn rows(&self) -> u64 {
        self.rows.load(Relaxed)
    }

    /// In all calls of all instances, with planning and starting.
    pub fn time(&self) -> Duration {
        Duration::from_nanos(self.nanoseconds.load(Relaxed))
    }

    /// Of its largest instance, as the memory limit counts it.
    pub fn peak_memory_bytes(&self) -> u64 {
        self.peak_memory_bytes.load(Relaxed)
    }

    pub(crate) fn add_rows(&self, rows: usize) {
        self.rows.fetch_add(rows as u64, Relaxed);
    }

    pub(crate) fn add_call(&self, time: Duration, memory_bytes: u64) {
        self.nanoseconds.fetch_add(time.as_nanos() as u64, Relaxed);
        self.peak_memory_bytes.fetch_max(memory_bytes, Relaxed);
    }
}
