//! MySQL as a sink.

mod alter;
mod archive;
mod checkpoint;
mod collations;
mod ddl;
mod existing;
mod handover;
mod json;
mod keyless;
mod limits;
mod lookup;
mod rights;
mod rows;
mod statements;
mod triggers;
mod writer;

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result};
use arrow_array::RecordBatch;
use async_trait::async_trait;
use millrace_model::{
    Alteration, Browse, Capabilities, Catalog, Cells, CheckpointStore, Connector, Diagnostic,
    Handover, JobFacts, Key, Options, Outline, Placement, Scan, Session, Sink, Spec,
    StoredCheckpoint, Table, TableId, Visit, VisitBatch,
};
use millrace_sql::{Address, reactions};
use mysql_async::Conn;
use mysql_async::prelude::Queryable;

use self::checkpoint::Lease;
pub(crate) use self::ddl::column_type;

use self::writer::MySqlSession;
use crate::connect::{self, Endpoint, Plainly, is_denied, reason, select, select_one};
use crate::{QUOTE, browse, catalog, literal};

const CHECKPOINT_DATABASE: Key<String> = Key::text("progress-database").or("_millrace");
const DEADLOCK: u16 = 1213;
const ATTEMPTS: usize = 10;

pub struct MySqlSinkConnector;

#[async_trait]
impl Connector<dyn Sink> for MySqlSinkConnector {
    fn spec(&self) -> Spec {
        Address::spec("mysql", connect::PORT, "root")
            .explained(include_str!("../keys.txt"))
            .with_typed(&[&CHECKPOINT_DATABASE, &reactions::FIRES_TRIGGERS])
    }

    async fn connect(&self, options: &Options, _: &JobFacts) -> Result<Box<dyn Sink>> {
        Ok(Box::new(MySqlSink::connect(options).await?))
    }
}

struct MySqlSink {
    endpoint: Endpoint,
    conn: Conn,
    identity: String,
    server: Server,
    checkpoint_table: TableId,
}

/// What the target server can do.
#[derive(Clone)]
struct Server {
    local_infile: bool,
    max_packet_bytes: usize,
    lowercase_names: bool,
    has_vectors: bool,
    /// The user lets its triggers fire.
    fires_triggers: bool,
    collations: HashSet<String>,
    databases: HashSet<String>,
}

impl MySqlSink {
    async fn connect(options: &Options) -> Result<Self> {
        let checkpoint_table =
            TableId::new(CHECKPOINT_DATABASE.read(options)?, "_millrace_progress");
        let (endpoint, fires_triggers) =
            (Endpoint::new(options)?, reactions::FIRES_TRIGGERS.read(options)?);
        let mut conn = endpoint.connect().await?;
        if conn.server_version() < (8, 0, 0) || connect::is_mariadb(&conn) {
            let version = connect::version(&mut conn).await;
            let error = Diagnostic::new(format!(
                "{endpoint} is version {version}, which can only be a source"
            ))
            .help("point the sink at MySQL 8.0 or later");
            return Err(error.at(options.location()).into());
        }
        let settings = "SELECT @@local_infile, @@max_allowed_packet, @@lower_case_table_names <> 0, @@super_read_only";
        let (local_infile, max_packet_bytes, lowercase_names, read_only) =
            select_one(&mut conn, settings).await?;
        if read_only {
            let error = Diagnostic::new(format!("{endpoint} is read-only"))
                .help("point the sink at the primary");
            return Err(error.at(options.location()).into());
        }
        let collations = "SELECT REPLACE(COLLATION_NAME, 'utf8_', 'utf8mb3_') FROM information_schema.COLLATIONS";
        let server = Server {
            fires_triggers,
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
        Ok(MySqlSink { endpoint, conn, identity, server, checkpoint_table })
    }

    fn stored_id(&self, id: &TableId) -> TableId {
        match self.server.lowercase_names {
            true => TableId::new(id.database.to_lowercase(), id.table.to_lowercase()),
            false => id.clone(),
        }
    }

    /// A table as it is made anew, before any check.
    fn draft(&self, planned: &Table) -> Result<Placement> {
        limits::check_names(planned)?;
        let (id, mut table, mut warnings) =
            (self.stored_id(&planned.id), planned.clone(), Vec::new());
        warnings.extend(self.server.replace_collations(&table.id, &mut table.schema));
        limits::fit_indexes(&mut table, &mut warnings);
        let mut ddl = vec![ddl::create_table(&table)];
        if !self.server.databases.contains(&id.database) {
            ddl.insert(0, format!("CREATE DATABASE IF NOT EXISTS {}", QUOTE.name(&id.database)));
        }
        // Two writers that replace rows under a second unique key can deadlock.
        let single_writer = table.schema.has_secondary_unique_key();
        let order_constraint =
            self.server.fires_triggers.then(|| format!("`{}: fire`", reactions::TARGET_TRIGGERS));
        let placement = Placement::new(table, QUOTE.table(&id), ddl);
        Ok(Placement { single_writer, order_constraint, warnings, ..placement })
    }
}

/// Two sessions that run CREATE TABLE IF NOT EXISTS at once can deadlock over the table's name.
async fn create_if_missing(conn: &mut Conn, statement: &str) -> Result<()> {
    for _ in 1..ATTEMPTS {
        match conn.query_drop(statement).await {
            Err(error) if connect::error_code(&error) == Some(DEADLOCK) => {}
            result => return result.plainly(),
        }
    }
    conn.query_drop(statement).await.plainly()
}

#[async_trait]
impl Sink for MySqlSink {
    fn location(&self) -> String {
        self.endpoint.to_string()
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { parallel_rows: Some(millrace_sql::PARALLEL_ROWS), ..Capabilities::DATABASE }
    }

