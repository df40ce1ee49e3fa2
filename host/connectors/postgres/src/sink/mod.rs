//! PostgreSQL as a sink. Table `db.t` is table `t` in the schema `db`.

mod alter;
mod catalog;
mod checkpoint;
mod connection;
mod encode;
mod handover;
mod indexes;
mod layout;
mod mapping;
mod replica;
mod reshape;
mod scan;
mod screen;
mod types;
mod views;
mod writer;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use millrace_model::{
    Alteration, AsStored, Browse, Capabilities, Catalog, CheckpointStore, ConnectionKeys,
    Connector, Diagnostic, Handover, JobFacts, Key, OptionKind, Options, Outline, OutlineColumn,
    Placement, Reshape, Scan, Schema, Session, Sink, Spec, StoredCheckpoint, Table, TableId,
};
use millrace_sql::Address;
use millrace_sql::reactions::{ENFORCES_FOREIGN_KEYS, FIRES_TRIGGERS};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use self::checkpoint::{Lease, LockHolder};
use self::connection::Connection;
use self::indexes::Changes;
use self::layout::Layout;
use self::mapping::Mapping;
use self::replica::Role;
use crate::connect::{self, Endpoint, Plainly};
use crate::sql::{DATABASE_IDENTITY, QUOTE};

const CHECKPOINT_SCHEMA: Key<String> = Key::text("progress-schema").or("_millrace");
const BUILDS_INDEXES: Key<bool> = Key::flag("secondary-indexes").or("true");
/// Each new table holds several locks until its transaction ends, and the server has few.
const TABLES_IN_A_TRANSACTION: usize = 100;
/// IF NOT EXISTS does not hold against another session that is creating the same.
const LOCK_CREATING: &str = "SELECT pg_advisory_xact_lock(hashtext('millrace creates'), 0)";

pub struct PostgresSinkConnector;

#[async_trait]
impl Connector<dyn Sink> for PostgresSinkConnector {
    fn spec(&self) -> Spec {
        let known = [Address::KEYS, &["database"]].concat();
        Address::spec("postgres", Endpoint::PORT, "postgres")
            .explained(include_str!("../keys.txt"))
            .with(OptionKind::Plain, &["database"])
            .with_typed(Layout::KEYS)
            .with_typed(mapping::KEYS)
            .with(OptionKind::Plain, &[mapping::BY_NAME])
            .offering(mapping::offers)
            .with_typed(&[
                &CHECKPOINT_SCHEMA,
                &BUILDS_INDEXES,
                &FIRES_TRIGGERS,
                &ENFORCES_FOREIGN_KEYS,
            ])
            .asking(&[("database", "postgres")])
            .with_connection(ConnectionKeys::Only {
                known,
                required: &["hostname", "username", "database"],
            })
    }

    async fn connect(&self, options: &Options, _: &JobFacts) -> Result<Box<dyn Sink>> {
        Ok(Box::new(PostgresSink::connect(options).await?))
    }
}

struct PostgresSink {
    endpoint: Endpoint,
    connection: Connection,
    /// Behind a pooler, once the sink has taken a lease.
    lock_holder: Option<LockHolder>,
    /// The latest that the sink has taken.
    lease: Option<Lease>,
    layout: Layout,
    mapping: Mapping,
    builds_indexes: bool,
    role: Role,
    schemas: BTreeSet<String>,
    checkpoint_table: TableId,
    identity: String,
}

impl PostgresSink {
    async fn connect(options: &Options) -> Result<Self> {
        let (layout, endpoint) = (Layout::read(options)?, Endpoint::new(options)?);
        let (mapping, builds_indexes) = (Mapping::read(options)?, BUILDS_INDEXES.read(options)?);
        let connection = Connection::open(&endpoint).await?;
        let query = format!(
            "SELECT current_setting('transaction_read_only')::bool, ARRAY(SELECT nspname::text FROM pg_namespace), {DATABASE_IDENTITY}"
        );
        let row = connection.query_one(&query, &[]).await?;
        if row.try_get(0)? {
            return Err(Diagnostic::new(format!("{endpoint} is read-only"))
                .help("point the sink at the primary")
                .at(options.location())
                .into());
        }
        let checkpoint_table = TableId::new(CHECKPOINT_SCHEMA.read(options)?, "_millrace_progress");
        Ok(PostgresSink {
            schemas: row.try_get::<_, Vec<String>>(1)?.into_iter().collect(),
            role: Role::choose(options, &connection).await?,
            endpoint,
            connection,
            identity: row.try_get(2)?,
            lock_holder: None,
            lease: None,
            layout,
            mapping,
            builds_indexes,
            checkpoint_table,
        })
    }

