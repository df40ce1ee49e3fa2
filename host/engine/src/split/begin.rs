//! Prepares the sinks, and stores the plan with its shares.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use millrace_model::{Copied, Diagnostic, Reading, Shelf, SourceTable, TableId, Timing};
use millrace_plan::Startup;
use tokio_util::sync::CancellationToken;

use super::shares::{Piece, deal};
use super::{FORMAT_VERSION, Split, store, unfinished};
use crate::branch::Branch;
use crate::state::SplitNote;
use crate::{Interrupted, Job};

impl Job {
    /// The job must have been planned for [`crate::Role::Split`]. While the same file's tasks are
    /// at work, this changes nothing and gives their plan.
    pub async fn split(
        mut self,
        (name, file): (&str, &Path),
        tasks: usize,
        shelf: &dyn Shelf,
        stop: &CancellationToken,
    ) -> Result<Split> {
        self.branches.iter().try_for_each(Branch::check_split)?;
        if self.branches.iter().any(|branch| branch.state.pending_split().is_some()) {
            let split = Split::find(shelf).await?.filter(|split| {
                (&split.text, split.shares.len()) == (&self.shared.pipeline.text, tasks)
                    && self.branches.iter().all(|own| split.is_pending_in(own).unwrap_or(false))
            });
            return Ok(split.ok_or_else(unfinished)?);
        }
        // Before any save mode runs.
        store(shelf, "probe", Vec::new()).await?;
        let work = async {
            self.claim().await?;
            self.begin(stop).await?;
            let split = self.divide(name, file, tasks).await?;
            split.store(shelf, &self.shared.pipeline).await?;
            for branch in &mut self.branches {
                branch.state.notes.split =
                    Some(SplitNote { id: split.id.clone(), tasks, is_committed: false });
                branch.commit().await?;
            }
            Ok(split)
        };
        let result =
            stop.run_until_cancelled(work).await.unwrap_or_else(|| Err(Interrupted.into()));
        self.close(result).await
    }

    async fn divide(&mut self, name: &str, file: &Path, tasks: usize) -> Result<Split> {
        let tables = self.due_tables().await?;
        let ids = Vec::from_iter(tables.iter().map(|own| own.table.id.clone()));
        let is_new = |own: &&SourceTable| {
            let mut entries =
                self.branches.iter().filter_map(|branch| branch.state.tables.get(&own.table.id));
            entries.any(|entry| entry.position.is_none())
        };
        // Only for a place in the log at which the new tables have their planned schemas.
        let new = Vec::from_iter(tables.iter().filter(is_new).cloned());
        let (readings, copied) =
            (vec![Reading::default(); new.len()], vec![Copied::All; new.len()]);
        let snapshot =
            self.source.snapshot(&new, &readings, &copied, 1, Timing::FromPosition).await?;
        let position = snapshot.position.context("the source gave its snapshot no position")?;
        drop(snapshot.readers);
        let listed = self.source.list_tables().await?;
        for branch in &mut self.branches {
            branch.note_latecomers(&listed);
            branch.begin_copy(&ids, &position, snapshot.exact)?;
            for id in Vec::from_iter(ids.iter().filter(|id| !branch.state.is_complete(id))) {
                branch.track(id, &position, |entry| entry.copying = true);
            }
            if branch.state.job.seen.is_none() {
                branch.state.advance(&position);
            }
        }
        let targets = self.branches.iter().map(|branch| {
            branch.wiring.targets.values().map(|stored| stored.target.clone()).collect()
        });
        Ok(Split {
            format_version: FORMAT_VERSION,
            id: uuid::Uuid::new_v4().simple().to_string(),
            name: name.into(),
            file: std::path::absolute(file)?,
            folder: self.shared.folder.clone(),
            text: self.shared.pipeline.text.clone(),
            versions: self.shared.components.versions(),
            position,
            targets: targets.collect(),
            shares: self.share_out(&tables, tasks).await?,
            tables,
        })
    }

