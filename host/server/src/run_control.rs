//! Canceling, pausing, resuming and reloading a run. A running job commits first, so its state follows
//! a moment later.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use millrace_model::Confinement;
use millrace_plan::References;
use serde::Deserialize;
use utoipa::ToSchema;

use crate::access::Caller;
use crate::app::lock;
use crate::error::{ApiError, Result};
use crate::execution::{self, RETRIES};
use crate::queue::{Entry, Live};
use crate::records::{Connection, Hashes, Mode, Pipeline};
use crate::run::{HiddenValues, Run, RunRequest, State};
use crate::worker_protocol::Task;

/// The flags of `millrace reload`.
#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ReloadRequest {
    accept_changes: bool,
    hidden_values: Option<HiddenValues>,
}

impl Live {
    /// Has a running worker commit and end. What comes next is for the run's assignment to say.
    fn interrupt(&mut self) {
        if self.run.state == State::Running {
            self.run.is_stopping = true;
            self.stop.cancel();
        }
    }

    /// What has been saved since this streaming run got its pipeline, components and connections.
    pub(crate) fn changes_since(
        &self,
        pipeline: &Pipeline,
        components: &Hashes,
        connections: &[Connection],
    ) -> Vec<String> {
        let (assignment, mut changes) = (&self.assignment, Vec::new());
        if assignment.text != pipeline.text {
            changes.push(format!("version {} of the pipeline", pipeline.version));
        }
        let named =
            pipeline.traits.components.iter().map(|reference| Confinement::reference(reference));
        for name in BTreeSet::from_iter(
            named.filter(|(_, version)| version.is_none()).map(|(name, _)| name),
        ) {
            if let Some((used, uploaded)) =
                assignment.components.get(name).zip(components.get(name))
                && used.last() != uploaded.last()
            {
                changes.push(format!("a new version of the component `{name}`"));
            }
        }
        let is_later = |connection: &&Connection| {
            self.connected_at.is_some() && connection.saved_at > self.connected_at
        };
        for connection in connections.iter().filter(is_later) {
            if connection.is_among(&References::of(&assignment.text)) {
                changes.push(format!("new settings of the connection `{}`", connection.name));
            }
        }
        changes
    }
}

impl Caller {
    pub(crate) async fn cancel(&self, id: &str) -> Result<Run> {
        let Some(entry) = self.app.queue.get(&self.tenant, id) else { return self.run(id).await };
        self.change_run(&entry, "run.cancel", |live| {
            live.assignment.is_canceled = true;
            live.interrupt();
            if matches!(live.run.state, State::Queued | State::Paused) {
                (live.run.state, live.run.ended_at) = (State::Canceled, Some(Timestamp::now()));
                live.run.waiting = None;
            }
            Ok(())
        })
        .await
    }

    pub(crate) async fn pause(&self, id: &str) -> Result<Run> {
        self.change_run(&*self.unfinished(id).await?, "run.pause", |live| {
            if !live.assignment.has_checkpoint() {
                let message =
                    "only a run that reads the log has a commit from which it could go on";
                return Err(ApiError::conflict(message).help("cancel it instead"));
            }
            live.assignment.is_paused = true;
            live.interrupt();
            if live.run.state == State::Queued {
                (live.run.state, live.run.waiting) = (State::Paused, None);
            }
            Ok(())
        })
        .await
    }

    pub(crate) async fn resume(&self, id: &str) -> Result<Run> {
        self.change_run(&*self.unfinished(id).await?, "run.resume", |live| {
            live.assignment.is_paused = false;
            if live.run.state == State::Paused {
                (live.run.state, live.retries) = (State::Queued, RETRIES);
            }
            Ok(())
        })
        .await
    }

    /// Tries the saved pipeline while the run goes on, and only then switches to it.
    pub(crate) async fn reload(&self, id: &str, choices: ReloadRequest) -> Result<Run> {
        let entry = self.unfinished(id).await?;
        let running = lock(&entry.live).assignment.clone();
        let pipeline = self.get::<Pipeline>(&entry.pipeline).await?;
        if !running.is_stream() || pipeline.traits.mode != Mode::Streaming {
            return Err(ApiError::conflict(
                "only a streaming run can be reloaded, and only with a streaming pipeline",
            )
            .help("cancel it, and start another"));
        }
        let ReloadRequest { accept_changes, hidden_values } = choices;
        let flags = RunRequest { accept_changes, hidden_values, ..RunRequest::default() }.flags();
        let task = Task::Rehearse { running_text: running.text, flags };
        let trial = self.worker_request(task, &pipeline.name, &pipeline.text).await?;
        self.run_briefly(&trial).await?;
        let components = pipeline.own_components(trial.confinement.components);
        self.change_run(&entry, "run.reload", |live| {
            let assignment = &mut live.assignment;
            (assignment.text, assignment.components) = (pipeline.text, components);
            (assignment.request.accept_changes, assignment.request.hidden_values) =
                (accept_changes, hidden_values);
            assignment.version = Some(pipeline.version);
            (live.retries, live.connected_at) = (RETRIES, None);
            live.trace.log(
                "info",
                format!("switching to version {} of the pipeline", pipeline.version),
                true,
            );
            live.interrupt();
            if live.run.state != State::Running {
                live.run.version = Some(pipeline.version);
            }
            Ok(())
        })
        .await
    }

    async fn unfinished(&self, id: &str) -> Result<Arc<Entry>> {
        match self.app.queue.get(&self.tenant, id) {
            Some(entry) => Ok(entry),
            None => self.run(id).await.and_then(|_| Err(ApiError::conflict("the run has ended"))),
        }
    }

    /// Stores the change, and enters it into the audit log as `action`.
    async fn change_run(
        &self,
        entry: &Entry,
        action: &str,
        change: impl FnOnce(&mut Live) -> Result<()>,
    ) -> Result<Run> {
        let run = {
            let live = &mut *lock(&entry.live);
            if live.run.ended_at.is_some() {
                return Ok(live.run.clone());
            }
            change(live)?;
            live.run.clone()
        };
        let saved = execution::save(&self.app, entry).await;
        match run.ended_at {
            Some(_) => self.app.queue.remove(&run.id),
            None => self.app.queue.changed.notify_one(),
        }
        saved?;
        self.commit(action, &format!("{} {}", run.pipeline, run.id), Vec::new()).await?;
        Ok(run)
    }
}
