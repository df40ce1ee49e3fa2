//! Shows a running job: bars on a terminal, a log line now and then elsewhere.

use std::collections::HashMap;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use indicatif::{HumanCount, HumanDuration, ProgressBar, ProgressStyle};
use millrace_engine::Progress;
use millrace_plan::Plan;

use crate::logger::{BARS, printable};

const REDRAW: Duration = Duration::from_millis(200);
const LOG_INTERVAL: Duration = Duration::from_secs(5);
const MOST_TABLE_BARS: usize = 6;
/// A table's bar goes once it has not moved for this long.
const IDLE: Duration = Duration::from_secs(2);

pub(crate) async fn show_during<T>(
    plan: &Plan,
    progress: &Progress,
    job: impl Future<Output = T>,
) -> T {
    let total = Total { plan, progress, started: Instant::now() };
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

#[derive(Clone, Copy)]
struct Total<'a> {
    plan: &'a Plan,
    progress: &'a Progress,
    started: Instant,
}

impl Total<'_> {
    /// The source's estimate, unless more rows than that have been read.
    fn expected(self, flow: usize) -> u64 {
        let estimate = if self.progress.position().is_some() {
            0
        } else {
            self.plan.flows[flow].source.estimated_rows
        };
        estimate.max(self.progress.rows_read(flow))
    }

    fn all_expected(self) -> u64 {
        (0..self.plan.flows.len()).map(|flow| self.expected(flow)).sum()
    }

    fn pace(self) -> String {
        let read = self.progress.total_read();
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
    log::info!("started; source tables: {}", total.plan.flows.len());
    let mut logged = None;
    loop {
        tokio::time::sleep(LOG_INTERVAL).await;
        let (read, expected) =
            (HumanCount(total.progress.total_read()), HumanCount(total.all_expected()));
        match total.progress.position() {
            Some(position)
                if logged.replace(position.to_string()) == Some(position.to_string()) => {}
            Some(position) => {
                log::info!("read {read} rows and changes, committed up to {position}")
            }
            None => log::info!("read {read} of about {expected} rows, {}", total.pace()),
        }
    }
}

async fn draw_bars<T>(total: Total<'_>) -> T {
    let bar = |name: &str| {
        let style = ProgressStyle::with_template(
            "{prefix:24!} {bar:20} {human_pos:>11}/{human_len} {wide_msg}",
        );
        let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
        ProgressBar::no_length().with_style(style).with_prefix(printable(name))
    };
    let overall = BARS.add(bar("all tables"));
    let mut bars: HashMap<usize, (ProgressBar, Instant)> = HashMap::new();
    let mut before = vec![0; total.plan.flows.len()];
    loop {
        bars.retain(|_, (_, moved)| moved.elapsed() < IDLE);
        for (flow, before) in before.iter_mut().enumerate() {
            let read = total.progress.rows_read(flow);
            if std::mem::replace(before, read) != read
                && (bars.contains_key(&flow) || bars.len() < MOST_TABLE_BARS)
            {
                let name = total.plan.flows[flow].source.table.id.to_string();
                let (bar, moved) =
                    bars.entry(flow).or_insert_with(|| (BARS.add(bar(&name)), Instant::now()));
                bar.set_length(total.expected(flow));
                bar.set_position(read);
                *moved = Instant::now();
            }
        }
        overall.set_length(total.all_expected());
        overall.set_position(total.progress.total_read());
        overall.set_message(
            total
                .progress
                .position()
                .map_or_else(|| total.pace(), |position| format!("committed up to {position}")),
        );
        tokio::time::sleep(REDRAW).await;
    }
}
