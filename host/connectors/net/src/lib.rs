//! Reaching hosts over HTTP and S3. In a confined process, only those that the tenant may.

mod aws_identity;
mod oauth;
mod s3;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use millrace_model::{Confinement, Diagnostic};
use reqwest::{Client, Url, redirect};
use tokio::sync::Mutex;

pub use self::aws_identity::AwsIdentity;
pub use self::oauth::{AccessToken, OAuthClient};
pub use self::s3::{S3Settings, upload, with_s3_keys};

/// In a confined process, the only addresses to connect to. The name must not be looked up again,
/// since the answer may have changed.
pub async fn admitted(host: &str, port: u16) -> Result<Option<Vec<SocketAddr>>, Diagnostic> {
    let Some(confinement) = Confinement::current() else { return Ok(None) };
    let host = host.trim_matches(['[', ']']);
    let found = tokio::net::lookup_host((host, port)).await;
    let found = found.map_err(|error| {
        Diagnostic::new(format!("cannot find the host {host}: {error}")).retryable()
    })?;
    confinement.admit(host, port, found).map(Some)
}

/// An `http` or `https` URL without a user, which could hold a secret.
pub fn plain_url(text: &str) -> Option<Url> {
    Url::parse(text)
        .ok()
        .filter(|url| ["http", "https"].contains(&url.scheme()) && !text.contains('@'))
}

/// What lies at the bottom of a request's failure. It holds no URL.
pub fn reason(error: &reqwest::Error) -> String {
    let causes = std::iter::successors(std::error::Error::source(error), |cause| cause.source());
    causes.last().map_or_else(|| "the request has failed".into(), ToString::to_string)
}

/// Clients that follow no redirect.
#[derive(Debug)]
pub struct Http {
    connect_timeout: Duration,
    read_timeout: Duration,
    /// By host and port.
    clients: Mutex<HashMap<(String, u16), Client>>,
}

impl Http {
    pub fn new(connect_timeout: Duration, read_timeout: Duration) -> Self {
        Http { connect_timeout, read_timeout, clients: Mutex::default() }
    }

    /// One for the host of `url`, and no other.
    pub async fn client(&self, url: &Url) -> Result<Client, Diagnostic> {
        let (host, port) =
            (url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or(0));
        let mut clients = self.clients.lock().await;
        if let Some(client) = clients.get(&(host.into(), port)) {
            return Ok(client.clone());
        }
        let mut builder = Client::builder().redirect(redirect::Policy::none());
        builder = builder.connect_timeout(self.connect_timeout).read_timeout(self.read_timeout);
        if let Some(addresses) = admitted(host, port).await? {
            builder = builder.no_proxy().resolve_to_addrs(host, &addresses);
        }
        let client = builder.build().map_err(|error| {
            Diagnostic::new(format!("cannot make an HTTP client: {}", reason(&error)))
        })?;
        Ok(clients.entry((host.into(), port)).or_insert(client).clone())
    }
}

/// `base` with these segments after its path, each of them escaped.
pub fn below(base: &Url, path: &[&str]) -> Url {
    let mut url = base.clone();
    url.path_segments_mut()
        .iter_mut()
        .for_each(|segments| _ = segments.pop_if_empty().extend(path));
    url
}
