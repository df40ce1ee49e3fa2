//! Cuts tables into key ranges of equal row counts, as readers ask for them.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use millrace_model::{Copied, Cursor, Diagnostic, Reading, SourceTable, Table};
use tokio::sync::Mutex;

use super::columns::select_list;
use super::condition;
use super::range_key::{RangeKey, Side};
use crate::QUOTE;
use crate::wire::Wire;

/// Skipping rows costs the server a seventh of what sending them does. Where a chunk of integer
/// keys had no gap, this many more are counted off; none can then have too many rows.
const DENSE_CHUNKS: u32 = 8;

pub(super) struct Chunks {
    pub(super) tables: Vec<Table>,
    readings: Vec<Reading>,
    rows: u64,
    /// Ends each query.
    suffix: String,
    state: Mutex<State>,
}

struct State {
    /// The tables that are left, the largest last. It goes first, so that a big table that cannot
    /// be cut does not run alone at the end.
    left: Vec<usize>,
    /// For each table, where its last chunk ended; keys are literals.
    copied: Vec<Copied>,
    /// How many more boundaries may be counted off, because the keys have no gaps around here.
    dense_chunks: u32,
    pause: Option<Instant>,
}

pub(super) struct Chunk {
    pub(super) table: usize,
    pub(super) query: String,
}

impl Chunks {
    pub(super) fn new(
        sources: &[SourceTable],
        readings: &[Reading],
        copied: &[Copied],
        rows: u64,
    ) -> Result<Self> {
        // Stored keys go into queries, and whoever can write to the sink could have changed them.
        let is_literal = |key: &String| {
            let body = key
                .split_once(" x'")
                .map_or(key.as_str(), |(_, digits)| digits)
                .trim_start_matches('x');
            key.len() < 8192
                && !key.contains("--")
                && body
                    .trim_matches('\'')
                    .chars()
                    .all(|c| c.is_ascii_hexdigit() || " .:-".contains(c))
                && key[..key.len() - body.len()]
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "_ '".contains(c))
        };
        let starts = copied
            .iter()
            .filter_map(|own| if let Copied::Through(key) = own { Some(key) } else { None });
        let valid =
            starts.chain(readings.iter().flat_map(|own| &own.through)).flatten().all(is_literal);
        ensure!(
            valid,
            Diagnostic::new("the job's stored progress is damaged").help("run with `--restart`")
        );
        let mut left: Vec<_> =
            (0..sources.len()).rev().filter(|&index| copied[index] != Copied::All).collect();
        left.sort_by_key(|&index| sources[index].estimated_rows);
        let tables = sources.iter().map(|source| source.table.clone()).collect();
        Ok(Chunks {
            tables,
            readings: readings.into(),
            rows,
            suffix: String::new(),
            state: Mutex::new(State { left, copied: copied.into(), dense_chunks: 0, pause: None }),
        })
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
        Ok(Chunks {
            suffix,
            ..Chunks::new(&[keyless], &[Reading::default()], &[Copied::Nothing], 1)?
        })
    }

    pub(super) async fn next(&self, wire: &mut Wire) -> Result<Option<Chunk>> {
        let mut state = self.state.lock().await;
        let paused = state.pause.is_some_and(|deadline| Instant::now() >= deadline);
        let Some(&index) = state.left.last().filter(|_| !paused) else { return Ok(None) };
        let table = &self.tables[index];
        let key = RangeKey::of(table);
        let start = if let Copied::Through(key) = &state.copied[index] {
            Some(key.as_slice())
        } else {
            None
        };
        let (Reading { unused, condition, through }, columns) =
            (&self.readings[index], &table.schema.columns);
        let between = |end: Option<&Vec<String>>| {
            let lower = start.map(|bound| key.compare(bound, Side::After));
            Vec::from_iter(lower.into_iter().chain(end.map(|own| key.compare(own, Side::Through))))
        };
        let counted = key.advance(start, self.rows, through.as_deref());
        let (end, dense_chunks) = if state.dense_chunks > 0 && counted.is_some() {
            (counted, state.dense_chunks - 1)
        } else {
            let end = key.boundary(wire, &between(through.as_ref()), self.rows).await;
            let end = end.with_context(|| format!("cannot read {}", table.id))?;
            let is_dense = counted.is_some() && counted == end;
            (end, if is_dense { DENSE_CHUNKS } else { 0 })
        };
        let conditions = between(end.as_ref().or(through.as_ref()));
        if end.is_none() {
            state.left.pop();
        }
        state.dense_chunks = dense_chunks;
        state.copied[index] = end.map_or(Copied::All, Copied::Through);
        let mut query =
            format!("SELECT {} FROM {}", select_list(columns, unused), key.range(&conditions));
        if let Some(own) = condition {
            query += &format!(
                " {} {}",
                if conditions.is_empty() { "WHERE" } else { "AND" },
                condition::sql(own, columns)
            );
        }
        Ok(Some(Chunk { table: index, query: query + &self.suffix }))
    }
}

#[async_trait]
impl Cursor for Chunks {
    async fn pause_at(&self, deadline: Instant) {
        self.state.lock().await.pause = Some(deadline);
    }

    async fn copied(&self) -> Vec<Copied> {
        self.state.lock().await.copied.clone()
    }
}
