//! The settings that decide what a statement means.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use millrace_model::{Encoding, TableId};
use mysql_async::Conn;

use crate::catalog::encoding;
use crate::connect::{is_mariadb, select, select_one};

/// What holds for every session of one server.
#[derive(Default)]
pub(crate) struct Dialect {
    pub(crate) is_mariadb: bool,
    pub(crate) names: Names,
    pub(crate) collations: HashMap<u16, Encoding>,
    /// Each character set's default collation.
    pub(crate) defaults: HashMap<String, Encoding>,
    /// For statements whose event does not say; see [`Settings::old_timestamps`].
    pub(crate) old_timestamps: bool,
    /// Its JSON shows a whole double as `1`, where MySQL 8 shows `1.0`.
    pub(crate) has_bare_doubles: bool,
}

/// How the server stores the names of databases and tables, by its `lower_case_table_names`.
#[derive(Default)]
pub(crate) enum Names {
    #[default]
    Exact,
    Lowercase,
    /// As they were declared, while statements and the log may spell them in any case. These are
    /// the spellings that have been seen, by their lower case. A database has no table's name.
    Declared(Mutex<HashMap<TableId, TableId>>),
}

impl Names {
    fn spellings(&self) -> Option<MutexGuard<'_, HashMap<TableId, TableId>>> {
        let Names::Declared(spellings) = self else { return None };
        Some(spellings.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// The name as the server's catalog has it.
    pub(crate) fn table(&self, id: TableId) -> TableId {
        let Some(spellings) = self.spellings() else {
            return if matches!(self, Names::Lowercase) { folded(&id) } else { id };
        };
        spellings.get(&folded(&id)).cloned().unwrap_or_else(|| {
            let database = spellings.get(&folded(&TableId::new(&id.database, "")));
            TableId::new(database.map_or(&id.database, |known| &known.database), id.table)
        })
    }

    /// The name of a table that is being declared with this spelling.
    pub(crate) fn declare(&self, id: TableId) -> TableId {
        self.spellings().map(|mut spellings| spellings.remove(&folded(&id)));
        let id = self.table(id);
        self.learn([&id]);
        id
    }

    pub(crate) fn learn<'a>(&self, ids: impl IntoIterator<Item = &'a TableId>) {
        let Some(mut spellings) = self.spellings() else { return };
        let names = ids.into_iter().flat_map(|id| [id.clone(), TableId::new(&id.database, "")]);
        spellings.extend(names.map(|id| (folded(&id), id)));
    }
}

/// Without case, as some servers compare names.
pub(crate) fn folded(id: &TableId) -> TableId {
    TableId::new(id.database.to_lowercase(), id.table.to_lowercase())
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
    pub(crate) old_timestamps: Option<bool>,
}

#[derive(Clone)]
pub(crate) struct Session {
    pub(crate) dialect: Arc<Dialect>,
    pub(crate) settings: Settings,
    pub(crate) database: String,
}

impl Dialect {
    pub(crate) async fn load(conn: &mut Conn) -> Result<Self> {
        let query = "SELECT @@lower_case_table_names, NOT @@global.explicit_defaults_for_timestamp, \
            FALSE /*!50708 OR CAST(CAST('1.0' AS JSON) AS CHAR) = '1' */";
        let (case, old_timestamps, has_bare_doubles): (u8, _, _) = select_one(conn, query).await?;
        let names = match case {
            0 => Names::Exact,
            1 => Names::Lowercase,
            _ => Names::Declared(Mutex::default()),
        };
        let is_mariadb = is_mariadb(conn);
        let mut dialect =
            Dialect { is_mariadb, names, old_timestamps, has_bare_doubles, ..Dialect::default() };
        let query = match is_mariadb && conn.server_version() >= (10, 10, 0) {
            true => {
                "SELECT ID, FULL_COLLATION_NAME, IS_DEFAULT = 'Yes' FROM information_schema.COLLATION_CHARACTER_SET_APPLICABILITY"
            }
            false => {
                "SELECT ID, COLLATION_NAME, IS_DEFAULT = 'Yes' FROM information_schema.COLLATIONS"
            }
        };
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
    const ANSI_QUOTES: u64 = 1 << 2;
    const NO_BACKSLASH_ESCAPES: u64 = 1 << 20;

    /// As far as the text of `sql_mode` decides what is a name and what is a string.
    pub(super) fn of_mode(modes: &str) -> Self {
        let bits = [
            ("ANSI_QUOTES", Self::ANSI_QUOTES),
            ("NO_BACKSLASH_ESCAPES", Self::NO_BACKSLASH_ESCAPES),
        ]
        .into_iter();
        let set = bits.filter(|(name, _)| modes.split(',').any(|mode| mode == *name));
        Settings { sql_mode: set.map(|(_, bit)| bit).sum(), ..Settings::default() }
    }

    pub(super) fn real_is_float(self) -> bool {
        self.sql_mode & 1 != 0
    }

    pub(super) fn double_quotes_names(self) -> bool {
        self.sql_mode & Self::ANSI_QUOTES != 0
    }

    pub(super) fn has_backslash_escapes(self) -> bool {
        self.sql_mode & Self::NO_BACKSLASH_ESCAPES == 0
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
        if let Some(collation) = collation.map(str::to_ascii_lowercase) {
            // MariaDB lets these leave their character set out.
            return encoding(Some(match collation.starts_with("uca1400") {
                true => format!("{}_{collation}", charset?.to_ascii_lowercase()),
                false => collation,
            }));
        }
        let charset = charset?.to_ascii_lowercase();
        let chosen = self.dialect.collations.get(&self.settings.utf8mb4_default);
        let default =
            self.dialect.defaults.get(if charset == "utf8" { "utf8mb3" } else { &charset });
        chosen.filter(|chosen| chosen.charset == charset).or(default).cloned()
    }
}
