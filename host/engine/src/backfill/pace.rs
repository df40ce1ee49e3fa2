//! How much one round of a backfill reads. The log is applied between rounds, so a round's length
//! is the lag that the backfill adds, and also what a kill costs.

use std::time::Duration;

use millrace_model::Budget;

use crate::checkpoint::TablePhase;
use crate::sink::SinkTask;

/// While other tables are followed live.
const SHORT_ROUND: Duration = Duration::from_millis(250);
/// Where nobody waits for the log, or where a sink commits seldom anyway.
const LONG_ROUND: Duration = Duration::from_secs(10);
const SHORTEST_ROUND: Duration = Duration::from_millis(100);
/// A round of fewer rows would be all round trips.
const FEWEST_ROWS: u64 = 1024;
const FASTEST_GROWTH: u64 = 4;

/// Readers run ahead of writers by what the queues hold, so a short round cannot end by the clock
/// alone. It is given as many rows as the last one would have taken in its time.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    pub(super) budget: Budget,
    most_rows: u64,
}

impl Pace {
    pub(super) fn new(tasks: &[SinkTask], is_bounded: bool) -> Self {
        let mut tables = tasks.iter().flat_map(|task| task.checkpoint.tables.values());
        let is_live =
            !is_bounded && tables.any(|table| matches!(table.phase, TablePhase::Streaming(_)));
        let time_for = |task: &SinkTask| match task.scope.pipeline().commit_interval {
            Some(interval) => interval,
            None if is_live => task.commit_interval().clamp(SHORT_ROUND, LONG_ROUND),
            None => LONG_ROUND,
        };
        let limits = tasks.iter().filter_map(|task| task.scope.capabilities.longest_transaction);
        let time = limits
            .chain(tasks.iter().map(time_for).max())
            .min()
            .unwrap_or(LONG_ROUND)
            .max(SHORTEST_ROUND);
        let rate = tasks.first().and_then(|task| task.scope.pipeline().rate_limit);
        let most_rows =
            rate.map_or(u64::MAX, |rate| (rate as f64 * time.as_secs_f64()).ceil() as u64);
        let rows = if time < LONG_ROUND { FEWEST_ROWS } else { u64::MAX };
        Pace { budget: Budget { time, rows: rows.min(most_rows) }, most_rows }
    }

    pub(super) fn is_short(&self) -> bool {
        self.budget.time < LONG_ROUND
    }

    /// A round has taken `elapsed` for its budget, or for less if it `has_ended` its tables.
    pub(super) fn note_round(&mut self, elapsed: Duration, has_ended: bool) {
        let Budget { time, rows } = self.budget;
        if self.is_short() && (elapsed > time || !has_ended) {
            let fitting = (rows as f64 * time.div_duration_f64(elapsed)) as u64;
            self.budget.rows = fitting
                .min(rows.saturating_mul(FASTEST_GROWTH))
                .max(FEWEST_ROWS)
                .min(self.most_rows);
        }
    }
}
