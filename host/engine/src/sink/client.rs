//! The connection to one sink. It stands in for each optional trait that the sink lacks.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use millrace_model::{
    Alteration, AsStored, Catalog, Diagnostic, ErrorKind, Folders, Handover, LogicalType,
    Placement, Position, Retractor, Scan, Session, Sink, StoredCheckpoint, Table, TableId, Writer,
};
use serde::de::DeserializeOwned;
use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::parallel::ParallelWriter;
use crate::history::History;
use crate::operators::PlacedTarget;
use crate::runtime::Metrics;

/// How long processes that start together may get in each other's way.
const CONTENTION: Duration = Duration::from_secs(8);
/// How long a failed run asks whether it has been taken over. The sink itself may be the failure.
const LEASE_CHECK: Duration = Duration::from_secs(5);

pub(crate) struct SinkClient {
    sink: Box<dyn Sink>,
    as_stored: AsStored,
    pub(crate) has_catalog: bool,
    pub(crate) keeps_checkpoints: bool,
    pub(crate) can_scan: bool,
    /// The sink is the source's own server.
    pub(crate) is_at_source: bool,
    /// From the moment that the run has opened the sink: the session, and its writer of changes.
    open: Option<(Box<dyn Session>, Box<dyn Writer>)>,
    /// Tells this process from those it contends with, so that they pause for different times.
    process_name: String,
    metrics: Arc<Metrics>,
}

impl SinkClient {
    pub(crate) fn new(
        mut sink: Box<dyn Sink>,
        source_identity: &str,
        process_name: String,
        metrics: Arc<Metrics>,
    ) -> Self {
        SinkClient {
            as_stored: sink.as_stored(),
            has_catalog: sink.catalog().is_some(),
            keeps_checkpoints: sink.checkpoints().is_some(),
            can_scan: sink.scanner().is_some(),
            is_at_source: sink
                .catalog()
                .is_some_and(|catalog| catalog.server_identity() == Some(source_identity)),
            sink,
            open: None,
            process_name,
            metrics,
        }
    }

    pub(crate) fn location(&self) -> String {
        self.sink.location()
    }

    pub(crate) fn as_stored(&self, data_type: &LogicalType, text: &mut Option<Vec<u8>>) {
        (self.as_stored)(data_type, text);
    }

    pub(crate) fn design(&self, table: &Table) -> Result<Placement> {
        self.sink.design(table)
    }

    pub(crate) async fn place(&mut self, tables: &[Table]) -> Result<Vec<Placement>> {
        match self.sink.catalog() {
            Some(catalog) => catalog.place(tables).await,
            None => tables.iter().map(|table| self.sink.design(table)).collect(),
        }
    }

    pub(crate) async fn exist(&mut self, tables: &[TableId]) -> Result<Vec<bool>> {
        match self.sink.catalog() {
            Some(catalog) => catalog.exist(tables).await,
            None => Ok(vec![false; tables.len()]),
        }
    }

    /// `tables` exist.
    pub(crate) async fn have_rows(&mut self, tables: &[TableId]) -> Result<Vec<bool>> {
        if tables.is_empty() { Ok(Vec::new()) } else { self.catalog()?.have_rows(tables).await }
    }

    pub(crate) async fn check(&mut self, steps: &[Alteration]) -> Result<()> {
        self.catalog()?.check(steps).await
    }

    pub(crate) async fn check_archive(&mut self, table: &TableId) -> Result<()> {
        self.catalog()?.check_archive(table).await
    }

    pub(crate) async fn alter(&mut self, step: &Alteration) -> Result<()> {
        self.metrics.clone().however_long(self.catalog()?.alter(step)).await
    }

    /// Gives warnings.
    pub(crate) async fn build_indexes(&mut self, tables: &[Table]) -> Result<Vec<String>> {
        match self.sink.catalog().filter(|_| !tables.is_empty()) {
            Some(catalog) => self.metrics.however_long(catalog.build_indexes(tables)).await,
            None => Ok(Vec::new()),
        }
    }

    pub(crate) fn handover(&mut self) -> Option<&mut dyn Handover> {
        self.sink.handover()
    }

    pub(crate) fn folders(&mut self) -> Option<&mut dyn Folders> {
        self.sink.folders()
    }

    pub(crate) async fn create(&mut self, placements: &[Placement]) -> Result<()> {
        self.metrics.however_long(self.sink.create(placements)).await
    }

    fn catalog(&mut self) -> Result<&mut dyn Catalog> {
        self.sink.catalog().context("the sink cannot look at or change its tables")
    }

    pub(crate) async fn size(&mut self, table: &TableId) -> Result<Option<u64>> {
        self.catalog()?.size(table).await
    }

    pub(super) fn scanner(&self) -> Result<Box<dyn Scan>> {
        self.sink.scanner().context("the sink keeps no rows")
    }

    /// It gives the target's present rows, or its change log.
    pub(crate) fn scanner_of(&self, placed: &PlacedTarget) -> Result<Box<dyn Scan>> {
        let whole = self.scanner()?;
        Ok(match &placed.history {
            Some(history) => history.scanner(whole),
            None => whole,
        })
    }

    pub(crate) fn history(
        &self,
        stored: Placement,
        varies: Vec<bool>,
        folder: &Path,
    ) -> Result<History> {
        Ok(History::new(stored, varies, self.as_stored.clone(), (self.scanner()?, folder.into())))
    }

