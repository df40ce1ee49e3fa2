//! The part of the Flink SQL Gateway's REST protocol that refreshes materialized tables.
//!
//! An operation is carried out within its request, so it is finished by the time that its handle is
//! known, and its result is at token 0. The job that it starts goes on by itself.

mod identifier;
mod operation;
mod refresh;
mod session;
mod statement;

use axum::Json;
use axum::middleware::map_response;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use utoipa_axum::routes;

pub(crate) use self::session::Sessions;
use crate::api::Routes;
use crate::error::Failure;

pub(crate) fn routes() -> Routes {
    let operations = Routes::new().routes(routes!(gateway_versions)).routes(routes!(gateway_info));
    let parts = [session::routes(), operation::routes(), refresh::routes(), statement::routes()];
    parts.into_iter().fold(operations, Routes::merge).layer(map_response(as_flink_error))
}

/// The protocol's versions
#[utoipa::path(get, path = "/api_versions", tag = "gateway", security(()), responses((status = 200, body = Object)))]
async fn gateway_versions() -> Json<Value> {
    Json(json!({ "versions": ["V1", "V2", "V3"] }))
}

/// The product and its version
#[utoipa::path(get, path = "/info", tag = "gateway", security(()), responses((status = 200, body = Object)))]
async fn gateway_info() -> Json<Value> {
    Json(json!({ "productName": "Millrace", "version": env!("CARGO_PKG_VERSION") }))
}

async fn as_flink_error(response: Response) -> Response {
    if response.status().is_success() {
        return response;
    }
    let (mut head, body) = response.into_parts();
    let bytes = axum::body::to_bytes(body, 1 << 20).await.unwrap_or_default();
    let message = match serde_json::from_slice(&bytes) {
        Ok(Failure { error }) => error.one_line(),
        Err(_) if bytes.is_empty() => head.status.to_string(),
        Err(_) => String::from_utf8_lossy(&bytes).into(),
    };
    head.headers.remove(axum::http::header::CONTENT_LENGTH);
    head.headers.remove(axum::http::header::CONTENT_TYPE);
    (head, Json(json!({ "errors": [message] }))).into_response()
}
