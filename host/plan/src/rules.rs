//! The `transform` and `route` rules of a pipeline file.

use std::path::PathBuf;
use std::time::Duration;

use millrace_model::{Diagnostic, Location, Setting, TableId, nearest};
use serde_json::Value;

use crate::pattern::Patterns;
use crate::section::{Section, to_json};
use crate::{Limits, SinkRule};

type Result<T> = std::result::Result<T, Diagnostic>;

const COMPONENT_KEYS: [&str; 3] = ["component", "config", "limits"];
const DEFAULT_LIMITS: Limits =
    Limits { memory_bytes: 256 << 20, call_time: Duration::from_secs(10) };

/// A component as a rule names it.
pub struct ComponentRule {
    pub name: String,
    pub path: PathBuf,
    /// With `${ENV}` unexpanded.
    pub config: Value,
    pub limits: Limits,
    pub location: Location,
}

/// Which tables a rule applies to, on their way to which sinks.
pub(crate) struct Scope {
    pub(crate) tables: Patterns,
    /// Indices into the pipeline's sinks; `None` for all.
    sinks: Option<Vec<usize>>,
}

pub(crate) struct TransformRule {
    pub(crate) scope: Scope,
    /// Indices into the pipeline's components.
    pub(crate) steps: Vec<usize>,
    pub(crate) partition_keys: Vec<String>,
    pub(crate) location: Location,
}

pub(crate) struct RouteRule {
    pub(crate) scope: Scope,
    pub(crate) destination: Destination,
    pub(crate) shard_column: Option<String>,
    pub(crate) location: Location,
}

pub(crate) enum Destination {
    /// `symbol`, wherever it stands in `table`, is the source table's name.
    Named {
        table: TableId,
        symbol: Option<String>,
    },
    Router(usize),
}

impl Scope {
    fn read(rule: &mut Section, sinks: &[SinkRule]) -> Result<Self> {
        let tables =
            rule.take_patterns("source-table")?.ok_or_else(|| rule.missing("source-table"))?;
        let find = |name: &Setting| {
            let named: Vec<_> =
                (0..sinks.len()).filter(|&sink| sinks[sink].name == name.value).collect();
            let nearest =
                nearest(&name.value, sinks.iter().map(|sink| sink.name.as_str()), 1).concat();
            match named[..] {
                [sink] => Ok(sink),
                [] => Err(Diagnostic::new(format!("no sink is named `{}`", name.value))
                    .help(format!("the nearest is `{nearest}`"))),
                _ => Err(Diagnostic::new(format!("several sinks are named `{}`", name.value))
                    .help("give each a `name` of its own")),
            }
            .map_err(|error| error.at(name.location))
        };
        let names = rule.take_list("sinks")?;
        if names.as_ref().is_some_and(Vec::is_empty) {
            return Err(Diagnostic::new("`sinks` names no sink")
                .help("leave it out to mean all of them")
                .at(rule.location));
        }
        Ok(Scope {
            tables,
            sinks: names.map(|names| names.iter().map(find).collect()).transpose()?,
        })
    }

    pub(crate) fn covers(&self, sink: usize, table: &TableId) -> bool {
        self.sinks.as_ref().is_none_or(|sinks| sinks.contains(&sink)) && self.tables.matches(table)
    }
}

impl RouteRule {
    /// The target of `source`, unless a router chooses it.
    pub(crate) fn named_target(&self, source: &TableId) -> Option<TableId> {
        let Destination::Named { table, symbol } = &self.destination else { return None };
        let fill = |name: &String| {
            symbol.as_ref().map_or(name.clone(), |symbol| name.replace(symbol, &source.table))
        };
        Some(TableId::new(fill(&table.database), fill(&table.table)))
    }
}

