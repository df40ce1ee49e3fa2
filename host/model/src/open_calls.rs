//! The calls to a source, a sink or a component that have not returned yet.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Holds the start of each open call, so that another thread can tell what a job is waiting for.
#[derive(Clone, Default)]
pub struct OpenCalls(Arc<Mutex<Vec<Instant>>>);

/// The call counts as open until this is dropped.
#[must_use]
pub struct OpenCall(OpenCalls, Instant);

impl OpenCalls {
    fn starts(&self) -> MutexGuard<'_, Vec<Instant>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn begin(&self) -> OpenCall {
        let start = Instant::now();
        self.starts().push(start);
        OpenCall(self.clone(), start)
    }

    /// How long the oldest open call has lasted.
    pub fn longest(&self) -> Option<Duration> {
        self.starts().iter().min().map(Instant::elapsed)
    }
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        let mut starts = self.0.starts();
        if let Some(index) = starts.iter().position(|start| *start == self.1) {
            starts.swap_remove(index);
        }
    }
}
