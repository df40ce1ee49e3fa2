//! The actions of foreign keys, as statements spell them.

use millrace_model::Action;

use super::Read;
use super::tokens::{Cursor, tokens};

/// What a key does on a parent's delete, and on its update.
pub(crate) type Rules = (Option<Action>, Option<Action>);

pub(crate) fn action(words: &str) -> Option<Action> {
    match words {
        "CASCADE" => Some(Action::Cascade),
        "SET NULL" => Some(Action::SetNull),
        _ => None,
    }
}

/// What follows REFERENCES.
pub(super) fn references(cursor: &mut Cursor) -> Read<Rules> {
    const CHOICES: &[&str] = &[
        "CASCADE",
        "SET NULL",
        "SET DEFAULT",
        "NO ACTION",
        "RESTRICT",
        "FULL",
        "PARTIAL",
        "SIMPLE",
    ];
    cursor.name()?;
    if cursor.eat(".") {
        cursor.name()?;
    }
    cursor.group();
    let mut rules = Rules::default();
    while let Some(clause) = cursor.eat_any(&["MATCH", "ON DELETE", "ON UPDATE"]) {
        match (clause, cursor.eat_any(CHOICES).and_then(action)) {
            ("ON DELETE", action) => rules.0 = action,
            ("ON UPDATE", action) => rules.1 = action,
            _ => {}
        }
    }
    Ok(rules)
}

/// Each foreign key's name and rules, from the text that SHOW CREATE TABLE gives.
pub(crate) fn rules_in(definition: &str, is_mariadb: bool) -> Vec<(String, Rules)> {
    let tokens = tokens(definition, Default::default(), is_mariadb);
    let read = |mut cursor: Cursor| {
        let name = cursor.eat("CONSTRAINT").then(|| cursor.name())?.ok()?;
        cursor.eat("FOREIGN KEY").then(|| cursor.group())??;
        Some((name, cursor.eat("REFERENCES").then(|| references(&mut cursor))?.ok()?))
    };
    (0..tokens.len()).filter_map(|start| read(Cursor(&tokens[start..]))).collect()
}

/// Whether the body of CREATE TABLE or ALTER TABLE may add a cascading key, or remove one.
pub(super) fn changes_cascades(body: Cursor) -> bool {
    let adds = body.has("REFERENCES") && (body.has("CASCADE") || body.has("SET NULL"));
    adds || body.has("DROP FOREIGN KEY") || body.has("DROP CONSTRAINT")
}
