//! Deletes from tables without a key, held back until their transaction ends.
//!
//! A sink may have to read such a table whole to find a row, so it gets all of a transaction's deletes at
//! once. Equal rows are interchangeable, so a delete may come after the writes that follow it.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use arrow_array::RecordBatch;
use arrow_select::concat::concat_batches;
use millrace_model::{Diagnostic, TableId, Writer};

use super::write::delete;
use crate::operators::PlacedTarget;
use crate::runtime::Metrics;

/// A transaction that deletes more has its table read once for each so many bytes.
const MOST_BYTES: usize = 48 << 20;

#[derive(Default)]
pub(crate) struct DeferredDeletes {
    /// By target and source.
    rows: BTreeMap<(TableId, TableId), (Arc<PlacedTarget>, Vec<RecordBatch>)>,
    bytes: usize,
}

impl DeferredDeletes {
    pub(crate) fn add(&mut self, placed: &Arc<PlacedTarget>, source: &TableId, rows: RecordBatch) {
        self.bytes += rows.get_array_memory_size();
        let entry = self.rows.entry((placed.id().clone(), source.clone()));
        entry.or_insert_with(|| (placed.clone(), Vec::new())).1.push(rows);
    }

    pub(crate) fn is_full(&self) -> bool {
        self.bytes > MOST_BYTES
    }

    /// Unless it `tolerates` that, fails if a target lacks one of the rows.
    pub(super) async fn apply(
        self,
        writer: &mut dyn Writer,
        tolerates: bool,
        metrics: &Metrics,
    ) -> Result<()> {
        for ((id, source), (placed, parts)) in self.rows {
            let rows = concat_batches(&placed.arrow, &parts)?;
            drop(parts);
            let deleting = delete(writer, &placed, &rows, tolerates, |_| &source);
            if metrics.however_long(deleting).await? != rows.num_rows() as u64 && !tolerates {
                let message = format!(
                    "{id} has no key, and lacks a row that the source has changed or deleted"
                );
                return Err(Diagnostic::new(message).help(Diagnostic::resnapshot(&source)).into());
            }
            placed.written.add(rows.num_rows(), 0);
        }
        Ok(())
    }
}
