//! Sessions, which last while they are used and until the server stops.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::{FromRequestParts, RawPathParams, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use serde_json::{Map, Value, json};
use utoipa_axum::routes;
use uuid::Uuid;

use super::operation::Operation;
use crate::access::{Caller, Token, bearer, unauthorized};
use crate::api::{Input, Routes};
use crate::app::{App, lock};
use crate::error::{ApiError, Result};
use crate::records::as_texts;
use crate::secrets::sha256;

const TOKEN: &str = "millrace.token";
const TENANT: &str = "millrace.tenant";
/// As in Flink.
const IDLE: Duration = Duration::from_secs(600);
const MOST_FOR_A_TENANT: usize = 500;
const MOST_CONFIG_BYTES: usize = 64 << 10;

/// By handle.
#[derive(Default)]
pub(crate) struct Sessions(Mutex<HashMap<String, Arc<Session>>>);

pub(super) struct Session {
    handle: String,
    tenant: String,
    token_hash: String,
    /// Its client can send no header, so the handle stands in for the token.
    trusts_handle: bool,
    pub(super) config: BTreeMap<String, String>,
    used: Mutex<Instant>,
    /// The latest first.
    pub(super) operations: Mutex<VecDeque<Arc<Operation>>>,
}

/// A request within the path's `{session_handle}`.
pub(super) struct InSession {
    pub(super) session: Arc<Session>,
    pub(super) caller: Caller,
    pub(super) token: Token,
}

impl FromRequestParts<Arc<App>> for InSession {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self> {
        let unknown = || {
            ApiError::new(StatusCode::NOT_FOUND, "there is no such session").help("open a new one")
        };
        let path = RawPathParams::from_request_parts(parts, app).await.map_err(|_| unknown())?;
        let handle =
            path.iter().find(|(key, _)| *key == "session_handle").map_or("", |(_, handle)| handle);
        let session = lock(&app.sessions.0)
            .get(handle)
            .filter(|session| lock(&session.used).elapsed() < IDLE)
            .cloned();
        let session = session
            .filter(|session| app.token_of(&session.token_hash).is_some())
            .ok_or_else(unknown)?;
        let token = match bearer(&parts.headers) {
            Some(secret) => app.authenticate(&sha256(secret))?,
            None if session.trusts_handle => app.authenticate(&session.token_hash)?,
            None => return Err(unauthorized()),
        };
        let caller = Caller::new(app, &token, &session.tenant).map_err(|_| unknown())?;
        *lock(&session.used) = Instant::now();
        Ok(InSession { session, caller, token })
    }
}

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(open_session))
        .routes(routes!(get_session_config, close_session))
        .routes(routes!(keep_session))
}

/// Open a session
///
/// The body is `{"properties": CONFIG}`, or the config by itself. In place of the header, the config
/// may hold the token as `millrace.token`. The server's admin names a tenant as `millrace.tenant`.
#[utoipa::path(post, path = "/sessions", tag = "gateway", request_body = Object, responses((status = 200, body = Object)))]
async fn open_session(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    Input(mut body): Input<Map<String, Value>>,
) -> Result<Json<Value>> {
    body.remove("sessionName");
    if let Some(Value::Object(properties)) = body.remove("properties") {
        body.extend(properties);
    }
    let in_config = body.remove(TOKEN);
    let secret =
        bearer(&headers).or(in_config.as_ref().and_then(Value::as_str)).ok_or_else(|| {
            unauthorized().help(format!(
                "send it as `Authorization: Bearer TOKEN`, or as `{TOKEN}` in the session's config"
            ))
        })?;
    let token_hash = sha256(secret.trim());
    let (token, mut config) = (app.authenticate(&token_hash)?, as_texts(body)?);
    let tenant = config.remove(TENANT).or(token.tenant.clone());
    let tenant = tenant.ok_or_else(|| {
        ApiError::invalid("the server's admin token has no tenant").help(format!("set `{TENANT}`"))
    })?;
    Caller::new(&app, &token, &tenant)?;
    if config.iter().map(|(key, value)| 64 + key.len() + value.len()).sum::<usize>()
        > MOST_CONFIG_BYTES
    {
        return Err(ApiError::invalid("the session's config is larger than 64 KB"));
    }
    super::refresh::refuse_secrets(&config)?;

    let (handle, mut sessions) = (Uuid::new_v4().to_string(), lock(&app.sessions.0));
    sessions.retain(|_, session| lock(&session.used).elapsed() < IDLE);
    if sessions.values().filter(|session| session.tenant == tenant).count() >= MOST_FOR_A_TENANT {
        let message = format!("the tenant has {MOST_FOR_A_TENANT} open sessions");
        return Err(
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).help("close them after use")
        );
    }
    let (trusts_handle, used, operations) =
        (bearer(&headers).is_none(), Instant::now().into(), Mutex::default());
    sessions.insert(
        handle.clone(),
        Session {
            handle: handle.clone(),
            tenant,
            token_hash,
            trusts_handle,
            config,
            used,
            operations,
        }
        .into(),
    );
    Ok(Json(json!({ "sessionHandle": handle })))
}

/// A session's config
#[utoipa::path(get, path = "/sessions/{session_handle}", tag = "gateway", responses((status = 200, body = Object)))]
async fn get_session_config(InSession { session, .. }: InSession) -> Json<Value> {
    Json(json!({ "properties": session.config }))
}

/// Close a session. Its jobs go on
#[utoipa::path(delete, path = "/sessions/{session_handle}", tag = "gateway", responses((status = 200, body = Object)))]
async fn close_session(InSession { session, caller, .. }: InSession) -> Json<Value> {
    lock(&caller.app.sessions.0).remove(&session.handle);
    Json(json!({ "status": "CLOSED" }))
}

/// Keep a session open
#[utoipa::path(post, path = "/sessions/{session_handle}/heartbeat", tag = "gateway", responses((status = 200, body = Object)))]
async fn keep_session(_: InSession) -> Json<Value> {
    Json(json!({}))
}
