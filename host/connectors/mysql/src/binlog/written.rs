//! Which tables some SQL writes by name, as opposed to those that it only reads. The SQL is one
//! statement, or the body of a trigger or routine. In doubt, a table counts as written.

use millrace_model::TableId;

use crate::ddl::tokens::{Token, name_at, names_in};

const VERBS: [&str; 5] = ["INSERT", "REPLACE", "LOAD", "UPDATE", "DELETE"];
const MODIFIERS: [&str; 7] =
    ["LOW_PRIORITY", "HIGH_PRIORITY", "DELAYED", "QUICK", "IGNORE", "INTO", "HISTORY"];

fn is_any(token: &Token, words: &[&str]) -> bool {
    words.iter().any(|word| token.is(word))
}

/// Splits `tokens` at the first of `words` that is outside brackets.
fn split_at<'a>(tokens: &'a [Token], words: &[&str]) -> (&'a [Token], &'a [Token]) {
    let mut depth = 0;
    let place = tokens.iter().position(|token| {
        depth += i32::from(token.is("(")) - i32::from(token.is(")"));
        depth == 0 && is_any(token, words)
    });
    place.map_or((tokens, &[]), |place| (&tokens[..place], &tokens[place + 1..]))
}

pub(super) fn written_tables(tokens: &[Token], database: &str) -> Vec<TableId> {
    let mut written = Vec::new();
    for (index, verb) in tokens.iter().enumerate().filter(|(_, token)| is_any(token, &VERBS)) {
        let modifiers = tokens[index + 1..].iter().take_while(|token| is_any(token, &MODIFIERS));
        let rest = &tokens[index + 1 + modifiers.count()..];
        if verb.is("UPDATE") {
            // ON DUPLICATE KEY UPDATE names no table. FOR UPDATE may end a statement in a body.
            if !tokens[..index].last().is_some_and(|before| is_any(before, &["KEY", "FOR"])) {
                written.extend(updated(rest, database));
            }
        } else if verb.is("DELETE") {
            written.extend(deleted(rest, database));
        } else {
            let rest = if verb.is("LOAD") { split_at(rest, &["TABLE"]).1 } else { rest };
            let name = name_at(rest, database).filter(|_| !rest[0].is("TABLE"));
            written.extend(name.map(|(id, _)| id));
        }
    }
    written
}

fn updated(tokens: &[Token], database: &str) -> Vec<TableId> {
    let (tables, rest) = split_at(tokens, &["SET"]);
    let (mut assignments, mut aliases) = (split_at(rest, &VERBS).0, Vec::new());
    assignments = split_at(assignments, &["WHERE"]).0;
    while !assignments.is_empty() {
        let (assignment, later) = split_at(assignments, &[","]);
        match split_at(assignment, &["="]).0 {
            [.., alias, Token::Mark('.'), _] => aliases.extend(alias.name()),
            _ => return tables_in(tables, database).map(|(id, _)| id).collect(),
        }
        assignments = later;
    }
    with_aliases(tables, &aliases, database)
}

/// `DELETE FROM t`, `DELETE a, b FROM ...` or `DELETE FROM a, b USING ...`.
fn deleted(tokens: &[Token], database: &str) -> Vec<TableId> {
    let statement = split_at(split_at(tokens, &VERBS).0, &["WHERE"]).0;
    let (listed, tables) = match split_at(statement, &["FROM"]) {
        ([], rest) => split_at(rest, &["USING"]),
        parts => parts,
    };
    if tables.is_empty() {
        return Vec::from_iter(name_at(listed, database).map(|(id, _)| id));
    }
    with_aliases(tables, &Vec::from_iter(listed.iter().filter_map(Token::name)), database)
}

/// The tables of a join, each with its alias or the word that stands in the place of one.
fn tables_in<'a>(
    join: &'a [Token],
    database: &'a str,
) -> impl Iterator<Item = (TableId, Option<&'a str>)> {
    let starts = (0..join.len()).filter(|&index| {
        index == 0 || is_any(&join[index - 1], &[",", "(", "JOIN", "STRAIGHT_JOIN"])
    });
    starts.filter_map(move |start| {
        let (id, length) = name_at(&join[start..], database)?;
        let mut rest = &join[start + length..];
        if rest.first().is_some_and(|token| token.is("PARTITION")) {
            rest = split_at(rest, &[")"]).1;
        }
        Some((id, rest.iter().find(|token| !token.is("AS")).and_then(Token::name)))
    })
}

fn with_aliases(join: &[Token], aliases: &[&str], database: &str) -> Vec<TableId> {
    let is_listed =
        |name: &str| aliases.iter().any(|alias| alias.to_lowercase() == name.to_lowercase());
    let tables = tables_in(join, database)
        .filter(|(id, alias)| is_listed(&id.table) || alias.is_some_and(is_listed));
    let tables = Vec::from_iter(tables.map(|(id, _)| id));
    if tables.is_empty() { names_in(join, database) } else { tables }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ddl::tokens::tokens;

    #[test]
    fn tells_written_tables_from_read_ones() {
        for (sql, expected) in [
            ("REPLACE INTO x.sums SELECT REPLACE(a, 'b', 'c') FROM item FOR UPDATE", "x.sums"),
            ("INSERT IGNORE t SELECT * FROM u ON DUPLICATE KEY UPDATE a = 1", "d.t"),
            ("LOAD DATA INFILE 'f' REPLACE INTO TABLE t", "d.t"),
            ("UPDATE t SET a = (SELECT MAX(a) FROM u), b = 2", "d.t"),
            ("UPDATE t AS a JOIN x.u b USING (id) SET b.v = a.v WHERE a.v = 1", "x.u"),
            ("UPDATE t PARTITION (p0) a, u SET a.v = 1", "d.t"),
            ("UPDATE t, u SET v = 1", "d.t d.u"),
            ("WITH c AS (SELECT id FROM u) DELETE FROM t WHERE id IN (TABLE c)", "d.t"),
            ("DELETE a.* FROM t a JOIN u USING (id)", "d.t"),
            ("DELETE FROM u USING t, u WHERE t.id = u.id", "d.u"),
            (
                "BEGIN DELETE FROM t; INSERT INTO u SELECT * FROM v JOIN w USING (id); END",
                "d.t d.u",
            ),
        ] {
            let written = written_tables(&tokens(sql, Default::default(), false), "d");
            assert_eq!(
                Vec::from_iter(written.iter().map(TableId::to_string)).join(" "),
                expected,
                "{sql}"
            );
        }
    }
}