    fn design(&self, table: &Table) -> Result<Placement> {
        let placement = self.draft(table)?;
        limits::check(&placement.table, &self.server)?;
        Ok(placement)
    }

    async fn create(&mut self, placements: &[Placement]) -> Result<()> {
        // A server may add a key of its own to keyless tables. Turning that off takes a privilege,
        // and a table that gets one still holds the same rows.
        let _ = self.conn.query_drop("SET sql_generate_invisible_primary_key = OFF").await;
        let mut done = HashSet::new();
        for placement in placements.iter().filter(|placement| !placement.exists) {
            for statement in placement.ddl.iter().filter(|statement| done.insert(*statement)) {
                let created = create_if_missing(&mut self.conn, statement).await;
                created.with_context(|| {
                    format!("cannot create {} in {}", placement.table.id, self.endpoint)
                })?;
            }
        }
        Ok(())
    }

    async fn open(&mut self, job: Option<&str>) -> Result<Box<dyn Session>> {
        let lease = match job {
            Some(job) => Some(Lease::take(&mut self.conn, &self.checkpoint_table, job).await?),
            None => None,
        };
        Ok(Box::new(MySqlSession::new(self.endpoint.clone(), self.server.clone(), lease)))
    }

    fn catalog(&mut self) -> Option<&mut dyn Catalog> {
        Some(self)
    }

    fn checkpoints(&mut self) -> Option<&mut dyn CheckpointStore> {
        Some(self)
    }

    fn handover(&mut self) -> Option<&mut dyn Handover> {
        Some(self)
    }

    fn scanner(&self) -> Option<Box<dyn Scan>> {
        Some(Box::new(self.endpoint.clone()))
    }
}

#[async_trait]
impl Browse for MySqlSink {
    async fn list(&mut self) -> Result<BTreeMap<String, Vec<String>>> {
        browse::list(&mut self.conn).await
    }

    async fn outline(&mut self, table: &TableId) -> Result<Option<Outline>> {
        browse::outline(&mut self.conn, table).await
    }
}

#[async_trait]
impl Catalog for MySqlSink {
    fn server_identity(&self) -> Option<&str> {
        Some(&self.identity)
    }

    async fn exist(&mut self, tables: &[TableId]) -> Result<Vec<bool>> {
        let ids: Vec<_> = tables.iter().map(|id| self.stored_id(id)).collect();
        let found = catalog::existing(&mut self.conn, &ids).await?;
        Ok(ids.iter().map(|id| found.contains(id)).collect())
    }

    async fn have_rows(&mut self, tables: &[TableId]) -> Result<Vec<bool>> {
        let mut answers = vec![false; tables.len()];
        let any_row = |(index, id)| {
            format!("SELECT {index} WHERE EXISTS (SELECT 1 FROM {})", QUOTE.table(id))
        };
        let queries: Vec<_> = tables.iter().enumerate().map(any_row).collect();
        for index in select::<usize>(&mut self.conn, &queries.join(" UNION ALL ")).await? {
            answers[index] = true;
        }
        Ok(answers)
    }

    async fn size(&mut self, table: &TableId) -> Result<Option<u64>> {
        let TableId { database, table } = self.stored_id(table);
        let query = format!(
            "SELECT DATA_LENGTH + INDEX_LENGTH FROM information_schema.TABLES WHERE TABLE_SCHEMA = {} AND TABLE_NAME = {}",
            literal::string(&database),
            literal::string(&table)
        );
        select_one(&mut self.conn, &query).await
    }

    async fn place(&mut self, tables: &[Table]) -> Result<Vec<Placement>> {
        tables.iter().try_for_each(limits::check_names)?;
        let ids: Vec<_> = tables.iter().map(|table| self.stored_id(&table.id)).collect();
        let found = catalog::describe(&mut self.conn, &ids).await?;
        let mut placements = Vec::new();
        for (planned, id) in tables.iter().zip(&ids) {
            let Some(existing) = found.get(id) else {
                placements.push(self.design(planned)?);
                continue;
            };
            let mut placement = Placement { exists: true, ..self.draft(planned)? };
            let table = &mut placement.table;
            existing::adopt(table, existing)
                .refuse_if_any(&format!("{id} in {}", self.endpoint))?;
            placement.has_own_columns = existing::has_own_columns(table, existing);
            placement.single_writer = table.schema.has_secondary_unique_key();
            placements.push(placement);
        }
        self.check_writes(
            placements.iter().map(|placement| (&placement.table.id, placement.exists)).collect(),
        )
        .await?;
        let existing = placements.iter().filter(|placement| placement.exists);
        let existing = Vec::from_iter(existing.map(|placement| &placement.table));
        if let Some(warning) = self.refuse_triggers(&existing).await? {
            placements[0].warnings.push(warning);
        }
        if let (Some(first), false) = (placements.first_mut(), self.server.local_infile) {
            let advice = "`SET GLOBAL local_infile = ON` there makes loading faster";
            first.warnings.push(format!("{} does not allow bulk loading; {advice}", self.endpoint));
        }
        Ok(placements)
    }

