//! The lease on a job's checkpoint in a database server.
//!
//! A lock keeps a second run out for as long as the holder's connection lives. An epoch, which each
//! new holder raises and each commit checks, keeps the old holder out once another has taken over.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use millrace_model::Diagnostic;

/// How long to wait for the lock. The server notices a killed run only once its last statement has ended.
const LOCK_TIME: Duration = Duration::from_secs(3);
/// A statement that has been cut short may take long to roll back.
const FENCE_TIME: Duration = Duration::from_secs(60);

/// One server's way to do each step of the protocol, for one job.
pub trait LeaseStore: Send {
    type ConnectionId: PartialEq + Send + Sync;

    fn job(&self) -> &str;

    /// Makes the table of checkpoints if it is missing.
    fn create_table(&mut self) -> impl Future<Output = Result<()>> + Send;

    /// Takes the job's lock for this connection, if it is free within `time`.
    fn lock(&mut self, time: Duration) -> impl Future<Output = Result<bool>> + Send;

    /// The other connections that hold the job's lock, or write for its holder.
    fn holders(&mut self) -> impl Future<Output = Result<Vec<Self::ConnectionId>>> + Send;

    /// Says whether the server took the order. The connection may have just ended, or be another user's.
    fn end_connection(&mut self, id: &Self::ConnectionId) -> impl Future<Output = bool> + Send;

    /// Commits the next epoch, and gives it.
    fn raise_epoch(&mut self) -> impl Future<Output = Result<String>> + Send;
}

/// Gives the epoch that the holder's commits must find.
pub async fn acquire(store: &mut impl LeaseStore) -> Result<String> {
    ensure!(store.lock(LOCK_TIME).await?, Diagnostic::already_running(store.job()));
    store.create_table().await?;
    store.raise_epoch().await
}

/// The epoch alone keeps the old holder's rows out. Ending its connections stops its DDL too, and
/// frees the rows that it has locked, which a paused run would never do.
pub async fn fence(store: &mut impl LeaseStore) -> Result<()> {
    store.create_table().await?;
    let (mut ending, started) = (Vec::new(), Instant::now());
    for holder in store.holders().await? {
        if store.end_connection(&holder).await {
            ending.push(holder);
        }
    }
    while !ending.is_empty() {
        ensure!(started.elapsed() < FENCE_TIME, "the last run of `{}` is slow to end", store.job());
        tokio::time::sleep(Duration::from_millis(10)).await;
        let holders = store.holders().await?;
        ending.retain(|id| holders.contains(id));
    }
    store.raise_epoch().await.map(drop)
}
