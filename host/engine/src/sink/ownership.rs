//! Which jobs write each target, and whether it had rows before them.
//!
//! All jobs of a sink keep this in one list beside their checkpoints. Apart from a save mode, nothing
//! removes a row unless the list or the row's shard column shows it to be this job's.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use millrace_model::{Diagnostic, ErrorKind, SaveMode, Shard, StoredCheckpoint, TableId};
use millrace_plan::Startup;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::client::SinkClient;
use super::scope::Scope;
use crate::checkpoint::{Checkpoint, hash};

/// The list is stored like the checkpoint of a job with this name.
pub(crate) const WRITERS_LIST: &str = "@writers";
const FORMAT_VERSION: u64 = 1;

/// One source table that one job writes into one target.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Writer {
    format_version: u64,
    target: TableId,
    pub(crate) job: String,
    follows_log: bool,
    /// Where the source is.
    pub(crate) server: String,
    pub(crate) source: TableId,
    found: Found,
}

/// What a target held when a job came to it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Found {
    Empty,
    /// The job was writing it before there was a list.
    Unknown,
    Rows,
}

#[derive(Default)]
pub(crate) struct Ownership {
    /// By target, and then by the name of the entry.
    writers: BTreeMap<TableId, BTreeMap<String, Writer>>,
    /// The sink can store the list, and the job may.
    pub(crate) is_recorded: bool,
}

impl Writer {
    /// Why its target is not another job's alone.
    pub(crate) fn as_obstacle(&self) -> String {
        format!("the job `{}` writes {} of {} into it too", self.job, self.source, self.server)
    }

    fn entry_name(&self) -> String {
        let server = if self.follows_log { "" } else { &self.server };
        hash(&json!([self.target, self.job, server, self.source]))
    }

    /// A sink lets only one job of a name read the log. `snapshot` jobs may share a name, such as
    /// that of their files, so their sources tell them apart.
    fn is_of(&self, scope: &Scope) -> bool {
        let both_follow_log = self.follows_log && scope.pipeline().startup != Startup::Snapshot;
        let has_same_source = self.server == scope.job.source_location
            && scope.pipeline().feeds(scope.index, &self.source);
        self.job == scope.job.name && (both_follow_log || has_same_source)
    }
}

impl Ownership {
    pub(crate) async fn read(scope: &Scope, client: &mut SinkClient) -> Result<Self> {
        let mut ownership = Ownership::default();
        if !client.keeps_checkpoints {
            return Ok(ownership);
        }
        let what = "the list of the jobs that write tables";
        let entries = match client.read_list::<Writer>(WRITERS_LIST, what, FORMAT_VERSION).await {
            Err(error) => return Self::do_without(scope, error).map(|()| ownership),
            Ok(entries) => entries,
        };
        for (name, writer) in entries {
            ownership.writers.entry(writer.target.clone()).or_default().insert(name, writer);
        }
        Ok(Ownership { is_recorded: true, ..ownership })
    }

    /// A `snapshot` job has no checkpoint, and so need not have the right to store one.
    pub(crate) fn do_without(scope: &Scope, error: anyhow::Error) -> Result<()> {
        if scope.has_checkpoint() || ErrorKind::of(&error) != ErrorKind::Fatal {
            return Err(error);
        }
        scope.warn([format!(
            "the job cannot record which tables it writes, so other jobs may take its rows for their own: {error}"
        )]);
        Ok(())
    }

    fn writers(&self, target: &TableId) -> impl Iterator<Item = &Writer> {
        self.writers.get(target).into_iter().flat_map(BTreeMap::values)
    }

    fn other_writers(&self, scope: &Scope, target: &TableId) -> impl Iterator<Item = &Writer> {
        self.writers(target).filter(|writer| !writer.is_of(scope))
    }

    /// Another job that may have written rows of this shard, or without one of the whole target.
    pub(crate) fn rival(
        &self,
        scope: &Scope,
        target: &TableId,
        shard: Option<&Shard>,
    ) -> Option<&Writer> {
        self.other_writers(scope, target)
            .find(|writer| shard.is_none_or(|shard| shard.source == writer.source.to_string()))
    }

    /// Another job that writes the target, and that `earlier` lacks.
    ///
    /// A job enters the list before it writes. So a list that is read after some rows of a target
    /// names all who may have written them.
    pub(crate) fn newcomer(
        &self,
        earlier: &Ownership,
        scope: &Scope,
        target: &TableId,
    ) -> Option<&Writer> {
        let is_new = |writer: &&Writer| earlier.writers(target).all(|known| known != *writer);
        self.other_writers(scope, target).find(is_new)
    }

