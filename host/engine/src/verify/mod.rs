//! Compares each target with what its sources give, and repairs the rows that differ.
//!
//! ```text
//! gather:  source rows, target rows, rows in the log since the job's position -> scratch files
//! screen:  their hashes, by key -> the rows that are not plainly equal
//! compare: those rows as texts, by key -> differences
//! repair:  deletes, then writes
//! ```
//!
//! A row that the log changes between the job's committed position and the end of the reading may
//! be in any state on either side. It is counted as in flight, and not compared.

mod compare;
mod digests;
mod gather;
mod group;
mod records;
mod repair;
mod screen;
mod stash;
mod subject;
mod verdict;

use std::collections::{BTreeMap, BTreeSet};
use std::iter::zip;
use std::sync::Arc;

use anyhow::Result;
use millrace_model::{Source, TableId};
use screen::Screen;
use subject::Subject;
pub use verdict::{ColumnDifference, Difference, Verdict};

use crate::checkpoint::TablePhase;
use crate::evolution::TargetMigration;
use crate::runtime::cpu::compute;
use crate::runtime::{JobContext, Stage};
use crate::sink::{SinkTask, recipes, versions};

/// Beside a running job a repaired row may be overtaken, so it is compared again.
const ROUNDS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum VerifyMode {
    Compare,
    Repair,
    /// Repairs the tables that have dead letters or new components, and removes their old letters.
    Retry,
}

pub(crate) struct Verifier<'a> {
    job: &'a Arc<JobContext>,
    source: &'a mut dyn Source,
    tasks: &'a mut [SinkTask],
    mode: VerifyMode,
    /// How many differences are listed for each target.
    limit: usize,
    /// In the order of their sinks and names.
    subjects: Vec<Subject>,
}

impl<'a> Verifier<'a> {
    /// Unless it only compares, the sinks must be open.
    pub(crate) fn new(
        job: &'a Arc<JobContext>,
        source: &'a mut dyn Source,
        tasks: &'a mut [SinkTask],
        mode: VerifyMode,
        limit: usize,
    ) -> Self {
        Verifier { job, source, tasks, mode, limit, subjects: Vec::new() }
    }

    /// `migrations` are those that a run would begin with. `is_alone` says that no run is writing.
    pub(crate) async fn run(
        mut self,
        migrations: &[Vec<TargetMigration>],
        is_alone: bool,
    ) -> Result<Vec<Verdict>> {
        let old_letters = self.job.dead_letters.length();
        self.choose_subjects(migrations)?;
        self.job.metrics.reach(Stage::Begun);
        self.round().await?;
        let mut verdicts =
            Vec::from_iter(self.subjects.iter().map(|subject| subject.verdict.clone()));
        for _ in (1..ROUNDS).take_while(|_| !is_alone) {
            for subject in &mut self.subjects {
                let is_done = subject.verdict.repaired == 0;
                subject.verdict =
                    Verdict { skipped: is_done.then(String::new), ..Verdict::default() };
            }
            if self.subjects.iter().any(Subject::is_compared) {
                self.round().await?;
            }
            for (verdict, subject) in zip(&mut verdicts, &self.subjects) {
                let wrong_again = subject.verdict.remaining().saturating_sub(verdict.remaining());
                verdict.repaired = verdict.repaired.saturating_sub(wrong_again);
            }
        }
        match self.mode {
            VerifyMode::Retry => self.end_retry(old_letters).await?,
            _ => verdicts.extend(self.tasks.iter().flat_map(unplanned_tables)),
        }
        if self.mode == VerifyMode::Repair {
            self.settle_repaired(&verdicts, old_letters)?;
        }
        Ok(verdicts)
    }

    async fn round(&mut self) -> Result<()> {
        let mut screen = Screen::new(&self.subjects, &self.job.folder);
        let time = versions::source_time(self.tasks, self.source).await?;
        versions::catch_up(self.tasks, time);
        self.gather(&mut screen).await?;
        let repairs = compute(|| {
            let sorter = screen.finish(&mut self.subjects, self.tasks)?;
            compare::compare(&mut self.subjects, self.tasks, &sorter, self.limit, &self.job.folder)
        })?;
        match self.mode {
            VerifyMode::Compare => Ok(()),
            mode => repairs.apply(&mut self.subjects, self.tasks, mode == VerifyMode::Retry).await,
        }
    }

