//! What a statement in the log means to a job that follows rows.

use super::event::Event;
use super::event_type::QUERY_EVENT;
use crate::bytes::Bytes;
use crate::ddl::session::Settings;
use crate::ddl::tokens::{Token, tokens};

pub(super) enum Statement {
    Begin,
    Commit,
    Rollback,
    Savepoint(String),
    RollbackTo(String),
    XaStart,
    /// These three with the transaction's id as the log spells it.
    XaEnd(String),
    XaCommit(String),
    XaRollback(String),
    /// May define, change or remove tables.
    Defines(Query),
    Writes(Write),
    Other,
}

/// A statement that changes rows without row events.
pub(super) struct Write {
    pub(super) tokens: Vec<Token>,
    /// The session's default.
    pub(super) database: String,
    /// The databases of all tables that it has opened, through views, triggers and functions too.
    /// MariaDB logs none, and neither does MySQL for more than 16 or for a foreign key's parent.
    pub(super) opened_databases: Option<Vec<String>>,
}

pub(super) struct Query {
    /// In the client's character set.
    pub(super) text: Vec<u8>,
    pub(super) database: String,
    pub(super) settings: Settings,
}

/// A query event, or that of LOAD DATA, whose fixed part is longer.
pub(super) fn parse(event: &Event, is_mariadb: bool) -> Option<Statement> {
    let (mut bytes, extra) =
        (Bytes(event.data().get(8..)?), if event.kind() == QUERY_EVENT { 0 } else { 13 });
    let database_length = bytes.byte()?;
    bytes.take(2)?;
    let variables_length = bytes.little(2)? as usize;
    bytes.take(extra)?;
    let variables = Bytes(bytes.take(variables_length)?);
    let (database, text) = (bytes.take(database_length.into())?, bytes.0.get(1..)?);
    if text == b"BEGIN" {
        return Some(Statement::Begin);
    }
    let (mut settings, mut opened_databases) = (Settings::default(), None);
    // The variables come in the order of their codes, so an unknown one hides none of those read here.
    let _ = read_variables(variables, &mut settings, &mut opened_databases, is_mariadb);
    let query =
        Query { text: text.into(), database: String::from_utf8_lossy(database).into(), settings };
    Some(classify(query, opened_databases, is_mariadb))
}

