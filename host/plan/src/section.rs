//! Reads one mapping of the pipeline file.

use std::cell::Cell;
use std::cell::{OnceCell, RefCell};
use std::path::PathBuf;

use millrace_model::{Diagnostic, Location, Options, Patterns, Setting};
use serde_json::Value;

use crate::env;
use crate::written::Written;
use crate::yaml::{Content, Entry, Node};

type Result<T> = std::result::Result<T, Diagnostic>;

/// What all sections of one file share.
pub(crate) struct File {
    /// The folder that its paths are relative to.
    pub(crate) base: PathBuf,
    pub(crate) text: String,
    /// How much memory its table patterns have taken so far.
    pub(crate) pattern_bytes: Cell<usize>,
    expression_bytes: Cell<usize>,
    /// Set for a source with schemas. Its first pattern names the database, if no key does.
    pub(crate) database: OnceCell<RefCell<Option<String>>>,
}

impl File {
    pub(crate) fn new(base: PathBuf, text: String) -> Self {
        File {
            base,
            text,
            pattern_bytes: Cell::default(),
            expression_bytes: Cell::default(),
            database: OnceCell::new(),
        }
    }

    pub(crate) fn count_expression(&self, written: &Written) -> Result<()> {
        const MOST: usize = 1 << 20;
        self.expression_bytes.update(|bytes| bytes + written.text.len());
        match self.expression_bytes.get() > MOST {
            true => Err(Diagnostic::new(format!(
                "the file's expressions are longer than {} MB together",
                MOST >> 20
            ))
            .at(written.location)),
            false => Ok(()),
        }
    }
}

pub(crate) struct Section<'a> {
    name: &'static str,
    pub(crate) location: Location,
    pub(crate) file: &'a File,
    entries: Vec<Entry>,
}

impl<'a> Section<'a> {
    pub(crate) fn new(name: &'static str, node: Node, file: &'a File) -> Result<Self> {
        let location = node.location;
        match node.content {
            _ if node.is_null() => Ok(Section { name, location, file, entries: Vec::new() }),
            Content::Map(entries) => Ok(Section { name, location, file, entries }),
            _ => Err(Diagnostic::new(format!("{name} must be a set of `key: value` lines"))
                .help("check the indentation, and that a space follows each colon")
                .at(location)),
        }
    }

    /// The sections of a list, or the one that stands in its place.
    pub(crate) fn list(
        name: &'static str,
        node: Option<Node>,
        file: &'a File,
    ) -> Result<Vec<Self>> {
        let nodes = match node {
            Some(Node { content: Content::List(items), .. }) => items,
            other => other.into_iter().filter(|node| !node.is_null()).collect(),
        };
        nodes.into_iter().map(|node| Section::new(name, node, file)).collect()
    }

    pub(crate) fn allow(&self, known: &[&str]) -> Result<()> {
        let Some(entry) = self.entries.iter().find(|e| !known.contains(&e.key.as_str())) else {
            return Ok(());
        };
        Err(Options::unknown_key(&entry.key, self.name, known).at(entry.location))
    }

    pub(crate) fn take(&mut self, key: &str) -> Option<Node> {
        let index = self.entries.iter().position(|entry| entry.key == key)?;
        Some(self.entries.remove(index).value)
    }

    /// Where the first of `keys` stands that is given.
    pub(crate) fn find(&self, keys: &[&str]) -> Option<Location> {
        self.entries
            .iter()
            .find(|entry| keys.contains(&entry.key.as_str()))
            .map(|entry| entry.location)
    }

    pub(crate) fn missing(&self, key: &str) -> Diagnostic {
        let present = self.entries.iter().map(|entry| (entry.key.as_str(), entry.location));
        Options::missing_key(key, self.name, self.location, present)
    }

    /// A value as it was typed, with `${ENV}` unexpanded.
    pub(crate) fn raw(&self, key: &str) -> Option<&str> {
        match &self.entries.iter().find(|entry| entry.key == key)?.value.content {
            Content::Scalar { text, .. } => Some(text),
            _ => None,
        }
    }

    /// A value with `${ENV}` expanded, which stays in the section.
    pub(crate) fn peek(&self, key: &str) -> Result<Option<String>> {
        let entry = self.entries.iter().find(|entry| entry.key == key);
        entry.map(|entry| Ok(text(key, &entry.value)?.trim().into())).transpose()
    }

    /// A value that must not be empty.
    pub(crate) fn take_text(&mut self, key: &str) -> Result<Option<Setting>> {
        let Some(node) = self.take(key) else { return Ok(None) };
        let (value, location) = (text(key, &node)?, node.location);
        let setting = Setting { key: key.into(), value, key_location: location, location };
        if node.is_null() || setting.value.trim().is_empty() {
            return Err(setting.invalid("given a value"));
        }
        Ok(Some(setting))
    }

