//! What `status` and `drop-slot` print.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use indicatif::{HumanBytes, HumanCount, HumanDuration};
use jiff::Timestamp;
use millrace_engine::{ArchiveStatus, Cause, Purpose, Request, Status};
use millrace_model::Diagnostic;
use millrace_plan::Pipeline;
use millrace_server::Waiting;
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use crate::commands::Invocation;
use crate::logger::printable;
use crate::presence::Sighting;

/// How long `status` waits for the source and the sinks while the job itself is waiting for one.
const PATIENCE: Duration = Duration::from_secs(5);

impl Invocation<'_> {
    pub(crate) async fn status(
        &self,
        pipeline: &Arc<Pipeline>,
        stop: &CancellationToken,
    ) -> Result<StatusReport> {
        let look = || Sighting::of(&self.folder(), &self.job_name(pipeline));
        let reading = async {
            let request = Request { purpose: Purpose::Inspect, ..Request::default() };
            Status::of(&mut self.plan(pipeline, &request, stop).await?).await
        };
        let held_up = async {
            tokio::time::sleep(PATIENCE).await;
            while look().waiting.is_none() {
                tokio::time::sleep(PATIENCE / 10).await;
            }
        };
        let status = tokio::select! {
            status = reading => status,
            () = held_up => Err(anyhow::anyhow!("there is no answer in {PATIENCE:?}")),
        };
        // What holds the job up may hold this command up too, just when it is needed.
        match (status, look()) {
            (Err(error), Sighting { waiting: waiting @ Some(_), .. }) => {
                tracing::warn!("cannot read the positions: {error:#}");
                Ok(StatusReport { is_running: true, waiting, ..StatusReport::default() })
            }
            (status, sighting) => StatusReport::new(&status?, sighting),
        }
    }
}

#[derive(Default, Serialize)]
pub(crate) struct StatusReport {
    is_running: bool,
    /// Known only on the machine that the job runs on.
    waiting: Option<Waiting>,
    /// That of the table that is furthest behind.
    position: Option<String>,
    source_position: Option<String>,
    lag_bytes: Option<u64>,
    /// The log that the source holds back for the job, if it does.
    retained_bytes: Option<u64>,
    /// These two say how much of its log the source will still keep for the job.
    log_remaining_bytes: Option<u64>,
    log_remaining_seconds: Option<u64>,
    tables: Vec<TableStatus>,
    archive: Vec<ArchivedTable>,
}

#[derive(Serialize)]
struct Backfill {
    /// `requested`, `copying`, or `reviewing` once all rows are written.
    stage: &'static str,
    rows: u64,
    expected_rows: u64,
}

#[derive(Serialize)]
struct ArchivedTable {
    table: String,
    sink: String,
    target: String,
    cause: Cause,
    time: Timestamp,
    bytes: Option<u64>,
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
    backfill: Option<Backfill>,
}

impl StatusReport {
    fn new(status: &Status, sighting: Sighting) -> Result<Self> {
        if status.log_end.is_none() && status.archive.is_empty() {
            return Err(Diagnostic::new("a `snapshot` job keeps no progress").into());
        }
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let tables = status.tables.iter().map(|table| {
            let age = table
                .position
                .as_ref()
                .and_then(|position| Some(now.saturating_sub(position.time()? as u64 / 1_000_000)));
            TableStatus {
                table: table.table.to_string(),
                sink: table.sink.clone(),
                phase: match (&table.position, table.backfill.is_none()) {
                    (None, _) => "new",
                    (_, true) => "binlog",
                    _ => "snapshot",
                },
                position: table.position.as_ref().map(ToString::to_string),
                lag_bytes: table.bytes_behind,
                lag_seconds: if table.bytes_behind == Some(0) { Some(0) } else { age },
                backfill: Backfill::of(table),
            }
        });
        let tables: Vec<_> = tables.collect();
        let last = tables.iter().max_by_key(|table| table.lag_bytes);
        let archive = status.archive.iter().map(|ArchiveStatus { sink, archived, bytes }| {
            Ok(ArchivedTable {
                table: archived.table.to_string(),
                sink: sink.clone(),
                target: archived.target.to_string(),
                cause: archived.cause,
                time: Timestamp::from_second(archived.time.try_into()?)?,
                bytes: *bytes,
            })
        });
        Ok(StatusReport {
            archive: archive.collect::<Result<_>>()?,
            position: last.and_then(|table| table.position.clone()),
            source_position: status.log_end.as_ref().map(ToString::to_string),
            lag_bytes: last.and_then(|table| table.lag_bytes),
            retained_bytes: status.retention.retained_bytes,
            log_remaining_bytes: status.retention.remaining_bytes,
            log_remaining_seconds: status
                .retention
                .period
                .zip(tables.iter().filter_map(|table| table.lag_seconds).max())
                .map(|(period, lag)| period.as_secs().saturating_sub(lag)),
            is_running: sighting.runs(status.heartbeat),
            waiting: sighting.waiting,
            tables,
        })
    }

