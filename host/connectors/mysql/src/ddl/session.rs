//! The settings that decide what a statement means.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use millrace_model::Encoding;
use mysql_async::Conn;

use crate::catalog::encoding;
use crate::connect::{select, select_one};

/// What holds for every session of one server.
#[derive(Default)]
pub(crate) struct Dialect {
    pub(crate) is_mariadb: bool,
    /// Names of databases and tables are stored in lower case.
    pub(crate) lowercase_names: bool,
    pub(crate) collations: HashMap<u16, Encoding>,
    /// Each character set's default collation.
    pub(crate) defaults: HashMap<String, Encoding>,
}

/// What a query event records of its session.
#[derive(Clone, Copy, Default)]
pub(crate) struct Settings {
    pub(crate) sql_mode: u64,
    /// These three are numbers of collations.
    pub(crate) client: u16,
    pub(crate) server: u16,
    pub(crate) utf8mb4_default: u16,
    /// `explicit_defaults_for_timestamp` is off.
    pub(crate) old_timestamps: bool,
}

#[derive(Clone)]
pub(crate) struct Session {
    pub(crate) dialect: Arc<Dialect>,
    pub(crate) settings: Settings,
    pub(crate) database: String,
}

impl Dialect {
    pub(crate) async fn load(conn: &mut Conn) -> Result<Self> {
        let mut dialect = Dialect {
            is_mariadb: conn.server_version().0 == 10 || conn.server_version().0 == 11,
            lowercase_names: select_one(conn, "SELECT @@lower_case_table_names = 1").await?,
            ..Dialect::default()
        };
        let query = "SELECT ID, COLLATION_NAME, IS_DEFAULT = 'Yes' FROM information_schema.COLLATIONS WHERE ID IS NOT NULL";
        for (number, name, is_default) in select::<(u16, String, bool)>(conn, query).await? {
            let Some(encoding) = encoding(Some(name)) else { continue };
            if is_default {
                dialect.defaults.insert(encoding.charset.clone(), encoding.clone());
            }
            dialect.collations.insert(number, encoding);
        }
        Ok(dialect)
    }
}

impl Settings {
    pub(super) fn real_is_float(self) -> bool {
        self.sql_mode & 1 != 0
    }

    pub(super) fn double_quotes_names(self) -> bool {
        self.sql_mode & 1 << 2 != 0
    }

    pub(super) fn has_backslash_escapes(self) -> bool {
        self.sql_mode & 1 << 20 == 0
    }

    /// Whether an ALTER fails where it would otherwise change a value to fit.
    pub(super) fn is_strict(self) -> bool {
        self.sql_mode & 3 << 21 != 0
    }

    pub(super) fn pads_chars(self) -> bool {
        self.sql_mode & 1 << 31 != 0
    }
}

impl Session {
    /// The encoding that a CHARACTER SET clause, a COLLATE clause, or both name.
    pub(super) fn encoding(
        &self,
        charset: Option<&str>,
        collation: Option<&str>,
    ) -> Option<Encoding> {
        if collation.is_some() {
            return encoding(collation.map(str::to_ascii_lowercase));
        }
        let charset = charset?.to_ascii_lowercase();
        let chosen = self.dialect.collations.get(&self.settings.utf8mb4_default);
        let default =
            self.dialect.defaults.get(if charset == "utf8" { "utf8mb3" } else { &charset });
        chosen.filter(|chosen| chosen.charset == charset).or(default).cloned()
    }
}
