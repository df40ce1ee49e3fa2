//! MySQL as a sink.

mod ddl;
mod existing;
mod json;
mod limits;
mod progress;
mod rows;
mod weights;
mod writer;

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use async_trait::async_trait;
use millrace_model::{
    Catalog, Diagnostic, Entries, Load, Options, Placement, Sink, Table, TableId,
};
use mysql_async::Conn;
use mysql_async::prelude::Queryable;

use self::progress::Claim;
use self::rows::Destination;
use self::writer::MySqlLoad;
use crate::connect::{self, Endpoint, Plainly, is_denied, reason, select, select_one};
use crate::{QUOTE, catalog};

pub struct MySqlSink {
    endpoint: Endpoint,
    conn: Conn,
    identity: String,
    server: Server,
    /// Existing tables with columns of their own, which a write must leave alone.
    wider: HashSet<TableId>,
    progress: TableId,
}

/// What the target server can do.
#[derive(Clone)]
struct Server {
    local_infile: bool,
    max_packet_bytes: usize,
    lowercase_names: bool,
    has_vectors: bool,
    collations: HashSet<String>,
    databases: HashSet<String>,
}

impl MySqlSink {
    /// `common` are the keys of `options` that are not the connector's.
    pub async fn connect(options: &Options, common: &[&str]) -> Result<Self> {
        options.allow(&[common, connect::KEYS, &["progress-database"]])?;
        let progress = TableId::new(
            options.text("progress-database").unwrap_or("_millrace"),
            "_millrace_progress",
        );
        let endpoint = Endpoint::new(options)?;
        let mut conn = endpoint.connect().await?;
        let settings = "SELECT @@local_infile, @@max_allowed_packet, @@lower_case_table_names <> 0, @@super_read_only";
        let (local_infile, max_packet_bytes, lowercase_names, read_only) =
            select_one(&mut conn, settings)
                .await
                .with_context(|| format!("{endpoint} is not MySQL 8.0 or later"))?;
        if read_only {
            let error = Diagnostic::new(format!("{endpoint} is read-only"))
                .help("point the sink at the primary");
            return Err(error.at(options.location()).into());
        }
        let collations = "SELECT REPLACE(COLLATION_NAME, 'utf8_', 'utf8mb3_') FROM information_schema.COLLATIONS";
        let server = Server {
            local_infile,
            max_packet_bytes,
            lowercase_names,
            has_vectors: conn.server_version().0 >= 9,
            collations: select(&mut conn, collations).await?.into_iter().collect(),
            databases: select(&mut conn, "SELECT SCHEMA_NAME FROM information_schema.SCHEMATA")
                .await?
                .into_iter()
                .collect(),
        };
        let identity = connect::server_identity(&mut conn).await?;
        Ok(MySqlSink { endpoint, conn, identity, server, wider: HashSet::new(), progress })
    }

    fn stored_id(&self, id: &TableId) -> TableId {
        match self.server.lowercase_names {
            true => TableId::new(id.database.to_lowercase(), id.table.to_lowercase()),
            false => id.clone(),
        }
    }

    /// Why the user may not fill `id`. Preparing a statement checks its rights without running it.
    async fn denial(&mut self, id: &TableId, exists: bool) -> Result<Option<String>> {
        let table = QUOTE.table(id);
        let statements =
            [format!("REPLACE INTO {table} VALUES ()"), format!("CREATE TABLE {table} (a INT)")];
        for statement in &statements[..if exists { 1 } else { 2 }] {
            match self.conn.prep(statement).await {
                Ok(statement) => self.conn.close(statement).await.plainly()?,
                Err(error) if is_denied(&error) => return Ok(Some(reason(&error))),
                Err(_) => {}
            }
        }
        Ok(None)
    }

