//! Copies the tables that are due, in a job that reads the log.
//!
//! The snapshot opens first, and the log is then read up to its moment. So the copy lands on
//! targets that are as of that same moment, and no DDL lies between the two.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use millrace_model::{
    Copied, Diagnostic, Origin, Position, Snapshot, Source, SourceTable, TableId, Timing,
};

use crate::branch::Branch;
use crate::copy::readings;
use crate::follow::Follower;
use crate::lane::Share;
use crate::revise::{Move, Rows};
use crate::state::TableEntry;
use crate::{Interrupted, Stage};

const SNAPSHOT_COMMIT: Duration = Duration::from_secs(10);

impl Follower<'_> {
    /// Leaves tables due if DDL has come between; a later call then gets them.
    pub(crate) async fn copy_due(&mut self) -> Result<()> {
        let mut copied = BTreeMap::<TableId, Copied>::new();
        for (id, entry) in self.branches.iter().flat_map(|branch| branch.state.due()) {
            let known = copied.entry(id.clone()).or_insert_with(|| entry.copied.clone());
            if *known != entry.copied {
                *known = Copied::Nothing;
            }
        }
        let tables = self.describe(&copied).await?;
        let (ids, progress): (Vec<_>, Vec<_>) =
            tables.iter().map(|own| (own.table.id.clone(), copied[&own.table.id].clone())).unzip();
        let readings = readings(self.branches, &tables);
        let begin = self.source.snapshot(
            &tables,
            &readings,
            &progress,
            self.copier.shared.pipeline.parallelism,
            Timing::FromPosition,
        );
        let mut snapshot =
            self.copier.stop.run_until_cancelled(begin).await.ok_or(Interrupted)??;
        let moment =
            snapshot.position.take().context("the source gave its snapshot no position")?;
        let boundary = if snapshot.exact { None } else { Some(self.source.log_end().await?) };

        let is_ahead = self.to.is_some();
        if !self.reach(&moment, &copied).await? {
            return Ok(());
        }
        let is_first = self.branches.iter().any(|branch| branch.state.job.seen.is_none());
        let listed = if is_first { self.source.list_tables().await? } else { Vec::new() };
        for branch in self.branches.iter_mut() {
            branch.forget_missing(&ids)?;
            branch.adopt(&tables, is_ahead, self.source).await?;
            branch.begin_copy(&ids, &moment, snapshot.exact)?;
            if let Some(boundary) = boundary.as_ref().or(is_ahead.then_some(&moment)) {
                branch.state.raise_boundary(boundary);
            }
            branch.note_latecomers(&listed);
        }
        self.copy(snapshot, ids, &moment).await
    }

    /// Those of the tables that exist, as they are now.
    async fn describe(&mut self, due: &BTreeMap<TableId, Copied>) -> Result<Vec<SourceTable>> {
        let planned = |id| {
            self.branches
                .iter()
                .find_map(|branch| Some(branch.wiring.flows.get(id)?.source.clone()))
        };
        if let Some(tables) =
            due.keys().map(planned).collect::<Option<_>>().filter(|_| self.reached.is_none())
        {
            return Ok(tables);
        }
        let description = self.source.describe_existing(&due.keys().cloned().collect()).await?;
        self.copier.shared.progress.warn(description.warnings);
        Ok(description.tables)
    }

    /// Reads up to the snapshot's moment. Says whether the snapshot is still of use.
    async fn reach(&mut self, moment: &Position, due: &BTreeMap<TableId, Copied>) -> Result<bool> {
        let Some(reached) = &self.reached else {
            self.reached = Some(moment.clone());
            return Ok(true);
        };
        if self.to.is_none() {
            self.due_have_changed = false;
            self.read(Some(moment)).await?;
            return Ok(!self.due_have_changed && !self.copier.stop.is_cancelled());
        }
        // A run may not pass its end, so these tables get ahead of the rest.
        let between = self.source.ddl_between(reached, moment).await?;
        let obstacle = between.iter().find(|ddl| due.keys().any(|id| ddl.touches(id)));
        let has_rows = |id: &&TableId| {
            self.branches.iter().any(|branch| {
                branch.state.tables.get(id).is_some_and(|entry| !entry.targets.is_empty())
            })
        };
        let warnings = due.keys().filter(|id| obstacle.is_none() || has_rows(id)).map(|id| match obstacle {
            Some(ddl) => format!("{id} is incomplete: it must be copied, by a run that goes past the statement at {}", ddl.start),
            None => format!("{id} had to be copied, so it is as of {moment}, which is later than `--to`"),
        });
        self.copier.shared.progress.warn(warnings);
        Ok(obstacle.is_none())
    }

    /// Copies in stages, committing after each how far every table has come.
    async fn copy(
        &mut self,
        mut snapshot: Snapshot,
        ids: Vec<TableId>,
        moment: &Position,
    ) -> Result<()> {
        let shared = self.copier.shared;
        let shares: Vec<_> =
            self.branches.iter().map(|branch| branch.share(&ids, Some(moment))).collect();
        let is_whole = self.branches.iter().zip(&shares).any(|(branch, share)| {
            ids.iter().zip(&share.wanted).any(|(id, wanted)| *wanted && branch.is_copied_whole(id))
        });
        let stage = (!is_whole).then(|| {
            shared
                .pipeline
                .commit_interval
                .unwrap_or(SNAPSHOT_COMMIT)
                .max(Duration::from_millis(100))
        });
        let cargo = Arc::new((ids, shares));
        let mut copied = Vec::new();
        loop {
            let end = self.source.log_end().await?;
            for (branch, share) in self.branches.iter_mut().zip(&cargo.1) {
                let progress =
                    cargo.0.iter().zip(&copied).zip(&share.wanted).filter(|(_, wanted)| **wanted);
                progress.for_each(|((id, copied), _)| branch.note_copied(id, copied, moment, &end));
                if branch.state.job.seen.is_none()
                    && branch.state.tables.iter().any(|(_, entry)| entry.position.is_some())
                {
                    branch.state.advance(moment);
                }
                branch.commit().await?;
            }
            if copied.len() == cargo.0.len() && copied.iter().all(|copied| *copied == Copied::All) {
                break;
            }
            if !copied.is_empty() {
                shared.progress.reach(Stage::Committed);
            }
            if let Some(stage) = stage {
                snapshot.cursor.pause_at(Instant::now() + stage).await;
            }
            self.copier.copy(&mut snapshot.readers, self.branches, &cargo).await?;
            copied = snapshot.cursor.copied().await;
        }
        for branch in self.branches.iter_mut() {
            branch.state.job.seen.get_or_insert_with(|| moment.clone());
            branch.tighten(self.source).await?;
        }
        Ok(())
    }
}

