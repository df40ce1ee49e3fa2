//! One sink's side of a job: its part of the plan, its progress, and its commits.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use millrace_model::{
    Alteration, Diagnostic, Entries, Load, Position, Sink, SourceTable, Table, TableId,
};
use millrace_plan::{Flow, Policy, Startup};

use crate::apply::Applier;
use crate::course::{Purpose, Request};
use crate::crew::Crew;
use crate::state::{SplitNote, State, TableEntry};
use crate::wiring::{Shared, Wiring};

pub(crate) struct Branch {
    pub(crate) shared: Arc<Shared>,
    /// Into the pipeline's sinks.
    pub(crate) index: usize,
    pub(crate) sink: Box<dyn Sink>,
    /// The sink is the source's own server.
    pub(crate) is_at_source: bool,
    /// The name of the job's progress; `None` for a job that does not read the log.
    pub(crate) job: Option<String>,
    /// What the sink held when the job was planned, with what this worker inherits from others.
    pub(crate) found: Entries,
    pub(crate) crew: Crew,
    /// A split whose tasks this run overrides.
    pub(crate) abandoned: Option<SplitNote>,
    pub(crate) state: State,
    pub(crate) wiring: Wiring,
    pub(crate) purpose: Purpose,
    is_after_stall: bool,
    /// The tables that this run has been told to copy again.
    pub(crate) resnapshot: BTreeSet<TableId>,
    /// Targets that get their exact schema once their rows are complete.
    pub(crate) loose: BTreeSet<TableId>,
    /// Whatever statement an earlier run has left half done lies before this.
    pub(crate) doubts_end: Option<Position>,
    /// How long after the last commit the changes that have come since must be committed.
    pub(crate) patience: Option<Duration>,
    pub(crate) last_commit: Instant,
    /// These two from the moment that the run has claimed the sink.
    load: Option<Box<dyn Load>>,
    pub(crate) applier: Option<Applier>,
}

impl Branch {
    pub(crate) fn new(
        shared: Arc<Shared>,
        index: usize,
        sink: Box<dyn Sink>,
        source: &str,
        job: Option<&str>,
        request: &Request,
    ) -> Self {
        let rule = &shared.pipeline.sinks[index];
        let wiring = Wiring {
            sink: rule.name.clone(),
            dead_letters: rule.dead_letters,
            ..Wiring::default()
        };
        Branch {
            is_at_source: sink.server_identity() == Some(source),
            job: job.map(String::from),
            shared,
            index,
            sink,
            purpose: request.purpose,
            is_after_stall: request.is_after_stall,
            crew: Crew::new(request.worker),
            abandoned: None,
            found: Entries::new(),
            state: State::default(),
            wiring,
            resnapshot: BTreeSet::new(),
            loose: BTreeSet::new(),
            doubts_end: None,
            patience: None,
            last_commit: Instant::now(),
            load: None,
            applier: None,
        }
    }

    pub(crate) fn name(&self) -> &str {
        &self.shared.pipeline.sinks[self.index].name
    }

    pub(crate) fn policy(&self) -> &Policy {
        &self.shared.pipeline.sinks[self.index].policy
    }

    /// Whether the sink gets a change log.
    pub(crate) fn appends(&self) -> bool {
        self.job.is_some() && self.sink.abilities().appends && !self.is_plain()
    }

    /// Whether the sink gets a snapshot's rows, and can take no change to them.
    pub(crate) fn is_plain(&self) -> bool {
        self.sink.abilities().appends && self.shared.pipeline.startup == Startup::Snapshot
    }

    pub(crate) fn selects(&self, id: &TableId) -> bool {
        self.shared.pipeline.feeds(self.index, id) && self.is_share_of(self.crew.worker, id)
    }

    pub(crate) fn derive(&self, table: Table, estimated_rows: u64) -> Result<Arc<Flow>> {
        self.shared.progress.source(&table.id);
        let source = SourceTable { table, estimated_rows };
        let flow = millrace_plan::derive(
            &self.shared.pipeline,
            self.index,
            source,
            &self.shared.components,
        )?;
        let idle = flow.table_options.iter().map(|(key, _)| {
            format!(
                "`table-options` has `{key}`, which means nothing to the sink `{}`",
                self.name()
            )
        });
        self.shared.progress.warn(flow.warnings.iter().cloned().chain(idle));
        self.check_keyless(&flow)?;
        Ok(Arc::new(flow))
    }

