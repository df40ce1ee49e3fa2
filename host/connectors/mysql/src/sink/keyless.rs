//! Deletes rows from a table without a key, in time that grows no faster than the table.
//!
//! A statement for each row is quick while an index helps, or while the rows are few. Otherwise the
//! table is read twice: to count the rows whose digest is that of a doomed row, and to delete them. No
//! statement can delete only some of each set of equal rows, so the others are then written again.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use arrow_array::{RecordBatch, UInt32Array};
use arrow_select::take::take_record_batch;
use millrace_model::{
    Cells, Column, LogicalType, Placement, Table, TableId, Unstorable, arrow_schema, record_batch,
    write_key,
};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Row};
use xxhash_rust::xxh3::xxh3_128;

use super::Server;
use super::rows::Destination;
use super::statements::write_rows;
use crate::QUOTE;
use crate::connect::{Plainly, is_refusal, select};

/// A pass with digests takes about as long as this many without.
const SCANS_FOR_DIGESTS: usize = 30;
/// What both passes take for each row of the table.
const TIME_A_ROW: Duration = Duration::from_micros(4);
const ROWS_A_WRITE: usize = 8192;
const DOOMED: &str = "_millrace_doomed";
const DIGESTS: &str = "_millrace_digests";
const NUMBER: &str = "_millrace_number";

/// A row of the batch, and how many equal ones the batch has.
type Doomed = (u32, u64);

pub(super) struct Deletion<'a> {
    pub(super) server: &'a Server,
    pub(super) table: &'a Placement,
    pub(super) rows: &'a RecordBatch,
}

