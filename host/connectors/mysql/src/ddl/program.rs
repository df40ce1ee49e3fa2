//! Reads the statement that SHOW CREATE gives for a view, a routine, a trigger or an event: what it
//! depends on, and where it names a database or its definer.

use std::collections::BTreeSet;
use std::ops::Range;

use millrace_model::TableId;
use millrace_model::definitions::{Piece, Program, ProgramKind};

use super::session::Settings;
use super::tokens::{Cursor, Spanned, Token, name_at};

/// The name of a table or view follows these.
const BEFORE_RELATION: [&str; 11] = [
    "FROM",
    "JOIN",
    "STRAIGHT_JOIN",
    "UPDATE",
    "INTO",
    "TABLE",
    "TRUNCATE",
    "INSERT",
    "REPLACE",
    "IGNORE",
    "USING",
];
/// These end a list of tables.
const AFTER_RELATIONS: [&str; 9] =
    ["SELECT", "WHERE", "SET", "GROUP", "ORDER", "HAVING", "LIMIT", "VALUES", "DUPLICATE"];

/// What the server has, as it spells it.
pub(crate) trait Objects {
    fn relation(&self, id: &TableId) -> Option<TableId>;
    fn routine(&self, kind: ProgramKind, id: &TableId) -> Option<TableId>;
}

