//! One load, from its redirect to the moment that its rows are visible.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use millrace_model::{Diagnostic, TableId};
use millrace_net::{Http, below, reason};
use reqwest::header::{CONTENT_LENGTH, EXPECT, LOCATION};
use reqwest::{Body, Method, RequestBuilder, Response, StatusCode, Url};
use serde_json::Value;
use tokio::sync::oneshot;

use crate::settings::Settings;
use crate::{Cluster, Dialect, QUOTE};

/// The states of a load whose rows may yet become visible.
const UNDER_WAY: [&str; 4] = ["PREPARE", "PREPARED", "PRECOMMITTED", "COMMITTED"];
/// What StarRocks answers to a key over its `primary_key_limit_size`.
const KEY_TOO_LONG: &str = "primary key size exceed";

/// Is asked once the server has begun a load. If it fails, the load is never completed.
pub(crate) type Consent<'a> = dyn Fn() -> BoxFuture<'a, Result<()>> + Sync + 'a;

pub(crate) struct Loader {
    http: Http,
    turn: AtomicUsize,
    /// A proxy passes a load on only once it has all of it.
    is_buffered: AtomicBool,
}

/// Rows in a JSON array.
pub(crate) struct Batch {
    pub(crate) table: TableId,
    /// The server loads a label once, however often it comes.
    pub(crate) label: String,
    pub(crate) body: Bytes,
    pub(crate) rows: usize,
    pub(crate) columns: Vec<String>,
    /// Each row has the field that says whether it is a delete.
    pub(crate) has_signs: bool,
}

impl Dialect {
    /// 1 in it deletes a row.
    pub(crate) fn sign(self) -> &'static str {
        match self {
            Dialect::Doris => "__DORIS_DELETE_SIGN__",
            Dialect::StarRocks => "__op",
        }
    }
}

impl Loader {
    pub(crate) async fn new(settings: &Settings) -> Result<Self> {
        let http = Http::new(settings.connect_timeout, settings.load_timeout);
        for url in settings.frontends.iter().chain(&settings.backends) {
            http.client(url).await.map_err(|error| error.at(settings.location))?;
        }
        Ok(Loader { http, turn: AtomicUsize::new(0), is_buffered: AtomicBool::new(false) })
    }

    /// On each of `servers` in turn.
    fn url(&self, servers: &[Url], path: &[&str]) -> Url {
        let server = &servers[self.turn.fetch_add(1, Ordering::Relaxed) % servers.len()];
        below(server, &[&["api"], path].concat())
    }
}

/// Where a redirect leads, without the user that Doris puts in.
fn redirect(from: &Url, response: &Response) -> Result<Option<Url>> {
    let Some(location) =
        response.headers().get(LOCATION).filter(|_| response.status().is_redirection())
    else {
        return Ok(None);
    };
    let mut url = from.join(location.to_str()?)?;
    if url.set_username("").and(url.set_password(None)).is_err()
        || from.scheme() == "https" && url.scheme() != "https"
    {
        return Err(Diagnostic::new("the frontend redirects from HTTPS to plain HTTP")
            .help("name the backends in `benodes`, or use `http://`")
            .into());
    }
    Ok(Some(url))
}

impl Cluster {
    async fn send(
        &self,
        method: Method,
        url: &Url,
        finish: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response> {
        let request = self.loader.http.client(url).await?.request(method, url.clone());
        let response =
            finish(request.basic_auth(&self.settings.username, self.settings.password.as_ref()))
                .send()
                .await;
        let response = response.map_err(|error| {
            anyhow::anyhow!(
                "cannot reach {}: {}",
                url.origin().ascii_serialization(),
                reason(&error)
            )
        })?;
        match response.status() {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                Err(Diagnostic::new(format!("the server answers {}", response.status()))
                    .help("check that the user may load into the table")
                    .into())
            }
            _ => Ok(response),
        }
    }

