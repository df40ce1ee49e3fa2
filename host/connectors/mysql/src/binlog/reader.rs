//! Gathers the committed row changes of the selected tables.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use async_trait::async_trait;
use millrace_model::{
    ChangeReader, Diagnostic, Image, LogBatch, LogPosition, Position, Table, TableId, TableImages,
};
use mysql_async::binlog::events::Event;

use super::definitions::read_ddl;
use super::indirect::check_statement;
use super::position::BinlogPosition;
use super::rows;
use super::statement::Statement;
use super::stream::{Item, Log, Stream};
use super::table_map::{self, Stored};
use crate::bytes::Bytes;
use crate::columns::{ColumnBuilder, Extent, finish_batch};

/// A batch ends at the first boundary after this many bytes of rows, or at twice as many.
const BATCH_BYTES: usize = 4 << 20;
const BATCH_TIME: Duration = Duration::from_millis(50);
/// With nothing new for this long, the reader has caught up.
const LULL: Duration = Duration::from_millis(2);
const START_OVER: &str = "drop the target tables and run with `--restart`";

pub(crate) struct Reader {
    log: Log,
    stream: Stream,
    /// Each with the position before which its changes are left out.
    tables: Vec<(Arc<Table>, Position)>,
    by_name: HashMap<TableId, Vec<usize>>,
    /// The open transaction's tables by their number in the log, with those of `tables` that get their rows.
    mapped: HashMap<u64, (Vec<usize>, Vec<Stored>)>,
    /// Where the open transaction starts, without GTIDs, and its own GTID.
    start: (BinlogPosition, Option<(String, u64)>),
    /// The open transaction has rows in this or an earlier batch.
    has_rows: bool,
    held: Held,
    prepared: HashMap<String, Vec<Event>>,
    batch: OpenBatch,
    /// Those of the last batch's tables.
    expected: HashMap<usize, Extent>,
}

#[derive(Default)]
struct OpenBatch {
    tables: BTreeMap<usize, TableRows>,
    changes: LogBatch,
    bytes: usize,
}

/// What will be one table's [`TableImages`].
struct TableRows {
    builders: Vec<ColumnBuilder>,
    images: Vec<u32>,
    missing: Vec<(usize, usize)>,
}

/// The events of a transaction that may yet be undone: all of an XA transaction, and those after
/// a savepoint.
#[derive(Default)]
pub(super) struct Held {
    holding: bool,
    events: Vec<Event>,
    savepoints: HashMap<String, usize>,
    xid: String,
}

impl Held {
    pub(super) fn new(holding: bool) -> Self {
        Held { holding, ..Held::default() }
    }

    /// Gives the event back if it need not be held.
    pub(super) fn keep(&mut self, event: Event) -> Option<Event> {
        if !self.holding {
            return Some(event);
        }
        self.events.push(event);
        None
    }

    pub(super) fn follow(&mut self, statement: &Statement) {
        match statement {
            Statement::XaStart => self.holding = true,
            Statement::XaEnd(xid) => self.xid.clone_from(xid),
            Statement::Savepoint(name) => {
                self.holding = true;
                self.savepoints.insert(name.clone(), self.events.len());
            }
            Statement::RollbackTo(name) => {
                self.events.truncate(self.savepoints.get(name).copied().unwrap_or(0))
            }
            _ => {}
        }
    }

    pub(super) fn release(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }
}

impl Reader {
    pub(crate) async fn open(log: Log, start: BinlogPosition) -> Result<Self> {
        Ok(Reader {
            stream: log.follow(start.clone()).await?,
            start: (BinlogPosition { gtids: None, ..start }, None),
            log,
            tables: Vec::new(),
            by_name: HashMap::new(),
            mapped: HashMap::new(),
            has_rows: false,
            held: Held::default(),
            prepared: HashMap::new(),
            batch: OpenBatch::default(),
            expected: HashMap::new(),
        })
    }

    /// Whether the open transaction is news to a table.
    fn concerns(&self, table: usize) -> bool {
        let from = self.tables[table].1.get::<BinlogPosition>();
        !from.is_ok_and(|from| from.covers(&self.start.0, self.start.1.as_ref()))
    }

    async fn take(&mut self, item: Item) -> Result<()> {
        let events = match item {
            Item::Nothing => return Ok(()),
            Item::Defines(logged) => {
                self.batch.changes.ddl = read_ddl(&self.log, *logged).await?;
                return Ok(());
            }
            Item::Start { gtid, is_xa, .. } => {
                self.start.0.file.clone_from(&self.stream.position.file);
                (self.start.0.offset, self.start.1) = (self.stream.position.offset, gtid);
                (self.held, self.has_rows) = (Held::new(is_xa), false);
                self.mapped.clear();
                return Ok(());
            }
            Item::TableMap(event) | Item::Rows(event) => {
                return self.held.keep(event).map_or(Ok(()), |event| self.decode(&event));
            }
            Item::Commit
            | Item::XaPrepare { one_phase: true }
            | Item::Statement(Statement::Commit) => self.held.release(),
            Item::XaPrepare { one_phase: false } => {
                self.prepared.insert(self.held.xid.clone(), self.held.release());
                return Ok(());
            }
            Item::Statement(Statement::XaRollback(xid)) => {
                self.prepared.remove(&xid);
                return Ok(());
            }
            Item::Statement(Statement::XaCommit(xid)) => match self.prepared.remove(&xid) {
                Some(events) => events,
                None if (0..self.tables.len()).any(|table| self.concerns(table)) => {
                    self.log.find_prepared(&xid, &self.start.0).await?
                }
                None => return Ok(()),
            },
            Item::Statement(statement) => {
                self.held.follow(&statement);
                return self.check(&statement).await;
            }
        };
        events.iter().try_for_each(|event| self.decode(event))
    }

