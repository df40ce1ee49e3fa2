//! A tenant's pipelines.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::tenants::remove_folder;
use super::{Input, Routes};
use crate::Task;
use crate::access::{Caller, Reader, Token, Writer};
use crate::app::{App, lock};
use crate::error::{ApiError, Result};
use crate::records::{EarlierVersion, Mode, Pipeline, Traits, check_name};
use crate::schedule::Schedule;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_pipelines))
        .routes(routes!(get_pipeline, save_pipeline, delete_pipeline))
        .routes(routes!(list_versions))
        .routes(routes!(get_pipeline_schema))
        .routes(routes!(check_pipeline))
        .routes(routes!(plan_pipeline))
        .routes(routes!(preview_pipeline))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct PipelineText {
    /// The pipeline file.
    text: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SaveRequest {
    /// The pipeline file.
    text: String,
    /// The version that was edited, or 0 for a new pipeline. The save is refused if there is another.
    base_version: Option<u32>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct VersionPage {
    /// Only versions below this one.
    before: Option<u32>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
struct PlanRequest {
    /// A draft, in place of the saved text.
    text: Option<String>,
    /// Answer with text for a terminal.
    as_text: bool,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
struct PreviewRequest {
    /// A draft, in place of the saved text.
    text: Option<String>,
    /// Answer with text for a terminal.
    as_text: bool,
    /// Of each table; 10 by default.
    #[schema(value_type = Option<u16>, minimum = 1, maximum = 65535)]
    rows: Option<std::num::NonZeroU16>,
}

async fn check(caller: &Caller, name: &str, text: &str) -> Result<Traits> {
    check_name("pipeline", name)?;
    caller.ask(&caller.worker_request(Task::Check, name, text).await?).await
}

/// What a command prints for a draft, or for the saved text.
async fn report(
    caller: &Caller,
    name: &str,
    draft: Option<String>,
    arguments: Vec<String>,
    is_text: bool,
) -> Result<Response> {
    check_name("pipeline", name)?;
    let text = match draft {
        Some(text) => text,
        None => caller.get::<Pipeline>(name).await?.text,
    };
    let output = caller
        .run_briefly(
            &caller.worker_request(Task::Command { arguments, is_text }, name, &text).await?,
        )
        .await?;
    let kind = if is_text { "text/plain; charset=utf-8" } else { "application/json" };
    Ok(([(header::CONTENT_TYPE, kind)], output).into_response())
}

/// The pipelines
#[utoipa::path(get, path = "/v1/tenants/{tenant}/pipelines", responses((status = 200, body = Vec<Pipeline>)))]
async fn list_pipelines(caller: Reader) -> Result<Json<Vec<Pipeline>>> {
    Ok(Json(caller.view(caller.all().await?)))
}

/// One pipeline
#[utoipa::path(get, path = "/v1/tenants/{tenant}/pipelines/{name}", responses((status = 200, body = Pipeline)))]
async fn get_pipeline(
    caller: Reader,
    Path((_, name)): Path<(String, String)>,
) -> Result<Json<Pipeline>> {
    Ok(Json(caller.view(caller.get(&name).await?)))
}

/// Check a pipeline and save it. Runs that have been asked for keep their text
#[utoipa::path(put, path = "/v1/tenants/{tenant}/pipelines/{name}", request_body = SaveRequest, responses((status = 200, body = Pipeline)))]
async fn save_pipeline(
    caller: Writer,
    Path((_, name)): Path<(String, String)>,
    Input(SaveRequest { text, base_version }): Input<SaveRequest>,
) -> Result<Json<Pipeline>> {
    let (traits, _editing) = (check(&caller, &name, &text).await?, caller.tenant.edit().await?);
    if traits.mode == Mode::Streaming && lock(&caller.tenant.schedules).contains_key(&name) {
        return Err(ApiError::conflict(format!("`{name}` has a schedule, so it cannot stream"))
            .help("remove the schedule first"));
    }
    let earlier = caller.find::<Pipeline>(&name).await?;
    check_base(&name, earlier.as_ref(), base_version)?;
    if let Some(same) = earlier.as_ref().filter(|earlier| earlier.text == text) {
        return Ok(Json(same.clone()));
    }
    let version = earlier.as_ref().map_or(1, |earlier| earlier.version + 1);
    let pipeline = Pipeline {
        name,
        text,
        traits,
        targets: None,
        saved_at: Timestamp::now(),
        saved_by: Some(caller.actor.clone()),
        version,
    };
    let mut changes = vec![caller.put(&pipeline)?];
    changes.extend(earlier.map(|earlier| caller.put(&EarlierVersion::of(earlier))).transpose()?);
    caller.commit("pipeline.save", &pipeline.name, changes).await?;
    Ok(Json(pipeline))
}

fn check_base(name: &str, saved: Option<&Pipeline>, base_version: Option<u32>) -> Result<()> {
    match (saved, base_version) {
        (Some(_), Some(0)) => {
            Err(ApiError::conflict(format!("there is a pipeline `{name}` already"))
                .help("choose another name"))
        }
        (Some(Pipeline { version, saved_by, .. }), Some(base)) if *version != base => {
            let author = saved_by.as_deref().unwrap_or("somebody");
            Err(ApiError::conflict(format!(
                "{author} has saved version {version} since you opened version {base}"
            ))
            .help("compare the two, and take over what you want to keep"))
        }
        (None, Some(1..)) => {
            Err(ApiError::conflict(format!("`{name}` has been deleted since you opened it")))
        }
        _ => Ok(()),
    }
}

/// Up to 20 versions of a pipeline, the latest first
#[utoipa::path(get, path = "/v1/tenants/{tenant}/pipelines/{name}/versions", params(VersionPage), responses((status = 200, body = Vec<Pipeline>)))]
async fn list_versions(
    caller: Reader,
    Path((_, name)): Path<(String, String)>,
    Query(VersionPage { before }): Query<VersionPage>,
) -> Result<Json<Vec<Pipeline>>> {
    const PAGE: u32 = 20;
    let (latest, before) = (caller.get::<Pipeline>(&name).await?, before.unwrap_or(u32::MAX));
    let earlier = caller
        .app
        .store
        .page::<EarlierVersion>(
            &caller.tenant.name,
            Some(&EarlierVersion::key(&name, before)),
            PAGE,
        )
        .await?;
    let versions = [latest].into_iter().chain(earlier.into_iter().map(|earlier| earlier.pipeline));
    let own = versions.filter(|pipeline| pipeline.name == name && pipeline.version < before);
    Ok(Json(caller.view(own.take(PAGE as usize).collect())))
}

/// The JSON Schema of a pipeline's text
#[utoipa::path(get, path = "/v1/pipeline-schema", responses((status = 200, body = Object)))]
async fn get_pipeline_schema(_: Token, State(app): State<Arc<App>>) -> Json<serde_json::Value> {
    Json(app.settings.pipeline_schema.clone())
}

/// Remove a pipeline with its versions, its schedule and its rejected rows. Its targets stay
#[utoipa::path(delete, path = "/v1/tenants/{tenant}/pipelines/{name}", responses((status = 204)))]
async fn delete_pipeline(
    caller: Writer,
    Path((_, name)): Path<(String, String)>,
) -> Result<StatusCode> {
    let _editing = caller.tenant.edit().await?;
    let latest = caller.get::<Pipeline>(&name).await?.version;
    if caller.app.queue.has_run_of(&caller.tenant, &name) {
        return Err(ApiError::conflict(format!("`{name}` has a run that has not ended"))
            .help("cancel it first"));
    }
    let mut changes = vec![caller.remove::<Pipeline>(&name), caller.remove::<Schedule>(&name)];
    changes.extend(
        (1..latest)
            .map(|version| caller.remove::<EarlierVersion>(&EarlierVersion::key(&name, version))),
    );
    caller.commit("pipeline.delete", &name, changes).await?;
    lock(&caller.tenant.last_runs).remove(&name);
    lock(&caller.tenant.schedules).remove(&name);
    remove_folder(&caller.tenant.state(&name)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Check a text as saving does, without connecting to anything
#[utoipa::path(post, path = "/v1/tenants/{tenant}/pipelines/{name}/check", request_body = PipelineText, responses((status = 200, body = Traits)))]
async fn check_pipeline(
    caller: Writer,
    Path((_, name)): Path<(String, String)>,
    Input(PipelineText { text }): Input<PipelineText>,
) -> Result<Json<Traits>> {
    check(&caller, &name, &text).await.map(Json)
}

/// What `millrace plan` prints
#[utoipa::path(post, path = "/v1/tenants/{tenant}/pipelines/{name}/plan", request_body = PlanRequest,
    responses((status = 200, content((Object = "application/json"), (String = "text/plain")))))]
async fn plan_pipeline(
    caller: Writer,
    Path((_, name)): Path<(String, String)>,
    Input(request): Input<PlanRequest>,
) -> Result<Response> {
    report(&caller, &name, request.text, vec!["plan".into()], request.as_text).await
}

/// What `millrace preview` prints
#[utoipa::path(post, path = "/v1/tenants/{tenant}/pipelines/{name}/preview", request_body = PreviewRequest,
    responses((status = 200, content((Object = "application/json"), (String = "text/plain")))))]
async fn preview_pipeline(
    caller: Writer,
    Path((_, name)): Path<(String, String)>,
    Input(request): Input<PreviewRequest>,
) -> Result<Response> {
    let arguments =
        ["preview".into()].into_iter().chain(request.rows.map(|rows| format!("--rows={rows}")));
    report(&caller, &name, request.text, arguments.collect(), request.as_text).await
}
