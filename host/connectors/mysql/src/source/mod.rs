//! MySQL as a source.

mod cascades;
mod chunks;
mod column_check;
mod condition;
mod flink;
mod lookup;
mod moment;
mod pool;
mod range_key;
mod reader;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use arrow_array::{ArrayRef, RecordBatch};
use async_trait::async_trait;
use millrace_model::definitions::Definitions;
use millrace_model::{
    BatchReader, Browse, Cascades, ChangeReader, Charset, Connector, Ddl, Description, Diagnostic,
    Encoding, ErrorKind, JobFacts, Key, LogicalType, OptionKind, Options, Outline, Position,
    Retention, Rewind, Schema, Size, Snapshot, SnapshotRequest, Source, SourceTable, Spec,
    StartPosition, Table, TableId, Uncopyable, VisitBatch,
};
use millrace_sql::flink::{CHUNK_ROWS, RETRIES};
use mysql_async::Conn;
use tokio::sync::{Mutex, MutexGuard};

use self::cascades::{CASCADES, OnCascade};
use self::chunks::Chunks;
use self::column_check::ColumnCheck;
use self::moment::Moment;
use self::pool::WirePool;
use self::range_key::RangeKey;
use self::reader::ChunkReader;
use crate::binlog::position::{BinlogPosition, Locator};
use crate::binlog::{checks, definitions, log::Log, reader::Reader};
use crate::catalog::{self, Described};
use crate::connect::{self, Endpoint, select};
use crate::{QUOTE, browse, charsets, weights};

const LOCK_TIMEOUT: Key<Duration> = Key::duration("scan.snapshot.lock-timeout").or("5s");

pub struct MySqlSourceConnector;

#[async_trait]
impl Connector<dyn Source> for MySqlSourceConnector {
    fn spec(&self) -> Spec {
        millrace_sql::Address::spec("mysql", connect::PORT, "root")
            .explained(include_str!("../keys.txt"))
            .with_typed(&[&CHUNK_ROWS, &LOCK_TIMEOUT, &CASCADES, &RETRIES])
            .with(OptionKind::Plain, &["server-id"])
            .with(OptionKind::Plain, &flink::needless_keys())
            .with(OptionKind::Secret, flink::PASSED_ON)
            .with_positions::<BinlogPosition>()
    }

    async fn connect(&self, options: &Options, job: &JobFacts) -> Result<Box<dyn Source>> {
        Ok(Box::new(MySqlSource::connect(options, job).await?))
    }
}

struct MySqlSource {
    log: Log,
    on_cascade: OnCascade,
    /// A snapshot's readers borrow it for their [`ColumnCheck`].
    conn: Arc<Mutex<Conn>>,
    pool: Arc<WirePool>,
    identity: String,
    chunk_rows: u64,
    lock_timeout: Duration,
    notes: Vec<String>,
    /// The job has had the log checked, and so will read it.
    reads_log: bool,
    /// With when it was looked up.
    retention: Option<(Instant, Retention)>,
}

