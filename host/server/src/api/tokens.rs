//! Making, listing and revoking tokens.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{Input, Routes};
use crate::access::{Caller, HashedToken, Role, Token, bearer};
use crate::app::{App, lock};
use crate::error::{ApiError, Result};
use crate::records::check_name;
use crate::secrets::sha256;
use crate::store::{Change, SERVER};

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(describe_own_token))
        .routes(routes!(list_tokens, create_token))
        .routes(routes!(revoke_token))
        .routes(routes!(sign_in, sign_out))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct TokenRequest {
    name: String,
    role: Role,
    /// By default that of the request's own token.
    tenant: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct NewToken {
    #[serde(flatten)]
    description: Token,
    /// It is not shown again.
    token: String,
}

/// Those that `admin` may see and revoke, with their hashes.
fn managed(app: &App, admin: &Token) -> Result<Vec<(String, Token)>> {
    admin.require(Role::Admin as u8)?;
    let tokens = lock(&app.tokens);
    let visible =
        tokens.iter().filter(|(_, token)| admin.tenant.is_none() || admin.tenant == token.tenant);
    Ok(visible.map(|(hash, token)| (hash.clone(), token.clone())).collect())
}

/// The request's own token
#[utoipa::path(get, path = "/v1/whoami", responses((status = 200, body = Token)))]
async fn describe_own_token(token: Token) -> Json<Token> {
    Json(token)
}

#[derive(Serialize, ToSchema)]
struct NewSignIn {
    /// It is sent in the token's place.
    secret: String,
    #[schema(value_type = String)]
    expires_at: Timestamp,
}

/// Get a secret that stands for the request's token for a week, or until that is revoked
#[utoipa::path(post, path = "/v1/sign-in", responses((status = 200, body = NewSignIn)))]
async fn sign_in(
    token: Token,
    State(app): State<Arc<App>>,
    headers: HeaderMap,
) -> Result<Json<NewSignIn>> {
    let (sign_in, secret) =
        app.sign_in(&token, sha256(bearer(&headers).unwrap_or_default())).await?;
    Ok(Json(NewSignIn { secret, expires_at: sign_in.expires_at }))
}

/// End the request's own sign-in
#[utoipa::path(delete, path = "/v1/sign-in", responses((status = 204)))]
async fn sign_out(_: Token, State(app): State<Arc<App>>, headers: HeaderMap) -> Result<StatusCode> {
    app.sign_out(&sha256(bearer(&headers).unwrap_or_default())).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// The tokens of the admin's tenant, or of the whole server
#[utoipa::path(get, path = "/v1/tokens", responses((status = 200, body = Vec<Token>)))]
async fn list_tokens(admin: Token, State(app): State<Arc<App>>) -> Result<Json<Vec<Token>>> {
    let mut tokens = Vec::from_iter(managed(&app, &admin)?.into_iter().map(|(_, token)| token));
    tokens.sort_by_key(|token| token.created_at);
    Ok(Json(tokens))
}

/// Make a token
#[utoipa::path(post, path = "/v1/tokens", request_body = TokenRequest, responses((status = 200, body = NewToken)))]
async fn create_token(
    admin: Token,
    State(app): State<Arc<App>>,
    request: Result<Input<TokenRequest>>,
) -> Result<Json<NewToken>> {
    admin.require(Role::Admin as u8)?;
    let (TokenRequest { name, role, tenant }, _turn) = (request?.0, app.administering.lock().await);
    check_name("token", &name)?;
    let tenant = tenant.or(admin.tenant.clone());
    match &tenant {
        Some(tenant) => drop(Caller::new(&app, &admin, tenant)?),
        None if role == Role::Admin => {}
        None => return Err(ApiError::invalid("a token that is no admin needs a tenant")),
    }
    let (hashed, secret) = HashedToken::new(name, tenant.clone(), role)?;
    let changes = vec![Change::put(SERVER, &hashed)?];
    app.commit(
        tenant.as_deref().unwrap_or(SERVER),
        &admin.actor(),
        "token.create",
        &hashed.token.actor(),
        changes,
    )
    .await?;
    lock(&app.tokens).insert(hashed.sha256, hashed.token.clone());
    Ok(Json(NewToken { description: hashed.token, token: secret }))
}

/// Revoke a token, and with it its sign-ins and gateway sessions
#[utoipa::path(delete, path = "/v1/tokens/{id}", responses((status = 204)))]
async fn revoke_token(
    admin: Token,
    State(app): State<Arc<App>>,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    let (_turn, tokens) = (app.administering.lock().await, managed(&app, &admin)?);
    let (hash, token) = tokens
        .iter()
        .find(|(_, token)| token.id == id)
        .ok_or_else(|| ApiError::missing("token", &id))?;
    if token.tenant.is_none()
        && tokens.iter().filter(|(_, other)| other.tenant.is_none()).count() == 1
    {
        return Err(ApiError::conflict("that is the server's last admin token")
            .help("make another one first"));
    }
    let changes = vec![Change::remove::<HashedToken>(SERVER, &id)];
    app.commit(
        token.tenant.as_deref().unwrap_or(SERVER),
        &admin.actor(),
        "token.revoke",
        &token.actor(),
        changes,
    )
    .await?;
    lock(&app.tokens).remove(hash);
    Ok(StatusCode::NO_CONTENT)
}
