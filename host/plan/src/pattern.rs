//! Flink CDC's table patterns: `,` separates patterns, `.` separates names, `\.` is any
//! character, and the rest is a regular expression that matches a whole name in any case.

use millrace_model::{Diagnostic, Location, TableId, nearest};
use regex::{Regex, RegexBuilder};

const MAX_COMPILED_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(crate) struct Patterns(Vec<Pattern>);

pub(crate) struct Pattern {
    pub(crate) text: String,
    pub(crate) location: Location,
    database: Regex,
    table: Regex,
}

impl Patterns {
    pub(crate) fn add(&mut self, list: &str, location: Location) -> Result<(), Diagnostic> {
        let before = self.0.len();
        for text in split(list, ',').into_iter().filter(|text| !text.is_empty()) {
            self.0.push(Pattern::new(text, location).map_err(|error| error.at(location))?);
        }
        if self.0.len() == before {
            return Err(Diagnostic::new("no table pattern is given")
                .help(r"write `database.table`, or `database.\.*` for every table")
                .at(location));
        }
        Ok(())
    }

    pub(crate) fn matches(&self, table: &TableId) -> bool {
        self.0.iter().any(|pattern| pattern.matches(table))
    }

    /// Whether a pattern spells the table's own name out.
    pub(crate) fn names(&self, table: &TableId) -> bool {
        let spells =
            |pattern: &Pattern| split(&pattern.text, '.')[1].eq_ignore_ascii_case(&table.table);
        self.0.iter().any(|pattern| pattern.matches(table) && spells(pattern))
    }

    pub(crate) fn matches_database(&self, name: &str) -> bool {
        self.0.iter().any(|pattern| pattern.database.is_match(name))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Pattern> {
        self.0.iter()
    }
}

impl Pattern {
    pub(crate) fn matches_any(&self, tables: &[TableId]) -> bool {
        tables.iter().any(|table| self.matches(table))
    }

    /// `among` describes `tables`.
    pub(crate) fn unmatched(&self, tables: &[TableId], among: &str) -> Diagnostic {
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
        let refuse = |problem: &str| {
            Diagnostic::new(format!("the pattern `{text}` {problem}")).help(
                r"`.` separates database and table and `\.` is any character, as in `shop.order\.*`",
            )
        };
        let names = split(text, '.');
        let [database, table] = names[..] else {
            return Err(refuse("must have the form `database.table`"));
        };
        let compile = |name: &str| {
            if name.is_empty() {
                return Err(refuse("has an empty name"));
            }
            let expression = name.replace(r"\.", ".").replace(r"\,", ",");
            let build = |expression: &str| {
                let mut builder = RegexBuilder::new(expression);
                builder.case_insensitive(true).dot_matches_new_line(true);
                builder.size_limit(MAX_COMPILED_BYTES).build()
            };
            // Alone first, so that a stray `)` cannot pair with the group around it.
            build(&expression).and_then(|_| build(&format!("^(?:{expression})$"))).map_err(
                |error| {
                    let error = error.to_string();
                    let reason =
                        error.lines().last().unwrap_or_default().trim_start_matches("error: ");
                    refuse(&format!("is not a regular expression ({reason})"))
                },
            )
        };
        Ok(Pattern {
            text: text.into(),
            location,
            database: compile(database)?,
            table: compile(table)?,
        })
    }

    fn matches(&self, id: &TableId) -> bool {
        self.database.is_match(&id.database) && self.table.is_match(&id.table)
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
