//! A source over [`Database`]. It cannot rewind, and drops its log as the job acknowledges it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use arrow_array::RecordBatch;
use async_trait::async_trait;
use millrace_model::{
    BatchReader, Browse, Cascades, ChangeReader, Charset, Ddl, Description, Diagnostic, Encoding,
    ErrorKind, Gap, GapCause, Image, LogBatch, LogPosition, Operation, Outline, Position, Snapshot,
    SnapshotRequest, Source, SourceTable, Subscription, Table, TableId, TableImages, Timing,
    Transaction, Uncopyable,
};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::chunks::{Chunks, SharedChunks};
use crate::database::{Database, LogEntry};
use crate::network::Network;
use crate::rows::{Row, from_batch, to_batch};

/// How many entries of the log are before a position.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Offset(usize);

impl fmt::Display for Offset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl LogPosition for Offset {
    const NOTATION: &str = "a number";

    fn is_notation(text: &str) -> bool {
        text.parse::<usize>().is_ok()
    }

    fn includes(&self, other: &Self) -> bool {
        self.0 >= other.0
    }

    fn time(&self) -> Option<i64> {
        None
    }

    fn short_name(&self) -> String {
        self.to_string()
    }
}

/// When the transaction that starts at `offset` commits. Four share each second, as in MySQL 5.7.
fn commit_time(offset: usize) -> i64 {
    (1_000_000_000 + offset as i64 / 4) * 1_000_000
}

fn offset_of(position: &Position) -> usize {
    position.get::<Offset>().unwrap().0
}

/// Fails if the job needs a part of the log that it has acknowledged.
fn retained(database: &Database, position: &Position) -> Result<usize> {
    let (offset, purged) = (offset_of(position), database.purged);
    ensure!(
        offset >= purged,
        Diagnostic::new(format!(
            "the log is needed from {offset}, but was acknowledged up to {purged}"
        ))
    );
    Ok(offset)
}

fn statement_at(database: &Database, offset: usize) -> Option<Ddl> {
    let LogEntry::Statement { text, event } = database.log.get(offset)? else { return None };
    Some(Ddl {
        text: text.clone(),
        start: Offset(offset).into(),
        precedes: Arc::new(move |position| offset_of(position) > offset),
        end: Some(Offset(offset + 1).into()),
        events: vec![event.clone()],
    })
}

fn stale(id: &TableId) -> Diagnostic {
    Diagnostic::new(format!("{id} has just changed")).with_kind(ErrorKind::StalePlan)
}

pub(crate) struct MemorySource(Network);

impl MemorySource {
    pub(crate) fn new(network: Network) -> Self {
        MemorySource(network)
    }

    async fn query<T>(&self, work: impl FnOnce(&mut Database) -> Result<T>) -> Result<T> {
        self.0.call(|| work(&mut self.0.world.database.lock().unwrap())).await
    }
}

#[async_trait]
impl Browse for MemorySource {
    async fn list(&mut self) -> Result<BTreeMap<String, Vec<String>>> {
        bail!("a run does not browse")
    }

    async fn outline(&mut self, _: &TableId) -> Result<Option<Outline>> {
        bail!("a run does not browse")
    }
}

#[async_trait]
impl Source for MemorySource {
    fn location(&self) -> String {
        "the simulated source".into()
    }

    fn server_identity(&self) -> &str {
        "source"
    }

    fn advise_full_images(&self, _: &TableId) -> String {
        "log whole rows".into()
    }

    async fn list_tables(&mut self) -> Result<Vec<TableId>> {
        self.query(|database| Ok(database.tables.keys().cloned().collect())).await
    }

    async fn list_uncopyable(&mut self) -> Result<Vec<Uncopyable>> {
        Ok(Vec::new())
    }

    async fn describe(&mut self, tables: &[TableId]) -> Result<Description> {
        self.query(|database| {
            let tables = tables.iter().map(|id| {
                let stored = database.tables.get(id).ok_or_else(|| stale(id))?;
                Ok(SourceTable {
                    table: Table { id: id.clone(), schema: stored.schema.clone() },
                    estimated_rows: stored.rows.len() as u64,
                })
            });
            Ok(Description { tables: tables.collect::<Result<_>>()?, warnings: Vec::new() })
        })
        .await
    }

    async fn database_encodings(&mut self) -> Result<BTreeMap<String, Encoding>> {
        Ok(BTreeMap::new())
    }

    async fn charset(&mut self, name: &str) -> Result<Charset> {
        bail!("no simulated column is in {name}")
    }