    /// The tables that tasks can copy, in order. The commit copies whatever else is due.
    async fn due_tables(&mut self) -> Result<Vec<SourceTable>> {
        let (mut tables, mut unfit) = (BTreeMap::<TableId, SourceTable>::new(), BTreeSet::new());
        for branch in &self.branches {
            for (id, _) in branch.state.due() {
                let keyless =
                    BTreeSet::from_iter(branch.wiring.targets_of(id).map(|own| own.is_keyless()));
                // Rows with a key need the log from the split on, and rows without from their task on.
                let Some(flow) = branch.wiring.flows.get(id).filter(|_| keyless.len() < 2) else {
                    unfit.insert(id);
                    continue;
                };
                if tables
                    .insert(id.clone(), flow.source.clone())
                    .is_some_and(|own| own.table != flow.source.table)
                {
                    unfit.insert(id);
                }
            }
        }
        for stored in self.branches.iter().flat_map(|branch| branch.wiring.targets.values()) {
            if stored.check_keys && stored.target.sources.iter().any(|id| unfit.contains(id)) {
                unfit.extend(&stored.target.sources);
            }
        }
        tables.retain(|id, _| !unfit.contains(id));
        let warn = |warning: String| self.shared.progress.warn([warning]);
        unfit
            .iter()
            .for_each(|id| warn(format!("{id} cannot be left to a task, so `commit` copies it")));
        if tables.is_empty() && unfit.is_empty() {
            warn("no table waits for a copy, so the tasks have nothing to do; `--restart` starts over".into());
        }
        // A table that the job knows already has been planned without an estimate.
        let unknown = tables.iter().filter(|(_, own)| own.estimated_rows == 0);
        let unknown = unknown.map(|(id, _)| id.clone()).collect();
        for now in self.source.describe_existing(&unknown).await?.tables {
            tables.entry(now.table.id).and_modify(|own| own.estimated_rows = now.estimated_rows);
        }
        Ok(tables.into_values().collect())
    }

    async fn share_out(&mut self, tables: &[SourceTable], tasks: usize) -> Result<Vec<Vec<Piece>>> {
        let rows = Vec::from_iter(tables.iter().map(|own| own.estimated_rows));
        let mut shares = Vec::from_iter((0..tasks).map(|_| Vec::new()));
        for (table, dealt) in deal(&rows, &self.groups(tables), tasks).into_iter().enumerate() {
            let sizes = Vec::from_iter(dealt[..dealt.len() - 1].iter().map(|(_, rows)| *rows));
            let ends = match sizes.is_empty() {
                true => Vec::new(),
                false => {
                    self.shared
                        .progress
                        .however_long(self.source.cut(&tables[table], &sizes))
                        .await?
                }
            };
            let starts = [None].into_iter().chain(ends.iter().cloned().map(Some));
            let ranges = starts.zip(ends.iter().cloned().map(Some).chain([None]));
            for ((after, through), (task, rows)) in ranges.zip(dealt) {
                shares[task].push(Piece { table, after, through, rows });
            }
        }
        Ok(shares)
    }

    /// Rows without a key must all be of one moment, and keys that may collide must all pass
    /// through one process.
    fn groups(&self, tables: &[SourceTable]) -> Vec<Vec<usize>> {
        let index = |id: &TableId| tables.binary_search_by(|own| own.table.id.cmp(id)).ok();
        let mut groups = Vec::<BTreeSet<usize>>::new();
        let mut unite = |mut group: BTreeSet<usize>| {
            let joined = Vec::from_iter(groups.extract_if(.., |other| !other.is_disjoint(&group)));
            group.extend(joined.into_iter().flatten());
            groups.push(group);
        };
        for stored in self.branches.iter().flat_map(|branch| branch.wiring.targets.values()) {
            let sources = stored.target.sources.iter().filter_map(index);
            if stored.check_keys {
                unite(sources.collect());
                self.shared.progress.warn([format!(
                    "one task copies all of {}, to see that no two rows share a key; for shards, `shard-column` avoids this",
                    stored.id()
                )]);
            } else if stored.is_keyless() {
                sources.for_each(|source| unite([source].into()));
            }
        }
        groups.into_iter().map(Vec::from_iter).collect()
    }
}

impl Branch {
    fn check_split(&self) -> Result<(), Diagnostic> {
        if !self.sink.abilities().keeps_progress {
            let message =
                format!("the sink `{}` cannot remember which tasks are done", self.name());
            return Err(Diagnostic::new(message).help("use `millrace run`"));
        }
        let is_snapshot = self.shared.pipeline.startup == Startup::Snapshot && !self.is_plain();
        let mut flows = self.wiring.flows.values();
        if let Some(flow) = flows.find(|flow| is_snapshot && flow.has_varying_filter()) {
            let id = flow.id();
            return Err(Diagnostic::new(format!(
                "the filter of {id} depends on more than its rows, so the log could not even out its shares"
            ))
            .help("filter by the row's own values, or use `millrace run`"));
        }
        self.shared.progress.warn(self.is_plain().then(|| {
            format!(
                "the sink `{}` takes no changes from a `snapshot` job, so `commit` will refuse if a table changes \
                 while the tasks run; `scan.startup.mode: initial` has no such limit",
                self.name()
            )
        }));
        Ok(())
    }
}