impl Branch {
    pub(crate) fn share(&self, tables: &[TableId], moment: Option<&Position>) -> Share {
        let is_wanted =
            |id: &TableId| self.wiring.flows.contains_key(id) && !self.state.is_complete(id);
        let (position, sequence) =
            (moment.map(ToString::to_string), self.appends().then_some(self.state.job.sequence));
        Share {
            wiring: self.wiring.clone(),
            wanted: tables.iter().map(is_wanted).collect(),
            position,
            sequence,
        }
    }

    /// A table that was created while the first copy began is in neither it nor the log to come.
    pub(crate) fn note_latecomers(&mut self, listed: &[TableId]) {
        for id in listed {
            if self.state.job.seen.is_none()
                && self.selects(id)
                && self.state.tables.get(id).is_none()
            {
                self.state.tables.insert(id.clone(), TableEntry::default());
            }
        }
    }

    /// Gives up on due tables that the source does not list, although the log has not removed them.
    fn forget_missing(&mut self, listed: &[TableId]) -> Result<(), Diagnostic> {
        let missing = self.state.due().filter(|(id, _)| listed.binary_search(id).is_err());
        for (id, is_tracked) in
            Vec::from_iter(missing.map(|(id, entry)| (id.clone(), entry.position.is_some())))
        {
            let message =
                format!("{id} must be copied, but is no table that the source's user can see");
            if is_tracked {
                return Err(Diagnostic::new(message)
                    .help("grant SELECT on it, or leave it out with `tables.exclude`"));
            }
            self.shared.progress.warn([message]);
            self.state.tables.remove(&id);
        }
        Ok(())
    }

