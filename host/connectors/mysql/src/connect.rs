//! Connection settings, TLS, and the session that every connection starts with.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use millrace_model::{Diagnostic, Location, Options};
use mysql_async::prelude::{FromRow, Queryable};
use mysql_async::{ClientIdentity, Conn, DriverError, Error, IoError, OptsBuilder, Row, SslOpts};

pub(crate) const KEYS: &[&str] = &[
    "hostname",
    "port",
    "username",
    "password",
    "connect.timeout",
    "ssl-mode",
    "ssl-ca",
    "ssl-cert",
    "ssl-key",
    "ssl-server-name",
];

/// The protocol's own limit, so that only the server's setting matters.
const MAX_PACKET_BYTES: usize = 1 << 30;

/// Undoes each server default that could change, cut or time out what is read or written.
/// A reader may wait long for a slow sink, hence the timeouts.
const SESSION: &str = "SET NAMES utf8mb4, character_set_results = NULL, time_zone = '+00:00', \
    sql_mode = 'STRICT_ALL_TABLES,ALLOW_INVALID_DATES,NO_AUTO_VALUE_ON_ZERO,NO_ENGINE_SUBSTITUTION', \
    sql_select_limit = 18446744073709551615, sql_big_selects = 1, sql_auto_is_null = 0, \
    sql_safe_updates = 0, sql_notes = 1, lc_messages = 'en_US', autocommit = 1, \
    completion_type = 'NO_CHAIN', net_write_timeout = 86400, wait_timeout = 31536000 \
    /*!80000 , max_execution_time = 0, explicit_defaults_for_timestamp = 1 */ \
    /*M! , max_statement_time = 0 */";

#[derive(Clone, Copy, PartialEq)]
enum SslMode {
    Disabled,
    Preferred,
    Required,
    VerifyIdentity,
}

/// How to reach one server. Has no `Debug`, because it holds the password.
#[derive(Clone)]
pub(crate) struct Endpoint {
    options: OptsBuilder,
    address: String,
    ssl_mode: SslMode,
    timeout: Duration,
    location: Location,
}

impl Endpoint {
    pub(crate) fn new(options: &Options) -> Result<Self, Diagnostic> {
        let hostname = options.required("hostname")?.value.trim();
        let port = options.number("port", 1..=u16::MAX)?.unwrap_or(3306);
        let (ssl_mode, ssl) = ssl_options(options)?;
        let builder = OptsBuilder::default()
            .ip_or_hostname(hostname)
            .tcp_port(port)
            .user(Some(&options.required("username")?.value))
            .pass(options.text("password"))
            .ssl_opts(ssl)
            .prefer_socket(false)
            .stmt_cache_size(0)
            .max_allowed_packet(Some(MAX_PACKET_BYTES))
            .tcp_keepalive(Some(Duration::from_secs(60)))
            .connect_attribute("program_name", "millrace");
        Ok(Endpoint {
            options: builder,
            address: format!("{hostname}:{port}"),
            ssl_mode,
            timeout: options.duration("connect.timeout")?.unwrap_or(Duration::from_secs(30)),
            location: options.location(),
        })
    }

    pub(crate) async fn connect(&self) -> Result<Conn> {
        let attempt = async {
            let mut conn = match Conn::new(self.options.clone()).await {
                Err(Error::Driver(DriverError::NoClientSslFlagFromServer))
                    if self.ssl_mode == SslMode::Preferred =>
                {
                    Conn::new(self.options.clone().ssl_opts(None)).await?
                }
                other => other?,
            };
            conn.query_drop(SESSION).await?;
            Ok(conn)
        };
        let (reason, help) = match tokio::time::timeout(self.timeout, attempt).await {
            Ok(Ok(conn)) => return Ok(conn),
            Ok(Err(error)) => (reason(&error), advice(&error)),
            Err(_) => (
                format!("no answer in {:?}", self.timeout),
                "check `hostname` and `port`, or raise `connect.timeout`",
            ),
        };
        Err(Diagnostic::new(format!("cannot connect to {self}: {reason}"))
            .help(help)
            .at(self.location)
            .transient()
            .into())
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MySQL at {}", self.address)
    }
}

fn ssl_options(options: &Options) -> Result<(SslMode, Option<SslOpts>), Diagnostic> {
    use SslMode::*;
    let modes = [
        ("disabled", Disabled),
        ("preferred", Preferred),
        ("required", Required),
        ("verify-identity", VerifyIdentity),
    ];
    let verifying = options.get("ssl-ca").or(options.get("ssl-server-name"));
    let identifying = options.get("ssl-cert").or(options.get("ssl-key"));
    let mode = options.choice("ssl-mode", &modes)?.unwrap_or(if verifying.is_some() {
        VerifyIdentity
    } else {
        Preferred
    });
    if let Some(idle) =
        verifying.filter(|_| mode != VerifyIdentity).or(identifying.filter(|_| mode == Disabled))
    {
        return Err(Diagnostic::new(format!("`{}` has no effect under this `ssl-mode`", idle.key))
            .help("set `ssl-mode: verify-identity`")
            .at(idle.key_location));
    }
    let read = |key: &str| {
        let (path, location) = (options.path(key)?, options.required(key)?.location);
        std::fs::read(&path).map_err(|error| {
            Diagnostic::new(format!("cannot read {}: {error}", path.display())).at(location)
        })
    };
    let mut ssl = SslOpts::default()
        .with_danger_accept_invalid_certs(mode != VerifyIdentity)
        .with_danger_tls_hostname_override(options.text("ssl-server-name").map(String::from));
    if options.get("ssl-ca").is_some() {
        ssl = ssl.with_root_certs(vec![read("ssl-ca")?.into()]).with_disable_built_in_roots(true);
    }
    if identifying.is_some() {
        ssl = ssl.with_client_identity(Some(ClientIdentity::new(
            read("ssl-cert")?.into(),
            read("ssl-key")?.into(),
        )));
    }
    Ok((mode, (mode != Disabled).then_some(ssl)))
}

fn advice(error: &Error) -> &'static str {
    match error {
        Error::Server(error) if error.code == 3159 => "set `ssl-mode: required`",
        Error::Server(error) if matches!(error.code, 1040 | 1203 | 1226) => {
            "lower `parallelism`, or allow more connections"
        }
        Error::Server(error) if error.code == 1193 => "Millrace needs MySQL 8.0 or later",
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
            "check `ssl-ca` and `ssl-server-name`; `ssl-mode: required` encrypts without checking the certificate"
        }
        _ => "check `hostname` and `port`, and that the server is running",
    }
}

/// The driver's error without the layers that it wraps around it.
pub(crate) fn reason(error: &Error) -> String {
    match error {
        Error::Server(error) => format!("{} (MySQL error {})", error.message, error.code),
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
        self.map_err(|error| anyhow::Error::msg(reason(&error)))
    }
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
        "SELECT CONCAT_WS(' ', /*!80000 @@server_uuid, */ @@hostname, @@port, @@datadir)",
    )
    .await
}
