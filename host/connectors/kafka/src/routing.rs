//! Which topic and partition a table's messages go to, and with which headers.

use std::cell::Cell;

use millrace_model::{AnyKey, Diagnostic, Key, Options, Patterns, TableId};
use murmur2::{KAFKA_SEED, murmur2};

pub(crate) const LONGEST_TOPIC: usize = 249;
const MAPPING: &str = "sink.tableId-to-topic.mapping";
const HASHES_KEYS: Key<bool> =
    Key::choice("partition.strategy", &[("all-to-zero", false), ("hash-by-key", true)])
        .or("all-to-zero");
const TABLE_HEADERS: Key<bool> = Key::flag("sink.add-tableId-to-header-enabled").or("false");
pub(crate) const HEADERS: &str = "sink.custom-header";

pub(crate) struct Routing {
    topic: Option<String>,
    mapping: Vec<(Patterns, String)>,
    hashes_keys: bool,
    names_table: bool,
    headers: Vec<(String, String)>,
}

/// With `_` for each character that a topic's name cannot have, as Debezium does.
pub(crate) fn as_topic(name: &str) -> String {
    name.replace(
        |character: char| !character.is_ascii_alphanumeric() && !"._-".contains(character),
        "_",
    )
}

fn valid_topic(name: &str) -> Option<String> {
    let name = name.trim();
    (!["", ".", ".."].contains(&name) && name.len() <= LONGEST_TOPIC && as_topic(name) == name)
        .then(|| name.into())
}

impl Routing {
    pub(crate) const KEYS: &[&dyn AnyKey] =
        &[&Key::text("topic"), &Key::text(MAPPING), &HASHES_KEYS, &TABLE_HEADERS];

    pub(crate) fn read(options: &Options) -> Result<Self, Diagnostic> {
        let (mut mapping, bytes) = (Vec::new(), Cell::default());
        if let Some(setting) = options.get(MAPPING) {
            if options.get("topic").is_some() {
                return Err(setting.invalid("left out beside `topic`, which takes every table"));
            }
            for rule in setting.value.split(';').filter(|rule| !rule.trim().is_empty()) {
                let parts = rule
                    .rsplit_once(':')
                    .and_then(|(tables, topic)| Some((tables, valid_topic(topic)?)));
                let (tables, topic) = parts.ok_or_else(|| {
                    setting.invalid("of the form `db.table:topic;db.other:topic`")
                })?;
                let mut patterns = Patterns::default();
                patterns.add(tables, setting.location, &bytes)?;
                mapping.push((patterns, topic));
            }
        }
        let pair = |text: &str| {
            text.split_once(':').map(|(name, value)| (name.trim().into(), value.trim().into()))
        };
        let pairs =
            |text: &str| text.split(',').filter(|part| !part.is_empty()).map(pair).collect();
        Ok(Routing {
            topic: options.parse(
                "topic",
                "up to 249 letters, digits, `.`, `_` and `-`",
                valid_topic,
            )?,
            mapping,
            hashes_keys: HASHES_KEYS.read(options)?,
            names_table: TABLE_HEADERS.read(options)?,
            headers: options
                .parse(HEADERS, "of the form `name:value,name:value`", pairs)?
                .unwrap_or_default(),
        })
    }

    /// The topic that the options name for a table.
    pub(crate) fn shared_topic(&self, id: &TableId) -> Option<&String> {
        self.topic.as_ref().or_else(|| {
            self.mapping.iter().find(|(tables, _)| tables.matches(id)).map(|(_, topic)| topic)
        })
    }

    pub(crate) fn topic(&self, id: &TableId) -> String {
        self.shared_topic(id).cloned().unwrap_or_else(|| as_topic(&id.to_string()))
    }

    /// How many of a topic's partitions get messages.
    pub(crate) fn spread(&self, partitions: i32) -> i32 {
        if self.hashes_keys { partitions.max(1) } else { 1 }
    }

    pub(crate) fn headers(&self, id: &TableId) -> Vec<(String, String)> {
        let table = [("namespace", ""), ("schemaName", &id.database), ("tableName", &id.table)];
        let table = table
            .into_iter()
            .filter(|_| self.names_table)
            .map(|(name, value)| (name.into(), value.into()));
        table.chain(self.headers.iter().cloned()).collect()
    }
}

/// The one that Kafka's own client chooses.
pub(crate) fn partition(key: &[u8], spread: i32) -> i32 {
    if spread == 1 { 0 } else { (murmur2(key, KAFKA_SEED) & 0x7FFF_FFFF) as i32 % spread }
}