    fn choose_subjects(&mut self, migrations: &[Vec<TargetMigration>]) -> Result<()> {
        for (task, migrations) in zip(self.tasks.iter(), migrations) {
            let retried =
                (self.mode == VerifyMode::Retry).then(|| retried_tables(task)).transpose()?;
            for migration in migrations {
                let Some(placed) = task.dataflow.targets.get(&migration.id) else { continue };
                if retried
                    .as_ref()
                    .is_none_or(|tables| placed.target.sources.iter().any(|id| tables.contains(id)))
                {
                    self.subjects.push(Subject::new(task, migration, placed, self.mode));
                }
            }
        }
        Ok(())
    }

    /// Drops the old letters of the tables whose targets now have every row.
    fn settle_repaired(&self, verdicts: &[Verdict], old_letters: u64) -> Result<()> {
        let mut is_whole = BTreeMap::new();
        for (subject, verdict) in zip(&self.subjects, verdicts) {
            let has_all = subject.is_repaired
                && verdict.skipped.is_none()
                && verdict.remaining() + verdict.in_flight == 0;
            for source in subject.sources() {
                *is_whole.entry((&verdict.sink, source)).or_insert(true) &= has_all;
            }
        }
        self.job.dead_letters.settle(old_letters, |letter| {
            is_whole.get(&(&letter.sink, &letter.source)) == Some(&true)
        })
    }

    /// Accepts the new components of the tables that have been retried, and drops their letters
    /// from the first `old_letters` bytes of the file.
    async fn end_retry(&mut self, old_letters: u64) -> Result<()> {
        let mut settled = BTreeSet::new();
        for task in self.tasks.iter_mut() {
            let repaired = self.subjects.iter().filter(|subject| {
                subject.sink == task.scope.index && subject.is_repaired && subject.is_compared()
            });
            let repaired = BTreeSet::from_iter(repaired.map(|subject| subject.placed.id()));
            let is_done = |id: &TableId| {
                task.dataflow.flows.contains_key(id)
                    && task.dataflow.targets_of(id).all(|placed| repaired.contains(placed.id()))
            };
            let done = Vec::from_iter(retried_tables(task)?.into_iter().filter(is_done));
            if task.scope.has_checkpoint() {
                repair::commit(task, &done).await?;
            }
            settled.extend(done.into_iter().map(|id| (task.scope.name().to_owned(), id)));
        }
        self.job.dead_letters.settle(old_letters, |letter| {
            settled.contains(&(letter.sink.clone(), letter.source.clone()))
        })
    }
}

fn retried_tables(
    SinkTask { scope, checkpoint, dataflow, .. }: &SinkTask,
) -> Result<BTreeSet<TableId>> {
    let mut tables = scope.job.dead_letters.tables(scope.name())?;
    for (id, entry) in checkpoint.tables.iter() {
        let is_followed =
            matches!(entry.phase, TablePhase::Backfilling { .. } | TablePhase::Streaming(_));
        if is_followed
            && recipes::has_changed(scope, id, dataflow.flows.get(id).map(Arc::as_ref), entry)?
        {
            tables.insert(id.clone());
        }
    }
    Ok(tables)
}

/// The source tables that have no target yet, since the log ahead of the job creates or changes them.
fn unplanned_tables(task: &SinkTask) -> impl Iterator<Item = Verdict> {
    let unplanned =
        task.checkpoint.needing_backfill().filter(|(id, _)| !task.dataflow.flows.contains_key(id));
    unplanned.map(|(id, _)| Verdict {
        table: id.to_string(),
        sink: task.scope.name().into(),
        skipped: Some("the job has not come to it yet".into()),
        ..Verdict::default()
    })
}
