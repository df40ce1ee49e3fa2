//! Compares each target with what its sources give, and mends the rows that differ.
//!
//! ```text
//! gather:  source rows, target rows, rows in the log since the job's position -> a scratch file, by key
//! compare: one part of that file at a time -> differences
//! mend:    deletes, then writes
//! ```
//!
//! A row that the log changes between the job's committed position and the end of the reading may
//! be in any state on either side. It is counted as in flight, and not compared.

mod compare;
mod gather;
mod mend;
mod records;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use millrace_model::{Cause, Diagnostic, TableId};
use serde::Serialize;
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

use self::records::Sorter;
use crate::branch::Branch;
use crate::reshape::Revised;
use crate::state::Standing;
use crate::wiring::Stored;
use crate::{Interrupted, Job, Stage};

/// Beside a running job a mended row may be overtaken, so it is compared again.
const ROUNDS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Mending {
    None,
    Repair,
    /// Repairs the tables that have dead letters or new components, and settles their letters.
    Retry,
}

/// What was found in one target.
#[derive(Clone, Default, Serialize)]
pub struct Verdict {
    pub table: String,
    pub sink: String,
    /// Why it was not compared.
    pub skipped: Option<String>,
    pub equal: u64,
    pub missing: u64,
    pub extra: u64,
    pub differing: u64,
    /// Source rows that a component refuses.
    pub rejected: u64,
    pub in_flight: u64,
    /// Rows that a policy has kept after their source lost them.
    pub kept: u64,
    pub repaired: u64,
    /// The first few.
    pub differences: Vec<Difference>,
}

#[derive(Clone, Serialize)]
pub struct Difference {
    pub kind: &'static str,
    /// For a rejected row, the reason, which names it.
    pub key: String,
    pub columns: Vec<ColumnDifference>,
}

#[derive(Clone, Serialize)]
pub struct ColumnDifference {
    pub column: String,
    pub source: String,
    pub target: String,
}

impl Verdict {
    /// How many rows are still wrong.
    pub fn remaining(&self) -> u64 {
        (self.missing + self.extra + self.differing + self.rejected).saturating_sub(self.repaired)
    }
}

/// One target under comparison.
struct Subject {
    branch: usize,
    stored: Arc<Stored>,
    /// How many of its columns are not a change log's own.
    width: usize,
    /// For each column, whether it differs between runs, and so is not compared.
    varies: Vec<bool>,
    is_mended: bool,
    verdict: Verdict,
    /// The last `truncate` in a change log, for the whole table and for each shard.
    truncations: BTreeMap<Option<Vec<u8>>, i64>,
    /// Plain files have a row that is wrong, which only writing them anew removes.
    is_rewritten: bool,
}

struct Verifier<'a> {
    job: &'a mut Job,
    mending: Mending,
    /// How many differences are listed for each target.
    limit: usize,
    subjects: Vec<Subject>,
}

impl Job {
    /// The job must have been planned for [`crate::Purpose::Inspect`], or for a retry.
    pub async fn verify(
        mut self,
        mending: Mending,
        limit: usize,
        stop: &CancellationToken,
    ) -> Result<Vec<Verdict>> {
        let verifier = Verifier { job: &mut self, mending, limit, subjects: Vec::new() };
        let result = stop
            .run_until_cancelled(verifier.run())
            .await
            .unwrap_or_else(|| Err(Interrupted.into()));
        for branch in &mut self.branches {
            branch.close().await;
        }
        result
    }
}

