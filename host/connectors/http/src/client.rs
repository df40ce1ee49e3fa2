//! Sends one request until it gets an answer that another try would not change.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use millrace_model::{AnyKey, Diagnostic, Key, Options, Pause};
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderValue, LOCATION, RETRY_AFTER, USER_AGENT};
use reqwest::{Method, Response, StatusCode, Url};
use ring::hmac;

use crate::entries::Address;

pub(crate) const SIGNING_KEY: &str = "signature.secret-key";
pub(crate) const KEYS: &[&dyn AnyKey] = &[&CONNECT_TIMEOUT, &REQUEST_TIMEOUT, &RETRY_TIMEOUT];
const CONNECT_TIMEOUT: Key<Duration> = Key::duration("connect.timeout").or("10s");
const REQUEST_TIMEOUT: Key<Duration> = Key::duration("request.timeout").or("30s");
const RETRY_TIMEOUT: Key<Duration> = Key::duration("retry.timeout").or("5min");
const PAUSES: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(30)];
/// A receiver cannot hold the job up for longer at a time.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);
const MOST_REDIRECTS: usize = 5;
/// An answer is read so that its connection can be used again, which is not worth more.
const MOST_ANSWER_BYTES: usize = 1 << 20;

pub(crate) struct Request<'a> {
    pub(crate) method: Method,
    pub(crate) address: &'a Address,
    pub(crate) id: u128,
    pub(crate) operation: Option<&'static str>,
    pub(crate) content_type: &'static str,
    pub(crate) body: Bytes,
}

pub(crate) struct Client {
    http: millrace_net::Http,
    origin: Url,
    signing_key: Option<hmac::Key>,
    request_timeout: Duration,
    retry_timeout: Duration,
    pause: Pause,
}

/// What one try has come to.
enum Outcome {
    Answered(StatusCode),
    /// With its reason, and how long the receiver has asked to be left alone.
    Failed(String, Option<Duration>),
}

impl Client {
    /// Checks that a tenant may reach the host, and sends nothing.
    pub(crate) async fn new(
        options: &Options,
        origin: Url,
        pause: Pause,
    ) -> Result<Self, Diagnostic> {
        let timeout = |key: &Key<Duration>| match key.read(options)? {
            Duration::ZERO => Err(options.required(key.name)?.invalid("more than nothing")),
            time => Ok(time),
        };
        let request_timeout = timeout(&REQUEST_TIMEOUT)?;
        let secret = options.parse(SIGNING_KEY, "some text, or `whsec_` and Base64", |text| {
            let secret = text
                .strip_prefix("whsec_")
                .map_or(Some(text.into()), |encoded| BASE64_STANDARD.decode(encoded).ok());
            secret.filter(|secret: &Vec<u8>| !secret.is_empty())
        })?;
        let http = millrace_net::Http::new(timeout(&CONNECT_TIMEOUT)?, request_timeout);
        http.client(&origin).await?;
        let signing_key = secret.map(|secret| hmac::Key::new(hmac::HMAC_SHA256, &secret));
        Ok(Client {
            http,
            origin,
            signing_key,
            request_timeout,
            retry_timeout: RETRY_TIMEOUT.read(options)?,
            pause,
        })
    }

    pub(crate) async fn send(&self, request: &Request<'_>) -> Result<StatusCode> {
        let (started, [mut backoff, longest]) = (Instant::now(), PAUSES);
        loop {
            let (reason, asked) = match self.attempt(request).await? {
                Outcome::Answered(status) => return Ok(status),
                Outcome::Failed(reason, asked) => {
                    (format!("cannot post to {}: {reason}", self.origin), asked)
                }
            };
            // Writers that fail together must not all come back together.
            let jitter = 0.75 + f64::from(request.id as u8) / 1024.0;
            let time =
                backoff.mul_f64(jitter).max(asked.unwrap_or_default().min(LONGEST_RETRY_AFTER));
            if started.elapsed() >= self.retry_timeout {
                // The job may start again at once, which must not come before the receiver's time.
                (self.pause)(time.min(asked.unwrap_or_default())).await?;
                return Err(Diagnostic::new(reason)
                    .help("check the receiver, or raise `retry.timeout`")
                    .retryable()
                    .into());
            }
            tracing::warn!("{reason}; trying again in {time:.1?}");
            (self.pause)(time).await?;
            backoff = (backoff * 2).min(longest);
        }
    }

