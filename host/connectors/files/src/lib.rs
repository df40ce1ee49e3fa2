//! Files as a sink, on a local disk or in S3. Table `db.t` is the folder `PATH/db/t/`, and a job's
//! files appear there only when it commits.

mod change_log;
mod compaction;
mod folders;
mod format;
mod saving;
mod staging_store;
mod store;
mod views;
mod writer;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use millrace_model::{
    Alteration, AsStored, Browse, Capabilities, Catalog, CheckpointStore, Confinement, Connector,
    Folders, JobFacts, Key, OptionKind, Options, Outline, Placement, Scan, Session, Sieve, Sink,
    Spec, Staging, StoredCheckpoint, Table, TableId, Visit,
};
use tokio::task::block_in_place;

pub use self::format::FileType;
use self::format::Format;
pub use self::staging_store::open_staging_store;
use self::store::{Rename, Store, Transaction};
use self::writer::{Created, FileSession, Output};

const FILE_BYTES: Key<u64> = Key::bytes("file-size").or("256MB");
/// How many requests go to a store at once.
const CONCURRENCY: usize = 16;

#[async_trait]
impl Connector<dyn Sink> for FileType {
    fn spec(&self) -> Spec {
        millrace_net::with_s3_keys(Spec::new(self.name()), Confinement::S3_KEYS)
            .explained(include_str!("keys.txt"))
            .with(OptionKind::Address, &["path"])
            .with_typed(&[&FILE_BYTES])
            .with_typed(self.keys())
            .asking(&[("path", "lake")])
            .with_output(|_| Some("path"))
    }

    async fn connect(&self, options: &Options, job: &JobFacts) -> Result<Box<dyn Sink>> {
        Ok(Box::new(FileSink {
            format: Format::read(*self, options)?,
            file_bytes: FILE_BYTES.read(options)?,
            store: store::open(options).await?,
            is_change_log: job.reads_log,
            base: options.base(),
            created: Created::default(),
        }))
    }
}

#[derive(Clone)]
struct FileSink {
    store: Arc<dyn Store>,
    format: Format,
    file_bytes: u64,
    /// The files have the columns of [`change_log`] after the table's own.
    is_change_log: bool,
    /// The folder of the pipeline file.
    base: PathBuf,
    created: Created,
}

impl FileSink {
    async fn begin(&self, job: Option<&str>) -> Result<Box<dyn Transaction>> {
        let transaction = self.store.begin(job.map(|job| (job, self.job_file(job)))).await;
        transaction.with_context(|| format!("cannot write to {}", self.location()))
    }

    /// With a `held_folder`, committed files wait there.
    async fn session(
        &self,
        job: Option<&str>,
        held_folder: Option<String>,
    ) -> Result<Box<dyn Session>> {
        Ok(Box::new(FileSession::new(Output {
            transaction: self.begin(job).await?,
            format: self.format.clone(),
            file_bytes: self.file_bytes,
            is_change_log: self.is_change_log,
            created: self.created.clone(),
            held_folder,
            started: Default::default(),
            staged: Default::default(),
        })))
    }

    /// Jobs in different formats may share a path.
    fn job_file(&self, job: &str) -> String {
        format!("{}/{}.{}.json", store::JOBS, folders::escape(job), self.format.extension())
    }

    /// A table's data files, the oldest first.
    async fn data_files(&self, folder: &str) -> Result<Vec<String>> {
        let mut files = self.store.list(folder).await?;
        files.retain(|path| folders::is_data(path, self.format.extension()));
        files.sort_by(|a, b| folders::file_name(a).cmp(folders::file_name(b)));
        Ok(files)
    }
}

#[async_trait]
impl Sink for FileSink {
    fn location(&self) -> String {
        format!("{} at {}", self.format.name(), self.store.root())
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            custom_key: Some(Capabilities::CUSTOM_COMMAND),
            swaps: self.store.can_exchange(),
            partitions: true,
            refuses_second_run: self.store.can_exchange(),
            history: self.is_change_log.then_some("the change log's files"),
            // Each commit makes files.
            commit_interval: Duration::from_secs(30),
            ..Capabilities::APPEND_ONLY
        }
    }

    fn design(&self, table: &Table) -> Result<Placement> {
        let (name, table) = (folders::folder(&table.id)?, table.in_unicode());
        if self.is_change_log {
            change_log::check_names(&table)?;
        }
        let layout =
            self.format.describe(&change_log::file_schema(&table.schema, self.is_change_log));
        Ok(Placement::new(table, name, vec![layout]))
    }

    async fn create(&mut self, placements: &[Placement]) -> Result<()> {
        let (store, missing) = (
            &self.store,
            Vec::from_iter(placements.iter().filter(|placement| !placement.exists).cloned()),
        );
        let folders: Vec<_> = missing.iter().map(|placement| Ok(placement.name.clone())).collect();
        stream::iter(folders)
            .try_for_each_concurrent(
                CONCURRENCY,
                |folder| async move { store.create(&folder).await },
            )
            .await?;
        self.created.lock().unwrap_or_else(PoisonError::into_inner).extend(missing);
        Ok(())
    }

    async fn open(&mut self, job: Option<&str>) -> Result<Box<dyn Session>> {
        self.session(job, None).await
    }

    fn as_stored(&self) -> AsStored {
        let format = self.format.clone();
        Arc::new(move |data_type, text| format.as_stored(data_type, text))
    }

    fn catalog(&mut self) -> Option<&mut dyn Catalog> {
        Some(self)
    }

    fn checkpoints(&mut self) -> Option<&mut dyn CheckpointStore> {
        Some(self)
    }

    fn scanner(&self) -> Option<Box<dyn Scan>> {
        Some(Box::new(self.clone()))
    }

    fn folders(&mut self) -> Option<&mut dyn Folders> {
        Some(self)
    }

    fn staging(&mut self) -> Option<&mut dyn Staging> {
        Some(self)
    }
}

