//! A catalog in a SQLite file, laid out as Iceberg's JDBC catalog and pyiceberg's SQL catalog are.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use iceberg::spec::{
    FormatVersion, Schema, SortOrder, TableMetadata, TableMetadataBuildResult,
    TableMetadataBuilder, UnboundPartitionSpec,
};
use millrace_model::{Confinement, Diagnostic, Options, Setting, TableId};
use rusqlite::{Connection, OpenFlags, params_from_iter};
use tokio::task::block_in_place;
use uuid::Uuid;

use super::{Loaded, Metastore, URI, WAREHOUSE};
use crate::storage::{Storage, local_path, s3_path};

pub(super) const KEYS: &[&str] = &["catalog.properties.name"];

const CREATE: &str = "CREATE TABLE IF NOT EXISTS iceberg_tables (catalog_name VARCHAR(255) NOT NULL, \
    table_namespace VARCHAR(255) NOT NULL, table_name VARCHAR(255) NOT NULL, metadata_location VARCHAR(1000), \
    previous_metadata_location VARCHAR(1000), iceberg_type VARCHAR(5), PRIMARY KEY (catalog_name, table_namespace, table_name)); \
    CREATE TABLE IF NOT EXISTS iceberg_namespace_properties (catalog_name VARCHAR(255) NOT NULL, namespace VARCHAR(255) NOT NULL, \
    property_key VARCHAR(255) NOT NULL, property_value VARCHAR(1000), PRIMARY KEY (catalog_name, namespace, property_key))";
const ONE_TABLE: &str = "WHERE catalog_name = ?1 AND table_namespace = ?2 AND table_name = ?3";

pub(super) struct Sql {
    file: PathBuf,
    name: String,
    warehouse: String,
    storage: Arc<Storage>,
}

impl Sql {
    pub(super) fn new(options: &Options, storage: Arc<Storage>) -> Result<Self> {
        let path = |setting: &Setting, value: &str| -> Result<_> {
            if value.contains("://") || value.starts_with("jdbc:") {
                let expected = if setting.key == URI {
                    "of the form `sqlite:FILE`"
                } else {
                    "a local path, or one in `s3://`"
                };
                return Err(setting
                    .invalid(expected)
                    .help("for any other, use a `rest` catalog")
                    .into());
            }
            Ok(std::path::absolute(Confinement::join(
                &options.base(),
                &Setting { value: value.into(), ..setting.clone() },
            )?)?)
        };
        let warehouse = options.required(WAREHOUSE)?;
        let folder = s3_path(&warehouse.value)
            .is_none()
            .then(|| path(warehouse, local_path(&warehouse.value)))
            .transpose()?;
        let file = match (options.get(URI), &folder) {
            (Some(uri), _) => {
                let starts = ["jdbc:sqlite:", "sqlite:///", "sqlite:"];
                path(
                    uri,
                    starts
                        .iter()
                        .find_map(|start| uri.value.strip_prefix(start))
                        .unwrap_or(&uri.value),
                )?
            }
            (None, Some(folder)) => folder.join("catalog.db"),
            (None, None) => {
                let refusal =
                    Diagnostic::new("a warehouse in S3 needs a local file for its catalog");
                return Err(refusal
                    .help(format!("add `{URI}: sqlite:catalog.db`"))
                    .at(warehouse.location)
                    .into());
            }
        };
        let warehouse =
            folder.map_or(warehouse.value.clone(), |folder| format!("file://{}", folder.display()));
        let name = options.text(KEYS[0]).unwrap_or("default").into();
        Ok(Sql { file, name, warehouse: warehouse.trim_end_matches('/').into(), storage })
    }

    fn connect<T>(
        &self,
        flags: OpenFlags,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T> {
        let worked = block_in_place(|| {
            let connection =
                Connection::open_with_flags(&self.file, OpenFlags::SQLITE_OPEN_READ_WRITE | flags)?;
            connection.busy_timeout(Duration::from_secs(60))?;
            work(&connection)
        });
        worked.with_context(|| format!("cannot use the catalog {}", self.file.display()))
    }

    /// The catalog's name is the first parameter.
    fn select(&self, query: &str, parameters: &[&str]) -> Result<Vec<[String; 2]>> {
        if !self.file.exists() {
            return Ok(Vec::new());
        }
        self.connect(OpenFlags::empty(), |connection| {
            match connection.table_exists(None, "iceberg_tables")? {
                false => Ok(Vec::new()),
                true => connection
                    .prepare(query)?
                    .query_map(params_from_iter([&*self.name].iter().chain(parameters)), |row| {
                        Ok([row.get(0)?, row.get(1)?])
                    })?
                    .collect(),
            }
        })
    }

    /// Whether it has changed a row.
    fn execute(&self, statement: &str, parameters: &[&str]) -> Result<bool> {
        let parameters = [&*self.name].into_iter().chain(parameters.iter().copied());
        self.connect(OpenFlags::empty(), |connection| {
            Ok(connection.execute(statement, params_from_iter(parameters))? > 0)
        })
    }

    fn create_namespace(&self, name: &str) -> Result<()> {
        self.file.parent().map(std::fs::create_dir_all).transpose()?;
        self.connect(OpenFlags::SQLITE_OPEN_CREATE, |connection| connection.execute_batch(CREATE))?;
        self.execute(
            "INSERT OR IGNORE INTO iceberg_namespace_properties VALUES (?1, ?2, 'exists', 'true')",
            &[name],
        )
        .map(drop)
    }

    async fn write(&self, metadata: &TableMetadata, previous: Option<&str>) -> Result<String> {
        let number = previous
            .and_then(|file| file.rsplit('/').next()?.split('-').next()?.parse().ok())
            .map_or(0, |last: u64| last + 1);
        let file = format!(
            "{}/metadata/{number:05}-{}.metadata.json",
            metadata.location(),
            Uuid::new_v4()
        );
        self.storage.write(&file, serde_json::to_vec(metadata)?).await?;
        Ok(file)
    }
}

#[async_trait]
impl Metastore for Sql {
    fn location(&self) -> String {
        format!("Iceberg at {}", self.file.display())
    }

