//! The store in PostgreSQL.

use std::time::Duration;

use anyhow::Result;
use millrace_model::{Diagnostic, Options};
use millrace_postgres::Endpoint;
use tokio::sync::{Mutex, MutexGuard};
use tokio_postgres::config::Host;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Config};

use super::{CREATE_FORMATS, Change, READ_FORMAT, in_use, preparation};

/// Held for as long as the session lasts. Its number spells "millserv".
const LOCK: &str = "SELECT pg_try_advisory_lock(x'6d696c6c73657276'::bigint)";

pub(crate) struct Postgres {
    endpoint: Endpoint,
    client: Mutex<Client>,
}

impl Postgres {
    /// With the store's format.
    pub(super) async fn open(url: &str) -> Result<(Self, i64)> {
        let unplaced = |error| Diagnostic { location: None, ..error };
        let endpoint =
            options(url).and_then(|options| Endpoint::new(&options)).map_err(unplaced)?;
        let mut client = connect(&endpoint).await?;
        let transaction = client.transaction().await?;
        transaction.batch_execute(CREATE_FORMATS).await?;
        let format = transaction.query_one(READ_FORMAT, &[]).await?.try_get(0)?;
        transaction.batch_execute(&preparation(format, r#"TEXT COLLATE "C""#)?).await?;
        transaction.commit().await?;
        Ok((Postgres { endpoint, client: client.into() }, format))
    }

    async fn client(&self) -> Result<MutexGuard<'_, Client>> {
        let mut client = self.client.lock().await;
        if client.is_closed() {
            *client = connect(&self.endpoint).await?;
        }
        Ok(client)
    }

    pub(super) async fn write(&self, changes: Vec<Change>) -> Result<()> {
        let mut client = self.client().await?;
        let transaction = client.transaction().await?;
        for Change(statement, parameters) in &changes {
            transaction.query_typed(statement, &as_texts(parameters)).await?;
        }
        Ok(transaction.commit().await?)
    }

    pub(super) async fn vacuum(&self) -> Result<()> {
        Ok(self.client().await?.batch_execute("VACUUM FULL millrace_records").await?)
    }

    pub(super) async fn read(&self, query: String, parameters: [String; 3]) -> Result<Vec<String>> {
        let rows = self.client().await?.query_typed(&query, &as_texts(&parameters)).await?;
        Ok(rows.iter().map(|row| row.try_get(0)).collect::<Result<_, _>>()?)
    }
}

fn as_texts(parameters: &[String]) -> Vec<(&(dyn ToSql + Sync), Type)> {
    parameters.iter().map(|text| (text as _, Type::TEXT)).collect()
}

/// The session of a server that was just killed may take a moment to end.
async fn connect(endpoint: &Endpoint) -> Result<Client> {
    let client = endpoint.connect().await.map_err(|error| match error.downcast() {
        Ok(known) => Diagnostic { location: None, ..known }.help("check `--store`").into(),
        Err(other) => other,
    })?;
    for _ in 0..20 {
        if client.query_one(LOCK, &[]).await?.try_get(0)? {
            return Ok(client);
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Err(in_use(&endpoint.to_string()).into())
}

/// A URL as the keys of a `postgres` sink.
fn options(url: &str) -> Result<Options, Diagnostic> {
    let invalid = || {
        Diagnostic::new("`--store` must be of the form postgres://USER:PASSWORD@HOST:PORT/DATABASE")
            .help("`?ssl-mode=verify-identity&ssl-ca=FILE` may follow")
    };
    let (address, query) = url.split_once('?').unwrap_or((url, ""));
    let config: Config = address.parse().map_err(|_| invalid())?;
    let ([Host::Tcp(host)], Some(user), Some(database)) =
        (config.get_hosts(), config.get_user(), config.get_dbname())
    else {
        return Err(invalid());
    };
    let mut pairs =
        vec![("hostname", host.clone()), ("username", user.into()), ("database", database.into())];
    pairs.extend(config.get_ports().first().map(|port| ("port", port.to_string())));
    pairs.extend(
        config.get_password().map(|bytes| ("password", String::from_utf8_lossy(bytes).into())),
    );
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        pairs.push(
            pair.split_once('=').map(|(key, value)| (key, value.into())).ok_or_else(invalid)?,
        );
    }
    let options = Options::of_pairs(
        "`--store`",
        ".".into(),
        pairs.into_iter().map(|(key, value)| (key.into(), value)),
    );
    options.allow(&[Endpoint::KEYS, &["database"]])?;
    Ok(options)
}