    async fn check(&mut self, steps: &[Alteration]) -> Result<()> {
        self.check_removals(steps).await
    }

    async fn check_archive(&mut self, table: &TableId) -> Result<()> {
        self.check_archive_rights(table).await
    }

    /// On the connection that holds the job's lock, so that no later run starts while a statement
    /// of a killed one is still at work.
    async fn alter(&mut self, alteration: &Alteration) -> Result<()> {
        let (id, alteration) =
            (self.stored_id(alteration.table()), &self.server.with_own_collations(alteration));
        match alteration {
            // On a connection of its own, whose session it may change as it likes.
            Alteration::Custom { text, .. } => {
                let result = self.endpoint.connect().await?.query_drop(text).await;
                let failure = |error| {
                    Diagnostic::new(format!(
                        "`custom-sql` failed in {}: {}",
                        self.endpoint,
                        reason(&error)
                    ))
                };
                return Ok(result.map_err(failure)?);
            }
            Alteration::Rename { from, .. } | Alteration::Swap { shadow: from, .. }
                if self.exist(std::slice::from_ref(from)).await? == [false] =>
            {
                return Ok(());
            }
            _ => {}
        }
        let actual =
            catalog::describe(&mut self.conn, std::slice::from_ref(&id)).await?.remove(&id);
        let _ = self.conn.query_drop("SET sql_generate_invisible_primary_key = OFF").await;
        // Removing rows must not cascade, and dropping a table must not break a foreign key.
        let checks = format!("SET foreign_key_checks = {}", u8::from(!alteration.writes_rows()));
        self.conn.query_drop(checks).await.plainly()?;
        let actual = actual.as_ref().map(|stored| &stored.schema);
        let (statements, database) = match (alteration, actual) {
            (Alteration::Archive(archival), Some(actual)) => {
                (self.archive_statements(archival, actual).await?, &archival.to.database)
            }
            _ => (alter::statements(alteration, actual), &id.database),
        };
        for statement in statements {
            tracing::debug!("{}", String::from_utf8_lossy(&statement));
            match self.conn.query_drop(&statement[..]).await {
                Err(error) if connect::is_refusal(&error) => {
                    let message = format!(
                        "{} refuses `{:.400}`: {}",
                        self.endpoint,
                        String::from_utf8_lossy(&statement),
                        reason(&error)
                    );
                    self.conn.query_drop("ROLLBACK").await.plainly()?;
                    let help = match is_denied(&error) {
                        true if *database != id.database => archive::grant(database),
                        true => format!(
                            "run `GRANT ALTER, DROP ON {}.* TO ...` there",
                            QUOTE.name(database)
                        ),
                        false => millrace_sql::ALTER_BY_HAND.into(),
                    };
                    return Err(Diagnostic::new(message).help(help).into());
                }
                result => result.plainly()?,
            }
        }
        Ok(())
    }
}

#[async_trait]
impl CheckpointStore for MySqlSink {
    async fn checkpoint(&mut self, job: &str) -> Result<StoredCheckpoint> {
        let table = self.checkpoint_table.clone();
        if let Some(denial) = self.denial(&rights::writing(&table, false)).await? {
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
        checkpoint::read(&mut self.conn, &table, job).await
    }

    async fn fence(&mut self, job: &str) -> Result<()> {
        checkpoint::fence(&mut self.conn, &self.checkpoint_table, job).await
    }

    async fn post(&mut self, job: &str, entries: &StoredCheckpoint) -> Result<()> {
        checkpoint::post(&mut self.conn, &self.checkpoint_table, job, entries).await
    }
}

#[async_trait]
impl Scan for Endpoint {
    async fn scan(&mut self, placement: &Placement, visit: &mut Visit<'_>) -> Result<()> {
        let mut visit_rows = |rows: &RecordBatch| {
            let columns = Cells::of(rows, &placement.table.schema);
            (0..rows.num_rows()).try_for_each(|row| {
                visit(Vec::from_iter(columns.iter().map(|cells| cells.get(row).cell())).into())
            })
        };
        crate::source::scan(self, &placement.table, &mut visit_rows).await
    }

    async fn scan_batches(
        &mut self,
        placement: &Placement,
        visit: &mut VisitBatch<'_>,
    ) -> Result<bool> {
        crate::source::scan(self, &placement.table, visit).await.map(|()| true)
    }
}
