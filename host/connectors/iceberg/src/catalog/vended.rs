//! The settings and keys for S3 that a REST catalog sends with each table.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use async_trait::async_trait;
use millrace_net::AwsIdentity;
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use reqwest::{Method, Url};
use serde_json::Value;

use super::rest_client::{RestClient, properties};
use crate::storage::{Properties, Storage};

/// Keys are asked for again this long before they expire.
const RENEWAL_MARGIN: Duration = Duration::from_secs(300);
/// For temporary keys that come without their expiry. AWS gives none for under a quarter of an hour.
const USUAL_LIFETIME: Duration = Duration::from_secs(900);

/// A table's settings by the start of the locations that they are for. The empty one is for all others.
type Grants = Vec<(String, Properties)>;

pub(super) struct Vending {
    client: Arc<RestClient>,
    usual: Arc<Storage>,
    /// What each table has last come with. Its clients, and so their connections, are used again.
    latest: Mutex<HashMap<Url, (Grants, Arc<Storage>)>>,
}

fn grants(table: &Value) -> Grants {
    let mut config = properties(&table["config"]);
    config.retain(|name, _| name.starts_with("s3.") || name.starts_with("client."));
    let credentials = table["storage-credentials"].as_array().into_iter().flatten();
    let prefixed = credentials.filter_map(|credential| {
        let prefix = credential["prefix"].as_str().filter(|prefix| prefix.starts_with("s3"))?;
        let mut settings = config.clone();
        // A token in `config` belongs to the keys there.
        settings.retain(|name, _| !name.starts_with("s3.session-token"));
        settings.extend(properties(&credential["config"]));
        Some((prefix.to_owned(), settings))
    });
    [(String::new(), config.clone())].into_iter().chain(prefixed).collect()
}

impl Vending {
    pub(super) fn new(client: Arc<RestClient>, usual: Storage) -> Self {
        Vending { client, usual: usual.into(), latest: Mutex::default() }
    }

    /// `table` is what the catalog has answered at `url`.
    pub(super) fn storage(&self, url: Url, table: &Value) -> Result<Arc<Storage>> {
        let grants = grants(table);
        if grants.iter().all(|(_, settings)| settings.is_empty()) {
            return Ok(self.usual.clone());
        }
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, storage)) = latest.get(&url).filter(|(known, _)| *known == grants) {
            return Ok(storage.clone());
        }
        let open = |(prefix, settings): &(String, Properties)| {
            let mut storage = self.usual.with(settings)?;
            if let (Some(keys), Ok(identity)) = (temporary_keys(settings), &mut storage.s3.identity)
            {
                let (client, url, prefix) = (self.client.clone(), url.clone(), prefix.clone());
                identity.renew_by(Arc::new(RenewedKeys {
                    client,
                    url,
                    prefix,
                    current: keys.into(),
                }));
            }
            anyhow::Ok(storage)
        };
        let mut storage = open(&grants[0])?;
        for grant in &grants[1..] {
            storage.add_prefix(grant.0.clone(), open(grant)?);
        }
        let storage = Arc::new(storage);
        latest.insert(url, (grants, storage.clone()));
        Ok(storage)
    }
}

/// With when to ask for new ones. `None` for keys that last.
fn temporary_keys(settings: &Properties) -> Option<(Arc<AwsCredential>, SystemTime)> {
    let get = |name: &str| settings.get(name).map(String::as_str);
    let (token, expiry) = (get("s3.session-token"), get("s3.session-token-expires-at-ms"));
    token.or(expiry)?;
    let keys =
        AwsIdentity::keys(get("s3.access-key-id")?, get("s3.secret-access-key")?, token).ok()?;
    let expiry = expiry
        .and_then(|millis| UNIX_EPOCH.checked_add(Duration::from_millis(millis.parse().ok()?)));
    let left = expiry.map_or(USUAL_LIFETIME, |expiry| {
        expiry.duration_since(SystemTime::now()).unwrap_or_default()
    });
    Some((keys.into(), SystemTime::now() + left - RENEWAL_MARGIN.min(left / 2)))
}

/// Temporary keys, which a copy of many hours outlasts. Loading the table again brings new ones.
struct RenewedKeys {
    client: Arc<RestClient>,
    url: Url,
    prefix: String,
    current: tokio::sync::Mutex<(Arc<AwsCredential>, SystemTime)>,
}

impl fmt::Debug for RenewedKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the keys of {}", self.url.path())
    }
}

impl RenewedKeys {
    async fn current(&self) -> Result<Arc<AwsCredential>> {
        let mut current = self.current.lock().await;
        if SystemTime::now() >= current.1 {
            let table = self.client.send(Method::GET, self.url.clone(), None, None).await?;
            let grant = grants(&table.unwrap_or_default())
                .into_iter()
                .find(|(prefix, _)| *prefix == self.prefix);
            *current = grant
                .and_then(|(_, settings)| temporary_keys(&settings))
                .context("the catalog gives no new keys")?;
        }
        Ok(current.0.clone())
    }
}

#[async_trait]
impl CredentialProvider for RenewedKeys {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let failure = |error: anyhow::Error| object_store::Error::Generic {
            store: "S3",
            source: error.into(),
        };
        self.current().await.map_err(failure)
    }
}
