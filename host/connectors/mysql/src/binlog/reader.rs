//! Gathers the committed row changes of the selected tables.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use async_trait::async_trait;
use millrace_model::{Batch, ChangeReader, Changes, Diagnostic, Position, Table, TableId};
use mysql_async::binlog::events::Event;

use super::rows::{self, Fault};
use super::statement::Statement;
use super::stream::{Item, Log, Stream};
use super::table_map::{self, Stored};
use crate::bytes::Bytes;
use crate::source::columns::{ColumnBuilder, Extent, finish_batch};

/// A stretch ends at the first boundary after this many bytes of rows, or at twice as many.
const STRETCH_BYTES: usize = 4 << 20;
const STRETCH_TIME: Duration = Duration::from_millis(50);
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
    start: (Position, Option<(String, u64)>),
    /// The open transaction has rows in this or an earlier stretch.
    has_rows: bool,
    held: Held,
    prepared: HashMap<String, Vec<Event>>,
    stretch: Stretch,
    /// Those of the last stretch's tables.
    expected: HashMap<usize, Extent>,
}

#[derive(Default)]
struct Stretch {
    tables: BTreeMap<usize, (Vec<ColumnBuilder>, Vec<u32>)>,
    changes: Changes,
    bytes: usize,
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
    pub(crate) async fn open(log: Log, start: Position) -> Result<Self> {
        Ok(Reader {
            stream: log.follow(start.clone()).await?,
            start: (Position { gtids: None, ..start }, None),
            log,
            tables: Vec::new(),
            by_name: HashMap::new(),
            mapped: HashMap::new(),
            has_rows: false,
            held: Held::default(),
            prepared: HashMap::new(),
            stretch: Stretch::default(),
            expected: HashMap::new(),
        })
    }

    /// Whether the open transaction is news to a table.
    fn concerns(&self, table: usize) -> bool {
        !self.tables[table].1.covers(&self.start.0, self.start.1.as_ref())
    }

    async fn take(&mut self, item: Item) -> Result<()> {
        let events = match item {
            Item::Nothing => return Ok(()),
            Item::Defines(logged) => {
                self.stretch.changes.ddl = self.log.read_ddl(*logged).await?;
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
                return Ok(self.check(&statement)?);
            }
        };
        events.iter().try_for_each(|event| self.decode(event))
    }

    /// Stops at a statement that changes a selected table's rows without row events.
    fn check(&self, statement: &Statement) -> Result<(), Diagnostic> {
        let at = &self.start.0;
        match statement {
            // The text is left out: it has values, which a transform may be there to hide.
            Statement::Writes(ids) => {
                // Without case, as some servers compare names.
                let folded = |id: &TableId| (id.database.to_lowercase(), id.table.to_lowercase());
                let named: Vec<_> = ids.iter().map(folded).collect();
                let concerned = (0..self.tables.len()).filter(|&table| self.concerns(table));
                match concerned
                    .map(|table| &self.tables[table].0.id)
                    .find(|id| named.contains(&folded(id)))
                {
                    Some(id) => Err(Diagnostic::new(format!(
                        "a write to {id} at {at} is logged as a statement, not as rows"
                    ))
                    .help(format!(
                        "have every session use `binlog_format = ROW`, then {}",
                        Diagnostic::resnapshot(id)
                    ))),
                    None => Ok(()),
                }
            }
            Statement::Rollback if self.has_rows => Err(Diagnostic::new(format!(
                "the transaction at {at} has rows, but ends in ROLLBACK"
            ))
            .help(START_OVER)),
            _ => Ok(()),
        }
    }

    fn map_table(&mut self, event: &[u8]) -> Option<Result<(), Diagnostic>> {
        let (number, id, rest) = table_map::head(event)?;
        let mut tables = self.by_name.get(&id).cloned().unwrap_or_default();
        tables.retain(|&table| self.concerns(table));
        let mut stored = Vec::new();
        for &table in &tables {
            let Some(own) = table_map::columns(rest, &self.tables[table].0.schema) else {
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
            stored = own;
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
        let (Stretch { tables, changes, bytes }, at) = (&mut self.stretch, &self.start.0);
        Some(indices.iter().try_for_each(|&index| {
            let Table { id, schema } = &*self.tables[index].0;
            if !std::mem::replace(&mut self.has_rows, true) || changes.transactions.is_empty() {
                changes.transactions.push(at.to_string());
            }
            let (builders, order) = tables.entry(index).or_insert_with(|| {
                let expected = self.expected.remove(&index).unwrap_or_default();
                (expected.builders(&schema.columns), Vec::new())
            });
            *bytes += event.len();
            let note = |operation| {
                changes.times.push(time);
                order.push(changes.log.len() as u32);
                changes.log.push((operation, changes.transactions.len() as u32 - 1));
            };
            rows::decode(kind, event, stored, schema, builders, note).map_err(|fault| {
                let again = Diagnostic::resnapshot(id);
                match fault {
                    Fault::Malformed => {
                        Diagnostic::new(format!("a row of {id} at {at} does not fit its columns"))
                            .help(again)
                    }
                    Fault::PartialImage => Diagnostic::new(format!(
                        "a row of {id} at {at} is logged without all its columns"
                    ))
                    .help(format!(
                        "have every session use `binlog_row_image = FULL`, then {again}"
                    )),
                }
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

    async fn next(&mut self, until: Option<&Position>) -> Result<Option<Changes>> {
        let is_done = |stream: &Stream| {
            !stream.in_transaction() && until.is_some_and(|end| stream.position.includes(end))
        };
        if is_done(&self.stream) {
            return Ok(None);
        }
        let mut first_boundary = None;
        while self.stretch.changes.ddl.is_none() {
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
                self.stretch.bytes >= 2 * STRETCH_BYTES
            } else {
                let waited = first_boundary.get_or_insert_with(Instant::now).elapsed();
                self.stretch.bytes >= STRETCH_BYTES
                    || waited >= STRETCH_TIME
                    || is_done(&self.stream)
            };
            if is_full {
                break;
            }
        }
        let Stretch { tables, mut changes, .. } = std::mem::take(&mut self.stretch);
        self.expected.clear();
        for (table, (builders, order)) in tables {
            self.expected.insert(table, Extent::of(&builders, order.len() + order.len() / 8));
            let rows = finish_batch(&self.tables[table].0, builders, order.len())
                .context("cannot read the binlog")?;
            changes.batches.push((Batch { table, rows }, order));
        }
        changes.end = match &changes.ddl {
            Some(ddl) => Some(ddl.start.clone()),
            None => (!self.stream.in_transaction()).then(|| self.stream.position.clone()),
        };
        Ok(Some(changes))
    }
}
