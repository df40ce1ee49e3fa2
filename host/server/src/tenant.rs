//! A tenant: its limits, its folder, and what the server keeps of it in memory.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Instant;

use axum::http::StatusCode;
use millrace_model::HostRule;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use utoipa::ToSchema;

use crate::app::lock;
use crate::disk::DiskUsage;
use crate::error::{ApiError, Result};
use crate::notifications::Notifications;
use crate::records::record;
use crate::run::{Action, Run};
use crate::schedule::Schedule;

/// How many checks, plans and previews of one tenant run at once.
const ERRANDS: usize = 2;

#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Quotas {
    /// At once. Others wait.
    pub(crate) runs: u32,
    /// Of all its processes together.
    pub(crate) memory_mb: u32,
    /// In cores.
    pub(crate) cpu: f64,
    /// Of one component or file.
    pub(crate) upload_mb: u32,
    pub(crate) requests_per_second: u32,
    /// Of its folder, with the spills of its jobs.
    pub(crate) disk_mb: u32,
}

impl Default for Quotas {
    fn default() -> Self {
        Quotas {
            runs: 4,
            memory_mb: 2048,
            cpu: 2.0,
            upload_mb: 64,
            requests_per_second: 100,
            disk_mb: 102_400,
        }
    }
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = Tenant)]
pub(crate) struct Terms {
    pub(crate) name: String,
    /// Where its pipelines may connect: an address, a network or a name, each with or without `:PORT`.
    #[schema(value_type = Vec<String>)]
    pub(crate) allowed_hosts: Vec<HostRule>,
    pub(crate) quotas: Quotas,
}
record!(Terms, "tenant", name);

pub(crate) struct Tenant {
    pub(crate) name: String,
    pub(crate) folder: PathBuf,
    pub(crate) terms: Mutex<Terms>,
    /// By pipeline.
    pub(crate) schedules: Mutex<BTreeMap<String, Schedule>>,
    /// By pipeline: the last run with the action `run` that has ended.
    pub(crate) last_runs: Mutex<BTreeMap<String, Run>>,
    pub(crate) notifications: Mutex<Option<Notifications>>,
    /// As it was last measured.
    pub(crate) disk: Mutex<DiskUsage>,
    pub(crate) errands: Semaphore,
    /// Held from a check of its records to the change that relies on it. False once it is removed.
    pub(crate) editing: tokio::sync::Mutex<bool>,
    /// How many requests it may still make, as of when.
    requests: Mutex<(f64, Instant)>,
}

impl Tenant {
    pub(crate) fn new(terms: Terms, folder: PathBuf) -> Self {
        Tenant {
            name: terms.name.clone(),
            folder,
            terms: terms.into(),
            schedules: Mutex::default(),
            last_runs: Mutex::default(),
            notifications: Mutex::default(),
            disk: Mutex::default(),
            errands: Semaphore::new(ERRANDS),
            editing: true.into(),
            requests: (f64::MAX, Instant::now()).into(),
        }
    }

    pub(crate) fn quotas(&self) -> Quotas {
        lock(&self.terms).quotas
    }

    /// The only folder that its pipelines can name.
    pub(crate) fn files(&self) -> PathBuf {
        self.folder.join("files")
    }

    pub(crate) fn components(&self) -> PathBuf {
        self.folder.join("components")
    }

    pub(crate) fn scratch(&self) -> PathBuf {
        self.folder.join("tmp")
    }

    pub(crate) fn state(&self, pipeline: &str) -> PathBuf {
        self.folder.join("state").join(pipeline)
    }

    pub(crate) fn dead_letters(&self, pipeline: &str) -> PathBuf {
        self.state(pipeline).join("rejected.jsonl")
    }

    pub(crate) async fn edit(&self) -> Result<impl Drop + Send> {
        let exists = self.editing.lock().await;
        if *exists { Ok(exists) } else { Err(ApiError::missing("tenant", &self.name)) }
    }

    pub(crate) fn note_end(&self, run: &Run) {
        if run.action == Action::Run && run.ended_at.is_some() {
            lock(&self.last_runs).insert(run.pipeline.clone(), run.clone());
        }
    }

    /// Two seconds' worth may come at once.
    pub(crate) fn count_request(&self) -> Result<()> {
        let rate = f64::from(self.quotas().requests_per_second);
        let (credit, time) = &mut *lock(&self.requests);
        *credit = (*credit + time.elapsed().as_secs_f64() * rate).min(2.0 * rate);
        *time = Instant::now();
        if *credit < 1.0 {
            let message = format!("the tenant has gone over its quota of {rate} requests a second");
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).help("wait a second"));
        }
        *credit -= 1.0;
        Ok(())
    }
}
