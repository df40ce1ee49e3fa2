//! A catalog that speaks Iceberg's REST protocol.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use iceberg::TableRequirement;
use iceberg::spec::{MAIN_BRANCH, Schema, TableMetadataBuildResult, UnboundPartitionSpec};
use millrace_model::{Options, TableId};
use reqwest::{Method, StatusCode, Url};
use serde_json::{Value, json};

use super::rest_client::RestClient;
use super::vended::Vending;
use super::{Loaded, Metastore};
use crate::storage::Storage;

pub(super) struct Rest {
    client: Arc<RestClient>,
    vending: Vending,
}

fn identifier(id: &TableId) -> Value {
    json!({ "namespace": [id.database], "name": id.table })
}

impl Rest {
    pub(super) async fn connect(options: &Options, storage: &Storage) -> Result<Self> {
        let (client, settings) = RestClient::connect(options, storage).await?;
        let client = Arc::new(client);
        Ok(Rest { vending: Vending::new(client.clone(), storage.with(&settings)?), client })
    }

    /// Says whether there was no conflict.
    async fn post(&self, url: Url, body: Value) -> Result<bool> {
        Ok(self
            .client
            .send(Method::POST, url, Some(body), Some(StatusCode::CONFLICT))
            .await?
            .is_some())
    }

    fn table(&self, id: &TableId) -> Url {
        self.client.url(&["namespaces", &id.database, "tables", &id.table])
    }

    async fn create_namespace(&self, name: &str) -> Result<()> {
        // A user who may create tables need not be allowed to create namespaces.
        if self
            .client
            .send(
                Method::GET,
                self.client.url(&["namespaces", name]),
                None,
                Some(StatusCode::NOT_FOUND),
            )
            .await?
            .is_none()
        {
            self.post(
                self.client.url(&["namespaces"]),
                json!({ "namespace": [name], "properties": {} }),
            )
            .await?;
        }
        Ok(())
    }

    /// The `field` of every page.
    async fn pages(&self, path: &[&str], field: &str) -> Result<Vec<Value>> {
        let (mut items, mut url) = (Vec::new(), self.client.url(path));
        loop {
            let page =
                self.client.send(Method::GET, url.clone(), None, None).await?.unwrap_or_default();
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
        self.client.location.clone()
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
        let Some(mut answer) = self
            .client
            .send(Method::GET, self.table(id), None, Some(StatusCode::NOT_FOUND))
            .await?
        else {
            return Ok(None);
        };
        let metadata = serde_json::from_value(answer["metadata"].take())
            .with_context(|| format!("cannot read the metadata of {id}"))?;
        Ok(Some(Loaded {
            id: id.clone(),
            metadata,
            file: answer["metadata-location"].as_str().map(String::from),
            storage: self.vending.storage(self.table(id), &answer)?,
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
        // Java's catalogs want the ids of the spec and of its fields.
        let spec = spec.bind(schema.clone())?;
        let request = json!({ "name": id.table, "schema": schema, "partition-spec": spec, "properties": properties, "stage-create": false });
        self.post(self.client.url(&["namespaces", &id.database, "tables"]), request).await.map(drop)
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
        let mut updates = Vec::from_iter(change.changes.iter().map(|update| json!(update)));
        // Without it, Java's catalogs refuse a schema that has lost its newest column.
        for update in updates.iter_mut().filter(|update| update["action"] == "add-schema") {
            update["last-column-id"] = change.metadata.last_column_id().into();
        }
        let request = json!({ "identifier": identifier(id), "requirements": requirements, "updates": updates });
        self.post(self.table(id), request).await
    }

    async fn remove(&self, id: &TableId) -> Result<()> {
        Ok(self
            .client
            .send(Method::DELETE, self.table(id), None, Some(StatusCode::NOT_FOUND))
            .await
            .map(drop)?)
    }

    async fn rename(&self, from: &TableId, to: &TableId) -> Result<()> {
        self.create_namespace(&to.database).await?;
        let request = json!({ "source": identifier(from), "destination": identifier(to) });
        Ok(self
            .client
            .send(Method::POST, self.client.url(&["tables", "rename"]), Some(request), None)
            .await
            .map(drop)?)
    }
}
