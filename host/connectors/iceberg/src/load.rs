//! One job's writing. Writers leave layers, which a commit lays over each table as it then is.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use iceberg::spec::{DataFile, NestedFieldRef};
use millrace_model::{Entries, Load, Position, TableId, Writer};
use uuid::Uuid;

use crate::catalog::Loaded;
use crate::contents::{Contents, Member};
use crate::keys::{Keys, Span};
use crate::progress::Claim;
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

pub(crate) struct IcebergLoad {
    lake: Arc<Lake>,
    claim: Option<Claim>,
    layers: Layers,
    position: Option<String>,
}

impl IcebergLoad {
    pub(crate) async fn open(lake: Arc<Lake>, job: Option<&str>) -> Result<Self> {
        let claim = match job {
            Some(job) => Some(Claim::take(&lake, job).await?),
            None => None,
        };
        Ok(IcebergLoad { lake, claim, layers: Layers::default(), position: None })
    }

    /// Comes between reading a table and committing to it. A run that takes over later either finds
    /// this one's snapshot, or makes its commit fail.
    async fn check_claim(&self) -> Result<()> {
        match &self.claim {
            Some(claim) => claim.check(&self.lake).await.map(drop),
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
            ("millrace.job", self.claim.as_ref().map(|own| own.job.clone())),
            ("millrace.position", self.position.clone()),
        ];
        let (notes, mut attempts) =
            (Vec::from_iter(notes.into_iter().filter_map(|(key, own)| Some((key, own?)))), 0);
        loop {
            let is_same = |own: &Loaded| {
                layers.iter().all(|layer| {
                    layer.version == (own.metadata.uuid(), own.metadata.current_schema_id())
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
            self.check_claim().await?;
        }
    }
}

#[async_trait]
impl Load for IcebergLoad {
    async fn writers(&mut self, parallelism: usize) -> Result<Vec<Box<dyn Writer>>> {
        Ok((0..parallelism)
            .map(|_| Box::new(CopyWriter::new(self.lake.clone(), self.layers.clone())) as _)
            .collect())
    }

    async fn atomic_writer(&mut self) -> Result<Box<dyn Writer>> {
        Ok(Box::new(ChangeWriter::new(self.lake.clone(), self.layers.clone())))
    }

    fn note_position(&mut self, position: &Position) {
        self.position = Some(position.to_string());
    }

    async fn commit(&mut self, entries: &Entries) -> Result<()> {
        let (layers, this) = (std::mem::take(&mut *self.layers.lock()), &*self);
        if !layers.is_empty() {
            let tables = self.lake.tables(layers.keys().cloned().collect()).await?;
            self.check_claim().await?;
            let commits = layers
                .into_iter()
                .zip(tables)
                .map(|((id, layers), table)| this.commit_table(id, table, layers));
            stream::iter(Vec::from_iter(commits))
                .buffer_unordered(CONCURRENCY)
                .try_collect::<()>()
                .await?;
        }
        match &self.claim {
            Some(claim) => claim.store(&self.lake, entries).await,
            None => Ok(()),
        }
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
