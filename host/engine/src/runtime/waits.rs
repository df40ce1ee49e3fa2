//! Finds out what a job is waiting for: its source, a component, or a sink and one of its tables.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use millrace_model::{OpenCall, OpenCalls, TableId};

/// A call that has lasted this long holds the job up. An idle log answers every second.
const NOTICEABLE: Duration = Duration::from_secs(5);

/// What a job can wait for. The earlier kinds are called from within a sink's steps, so they are the
/// better explanation when both take long.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Party {
    Component(String),
    Target { sink: String, table: TableId },
    Source,
    Sink(String),
}

pub struct Wait {
    /// `None` after a fault that no call has reported.
    pub party: Option<Party>,
    pub duration: Duration,
    /// The job is starting again and again after a fault, rather than waiting for an answer.
    pub is_retrying: bool,
}

#[derive(Default)]
pub struct Waits(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    /// A component has one item for each time that it was loaded.
    calls: BTreeMap<Party, Vec<OpenCalls>>,
    /// Whose call has failed first in this attempt.
    failed: Option<Party>,
    /// Whose fault has ended the last attempt, and when the first one in a row has ended.
    outage: Option<(Option<Party>, Instant)>,
}

impl Waits {
    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// For a caller that opens its calls by itself.
    pub(crate) fn calls_to(&self, party: Party) -> OpenCalls {
        let mut inner = self.lock();
        inner.calls.entry(party).or_insert_with(|| vec![OpenCalls::default()])[0].clone()
    }

    pub(super) fn watch(&self, party: Party, calls: OpenCalls) {
        self.lock().calls.entry(party).or_default().push(calls);
    }

    /// Counts `call` as a wait for `party`, and its failure as that party's.
    pub async fn on<T>(&self, party: Party, call: impl Future<Output = Result<T>>) -> Result<T> {
        let _open: OpenCall = self.calls_to(party.clone()).begin();
        call.await.inspect_err(|_| _ = self.lock().failed.get_or_insert(party))
    }

    /// The job is about to start again after a fault.
    pub(crate) fn note_outage(&self) {
        let mut inner = self.lock();
        let since = inner.outage.take().map_or_else(Instant::now, |(_, since)| since);
        inner.outage = Some((inner.failed.take(), since));
    }

    pub(super) fn end_outage(&self) {
        let mut inner = self.lock();
        (inner.outage, inner.failed) = (None, None);
    }

    /// What holds the job up, if anything does.
    pub fn current(&self) -> Option<Wait> {
        let inner = self.lock();
        if let Some((party, since)) = &inner.outage {
            return Some(Wait {
                party: party.clone(),
                duration: since.elapsed(),
                is_retrying: true,
            });
        }
        let open = inner.calls.iter().filter_map(|(party, calls)| {
            Some((party, calls.iter().filter_map(OpenCalls::longest).max()?))
        });
        let open = Vec::from_iter(open);
        let longest = open
            .iter()
            .map(|(_, duration)| *duration)
            .max()
            .filter(|longest| *longest >= NOTICEABLE)?;
        // A step of a sink begins a moment before the call in which it is stuck.
        let (party, duration) =
            open.into_iter().find(|(_, duration)| *duration >= NOTICEABLE.min(longest / 2))?;
        Some(Wait { party: Some(party.clone()), duration, is_retrying: false })
    }
}