    /// Plans the due tables with the schemas that the snapshot has.
    async fn adopt(
        &mut self,
        tables: &[SourceTable],
        is_ahead: bool,
        source: &mut dyn Source,
    ) -> Result<()> {
        let (due, mut moves) =
            (BTreeSet::from_iter(self.state.due().map(|(id, _)| id.clone())), Vec::new());
        for SourceTable { table, estimated_rows } in
            tables.iter().filter(|own| due.contains(&own.table.id))
        {
            let Some(mut entry) = self.state.tables.get(&table.id).cloned() else { continue };
            let before = self.wiring.flows.get(&table.id).cloned();
            // Its changes up to the snapshot are skipped, so what it has written cannot stay.
            let is_void = is_ahead && entry.position.is_some() && self.is_once_only(&entry);
            if before.as_ref().is_some_and(|flow| flow.source.table == *table) && !is_void {
                continue;
            }
            let after = self.derive(table.clone(), *estimated_rows)?;
            let rows = if is_void { Rows::Replaced } else { Rows::Same };
            moves.push(match before.filter(|_| entry.position.is_some()) {
                None => Move::arriving(after.clone(), rows),
                Some(before) => {
                    let old = &before.source.table.schema;
                    let origins = table.schema.columns.iter().map(|column| {
                        match old.position(&column.name) {
                            Some(index) if old.columns[index].data_type == column.data_type => {
                                Origin::Kept(index)
                            }
                            position => position.map_or(Origin::Unknown, Origin::Converted),
                        }
                    });
                    Move {
                        origins: Some(origins.collect()),
                        before: Some(before.clone()),
                        ..Move::arriving(after.clone(), rows)
                    }
                }
            });
            entry.position.take_if(|_| is_void);
            self.enter(&after, entry);
        }
        if moves.is_empty() {
            return Ok(());
        }
        self.change(&moves, BTreeSet::new(), source).await?;
        // Others may have become due with these, and the snapshot has not got them.
        if self.state.due().any(|(id, _)| !due.contains(id)) {
            self.commit().await?;
            anyhow::bail!("more tables must be copied");
        }
        Ok(())
    }

    pub(crate) fn begin_copy(
        &mut self,
        ids: &[TableId],
        moment: &Position,
        is_exact: bool,
    ) -> Result<(), Diagnostic> {
        for id in Vec::from_iter(
            ids.iter()
                .filter(|id| self.wiring.flows.contains_key(id) && !self.state.is_complete(id)),
        ) {
            if !is_exact && self.wiring.targets_of(id).any(|stored| stored.is_keyless()) {
                return Err(needs_lock(id));
            }
            // Rows with a key may show before the commit. From then on the log must be applied to them.
            if !self.appends() && self.wiring.targets_of(id).any(|stored| !stored.is_keyless()) {
                self.track(id, moment, |entry| entry.copying = true);
            }
        }
        // The copy's rows come after whatever a change log has.
        self.state.job.sequence +=
            u64::from(self.state.job.sequence > 0 || self.state.job.seen.is_some());
        Ok(())
    }

    /// `end` is where the log ended once the rows had been read.
    fn note_copied(&mut self, id: &TableId, copied: &Copied, moment: &Position, end: &Position) {
        if self.state.tables.get(id).is_none_or(|entry| entry.copied == *copied) {
            return;
        }
        self.track(id, moment, |entry| {
            entry.copied = copied.clone();
            entry.copying = *copied != Copied::All;
            entry.unsettled = (!moment.includes(end)).then(|| end.clone());
        });
    }

    /// Gives the table a position if it has none.
    pub(crate) fn track(
        &mut self,
        id: &TableId,
        moment: &Position,
        update: impl FnOnce(&mut TableEntry),
    ) {
        let Some((flow, entry)) = self.wiring.flows.get(id).zip(self.state.tables.get_mut(id))
        else {
            return;
        };
        entry.position.get_or_insert_with(|| moment.clone());
        entry.schema.get_or_insert_with(|| flow.source.table.schema.clone());
        update(entry);
    }

    /// Rows that cannot be written twice, and keys that are checked against each other, must all
    /// come from one run. A keyless source table does, since it is one chunk.
    fn is_copied_whole(&self, id: &TableId) -> bool {
        let is_chunked =
            self.wiring.flows.get(id).is_some_and(|flow| flow.source.table.schema.key.is_some());
        self.appends()
            || self
                .wiring
                .targets_of(id)
                .any(|stored| stored.check_keys || stored.is_keyless() && is_chunked)
    }
}

pub(crate) fn needs_lock(id: &TableId) -> Diagnostic {
    Diagnostic::new(format!(
        "{id} has no key, so its copy needs an exact place in the binlog, which only the lock gives"
    ))
    .help("grant RELOAD, raise `scan.snapshot.lock-timeout`, or exclude the table")
}
