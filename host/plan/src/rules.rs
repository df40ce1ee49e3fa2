//! What transform rules, routes and functions have in common.

use std::path::PathBuf;

use millrace_model::{Confinement, Diagnostic, Limits, Location, Setting, TableId, nearest};
use serde_json::Value;

use crate::section::{Section, to_json};
use crate::{SinkRule, amend};
use millrace_model::Patterns;

type Result<T> = std::result::Result<T, Diagnostic>;

pub(crate) const COMPONENT_KEYS: [&str; 4] = ["component", "config", "files", "limits"];

/// A component as a rule names it.
pub struct ComponentRule {
    pub name: String,
    /// With `python_code`, the folder of the pipeline file.
    pub path: PathBuf,
    pub python_code: Option<PythonCode>,
    /// With `${ENV}` unexpanded.
    pub config: Value,
    /// What it may read, by the names that it asks for.
    pub files: Vec<(String, PathBuf)>,
    pub limits: Limits,
    pub location: Location,
}

/// A function that stands in the pipeline file, as in Flink CDC.
pub struct PythonCode {
    pub source: String,
    /// Folders and zip files to import from.
    pub libraries: Vec<PathBuf>,
}

impl ComponentRule {
    /// The component's own, and then those of its files.
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.path].into_iter().chain(self.files.iter().map(|(_, path)| path))
    }

    pub fn paths_mut(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        [&mut self.path].into_iter().chain(self.files.iter_mut().map(|(_, path)| path))
    }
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
    if name.contains("${") {
        Confinement::forbid("a variable in a component's name", path.location)?;
    }
    let (location, path) = match Confinement::current() {
        Some(confinement) => (path.location, amend::uploaded_component(confinement, &path)?),
        None => (path.location, rule.file.base.join(path.value)),
    };
    components.push(read_rule(rule, name, path, location)?);
    Ok(components.len() - 1)
}

/// The rule for the component at `path`, with its `config`, `files` and `limits`.
pub(crate) fn read_rule(
    mut rule: Section,
    name: String,
    path: PathBuf,
    location: Location,
) -> Result<ComponentRule> {
    let config = match rule.take("config").or_else(|| rule.take("options")) {
        Some(node) if !node.is_null() => to_json(&node)?,
        _ => Value::Object(Default::default()),
    };
    let mut options = |key, name| {
        rule.take(key).map(|node| Section::new(name, node, rule.file)?.into_options()).transpose()
    };
    let limits = options("limits", "`limits`")?
        .map_or(Ok(Limits::default()), |given| Limits::read(&given))?;
    let files =
        options("files", "`files`")?.map(|mut given| given.take_prefixed("")).unwrap_or_default();
    let base = &rule.file.base;
    let files = files
        .iter()
        .map(|setting| Ok((setting.key.clone(), Confinement::join(base, setting)?)))
        .collect::<Result<_>>()?;
    Ok(ComponentRule { name, path, python_code: None, config, files, limits, location })
}