    async fn snapshot(&mut self, request: SnapshotRequest<'_>) -> Result<Snapshot> {
        let (network, dice) = (&self.0, &self.0.world.dice);
        self.query(|database| {
            let exact = if let Timing::Exact(tables) = request.timing { tables } else { &[] };
            if !exact.is_empty() {
                database.commit_all();
            }
            let position = (!exact.is_empty()).then(|| Offset(database.log.len()).into());
            let mut chunks = Chunks {
                waiting: VecDeque::new(),
                cursors: request.cursors.into(),
                skipped: BTreeSet::new(),
                left: request.budget.map_or(usize::MAX, |_| 1 + dice.below(4)),
            };
            for (index, SourceTable { table, .. }) in request.tables.iter().enumerate() {
                // Without a lock, each table is read at a moment of its own.
                if exact.is_empty() && !network.is_quiet() && dice.one_in(3) {
                    database.transact(dice);
                }
                match database
                    .visible()
                    .get(&table.id)
                    .filter(|stored| stored.schema == table.schema)
                {
                    Some(stored) => chunks.add_table(
                        index,
                        &request,
                        stored.rows.clone(),
                        exact.contains(&index),
                    )?,
                    None if request.skips_altered => _ = chunks.skipped.insert(index),
                    None => bail!(stale(&table.id)),
                }
            }
            let chunks = SharedChunks(Arc::new(chunks.into()), network.clone());
            let readers = (0..request.parallelism)
                .map(|_| Box::new(chunks.clone()) as Box<dyn BatchReader>)
                .collect();
            Ok(Snapshot { readers, cursor: Arc::new(chunks), position })
        })
        .await
    }

    async fn cut(&mut self, _: &SourceTable, _: &[u64]) -> Result<Vec<Vec<String>>> {
        Ok(Vec::new())
    }

    async fn are_after(
        &mut self,
        table: &Table,
        rows: &RecordBatch,
        key: &[String],
    ) -> Result<Vec<bool>> {
        let rows = from_batch(&table.schema, rows);
        self.query(|_| Ok(rows.iter().map(|row| row["id"] > key[0]).collect())).await
    }

    async fn first_rows(&mut self, _: &Table, _: usize) -> Result<Box<dyn BatchReader>> {
        bail!("a run without hidden columns reads no first rows")
    }

    async fn rows_by_key(
        &mut self,
        table: &Table,
        rows: &RecordBatch,
    ) -> Result<Option<RecordBatch>> {
        let sought = from_batch(&table.schema, rows);
        self.query(|database| {
            let stored =
                database.visible().get(&table.id).filter(|stored| stored.schema == table.schema);
            let found = stored.map(|stored| {
                let mut rows = stored.rows.clone();
                rows.retain(|row| sought.iter().any(|other| other["id"] == row["id"]));
                to_batch(&table.schema, &rows)
            });
            found.transpose()
        })
        .await
    }

    async fn cascades(&mut self, _: &[TableId]) -> Result<Cascades> {
        self.query(|database| {
            let keys = database.foreign_keys.clone();
            let parents = BTreeSet::from_iter(keys.iter().map(|key| key.parent.clone()));
            let describe = |id| Table { schema: database.tables[&id].schema.clone(), id };
            Ok(Cascades {
                keys,
                parents: parents.into_iter().map(describe).collect(),
                ..Cascades::default()
            })
        })
        .await
    }

    async fn check_log(&mut self, _: &[TableId]) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    async fn current_position(&mut self) -> Result<Position> {
        let end = self.log_end().await?;
        self.await_visible(&end).await.map(|()| end)
    }

    async fn await_visible(&mut self, position: &Position) -> Result<()> {
        self.query(|database| {
            if offset_of(position) >= database.log.len() {
                database.commit_all();
            }
            Ok(())
        })
        .await
    }

    async fn log_end(&mut self) -> Result<Position> {
        self.query(|database| Ok(Offset(database.log.len()).into())).await
    }

    async fn resume(&mut self, position: &Position) -> Result<Position> {
        self.query(|database| retained(database, position).map(|_| position.clone())).await
    }

    async fn current_time(&mut self) -> Result<i64> {
        self.query(|database| Ok(commit_time(database.log.len()))).await
    }

    async fn bytes_after(&mut self, _: &Position) -> Result<Option<u64>> {
        Ok(None)
    }

    async fn changes(&mut self, start: &Position) -> Result<Box<dyn ChangeReader>> {
        let offset = self.query(|database| retained(database, start)).await?;
        Ok(Box::new(LogReader {
            network: self.0.clone(),
            offset,
            rows_given: 0,
            subscriptions: Vec::new(),
        }))
    }

