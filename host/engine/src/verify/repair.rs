//! Deletes and writes the rows that a comparison has found wrong.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use millrace_model::{
    Alteration, Change, ChangeBatch, Operation, StoredCheckpoint, TableId, parse_stored,
};

use super::records::{Record, Role, Spool};
use super::subject::Subject;
use crate::checkpoint::Checkpoint;
use crate::runtime::scanned;
use crate::sink::write::{delete, write};
use crate::sink::{Found, Ownership, SinkTask, recipes};

const BATCH_BYTES: usize = 4 << 20;

/// All deletes come first: under the sink's collation, an extra row may have the key of a missing one.
pub(super) struct Repairs {
    pub(super) deletes: Spool,
    pub(super) writes: Spool,
}

impl Repairs {
    pub(super) fn new(folder: &Path) -> Result<Self> {
        Ok(Repairs { deletes: Spool::new(folder)?, writes: Spool::new(folder)? })
    }

    /// In a retry, a row that the sink refuses gets a new dead letter.
    pub(super) async fn apply(
        self,
        subjects: &mut [Subject],
        tasks: &mut [SinkTask],
        is_retry: bool,
    ) -> Result<()> {
        let mut lists = Vec::new();
        for task in tasks.iter_mut() {
            lists.push(Ownership::read(&task.scope, &mut task.client).await?);
        }
        for subject in subjects.iter_mut().filter(|subject| subject.is_repaired) {
            let (task, id) = (&tasks[subject.sink], subject.placed.id().clone());
            subject.spare_rows_of_others(task);
            if let Some(newcomer) = lists[subject.sink].newcomer(&task.ownership, &task.scope, &id)
            {
                let why = newcomer.as_obstacle();
                task.scope
                    .warn([format!("{id} is not repaired, since {why} by now; repair it again")]);
                subject.is_repaired = false;
            }
        }
        for subject in
            subjects.iter_mut().filter(|subject| subject.is_repaired && subject.is_rewritten)
        {
            let clear = Alteration::Clear { table: subject.placed.id().clone(), shard: None };
            tasks[subject.sink].client.alter(&clear).await?;
            subject.verdict.repaired += subject.verdict.extra;
        }
        for spool in [self.deletes, self.writes] {
            let (mut records, mut batches, mut bytes) =
                (spool.into_records()?.peekable(), BTreeMap::<_, Vec<Record>>::new(), 0);
            while let Some(record) = records.next().transpose()? {
                let subject = &subjects[record.subject];
                if subject.is_repaired && (record.role != Role::Right || subject.is_rewritten) {
                    bytes += record.size();
                    batches.entry(record.subject).or_default().push(record);
                }
                if bytes >= BATCH_BYTES || records.peek().is_none() {
                    for (index, batch) in std::mem::take(&mut batches) {
                        let subject = &mut subjects[index];
                        subject.repair(&mut tasks[subject.sink], batch, is_retry).await?;
                    }
                    bytes = 0;
                }
            }
        }
        for task in tasks {
            commit(task, &[]).await?;
        }
        Ok(())
    }
}

impl Subject {
    /// Warns of the rows that cannot be repaired without removing some that may not be this job's.
    fn spare_rows_of_others(&mut self, SinkTask { scope, checkpoint, ownership, .. }: &SinkTask) {
        let id = self.placed.id();
        let is_shared = ownership.is_shared(scope, id) || self.verdict.others > 0;
        let has_older_rows = ownership.older_rows(scope, checkpoint, id) != Found::Empty;
        let cannot_rewrite = self.is_rewritten && (is_shared || has_older_rows);
        let warning = match cannot_rewrite {
            true if is_shared => format!(
                "{id} is not repaired: its files would be written anew, and they hold other jobs' rows"
            ),
            _ if cannot_rewrite || self.has_spared_rows => format!(
                "no row is removed from {id}, since it may have had rows before the job; \
                 `save-mode: keep-schema-drop-data` gives all of them to the job"
            ),
            _ => return,
        };
        scope.warn([warning]);
        self.is_repaired = !cannot_rewrite;
    }

    /// `records` are all to be deleted, or all to be written.
    async fn repair(
        &mut self,
        task: &mut SinkTask,
        mut records: Vec<Record>,
        is_retry: bool,
    ) -> Result<()> {
        let (placed, removes) = (self.placed.clone(), records[0].role == Role::Actual);
        if removes {
            self.drop_foreign_values(&mut records);
        }
        let cells = Vec::from_iter(records.iter().map(|record| &record.cells[..]));
        let rows = scanned::to_batch(placed.schema(), &cells)?;
        if removes && !task.takes_each_change(&placed) {
            self.verdict.repaired +=
                delete(task.client.writer()?, &placed, &rows, true, |_| placed.id()).await?;
            return Ok(());
        }
        let (operation, position) = (
            if removes { Operation::Delete } else { Operation::Insert },
            task.checkpoint.position_text(),
        );
        let change = match task.takes_each_change(&placed) {
            true => task.unlogged_change(&placed, operation, &position),
            false => Change::UNLOGGED,
        };
        let (batch, tolerates) =
            (ChangeBatch::uniform(rows, change), task.dataflow.dead_letters || is_retry);
        let refusals =
            write(task.client.writer()?, &placed, &batch, tolerates, |_| placed.id()).await?;
        let wrong = records.iter().filter(|record| record.role != Role::Right).count();
        self.verdict.repaired += wrong.saturating_sub(refusals.len()) as u64;
        for (row, why) in refusals.into_iter().filter(|_| is_retry && !removes) {
            let letter = records[row].letter.as_ref().context("a row has lost its source")?;
            task.scope.job.reject([(serde_json::from_slice(letter)?, why)])?;
        }
        Ok(())
    }

    /// What was found in the target may be no value of its column's type. It becomes NULL, and a row
    /// with one in its key is left.
    fn drop_foreign_values(&self, records: &mut Vec<Record>) {
        let (identity, columns) = (self.identity(), &self.placed.schema().columns);
        records.retain_mut(|record| {
            let is_foreign = |&index: &usize| {
                parse_stored(&columns[index].data_type, &[record.cells[index].as_deref()]).is_none()
            };
            let foreign = Vec::from_iter((0..columns.len()).filter(is_foreign));
            foreign.iter().for_each(|&index| record.cells[index] = None);
            !foreign.iter().any(|index| identity.contains(index))
        });
    }
}

/// Commits repaired rows. Of the checkpoint, which planning has changed in memory, only a change
/// log's sequence number and the recipes of the `accepted` tables are stored.
pub(super) async fn commit(task: &mut SinkTask, accepted: &[TableId]) -> Result<()> {
    // A job without a checkpoint must not come by one here, or it would take itself for begun.
    if task.loaded.is_empty() {
        return task.commit_entries(&StoredCheckpoint::new()).await;
    }
    let mut stored = Checkpoint::read(&task.loaded)?;
    stored.log.sequence = task.checkpoint.log.sequence;
    for id in accepted {
        let (recipe, flow) = (recipes::current(&task.scope, id)?, task.dataflow.flows.get(id));
        let Some((entry, flow)) = stored.tables.get_mut(id).zip(flow) else { continue };
        // The next run must still ask what becomes of the old values.
        let mut exposed = BTreeSet::new();
        for (target, _) in &entry.targets {
            exposed.extend(recipes::exposed_columns(&task.scope, flow, entry, target)?);
        }
        if exposed.is_empty() {
            (entry.recipe, entry.passed_key) = (recipe, flow.passed_key());
            recipes::note_hidden(entry, flow);
        }
    }
    task.commit_entries(&stored.take_changes()?).await
}
