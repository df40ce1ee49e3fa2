//! How a job says that it runs, and what it is waiting for: in its log, and in a file for `status`.
//!
//! The file is in the job's own folder, since the sink may be what the job is waiting for. The job
//! holds a lock on it, which ends with the process however that ends.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, UNIX_EPOCH};

use millrace_engine::Metrics;
use millrace_model::PUBLIC_LOG;
use millrace_server::Waiting;
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::xxh3_64;

use crate::activity;

const LOOK_INTERVAL: Duration = Duration::from_millis(500);
const LOG_INTERVAL: Duration = Duration::from_secs(30);

/// The job counts as running until this is dropped.
pub(crate) struct Presence(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

/// What the files of a job's processes on this machine say.
#[derive(Default)]
pub(crate) struct Sighting {
    pub(crate) is_running: bool,
    pub(crate) waiting: Option<Waiting>,
    /// The last sign of life of a process that has been killed, in seconds since 1970.
    pub(crate) killed_at: Option<u64>,
}

fn prefix(job: &str) -> String {
    format!("running-{:016x}-", xxh3_64(job.as_bytes()))
}

/// Each with whether its process lives.
fn files_of(folder: &Path, job: &str) -> impl Iterator<Item = (PathBuf, bool)> {
    let (entries, prefix) = (fs::read_dir(folder).into_iter().flatten().flatten(), prefix(job));
    let own = entries.filter(move |entry| entry.file_name().to_string_lossy().starts_with(&prefix));
    own.filter_map(|entry| {
        Some((entry.path(), File::open(entry.path()).ok()?.try_lock_shared().is_err()))
    })
}

impl Presence {
    /// Without a `folder`, or with one that cannot be written, there is only the log.
    pub(crate) fn announce(folder: Option<&Path>, job: &str, metrics: Arc<Metrics>) -> Self {
        let file = folder.and_then(|folder| create(folder, job).ok());
        let ((alive, ended), span) = (mpsc::channel(), tracing::info_span!("job", job));
        // A thread of its own, since a component may be holding the job's.
        let watcher = std::thread::spawn(move || {
            let (_span, mut logged) = (span.entered(), None);
            while ended.recv_timeout(LOOK_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let waiting = activity::waiting(&metrics);
                if let Some(file) = file.as_ref().map(NamedTempFile::as_file) {
                    let json = serde_json::json!(waiting).to_string();
                    let _ = file
                        .write_all_at(json.as_bytes(), 0)
                        .and_then(|()| file.set_len(json.len() as u64));
                }
                log(waiting, &mut logged);
            }
        });
        Presence(Some((alive, watcher)))
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        if let Some((alive, watcher)) = self.0.take() {
            drop(alive);
            let _ = watcher.join();
        }
    }
}

fn create(folder: &Path, job: &str) -> std::io::Result<NamedTempFile> {
    fs::create_dir_all(folder)?;
    // An empty one may be that of a worker which is about to lock it.
    let dead = files_of(folder, job)
        .filter(|(path, lives)| !lives && path.metadata().is_ok_and(|file| file.len() > 0));
    dead.for_each(|(path, _)| drop(fs::remove_file(path)));
    let file = NamedTempFile::with_prefix_in(prefix(job), folder)?;
    file.as_file().lock()?;
    file.as_file().write_all_at(b"null", 0).map(|()| file)
}

/// `logged` is what the last warning was about, and its time. A restart has its own warning.
fn log(waiting: Option<Waiting>, logged: &mut Option<(String, Instant)>) {
    match waiting {
        Some(Waiting { is_retrying: true, .. }) => *logged = None,
        Some(waiting) => {
            let subject = waiting.subject();
            if logged
                .as_ref()
                .is_none_or(|(known, time)| *known != subject || time.elapsed() >= LOG_INTERVAL)
            {
                tracing::warn!(target: PUBLIC_LOG, "{waiting}");
                *logged = Some((subject, Instant::now()));
            }
        }
        None => logged.take().into_iter().for_each(
            |(subject, _)| tracing::info!(target: PUBLIC_LOG, "no longer waiting for {subject}"),
        ),
    }
}

impl Sighting {
    pub(crate) fn of(folder: &Path, job: &str) -> Self {
        let mut sighting = Sighting::default();
        for (path, lives) in files_of(folder, job) {
            if lives {
                let text = fs::read(&path).unwrap_or_default();
                // Bytes of a longer text may still follow.
                let waiting =
                    serde_json::Deserializer::from_slice(&text).into_iter().flatten().next();
                sighting.is_running = true;
                sighting.waiting = sighting.waiting.or(waiting.flatten());
            } else {
                let written = path.metadata().and_then(|file| file.modified()).ok();
                let seconds = written
                    .and_then(|time| time.duration_since(UNIX_EPOCH).ok())
                    .map(|time| time.as_secs());
                sighting.killed_at = sighting.killed_at.max(seconds);
            }
        }
        sighting
    }

    /// A `heartbeat` in the sink also tells of a run on another machine.
    pub(crate) fn runs(&self, heartbeat: Option<u64>) -> bool {
        const SLACK_SECONDS: u64 = 2;
        self.is_running
            || heartbeat.is_some_and(|time| {
                self.killed_at.is_none_or(|killed| time > killed + SLACK_SECONDS)
            })
    }
}
