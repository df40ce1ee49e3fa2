//! Counters that a running job advances and anyone may read. They outlast its restarts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use millrace_model::{PUBLIC_LOG, Position, Retention, TableId};
use millrace_plan::ComponentRule;
use millrace_sandbox::Usage;

use super::sink_metrics::{SinkMetrics, SinkProgress};
use super::waits::{Party, Waits};

/// A job that streams for years must not keep every warning.
const MOST_WARNINGS: usize = 10_000;

#[derive(Default)]
pub struct Metrics {
    inner: Mutex<Inner>,
    pub waits: Waits,
}

#[derive(Default)]
struct Inner {
    sources: BTreeMap<TableId, Arc<Counter>>,
    /// By sink and table, each with its sources.
    targets: BTreeMap<(usize, TableId), (Arc<Counter>, Vec<TableId>)>,
    stage: Stage,
    /// The furthest of any attempt.
    furthest_stage: Stage,
    /// Counts the signs of life other than rows, such as commits.
    beats: u64,
    /// How many steps are under way that may rightly take any time.
    long_steps: usize,
    /// The sinks in which this process has made itself known as a worker.
    joined: BTreeSet<usize>,
    position: Option<Position>,
    backfills: BTreeMap<TableId, BackfillProgress>,
    /// As of when it was measured.
    lag: Option<(Duration, Instant)>,
    retention: Retention,
    /// By name.
    sinks: BTreeMap<String, Arc<SinkMetrics>>,
    /// After faults.
    restarts: u64,
    warnings: Vec<String>,
    /// Each with whether it has been logged since the last reload.
    known_warnings: BTreeMap<String, bool>,
    /// By name, and by how many earlier rules have that name.
    components: BTreeMap<(String, usize), RuleUsage>,
}

#[derive(Default)]
struct RuleUsage {
    line: usize,
    /// One for each time that its component was loaded.
    usages: Vec<Arc<Usage>>,
}

/// How far a run has come, which decides what a failure means.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    #[default]
    Planned,
    /// It holds the lease in each of its sinks.
    Leased,
    /// The sinks have the request's starting point.
    Begun,
    /// It has committed rows or a later position.
    Committed,
}

#[derive(Default)]
pub(crate) struct Counter {
    rows: AtomicU64,
    altered_values: AtomicU64,
    rejected: AtomicU64,
}

/// How far one table's backfill has come.
#[derive(Clone, Copy)]
pub struct BackfillProgress {
    pub rows: u64,
    /// The source's estimate, unless more rows than that have been read.
    pub expected_rows: u64,
}

/// What the component of one rule has cost.
pub struct ComponentCost {
    pub name: String,
    /// In the pipeline file.
    pub line: usize,
    pub rows: u64,
    pub time: Duration,
    pub peak_memory_bytes: u64,
}

pub struct Count {
    pub table: TableId,
    pub rows: u64,
    /// Values that `unmapped-text: replace` changed on reading, or the sink's options on writing.
    pub altered_values: u64,
    /// Letters in the dead-letter file; none for a target.
    pub rejected: u64,
}

impl Counter {
    pub(crate) fn add(&self, rows: usize, altered_values: u64) {
        self.rows.fetch_add(rows as u64, Relaxed);
        self.altered_values.fetch_add(altered_values, Relaxed);
    }

    pub(crate) fn reject(&self, rows: u64) {
        self.rejected.fetch_add(rows, Relaxed);
    }

    fn count(&self, table: &TableId) -> Count {
        Count {
            table: table.clone(),
            rows: self.rows.load(Relaxed),
            altered_values: self.altered_values.load(Relaxed),
            rejected: self.rejected.load(Relaxed),
        }
    }
}

impl Metrics {
    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn stage(&self) -> Stage {
        self.lock().stage
    }

    /// Whether any attempt has got past its checks, and so may have written.
    pub fn has_begun_work(&self) -> bool {
        self.lock().furthest_stage >= Stage::Leased
    }

    /// For work on the targets that takes no lease.
    pub fn note_work(&self) {
        self.reach(Stage::Leased);
    }

