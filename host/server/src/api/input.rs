//! What requests bring: JSON, files, and the bounds of a page.

use std::path::Path;

use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use futures_util::TryStreamExt;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use tempfile::{NamedTempFile, TempPath};
use tokio::io::AsyncWriteExt;
use utoipa::{IntoParams, ToSchema};

use crate::access::Caller;
use crate::error::{ApiError, Result};
use crate::secrets::hexadecimal;

const MOST_JSON_BYTES: usize = 1 << 20;

/// A JSON body, whatever its content type. An empty one counts as `{}`.
pub(crate) struct Input<T>(pub(crate) T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Input<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let bytes =
            axum::body::to_bytes(request.into_body(), MOST_JSON_BYTES).await.map_err(|_| {
                ApiError::new(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    "the body is cut short, or larger than 1 MB",
                )
            })?;
        let json = if bytes.trim_ascii().is_empty() { b"{}" } else { &bytes[..] };
        let invalid = |error: serde_json::Error| {
            ApiError::invalid(format!("the body is not valid: {:.300}", error.to_string()))
        };
        serde_json::from_slice(json).map(Input).map_err(invalid)
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Page {
    /// The id of the last one of the page before.
    pub(super) before: Option<String>,
    /// 100 by default, and at most 1000.
    limit: Option<u32>,
}

impl Page {
    pub(super) fn limit(&self) -> u32 {
        self.limit.unwrap_or(100).min(1000)
    }
}

/// A body that is on disk, until it is kept or dropped.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub(super) struct Upload(TempPath);

impl Upload {
    /// With its hash and size.
    pub(super) async fn receive(caller: &Caller, body: Body) -> Result<(Self, String, u64)> {
        Self::store(caller, body, caller.tenant.quotas().upload_mb).await
    }

    /// As [`Upload::receive`], with a `limit` in MB of the caller's choice.
    pub(super) async fn store(
        caller: &Caller,
        body: Body,
        limit: u32,
    ) -> Result<(Self, String, u64)> {
        let folder = caller.tenant.scratch();
        tokio::fs::create_dir_all(&folder).await?;
        let (file, path) = NamedTempFile::new_in(folder)?.into_parts();
        let (mut file, mut hash, mut size) = (tokio::fs::File::from_std(file), Sha256::new(), 0);
        let (mut chunks, cut) = (body.into_data_stream(), |_| {
            ApiError::new(StatusCode::BAD_REQUEST, "the upload was cut short")
        });
        while let Some(chunk) = chunks.try_next().await.map_err(cut)? {
            size += chunk.len() as u64;
            if size > u64::from(limit) << 20 {
                // A client that is still sending would not hear the answer.
                let rest = chunks.try_for_each(async |_| Ok(()));
                let _ = tokio::time::timeout(std::time::Duration::from_secs(5), rest).await;
                let message = format!("the upload is larger than the tenant's quota of {limit} MB");
                return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
            hash.update(&chunk);
            file.write_all(&chunk).await?;
        }
        file.flush().await?;
        file.sync_all().await?;
        caller.check_disk().await?;
        Ok((Upload(path), hexadecimal(&hash.finalize()), size))
    }

    pub(super) fn path(&self) -> &Path {
        &self.0
    }

    pub(super) async fn keep(self, folder: &Path, name: &str) -> Result<()> {
        tokio::fs::create_dir_all(folder).await?;
        self.0.persist(folder.join(name)).map_err(|error| error.error)?;
        Ok(tokio::fs::File::open(folder).await?.sync_all().await?)
    }
}
