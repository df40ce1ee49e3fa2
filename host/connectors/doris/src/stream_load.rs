//! One load, from its redirect to the moment that its rows are visible.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use millrace_model::{Diagnostic, TableId};
use millrace_net::{Http, reason};
use reqwest::header::{EXPECT, LOCATION};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use serde_json::Value;

use crate::settings::Settings;
use crate::{Cluster, Dialect};

pub(crate) struct Loader {
    http: Http,
    turn: AtomicUsize,
}

/// Rows in a JSON array.
pub(crate) struct Batch<'a> {
    pub(crate) table: &'a TableId,
    /// The server loads a label once, however often it comes.
    pub(crate) label: String,
    pub(crate) body: Bytes,
    pub(crate) rows: usize,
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
        Ok(Loader { http, turn: AtomicUsize::new(0) })
    }

    /// On each of `servers` in turn.
    fn url(&self, servers: &[Url], path: &[&str]) -> Url {
        let mut url = servers[self.turn.fetch_add(1, Ordering::Relaxed) % servers.len()].clone();
        url.path_segments_mut()
            .iter_mut()
            .for_each(|segments| _ = segments.pop_if_empty().push("api").extend(path));
        url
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
        batch: &Batch<'_>,
        label: &str,
        body: Bytes,
    ) -> Result<Response> {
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
        let finish = |request: RequestBuilder| {
            let request =
                request.headers(self.settings.headers.clone()).header(EXPECT, "100-continue");
            headers
                .into_iter()
                .fold(request, |request, (name, value)| request.header(name, value))
                .body(body)
        };
        self.send(Method::PUT, url, finish).await
    }

    /// Tries again under the same label after a fault that may pass.
    pub(crate) async fn load(&self, batch: &Batch<'_>) -> Result<()> {
        let mut failures = 0;
        loop {
            match self.attempt(batch).await {
                Err(error) if !error.is::<Diagnostic>() && failures < self.settings.retries => {
                    tracing::warn!("{error:#}; loading {} again", batch.label);
                    tokio::time::sleep(Duration::from_millis(200 << failures.min(7))).await;
                    failures += 1;
                }
                result => return result.with_context(|| format!("cannot load {}", batch.table)),
            }
        }
    }

    async fn attempt(&self, batch: &Batch<'_>) -> Result<()> {
        let (path, Settings { frontends, backends, .. }) =
            ([&*batch.table.database, &batch.table.table, "_stream_load"], &self.settings);
        let mut url =
            self.loader.url(if backends.is_empty() { frontends } else { backends }, &path);
        if backends.is_empty() {
            // A frontend answers without reading the body, so it gets none. A proxy may pass that on as a load.
            let answer = self
                .put(&url, batch, &format!("{}_ask", batch.label), Bytes::from_static(b"[]"))
                .await?;
            url = redirect(&url, &answer)?.unwrap_or(url);
        }
        let response = self.put(&url, batch, &batch.label, batch.body.clone()).await?;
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
            Some(state) => bail!("the load has the status {state}: {message:.500}"),
            None => bail!("the server answers {status}: {message:.500}"),
        }
    }

    /// For a load that is committed and not visible yet, or that an earlier attempt has begun.
    async fn await_visible(&self, batch: &Batch<'_>) -> Result<()> {
        let started = Instant::now();
        while started.elapsed() < self.settings.load_timeout {
            let mut url = self
                .loader
                .url(&self.settings.frontends, &[&batch.table.database, "get_load_state"]);
            url.query_pairs_mut().append_pair("label", &batch.label);
            let mut response = self.send(Method::GET, &url, |request| request).await?;
            if let Some(leader) = redirect(&url, &response)? {
                response = self.send(Method::GET, &leader, |request| request).await?;
            }
            let answer: Value = serde_json::from_slice(&response.bytes().await.unwrap_or_default())
                .unwrap_or_default();
            match answer["state"].as_str().or(answer["data"].as_str()) {
                Some("VISIBLE") => return Ok(()),
                Some("PREPARE" | "PREPARED" | "PRECOMMITTED" | "COMMITTED") => {
                    tokio::time::sleep(Duration::from_millis(250)).await
                }
                state => bail!("the load's transaction is {}", state.unwrap_or("unknown")),
            }
        }
        bail!("the load's rows have not become visible")
    }
}
