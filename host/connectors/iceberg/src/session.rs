//! One job's writing. Writers leave layers, which a commit lays over each table as it then is.

use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use millrace_model::{Position, Session, StoredCheckpoint, TableId, Writer};

use crate::catalog::Loaded;
use crate::checkpoint::Lease;
use crate::contents::Contents;
use crate::layers::{Layer, Layers};
use crate::snapshot::after_conflict;
use crate::writer::{ChangeWriter, CopyWriter};
use crate::{CONCURRENCY, Lake};

pub(crate) struct IcebergSession {
    lake: Arc<Lake>,
    lease: Option<Lease>,
    layers: Layers,
    position: Option<String>,
}

impl IcebergSession {
    pub(crate) async fn open(lake: Arc<Lake>, job: Option<&str>) -> Result<Self> {
        let lease = match job {
            Some(job) => Some(Lease::take(&lake, job).await?),
            None => None,
        };
        Ok(IcebergSession { lake, lease, layers: Layers::default(), position: None })
    }

    /// Comes between reading a table and committing to it. A run that takes over later either finds
    /// this one's snapshot, or makes its commit fail.
    async fn ensure_leased(&self) -> Result<()> {
        match &self.lease {
            Some(lease) => lease.check(&self.lake).await.map(drop),
            None => Ok(()),
        }
    }

    async fn commit_table(
        &self,
        id: TableId,
        mut found: Option<Loaded>,
        layers: Vec<Arc<Layer>>,
    ) -> Result<()> {
        let notes = [
            ("millrace.job", self.lease.as_ref().map(|lease| lease.job.clone())),
            ("millrace.position", self.position.clone()),
        ];
        let (notes, mut attempts) =
            (Vec::from_iter(notes.into_iter().filter_map(|(key, value)| Some((key, value?)))), 0);
        loop {
            let is_same = |loaded: &Loaded| {
                layers.iter().all(|layer| {
                    layer.version == (loaded.metadata.uuid(), loaded.metadata.current_schema_id())
                })
            };
            let table = found
                .filter(is_same)
                .with_context(|| format!("another writer has dropped or altered {id}"))?;
            let mut contents = Contents::read(&self.lake, table).await?;
            contents.overlay(&layers).await?;
            contents.compact().await?;
            if contents.commit(&notes).await? {
                return Ok(());
            }
            after_conflict(&id, &mut attempts).await?;
            found = self.lake.catalog.load(&id).await?;
            self.ensure_leased().await?;
        }
    }
}

#[async_trait]
impl Session for IcebergSession {
    async fn backfill_writers(&mut self, parallelism: usize) -> Result<Vec<Box<dyn Writer>>> {
        Ok((0..parallelism)
            .map(|_| Box::new(CopyWriter::new(self.lake.clone(), self.layers.clone())) as _)
            .collect())
    }

    async fn writer(&mut self) -> Result<Box<dyn Writer>> {
        Ok(Box::new(ChangeWriter::new(self.lake.clone(), self.layers.clone())))
    }

    fn note_position(&mut self, position: &Position) {
        self.position = Some(position.to_string());
    }

    async fn commit(&mut self, entries: &StoredCheckpoint) -> Result<()> {
        let (layers, this) = (self.layers.take(), &*self);
        if !layers.is_empty() {
            let tables = self.lake.tables(layers.keys().cloned().collect()).await?;
            self.ensure_leased().await?;
            let commits = layers
                .into_iter()
                .zip(tables)
                .map(|((id, layers), table)| this.commit_table(id, table, layers));
            stream::iter(Vec::from_iter(commits))
                .buffer_unordered(CONCURRENCY)
                .try_collect::<()>()
                .await?;
        }
        match &self.lease {
            Some(lease) => lease.store(&self.lake, entries).await,
            None => Ok(()),
        }
    }

    async fn check_lease(&mut self) -> Result<()> {
        self.ensure_leased().await
    }

    async fn close(self: Box<Self>) -> Result<()> {
        for layer in self.layers.take().values().flatten() {
            layer
                .storage
                .discard(layer.files.iter().map(|file| file.entry.file_path().into()).collect())
                .await;
        }
        Ok(())
    }
}