    async fn ddl_between(&mut self, start: &Position, end: &Position) -> Result<Vec<Ddl>> {
        self.query(|database| {
            Ok((retained(database, start)?..offset_of(end))
                .filter_map(|offset| statement_at(database, offset))
                .collect())
        })
        .await
    }

    /// Several workers would each need a log of their own.
    async fn acknowledge(&mut self, position: &Position) -> Result<()> {
        let purged = if self.0.world.scenario.has_workers { 0 } else { offset_of(position) };
        self.query(|database| {
            database.purged = database.purged.max(purged);
            Ok(())
        })
        .await
    }
}

struct LogReader {
    network: Network,
    offset: usize,
    /// Of the transaction at `offset`.
    rows_given: usize,
    subscriptions: Vec<Subscription>,
}

impl LogReader {
    /// A few entries, of which the last may be cut short.
    fn read(&mut self, database: &Database, end: usize) -> Result<LogBatch> {
        let (dice, mut batch, mut tables) = (
            &self.network.world.dice,
            LogBatch::default(),
            BTreeMap::<_, (Vec<Row>, Vec<u32>, Vec<(usize, usize)>)>::new(),
        );
        let end = end.min(self.offset + 1 + dice.below(6));
        'entries: while let Some(LogEntry::Transaction(rows)) = database.log[..end].get(self.offset)
        {
            batch.transactions.push(Transaction {
                start: self.offset.to_string(),
                commit_time: commit_time(self.offset),
            });
            for logged in &rows[self.rows_given..] {
                let subscriptions = self.subscriptions.iter().enumerate();
                for (index, Subscription { table, unused, .. }) in
                    subscriptions.filter(|(_, wanted)| {
                        wanted.table.id == logged.table && offset_of(&wanted.from) <= self.offset
                    })
                {
                    // Only a parent's schema may be the one that the source has now.
                    let misfits = !unused.is_empty()
                        && table.schema.columns.len() != logged.schema.columns.len();
                    if logged.is_statement || misfits {
                        let cause = if misfits {
                            GapCause::OtherSchema
                        } else {
                            GapCause::Statement("directly".into())
                        };
                        batch.gaps.push(Gap {
                            table: index,
                            cause,
                            position: self.offset.to_string(),
                        });
                        continue;
                    }
                    ensure!(
                        table.schema == logged.schema || !unused.is_empty(),
                        Diagnostic::new(format!(
                            "{} is read with a wrong schema at {}",
                            table.id, self.offset
                        ))
                    );
                    let (rows, images, missing) = tables.entry(index).or_default();
                    let mut row = logged.row.clone();
                    for &column in logged.missing.iter().chain(unused) {
                        row.remove(&table.schema.columns[column].name);
                    }
                    missing.extend(logged.missing.iter().map(|&column| (rows.len(), column)));
                    rows.push(row);
                    images.push(batch.images.len() as u32);
                }
                batch.images.push(Image {
                    operation: logged.operation,
                    transaction: batch.transactions.len() as u32 - 1,
                    time: 0,
                    cascades: logged.cascades,
                });
                self.rows_given += 1;
                if logged.operation != Operation::UpdateBefore && dice.one_in(20) {
                    break 'entries;
                }
            }
            (self.offset, self.rows_given) = (self.offset + 1, 0);
        }
        for (table, (rows, images, missing)) in tables {
            let rows = to_batch(&self.subscriptions[table].table.schema, &rows)?;
            batch.tables.push(TableImages { table, rows, images, missing });
        }
        batch.end = (self.rows_given == 0).then(|| Offset(self.offset).into());
        batch.ddl = statement_at(database, self.offset).filter(|_| self.offset < end);
        self.offset += usize::from(batch.ddl.is_some());
        Ok(batch)
    }
}

#[async_trait]
impl ChangeReader for LogReader {
    fn subscribe(&mut self, subscriptions: Vec<Subscription>) {
        self.subscriptions = subscriptions;
    }

    async fn next(&mut self, until: Option<&Position>) -> Result<Option<LogBatch>> {
        let (until, network) = (until.map_or(usize::MAX, offset_of), self.network.clone());
        if self.offset >= until {
            return Ok(None);
        }
        if self.offset == network.world.database.lock().unwrap().log.len() {
            sleep(Duration::from_millis(300)).await;
        }
        let read = || {
            let database = network.world.database.lock().unwrap();
            self.read(&database, until.min(database.log.len())).map(Some)
        };
        network.call(read).await
    }
}
