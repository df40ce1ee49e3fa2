//! PostgreSQL as a source, by COPY and by logical replication with `pgoutput`.
//!
//! ```text
//! watch, catalog, describe, types   the tables as they are now
//! publication, slots, log           what the server keeps for the job
//! snapshot, copy, key, lookup       rows by COPY
//! replication, pgoutput, rows       rows from the log
//! compare, ddl, reader              the DDL that the log lacks, put between its transactions
//! ```
//!
//! It never alters a table, and makes nothing in the database but a publication and slots.

mod catalog;
mod checks;
mod compare;
mod copy;
mod ddl;
mod definitions;
mod describe;
#[cfg(test)]
mod fuzz;
mod key;
mod log;
mod lookup;
mod pgoutput;
mod position;
mod publication;
mod reader;
mod replication;
mod rows;
mod server;
mod session;
mod settings;
mod slots;
mod snapshot;
mod types;
mod values;
mod version;
mod watch;
mod wire;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use arrow_array::RecordBatch;
use async_trait::async_trait;
use millrace_model::definitions::Definitions;
use millrace_model::{
    BatchReader, Browse, ChangeReader, Charset, Connector, Ddl, Description, Diagnostic, Encoding,
    ErrorKind, JobFacts, KnownTable, Options, Outline, OutlineColumn, Position, Retention, Rewind,
    Schema, Snapshot, SnapshotRequest, Source, SourceTable, Spec, Table, TableId, Uncopyable,
};

use self::ddl::{Findings, Reported};
use self::describe::Described;
use self::key::Key;
use self::log::Log;
use self::position::WalPosition;
use self::server::Server;
use self::session::Parameter;
use self::settings::Settings;
use self::watch::View;
use crate::sql::QUOTE;

pub struct PostgresSourceConnector;

#[async_trait]
impl Connector<dyn Source> for PostgresSourceConnector {
    fn spec(&self) -> Spec {
        settings::spec()
    }

    async fn connect(&self, options: &Options, job: &JobFacts) -> Result<Box<dyn Source>> {
        let server = Arc::new(Server::connect(Settings::read(options, job)?, job).await?);
        Ok(Box::new(PostgresSource { log: Log::new(server.clone()), server, view: Arc::default() }))
    }
}

struct PostgresSource {
    server: Arc<Server>,
    log: Log,
    /// As of the last look that the source itself has asked for.
    view: Arc<View>,
}

impl PostgresSource {
    async fn look_at(&mut self, tables: &[TableId]) -> Result<Arc<View>> {
        self.view = self.server.watch.look_at(tables).await?;
        Ok(self.view.clone())
    }

    /// The table as it is now, which the user may have altered on our advice.
    fn current(&self, schema: &Schema) -> Option<&Described> {
        self.view.described.get(&schema.identity.as_ref()?.table)
    }

    async fn schemas(&self) -> Result<Vec<String>> {
        let names =
            format!("ARRAY(SELECT nspname FROM pg_namespace WHERE {})", catalog::IS_USERS_SCHEMA);
        self.server.session.value(&names, Parameter::None).await
    }
}

#[async_trait]
impl Browse for PostgresSource {
    async fn list(&mut self) -> Result<BTreeMap<String, Vec<String>>> {
        let mut schemas =
            BTreeMap::from_iter(self.schemas().await?.into_iter().map(|name| (name, Vec::new())));
        self.list_tables()
            .await?
            .into_iter()
            .for_each(|id| schemas.entry(id.database).or_default().push(id.table));
        Ok(schemas)
    }

    async fn outline(&mut self, table: &TableId) -> Result<Option<Outline>> {
        let view = self.look_at(std::slice::from_ref(table)).await?;
        Ok(view.named(table).map(|Described { schema, .. }| {
            let columns = schema.columns.iter().map(|column| OutlineColumn {
                name: column.name.clone(),
                r#type: column
                    .native
                    .as_ref()
                    .map(|native| native.name.clone())
                    .unwrap_or_default(),
                nullable: column.nullable,
            });
            Outline { columns: columns.collect(), key: schema.key_names() }
        }))
    }
}

#[async_trait]
impl Source for PostgresSource {
    fn location(&self) -> String {
        self.server.settings.endpoint.to_string()
    }

