//! Gives the times from which versions of rows hold.

use std::collections::BTreeSet;

use millrace_model::Transaction;
use millrace_model::temporal::SECOND;
use serde::{Deserialize, Serialize};

/// A commit time further back than this is taken as it is. The source's clock has then been set, or
/// the job reads an earlier part of the log.
const LONGEST_SHIFT: i64 = 60 * SECOND;

/// Follows the source's commit times, and rises by at least a microsecond each time. So versions keep
/// their order where the source has only whole seconds. It is part of the checkpoint, so that a
/// transaction gets the same time again after a crash.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Clock {
    /// In microseconds since 1970.
    latest: i64,
    /// Where the clocks of earlier workers stood, until this one has passed them.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    inherited: BTreeSet<i64>,
    /// Where the last transaction started. It may go on in the next batch.
    #[serde(skip)]
    transaction: String,
}

impl Clock {
    pub(crate) fn is_unused(&self) -> bool {
        self.latest == 0 && self.inherited.is_empty()
    }

    pub(crate) fn latest(&self) -> i64 {
        self.latest
    }

    pub(crate) fn time_of(&mut self, transaction: &Transaction) -> i64 {
        if self.transaction != transaction.start {
            self.transaction.clone_from(&transaction.start);
            self.catch_up(transaction.commit_time - 1);
            self.latest += 1;
        }
        self.latest
    }

    /// `time` is the source's.
    pub(crate) fn catch_up(&mut self, time: i64) {
        if !(time..time + LONGEST_SHIFT).contains(&self.latest) {
            self.latest = time;
        }
        // Where commit times are whole seconds, an earlier worker may have used this second's first microseconds.
        if (time + 1) % SECOND == 0
            && let Some(&used) = self.inherited.range(time..=time + SECOND).next_back()
        {
            self.latest = self.latest.max(used);
        }
        self.inherited.retain(|used| *used > self.latest);
    }

    /// Workers may be far apart in the log, so the other clock counts only once this one gets near it.
    pub(crate) fn inherit(&mut self, other: &Clock) {
        self.inherited
            .extend(other.inherited.iter().chain([&other.latest]).filter(|time| **time > 0));
    }

    /// The time for a change that is not from the log.
    pub(crate) fn tick(&mut self) -> i64 {
        self.latest += 1;
        self.latest
    }
}
