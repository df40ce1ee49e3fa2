//! The keys of Flink CDC's sources that tune its own machinery, or that it hands to other libraries.

use millrace_model::{Diagnostic, Key, Options, Setting};

pub const CHUNK_ROWS: Key<u64> =
    Key::number("scan.incremental.snapshot.chunk.size", 1..=u32::MAX as i64).or("100000");
pub const RETRIES: Key<u32> = Key::number("connect.max-retries", 0..=1000).or("0");

const BY_ROWS: &str = "the server cuts each table along its key into equal numbers of rows";
pub const NEEDLESS: &[(&str, &str)] = &[
    ("server-time-zone", "timestamps are read as instants"),
    ("scan.snapshot.fetch.size", "rows are streamed"),
    ("connection.pool.size", "a job opens a connection for each reader, and a few more"),
    ("scan.incremental.snapshot.enabled", "every copy is made in chunks"),
    (
        "scan.incremental.snapshot.chunk.key-column",
        "tables are cut along their keys, and one without a key is read whole",
    ),
    ("scan.incremental.snapshot.unbounded-chunk-first.enabled", "no chunk is held in memory"),
    (
        "scan.incremental.snapshot.backfill.skip",
        "the log always follows the copy, and nothing is merged into chunks",
    ),
    ("scan.incremental.close-idle-reader.enabled", "readers close when the copy ends"),
    ("chunk-meta.group.size", "no list of chunks is kept"),
    ("chunk-key.even-distribution.factor.upper-bound", BY_ROWS),
    ("chunk-key.even-distribution.factor.lower-bound", BY_ROWS),
    ("split-key.even-distribution.factor.upper-bound", BY_ROWS),
    ("split-key.even-distribution.factor.lower-bound", BY_ROWS),
];
const SNAPSHOT_FILTERS: &str = "scan.snapshot.filters";

/// The beginnings of the names of Debezium's properties that change no row.
const HARMLESS_IN_DEBEZIUM: &[&str] = &[
    "connect.",
    "database.history",
    "database.server",
    "database.allowPublicKeyRetrieval",
    "database.connectionTimeZone",
    "heartbeat.interval",
    "include.schema.changes",
    "incremental.snapshot.",
    "max.batch.size",
    "max.queue.size",
    "min.row.count",
    "poll.interval",
    "schema.history",
    "snapshot.fetch.size",
    "snapshot.lock",
    "snapshot.max.threads",
];

/// The keys whose values are SQL, or go to libraries that we do not have.
pub const PASSED_ON: &[&str] = &[SNAPSHOT_FILTERS, "jdbc.properties.*", "debezium.*"];

pub fn refuse<T>(setting: &Setting, reason: &str, help: &str) -> Result<T, Diagnostic> {
    Err(Diagnostic::new(format!("`{}` cannot be honoured: {reason}", setting.key))
        .help(help)
        .at(setting.key_location))
}

/// Turns the keys that have an equivalent into that, and refuses those that would change rows.
/// Returns what there is to say of the rest. `harmless` adds to [`HARMLESS_IN_DEBEZIUM`].
pub fn settle(options: &mut Options, harmless: &[&str]) -> Result<Vec<String>, Diagnostic> {
    if let Some(filters) = options.get(SNAPSHOT_FILTERS) {
        return refuse(
            filters,
            "the log would bring changes of rows that the copy has left out",
            "use a transform rule's `filter`, which the copy's query applies too",
        );
    }
    let (mut notes, jdbc) = (options.needless(NEEDLESS), options.take_prefixed("jdbc.properties."));
    let mut modes = Vec::new();
    for setting in jdbc {
        let (name, value) = (
            setting.key.rsplit('.').next().unwrap_or_default().to_lowercase(),
            setting.value.trim().to_lowercase(),
        );
        // With how much each settles, where several are given.
        modes.push(match (name.as_str(), value.as_str()) {
            ("sslmode", "disable") => (4, "disabled".into(), setting),
            ("sslmode", "allow" | "prefer") => (4, "preferred".into(), setting),
            ("sslmode", "require") => (4, "required".into(), setting),
            ("sslmode", "verify-full") => (4, "verify-identity".into(), setting),
            ("ssl", "true") => (2, "verify-identity".into(), setting),
            ("sslrootcert" | "sslcert" | "sslkey", _) => return refuse(&setting, "there is no JDBC driver", "give PEM files as `ssl-ca`, `ssl-cert` and `ssl-key`"),
            ("sslmode", _) => (4, value.replace("verify_ca", "verify-identity"), setting),
            ("usessl", "false") => (3, "disabled".into(), setting),
            ("verifyservercertificate", "true") => (2, "verify-identity".into(), setting),
            ("usessl" | "requiressl", "true") => (1, "required".into(), setting),
            _ if name.contains("keystore") => return refuse(&setting, "Java's key stores are not read", "give PEM files as `ssl-ca`, `ssl-cert` and `ssl-key`"),
            ("sessionvariables" | "tinyint1isbit", _) if value != "false" => {
                return refuse(&setting, "it would change the values that are read", "remove it; `treat-tinyint1-as-boolean.enabled` and `local-time-zone` may do what you need");
            }
            _ => {
                notes.push(format!("`{}` is not needed: there is no JDBC driver", setting.key));
                continue;
            }
        });
    }
    if let Some((_, value, setting)) = modes.into_iter().max_by_key(|(rank, ..)| *rank) {
        if options.get("ssl-mode").is_some() {
            return refuse(&setting, "`ssl-mode` is given too", "keep one of the two");
        }
        options.add(Setting { key: "ssl-mode".into(), value, ..setting });
    }
    for setting in options.take_prefixed("debezium.") {
        let name = &setting.key["debezium.".len()..];
        if !HARMLESS_IN_DEBEZIUM.iter().chain(harmless).any(|start| name.starts_with(start)) {
            let help = match name {
                "snapshot.mode" => "use `scan.startup.mode`",
                _ if name.starts_with("column.") => "use a transform rule's `projection`",
                _ if name.starts_with("database.ssl") => "use `ssl-mode` and `ssl-ca`",
                "skipped.operations" => "use a `filter` on `__data_event_type__`",
                _ => "remove it; a transform rule can convert or leave out values",
            };
            return refuse(
                &setting,
                "there is no Debezium here, and it may change what is read",
                help,
            );
        }
        notes.push(format!("`{}` is not needed: there is no Debezium", setting.key));
    }
    Ok(notes)
}
