//! A tenant's components.

use std::collections::BTreeMap;
use std::path::PathBuf;

use axum::Json;
use axum::body::Body;
use axum::extract::Path;
use axum::http::StatusCode;
use jiff::Timestamp;
use millrace_model::Diagnostic;
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::input::Upload;
use super::{Input, Routes};
use crate::Task;
use crate::access::{Caller, Reader, Writer};
use crate::app::lock;
use crate::error::{ApiError, Result};
use crate::records::{Component, ComponentVersion, Pipeline, check_name};

const SCRIPT_ADVICE: &str = "a script must be one file in UTF-8; to import packages, \
    build a project with `millrace guest build`, and upload that";

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(list_components)).routes(routes!(test_component)).routes(routes!(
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

/// Validate a component, or a script whose name ends in `.py`, `.js` or `.ts`, and keep it as the latest version of its name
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
    let (mut upload, mut sha256, mut size) = Upload::receive(&caller, body).await?;
    let linked = link_script(&caller, name, &upload).await?;
    let is_script = linked.is_some();
    if let Some(component) = linked {
        (upload, sha256, size) = Upload::store(&caller, Body::from(component), u32::MAX).await?;
    }
    let worker_request =
        caller.worker_request(Task::Inspect(upload.path().into()), name, "").await?;
    let Inspection { world, config_schema } = match caller.ask(&worker_request).await {
        Err(error) if is_script && error.problem.help.is_none() => {
            return Err(error.help(SCRIPT_ADVICE));
        }
        answer => answer?,
    };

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

/// The component that runs an uploaded script. `None` if `name` is no script's.
async fn link_script(caller: &Caller, name: &str, script: &Upload) -> Result<Option<Vec<u8>>> {
    let (build, file_name) = (caller.app.settings.interpreter, PathBuf::from(name));
    let Some(built) = tokio::task::spawn_blocking(move || build(&file_name))
        .await
        .map_err(anyhow::Error::from)?
    else {
        return Ok(None);
    };
    let interpreter = built.map_err(|error| {
        let advice = error.downcast_ref::<Diagnostic>().and_then(|known| known.help.clone());
        ApiError::invalid(format!("the server cannot run scripts in this language: {error}")).help(
            format!(
                "upload what `millrace guest build` makes, or have the server's admin {}",
                advice.as_deref().unwrap_or("read its log")
            ),
        )
    })?;
    let folder = tempfile::tempdir_in(caller.tenant.scratch())?;
    let (copy, component) = (folder.path().join(name), folder.path().join("component.wasm"));
    tokio::fs::hard_link(script.path(), &copy).await?;
    tokio::fs::write(&component, interpreter).await?;
    caller.run_task::<Value>(Task::Link { script: copy, component: component.clone() }).await?;
    Ok(Some(tokio::fs::read(component).await?))
}

/// The options of `millrace guest test`.
#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
struct SampleRequest {
    /// As in its reference; the latest by default.
    version: Option<String>,
    /// CSV with a header, or JSON Lines.
    sample: String,
    #[schema(value_type = Object)]
    config: Option<Value>,
    /// Columns with their types in MySQL's words.
    types: BTreeMap<String, String>,
    key: Vec<String>,
    /// The names that the component asks for, with uploaded files.
    files: BTreeMap<String, String>,
}

/// What `millrace guest test` prints for a sample
#[utoipa::path(post, path = "/v1/tenants/{tenant}/components/{name}/test", request_body = SampleRequest, responses((status = 200, body = Object)))]
async fn test_component(
    caller: Writer,
    Path((_, name)): Path<(String, String)>,
    Input(request): Input<SampleRequest>,
) -> Result<Json<Value>> {
    let versions = caller.get::<Component>(&name).await?.versions;
    let wanted = request.version.unwrap_or_default();
    let version = versions
        .iter()
        .rfind(|version| version.sha256.starts_with(&wanted))
        .ok_or_else(|| ApiError::missing("version", &wanted))?;
    tokio::fs::create_dir_all(caller.tenant.scratch()).await?;
    let folder = tempfile::tempdir_in(caller.tenant.scratch())?;
    let is_json = request.sample.trim_start().starts_with('{');
    let sample = folder.path().join(if is_json { "sample.jsonl" } else { "sample.csv" });
    tokio::fs::write(&sample, request.sample).await?;
    let mut arguments = vec![
        caller.tenant.components().join(&version.sha256).display().to_string(),
        format!("--sample={}", sample.display()),
    ];
    arguments.extend(request.config.map(|config| format!("--config={config}")));
    arguments.extend(
        request.types.iter().map(|(column, data_type)| format!("--type={column}={data_type}")),
    );
    arguments.extend(request.key.iter().map(|column| format!("--key={column}")));
    for (asked, file) in &request.files {
        let file = file.trim_start_matches("uploads/");
        check_name("file", file)?;
        if asked.contains('=') {
            return Err(ApiError::invalid("the name that a component asks for cannot hold `=`"));
        }
        arguments.push(format!("--file={asked}=uploads/{file}"));
    }
    // The worker knows the component only by its hash, and the sample by its scratch path.
    let scratch = format!("../tmp/{}/", folder.path().file_name().unwrap_or_default().display());
    let in_users_words = |text: &str| text.replace(&version.sha256, &name).replace(&scratch, "");
    match caller.run_task::<Value>(Task::TryComponent(arguments)).await {
        Ok(report) => Ok(Json(
            serde_json::from_str(&in_users_words(&report.to_string()))
                .map_err(anyhow::Error::from)?,
        )),
        Err(mut error) => {
            error.problem.message = in_users_words(&error.problem.message);
            Err(error)
        }
    }
}

/// Remove all versions of a component that nothing uses
#[utoipa::path(delete, path = "/v1/tenants/{tenant}/components/{name}", responses((status = 204)))]
async fn delete_component(
    caller: Writer,
    Path((_, name)): Path<(String, String)>,
) -> Result<StatusCode> {
    let (_editing, component) =
        (caller.tenant.edit().await?, caller.get::<Component>(&name).await?);
    let uses = |pipeline: &Pipeline| pipeline.uses_component(&name);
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
