//! Holds each tenant to its quota of disk space.

use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;
use walkdir::WalkDir;

use crate::access::Caller;
use crate::app::{App, lock};
use crate::error::{ApiError, Problem, Result};
use crate::tenant::Tenant;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(250);
/// Measuring may take one part in this many of a core.
const MEASURING_SHARE: u32 = 20;

/// In bytes of the disk's blocks.
#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub(crate) struct DiskUsage {
    /// Uploads, and what sinks have written, with their archives.
    files: u64,
    /// Rejected rows, and whatever else jobs keep.
    state: u64,
    /// With their compiled code.
    components: u64,
    /// Spills and other files that last only while a job needs them.
    scratch: u64,
}

impl DiskUsage {
    pub(crate) fn total(&self) -> u64 {
        self.files + self.state + self.components + self.scratch
    }
}

/// A file that goes while this looks at it counts as gone.
fn measure(app: &App, tenant: &Tenant) -> DiskUsage {
    let mut shared = HashSet::new();
    let mut bytes_of = |file: Metadata| {
        let is_new = file.nlink() == 1 || shared.insert(file.ino());
        if is_new { file.blocks() * 512 } else { 0 }
    };
    let [files, state, components, cache, tmp] = ["files", "state", "components", "cache", "tmp"]
        .map(|name| {
            let entries = WalkDir::new(tenant.folder.join(name)).into_iter().flatten();
            entries.filter_map(|entry| entry.metadata().ok()).map(&mut bytes_of).sum::<u64>()
        });
    // A spill has no name, and shows only among its process's open files.
    let workers = app.governor.processes(&tenant.name).into_iter();
    let open = workers
        .filter_map(|process| fs::read_dir(format!("/proc/{process}/fd")).ok())
        .flatten()
        .flatten();
    let open = open.filter(|entry| {
        fs::read_link(entry.path()).is_ok_and(|path| !path.to_string_lossy().starts_with("/memfd:"))
    });
    let nameless = open
        .filter_map(|entry| fs::metadata(entry.path()).ok())
        .filter(|file| file.is_file() && file.nlink() == 0);
    let scratch = tmp + nameless.map(bytes_of).sum::<u64>();
    let usage = DiskUsage { files, state, components: components + cache, scratch };
    *lock(&tenant.disk) = usage;
    usage
}

fn excess(tenant: &Tenant, usage: DiskUsage) -> Option<Problem> {
    let quota = tenant.quotas().disk_mb;
    (usage.total() > u64::from(quota) << 20).then(|| {
        Problem::new(format!("the tenant has gone over its disk quota of {quota} MB"))
            .help("delete uploads, components, or a pipeline with its rejected rows, or ask for a higher quota")
    })
}

impl Caller {
    pub(crate) async fn disk_usage(&self) -> Result<DiskUsage> {
        let (app, tenant) = (self.app.clone(), self.tenant.clone());
        Ok(tokio::task::spawn_blocking(move || measure(&app, &tenant))
            .await
            .map_err(anyhow::Error::from)?)
    }

    /// Comes before a run starts, and before an upload is kept.
    pub(crate) async fn check_disk(&self) -> Result<()> {
        let problem = excess(&self.tenant, self.disk_usage().await?);
        problem.map_or(Ok(()), |problem| {
            Err(ApiError { status: StatusCode::PAYLOAD_TOO_LARGE, problem })
        })
    }
}

/// Kills the workers of a tenant that is over its quota and still growing. Runs on a thread of its
/// own, and never returns.
pub(crate) fn watch(app: &Arc<App>) {
    app.all_tenants().iter().for_each(|tenant| _ = measure(app, tenant));
    loop {
        let started = Instant::now();
        for tenant in app
            .all_tenants()
            .iter()
            .filter(|tenant| !app.governor.processes(&tenant.name).is_empty())
        {
            let before = lock(&tenant.disk).total();
            let usage = measure(app, tenant);
            if let Some(problem) = excess(tenant, usage).filter(|_| usage.total() > before) {
                app.governor.kill_all(&tenant.name, &problem);
            }
        }
        std::thread::sleep(SHORTEST_INTERVAL.max(started.elapsed() * MEASURING_SHARE));
    }
}
