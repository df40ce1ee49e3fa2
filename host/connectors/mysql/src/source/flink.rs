//! The keys that only Flink CDC's MySQL source has, and that tune its own machinery.

use millrace_model::{Diagnostic, Options};
use millrace_sql::flink;
pub(super) use millrace_sql::flink::PASSED_ON;

const NEEDLESS: &[(&str, &str)] = &[
    ("heartbeat.interval", "an idle binlog is heard from every second"),
    (
        "scan.parse.online.schema.changes.enabled",
        "gh-ost and pt-online-schema-change are always followed",
    ),
];
const SKIPS: [&str; 2] =
    ["scan.startup.specific-offset.skip-events", "scan.startup.specific-offset.skip-rows"];

pub(super) fn needless_keys() -> Vec<&'static str> {
    flink::NEEDLESS.iter().chain(NEEDLESS).map(|(key, _)| *key).chain(SKIPS).collect()
}

/// See [`flink::settle`].
pub(super) fn settle(options: &mut Options) -> Result<Vec<String>, Diagnostic> {
    if let Some(skip) =
        SKIPS.iter().filter_map(|key| options.get(key)).find(|setting| setting.value.trim() != "0")
    {
        let help = "remove it; applying that transaction again does no harm to a table with a key";
        return flink::refuse(skip, "a job starts only between two transactions", help);
    }
    Ok([options.needless(NEEDLESS), flink::settle(options, &["binlog.buffer.size"])?].concat())
}
