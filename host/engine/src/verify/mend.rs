//! Deletes and writes the rows that a comparison has found wrong.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use arrow_array::ArrayRef;
use millrace_model::{Alteration, TableId, parse_column, record_batch};

use super::records::{Record, Role, Spool};
use super::{Mending, Subject, Verifier};
use crate::branch::Branch;
use crate::change_log;
use crate::state::State;
use crate::write::{delete, write};

const BATCH_BYTES: usize = 4 << 20;

/// All deletes come first: under the sink's collation, an extra row may have the key of a missing one.
pub(super) struct Remedies {
    pub(super) deletes: Spool,
    pub(super) writes: Spool,
}

impl Remedies {
    pub(super) fn new(folder: &Path) -> Result<Self> {
        Ok(Remedies { deletes: Spool::new(folder)?, writes: Spool::new(folder)? })
    }
}

impl Verifier<'_> {
    pub(super) async fn mend(&mut self, remedies: Remedies) -> Result<()> {
        if self.mending == Mending::None {
            return Ok(());
        }
        for subject in self.subjects.iter_mut().filter(|own| own.is_mended && own.is_rewritten) {
            let clear = Alteration::Clear { table: subject.stored.id().clone(), shard: None };
            self.job.branches[subject.branch].sink.alter(&clear).await?;
            subject.verdict.repaired += subject.verdict.extra;
        }
        for spool in [remedies.deletes, remedies.writes] {
            let (mut records, mut batches, mut bytes) =
                (spool.into_records()?.peekable(), BTreeMap::<_, Vec<Record>>::new(), 0);
            while let Some(record) = records.next().transpose()? {
                if record.role != Role::Right || self.subjects[record.subject].is_rewritten {
                    bytes += record
                        .cells
                        .iter()
                        .map(|cell| cell.as_ref().map_or(0, Vec::len) + size_of_val(cell))
                        .sum::<usize>();
                    batches.entry(record.subject).or_default().push(record);
                }
                if bytes >= BATCH_BYTES || records.peek().is_none() {
                    for (index, batch) in std::mem::take(&mut batches) {
                        let subject = &mut self.subjects[index];
                        subject
                            .apply(&mut self.job.branches[subject.branch], batch, self.mending)
                            .await?;
                    }
                    bytes = 0;
                }
            }
        }
        for branch in &mut self.job.branches {
            branch.commit_mending(&[]).await?;
        }
        Ok(())
    }
}

impl Subject {
    /// `records` are all to be deleted, or all to be written.
    async fn apply(
        &mut self,
        branch: &mut Branch,
        mut records: Vec<Record>,
        mending: Mending,
    ) -> Result<()> {
        let (stored, removes) = (self.stored.clone(), records[0].role == Role::Actual);
        if removes {
            // What was found in the target may be no value of its column's type.
            let (identity, columns) = (self.identity(), &stored.schema().columns);
            let is_value = |record: &Record, index: usize| {
                parse_column(&columns[index].data_type, &[record.cells[index].as_deref()]).is_some()
            };
            records.retain(|record| identity.iter().all(|&index| is_value(record, index)));
            for record in &mut records {
                let misfits: Vec<_> =
                    (0..self.width).filter(|&index| !is_value(record, index)).collect();
                misfits.into_iter().for_each(|index| record.cells[index] = None);
            }
        }
        let mut columns = self.columns(&records)?;
        if branch.appends() {
            branch.state.job.sequence += 1;
            let position = branch.state.start().map(ToString::to_string).unwrap_or_default();
            columns.extend(change_log::label(
                if removes { "delete" } else { "insert" },
                &position,
                branch.state.job.sequence,
                records.len(),
            ));
        }
        let (rows, appends) =
            (record_batch(&stored.arrow, columns, records.len())?, branch.appends());
        let tolerates = branch.wiring.dead_letters || mending == Mending::Retry;
        let writer = branch.applier.as_mut().context("the sink is not open")?.writer.as_mut();
        if removes && !appends {
            self.verdict.repaired += delete(writer, &stored, &rows, true, |_| stored.id()).await?;
            return Ok(());
        }
        let refusals = write(writer, &stored, &rows, tolerates, |_| stored.id()).await?;
        let wrong = records.iter().filter(|record| record.role != Role::Right).count();
        self.verdict.repaired += wrong.saturating_sub(refusals.len()) as u64;
        for (row, why) in refusals.into_iter().filter(|_| mending == Mending::Retry && !removes) {
            let letter = records[row]
                .cells
                .get(self.width)
                .and_then(Option::as_ref)
                .context("a row has lost its source")?;
            branch.shared.reject(serde_json::from_slice(letter)?, &why)?;
        }
        Ok(())
    }

    fn columns(&self, records: &[Record]) -> Result<Vec<ArrayRef>> {
        let columns = self.stored.schema().columns.iter().take(self.width).enumerate().map(
            |(index, column)| {
                let texts: Vec<_> =
                    records.iter().map(|record| record.cells[index].as_deref()).collect();
                parse_column(&column.data_type, &texts).with_context(|| {
                    format!("cannot read `{}` back from the scratch file", column.name)
                })
            },
        );
        columns.collect()
    }
}

impl Branch {
    /// Commits mended rows. Of the job's progress, which planning has changed in memory, only the
    /// numbers of a change log and the components of the `accepted` tables are stored.
    pub(super) async fn commit_mending(&mut self, accepted: &[TableId]) -> Result<()> {
        let mut stored = State::read(&self.found)?;
        stored.job.sequence = self.state.job.sequence;
        accepted.iter().for_each(|id| {
            stored.tables.update(id, |entry| {
                entry.recipe = self.recipe(id);
                entry.passed_key = self.wiring.flows.get(id).and_then(|flow| flow.passed_key());
            })
        });
        // A job without progress must not come by some here, or it would take itself for begun.
        let entries = if self.found.is_empty() { Default::default() } else { stored.changes()? };
        self.commit_entries(&entries).await
    }
}
