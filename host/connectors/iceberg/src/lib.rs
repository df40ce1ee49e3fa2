//! Iceberg tables of format 2 as a sink. A commit gives each changed table one snapshot, and then
//! stores the job's progress.
//!
//! The `iceberg` crate gives the format: metadata, manifests, partitions and Parquet files. Its
//! catalogs take only its own transactions, which cannot delete, so the catalogs here are ours.

mod alter;
mod catalog;
mod contents;
mod expiry;
mod keys;
mod layout;
mod load;
mod partitions;
mod progress;
mod rows;
mod snapshot;
mod storage;
mod writer;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use millrace_columnar::Mapping;
use millrace_model::{
    Abilities, Alteration, Browse, Catalog, Diagnostic, Entries, Load, LogicalType, Options,
    Outline, Placement, SaveMode, Sink, Table, TableId, Visit,
};

use self::catalog::{Loaded, Metastore};
use self::contents::Contents;
use self::layout::Layout;
use self::load::IcebergLoad;
use self::partitions::Partitions;
use self::storage::Storage;

/// How many tables are worked on at once.
const CONCURRENCY: usize = 8;

/// What all of a sink's parts share.
struct Lake {
    catalog: Box<dyn Metastore>,
    storage: Arc<Storage>,
    layout: Layout,
}

impl Lake {
    async fn table(&self, id: &TableId) -> Result<Loaded> {
        self.catalog
            .load(id)
            .await?
            .with_context(|| format!("{id} is gone from {}", self.catalog.location()))
    }

    async fn tables(&self, ids: Vec<TableId>) -> Result<Vec<Option<Loaded>>> {
        stream::iter(ids)
            .map(|id| async move { self.catalog.load(&id).await })
            .buffered(CONCURRENCY)
            .try_collect()
            .await
    }
}

pub struct IcebergSink {
    lake: Arc<Lake>,
    partitions: Partitions,
}

impl IcebergSink {
    /// Those of every kind of catalog.
    pub fn keys() -> Vec<&'static str> {
        [Self::keys_for(catalog::Kind::Sql), Self::keys_for(catalog::Kind::Rest)].concat()
    }

    fn keys_for(kind: catalog::Kind) -> Vec<&'static str> {
        let own = [storage::KEYS, Mapping::KEYS, Partitions::KEYS, &["table.properties.*"]];
        [catalog::keys(kind), catalog::KEYS, &own.concat()].concat()
    }

    /// `common` are the keys of `options` that are not the connector's.
    pub async fn connect(options: &Options, common: &[&str]) -> Result<Self> {
        let (kind, mut options) = (catalog::read_kind(options)?, options.clone());
        let layout = Layout::read(&mut options)?;
        options.allow(&[common, &Self::keys_for(kind)])?;
        let (storage, partitions) =
            (Arc::new(Storage::new(&options)?), Partitions::read(&options)?);
        let catalog = catalog::open(kind, &options, storage.clone()).await?;
        Ok(IcebergSink { lake: Lake { catalog, storage, layout }.into(), partitions })
    }
}

#[async_trait]
impl Browse for IcebergSink {
    fn location(&self) -> String {
        self.lake.catalog.location()
    }

    async fn list(&mut self) -> Result<BTreeMap<String, Vec<String>>> {
        self.lake.catalog.list().await
    }

    async fn outline(&mut self, table: &TableId) -> Result<Option<Outline>> {
        Ok(self
            .lake
            .catalog
            .load(table)
            .await?
            .map(|own| layout::outline(own.metadata.current_schema())))
    }
}

#[async_trait]
impl Catalog for IcebergSink {
    async fn exist(&mut self, tables: &[TableId]) -> Result<Vec<bool>> {
        Ok(self.lake.tables(tables.into()).await?.iter().map(Option::is_some).collect())
    }

    async fn have_rows(&mut self, tables: &[TableId]) -> Result<Vec<bool>> {
        let mut answers = Vec::new();
        for id in tables {
            answers.push(
                !Contents::read(&self.lake, self.lake.table(id).await?).await?.files.is_empty(),
            );
        }
        Ok(answers)
    }

