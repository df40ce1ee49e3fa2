//! A browser's sign-in: a secret of its own that stands for a token for a week, so that no browser
//! has to keep the token.

use axum::http::StatusCode;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::access::Token;
use crate::app::{App, lock};
use crate::error::{ApiError, Result};
use crate::records::record;
use crate::secrets::{hexadecimal, random, sha256};
use crate::store::{Change, SERVER};

const LIFETIME: SignedDuration = SignedDuration::from_hours(7 * 24);
/// One more ends the oldest.
const MOST_FOR_A_TOKEN: usize = 50;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SignIn {
    pub(crate) sha256: String,
    pub(crate) token_sha256: String,
    pub(crate) expires_at: Timestamp,
}

record!(SignIn, "sign-in", sha256);

impl SignIn {
    pub(crate) fn is_current(&self) -> bool {
        Timestamp::now() < self.expires_at
    }
}

impl App {
    /// Gives the sign-in with its secret.
    pub(crate) async fn sign_in(
        &self,
        token: &Token,
        token_sha256: String,
    ) -> Result<(SignIn, String)> {
        let _turn = self.administering.lock().await;
        if !lock(&self.tokens).contains_key(&token_sha256) {
            return Err(ApiError::new(
                StatusCode::FORBIDDEN,
                "only a token can sign in, and no sign-in",
            ));
        }
        let secret = format!("mrs_{}", hexadecimal(&random::<32>()?));
        let new = SignIn {
            sha256: sha256(&secret),
            token_sha256,
            expires_at: Timestamp::now() + LIFETIME,
        };
        let known = Vec::from_iter(lock(&self.sign_ins).values().cloned());
        let (mut ended, mut own): (Vec<_>, Vec<_>) =
            known.into_iter().partition(|known| self.token_of(&known.sha256).is_none());
        own.retain(|known| known.token_sha256 == new.token_sha256);
        own.sort_by_key(|known| known.expires_at);
        ended.extend(own.into_iter().rev().skip(MOST_FOR_A_TOKEN - 1));
        let mut changes =
            Vec::from_iter(ended.iter().map(|old| Change::remove::<SignIn>(SERVER, &old.sha256)));
        changes.push(Change::put(SERVER, &new)?);
        let tenant = token.tenant.as_deref().unwrap_or(SERVER);
        self.commit(tenant, &token.actor(), "token.sign-in", &token.actor(), changes).await?;
        let mut sign_ins = lock(&self.sign_ins);
        ended.iter().for_each(|old| _ = sign_ins.remove(&old.sha256));
        sign_ins.insert(new.sha256.clone(), new.clone());
        Ok((new, secret))
    }

    pub(crate) async fn sign_out(&self, hash: &str) -> Result<()> {
        if !lock(&self.sign_ins).contains_key(hash) {
            return Err(ApiError::new(
                StatusCode::NOT_FOUND,
                "the request has a token, and no sign-in",
            ));
        }
        self.store.write(vec![Change::remove::<SignIn>(SERVER, hash)]).await?;
        lock(&self.sign_ins).remove(hash);
        Ok(())
    }
}
