//! Connection settings, TLS, and the session that every connection starts with.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use millrace_model::{Diagnostic, ErrorKind, Options};
use millrace_sql::{Address, SslMode};
use mysql_async::prelude::{FromRow, Queryable};
use mysql_async::{ClientIdentity, Conn, DriverError, Error, IoError, OptsBuilder, Row, SslOpts};
use tokio_rustls::rustls::ClientConfig;

use crate::server_errors;
use crate::wire::Wire;

pub(crate) const PORT: &str = "3306";

/// The protocol's own limit, so that only the server's setting matters.
pub(crate) const MAX_PACKET_BYTES: usize = 1 << 30;

/// Undoes each server default that could change, cut or time out what is read or written.
/// A reader may wait long for a slow sink, hence the timeouts.
const SESSION: &str = "SET NAMES utf8mb4, character_set_results = NULL, time_zone = '+00:00', \
    sql_mode = 'STRICT_ALL_TABLES,ALLOW_INVALID_DATES,NO_AUTO_VALUE_ON_ZERO,NO_ENGINE_SUBSTITUTION', \
    sql_select_limit = 18446744073709551615, sql_big_selects = 1, sql_auto_is_null = 0, \
    sql_safe_updates = 0, sql_notes = 1, lc_messages = 'en_US', autocommit = 1, \
    completion_type = 'NO_CHAIN', net_write_timeout = 86400, wait_timeout = 31536000 \
    /*!50708 , max_execution_time = 0 */ /*!80000 , explicit_defaults_for_timestamp = 1 */ \
    /*!80030 , show_gipk_in_create_table_and_information_schema = 1 */ \
    /*M! , max_statement_time = 0 */";

type Version = (u16, u16, u16);
const OLDEST_MYSQL: Version = (5, 7, 8);
const OLDEST_MARIADB: Version = (10, 5, 0);

/// How to reach one server. Has no `Debug`, because it holds the password.
#[derive(Clone)]
pub(crate) struct Endpoint {
    options: OptsBuilder,
    address: Address,
    tls: Arc<ClientConfig>,
    /// How often it is tried again when the server does not answer.
    retries: u32,
    /// Under `preferred`: the server has been found to have no TLS that is still safe to use.
    has_obsolete_tls: Arc<AtomicBool>,
}

impl Endpoint {
    pub(crate) fn new(options: &Options) -> Result<Self, Diagnostic> {
        let address = Address::read(options, PORT)?;
        let builder = OptsBuilder::default()
            .ip_or_hostname(&address.hostname)
            .tcp_port(address.port)
            .user(Some(&address.username))
            .pass(address.password.as_ref())
            .ssl_opts(ssl_options(address.clone()))
            .prefer_socket(false)
            .stmt_cache_size(0)
            .max_allowed_packet(Some(MAX_PACKET_BYTES))
            .tcp_keepalive(Some(Duration::from_secs(60)))
            .connect_attribute("program_name", "millrace");
        let (tls, has_obsolete_tls) = (address.tls()?.into(), Arc::default());
        Ok(Endpoint { options: builder, tls, address, retries: 0, has_obsolete_tls })
    }

    pub(crate) fn with_retries(self, retries: u32) -> Self {
        Endpoint { retries, ..self }
    }

    pub(crate) async fn connect(&self) -> Result<Conn> {
        let options = self.options.clone().resolved_ips(self.address.admitted().await?);
        let (mut conn, session) = self
            .persist(|| async {
                let mut conn = self.log_in(&options).await?;
                match conn.query_drop(SESSION).await {
                    Err(error) if !is_refusal(&error) => Err(error),
                    session => Ok((conn, session)),
                }
            })
            .await?;
        let oldest = if is_mariadb(&conn) { OLDEST_MARIADB } else { OLDEST_MYSQL };
        let problem = match session {
            _ if conn.server_version() < oldest => "is too old".into(),
            Ok(()) => return Ok(conn),
            Err(error) => format!("refuses the settings of a session: {}", reason(&error)),
        };
        Err(Diagnostic::new(format!("{self} is version {}, which {problem}", version(&mut conn).await))
            .help("a source is MySQL 5.7 or later, or MariaDB 10.5 or later; a sink is MySQL 8.0 or later")
            .at(self.address.location)
            .into())
    }

