//! Gathers the committed row changes of the selected tables.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use async_trait::async_trait;
use millrace_model::{
    ChangeReader, Diagnostic, Gap, GapCause, Image, LogBatch, LogPosition, Position, Subscription,
    TableId, TableImages, Transaction,
};

use super::definitions::read_ddl;
use super::drift::Drift;
use super::event::Event;
use super::event_type::TABLE_MAP_EVENT;
use super::held::{Held, Released};
use super::indirect::{Detours, has_opened};
use super::log::{Log, START_OVER};
use super::position::BinlogPosition;
use super::rows::{self, Destination};
use super::statement::{self, Statement};
use super::stream::{Item, Stream};
use super::table_map::{self, Layout};
use crate::bytes::Bytes;
use crate::columns::{ColumnBuilder, Extent, finish_batch};

/// A batch ends at the first boundary after this many bytes of rows, or at twice as many.
const BATCH_BYTES: usize = 4 << 20;
const BATCH_TIME: Duration = Duration::from_millis(50);
/// With nothing new for this long, the reader has caught up.
const LULL: Duration = Duration::from_millis(2);

pub(crate) struct Reader {
    log: Log,
    stream: Stream,
    subscriptions: Vec<Subscription>,
    /// The indices of each table's subscriptions.
    by_name: HashMap<TableId, Vec<usize>>,
    /// The open transaction's tables by their number in the log.
    mapped: HashMap<u64, Mapped>,
    /// Where the open transaction starts, without GTIDs, and its own GTID.
    start: (BinlogPosition, Option<(String, u64)>),
    /// When the open transaction has committed.
    commit_time: i64,
    /// The open transaction has rows in this or an earlier batch.
    has_rows: bool,
    held: Held,
    /// XA transactions that wait for their commit, by their id.
    prepared: HashMap<String, Option<Released>>,
    /// What is left of a held transaction that has committed.
    released: Option<Released>,
    /// From the first write that is logged as a statement.
    detours: Option<Detours>,
    drift: Drift,
    /// Those that a batch has named.
    strangers: HashSet<TableId>,
    batch: OpenBatch,
    /// Those of the last batch's tables.
    expected: HashMap<usize, Extent>,
}

/// The subscriptions that get a table's rows, each with its layout unless its schema is another.
type Mapped = Vec<(usize, Option<Layout>)>;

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

impl OpenBatch {
    fn note_gap(&mut self, table: usize, cause: GapCause, at: &BinlogPosition) {
        if !self.changes.gaps.iter().any(|gap| gap.table == table && gap.cause == cause) {
            self.changes.gaps.push(Gap { table, cause, position: at.to_string() });
        }
    }
}

impl Reader {
    pub(crate) async fn open(log: Log, start: BinlogPosition) -> Result<Self> {
        Ok(Reader {
            stream: log.follow(start.clone()).await?,
            start: (BinlogPosition { gtids: None, ..start }, None),
            held: Held::new(log.spool()),
            log,
            subscriptions: Vec::new(),
            by_name: HashMap::new(),
            mapped: HashMap::new(),
            commit_time: 0,
            has_rows: false,
            prepared: HashMap::new(),
            released: None,
            detours: None,
            drift: Drift::default(),
            strangers: HashSet::new(),
            batch: OpenBatch::default(),
            expected: HashMap::new(),
        })
    }

    fn in_transaction(&self) -> bool {
        self.stream.in_transaction() || self.released.is_some()
    }

    /// Whether the open transaction is news to a subscription.
    fn concerns(&self, table: usize) -> bool {
        let from = self.subscriptions[table].from.get::<BinlogPosition>();
        !from.is_ok_and(|from| from.covers(&self.start.0, self.start.1.as_ref()))
    }

    fn concerned(&self) -> impl Iterator<Item = usize> {
        (0..self.subscriptions.len()).filter(|&table| self.concerns(table))
    }

