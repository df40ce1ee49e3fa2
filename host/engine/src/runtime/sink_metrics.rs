//! How far behind one sink is, and what its commits cost.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

#[derive(Default)]
pub(crate) struct SinkMetrics(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    commits: u64,
    commit_time: Duration,
    /// When the source has committed the oldest change that the sink has not.
    oldest_uncommitted: Option<SystemTime>,
}

pub struct SinkProgress {
    pub name: String,
    pub commits: u64,
    /// Of all commits together.
    pub commit_time: Duration,
    /// The age of the oldest change that it has not committed, once the job reads the log.
    pub lag: Option<Duration>,
}

impl SinkMetrics {
    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `source_time` is in microseconds since 1970.
    pub(crate) fn note_change(&self, source_time: i64) {
        let time = SystemTime::UNIX_EPOCH + Duration::from_micros(source_time.max(0) as u64);
        self.lock().oldest_uncommitted.get_or_insert(time);
    }

    pub(crate) fn note_commit(&self, duration: Duration) {
        let mut inner = self.lock();
        inner.commits += 1;
        inner.commit_time += duration;
        inner.oldest_uncommitted = None;
    }

    /// No sink is less behind than the job, since one reader serves them all.
    pub(super) fn progress(&self, name: &str, job_lag: Option<Duration>) -> SinkProgress {
        let Inner { commits, commit_time, oldest_uncommitted } = *self.lock();
        let age = oldest_uncommitted.map(|time| time.elapsed().unwrap_or_default());
        SinkProgress { name: name.into(), commits, commit_time, lag: job_lag.max(age) }
    }
}
