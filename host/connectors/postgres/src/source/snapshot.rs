//! Snapshots. All readers of one share an exported snapshot, and read each chunk in a transaction of
//! its own. So no lock outlasts a chunk, however many tables there are.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use async_trait::async_trait;
use millrace_model::{
    Batch, BatchReader, ErrorKind, KeyCursor, Snapshot, SnapshotCursor, SnapshotRequest, Timing,
};
use tokio::sync::Mutex;

use super::copy::{Copier, Copying};
use super::position::parse_lsn;
use super::server::Server;
use super::slots;
use super::wire::{Mode, Wire};

/// Where a chunk of integer keys had no gap, this many more are counted off without asking the server.
const DENSE_CHUNKS: u32 = 8;
/// For a table that the server has no statistics of.
const USUAL_ROWS_ON_A_PAGE: u64 = 50;

struct Chunks {
    server: Arc<Server>,
    /// The snapshot's name.
    name: String,
    tables: Vec<Range>,
    /// Of one chunk.
    rows: u64,
    skips_altered: bool,
    deadline: Option<Instant>,
    state: Mutex<State>,
}

/// What is to be read of one table.
struct Range {
    copier: Copier,
    through: Option<Vec<String>>,
    estimated_rows: u64,
    /// It is read whole or not at all.
    is_indivisible: bool,
    /// No cursor within it is needed, so it is read in ranges of pages, which takes no index.
    is_by_pages: bool,
}

struct State {
    /// The snapshot lasts as long as its transaction.
    exporter: Option<(Wire, Mode)>,
    /// The tables that are left, the largest last.
    left: Vec<usize>,
    cursors: Vec<KeyCursor>,
    /// These three are of the last of those tables.
    is_table_begun: bool,
    next_page: u64,
    dense_chunks: u32,
    /// What is left of the budget.
    rows_left: u64,
    has_begun: bool,
    skipped: BTreeSet<usize>,
}

struct ChunkReader {
    chunks: Arc<Chunks>,
    /// `None` before its first chunk, and after its last.
    wire: Option<Wire>,
    current: Option<(usize, Copying)>,
}

pub(super) async fn open(server: &Arc<Server>, request: SnapshotRequest<'_>) -> Result<Snapshot> {
    let SnapshotRequest { tables, readings, cursors, parallelism, timing, skips_altered, budget } =
        request;
    let exact = if let Timing::Exact(tables) = timing { Some(tables) } else { None };
    let (exporter, name, lsn) = export(server, exact.is_some())
        .await
        .with_context(|| format!("cannot start a snapshot of {}", server.settings.endpoint))?;
    let view = server
        .watch
        .look_at(&Vec::from_iter(tables.iter().map(|source| source.table.id.clone())))
        .await?;
    let (mut ranges, mut skipped) = (Vec::new(), BTreeSet::new());
    for (index, (source, reading)) in tables.iter().zip(readings).enumerate() {
        let copier = Copier::new(&source.table, &reading.unused)?;
        let planned = &source.table.schema;
        let is_as_planned = view.named(&source.table.id).is_some_and(|now| {
            now.schema.identity == planned.identity
                && now.schema.columns.iter().zip(&planned.columns).all(|(now, planned)| {
                    (now.nullable, &now.data_type) == (planned.nullable, &planned.data_type)
                })
        });
        if !is_as_planned {
            anyhow::ensure!(skips_altered, copier.altered());
            skipped.insert(index);
        }
        let is_whole = cursors[index] == KeyCursor::Start && reading.through.is_none();
        let is_indivisible =
            exact.is_some_and(|tables| tables.contains(&index)) || !copier.key.has_ranges();
        let is_by_pages = is_whole && (is_indivisible || budget.is_none());
        ranges.push(Range {
            copier,
            through: reading.through.clone(),
            estimated_rows: source.estimated_rows,
            is_indivisible,
            is_by_pages,
        });
    }
    let mut left = Vec::from_iter(
        (0..tables.len())
            .rev()
            .filter(|index| cursors[*index] != KeyCursor::End && !skipped.contains(index)),
    );
    left.sort_by_key(|&index| tables[index].estimated_rows);
    let rows_left = budget.map_or(u64::MAX, |budget| budget.rows);
    let state = State {
        exporter: Some(exporter),
        left,
        cursors: cursors.into(),
        is_table_begun: false,
        next_page: 0,
        dense_chunks: 0,
        rows_left,
        has_begun: false,
        skipped,
    };
    let chunks = Arc::new(Chunks {
        server: server.clone(),
        name,
        tables: ranges,
        // Each reader gets two chunks of the budget, so that they end at about the same time.
        rows: server.settings.chunk_rows.min(rows_left.div_ceil(2 * parallelism as u64).max(1)),
        skips_altered,
        deadline: budget.map(|budget| Instant::now() + budget.time),
        state: state.into(),
    });
    let readers = (0..parallelism).map(|_| {
        Box::new(ChunkReader { chunks: chunks.clone(), wire: None, current: None })
            as Box<dyn BatchReader>
    });
    Ok(Snapshot {
        readers: readers.collect(),
        position: lsn.map(|lsn| server.position(lsn).into()),
        cursor: chunks,
    })
}