    async fn log_in(&self, options: &OptsBuilder) -> Result<Conn, Error> {
        let unencrypted = || Conn::new(options.clone().ssl_opts(None));
        if self.has_obsolete_tls.load(Relaxed) {
            return unencrypted().await;
        }
        match Conn::new(options.clone()).await {
            result if self.address.ssl_mode != SslMode::Preferred => result,
            Err(Error::Driver(DriverError::NoClientSslFlagFromServer)) => unencrypted().await,
            // Many builds of MySQL 5.7 offer only TLS 1.1, or only ciphers that rustls has dropped.
            Err(error @ Error::Io(_)) if is_tls_failure(&error) => match unencrypted().await {
                Ok(conn) if conn.server_version() < (8, 0, 0) => {
                    tracing::warn!(
                        "{self} has only obsolete TLS, so the connection is not encrypted"
                    );
                    self.has_obsolete_tls.store(true, Relaxed);
                    Ok(conn)
                }
                _ => Err(error),
            },
            result => result,
        }
    }

    pub(crate) async fn wire(&self) -> Result<Wire> {
        let (admitted, mut address) = (self.address.admitted().await?, self.address.clone());
        if self.has_obsolete_tls.load(Relaxed) {
            address.ssl_mode = SslMode::Disabled;
        }
        self.persist(|| async {
            let mut wire = Wire::connect(&address, admitted.as_deref(), &self.tls).await?;
            wire.execute(SESSION).await.map(|()| wire)
        })
        .await
    }

    async fn persist<T, F: Future<Output = Result<T, Error>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        let mut retries = 0..self.retries;
        let failure = loop {
            match tokio::time::timeout(self.address.timeout, attempt()).await {
                Ok(Ok(conn)) => return Ok(conn),
                Ok(Err(Error::Io(IoError::Io(_)))) | Err(_) if retries.next().is_some() => {
                    tracing::warn!("{self} does not answer; trying again");
                    tokio::time::sleep(Duration::from_millis(300)).await;
                }
                Ok(Err(error)) => break Some((reason(&error), advice(&error))),
                Err(_) => break None,
            }
        };
        Err(self.address.unreachable(&self.to_string(), failure).into())
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MySQL at {}:{}", self.address.hostname, self.address.port)
    }
}

fn ssl_options(address: Address) -> Option<SslOpts> {
    let identity =
        address.ssl_cert_and_key.map(|(cert, key)| ClientIdentity::new(cert.into(), key.into()));
    // The driver skips the check of the name by looking for this word in rustls's error, which has
    // it only if it is the name that was expected.
    let is_any_name = address.ssl_mode == SslMode::VerifyCa;
    let name = if is_any_name { Some("NotValidForName".into()) } else { address.ssl_server_name };
    let mut ssl = SslOpts::default()
        .with_danger_accept_invalid_certs(
            !is_any_name && address.ssl_mode != SslMode::VerifyIdentity,
        )
        .with_danger_skip_domain_validation(is_any_name)
        .with_danger_tls_hostname_override(name)
        .with_client_identity(identity);
    if let Some(ca) = address.ssl_ca {
        ssl = ssl.with_root_certs(vec![ca.into()]).with_disable_built_in_roots(true);
    }
    (address.ssl_mode != SslMode::Disabled).then_some(ssl)
}

fn advice(error: &Error) -> &'static str {
    match error {
        Error::Server(error) if error.code == 3159 => "set `ssl-mode: required`",
        Error::Server(error) if matches!(error.code, 1040 | 1203 | 1226) => {
            "lower `parallelism`, or allow more connections"
        }
        // For an unknown user, the server asks for any of its plugins.
        Error::Server(_) | Error::Driver(DriverError::UnknownAuthPlugin { .. }) => {
            "check `username` and `password`, and that this user may connect from here"
        }
        Error::Driver(DriverError::NoClientSslFlagFromServer) => {
            "turn TLS on in the server, or set `ssl-mode: disabled`"
        }
        _ if matches!(error, Error::Io(IoError::Tls(_)))
            || error.to_string().contains("certificate") =>
        {
            Address::CHECK_TLS
        }
        Error::Io(IoError::Io(error)) if error.kind() == std::io::ErrorKind::InvalidData => {
            "check `port`; if it is right, the server may lack TLS 1.2, as older builds of MySQL 5.7 do"
        }
        _ => "check `hostname` and `port`, and that the server is running",
    }
}

/// rustls's errors come as invalid data, and a server that cannot agree on a cipher may just hang up.
fn is_tls_failure(error: &Error) -> bool {
    use std::io::ErrorKind::{InvalidData, UnexpectedEof};
    match error {
        Error::Io(IoError::Io(error)) => matches!(error.kind(), InvalidData | UnexpectedEof),
        other => matches!(other, Error::Io(IoError::Tls(_))),
    }
}

