//! A job's blocks, with their keys flattened and their substitutions made.

use std::cell::Cell;
use std::io::Read;

use hocon_rs::parser::{HoconParser, read::StreamRead};
use hocon_rs::raw::{field::ObjectField, raw_object::RawObject, raw_value::RawValue};
use millrace_model::{Diagnostic, Location};

use crate::Keys;

const MAX_BYTES: usize = 16 << 20;
const MAX_DEPTH: usize = 32;

pub(crate) struct Job {
    pub(crate) env: Block,
    pub(crate) sources: Vec<Block>,
    pub(crate) transforms: Vec<Block>,
    pub(crate) sinks: Vec<Block>,
    pub(crate) has_include: bool,
}

#[derive(Clone, Default)]
pub(crate) struct Block {
    /// In lower case.
    pub(crate) plugin: String,
    /// Its name in notes.
    pub(crate) label: String,
    entries: Vec<Entry>,
}

#[derive(Clone)]
struct Entry {
    key: String,
    item: Item,
    is_read: Cell<bool>,
}

#[derive(Clone)]
enum Item {
    Text(String),
    List(Vec<Item>),
    Block(Block),
}

/// The parser's errors have no place, so it is fed byte by byte.
struct Drip<'a>(&'a [u8], &'a Cell<usize>);

impl Read for Drip<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let count = (&self.0[self.1.get()..]).take(1).read(buffer)?;
        self.1.set(self.1.get() + count);
        Ok(count)
    }
}

impl Job {
    pub(crate) fn parse(text: &str) -> Result<Job, Diagnostic> {
        let read = Cell::new(0);
        let root = HoconParser::new(StreamRead::new(Drip(text.as_bytes(), &read)))
            .parse()
            .map_err(|error| {
                let line = text.as_bytes()[..read.get().saturating_sub(2)]
                    .split(|byte| *byte == b'\n')
                    .count();
                Diagnostic::new(format!("this is not HOCON: {error}"))
                    .help("look for a missing quote or brace, on this line or before it")
                    .at(Location { line, column: 1 })
            })?;
        let mut reader = Flattener { root: &root, bytes: 0, has_include: false };
        let mut job = Job {
            env: Block { label: "env".into(), ..Block::default() },
            sources: Vec::new(),
            transforms: Vec::new(),
            sinks: Vec::new(),
            has_include: false,
        };
        for (path, value) in reader.fields(&root) {
            let (section, blocks) = match path[..] {
                ["env", ..] => {
                    reader.flatten(&path[1..].join("."), value, &mut job.env, 0)?;
                    continue;
                }
                ["source", ..] => ("source", &mut job.sources),
                ["transform", ..] => ("transform", &mut job.transforms),
                ["sink", ..] => ("sink", &mut job.sinks),
                _ => continue,
            };
            let plugins = match value {
                _ if path.len() > 1 => vec![(path[1..].to_vec(), value)],
                RawValue::Object(object) => reader.fields(object),
                RawValue::Array(items) => items.iter().map(|item| (Vec::new(), item)).collect(),
                _ => {
                    return Err(Diagnostic::new(format!("`{section}` must be a block of plugins")));
                }
            };
            for (name, value) in plugins {
                let mut block = Block::default();
                reader.flatten("", value, &mut block, 0)?;
                let name = block.text(&["plugin_name"]).map_or_else(|| name.join("."), Into::into);
                (block.plugin, block.label) =
                    (name.to_lowercase(), format!("{section} {} ({name})", blocks.len() + 1));
                blocks.push(block);
            }
        }
        Ok(Job { has_include: reader.has_include, ..job })
    }
}

struct Flattener<'a> {
    root: &'a RawObject,
    bytes: usize,
    has_include: bool,
}

impl<'a> Flattener<'a> {
    fn fields(&mut self, object: &'a RawObject) -> Vec<(Vec<&'a str>, &'a RawValue)> {
        let mut fields = Vec::new();
        for field in object.iter() {
            match field {
                ObjectField::KeyValue { key, value, .. } => fields.push((key.as_path(), value)),
                ObjectField::Inclusion { .. } => self.has_include = true,
                ObjectField::NewlineComment(_) => {}
            }
        }
        self.bytes += fields.len();
        fields
    }

