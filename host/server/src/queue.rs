//! The runs that have not ended, and whose turn it is.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::app::lock;
use crate::run::{Assignment, Run, State, Trace};
use crate::tenant::Tenant;

pub(crate) struct Entry {
    pub(crate) tenant: Arc<Tenant>,
    pub(crate) pipeline: String,
    pub(crate) live: Mutex<Live>,
    /// Held while it is stored, so that an older state never overwrites a newer one.
    pub(crate) saving: tokio::sync::Mutex<()>,
}

pub(crate) struct Live {
    pub(crate) run: Run,
    pub(crate) assignment: Assignment,
    pub(crate) trace: Trace,
    pub(crate) not_before: Timestamp,
    /// How often it may still fail for a reason that may pass.
    pub(crate) retries: u32,
    /// Tells its present worker to stop.
    pub(crate) stop: CancellationToken,
    /// When that worker has been given the tenant's connections.
    pub(crate) connected_at: Option<Timestamp>,
    /// The tenant has been told that it lags, and not yet that it has caught up.
    pub(crate) is_lagging: bool,
}

impl Live {
    pub(crate) fn new(run: Run, assignment: Assignment, trace: Trace, retries: u32) -> Self {
        let (not_before, stop) = (Timestamp::now(), CancellationToken::new());
        Live {
            run,
            assignment,
            trace,
            not_before,
            retries,
            stop,
            connected_at: None,
            is_lagging: false,
        }
    }
}

#[derive(Default)]
pub(crate) struct Queue {
    /// By id, which is by age.
    entries: Mutex<BTreeMap<String, Arc<Entry>>>,
    /// When each tenant last had a run started.
    served: Mutex<HashMap<String, Timestamp>>,
    pub(crate) changed: Notify,
}

impl Queue {
    pub(crate) fn add(&self, tenant: Arc<Tenant>, live: Live) {
        let (id, pipeline) = (live.run.id.clone(), live.run.pipeline.clone());
        let entry = Entry { tenant, pipeline, live: live.into(), saving: Default::default() };
        lock(&self.entries).insert(id, entry.into());
        self.changed.notify_one();
    }

    pub(crate) fn remove(&self, id: &str) {
        lock(&self.entries).remove(id);
        self.changed.notify_one();
    }

    pub(crate) fn get(&self, tenant: &Tenant, id: &str) -> Option<Arc<Entry>> {
        lock(&self.entries).get(id).filter(|entry| entry.tenant.name == tenant.name).cloned()
    }

    pub(crate) fn of(&self, tenant: &Tenant) -> Vec<Arc<Entry>> {
        lock(&self.entries)
            .values()
            .filter(|entry| entry.tenant.name == tenant.name)
            .cloned()
            .collect()
    }

    pub(crate) fn has_run_of(&self, tenant: &Tenant, pipeline: &str) -> bool {
        self.of(tenant).iter().any(|entry| entry.pipeline == pipeline)
    }

    /// The pipeline's streaming run, unless that has been canceled.
    pub(crate) fn stream_of(&self, tenant: &Tenant, pipeline: &str) -> Option<Arc<Entry>> {
        self.of(tenant).into_iter().filter(|entry| entry.pipeline == pipeline).find(|entry| {
            let assignment = &lock(&entry.live).assignment;
            assignment.is_stream() && !assignment.is_canceled
        })
    }

    /// Marks as running the oldest ready run of the tenant that has the fewest running; of equals,
    /// the one that has waited longest. A pipeline's runs keep their order, and never overlap,
    /// except that one other action at a time goes beside a streaming run. That takes no place in the quota.
    pub(crate) fn take_next(&self) -> Option<Arc<Entry>> {
        let (entries, mut served, now) =
            (lock(&self.entries), lock(&self.served), Timestamp::now());
        let (mut running, mut pipelines, mut ready) =
            (HashMap::<_, u32>::new(), HashMap::new(), Vec::new());
        for entry in entries.values() {
            let live = lock(&entry.live);
            let (state, has_begun) = (live.run.state, live.trace.course.activity.has_begun);
            let is_settled = state == State::Paused || state == State::Running && has_begun;
            let stream = (live.assignment.is_stream() && is_settled).then_some(state);
            let before = pipelines.insert((&entry.tenant.name, &entry.pipeline), stream);
            let is_request =
                before.flatten().is_some_and(|stream| live.run.action.goes_beside(stream));
            match live.run.state {
                State::Running if !is_request => {
                    *running.entry(&entry.tenant.name).or_default() += 1
                }
                State::Queued if (before.is_none() || is_request) && live.not_before <= now => {
                    ready.push((entry, is_request))
                }
                _ => {}
            }
        }
        let count = |entry: &Entry| running.get(&entry.tenant.name).copied().unwrap_or(0);
        let allowed = ready.into_iter().filter_map(|(entry, is_request)| {
            (is_request || count(entry) < entry.tenant.quotas().runs).then_some(entry)
        });
        let next =
            allowed.min_by_key(|entry| (count(entry), served.get(&entry.tenant.name).copied()))?;
        served.insert(next.tenant.name.clone(), now);
        let run = &mut lock(&next.live).run;
        // A cancellation may have come between.
        (run.state == State::Queued).then(|| {
            run.state = State::Running;
            next.clone()
        })
    }
}
