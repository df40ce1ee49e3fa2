//! A job's checkpoint, kept so that a commit writes little more than what it changes.
//!
//! The job's file holds the entries of the latest commits, and names segments that hold the older
//! ones. A segment never changes. A new one takes in those that are not much larger than itself, so
//! there are few, and an entry is written again only a few times in all.

use anyhow::{Context, Result};
use async_trait::async_trait;
use millrace_model::{Diagnostic, StoredCheckpoint};
use serde::{Deserialize, Serialize};

/// What the job's file may hold.
const RECENT_BYTES: usize = 16 << 10;
/// A reader starts over if a commit has removed a segment under it.
const READ_ATTEMPTS: usize = 10;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Journal {
    /// An empty value hides its namesake in the segments.
    pub(super) progress: StoredCheckpoint,
    /// The oldest first. Format 1 has none.
    #[serde(default)]
    segments: Vec<Segment>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Segment {
    name: String,
    bytes: usize,
    crc32: u32,
}

/// Where segments are kept. Their paths are below the sink's.
#[async_trait]
pub(super) trait SegmentStore: Sync {
    async fn read_segment(&self, path: &str) -> Result<Option<Vec<u8>>>;

    /// It is durable afterwards.
    async fn write_segment(&self, path: &str, content: Vec<u8>) -> Result<()>;
}

/// The folder with the segments of the job that has this file.
pub(super) fn folder(job_file: &str) -> String {
    format!("{}.old", job_file.trim_end_matches(".json"))
}

pub(super) fn damaged(file: &str) -> Diagnostic {
    Diagnostic::new(format!("{file} is damaged"))
        .help("remove it and the job's tables to start over")
}

/// All of a job's checkpoint. `latest` gives its journal, and `shown` is its file's name for an error.
pub(super) async fn checkpoint<F: Future<Output = Result<Journal>>>(
    store: &impl SegmentStore,
    job_file: &str,
    shown: &str,
    latest: impl Fn() -> F,
) -> Result<StoredCheckpoint> {
    for _ in 0..READ_ATTEMPTS {
        if let Some(entries) = latest().await?.read(store, job_file).await? {
            return Ok(entries);
        }
    }
    Err(damaged(shown).into())
}

impl Segment {
    /// Its name is from a file that others can write, and must not lead out of the folder.
    fn path(&self, job_file: &str) -> String {
        format!("{}/{}", folder(job_file), self.name.replace(['/', '.'], "_"))
    }

    async fn read(
        &self,
        store: &impl SegmentStore,
        job_file: &str,
    ) -> Result<Option<StoredCheckpoint>> {
        let Some(content) = store.read_segment(&self.path(job_file)).await? else {
            return Ok(None);
        };
        let is_intact = crc32fast::hash(&content) == self.crc32;
        let entries = serde_json::from_slice(&content).ok().filter(|_| is_intact);
        entries.with_context(|| damaged(job_file)).map(Some)
    }
}

impl Journal {
    pub(super) fn paths(&self, job_file: &str) -> Vec<String> {
        self.segments.iter().map(|segment| segment.path(job_file)).collect()
    }

    /// All of the checkpoint; `None` if a segment is gone.
    async fn read(
        self,
        store: &impl SegmentStore,
        job_file: &str,
    ) -> Result<Option<StoredCheckpoint>> {
        let mut entries = StoredCheckpoint::new();
        for segment in &self.segments {
            let Some(older) = segment.read(store, job_file).await? else { return Ok(None) };
            entries.extend(older);
        }
        millrace_model::apply_entries(&mut entries, &self.progress);
        Ok(Some(entries))
    }

    /// Takes a commit's entries. Gives the paths of the segments to remove once the journal is stored.
    pub(super) async fn apply(
        &mut self,
        entries: &StoredCheckpoint,
        store: &impl SegmentStore,
        job_file: &str,
    ) -> Result<Vec<String>> {
        self.progress.extend(entries.clone());
        let mut bytes: usize =
            self.progress.iter().map(|(name, value)| name.len() + value.len()).sum();
        let (overflows, mut obsolete) = (bytes > RECENT_BYTES, Vec::new());
        while overflows
            && let Some(segment) = self.segments.pop_if(|older| older.bytes <= 2 * bytes)
        {
            let mut merged =
                segment.read(store, job_file).await?.with_context(|| damaged(job_file))?;
            merged.append(&mut self.progress);
            (self.progress, bytes) = (merged, bytes + segment.bytes);
            obsolete.push(segment.path(job_file));
        }
        if self.segments.is_empty() {
            self.progress.retain(|_, value| !value.is_empty());
        }
        if overflows {
            let content = serde_json::to_vec(&std::mem::take(&mut self.progress))?;
            let (name, crc32) = (super::new_run()?, crc32fast::hash(&content));
            let segment = Segment { name, bytes: content.len(), crc32 };
            store.write_segment(&segment.path(job_file), content).await?;
            self.segments.push(segment);
        }
        Ok(obsolete)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::sync::Mutex;

    use super::*;

    /// With how many bytes it has been given.
    #[derive(Default)]
    struct Memory(Mutex<(HashMap<String, Vec<u8>>, usize)>);

    #[async_trait]
    impl SegmentStore for Memory {
        async fn read_segment(&self, path: &str) -> Result<Option<Vec<u8>>> {
            Ok(self.0.lock().unwrap().0.get(path).cloned())
        }

        async fn write_segment(&self, path: &str, content: Vec<u8>) -> Result<()> {
            let (files, written) = &mut *self.0.lock().unwrap();
            *written += content.len();
            assert!(files.insert(path.into(), content).is_none());
            Ok(())
        }
    }

    #[tokio::test]
    async fn it_holds_what_a_plain_map_would_and_writes_each_entry_a_few_times() {
        let (store, mut journal, mut expected) =
            (Memory::default(), Journal::default(), StoredCheckpoint::new());
        for step in 0..1500 {
            let entries = StoredCheckpoint::from([
                (format!("table {}", step * 7 % 1000), format!("{step:1000}")),
                (format!("table {}", step * 13 % 3001), String::new()),
                ("job".into(), step.to_string()),
            ]);
            millrace_model::apply_entries(&mut expected, &entries);
            for path in journal.apply(&entries, &store, "job.json").await.unwrap() {
                store.0.lock().unwrap().0.remove(&path).unwrap();
            }
            if step % 100 == 99 {
                assert!(
                    journal.clone().read(&store, "job.json").await.unwrap().unwrap() == expected
                );
            }
        }
        let (files, written) = &*store.0.lock().unwrap();
        assert!(files.len() <= 6 && *written < 8 * 1500 * 1000, "{} {written}", files.len());
    }
}
