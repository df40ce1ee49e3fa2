//! A tenant's runs.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind};

use axum::Json;
use axum::extract::{Path, Query};
use millrace_model::RunOverrides;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::input::Page;
use super::{Input, Routes};
use crate::access::{Reader, Writer};
use crate::app::lock;
use crate::error::{ApiError, Result};
use crate::records::{Mode, Pipeline};
use crate::run::{Action, Course, LogLine, Run, RunRequest};

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_runs, start_run))
        .routes(routes!(get_run))
        .routes(routes!(cancel_run))
        .routes(routes!(read_log))
        .routes(routes!(read_rejected_rows))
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
struct After {
    /// How many the reader has had already.
    after: Option<u64>,
}

/// The runs, the latest first. The first page ends with older ones that have not ended
#[utoipa::path(get, path = "/v1/tenants/{tenant}/runs", params(Page), responses((status = 200, body = Vec<Run>)))]
async fn list_runs(caller: Reader, Query(page): Query<Page>) -> Result<Json<Vec<Run>>> {
    let live = Vec::from_iter(
        caller.app.queue.of(&caller.tenant).iter().rev().map(|entry| lock(&entry.live).run.clone()),
    );
    let mut runs: Vec<Run> =
        caller.app.store.page(&caller.tenant.name, page.before.as_deref(), page.limit()).await?;
    for run in live {
        match runs.iter_mut().find(|known| known.id == run.id) {
            Some(stored) => *stored = run,
            None => runs.extend(page.before.is_none().then_some(run)),
        }
    }
    Ok(Json(caller.view(runs)))
}

/// Queue a run of a saved pipeline
#[utoipa::path(post, path = "/v1/tenants/{tenant}/runs", request_body = RunRequest, responses((status = 200, body = Run)))]
async fn start_run(caller: Writer, Input(request): Input<RunRequest>) -> Result<Json<Run>> {
    request.check()?;
    let (_editing, pipeline) =
        (caller.tenant.edit().await?, caller.get::<Pipeline>(&request.pipeline).await?);
    let is_endless = |assignment: &crate::run::Assignment| {
        assignment.mode == Mode::Streaming
            && assignment.request.action == Action::Run
            && !assignment.is_canceled
    };
    let runs = caller.app.queue.of(&caller.tenant);
    let is_streaming = runs
        .iter()
        .any(|run| run.pipeline == pipeline.name && is_endless(&lock(&run.live).assignment));
    if is_streaming && !request.action.goes_to_running_job() {
        return Err(ApiError::conflict(format!("`{}` is streaming already", pipeline.name))
            .help("cancel that run first"));
    }
    let live = caller.prepare(&pipeline, request, RunOverrides::default()).await?;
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

/// Up to 100 of the rows that a run has rejected and no retry has settled, as the source had them
#[utoipa::path(get, path = "/v1/tenants/{tenant}/runs/{id}/rejected", params(After), responses((status = 200, body = Vec<Object>)))]
async fn read_rejected_rows(
    caller: Writer,
    Path((_, id)): Path<(String, String)>,
    Query(After { after }): Query<After>,
) -> Result<Json<Vec<Value>>> {
    const MOST_BYTES: usize = 8 << 20;
    let path = caller.tenant.dead_letters(&caller.run(&id).await?.pipeline);
    let read = move || -> std::io::Result<_> {
        let file = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            file => BufReader::new(file?),
        };
        let (mut letters, mut passed, mut bytes) = (Vec::new(), 0, 0);
        for line in file.split(b'\n') {
            let line = line?;
            let parsed = String::from_utf8_lossy(&line)
                .contains(&id)
                .then(|| serde_json::from_slice::<Value>(&line).ok());
            let Some(letter) = parsed.flatten().filter(|letter| letter["run"] == id) else {
                continue;
            };
            passed += 1;
            if Some(passed) > after {
                letters.push(letter);
                bytes += line.len();
            }
            if letters.len() == 100 || bytes > MOST_BYTES {
                break;
            }
        }
        Ok(letters)
    };
    // The file may be long, so reading it takes one of the tenant's turns.
    let _turn = caller.tenant.errands.acquire().await;
    Ok(Json(tokio::task::spawn_blocking(read).await.map_err(anyhow::Error::from)??))
}
