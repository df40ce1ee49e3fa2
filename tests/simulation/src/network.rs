//! The seed's randomness, and the faults that it puts into every call to a connector.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use millrace_model::Diagnostic;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tokio_util::sync::CancellationToken;

use crate::World;

pub(crate) struct Dice(Mutex<SmallRng>);

impl Dice {
    pub(crate) fn new(seed: u64) -> Self {
        Dice(SmallRng::seed_from_u64(seed).into())
    }

    pub(crate) fn below(&self, bound: usize) -> usize {
        self.0.lock().unwrap().random_range(0..bound)
    }

    /// Never, for 0.
    pub(crate) fn one_in(&self, chances: usize) -> bool {
        chances > 0 && self.below(chances) == 0
    }

    pub(crate) fn pick<T: Clone>(&self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }
}

/// One process's way to the servers.
#[derive(Clone)]
pub(crate) struct Network {
    pub(crate) world: Arc<World>,
    /// 0 for a run without faults, on a source that stands still.
    calls_per_fault: usize,
    pub(crate) has_crashed: CancellationToken,
}

impl Network {
    pub(crate) fn new(world: Arc<World>, calls_per_fault: usize) -> Self {
        Network { world, calls_per_fault, has_crashed: CancellationToken::new() }
    }

    /// Has a server do `work`. The request may be lost on its way, and so may the reply.
    pub(crate) async fn call<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.travel().await?;
        let reply = work()?;
        self.travel().await?;
        Ok(reply)
    }

    pub(crate) fn is_quiet(&self) -> bool {
        self.calls_per_fault == 0
    }

    async fn travel(&self) -> Result<()> {
        let dice = &self.world.dice;
        if dice.one_in(3) {
            tokio::time::sleep(Duration::from_millis(dice.below(60) as u64)).await;
        }
        if !self.is_quiet() && dice.one_in(40) {
            self.world.database.lock().unwrap().change(dice);
        }
        if dice.one_in(4 * self.calls_per_fault) {
            self.has_crashed.cancel();
        }
        if self.has_crashed.is_cancelled() {
            std::future::pending::<()>().await;
        }
        match dice.one_in(4 * self.calls_per_fault) {
            true => Err(Diagnostic::new("the connection is lost").retryable().into()),
            false => Ok(()),
        }
    }
}