    /// Stops at a statement that changes a selected table's rows without row events.
    async fn check(&mut self, statement: &Statement) -> Result<()> {
        let at = &self.start.0;
        match statement {
            Statement::Writes(write) => {
                let concerned = (0..self.tables.len()).filter(|&table| self.concerns(table));
                let selected = Vec::from_iter(concerned.map(|table| &self.tables[table].0.id));
                check_statement(&self.log, write, &selected, at).await
            }
            Statement::Rollback if self.has_rows => Err(Diagnostic::new(format!(
                "the transaction at {at} has rows, but ends in ROLLBACK"
            ))
            .help(START_OVER)
            .into()),
            _ => Ok(()),
        }
    }

    fn map_table(&mut self, event: &[u8]) -> Option<Result<(), Diagnostic>> {
        let (number, id, rest) = table_map::head(event)?;
        let mut tables = self.by_name.get(&id).cloned().unwrap_or_default();
        tables.retain(|&table| self.concerns(table));
        let mut stored = Vec::new();
        for &table in &tables {
            let Some(logged) = table_map::columns(rest, &self.tables[table].0.schema) else {
                let message = format!(
                    "at {}, {id} has other columns than the job has tracked for it",
                    self.start.0
                );
                let help = format!(
                    "it may have been altered with `sql_log_bin` off; {}",
                    Diagnostic::resnapshot(&id)
                );
                return Some(Err(Diagnostic::new(message).help(help)));
            };
            stored = logged;
        }
        self.mapped.insert(number, (tables, stored));
        Some(Ok(()))
    }

    fn decode(&mut self, event: &Event) -> Result<()> {
        let (kind, data) = (event.header().event_type_raw(), event.data());
        let decoded = match rows::operations(kind) {
            None => self.map_table(data),
            Some(_) => self.decode_rows(kind, data, event.header().timestamp()),
        };
        let malformed = || {
            Diagnostic::new(format!("an event of the transaction at {} is malformed", self.start.0))
                .help(START_OVER)
        };
        Ok(decoded.ok_or_else(malformed)??)
    }

    fn decode_rows(&mut self, kind: u8, event: &[u8], time: u32) -> Option<Result<(), Diagnostic>> {
        let (indices, stored) = self.mapped.get(&Bytes(event).little(6)?)?;
        let (OpenBatch { tables, changes, bytes }, at) = (&mut self.batch, &self.start.0);
        Some(indices.iter().try_for_each(|&index| {
            let Table { id, schema } = &*self.tables[index].0;
            if !std::mem::replace(&mut self.has_rows, true) || changes.transactions.is_empty() {
                changes.transactions.push(at.to_string());
            }
            let rows = tables.entry(index).or_insert_with(|| {
                let expected = self.expected.remove(&index).unwrap_or_default();
                TableRows {
                    builders: expected.builders(&schema.columns),
                    images: Vec::new(),
                    missing: Vec::new(),
                }
            });
            *bytes += event.len();
            let note = |operation, missing: &[usize]| {
                rows.missing.extend(missing.iter().map(|&column| (rows.images.len(), column)));
                rows.images.push(changes.images.len() as u32);
                let transaction = changes.transactions.len() as u32 - 1;
                changes.images.push(Image { operation, transaction, time });
            };
            rows::decode(kind, event, stored, schema, &mut rows.builders, note).ok_or_else(|| {
                Diagnostic::new(format!("a row of {id} at {at} does not fit its columns"))
                    .help(Diagnostic::resnapshot(id))
            })
        }))
    }
}

#[async_trait]
impl ChangeReader for Reader {
    fn subscribe(&mut self, tables: Vec<(Arc<Table>, Position)>) {
        self.by_name.clear();
        for (index, (table, _)) in tables.iter().enumerate() {
            self.by_name.entry(table.id.clone()).or_default().push(index);
        }
        self.tables = tables;
    }

    async fn next(&mut self, until: Option<&Position>) -> Result<Option<LogBatch>> {
        let until = until.map(Position::get::<BinlogPosition>).transpose()?;
        let is_done = |stream: &Stream| {
            !stream.in_transaction() && until.is_some_and(|end| stream.position.includes(end))
        };
        if is_done(&self.stream) {
            return Ok(None);
        }
        let mut first_boundary = None;
        while self.batch.changes.ddl.is_none() {
            let item = if self.stream.in_transaction() || first_boundary.is_none() {
                self.stream.next().await?
            } else if let Some(item) = self.stream.waiting() {
                item?
            } else {
                let Ok(item) = tokio::time::timeout(LULL, self.stream.next()).await else { break };
                item?
            };
            self.take(item).await?;
            let is_full = if self.stream.in_transaction() {
                self.batch.bytes >= 2 * BATCH_BYTES
            } else {
                let waited = first_boundary.get_or_insert_with(Instant::now).elapsed();
                self.batch.bytes >= BATCH_BYTES || waited >= BATCH_TIME || is_done(&self.stream)
            };
            if is_full {
                break;
            }
        }
        let OpenBatch { tables, mut changes, .. } = std::mem::take(&mut self.batch);
        self.expected.clear();
        for (table, TableRows { builders, images, missing }) in tables {
            self.expected.insert(table, Extent::of(&builders, images.len() + images.len() / 8));
            let rows = finish_batch(&self.tables[table].0, builders, images.len())
                .context("cannot read the binlog")?;
            changes.tables.push(TableImages { table, rows, images, missing });
        }
        changes.end = match &changes.ddl {
            Some(ddl) => Some(ddl.start.clone()),
            None => (!self.stream.in_transaction()).then(|| self.stream.position.clone().into()),
        };
        Ok(Some(changes))
    }
}
