//! Iceberg tables of format 2 as a sink. A commit gives each changed table one snapshot, and then
//! stores the job's checkpoint.
//!
//! The `iceberg` crate gives the format: metadata, manifests, partitions and Parquet files. Its
//! catalogs take only its own transactions, which cannot delete, so the catalogs here are ours.

mod alter;
mod archive;
mod catalog;
mod checkpoint;
mod contents;
mod expiry;
mod keys;
mod layers;
mod layout;
mod overlay;
mod partitions;
mod rows;
mod session;
mod snapshot;
mod storage;
mod writer;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use millrace_model::{
    Alteration, AsStored, Browse, Capabilities, Catalog, CheckpointStore, ConnectionKeys,
    Connector, Delivery, Diagnostic, JobFacts, OptionKind, Options, Outline, Placement, Scan,
    Session, Sieve, Sink, Spec, StoredCheckpoint, Table, TableId, Visit, ZeroDates,
};

use self::catalog::{Loaded, Metastore};
use self::contents::Contents;
use self::layout::Layout;
use self::partitions::Partitions;
use self::session::IcebergSession;
use self::storage::Storage;

/// How many tables are worked on at once.
const CONCURRENCY: usize = 8;

/// What all of a sink's parts share.
struct Lake {
    catalog: Box<dyn Metastore>,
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

pub struct Iceberg;

#[async_trait]
impl Connector<dyn Sink> for Iceberg {
    fn spec(&self) -> Spec {
        let catalogs = [catalog::Kind::Sql, catalog::Kind::Rest].map(catalog::keys).concat();
        millrace_net::with_s3_keys(Spec::new("iceberg"), storage::KEYS)
            .explained(include_str!("keys.txt"))
            .with(OptionKind::Plain, &[&catalogs, Partitions::KEYS].concat())
            .with_typed(&[&catalog::KIND, &ZeroDates::KEY, &layout::TIMES])
            .with(OptionKind::Address, catalog::ADDRESSES)
            .with(OptionKind::Secret, catalog::SECRETS)
            .with(OptionKind::Secret, &["table.properties.*"])
            .asking(&[(catalog::TYPE, "sql"), (catalog::WAREHOUSE, "lake")])
            .with_connection(ConnectionKeys::Any)
            .with_output(catalog::output_key)
    }

    /// Each kind of catalog has keys that the other lacks.
    fn check_keys(&self, options: &Options, common_keys: &[&str]) -> Result<(), Diagnostic> {
        let foreign = catalog::keys(match catalog::read_kind(options)? {
            catalog::Kind::Sql => catalog::Kind::Rest,
            catalog::Kind::Rest => catalog::Kind::Sql,
        });
        let mut keys = self.spec().keys();
        keys.retain(|key| !foreign.contains(key));
        options.allow(&[common_keys, &keys])
    }

    async fn connect(&self, options: &Options, _: &JobFacts) -> Result<Box<dyn Sink>> {
        Ok(Box::new(IcebergSink::connect(options).await?))
    }
}

struct IcebergSink {
    lake: Arc<Lake>,
    partitions: Partitions,
}

impl IcebergSink {
    async fn connect(options: &Options) -> Result<Self> {
        let (kind, mut options) = (catalog::read_kind(options)?, options.clone());
        let layout = Layout::read(&mut options)?;
        let (storage, partitions) =
            (Arc::new(Storage::new(&options).await?), Partitions::read(&options)?);
        let catalog = catalog::open(kind, &options, storage).await?;
        Ok(IcebergSink { lake: Lake { catalog, layout }.into(), partitions })
    }
}

#[async_trait]
impl Sink for IcebergSink {
    fn location(&self) -> String {
        self.lake.catalog.location()
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            delivery: Delivery::AtLeastOnce,
            commit_interval: Duration::from_secs(60),
            partitions: true,
            history: Some("the table's earlier snapshots"),
            ..Capabilities::APPEND_ONLY
        }
    }

