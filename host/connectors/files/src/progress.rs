//! A job's progress, in a file that is published together with the data.

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result};
use millrace_model::{Diagnostic, Entries};

use crate::folders::escape;
use crate::staging::{self, Rename, Staging};

const FOLDER: &str = ".millrace-jobs";

/// The right to commit for a job: a lock on a file, which even a paused run keeps.
pub(crate) struct Claim {
    job: String,
    _lock: File,
}

fn file_name(job: &str) -> String {
    format!("{FOLDER}/{}.json", escape(job))
}

pub(crate) fn read(root: &Path, job: &str) -> Result<Entries> {
    let path = root.join(file_name(job));
    let staged = staging::unpublished(root)?
        .remove(&file_name(job))
        .and_then(|staged| fs::read(staged).ok());
    match staged.map_or_else(|| fs::read(&path), Ok) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Entries::new()),
        bytes => serde_json::from_slice(&bytes?).with_context(|| {
            Diagnostic::new(format!("{} is damaged", path.display()))
                .help("remove it and the job's tables to start over")
        }),
    }
}

impl Claim {
    pub(crate) fn take(root: &Path, job: &str) -> Result<Claim> {
        fs::create_dir_all(root.join(FOLDER))?;
        let lock = File::create(root.join(file_name(job)).with_extension("lock"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => Err(Diagnostic::already_running(job).into()),
            locked => Ok(locked.map(|()| Claim { job: job.into(), _lock: lock })?),
        }
    }

    pub(crate) fn stage(&self, staging: &Staging, changed: &Entries) -> Result<Rename> {
        let mut entries = read(&staging.root, &self.job)?;
        entries.extend(changed.clone());
        entries.retain(|_, value| !value.is_empty());
        let from = "progress.staged".to_owned();
        let mut file = File::create(staging.folder.join(&from))?;
        file.write_all(&serde_json::to_vec_pretty(&entries)?)?;
        file.sync_all()?;
        Ok(Rename { from, to: file_name(&self.job) })
    }
}
