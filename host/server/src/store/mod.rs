//! The server's records, as JSON by kind, tenant and name, in SQLite or PostgreSQL.
//!
//! Each record of a tenant is encrypted, since pipelines, errors and logs may hold secrets or rows.

mod encryption;
mod postgres;
mod sqlite;

use std::path::Path;

use anyhow::{Context, Result};
use millrace_model::Diagnostic;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::postgres::Postgres;
use self::sqlite::Sqlite;
use crate::secrets::Vault;

/// Format 1 has the tenants' records in clear.
const FORMAT: i64 = 2;
/// `$NAME` is the type of text that sorts by its bytes.
const CREATE_RECORDS: &str = "CREATE TABLE millrace_records (kind $NAME NOT NULL, tenant $NAME NOT NULL, \
    name $NAME NOT NULL, body TEXT NOT NULL, PRIMARY KEY (kind, tenant, name)); INSERT INTO millrace_formats VALUES (1)";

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

enum Database {
    Sqlite(Sqlite),
    Postgres(Box<Postgres>),
}

impl Database {
    async fn write(&self, changes: Vec<Change>) -> Result<()> {
        match self {
            Database::Sqlite(sqlite) => sqlite.write(changes).await,
            Database::Postgres(postgres) => postgres.write(changes).await,
        }
        .context("cannot write to the store")
    }

    async fn read(&self, query: String, parameters: [String; 3]) -> Result<Vec<String>> {
        match self {
            Database::Sqlite(sqlite) => sqlite.read(query, parameters).await,
            Database::Postgres(postgres) => postgres.read(query, parameters).await,
        }
        .context("cannot read the store")
    }

    /// Rewrites the files, so that they keep no earlier version of a record.
    async fn vacuum(&self) -> Result<()> {
        match self {
            Database::Sqlite(sqlite) => sqlite.vacuum().await,
            Database::Postgres(postgres) => postgres.vacuum().await,
        }
        .context("cannot compact the store")
    }
}

pub(crate) struct Store {
    database: Database,
    pub(crate) vault: Vault,
}

impl Store {
    /// Brings it to the current format. Without a `secret_key`, that is a file in `folder`.
    pub(crate) async fn open(
        url: Option<&str>,
        folder: &Path,
        secret_key: Option<&str>,
    ) -> Result<Self> {
        let (database, format) = match url {
            Some(url) => Postgres::open(url)
                .await
                .map(|(postgres, format)| (Database::Postgres(postgres.into()), format)),
            None => Sqlite::open(&folder.join("server.db"))
                .map(|(sqlite, format)| (Database::Sqlite(sqlite), format)),
        }?;
        let vault =
            encryption::open_vault(&database, secret_key, &folder.join("secret.key")).await?;
        let store = Store { database, vault };
        if format < FORMAT {
            store.encrypt_format_1().await?;
        }
        Ok(store)
    }

    /// Makes all of `changes` durable, or none.
    pub(crate) async fn write(&self, mut changes: Vec<Change>) -> Result<()> {
        for Change(statement, parameters) in &mut changes {
            if let (PUT, [kind, tenant, _, body]) = (*statement, &mut parameters[..]) {
                *body = self.encrypt(kind, tenant, std::mem::take(body))?;
            }
        }
        self.database.write(changes).await
    }

    async fn read<R: Record>(&self, query: String, tenant: &str, name: &str) -> Result<Vec<R>> {
        // PostgreSQL takes no NUL, and no name has one.
        let parameters = [R::KIND.into(), tenant.into(), name.replace('\0', "\u{1}")];
        let bodies = self.database.read(query, parameters).await?.into_iter();
        let parsed =
            bodies.map(|body| Ok(serde_json::from_slice(&self.decrypt(R::KIND, tenant, body)?)?));
        parsed.collect::<Result<_>>().with_context(|| format!("a stored {} is damaged", R::KIND))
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

/// The statements that a store of `format` needs before it can be read. A new store has format 0.
fn preparation(format: i64, name_type: &str) -> Result<String, Diagnostic> {
    Diagnostic::check_format("the server's store", format.try_into().ok(), FORMAT.unsigned_abs())?;
    Ok(if format == 0 { CREATE_RECORDS.replace("$NAME", name_type) } else { String::new() })
}

pub(crate) fn in_use(what: &str) -> Diagnostic {
    Diagnostic::new(format!("another server is using {what}")).help("stop that one first")
}