    fn find(&mut self, object: &'a RawObject, path: &[&str]) -> Option<&'a RawValue> {
        self.fields(object).into_iter().rev().find_map(|(key, value)| {
            match (path.strip_prefix(&key[..])?, value) {
                ([], _) => Some(value),
                (rest, RawValue::Object(inner)) => self.find(inner, rest),
                _ => None,
            }
        })
    }

    fn flatten(
        &mut self,
        key: &str,
        value: &'a RawValue,
        block: &mut Block,
        depth: usize,
    ) -> Result<(), Diagnostic> {
        let item = self.item(value, depth)?;
        let mut put =
            |key: String, item| match block.entries.iter_mut().find(|entry| entry.key == key) {
                Some(earlier) => earlier.item = item,
                None => block.entries.push(Entry { key, item, is_read: Cell::new(false) }),
            };
        match item {
            Some(Item::Block(inner)) => inner.entries.into_iter().for_each(|entry| {
                put(
                    if key.is_empty() { entry.key } else { format!("{key}.{}", entry.key) },
                    entry.item,
                )
            }),
            Some(item) => put(key.into(), item),
            None => {}
        }
        self.bytes += block.entries.len() / 16;
        Ok(())
    }

    /// A substitution that the file does not define becomes an environment variable.
    fn item(&mut self, value: &'a RawValue, depth: usize) -> Result<Option<Item>, Diagnostic> {
        if depth > MAX_DEPTH || self.bytes > MAX_BYTES {
            return Err(Diagnostic::new(format!("with its substitutions, the job takes more than 16 MB or nests more than {MAX_DEPTH} levels deep")).help("look for a substitution that refers to itself"));
        }
        let text = match value {
            RawValue::Null => return Ok(None),
            RawValue::Boolean(flag) => flag.to_string(),
            RawValue::Number(number) => number.to_string(),
            RawValue::String(string) => string.as_path().join("."),
            RawValue::AddAssign(_) => {
                return Err(Diagnostic::new("`+=` is not read").help("write the whole list"));
            }
            RawValue::Substitution(substitution) => match self
                .find(self.root, &substitution.path.as_path())
            {
                Some(found) if !std::ptr::eq(found, value) => return self.item(found, depth + 1),
                _ => format!("${{{}}}", substitution.path.as_path().join(".")),
            },
            RawValue::Array(items) => {
                let items = items.iter().filter_map(|item| self.item(item, depth + 1).transpose());
                return Ok(Some(Item::List(items.collect::<Result<_, _>>()?)));
            }
            RawValue::Object(object) => {
                let mut block = Block::default();
                for (path, value) in self.fields(object) {
                    self.flatten(&path.join("."), value, &mut block, depth + 1)?;
                }
                return Ok(Some(Item::Block(block)));
            }
            RawValue::Concat(parts) => {
                let (mut text, mut list, mut block) = (String::new(), Vec::new(), Block::default());
                for (index, part) in parts.get_values().iter().enumerate() {
                    match self.item(part, depth + 1)? {
                        Some(Item::Text(piece)) => text += &piece,
                        Some(Item::List(items)) => list.extend(items),
                        Some(Item::Block(_)) => self.flatten("", part, &mut block, depth + 1)?,
                        None => text += "null",
                    }
                    text += parts
                        .get_spaces()
                        .get(index)
                        .and_then(Option::as_deref)
                        .unwrap_or_default();
                }
                match (list.is_empty(), block.entries.is_empty()) {
                    (false, _) => return Ok(Some(Item::List(list))),
                    (_, false) => return Ok(Some(Item::Block(block))),
                    _ => text,
                }
            }
        };
        self.bytes += text.len() + 64;
        Ok(Some(Item::Text(text)))
    }
}

impl Item {
    fn text(&self) -> Option<&str> {
        if let Item::Text(text) = self { Some(text) } else { None }
    }
}

impl Block {
    /// `keys` are the spellings of one key.
    fn get(&self, keys: &[&str]) -> Option<&Entry> {
        self.entries.iter().find(|entry| keys.contains(&entry.key.as_str()))
    }

