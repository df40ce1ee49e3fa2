//! How runs come into the queue, and leave the history.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use jiff::Timestamp;
use millrace_model::RunOverrides;
use tokio::task::JoinSet;

use crate::access::Caller;
use crate::app::{App, lock};
use crate::error::{ApiError, Result};
use crate::execution::{self, RETRIES};
use crate::queue::Live;
use crate::records::Pipeline;
use crate::run::{Assignment, Refresh, Run, RunRequest, State, Trace};
use crate::secrets::new_id;
use crate::store::Change;
use crate::tenant::Tenant;

const MOST_WAITING: usize = 200;

impl Caller {
    /// A run that is not stored yet.
    pub(crate) async fn prepare(
        &self,
        pipeline: &Pipeline,
        request: RunRequest,
        run_overrides: RunOverrides,
    ) -> Result<Live> {
        if self.app.queue.of(&self.tenant).len()
            >= self.tenant.quotas().runs as usize + MOST_WAITING
        {
            let message = format!("the tenant has {MOST_WAITING} runs waiting");
            return Err(
                ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).help("wait, or cancel some")
            );
        }
        let (id, now, components) =
            (new_id()?, Timestamp::now(), pipeline.own_components(self.component_hashes().await?));
        let run = Run {
            id: id.clone(),
            pipeline: pipeline.name.clone(),
            action: request.action,
            state: State::Queued,
            started_by: self.actor.clone(),
            created_at: now,
            started_at: None,
            ended_at: None,
            attempts: 0,
            rows_read: 0,
            rows_written: 0,
            error: None,
            version: Some(pipeline.version),
            is_stopping: false,
            waiting: None,
            summary: None,
            flags: request.flags(),
        };
        let trace = Trace { id: id.clone(), ..Trace::default() };
        let assignment = Assignment {
            id,
            request,
            text: pipeline.text.clone(),
            components,
            run_overrides,
            mode: pipeline.traits.mode,
            is_canceled: false,
            is_paused: false,
            version: Some(pipeline.version),
        };
        Ok(Live::new(run, assignment, trace, 0))
    }

    /// Stores a run together with `changes`, and queues it.
    pub(crate) async fn submit(&self, live: Live, mut changes: Vec<Change>) -> Result<Run> {
        let run = live.run.clone();
        changes.extend([self.put(&run)?, self.put(&live.assignment)?, self.put(&live.trace)?]);
        self.commit("run.start", &format!("{} {}", run.pipeline, run.id), changes).await?;
        self.app.queue.add(self.tenant.clone(), live);
        Ok(run)
    }

    pub(crate) async fn run(&self, id: &str) -> Result<Run> {
        match self.app.queue.get(&self.tenant, id) {
            Some(entry) => Ok(lock(&entry.live).run.clone()),
            None => self.get(id).await,
        }
    }

    /// Reads a run's log or course.
    pub(crate) async fn trace<T>(&self, id: &str, read: impl FnOnce(&Trace) -> T) -> Result<T> {
        match self.app.queue.get(&self.tenant, id) {
            Some(entry) => Ok(read(&lock(&entry.live).trace)),
            None => Ok(read(&self.find(id).await?.ok_or_else(|| ApiError::missing("run", id))?)),
        }
    }
}

/// Queues the runs that had not ended when the server last did.
pub(crate) async fn recover(app: &Arc<App>, tenant: &Arc<Tenant>) -> anyhow::Result<()> {
    for assignment in app.store.all::<Assignment>(&tenant.name).await? {
        let (run, trace) = (
            app.store.get::<Run>(&tenant.name, &assignment.id),
            app.store.get::<Trace>(&tenant.name, &assignment.id),
        );
        let (Some(mut run), Some(mut trace)) = (run.await?, trace.await?) else {
            anyhow::bail!("the store has lost part of the run {}", assignment.id);
        };
        if run.attempts > 0 && !assignment.is_paused {
            trace.log("warning", "the server has started again, and the run goes on".into(), true);
        }
        run.state = if assignment.is_paused && !assignment.is_canceled {
            State::Paused
        } else {
            State::Queued
        };
        (run.is_stopping, run.waiting) = (false, None);
        trace.course.activity.come_to_rest();
        app.queue.add(tenant.clone(), Live::new(run, assignment, trace, RETRIES));
    }
    let pipelines = HashSet::<_>::from_iter(
        app.store.all::<Pipeline>(&tenant.name).await?.into_iter().map(|pipeline| pipeline.name),
    );
    for run in app
        .store
        .all::<Run>(&tenant.name)
        .await?
        .iter()
        .filter(|run| pipelines.contains(&run.pipeline))
    {
        tenant.note_end(run);
    }
    Ok(())
}

/// Starts runs as their turns come. Returns once the server is told to stop and they have.
pub(crate) async fn dispatch(app: &Arc<App>) {
    let mut running = JoinSet::new();
    while !app.stop.is_cancelled() {
        while running.len() < app.settings.most_runs
            && let Some(entry) = app.queue.take_next()
        {
            running.spawn(execution::execute(app.clone(), entry));
        }
        tokio::select! {
            () = app.queue.changed.notified() => {}
            Some(_) = running.join_next() => {}
            () = tokio::time::sleep(Duration::from_millis(250)) => {}
        }
    }
    while running.join_next().await.is_some() {}
}

/// Forgets old runs, once an hour. Never returns.
pub(crate) async fn prune(app: &App) {
    loop {
        for tenant in app.all_tenants() {
            if let Err(error) = prune_tenant(app, &tenant).await {
                tracing::error!("cannot remove old runs: {error:#}");
            }
        }
        tokio::time::sleep(Duration::from_secs(3600)).await;
    }
}

/// A pipeline's last run stays if it has failed, so that the failure is not forgotten.
async fn prune_tenant(app: &App, tenant: &Tenant) -> anyhow::Result<()> {
    let kept = HashSet::<_>::from_iter(
        lock(&tenant.last_runs)
            .values()
            .filter(|run| run.state == State::Failed)
            .map(|run| run.id.clone()),
    );
    let tenant = tenant.name.as_str();
    let limit = Timestamp::now().checked_sub(app.settings.history)?;
    let before = format!("{:013x}", limit.as_microsecond());
    let runs = app.store.page::<Run>(tenant, Some(&before), u32::MAX).await?;
    let old = runs
        .iter()
        .filter(|run| run.ended_at.is_some_and(|end| end < limit) && !kept.contains(&run.id));
    let old = HashSet::<_>::from_iter(old.map(|run| &run.id));
    if old.is_empty() {
        return Ok(());
    }
    let refreshes = app.store.all::<Refresh>(tenant).await?;
    let refreshes = refreshes.iter().filter(|refresh| old.contains(&refresh.run));
    let mut changes = Vec::from_iter(
        refreshes.map(|refresh| Change::remove::<Refresh>(tenant, &refresh.request)),
    );
    changes.extend(
        old.iter().flat_map(|id| {
            [Change::remove::<Run>(tenant, id), Change::remove::<Trace>(tenant, id)]
        }),
    );
    app.store.write(changes).await
}