impl Deletion<'_> {
    /// Gives how many rows there were.
    pub(super) async fn run(&self, conn: &mut Conn) -> Result<u64> {
        let (doomed, to) = (self.distinct_rows(), Destination::new(self.table));
        let cells = Cells::of(self.rows, &self.table.table.schema);
        let mut time_at_once = match doomed.len() > SCANS_FOR_DIGESTS {
            true => Some(TIME_A_ROW.mul_f64(self.table_rows(conn).await?)),
            false => None,
        };
        let (started, mut deleted) = (Instant::now(), 0);
        for (done, &(row, copies)) in doomed.iter().enumerate() {
            let left = doomed.len() - done;
            let is_slower = |at_once: &mut Duration| {
                left > SCANS_FOR_DIGESTS
                    && started.elapsed().mul_f64(left as f64 / done.max(1) as f64) > *at_once
            };
            if done > 0
                && time_at_once.take_if(is_slower).is_some()
                && let Some(count) = self.at_once(conn, &doomed[done..]).await?
            {
                return Ok(deleted + count);
            }
            conn.query_drop(to.delete_equal(&cells, row as usize, copies)).await.plainly()?;
            deleted += conn.affected_rows();
        }
        Ok(deleted)
    }

    fn distinct_rows(&self) -> Vec<Doomed> {
        let (cells, mut bytes) = (Cells::of(self.rows, &self.table.table.schema), Vec::new());
        let (mut doomed, mut places) = (Vec::<Doomed>::new(), HashMap::new());
        for row in 0..self.rows.num_rows() {
            write_key(&mut bytes, &cells, row);
            let place = *places.entry(xxh3_128(&bytes)).or_insert(doomed.len());
            match doomed.get_mut(place) {
                Some((_, copies)) => *copies += 1,
                None => doomed.push((row as u32, 1)),
            }
        }
        doomed
    }

    /// The optimiser's estimate. That in `information_schema` may be a day old.
    async fn table_rows(&self, conn: &mut Conn) -> Result<f64> {
        let explain = format!("EXPLAIN FORMAT=TRADITIONAL SELECT 1 FROM {}", self.name());
        let plan: Option<Row> = conn.query_first(explain).await.plainly()?;
        Ok(plan.and_then(|plan| plan.get_opt::<u64, _>("rows")?.ok()).unwrap_or(0) as f64)
    }

    fn name(&self) -> String {
        QUOTE.table(&self.table.table.id)
    }

    fn scratch(&self, name: &str) -> TableId {
        TableId::new(&self.table.table.id.database, name)
    }

    /// `None`, with nothing deleted, if this way is not open.
    async fn at_once(&self, conn: &mut Conn, doomed: &[Doomed]) -> Result<Option<u64>> {
        let [rows, digests] = [DOOMED, DIGESTS].map(|name| QUOTE.table(&self.scratch(name)));
        let create = format!(
            "CREATE TEMPORARY TABLE {rows} ({NUMBER} INT UNSIGNED NOT NULL DEFAULT 0 PRIMARY KEY) SELECT {} FROM {} LIMIT 0",
            QUOTE.columns(&self.table.table.schema),
            self.name()
        );
        match conn.query_drop(create).await {
            Err(error) if is_refusal(&error) => {
                tracing::warn!(
                    "{} has no key, and deleting many of its rows is slow without CREATE TEMPORARY TABLES there",
                    self.table.table.id
                );
                return Ok(None);
            }
            created => created.plainly()?,
        }
        let deleted = match self.stage(conn, doomed).await {
            // The statement for such a row finds none.
            Err(error) if error.is::<Unstorable>() => None,
            Err(error) => return Err(error),
            Ok(()) => self.delete_staged(conn, doomed).await?,
        };
        conn.query_drop(format!("DROP TEMPORARY TABLE IF EXISTS {rows}, {digests}"))
            .await
            .plainly()?;
        Ok(deleted)
    }

    /// The server makes the doomed rows' digests too, from columns of the same types.
    async fn stage(&self, conn: &mut Conn, doomed: &[Doomed]) -> Result<()> {
        let mut schema = self.table.table.schema.clone();
        schema.columns.push(Column::new(
            NUMBER,
            LogicalType::Int { bits: 32, signed: false },
            false,
        ));
        let staged =
            Placement::new(Table { id: self.scratch(DOOMED), schema }, String::new(), Vec::new());
        for (first, doomed) in (0..).step_by(ROWS_A_WRITE).zip(doomed.chunks(ROWS_A_WRITE)) {
            let mut columns = self.pick(doomed.iter().map(|(row, _)| *row))?.columns().to_vec();
            columns
                .push(Arc::new(UInt32Array::from_iter_values(first..first + doomed.len() as u32)));
            let rows = record_batch(&arrow_schema(&staged.table.schema), columns, doomed.len())?;
            write_rows(conn, self.server, &Destination::new(&staged), &rows).await?;
        }
        let create = format!(
            "CREATE TEMPORARY TABLE {} (digest BINARY(32) PRIMARY KEY) SELECT {} AS digest, {NUMBER} FROM {} t",
            QUOTE.table(&self.scratch(DIGESTS)),
            self.digest(),
            QUOTE.table(&staged.table.id)
        );
        conn.query_drop(create).await.plainly()
    }

    async fn delete_staged(&self, conn: &mut Conn, doomed: &[Doomed]) -> Result<Option<u64>> {
        let digests = QUOTE.table(&self.scratch(DIGESTS));
        let joined =
            format!("{} t STRAIGHT_JOIN {digests} d ON d.digest = {}", self.name(), self.digest());
        let count = format!("SELECT d.{NUMBER}, COUNT(*) FROM {joined} GROUP BY d.{NUMBER}");
        let found: Vec<(usize, u64)> = select(conn, &count).await?;
        let (mut matched, mut survivors) = (0, Vec::new());
        for (number, count) in found {
            let (row, copies) = doomed[number];
            matched += count;
            survivors.extend(std::iter::repeat_n(row, count.saturating_sub(copies) as usize));
        }
        // A row that is written again would lose its other columns, and fire triggers.
        if !survivors.is_empty() && (self.table.has_own_columns || self.server.fires_triggers) {
            return Ok(None);
        }
        let delete = format!(
            "DELETE FROM {} AS t WHERE EXISTS (SELECT /*+ NO_SEMIJOIN() SUBQUERY(INTOEXISTS) */ 1 FROM {digests} d WHERE d.digest = {})",
            self.name(),
            self.digest()
        );
        conn.query_drop(delete).await.plainly()?;
        ensure!(
            conn.affected_rows() == matched,
            "another writer is changing {}",
            self.table.table.id
        );
        for survivors in survivors.chunks(ROWS_A_WRITE) {
            let rows = self.pick(survivors.iter().copied())?;
            let written = write_rows(conn, self.server, &Destination::new(self.table), &rows).await;
            // The transaction is half done, so the caller must not take this for one row's fault.
            written.map_err(|error| anyhow::anyhow!("{error:#}"))?;
        }
        Ok(Some(matched - survivors.len() as u64))
    }

    fn pick(&self, rows: impl Iterator<Item = u32>) -> Result<RecordBatch> {
        Ok(take_record_batch(self.rows, &UInt32Array::from(Vec::from_iter(rows)))?)
    }

    /// SQL for a digest of a row of `t`, which is equal for rows that are equal byte for byte.
    fn digest(&self) -> String {
        let part = |column: &Column| {
            let name = format!("t.{}", QUOTE.name(&column.name));
            let text = match &column.data_type {
                // As text, a FLOAT has only six digits.
                LogicalType::Float | LogicalType::Double => format!("{name} + 0e0"),
                LogicalType::Bit { .. } => format!("{name} + 0"),
                other if other.arrow().is_primitive() => name,
                _ => format!("SHA2(CAST({name} AS BINARY), 256)"),
            };
            format!("IFNULL(CAST({text} AS BINARY), '')")
        };
        let parts = Vec::from_iter(self.table.table.schema.columns.iter().map(part));
        format!("UNHEX(SHA2(CONCAT_WS(',', {}), 256))", parts.join(", "))
    }
}
