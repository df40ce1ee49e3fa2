//! Gives a sink that has no place for a checkpoint the store of another.

use anyhow::{Context, Result};
use async_trait::async_trait;
use millrace_model::{
    AsStored, Capabilities, CheckpointStore, Placement, Session, Sink, StoredCheckpoint, Table,
    Writer,
};

/// `lender` is a connection of its own. The borrower's `name` keeps its checkpoints from the lender's.
pub fn with_checkpoints_in(
    borrower: Box<dyn Sink>,
    name: &str,
    lender: Box<dyn Sink>,
) -> Box<dyn Sink> {
    Box::new(Borrower { sink: borrower, name: name.into(), lender })
}

struct Borrower {
    sink: Box<dyn Sink>,
    name: String,
    lender: Box<dyn Sink>,
}

struct BorrowerSession {
    session: Box<dyn Session>,
    /// It holds the lease. A run without a job has none.
    lender: Option<Box<dyn Session>>,
}

impl Borrower {
    fn stored_name(&self, job: &str) -> String {
        format!("{}#{job}", self.name)
    }

    fn store(&mut self) -> Result<&mut dyn CheckpointStore> {
        self.lender.checkpoints().context("the other sink keeps no checkpoints")
    }
}

#[async_trait]
impl Sink for Borrower {
    fn location(&self) -> String {
        self.sink.location()
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            refuses_second_run: self.lender.capabilities().refuses_second_run,
            ..self.sink.capabilities()
        }
    }

    fn design(&self, table: &Table) -> Result<Placement> {
        self.sink.design(table)
    }

    async fn create(&mut self, placements: &[Placement]) -> Result<()> {
        self.sink.create(placements).await
    }

    async fn open(&mut self, job: Option<&str>) -> Result<Box<dyn Session>> {
        let lender = match job.map(|job| self.stored_name(job)) {
            Some(name) => Some(self.lender.open(Some(&name)).await?),
            None => None,
        };
        Ok(Box::new(BorrowerSession { session: self.sink.open(job).await?, lender }))
    }

    fn as_stored(&self) -> AsStored {
        self.sink.as_stored()
    }

    fn checkpoints(&mut self) -> Option<&mut dyn CheckpointStore> {
        Some(self)
    }
}

#[async_trait]
impl CheckpointStore for Borrower {
    async fn checkpoint(&mut self, job: &str) -> Result<StoredCheckpoint> {
        let name = self.stored_name(job);
        self.store()?.checkpoint(&name).await
    }

    async fn fence(&mut self, job: &str) -> Result<()> {
        let name = self.stored_name(job);
        self.store()?.fence(&name).await
    }

    async fn post(&mut self, list: &str, entries: &StoredCheckpoint) -> Result<()> {
        let name = self.stored_name(list);
        self.store()?.post(&name, entries).await
    }
}

#[async_trait]
impl Session for BorrowerSession {
    async fn writer(&mut self) -> Result<Box<dyn Writer>> {
        self.session.writer().await
    }

    async fn backfill_writers(&mut self, parallelism: usize) -> Result<Vec<Box<dyn Writer>>> {
        self.session.backfill_writers(parallelism).await
    }

    async fn commit(&mut self, entries: &StoredCheckpoint) -> Result<()> {
        self.session.commit(entries).await?;
        let Some(lender) = &mut self.lender else { return Ok(()) };
        lender.commit(entries).await
    }

    async fn check_lease(&mut self) -> Result<()> {
        let Some(lender) = &mut self.lender else { return Ok(()) };
        lender.check_lease().await
    }

    async fn close(self: Box<Self>) -> Result<()> {
        let closed = self.session.close().await;
        let Some(lender) = self.lender else { return closed };
        lender.close().await.and(closed)
    }
}