    fn stored(&self, tables: &[TableId]) -> Vec<TableId> {
        tables.iter().map(|id| self.layout.stored_id(id)).collect()
    }

    fn refuse(&self, id: &TableId, problem: &str, help: &str) -> anyhow::Error {
        Diagnostic::new(format!("cannot write {id} to {}: {problem}", self.endpoint))
            .help(help)
            .into()
    }

    /// Runs `work` in a transaction that holds the job's epoch, so that no later run starts while a
    /// statement of a killed one is still at work. After an error of the server's, the commit rolls back.
    async fn as_lease_holder<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let client = &self.connection.client;
        self.connection.begin().await.plainly()?;
        let held = async {
            if let Some(lease) = &self.lease {
                lease.hold(client).await?;
            }
            work.await
        };
        let result = held.await;
        let ended = client
            .batch_execute(if result.is_ok() { "COMMIT" } else { "ROLLBACK" })
            .await
            .plainly();
        result.and_then(|result| ended.map(|()| result))
    }

    /// The inner error is the server's.
    async fn reshape(&self, planned: &Reshape) -> Result<Result<(), tokio_postgres::Error>> {
        let (mut reshape, id) = (planned.clone(), self.layout.stored_id(&planned.after.id));
        let Some(actual) =
            catalog::describe(&self.connection, std::slice::from_ref(&id)).await?.remove(&id)
        else {
            return Ok(Ok(()));
        };
        let mut returning = Schema { columns: reshape.returning, ..Schema::default() };
        for schema in [&mut reshape.before, &mut reshape.after.schema, &mut returning] {
            self.mapping.apply(&planned.after.id, schema);
        }
        reshape.returning = returning.columns;
        self.create_types(reshape.after.schema.columns.iter().chain(&reshape.returning)).await?;
        let prerequisites = mapping::prerequisites(
            reshape.after.schema.columns.iter().chain(&reshape.returning),
            self.schemas.contains("_millrace"),
        );
        if !prerequisites.is_empty()
            && let Err(error) = self
                .connection
                .transact(&format!("{LOCK_CREATING}; {}", prerequisites.join("; ")))
                .await
        {
            return Ok(Err(error));
        }
        self.as_lease_holder(reshape::apply(
            &self.connection.client,
            self.layout,
            &reshape,
            &actual,
        ))
        .await
    }

    async fn check_creation(&self, tables: &[TableId]) -> Result<()> {
        match catalog::uncreatable(&self.connection, tables).await? {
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
impl Sink for PostgresSink {
    fn location(&self) -> String {
        self.endpoint.to_string()
    }

    fn capabilities(&self) -> Capabilities {
        let parallel_rows = Some(millrace_sql::PARALLEL_ROWS);
        Capabilities { holds_extremes: true, parallel_rows, ..Capabilities::DATABASE }
    }

    fn design(&self, table: &Table) -> Result<Placement> {
        let (mapped, warnings) = self.mapping.applied(table);
        let mut placement = Placement { warnings, ..self.layout.design(&mapped)? };
        placement.ddl.splice(
            ..0,
            mapping::prerequisites(&mapped.schema.columns, self.schemas.contains("_millrace")),
        );
        let schema = self.layout.stored_id(&table.id).database;
        if !self.schemas.contains(&schema) {
            placement.ddl.insert(0, format!("CREATE SCHEMA IF NOT EXISTS {}", QUOTE.name(&schema)));
        }
        Ok(placement)
    }

    async fn create(&mut self, placements: &[Placement]) -> Result<()> {
        let columns = placements.iter().flat_map(|placement| &placement.table.schema.columns);
        self.create_types(columns.filter(|column| layout::stored_native(column).is_some())).await?;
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
                .connection
                .transact(&format!("{LOCK_CREATING}; {}", statements.join("; ")))
                .await
                .plainly();
            created.with_context(|| format!("cannot create the tables in {}", self.endpoint))?;
        }
        Ok(())
    }

    async fn open(&mut self, job: Option<&str>) -> Result<Box<dyn Session>> {
        let lease = match job {
            Some(job) => Some(Lease::take(self, job).await?),
            None => None,
        };
        self.lease.clone_from(&lease);
        let session =
            writer::PostgresSession::open(self.endpoint.clone(), self.layout, self.role, lease);
        Ok(Box::new(session.await?))
    }

    fn as_stored(&self) -> AsStored {
        let layout = self.layout;
        Arc::new(move |data_type, text| layout.as_stored(data_type, text))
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
        Some(Box::new(scan::Scanner { endpoint: self.endpoint.clone(), layout: self.layout }))
    }
}

#[async_trait]
impl Browse for PostgresSink {
    async fn list(&mut self) -> Result<BTreeMap<String, Vec<String>>> {
        catalog::list(&self.connection).await
    }

    async fn outline(&mut self, id: &TableId) -> Result<Option<Outline>> {
        let table = catalog::describe(&self.connection, &[self.layout.stored_id(id)])
            .await?
            .into_values()
            .next();
        Ok(table.map(|table| Outline {
            key: table.primary_key().unwrap_or_default().into(),
            columns: table
                .columns
                .into_iter()
                .map(|column| OutlineColumn {
                    name: column.name,
                    r#type: column.declared,
                    nullable: column.nullable,
                })
                .collect(),
        }))
    }
}

#[async_trait]
impl Catalog for PostgresSink {
    fn server_identity(&self) -> Option<&str> {
        Some(&self.identity)
    }

    async fn exist(&mut self, tables: &[TableId]) -> Result<Vec<bool>> {
        let ids = self.stored(tables);
        let found = catalog::relations(&self.connection, &ids).await?;
        Ok(ids.iter().map(|id| found.contains_key(id)).collect())
    }

    async fn have_rows(&mut self, tables: &[TableId]) -> Result<Vec<bool>> {
        let mut answers = Vec::new();
        for ids in self.stored(tables).chunks(TABLES_IN_A_TRANSACTION * 10) {
            let any_row: Vec<_> =
                ids.iter().map(|id| format!("EXISTS (SELECT FROM {})", QUOTE.table(id))).collect();
            let row = self
                .connection
                .query_one(&format!("SELECT ARRAY[{}]", any_row.join(", ")), &[])
                .await?;
            answers.extend(row.try_get::<_, Vec<bool>>(0)?);
        }
        Ok(answers)
    }

    async fn size(&mut self, table: &TableId) -> Result<Option<u64>> {
        let name = QUOTE.table(&self.layout.stored_id(table));
        let query = "SELECT pg_total_relation_size($1::text::regclass)";
        let bytes: i64 =
            self.connection.query_one(query, &[(&name, Type::TEXT)]).await?.try_get(0)?;
        Ok(bytes.try_into().ok())
    }

    async fn place(&mut self, tables: &[Table]) -> Result<Vec<Placement>> {
        let ids: Vec<_> = tables.iter().map(|table| self.layout.stored_id(&table.id)).collect();
        let (found, mut placements, mut missing) =
            (catalog::describe(&self.connection, &ids).await?, Vec::new(), Vec::new());
        let mut warnings = BTreeMap::<_, Vec<_>>::new();
        for (id, reaction) in replica::reactions_of(&self.connection, &ids).await? {
            let warning = self.role.check(&format!("{id} in {}", self.endpoint), &reaction)?;
            warnings.entry(id).or_default().extend(warning);
        }
        let mut constraints = replica::order_constraints(&self.connection, self.role, &ids).await?;
        for (table, id) in tables.iter().zip(ids) {
            let mut placement = self.design(table)?;
            placement.order_constraint = constraints.remove(&id);
            placement.warnings.extend(warnings.remove(&id).unwrap_or_default());
            match found.get(&id) {
                Some(existing) if !existing.relation.is_writable => {
                    let help = format!(
                        "run `GRANT SELECT, INSERT, UPDATE, DELETE ON {} TO ...` there",
                        QUOTE.table(&id)
                    );
                    return Err(self.refuse(&id, "permission denied", &help));
                }
                Some(existing) => {
                    let differences =
                        self.layout.adopt(&mut placement, &self.mapping.applied(table).0, existing);
                    differences.refuse_if_any(&format!("{id} in {}", self.endpoint))?;
                    if let Some([view, owner]) = existing.relation.foreign_view.as_deref() {
                        placement.warnings.push(format!(
                            "the view {view} would stop the job at a change of type in {id}; {}",
                            views::advise_membership(owner)
                        ));
                    }
                }
                None => missing.push(id),
            }
            placements.push(placement);
        }
        self.check_creation(&missing).await?;
        let columns = placements.iter().flat_map(|placement| &placement.table.schema.columns);
        self.missing_types(columns.filter(|column| layout::stored_native(column).is_some()))
            .await?;
        placements
            .iter_mut()
            .take(1)
            .for_each(|first| first.warnings.extend(self.mapping.unmatched()));
        Ok(placements)
    }

    async fn check_archive(&mut self, table: &TableId) -> Result<()> {
        self.check_creation(std::slice::from_ref(table)).await
    }

    async fn check(&mut self, steps: &[Alteration]) -> Result<()> {
        let removals: Vec<_> =
            steps.iter().filter(|step| !matches!(step, Alteration::Custom { .. })).collect();
        let ids: Vec<_> = removals.iter().map(|step| self.layout.stored_id(step.table())).collect();
        let (found, mut remade) = (catalog::relations(&self.connection, &ids).await?, Vec::new());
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

    async fn build_indexes(&mut self, tables: &[Table]) -> Result<Vec<String>> {
        if !self.builds_indexes {
            return Ok(Vec::new());
        }
        let (client, mut warnings) = (&self.connection.client, Vec::new());
        for (id, Changes { drops, creations }) in
            self.as_lease_holder(indexes::changes(client, self.layout, tables)).await?
        {
            for statement in drops.iter().chain(&creations) {
                match self.as_lease_holder(async { Ok(client.batch_execute(statement).await) }).await? {
Err(error) if connect::is_refusal(&error) => warnings.push(format!("{id} lacks an index in {}: {}; `secondary-indexes: false` on the sink builds none", self.endpoint, connect::reason(&error))),
result => result.plainly()?,
}
            }
        }
        Ok(warnings)
    }

    async fn alter(&mut self, alteration: &Alteration) -> Result<()> {
        if let Alteration::Custom { text, .. } = alteration {
            let connection = Connection::open(&self.endpoint).await?;
            // Some statements, such as VACUUM, cannot be in a transaction.
            let result = connection.client.batch_execute(text).await;
            let failure = |error| {
                Diagnostic::new(format!(
                    "`custom-sql` failed in {}: {}",
                    self.endpoint,
                    connect::reason(&error)
                ))
            };
            return Ok(result.map_err(failure)?);
        }
        let result = match alteration {
            Alteration::Reshape(reshape) => self.reshape(reshape).await?,
            _ => {
                let is_replica = self.role == Role::Replica && alteration.writes_rows();
                let mut statements =
                    Vec::from_iter(is_replica.then(|| replica::FOR_TRANSACTION.into()));
                statements.extend(
                    alter::statements(
                        &self.connection,
                        self.layout,
                        alteration,
                        &self.schemas,
                        is_replica,
                    )
                    .await?,
                );
                if let Alteration::Archive(_) = alteration {
                    statements.insert(0, LOCK_CREATING.into());
                }
                self.as_lease_holder(async {
                    Ok(self.connection.client.batch_execute(&statements.join("; ")).await)
                })
                .await?
            }
        };
        match result {
            Err(error) if connect::is_refusal(&error) => {
                let message = format!(
                    "cannot alter {} in {}: {}",
                    alteration.table(),
                    self.endpoint,
                    connect::reason_naming_dependants(&error)
                );
                let is_needed = error.code() == Some(&SqlState::DEPENDENT_OBJECTS_STILL_EXIST);
                let help = if is_needed {
                    "change or drop what depends on it, and run the job again"
                } else {
                    millrace_sql::ALTER_BY_HAND
                };
                Err(Diagnostic::new(message).help(help).into())
            }
            result => result.plainly(),
        }
    }
}

#[async_trait]
impl CheckpointStore for PostgresSink {
    async fn checkpoint(&mut self, job: &str) -> Result<StoredCheckpoint> {
        let table = std::slice::from_ref(&self.checkpoint_table);
        let found = catalog::relations(&self.connection, table).await?.into_values().next();
        if found.as_ref().is_some_and(|stored| !stored.is_writable)
            || found.is_none() && catalog::uncreatable(&self.connection, table).await?.is_some()
        {
            let help = "grant the user that table, or CREATE on the database; or name another `progress-schema` on the sink";
            return Err(self.refuse(
                &self.checkpoint_table,
                "the user may not keep the job's progress there",
                help,
            ));
        }
        if found.is_none() {
            return Ok(StoredCheckpoint::new());
        }
        checkpoint::read(&self.connection, &self.checkpoint_table, job).await
    }

    async fn fence(&mut self, job: &str) -> Result<()> {
        checkpoint::fence(self, job).await
    }

    async fn post(&mut self, job: &str, entries: &StoredCheckpoint) -> Result<()> {
        checkpoint::post(self, job, entries).await
    }
}
