//! Flink CDC's table patterns: `,` separates patterns, `.` separates names, `\.` is any
//! character, and the rest is a regular expression that matches a whole name in any case.

use std::cell::Cell;

use regex_automata::meta::{self, Regex};
use regex_automata::util::syntax;

use crate::{Diagnostic, Location, TableId, nearest};

const MAX_CHARS: usize = 10_000;
const MAX_COMPILED_BYTES: usize = 4 << 20;
/// Of all patterns in a file.
const MAX_TOTAL_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct Patterns(Vec<Pattern>);

pub struct Pattern {
    pub text: String,
    pub location: Location,
    database: Name,
    table: Name,
}

/// Lists of thousands of plain names are common, and need no compiling.
enum Name {
    Plain(String),
    Matching(Regex),
}

impl Patterns {
    /// For a source with schemas: `list` without the database that a pattern of three names begins
    /// with. All must have the same one. It becomes `database`, unless that is known.
    pub fn without_database(
        list: &str,
        database: &mut Option<String>,
    ) -> Result<String, Diagnostic> {
        let shortened = split(list, ',').into_iter().filter(|text| !text.is_empty()).map(|text| {
            let refuse = |problem: String, help: &str| Diagnostic::new(format!("the pattern `{text:.200}` {problem}")).help(help);
            let names = split(text, '.');
            let has_wildcard = names.iter().any(|name| name.starts_with(['*', '+']));
            match (&names[..], &*database) {
                ([_, _], Some(_)) if !has_wildcard => return Ok(text),
                ([first, _, _], Some(known)) if !has_wildcard => {
                    let is_known = Name::new(first).is_ok_and(|name| name.matches(known) && name.group_count() == 0);
                    if first != known && !is_known {
                        return Err(refuse(format!("does not begin with the job's database, {known}"), "a job reads one database; give each other one a job of its own"));
                    }
                }
                ([first, _, _], None) if !has_wildcard && !first.is_empty() && !first.contains(['\\', '[', '(', '|', '*', '+', '?']) => *database = Some((*first).into()),
                _ => return Err(refuse("must have the form `database.schema.table`".into(), r"spell the database out; `.` separates the names and `\.` is any character, as in `shop.public.\.*`")),
            }
            Ok(text.split_once(names[0]).map_or(text, |(_, rest)| rest.trim_start().trim_start_matches('.')))
        });
        Ok(shortened.collect::<Result<Vec<_>, _>>()?.join(", "))
    }

    /// `total` counts the memory of the file's patterns.
    pub fn add(
        &mut self,
        list: &str,
        location: Location,
        total: &Cell<usize>,
    ) -> Result<(), Diagnostic> {
        let before = self.0.len();
        for text in split(list, ',').into_iter().filter(|text| !text.is_empty()) {
            let pattern = Pattern::new(text, location).map_err(|error| error.at(location))?;
            total.update(|bytes| {
                bytes + size_of::<Pattern>() + pattern.database.bytes() + pattern.table.bytes()
            });
            if total.get() > MAX_TOTAL_BYTES {
                let message = format!(
                    "the file's table patterns take more than {} MB",
                    MAX_TOTAL_BYTES >> 20
                );
                return Err(Diagnostic::new(message)
                    .help("use fewer or simpler ones")
                    .at(location));
            }
            self.0.push(pattern);
        }
        if self.0.len() == before {
            return Err(Diagnostic::new("no table pattern is given")
                .help(r"write `database.table`, or `database.\.*` for every table")
                .at(location));
        }
        Ok(())
    }

    pub fn matches(&self, table: &TableId) -> bool {
        self.0.iter().any(|pattern| pattern.matches(table))
    }

    /// Whether a pattern spells the table's own name out.
    pub fn names(&self, table: &TableId) -> bool {
        let spells =
            |pattern: &Pattern| split(&pattern.text, '.')[1].eq_ignore_ascii_case(&table.table);
        self.0.iter().any(|pattern| pattern.matches(table) && spells(pattern))
    }

    /// Whether a pattern spells both names out, alone or as one of several alternatives.
    pub fn spells_out(&self, table: &TableId) -> bool {
        let is_listed = |part: &str, name: &str| {
            part.split(['(', '|', ')']).any(|word| word.eq_ignore_ascii_case(name))
        };
        self.0.iter().filter(|pattern| pattern.matches(table)).any(|pattern| {
            let parts = split(&pattern.text, '.');
            is_listed(parts[0], &table.database) && is_listed(parts[1], &table.table)
        })
    }

    pub fn matches_database(&self, name: &str) -> bool {
        self.0.iter().any(|pattern| pattern.database.matches(name))
    }

    pub fn group_count(&self) -> usize {
        self.0
            .iter()
            .map(|pattern| pattern.database.group_count() + pattern.table.group_count())
            .sum()
    }

    /// The text of each group, numbered through the whole list. Only those of the first pattern that matches have any.
    pub fn groups<'a>(&self, id: &'a TableId) -> Vec<&'a str> {
        let first = self.0.iter().position(|pattern| pattern.matches(id));
        let groups = self.0.iter().enumerate().flat_map(|(index, pattern)| {
            let groups =
                [pattern.database.groups(&id.database), pattern.table.groups(&id.table)].concat();
            groups.into_iter().map(move |group| if Some(index) == first { group } else { "" })
        });
        groups.collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Pattern> {
        self.0.iter()
    }
}

