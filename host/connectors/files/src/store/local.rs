//! A folder on a local disk.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use async_trait::async_trait;
use millrace_model::{Diagnostic, StoredCheckpoint};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use tokio::task::block_in_place;

use super::staging::{self, Staging, sync};
use super::{JOBS, MARKER, Rename, Store, Transaction};

/// An entry of a job's file, since one wrong digit there would skip changes. A file may lack it.
const CHECKSUM: &str = "crc32";

pub(super) struct Local(pub(super) PathBuf);

struct LocalTransaction {
    staging: Staging,
    /// The job's file, with a lock that even a paused run keeps.
    lease: Option<(String, File)>,
}

/// What a folder holds; nothing if it does not exist.
pub(super) fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}

/// A link counts as a file.
fn is_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir())
}

fn walk(folder: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
    for path in entries(folder)? {
        if is_folder(&path) { walk(&path, files)? } else { files.push(path) }
    }
    Ok(())
}

fn remove_empty_folders(folder: &Path) -> io::Result<()> {
    for path in entries(folder)?.into_iter().filter(|path| is_folder(path)) {
        remove_empty_folders(&path)?;
        // Fails if something is left in it.
        let _ = fs::remove_dir(path);
    }
    Ok(())
}

/// A committed file may be moving into place just now.
fn open(root: &Path, path: &str) -> Result<io::Result<File>> {
    let staged =
        staging::unpublished(root)?.remove(path).and_then(|staged| File::open(staged).ok());
    Ok(staged.map_or_else(|| File::open(root.join(path)), Ok))
}

fn read_checkpoint(root: &Path, job_file: &str) -> Result<StoredCheckpoint> {
    let damaged = || {
        Diagnostic::new(format!("{} is damaged", root.join(job_file).display()))
            .help("remove it and the job's tables to start over")
    };
    let mut entries: StoredCheckpoint = match open(root, job_file)? {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(StoredCheckpoint::new()),
        file => serde_json::from_str(&io::read_to_string(file?).with_context(damaged)?)
            .with_context(damaged)?,
    };
    let is_intact = entries.remove(CHECKSUM).is_none_or(|stored| stored == checksum(&entries));
    is_intact.then_some(entries).with_context(damaged)
}

fn checksum(entries: &StoredCheckpoint) -> String {
    let mut hasher = crc32fast::Hasher::new();
    entries
        .iter()
        .flat_map(|(name, value)| [name, value])
        .for_each(|text| hasher.update(text.as_bytes()));
    hasher.finalize().to_string()
}

#[async_trait]
impl Store for Local {
    fn root(&self) -> String {
        self.0.display().to_string()
    }

    async fn check(&self) -> Result<()> {
        staging::unpublished(&self.0).map(drop)
    }

    async fn folders(&self, parent: &str) -> Result<Vec<String>> {
        let folders = entries(&self.0.join(parent))?.into_iter().filter(|path| path.is_dir());
        Ok(folders.filter_map(|path| Some(path.file_name()?.to_string_lossy().into())).collect())
    }

    async fn exists(&self, folder: &str) -> Result<bool> {
        Ok(self.0.join(folder).is_dir())
    }