/// Only a new replication slot knows which position a snapshot is of. It waits for the transactions
/// that are running.
async fn export(
    server: &Server,
    needs_position: bool,
) -> Result<((Wire, Mode), String, Option<u64>)> {
    if !needs_position {
        let mut wire = server.wire().await?;
        let name = wire
            .query("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SELECT pg_export_snapshot()")
            .await?
            .concat()
            .pop()
            .flatten();
        return Ok(((wire, Mode::Queries), name.context("the server exports no snapshot")?, None));
    }
    let mut wire = Wire::open(&server.settings.endpoint, Mode::Replication).await?;
    let (_, answer) = slots::temporary(&mut wire, |name| {
        format!("CREATE_REPLICATION_SLOT {name} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT")
    })
    .await?;
    let [_, Some(lsn), Some(name), ..] = &answer[..] else {
        anyhow::bail!("the server exports no snapshot")
    };
    Ok((
        (wire, Mode::Replication),
        name.clone(),
        Some(parse_lsn(lsn).context("the server gives no LSN")?),
    ))
}

impl Chunks {
    /// Begins the transaction of the next chunk, and gives its table and its condition.
    async fn next(&self, wire: &mut Option<Wire>) -> Result<Option<(usize, String)>> {
        let mut state = self.state.lock().await;
        let is_spent = state.has_begun
            && (state.rows_left == 0
                || self.deadline.is_some_and(|deadline| Instant::now() >= deadline));
        while let Some(&index) = state.left.last() {
            let range = &self.tables[index];
            if is_spent && !(range.is_indivisible && state.is_table_begun) {
                break;
            }
            let wire = match wire {
                Some(wire) => wire,
                None => wire.insert(self.server.wire().await?),
            };
            let pages = match range.copier.begin(wire, Some(&self.name)).await {
                Err(error)
                    if self.skips_altered
                        && !state.is_table_begun
                        && ErrorKind::of(&error) == ErrorKind::StalePlan =>
                {
                    state.left.pop();
                    state.skipped.insert(index);
                    continue;
                }
                pages => pages?,
            };
            let (condition, cursor) = match range.is_by_pages {
                true => self.cut_pages(&mut state, range, pages),
                false => self
                    .cut_keys(&mut state, index, wire)
                    .await
                    .with_context(|| format!("cannot read {}", range.copier.table.id))?,
            };
            let mut rows = self.rows;
            state.is_table_begun = cursor != KeyCursor::End;
            if cursor == KeyCursor::End {
                (state.next_page, state.dense_chunks, rows) =
                    (0, 0, rows.min(range.estimated_rows));
                state.left.pop();
            }
            (state.rows_left, state.has_begun, state.cursors[index]) =
                (state.rows_left.saturating_sub(rows), true, cursor);
            return Ok(Some((index, condition)));
        }
        Ok(None)
    }

