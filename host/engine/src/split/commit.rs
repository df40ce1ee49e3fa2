//! Ends a split: publishes what the tasks have written, and evens it out through the log.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use millrace_model::{Cause, Copied, Diagnostic, Position, Shelf, Source, TableId};
use tokio_util::sync::CancellationToken;

use super::{Receipt, Split, fetch};
use crate::branch::Branch;
use crate::copy::Copier;
use crate::{Interrupted, Job, Outcome};

/// How many of the missing tasks an error names.
const MOST_NAMED: usize = 20;

impl Job {
    /// The job must have been planned for [`crate::Role::Part`]. With `force`, a sink that can take
    /// no changes is published although its tables have changed.
    pub async fn commit(
        mut self,
        split: &Split,
        force: bool,
        shelf: &dyn Shelf,
        stop: &CancellationToken,
    ) -> Result<Outcome> {
        let receipts = self.receipts(split, force);
        let receipts = stop.run_until_cancelled(receipts).await.ok_or(Interrupted)??;
        let result = self.conclude(split, &receipts, shelf, stop).await;
        self.close(result).await
    }

    /// Each sink's; none for one that has been committed before.
    async fn receipts(&mut self, split: &Split, force: bool) -> Result<Vec<Vec<Receipt>>> {
        let (mut all, mut missing) = (Vec::new(), BTreeSet::new());
        for branch in &mut self.branches {
            let (is_pending, mut receipts) = (split.is_pending_in(branch)?, Vec::new());
            for index in (0..split.shares.len()).filter(|_| is_pending) {
                match branch.receipt(split, index).await? {
                    Some(receipt) => receipts.push(receipt),
                    None => _ = missing.insert(index),
                }
            }
            all.push(receipts);
        }
        if !missing.is_empty() {
            let named = Vec::from_iter(missing.iter().take(MOST_NAMED).map(usize::to_string));
            let more = if missing.len() > MOST_NAMED { ", ..." } else { "" };
            let (count, total, named) = (missing.len(), split.shares.len(), named.join(", "));
            return Err(Diagnostic::new(format!(
                "{count} of {total} tasks are not done: {named}{more}"
            ))
            .help("run `millrace task --index I` for each, or add `--wait`")
            .because(Cause::Early)
            .into());
        }
        for (branch, receipts) in self.branches.iter().zip(&all) {
            let Some(end) = end_of(receipts).filter(|_| branch.is_plain()) else { continue };
            let (name, start) = (branch.name(), &split.position);
            let uncopied =
                branch.state.due().map(|(id, _)| id).find(|id| !is_copied(split, receipts, id));
            if let Some(id) = uncopied {
                return Err(Diagnostic::new(format!(
                    "no task could copy {id} into the sink `{name}`"
                ))
                .help(format!("{}, or use `millrace run`", super::SPLIT_AGAIN))
                .into());
            }
            let Some(id) = branch.first_changed(self.source.as_mut(), start, &end).await? else {
                continue;
            };
            let problem = format!(
                "{id} has changed while the tasks ran, so its rows in the sink `{name}` are not of one moment"
            );
            if !force {
                let help = "split again with `--restart` and `scan.startup.mode: initial`, which writes changes too; \
                    `--force` publishes the rows as they are";
                return Err(Diagnostic::new(problem).help(help).into());
            }
            self.shared.progress.warn([problem]);
        }
        Ok(all)
    }

    async fn conclude(
        &mut self,
        split: &Split,
        receipts: &[Vec<Receipt>],
        shelf: &dyn Shelf,
        stop: &CancellationToken,
    ) -> Result<Outcome> {
        self.claim().await?;
        let letters = receipts.iter().flatten().filter_map(|receipt| receipt.letters.as_ref());
        for name in BTreeSet::from_iter(letters) {
            let lines = fetch(shelf, name).await?;
            let gone =
                || format!("a task's rejected rows, {name}, are gone from {}", shelf.location());
            self.shared.dead_letters.add_lines(&lines.with_context(gone)?)?;
            let path = self.shared.dead_letters.path().display();
            self.shared
                .progress
                .warn([format!("the tasks have rejected rows, which are kept in {path}")]);
        }
        for (branch, receipts) in self.branches.iter_mut().zip(receipts) {
            let Some(end) = end_of(receipts) else { continue };
            branch.sink.release(&split.id, true).await?;
            branch.accept(split, receipts, &end);
        }
        self.begin(stop).await?;
        for mut plain in Vec::from_iter(self.branches.extract_if(.., |branch| branch.is_plain())) {
            plain.close().await;
        }
        if self.branches.is_empty() {
            let position = Some(split.position.clone());
            return Ok(Outcome { start: position.clone(), end: position });
        }
        let shared = self.shared.clone();
        let outcome = self.follow(Copier { shared: &shared, stop }, true).await?;
        // The output is of one moment only once the log has been read to its end.
        if stop.is_cancelled() { Err(Interrupted.into()) } else { Ok(outcome) }
    }
}

/// No task's rows are later than this.
fn end_of(receipts: &[Receipt]) -> Option<Position> {
    receipts.iter().map(|receipt| receipt.end.clone()).reduce(|a, b| a.later(Some(&b)))
}

fn is_copied(split: &Split, receipts: &[Receipt], id: &TableId) -> bool {
    let index = split.tables.binary_search_by(|own| own.table.id.cmp(id));
    index.is_ok_and(|index| !receipts.iter().any(|receipt| receipt.skipped.contains(&index)))
}

impl Branch {
    /// Takes the tables for copied. DDL before `end` has them copied again, as after any copy.
    fn accept(&mut self, split: &Split, receipts: &[Receipt], end: &Position) {
        for (share, receipt) in split.shares.iter().zip(receipts) {
            for id in share.iter().map(|piece| &split.tables[piece.table].table.id) {
                let is_due = self.state.tables.get(id).is_some_and(|entry| entry.copying);
                if !is_due || !is_copied(split, receipts, id) {
                    continue;
                }
                let is_keyless = self.wiring.targets_of(id).any(|stored| stored.is_keyless());
                self.state.tables.update(id, |entry| {
                    (entry.copied, entry.copying, entry.unsettled) =
                        (Copied::All, false, Some(end.clone()));
                    entry.position =
                        receipt.moment.clone().filter(|_| is_keyless).or(entry.position.take());
                });
            }
        }
        if !self.is_plain() {
            self.state.raise_boundary(end);
        }
        self.state.notes.split.iter_mut().for_each(|note| note.is_committed = true);
    }

    /// One of the sink's source tables that has changed between two positions.
    async fn first_changed(
        &self,
        source: &mut dyn Source,
        start: &Position,
        end: &Position,
    ) -> Result<Option<TableId>> {
        let tables = Vec::from_iter(self.wiring.flows.values().map(|flow| &flow.source.table));
        let mut reader = source.changes(start).await?;
        reader.subscribe(
            tables.iter().map(|&table| (Arc::new(table.clone()), start.clone())).collect(),
        );
        while let Some(changes) = reader.next(Some(end)).await? {
            self.shared.progress.beat();
            let written = changes.batches.first().map(|(batch, _)| &tables[batch.table]);
            let altered = || {
                tables
                    .iter()
                    .find(|own| changes.ddl.as_ref().is_some_and(|ddl| ddl.touches(&own.id)))
            };
            if let Some(table) = written.or_else(altered) {
                return Ok(Some(table.id.clone()));
            }
        }
        Ok(None)
    }
}
