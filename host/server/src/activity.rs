//! How far a job has come, as a worker tells its server and a job its metrics.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Activity {
    pub rows_read: u64,
    pub rows_written: u64,
    pub rows_rejected: u64,
    /// The committed position, once the job reads the log.
    pub position: Option<String>,
    /// How long after their commit in the source the latest changes were applied.
    pub lag_seconds: Option<f64>,
    /// How much log the source holds back for the job, if it does.
    pub retained_bytes: Option<u64>,
    /// The sinks have the run's starting point.
    pub has_begun: bool,
    pub sources: Vec<SourceActivity>,
    pub targets: Vec<TargetActivity>,
    pub components: Vec<ComponentActivity>,
    pub sinks: Vec<SinkActivity>,
    pub waiting: Option<Waiting>,
    /// How often it has started again after a fault.
    pub restarts: u64,
    /// The tables that are being backfilled, and the source's estimate of the rows that they lack.
    pub backfills: u64,
    pub backfill_remaining_rows: u64,
    /// How long the job could stand still before the source purges what it needs.
    pub log_remaining_seconds: Option<f64>,
    /// How much more log the source will hold back for the job.
    pub log_remaining_bytes: Option<u64>,
}

/// What the component of one rule has cost.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct ComponentActivity {
    pub name: String,
    /// Where the pipeline names it.
    pub line: usize,
    /// The rows that it was given.
    pub rows: u64,
    /// In all its calls, of which several may run at once.
    pub seconds: f64,
    /// Of its largest instance.
    pub peak_memory_bytes: u64,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct SourceActivity {
    pub table: String,
    pub rows_read: u64,
    pub rows_rejected: u64,
    /// The source's estimate, while the table is being copied.
    pub rows_expected: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct TargetActivity {
    pub table: String,
    pub sink: String,
    pub rows_written: u64,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct SinkActivity {
    pub name: String,
    pub commits: u64,
    /// Of all commits together.
    pub commit_seconds: f64,
    /// The age of the oldest change that it has not committed.
    pub lag_seconds: Option<f64>,
}

/// What holds a job up.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct Waiting {
    /// `source`, `component` or `sink`; `unknown` after a fault that names none of them.
    pub on: String,
    /// Of the component or sink.
    pub name: Option<String>,
    /// The sink's table.
    pub table: Option<String>,
    pub seconds: f64,
    /// The job is starting again and again after a fault, rather than waiting for an answer.
    pub is_retrying: bool,
}

impl Waiting {
    /// As in "the table dw.orders in the sink `postgres`".
    pub fn subject(&self) -> String {
        let table =
            self.table.as_ref().map(|table| format!("the table {table} in ")).unwrap_or_default();
        match (&self.name, self.on.as_str()) {
            (Some(name), on) => format!("{table}the {on} `{name}`"),
            (None, "source") => "the source".into(),
            (None, _) => "the source or a sink".into(),
        }
    }
}

impl Display for Waiting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = if self.is_retrying { "trying again after a fault at" } else { "waiting for" };
        write!(f, "{verb} {}, for {:.0} s now", self.subject(), self.seconds)
    }
}

impl Activity {
    /// The longest of its lags and its wait.
    pub(crate) fn seconds_behind(&self) -> Option<f64> {
        let of_sinks = self.sinks.iter().filter_map(|sink| sink.lag_seconds);
        let wait = self.waiting.as_ref().map(|waiting| waiting.seconds);
        of_sinks.chain(self.lag_seconds).chain(wait).reduce(f64::max)
    }

    /// Drops what holds only while a process runs.
    pub(crate) fn come_to_rest(&mut self) {
        (self.waiting, self.lag_seconds, self.log_remaining_seconds) = (None, None, None);
        self.sinks.iter_mut().for_each(|sink| sink.lag_seconds = None);
    }

    /// Adds the counts of the run's earlier processes.
    pub(crate) fn add_counts(&mut self, earlier: &Activity) {
        self.rows_read += earlier.rows_read;
        self.rows_written += earlier.rows_written;
        self.rows_rejected += earlier.rows_rejected;
        self.restarts += earlier.restarts;
        let sources = earlier
            .sources
            .iter()
            .map(|source| SourceActivity { rows_expected: None, ..source.clone() });
        merge(
            &mut self.sources,
            sources,
            |source| source.table.clone(),
            |now, before| {
                now.rows_read += before.rows_read;
                now.rows_rejected += before.rows_rejected;
                now.rows_expected = now.rows_expected.map(|rows| rows + before.rows_read);
            },
        );
        merge(
            &mut self.targets,
            earlier.targets.clone(),
            |target| (target.sink.clone(), target.table.clone()),
            |now, before| now.rows_written += before.rows_written,
        );
        merge(
            &mut self.sinks,
            earlier.sinks.clone(),
            |sink| sink.name.clone(),
            |now, before| {
                now.commits += before.commits;
                now.commit_seconds += before.commit_seconds;
            },
        );
    }
}

/// Adds each of `earlier` to the item with its key, or else to the list.
fn merge<T, K: Ord>(
    items: &mut Vec<T>,
    earlier: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
    add: impl Fn(&mut T, &T),
) {
    let places = BTreeMap::from_iter(items.iter().map(&key).zip(0..));
    for before in earlier {
        match places.get(&key(&before)) {
            Some(&place) => add(&mut items[place], &before),
            None => items.push(before),
        }
    }
}
