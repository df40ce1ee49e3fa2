//! Cuts tables into key ranges of equal row counts, as readers ask for them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use async_trait::async_trait;
use millrace_model::{
    ErrorKind, KeyCursor, Reading, SnapshotCursor, SnapshotRequest, SourceTable, Table, Timing,
};
use tokio::sync::Mutex;

use super::condition;
use super::pool::WirePool;
use super::range_key::{RangeKey, Side, check_stored};
use crate::QUOTE;
use crate::columns::select_list;
use crate::wire::Wire;

/// Skipping rows costs the server a seventh of what sending them does. Where a chunk of integer
/// keys had no gap, this many more are counted off; none can then have too many rows.
const DENSE_CHUNKS: u32 = 8;

pub(super) struct Chunks {
    pub(super) tables: Vec<Table>,
    readings: Vec<Reading>,
    /// The cursors that the snapshot began with.
    starts: Vec<KeyCursor>,
    skips_altered: bool,
    /// The tables that are read whole or not at all.
    indivisible: BTreeSet<usize>,
    estimated_rows: Vec<u64>,
    /// Of one chunk.
    rows: u64,
    deadline: Option<Instant>,
    pool: Option<Arc<WirePool>>,
    /// Ends each query.
    suffix: String,
    state: Mutex<State>,
}

struct State {
    /// The tables that are left, the largest last. It goes first, so that a big table that cannot
    /// be cut does not run alone at the end.
    left: Vec<usize>,
    /// For each table, where its last chunk ended; keys are literals.
    cursors: Vec<KeyCursor>,
    /// How many more boundaries may be counted off, because the keys have no gaps around here.
    dense_chunks: u32,
    /// What is left of the budget.
    rows_left: u64,
    has_begun: bool,
    skipped: BTreeSet<usize>,
    /// Those of the readers that have ended. Their transactions hold DDL off until all have.
    idle_wires: Vec<Wire>,
}

pub(super) struct Chunk {
    pub(super) table: usize,
    pub(super) query: String,
}

impl Chunks {
    pub(super) fn new(request: &SnapshotRequest, rows: u64) -> Result<Self> {
        let SnapshotRequest { tables: sources, readings, cursors, skips_altered, budget, .. } =
            *request;
        let starts = cursors
            .iter()
            .filter_map(|cursor| if let KeyCursor::After(key) = cursor { Some(key) } else { None });
        starts
            .chain(readings.iter().flat_map(|reading| &reading.through))
            .try_for_each(|key| check_stored(key))?;
        let mut left: Vec<_> =
            (0..sources.len()).rev().filter(|&index| cursors[index] != KeyCursor::End).collect();
        left.sort_by_key(|&index| sources[index].estimated_rows);
        let rows_left = budget.map_or(u64::MAX, |budget| budget.rows);
        // Each reader gets two chunks of the budget, so that they end at about the same time.
        let rows = rows.min(rows_left.div_ceil(2 * request.parallelism as u64).max(1));
        let indivisible = match request.timing {
            Timing::Exact(tables) => tables.iter().copied().collect(),
            _ => BTreeSet::new(),
        };
        let tables = sources.iter().map(|source| source.table.clone()).collect();
        Ok(Chunks {
            tables,
            readings: readings.into(),
            starts: cursors.into(),
            skips_altered,
            indivisible,
            estimated_rows: sources.iter().map(|source| source.estimated_rows).collect(),
            rows,
            deadline: budget.map(|budget| Instant::now() + budget.time),
            pool: None,
            suffix: String::new(),
            state: Mutex::new(State {
                left,
                cursors: cursors.into(),
                dense_chunks: 0,
                rows_left,
                has_begun: false,
                skipped: BTreeSet::new(),
                idle_wires: Vec::new(),
            }),
        })
    }

    pub(super) fn without(mut self, tables: BTreeSet<usize>) -> Self {
        let state = self.state.get_mut();
        state.left.retain(|index| !tables.contains(index));
        state.skipped = tables;
        self
    }

    pub(super) fn returning_to(self, pool: Arc<WirePool>) -> Self {
        Chunks { pool: Some(pool), ..self }
    }

    pub(super) async fn take_back(&self, wire: Wire) {
        self.state.lock().await.idle_wires.push(wire);
    }

    /// One chunk, and so of one moment: all of `table`, or its first `limit` rows.
    pub(super) fn whole(table: &Table, limit: Option<usize>) -> Result<Self> {
        let parts = RangeKey::of(table).parts.into_iter();
        let order =
            Vec::from_iter(parts.map(|(_, column)| {
                format!("{}.{}", QUOTE.table(&table.id), QUOTE.name(&column.name))
            }));
        let suffix = match limit {
            None => String::new(),
            Some(limit) if order.is_empty() => format!(" LIMIT {limit}"),
            Some(limit) => format!(" ORDER BY {} LIMIT {limit}", order.join(", ")),
        };
        let mut keyless = SourceTable { table: table.clone(), estimated_rows: 0 };
        keyless.table.schema.key = None;
        let request = SnapshotRequest {
            tables: &[keyless],
            readings: &[Reading::default()],
            cursors: &[KeyCursor::Start],
            parallelism: 1,
            timing: Timing::OneMoment,
            skips_altered: false,
            budget: None,
        };
        Ok(Chunks { suffix, ..Chunks::new(&request, 1)? })
    }