#[async_trait]
impl Browse for FileSink {
    async fn list(&mut self) -> Result<BTreeMap<String, Vec<String>>> {
        let mut databases = BTreeMap::new();
        for database in
            self.store.folders("").await?.into_iter().filter(|name| !name.starts_with('.'))
        {
            let tables = self.store.folders(&database).await?;
            databases.insert(
                folders::unescape(&database),
                tables.iter().map(|name| folders::unescape(name)).collect(),
            );
        }
        Ok(databases)
    }

    /// By the newest file.
    async fn outline(&mut self, table: &TableId) -> Result<Option<Outline>> {
        let folder = folders::folder(table)?;
        let _hold = self.store.hold(&folder).await?;
        let Some(path) = self.data_files(&folder).await?.pop() else {
            return Ok(self.store.exists(&folder).await?.then(Outline::default));
        };
        let file = self.store.fetch(&path).await?;
        let columns = block_in_place(|| self.format.outline(file))
            .with_context(|| format!("cannot read {path}"))?;
        Ok(Some(Outline { columns, key: Vec::new() }))
    }
}

#[async_trait]
impl Catalog for FileSink {
    async fn exist(&mut self, tables: &[TableId]) -> Result<Vec<bool>> {
        self.store.check().await?;
        let folders = tables.iter().map(folders::folder).collect::<Result<Vec<_>, _>>()?;
        let store = &self.store;
        stream::iter(folders)
            .map(|folder| async move { store.exists(&folder).await })
            .buffered(CONCURRENCY)
            .try_collect()
            .await
    }

    async fn have_rows(&mut self, tables: &[TableId]) -> Result<Vec<bool>> {
        let mut answers = Vec::new();
        for id in tables {
            answers.push(
                self.data_files(&folders::folder(id)?)
                    .await?
                    .iter()
                    .any(|path| !folders::is_placeholder(path)),
            );
        }
        Ok(answers)
    }

    async fn check(&mut self, steps: &[Alteration]) -> Result<()> {
        for step in steps {
            self.doomed_files(step).await?;
        }
        Ok(())
    }

    async fn alter(&mut self, alteration: &Alteration) -> Result<()> {
        self.take_step(alteration).await
    }
}

#[async_trait]
impl CheckpointStore for FileSink {
    async fn checkpoint(&mut self, job: &str) -> Result<StoredCheckpoint> {
        self.store.checkpoint(&self.job_file(job)).await
    }

    /// Unlike a job's commit, this gives no new table its first file.
    async fn post(&mut self, job: &str, entries: &StoredCheckpoint) -> Result<()> {
        let transaction = self.begin(Some(job)).await?;
        let committed = transaction.commit(Vec::new(), entries).await;
        transaction.close().await.and(committed)
    }
}

#[async_trait]
impl Scan for FileSink {
    async fn scan(&mut self, placement: &Placement, visit: &mut Visit<'_>) -> Result<()> {
        self.read(placement, None, visit).await
    }

    fn sieves(&self) -> bool {
        matches!(self.format, Format::Parquet(_))
    }

    async fn scan_sieved(
        &mut self,
        placement: &Placement,
        sieve: &Arc<Sieve>,
        visit: &mut Visit<'_>,
    ) -> Result<()> {
        self.read(placement, Some(sieve), visit).await
    }
}

impl FileSink {
    async fn read(
        &self,
        placement: &Placement,
        sieve: Option<&Arc<Sieve>>,
        visit: &mut Visit<'_>,
    ) -> Result<()> {
        let schema = change_log::file_schema(&placement.table.schema, self.is_change_log);
        let mut visit = |cells| match self.is_change_log {
            true => visit(change_log::scanned_row(cells)),
            false => visit(cells.into()),
        };
        let _hold = self.store.hold(&placement.name).await?;
        for path in self.data_files(&placement.name).await? {
            let file = self.store.fetch(&path).await?;
            block_in_place(|| self.format.scan(file, &schema, sieve, &mut visit))
                .with_context(|| format!("cannot read {path}"))?;
        }
        Ok(())
    }
}

#[async_trait]
impl Staging for FileSink {
    async fn open_staged(&mut self, job: &str, stage: &str) -> Result<Box<dyn Session>> {
        self.session(Some(job), Some(folders::held_folder(stage, self.format.extension()))).await
    }

    async fn release(&mut self, stage: &str, publishes: bool) -> Result<()> {
        let folder = folders::held_folder(stage, self.format.extension());
        let mut files = self.store.list(&folder).await?;
        if publishes {
            let renames = files.drain(..).filter_map(|from| {
                Some(Rename { to: folders::released(&folder, &from)?.into(), from })
            });
            self.store.rename(renames.collect()).await?;
        }
        self.store.remove(&folder, files, true).await
    }
}
