//! Forgets old snapshots, and removes the files that only they have.

use std::collections::{HashMap, HashSet};
use std::iter::successors;

use anyhow::Result;
use iceberg::spec::{
    MAIN_BRANCH, ManifestStatus, Snapshot, SnapshotReference, SnapshotRetention, TableMetadata,
};

use crate::contents::{entries, manifests};
use crate::rows::number;
use crate::storage::Storage;

const MAX_AGE: &str = "history.expire.max-snapshot-age-ms";
const USUAL_AGE_MILLIS: u64 = 5 * 86_400_000;
/// For a table that says neither how long nor how many.
const USUAL_MOST_SNAPSHOTS: u64 = 120;
pub(crate) const MOST_SNAPSHOTS: &str = "millrace.max-snapshots";

/// The oldest snapshot that stays, and then its ancestors, which go.
#[derive(Default)]
pub(crate) struct Expiry(Vec<Snapshot>);

impl Expiry {
    pub(crate) fn plan(metadata: &TableMetadata, new: &Snapshot) -> Result<Self> {
        let properties = metadata.properties();
        // The crate has no other way to a table's references.
        let references: Option<HashMap<String, SnapshotReference>> =
            serde_json::from_value(serde_json::to_value(metadata)?["refs"].take())?;
        let mut references = references.unwrap_or_default();
        // The branch's own settings come before the table's.
        let (least, age) = match references.remove(MAIN_BRANCH).map(|main| main.retention) {
            Some(SnapshotRetention::Branch {
                min_snapshots_to_keep, max_snapshot_age_ms, ..
            }) => (
                min_snapshots_to_keep.map(|least| least.max(0) as u64),
                max_snapshot_age_ms.map(|age| age.max(0) as u64),
            ),
            _ => (None, None),
        };
        let has_age = age.is_some() || properties.contains_key(MAX_AGE);
        let age = age.unwrap_or(number(properties, MAX_AGE, USUAL_AGE_MILLIS)?);
        let oldest = new.timestamp_ms().saturating_sub_unsigned(age);
        let least = least
            .unwrap_or(number(properties, "history.expire.min-snapshots-to-keep", 1)?)
            .max(1) as usize;
        let most = number(
            properties,
            MOST_SNAPSHOTS,
            if has_age { u64::MAX } else { USUAL_MOST_SNAPSHOTS },
        )? as usize;
        let line = Vec::from_iter(successors(Some(new), |snapshot| {
            metadata.snapshot_by_id(snapshot.parent_snapshot_id()?).map(AsRef::as_ref)
        }));
        let kept = line
            .iter()
            .take(most)
            .take_while(|snapshot| snapshot.timestamp_ms() >= oldest)
            .count()
            .max(least);
        if kept >= line.len() || properties.get("gc.enabled").is_some_and(|value| value == "false")
        {
            return Ok(Expiry::default());
        }
        // With a tag, a branch or a rollback, a file that this line has dropped may live on elsewhere.
        if !references.is_empty() || metadata.snapshots().len() >= line.len() {
            tracing::debug!(
                "the snapshots at {} do not form one line, so none is expired",
                metadata.location()
            );
            return Ok(Expiry::default());
        }
        Ok(Expiry(line[kept - 1..].iter().copied().cloned().collect()))
    }

    pub(crate) fn ids(&self) -> Vec<i64> {
        self.0.iter().skip(1).map(Snapshot::snapshot_id).collect()
    }

    pub(crate) async fn remove_files(&self, storage: &Storage) {
        match self.files(storage).await {
            Ok(files) => storage.discard(files).await,
            Err(error) => tracing::warn!("cannot remove the files of expired snapshots: {error:#}"),
        }
    }

    async fn files(&self, storage: &Storage) -> Result<Vec<String>> {
        let mut files = Vec::new();
        for pair in self.0.windows(2) {
            let ([child, parent], newer) =
                ([&pair[0], &pair[1]], manifests(storage, &pair[0]).await?);
            let mut dropped = HashSet::new();
            for manifest in newer.iter().filter(|manifest| {
                manifest.added_snapshot_id == child.snapshot_id() && manifest.has_deleted_files()
            }) {
                let entries = entries(storage, manifest).await?.into_iter();
                dropped.extend(
                    entries
                        .filter(|entry| entry.status == ManifestStatus::Deleted)
                        .map(|entry| entry.file_path().to_owned()),
                );
            }
            let older = manifests(storage, parent)
                .await?
                .into_iter()
                .map(|manifest| manifest.manifest_path);
            files.extend(
                older.filter(|path| newer.iter().all(|manifest| manifest.manifest_path != *path)),
            );
            files.extend(dropped.into_iter().chain([parent.manifest_list().into()]));
        }
        Ok(files)
    }
}

/// Every file that a table's metadata leads to.
pub(crate) async fn all_files(
    storage: &Storage,
    metadata: &TableMetadata,
) -> Result<HashSet<String>> {
    let mut files =
        HashSet::from_iter(metadata.metadata_log().iter().map(|log| log.metadata_file.clone()));
    for snapshot in metadata.snapshots() {
        for manifest in manifests(storage, snapshot).await? {
            if files.insert(manifest.manifest_path.clone()) {
                files.extend(
                    entries(storage, &manifest)
                        .await?
                        .iter()
                        .map(|entry| entry.file_path().to_owned()),
                );
            }
        }
        files.insert(snapshot.manifest_list().into());
    }
    Ok(files)
}
