//! The keys that say how to reach a database server.

use std::net::IpAddr;
use std::time::Duration;

use millrace_model::{
    Confinement, ConnectionKeys, Diagnostic, Key, Location, OptionKind, Options, Spec,
};

#[derive(Clone, Copy, PartialEq)]
pub enum SslMode {
    Disabled,
    Preferred,
    Required,
    VerifyCa,
    VerifyIdentity,
}

const TIMEOUT: Key<Duration> = Key::duration("connect.timeout").or("30s");
/// Its default depends on the other keys.
const SSL_MODE: Key<SslMode> = Key::choice(
    "ssl-mode",
    &[
        ("disabled", SslMode::Disabled),
        ("preferred", SslMode::Preferred),
        ("required", SslMode::Required),
        ("verify-ca", SslMode::VerifyCa),
        ("verify-identity", SslMode::VerifyIdentity),
    ],
);

/// Has no `Debug`, because it holds the password.
#[derive(Clone)]
pub struct Address {
    pub hostname: String,
    pub port: u16,
    pub username: String,
    pub password: Option<String>,
    pub timeout: Duration,
    pub ssl_mode: SslMode,
    /// The contents of the files.
    pub ssl_ca: Option<Vec<u8>>,
    pub ssl_cert_and_key: Option<(Vec<u8>, Vec<u8>)>,
    pub ssl_server_name: Option<String>,
    pub location: Location,
}

impl Address {
    pub const KEYS: &[&str] = &[
        "hostname",
        "port",
        "username",
        "password",
        TIMEOUT.name,
        SSL_MODE.name,
        "ssl-ca",
        "ssl-cert",
        "ssl-key",
        "ssl-server-name",
    ];
    pub const CHECK_TLS: &str = "check `ssl-ca` and `ssl-server-name`; `ssl-mode: verify-ca` takes any name that the authority has signed";

    const fn port(default: &'static str) -> Key<u16> {
        Key::number("port", 1..=u16::MAX as i64).or(default)
    }

    /// The spec of a connector that has these keys. `port` is its default, and `username` is what `init` suggests.
    pub fn spec(name: &'static str, port: &'static str, username: &'static str) -> Spec {
        let known = Self::KEYS.into();
        Spec::new(name)
            .explained(include_str!("keys.txt"))
            .with(OptionKind::Plain, Self::KEYS)
            .with_typed(&[&Self::port(port), &TIMEOUT, &SSL_MODE])
            .with(OptionKind::Address, &["hostname"])
            .with(OptionKind::Secret, &["password"])
            .with(OptionKind::PemFile, &["ssl-ca", "ssl-cert", "ssl-key"])
            .asking(&[
                ("hostname", "127.0.0.1"),
                ("port", port),
                ("username", username),
                ("password", ""),
            ])
            .with_connection(ConnectionKeys::Only { known, required: &["hostname", "username"] })
    }

    pub fn read(options: &Options, default_port: &'static str) -> Result<Self, Diagnostic> {
        use SslMode::*;
        let (hostname, port) = (
            options.required("hostname")?.value.trim().into(),
            Self::port(default_port).read(options)?,
        );
        let verifying = options.get("ssl-ca").or(options.get("ssl-server-name"));
        let identifying = options.get("ssl-cert").or(options.get("ssl-key"));
        let ssl_mode = SSL_MODE.given(options)?.unwrap_or(if verifying.is_some() {
            VerifyIdentity
        } else {
            Preferred
        });
        let idle = [
            options.get("ssl-ca").filter(|_| !matches!(ssl_mode, VerifyCa | VerifyIdentity)),
            options.get("ssl-server-name").filter(|_| ssl_mode != VerifyIdentity),
            identifying.filter(|_| ssl_mode == Disabled),
        ];
        if let Some(idle) = idle.into_iter().flatten().next() {
            return Err(Diagnostic::new(format!(
                "`{}` has no effect under this `ssl-mode`",
                idle.key
            ))
            .help("set `ssl-mode: verify-identity`")
            .at(idle.key_location));
        }
        // Anyone can get a certificate for some name from a public authority.
        if ssl_mode == VerifyCa && options.get("ssl-ca").is_none() {
            return Err(Diagnostic::new("`ssl-mode: verify-ca` needs `ssl-ca`")
                .help(
                    "name the file with the server's authority, or set `ssl-mode: verify-identity`",
                )
                .at(options.required(SSL_MODE.name)?.location));
        }
        let read = |key: &str| {
            if let Some(pem) = options.text(key).filter(|text| text.contains("-----BEGIN ")) {
                return Ok(pem.into());
            }
            let (path, location) = (options.path(key)?, options.required(key)?.location);
            std::fs::read(&path).map_err(|error| {
                Diagnostic::new(format!("cannot read {}: {error}", path.display())).at(location)
            })
        };
        Ok(Address {
            hostname,
            port,
            ssl_mode,
            ssl_ca: options.get("ssl-ca").map(|_| read("ssl-ca")).transpose()?,
            ssl_cert_and_key: identifying
                .map(|_| Ok((read("ssl-cert")?, read("ssl-key")?)))
                .transpose()?,
            ssl_server_name: options.text("ssl-server-name").map(String::from),
            username: options.required("username")?.value.clone(),
            password: options.text("password").map(String::from),
            timeout: TIMEOUT.read(options)?,
            location: options.location(),
        })
    }

    /// In a confined process, the only addresses to connect to. The driver must not look the name
    /// up again, since the answer may have changed.
    pub async fn admitted(&self) -> Result<Option<Vec<IpAddr>>, Diagnostic> {
        let Some(confinement) = Confinement::current() else { return Ok(None) };
        let found =
            tokio::net::lookup_host((&*self.hostname, self.port)).await.map_err(|error| {
                self.unreachable(&self.hostname, Some((error.to_string(), "check `hostname`")))
            })?;
        let admitted = confinement
            .admit(&self.hostname, self.port, found)
            .map_err(|error| error.at(self.location))?;
        Ok(Some(admitted.iter().map(|address| address.ip()).collect()))
    }

    /// `failure` is the driver's reason with advice; `None` if the time ran out.
    pub fn unreachable(&self, server: &str, failure: Option<(String, &str)>) -> Diagnostic {
        let timeout = || {
            (
                format!("no answer in {:?}", self.timeout),
                "check `hostname` and `port`, or raise `connect.timeout`",
            )
        };
        let (reason, help) = failure.unwrap_or_else(timeout);
        Diagnostic::new(format!("cannot connect to {server}: {reason}"))
            .help(help)
            .at(self.location)
            .retryable()
    }
}