    async fn list(&self) -> Result<BTreeMap<String, Vec<String>>> {
        let mut namespaces = BTreeMap::<_, Vec<_>>::new();
        for [namespace, table] in self.select("SELECT table_namespace, table_name FROM iceberg_tables WHERE catalog_name = ?1 ORDER BY 2", &[])? {
            namespaces.entry(namespace).or_default().push(table);
        }
        Ok(namespaces)
    }

    async fn load(&self, id: &TableId) -> Result<Option<Loaded>> {
        let found = self.select(
            &format!("SELECT metadata_location, '' FROM iceberg_tables {ONE_TABLE}"),
            &[&id.database, &id.table],
        )?;
        let Some([file, _]) = found.into_iter().next() else { return Ok(None) };
        let metadata = serde_json::from_slice(&self.storage.read(&file).await?)
            .with_context(|| format!("cannot read {file}"))?;
        Ok(Some(Loaded {
            id: id.clone(),
            metadata,
            file: Some(file),
            storage: self.storage.clone(),
        }))
    }

    async fn create(
        &self,
        id: &TableId,
        schema: Schema,
        spec: UnboundPartitionSpec,
        properties: HashMap<String, String>,
    ) -> Result<()> {
        // A renamed table keeps its folder, so a later one of its old name needs another.
        let plain = |name: &str| {
            name.replace(
                |character: char| !character.is_ascii_alphanumeric() && character != '-',
                "_",
            )
        };
        let folder = format!(
            "{}/{:.64}/{:.64}-{:.8}",
            self.warehouse,
            plain(&id.database),
            plain(&id.table),
            Uuid::new_v4().to_string()
        );
        let built = TableMetadataBuilder::new(
            schema,
            spec,
            SortOrder::unsorted_order(),
            folder,
            FormatVersion::V2,
            properties,
        )?
        .build()?;
        let file = self.write(&built.metadata, None).await?;
        self.create_namespace(&id.database)?;
        let insert = "INSERT OR IGNORE INTO iceberg_tables (catalog_name, table_namespace, table_name, metadata_location) VALUES (?1, ?2, ?3, ?4)";
        if !self.execute(insert, &[&id.database, &id.table, &file])? {
            self.storage.discard(vec![file]).await;
        }
        Ok(())
    }

    async fn commit(&self, base: &Loaded, change: TableMetadataBuildResult) -> Result<bool> {
        let (Loaded { id, file: previous, .. }, metadata) = (base, &change.metadata);
        let file = self.write(metadata, previous.as_deref()).await?;
        let update = format!(
            "UPDATE iceberg_tables SET metadata_location = ?4, previous_metadata_location = ?5 {ONE_TABLE} AND metadata_location = ?5"
        );
        let is_committed = self.execute(
            &update,
            &[&id.database, &id.table, &file, previous.as_deref().unwrap_or_default()],
        )?;
        let tidies = metadata
            .properties()
            .get("write.metadata.delete-after-commit.enabled")
            .is_some_and(|value| value == "true");
        let expired = change
            .expired_metadata_logs
            .into_iter()
            .map(|log| log.metadata_file)
            .filter(|_| tidies);
        self.storage.discard(if is_committed { expired.collect() } else { vec![file] }).await;
        Ok(is_committed)
    }

    async fn remove(&self, id: &TableId) -> Result<()> {
        self.execute(&format!("DELETE FROM iceberg_tables {ONE_TABLE}"), &[&id.database, &id.table])
            .map(drop)
    }

    async fn rename(&self, from: &TableId, to: &TableId) -> Result<()> {
        self.create_namespace(&to.database)?;
        let update =
            format!("UPDATE iceberg_tables SET table_namespace = ?4, table_name = ?5 {ONE_TABLE}");
        self.execute(&update, &[&from.database, &from.table, &to.database, &to.table]).map(drop)
    }
}