pub(crate) fn read_program(
    (kind, id): (ProgramKind, TableId),
    shown: &str,
    settings: Vec<(&'static str, String)>,
    objects: &impl Objects,
    is_mariadb: bool,
) -> Program {
    let modes =
        settings.iter().find(|(name, _)| *name == "sql_mode").map_or("", |(_, modes)| modes);
    let text = Spanned::new(shown, Settings::of_mode(modes), is_mariadb);
    let tokens = &text.tokens[..];
    let (statement, definer, relations, routines, assignments, dynamic_sql) = Default::default();
    let words = tokens.iter().filter_map(Token::name).map(str::to_lowercase).collect();
    let mut program = Program {
        kind,
        id,
        statement,
        definer,
        settings,
        relations,
        routines,
        words,
        assignments,
        dynamic_sql,
    };
    // The tokens that are replaced, in order.
    let mut edits = Vec::<(Range<usize>, Piece)>::new();
    let position =
        |words: &str| (0..tokens.len()).find(|&index| Cursor(&tokens[index..]).sees(words));
    let keyword = position(&kind.to_string()).unwrap_or_default();
    if let Some(start) = position("DEFINER =").filter(|start| *start < keyword) {
        let end = position("SQL SECURITY")
            .filter(|end| (start..keyword).contains(end))
            .unwrap_or(keyword);
        if let [Token::Name(user), _, Token::Name(host)] = &tokens[start + 2..end] {
            program.definer = Some((user.clone(), host.clone()));
        }
        edits.push((start..end, Piece::Definer));
    }
    if name_at(&tokens[(keyword + 1).min(tokens.len())..], "")
        .is_some_and(|(_, length)| length == 3)
    {
        edits.push((keyword + 1..keyword + 2, Piece::Database(program.id.database.clone())));
    }
    if let Some(preserve) = position("PRESERVE").filter(|_| kind == ProgramKind::Event) {
        let length = if Cursor(&tokens[preserve + 1..]).sees("DISABLE ON") { 3 } else { 1 };
        edits.push((preserve + 1..preserve + 1 + length, Piece::Sql("DISABLE".into())));
    }
    edits.extend(find_references(&text, keyword + 2, &mut program, objects));
    if program.words.contains("prepare") || program.words.contains("immediate") {
        let texts = tokens.iter().filter_map(|token| {
            if let Token::Text(text) = token { Some(text.to_lowercase() + " ") } else { None }
        });
        program.dynamic_sql = texts.collect();
    }
    program.assignments = assignments_in(&text);

    let mut done = 0;
    edits.sort_by_key(|(range, _)| range.start);
    for (range, piece) in edits.into_iter().filter(|(range, _)| range.end <= tokens.len()) {
        // Edits overlap only in text that no server prints.
        let Some(kept) = shown.get(done..text.spans[range.start].start) else { continue };
        program.statement.extend([Piece::Sql(kept.into()), piece]);
        done = text.spans[range.end - 1].end;
    }
    program.statement.push(Piece::Sql(shown[done..].into()));
    program
}

/// Whether a semicolon, which is no token, stands before the token with this index.
fn follows_statement(text: &Spanned, index: usize) -> bool {
    index > 0 && text.text[text.spans[index - 1].end..text.spans[index].start].contains(';')
}

/// Notes the relations and routines that are named from the token `start` on. Gives the tokens that name their databases.
fn find_references(
    text: &Spanned,
    start: usize,
    program: &mut Program,
    objects: &impl Objects,
) -> Vec<(Range<usize>, Piece)> {
    // For each open bracket and for what is outside all of them: whether a list of tables is under way.
    let (tokens, mut lists, mut edits) = (&text.tokens, vec![false], Vec::new());
    for index in start..tokens.len() {
        let (previous, is_any) = (&tokens[index - 1], |token: &Token, words: &[&str]| {
            words.iter().any(|word| token.is(word))
        });
        let outer = lists.last() == Some(&true);
        match previous {
            _ if follows_statement(text, index) => lists = vec![false],
            Token::Mark('(') => lists.push(outer),
            Token::Mark(')') if lists.len() > 1 => drop(lists.pop()),
            _ if is_any(previous, &["FROM", "UPDATE", "JOIN"]) => {
                lists.last_mut().into_iter().for_each(|list| *list = true)
            }
            _ if is_any(previous, &AFTER_RELATIONS) => {
                lists.last_mut().into_iter().for_each(|list| *list = false)
            }
            _ => {}
        }
        let Some((id, length)) =
            name_at(&tokens[index..], &program.id.database).filter(|_| !previous.is("."))
        else {
            continue;
        };
        let is_own_table = program.kind == ProgramKind::Trigger
            && previous.is("ON")
            && program.relations.is_empty();
        let is_listed = lists.last() == Some(&true) && is_any(previous, &[",", "("]);
        let may_be_relation =
            length == 3 || is_own_table || is_listed || is_any(previous, &BEFORE_RELATION);
        let is_called = tokens.get(index + length).is_some_and(|next| next.is("("));
        let kind = if previous.is("CALL") {
            Some(ProgramKind::Procedure)
        } else {
            is_called.then_some(ProgramKind::Function)
        };
        let relation = objects
            .relation(&id)
            .filter(|_| may_be_relation && kind != Some(ProgramKind::Procedure));
        let routine = kind.and_then(|kind| Some((kind, objects.routine(kind, &id)?)));
        let found =
            relation.as_ref().or(routine.as_ref().map(|(_, id)| id)).filter(|_| length == 3);
        edits.extend(found.map(|id| (index..index + 1, Piece::Database(id.database.clone()))));
        program.relations.extend(relation);
        program.routines.extend(routine);
    }
    edits
}

/// Those of SET, in a statement of its own or in an UPDATE.
fn assignments_in(text: &Spanned) -> Vec<(String, BTreeSet<String>)> {
    let (tokens, mut assignments) = (&text.tokens, Vec::new());
    for start in (1..tokens.len()).filter(|&index| tokens[index - 1].is("SET")) {
        let end = (start + 1..tokens.len()).find(|&index| {
            follows_statement(text, index) || tokens[index].is("WHERE") || tokens[index].is("SET")
        });
        for clause in Cursor(&tokens[start..end.unwrap_or(tokens.len())]).clauses() {
            let Some(equals) = clause.0.iter().position(|token| token.is("=")) else { continue };
            let Some(name) = clause.0[..equals].iter().rev().find_map(Token::name) else {
                continue;
            };
            let read =
                Cursor(&clause.0[equals..]).operands().into_iter().map(|word| word.to_lowercase());
            assignments.push((name.to_lowercase(), read.collect()));
        }
    }
    assignments
}
