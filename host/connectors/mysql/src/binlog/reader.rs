//! Gathers the committed row changes of the selected tables.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use async_trait::async_trait;
use millrace_model::{Batch, ChangeReader, Changes, Diagnostic, Position, Table, TableId};
use mysql_async::binlog::events::Event;

use super::bytes::Bytes;
use super::rows::{self, Fault};
use super::statement::Statement;
use super::stream::{Item, Log, Stream};
use super::table_map::{self, Stored};
use crate::source::columns::{ColumnBuilder, finish_batch};

/// A stretch ends at the first boundary after this many bytes of rows, or at twice as many.
const STRETCH_BYTES: usize = 4 << 20;
const STRETCH_TIME: Duration = Duration::from_millis(50);
/// With nothing new for this long, the reader has caught up.
const LULL: Duration = Duration::from_millis(2);
const START_OVER: &str = "drop the target tables and run with `--restart`";

pub(crate) struct Reader {
    log: Log,
    stream: Stream,
    end: Option<Position>,
    /// Each with the position before which its changes are left out.
    tables: Vec<(Table, Position)>,
    by_name: HashMap<TableId, usize>,
    /// The open transaction's tables by their number in the log; `None` for those left out.
    mapped: HashMap<u64, Option<(usize, Vec<Stored>)>>,
    /// Where the open transaction starts, without GTIDs, and its own GTID.
    start: (Position, Option<(String, u64)>),
    /// The open transaction has rows in this or an earlier stretch.
    has_rows: bool,
    held: Held,
    prepared: HashMap<String, Vec<Event>>,
    stretch: Stretch,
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
    pub(crate) async fn open(
        log: Log,
        tables: Vec<(Table, Position)>,
        start: Position,
        end: Option<Position>,
    ) -> Result<Self> {
        Ok(Reader {
            stream: log.open(start.clone(), log.server_id).await?,
            by_name: tables
                .iter()
                .enumerate()
                .map(|(index, (table, _))| (table.id.clone(), index))
                .collect(),
            start: (Position { gtids: None, ..start }, None),
            log,
            end,
            tables,
            mapped: HashMap::new(),
            has_rows: false,
            held: Held::default(),
            prepared: HashMap::new(),
            stretch: Stretch::default(),
        })
    }

    fn is_done(&self) -> bool {
        self.end.as_ref().is_some_and(|end| self.stream.position.includes(end))
    }

    /// Whether the open transaction is news to a table.
    fn concerns(&self, table: usize) -> bool {
        !self.tables[table].1.covers(&self.start.0, self.start.1.as_ref())
    }

    async fn take(&mut self, item: Item) -> Result<()> {
        let events = match item {
            Item::Nothing => return Ok(()),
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
            | Item::Statement(Statement::Commit, _) => self.held.release(),
            Item::XaPrepare { one_phase: false } => {
                self.prepared.insert(self.held.xid.clone(), self.held.release());
                return Ok(());
            }
            Item::Statement(Statement::XaRollback(xid), _) => {
                self.prepared.remove(&xid);
                return Ok(());
            }
            Item::Statement(Statement::XaCommit(xid), _) => match self.prepared.remove(&xid) {
                Some(events) => events,
                None if (0..self.tables.len()).any(|table| self.concerns(table)) => {
                    self.log.find_prepared(&xid, &self.start.0).await?
                }
                None => return Ok(()),
            },
            Item::Statement(statement, text) => {
                self.held.follow(&statement);
                return Ok(self.check(&statement, &text)?);
            }
        };
        events.iter().try_for_each(|event| self.decode(event))
    }

    /// Stops at a statement that changes a selected table without row events.
    fn check(&self, statement: &Statement, text: &str) -> Result<(), Diagnostic> {
        let at = &self.start.0;
        // Without case, as some servers compare names.
        let same = |a: &str, b: &str| a.to_lowercase() == b.to_lowercase();
        let find = |touches: &dyn Fn(&TableId) -> bool| {
            let mut concerned = (0..self.tables.len()).filter(|&table| self.concerns(table));
            concerned
                .find(|&table| touches(&self.tables[table].0.id))
                .map(|table| &self.tables[table].0.id)
        };
        let among = |ids: &[TableId]| {
            find(&|own| {
                ids.iter()
                    .any(|id| same(&id.table, &own.table) && same(&id.database, &own.database))
            })
        };
        let altered = match statement {
            Statement::Alters(ids) => among(ids),
            Statement::DropsDatabase(database) => find(&|own| same(database, &own.database)),
            // The text is left out: it has values, which a transform may be there to hide.
            Statement::Writes(ids) => {
                return among(ids).map_or(Ok(()), |id| {
                    Err(Diagnostic::new(format!(
                        "a write to {id} at {at} is logged as a statement, not as rows"
                    ))
                    .help(format!(
                        "have every session use `binlog_format = ROW`, then {START_OVER}"
                    )))
                });
            }
            Statement::Rollback if self.has_rows => {
                return Err(Diagnostic::new(format!(
                    "the transaction at {at} has rows, but ends in ROLLBACK"
                ))
                .help(START_OVER));
            }
            _ => None,
        };
        altered.map_or(Ok(()), |id| {
            Err(Diagnostic::new(format!(
                "{id} was altered at {at}, and this version cannot follow that: {text:.200}"
            ))
            .help(START_OVER))
        })
    }

