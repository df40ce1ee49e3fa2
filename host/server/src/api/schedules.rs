//! A tenant's schedules, one to a pipeline.

use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use jiff::Timestamp;
use utoipa_axum::routes;

use super::{Input, Routes};
use crate::access::{Reader, Writer};
use crate::app::lock;
use crate::error::{ApiError, Result};
use crate::records::{Mode, Pipeline};
use crate::schedule::{Schedule, Timing};

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_schedules))
        .routes(routes!(save_schedule, delete_schedule))
        .routes(routes!(pause_schedule))
        .routes(routes!(resume_schedule))
}

/// The schedules
#[utoipa::path(get, path = "/v1/tenants/{tenant}/schedules", responses((status = 200, body = Vec<Schedule>)))]
async fn list_schedules(caller: Reader) -> Json<Vec<Schedule>> {
    Json(lock(&caller.tenant.schedules).values().cloned().collect())
}

/// Set the schedule of the pipeline of this name
#[utoipa::path(put, path = "/v1/tenants/{tenant}/schedules/{name}", request_body = Timing, responses((status = 200, body = Schedule)))]
async fn save_schedule(
    caller: Writer,
    Path((_, name)): Path<(String, String)>,
    Input(timing): Input<Timing>,
) -> Result<Json<Schedule>> {
    let _editing = caller.tenant.edit().await?;
    if caller.get::<Pipeline>(&name).await?.traits.mode == Mode::Streaming {
        return Err(ApiError::conflict(format!("`{name}` streams, so it takes no schedule"))
            .help("set `execution.runtime-mode: BATCH`"));
    }
    let is_paused = lock(&caller.tenant.schedules).get(&name).is_some_and(|known| known.is_paused);
    let next_at = Some(timing.first(Timestamp::now())?).filter(|_| !is_paused);
    let schedule =
        Schedule { pipeline: name.clone(), timing, next_at, failures: 0, run: None, is_paused };
    caller.commit("schedule.save", &name, vec![caller.put(&schedule)?]).await?;
    lock(&caller.tenant.schedules).insert(name, schedule.clone());
    Ok(Json(schedule))
}

/// Have a schedule start no runs. One that it has started goes on
#[utoipa::path(post, path = "/v1/tenants/{tenant}/schedules/{name}/pause", responses((status = 200, body = Schedule)))]
async fn pause_schedule(
    caller: Writer,
    Path((_, name)): Path<(String, String)>,
) -> Result<Json<Schedule>> {
    set_paused(&caller, &name, true).await.map(Json)
}

/// Have a paused schedule go on. It does not make up for the times that it has missed
#[utoipa::path(post, path = "/v1/tenants/{tenant}/schedules/{name}/resume", responses((status = 200, body = Schedule)))]
async fn resume_schedule(
    caller: Writer,
    Path((_, name)): Path<(String, String)>,
) -> Result<Json<Schedule>> {
    set_paused(&caller, &name, false).await.map(Json)
}

async fn set_paused(caller: &Writer, name: &str, is_paused: bool) -> Result<Schedule> {
    let (_editing, mut schedule) =
        (caller.tenant.edit().await?, caller.get::<Schedule>(name).await?);
    if schedule.is_paused != is_paused {
        let next_at = (!is_paused).then(|| schedule.timing.first(Timestamp::now())).transpose()?;
        (schedule.is_paused, schedule.next_at) = (is_paused, next_at);
        let action = if is_paused { "schedule.pause" } else { "schedule.resume" };
        caller.commit(action, name, vec![caller.put(&schedule)?]).await?;
        lock(&caller.tenant.schedules).insert(name.into(), schedule.clone());
    }
    Ok(schedule)
}

/// Remove a schedule. A run that it has started goes on
#[utoipa::path(delete, path = "/v1/tenants/{tenant}/schedules/{name}", responses((status = 204)))]
async fn delete_schedule(
    caller: Writer,
    Path((_, name)): Path<(String, String)>,
) -> Result<StatusCode> {
    let _editing = caller.tenant.edit().await?;
    caller.get::<Schedule>(&name).await?;
    caller.commit("schedule.delete", &name, vec![caller.remove::<Schedule>(&name)]).await?;
    lock(&caller.tenant.schedules).remove(&name);
    Ok(StatusCode::NO_CONTENT)
}