impl Pattern {
    pub fn matches_database(&self, name: &str) -> bool {
        self.database.matches(name)
    }

    pub fn matches_any(&self, tables: &[TableId]) -> bool {
        tables.iter().any(|table| self.matches(table))
    }

    /// `among` describes `tables`.
    pub fn unmatched(&self, tables: &[TableId], among: &str) -> Diagnostic {
        let help = match nearest(&self.text, tables.iter().map(TableId::to_string), 5) {
            names if names.is_empty() => {
                "there are none at all; check the pattern and the user's grants".into()
            }
            names => format!("the nearest tables are {}", names.join(", ")),
        };
        Diagnostic::new(format!("the pattern `{}` matches no table {among}", self.text))
            .help(help)
            .at(self.location)
    }

    fn new(text: &str, location: Location) -> Result<Self, Diagnostic> {
        if text.chars().count() > MAX_CHARS {
            return Err(Diagnostic::new(format!(
                "a table pattern is longer than {MAX_CHARS} characters"
            ))
            .help("make it several, with commas between them"));
        }
        let names = split(text, '.');
        let refuse = |problem: &str| {
            Diagnostic::new(format!("the pattern `{text:.200}` {problem}")).help(advice(&names))
        };
        let [database, table] = names[..] else {
            return Err(refuse("must have the form `database.table`"));
        };
        let compile = |name| Name::new(name).map_err(|problem| refuse(&problem));
        Ok(Pattern {
            text: text.into(),
            location,
            database: compile(database)?,
            table: compile(table)?,
        })
    }

    pub fn matches(&self, id: &TableId) -> bool {
        self.database.matches(&id.database) && self.table.matches(&id.table)
    }
}

/// For a pattern that has been split at its dots. Most often, one was meant as any character.
fn advice(parts: &[&str]) -> String {
    let mut names: Vec<String> = Vec::new();
    for (index, part) in parts.iter().enumerate() {
        match names.last_mut() {
            Some(last) if part.starts_with(['*', '+']) && parts.len() > 2 => {
                *last += &format!(r"\.{part}")
            }
            _ if part.starts_with(['*', '+']) && index > 0 => names.push(format!(r"\.{part}")),
            _ => names.push((*part).into()),
        }
    }
    match &names[..] {
        [database, table] | [database, _, table] if names.len() > 2 || names != parts => {
            format!(
                r"write `{database:.100}.{table:.100}`: `.` separates the two names, and `\.` is any character"
            )
        }
        _ => r"`.` separates database and table and `\.` is any character, as in `shop.order\.*`"
            .into(),
    }
}

impl Name {
    fn new(name: &str) -> Result<Self, String> {
        if name.is_empty() {
            return Err("has an empty name".into());
        }
        if name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte)) {
            return Ok(Name::Plain(name.into()));
        }
        let expression = name.replace(r"\.", ".").replace(r"\,", ",");
        let rules = syntax::Config::new().case_insensitive(true).dot_matches_new_line(true);
        // Alone first, so that a stray `)` cannot pair with the group around it.
        syntax::parse_with(&expression, &rules).map_err(|error| {
            let error = error.to_string();
            format!(
                "is not a regular expression ({})",
                error.lines().last().unwrap_or_default().trim_start_matches("error: ")
            )
        })?;
        // Names are short, so the engines that are quick to build will do.
        let engines = meta::Config::new()
            .nfa_size_limit(Some(MAX_COMPILED_BYTES))
            .hybrid(false)
            .dfa(false)
            .onepass(false)
            .auto_prefilter(false);
        let regex =
            Regex::builder().syntax(rules).configure(engines).build(&format!("^(?:{expression})$"));
        regex
            .map(Name::Matching)
            .map_err(|_| format!("takes more than {} MB", MAX_COMPILED_BYTES >> 20))
    }

    fn bytes(&self) -> usize {
        match self {
            Name::Plain(name) => name.len(),
            Name::Matching(regex) => regex.memory_usage(),
        }
    }

    fn matches(&self, name: &str) -> bool {
        match self {
            Name::Plain(plain) => plain.eq_ignore_ascii_case(name),
            Name::Matching(regex) => regex.is_match(name),
        }
    }

    fn group_count(&self) -> usize {
        if let Name::Matching(regex) = self { regex.captures_len() - 1 } else { 0 }
    }

    fn groups<'a>(&self, name: &'a str) -> Vec<&'a str> {
        let Name::Matching(regex) = self else { return Vec::new() };
        let mut captures = regex.create_captures();
        regex.captures(name, &mut captures);
        (1..regex.captures_len())
            .map(|group| captures.get_group(group).map_or("", |span| &name[span.range()]))
            .collect()
    }
}

/// Splits at each `separator` that is neither escaped nor inside a repetition such as `{1,3}`.
fn split(text: &str, separator: char) -> Vec<&str> {
    let (mut escaped, mut in_braces) = (false, false);
    let parts = text.split(|character| {
        let splits = character == separator && !escaped && !in_braces;
        in_braces = character != '}' && (in_braces || (character == '{' && !escaped));
        escaped = character == '\\' && !escaped;
        splits
    });
    parts.map(str::trim).collect()
}
