//! A catalog that speaks Iceberg's REST protocol.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use iceberg::TableRequirement;
use iceberg::spec::{MAIN_BRANCH, Schema, TableMetadataBuildResult, UnboundPartitionSpec};
use millrace_model::{Diagnostic, Options, TableId};
use millrace_net::{Http, plain_url, reason};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, RequestBuilder, StatusCode, Url};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::{Loaded, Metastore, URI, WAREHOUSE};

pub(super) const TOKEN: &str = "catalog.properties.token";
pub(super) const CREDENTIAL: &str = "catalog.properties.credential";
pub(super) const TOKEN_URI: &str = "catalog.properties.oauth2-server-uri";
const SCOPE: &str = "catalog.properties.scope";
const PREFIX: &str = "catalog.properties.prefix";
pub(super) const KEYS: &[&str] = &[TOKEN, CREDENTIAL, TOKEN_URI, SCOPE, PREFIX];

pub(super) struct Rest {
    http: Http,
    uri: Url,
    /// With the version and the prefix.
    base: Url,
    token: Mutex<Option<String>>,
    /// Where to ask for a token, and the form to ask with.
    login: Option<(Url, String)>,
}

fn below(base: &Url, path: &[&str]) -> Url {
    let mut url = base.clone();
    url.path_segments_mut()
        .iter_mut()
        .for_each(|segments| _ = segments.pop_if_empty().extend(path));
    url
}

fn identifier(id: &TableId) -> Value {
    json!({ "namespace": [id.database], "name": id.table })
}

impl Rest {
    pub(super) async fn connect(options: &Options) -> Result<Self> {
        let expected = "a URL such as `https://catalog.example.com`";
        let uri = options.required(URI)?;
        let uri = plain_url(uri.value.trim()).ok_or_else(|| uri.invalid(expected))?;
        let token_uri = options
            .parse(TOKEN_URI, expected, plain_url)?
            .unwrap_or_else(|| below(&uri, &["v1", "oauth", "tokens"]));
        let login = options.text(CREDENTIAL).map(|credential| {
            let (mut form, (client, secret)) =
                (token_uri.clone(), credential.split_once(':').unwrap_or(("", credential)));
            let pairs = [
                ("grant_type", "client_credentials"),
                ("client_id", client),
                ("client_secret", secret),
                ("scope", options.text(SCOPE).unwrap_or("catalog")),
            ];
            form.query_pairs_mut()
                .clear()
                .extend_pairs(pairs.iter().filter(|(_, value)| !value.is_empty()));
            (token_uri, form.query().unwrap_or_default().to_owned())
        });
        let (http, token) = (
            Http::new(Duration::from_secs(10), Duration::from_secs(120)),
            options.text(TOKEN).map(|token| token.trim().into()),
        );
        let mut rest = Rest { http, base: below(&uri, &["v1"]), uri, token: token.into(), login };

        let mut url = below(&rest.base, &["config"]);
        options
            .text(WAREHOUSE)
            .iter()
            .for_each(|warehouse| _ = url.query_pairs_mut().append_pair("warehouse", warehouse));
        let config = rest
            .send(Method::GET, url, None, None)
            .await
            .map_err(|error| error.at(options.location()))?
            .unwrap_or_default();
        if let Some(prefix) = config["overrides"]["prefix"]
            .as_str()
            .or(options.text(PREFIX))
            .or(config["defaults"]["prefix"].as_str())
        {
            // It is encoded already.
            rest.base.set_path(&format!("{}/{}", rest.base.path(), prefix.trim_matches('/')));
        }
        Ok(rest)
    }

    async fn exchange(&self, request: RequestBuilder) -> Result<(StatusCode, Value), Diagnostic> {
        let unreachable = |error| {
            Diagnostic::new(format!("cannot reach {}: {}", self.location(), reason(&error)))
                .help(format!("check `{URI}`"))
                .retryable()
        };
        let response = request.send().await.map_err(unreachable)?;
        Ok((
            response.status(),
            serde_json::from_slice(&response.bytes().await.map_err(unreachable)?)
                .unwrap_or_default(),
        ))
    }

    async fn token(&self, is_stale: bool) -> Result<Option<String>, Diagnostic> {
        let mut token = self.token.lock().await;
        if let Some((url, form)) = self.login.as_ref().filter(|_| is_stale || token.is_none()) {
            let request = self
                .http
                .client(url)
                .await?
                .post(url.clone())
                .header(CONTENT_TYPE, "application/x-www-form-urlencoded");
            let (status, answer) = self.exchange(request.body(form.clone())).await?;
            let refused = || {
                Diagnostic::new(format!("{} gives no token: {status}", self.location()))
                    .help(format!("check `{CREDENTIAL}` and `{SCOPE}`"))
            };
            *token = Some(answer["access_token"].as_str().ok_or_else(refused)?.into());
        }
        Ok(token.clone())
    }