    fn design(&self, table: &Table) -> Result<Placement> {
        let table = table.in_unicode();
        let schema = self.lake.layout.schema(&table.schema)?;
        let spec = self.partitions.spec(&table.id, &schema, &[])?;
        let lines = layout::outline(&schema)
            .columns
            .into_iter()
            .map(|column| format!("{} {}", column.name, column.r#type));
        let partitions = spec.fields().iter().map(|field| format!("partitioned by {}", field.name));
        let name = table.id.to_string();
        Ok(Placement::new(table, name, lines.chain(partitions).collect()))
    }

    async fn create(&mut self, placements: &[Placement]) -> Result<()> {
        let Lake { catalog, layout, .. } = &*self.lake;
        for Placement { table, partition_keys, .. } in
            placements.iter().filter(|placement| !placement.exists)
        {
            let schema = layout.schema(&table.schema)?;
            let spec = self.partitions.spec(&table.id, &schema, partition_keys)?;
            catalog
                .create(&table.id, schema, spec.into_unbound(), layout.properties.clone())
                .await?;
        }
        Ok(())
    }

    async fn open(&mut self, job: Option<&str>) -> Result<Box<dyn Session>> {
        Ok(Box::new(IcebergSession::open(self.lake.clone(), job).await?))
    }

    fn as_stored(&self) -> AsStored {
        let mapping = self.lake.layout.mapping;
        Arc::new(move |data_type, text| mapping.as_stored(data_type, text))
    }

    fn catalog(&mut self) -> Option<&mut dyn Catalog> {
        Some(self)
    }

    fn checkpoints(&mut self) -> Option<&mut dyn CheckpointStore> {
        Some(self)
    }

    fn scanner(&self) -> Option<Box<dyn Scan>> {
        Some(Box::new(Scanner { lake: self.lake.clone() }))
    }
}

#[async_trait]
impl Browse for IcebergSink {
    async fn list(&mut self) -> Result<BTreeMap<String, Vec<String>>> {
        self.lake.catalog.list().await
    }

    async fn outline(&mut self, table: &TableId) -> Result<Option<Outline>> {
        Ok(self
            .lake
            .catalog
            .load(table)
            .await?
            .map(|loaded| layout::outline(loaded.metadata.current_schema())))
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

    async fn size(&mut self, table: &TableId) -> Result<Option<u64>> {
        let contents = Contents::read(&self.lake, self.lake.table(table).await?).await?;
        Ok(Some(contents.files.iter().map(|file| file.data().file_size_in_bytes()).sum()))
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
impl CheckpointStore for IcebergSink {
    async fn checkpoint(&mut self, job: &str) -> Result<StoredCheckpoint> {
        checkpoint::read(&self.lake, job).await
    }
}

struct Scanner {
    lake: Arc<Lake>,
}

#[async_trait]
impl Scan for Scanner {
    async fn scan(&mut self, placement: &Placement, visit: &mut Visit<'_>) -> Result<()> {
        self.read(placement, None, visit).await
    }

    fn sieves(&self) -> bool {
        true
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

impl Scanner {
    async fn read(
        &self,
        placement: &Placement,
        sieve: Option<&Sieve>,
        visit: &mut Visit<'_>,
    ) -> Result<()> {
        let contents =
            Contents::read(&self.lake, self.lake.table(&placement.table.id).await?).await?;
        let schema = contents.table.metadata.current_schema();
        let columns = &placement.table.schema.columns;
        let fields = columns
            .iter()
            .map(|column| layout::field(schema, &column.name).cloned())
            .collect::<Result<Vec<_>, Diagnostic>>()?;
        for file in &contents.files {
            let mut reader =
                rows::Reader::open(&contents.table.storage, file.data(), &fields).await?;
            while let Some(mut batch) = reader.next_alive(&file.deleted).await? {
                if let Some(sieve) = sieve
                    && let Some(column) = placement.table.schema.position(&sieve.column)
                {
                    let passes = millrace_columnar::sieved(batch.column(column), sieve);
                    batch = arrow_select::filter::filter_record_batch(&batch, &passes)?;
                }
                let texts = batch
                    .columns()
                    .iter()
                    .zip(columns)
                    .map(|(array, column)| layout::texts(array, &column.data_type));
                let mut texts = Vec::from_iter(
                    texts.collect::<Result<Vec<_>>>()?.into_iter().map(Vec::into_iter),
                );
                (0..batch.num_rows()).try_for_each(|_| {
                    visit(
                        Vec::from_iter(texts.iter_mut().map(|column| column.next().flatten()))
                            .into(),
                    )
                })?;
            }
        }
        Ok(())
    }
}
