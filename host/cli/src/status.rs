//! What `status` prints.

use std::fmt::{self, Display};
use std::time::{SystemTime, UNIX_EPOCH};

use indicatif::HumanBytes;
use millrace_engine::Status;
use serde::Serialize;

use crate::logger::printable;

#[derive(Serialize)]
pub(crate) struct StatusReport {
    /// That of the table that is furthest behind.
    position: Option<String>,
    source_position: String,
    lag_bytes: Option<u64>,
    tables: Vec<TableStatus>,
}

#[derive(Serialize)]
struct TableStatus {
    table: String,
    sink: String,
    phase: &'static str,
    position: Option<String>,
    lag_bytes: Option<u64>,
    /// The age of the last transaction applied, while there are more.
    lag_seconds: Option<u64>,
}

impl StatusReport {
    pub(crate) fn new(status: &Status) -> Self {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let tables = status.tables.iter().map(|table| {
            let age = table
                .position
                .as_ref()
                .and_then(|position| Some(now.saturating_sub(position.time()? as u64 / 1_000_000)));
            TableStatus {
                table: table.table.to_string(),
                sink: table.sink.clone(),
                phase: match (&table.position, table.is_backfilled) {
                    (None, _) => "new",
                    (_, true) => "binlog",
                    _ => "snapshot",
                },
                position: table.position.as_ref().map(ToString::to_string),
                lag_bytes: table.bytes_behind,
                lag_seconds: if table.bytes_behind == Some(0) { Some(0) } else { age },
            }
        });
        let tables: Vec<_> = tables.collect();
        let last = tables.iter().max_by_key(|table| table.lag_bytes);
        StatusReport {
            position: last.and_then(|table| table.position.clone()),
            source_position: status.log_end.to_string(),
            lag_bytes: last.and_then(|table| table.lag_bytes),
            tables,
        }
    }
}

impl Display for StatusReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.tables.iter().map(|table| table.table.chars().count()).fold(5, usize::max);
        let sink_width =
            self.tables.iter().map(|table| table.sink.chars().count()).fold(4, usize::max);
        writeln!(
            f,
            "{:width$}  {:sink_width$}  {:8}  {:26}  lag",
            "table", "sink", "phase", "position"
        )?;
        for table in &self.tables {
            let bytes = table.lag_bytes.map(|bytes| HumanBytes(bytes).to_string());
            let lag: Vec<_> = bytes
                .into_iter()
                .chain(table.lag_seconds.map(|seconds| format!("{seconds} s")))
                .collect();
            let position = table.position.as_deref().unwrap_or("-");
            writeln!(
                f,
                "{:width$}  {:sink_width$}  {:8}  {position:26}  {}",
                printable(&table.table),
                table.sink,
                table.phase,
                lag.join(", ")
            )?;
        }
        writeln!(f, "The source's binlog ends at {}.", self.source_position)
    }
}