impl MySqlSource {
    async fn connect(options: &Options, job: &JobFacts) -> Result<Self> {
        let (mut options, worker) = (options.clone(), job.worker);
        let notes = flink::settle(&mut options)?;
        let endpoint = Endpoint::new(&options)?.with_retries(RETRIES.read(&options)?);
        let chunk_rows = CHUNK_ROWS.read(&options)?;
        let lock_timeout = LOCK_TIMEOUT.read(&options)?;
        let on_cascade = CASCADES.read(&options)?;
        // As in Flink CDC, each reader of the log takes its own from a range.
        let expected = match worker.count {
            1 => "a number from 1 to 4294967295, or a range of them".into(),
            count => {
                format!("a range with a number for each of the {count} workers, or be left out")
            }
        };
        let server_id = options.parse("server-id", expected, |text| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            let (first, last) = (first.parse::<u32>().ok()?, last.parse::<u32>().ok()?);
            (first > 0 && last.checked_sub(first)? >= worker.count - 1)
                .then(|| first + worker.index)
        })?;
        let mut conn = endpoint.connect().await?;
        let identity = connect::server_identity(&mut conn).await?;
        let log = Log::new(endpoint, &mut conn, server_id, &job.folder).await?;
        let conn = Arc::new(Mutex::new(conn));
        let pool = Arc::new(WirePool::new(log.endpoint.clone()));
        Ok(MySqlSource {
            log,
            on_cascade,
            conn,
            pool,
            identity,
            chunk_rows,
            lock_timeout,
            notes,
            reads_log: false,
            retention: None,
        })
    }

    async fn conn(&self) -> MutexGuard<'_, Conn> {
        self.conn.lock().await
    }

    async fn read_schemas(&mut self, ids: &[TableId]) -> Result<Vec<Described>> {
        let context = || format!("cannot read the schemas in {}", self.log.endpoint);
        let mut described = catalog::describe_with_estimates(&mut *self.conn().await, ids)
            .await
            .with_context(context)?;
        let dropped = |id| {
            Diagnostic::new(format!("{id} has just been dropped")).with_kind(ErrorKind::StalePlan)
        };
        ids.iter().map(|id| described.remove(id).with_context(|| dropped(id))).collect()
    }

    async fn refuse_altered(&mut self, tables: &[SourceTable]) -> Result<()> {
        let ids = Vec::from_iter(tables.iter().map(|source| source.table.id.clone()));
        for (planned, now) in tables.iter().zip(self.read_schemas(&ids).await?) {
            if planned.table.schema != now.schema {
                return Err(Diagnostic::altered_while_starting(&planned.table.id).into());
            }
        }
        Ok(())
    }

    /// A description takes several queries. One that DDL between them may have torn is read again.
    async fn read_whole_schemas(&mut self, ids: &[TableId]) -> Result<Vec<Described>> {
        let described = self.read_schemas(ids).await?;
        let suspects =
            ids.iter().zip(&described).filter(|(_, description)| description.may_be_torn());
        let (suspects, first): (Vec<_>, Vec<_>) =
            suspects.map(|(id, description)| (id.clone(), description)).unzip();
        for ((id, first), second) in
            suspects.iter().zip(first).zip(self.read_schemas(&suspects).await?)
        {
            if first.schema != second.schema {
                return Err(Diagnostic::new(format!("{id} has just been changed"))
                    .with_kind(ErrorKind::StalePlan)
                    .into());
            }
        }
        Ok(described)
    }
}

#[async_trait]
impl Browse for MySqlSource {
    async fn list(&mut self) -> Result<BTreeMap<String, Vec<String>>> {
        browse::list(&mut *self.conn().await).await
    }

    async fn outline(&mut self, table: &TableId) -> Result<Option<Outline>> {
        browse::outline(&mut *self.conn().await, table).await
    }
}

#[async_trait]
impl Source for MySqlSource {
    fn location(&self) -> String {
        self.log.endpoint.to_string()
    }

    fn server_identity(&self) -> &str {
        &self.identity
    }

    fn adopt_names(&mut self, known: &[TableId]) {
        self.log.dialect.names.learn(known);
    }

    async fn list_tables(&mut self) -> Result<Vec<TableId>> {
        let tables = catalog::list_tables(&mut *self.conn().await)
            .await
            .with_context(|| format!("cannot list the tables in {}", self.log.endpoint))?;
        // Where case does not count, ALTER TABLE leaves a name as that statement has spelled it.
        let tables = Vec::from_iter(tables.into_iter().map(|id| self.log.dialect.names.table(id)));
        self.log.dialect.names.learn(&tables);
        Ok(tables)
    }

    async fn list_uncopyable(&mut self) -> Result<Vec<Uncopyable>> {
        catalog::list_uncopyable(&mut *self.conn().await)
            .await
            .with_context(|| format!("cannot list the views in {}", self.log.endpoint))
    }

    async fn describe(&mut self, ids: &[TableId]) -> Result<Description> {
        let query = "SELECT DISTINCT TABLE_SCHEMA, TABLE_NAME FROM information_schema.COLUMN_PRIVILEGES \
            WHERE PRIVILEGE_TYPE = 'SELECT' AND REPLACE(GRANTEE, '''', '') = CURRENT_USER()";
        let by_column: Vec<(String, String)> = select(&mut *self.conn().await, query).await?;
        let (mut tables, mut warnings) = (Vec::new(), self.notes.clone());
        for (id, described) in ids.iter().zip(self.read_whole_schemas(ids).await?) {
            check_readable(id, &described)?;
            if self.reads_log {
                check_labels(id, &described)?;
            }
            if !described.transactional {
                warnings.push(format!(
                    "{id} has no transactions, so it is not read as of the same moment as the rest"
                ));
            }
            if by_column.contains(&(id.database.clone(), id.table.clone())) {
                warnings.push(format!(
                    "{id} is granted column by column, and only the granted columns are copied"
                ));
            }
            let table = Table { id: id.clone(), schema: described.schema };
            tables.push(SourceTable { table, estimated_rows: described.estimated_rows });
        }
        Ok(Description { tables, warnings })
    }