    fn server_identity(&self) -> &str {
        &self.server.facts.identity
    }

    async fn recall(&mut self, tables: Vec<KnownTable>) {
        self.server.watch.lock().await.recall(tables);
    }

    async fn list_tables(&mut self) -> Result<Vec<TableId>> {
        let view = self.look_at(&[]).await?;
        Ok(view
            .catalog
            .by_name
            .keys()
            .filter(|id| view.catalog.named(id).is_some())
            .cloned()
            .collect())
    }

    async fn list_uncopyable(&mut self) -> Result<Vec<Uncopyable>> {
        let view = self.look_at(&[]).await?;
        let kinds = BTreeMap::from([
            ('v', "a view"),
            ('m', "a materialized view"),
            ('f', "a foreign table"),
        ]);
        let relations = view.catalog.by_name.values().map(|oid| &view.catalog.relations[oid]);
        Ok(relations
            .filter_map(|relation| {
                Some(Uncopyable {
                    id: relation.id.clone(),
                    kind: (*kinds.get(&relation.kind)?).into(),
                    stores_rows: false,
                })
            })
            .collect())
    }

    async fn describe(&mut self, ids: &[TableId]) -> Result<Description> {
        let view = self.look_at(ids).await?;
        let dropped = |id| {
            Diagnostic::new(format!("{id} has just been dropped")).with_kind(ErrorKind::StalePlan)
        };
        let oids = ids
            .iter()
            .map(|id| Ok(view.catalog.named(id).with_context(|| dropped(id))?.oid))
            .collect::<Result<Vec<_>>>()?;
        let estimates = checks::check_readable(&self.server, &view, &oids).await?;
        let tables = ids.iter().zip(oids).map(|(id, oid)| {
            let schema = view.described.get(&oid).with_context(|| dropped(id))?.schema.clone();
            checks::check_columns(id, &schema)?;
            Ok(SourceTable {
                table: Table { id: id.clone(), schema },
                estimated_rows: estimates.get(&oid).copied().unwrap_or(0),
            })
        });
        Ok(Description {
            tables: tables.collect::<Result<_>>()?,
            warnings: self.server.settings.notes.clone(),
        })
    }

    async fn database_encodings(&mut self) -> Result<BTreeMap<String, Encoding>> {
        Ok(self.schemas().await?.into_iter().map(|name| (name, Encoding::utf8())).collect())
    }

    async fn charset(&mut self, name: &str) -> Result<Charset> {
        bail!(Diagnostic::new(format!("a target has a column in the character set {name}, which a PostgreSQL source cannot convert to")).help("alter that column to utf8mb4"))
    }

    async fn snapshot(&mut self, request: SnapshotRequest<'_>) -> Result<Snapshot> {
        snapshot::open(&self.server, request).await
    }

    async fn cut(&mut self, source: &SourceTable, rows: &[u64]) -> Result<Vec<Vec<String>>> {
        let (key, mut wire, mut ends) =
            (Key::of(&source.table)?, self.server.wire().await?, Vec::<Vec<String>>::new());
        for &rows in rows.iter().filter(|_| key.has_ranges()) {
            let range = key.between(ends.last().map(Vec::as_slice), None);
            let Some(end) = key
                .boundary(&mut wire, &range, rows)
                .await
                .with_context(|| format!("cannot read {}", source.table.id))?
            else {
                break;
            };
            ends.push(end);
        }
        self.server.give_back(wire);
        Ok(ends)
    }

    async fn are_after(
        &mut self,
        table: &Table,
        rows: &RecordBatch,
        key: &[String],
    ) -> Result<Vec<bool>> {
        let mut wire = self.server.wire().await?;
        let answers = Key::of(table)?
            .are_after(&mut wire, rows, key)
            .await
            .with_context(|| format!("cannot compare keys of {}", table.id))?;
        self.server.give_back(wire);
        Ok(answers)
    }

    async fn first_rows(&mut self, table: &Table, limit: usize) -> Result<Box<dyn BatchReader>> {
        lookup::first_rows(&self.server, table, limit).await
    }

    async fn rows_by_key(
        &mut self,
        table: &Table,
        rows: &RecordBatch,
    ) -> Result<Option<RecordBatch>> {
        lookup::rows_by_key(&self.server, table, rows).await
    }