    /// A database finds a row without a key by all its values.
    fn check_keyless(&self, flow: &Flow) -> Result<(), Diagnostic> {
        let problem = match flow.output().columns.iter().find(|column| flow.varies(&column.name)) {
            _ if flow.output().key.is_some()
                || self.job.is_none()
                || self.sink.abilities().appends =>
            {
                return Ok(());
            }
            _ if !self.sink.abilities().commits_whole => {
                let message = format!(
                    "{} has no key, without which the sink `{}` cannot take its changes",
                    flow.id(),
                    self.name()
                );
                return Err(Diagnostic::new(message).help(
                    "give it one with `primary-keys`, or leave it out with `tables.exclude`",
                ));
            }
            Some(column) => format!("`{}` differs between runs", column.name),
            None if flow.keeps_rows() => "its rule keeps rows that the source has deleted".into(),
            None => return Ok(()),
        };
        Err(Diagnostic::new(format!(
            "{} has no key, and {problem}, so a later change could not find its row",
            flow.id()
        ))
        .help("give it one with `primary-keys`"))
    }

    /// Stores `entry` as that of the flow's table. Its schema is tracked if it has a position.
    pub(crate) fn enter(&mut self, flow: &Flow, entry: TableEntry) {
        let schema = entry.position.as_ref().map(|_| flow.source.table.schema.clone());
        let entry = TableEntry {
            schema,
            recipe: self.recipe(flow.id()),
            passed_key: flow.passed_key(),
            targets: TableEntry::targets_of(flow),
            ..entry
        };
        self.state.tables.insert(flow.id().clone(), entry);
    }

    /// Whether applying one of the table's changes twice would show.
    pub(crate) fn is_once_only(&self, table: &TableEntry) -> bool {
        let mut targets = table.targets.iter().filter_map(|(id, _)| self.state.targets.get(id));
        self.appends() || targets.any(|target| target.schema.key.is_none())
    }

    pub(crate) async fn claim(&mut self) -> Result<()> {
        self.check_inheritance()?;
        if let Some(job) = self.job.clone().filter(|_| self.is_after_stall) {
            self.fence(&job).await?;
        }
        self.open(self.job.clone()).await?;
        if self.job.is_some() {
            self.join_crew().await?;
            self.abandon_split().await?;
        }
        Ok(())
    }

    /// Without a job, the run writes beside whichever has it.
    pub(crate) async fn open(&mut self, job: Option<String>) -> Result<()> {
        let load = self.load.insert(self.sink.open(job.as_deref()).await?);
        self.state.start().iter().for_each(|position| load.note_position(position));
        self.applier = Some(Applier::new(self.shared.clone(), load.atomic_writer().await?));
        Ok(())
    }

    pub(crate) fn load(&mut self) -> Result<&mut Box<dyn Load>> {
        self.load.as_mut().context("the sink is not open")
    }

    pub(crate) async fn commit(&mut self) -> Result<()> {
        let entries = if self.job.is_some() { self.state.changes()? } else { Entries::new() };
        self.commit_entries(&entries).await
    }

    pub(crate) async fn commit_entries(&mut self, entries: &Entries) -> Result<()> {
        self.shared.dead_letters.sync()?;
        let committed = async {
            if let Some(applier) = &mut self.applier {
                applier.writer.flush().await?;
            }
            if let Some(position) = self.state.start().cloned() {
                self.load()?.note_position(&position);
            }
            self.load()?.commit(entries).await
        };
        committed.await.with_context(|| format!("cannot commit to {}", self.sink.location()))?;
        (self.patience, self.last_commit) = (None, Instant::now());
        self.shared.progress.beat();
        Ok(())
    }

    pub(crate) async fn take_step(&mut self, step: &Alteration) -> Result<()> {
        self.shared.progress.however_long(self.sink.alter(step)).await
    }

    pub(crate) async fn close(&mut self) {
        self.applier = None;
        if let Some(load) = self.load.take()
            && let Err(error) = load.close().await
        {
            log::warn!("cannot clean up in {}: {error:#}", self.sink.location());
        }
    }
}
