//! Reads both ends and the log between them into the scratch file.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use arrow_array::RecordBatch;
use millrace_model::{
    Batch, Cells, Copied, Position, Reading, Schema, SourceTable, Table, TableId, Timing,
};
use tokio::task::block_in_place;

use super::records::{Record, Role, Sorter, respell};
use super::{Difference, Mending, Subject, Verifier};
use crate::change_log::{self, Logged};
use crate::channel::{Channel, Routed};
use crate::dead_letters::Letter;
use crate::events;
use crate::state::earliest;
use crate::wiring::Wiring;

/// What one source table's rows go through: for each branch that compares them, its channel and
/// its subjects by name.
type Passages = Vec<(Channel, BTreeMap<TableId, usize>)>;

impl Subject {
    /// The columns that tell its rows apart: its key, or else all that the source decides.
    pub(super) fn identity(&self) -> Vec<usize> {
        if self.stored.is_keyless() {
            (0..self.width).filter(|&column| !self.varies[column]).collect()
        } else {
            self.stored.schema().key_columns()
        }
    }

    fn is_open(&self) -> bool {
        self.verdict.skipped.is_none()
    }
}

impl Verifier<'_> {
    pub(super) async fn gather(&mut self, sorter: &mut Sorter) -> Result<()> {
        let tables = self.current_tables().await?;
        let wirings: Vec<_> = self
            .job
            .branches
            .iter()
            .map(|branch| Wiring { dead_letters: true, ..branch.wiring.clone() })
            .collect();
        let mut snapshot = self
            .job
            .source
            .snapshot(
                &tables,
                &vec![Reading::default(); tables.len()],
                &vec![Copied::Nothing; tables.len()],
                1,
                Timing::OneMoment,
            )
            .await?;
        let (moment, mut open) =
            (snapshot.position.as_ref().map(ToString::to_string), None::<(usize, Passages)>);
        for reader in &mut snapshot.readers {
            while let Some(Batch { table, rows }) = reader.next().await? {
                let id = &tables[table].table.id;
                let (_, passages) = match open.take().filter(|(own, _)| *own == table) {
                    Some(same) => open.insert(same),
                    None => open.insert((table, self.passages(&wirings, id, None)?)),
                };
                self.job.shared.progress.source(id).add(rows.num_rows(), 0);
                self.job.shared.throttle.pay(rows.num_rows(), &self.job.shared.progress).await;
                block_in_place(|| {
                    self.pass(passages, &rows, Role::Expected, moment.as_deref(), sorter)
                })?;
            }
        }
        // Its transaction would hold DDL up.
        drop(snapshot);
        self.scan_targets(sorter).await?;
        self.read_log(&wirings, sorter).await
    }

    /// The sources of the subjects. One whose columns are not those that the job has come to cannot be compared.
    async fn current_tables(&mut self) -> Result<Vec<SourceTable>> {
        let sources = |subjects: &[Subject]| -> BTreeSet<TableId> {
            subjects
                .iter()
                .filter(|own| own.is_open())
                .flat_map(|own| own.stored.target.sources.clone())
                .collect()
        };
        let described = self.job.source.describe_existing(&sources(&self.subjects)).await?.tables;
        let mut tables =
            BTreeMap::from_iter(described.into_iter().map(|own| (own.table.id.clone(), own)));
        let shape = |schema: &Schema| {
            Vec::from_iter(
                schema.columns.iter().map(|column| (column.name.clone(), column.data_type.clone())),
            )
        };
        for subject in self.subjects.iter_mut().filter(|own| own.is_open()) {
            let flows = &self.job.branches[subject.branch].wiring.flows;
            let has_changed = |id: &&TableId| {
                tables.get(id).is_none_or(|now| {
                    shape(&now.table.schema) != shape(&flows[id].source.table.schema)
                })
            };
            subject.verdict.skipped =
                subject.stored.target.sources.iter().find(has_changed).map(changed_since);
        }
        Ok(sources(&self.subjects).iter().filter_map(|id| tables.remove(id)).collect())
    }

    fn passages(
        &self,
        wirings: &[Wiring],
        source: &TableId,
        only: Option<usize>,
    ) -> Result<Passages> {
        let mut passages = Passages::new();
        for (branch, wiring) in
            wirings.iter().enumerate().filter(|(branch, _)| only.is_none_or(|only| only == *branch))
        {
            // Subjects are in the order of their branches and names.
            let find = |id| {
                self.subjects
                    .binary_search_by(|own| (own.branch, own.stored.id()).cmp(&(branch, id)))
                    .ok()
            };
            let open = wiring
                .targets_of(source)
                .filter_map(|stored| find(stored.id()))
                .filter(|&index| self.subjects[index].is_open());
            let subjects: BTreeMap<_, _> =
                open.map(|index| (self.subjects[index].stored.id().clone(), index)).collect();
            if !subjects.is_empty() {
                passages.push((Channel::open(&self.job.shared, wiring, source)?, subjects));
            }
        }
        Ok(passages)
    }

    fn pass(
        &mut self,
        passages: &mut Passages,
        rows: &RecordBatch,
        role: Role,
        moment: Option<&str>,
        sorter: &mut Sorter,
    ) -> Result<()> {
        let keeps_letters = self.mending == Mending::Retry && role == Role::Expected;
        for (channel, subjects) in passages {
            let (routed, refusals) = channel.pass(rows, &events::of_copy())?;
            let Some(&first) = subjects.values().next() else { continue };
            let branch = &self.job.branches[self.subjects[first].branch];
            let letter = |row: usize| {
                Letter::new(branch.name(), &channel.flow().source.table, rows, row, moment)
            };
            for (row, why) in refusals.into_iter().filter(|_| role == Role::Expected) {
                if keeps_letters {
                    self.job.shared.reject(letter(row), &why)?;
                }
                let verdict = &mut self.subjects[first].verdict;
                verdict.rejected += 1;
                if verdict.differences.len() < self.limit {
                    verdict.differences.push(Difference {
                        kind: "rejected",
                        key: why.message,
                        columns: Vec::new(),
                    });
                }
            }
            for Routed { stored, columns, parents } in routed {
                let Some(&subject) = subjects.get(stored.id()) else { continue };
                let (types, identity) =
                    (&stored.schema().columns, self.subjects[subject].identity());
                let cells: Vec<_> = columns
                    .iter()
                    .zip(types)
                    .map(|(array, column)| Cells::new(array, &column.data_type))
                    .collect();
                for (row, &parent) in parents.values().iter().enumerate() {
                    let mut cells: Vec<_> =
                        cells.iter().map(|cells| cells.get(row).cell()).collect();
                    cells
                        .iter_mut()
                        .zip(types)
                        .for_each(|(cell, column)| branch.sink.as_stored(&column.data_type, cell));
                    cells.extend(
                        keeps_letters
                            .then(|| serde_json::to_vec(&letter(parent as usize)).map(Some))
                            .transpose()?,
                    );
                    sorter.add(&Record { role, subject, cells }, &identity)?;
                }
            }
        }
        Ok(())
    }

    async fn scan_targets(&mut self, sorter: &mut Sorter) -> Result<()> {
        for (index, subject) in self
            .subjects
            .iter_mut()
            .enumerate()
            .filter(|(_, own)| own.is_open() && own.stored.placement.exists)
        {
            let (branch, stored, identity) = (
                &mut self.job.branches[subject.branch],
                subject.stored.clone(),
                subject.identity(),
            );
            let shard = subject.shard_column(&branch.wiring);
            let mut visit = |mut cells: Vec<Option<Vec<u8>>>| {
                if let Some(Logged { sequence, is_truncation: true, .. }) =
                    change_log::read(&cells[subject.width..])
                {
                    let last = subject
                        .truncations
                        .entry(shard.and_then(|column| cells[column].take()))
                        .or_default();
                    *last = sequence.max(*last);
                    return Ok(());
                }
                identity.iter().for_each(|&column| {
                    respell(&mut cells[column], &stored.schema().columns[column].data_type)
                });
                sorter.add(&Record { role: Role::Actual, subject: index, cells }, &identity)
            };
            let scanned = branch.sink.scan(&stored.placement, &mut visit).await;
            scanned.map_err(|error| {
                error.context(format!("cannot read {} in {}", stored.id(), stored.location))
            })?;
        }
        Ok(())
    }

    async fn read_log(&mut self, wirings: &[Wiring], sorter: &mut Sorter) -> Result<()> {
        let mut followed = BTreeMap::<(usize, TableId), (Arc<Table>, Position)>::new();
        for subject in self.subjects.iter().filter(|own| own.is_open()) {
            let branch = &self.job.branches[subject.branch];
            for id in &subject.stored.target.sources {
                let position =
                    branch.state.tables.get(id).and_then(|entry| branch.state.position(entry));
                let table = || Arc::new(branch.wiring.flows[id].source.table.clone());
                followed.extend(
                    position.map(|position| {
                        ((subject.branch, id.clone()), (table(), position.clone()))
                    }),
                );
            }
        }
        let Some(start) = earliest(followed.values().map(|(_, position)| position)) else {
            return Ok(());
        };
        let (end, mut reader) =
            (self.job.source.log_end().await?, self.job.source.changes(start).await?);
        let mut names: Vec<_> = followed.keys().cloned().collect();
        reader.subscribe(followed.values().cloned().collect());
        while let Some(changes) = reader.next(Some(&end)).await? {
            for (Batch { table, rows }, _) in &changes.batches {
                let (branch, id) = &names[*table];
                block_in_place(|| {
                    self.pass(
                        &mut self.passages(wirings, id, Some(*branch))?,
                        rows,
                        Role::Touched,
                        None,
                        sorter,
                    )
                })?;
            }
            let Some(ddl) = changes.ddl else { continue };
            for ((branch, id), _) in followed.extract_if(.., |(_, id), (_, position)| {
                ddl.changes(id) && !ddl.is_before(position)
            }) {
                let fed = self
                    .subjects
                    .iter_mut()
                    .filter(|own| own.branch == branch && own.stored.target.sources.contains(&id));
                fed.for_each(|subject| subject.verdict.skipped = Some(changed_since(&id)));
            }
            names = followed.keys().cloned().collect();
            reader.subscribe(followed.values().cloned().collect());
        }
        Ok(())
    }
}

impl Subject {
    pub(super) fn shard_column(&self, wiring: &Wiring) -> Option<usize> {
        let shard = self
            .stored
            .target
            .sources
            .iter()
            .find_map(|source| wiring.flows.get(source)?.shard(self.stored.id()))?;
        self.stored.schema().position(&shard.column)
    }
}

fn changed_since(source: &TableId) -> String {
    format!("DDL has changed {source} since the job's position")
}
