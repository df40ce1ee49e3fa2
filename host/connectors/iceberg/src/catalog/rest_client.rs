//! Requests to a REST catalog: its address and settings, and the ways to log in.

use std::time::Duration;

use anyhow::Result;
use millrace_model::{Diagnostic, Options, Setting};
use millrace_net::{AwsIdentity, Http, OAuthClient, S3Settings, below, plain_url, reason};
use object_store::aws::{AwsAuthorizer, AwsCredentialProvider};
use object_store::client::HttpRequest;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, Request, StatusCode, Url};
use serde_json::Value;

use super::{URI, WAREHOUSE};
use crate::storage::{self, Properties, Storage};

/// What stands before Iceberg's own name of a setting.
const CATALOG: &str = "catalog.properties.";
const TOKEN: &str = "catalog.properties.token";
const CREDENTIAL: &str = "catalog.properties.credential";
pub(super) const TOKEN_URI: &str = "catalog.properties.oauth2-server-uri";
const SCOPE: &str = "catalog.properties.scope";
const PREFIX: &str = "catalog.properties.prefix";
const SIGNS: &str = "catalog.properties.rest.sigv4-enabled";
const SIGNING_NAME: &str = "catalog.properties.rest.signing-name";
const SIGNING_REGION: &str = "catalog.properties.rest.signing-region";
const ACCESS_KEY: &str = "catalog.properties.rest.access-key-id";
const SECRET_KEY: &str = "catalog.properties.rest.secret-access-key";
const ASKS_FOR_KEYS: &str = "catalog.properties.vended-credentials-enabled";
pub(super) const SECRETS: &[&str] = &[TOKEN, CREDENTIAL, ACCESS_KEY, SECRET_KEY];
pub(super) const KEYS: &[&str] = &[
    TOKEN,
    CREDENTIAL,
    TOKEN_URI,
    SCOPE,
    PREFIX,
    SIGNS,
    SIGNING_NAME,
    SIGNING_REGION,
    ACCESS_KEY,
    SECRET_KEY,
    ASKS_FOR_KEYS,
];
/// The protocol's status for a token that has expired.
const AUTHENTICATION_TIMEOUT: u16 = 419;

pub(super) struct RestClient {
    pub(super) location: String,
    http: Http,
    /// With the version and the prefix.
    base: Url,
    login: Login,
    asks_for_keys: bool,
}

enum Login {
    None,
    Token(String),
    OAuth(Box<OAuthClient>),
    SigV4 { keys: AwsCredentialProvider, service: String, region: String },
}

/// The texts of a JSON object.
pub(super) fn properties(object: &Value) -> Properties {
    let fields = object.as_object().into_iter().flatten();
    fields.filter_map(|(name, value)| Some((name.clone(), value.as_str()?.into()))).collect()
}

impl Login {
    async fn read(options: &Options, uri: &Url, s3: &S3Settings) -> Result<Self> {
        let signing = [SIGNING_NAME, SIGNING_REGION, ACCESS_KEY, SECRET_KEY];
        if options.flag(SIGNS)? == Some(true) {
            return Self::signing(options, s3).await;
        }
        if let Some(idle) = signing.iter().find_map(|key| options.get(key)) {
            let refusal = Diagnostic::new(format!("`{}` has no effect", idle.key));
            return Err(refusal.help(format!("set `{SIGNS}: true`")).at(idle.key_location).into());
        }
        let endpoint = options.parse(
            TOKEN_URI,
            "a URL such as `https://login.example.com/token`",
            plain_url,
        )?;
        Ok(match (options.text(CREDENTIAL), options.text(TOKEN)) {
            (Some(credential), _) => {
                let (id, secret) = credential.split_once(':').unwrap_or(("", credential));
                Login::OAuth(Box::new(OAuthClient::with_form(
                    endpoint.unwrap_or_else(|| below(uri, &["v1", "oauth", "tokens"])),
                    [id, secret, options.text(SCOPE).unwrap_or("catalog")],
                    format!("`{CREDENTIAL}` and `{SCOPE}`"),
                )))
            }
            (None, Some(token)) => Login::Token(token.trim().into()),
            (None, None) => Login::None,
        })
    }

