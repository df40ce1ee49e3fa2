//! A tenant's components.

use axum::Json;
use axum::body::Body;
use axum::extract::Path;
use axum::http::StatusCode;
use jiff::Timestamp;
use millrace_model::Confinement;
use serde::Deserialize;
use serde_json::Value;
use utoipa_axum::routes;

use super::Routes;
use super::input::Upload;
use crate::Task;
use crate::access::{Reader, Writer};
use crate::app::lock;
use crate::error::{ApiError, Result};
use crate::records::{Component, ComponentVersion, Pipeline, check_name};

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(list_components)).routes(routes!(
        get_component,
        upload_component,
        delete_component
    ))
}

#[derive(Deserialize)]
struct Inspection {
    world: String,
    config_schema: Value,
}

/// The components with their versions
#[utoipa::path(get, path = "/v1/tenants/{tenant}/components", responses((status = 200, body = Vec<Component>)))]
async fn list_components(caller: Reader) -> Result<Json<Vec<Component>>> {
    caller.all().await.map(Json)
}

/// One component with its versions
#[utoipa::path(get, path = "/v1/tenants/{tenant}/components/{name}", responses((status = 200, body = Component)))]
async fn get_component(
    caller: Reader,
    Path((_, name)): Path<(String, String)>,
) -> Result<Json<Component>> {
    caller.get(&name).await.map(Json)
}

/// Validate a component, and keep it as the latest version of its name
#[utoipa::path(put, path = "/v1/tenants/{tenant}/components/{name}",
    request_body(content = inline(Upload), content_type = "application/octet-stream"),
    responses((status = 200, body = ComponentVersion)))]
async fn upload_component(
    caller: Writer,
    Path((_, name)): Path<(String, String)>,
    body: Body,
) -> Result<Json<ComponentVersion>> {
    let name = name.trim_end_matches(".wasm");
    check_name("component", name)?;
    let (upload, sha256, size) = Upload::receive(&caller.tenant, body).await?;
    let worker_request =
        caller.worker_request(Task::Inspect(upload.path().into()), name, "").await?;
    let Inspection { world, config_schema } = caller.ask(&worker_request).await?;

    let _editing = caller.tenant.edit().await?;
    upload.keep(&caller.tenant.components(), &sha256).await?;
    let reference = format!("{name}@{sha256:.12}");
    let version = ComponentVersion {
        reference,
        sha256,
        size,
        world,
        config_schema,
        uploaded_at: Timestamp::now(),
    };
    let mut component =
        caller.find(name).await?.unwrap_or(Component { name: name.into(), versions: Vec::new() });
    component.versions.retain(|known| known.sha256 != version.sha256);
    component.versions.push(version.clone());
    caller.commit("component.upload", &version.reference, vec![caller.put(&component)?]).await?;
    Ok(Json(version))
}

/// Remove all versions of a component that nothing uses
#[utoipa::path(delete, path = "/v1/tenants/{tenant}/components/{name}", responses((status = 204)))]
async fn delete_component(
    caller: Writer,
    Path((_, name)): Path<(String, String)>,
) -> Result<StatusCode> {
    let (_editing, component) =
        (caller.tenant.edit().await?, caller.get::<Component>(&name).await?);
    let uses = |pipeline: &Pipeline| {
        pipeline
            .traits
            .components
            .iter()
            .any(|reference| Confinement::reference(reference).0 == name)
    };
    let saved =
        caller.all::<Pipeline>().await?.into_iter().find(uses).map(|pipeline| pipeline.name);
    let running = caller
        .app
        .queue
        .of(&caller.tenant)
        .into_iter()
        .find(|run| lock(&run.live).assignment.components.contains_key(&name));
    if let Some(pipeline) = saved.or(running.map(|run| run.pipeline.clone())) {
        return Err(ApiError::conflict(format!("the pipeline `{pipeline}` uses `{name}`"))
            .help("change or remove that first"));
    }
    caller.commit("component.delete", &name, vec![caller.remove::<Component>(&name)]).await?;
    let kept = Vec::from_iter(caller.component_hashes().await?.into_values().flatten());
    for version in component.versions.iter().filter(|version| !kept.contains(&version.sha256)) {
        tokio::fs::remove_file(caller.tenant.components().join(&version.sha256)).await?;
    }
    Ok(StatusCode::NO_CONTENT)
}