    async fn put(
        &self,
        url: &Url,
        batch: &Batch,
        label: &str,
        (body, length): (Body, usize),
    ) -> Result<Response> {
        let columns = QUOTE.list(&batch.columns);
        let mut headers = vec![
            ("label", label),
            ("format", "json"),
            ("strip_outer_array", "true"),
            ("strict_mode", "true"),
            ("max_filter_ratio", "0"),
        ];
        headers.extend(
            (batch.has_signs && self.settings.dialect == Dialect::Doris)
                .then(|| ("hidden_columns", Dialect::Doris.sign())),
        );
        // Without their names, StarRocks would put numbers of its own in an AUTO_INCREMENT column.
        headers.extend(
            (self.settings.dialect == Dialect::StarRocks).then_some(("columns", &*columns)),
        );
        let finish = |request: RequestBuilder| {
            let request = request
                .headers(self.settings.headers.clone())
                .header(EXPECT, "100-continue")
                .header(CONTENT_LENGTH, length);
            headers
                .into_iter()
                .fold(request, |request, (name, value)| request.header(name, value.as_bytes()))
                .body(body)
        };
        self.send(Method::PUT, url, finish).await
    }

    /// Sends all but the last byte, and that only once the server has begun the load and `consent` is given.
    async fn put_with_consent(
        &self,
        url: &Url,
        batch: &Batch,
        consent: &Consent<'_>,
    ) -> Result<Response> {
        let (mut most, (permit, permitted)) = (batch.body.clone(), oneshot::channel());
        let last = most.split_off(most.len() - 1);
        let parts =
            stream::iter([Ok(most)]).chain(stream::once(async { permitted.await.map(|()| last) }));
        let mut sending =
            pin!(self.put(url, batch, &batch.label, (Body::wrap_stream(parts), batch.body.len())));
        // A server that refuses the load answers before it has begun.
        tokio::select! {
            response = &mut sending => return response,
            begun = self.await_begin(batch) => begun?,
        }
        // This is not given up midway, since it shares the frontend's connection.
        consent().await?;
        // An error here means that the request has ended already.
        let _ = permit.send(());
        sending.await
    }

    /// Tries again under the same label after a fault that may pass.
    pub(crate) async fn load(&self, batch: &Batch, consent: Option<&Consent<'_>>) -> Result<()> {
        let mut failures = 0;
        loop {
            match self.attempt(batch, consent).await {
                Err(error) if !error.is::<Diagnostic>() && failures < self.settings.retries => {
                    tracing::warn!("{error:#}; loading {} again", batch.label);
                    tokio::time::sleep(Duration::from_millis(200 << failures.min(7))).await;
                    failures += 1;
                }
                result => return result.with_context(|| format!("cannot load {}", batch.table)),
            }
        }
    }

    async fn attempt(&self, batch: &Batch, consent: Option<&Consent<'_>>) -> Result<()> {
        let (path, Settings { frontends, backends, .. }) =
            ([&*batch.table.database, &batch.table.table, "_stream_load"], &self.settings);
        let mut url =
            self.loader.url(if backends.is_empty() { frontends } else { backends }, &path);
        if backends.is_empty() {
            // A frontend answers without reading the body, so it gets none. A proxy may pass that on as a load.
            let answer =
                self.put(&url, batch, &format!("{}_ask", batch.label), ("[]".into(), 2)).await?;
            url = redirect(&url, &answer)?.unwrap_or(url);
        }
        let response = match consent {
            Some(consent) => self.put_with_consent(&url, batch, consent).await?,
            None => {
                self.put(&url, batch, &batch.label, (batch.body.clone().into(), batch.body.len()))
                    .await?
            }
        };
        let (status, bytes) = (
            response.status(),
            response.bytes().await.map_err(|error| anyhow::Error::msg(reason(&error)))?,
        );
        let answer: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        let count = |name: &str| answer[name].as_u64().unwrap_or(0);
        let message = answer["Message"].as_str().or(answer["msg"].as_str()).unwrap_or_default();
        let left_out = count("NumberFilteredRows") + count("NumberUnselectedRows");
        match answer["Status"].as_str() {
            _ if left_out > 0 => {
                let help = answer["ErrorURL"]
                    .as_str()
                    .map_or(millrace_sql::MAKE_ROOM.into(), |url| format!("{url} says why"));
                Err(Diagnostic::new(format!(
                    "the server has filtered out {left_out} of {} rows: {message:.500}",
                    batch.rows
                ))
                .help(help)
                .into())
            }
            Some("Success" | "Publish Timeout")
                if count("NumberLoadedRows") != batch.rows as u64 =>
            {
                Err(Diagnostic::new(format!(
                    "the server has loaded {} of {} rows",
                    count("NumberLoadedRows"),
                    batch.rows
                ))
                .into())
            }
            Some("Success") => Ok(()),
            Some("Publish Timeout" | "Label Already Exists") => self.await_visible(batch).await,
            _ if message.to_lowercase().contains(KEY_TOO_LONG) => {
                let help = "set the sink's `primary-key-limit-size` to the backends' `primary_key_limit_size`";
                Err(Diagnostic::new("the server refuses a key as too long").help(help).into())
            }
            Some(state) => bail!("the load has the status {state}: {message:.500}"),
            None => bail!("the server answers {status}: {message:.500}"),
        }
    }