    /// Without keys of its own, it signs as whoever reaches S3.
    async fn signing(options: &Options, s3: &S3Settings) -> Result<Self> {
        if let Some(idle) = options.get(TOKEN).or(options.get(CREDENTIAL)) {
            return Err(idle.invalid(format!("left out beside `{SIGNS}`")).into());
        }
        let identity = match options.get(ACCESS_KEY).or(options.get(SECRET_KEY)) {
            Some(_) => AwsIdentity::read(options, [ACCESS_KEY, SECRET_KEY]).await?,
            None => s3.identity.clone()?,
        };
        let name = |key, example: &str| {
            let expected = format!("a name such as `{example}`");
            options.parse(key, &expected, |text| S3Settings::is_name(text).then(|| text.to_owned()))
        };
        let region =
            name(SIGNING_REGION, "eu-west-1")?.or(s3.region.clone()).or(identity.region.clone());
        Ok(Login::SigV4 {
            region: match region {
                Some(region) => region,
                None => options.required(SIGNING_REGION)?.value.clone(),
            },
            service: name(SIGNING_NAME, "glue")?.unwrap_or("execute-api".into()),
            keys: identity.provider()?,
        })
    }
}

impl RestClient {
    /// Also gives the settings that count: the catalog's defaults, then the user's, then its overrides.
    pub(super) async fn connect(
        options: &Options,
        storage: &Storage,
    ) -> Result<(Self, Properties)> {
        let first = Self::new(options, storage).await?;
        let mut url = first.url(&["config"]);
        if let Some(warehouse) = options.text(WAREHOUSE) {
            url.query_pairs_mut().append_pair("warehouse", warehouse);
        }
        let config = first.send(Method::GET, url, None, None).await;
        let config = config.map_err(|error| error.at(options.location()))?.unwrap_or_default();

        let given = options.clone().take_prefixed(CATALOG).into_iter();
        let mut settings = properties(&config["defaults"]);
        settings.extend(given.map(|setting| (setting.key[CATALOG.len()..].into(), setting.value)));
        settings.extend(properties(&config["overrides"]));
        let location = options.location();
        let as_option = |(name, value): (&String, &String)| Setting {
            key: format!("{CATALOG}{name}"),
            value: value.clone(),
            key_location: location,
            location,
        };
        let merged = Options::new(
            "sink",
            location,
            options.base(),
            settings.iter().map(as_option).collect(),
        );
        let mut client = Self::new(&merged, storage).await?;
        if first.base.scheme() == "https" && client.base.scheme() != "https" {
            let problem = format!("{} sends its clients on to plain HTTP", first.location);
            let help = "correct the `uri` in the catalog's overrides";
            return Err(Diagnostic::new(problem).help(help).at(location).into());
        }
        // The sink's identity must not depend on where the catalog sends it today.
        client.location = first.location;
        if let Some(prefix) = merged.text(PREFIX).filter(|prefix| !prefix.is_empty()) {
            // It is encoded already.
            client.base.set_path(&format!("{}/{}", client.base.path(), prefix.trim_matches('/')));
        }
        // S3 Tables gives no keys, and its files are in the region that requests are signed for.
        if let (Login::SigV4 { region, .. }, None) = (&client.login, &storage.s3.region) {
            settings.entry("client.region".into()).or_insert_with(|| region.clone());
        }
        Ok((client, settings))
    }

    async fn new(options: &Options, storage: &Storage) -> Result<Self> {
        let uri = options.required(URI)?;
        let uri = plain_url(uri.value.trim())
            .ok_or_else(|| uri.invalid("a URL such as `https://catalog.example.com`"))?;
        Ok(RestClient {
            location: format!(
                "Iceberg at {}{}",
                uri.origin().ascii_serialization(),
                uri.path().trim_end_matches('/')
            ),
            http: Http::new(Duration::from_secs(10), Duration::from_secs(120)),
            base: below(&uri, &["v1"]),
            login: Login::read(options, &uri, &storage.s3).await?,
            asks_for_keys: options
                .flag(ASKS_FOR_KEYS)?
                .unwrap_or(options.get(storage::KEYS[2]).is_none()),
        })
    }