fn read_variables(
    mut bytes: Bytes,
    settings: &mut Settings,
    opened_databases: &mut Option<Vec<String>>,
    is_mariadb: bool,
) -> Option<()> {
    const MARIADB_EXPLICIT_TIMESTAMPS: u64 = 1 << 24;
    const TOO_MANY_DATABASES: u8 = 254;
    const Q_FLAGS2: u8 = 0;
    const Q_SQL_MODE: u8 = 1;
    const Q_AUTO_INCREMENT: u8 = 3;
    const Q_CHARSET: u8 = 4;
    const Q_TIME_ZONE: u8 = 5;
    const Q_CATALOG_NZ: u8 = 6;
    const Q_LC_TIME_NAMES: u8 = 7;
    const Q_CHARSET_DATABASE: u8 = 8;
    const Q_TABLE_MAP_FOR_UPDATE: u8 = 9;
    const Q_MASTER_DATA_WRITTEN: u8 = 10;
    const Q_INVOKER: u8 = 11;
    const Q_UPDATED_DB_NAMES: u8 = 12;
    const Q_MICROSECONDS: u8 = 13;
    const Q_EXPLICIT_DEFAULTS_FOR_TIMESTAMP: u8 = 16;
    const Q_DDL_LOGGED_WITH_XID: u8 = 17;
    const Q_DEFAULT_COLLATION_FOR_UTF8MB4: u8 = 18;
    loop {
        match bytes.byte()? {
            Q_FLAGS2 => {
                let is_old = bytes.little(4)? & MARIADB_EXPLICIT_TIMESTAMPS == 0;
                settings.old_timestamps = is_mariadb.then_some(is_old);
            }
            Q_SQL_MODE => settings.sql_mode = bytes.little(8)?,
            Q_CHARSET => {
                settings.client = bytes.little(2)? as u16;
                settings.server = (bytes.little(4)? >> 16) as u16;
            }
            Q_EXPLICIT_DEFAULTS_FOR_TIMESTAMP => settings.old_timestamps = Some(bytes.byte()? == 0),
            Q_DEFAULT_COLLATION_FOR_UTF8MB4 => settings.utf8mb4_default = bytes.little(2)? as u16,
            Q_TIME_ZONE | Q_CATALOG_NZ => drop(bytes.prefixed(1)?),
            Q_INVOKER => drop((bytes.prefixed(1)?, bytes.prefixed(1)?)),
            Q_UPDATED_DB_NAMES => {
                let mut names = Vec::new();
                for _ in 0..bytes.byte().map(|count| count % TOO_MANY_DATABASES)? {
                    let name = bytes.take(bytes.0.iter().position(|byte| *byte == 0)?)?;
                    names.push(String::from_utf8_lossy(name).into_owned());
                    bytes.take(1)?;
                }
                *opened_databases = Some(names).filter(|names| !names.is_empty());
            }
            Q_LC_TIME_NAMES | Q_CHARSET_DATABASE => drop(bytes.take(2)?),
            Q_MICROSECONDS => drop(bytes.take(3)?),
            Q_AUTO_INCREMENT | Q_MASTER_DATA_WRITTEN => drop(bytes.take(4)?),
            Q_TABLE_MAP_FOR_UPDATE | Q_DDL_LOGGED_WITH_XID => drop(bytes.take(8)?),
            _ => return None,
        }
    }
}

fn classify(query: Query, opened_databases: Option<Vec<String>>, is_mariadb: bool) -> Statement {
    let text = String::from_utf8_lossy(&query.text).into_owned();
    let mut tokens = tokens(&text, query.settings, is_mariadb);
    // MariaDB's SET STATEMENT ... FOR and ANALYZE run the statement that follows them.
    let prefix = match &tokens[..] {
        [set, next, ..] if set.is("SET") && next.is("STATEMENT") => {
            tokens.iter().position(|token| token.is("FOR")).map_or(0, |index| index + 1)
        }
        [analyze, next, _, _, ..] if analyze.is("ANALYZE") && next.is("FORMAT") => 4,
        [analyze, ..] if analyze.is("ANALYZE") => 1,
        _ => 0,
    };
    tokens.drain(..prefix);
    let keyword = |index: usize| match tokens.get(index) {
        Some(Token::Word(word)) => word.to_ascii_uppercase(),
        _ => String::new(),
    };
    let last = || tokens.last().and_then(Token::name).unwrap_or_default().to_lowercase();
    let xid = || text.split_whitespace().nth(2).unwrap_or_default().to_ascii_lowercase();
    match (&*keyword(0), &*keyword(1)) {
        ("COMMIT", _) => Statement::Commit,
        ("ROLLBACK", "") => Statement::Rollback,
        ("ROLLBACK", _) => Statement::RollbackTo(last()),
        ("SAVEPOINT", _) => Statement::Savepoint(last()),
        ("XA", "START") => Statement::XaStart,
        ("XA", "END") => Statement::XaEnd(xid()),
        ("XA", "COMMIT") => Statement::XaCommit(xid()),
        ("XA", "ROLLBACK") => Statement::XaRollback(xid()),
        ("CREATE" | "ALTER" | "DROP" | "RENAME" | "TRUNCATE", _) => Statement::Defines(query),
        // The server logs a SELECT only as the call of a stored function that has written.
        ("INSERT" | "UPDATE" | "DELETE" | "REPLACE" | "LOAD" | "WITH" | "SELECT", _) => {
            Statement::Writes(Write { tokens, database: query.database, opened_databases })
        }
        _ => Statement::Other,
    }
}