    /// `None` if the server's answer names none.
    async fn state(&self, database: &str, label: &str) -> Result<Option<String>> {
        let mut url = self.loader.url(&self.settings.frontends, &[database, "get_load_state"]);
        url.query_pairs_mut().append_pair("label", label);
        let mut response = self.send(Method::GET, &url, |request| request).await?;
        if let Some(leader) = redirect(&url, &response)? {
            response = self.send(Method::GET, &leader, |request| request).await?;
        }
        let answer: Value =
            serde_json::from_slice(&response.bytes().await.unwrap_or_default()).unwrap_or_default();
        Ok(answer["state"].as_str().or(answer["data"].as_str()).map(String::from))
    }

    /// Waits until the server knows of a load that is being sent.
    async fn await_begin(&self, batch: &Batch) -> Result<()> {
        let (started, mut pause) = (Instant::now(), Duration::from_millis(2));
        while !self.loader.is_buffered.load(Ordering::Relaxed) {
            tokio::time::sleep(pause).await;
            let state = self.state(&batch.table.database, &batch.label).await?;
            if state.is_some_and(|state| state == "VISIBLE" || UNDER_WAY.contains(&&*state)) {
                break;
            }
            if started.elapsed() > self.settings.connect_timeout {
                self.loader.is_buffered.store(true, Ordering::Relaxed);
                tracing::warn!(
                    "{} begins no load before it has all of it; turn off the request buffering of the proxy in \
                     front of it, or a load that the proxy holds may land after a later run's",
                    self.frontend.location
                );
            }
            pause = (pause * 2).min(Duration::from_millis(250));
        }
        Ok(())
    }

    /// Waits while a load is under way, and gives the state in which it has ended.
    pub(crate) async fn await_end(&self, database: &str, label: &str) -> Result<String> {
        let started = Instant::now();
        while started.elapsed() < self.settings.load_timeout {
            match self.state(database, label).await? {
                Some(state) if UNDER_WAY.contains(&&*state) => {
                    tokio::time::sleep(Duration::from_millis(250)).await
                }
                Some(state) => return Ok(state),
                // Only a database that is gone has no answer for a label.
                None if !self.frontend.has_database(database).await? => return Ok("UNKNOWN".into()),
                None => bail!("the server does not say what has become of the load {label}"),
            }
        }
        bail!("the load {label} has not ended within `sink.socket.timeout-ms`")
    }

    /// For a load that is committed and not visible yet, or that an earlier attempt has begun.
    async fn await_visible(&self, batch: &Batch) -> Result<()> {
        match &*self.await_end(&batch.table.database, &batch.label).await? {
            "VISIBLE" => Ok(()),
            state => bail!("the load's transaction is {state}"),
        }
    }
}
