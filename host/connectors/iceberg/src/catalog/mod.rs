//! What knows each table's current metadata.

mod rest;
mod rest_client;
mod sql;
mod vended;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use iceberg::spec::{
    Schema, TableMetadata, TableMetadataBuildResult, TableMetadataBuilder, UnboundPartitionSpec,
};
use millrace_model::{Diagnostic, Key, Options, TableId};

use crate::storage::Storage;

pub(crate) const TYPE: &str = "catalog.properties.type";
const URI: &str = "catalog.properties.uri";
pub(crate) const WAREHOUSE: &str = "catalog.properties.warehouse";
pub(crate) const KIND: Key<Kind> =
    Key::choice(TYPE, &[("rest", Kind::Rest), ("sql", Kind::Sql), ("jdbc", Kind::Sql)]);
pub(crate) const ADDRESSES: &[&str] = &[URI, WAREHOUSE, rest_client::TOKEN_URI];
pub(crate) const SECRETS: &[&str] = rest_client::SECRETS;

/// A REST catalog's warehouse is only a name.
pub(crate) fn output_key(options: &Options) -> Option<&'static str> {
    let is_rest = options.text(URI).is_some_and(|uri| uri.starts_with("http"));
    (!is_rest).then_some(WAREHOUSE)
}

/// A table as it was when it was read.
#[derive(Clone)]
pub(crate) struct Loaded {
    pub(crate) id: TableId,
    pub(crate) metadata: TableMetadata,
    pub(crate) file: Option<String>,
    /// How its files are reached. A catalog may give each table keys of its own.
    pub(crate) storage: Arc<Storage>,
}

impl Loaded {
    pub(crate) fn change(&self) -> TableMetadataBuilder {
        self.metadata.clone().into_builder(self.file.clone())
    }

    /// Sets the properties that differ from the table's, and removes those that are `None`.
    pub(crate) fn with_properties(
        &self,
        change: TableMetadataBuilder,
        properties: &HashMap<String, Option<String>>,
    ) -> Result<TableMetadataBuilder> {
        let (mut set, mut removed) = (HashMap::new(), Vec::new());
        // Some catalogs refuse to remove what is not there.
        for (key, value) in properties
            .iter()
            .filter(|(key, value)| self.metadata.properties().get(*key) != value.as_ref())
        {
            match value {
                Some(value) => drop(set.insert(key.clone(), value.clone())),
                None => removed.push(key.clone()),
            }
        }
        Ok(change.set_properties(set)?.remove_properties(&removed)?)
    }
}

#[async_trait]
pub(crate) trait Metastore: Send + Sync {
    fn location(&self) -> String;

    async fn list(&self) -> Result<BTreeMap<String, Vec<String>>>;

    async fn load(&self, id: &TableId) -> Result<Option<Loaded>>;

    /// With its namespace. A table that is there stays as it is.
    async fn create(
        &self,
        id: &TableId,
        schema: Schema,
        spec: UnboundPartitionSpec,
        properties: HashMap<String, String>,
    ) -> Result<()>;

    /// False if another writer has come first. After an error, it may have taken effect.
    async fn commit(&self, base: &Loaded, change: TableMetadataBuildResult) -> Result<bool>;

    /// Leaves its files.
    async fn remove(&self, id: &TableId) -> Result<()>;

    async fn rename(&self, from: &TableId, to: &TableId) -> Result<()>;
}

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Sql,
    Rest,
}

pub(crate) fn read_kind(options: &Options) -> Result<Kind, Diagnostic> {
    let named = options.get("catalog.properties.catalog-impl").or(options.get(TYPE));
    let Some(named) = named.filter(|setting| setting.key != TYPE || KIND.given(options).is_err())
    else {
        return KIND.read(options);
    };
    let name = named.value.to_lowercase();
    let advice = match () {
        _ if name.contains("hive") => {
            "turn on the metastore's Iceberg REST service, and use `rest`"
        }
        _ if name.contains("glue") => {
            "use `rest` with Glue's own endpoint, and `catalog.properties.rest.sigv4-enabled: true`"
        }
        _ if name.contains("hadoop") => {
            "use `sql`, which needs no server either and makes commits safe"
        }
        _ => "use `rest` or `sql`",
    };
    Err(Diagnostic::new(format!("the catalog `{:.100}` is not supported", named.value))
        .help(format!("for `{TYPE}`, {advice}"))
        .at(named.location))
}

pub(crate) fn keys(kind: Kind) -> &'static [&'static str] {
    match kind {
        Kind::Sql => sql::KEYS,
        Kind::Rest => rest_client::KEYS,
    }
}

pub(crate) async fn open(
    kind: Kind,
    options: &Options,
    storage: Arc<Storage>,
) -> Result<Box<dyn Metastore>> {
    Ok(match kind {
        Kind::Sql => Box::new(sql::Sql::new(options, storage)?),
        Kind::Rest => Box::new(rest::Rest::connect(options, &storage).await?),
    })
}