    /// The error for an answer that no row is at fault for.
    pub(crate) fn misconfiguration(&self, status: StatusCode) -> Option<Diagnostic> {
        let help = match status.as_u16() {
            401 | 403 | 407 => "check the sink's `headers` and `signature.secret-key`",
            404 | 410 => "check `url`",
            405 => "check `method` and `deletes`",
            406 | 415 => "check `body.format`, or set `headers.Content-Type`",
            400..500 => return None,
            _ => "set `url` to where it leads; only 307 and 308 keep a request's body",
        };
        Some(Diagnostic::new(format!("{} answers {status}", self.origin)).help(help))
    }

    async fn attempt(&self, request: &Request<'_>) -> Result<Outcome> {
        let mut url = Url::parse(&request.address.url)?;
        for _ in 0..=MOST_REDIRECTS {
            // This also checks each host against the tenant's.
            let sending =
                self.http.client(&url).await?.request(request.method.clone(), url.clone());
            let headers = self.headers(request, url.origin() == self.origin.origin())?;
            let response = match sending
                .headers(headers)
                .body(request.body.clone())
                .timeout(self.request_timeout)
                .send()
                .await
            {
                Ok(response) => response,
                Err(error) if error.is_timeout() => {
                    return Ok(Outcome::Failed("it does not answer in time".into(), None));
                }
                Err(error) => return Ok(Outcome::Failed(millrace_net::reason(&error), None)),
            };
            let header = |name| Some(response.headers().get(name)?.to_str().ok()?.to_owned());
            let (status, location, asked) =
                (response.status(), header(LOCATION), header(RETRY_AFTER));
            drain(response).await;
            match status.as_u16() {
                307 | 308 => url = self.redirect(&url, location)?,
                408 | 425 | 429 | 500.. => {
                    return Ok(Outcome::Failed(
                        format!("it answers {status}"),
                        asked.and_then(|text| retry_after(&text)),
                    ));
                }
                _ => return Ok(Outcome::Answered(status)),
            }
        }
        Err(Diagnostic::new(format!("{} redirects more than {MOST_REDIRECTS} times", self.origin))
            .help("check `url`")
            .into())
    }

    fn redirect(&self, from: &Url, location: Option<String>) -> Result<Url, Diagnostic> {
        let is_as_safe = |to: &Url| to.scheme() == "https" || to.scheme() == from.scheme();
        location.and_then(|text| from.join(&text).ok()).filter(is_as_safe).ok_or_else(|| {
            Diagnostic::new(format!(
                "{} redirects to no address, or to a less secure one",
                self.origin
            ))
            .help("check `url`")
        })
    }

    /// Only the host that the user has named gets the user's headers, and a signature.
    fn headers(&self, request: &Request, is_named_host: bool) -> Result<HeaderMap> {
        let (id, time) = (
            format!("{:032x}", request.id),
            SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs(),
        );
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(request.content_type));
        headers.insert(
            USER_AGENT,
            HeaderValue::from_static(concat!("millrace/", env!("CARGO_PKG_VERSION"))),
        );
        headers.insert("webhook-id", id.parse()?);
        headers.insert("webhook-timestamp", time.into());
        if let Some(operation) = request.operation {
            headers.insert("millrace-op", HeaderValue::from_static(operation));
        }
        for (name, value) in request.address.headers.iter().filter(|_| is_named_host) {
            let mut value = HeaderValue::try_from(value)?;
            value.set_sensitive(true);
            headers.insert(name, value);
        }
        if let Some(key) = self.signing_key.as_ref().filter(|_| is_named_host) {
            let signature =
                hmac::sign(key, &[format!("{id}.{time}.").as_bytes(), &request.body].concat());
            headers.insert(
                "webhook-signature",
                format!("v1,{}", BASE64_STANDARD.encode(signature)).parse()?,
            );
        }
        Ok(headers)
    }
}

async fn drain(mut response: Response) {
    let mut bytes = 0;
    while bytes < MOST_ANSWER_BYTES
        && let Ok(Some(chunk)) = response.chunk().await
    {
        bytes += chunk.len();
    }
}

/// The header has seconds or a date.
fn retry_after(text: &str) -> Option<Duration> {
    let until_date =
        || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}