/// No MySQL has had these numbers.
pub(crate) fn is_mariadb(conn: &Conn) -> bool {
    (10..20).contains(&conn.server_version().0)
}

/// As the server spells it, which may name its maker.
pub(crate) async fn version(conn: &mut Conn) -> String {
    let (major, minor, patch) = conn.server_version();
    let spelled = select_one(conn, "SELECT VERSION()").await;
    spelled.unwrap_or_else(|_| format!("{major}.{minor}.{patch}"))
}

/// The driver's error without the layers that it wraps around it.
pub(crate) fn reason(error: &Error) -> String {
    match error {
        Error::Server(error) => {
            format!("{} (MySQL error {})", server_errors::text(error), error.code)
        }
        Error::Io(IoError::Io(error)) => error.to_string(),
        Error::Driver(error) => error.to_string(),
        other => other.to_string(),
    }
}

pub(crate) fn error_code(error: &Error) -> Option<u16> {
    if let Error::Server(error) = error { Some(error.code) } else { None }
}

/// Whether the server refused for lack of a privilege.
pub(crate) fn is_denied(error: &Error) -> bool {
    matches!(error_code(error), Some(1044 | 1045 | 1142 | 1143 | 1227))
}

/// Whether the server would give the same error again: it is not shutting down, and no lock or
/// KILL was in the way.
pub(crate) fn is_refusal(error: &Error) -> bool {
    error_code(error).is_some_and(|code| !matches!(code, 1053 | 1205 | 1213 | 1317 | 1927 | 3169))
}

/// Makes driver errors readable.
pub(crate) trait Plainly<T> {
    fn plainly(self) -> Result<T>;
}

impl<T> Plainly<T> for Result<T, Error> {
    fn plainly(self) -> Result<T> {
        self.map_err(plain_error)
    }
}

fn plain_error(error: Error) -> anyhow::Error {
    match error {
        Error::Io(_) => anyhow::anyhow!("the connection to MySQL has broken: {}", reason(&error)),
        _ => anyhow::Error::msg(reason(&error)),
    }
}

/// For a query on a planned table, which DDL may have changed since.
pub(crate) fn read_error(error: Error) -> anyhow::Error {
    const UNKNOWN_DATABASE: u16 = 1049;
    const UNKNOWN_COLUMN: u16 = 1054;
    const NO_SUCH_TABLE: u16 = 1146;
    const NO_SUCH_INDEX: u16 = 1176;
    const DEFINITION_CHANGED: u16 = 1412;
    match error_code(&error) {
        Some(
            UNKNOWN_DATABASE | UNKNOWN_COLUMN | NO_SUCH_TABLE | NO_SUCH_INDEX | DEFINITION_CHANGED,
        ) => table_changed(reason(&error)),
        _ => plain_error(error),
    }
}

/// DDL has changed a planned table. `sign` is what shows it.
pub(crate) fn table_changed(sign: impl Into<String>) -> anyhow::Error {
    Diagnostic::new(sign)
        .help("DDL has changed the table; run the job again")
        .with_kind(ErrorKind::StalePlan)
        .into()
}

/// A query's rows. One of an unexpected shape is an error, where the driver would panic.
pub(crate) async fn select<T: FromRow + Send + 'static>(
    conn: &mut Conn,
    query: &str,
) -> Result<Vec<T>> {
    let rows: Vec<Row> = conn.query(query).await.plainly()?;
    let unexpected = |_| anyhow::anyhow!("the server gave an unexpected answer to `{query:.60}`");
    rows.into_iter().map(|row| T::from_row_opt(row).map_err(unexpected)).collect()
}

pub(crate) async fn select_one<T: FromRow + Send + 'static>(
    conn: &mut Conn,
    query: &str,
) -> Result<T> {
    select(conn, query)
        .await?
        .pop()
        .ok_or_else(|| anyhow::anyhow!("the server gave no answer to `{query:.60}`"))
}

/// Tells servers apart, whatever address reaches them. Copies of a disk share a UUID.
pub(crate) async fn server_identity(conn: &mut Conn) -> Result<String> {
    select_one(
        conn,
        "SELECT CONCAT_WS(' ', /*!50700 @@server_uuid, */ @@hostname, @@port, @@datadir)",
    )
    .await
}