    /// `None` for the status that is `expected` beside success.
    async fn send(
        &self,
        method: Method,
        url: Url,
        body: Option<Value>,
        expected: Option<StatusCode>,
    ) -> Result<Option<Value>, Diagnostic> {
        let mut is_stale = false;
        loop {
            let mut request = self.http.client(&url).await?.request(method.clone(), url.clone());
            if let Some(token) = self.token(is_stale).await? {
                request = request.bearer_auth(token);
            }
            if let Some(body) = &body {
                request = request.header(CONTENT_TYPE, "application/json").body(body.to_string());
            }
            let (status, answer) = self.exchange(request).await?;
            let message = answer["error"]["message"].as_str().unwrap_or_default();
            let refusal = Diagnostic::new(format!(
                "{} answers {status} for {}: {message:.500}",
                self.location(),
                url.path()
            ));
            return match status {
                _ if status.is_success() => Ok(Some(answer)),
                _ if Some(status) == expected => Ok(None),
                StatusCode::UNAUTHORIZED
                    if self.login.is_some() && !std::mem::replace(&mut is_stale, true) =>
                {
                    continue;
                }
                StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                    Err(refusal.help(format!("check `{TOKEN}` or `{CREDENTIAL}`, and its rights")))
                }
                _ if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
                    Err(refusal.retryable())
                }
                _ => Err(refusal),
            };
        }
    }

    /// Says whether there was no conflict.
    async fn post(&self, url: Url, body: Value) -> Result<bool> {
        Ok(self.send(Method::POST, url, Some(body), Some(StatusCode::CONFLICT)).await?.is_some())
    }

    fn table(&self, id: &TableId) -> Url {
        below(&self.base, &["namespaces", &id.database, "tables", &id.table])
    }

    async fn create_namespace(&self, name: &str) -> Result<()> {
        // A user who may create tables need not be allowed to create namespaces.
        if self
            .send(
                Method::GET,
                below(&self.base, &["namespaces", name]),
                None,
                Some(StatusCode::NOT_FOUND),
            )
            .await?
            .is_none()
        {
            self.post(
                below(&self.base, &["namespaces"]),
                json!({ "namespace": [name], "properties": {} }),
            )
            .await?;
        }
        Ok(())
    }

    /// The `field` of every page.
    async fn pages(&self, path: &[&str], field: &str) -> Result<Vec<Value>> {
        let (mut items, mut url) = (Vec::new(), below(&self.base, path));
        loop {
            let page = self.send(Method::GET, url.clone(), None, None).await?.unwrap_or_default();
            items.extend(page[field].as_array().into_iter().flatten().cloned());
            let Some(next) = page["next-page-token"].as_str().filter(|token| !token.is_empty())
            else {
                return Ok(items);
            };
            url.query_pairs_mut().clear().append_pair("pageToken", next);
        }
    }
}

#[async_trait]
impl Metastore for Rest {
    fn location(&self) -> String {
        format!(
            "Iceberg at {}{}",
            self.uri.origin().ascii_serialization(),
            self.uri.path().trim_end_matches('/')
        )
    }

    async fn list(&self) -> Result<BTreeMap<String, Vec<String>>> {
        let mut namespaces = BTreeMap::new();
        for name in self
            .pages(&["namespaces"], "namespaces")
            .await?
            .iter()
            .filter_map(|parts| parts[0].as_str())
        {
            let tables = self.pages(&["namespaces", name, "tables"], "identifiers").await?;
            namespaces.insert(
                name.into(),
                tables
                    .iter()
                    .filter_map(|table| table["name"].as_str().map(String::from))
                    .collect(),
            );
        }
        Ok(namespaces)
    }

    async fn load(&self, id: &TableId) -> Result<Option<Loaded>> {
        let Some(mut answer) =
            self.send(Method::GET, self.table(id), None, Some(StatusCode::NOT_FOUND)).await?
        else {
            return Ok(None);
        };
        let metadata = serde_json::from_value(answer["metadata"].take())
            .with_context(|| format!("cannot read the metadata of {id}"))?;
        Ok(Some(Loaded {
            id: id.clone(),
            metadata,
            file: answer["metadata-location"].as_str().map(String::from),
        }))
    }

    async fn create(
        &self,
        id: &TableId,
        schema: Schema,
        spec: UnboundPartitionSpec,
        mut properties: HashMap<String, String>,
    ) -> Result<()> {
        self.create_namespace(&id.database).await?;
        properties.insert("format-version".into(), "2".into());
        let request = json!({ "name": id.table, "schema": schema, "partition-spec": spec, "properties": properties, "stage-create": false });
        self.post(below(&self.base, &["namespaces", &id.database, "tables"]), request)
            .await
            .map(drop)
    }

    async fn commit(
        &self,
        Loaded { id, metadata, .. }: &Loaded,
        change: TableMetadataBuildResult,
    ) -> Result<bool> {
        let requirements = [
            TableRequirement::UuidMatch { uuid: metadata.uuid() },
            TableRequirement::RefSnapshotIdMatch {
                r#ref: MAIN_BRANCH.into(),
                snapshot_id: metadata.current_snapshot_id(),
            },
            TableRequirement::CurrentSchemaIdMatch {
                current_schema_id: metadata.current_schema_id(),
            },
            TableRequirement::LastAssignedFieldIdMatch {
                last_assigned_field_id: metadata.last_column_id(),
            },
        ];
        self.post(self.table(id), json!({ "identifier": identifier(id), "requirements": requirements, "updates": change.changes })).await
    }

    async fn remove(&self, id: &TableId) -> Result<()> {
        Ok(self
            .send(Method::DELETE, self.table(id), None, Some(StatusCode::NOT_FOUND))
            .await
            .map(drop)?)
    }

    async fn rename(&self, from: &TableId, to: &TableId) -> Result<()> {
        self.create_namespace(&to.database).await?;
        let request = json!({ "source": identifier(from), "destination": identifier(to) });
        Ok(self
            .send(Method::POST, below(&self.base, &["tables", "rename"]), Some(request), None)
            .await
            .map(drop)?)
    }
}