    /// A range of a partitioned table is of the same pages in each of its partitions.
    fn cut_pages(&self, state: &mut State, range: &Range, pages: u64) -> (String, KeyCursor) {
        let all_pages = pages.max(1) * range.copier.parts;
        let rows_on_a_page = if range.estimated_rows == 0 {
            USUAL_ROWS_ON_A_PAGE
        } else {
            range.estimated_rows.div_ceil(all_pages)
        };
        let (start, end) = (
            state.next_page,
            state.next_page + (self.rows / rows_on_a_page / range.copier.parts).max(1),
        );
        state.next_page = end;
        match (start, end < pages) {
            (0, false) => ("TRUE".into(), KeyCursor::End),
            (_, false) => (format!("source.ctid >= '({start},0)'"), KeyCursor::End),
            (_, true) => (
                format!("source.ctid >= '({start},0)' AND source.ctid < '({end},0)'"),
                KeyCursor::Start,
            ),
        }
    }

    async fn cut_keys(
        &self,
        state: &mut State,
        index: usize,
        wire: &mut Wire,
    ) -> Result<(String, KeyCursor)> {
        let (key, through) =
            (&self.tables[index].copier.key, self.tables[index].through.as_deref());
        let start = if let KeyCursor::After(start) = &state.cursors[index] {
            Some(start.clone())
        } else {
            None
        };
        let counted =
            start.as_deref().and_then(|start| key.integer(start)).and_then(|(start, greatest)| {
                let (end, limit) = (
                    start + i128::from(self.rows),
                    through
                        .and_then(|through| key.integer(through))
                        .map_or(greatest, |(last, _)| last),
                );
                (end < limit).then(|| vec![end.to_string()])
            });
        let end = if state.dense_chunks > 0 && counted.is_some() {
            state.dense_chunks -= 1;
            counted
        } else {
            let end =
                key.boundary(wire, &key.between(start.as_deref(), through), self.rows).await?;
            state.dense_chunks = if counted.is_some() && counted == end { DENSE_CHUNKS } else { 0 };
            end
        };
        Ok((
            key.between(start.as_deref(), end.as_deref().or(through)),
            end.map_or(KeyCursor::End, KeyCursor::After),
        ))
    }
}

#[async_trait]
impl SnapshotCursor for Chunks {
    async fn close(&self) -> Result<()> {
        if let Some((mut wire, Mode::Queries)) = self.state.lock().await.exporter.take() {
            wire.query("COMMIT").await?;
            self.server.give_back(wire);
        }
        Ok(())
    }

    async fn cursors(&self) -> Vec<KeyCursor> {
        self.state.lock().await.cursors.clone()
    }

    async fn skipped(&self) -> BTreeSet<usize> {
        self.state.lock().await.skipped.clone()
    }
}

#[async_trait]
impl BatchReader for ChunkReader {
    async fn next(&mut self) -> Result<Option<Batch>> {
        loop {
            let current = self.current.take();
            let chunk =
                if current.is_none() { self.chunks.next(&mut self.wire).await? } else { None };
            let (table, mut copying, wire) = match (current, chunk, &mut self.wire) {
                (Some((table, copying)), _, Some(wire)) => (table, copying, wire),
                (None, Some((table, condition)), Some(wire)) => {
                    (table, self.chunks.tables[table].copier.start(wire, &condition).await?, wire)
                }
                _ => {
                    self.wire
                        .take()
                        .into_iter()
                        .for_each(|wire| self.chunks.server.give_back(wire));
                    return Ok(None);
                }
            };
            let (rows, has_more) =
                self.chunks.tables[table].copier.read(wire, &mut copying).await?;
            self.current = has_more.then_some((table, copying));
            if rows.num_rows() > 0 {
                return Ok(Some(Batch { table, rows }));
            }
        }
    }
}
