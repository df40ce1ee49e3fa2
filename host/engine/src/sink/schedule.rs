//! When a sink's next commit of changes is due.

use std::time::Duration;

use tokio::time::Instant;

/// While more changes are waiting, one commit takes this much work.
const BACKLOG_COMMIT: Duration = Duration::from_secs(1);
/// A position without changes only has to stay ahead of the source's purging.
const IDLE_COMMIT: Duration = Duration::from_secs(10);

pub(crate) struct CommitSchedule {
    last_commit: Instant,
    /// `None` until a change has been written.
    commit_deadline: Option<Instant>,
}

impl CommitSchedule {
    /// As of a commit that has just happened.
    pub(super) fn new() -> Self {
        CommitSchedule { last_commit: Instant::now(), commit_deadline: None }
    }

    /// Notes changes that must be committed within `interval` of the last commit.
    pub(crate) fn note_changes(&mut self, interval: Duration) {
        let deadline = self.last_commit + interval;
        self.commit_deadline =
            Some(self.commit_deadline.map_or(deadline, |known| known.min(deadline)));
    }

    pub(crate) fn is_due(&self, has_backlog: bool) -> bool {
        let due = match self.commit_deadline {
            None => self.last_commit + IDLE_COMMIT,
            Some(deadline) if has_backlog => deadline.max(self.last_commit + BACKLOG_COMMIT),
            Some(deadline) => deadline,
        };
        Instant::now() >= due
    }
}
