//! Publishes a job's files all or not at all.
//!
//! A job writes into a folder of its own below `PATH/.millrace-staging/`, and holds a lock on it.
//! Writing the manifest there is the commit; the renames that it lists follow. The next job
//! finishes the renames of a dead job that has a manifest, and removes the files of one that has not.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::local::entries;
use super::{FORMAT_VERSION, MANIFEST, Rename, STAGING, new_run, parse_manifest};
use crate::CONCURRENCY;

#[derive(Serialize, Deserialize)]
struct Manifest {
    format_version: u64,
    renames: Vec<Rename>,
}

pub(crate) struct Staging {
    pub(crate) root: PathBuf,
    pub(crate) folder: PathBuf,
    /// Sorts by time, and differs between jobs.
    pub(crate) run: String,
    _lock: File,
}

impl Staging {
    pub(crate) fn begin(root: &Path) -> Result<Self> {
        // Jobs start one at a time, so that none sees another's folder before it is locked.
        let turn = File::open(root)?;
        turn.lock()?;
        for folder in entries(&root.join(STAGING))? {
            recover(root, &folder)?;
        }
        let run = new_run()?;
        let folder = root.join(STAGING).join(&run);
        fs::create_dir_all(&folder)?;
        let lock = File::open(&folder)?;
        lock.lock()?;
        Ok(Staging { root: root.into(), folder, run, _lock: lock })
    }

    pub(crate) fn commit(&self, renames: Vec<Rename>) -> Result<()> {
        sync_all(renames.iter().map(|rename| self.folder.join(&rename.from)))?;
        let manifest = Manifest { format_version: FORMAT_VERSION, renames };
        let draft = self.folder.join("manifest.draft");
        let mut file = File::create(&draft)?;
        file.write_all(&serde_json::to_vec_pretty(&manifest)?)?;
        file.sync_all()?;
        fs::rename(draft, self.folder.join(MANIFEST))?;
        self.folder.ancestors().take(3).try_for_each(sync)?;
        publish(&self.root, &self.folder, &manifest.renames)?;
        Ok(fs::remove_file(self.folder.join(MANIFEST))?)
    }

    /// Keeps the files of a commit whose renames failed, for the next job to publish.
    pub(crate) fn remove(&self) -> Result<()> {
        if self.folder.join(MANIFEST).exists() {
            return Ok(());
        }
        let turn = File::open(&self.root)?;
        turn.lock()?;
        fs::remove_dir_all(&self.folder)?;
        // Fails while another job has a folder in it.
        let _ = fs::remove_dir(self.root.join(STAGING));
        Ok(())
    }
}

/// Files that are committed and not in place yet: where each is, by where it belongs.
pub(crate) fn unpublished(root: &Path) -> Result<HashMap<String, PathBuf>> {
    let mut files = HashMap::new();
    for staged in
        entries(&root.join(STAGING)).with_context(|| format!("cannot read {}", root.display()))?
    {
        let renames = read_manifest(&staged)?.into_iter().flat_map(|manifest| manifest.renames);
        files.extend(
            renames
                .map(|rename| (rename.to, staged.join(rename.from)))
                .filter(|(_, from)| from.exists()),
        );
    }
    Ok(files)
}

fn recover(root: &Path, folder: &Path) -> Result<()> {
    let lock = File::open(folder)?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => return Ok(()),
        locked => locked?,
    }
    if let Some(manifest) = read_manifest(folder)? {
        tracing::info!(
            "publishing the files that an interrupted job committed in {}",
            root.display()
        );
        publish(root, folder, &manifest.renames)?;
    }
    Ok(fs::remove_dir_all(folder)?)
}

fn read_manifest(folder: &Path) -> Result<Option<Manifest>> {
    let path = folder.join(MANIFEST);
    let bytes = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        bytes => bytes.with_context(|| format!("cannot read {}", path.display()))?,
    };
    parse_manifest(&bytes, &path.display().to_string(), |manifest: &Manifest| &manifest.renames)
        .map(Some)
}

/// The file whose lock is shared by all who use the files of the table that has this path, and that a
/// compaction takes for itself. It is the database's folder, since the table's own is exchanged.
pub(super) fn guard(root: &Path, path: &str) -> io::Result<Option<File>> {
    match File::open(root.join(path.split('/').next().unwrap_or_default())) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        opened => opened.map(Some),
    }
}

pub(super) fn publish(root: &Path, folder: &Path, renames: &[Rename]) -> Result<()> {
    let mut changed = BTreeSet::new();
    for Rename { from, to } in renames {
        // A file that arrives during a compaction's exchange would leave with the old folder.
        let hold = guard(root, to)?;
        hold.iter().try_for_each(File::lock_shared)?;
        let (from, to) = (folder.join(from), root.join(to));
        if from.exists() {
            to.parent().map(fs::create_dir_all).transpose()?;
            fs::rename(&from, &to).with_context(|| format!("cannot publish {}", to.display()))?;
        }
        changed.extend(
            to.ancestors()
                .skip(1)
                .filter(|folder| folder.starts_with(root) && folder.exists())
                .map(Path::to_owned),
        );
    }
    Ok(sync_all(changed)?)
}

/// A file system commits the syncs that wait at the same time as one.
pub(super) fn sync_all(paths: impl IntoIterator<Item = PathBuf>) -> io::Result<()> {
    let paths = Vec::from_iter(paths);
    let share = paths.len().div_ceil(CONCURRENCY).max(8);
    std::thread::scope(|scope| {
        let syncing = |paths: &[PathBuf]| paths.iter().try_for_each(|path| sync(path));
        let threads =
            Vec::from_iter(paths.chunks(share).map(|paths| scope.spawn(move || syncing(paths))));
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
    })
}

pub(super) fn sync(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}
