//! SeaTunnel's names and regular expressions as table patterns.

use regex_automata::meta::Regex;

#[derive(Clone, PartialEq)]
pub(crate) enum Tables {
    /// `database.table`.
    One(String),
    /// A regular expression over such names.
    Matching(String),
}

impl Tables {
    pub(crate) fn pattern(&self) -> String {
        match self {
            Tables::One(name) => match name.split_once('.') {
                Some((database, table)) => format!("{}.{}", literal(database), literal(table)),
                None => format!(r"\.*.{}", literal(name)),
            },
            Tables::Matching(regex) => {
                Vec::from_iter(alternatives(regex).iter().map(|tokens| pattern_of(tokens)))
                    .join(", ")
            }
        }
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        match self {
            Tables::One(table) => table == name,
            Tables::Matching(regex) => {
                Regex::new(&format!("^(?:{regex})$")).is_ok_and(|compiled| compiled.is_match(name))
            }
        }
    }
}

fn literal(name: &str) -> String {
    let is_variable = name.contains("${");
    String::from_iter(name.chars().map(|character| match character {
        '$' | '{' | '}' if is_variable => character.into(),
        _ if character.is_ascii_punctuation() && !"_-".contains(character) || character == ' ' => {
            format!(r"\x{:02X}", character as u8)
        }
        _ => character.to_string(),
    }))
}

/// The parts between the `|` that stand outside all groups, each as characters, escapes and classes.
fn alternatives(regex: &str) -> Vec<Vec<String>> {
    let (mut all, mut tokens, mut depth, mut rest) = (Vec::new(), Vec::new(), 0, regex.chars());
    while let Some(first) = rest.next() {
        let mut token = String::from(first);
        match first {
            '\\' => token.extend(rest.next()),
            '[' => {
                token.extend(rest.by_ref().take_while(|character| *character != ']').chain([']']))
            }
            '(' => depth += 1,
            ')' => depth -= 1,
            '^' => continue,
            '$' if !rest.as_str().starts_with('{') => continue,
            '|' if depth == 0 => {
                all.push(std::mem::take(&mut tokens));
                continue;
            }
            _ => {}
        }
        tokens.push(token);
    }
    all.push(tokens);
    all
}

/// Here `.` separates the two names, and `\.` is any character: the other way round.
fn pattern_of(tokens: &[String]) -> String {
    let swapped = |tokens: &[String]| {
        String::from_iter(tokens.iter().map(|token| if token == "." { r"\." } else { token }))
    };
    let is_repeated = |index: usize| {
        tokens.get(index + 1).is_some_and(|next| ["*", "+", "?", "{"].contains(&next.as_str()))
    };
    let dot = tokens
        .iter()
        .position(|token| token == r"\." || token == "[.]")
        .or_else(|| (0..tokens.len()).find(|&index| tokens[index] == "." && !is_repeated(index)));
    match dot {
        Some(dot) => format!("{}.{}", swapped(&tokens[..dot]), swapped(&tokens[dot + 1..])),
        None if tokens.first().is_some_and(|token| token == ".") => {
            format!(r"\.*.{}", swapped(tokens))
        }
        None => format!(r"{}.\.*", swapped(tokens)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn regular_expressions_become_patterns() {
        for (regex, pattern) in [
            (r"shop.*\..*", r"shop\.*.\.*"),
            (r"shop.order_\d+", r"shop.order_\d+"),
            (r"^a\.(b|c)$|d\.e", "a.(b|c), d.e"),
            (".*_log", r"\.*.\.*_log"),
            ("shop.*", r"shop\.*.\.*"),
        ] {
            assert_eq!(Tables::Matching(regex.into()).pattern(), pattern);
        }
        assert_eq!(Tables::One("a b.c+d".into()).pattern(), r"a\x20b.c\x2Bd");
    }
}
