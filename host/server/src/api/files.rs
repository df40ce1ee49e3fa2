//! Files for components to read, which a pipeline names as `uploads/NAME`.

use std::io::ErrorKind;

use axum::Json;
use axum::body::Body;
use axum::extract::Path;
use axum::http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::Routes;
use super::input::Upload;
use crate::access::{Reader, Writer};
use crate::error::{ApiError, Result};
use crate::records::check_name;

const FOLDER: &str = "uploads";

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(list_files)).routes(routes!(upload_file, delete_file))
}

#[derive(Serialize, ToSchema)]
struct UploadedFile {
    name: String,
    /// As a pipeline names it.
    path: String,
    size: u64,
}

fn describe(name: String, size: u64) -> UploadedFile {
    UploadedFile { path: format!("{FOLDER}/{name}"), name, size }
}

/// The uploaded files
#[utoipa::path(get, path = "/v1/tenants/{tenant}/files", responses((status = 200, body = Vec<UploadedFile>)))]
async fn list_files(caller: Reader) -> Result<Json<Vec<UploadedFile>>> {
    let mut files = Vec::new();
    if let Ok(mut entries) = tokio::fs::read_dir(caller.tenant.files().join(FOLDER)).await {
        while let Some(entry) = entries.next_entry().await? {
            files.push(describe(
                entry.file_name().to_string_lossy().into(),
                entry.metadata().await?.len(),
            ));
        }
    }
    files.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(Json(files))
}

/// Upload a file, or replace it
#[utoipa::path(put, path = "/v1/tenants/{tenant}/files/{name}",
    request_body(content = inline(Upload), content_type = "application/octet-stream"),
    responses((status = 200, body = UploadedFile)))]
async fn upload_file(
    caller: Writer,
    Path((_, name)): Path<(String, String)>,
    body: Body,
) -> Result<Json<UploadedFile>> {
    check_name("file", &name)?;
    let ((upload, _, size), _editing) =
        (Upload::receive(&caller, body).await?, caller.tenant.edit().await?);
    upload.keep(&caller.tenant.files().join(FOLDER), &name).await?;
    caller.commit("file.upload", &name, Vec::new()).await?;
    Ok(Json(describe(name, size)))
}

/// Remove an uploaded file
#[utoipa::path(delete, path = "/v1/tenants/{tenant}/files/{name}", responses((status = 204)))]
async fn delete_file(
    caller: Writer,
    Path((_, name)): Path<(String, String)>,
) -> Result<StatusCode> {
    check_name("file", &name)?;
    let _editing = caller.tenant.edit().await?;
    match tokio::fs::remove_file(caller.tenant.files().join(FOLDER).join(&name)).await {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return Err(ApiError::missing("file", &name));
        }
        removed => removed?,
    }
    caller.commit("file.delete", &name, Vec::new()).await?;
    Ok(StatusCode::NO_CONTENT)
}
