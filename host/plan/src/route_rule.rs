//! The `route` rules of a pipeline file.

use millrace_model::{Diagnostic, Location, Setting, TableId};

use crate::SinkRule;
use crate::rules::{COMPONENT_KEYS, ComponentRule, Scope, read_component};
use crate::section::Section;
use crate::transform_rule::{ExpressionRule, StepRule, read_steps};

type Result<T> = std::result::Result<T, Diagnostic>;

const NAMING_KEYS: [&str; 2] = ["sink-table", "replace-symbol"];

pub(crate) struct RouteRule {
    pub(crate) scope: Scope,
    /// They come after the transform rule, and before a router.
    pub(crate) steps: Vec<StepRule>,
    pub(crate) destination: Destination,
    pub(crate) shard_column: Option<String>,
    pub(crate) location: Location,
}

pub(crate) enum Destination {
    /// The database's name, and the table's.
    Named([Vec<Piece>; 2]),
    Router(usize),
}

pub(crate) enum Piece {
    Text(String),
    SourceTable,
    /// `$1` is 0.
    Group(usize),
}

impl RouteRule {
    pub(crate) fn keys() -> Vec<&'static str> {
        [
            &["source-table", "sinks", "description", "shard-column", "steps"][..],
            &NAMING_KEYS,
            &COMPONENT_KEYS,
        ]
        .concat()
    }

    pub(crate) fn read(
        mut rule: Section,
        sinks: &[SinkRule],
        components: &mut Vec<ComponentRule>,
        expressions: &mut Vec<ExpressionRule>,
    ) -> Result<Self> {
        if let Some(location) = rule.find(&["projection", "filter", "primary-keys"]) {
            return Err(Diagnostic::new("a route has its expressions in its `steps`")
                .help("put this into a list under `steps:`")
                .at(location));
        }
        rule.allow(&Self::keys())?;
        let scope = Scope::read(&mut rule, sinks)?;
        let location = rule.location;
        let shard_column = rule.take_text("shard-column")?.map(|setting| setting.value);
        let steps = Section::list("a step", rule.take("steps"), rule.file)?;
        let steps = read_steps(steps, components, expressions)?;

        let has_router = rule.raw("component").is_some();
        let others: &[&str] = if has_router { &NAMING_KEYS } else { &COMPONENT_KEYS };
        if let Some(node) = others.iter().find_map(|key| rule.take(key)) {
            return Err(Diagnostic::new("a route has either a `sink-table` or a `component`")
                .help("remove the keys of the one that you do not want")
                .at(node.location));
        }
        let destination = if has_router {
            Destination::Router(read_component(rule, components)?)
        } else {
            let table = rule.take_text("sink-table")?.ok_or_else(|| rule.missing("sink-table"))?;
            read_named(&table, rule.take_text("replace-symbol")?, scope.tables.group_count())?
        };
        Ok(RouteRule { scope, steps, destination, shard_column, location })
    }

    /// The lower, the likelier it is that other tables have the same target.
    pub(crate) fn spread(&self) -> u8 {
        let Destination::Named(names) = &self.destination else { return 1 };
        let spread = |piece: &Piece| match piece {
            Piece::Text(_) => 0,
            Piece::Group(_) => 2,
            Piece::SourceTable => 3,
        };
        names.iter().flatten().map(spread).max().unwrap_or(0)
    }

    /// The target of `source`, unless a router chooses it.
    pub(crate) fn named_target(&self, source: &TableId) -> Option<TableId> {
        let Destination::Named(names) = &self.destination else { return None };
        let [database, table] = names.each_ref().map(|pieces| {
            String::from_iter(pieces.iter().map(|piece| match piece {
                Piece::Text(text) => text.as_str(),
                Piece::SourceTable => &source.table,
                Piece::Group(group) => self.scope.tables.groups(source)[*group],
            }))
        });
        Some(TableId::new(database, table))
    }
}

fn read_named(name: &Setting, symbol: Option<Setting>, groups: usize) -> Result<Destination> {
    let names = match name.value.split('.').map(str::trim).collect::<Vec<_>>()[..] {
        [database, table] if !database.is_empty() && !table.is_empty() => [database, table],
        [database, _, table] => {
            return Err(name
                .invalid("of the form `database.table`")
                .help(format!("write `{database}.{table}`")));
        }
        _ => return Err(name.invalid("of the form `database.table`")),
    };
    match &symbol {
        Some(symbol) if !names.iter().any(|name| name.contains(&symbol.value)) => {
            return Err(symbol.invalid("text that stands in `sink-table`"));
        }
        None if name.value.contains("<>") => {
            return Err(Diagnostic::new("`<>` stands for nothing here")
                .help("add `replace-symbol: <>` to put the source table's name there")
                .at(name.location));
        }
        _ => {}
    }
    let [database, table] =
        names.map(|text| {
            pieces(text, symbol.as_ref().map(|setting| setting.value.as_str()), groups).map_err(
                |number| {
                    Diagnostic::new(format!(
                "`${number}` stands for no group of `source-table`, which has {groups}"
            ))
            .help(r"put that part of the pattern in parentheses, or write `\$` for the character")
            .at(name.location)
                },
            )
        });
    Ok(Destination::Named([database?, table?]))
}

/// Fails with the number of a group that there is not.
fn pieces(
    mut text: &str,
    symbol: Option<&str>,
    groups: usize,
) -> std::result::Result<Vec<Piece>, usize> {
    let mut pieces = Vec::new();
    while let Some(first) = text.chars().next() {
        let digits = text
            .strip_prefix('$')
            .map_or(0, |rest| rest.bytes().take_while(u8::is_ascii_digit).count());
        let (piece, length) = match symbol.filter(|symbol| text.starts_with(symbol)) {
            Some(symbol) => (Piece::SourceTable, symbol.len()),
            None if text.starts_with(r"\$") => (Piece::Text("$".into()), 2),
            None if digits == 0 => (Piece::Text(first.into()), first.len_utf8()),
            None => {
                // As in Java, `$12` is `$1` and a 2 unless there are twelve groups.
                let number = |digits: usize| text[1..=digits].parse().unwrap_or(0);
                let digits = (1..=digits.min(3))
                    .rfind(|digits| (1..=groups).contains(&number(*digits)))
                    .ok_or(number(1))?;
                (Piece::Group(number(digits) - 1), digits + 1)
            }
        };
        pieces.push(piece);
        text = &text[length..];
    }
    Ok(pieces)
}