    /// As it was last measured.
    pub fn retention(&self) -> Retention {
        self.lock().retention
    }

    pub fn note_retention(&self, retention: Retention) {
        self.lock().retention = retention;
    }

    /// How often the job has started again after a fault.
    pub fn restarts(&self) -> u64 {
        self.lock().restarts
    }

    pub(crate) fn note_restart(&self) {
        self.lock().restarts += 1;
        self.waits.note_outage();
    }

    pub(crate) fn sink(&self, name: &str) -> Arc<SinkMetrics> {
        self.lock().sinks.entry(name.into()).or_default().clone()
    }

    pub fn sinks(&self) -> Vec<SinkProgress> {
        let lag = self.lag();
        self.lock().sinks.iter().map(|(name, sink)| sink.progress(name, lag)).collect()
    }

    /// The committed position, once the job reads the log.
    pub fn position(&self) -> Option<Position> {
        self.lock().position.clone()
    }

    /// How long after their commit the latest changes were applied. It grows while the job is stuck.
    pub fn lag(&self) -> Option<Duration> {
        const HEARTBEAT: Duration = Duration::from_secs(2);
        self.lock().lag.map(|(lag, measured)| lag + measured.elapsed().saturating_sub(HEARTBEAT))
    }

    /// `time` is that of the commit, in microseconds since 1970; `None` if the log is idle.
    pub(crate) fn note_applied(&self, time: Option<i64>) {
        self.note_lag(time);
        self.beat();
    }

    /// As [`Metrics::note_applied`], but no sign of life.
    pub(crate) fn note_lag(&self, time: Option<i64>) {
        let age = |time: i64| {
            SystemTime::now().duration_since(UNIX_EPOCH + Duration::from_micros(time as u64)).ok()
        };
        self.lock().lag = Some((time.and_then(age).unwrap_or_default(), Instant::now()));
    }

    /// Changes whenever the job gets anywhere. `None` during a step that may take any time.
    pub fn pulse(&self) -> Option<u64> {
        let inner = self.lock();
        let counters =
            inner.sources.values().chain(inner.targets.values().map(|(counter, _)| counter));
        let rows = counters.map(|counter| counter.rows.load(Relaxed));
        (inner.long_steps == 0).then(|| inner.beats + rows.sum::<u64>())
    }

    pub(crate) fn beat(&self) {
        self.lock().beats += 1;
    }

