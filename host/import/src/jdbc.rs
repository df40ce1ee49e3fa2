//! The server that a block's JDBC URL names.

use crate::hocon::Block;
use crate::{Imported, Keys};

#[derive(PartialEq)]
pub(crate) struct Url<'a> {
    pub(crate) driver: &'a str,
    /// Host and port; or SQLite's file.
    pub(crate) address: &'a str,
    pub(crate) database: &'a str,
    properties: &'a str,
}

impl<'a> Url<'a> {
    pub(crate) fn of(block: &'a Block) -> Option<Self> {
        let (driver, rest) =
            block.text(&["url", "base-url"])?.strip_prefix("jdbc:")?.split_once(':')?;
        let (rest, properties) = rest.split_once('?').unwrap_or((rest, ""));
        let (address, database) = rest
            .strip_prefix("//")
            .map_or((rest, ""), |address| address.split_once('/').unwrap_or((address, "")));
        Some(Url { driver, address, database, properties })
    }

    pub(crate) fn is_postgres(&self) -> bool {
        self.driver == "postgresql"
    }

    pub(crate) fn is_mysql(&self) -> bool {
        ["mysql", "mariadb"].contains(&self.driver)
    }

    pub(crate) fn keys(&self, type_name: &str, block: &Block, out: &mut Imported) -> Keys {
        let mut keys = Keys::from_iter([("type".into(), type_name.into())]);
        let mut hosts = self.address.split(',');
        let address = hosts.next().unwrap_or_default();
        if hosts.next().is_some() {
            out.note(block, "took the first host of the URL");
        }
        let (host, port) = address
            .rsplit_once(':')
            .filter(|_| !address.ends_with(']'))
            .map_or((address, None), |(host, port)| (host, Some(port)));
        keys.insert("hostname".into(), host.trim_matches(['[', ']']).into());
        keys.extend(port.map(|port| ("port".into(), port.into())));
        block.carry(&mut keys, "username", &["username", "user"]);
        block.carry(&mut keys, "password", &["password"]);
        block.has("driver");

        // With how much each settles, where several are given.
        let mut modes = Vec::new();
        for (name, value) in self
            .properties
            .split('&')
            .filter_map(|pair| pair.split_once('='))
            .chain(block.pairs("properties"))
        {
            match (name.to_lowercase().as_str(), value.to_lowercase().as_str()) {
                ("user", _) => _ = keys.insert("username".into(), value.into()),
                ("password", _) => _ = keys.insert("password".into(), value.into()),
                ("sslmode", "disable" | "disabled") | ("usessl" | "ssl", "false") => {
                    modes.push((3, "disabled"))
                }
                ("sslmode", mode) if mode.starts_with("verify") => {
                    modes.push((2, "verify-identity"))
                }
                ("verifyservercertificate" | "ssl", "true") => modes.push((2, "verify-identity")),
                ("sslmode", "require" | "required") | ("usessl" | "requiressl", "true") => {
                    modes.push((1, "required"))
                }
                _ => out.note(block, format!("left out the driver's property `{name}`")),
            }
        }
        keys.extend(modes.into_iter().max().map(|(_, mode)| ("ssl-mode".into(), mode.into())));
        keys
    }
}
