//! A folder on a local disk.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use millrace_model::{Diagnostic, StoredCheckpoint};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::task::block_in_place;

use super::journal::{self, Journal, SegmentStore};
use super::staging::{self, Staging, sync};
use super::{FORMAT_VERSION, JOBS, MARKER, Rename, Store, Transaction};

/// A reader that has just opened a folder must not find it half emptied.
const LISTING_GRACE: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
struct JobFile {
    format_version: u64,
    #[serde(flatten)]
    journal: Journal,
    /// Of the journal's own entries, since one wrong digit there would skip changes.
    crc32: String,
}

pub(super) struct Local(pub(super) PathBuf);

struct LocalTransaction {
    staging: Staging,
    store: Local,
    lease: Option<Lease>,
    /// Its staging folder holds the old folder of a table.
    has_exchanged: AtomicBool,
}

struct Lease {
    job_file: String,
    journal: Mutex<Journal>,
    /// Even a paused run keeps it.
    _lock: File,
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

fn read_journal(root: &Path, job_file: &str) -> Result<Journal> {
    let name = root.join(job_file).display().to_string();
    let damaged = || journal::damaged(&name);
    let json: serde_json::Value = match open(root, job_file)? {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Journal::default()),
        file => serde_json::from_str(&io::read_to_string(file?).with_context(damaged)?)
            .with_context(damaged)?,
    };
    let version = json["format_version"].as_u64();
    Diagnostic::check_format(&name, version, FORMAT_VERSION)?;
    let (journal, crc32) = if version.is_some() {
        let file: JobFile = serde_json::from_value(json).with_context(damaged)?;
        (file.journal, Some(file.crc32))
    } else {
        // Format 1 is the bare entries, with or without their checksum among them.
        let mut journal = Journal::default();
        journal.progress = serde_json::from_value(json).with_context(damaged)?;
        let crc32 = journal.progress.remove("crc32");
        (journal, crc32)
    };
    let is_intact = crc32.is_none_or(|stored| stored == checksum(&journal.progress));
    is_intact.then_some(journal).with_context(damaged)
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
impl SegmentStore for Local {
    async fn read_segment(&self, path: &str) -> Result<Option<Vec<u8>>> {
        match block_in_place(|| fs::read(self.0.join(path))) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            content => Ok(Some(content?)),
        }
    }

    async fn write_segment(&self, path: &str, content: Vec<u8>) -> Result<()> {
        let path = self.0.join(path);
        Ok(block_in_place(|| {
            path.parent().map(fs::create_dir_all).transpose()?;
            fs::write(&path, content)?;
            path.ancestors().take(3).try_for_each(sync)
        })?)
    }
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

    async fn sizes(&self, folder: &str) -> Result<Vec<(String, u64)>> {
        let mut files = Vec::new();
        block_in_place(|| walk(&self.0.join(folder), &mut files))?;
        files
            .iter()
            .map(|path| {
                Ok((path.strip_prefix(&self.0)?.to_string_lossy().into(), path.metadata()?.len()))
            })
            .collect()
    }

    async fn hold(&self, folder: &str) -> Result<Option<File>> {
        let guard = staging::guard(&self.0, folder)?;
        block_in_place(|| guard.iter().try_for_each(File::lock_shared))?;
        Ok(guard)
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
        let latest = || async { block_in_place(|| read_journal(&self.0, job_file)) };
        journal::checkpoint(self, job_file, &self.0.join(job_file).display().to_string(), latest)
            .await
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
        let staging = block_in_place(|| Staging::begin(&self.0))?;
        let lease = lease.map(|(job_file, lock)| -> Result<_> {
            let journal = read_journal(&self.0, &job_file)?;
            // A killed run may have left segments that no commit names.
            let named =
                Vec::from_iter(journal.paths(&job_file).iter().map(|path| self.0.join(path)));
            let segments = entries(&self.0.join(journal::folder(&job_file)))?;
            segments.iter().filter(|path| !named.contains(path)).try_for_each(fs::remove_file)?;
            Ok(Lease { job_file, journal: journal.into(), _lock: lock })
        });
        Ok(Box::new(LocalTransaction {
            staging,
            store: Local(self.0.clone()),
            lease: lease.transpose()?,
            has_exchanged: false.into(),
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

    /// The commit syncs all files together.
    async fn stage(&self, _: &str) -> Result<()> {
        Ok(())
    }

    async fn commit(&self, mut renames: Vec<Rename>, entries: &StoredCheckpoint) -> Result<()> {
        let Some(Lease { job_file, journal, .. }) = &self.lease else {
            return block_in_place(|| self.staging.commit(renames));
        };
        let mut journal = journal.lock().await;
        let obsolete = journal.apply(entries, &self.store, job_file).await?;
        let crc32 = checksum(&journal.progress);
        let file = JobFile { format_version: FORMAT_VERSION, journal: journal.clone(), crc32 };
        block_in_place(|| {
            let from = "progress.staged".to_owned();
            fs::write(self.staging.folder.join(&from), serde_json::to_vec_pretty(&file)?)?;
            renames.push(Rename { from, to: job_file.clone() });
            self.staging.commit(renames)?;
            Ok(obsolete.iter().try_for_each(|path| fs::remove_file(self.store.0.join(path)))?)
        })
    }

    /// Makes the table's folder anew in staging, with links to the files that stay, and exchanges the two.
    async fn replace(
        &self,
        folder: &str,
        renames: Vec<Rename>,
        replaced: Vec<String>,
    ) -> Result<()> {
        let (root, staged, old) = (&self.store.0, &self.staging.folder, self.store.0.join(folder));
        let (new, mut replaced) =
            (staged.join(folder), BTreeSet::from_iter(replaced.iter().map(|path| root.join(path))));
        block_in_place(|| {
            staging::sync_all(renames.iter().map(|rename| staged.join(&rename.from)))?;
            staging::publish(staged, staged, &renames)?;
            let (guard, mut files) = (staging::guard(root, folder)?, Vec::new());
            guard.iter().try_for_each(File::lock)?;
            walk(&old, &mut files)?;
            let mut folders = BTreeSet::new();
            for path in files.iter().filter(|path| !replaced.remove(*path)) {
                let link = new.join(path.strip_prefix(&old)?);
                link.parent().map(fs::create_dir_all).transpose()?;
                fs::hard_link(path, &link)?;
                folders.extend(
                    link.ancestors()
                        .skip(1)
                        .take_while(|folder| folder.starts_with(&new))
                        .map(Path::to_owned),
                );
            }
            anyhow::ensure!(replaced.is_empty(), "the job has removed some of its files meanwhile");
            staging::sync_all(folders)?;
            // By its handle, since a server's worker may change no mode by path.
            fs::File::open(&new)?.set_permissions(old.metadata()?.permissions())?;
            renameat_with(CWD, &new, CWD, &old, RenameFlags::EXCHANGE)?;
            self.has_exchanged.store(true, Relaxed);
            Ok(old.parent().into_iter().try_for_each(sync)?)
        })
    }

    async fn close(&self) -> Result<()> {
        if self.has_exchanged.load(Relaxed) {
            tokio::time::sleep(LISTING_GRACE).await;
        }
        block_in_place(|| self.staging.remove())
    }
}
