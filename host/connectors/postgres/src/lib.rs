//! PostgreSQL as a sink. Table `db.t` is table `t` in the schema `db`.

mod alter;
mod catalog;
mod connect;
mod encode;
mod layout;
mod progress;
mod scan;
mod writer;

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::{Context, Result};
use async_trait::async_trait;
use millrace_model::{
    Abilities, Alteration, Browse, Catalog, Diagnostic, Entries, Load, LogicalType, Options,
    Outline, OutlineColumn, Placement, Sink, Table, TableId, Visit,
};
use millrace_sql::Address;
use tokio_postgres::Client;

pub use self::connect::Endpoint;
use self::connect::Plainly;
use self::layout::Layout;
use self::progress::Claim;

const QUOTE: millrace_sql::Quote = millrace_sql::Quote('"');
/// Each new table holds several locks until its transaction ends, and the server has few.
const TABLES_IN_A_TRANSACTION: usize = 100;
/// IF NOT EXISTS does not hold against another session that is creating the same.
const BEGIN_CREATING: &str = "BEGIN; SELECT pg_advisory_xact_lock(hashtext('millrace creates'), 0)";

pub struct PostgresSink {
    endpoint: Endpoint,
    client: Client,
    layout: Layout,
    schemas: BTreeSet<String>,
    progress: TableId,
}

impl PostgresSink {
    pub fn keys() -> Vec<&'static str> {
        [Address::KEYS, Layout::KEYS, &["database", "progress-schema"]].concat()
    }

    /// `common` are the keys of `options` that are not the connector's.
    pub async fn connect(options: &Options, common: &[&str]) -> Result<Self> {
        options.allow(&[common, &Self::keys()])?;
        let (layout, endpoint) = (Layout::read(options)?, Endpoint::new(options)?);
        let client = endpoint.connect().await?;
        let row = client.query_one("SELECT current_setting('transaction_read_only')::bool, ARRAY(SELECT nspname::text FROM pg_namespace)", &[]);
        let row = row.await.plainly()?;
        if row.try_get(0)? {
            return Err(Diagnostic::new(format!("{endpoint} is read-only"))
                .help("point the sink at the primary")
                .at(options.location())
                .into());
        }
        let progress = TableId::new(
            options.text("progress-schema").unwrap_or("_millrace"),
            "_millrace_progress",
        );
        Ok(PostgresSink {
            schemas: row.try_get::<_, Vec<String>>(1)?.into_iter().collect(),
            endpoint,
            client,
            layout,
            progress,
        })
    }

    fn stored(&self, tables: &[TableId]) -> Vec<TableId> {
        tables.iter().map(|id| self.layout.stored_id(id)).collect()
    }

    /// Runs `sql`, which opens a transaction, and commits it or rolls it back.
    async fn transact(&self, sql: &str) -> Result<(), tokio_postgres::Error> {
        let result = self.client.batch_execute(&format!("{sql}; COMMIT")).await;
        if result.is_err() {
            self.client.batch_execute("ROLLBACK").await?;
        }
        result
    }

    fn refuse(&self, id: &TableId, problem: &str, help: &str) -> anyhow::Error {
        Diagnostic::new(format!("cannot write {id} to {}: {problem}", self.endpoint))
            .help(help)
            .into()
    }

    async fn check_creation(&self, tables: &[TableId]) -> Result<()> {
        match catalog::uncreatable(&self.client, tables).await? {
            Some(id) => {
                let help = format!(
                    "run `GRANT CREATE ON SCHEMA {} TO ...`, or `GRANT CREATE ON DATABASE` for a new schema",
                    QUOTE.name(&id.database)
                );
                Err(self.refuse(&id, "the user may not create it", &help))
            }
            None => Ok(()),
        }
    }
}

#[async_trait]
impl Browse for PostgresSink {
    fn location(&self) -> String {
        self.endpoint.to_string()
    }

    async fn list(&mut self) -> Result<BTreeMap<String, Vec<String>>> {
        catalog::list(&self.client).await
    }

    async fn outline(&mut self, id: &TableId) -> Result<Option<Outline>> {
        let table = catalog::describe(&self.client, &[self.layout.stored_id(id)])
            .await?
            .into_values()
            .next();
        Ok(table.map(|table| Outline {
            key: table.primary_key().unwrap_or_default().into(),
            columns: table
                .columns
                .into_iter()
                .map(|own| OutlineColumn {
                    name: own.name,
                    r#type: own.declared,
                    nullable: own.nullable,
                })
                .collect(),
        }))
    }
}

#[async_trait]
impl Catalog for PostgresSink {
    async fn exist(&mut self, tables: &[TableId]) -> Result<Vec<bool>> {
        let ids = self.stored(tables);
        let found = catalog::relations(&self.client, &ids).await?;
        Ok(ids.iter().map(|id| found.contains_key(id)).collect())
    }

    async fn have_rows(&mut self, tables: &[TableId]) -> Result<Vec<bool>> {
        let mut answers = Vec::new();
        for ids in self.stored(tables).chunks(TABLES_IN_A_TRANSACTION * 10) {
            let any_row: Vec<_> =
                ids.iter().map(|id| format!("EXISTS (SELECT FROM {})", QUOTE.table(id))).collect();
            let row = self
                .client
                .query_one(&format!("SELECT ARRAY[{}]", any_row.join(", ")), &[])
                .await
                .plainly()?;
            answers.extend(row.try_get::<_, Vec<bool>>(0)?);
        }
        Ok(answers)
    }

    fn design(&self, table: &Table) -> Result<Placement> {
        let mut placement = self.layout.design(table)?;
        let schema = self.layout.stored_id(&table.id).database;
        if !self.schemas.contains(&schema) {
            placement.ddl.insert(0, format!("CREATE SCHEMA IF NOT EXISTS {}", QUOTE.name(&schema)));
        }
        Ok(placement)
    }

