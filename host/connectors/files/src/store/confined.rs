//! An HTTP client that reaches only the hosts that a tenant may. It follows no redirect.

use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

use async_trait::async_trait;
use millrace_model::Confinement;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use reqwest::{Client, Url, redirect};
use tokio::sync::Mutex;

pub(super) struct Confined {
    confinement: &'static Confinement,
    /// By host and port, each bound to the addresses that were admitted.
    clients: Mutex<HashMap<(String, u16), Client>>,
}

impl Confined {
    pub(super) fn new(confinement: &'static Confinement) -> Self {
        Confined { confinement, clients: Mutex::default() }
    }

    async fn client(&self, request: &HttpRequest) -> std::io::Result<Client> {
        // Read as the client will read it.
        let url = Url::parse(&request.uri().to_string()).map_err(std::io::Error::other)?;
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let (key, mut clients) = (
            (host.to_owned(), url.port_or_known_default().unwrap_or(0)),
            self.clients.lock().await,
        );
        if let Some(client) = clients.get(&key) {
            return Ok(client.clone());
        }
        let found = tokio::net::lookup_host((host, key.1)).await?;
        let admitted = self.confinement.admit(host, key.1, found).map_err(std::io::Error::other)?;
        let builder = Client::builder()
            .no_proxy()
            .redirect(redirect::Policy::none())
            .resolve_to_addrs(host, &admitted);
        let builder =
            builder.connect_timeout(Duration::from_secs(5)).read_timeout(Duration::from_secs(60));
        Ok(clients.entry(key).or_insert(builder.build().map_err(std::io::Error::other)?).clone())
    }
}

impl fmt::Debug for Confined {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Confined")
    }
}

impl HttpConnector for Confined {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Confined::new(self.confinement)))
    }
}

#[async_trait]
impl HttpService for Confined {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let client = self
            .client(&request)
            .await
            .map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))?;
        client.call(request).await
    }
}
