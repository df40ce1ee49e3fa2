//! Requests to a server.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use millrace_model::{Diagnostic, ErrorKind, Location};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Certificate, Method, StatusCode, Url, redirect};
use serde_json::Value;

#[derive(Clone)]
pub(super) struct Client {
    http: reqwest::Client,
    base: Url,
    token: Option<String>,
}

impl Client {
    pub(super) fn new(url: &str, token: Option<&str>, authority: Option<&Path>) -> Result<Self> {
        let is_plain = |url: &Url| {
            ["http", "https"].contains(&url.scheme())
                && url.username().is_empty()
                && url.password().is_none()
        };
        let base = Url::parse(url).ok().filter(is_plain);
        let base = base.ok_or_else(|| {
            Diagnostic::new("the server's URL must be like http://127.0.0.1:8083")
        })?;
        let token = token.map(str::trim).filter(|token| !token.is_empty()).map(String::from);
        if token.as_ref().is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(Diagnostic::new("the token has characters that no token has").into());
        }
        let builder = reqwest::Client::builder().redirect(redirect::Policy::none());
        let mut builder =
            builder.connect_timeout(Duration::from_secs(10)).read_timeout(Duration::from_secs(660));
        if let Some(path) = authority {
            let read = || anyhow::Ok(Certificate::from_pem_bundle(&std::fs::read(path)?)?);
            builder = builder
                .tls_certs_only(read().with_context(|| format!("cannot read {}", path.display()))?);
        } else if base.scheme() == "http" {
            // The system may have no certificates to load.
            builder = builder.tls_certs_only([]);
        }
        Ok(Client { http: builder.build()?, base, token })
    }

    /// The same for the routes below `path`, whose parts are escaped.
    pub(super) fn at(&self, path: &[&str]) -> Result<Self> {
        if let Some(part) = path.iter().find(|part| ["", ".", ".."].contains(part)) {
            return Err(Diagnostic::new(format!("`{part}` is no name")).into());
        }
        let mut client = self.clone();
        client
            .base
            .path_segments_mut()
            .iter_mut()
            .for_each(|segments| _ = segments.pop_if_empty().extend(path));
        Ok(client)
    }

    pub(super) fn with_query(mut self, name: &str, value: Option<impl ToString>) -> Self {
        value.iter().for_each(|value| {
            _ = self.base.query_pairs_mut().append_pair(name, &value.to_string())
        });
        self
    }

    pub(super) async fn get(&self) -> Result<Value> {
        self.send(Method::GET, None).await
    }

    pub(super) async fn delete(&self) -> Result<Value> {
        self.send(Method::DELETE, None).await
    }

    pub(super) async fn post(&self, body: &Value) -> Result<Value> {
        self.send(Method::POST, Some(("application/json", body.to_string().into()))).await
    }

    pub(super) async fn put(&self, body: &Value) -> Result<Value> {
        self.send(Method::PUT, Some(("application/json", body.to_string().into()))).await
    }

    pub(super) async fn upload(&self, file: &Path) -> Result<Value> {
        let bytes = std::fs::read(file)
            .map_err(|error| Diagnostic::new(format!("cannot read {}: {error}", file.display())))?;
        self.send(Method::PUT, Some(("application/octet-stream", bytes))).await
    }

    /// An answer that is not JSON comes as a string. Waits out a quota of requests.
    async fn send(&self, method: Method, body: Option<(&str, Vec<u8>)>) -> Result<Value> {
        let unreachable = |error: reqwest::Error| {
            let (server, error) = (
                self.base.origin().ascii_serialization(),
                anyhow::Error::from(error.without_url()),
            );
            Diagnostic::new(format!("cannot reach {server}: {}", error.root_cause()))
                .help("check the URL, that the server is running, and `--ca` for a certificate of your own")
                .retryable()
        };
        let mut retries = 0..5;
        loop {
            let mut request = self.http.request(method.clone(), self.base.clone());
            if let Some(token) = &self.token {
                request = request.bearer_auth(token);
            }
            if let Some((kind, bytes)) = &body {
                request = request.header(CONTENT_TYPE, *kind).body(bytes.clone());
            }
            let response = request.send().await.map_err(unreachable)?;
            let (status, text) = (response.status(), response.text().await.map_err(unreachable)?);
            let answer = if text.is_empty() {
                Value::Null
            } else {
                serde_json::from_str(&text).unwrap_or(Value::String(text))
            };
            match status {
                StatusCode::TOO_MANY_REQUESTS if retries.next().is_some() => {
                    tokio::time::sleep(Duration::from_secs(1)).await
                }
                _ if status.is_success() => return Ok(answer),
                StatusCode::UNAUTHORIZED => {
                    return Err(refusal(status, &answer)
                        .help("give it as MILLRACE_TOKEN, or with `--token`")
                        .into());
                }
                _ => return Err(refusal(status, &answer).into()),
            }
        }
    }
}

fn refusal(status: StatusCode, answer: &Value) -> Diagnostic {
    // Flink's last error is a stack trace, whose last cause says the most.
    let flinks = answer["errors"]
        .as_array()
        .and_then(|errors| errors.last()?.as_str()?.rsplit("Caused by: ").next()?.lines().next());
    let known = problem(&answer["error"]).or(flinks.map(Diagnostic::new));
    let is_retryable = status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS;
    known
        .unwrap_or_else(|| Diagnostic::new(format!("the server has answered {status}")))
        .with_kind(if is_retryable { ErrorKind::Retryable } else { ErrorKind::Fatal })
}

/// An error as the server gives it.
pub(super) fn problem(error: &Value) -> Option<Diagnostic> {
    let number =
        |key: &str| error[key].as_u64().filter(|number| *number > 0).map(|number| number as usize);
    Some(Diagnostic {
        help: error["help"].as_str().map(String::from),
        location: number("line")
            .zip(number("column"))
            .map(|(line, column)| Location { line, column }),
        ..Diagnostic::new(error["message"].as_str()?)
    })
}