impl Verifier<'_> {
    async fn run(mut self) -> Result<Vec<Verdict>> {
        let letters = self.job.shared.dead_letters.length();
        let is_alone = self.mending == Mending::None || self.open_sinks().await?;
        self.choose_subjects()?;
        self.job.shared.progress.reach(Stage::Begun);
        self.round().await?;
        let mut verdicts: Vec<_> =
            self.subjects.iter().map(|subject| subject.verdict.clone()).collect();
        for _ in (1..ROUNDS).take_while(|_| !is_alone) {
            for subject in &mut self.subjects {
                let is_done = subject.verdict.repaired == 0;
                subject.verdict =
                    Verdict { skipped: is_done.then(String::new), ..Verdict::default() };
            }
            if self.subjects.iter().any(|subject| subject.verdict.skipped.is_none()) {
                self.round().await?;
            }
            for (verdict, subject) in verdicts.iter_mut().zip(&self.subjects) {
                verdict.repaired = verdict.repaired.saturating_sub(
                    subject.verdict.remaining().saturating_sub(verdict.remaining()),
                );
            }
        }
        if self.mending == Mending::Retry {
            self.settle(letters).await?;
        }
        Ok(verdicts)
    }

    async fn round(&mut self) -> Result<()> {
        let mut sorter = Sorter::new(&self.job.shared.folder)?;
        self.gather(&mut sorter).await?;
        let remedies = block_in_place(|| self.compare(sorter))?;
        self.mend(remedies).await
    }

    /// Says whether the job is this run's alone.
    async fn open_sinks(&mut self) -> Result<bool> {
        let mut is_alone = true;
        for (branch, revision) in self.job.branches.iter_mut().zip(&self.job.revisions) {
            let may_share = self.mending == Mending::Repair && !branch.appends();
            match branch.claim().await {
                Err(error) if may_share && Diagnostic::cause_of(&error) == Some(Cause::Claimed) => {
                    branch.open(None).await?;
                    is_alone = false;
                }
                result => result?,
            }
            if branch.job.is_none() {
                branch.carry_out(revision, self.job.source.as_mut()).await?;
            }
        }
        Ok(is_alone)
    }

    fn choose_subjects(&mut self) -> Result<()> {
        for (branch, revision) in self.job.branches.iter().zip(&self.job.revisions) {
            let retried =
                (self.mending == Mending::Retry).then(|| retried_tables(branch)).transpose()?;
            for (revised, stored) in
                revision.iter().filter_map(|own| Some((own, branch.wiring.targets.get(&own.id)?)))
            {
                if retried.as_ref().is_some_and(|tables| {
                    !stored.target.sources.iter().any(|source| tables.contains(source))
                }) {
                    continue;
                }
                let skipped = obstacle(branch, revised, stored);
                let is_complete = branch.job.is_none()
                    || stored.target.sources.iter().all(|source| branch.state.is_complete(source));
                if self.mending != Mending::None && !is_complete {
                    branch.shared.progress.warn([format!(
                        "{} is not repaired, since the next run copies it",
                        revised.id
                    )]);
                }
                self.subjects.push(Subject {
                    branch: branch.index,
                    stored: stored.clone(),
                    width: stored.width(),
                    varies: stored
                        .schema()
                        .columns
                        .iter()
                        .map(|column| {
                            branch.wiring.sources_of(stored).any(|flow| flow.varies(&column.name))
                        })
                        .collect(),
                    is_mended: self.mending != Mending::None && is_complete,
                    verdict: Verdict {
                        table: revised.id.to_string(),
                        sink: branch.name().into(),
                        skipped,
                        ..Verdict::default()
                    },
                    truncations: BTreeMap::new(),
                    is_rewritten: false,
                });
            }
            for (id, _) in branch
                .state
                .due()
                .filter(|(id, _)| retried.is_none() && !branch.wiring.flows.contains_key(id))
            {
                branch
                    .shared
                    .progress
                    .warn([format!("{id} is not compared, since the job has not come to it yet")]);
            }
        }
        Ok(())
    }

    /// Drops the old letters of the tables that have been retried, and accepts their new components.
    async fn settle(&mut self, letters: u64) -> Result<()> {
        let mut settled = BTreeSet::new();
        for branch in &mut self.job.branches {
            let is_done = |source: &TableId| {
                let mut targets = branch.wiring.targets_of(source);
                let is_mended = |own: &Subject, id| {
                    own.branch == branch.index
                        && own.stored.id() == id
                        && own.is_mended
                        && own.verdict.skipped.is_none()
                };
                targets.all(|stored| self.subjects.iter().any(|own| is_mended(own, stored.id())))
            };
            let done: Vec<_> = retried_tables(branch)?
                .into_iter()
                .filter(|id| branch.wiring.flows.contains_key(id) && is_done(id))
                .collect();
            if branch.job.is_some() {
                branch.commit_mending(&done).await?;
            }
            settled.extend(done.into_iter().map(|id| (branch.name().to_owned(), id)));
        }
        self.job.shared.dead_letters.settle(letters, |letter| {
            settled.contains(&(letter.sink.clone(), letter.source.clone()))
        })
    }
}

fn retried_tables(branch: &Branch) -> Result<BTreeSet<TableId>> {
    let followed = branch
        .state
        .tables
        .iter()
        .filter(|(_, entry)| entry.standing == Standing::Followed && entry.position.is_some());
    let changed =
        followed.filter(|(id, entry)| entry.recipe != branch.recipe(id)).map(|(id, _)| id.clone());
    Ok(branch.shared.dead_letters.tables(branch.name())?.into_iter().chain(changed).collect())
}

/// Why a target cannot be compared as it stands.
fn obstacle(branch: &Branch, revised: &Revised, stored: &Stored) -> Option<String> {
    let entries = || {
        stored
            .target
            .sources
            .iter()
            .filter_map(|source| Some((source, branch.state.tables.get(source)?)))
    };
    if !revised.steps.is_empty() || stored.obstacle.is_some() {
        return Some("its columns are not those that are planned now".into());
    }
    if branch.wiring.sources_of(stored).any(|flow| flow.has_varying_filter()) {
        return Some("its filter depends on more than the source's rows".into());
    }
    if !branch.sink.abilities().keeps_rows {
        return Some("its sink keeps no rows".into());
    }
    let is_midway =
        entries().any(|(id, entry)| entry.position.is_some() && !branch.state.is_complete(id));
    (is_midway || branch.stored_id(&revised.id) != revised.id)
        .then(|| "it is still being copied".into())
}