    async fn database_encodings(&mut self) -> Result<BTreeMap<String, Encoding>> {
        let query = "SELECT SCHEMA_NAME, DEFAULT_COLLATION_NAME FROM information_schema.SCHEMATA";
        let rows = select::<(String, Option<String>)>(&mut *self.conn().await, query).await?;
        self.log
            .dialect
            .names
            .learn(&Vec::from_iter(rows.iter().map(|(name, _)| TableId::new(name, ""))));
        Ok(rows
            .into_iter()
            .filter_map(|(name, collation)| Some((name, catalog::encoding(collation)?)))
            .collect())
    }

    async fn charset(&mut self, name: &str) -> Result<Charset> {
        charsets::load(&mut *self.conn().await, name)
            .await
            .with_context(|| format!("cannot load the character set {name}"))
    }

    async fn first_rows(&mut self, table: &Table, limit: usize) -> Result<Box<dyn BatchReader>> {
        let chunks = Chunks::whole(table, Some(limit))?;
        Ok(Box::new(ChunkReader::new(self.log.endpoint.wire().await?, Arc::new(chunks), None)))
    }

    async fn cut(&mut self, source: &SourceTable, rows: &[u64]) -> Result<Vec<Vec<String>>> {
        let ends = RangeKey::of(&source.table)
            .cut(&mut *self.conn().await, &self.log.endpoint, source.estimated_rows, rows)
            .await;
        ends.with_context(|| format!("cannot read {}", source.table.id))
    }

    async fn are_after(
        &mut self,
        table: &Table,
        rows: &RecordBatch,
        key: &[String],
    ) -> Result<Vec<bool>> {
        let answers = RangeKey::of(table).are_after(&mut *self.conn().await, rows, key).await;
        answers.with_context(|| format!("cannot compare keys of {}", table.id))
    }

    async fn rows_by_key(
        &mut self,
        table: &Table,
        rows: &RecordBatch,
    ) -> Result<Option<RecordBatch>> {
        let mut wires = self.pool.take(1).await?;
        let found =
            lookup::rows_by_key((&mut wires[0], &mut *self.conn().await), table, rows).await;
        let found = found.with_context(|| format!("cannot read rows of {} again", table.id))?;
        self.pool.give_back(wires).await.map(|()| found)
    }

    async fn comparable(&mut self, data_type: &LogicalType, values: ArrayRef) -> Result<ArrayRef> {
        weights::weights(&mut *self.conn().await, data_type, None, &values).await
    }

    async fn cascades(&mut self, tables: &[TableId]) -> Result<Cascades> {
        self.read_cascades(tables).await
    }

    async fn definitions(&mut self, tables: &[TableId]) -> Result<Definitions> {
        crate::definitions::read(&self.log.endpoint, tables).await
    }

    fn unlogged_columns(&self, schema: &Schema) -> Vec<usize> {
        use LogicalType::{Binary, Geometry, Json, Text};
        let (key, image) = (schema.key_columns(), self.log.variables.get("binlog_row_image"));
        let is_unlogged = |column: &usize| match (image, &schema.columns[*column].data_type) {
            _ if key.is_empty() || key.contains(column) => false,
            (Some("NOBLOB"), Text { size, .. } | Binary { size }) => matches!(size, Size::Large(_)),
            (Some("NOBLOB"), Json | Geometry { .. }) | (Some("MINIMAL"), _) => true,
            _ => false,
        };
        (0..schema.columns.len()).filter(is_unlogged).collect()
    }

    fn advise_full_images(&self, _: &TableId) -> String {
        match self.log.variables.get("binlog_row_image") {
            Some("FULL") => "have every session use `binlog_row_image = FULL`".into(),
            _ => self.log.hosting.advise_setting("binlog_row_image", "FULL"),
        }
    }

    async fn check_log(&mut self, tables: &[TableId]) -> Result<Vec<String>> {
        self.reads_log = true;
        let mut warnings = checks::check(&self.log, &mut *self.conn().await, tables).await?;
        warnings.extend(self.check_cascades(tables).await?);
        Ok(warnings)
    }

    async fn current_position(&mut self) -> Result<Position> {
        Ok(self.log.visible_end(&mut *self.conn().await).await?.into())
    }

    async fn await_visible(&mut self, position: &Position) -> Result<()> {
        self.log.await_visible(&mut *self.conn().await, position.get()?).await
    }

    async fn acknowledge(&mut self, _: &Position) -> Result<()> {
        self.pool.close_idle();
        Ok(())
    }

    async fn resume(&mut self, position: &Position) -> Result<Position> {
        Ok(self.log.resume(&mut *self.conn().await, position.get()?).await?.into())
    }