    /// What has been committed under this name.
    pub(crate) async fn read_checkpoint(&mut self, name: &str) -> Result<StoredCheckpoint> {
        match self.sink.checkpoints() {
            Some(store) => store.checkpoint(name).await,
            None => Ok(StoredCheckpoint::new()),
        }
    }

    /// The entries of a list whose values are JSON with a `format_version`. `what` names the list.
    pub(crate) async fn read_list<T: DeserializeOwned>(
        &mut self,
        name: &str,
        what: &str,
        format_version: u64,
    ) -> Result<Vec<(String, T)>> {
        let (entries, what) =
            (self.read_checkpoint(name).await?, format!("{what} in {}", self.location()));
        let damaged = || {
            Diagnostic::new(format!("{what} is damaged"))
                .help(format!("remove the progress of `{name}` there"))
        };
        let parse = |(name, text): (String, String)| {
            let json: serde_json::Value = serde_json::from_str(&text).with_context(damaged)?;
            Diagnostic::check_format(&what, json["format_version"].as_u64(), format_version)?;
            Ok((name, serde_json::from_value(json).with_context(damaged)?))
        };
        entries.into_iter().map(parse).collect()
    }

    /// Commits entries of a list that several processes write.
    pub(crate) async fn post(&mut self, list: &str, entries: &StoredCheckpoint) -> Result<()> {
        let started = Instant::now();
        while let Some(store) = self.sink.checkpoints()
            && let Err(error) = store.post(list, entries).await
        {
            give_way(error, started, &self.process_name).await?;
        }
        Ok(())
    }

    /// Puts out whoever holds the lease of this name, waiting a while for one that is just ending.
    pub(crate) async fn fence(&mut self, lease: &str) -> Result<()> {
        let started = Instant::now();
        while let Err(error) = self.try_fence(lease).await {
            give_way(error, started, &self.process_name).await?;
        }
        Ok(())
    }

    pub(crate) async fn try_fence(&mut self, lease: &str) -> Result<()> {
        match self.sink.checkpoints() {
            Some(store) => store.fence(lease).await,
            None => Ok(()),
        }
    }

    /// Publishes or discards what the tasks of a split have staged.
    pub(crate) async fn release(&mut self, stage: &str, publishes: bool) -> Result<()> {
        match self.sink.staging() {
            Some(staging) => staging.release(stage, publishes).await,
            None => Ok(()),
        }
    }

    /// With a `stage`, commits stay hidden until it is released, if the sink can do that.
    pub(crate) async fn open(
        &mut self,
        lease: Option<&str>,
        stage: Option<&str>,
        position: Option<&Position>,
    ) -> Result<()> {
        let mut session = match lease.zip(stage).zip(self.sink.staging()) {
            Some(((lease, stage), staging)) => staging.open_staged(lease, stage).await?,
            None => self.sink.open(lease).await?,
        };
        position.into_iter().for_each(|position| session.note_position(position));
        let writer = session.writer().await?;
        self.open = Some((session, writer));
        Ok(())
    }

    /// Comes right after a commit.
    pub(super) async fn write_in_parallel(
        &mut self,
        count: usize,
        fewest_rows: usize,
    ) -> Result<()> {
        let (session, writer) = self.open.as_mut().context("the sink is not open")?;
        *writer = Box::new(ParallelWriter::open(session.as_mut(), count, fewest_rows).await?);
        Ok(())
    }

    pub(crate) fn session(&mut self) -> Result<&mut dyn Session> {
        Ok(self.open.as_mut().context("the sink is not open")?.0.as_mut())
    }

    pub(crate) fn retractor(&mut self) -> Result<&mut dyn Retractor> {
        self.session()?.retractor().context("the sink cannot retract rows")
    }

    pub(crate) fn writer(&mut self) -> Result<&mut dyn Writer> {
        Ok(self.open.as_mut().context("the sink is not open")?.1.as_mut())
    }

    pub(super) async fn flush_and_commit(
        &mut self,
        entries: &StoredCheckpoint,
        position: Option<&Position>,
    ) -> Result<()> {
        let committed = async {
            self.writer()?.flush().await?;
            let session = self.session()?;
            position.into_iter().for_each(|position| session.note_position(position));
            session.commit(entries).await
        };
        committed.await.with_context(|| format!("cannot commit to {}", self.location()))
    }

    /// The error that says so, if another run has taken the lease.
    pub(crate) async fn find_takeover(&mut self) -> Option<anyhow::Error> {
        let check = tokio::time::timeout(LEASE_CHECK, self.session().ok()?.check_lease());
        let error = check.await.ok()?.err()?;
        (ErrorKind::of(&error) == ErrorKind::Fenced).then_some(error)
    }

    pub(crate) async fn close(&mut self) {
        let Some((session, writer)) = self.open.take() else { return };
        drop(writer);
        if let Err(error) = session.close().await {
            tracing::warn!("cannot clean up in {}: {error:#}", self.location());
        }
    }
}

/// Waits a moment after another process has come between, or else gives the error back.
async fn give_way(error: anyhow::Error, started: Instant, process_name: &str) -> Result<()> {
    let waited = started.elapsed();
    if ErrorKind::of(&error) == ErrorKind::Fatal || waited > CONTENTION {
        return Err(error);
    }
    let jitter = xxh3_64_with_seed(process_name.as_bytes(), waited.as_nanos() as u64) % 256;
    tokio::time::sleep(Duration::from_millis(20 + jitter)).await;
    Ok(())
}