impl TransformRule {
    pub(crate) fn read(
        mut rule: Section,
        sinks: &[SinkRule],
        components: &mut Vec<ComponentRule>,
    ) -> Result<Self> {
        rule.allow(
            &[
                &["source-table", "sinks", "description", "steps", "partition-keys"][..],
                &COMPONENT_KEYS,
            ]
            .concat(),
        )?;
        let scope = Scope::read(&mut rule, sinks)?;
        let location = rule.location;
        let listed = Section::list("a step", rule.take("steps"), rule.base)?;
        let partition_keys = Vec::from_iter(
            rule.take_list("partition-keys")?.into_iter().flatten().map(|key| key.value),
        );
        let steps = if listed.is_empty()
            && !partition_keys.is_empty()
            && rule.is_empty_but(&["description"])
        {
            Vec::new()
        } else if listed.is_empty() {
            vec![read_component(rule, components)?]
        } else {
            if let Some(node) = COMPONENT_KEYS.iter().find_map(|key| rule.take(key)) {
                return Err(Diagnostic::new(
                    "a rule with `steps` names its components in the steps",
                )
                .help("move this into one of the steps")
                .at(node.location));
            }
            let steps = listed.into_iter().map(|step| {
                step.allow(&[&["description"][..], &COMPONENT_KEYS].concat())?;
                read_component(step, components)
            });
            steps.collect::<Result<_>>()?
        };
        Ok(TransformRule { scope, steps, partition_keys, location })
    }
}

impl RouteRule {
    pub(crate) fn read(
        mut rule: Section,
        sinks: &[SinkRule],
        components: &mut Vec<ComponentRule>,
    ) -> Result<Self> {
        const NAMING_KEYS: [&str; 2] = ["sink-table", "replace-symbol"];
        let common = ["source-table", "sinks", "description", "shard-column"];
        rule.allow(&[&common[..], &NAMING_KEYS, &COMPONENT_KEYS].concat())?;
        let scope = Scope::read(&mut rule, sinks)?;
        let location = rule.location;
        let shard_column = rule.take_text("shard-column")?.map(|setting| setting.value);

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
            read_named(&table, rule.take_text("replace-symbol")?)?
        };
        Ok(RouteRule { scope, destination, shard_column, location })
    }
}

fn read_named(name: &Setting, symbol: Option<Setting>) -> Result<Destination> {
    let [database, table] = name.value.split('.').map(str::trim).collect::<Vec<_>>()[..] else {
        return Err(name.invalid("of the form `database.table`"));
    };
    if database.is_empty() || table.is_empty() {
        return Err(name.invalid("of the form `database.table`"));
    }
    if name.value.split('$').skip(1).any(|rest| rest.starts_with(|c: char| c.is_ascii_digit())) {
        return Err(Diagnostic::new("this version of Millrace cannot fill in capture groups")
            .help("use `replace-symbol` for the source table's name")
            .at(name.location));
    }
    match &symbol {
        Some(symbol) if !name.value.contains(&symbol.value) => {
            Err(symbol.invalid("text that stands in `sink-table`"))
        }
        None if name.value.contains("<>") => Err(Diagnostic::new("`<>` stands for nothing here")
            .help("add `replace-symbol: <>` to put the source table's name there")
            .at(name.location)),
        _ => Ok(Destination::Named {
            table: TableId::new(database, table),
            symbol: symbol.map(|symbol| symbol.value),
        }),
    }
}

fn read_component(mut rule: Section, components: &mut Vec<ComponentRule>) -> Result<usize> {
    let name = rule.raw("component").unwrap_or_default().to_owned();
    let path = rule.take_text("component")?.ok_or_else(|| rule.missing("component"))?;
    let config = match rule.take("config") {
        Some(node) if !node.is_null() => to_json(&node)?,
        _ => Value::Object(Default::default()),
    };
    let mut limits = DEFAULT_LIMITS;
    if let Some(node) = rule.take("limits") {
        let options = Section::new("`limits`", node, rule.base)?.into_options()?;
        options.allow(&[&["memory", "timeout"]])?;
        limits.memory_bytes = options.bytes("memory")?.unwrap_or(limits.memory_bytes);
        limits.call_time = options.duration("timeout")?.unwrap_or(limits.call_time);
    }
    let (location, path) = (path.location, rule.base.join(path.value));
    components.push(ComponentRule { name, path, config, limits, location });
    Ok(components.len() - 1)
}
