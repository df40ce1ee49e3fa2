//! The options of a table or a database.

use millrace_model::Encoding;

use super::Read;
use super::column::comment;
use super::session::Session;
use super::tokens::Cursor;

/// Options that take one value and change nothing that a job copies.
const IDLE_OPTIONS: &[&str] = &[
    "ALGORITHM",
    "AUTOEXTEND_SIZE",
    "AUTO_INCREMENT",
    "AVG_ROW_LENGTH",
    "CHECKSUM",
    "COMPRESSION",
    "CONNECTION",
    "DATA DIRECTORY",
    "DELAY_KEY_WRITE",
    "ENCRYPTED",
    "ENCRYPTION",
    "ENGINE",
    "ENGINE_ATTRIBUTE",
    "INDEX DIRECTORY",
    "INSERT_METHOD",
    "KEY_BLOCK_SIZE",
    "LOCK",
    "MAX_ROWS",
    "MIN_ROWS",
    "PACK_KEYS",
    "PAGE_CHECKSUM",
    "PAGE_COMPRESSED",
    "PASSWORD",
    "ROW_FORMAT",
    "SECONDARY_ENGINE",
    "SECONDARY_ENGINE_ATTRIBUTE",
    "STATS_AUTO_RECALC",
    "STATS_PERSISTENT",
    "STATS_SAMPLE_PAGES",
    "STORAGE",
    "TABLESPACE",
    "TABLE_CHECKSUM",
    "TRANSACTIONAL",
    "UNION",
];
const IDLE_CLAUSES: &[&str] = &[
    "FORCE",
    "ENABLE KEYS",
    "DISABLE KEYS",
    "WITH VALIDATION",
    "WITHOUT VALIDATION",
    "START TRANSACTION",
    "SECONDARY_LOAD",
    "SECONDARY_UNLOAD",
];

#[derive(Default)]
pub(super) struct TableOptions {
    charset: Option<String>,
    collation: Option<String>,
    pub(super) comment: Option<String>,
    /// What CONVERT TO names.
    pub(super) conversion: Option<Box<TableOptions>>,
    /// MariaDB's WITH SYSTEM VERSIONING.
    pub(super) is_versioned: bool,
}

impl TableOptions {
    /// Says whether an option came next.
    pub(super) fn read(&mut self, cursor: &mut Cursor) -> Read<bool> {
        if cursor.eat("CONVERT TO") {
            let conversion = self.conversion.insert(Box::default());
            while conversion.read_encoding(cursor)? {}
            (self.charset, self.collation) = (None, None);
        } else if cursor.eat("WITH SYSTEM VERSIONING") {
            self.is_versioned = true;
        } else if cursor.eat("COMMENT") {
            self.comment = Some(comment(cursor)?);
        } else if cursor.eat_any(IDLE_OPTIONS).is_some() {
            cursor.eat("=");
            cursor.skip();
        } else {
            return Ok(cursor.eat_any(IDLE_CLAUSES).is_some() || self.read_encoding(cursor)?);
        }
        Ok(true)
    }

    pub(super) fn read_encoding(&mut self, cursor: &mut Cursor) -> Read<bool> {
        let mut ahead = *cursor;
        ahead.eat("DEFAULT");
        let Some(words) = ahead.eat_any(&["CHARACTER SET", "CHAR SET", "CHARSET", "COLLATE"])
        else {
            return Ok(false);
        };
        ahead.eat("=");
        *if words == "COLLATE" { &mut self.collation } else { &mut self.charset } =
            Some(ahead.name_or_text()?);
        *cursor = ahead;
        Ok(true)
    }

    pub(super) fn names_encoding(&self) -> bool {
        self.charset.is_some() || self.collation.is_some()
    }

    pub(super) fn encoding(
        &self,
        session: &Session,
        database: Option<&Encoding>,
    ) -> Option<Encoding> {
        match (self.charset.as_deref(), self.collation.as_deref()) {
            (Some(charset), None) if charset.eq_ignore_ascii_case("DEFAULT") => database.cloned(),
            (charset, collation) => session.encoding(charset, collation),
        }
    }
}
