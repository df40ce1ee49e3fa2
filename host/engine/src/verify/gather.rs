//! Reads both ends and the log between them into the scratch files.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use arrow_array::RecordBatch;
use millrace_model::{
    Batch, Cells, KeyCursor, Operation, Position, Reading, ScannedRow, Schema, SnapshotRequest,
    SourceTable, Subscription, TableId, TableImages, Timing, record_batch,
};
use millrace_plan::Flow;

use super::records::{Record, Role};
use super::screen::Screen;
use super::subject::Subject;
use super::verdict::Difference;
use super::{Verifier, VerifyMode};
use crate::cascade::{self, Graph};
use crate::operators::{Dataflow, OperatorChain, Routed, SharedWork};
use crate::runtime::cpu::compute;
use crate::runtime::dead_letters::Letter;
use crate::runtime::scanned::respell;
use crate::sink::SinkTask;

/// What one source table's rows go through for one sink.
struct Path {
    chain: OperatorChain,
    /// The indices of the subjects that they can reach.
    subjects: BTreeMap<TableId, usize>,
}

impl Verifier<'_> {
    pub(super) async fn gather(&mut self, screen: &mut Screen) -> Result<()> {
        // A refused row is counted, and does not end the comparison.
        let dataflows = Vec::from_iter(
            self.tasks.iter().map(|task| Dataflow { dead_letters: true, ..task.dataflow.clone() }),
        );
        if self.tasks.iter().any(|task| task.checkpoint.start().is_some()) {
            self.source.hold_log().await?;
        }
        self.read_source(&dataflows, screen).await?;
        self.scan_targets(screen).await?;
        self.read_log(&dataflows, screen).await
    }

    async fn read_source(&mut self, dataflows: &[Dataflow], screen: &mut Screen) -> Result<()> {
        let tables = self.current_tables().await?;
        let request = SnapshotRequest {
            tables: &tables,
            readings: &vec![Reading::default(); tables.len()],
            cursors: &vec![KeyCursor::Start; tables.len()],
            parallelism: 1,
            timing: Timing::OneMoment,
            skips_altered: false,
            budget: None,
        };
        let mut snapshot = self.source.snapshot(request).await?;
        let (moment, mut open_table, mut paths) =
            (snapshot.position.as_ref().map(ToString::to_string), None, Vec::new());
        for reader in &mut snapshot.readers {
            while let Some(Batch { table, rows }) = reader.next().await? {
                let id = &tables[table].table.id;
                if open_table.replace(table) != Some(table) {
                    paths.clear();
                    for (sink, dataflow) in dataflows.iter().enumerate() {
                        paths.extend(self.path(sink, dataflow, id)?);
                    }
                }
                self.job.metrics.source(id).add(rows.num_rows(), 0);
                self.job.throttle.pay(rows.num_rows(), &self.job.metrics).await;
                let mut shared = SharedWork::new(paths.len());
                compute(|| {
                    paths.iter_mut().try_for_each(|path| {
                        self.pass(
                            path,
                            (&rows, &mut shared),
                            Role::Expected,
                            moment.as_deref(),
                            screen,
                        )
                    })
                })?;
            }
        }
        Ok(())
    }

    /// The sources of the subjects. One whose columns are not those that the job has come to cannot be compared.
    async fn current_tables(&mut self) -> Result<Vec<SourceTable>> {
        let sources = |subjects: &[Subject]| {
            BTreeSet::from_iter(
                subjects
                    .iter()
                    .filter(|subject| subject.is_compared())
                    .flat_map(Subject::sources)
                    .cloned(),
            )
        };
        let described = self.source.describe_existing(&sources(&self.subjects)).await?.tables;
        let mut tables = BTreeMap::from_iter(
            described.into_iter().map(|source| (source.table.id.clone(), source)),
        );
        let shape = |schema: &Schema| {
            Vec::from_iter(
                schema.columns.iter().map(|column| (column.name.clone(), column.data_type.clone())),
            )
        };
        for subject in self.subjects.iter_mut().filter(|subject| subject.is_compared()) {
            let flows = &self.tasks[subject.sink].dataflow.flows;
            let has_changed = |id: &&TableId| {
                tables.get(id).is_none_or(|now| {
                    shape(&now.table.schema) != shape(&flows[id].source.table.schema)
                })
            };
            subject.verdict.skipped = subject.sources().iter().find(has_changed).map(changed_since);
        }
        Ok(sources(&self.subjects).iter().filter_map(|id| tables.remove(id)).collect())
    }

    /// `None` if none of the source's targets in this sink is compared.
    fn path(&self, sink: usize, dataflow: &Dataflow, source: &TableId) -> Result<Option<Path>> {
        let subjects = BTreeMap::from_iter(dataflow.targets_of(source).filter_map(|placed| {
            let index = self
                .subjects
                .binary_search_by(|subject| {
                    (subject.sink, subject.placed.id()).cmp(&(sink, placed.id()))
                })
                .ok()?;
            self.subjects[index].is_compared().then(|| (placed.id().clone(), index))
        }));
        if subjects.is_empty() {
            return Ok(None);
        }
        Ok(Some(Path { chain: OperatorChain::open(self.job, dataflow, source)?, subjects }))
    }

    /// Takes source rows through the operators, and files what comes out under `role`.
    fn pass(
        &mut self,
        Path { chain, subjects }: &mut Path,
        (rows, shared): (&RecordBatch, &mut SharedWork),
        role: Role,
        moment: Option<&str>,
        screen: &mut Screen,
    ) -> Result<()> {
        let keeps_letters = self.mode == VerifyMode::Retry && role == Role::Expected;
        let (routed, refusals) = chain.pass_copied(rows, moment, shared)?;
        let Some(&first) = subjects.values().next() else { return Ok(()) };
        let task = &self.tasks[self.subjects[first].sink];
        let letter = |row: usize| {
            Letter::new(task.scope.name(), &chain.flow().source.table, rows, row, moment)
        };
        for (row, why) in refusals.into_iter().filter(|_| role == Role::Expected) {
            if keeps_letters {
                self.job.reject([(letter(row), why.clone())])?;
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
        for Routed { placed, columns: arrays, parents } in routed {
            let Some(&index) = subjects.get(placed.id()) else { continue };
            let (subject, rows) =
                (&self.subjects[index], record_batch(&placed.arrow, arrays, parents.len())?);
            if subject.is_screened {
                screen.add_batch(role, (index, subject), &rows)?;
                continue;
            }
            let (values, identity) = (Cells::of(&rows, placed.schema()), subject.identity());
            for (row, &parent) in parents.values().iter().enumerate() {
                let cells = subject.texts(task, role, &values, row);
                let letter = keeps_letters
                    .then(|| serde_json::to_vec(&letter(parent as usize)))
                    .transpose()?;
                let record = Record { role, subject: index, cells, change: None, letter };
                screen.sorter.add(&record, &identity)?;
            }
        }
        Ok(())
    }

    async fn scan_targets(&mut self, screen: &mut Screen) -> Result<()> {
        for (index, subject) in self.subjects.iter_mut().enumerate() {
            let can_scan = self.tasks[subject.sink].client.can_scan;
            if !subject.is_compared() || !subject.placed.placement.exists || !can_scan {
                continue;
            }
            let (client, placed, identity) =
                (&self.tasks[subject.sink].client, subject.placed.clone(), subject.identity());
            let failure = || format!("cannot read {} in {}", placed.id(), placed.location);
            let mut scanner = client.scanner_of(&placed)?;
            let mut visit =
                |rows: &RecordBatch| screen.add_batch(Role::Actual, (index, subject), rows);
            if subject.is_screened
                && scanner
                    .scan_batches(&placed.placement, &mut visit)
                    .await
                    .with_context(failure)?
            {
                continue;
            }
            let mut visit = |ScannedRow { mut cells, change }| {
                if let Some((Operation::Truncate, sequence)) = change {
                    let shard = subject.shard_column.and_then(|column| cells[column].take());
                    let last = subject.truncations.entry(shard).or_default();
                    *last = sequence.max(*last);
                    return Ok(());
                }
                identity.iter().for_each(|&column| {
                    respell(&mut cells[column], &placed.schema().columns[column].data_type)
                });
                let record =
                    Record { role: Role::Actual, subject: index, cells, change, letter: None };
                match subject.is_screened {
                    true => screen.add_record(&record, subject),
                    false => screen.sorter.add(&record, &identity),
                }
            };
            scanner.scan(&placed.placement, &mut visit).await.with_context(failure)?;
        }
        Ok(())
    }

    /// Files the rows that have changed since the job's position.
    async fn read_log(&mut self, dataflows: &[Dataflow], screen: &mut Screen) -> Result<()> {
        let (mut followed, mut subscriptions, mut graph) =
            (Vec::new(), Vec::new(), Graph::default());
        let compared = self.subjects.iter().filter(|subject| subject.is_compared());
        let sources = compared
            .flat_map(|subject| subject.sources().iter().map(|id| (subject.sink, id.clone())));
        for (sink, id) in BTreeSet::from_iter(sources) {
            let SinkTask { checkpoint, dataflow, .. } = &self.tasks[sink];
            let Some(position) =
                checkpoint.tables.get(&id).and_then(|entry| checkpoint.position_of(entry))
            else {
                continue;
            };
            subscriptions.push(Subscription::new(&dataflow.flows[&id].source.table, position));
            if let Some(cascades) = checkpoint.tracked(&id).and_then(|tracked| tracked.cascades()) {
                graph.add(cascades, Some(position));
            }
            followed.push((sink, id));
        }
        subscriptions.extend(graph.subscriptions());
        let Some(start) =
            Position::earliest(subscriptions.iter().map(|subscription| &subscription.from))
        else {
            return Ok(());
        };
        let (end, mut reader) = (self.source.log_end().await?, self.source.changes(start).await?);
        reader.subscribe(subscriptions.clone());
        // The indices of the tables that cannot be compared, each with the reason.
        let mut skipped = BTreeMap::new();
        while let Some(batch) = reader.next(Some(&end)).await? {
            let cascaded = cascade::changed_unseen(&graph, &subscriptions, followed.len(), &batch);
            for (index, (_, id)) in followed.iter().enumerate() {
                if cascaded.contains(id) || batch.gaps.iter().any(|gap| gap.table == index) {
                    skipped.entry(index).or_insert_with(|| unlogged_since(id));
                }
            }
            for images in &batch.tables {
                let Some((sink, id)) =
                    followed.get(images.table).filter(|_| !skipped.contains_key(&images.table))
                else {
                    continue;
                };
                if !tells_keys(&dataflows[*sink].flows[id], images) {
                    skipped.insert(images.table, unlogged_since(id));
                    continue;
                }
                compute(|| match self.path(*sink, &dataflows[*sink], id)? {
                    Some(mut path) => self.pass(
                        &mut path,
                        (&images.rows, &mut SharedWork::new(1)),
                        Role::Touched,
                        None,
                        screen,
                    ),
                    None => Ok(()),
                })?;
            }
            let Some(ddl) = batch.ddl else { continue };
            for (index, (_, id)) in followed.iter().enumerate() {
                if ddl.changes(id) && !ddl.is_before(&subscriptions[index].from) {
                    skipped.insert(index, changed_since(id));
                }
            }
        }
        for (index, reason) in skipped {
            let (sink, id) = &followed[index];
            let fed = self
                .subjects
                .iter_mut()
                .filter(|subject| subject.sink == *sink && subject.sources().contains(id));
            fed.for_each(|subject| subject.verdict.skipped = Some(reason.clone()));
        }
        Ok(())
    }
}

/// Whether the images have all that decides which target rows they stand for.
fn tells_keys(flow: &Flow, images: &TableImages) -> bool {
    flow.branches.iter().all(|branch| {
        let (dependence, key) = (branch.dependence(), branch.output().key_columns());
        let needed =
            &(&dependence.inputs_of(&key) | &dependence.selectors) | &dependence.guest_inputs;
        images.missing.iter().all(|(_, column)| !key.is_empty() && !needed.contains(column))
    })
}

fn unlogged_since(source: &TableId) -> String {
    format!("the log does not say which rows of {source} have changed since the job's position")
}

fn changed_since(source: &TableId) -> String {
    format!("DDL has changed {source} since the job's position")
}