    fn design(&self, table: &Table) -> Result<Placement> {
        let table = table.in_unicode();
        let schema = self.lake.layout.schema(&table.schema)?;
        let spec = self.partitions.spec(&table.id, &schema, &[])?;
        let lines = layout::outline(&schema)
            .columns
            .into_iter()
            .map(|own| format!("{} {}", own.name, own.r#type));
        let partitions = spec.fields().iter().map(|field| format!("partitioned by {}", field.name));
        let name = table.id.to_string();
        Ok(Placement::new(table, name, lines.chain(partitions).collect()))
    }

    async fn place(&mut self, tables: &[Table]) -> Result<Vec<Placement>> {
        let found = self.lake.tables(tables.iter().map(|table| table.id.clone()).collect()).await?;
        let mut placements = Vec::new();
        for (table, found) in tables.iter().zip(found) {
            let mut placement = self.design(table)?;
            if let Some(found) = found {
                self.lake.layout.adopt(&mut placement, &found.metadata, &self.location())?;
            }
            placements.push(placement);
        }
        Ok(placements)
    }

    async fn create(&mut self, placements: &[Placement]) -> Result<()> {
        let Lake { catalog, layout, .. } = &*self.lake;
        for Placement { table, partition_keys, .. } in placements.iter().filter(|own| !own.exists) {
            let schema = layout.schema(&table.schema)?;
            let spec = self.partitions.spec(&table.id, &schema, partition_keys)?;
            catalog
                .create(&table.id, schema, spec.into_unbound(), layout.properties.clone())
                .await?;
        }
        Ok(())
    }

    async fn check(&mut self, steps: &[Alteration]) -> Result<()> {
        let cleared = steps.iter().filter(|step| step.clears()).map(|step| step.table().clone());
        for table in self.lake.tables(cleared.collect()).await?.iter().flatten() {
            layout::check_format(&table.id, &table.metadata)?;
        }
        Ok(())
    }

    async fn alter(&mut self, alteration: &Alteration) -> Result<()> {
        alter::take_step(&self.lake, alteration).await
    }
}

#[async_trait]
impl Sink for IcebergSink {
    fn abilities(&self) -> Abilities {
        use SaveMode::*;
        Abilities {
            save_modes: &[DropSchema, KeepSchemaDropData, KeepSchemaAndData, ErrorWhenExists],
            swaps: false,
            partitions: true,
            commits_whole: false,
            commit_interval: Duration::from_secs(60),
            ..Abilities::DATABASE
        }
    }

    async fn scan(&mut self, placement: &Placement, visit: &mut Visit<'_>) -> Result<()> {
        let contents =
            Contents::read(&self.lake, self.lake.table(&placement.table.id).await?).await?;
        let schema = contents.table.metadata.current_schema();
        let columns = &placement.table.schema.columns;
        let fields = columns
            .iter()
            .map(|column| layout::field(schema, &column.name).cloned())
            .collect::<Result<Vec<_>, Diagnostic>>()?;
        for file in &contents.files {
            let mut reader = rows::Reader::open(&self.lake.storage, file.data(), &fields).await?;
            while let Some(batch) = reader.next_alive(&file.deleted).await? {
                let texts = batch
                    .columns()
                    .iter()
                    .zip(columns)
                    .map(|(array, column)| layout::texts(array, &column.data_type));
                let mut texts = Vec::from_iter(
                    texts.collect::<Result<Vec<_>>>()?.into_iter().map(Vec::into_iter),
                );
                (0..batch.num_rows()).try_for_each(|_| {
                    visit(texts.iter_mut().map(|own| own.next().flatten()).collect())
                })?;
            }
        }
        Ok(())
    }

    fn as_stored(&self, data_type: &LogicalType, text: &mut Option<Vec<u8>>) {
        self.lake.layout.mapping.as_stored(data_type, text);
    }

    async fn progress(&mut self, job: &str) -> Result<Entries> {
        progress::read(&self.lake, job).await
    }

    async fn open(&mut self, job: Option<&str>) -> Result<Box<dyn Load>> {
        Ok(Box::new(IcebergLoad::open(self.lake.clone(), job).await?))
    }
}
