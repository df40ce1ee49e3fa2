//! What fencing a run has in common between servers.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// A statement that has been cut short may take long to roll back.
const FENCE_TIME: Duration = Duration::from_secs(60);

/// The connections of a job's last run, which the server has been told to end.
pub struct Ending<Id> {
    connections: Vec<Id>,
    started: Instant,
}

impl<Id: PartialEq> Ending<Id> {
    pub fn new(connections: Vec<Id>) -> Self {
        Ending { connections, started: Instant::now() }
    }

    pub fn lingers(&self) -> bool {
        !self.connections.is_empty()
    }

    /// Keeps those that still hold the job's locks, and waits a moment if there are any.
    pub async fn narrow_to(&mut self, job: &str, holders: Vec<Id>) -> Result<()> {
        self.connections.retain(|id| holders.contains(id));
        if self.lingers() {
            ensure!(self.started.elapsed() < FENCE_TIME, "the last run of `{job}` is slow to end");
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }
}
