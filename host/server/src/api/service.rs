//! Health, readiness and metrics.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use utoipa_axum::routes;

use super::Routes;
use crate::access::Token;
use crate::app::App;
use crate::metrics::Metrics;
use crate::store::SERVER;
use crate::tenant::Terms;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(health)).routes(routes!(readiness)).routes(routes!(metrics))
}

/// Whether the process answers
#[utoipa::path(get, path = "/healthz", security(()), responses((status = 200, body = String)))]
async fn health() -> &'static str {
    "alive\n"
}

/// Whether it reaches its store, and is not stopping
#[utoipa::path(get, path = "/readyz", security(()), responses((status = 200, body = String), (status = 503, body = String)))]
async fn readiness(State(app): State<Arc<App>>) -> (StatusCode, &'static str) {
    match !app.stop.is_cancelled() && app.store.get::<Terms>(SERVER, "").await.is_ok() {
        true => (StatusCode::OK, "ready\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
    }
}

/// Prometheus metrics of the token's tenant, or of the whole server
#[utoipa::path(get, path = "/metrics", responses((status = 200, body = String)))]
async fn metrics(token: Token, State(app): State<Arc<App>>) -> crate::error::Result<Metrics> {
    Ok(Metrics::of_server(&app, token.tenant.as_deref())?)
}
