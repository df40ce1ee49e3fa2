//! Tokens, and the extractors that let a request through. A handler reaches a tenant only by one.

use std::ops::Deref;
use std::sync::Arc;

use axum::extract::{FromRequestParts, RawPathParams};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::app::{App, lock};
use crate::error::{ApiError, Result};
use crate::records::record;
use crate::redaction::Redact;
use crate::secrets::{hexadecimal, random, sha256};
use crate::store::{Change, Record};
use crate::tenant::Tenant;

/// Each may do what those before it may.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Role {
    Read,
    Write,
    Admin,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub(crate) struct Token {
    pub(crate) id: String,
    pub(crate) name: String,
    /// None for an admin of the whole server.
    pub(crate) tenant: Option<String>,
    pub(crate) role: Role,
    #[schema(value_type = String)]
    pub(crate) created_at: Timestamp,
}

/// A secret of 256 random bits needs no slow hash.
#[derive(Serialize, Deserialize)]
pub(crate) struct HashedToken {
    pub(crate) token: Token,
    pub(crate) sha256: String,
}
record!(HashedToken, "token", token.id);

impl HashedToken {
    /// With its secret.
    pub(crate) fn new(
        name: String,
        tenant: Option<String>,
        role: Role,
    ) -> anyhow::Result<(Self, String)> {
        let (id, secret) =
            (hexadecimal(&random::<6>()?), format!("mr_{}", hexadecimal(&random::<32>()?)));
        let token = Token { id, name, tenant, role, created_at: Timestamp::now() };
        Ok((HashedToken { token, sha256: sha256(&secret) }, secret))
    }
}

impl Token {
    pub(crate) fn actor(&self) -> String {
        format!("{} ({})", self.name, self.id)
    }

    pub(crate) fn require(&self, role: u8) -> Result<()> {
        if self.role as u8 >= role {
            return Ok(());
        }
        let needed = if role == Role::Write as u8 { "write" } else { "admin" };
        Err(ApiError::new(
            StatusCode::FORBIDDEN,
            format!("this needs a token with the role `{needed}`"),
        ))
    }
}

pub(crate) fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, secret) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(secret.trim())
}

pub(crate) fn unauthorized() -> ApiError {
    ApiError::new(StatusCode::UNAUTHORIZED, "the token is missing, wrong or revoked")
        .help("send it as `Authorization: Bearer TOKEN`")
}

impl App {
    pub(crate) fn token_of(&self, hash: &str) -> Option<Token> {
        let sign_in =
            lock(&self.sign_ins).get(hash).filter(|sign_in| sign_in.is_current()).cloned();
        lock(&self.tokens)
            .get(sign_in.as_ref().map_or(hash, |sign_in| &sign_in.token_sha256))
            .cloned()
    }

    /// `hash` is that of a token or a sign-in. Counts the request against the token's tenant.
    pub(crate) fn authenticate(&self, hash: &str) -> Result<Token> {
        let token = self.token_of(hash).ok_or_else(unauthorized)?;
        if let Some(tenant) = &token.tenant {
            self.tenant(tenant)?.count_request()?;
        }
        Ok(token)
    }
}

impl FromRequestParts<Arc<App>> for Token {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self> {
        app.authenticate(&sha256(bearer(&parts.headers).ok_or_else(unauthorized)?))
    }
}

/// An admin of the whole server.
pub(crate) struct Operator {
    pub(crate) app: Arc<App>,
    pub(crate) token: Token,
}

impl FromRequestParts<Arc<App>> for Operator {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self> {
        let token = Token::from_request_parts(parts, app).await?;
        match token.tenant {
            None => Ok(Operator { app: app.clone(), token }),
            Some(_) => {
                Err(ApiError::new(StatusCode::FORBIDDEN, "this needs the server's admin token"))
            }
        }
    }
}

/// Somebody who acts within one tenant.
#[derive(Clone)]
pub(crate) struct Caller {
    pub(crate) app: Arc<App>,
    pub(crate) tenant: Arc<Tenant>,
    pub(crate) actor: String,
    /// Has only the role `read`.
    pub(crate) is_reader: bool,
}

impl Caller {
    /// Another tenant looks like one that does not exist.
    pub(crate) fn new(app: &Arc<App>, token: &Token, tenant: &str) -> Result<Self> {
        if token.tenant.as_ref().is_some_and(|allowed| allowed != tenant) {
            return Err(ApiError::missing("tenant", tenant));
        }
        Ok(Caller {
            app: app.clone(),
            tenant: app.tenant(tenant)?,
            actor: token.actor(),
            is_reader: token.role == Role::Read,
        })
    }

    /// For what the server does by itself.
    pub(crate) fn internal(app: &Arc<App>, tenant: &Arc<Tenant>, actor: &str) -> Self {
        Caller { app: app.clone(), tenant: tenant.clone(), actor: actor.into(), is_reader: false }
    }

    pub(crate) async fn all<R: Record>(&self) -> Result<Vec<R>> {
        Ok(self.app.store.all(&self.tenant.name).await?)
    }

    pub(crate) async fn find<R: Record>(&self, name: &str) -> Result<Option<R>> {
        Ok(self.app.store.get(&self.tenant.name, name).await?)
    }

    pub(crate) async fn get<R: Record>(&self, name: &str) -> Result<R> {
        self.find(name).await?.ok_or_else(|| ApiError::missing(R::KIND, name))
    }

    pub(crate) fn put<R: Record>(&self, record: &R) -> Result<Change> {
        Ok(Change::put(&self.tenant.name, record)?)
    }

    pub(crate) fn remove<R: Record>(&self, name: &str) -> Change {
        Change::remove::<R>(&self.tenant.name, name)
    }

    /// Commits `changes` together with their entry in the audit log.
    pub(crate) async fn commit(
        &self,
        action: &str,
        subject: &str,
        changes: Vec<Change>,
    ) -> Result<()> {
        Ok(self.app.commit(&self.tenant.name, &self.actor, action, subject, changes).await?)
    }

    /// `record` as the caller's role may see it.
    pub(crate) fn view<T: Redact>(&self, mut record: T) -> T {
        if self.is_reader {
            record.redact();
        }
        record
    }
}

/// A caller with at least `ROLE` in the path's `{tenant}`.
pub(crate) struct Member<const ROLE: u8>(pub(crate) Caller);

pub(crate) type Reader = Member<{ Role::Read as u8 }>;
pub(crate) type Writer = Member<{ Role::Write as u8 }>;
pub(crate) type Admin = Member<{ Role::Admin as u8 }>;

impl<const ROLE: u8> Deref for Member<ROLE> {
    type Target = Caller;

    fn deref(&self) -> &Caller {
        &self.0
    }
}

impl<const ROLE: u8> FromRequestParts<Arc<App>> for Member<ROLE> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self> {
        let token = Token::from_request_parts(parts, app).await?;
        let path = RawPathParams::from_request_parts(parts, app).await;
        let path =
            path.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, error.body_text()))?;
        let tenant = path.iter().find(|(key, _)| *key == "tenant").map_or("", |(_, name)| name);
        let caller = Caller::new(app, &token, tenant)?;
        token.require(ROLE)?;
        Ok(Member(caller))
    }
}