    pub(crate) fn has(&self, key: &str) -> bool {
        self.get(&[key]).inspect(|entry| entry.is_read.set(true)).is_some()
    }

    pub(crate) fn text(&self, keys: &[&str]) -> Option<&str> {
        let entry = self.get(keys)?;
        entry.item.text().inspect(|_| entry.is_read.set(true))
    }

    pub(crate) fn flag(&self, key: &str) -> Option<bool> {
        self.text(&[key]).map(|text| text.eq_ignore_ascii_case("true"))
    }

    fn items(&self, keys: &[&str]) -> &[Item] {
        match self.get(keys).inspect(|entry| entry.is_read.set(true)).map(|entry| &entry.item) {
            Some(Item::List(items)) => items,
            Some(one) => std::slice::from_ref(one),
            None => &[],
        }
    }

    pub(crate) fn list(&self, keys: &[&str]) -> Vec<&str> {
        self.items(keys).iter().filter_map(Item::text).collect()
    }

    pub(crate) fn blocks(&self, key: &str) -> Vec<&Block> {
        self.items(&[key])
            .iter()
            .filter_map(|item| if let Item::Block(block) = item { Some(block) } else { None })
            .collect()
    }

    /// The members of the object at `key`.
    pub(crate) fn pairs(&self, key: &str) -> Vec<(&str, &str)> {
        let pairs = self.entries.iter().filter_map(|Entry { key: full_key, item, is_read }| {
            Some((full_key.strip_prefix(key)?.strip_prefix('.')?, item.text()?))
                .inspect(|_| is_read.set(true))
        });
        pairs.collect()
    }

    pub(crate) fn carry(&self, into: &mut Keys, as_key: &str, keys: &[&str]) {
        into.extend(self.text(keys).map(|text| (as_key.into(), text.into())));
    }

    /// For a block that is reported as a whole.
    pub(crate) fn skip(&self) {
        self.entries.iter().for_each(|entry| entry.is_read.set(true));
    }

    pub(crate) fn unread(&self) -> Vec<String> {
        let mut keys = Vec::new();
        for entry in &self.entries {
            match &entry.item {
                _ if !entry.is_read.get() => keys.push(entry.key.clone()),
                Item::List(items) => {
                    let inner = items.iter().flat_map(|item| {
                        if let Item::Block(block) = item { block.unread() } else { Vec::new() }
                    });
                    inner.for_each(|key| {
                        crate::push_once(&mut keys, format!("{}.{key}", entry.key))
                    });
                }
                _ => {}
            }
        }
        keys
    }
}

impl Job {
    /// Has every table's name, and every pattern for one, begin with its schema.
    pub(crate) fn drop_database(&mut self, database: &str) {
        let blocks = self.sources.iter_mut().chain(&mut self.transforms);
        blocks.for_each(|block| block.drop_database(database));
    }
}

impl Block {
    fn drop_database(&mut self, database: &str) {
        const NAMES: [&str; 5] =
            ["table-names", "table", "table_path", "table-pattern", "table_match_regex"];
        for Entry { key, item, .. } in &mut self.entries {
            let items = match item {
                Item::List(items) => items.as_mut_slice(),
                item => std::slice::from_mut(item),
            };
            for item in items {
                match item {
                    Item::Block(block) => block.drop_database(database),
                    Item::Text(name) if NAMES.contains(&key.as_str()) => {
                        let rest = name
                            .strip_prefix(database)
                            .and_then(|rest| rest.strip_prefix(r"\.").or(rest.strip_prefix('.')));
                        if let Some(rest) =
                            rest.filter(|rest| rest.contains('.') && !rest.starts_with('*'))
                        {
                            *name = rest.into();
                        }
                    }
                    _ => {}
                }
            }
        }
    }
}