    /// Leaves a table out if the error says that DDL has changed it, and the request allows that.
    ///
    /// A transaction that has opened a table holds DDL off it until it ends. So such an error meets
    /// every chunk of the table, and no row of it has been passed on.
    pub(super) async fn skip_or_fail(&self, table: usize, error: anyhow::Error) -> Result<()> {
        self.skip_in(&mut *self.state.lock().await, table, error)
    }

    fn skip_in(&self, state: &mut State, table: usize, error: anyhow::Error) -> Result<()> {
        if !self.skips_altered || ErrorKind::of(&error) != ErrorKind::StalePlan {
            return Err(error.context(format!("cannot read {}", self.tables[table].id)));
        }
        state.left.retain(|index| *index != table);
        state.cursors[table] = self.starts[table].clone();
        state.skipped.insert(table);
        Ok(())
    }

    pub(super) async fn is_cut_to_end(&self, table: usize) -> bool {
        self.state.lock().await.cursors[table] == KeyCursor::End
    }

    pub(super) async fn next(&self, wire: &mut Wire) -> Result<Option<Chunk>> {
        let mut state = self.state.lock().await;
        let is_late = self.deadline.is_some_and(|deadline| Instant::now() >= deadline);
        let is_spent = state.has_begun && (is_late || state.rows_left == 0);
        while let Some(&index) = state.left.last() {
            let must_go_on =
                self.indivisible.contains(&index) && state.cursors[index] != self.starts[index];
            if is_spent && !must_go_on {
                break;
            }
            match self.cut(&mut state, index, wire).await {
                Ok(chunk) => return Ok(Some(chunk)),
                Err(error) => self.skip_in(&mut state, index, error)?,
            }
        }
        Ok(None)
    }

    /// The next chunk of the table with this index, which is the last of those left.
    async fn cut(&self, state: &mut State, index: usize, wire: &mut Wire) -> Result<Chunk> {
        let table = &self.tables[index];
        let key = RangeKey::of(table);
        let start = if let KeyCursor::After(key) = &state.cursors[index] {
            Some(key.as_slice())
        } else {
            None
        };
        let (Reading { unused, condition, through }, columns) =
            (&self.readings[index], &table.schema.columns);
        let between = |end: Option<&Vec<String>>| {
            let lower = start.map(|bound| key.compare(bound, Side::After));
            Vec::from_iter(
                lower.into_iter().chain(end.map(|last| key.compare(last, Side::Through))),
            )
        };
        let counted = key.advance(start, self.rows, through.as_deref());
        let (end, dense_chunks) = if state.dense_chunks > 0 && counted.is_some() {
            (counted, state.dense_chunks - 1)
        } else {
            let end = key.boundary(wire, &between(through.as_ref()), self.rows).await?;
            let is_dense = counted.is_some() && counted == end;
            (end, if is_dense { DENSE_CHUNKS } else { 0 })
        };
        let conditions = between(end.as_ref().or(through.as_ref()));
        let mut rows = self.rows;
        if end.is_none() {
            state.left.pop();
            rows = rows.min(self.estimated_rows[index]);
        }
        (state.rows_left, state.has_begun) = (state.rows_left.saturating_sub(rows), true);
        state.dense_chunks = dense_chunks;
        state.cursors[index] = end.map_or(KeyCursor::End, KeyCursor::After);
        let mut query =
            format!("SELECT {} FROM {}", select_list(columns, unused), key.range(&conditions));
        if let Some(pushed_down) = condition {
            query += &format!(
                " {} {}",
                if conditions.is_empty() { "WHERE" } else { "AND" },
                condition::sql(pushed_down, columns)
            );
        }
        Ok(Chunk { table: index, query: query + &self.suffix })
    }
}

#[async_trait]
impl SnapshotCursor for Chunks {
    async fn close(&self) -> Result<()> {
        let wires = std::mem::take(&mut self.state.lock().await.idle_wires);
        match &self.pool {
            Some(pool) => pool.give_back(wires).await,
            None => Ok(()),
        }
    }

    async fn cursors(&self) -> Vec<KeyCursor> {
        self.state.lock().await.cursors.clone()
    }

    async fn skipped(&self) -> BTreeSet<usize> {
        self.state.lock().await.skipped.clone()
    }
}