    async fn definitions(&mut self, tables: &[TableId]) -> Result<Definitions> {
        definitions::read(&self.server, tables).await
    }

    fn unlogged_columns(&self, schema: &Schema) -> Vec<usize> {
        let Some(now) = self.current(schema) else { return Vec::new() };
        let is_unlogged = |index: &usize| {
            let generated = now
                .schema
                .position(&schema.columns[*index].name)
                .is_some_and(|index| now.unlogged.contains(&index));
            generated
                || !now.is_full && schema.key.is_some() && !schema.key_columns().contains(index)
        };
        (0..schema.columns.len()).filter(is_unlogged).collect()
    }

    fn omits_new_values(&self, schema: &Schema) -> bool {
        self.current(schema)
            .is_some_and(|now| !now.unlogged.is_empty() || !now.is_full && now.has_large_values)
    }

    fn advise_full_images(&self, table: &TableId) -> String {
        let Some((relation, described)) =
            self.view.catalog.named(table).zip(self.view.named(table))
        else {
            return format!("run `ALTER TABLE {} REPLICA IDENTITY FULL`", QUOTE.table(table));
        };
        if let Some(&column) = described.unlogged.first() {
            let name = &described.schema.columns[column].name;
            return format!(
                "the log lacks the generated column `{name}`: leave it out with a `projection`, and have `REPLICA IDENTITY FULL` on the table"
            );
        }
        let statements = self
            .view
            .catalog
            .leaves(relation.oid)
            .map(|part| format!("ALTER TABLE {} REPLICA IDENTITY FULL", QUOTE.table(&part.id)));
        format!("run `{}`", Vec::from_iter(statements).join("; "))
    }

    async fn check_log(&mut self, tables: &[TableId]) -> Result<Vec<String>> {
        self.log.check(tables).await.map(|()| Vec::new())
    }

    async fn keep_log(&mut self, tables: &[TableId], start: Option<&Position>) -> Result<bool> {
        self.log.keep(tables, start.map(Position::get).transpose()?).await
    }

    async fn hold_log(&mut self) -> Result<()> {
        self.log.hold().await
    }

    async fn release_log(&mut self) -> Result<Vec<String>> {
        self.log.release().await
    }

    async fn retention(&mut self) -> Result<Retention> {
        self.log.retention().await
    }

    async fn current_position(&mut self) -> Result<Position> {
        Ok(self.log.visible_position().await?.into())
    }

    async fn log_end(&mut self) -> Result<Position> {
        Ok(self.server.log_end().await?.into())
    }

    async fn current_time(&mut self) -> Result<i64> {
        self.server.now().await
    }

    async fn await_visible(&mut self, _: &Position) -> Result<()> {
        self.log.await_visible().await
    }

    async fn resume(&mut self, position: &Position) -> Result<Position> {
        self.log.resume(position.get()?).await.map(|()| position.clone())
    }

    async fn bytes_after(&mut self, position: &Position) -> Result<Option<u64>> {
        Ok(self.server.session.log_ends().await?.0.checked_sub(position.get::<WalPosition>()?.lsn))
    }

    async fn changes(&mut self, start: &Position) -> Result<Box<dyn ChangeReader>> {
        Ok(Box::new(self.log.reader(start.get()?).await?))
    }

    /// Only the renames and drops, which the catalog shows. A reader finds the rest wherever it starts.
    async fn ddl_between(&mut self, _: &Position, end: &Position) -> Result<Vec<Ddl>> {
        let (watch, end, mut findings) =
            (self.server.watch.lock().await, end.get::<WalPosition>()?, Findings::default());
        findings.follow_names(&watch.view, &watch.known, end.lsn, &mut Reported::default())?;
        Ok(Vec::from_iter((!findings.is_empty()).then(|| findings.into_ddl(end, end).0)))
    }

    async fn acknowledge(&mut self, position: &Position) -> Result<()> {
        self.server.close_idle_wires();
        self.log.acknowledge(position.get()?).await
    }

    async fn close(&mut self) {
        self.log.close().await
    }

    fn rewind(&mut self) -> Option<&mut dyn Rewind> {
        Some(&mut self.log)
    }
}
