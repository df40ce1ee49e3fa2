//! Connections, and the session that each starts with.

use std::error::Error as _;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use millrace_model::{Diagnostic, Options};
use millrace_sql::{Address, SslMode};
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Config, Error, config};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_rustls::rustls::ClientConfig;

/// Undoes each default that could change how a value is read or printed, or time a job out.
pub(crate) const SETTINGS: &[&str] = &[
    "statement_timeout = 0",
    "lock_timeout = 0",
    "idle_in_transaction_session_timeout = 0",
    "DateStyle = 'ISO, YMD'",
    "IntervalStyle = postgres",
    "TimeZone = UTC",
    "extra_float_digits = 3",
    "standard_conforming_strings = on",
    "default_transaction_isolation = 'read committed'",
    "client_min_messages = error",
    "lc_monetary = 'C'",
    "bytea_output = hex",
    "xmloption = content",
    "array_nulls = on",
];

/// How to reach one database. Has no `Debug`, because it holds the password.
#[derive(Clone)]
pub struct Endpoint {
    pub(crate) address: Address,
    pub(crate) database: String,
    pub(crate) tls: Arc<ClientConfig>,
    /// How often a connection that fails is tried again.
    retries: u32,
}

impl Endpoint {
    pub(crate) const PORT: &str = "5432";
    pub const KEYS: &[&str] = Address::KEYS;

    /// With `database`, those that it reads.
    pub fn new(options: &Options) -> Result<Self, Diagnostic> {
        let (address, database) =
            (Address::read(options, Self::PORT)?, options.required("database")?.value.clone());
        Ok(Endpoint { tls: address.tls()?.into(), address, database, retries: 0 })
    }

    pub(crate) fn with_retries(self, retries: u32) -> Self {
        Endpoint { retries, ..self }
    }

    /// For a session that is the caller's alone.
    pub async fn connect(&self) -> Result<Client> {
        let (client, settings) = (self.connect_bare().await?, SETTINGS.join("; SET "));
        client.batch_execute(&format!("SET {settings}")).await.plainly().map(|()| client)
    }

    /// Without the [`SETTINGS`].
    pub(crate) async fn connect_bare(&self) -> Result<Client> {
        let explain = |error: &anyhow::Error| {
            let driver = error.downcast_ref::<Error>();
            let reason = driver.map_or_else(|| error.to_string(), reason);
            let help = advice(driver.and_then(Error::code).map_or("", |code| code.code()), &reason);
            (reason, help)
        };
        self.reach(|admitted| self.attempt(admitted), explain).await
    }

    /// Makes a connection within the timeout. `explain` gives a failure's reason, with advice.
    pub(crate) async fn reach<T, F: Future<Output = Result<T>>>(
        &self,
        attempt: impl Fn(Option<Vec<IpAddr>>) -> F,
        explain: impl Fn(&anyhow::Error) -> (String, &'static str),
    ) -> Result<T> {
        let mut retries = 0..self.retries;
        loop {
            let failure = match tokio::time::timeout(
                self.address.timeout,
                attempt(self.address.admitted().await?),
            )
            .await
            {
                Ok(Ok(connection)) => return Ok(connection),
                failure => failure.ok().and_then(Result::err).map(|error| explain(&error)),
            };
            if retries.next().is_none() {
                return Err(self.address.unreachable(&self.to_string(), failure).into());
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn attempt(&self, admitted: Option<Vec<IpAddr>>) -> Result<Client> {
        let (address, mut config) = (&self.address, Config::new());
        config
            .port(address.port)
            .user(&address.username)
            .dbname(&self.database)
            .application_name("millrace");
        config.keepalives_idle(Duration::from_secs(60)).ssl_mode(match address.ssl_mode {
            SslMode::Disabled => config::SslMode::Disable,
            SslMode::Preferred => config::SslMode::Prefer,
            SslMode::Required | SslMode::VerifyCa | SslMode::VerifyIdentity => {
                config::SslMode::Require
            }
        });
        address.password.iter().for_each(|password| _ = config.password(password));
        // The driver checks the certificate against the host, and connects to its address if it has one.
        match (admitted, &address.ssl_server_name) {
            (Some(admitted), name) => admitted.into_iter().for_each(|ip| {
                _ = config.host(name.as_ref().unwrap_or(&address.hostname)).hostaddr(ip)
            }),
            (None, Some(name)) => tokio::net::lookup_host((&*address.hostname, address.port))
                .await?
                .for_each(|found| _ = config.host(name).hostaddr(found.ip())),
            (None, None) => _ = config.host(&address.hostname),
        }
        let (client, connection) =
            config.connect(MakeRustlsConnect::new(ClientConfig::clone(&self.tls))).await?;
        // Its errors reach whoever uses the client.
        tokio::spawn(connection);
        Ok(client)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PostgreSQL at {}:{}/{}", self.address.hostname, self.address.port, self.database)
    }
}

pub(crate) fn advice(code: &str, reason: &str) -> &'static str {
    match code {
        "3D000" => "check the database's name; a job creates schemas and tables, but no database",
        "53300" if reason.contains("max_wal_senders") => "raise `max_wal_senders` on the server",
        "53300" => "lower `parallelism`, or allow more connections",
        "42501" => "check the user's rights; reading the log takes `ALTER ROLE ... REPLICATION`",
        _ if reason.contains("no encryption") => "set `ssl-mode: required`",
        _ if reason.contains("does not support TLS") => {
            "turn TLS on in the server, or set `ssl-mode: disabled`"
        }
        "" if reason.contains("TLS") => Address::CHECK_TLS,
        _ if code.starts_with("28") || reason.contains("password") => {
            "check `username` and `password`, and the server's pg_hba.conf"
        }
        _ => "check `hostname` and `port`, and that the server is running",
    }
}

/// The server's own words, without the detail that may quote a row.
pub(crate) fn reason(error: &Error) -> String {
    match (error.as_db_error(), error.source()) {
        (Some(server_error), _) => {
            format!("{} (PostgreSQL error {})", server_error.message(), server_error.code().code())
        }
        (None, Some(cause)) => format!("{error}: {cause}"),
        (None, None) => error.to_string(),
    }
}

/// As [`reason`], but with the detail if that names the objects which stand in the way.
pub(crate) fn reason_naming_dependants(error: &Error) -> String {
    let is_dependency = [SqlState::DEPENDENT_OBJECTS_STILL_EXIST, SqlState::FEATURE_NOT_SUPPORTED]
        .iter()
        .any(|code| error.code() == Some(code));
    match error.as_db_error().and_then(|error| error.detail()).filter(|_| is_dependency) {
        Some(detail) => format!("{}: {}", reason(error), detail.replace('\n', "; ")),
        None => reason(error),
    }
}

/// Whether the server would give the same error again. The classes left out are those of
/// connections, deadlocks, resources and interventions.
pub(crate) fn is_refusal(error: &Error) -> bool {
    error.code().is_some_and(|code| {
        !["08", "40", "53", "57", "58"].iter().any(|class| code.code().starts_with(class))
    })
}

/// Makes driver errors readable.
pub(crate) trait Plainly<T> {
    fn plainly(self) -> Result<T>;
}

impl<T> Plainly<T> for Result<T, Error> {
    fn plainly(self) -> Result<T> {
        self.map_err(|error| anyhow::Error::msg(reason(&error)))
    }
}
