//! What transform rules, routes and functions have in common.

use std::path::PathBuf;
use std::time::Duration;

use millrace_model::{Diagnostic, Location, Setting, TableId, nearest};
use serde_json::Value;

use crate::pattern::Patterns;
use crate::section::{Section, to_json};
use crate::{Limits, SinkRule};

type Result<T> = std::result::Result<T, Diagnostic>;

pub(crate) const COMPONENT_KEYS: [&str; 3] = ["component", "config", "limits"];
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

impl Scope {
    pub(crate) fn read(rule: &mut Section, sinks: &[SinkRule]) -> Result<Self> {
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

pub(crate) fn read_component(
    mut rule: Section,
    components: &mut Vec<ComponentRule>,
) -> Result<usize> {
    let name = rule.raw("component").unwrap_or_default().to_owned();
    let path = rule.take_text("component")?.ok_or_else(|| rule.missing("component"))?;
    let config = match rule.take("config").or_else(|| rule.take("options")) {
        Some(node) if !node.is_null() => to_json(&node)?,
        _ => Value::Object(Default::default()),
    };
    let mut limits = DEFAULT_LIMITS;
    if let Some(node) = rule.take("limits") {
        let options = Section::new("`limits`", node, rule.file)?.into_options()?;
        options.allow(&[&["memory", "timeout"]])?;
        limits.memory_bytes = options.bytes("memory")?.unwrap_or(limits.memory_bytes);
        limits.call_time = options.duration("timeout")?.unwrap_or(limits.call_time);
    }
    let (location, path) = (path.location, rule.file.base.join(path.value));
    components.push(ComponentRule { name, path, config, limits, location });
    Ok(components.len() - 1)
}
