//! The source's keys, among them Flink CDC's for PostgreSQL.

use millrace_model::{
    ConnectionKeys, Diagnostic, JobFacts, Key, OptionKind, Options, Setting, Spec, Worker,
};
use millrace_sql::{Address, flink};
use xxhash_rust::xxh3::xxh3_64;

use super::position::WalPosition;
use super::slots;
use crate::connect::Endpoint;

const SLOT: &str = "slot.name";
const PUBLICATION: &str = "publication.name";
const AS_TEXT: &str = "types.as-text";
const PLUGIN: Key<bool> =
    Key::choice("decoding.plugin.name", &[("pgoutput", true), ("decoderbufs", false)])
        .or("pgoutput");
const NAMES_DATABASE: Key<bool> = Key::flag("table-id.include-database").or("false");
/// What Flink CDC and Debezium call their publication.
const DEBEZIUMS_PUBLICATION: &str = "dbz_publication";
const MOST_NAME_BYTES: usize = 63;

const NEEDLESS: &[(&str, &str)] = &[
    ("heartbeat.interval", "the slot moves on also while the tables are idle"),
    (
        "scan.lsn-commit.checkpoints-num-delay",
        "the slot is told of each commit, once all sinks have it",
    ),
    ("scan.include-partitioned-tables.enabled", "partitions are always read as their root"),
];

const HARMLESS_IN_DEBEZIUM: &[&str] = &[
    "publication.autocreate.mode",
    "status.update.interval",
    "slot.max.retries",
    "slot.retry.delay",
    "xmin.fetch.interval",
    "heartbeat.action.query",
    "plugin.name",
];

/// The types that have a logical type, by each name that users know them under.
const TEXT_CHOICES: &[(&str, &[&str])] = &[
    ("date", &[]),
    ("timestamp without time zone", &["timestamp"]),
    ("timestamp with time zone", &["timestamptz"]),
    ("time without time zone", &["time"]),
    ("numeric", &["decimal"]),
    ("real", &["float4"]),
    ("double precision", &["float8"]),
    ("jsonb", &[]),
];

pub(super) struct Settings {
    pub(super) endpoint: Endpoint,
    pub(super) chunk_rows: u64,
    /// Each worker's slot has this name with a suffix.
    pub(super) slot: String,
    pub(super) publication: String,
    /// The base types whose values travel as text although they have a logical type.
    pub(super) as_text: Vec<&'static str>,
    pub(super) notes: Vec<String>,
}

pub(super) fn spec() -> Spec {
    let known = [Address::KEYS, &["database"]].concat();
    let needless = Vec::from_iter(NEEDLESS.iter().chain(flink::NEEDLESS).map(|(key, _)| *key));
    Address::spec("postgres", Endpoint::PORT, "postgres")
        .explained(include_str!("../keys.txt"))
        .with(OptionKind::Plain, &["database", SLOT, PUBLICATION, AS_TEXT])
        .with(OptionKind::Plain, &needless)
        .with(OptionKind::Secret, flink::PASSED_ON)
        .with_typed(&[&flink::CHUNK_ROWS, &flink::RETRIES, &PLUGIN, &NAMES_DATABASE])
        .asking(&[("database", "postgres")])
        .with_connection(ConnectionKeys::Only {
            known,
            required: &["hostname", "username", "database"],
        })
        .with_schemas()
        .with_positions::<WalPosition>()
}

impl Settings {
    pub(super) fn read(options: &Options, job: &JobFacts) -> Result<Self, Diagnostic> {
        let mut options = options.clone();
        let mode = options
            .text("scan.startup.mode")
            .unwrap_or_default()
            .trim()
            .to_lowercase()
            .replace('_', "-");
        if ["earliest-offset", "specific-offset", "timestamp"].contains(&&*mode) {
            let expected = "`initial`, `snapshot`, `latest-offset` or `committed-offset`, since PostgreSQL keeps only the log that a slot holds back";
            return Err(options.required("scan.startup.mode")?.invalid(expected));
        }
        for key in [SLOT, PUBLICATION] {
            let aliases = options.take_prefixed(&format!("debezium.{key}"));
            aliases.into_iter().for_each(|alias| options.add(Setting { key: key.into(), ..alias }));
        }
        let mut notes = options.needless(NEEDLESS);
        notes.extend(flink::settle(&mut options, HARMLESS_IN_DEBEZIUM)?);
        if !PLUGIN.read(&options)? {
            notes.push(format!(
                "`{}` is not followed: the log is read with `pgoutput`, which every server has",
                PLUGIN.name
            ));
        }
        if NAMES_DATABASE.read(&options)? {
            notes.push(format!("under `{}`, rules and `__namespace_name__` have the database; targets are still named `schema.table`", NAMES_DATABASE.name));
        }
        let endpoint = Endpoint::new(&options)?.with_retries(flink::RETRIES.read(&options)?);
        let mut slot = read_slot(&options, job, &endpoint.database)?;
        let is_name =
            |name: &str| (1..=MOST_NAME_BYTES).contains(&name.len()).then(|| name.to_owned());
        let named = options.parse(PUBLICATION, "a name of at most 63 bytes", is_name)?;
        // The split of a `snapshot` job drops its slot, which must not be that of a job that streams.
        if !job.reads_log {
            slot = format!("{slot:.57}_split");
        }
        let usual = if mode == "committed-offset" { DEBEZIUMS_PUBLICATION } else { &slot };
        Ok(Settings {
            publication: named.unwrap_or_else(|| usual.into()),
            chunk_rows: flink::CHUNK_ROWS.read(&options)?,
            as_text: read_text_types(&options)?,
            endpoint,
            slot,
            notes,
        })
    }
}

/// Slots are named for a whole cluster, so the usual name tells the databases apart too.
fn read_slot(options: &Options, job: &JobFacts, database: &str) -> Result<String, Diagnostic> {
    let is_allowed = |character: char| matches!(character, 'a'..='z' | '0'..='9' | '_');
    let suffix = slots::suffix(Worker { index: job.worker.count - 1, ..job.worker });
    let room = MOST_NAME_BYTES - suffix.len();
    let named = options.parse(
        SLOT,
        format!("up to {room} lower-case letters, digits and `_`"),
        |name| {
            ((1..=room).contains(&name.len()) && name.chars().all(is_allowed))
                .then(|| name.to_owned())
        },
    )?;
    Ok(named.unwrap_or_else(|| {
        let hash = xxh3_64(format!("{database}\0{}", job.name).as_bytes()) as u32;
        format!(
            "millrace_{:.28}_{hash:08x}",
            job.name.to_lowercase().replace(|character| !is_allowed(character), "_")
        )
    }))
}

fn read_text_types(options: &Options) -> Result<Vec<&'static str>, Diagnostic> {
    let names = TEXT_CHOICES.iter().map(|(base, others)| {
        *others.first().filter(|other| other.len() < base.len()).unwrap_or(base)
    });
    let expected = format!("a list with commas of `{}`", Vec::from_iter(names).join("`, `"));
    let listed = options.parse(AS_TEXT, expected, |list| {
        let words =
            list.split(',').map(|word| word.trim().to_lowercase()).filter(|word| !word.is_empty());
        let base_of = |word: String| {
            TEXT_CHOICES.iter().find(|(base, others)| *base == word || others.contains(&&*word))
        };
        words.map(|word| Some(base_of(word)?.0)).collect()
    })?;
    Ok(listed.unwrap_or_default())
}
