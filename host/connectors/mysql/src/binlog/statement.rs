//! What a statement in the log means to a job that follows rows.

use millrace_model::TableId;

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
    /// Changes rows without row events, of tables that may be any of these.
    Writes(Vec<TableId>),
    Other,
}

pub(super) struct Query {
    /// In the client's character set.
    pub(super) text: Vec<u8>,
    pub(super) database: String,
    pub(super) settings: Settings,
}

/// A query event. `extra` is how many bytes it has after those of the usual fixed part.
pub(super) fn parse(event: &[u8], extra: usize, is_mariadb: bool) -> Option<Statement> {
    let mut bytes = Bytes(event.get(8..)?);
    let database_length = bytes.byte()?;
    bytes.take(2)?;
    let variables_length = bytes.little(2)? as usize;
    bytes.take(extra)?;
    let variables = Bytes(bytes.take(variables_length)?);
    let (database, text) = (bytes.take(database_length.into())?, bytes.0.get(1..)?);
    if text == b"BEGIN" {
        return Some(Statement::Begin);
    }
    let mut settings = Settings::default();
    // The variables come in the order of their codes, so an unknown one hides none of those read here.
    let _ = read_settings(variables, &mut settings, is_mariadb);
    let query =
        Query { text: text.into(), database: String::from_utf8_lossy(database).into(), settings };
    Some(classify(query, is_mariadb))
}

fn read_settings(mut bytes: Bytes, settings: &mut Settings, is_mariadb: bool) -> Option<()> {
    const MARIADB_EXPLICIT_TIMESTAMPS: u64 = 1 << 24;
    const TOO_MANY_DATABASES: u8 = 254;
    loop {
        match bytes.byte()? {
            0 => {
                settings.old_timestamps =
                    bytes.little(4)? & MARIADB_EXPLICIT_TIMESTAMPS == 0 && is_mariadb
            }
            1 => settings.sql_mode = bytes.little(8)?,
            4 => {
                settings.client = bytes.little(2)? as u16;
                settings.server = (bytes.little(4)? >> 16) as u16;
            }
            16 => settings.old_timestamps = bytes.byte()? == 0,
            18 => settings.utf8mb4_default = bytes.little(2)? as u16,
            5 | 6 => drop(bytes.prefixed(1)?),
            11 => drop((bytes.prefixed(1)?, bytes.prefixed(1)?)),
            12 => {
                for _ in 0..bytes.byte().map(|count| count % TOO_MANY_DATABASES)? {
                    bytes.take(bytes.0.iter().position(|byte| *byte == 0)? + 1)?;
                }
            }
            7 | 8 => drop(bytes.take(2)?),
            13 => drop(bytes.take(3)?),
            3 | 10 => drop(bytes.take(4)?),
            9 | 17 => drop(bytes.take(8)?),
            _ => return None,
        }
    }
}

fn classify(query: Query, is_mariadb: bool) -> Statement {
    let text = String::from_utf8_lossy(&query.text).into_owned();
    let tokens = tokens(&text, query.settings, is_mariadb);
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
        ("CREATE" | "ALTER" | "DROP" | "RENAME" | "TRUNCATE", _) | ("SET", "STATEMENT") => {
            Statement::Defines(query)
        }
        ("INSERT" | "UPDATE" | "DELETE" | "REPLACE" | "LOAD" | "WITH", _) => {
            let starts =
                (0..tokens.len()).filter(|&index| index == 0 || !tokens[index - 1].is("."));
            let table_at = |index: usize| match &tokens[index..] {
                [database, Token::Mark('.'), table, ..] => {
                    Some(TableId::new(database.name()?, table.name()?))
                }
                rest => Some(TableId::new(&query.database, rest.first()?.name()?)),
            };
            Statement::Writes(starts.filter_map(table_at).collect())
        }
        _ => Statement::Other,
    }
}
