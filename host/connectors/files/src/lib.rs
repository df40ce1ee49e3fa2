//! Files as a sink, on a local disk or in S3. Table `db.t` is the folder `PATH/db/t/`, and a job's
//! files appear there only when it commits.

mod folders;
mod format;
mod saving;
mod shelf;
mod store;
mod writer;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use millrace_model::{
    Abilities, Alteration, Browse, Catalog, Confinement, Diagnostic, Entries, Load, LogicalType,
    Options, Outline, Placement, Sink, Table, TableId, Visit,
};
use tokio::task::block_in_place;

pub use self::format::FileType;
use self::format::Format;
pub use self::shelf::open_shelf;
use self::store::{Rename, Store};
use self::writer::{Created, FileLoad};

/// How many requests go to a store at once.
const CONCURRENCY: usize = 16;

pub struct FileSink {
    store: Arc<dyn Store>,
    format: Format,
    file_bytes: u64,
    /// The folder of the pipeline file.
    base: PathBuf,
    created: Created,
}

impl FileSink {
    pub fn keys(file_type: FileType) -> Vec<&'static str> {
        [&["path", "file-size"], file_type.keys(), Confinement::S3_KEYS].concat()
    }

    /// `common` are the keys of `options` that are not the connector's.
    pub fn new(
        file_type: FileType,
        options: &Options,
        common: &[&str],
    ) -> Result<Self, Diagnostic> {
        options.allow(&[common, &Self::keys(file_type)])?;
        let (format, file_bytes) =
            (Format::read(file_type, options)?, options.bytes("file-size")?.unwrap_or(256 << 20));
        Ok(FileSink {
            store: store::open(options)?,
            format,
            file_bytes,
            base: options.base(),
            created: Created::default(),
        })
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
impl Browse for FileSink {
    fn location(&self) -> String {
        format!("{} at {}", self.format.name(), self.store.root())
    }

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

    fn design(&self, table: &Table) -> Result<Placement> {
        let (name, table) = (folders::folder(&table.id)?, table.in_unicode());
        let layout = self.format.describe(&table.schema);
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
impl Sink for FileSink {
    fn abilities(&self) -> Abilities {
        Abilities {
            appends: true,
            custom_key: Abilities::CUSTOM_COMMAND,
            swaps: self.store.can_exchange(),
            partitions: true,
            // Each commit makes files.
            commit_interval: Duration::from_secs(30),
            ..Abilities::DATABASE
        }
    }

    async fn scan(&mut self, placement: &Placement, visit: &mut Visit<'_>) -> Result<()> {
        for path in self.data_files(&placement.name).await? {
            let file = self.store.fetch(&path).await?;
            block_in_place(|| self.format.scan(file, &placement.table.schema, visit))
                .with_context(|| format!("cannot read {path}"))?;
        }
        Ok(())
    }

    fn as_stored(&self, data_type: &LogicalType, text: &mut Option<Vec<u8>>) {
        self.format.as_stored(data_type, text);
    }

    async fn progress(&mut self, job: &str) -> Result<Entries> {
        self.store.progress(&self.job_file(job)).await
    }

    async fn open(&mut self, job: Option<&str>) -> Result<Box<dyn Load>> {
        let session = self.store.begin(job.map(|job| (job, self.job_file(job)))).await;
        let session = session.with_context(|| format!("cannot write to {}", self.location()))?;
        Ok(Box::new(FileLoad::new(
            session,
            self.format.clone(),
            self.file_bytes,
            self.created.clone(),
        )))
    }

    async fn release(&mut self, hold: &str, publishes: bool) -> Result<()> {
        let folder = folders::held_folder(hold, self.format.extension());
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
