//! What a tenant's pipeline may reach. It holds for a whole process, so no code path can lack it.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::{Component, Path, PathBuf};
use std::sync::OnceLock;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{Diagnostic, Location, Setting};

static CURRENT: OnceLock<Confinement> = OnceLock::new();

/// Has no `Debug`, because it holds secrets.
#[derive(Default, Serialize, Deserialize)]
pub struct Confinement {
    pub hosts: Vec<HostRule>,
    /// In place of the environment.
    pub variables: BTreeMap<String, String>,
    /// Each one's settings.
    pub connections: BTreeMap<String, BTreeMap<String, String>>,
    /// Each one's hashes, the latest last. They name its files in `component_folder`.
    pub components: BTreeMap<String, Vec<String>>,
    pub component_folder: PathBuf,
}

/// An address, a network or a name, with or without a port.
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HostRule {
    text: String,
    host: Host,
    port: Option<u16>,
}

#[derive(Clone)]
enum Host {
    Network(IpNet),
    Name(String),
}

impl Confinement {
    pub const S3_KEYS: &[&str; 5] =
        &["s3.endpoint", "s3.region", "s3.access-key", "s3.secret-key", "s3.path.style.access"];

    /// Confines this process for good. Only the first call counts.
    pub fn impose(self) {
        CURRENT.get_or_init(|| self);
    }

    pub fn current() -> Option<&'static Self> {
        CURRENT.get()
    }

    /// Whether the key is one that a server takes only from a connection or a variable.
    pub fn is_credential(key: &str) -> bool {
        const ENDS: [&str; 10] = [
            "password",
            "ssl-key",
            "access-key",
            "secret-key",
            "access-key-id",
            "jaas.config",
            "client.secret",
            "keystore.key",
            "token",
            "credential",
        ];
        ENDS.iter().any(|end| key.ends_with(end))
    }

    /// Whether a change of the key could send a connection's secrets elsewhere, or unprotected.
    pub fn is_destination(key: &str) -> bool {
        const STARTS: [&str; 11] = [
            "hostname",
            "port",
            "ssl-",
            "s3.",
            "jdbc",
            "properties.",
            "catalog.properties.",
            "fenodes",
            "benodes",
            "load-url",
            "url",
        ];
        STARTS.iter().any(|start| key.starts_with(start))
    }

    /// Fails in a confined process.
    pub fn forbid(what: &str, location: Location) -> Result<(), Diagnostic> {
        match Self::current() {
            Some(_) => Err(Diagnostic::new(format!("{what} is not allowed on the server"))
                .help("remove it")
                .at(location)),
            None => Ok(()),
        }
    }

    /// The path that a setting names. In a confined process it must stay below `base`, where a
    /// tenant has no way to make a link.
    pub fn join(base: &Path, setting: &Setting) -> Result<PathBuf, Diagnostic> {
        let stays = Path::new(&setting.value)
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        match stays || Self::current().is_none() {
            true => Ok(base.join(&setting.value)),
            false => Err(setting
                .invalid("a path within the tenant's folder")
                .help("write it without `..` and without a leading `/`")),
        }
    }

    /// The name and the version of `name`, `name.wasm` or `name@version`.
    pub fn reference(text: &str) -> (&str, Option<&str>) {
        let (name, version) =
            text.split_once('@').map_or((text, None), |(name, version)| (name, Some(version)));
        (name.trim_start_matches("./").trim_end_matches(".wasm"), version)
    }

    /// Those of `host`'s addresses that may be used. The caller must connect to no other.
    pub fn admit(
        &self,
        host: &str,
        port: u16,
        found: impl Iterator<Item = SocketAddr>,
    ) -> Result<Vec<SocketAddr>, Diagnostic> {
        let is_allowed = |address: &SocketAddr| {
            // A connection to the unspecified address reaches this machine.
            let address = address.ip().to_canonical();
            !address.is_unspecified()
                && self.hosts.iter().any(|rule| rule.allows(host, address, port))
        };
        let allowed = Vec::from_iter(found.filter(is_allowed));
        if allowed.is_empty() {
            return Err(Diagnostic::new(format!(
                "{host}:{port} is not among the hosts that the tenant may connect to"
            ))
            .help("check the name and the port, or ask the server's admin to allow it"));
        }
        Ok(allowed)
    }
}

impl HostRule {
    fn allows(&self, name: &str, address: IpAddr, port: u16) -> bool {
        self.port.is_none_or(|allowed| allowed == port)
            && match &self.host {
                Host::Network(network) => network.contains(&address),
                Host::Name(allowed) => allowed.eq_ignore_ascii_case(name),
            }
    }
}

impl TryFrom<String> for HostRule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let network = |text: &str| {
            let text =
                text.strip_prefix('[').and_then(|inner| inner.strip_suffix(']')).unwrap_or(text);
            text.parse()
                .or_else(|_| text.parse::<IpAddr>().map(IpNet::from))
                .ok()
                .map(Host::Network)
        };
        let name = |text: &str| {
            let is_name =
                text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
            (is_name && text.contains(char::is_alphabetic)).then(|| Host::Name(text.into()))
        };
        let with_port = || {
            let (host, port) = text.rsplit_once(':')?;
            Some((network(host).or_else(|| name(host))?, Some(port.parse().ok()?)))
        };
        match network(&text).or_else(|| name(&text)).map(|host| (host, None)).or_else(with_port) {
            Some((host, port)) => Ok(HostRule { text, host, port }),
            None => Err(format!(
                "`{text:.100}` is no host such as `10.0.0.0/8`, `10.1.2.3:3306`, `[fd00::1]:5432` or `db.example.com`"
            )),
        }
    }
}

impl From<HostRule> for String {
    fn from(rule: HostRule) -> Self {
        rule.text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_goes_by_the_resolved_address_and_the_port() {
        for (rule, name, address, is_allowed) in [
            ("10.0.0.0/8", "db", "10.9.9.9:1", true),
            ("10.0.0.0/8", "10.0.0.1.example", "192.0.2.1:1", false),
            ("10.0.0.0/8:3306", "db", "10.9.9.9:3307", false),
            ("10.1.2.3:3306", "db", "[::ffff:10.1.2.3]:3306", true),
            ("::/0", "db", "[::ffff:10.1.2.3]:3306", false),
            ("0.0.0.0/1", "0", "0.0.0.0:1", false),
            ("[fd00::1]:5432", "db", "[fd00::1]:5432", true),
            ("fd00::1:5432", "db", "[fd00::1]:5432", false),
            ("db.example:1", "DB.example", "192.0.2.1:1", true),
            ("db.example", "x.db.example", "192.0.2.1:1", false),
        ] {
            let confinement = Confinement {
                hosts: vec![rule.to_owned().try_into().unwrap()],
                ..Confinement::default()
            };
            let address: SocketAddr = address.parse().unwrap();
            assert_eq!(
                confinement.admit(name, address.port(), [address].into_iter()).is_ok(),
                is_allowed,
                "{rule} {address}"
            );
        }
        for rule in ["", "*", "10.0.0", "10.0.0.0/33", "db:http", "db:70000"] {
            assert!(HostRule::try_from(rule.to_owned()).is_err(), "{rule}");
        }
    }
}
