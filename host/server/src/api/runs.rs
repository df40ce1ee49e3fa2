//! A tenant's runs.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::{Path, Query};
use millrace_model::RunOverrides;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::input::Page;
use super::{Input, Routes};
use crate::access::{Reader, Writer};
use crate::app::lock;
use crate::error::{ApiError, Result};
use crate::records::Pipeline;
use crate::run::{Action, Assignment, Course, LogLine, Run, RunRequest, State};
use crate::run_control::ReloadRequest;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_runs, start_run))
        .routes(routes!(get_run))
        .routes(routes!(cancel_run))
        .routes(routes!(read_log))
        .routes(routes!(pause_run))
        .routes(routes!(resume_run))
        .routes(routes!(reload_run))
}

#[derive(Serialize, ToSchema)]
struct RunStatus {
    #[serde(flatten)]
    run: Run,
    #[serde(flatten)]
    course: Course,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct After {
    /// How many the reader has had already.
    pub(super) after: Option<u64>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct RunFilter {
    pipeline: Option<String>,
    #[param(inline)]
    state: Option<State>,
    #[param(inline)]
    action: Option<Action>,
}

impl RunFilter {
    fn admits(&self, run: &Run) -> bool {
        self.pipeline.as_ref().is_none_or(|name| *name == run.pipeline)
            && self.state.is_none_or(|state| state == run.state)
            && self.action.is_none_or(|action| action == run.action)
    }
}

/// The runs, the latest first. The first page ends with older ones that have not ended
#[utoipa::path(get, path = "/v1/tenants/{tenant}/runs", params(Page, RunFilter), responses((status = 200, body = Vec<Run>)))]
async fn list_runs(
    caller: Reader,
    Query(page): Query<Page>,
    Query(filter): Query<RunFilter>,
) -> Result<Json<Vec<Run>>> {
    const SEARCHED_AT_ONCE: u32 = 1000;
    let entries = caller.app.queue.of(&caller.tenant);
    let mut live = BTreeMap::from_iter(
        entries.iter().map(|entry| lock(&entry.live).run.clone()).map(|run| (run.id.clone(), run)),
    );
    let (mut runs, mut before, mut count) = (Vec::new(), page.before.clone(), page.limit());
    while runs.len() < page.limit() as usize {
        let stored: Vec<Run> =
            caller.app.store.page(&caller.tenant.name, before.as_deref(), count).await?;
        let is_last = stored.is_empty() || stored.len() < count as usize;
        (before, count) = (stored.last().map(|run| run.id.clone()), SEARCHED_AT_ONCE);
        let current = stored.into_iter().map(|run| live.remove(&run.id).unwrap_or(run));
        runs.extend(
            current.filter(|run| filter.admits(run)).take(page.limit() as usize - runs.len()),
        );
        if is_last {
            break;
        }
    }
    runs.extend(live.into_values().rev().filter(|run| page.before.is_none() && filter.admits(run)));
    Ok(Json(caller.view(runs)))
}

/// Queue a run of a saved pipeline
#[utoipa::path(post, path = "/v1/tenants/{tenant}/runs", request_body = RunRequest, responses((status = 200, body = Run)))]
async fn start_run(caller: Writer, Input(request): Input<RunRequest>) -> Result<Json<Run>> {
    request.check()?;
    let (_editing, pipeline) =
        (caller.tenant.edit().await?, caller.get::<Pipeline>(&request.pipeline).await?);
    let stream = caller.app.queue.stream_of(&caller.tenant, &pipeline.name);
    let stream = stream.map(|entry| lock(&entry.live).assignment.clone());
    if let Some(stream) = &stream {
        let (state, situation, help) = match stream.is_paused {
            true => (State::Paused, "has a paused run", "resume or cancel that run first"),
            false => (State::Running, "is streaming already", "cancel that run first"),
        };
        if !request.action.goes_beside(state) {
            return Err(ApiError::conflict(format!("`{}` {situation}", pipeline.name)).help(help));
        }
    }
    let mut live = caller.prepare(&pipeline, request, RunOverrides::default()).await?;
    // The targets are those of the version that runs. A retry is for a newer one, and says so if that does not run.
    if let Some(Assignment { text, components, version, mode, .. }) =
        stream.filter(|_| live.run.action != Action::Retry)
    {
        live.assignment = Assignment { text, components, version, mode, ..live.assignment };
        live.run.version = version;
    }
    caller.submit(live, Vec::new()).await.map(Json)
}

/// A run's state, progress and result
#[utoipa::path(get, path = "/v1/tenants/{tenant}/runs/{id}", responses((status = 200, body = RunStatus)))]
async fn get_run(caller: Reader, Path((_, id)): Path<(String, String)>) -> Result<Json<RunStatus>> {
    let (run, course) =
        (caller.run(&id).await?, caller.trace(&id, |trace| trace.course.clone()).await?);
    Ok(Json(RunStatus { run: caller.view(run), course: caller.view(course) }))
}

/// Tell a run to commit and stop
#[utoipa::path(post, path = "/v1/tenants/{tenant}/runs/{id}/cancel", responses((status = 200, body = Run)))]
async fn cancel_run(caller: Writer, Path((_, id)): Path<(String, String)>) -> Result<Json<Run>> {
    caller.cancel(&id).await.map(Json)
}

/// Tell a run that reads the log to commit, and to wait until it is resumed
#[utoipa::path(post, path = "/v1/tenants/{tenant}/runs/{id}/pause", responses((status = 200, body = Run)))]
async fn pause_run(caller: Writer, Path((_, id)): Path<(String, String)>) -> Result<Json<Run>> {
    caller.pause(&id).await.map(Json)
}

/// Have a paused run go on from its last commit
#[utoipa::path(post, path = "/v1/tenants/{tenant}/runs/{id}/resume", responses((status = 200, body = Run)))]
async fn resume_run(caller: Writer, Path((_, id)): Path<(String, String)>) -> Result<Json<Run>> {
    caller.resume(&id).await.map(Json)
}

/// Switch a streaming run to the pipeline, components and connections as they are saved now
#[utoipa::path(post, path = "/v1/tenants/{tenant}/runs/{id}/reload", request_body = ReloadRequest, responses((status = 200, body = Run)))]
async fn reload_run(
    caller: Writer,
    Path((_, id)): Path<(String, String)>,
    Input(choices): Input<ReloadRequest>,
) -> Result<Json<Run>> {
    caller.reload(&id, choices).await.map(Json)
}

/// The last 1000 lines of a run's log
#[utoipa::path(get, path = "/v1/tenants/{tenant}/runs/{id}/logs", params(After), responses((status = 200, body = Vec<LogLine>)))]
async fn read_log(
    caller: Reader,
    Path((_, id)): Path<(String, String)>,
    Query(After { after }): Query<After>,
) -> Result<Json<Vec<LogLine>>> {
    let is_new = |line: &&LogLine| Some(line.number) > after;
    let lines =
        caller.trace(&id, |trace| trace.lines.iter().filter(is_new).cloned().collect()).await?;
    Ok(Json(caller.view(lines)))
}
