//! Shows a running job: bars on a terminal, a log line now and then elsewhere.

use std::collections::HashMap;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use indicatif::{HumanCount, HumanDuration, ProgressBar, ProgressStyle};
use millrace_engine::{BackfillProgress, Count, Metrics};
use millrace_model::TableId;

use crate::activity::Estimates;
use crate::logger::{BARS, printable};

const REDRAW: Duration = Duration::from_millis(200);
const LOG_INTERVAL: Duration = Duration::from_secs(5);
const MOST_TABLE_BARS: usize = 6;
/// A table's bar goes once it has not moved for this long.
const IDLE: Duration = Duration::from_secs(2);

pub(crate) async fn show_during<T>(
    estimates: &Estimates,
    metrics: &Metrics,
    job: impl Future<Output = T>,
) -> T {
    let total = Total { estimates, metrics, started: Instant::now() };
    let shown = async {
        if std::io::stderr().is_terminal() && !BARS.is_hidden() {
            draw_bars(total).await
        } else {
            write_lines(total).await
        }
    };
    let result = tokio::select! { result = job => result, never = shown => never };
    let _ = BARS.clear();
    result
}

/// For a process that only waits for another's backfills.
pub(crate) async fn show_backfills<T>(metrics: &Metrics, waiting: impl Future<Output = T>) -> T {
    let shown = async {
        let mut bars = BackfillBars::default();
        loop {
            if std::io::stderr().is_terminal() && !BARS.is_hidden() {
                bars.draw(metrics);
                tokio::time::sleep(REDRAW).await;
            } else {
                tokio::time::sleep(LOG_INTERVAL).await;
                log_backfills(metrics);
            }
        }
    };
    let result = tokio::select! { result = waiting => result, never = shown => never };
    let _ = BARS.clear();
    result
}

/// Says whether there is any.
fn log_backfills(metrics: &Metrics) -> bool {
    let backfills = metrics.backfills();
    let sum = |count: fn(&BackfillProgress) -> u64| HumanCount(backfills.values().map(count).sum());
    let tables = match backfills.first_key_value() {
        None => return false,
        Some((table, _)) if backfills.len() == 1 => table.to_string(),
        Some(_) => format!("{} tables", backfills.len()),
    };
    let (rows, expected) = (sum(|progress| progress.rows), sum(|progress| progress.expected_rows));
    tracing::info!(target: millrace_model::PUBLIC_LOG, "backfilling {tables}: {rows} of about {expected} rows");
    true
}

fn new_bar(name: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(
        "{prefix:24!} {bar:20} {human_pos:>11}/{human_len} {wide_msg}",
    );
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
    BARS.add(ProgressBar::no_length().with_style(style).with_prefix(printable(name)))
}

#[derive(Default)]
struct BackfillBars(HashMap<TableId, ProgressBar>);

impl BackfillBars {
    fn draw(&mut self, metrics: &Metrics) {
        let backfills = metrics.backfills();
        self.0.retain(|table, _| backfills.contains_key(table));
        for (table, progress) in backfills.into_iter().filter(|(_, progress)| progress.rows > 0) {
            if self.0.contains_key(&table) || self.0.len() < MOST_TABLE_BARS {
                let bar =
                    self.0.entry(table).or_insert_with_key(|table| new_bar(&table.to_string()));
                bar.set_length(progress.expected_rows);
                bar.set_position(progress.rows);
                bar.set_message(format!("backfill, {} left", HumanDuration(bar.eta())));
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Total<'a> {
    estimates: &'a Estimates,
    metrics: &'a Metrics,
    started: Instant,
}

impl Total<'_> {
    /// The source's estimate, unless more rows than that have been read.
    fn expected(self, read: &Count) -> u64 {
        let estimate =
            self.estimates.get(&read.table).filter(|_| self.metrics.position().is_none());
        read.rows.max(estimate.copied().unwrap_or(0))
    }

    fn all_expected(self) -> u64 {
        let backfills = self.metrics.backfills().into_values();
        let left: u64 = backfills.map(|progress| progress.expected_rows - progress.rows).sum();
        left + self.metrics.read().iter().map(|read| self.expected(read)).sum::<u64>()
    }

    fn all_read(self) -> u64 {
        self.metrics.read().iter().map(|read| read.rows).sum()
    }

    fn pace(self) -> String {
        let read = self.all_read();
        let rate = read as f64 / self.started.elapsed().as_secs_f64();
        let left =
            Duration::try_from_secs_f64(self.all_expected().saturating_sub(read) as f64 / rate);
        let left = left
            .ok()
            .filter(|left| !left.is_zero())
            .map(|left| format!(", {} left", HumanDuration(left)));
        format!("{} rows/s{}", HumanCount(rate as u64), left.unwrap_or_default())
    }
}

async fn write_lines<T>(total: Total<'_>) -> T {
    tracing::info!(target: millrace_model::PUBLIC_LOG, "started; source tables: {}", total.estimates.len());
    let mut logged = None;
    loop {
        tokio::time::sleep(LOG_INTERVAL).await;
        let (read, expected) = (HumanCount(total.all_read()), HumanCount(total.all_expected()));
        match total.metrics.position() {
            _ if log_backfills(total.metrics) => {}
            Some(position)
                if logged.replace(position.to_string()) == Some(position.to_string()) => {}
            Some(position) => {
                tracing::info!(target: millrace_model::PUBLIC_LOG, "read {read} rows and changes, committed up to {position}")
            }
            None => {
                tracing::info!(target: millrace_model::PUBLIC_LOG, "read {read} of about {expected} rows, {}", total.pace())
            }
        }
    }
}

async fn draw_bars<T>(total: Total<'_>) -> T {
    let (overall, mut backfills) = (new_bar("all tables"), BackfillBars::default());
    let mut bars: HashMap<TableId, (ProgressBar, Instant)> = HashMap::new();
    let mut before = HashMap::new();
    loop {
        bars.retain(|_, (_, moved)| moved.elapsed() < IDLE);
        backfills.draw(total.metrics);
        bars.retain(|table, _| !backfills.0.contains_key(table));
        for read in
            total.metrics.read().into_iter().filter(|read| !backfills.0.contains_key(&read.table))
        {
            if before.insert(read.table.clone(), read.rows).unwrap_or(0) != read.rows
                && (bars.contains_key(&read.table) || bars.len() < MOST_TABLE_BARS)
            {
                let new = || (new_bar(&read.table.to_string()), Instant::now());
                let (bar, moved) = bars.entry(read.table.clone()).or_insert_with(new);
                bar.set_length(total.expected(&read));
                bar.set_position(read.rows);
                *moved = Instant::now();
            }
        }
        overall.set_length(total.all_expected());
        overall.set_position(total.all_read());
        overall.set_message(
            total
                .metrics
                .position()
                .map_or_else(|| total.pace(), |position| format!("committed up to {position}")),
        );
        tokio::time::sleep(REDRAW).await;
    }
}