    async fn take(&mut self, item: Item) -> Result<()> {
        match item {
            Item::Nothing => {}
            Item::Defines(logged) => self.batch.changes.ddl = read_ddl(&self.log, *logged).await?,
            Item::Start { gtid, is_xa, time } => {
                self.commit_time = time;
                self.start.0.file.clone_from(&self.stream.position.file);
                self.start.0.file_created = self.stream.position.file_created;
                (self.start.0.offset, self.start.1) = (self.stream.position.offset, gtid);
                self.has_rows = false;
                self.held.reset(is_xa);
                self.mapped.clear();
            }
            Item::TableMap(event) | Item::Rows(event) | Item::Write(event)
                if self.held.is_holding =>
            {
                self.held.keep(&event)?
            }
            Item::TableMap(event) | Item::Rows(event) | Item::Write(event) => {
                self.decode(&event).await?
            }
            Item::Commit
            | Item::XaPrepare { one_phase: true }
            | Item::Statement(Statement::Commit) => self.released = self.held.release(),
            Item::XaPrepare { one_phase: false } => {
                self.prepared.insert(self.held.xid.clone(), self.held.release());
            }
            Item::Statement(Statement::XaRollback(xid)) => drop(self.prepared.remove(&xid)),
            Item::Statement(Statement::XaCommit(xid)) => {
                self.released = match self.prepared.remove(&xid) {
                    Some(events) => events,
                    None if self.concerned().next().is_none() => None,
                    None => self.log.find_prepared(&xid, &self.start.0).await?,
                }
            }
            Item::Statement(Statement::Rollback) if self.has_rows => {
                let message =
                    format!("the transaction at {} has rows, but ends in ROLLBACK", self.start.0);
                return Err(Diagnostic::new(message).help(START_OVER).into());
            }
            Item::Statement(statement) => self.held.follow(&statement)?,
        }
        Ok(())
    }

    async fn decode(&mut self, event: &Event) -> Result<()> {
        let decoded = match event.kind() {
            TABLE_MAP_EVENT => self.map_table(event.data()),
            kind if rows::operations(kind).is_some() => self.decode_rows(event),
            _ => return self.note_statement(event).await,
        };
        let malformed = || {
            Diagnostic::new(format!("an event of the transaction at {} is malformed", self.start.0))
                .help(START_OVER)
        };
        Ok(decoded.ok_or_else(malformed)?)
    }

    /// Notes a gap for each table that a write may have changed without row events.
    async fn note_statement(&mut self, event: &Event) -> Result<()> {
        let Some(Statement::Writes(write)) = statement::parse(event, self.log.dialect.is_mariadb)
        else {
            return Ok(());
        };
        let is_opened = |table: &usize| has_opened(&write, &self.subscriptions[*table].table.id);
        let (opened, at) = (Vec::from_iter(self.concerned().filter(is_opened)), &self.start.0);
        if opened.is_empty() {
            return Ok(());
        }
        let detours = match &mut self.detours {
            Some(detours) => detours,
            none => none.insert(Detours::open(&self.log, at).await?),
        };
        let reach = detours.reach(&self.log, &write, at).await?;
        for table in opened {
            if let Some(way) = reach.way_to(&self.subscriptions[table].table.id, &write) {
                self.batch.note_gap(table, GapCause::Statement(way.clone()), at);
            }
        }
        Ok(())
    }

    fn map_table(&mut self, event: &[u8]) -> Option<()> {
        let (number, id, columns) = table_map::head(event)?;
        let (id, has_bare_doubles) =
            (self.log.dialect.names.table(id), self.log.dialect.has_bare_doubles);
        let concerned =
            self.by_name.get(&id).into_iter().flatten().filter(|&&table| self.concerns(table));
        let layouts = concerned.map(|&table| {
            (
                table,
                table_map::layout(
                    columns,
                    &self.subscriptions[table].table.schema,
                    has_bare_doubles,
                ),
            )
        });
        let layouts = Vec::from_iter(layouts);
        if !layouts.is_empty() {
            self.drift.note_number(&id, number);
        }
        self.mapped.insert(number, layouts);
        if !self.by_name.contains_key(&id) && !self.strangers.contains(&id) {
            self.batch.changes.strangers.push(id.clone());
            self.strangers.insert(id);
        }
        Some(())
    }

