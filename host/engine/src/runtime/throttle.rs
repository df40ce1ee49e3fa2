//! `scan.rate-limit`: all readers together stay under so many rows a second.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

use super::metrics::Metrics;

pub(crate) struct Throttle {
    rows_a_second: Option<u64>,
    /// When the rows read so far will have been paid for.
    paid: Mutex<Instant>,
}

impl Throttle {
    pub(crate) fn new(rows_a_second: Option<u64>) -> Self {
        Throttle { rows_a_second, paid: Mutex::new(Instant::now()) }
    }

    pub(crate) async fn pay(&self, rows: usize, metrics: &Metrics) {
        let Some(rate) = self.rows_a_second else { return };
        let until = {
            let mut paid = self.paid.lock().unwrap_or_else(PoisonError::into_inner);
            *paid = Instant::now().max(*paid) + Duration::from_secs_f64(rows as f64 / rate as f64);
            *paid
        };
        metrics.however_long(tokio::time::sleep_until(until)).await;
    }
}
