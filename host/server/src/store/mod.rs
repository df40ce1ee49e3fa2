//! The server's records, as JSON by kind, tenant and name, in SQLite or PostgreSQL.

mod postgres;
mod sqlite;

use std::path::Path;

use anyhow::{Context, Result};
use millrace_model::Diagnostic;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::postgres::Postgres;
use self::sqlite::Sqlite;

/// Each takes the store from the format of its index to the next. Only ever add to the list.
/// `$NAME` is the type of text that sorts by its bytes.
const MIGRATIONS: [&str; 1] =
    ["CREATE TABLE millrace_records (kind $NAME NOT NULL, tenant $NAME NOT NULL, \
    name $NAME NOT NULL, body TEXT NOT NULL, PRIMARY KEY (kind, tenant, name))"];

// Both databases read these.
const CREATE_FORMATS: &str =
    "CREATE TABLE IF NOT EXISTS millrace_formats (version BIGINT PRIMARY KEY)";
const READ_FORMAT: &str = "SELECT COALESCE(MAX(version), 0) FROM millrace_formats";
const PUT: &str = "INSERT INTO millrace_records VALUES ($1, $2, $3, $4) \
    ON CONFLICT (kind, tenant, name) DO UPDATE SET body = excluded.body";
const REMOVE: &str = "DELETE FROM millrace_records WHERE kind = $1 AND tenant = $2 AND name = $3";
const REMOVE_TENANT: &str = "DELETE FROM millrace_records WHERE tenant = $1";
const GET: &str = "SELECT body FROM millrace_records WHERE kind = $1 AND tenant = $2 AND name = $3";
const LIST: &str = "SELECT body FROM millrace_records WHERE kind = $1 AND tenant = $2 AND name < $3 ORDER BY name DESC";

/// The tenant of the records that are the server's own.
pub(crate) const SERVER: &str = "";

pub(crate) trait Record: Serialize + DeserializeOwned {
    const KIND: &'static str;

    fn name(&self) -> &str;
}

/// A statement with its parameters.
pub(crate) struct Change(&'static str, Vec<String>);

impl Change {
    pub(crate) fn put<R: Record>(tenant: &str, record: &R) -> Result<Self> {
        let body = serde_json::to_string(record)?;
        Ok(Change(PUT, vec![R::KIND.into(), tenant.into(), record.name().into(), body]))
    }

    pub(crate) fn remove<R: Record>(tenant: &str, name: &str) -> Self {
        Change(REMOVE, vec![R::KIND.into(), tenant.into(), name.into()])
    }

    pub(crate) fn remove_all_of(tenant: &str) -> Self {
        Change(REMOVE_TENANT, vec![tenant.into()])
    }
}

pub(crate) enum Store {
    Sqlite(Sqlite),
    Postgres(Box<Postgres>),
}

impl Store {
    /// Brings it to the current format.
    pub(crate) async fn open(url: Option<&str>, folder: &Path) -> Result<Self> {
        Ok(match url {
            Some(url) => Store::Postgres(Postgres::open(url).await?.into()),
            None => Store::Sqlite(Sqlite::open(&folder.join("server.db"))?),
        })
    }

    /// Makes all of `changes` durable, or none.
    pub(crate) async fn write(&self, changes: Vec<Change>) -> Result<()> {
        match self {
            Store::Sqlite(own) => own.write(changes).await,
            Store::Postgres(own) => own.write(changes).await,
        }
        .context("cannot write to the store")
    }

    async fn read<R: Record>(&self, query: String, tenant: &str, name: &str) -> Result<Vec<R>> {
        // PostgreSQL takes no NUL, and no name has one.
        let parameters = [R::KIND.into(), tenant.into(), name.replace('\0', "\u{1}")];
        let bodies = match self {
            Store::Sqlite(own) => own.read(query, parameters).await,
            Store::Postgres(own) => own.read(query, parameters).await,
        };
        let bodies = bodies.context("cannot read the store")?;
        let parsed = bodies.iter().map(|body| serde_json::from_str(body));
        parsed.collect::<Result<_, _>>().with_context(|| format!("a stored {} is damaged", R::KIND))
    }

    pub(crate) async fn get<R: Record>(&self, tenant: &str, name: &str) -> Result<Option<R>> {
        Ok(self.read(GET.into(), tenant, name).await?.pop())
    }

    /// Those with the last names before `before`, the last first.
    pub(crate) async fn page<R: Record>(
        &self,
        tenant: &str,
        before: Option<&str>,
        limit: u32,
    ) -> Result<Vec<R>> {
        self.read(format!("{LIST} LIMIT {limit}"), tenant, before.unwrap_or("~")).await
    }

    /// In the order of their names.
    pub(crate) async fn all<R: Record>(&self, tenant: &str) -> Result<Vec<R>> {
        let mut records = self.page(tenant, None, u32::MAX).await?;
        records.reverse();
        Ok(records)
    }
}

/// The statements that bring a store of `format` up to date.
fn migration(format: i64, name_type: &str) -> Result<String, Diagnostic> {
    Diagnostic::check_format(
        "the server's store",
        format.try_into().ok(),
        MIGRATIONS.len() as u64,
    )?;
    let steps = MIGRATIONS.iter().zip(1..).filter(|(_, version)| *version > format);
    let steps = steps
        .map(|(step, version)| format!("{step}; INSERT INTO millrace_formats VALUES ({version});"));
    Ok(String::from_iter(steps).replace("$NAME", name_type))
}

pub(crate) fn in_use(what: &str) -> Diagnostic {
    Diagnostic::new(format!("another server is using {what}")).help("stop that one first")
}