    /// An expression, with `${ENV}` unexpanded. An empty one counts as none.
    pub(crate) fn take_written(&mut self, key: &str) -> Result<Option<Written>> {
        let Some(node) = self.take(key).filter(|node| !node.is_null()) else { return Ok(None) };
        let Content::Scalar { text: raw, .. } = &node.content else {
            return text(key, &node).map(|_| None);
        };
        Ok((!raw.trim().is_empty()).then(|| Written { text: raw.clone(), location: node.location }))
    }

    /// Words, separated by commas or given as a list, which may be empty.
    pub(crate) fn take_list(&mut self, key: &str) -> Result<Option<Vec<Setting>>> {
        let nodes = match self.take(key) {
            None => return Ok(None),
            Some(Node { content: Content::List(items), .. }) => items,
            Some(node) => Vec::from_iter(Some(node).filter(|node| !node.is_null())),
        };
        let mut words = Vec::new();
        for node in nodes {
            let location = node.location;
            let setting = |word: &str| Setting {
                key: key.into(),
                value: word.trim().into(),
                key_location: location,
                location,
            };
            words.extend(
                text(key, &node)?.split(',').map(setting).filter(|word| !word.value.is_empty()),
            );
        }
        Ok(Some(words))
    }

    /// Table patterns, separated by commas or given as a list.
    pub(crate) fn take_patterns(&mut self, key: &str) -> Result<Option<Patterns>> {
        let nodes = match self.take(key) {
            None => return Ok(None),
            Some(Node { content: Content::List(items), .. }) if !items.is_empty() => items,
            Some(node) => vec![node],
        };
        let mut patterns = Patterns::default();
        for node in nodes {
            let mut list = text(key, &node)?;
            if let Some(database) = self.file.database.get() {
                list = Patterns::without_database(&list, &mut database.borrow_mut())
                    .map_err(|error| error.at(node.location))?;
            }
            patterns.add(&list, node.location, &self.file.pattern_bytes)?;
        }
        Ok(Some(patterns))
    }

    /// The keys that were not taken, each of which must have a single value.
    pub(crate) fn into_options(self) -> Result<Options> {
        let settings = self.entries.into_iter().map(|Entry { key, location, value }| {
            let expanded = text(&key, &value)?;
            Ok(Setting { key, value: expanded, key_location: location, location: value.location })
        });
        let settings = settings.collect::<Result<_>>()?;
        Ok(Options::new(self.name, self.location, self.file.base.clone(), settings))
    }
}

fn text(key: &str, node: &Node) -> Result<String> {
    let Content::Scalar { text, plain } = &node.content else {
        return Err(Diagnostic::new(format!("`{key}` takes a single value"))
            .help("check the indentation, or put quotes around a value that starts with `[` or `{`")
            .at(node.location));
    };
    if *plain && text.starts_with(['“', '‘', '„']) && text.ends_with(['”', '’', '“']) {
        return Err(Diagnostic::new(format!(
            "`{key}` is in curly quotes, which YAML takes for text"
        ))
        .help("use straight quotes")
        .at(node.location));
    }
    env::expand(text).map_err(|error| error.at(node.location))
}

/// A node as JSON, with `${ENV}` checked and left unexpanded.
pub(crate) fn to_json(node: &Node) -> Result<Value> {
    Ok(match &node.content {
        _ if node.is_null() => Value::Null,
        Content::Scalar { text: raw, plain } => {
            text("config", node)?;
            plain.then(|| typed(raw)).flatten().unwrap_or_else(|| Value::String(raw.clone()))
        }
        Content::List(items) => Value::Array(items.iter().map(to_json).collect::<Result<_>>()?),
        Content::Map(entries) => {
            let entries = entries.iter().map(|e| Ok((e.key.clone(), to_json(&e.value)?)));
            Value::Object(entries.collect::<Result<_>>()?)
        }
    })
}

/// A boolean or number. One that JSON would change, such as `007` or 30 digits, stays text.
pub(crate) fn typed(text: &str) -> Option<Value> {
    match text {
        "true" | "True" | "TRUE" => Some(Value::Bool(true)),
        "false" | "False" | "FALSE" => Some(Value::Bool(false)),
        _ => {
            let number: serde_json::Number = text.parse().ok()?;
            let digits = text.bytes().filter(u8::is_ascii_digit).count();
            let exact = !number.is_f64() || digits <= 15 || number.to_string() == text;
            exact.then_some(Value::Number(number))
        }
    }
}