    async fn place(&mut self, tables: &[Table]) -> Result<Vec<Placement>> {
        let ids: Vec<_> = tables.iter().map(|table| self.layout.stored_id(&table.id)).collect();
        let (found, mut placements, mut missing) =
            (catalog::describe(&self.client, &ids).await?, Vec::new(), Vec::new());
        for (table, id) in tables.iter().zip(ids) {
            let mut placement = self.design(table)?;
            match found.get(&id) {
                Some(existing) if !existing.relation.is_writable => {
                    let help = format!(
                        "run `GRANT SELECT, INSERT, UPDATE, DELETE ON {} TO ...` there",
                        QUOTE.table(&id)
                    );
                    return Err(self.refuse(&id, "permission denied", &help));
                }
                Some(existing) => self
                    .layout
                    .adopt(&mut placement, table, existing)
                    .refuse_if_any(&format!("{id} in {}", self.endpoint))?,
                None => missing.push(id),
            }
            placements.push(placement);
        }
        self.check_creation(&missing).await?;
        Ok(placements)
    }

    async fn create(&mut self, placements: &[Placement]) -> Result<()> {
        let (missing, mut done) = (
            Vec::from_iter(placements.iter().filter(|placement| !placement.exists)),
            HashSet::new(),
        );
        for tables in missing.chunks(TABLES_IN_A_TRANSACTION) {
            let statements: Vec<_> = tables
                .iter()
                .flat_map(|table| &table.ddl)
                .map(String::as_str)
                .filter(|sql| done.insert(*sql))
                .collect();
            let created = self
                .transact(&format!("{BEGIN_CREATING}; {}", statements.join("; ")))
                .await
                .plainly();
            created.with_context(|| format!("cannot create the tables in {}", self.endpoint))?;
        }
        Ok(())
    }

    async fn check(&mut self, steps: &[Alteration]) -> Result<()> {
        let removals: Vec<_> =
            steps.iter().filter(|step| !matches!(step, Alteration::Custom { .. })).collect();
        let ids: Vec<_> = removals.iter().map(|step| self.layout.stored_id(step.table())).collect();
        let (found, mut remade) = (catalog::relations(&self.client, &ids).await?, Vec::new());
        for (step, id) in removals.into_iter().zip(ids) {
            let keeps_schema =
                step.clears() || matches!(step, Alteration::Swap { keeps_schema: true, .. });
            if let Some(problem) =
                found.get(&id).and_then(|relation| relation.obstacle(keeps_schema))
            {
                let problem = format!("the save mode cannot replace it, because {problem}");
                return Err(self.refuse(
                    &id,
                    &problem,
                    "mend that, or choose another `save-mode` for the table",
                ));
            }
            remade.extend((!step.clears()).then_some(id));
        }
        self.check_creation(&remade).await
    }

    /// On the connection that holds the job's lock, so that no later run starts while a statement
    /// of a killed one is still at work.
    async fn alter(&mut self, alteration: &Alteration) -> Result<()> {
        if let Alteration::Custom { text, .. } = alteration {
            let result = self.endpoint.connect().await?.batch_execute(text).await;
            let failure = |error| {
                Diagnostic::new(format!(
                    "`custom-sql` failed in {}: {}",
                    self.endpoint,
                    connect::reason(&error)
                ))
            };
            return Ok(result.map_err(failure)?);
        }
        let statements =
            alter::statements(&self.client, self.layout, alteration, &self.schemas).await?;
        match self.transact(&format!("BEGIN; {}", statements.join("; "))).await {
            Err(error) if connect::is_refusal(&error) => {
                let message = format!(
                    "cannot alter {} in {}: {}",
                    alteration.table(),
                    self.endpoint,
                    connect::reason(&error)
                );
                Err(Diagnostic::new(message).help(millrace_sql::ALTER_BY_HAND).into())
            }
            result => result.plainly(),
        }
    }
}

#[async_trait]
impl Sink for PostgresSink {
    fn abilities(&self) -> Abilities {
        Abilities::DATABASE
    }

    async fn scan(&mut self, placement: &Placement, visit: &mut Visit<'_>) -> Result<()> {
        scan::scan(&self.client, self.layout, placement, visit).await
    }

    fn as_stored(&self, data_type: &LogicalType, text: &mut Option<Vec<u8>>) {
        self.layout.as_stored(data_type, text);
    }

    async fn progress(&mut self, job: &str) -> Result<Entries> {
        let table = std::slice::from_ref(&self.progress);
        let found = catalog::relations(&self.client, table).await?.into_values().next();
        if found.as_ref().is_some_and(|own| !own.is_writable)
            || found.is_none() && catalog::uncreatable(&self.client, table).await?.is_some()
        {
            let help = "grant the user that table, or CREATE on the database; or name another `progress-schema` on the sink";
            return Err(self.refuse(
                &self.progress,
                "the user may not keep the job's progress there",
                help,
            ));
        }
        if found.is_none() {
            return Ok(Entries::new());
        }
        progress::read(&self.client, &self.progress, job).await
    }

    async fn open(&mut self, job: Option<&str>) -> Result<Box<dyn Load>> {
        let claim = match job {
            Some(job) => Some(Claim::take(self, job).await?),
            None => None,
        };
        Ok(Box::new(writer::PostgresLoad::open(self.endpoint.clone(), self.layout, claim).await?))
    }

    async fn fence(&mut self, job: &str) -> Result<()> {
        progress::fence(self, job).await
    }

    async fn post(&mut self, job: &str, entries: &Entries) -> Result<()> {
        progress::post(self, job, entries).await
    }
}