    fn write_tables(&self, f: &mut fmt::Formatter<'_>, source_position: &str) -> fmt::Result {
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
        for (table, backfill) in
            self.tables.iter().filter_map(|table| Some(table).zip(table.backfill.as_ref()))
        {
            writeln!(
                f,
                "Backfill of {} into {}: {backfill}.",
                printable(&table.table),
                table.sink
            )?;
        }
        writeln!(f, "The source's log ends at {source_position}.")?;
        if let Some(seconds) = self.log_remaining_seconds {
            writeln!(
                f,
                "It keeps what the job needs for about {} more.",
                HumanDuration(Duration::from_secs(seconds))
            )?;
        }
        if let Some(bytes) = self.log_remaining_bytes {
            writeln!(f, "It drops what the job needs after {} more of log.", HumanBytes(bytes))?;
        }
        self.retained_bytes.iter().try_for_each(|&bytes| {
            writeln!(f, "It holds back {} of its log for this job.", HumanBytes(bytes))
        })
    }

    fn write_archive(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = self.archive.iter().filter_map(|table| table.bytes).sum();
        writeln!(f, "The archive holds {}:", HumanBytes(bytes))?;
        for ArchivedTable { table, sink, target, cause, time, bytes } in &self.archive {
            let content = match cause {
                Cause::Dropped => "as it was dropped",
                Cause::Emptied => "as it was emptied",
                Cause::ColumnsChanged => "columns that were dropped or retyped",
                Cause::RowsGone => "rows that the source no longer gave",
            };
            let size = bytes.map(|bytes| format!(", {}", HumanBytes(bytes))).unwrap_or_default();
            writeln!(
                f,
                "  {} in {sink}{size}: {}, {content}, at {time}",
                printable(table),
                printable(target)
            )?;
        }
        Ok(())
    }
}

impl Backfill {
    /// A table that the job has not begun is `new`, and has none.
    fn of(table: &millrace_engine::TableStatus) -> Option<Self> {
        let (stage, progress) = match table.backfill.filter(|_| table.position.is_some()) {
            _ if table.is_requested => ("requested", None),
            Some(progress) if table.is_in_review => ("reviewing", Some(progress)),
            Some(progress) => ("copying", Some(progress)),
            None => return None,
        };
        let (rows, expected_rows) =
            progress.map_or((0, 0), |progress| (progress.rows, progress.expected_rows));
        Some(Backfill { stage, rows, expected_rows })
    }
}

impl Display for Backfill {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [rows, expected] = [self.rows, self.expected_rows].map(HumanCount);
        match self.stage {
            "requested" => write!(f, "asked for, and not begun"),
            "reviewing" => write!(f, "{rows} rows written, and now looking for stale ones"),
            _ => write!(f, "{rows} of about {expected} rows"),
        }
    }
}

impl Display for StatusReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source_position.iter().try_for_each(|position| self.write_tables(f, position))?;
        match (&self.waiting, self.is_running) {
            (Some(waiting), _) => {
                writeln!(f, "The job is running, and is {}.", printable(&waiting.to_string()))?
            }
            (None, true) => writeln!(f, "The job is running.")?,
            // A `snapshot` job leaves no sign.
            (None, false) if self.source_position.is_none() => {}
            (None, false) => writeln!(f, "The job is not running.")?,
        }
        if self.archive.is_empty() { Ok(()) } else { self.write_archive(f) }
    }
}

#[derive(Serialize)]
pub(crate) struct DropReport {
    pub(crate) dropped: Vec<String>,
}

impl Display for DropReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.dropped.is_empty() {
            return writeln!(f, "The source keeps nothing for this job.");
        }
        self.dropped.iter().try_for_each(|what| writeln!(f, "Dropped {}.", printable(what)))
    }
}