    async fn check_rights(&mut self, placements: &[Placement]) -> Result<()> {
        // One probe settles a whole database, unless its rights are granted table by table.
        let mut granted = HashMap::new();
        for Placement { table: Table { id, .. }, exists, .. } in placements {
            if !granted.contains_key(&id.database) {
                let denial =
                    self.denial(&TableId::new(&id.database, "_millrace_probe"), false).await?;
                granted.insert(&id.database, denial.is_none());
            }
            if !granted[&id.database]
                && let Some(denial) = self.denial(id, *exists).await?
            {
                let database = QUOTE.name(&id.database);
                return Err(Diagnostic::new(format!("cannot write {id} to {}: {denial}", self.endpoint))
                    .help(format!("run `GRANT CREATE, SELECT, INSERT, UPDATE, DELETE ON {database}.* TO ...` there"))
                    .into());
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Catalog for MySqlSink {
    fn location(&self) -> String {
        self.endpoint.to_string()
    }

    fn server_identity(&self) -> Option<&str> {
        Some(&self.identity)
    }

    async fn place(&mut self, tables: &[Table]) -> Result<Vec<Placement>> {
        tables.iter().try_for_each(limits::check_names)?;
        let ids: Vec<_> = tables.iter().map(|table| self.stored_id(&table.id)).collect();
        let found = catalog::describe(&mut self.conn, &ids).await?;
        let mut placements = Vec::new();
        for (planned, id) in tables.iter().zip(&ids) {
            let (existing, mut warnings) = (found.get(id), Vec::new());
            let mut table = planned.clone();
            limits::fit_indexes(&mut table, &mut warnings);
            let mut ddl = vec![ddl::create_table(&table)];
            if !self.server.databases.contains(&id.database) {
                ddl.insert(
                    0,
                    format!("CREATE DATABASE IF NOT EXISTS {}", QUOTE.name(&id.database)),
                );
            }
            let mut has_rows = false;
            match existing {
                None => limits::check(&table, &self.server)?,
                Some(existing) => {
                    existing::adopt(&mut table, existing)
                        .refuse_if_any(&format!("{id} in {}", self.endpoint))?;
                    if existing::has_own_columns(&table, existing) {
                        self.wider.insert(planned.id.clone());
                    }
                    if table.schema.key.is_none() {
                        let any_row = format!("SELECT EXISTS (SELECT 1 FROM {})", QUOTE.table(id));
                        has_rows = select_one(&mut self.conn, &any_row).await?;
                    }
                }
            }
            // Two writers that replace rows under a second unique key can deadlock.
            let single_writer = table.schema.has_secondary_unique_key();
            let (name, exists) = (QUOTE.table(id), existing.is_some());
            placements.push(Placement {
                table,
                name,
                ddl,
                exists,
                has_rows,
                single_writer,
                warnings,
            });
        }
        self.check_rights(&placements).await?;
        if let (Some(first), false) = (placements.first_mut(), self.server.local_infile) {
            let advice = "`SET GLOBAL local_infile = ON` there makes loading faster";
            first.warnings.push(format!("{} does not allow bulk loading; {advice}", self.endpoint));
        }
        Ok(placements)
    }

    async fn create(&mut self, placements: &[Placement]) -> Result<()> {
        // A server may add a key of its own to keyless tables. Turning that off takes a privilege,
        // and a table that gets one still holds the same rows.
        let _ = self.conn.query_drop("SET sql_generate_invisible_primary_key = OFF").await;
        for placement in placements.iter().filter(|placement| !placement.exists) {
            for statement in &placement.ddl {
                let created = self.conn.query_drop(statement).await.plainly();
                created.with_context(|| {
                    format!("cannot create {} in {}", placement.table.id, self.endpoint)
                })?;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Sink for MySqlSink {
    async fn progress(&mut self, job: &str) -> Result<Entries> {
        let table = self.progress.clone();
        if let Some(denial) = self.denial(&table, false).await? {
            let grant = format!(
                "GRANT CREATE, SELECT, INSERT, UPDATE, DELETE ON {}.* TO ...",
                QUOTE.name(&table.database)
            );
            return Err(Diagnostic::new(format!(
                "cannot keep the job's progress in {}: {denial}",
                self.endpoint
            ))
            .help(format!("run `{grant}` there, or name another `progress-database` on the sink"))
            .into());
        }
        progress::read(&mut self.conn, &table, job).await
    }

    async fn open(&mut self, placements: &[Placement], job: Option<&str>) -> Result<Box<dyn Load>> {
        let claim = match job {
            Some(job) => Some(Claim::take(&mut self.conn, &self.progress, job).await?),
            None => None,
        };
        let tables = placements
            .iter()
            .map(|p| Destination::new(p.table.clone(), self.wider.contains(&p.table.id)));
        Ok(Box::new(MySqlLoad::new(
            self.endpoint.clone(),
            self.server.clone(),
            tables.collect(),
            claim,
        )))
    }
}
