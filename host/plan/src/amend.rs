//! Changes the file's tree before it is read: first by a run's overrides, then by a tenant's connections.

use std::collections::BTreeMap;
use std::path::PathBuf;

use millrace_model::{Confinement, Diagnostic, Location, Setting, nearest};

use crate::yaml::{Content, Entry, Node};

type Result<T> = std::result::Result<T, Diagnostic>;

pub(crate) fn amend(root: &mut Node, overrides: &BTreeMap<String, String>) -> Result<()> {
    let (location, Content::Map(file)) = (root.location, &mut root.content) else { return Ok(()) };
    file.retain(|entry| entry.key != "pipeline" || !entry.value.is_null());
    if file.iter().all(|entry| entry.key != "pipeline") {
        file.push(Entry { key: "pipeline".into(), location, value: Node::empty(location) });
    }
    for Entry { key: name, location, value } in file {
        let sections = match &mut value.content {
            Content::List(items) => Vec::from_iter(items.iter_mut().map(|item| &mut item.content)),
            single => vec![single],
        };
        for section in sections {
            let Content::Map(entries) = section else { continue };
            for (key, value) in overrides {
                if let Some(key) = key.strip_prefix(&format!("{name}.")) {
                    entries.retain(|entry| entry.key != key);
                    entries.push(literal(key, value, *location));
                }
            }
            match (Confinement::current(), name.as_str()) {
                (Some(confinement), "source" | "sink") => connect(entries, confinement)?,
                (None, "source" | "sink")
                    if let Some(named) = entries.iter().find(|entry| entry.key == "connection") =>
                {
                    return Err(Diagnostic::new("only a server has named connections")
                        .help("give `hostname`, `username` and `password` here")
                        .at(named.location));
                }
                _ => {}
            }
        }
    }
    Ok(())
}

/// An entry in whose value `${` stands for itself.
fn literal(key: &str, value: &str, location: Location) -> Entry {
    let content = Content::Scalar { text: value.replace("${", "$${"), plain: false };
    Entry { key: key.into(), location, value: Node { location, content } }
}

fn text(entry: &Entry) -> &str {
    if let Content::Scalar { text, .. } = &entry.value.content { text } else { "" }
}

/// Puts a connection's settings in the place of its name.
fn connect(entries: &mut Vec<Entry>, confinement: &Confinement) -> Result<()> {
    let is_variable = |text: &str| text.starts_with("${") && text.find('}') == Some(text.len() - 1);
    let is_inline = |entry: &&Entry| {
        Confinement::is_credential(&entry.key)
            && !text(entry).is_empty()
            && !is_variable(text(entry))
    };
    if let Some(secret) = entries.iter().find(is_inline) {
        return Err(Diagnostic::new(format!(
            "`{}` cannot stand in a pipeline on the server, whose text every writer can read",
            secret.key
        ))
        .help("save it in a connection, and write `connection: NAME`")
        .at(secret.location));
    }
    let Some(named) = entries.extract_if(.., |entry| entry.key == "connection").next() else {
        return Ok(());
    };
    let (name, location) = (text(&named), named.value.location);
    let settings = confinement
        .connections
        .get(name)
        .ok_or_else(|| unknown("connection", name, confinement.connections.keys(), location))?;
    entries.retain(|entry| {
        entry.key != "type"
            || settings.get("type").is_none_or(|saved| !saved.eq_ignore_ascii_case(text(entry)))
    });
    if let Some(clash) = entries
        .iter()
        .find(|entry| Confinement::is_destination(&entry.key) || settings.contains_key(&entry.key))
    {
        return Err(Diagnostic::new(format!(
            "`{}` cannot be given beside the connection `{name}`",
            clash.key
        ))
        .help("remove it here, and set it in the connection")
        .at(clash.location));
    }
    entries.extend(settings.iter().map(|(key, value)| literal(key, value, location)));
    Ok(())
}

/// The file of the uploaded component that `name` or `name@version` stands for.
pub(crate) fn uploaded_component(confinement: &Confinement, setting: &Setting) -> Result<PathBuf> {
    const SHORTEST_VERSION: usize = 8;
    let (name, version) = Confinement::reference(setting.value.trim());
    let hashes = confinement.components.get(name).ok_or_else(|| {
        unknown("component", name, confinement.components.keys(), setting.location)
    })?;
    let is_meant = |hash: &&String| {
        version.is_none_or(|prefix| prefix.len() >= SHORTEST_VERSION && hash.starts_with(prefix))
    };
    let hash = hashes.iter().rfind(is_meant).ok_or_else(|| {
        let versions =
            Vec::from_iter(hashes.iter().rev().take(5).map(|hash| format!("{name}@{hash:.12}")));
        Diagnostic::new(format!("the component `{name}` has no such version"))
            .help(format!("the latest are {}", versions.join(", ")))
            .at(setting.location)
    })?;
    Ok(confinement.component_folder.join(hash))
}

fn unknown<'a>(
    what: &str,
    name: &str,
    known: impl Iterator<Item = &'a String>,
    location: Location,
) -> Diagnostic {
    let help = match nearest(name, known, 1).first() {
        Some(nearest) => format!("the nearest is `{nearest}`"),
        None => format!("the tenant has none yet; see `millrace {what} --help`"),
    };
    Diagnostic::new(format!("there is no {what} `{name}`")).help(help).at(location)
}