    pub(super) fn url(&self, path: &[&str]) -> Url {
        below(&self.base, path)
    }

    /// `None` for the status that is `expected` beside success.
    pub(super) async fn send(
        &self,
        method: Method,
        url: Url,
        body: Option<Value>,
        expected: Option<StatusCode>,
    ) -> Result<Option<Value>, Diagnostic> {
        let mut may_log_in_again = true;
        loop {
            let token = match &self.login {
                Login::OAuth(client) => Some(client.token().await?.text),
                Login::Token(token) => Some(token.clone()),
                Login::None | Login::SigV4 { .. } => None,
            };
            let (status, answer) =
                self.exchange(&method, &url, body.as_ref(), token.as_deref()).await?;
            let has_expired =
                status == StatusCode::UNAUTHORIZED || status.as_u16() == AUTHENTICATION_TIMEOUT;
            if let (Login::OAuth(client), Some(token)) = (&self.login, token)
                && has_expired
                && std::mem::take(&mut may_log_in_again)
            {
                client.forget(&token).await;
                continue;
            }
            // The second is where AWS says what is wrong with a signature.
            let message = answer["error"]["message"]
                .as_str()
                .or(answer["message"].as_str())
                .unwrap_or_default();
            // What follows there repeats the request's headers, with the session's token.
            let message = message.lines().next().unwrap_or_default();
            let refusal = Diagnostic::new(format!(
                "{} answers {status} for {}: {message:.500}",
                self.location,
                url.path()
            ));
            return match status {
                _ if status.is_success() => Ok(Some(answer)),
                _ if Some(status) == expected => Ok(None),
                _ if has_expired || status == StatusCode::FORBIDDEN => Err(refusal.help(match self.login {
                    Login::SigV4 { .. } => format!("check `{SIGNING_NAME}`, `{SIGNING_REGION}`, and the keys' rights"),
                    _ => format!("check `{TOKEN}` or `{CREDENTIAL}`, and its rights; for AWS, set `{SIGNS}: true`"),
                })),
                _ if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => Err(refusal.retryable()),
                _ => Err(refusal),
            };
        }
    }

    async fn exchange(
        &self,
        method: &Method,
        url: &Url,
        body: Option<&Value>,
        token: Option<&str>,
    ) -> Result<(StatusCode, Value), Diagnostic> {
        let unreachable = |error| {
            Diagnostic::new(format!("cannot reach {}: {}", self.location, reason(&error)))
                .help(format!("check `{URI}`"))
                .retryable()
        };
        let client = self.http.client(url).await?;
        let mut request = client.request(method.clone(), url.clone());
        if let Some(token) = token {
            request = request.bearer_auth(token);
        }
        if let Some(body) = body {
            request = request.header(CONTENT_TYPE, "application/json").body(body.to_string());
        }
        // Polaris, Lakekeeper and others send a table's keys only to a client that asks.
        if self.asks_for_keys {
            request = request.header("X-Iceberg-Access-Delegation", "vended-credentials");
        }
        let mut request = request.build().map_err(unreachable)?;
        self.sign(&mut request).await.map_err(|error| {
            Diagnostic::new(format!("cannot sign a request to {}: {error:#}", self.location))
                .retryable()
        })?;
        let response = client.execute(request).await.map_err(unreachable)?;
        let status = response.status();
        Ok((
            status,
            serde_json::from_slice(&response.bytes().await.map_err(unreachable)?)
                .unwrap_or_default(),
        ))
    }

    async fn sign(&self, request: &mut Request) -> Result<()> {
        let Login::SigV4 { keys, service, region } = &self.login else { return Ok(()) };
        let body = request.body().and_then(|body| body.as_bytes()).unwrap_or_default();
        let mut signed = HttpRequest::new(body.to_vec().into());
        *signed.method_mut() = request.method().clone();
        *signed.uri_mut() = request.url().as_str().parse()?;
        *signed.headers_mut() = request.headers().clone();
        AwsAuthorizer::new(&*keys.get_credential().await?, service, region)
            .try_authorize(&mut signed, None)?;
        *request.headers_mut() = signed.into_parts().0.headers;
        Ok(())
    }
}
