//! What a statement in the log means to a job that follows rows.

use millrace_model::TableId;

use super::bytes::Bytes;

#[derive(Debug, PartialEq)]
pub(super) enum Statement {
    Begin,
    Commit,
    Rollback,
    Savepoint(String),
    RollbackTo(String),
    /// Each with the transaction's id as the log spells it.
    XaStart,
    XaEnd(String),
    XaCommit(String),
    XaRollback(String),
    /// Changes these tables' definitions, or empties them.
    Alters(Vec<TableId>),
    DropsDatabase(String),
    /// Changes rows without row events, of tables that may be any of these.
    Writes(Vec<TableId>),
    Other,
}

/// A name, which is never a keyword when `quoted`, or one mark.
struct Token {
    text: String,
    quoted: bool,
}

/// A query event's statement and text.
pub(super) fn parse(event: &[u8]) -> Option<(Statement, String)> {
    parse_with(event, 0)
}

/// `extra` is how many bytes the event has after those of a query event's fixed part.
pub(super) fn parse_with(event: &[u8], extra: usize) -> Option<(Statement, String)> {
    let mut bytes = Bytes(event.get(8..)?);
    let database_length = bytes.byte()?;
    bytes.take(2)?;
    let variables_length = bytes.little(2)? as usize;
    bytes.take(extra + variables_length)?;
    let database = String::from_utf8_lossy(bytes.take(database_length.into())?);
    let text = String::from_utf8_lossy(bytes.0.get(1..)?).into_owned();
    Some((if text == "BEGIN" { Statement::Begin } else { classify(&text, &database) }, text))
}

fn classify(text: &str, database: &str) -> Statement {
    let tokens = tokens(text);
    let keywords: Vec<String> = tokens
        .iter()
        .map(|t| if t.quoted { String::new() } else { t.text.to_ascii_uppercase() })
        .collect();
    let keywords: Vec<&str> = keywords.iter().map(String::as_str).collect();
    let table_at =
        |index: usize| match (tokens.get(index)?, keywords.get(index + 1), tokens.get(index + 2)) {
            (owner, Some(&"."), Some(table)) => Some(TableId::new(&owner.text, &table.text)),
            (table, ..) => Some(TableId::new(database, &table.text)),
        };
    let tables_after = |words: &[&str]| {
        let marks = (0..keywords.len()).filter(|&index| words.contains(&keywords[index]));
        marks.filter_map(|index| table_at(index + 1)).collect()
    };
    let last = || tokens.last().map(|token| token.text.to_lowercase()).unwrap_or_default();
    let xid = || text.split_whitespace().nth(2).unwrap_or_default().to_ascii_lowercase();
    const MODIFIERS: [&str; 8] =
        ["ONLINE", "IGNORE", "UNIQUE", "FULLTEXT", "SPATIAL", "VECTOR", "OR", "REPLACE"];
    let object =
        keywords.iter().skip(1).copied().find(|word| !MODIFIERS.contains(word)).unwrap_or_default();
    match (&keywords[..], object) {
        (["COMMIT", ..], _) => Statement::Commit,
        (["ROLLBACK"], _) => Statement::Rollback,
        (["ROLLBACK", ..], _) => Statement::RollbackTo(last()),
        (["SAVEPOINT", ..], _) => Statement::Savepoint(last()),
        (["XA", ..], "START") => Statement::XaStart,
        (["XA", ..], "END") => Statement::XaEnd(xid()),
        (["XA", ..], "COMMIT") => Statement::XaCommit(xid()),
        (["XA", ..], "ROLLBACK") => Statement::XaRollback(xid()),
        (["DROP", ..], "DATABASE" | "SCHEMA") => Statement::DropsDatabase(last()),
        (["ALTER", ..] | ["CREATE", "OR", ..], "TABLE") => {
            Statement::Alters(tables_after(&["TABLE", "EXISTS"]))
        }
        (["DROP" | "RENAME", ..], "TABLE" | "TABLES") => {
            Statement::Alters(tables_after(&["TABLE", "TABLES", "EXISTS", ",", "TO"]))
        }
        (["TRUNCATE", ..], _) => Statement::Alters(tables_after(&["TRUNCATE", "TABLE"])),
        (["CREATE" | "DROP", ..], "INDEX") => Statement::Alters(tables_after(&["ON"])),
        (["INSERT" | "UPDATE" | "DELETE" | "REPLACE" | "LOAD" | "WITH", ..], _) => {
            let starts =
                (0..tokens.len()).filter(|&index| index == 0 || keywords[index - 1] != ".");
            Statement::Writes(starts.filter_map(table_at).collect())
        }
        _ => Statement::Other,
    }
}

/// Leaves out comments and strings. A version comment is read like the rest.
fn tokens(mut text: &str) -> Vec<Token> {
    let is_word = |c: char| c.is_alphanumeric() || c == '_' || c == '$' || !c.is_ascii();
    let mut tokens = Vec::new();
    loop {
        text = text.trim_start();
        let Some(first) = text.chars().next() else { return tokens };
        let after = |end: &str| text.split_once(end).map_or("", |(_, rest)| rest);
        if let Some(rest) = text.strip_prefix("/*!").or_else(|| text.strip_prefix("*/")) {
            text = rest.trim_start_matches(|c: char| c.is_ascii_digit() && first == '/');
        } else if text.starts_with("/*") {
            text = after("*/");
        } else if first == '#'
            || text.strip_prefix("--").is_some_and(|rest| rest.starts_with(char::is_whitespace))
        {
            text = after("\n");
        } else if matches!(first, '`' | '"' | '\'') {
            let (mut name, mut characters) = (String::new(), text[1..].chars());
            while let Some(character) = characters.next() {
                if character == first && !characters.as_str().starts_with(first) {
                    break;
                }
                let escapes = character == first || character == '\\' && first == '\'';
                name.extend(if escapes { characters.next() } else { Some(character) });
            }
            // Under ANSI_QUOTES, double quotes hold a name.
            tokens.extend((first != '\'').then_some(Token { text: name, quoted: true }));
            text = characters.as_str();
        } else {
            let length =
                if is_word(first) { text.find(|c| !is_word(c)).unwrap_or(text.len()) } else { 1 };
            tokens.extend(
                (first != ';').then(|| Token { text: text[..length].into(), quoted: false }),
            );
            text = &text[length..];
        }
    }
}