    fn decode(&mut self, event: &Event) -> Result<()> {
        let (kind, data, at) = (event.header().event_type_raw(), event.data(), &self.start.0);
        let malformed = || {
            Diagnostic::new(format!("an event of the transaction at {at} is malformed"))
                .help(START_OVER)
        };
        if rows::operations(kind).is_none() {
            let (number, id, rest) = table_map::head(data).ok_or_else(malformed)?;
            let selected = self.by_name.get(&id).copied().filter(|&table| self.concerns(table));
            let mapped = selected.map(|table| {
                let stored = table_map::columns(rest)
                    .filter(|stored| table_map::matches(stored, &self.tables[table].0.schema));
                let differs = || {
                    Diagnostic::new(format!("at {at}, {id} had other columns than it has now"))
                        .help(START_OVER)
                };
                stored.map(|stored| (table, stored)).ok_or_else(differs)
            });
            self.mapped.insert(number, mapped.transpose()?);
            return Ok(());
        }
        let mapped = Bytes(data)
            .little(6)
            .and_then(|number| self.mapped.get(&number))
            .ok_or_else(malformed)?;
        let Some((index, stored)) = mapped else { return Ok(()) };
        let (table, Stretch { tables, changes, bytes }) =
            (&self.tables[*index].0, &mut self.stretch);
        if !std::mem::replace(&mut self.has_rows, true) || changes.transactions.is_empty() {
            changes.transactions.push(at.to_string());
        }
        let new = || {
            (
                table
                    .schema
                    .columns
                    .iter()
                    .map(|column| ColumnBuilder::new(&column.data_type, 0, 0))
                    .collect(),
                Vec::new(),
            )
        };
        let (builders, order) = tables.entry(*index).or_insert_with(new);
        *bytes += data.len();
        let note = |operation| {
            order.push(changes.log.len() as u32);
            changes.log.push((operation, changes.transactions.len() as u32 - 1));
        };
        Ok(rows::decode(kind, data, stored, &table.schema, builders, note).map_err(|fault| {
            match fault {
                Fault::Malformed => Diagnostic::new(format!(
                    "a row of {} at {at} does not fit its columns",
                    table.id
                ))
                .help(START_OVER),
                Fault::PartialImage => Diagnostic::new(format!(
                    "a row of {} at {at} is logged without all its columns",
                    table.id
                ))
                .help(format!(
                    "have every session use `binlog_row_image = FULL`, then {START_OVER}"
                )),
            }
        })?)
    }
}

#[async_trait]
impl ChangeReader for Reader {
    async fn next(&mut self) -> Result<Option<Changes>> {
        if self.is_done() {
            return Ok(None);
        }
        let mut first_boundary = None;
        loop {
            let item = if self.stream.in_transaction() || first_boundary.is_none() {
                self.stream.next().await?
            } else {
                let Ok(item) = tokio::time::timeout(LULL, self.stream.next()).await else { break };
                item?
            };
            self.take(item).await?;
            let is_full = if self.stream.in_transaction() {
                self.stretch.bytes >= 2 * STRETCH_BYTES
            } else {
                let waited = first_boundary.get_or_insert_with(Instant::now).elapsed();
                self.stretch.bytes >= STRETCH_BYTES || waited >= STRETCH_TIME || self.is_done()
            };
            if is_full {
                break;
            }
        }
        let Stretch { tables, mut changes, .. } = std::mem::take(&mut self.stretch);
        for (table, (builders, order)) in tables {
            let rows = finish_batch(&self.tables[table].0, builders, order.len())
                .context("cannot read the binlog")?;
            changes.batches.push((Batch { table, rows }, order));
        }
        changes.end = (!self.stream.in_transaction()).then(|| self.stream.position.clone());
        Ok(Some(changes))
    }
}