    async fn create(&self, folder: &str) -> Result<()> {
        let folder = self.0.join(folder);
        fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>> {
        block_in_place(|| {
            let (mut files, prefix) = (Vec::new(), format!("{folder}/"));
            let mut paths: BTreeSet<_> = staging::unpublished(&self.0)?
                .into_keys()
                .filter(|path| path.starts_with(&prefix))
                .collect();
            walk(&self.0.join(folder), &mut files)
                .with_context(|| format!("cannot read {}", self.0.join(folder).display()))?;
            paths.extend(files.iter().filter_map(|path| {
                Some(path.strip_prefix(&self.0).ok()?.to_string_lossy().into())
            }));
            Ok(paths.into_iter().collect())
        })
    }

    async fn fetch(&self, path: &str) -> Result<File> {
        open(&self.0, path)?.with_context(|| format!("cannot open {path}"))
    }

    async fn remove(&self, folder: &str, files: Vec<String>, with_folder: bool) -> Result<()> {
        let folder = self.0.join(folder);
        let removed = block_in_place(|| -> io::Result<()> {
            // The marker goes last: it says that a folder is the old one of an exchange.
            let (marker, data): (Vec<_>, Vec<_>) =
                files.iter().partition(|path| path.ends_with(MARKER));
            data.iter().try_for_each(|path| fs::remove_file(self.0.join(path)))?;
            remove_empty_folders(&folder)?;
            marker.iter().try_for_each(|path| fs::remove_file(self.0.join(path)))?;
            if with_folder && is_folder(&folder) {
                fs::remove_dir(&folder)?;
            }
            folder.ancestors().take(2).filter(|folder| folder.exists()).try_for_each(sync)
        });
        removed.with_context(|| format!("cannot remove the files in {}", folder.display()))
    }

    async fn rename(&self, renames: Vec<Rename>) -> Result<()> {
        if let Some(late) = renames.iter().find(|rename| !self.0.join(&rename.from).exists()) {
            anyhow::bail!("a task is still moving {} into place", late.from);
        }
        block_in_place(|| staging::publish(&self.0, &self.0, &renames))
    }

    fn can_exchange(&self) -> bool {
        true
    }

    async fn exchange(&self, shadow: &str, folder: &str) -> Result<()> {
        let (shadow, folder) = (self.0.join(shadow), self.0.join(folder));
        let exchange = || -> io::Result<()> {
            if !shadow.exists() || shadow.join(MARKER).exists() {
                return Ok(());
            }
            fs::create_dir_all(&folder)?;
            File::create(folder.join(MARKER))?;
            sync(&folder)?;
            Ok(renameat_with(CWD, &shadow, CWD, &folder, RenameFlags::EXCHANGE)?)
        };
        exchange().with_context(|| format!("cannot swap the new files into {}", folder.display()))
    }

    async fn checkpoint(&self, job_file: &str) -> Result<StoredCheckpoint> {
        block_in_place(|| read_checkpoint(&self.0, job_file))
    }

    async fn begin(&self, job: Option<(&str, String)>) -> Result<Box<dyn Transaction>> {
        fs::create_dir_all(&self.0)?;
        let lease = job.map(|(job, file)| -> Result<_> {
            fs::create_dir_all(self.0.join(JOBS))?;
            let lock = File::create(self.0.join(&file).with_extension("lock"))?;
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) => Err(Diagnostic::already_running(job).into()),
                locked => Ok(locked.map(|()| (file, lock))?),
            }
        });
        let lease = lease.transpose()?;
        Ok(Box::new(LocalTransaction {
            staging: block_in_place(|| Staging::begin(&self.0))?,
            lease,
        }))
    }
}

#[async_trait]
impl Transaction for LocalTransaction {
    fn run(&self) -> &str {
        &self.staging.run
    }

    fn scratch(&self) -> &Path {
        &self.staging.folder
    }

    async fn stage(&self, name: &str) -> Result<()> {
        Ok(block_in_place(|| sync(&self.staging.folder.join(name)))?)
    }

    async fn commit(&self, mut renames: Vec<Rename>, entries: &StoredCheckpoint) -> Result<()> {
        block_in_place(|| {
            if let Some((job_file, _)) = &self.lease {
                let (mut stored, from) =
                    (read_checkpoint(&self.staging.root, job_file)?, "progress.staged".to_owned());
                millrace_model::apply_entries(&mut stored, entries);
                stored.insert(CHECKSUM.into(), checksum(&stored));
                let mut file = File::create(self.staging.folder.join(&from))?;
                file.write_all(&serde_json::to_vec_pretty(&stored)?)?;
                file.sync_all()?;
                renames.push(Rename { from, to: job_file.clone() });
            }
            self.staging.commit(renames)
        })
    }

    async fn close(&self) -> Result<()> {
        block_in_place(|| self.staging.remove())
    }
}