    /// Keeps the watchdog off a step that may take any time: DDL, the user's own statements, or
    /// waiting on purpose.
    pub(crate) async fn however_long<T>(&self, step: impl Future<Output = T>) -> T {
        struct Underway<'a>(&'a Metrics);
        impl Drop for Underway<'_> {
            fn drop(&mut self) {
                let mut inner = self.0.lock();
                (inner.long_steps, inner.beats) = (inner.long_steps - 1, inner.beats + 1);
            }
        }
        self.lock().long_steps += 1;
        let _underway = Underway(self);
        step.await
    }

    pub fn read(&self) -> Vec<Count> {
        self.lock().sources.iter().map(|(id, counter)| counter.count(id)).collect()
    }

    /// Each target with the index of its sink, and with its sources.
    pub fn written(&self) -> Vec<(usize, Count, Vec<TableId>)> {
        self.lock()
            .targets
            .iter()
            .map(|((sink, id), (counter, sources))| (*sink, counter.count(id), sources.clone()))
            .collect()
    }

    /// The tables that are being backfilled.
    pub fn backfills(&self) -> BTreeMap<TableId, BackfillProgress> {
        self.lock().backfills.clone()
    }

    pub(crate) fn note_backfills(&self, backfills: BTreeMap<TableId, BackfillProgress>) {
        self.lock().backfills = backfills;
    }

    pub(crate) fn add_backfilled_rows(&self, id: &TableId, rows: u64) {
        if let Some(progress) = self.lock().backfills.get_mut(id) {
            progress.rows += rows;
            progress.expected_rows = progress.expected_rows.max(progress.rows);
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        self.lock().warnings.clone()
    }

    /// Logs each warning once. None may quote a row's value.
    pub(crate) fn warn(&self, warnings: impl IntoIterator<Item = String>) {
        self.log_once(warnings, |warning| tracing::warn!(target: PUBLIC_LOG, "{warning}"));
    }

    /// For a warning that may quote a row's value.
    pub(crate) fn warn_privately(&self, warning: String) {
        self.log_once([warning], |warning| tracing::warn!("{warning}"));
    }

    fn log_once(&self, warnings: impl IntoIterator<Item = String>, log: fn(&str)) {
        let mut inner = self.lock();
        for warning in warnings {
            let was_logged =
                inner.known_warnings.get_mut(&warning).map(|is| std::mem::replace(is, true));
            if was_logged != Some(true) {
                log(&warning);
            }
            if was_logged.is_none() && inner.warnings.len() < MOST_WARNINGS {
                inner.known_warnings.insert(warning.clone(), true);
                inner.warnings.push(warning);
            }
        }
    }

    /// In the order of the pipeline file.
    pub fn components(&self) -> Vec<ComponentCost> {
        let inner = self.lock();
        let costs =
            inner.components.iter().map(|((name, _), RuleUsage { line, usages })| ComponentCost {
                name: name.clone(),
                line: *line,
                rows: usages.iter().map(|usage| usage.rows()).sum(),
                time: usages.iter().map(|usage| usage.time()).sum(),
                peak_memory_bytes: usages
                    .iter()
                    .map(|usage| usage.peak_memory_bytes())
                    .fold(0, u64::max),
            });
        let mut costs = Vec::from_iter(costs);
        costs.sort_by_key(|cost| cost.line);
        costs
    }

    pub(crate) fn note_components<'a>(
        &self,
        components: impl Iterator<Item = (&'a ComponentRule, &'a Arc<Usage>)>,
    ) {
        let (mut inner, mut namesakes) = (self.lock(), BTreeMap::<_, usize>::new());
        for (rule, usage) in components {
            let earlier = namesakes.entry(&rule.name).or_default();
            let RuleUsage { line, usages } =
                inner.components.entry((rule.name.clone(), *earlier)).or_default();
            (*line, *earlier) = (rule.location.line, *earlier + 1);
            if !usages.iter().any(|known| Arc::ptr_eq(known, usage)) {
                usages.push(usage.clone());
                self.waits.watch(Party::Component(rule.name.clone()), usage.open_calls.clone());
            }
        }
    }

    /// The job is about to go on with another version of its pipeline.
    pub fn note_reload(&self, has_other_sinks: bool) {
        let mut inner = self.lock();
        inner.stage = Stage::Planned;
        inner.known_warnings.values_mut().for_each(|is_logged| *is_logged = false);
        if has_other_sinks {
            // Both go by a sink's index.
            (inner.targets, inner.joined) = Default::default();
            inner.sinks.clear();
        }
    }

    pub(crate) fn join(&self, sink: usize) {
        self.lock().joined.insert(sink);
    }

    pub(crate) fn has_joined(&self, sink: usize) -> bool {
        self.lock().joined.contains(&sink)
    }

    pub(crate) fn reach(&self, stage: Stage) {
        if stage >= Stage::Begun {
            self.waits.end_outage();
        }
        let mut inner = self.lock();
        (inner.stage, inner.furthest_stage) = (stage, stage.max(inner.furthest_stage));
    }

    pub(crate) fn note_position(&self, position: &Position) {
        self.lock().position = Some(position.clone());
    }

    pub(crate) fn source(&self, id: &TableId) -> Arc<Counter> {
        self.lock().sources.entry(id.clone()).or_default().clone()
    }

    pub(crate) fn target(&self, sink: usize, id: &TableId, sources: &[TableId]) -> Arc<Counter> {
        let mut inner = self.lock();
        let (counter, known_sources) = inner.targets.entry((sink, id.clone())).or_default();
        *known_sources = sources.into();
        counter.clone()
    }
}