    fn decode_rows(&mut self, event: &Event) -> Option<()> {
        let (kind, data, time, at) = (event.kind(), event.data(), event.time(), &self.start.0);
        let cascades = rows::cascades(data);
        for (index, layout) in self.mapped.get(&Bytes(data).little(6)?)? {
            let (OpenBatch { tables, changes, bytes }, subscription) =
                (&mut self.batch, &self.subscriptions[*index]);
            if !std::mem::replace(&mut self.has_rows, true) || changes.transactions.is_empty() {
                changes
                    .transactions
                    .push(Transaction { start: at.to_string(), commit_time: self.commit_time });
            }
            let schema = &subscription.table.schema;
            let rows = tables.entry(*index).or_insert_with(|| TableRows {
                builders: self.expected.remove(index).unwrap_or_default().builders(&schema.columns),
                images: Vec::new(),
                missing: Vec::new(),
            });
            *bytes += data.len();
            let note = |operation, missing: &[usize]| {
                rows.missing.extend(missing.iter().map(|&column| (rows.images.len(), column)));
                rows.images.push(changes.images.len() as u32);
                // A column that the event lacks still takes room, in its array and in the list.
                *bytes += 24 * missing.len();
                let transaction = changes.transactions.len() as u32 - 1;
                changes.images.push(Image { operation, transaction, time, cascades });
            };
            let to =
                Destination { schema, builders: &mut rows.builders, unused: &subscription.unused };
            if layout
                .as_ref()
                .and_then(|layout| rows::decode(kind, data, layout, to, note))
                .is_none()
            {
                self.batch.note_gap(*index, GapCause::OtherSchema, at);
            }
        }
        Some(())
    }

    /// Takes one more event. Says `false` if none has come, and the batch should end.
    async fn advance(&mut self, may_wait: bool) -> Result<bool> {
        if let Some(released) = &mut self.released {
            match released.next()? {
                Some(event) => self.decode(&event).await?,
                None => self.released = None,
            }
            return Ok(true);
        }
        let item = if may_wait {
            self.stream.next().await?
        } else if let Some(item) = self.stream.waiting() {
            item?
        } else {
            let Ok(item) = tokio::time::timeout(LULL, self.stream.next()).await else {
                return Ok(false);
            };
            item?
        };
        self.take(item).await.map(|()| true)
    }

    async fn check_drift(&mut self) -> Result<()> {
        if self.drift.unchecked().is_empty() {
            return Ok(());
        }
        let tables = self.drift.unchecked().iter().filter_map(|id| self.by_name.get(id)).flatten();
        let tables = tables.filter(|&&table| self.concerns(table));
        let subscriptions =
            Vec::from_iter(tables.map(|&table| (table, &self.subscriptions[table])));
        for table in self.drift.check(&self.log, &subscriptions, &self.start.0).await? {
            self.batch.note_gap(table, GapCause::OtherSchema, &self.start.0);
        }
        Ok(())
    }

    fn finish_batch(&mut self) -> Result<LogBatch> {
        let OpenBatch { mut tables, mut changes, .. } = std::mem::take(&mut self.batch);
        for gap in changes.gaps.iter().filter(|gap| gap.cause == GapCause::OtherSchema) {
            tables.remove(&gap.table);
        }
        self.expected.clear();
        for (table, TableRows { builders, images, missing }) in tables {
            self.expected.insert(table, Extent::of(&builders, images.len() + images.len() / 8));
            let rows = finish_batch(&self.subscriptions[table].table, builders, images.len())
                .context("cannot read the binlog")?;
            changes.tables.extend((!images.is_empty()).then_some(TableImages {
                table,
                rows,
                images,
                missing,
            }));
        }
        changes.end = match &changes.ddl {
            Some(ddl) => Some(ddl.start.clone()),
            None => (!self.in_transaction()).then(|| self.stream.position.clone().into()),
        };
        Ok(changes)
    }
}

#[async_trait]
impl ChangeReader for Reader {
    fn subscribe(&mut self, subscriptions: Vec<Subscription>) {
        self.by_name.clear();
        for (index, Subscription { table, .. }) in subscriptions.iter().enumerate() {
            self.by_name.entry(table.id.clone()).or_default().push(index);
        }
        self.log.dialect.names.learn(self.by_name.keys());
        self.subscriptions = subscriptions;
    }

    async fn next(&mut self, until: Option<&Position>) -> Result<Option<LogBatch>> {
        let until = until.map(Position::get::<BinlogPosition>).transpose()?;
        let is_done = |reader: &Reader| {
            !reader.in_transaction()
                && until.is_some_and(|end| reader.stream.position.includes(end))
        };
        if is_done(self) {
            return Ok(None);
        }
        let mut first_boundary = None;
        while self.batch.changes.ddl.is_none()
            && self.advance(self.in_transaction() || first_boundary.is_none()).await?
        {
            let is_full = if self.in_transaction() {
                self.batch.bytes >= 2 * BATCH_BYTES
            } else {
                let waited = first_boundary.get_or_insert_with(Instant::now).elapsed();
                self.batch.bytes >= BATCH_BYTES || waited >= BATCH_TIME || is_done(self)
            };
            if is_full {
                break;
            }
        }
        self.check_drift().await?;
        self.finish_batch().map(Some)
    }
}