    async fn log_end(&mut self) -> Result<Position> {
        Ok(self.log.end(&mut *self.conn().await).await?.into())
    }

    async fn current_time(&mut self) -> Result<i64> {
        crate::binlog::locate::server_time(&mut *self.conn().await).await
    }

    async fn retention(&mut self) -> Result<Retention> {
        const LOOKUP_INTERVAL: Duration = Duration::from_secs(60);
        if let Some((_, known)) =
            self.retention.filter(|(time, _)| time.elapsed() < LOOKUP_INTERVAL)
        {
            return Ok(known);
        }
        let period = self.log.hosting.retention_period(&mut *self.conn().await).await?;
        Ok(self.retention.insert((Instant::now(), Retention { period, ..Retention::default() })).1)
    }

    async fn bytes_after(&mut self, position: &Position) -> Result<Option<u64>> {
        self.log.bytes_after(&mut *self.conn().await, position.get()?).await
    }

    async fn changes(&mut self, start: &Position) -> Result<Box<dyn ChangeReader>> {
        let start = start.get::<BinlogPosition>()?.clone();
        Ok(Box::new(Reader::open(self.log.clone(), start).await?))
    }

    async fn ddl_between(&mut self, start: &Position, end: &Position) -> Result<Vec<Ddl>> {
        definitions::ddl_between(&self.log, start.get()?, end.get()?).await
    }

    fn rewind(&mut self) -> Option<&mut dyn Rewind> {
        Some(self)
    }

    async fn snapshot(&mut self, request: SnapshotRequest<'_>) -> Result<Snapshot> {
        let wires = self.pool.take(request.parallelism).await;
        let opened = async {
            moment::open(&self.log, &mut *self.conn().await, wires?, self.lock_timeout, &request)
                .await
        };
        let Moment { wires, position, in_doubt } = opened
            .await
            .with_context(|| format!("cannot start a snapshot of {}", self.log.endpoint))?;
        if !request.skips_altered {
            self.refuse_altered(request.tables).await?;
        }
        let chunks = Chunks::new(&request, self.chunk_rows)?.without(in_doubt);
        let chunks = Arc::new(chunks.returning_to(self.pool.clone()));
        let check = Some(Arc::new(ColumnCheck::new(self.conn.clone())));
        let readers = wires.into_iter().map(|wire| {
            Box::new(ChunkReader::new(wire, chunks.clone(), check.clone())) as Box<dyn BatchReader>
        });
        Ok(Snapshot {
            readers: readers.collect(),
            cursor: chunks,
            position: position.map(Position::from),
        })
    }
}

#[async_trait]
impl Rewind for MySqlSource {
    async fn locate(&mut self, wanted: &StartPosition) -> Result<Position> {
        Ok(self.log.locate(&mut *self.conn().await, &Locator::of(wanted)?).await?.into())
    }
}

/// Calls `visit` with each batch of the rows of `table`.
pub(crate) async fn scan(
    endpoint: &Endpoint,
    table: &Table,
    visit: &mut VisitBatch<'_>,
) -> Result<()> {
    let mut reader =
        ChunkReader::new(endpoint.wire().await?, Arc::new(Chunks::whole(table, None)?), None);
    while let Some(batch) = reader.next().await? {
        visit(&batch.rows)?;
    }
    Ok(())
}

fn check_readable(id: &TableId, table: &Described) -> Result<(), Diagnostic> {
    if let Some((column, spelling)) = table.unsupported.first() {
        return Err(Diagnostic::new(format!(
            "{id}.{column} has the type {spelling:.80}, which Millrace cannot read"
        ))
        .help("leave the table out with `tables.exclude`"));
    }
    if table.traits.is_empty() || table.traits.iter().any(|column| !column.readable) {
        return Err(Diagnostic::new(format!("the source's user may not read all of {id}")).help(
            format!(
                "run `GRANT SELECT ON {} TO ...`, or leave it out with `tables.exclude`",
                QUOTE.table(id)
            ),
        ));
    }
    Ok(())
}

/// The binlog has a label's number, and not its text.
fn check_labels(id: &TableId, table: &Described) -> Result<(), Diagnostic> {
    let Some(column) = &table.doubtful_labels else { return Ok(()) };
    let message = format!(
        "a `?` in the labels of {id}.{column} may stand for an emoji, which the source's user cannot find out"
    );
    let database = QUOTE.name(&id.database);
    Err(Diagnostic::new(message)
        .help(format!("run `GRANT CREATE TEMPORARY TABLES ON {database}.* TO ...`")))
}
