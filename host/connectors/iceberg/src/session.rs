//! One job's writing. Writers leave layers, which a commit lays over each table as it then is.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use iceberg::spec::{DataFile, NestedFieldRef};
use millrace_model::{Position, Session, StoredCheckpoint, TableId, Writer};
use uuid::Uuid;

use crate::catalog::Loaded;
use crate::checkpoint::Lease;
use crate::contents::{Contents, Member};
use crate::keys::{Keys, Span};
use crate::rows::Reader;
use crate::snapshot::after_conflict;
use crate::writer::{ChangeWriter, CopyWriter};
use crate::{CONCURRENCY, Lake};

/// How many keys of a copy are held at a time, at about 36 bytes each.
const MOST_KEYS: usize = 3_000_000;

/// New rows, and the older ones that they replace.
pub(crate) struct Layer {
    /// The table and its schema, as they were when the files were written.
    pub(crate) version: (Uuid, i32),
    pub(crate) files: Vec<Member>,
    /// Empty for a table without a key.
    pub(crate) key: Vec<NestedFieldRef>,
    /// `None` for a copy, which replaces the keys that its files have.
    pub(crate) doomed: Option<Keys>,
}

impl Layer {
    pub(crate) fn new(
        table: &Loaded,
        key: Vec<NestedFieldRef>,
        files: Vec<DataFile>,
        doomed: Option<Keys>,
    ) -> Self {
        let metadata = &table.metadata;
        let files = files
            .into_iter()
            .map(|file| Member::added(file, metadata.default_partition_spec_id()))
            .collect();
        Layer { version: (metadata.uuid(), metadata.current_schema_id()), files, key, doomed }
    }

    /// The rows of one copy have different keys, so only files from before it are searched.
    async fn replace_older_rows(&self, contents: &mut Contents<'_>) -> Result<()> {
        let (Some(first), mut keys, is_old) =
            (self.key.first(), Keys::default(), |file: &Member| !file.is_new())
        else {
            return Ok(());
        };
        for file in &self.files {
            let span = Span::of_file(file.data(), first.id);
            if !contents
                .files
                .iter()
                .any(|old| is_old(old) && old.may_hold(span.as_ref(), first.id))
            {
                continue;
            }
            let mut reader = Reader::open(&contents.lake.storage, file.data(), &self.key).await?;
            while let Some(rows) = reader.next().await? {
                keys.add(rows.columns());
                if keys.hashes.len() >= MOST_KEYS {
                    contents.delete(&self.key, &std::mem::take(&mut keys), is_old).await?;
                }
            }
        }
        contents.delete(&self.key, &keys, is_old).await
    }
}

/// Each table's, the oldest first.
#[derive(Clone, Default)]
pub(crate) struct Layers(Arc<Mutex<BTreeMap<TableId, Vec<Arc<Layer>>>>>);

impl Layers {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<TableId, Vec<Arc<Layer>>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn add(&self, id: &TableId, layer: Layer) {
        self.lock().entry(id.clone()).or_default().push(layer.into());
    }

    pub(crate) fn of(&self, id: &TableId) -> Vec<Arc<Layer>> {
        self.lock().get(id).cloned().unwrap_or_default()
    }
}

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
            for layer in &layers {
                match &layer.doomed {
                    Some(keys) => contents.delete(&layer.key, keys, |_| true).await?,
                    None => layer.replace_older_rows(&mut contents).await?,
                }
                contents.files.extend(layer.files.iter().cloned());
            }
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
        let (layers, this) = (std::mem::take(&mut *self.layers.lock()), &*self);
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
        let layers = std::mem::take(&mut *self.layers.lock());
        let files = Vec::from_iter(
            layers
                .values()
                .flatten()
                .flat_map(|layer| &layer.files)
                .map(|file| file.entry.file_path().into()),
        );
        self.lake.storage.discard(files).await;
        Ok(())
    }
}
