//! The HTTP routes, from which the OpenAPI document is made.

mod components;
mod connection_types;
mod connections;
mod files;
mod input;
mod notifications;
mod overview;
mod pipelines;
mod rejected;
mod runs;
mod schedules;
mod service;
mod tenants;
mod tokens;

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;

pub(crate) use self::input::Input;
use crate::app::App;
use crate::error::{ApiError, Failure};
use crate::{gateway, web};

pub(crate) type Routes = OpenApiRouter<Arc<App>>;

#[derive(OpenApi)]
#[openapi(info(title = "Millrace"), components(schemas(Failure)))]
struct Document;

pub(crate) fn router(app: Arc<App>) -> Router {
    let parts = [
        service::routes(),
        tenants::routes(),
        tokens::routes(),
        components::routes(),
        connections::routes(),
        files::routes(),
        pipelines::routes(),
        runs::routes(),
        schedules::routes(),
        connection_types::routes(),
        notifications::routes(),
        overview::routes(),
        rejected::routes(),
    ];
    let merged = parts.into_iter().fold(Routes::with_openapi(Document::openapi()), Routes::merge);
    let (router, document) = merged.nest("/v3", gateway::routes()).split_for_parts();
    let document = axum::body::Bytes::from(complete(json!(document)).to_string());
    // Flink's clients mix its versions, which do not differ in what is served here.
    let older = ["/v1", "/v2", "/v4"].into_iter();
    older
        .fold(router, |router, version| router.nest(version, gateway::routes().into()))
        .merge(Router::from(gateway::routes()))
        .route(
            "/openapi.json",
            axum::routing::get(([(header::CONTENT_TYPE, "application/json")], document)),
        )
        .merge(web::routes())
        .fallback(async || {
            ApiError::new(StatusCode::NOT_FOUND, "there is no such route")
                .help("/openapi.json lists them")
        })
        .layer(from_fn_with_state(app.clone(), attend))
        .with_state(app)
}

/// Adds what all operations share: the token, the errors, and the parameters in their paths.
fn complete(mut document: Value) -> Value {
    document["components"]["securitySchemes"] =
        json!({ "token": { "type": "http", "scheme": "bearer" } });
    document["security"] = json!([{ "token": [] }]);
    for (path, item) in document["paths"].as_object_mut().into_iter().flatten() {
        let names = path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
        let in_path = names.map(|name| json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } }));
        let failure = if path.starts_with("/v3/") {
            json!({ "type": "object", "properties": { "errors": { "type": "array", "items": { "type": "string" } } } })
        } else {
            json!({ "$ref": "#/components/schemas/Failure" })
        };
        for operation in item.as_object_mut().into_iter().flat_map(|methods| methods.values_mut()) {
            let others = operation["parameters"]
                .as_array()
                .into_iter()
                .flatten()
                .filter(|parameter| parameter["in"] != "path");
            operation["parameters"] = in_path.clone().chain(others.cloned()).collect();
            operation["responses"]["4XX"] = json!({ "description": "Refused", "content": { "application/json": { "schema": failure } } });
        }
    }
    document
}

/// Surrounds every request.
async fn attend(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    // The route and not the path, which may hold a session's handle.
    let route =
        request.extensions().get::<MatchedPath>().map_or("other", MatchedPath::as_str).to_owned();
    let is_a_question = request.method().is_safe()
        || ["/check", "/plan", "/preview", "/test"].iter().any(|end| route.ends_with(end));
    let (started, handled) = (Instant::now(), next.run(request));
    // A change is carried through even if its client hangs up.
    let mut response = match is_a_question {
        true => handled.await,
        false => tokio::spawn(handled)
            .await
            .unwrap_or_else(|panic| ApiError::from(anyhow::Error::from(panic)).into_response()),
    };
    let is_json = response
        .headers()
        .get(header::CONTENT_TYPE)
        .is_some_and(|content_type| content_type == "application/json");
    if response.status().is_client_error() && !is_json {
        let (head, body) = response.into_parts();
        let text = axum::body::to_bytes(body, 4096).await.unwrap_or_default();
        let message = if text.is_empty() {
            head.status.to_string()
        } else {
            String::from_utf8_lossy(&text).into()
        };
        response = ApiError::new(head.status, message).into_response();
        response.headers_mut().extend(
            head.headers.get(header::ALLOW).map(|methods| (header::ALLOW, methods.clone())),
        );
    }
    for (name, value) in [
        (
            header::CONTENT_SECURITY_POLICY,
            "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
        ),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    app.requests.count(&route, response.status().as_u16(), started.elapsed());
    response
}