    /// Refuses to replace this shard of the target, or without one all of it, if another job has come
    /// to it since `earlier` was read.
    pub(crate) fn check_replaceable(
        &self,
        earlier: &Ownership,
        scope: &Scope,
        (target, shard): (&TableId, Option<&Shard>),
    ) -> Result<(), Diagnostic> {
        let has_newcomer = self.newcomer(earlier, scope, target).is_some();
        let Some(rival) = self.rival(scope, target, shard).filter(|_| has_newcomer) else {
            return Ok(());
        };
        let why = rival.as_obstacle();
        Err(Diagnostic::new(format!("cannot replace the rows of {target}, since {why} by now"))
            .help("give each job a target of its own"))
    }

    /// Whether all rows of this shard, or without one of the whole target, are this job's.
    pub(crate) fn owns(
        &self,
        scope: &Scope,
        checkpoint: &Checkpoint,
        target: &TableId,
        shard: Option<&Shard>,
    ) -> bool {
        self.rival(scope, target, shard).is_none()
            && (shard.is_some() || self.older_rows(scope, checkpoint, target) != Found::Rows)
    }

    /// The tables that this job has written into the target.
    pub(crate) fn own_sources(&self, scope: &Scope, target: &TableId) -> BTreeSet<TableId> {
        let own = self.writers(target).filter(|writer| writer.is_of(scope));
        own.map(|writer| writer.source.clone()).collect()
    }

    pub(crate) fn is_shared(&self, scope: &Scope, target: &TableId) -> bool {
        self.other_writers(scope, target).next().is_some()
    }

    /// The values of a target's shard column that another job writes.
    pub(crate) fn shards_of_others(&self, scope: &Scope, target: &TableId) -> BTreeSet<String> {
        self.other_writers(scope, target).map(|writer| writer.source.to_string()).collect()
    }

    /// `None` if the list does not have this job for the target.
    pub(crate) fn found(&self, scope: &Scope, target: &TableId) -> Option<Found> {
        self.writers(target).filter(|writer| writer.is_of(scope)).map(|writer| writer.found).max()
    }

    /// What the target may hold from before the job. A save mode that empties a target gives all of
    /// its rows to the job.
    pub(crate) fn older_rows(
        &self,
        scope: &Scope,
        checkpoint: &Checkpoint,
        target: &TableId,
    ) -> Found {
        let sources = checkpoint.targets.get(target).into_iter().flat_map(|entry| &entry.sources);
        let settings = scope.rule().settings(target, &Vec::from_iter(sources.cloned()));
        match settings.save_mode.is_some_and(SaveMode::replaces) {
            true => Found::Empty,
            false => self.found(scope, target).unwrap_or(Found::Unknown),
        }
    }

    /// Removes this job's entries for a target, or with `of_all_jobs` everyone's. Adds what the sink
    /// must be told to `changes`.
    pub(crate) fn forget(
        &mut self,
        scope: &Scope,
        target: &TableId,
        of_all_jobs: bool,
        changes: &mut StoredCheckpoint,
    ) {
        let Some(writers) = self.writers.get_mut(target) else { return };
        let obsolete = writers.extract_if(.., |_, writer| of_all_jobs || writer.is_of(scope));
        changes.extend(obsolete.map(|(name, _)| (name, String::new())));
    }

    /// Notes that this job writes `source` into `target`. Adds what the sink must be told to `changes`.
    pub(crate) fn record(
        &mut self,
        scope: &Scope,
        (source, target): (&TableId, &TableId),
        found: Found,
        changes: &mut StoredCheckpoint,
    ) -> Result<()> {
        let writer = Writer {
            format_version: FORMAT_VERSION,
            target: target.clone(),
            job: scope.job.name.clone(),
            follows_log: scope.pipeline().startup != Startup::Snapshot,
            server: scope.job.source_location.clone(),
            source: source.clone(),
            found,
        };
        let writers = self.writers.entry(target.clone()).or_default();
        if writers.insert(writer.entry_name(), writer.clone()).as_ref() != Some(&writer) {
            changes.insert(writer.entry_name(), serde_json::to_string(&writer)?);
        }
        Ok(())
    }
}
