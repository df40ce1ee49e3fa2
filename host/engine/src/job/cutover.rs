//! The steps of a cut-over. The job must have been planned for [`crate::Purpose::Inspect`].

use std::collections::BTreeSet;

use anyhow::Result;
use millrace_model::definitions::{Additions, Definitions};
use millrace_model::{Diagnostic, ErrorKind, Position, Subscription, TableId};
use serde::Serialize;

use super::Job;
use crate::cascade::Graph;
use crate::cutover::{Selection, select};
use crate::sink::SinkTask;
use crate::sink::cutover_mark::{self, CutoverStage};
use crate::sink::requests::Requests;

/// What a cut-over has done to one sink.
#[derive(Serialize)]
pub struct Handed {
    pub sink: String,
    #[serde(flatten)]
    pub additions: Additions,
}

fn handed_over(tasks: &mut [SinkTask]) -> impl Iterator<Item = &mut SinkTask> {
    tasks.iter_mut().filter_map(|task| task.client.handover().is_some().then_some(task))
}

impl Job {
    /// The names of the sinks that a cut-over is for. Fails if there is none.
    pub fn cutover_sinks(&mut self) -> Result<Vec<String>, Diagnostic> {
        let names =
            Vec::from_iter(handed_over(&mut self.tasks).map(|task| task.scope.name().to_owned()));
        match names.is_empty() {
            true => {
                Err(Diagnostic::new("the pipeline has no sink that an application could take over")
                    .help("a cut-over is for `mysql` and `postgres` sinks"))
            }
            false => Ok(names),
        }
    }

    /// The furthest that any sink has come.
    pub fn cutover_stage(&self) -> Option<CutoverStage> {
        self.tasks.iter().filter_map(|task| task.scope.cutover).max()
    }

    /// `None` gives the sinks back to the job.
    pub async fn mark_cutover(&mut self, stage: Option<CutoverStage>) -> Result<()> {
        for task in handed_over(&mut self.tasks) {
            cutover_mark::set(task, stage).await?;
        }
        Ok(())
    }

    /// A table that the sinks lacked something of when the job was planned, or that the source has changed since.
    pub async fn unsettled_table(&mut self) -> Result<Option<TableId>> {
        let mut subscriptions = Vec::new();
        for task in self.tasks.iter_mut().filter(|task| task.scope.has_checkpoint()) {
            let requested = Requests::read(task).await?.tables;
            for (id, entry) in
                task.checkpoint.tables.iter().filter(|(_, entry)| entry.phase.is_selected())
            {
                let is_whole = task.checkpoint.is_exact(id)
                    && !requested.contains(id)
                    && !task.loaded.is_empty();
                match task
                    .dataflow
                    .flows
                    .get(id)
                    .zip(task.checkpoint.position_of(entry))
                    .filter(|_| is_whole)
                {
                    Some((flow, position)) => {
                        subscriptions.push(Subscription::new(&flow.source.table, position))
                    }
                    None => return Ok(Some(id.clone())),
                }
            }
            subscriptions.extend(Graph::of(task).subscriptions());
        }
        let Some(start) =
            Position::earliest(subscriptions.iter().map(|subscription| &subscription.from))
        else {
            return Ok(None);
        };
        let (end, mut reader) = (self.source.log_end().await?, self.source.changes(start).await?);
        reader.subscribe(subscriptions.clone());
        while let Some(batch) = reader.next(Some(&end)).await? {
            let mut written = batch
                .tables
                .iter()
                .map(|images| images.table)
                .chain(batch.gaps.iter().map(|gap| gap.table));
            let is_altered = |subscription: &&Subscription| {
                batch.ddl.as_ref().is_some_and(|ddl| {
                    ddl.touches(&subscription.table.id) && !ddl.is_before(&subscription.from)
                })
            };
            if let Some(changed) = written
                .next()
                .map(|index| &subscriptions[index])
                .or(subscriptions.iter().find(is_altered))
            {
                return Ok(Some(changed.table.id.clone()));
            }
        }
        Ok(None)
    }

    /// Whether no run is at work. One that has been killed has not said that it ends, but has lost its lease.
    pub async fn has_stopped(&mut self) -> Result<bool> {
        if !self.seems_to_run() {
            return Ok(true);
        }
        let can_ask = self.refuses_second_run();
        let Some(task) = self.tasks.first_mut().filter(|_| can_ask) else { return Ok(false) };
        let opened = task.open(Some(&task.scope.checkpoint_name(task.scope.worker))).await;
        task.client.close().await;
        match opened {
            Err(error) if ErrorKind::of(&error) == ErrorKind::Leased => Ok(false),
            opened => opened.map(|()| true),
        }
    }

    /// Unless it `skips_unreadable`, fails if a sink would take something that the source's user cannot read.
    pub async fn definitions(&mut self, skips_unreadable: bool) -> Result<Definitions> {
        let tables = handed_over(&mut self.tasks)
            .flat_map(|task| Vec::from_iter(task.dataflow.flows.keys().cloned()));
        let tables = Vec::from_iter(BTreeSet::from_iter(tables));
        let definitions = self.source.definitions(&tables).await?;
        let takes_programs = self
            .tasks
            .iter_mut()
            .any(|task| task.client.handover().is_some_and(|sink| sink.takes_programs()));
        if takes_programs && !skips_unreadable && !definitions.unreadable.is_empty() {
            let list = Vec::from_iter(
                definitions
                    .unreadable
                    .iter()
                    .map(|omission| format!("for {}, {}", omission.what, omission.reason)),
            );
            return Err(Diagnostic::new(format!(
                "cannot read all that the targets need: {}",
                list.join("; ")
            ))
            .help("grant that, or leave those out with `--skip-unreadable`")
            .into());
        }
        Ok(definitions)
    }

    /// Gives each sink the definitions that it lacks and can have.
    pub async fn hand_over(
        &mut self,
        definitions: &Definitions,
        is_dry_run: bool,
    ) -> Result<Vec<Handed>> {
        let (encodings, mut handed) = (self.source.database_encodings().await?, Vec::new());
        for task in &mut self.tasks {
            let Some(sink) = task.client.handover() else { continue };
            let Selection { additions, left_out } = select(&task.dataflow, definitions, &encodings);
            let mut additions = sink.add(&additions, is_dry_run).await?;
            additions.left_out.splice(
                ..0,
                definitions.unreadable.iter().chain(&definitions.omitted).cloned().chain(left_out),
            );
            handed.push(Handed { sink: task.scope.name().into(), additions });
        }
        Ok(handed)
    }
}
