//! Doris and StarRocks as sinks. Tables are made and read over the MySQL protocol, and rows go in by
//! Stream Load. A commit loads each table's rows, and then the job's checkpoint.

mod alter;
mod checkpoint;
mod frontend;
mod kind;
mod layout;
mod run;
mod settings;
mod stream_load;
mod writer;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use millrace_model::{
    Alteration, AsStored, Browse, Capabilities, Catalog, CheckpointStore, Connector, Delivery,
    JobFacts, Options, Outline, OutlineColumn, Placement, Scan, Session, Sink, Spec,
    StoredCheckpoint, Table, TableId, Visit,
};
use millrace_sql::Quote;

use self::frontend::Frontend;
use self::layout::Layout;
use self::settings::Settings;
use self::stream_load::Loader;
use self::writer::DorisSession;

const QUOTE: Quote = Quote('`');

/// StarRocks began as a fork of Doris, and they still differ only in details.
#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    Doris,
    StarRocks,
}

/// What all of a sink's parts share.
struct Cluster {
    frontend: Frontend,
    loader: Loader,
    layout: Layout,
    settings: Settings,
}

#[async_trait]
impl Connector<dyn Sink> for Dialect {
    fn spec(&self) -> Spec {
        settings::spec(*self)
    }

    async fn connect(&self, options: &Options, _: &JobFacts) -> Result<Box<dyn Sink>> {
        let (settings, layout) = settings::read(*self, options.clone())?;
        let (frontend, loader) =
            (Frontend::connect(&settings).await?, Loader::new(&settings).await?);
        Ok(Box::new(DorisSink(Cluster { frontend, loader, layout, settings }.into())))
    }
}

struct DorisSink(Arc<Cluster>);

#[async_trait]
impl Sink for DorisSink {
    fn location(&self) -> String {
        self.0.frontend.location.clone()
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            delivery: Delivery::AtLeastOnce,
            commit_interval: self.0.settings.commit_interval,
            // A database's name must start with a letter.
            archive: "millrace_archive",
            refuses_second_run: false,
            // StarRocks can only exchange two tables, which a run after a crash would undo.
            swaps: self.0.settings.dialect == Dialect::Doris,
            ..Capabilities::DATABASE
        }
    }

    fn design(&self, table: &Table) -> Result<Placement> {
        let create = self.0.layout.create(&table.id, &self.0.layout.design(table)?);
        let ddl = vec![
            format!("CREATE DATABASE IF NOT EXISTS {}", QUOTE.name(&table.id.database)),
            create,
        ];
        Ok(Placement::new(table.in_unicode(), self.0.frontend.compared(&table.id).to_string(), ddl))
    }

    async fn create(&mut self, placements: &[Placement]) -> Result<()> {
        for placement in placements.iter().filter(|placement| !placement.exists) {
            for statement in &placement.ddl {
                self.0.frontend.change(&placement.table.id, statement).await?;
            }
        }
        Ok(())
    }

    async fn open(&mut self, job: Option<&str>) -> Result<Box<dyn Session>> {
        Ok(Box::new(DorisSession::open(self.0.clone(), job).await?))
    }

    fn as_stored(&self) -> AsStored {
        let zero_dates = self.0.layout.zero_dates;
        Arc::new(move |data_type, text| zero_dates.as_stored(data_type, text))
    }

    fn catalog(&mut self) -> Option<&mut dyn Catalog> {
        Some(self)
    }

    fn checkpoints(&mut self) -> Option<&mut dyn CheckpointStore> {
        Some(self)
    }

    fn scanner(&self) -> Option<Box<dyn Scan>> {
        Some(Box::new(DorisSink(self.0.clone())))
    }
}

#[async_trait]
impl Browse for DorisSink {
    async fn list(&mut self) -> Result<BTreeMap<String, Vec<String>>> {
        let mut databases = BTreeMap::new();
        for name in self.0.frontend.databases().await? {
            databases.insert(name.clone(), self.0.frontend.tables(&name).await?);
        }
        Ok(databases)
    }

    async fn outline(&mut self, table: &TableId) -> Result<Option<Outline>> {
        Ok(self.0.frontend.find(table).await?.map(|found| Outline {
            key: found.key(),
            columns: found
                .columns
                .into_iter()
                .map(|field| OutlineColumn {
                    name: field.name,
                    r#type: field.declared,
                    nullable: field.nullable,
                })
                .collect(),
        }))
    }
}

#[async_trait]
impl Catalog for DorisSink {
    async fn exist(&mut self, tables: &[TableId]) -> Result<Vec<bool>> {
        self.0.frontend.exist(tables).await
    }

    async fn have_rows(&mut self, tables: &[TableId]) -> Result<Vec<bool>> {
        let mut answers = Vec::new();
        for id in tables {
            answers.push(
                !self
                    .0
                    .frontend
                    .query(&format!("SELECT 1 FROM {} LIMIT 1", QUOTE.table(id)))
                    .await?
                    .is_empty(),
            );
        }
        Ok(answers)
    }

    async fn size(&mut self, table: &TableId) -> Result<Option<u64>> {
        let table = self.0.frontend.stored_id(table);
        let [database, table] =
            [&table.database, &table.table].map(|name| kind::literal(Some(name)));
        let query = format!(
            "SELECT DATA_LENGTH FROM information_schema.tables WHERE TABLE_SCHEMA = {database} AND TABLE_NAME = {table}"
        );
        let rows = self.0.frontend.query(&query).await?;
        Ok(rows.first().and_then(|row| row.values().next()?.parse().ok()))
    }

    async fn place(&mut self, tables: &[Table]) -> Result<Vec<Placement>> {
        let exist =
            self.exist(&Vec::from_iter(tables.iter().map(|table| table.id.clone()))).await?;
        let mut placements = Vec::new();
        for (table, exists) in tables.iter().zip(exist) {
            let mut placement = Placement { exists, ..self.design(table)? };
            if exists {
                let actual = self.0.frontend.describe(&table.id).await?;
                placement.warnings = self.0.layout.adopt(table, &actual, &self.location())?;
            }
            placements.push(placement);
        }
        Ok(placements)
    }

    async fn alter(&mut self, alteration: &Alteration) -> Result<()> {
        self.0.take_step(alteration).await
    }
}

#[async_trait]
impl CheckpointStore for DorisSink {
    async fn checkpoint(&mut self, job: &str) -> Result<StoredCheckpoint> {
        checkpoint::read(&self.0, job).await
    }
}

#[async_trait]
impl Scan for DorisSink {
    async fn scan(
        &mut self,
        Placement { table, .. }: &Placement,
        visit: &mut Visit<'_>,
    ) -> Result<()> {
        let query =
            format!("SELECT {} FROM {}", QUOTE.columns(&table.schema), QUOTE.table(&table.id));
        let restore = |cells: Vec<Option<Vec<u8>>>| {
            let restored = cells
                .into_iter()
                .zip(&table.schema.columns)
                .map(|(cell, column)| Some(kind::restore(cell?, &column.data_type)));
            visit(Vec::from_iter(restored).into())
        };
        // On a connection of its own, since the job goes on using the sink's.
        Frontend::connect(&self.0.settings)
            .await?
            .stream(&query, restore)
            .await
            .with_context(|| format!("cannot read {}", table.id))
    }
}
