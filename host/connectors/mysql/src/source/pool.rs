//! Keeps the readers' connections from one snapshot to the next. A backfill opens several a second.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::try_join_all;

use crate::connect::{Endpoint, Plainly};
use crate::wire::Wire;

/// After this long, the backfill has ended, and the server or a proxy may have closed a connection.
const LONGEST_IDLE: Duration = Duration::from_secs(5);

pub(super) struct WirePool {
    endpoint: Endpoint,
    /// Each with when it was given back.
    idle: Mutex<Vec<(Wire, Instant)>>,
}

impl WirePool {
    pub(super) fn new(endpoint: Endpoint) -> Self {
        WirePool { endpoint, idle: Mutex::default() }
    }

    fn idle(&self) -> MutexGuard<'_, Vec<(Wire, Instant)>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) async fn take(&self, count: usize) -> Result<Vec<Wire>> {
        self.close_idle();
        let mut wires = Vec::from_iter(self.idle().drain(..).take(count).map(|(wire, _)| wire));
        wires.extend(try_join_all((wires.len()..count).map(|_| self.connect())).await?);
        Ok(wires)
    }

    async fn connect(&self) -> Result<Wire> {
        let mut wire = self.endpoint.wire().await?;
        wire.execute("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ").await.plainly()?;
        Ok(wire)
    }

    /// Ends their transactions, which hold DDL off the tables that they have read.
    pub(super) async fn give_back(&self, mut wires: Vec<Wire>) -> Result<()> {
        try_join_all(wires.iter_mut().map(|wire| wire.execute("ROLLBACK"))).await.plainly()?;
        self.idle().extend(wires.into_iter().map(|wire| (wire, Instant::now())));
        Ok(())
    }

    pub(super) fn close_idle(&self) {
        self.idle().retain(|(_, since)| since.elapsed() < LONGEST_IDLE);
    }
}
