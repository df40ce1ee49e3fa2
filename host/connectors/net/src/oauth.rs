//! OAuth 2's client credentials grant (RFC 6749, section 4.4).

use std::time::{Duration, SystemTime};

use millrace_model::Diagnostic;
use reqwest::header::{ACCEPT, CONTENT_TYPE};
use reqwest::{StatusCode, Url};
use serde_json::Value;
use tokio::sync::Mutex;

use crate::{Http, reason};

/// The pauses before a request is sent again, after a fault that may pass.
const PAUSES: [Duration; 3] =
    [Duration::from_millis(200), Duration::from_secs(1), Duration::from_secs(3)];
/// For a server that does not say. Iceberg's clients assume the same.
const USUAL_LIFETIME: Duration = Duration::from_secs(3600);

/// Has no `Debug`, because it holds a secret.
#[derive(Clone)]
pub struct AccessToken {
    pub text: String,
    pub expires_at: SystemTime,
    /// From then on, [`OAuthClient::token`] gives a new one.
    pub renews_at: SystemTime,
}

pub struct OAuthClient {
    http: Http,
    endpoint: Url,
    form: String,
    /// The client's id and secret, if they go in a header and not in the form.
    basic: Option<(String, String)>,
    /// Completes "check ...", when the server refuses.
    keys: String,
    current: Mutex<Option<AccessToken>>,
}

/// Leaves out the pairs whose value is empty.
fn form(endpoint: &Url, pairs: &[(&str, &str)]) -> String {
    let mut url = endpoint.clone();
    let given = pairs.iter().filter(|(_, value)| !value.is_empty());
    url.query_pairs_mut()
        .clear()
        .append_pair("grant_type", "client_credentials")
        .extend_pairs(given);
    url.query().unwrap_or_default().to_owned()
}

impl OAuthClient {
    /// Sends the id and the secret in the form, as Iceberg's clients do. `keys` names the options
    /// that they came from.
    pub fn with_form(endpoint: Url, [id, secret, scope]: [&str; 3], keys: String) -> Self {
        OAuthClient {
            http: Http::new(Duration::from_secs(10), Duration::from_secs(30)),
            form: form(
                &endpoint,
                &[("client_id", id), ("client_secret", secret), ("scope", scope)],
            ),
            endpoint,
            basic: None,
            keys,
            current: Mutex::default(),
        }
    }

    /// Sends them by HTTP's basic authentication, as Kafka's own client does.
    pub fn with_header(endpoint: Url, [id, secret, scope]: [&str; 3], keys: String) -> Self {
        let basic = Some((id.into(), secret.into()));
        OAuthClient { basic, ..Self::with_form(endpoint, ["", "", scope], keys) }
    }

    /// One that has a fifth of its lifetime left, or more.
    pub async fn token(&self) -> Result<AccessToken, Diagnostic> {
        let mut current = self.current.lock().await;
        if let Some(token) = current.as_ref().filter(|token| SystemTime::now() < token.renews_at) {
            return Ok(token.clone());
        }
        let mut pauses = PAUSES.into_iter();
        loop {
            match self.request().await {
                Err(error)
                    if error.kind == millrace_model::ErrorKind::Retryable
                        && let Some(pause) = pauses.next() =>
                {
                    tokio::time::sleep(pause).await
                }
                result => return Ok(current.insert(result?).clone()),
            }
        }
    }

    /// For a token that a server has refused before its time.
    pub async fn forget(&self, refused: &str) {
        self.current.lock().await.take_if(|token| token.text == refused);
    }

    async fn request(&self) -> Result<AccessToken, Diagnostic> {
        let server = self.endpoint.origin().ascii_serialization();
        let refusal = |why: String| {
            Diagnostic::new(format!("{server} gives no token: {why}"))
                .help(format!("check {}", self.keys))
        };
        let mut request = self.http.client(&self.endpoint).await?.post(self.endpoint.clone());
        if let Some((id, secret)) = &self.basic {
            request = request.basic_auth(id, Some(secret));
        }
        let request = request
            .header(ACCEPT, "application/json")
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
            .body(self.form.clone());
        let (asked_at, unreachable) =
            (SystemTime::now(), |error| refusal(reason(&error)).retryable());
        let response = request.send().await.map_err(unreachable)?;
        let status = response.status();
        if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
            return Err(refusal(status.to_string()).retryable());
        }
        let answer: Value = serde_json::from_slice(&response.bytes().await.map_err(unreachable)?)
            .unwrap_or_default();
        let text = answer["access_token"].as_str().ok_or_else(|| refusal(status.to_string()))?;
        // Some servers put the number in quotes.
        let seconds = answer["expires_in"].to_string().trim_matches('"').parse::<u32>();
        let lifetime =
            seconds.map_or(USUAL_LIFETIME, |seconds| Duration::from_secs(seconds.into()));
        Ok(AccessToken {
            text: text.into(),
            expires_at: asked_at + lifetime,
            renews_at: asked_at + lifetime * 4 / 5,
        })
    }
}
