//! Commits a table's changed contents as one snapshot.

use std::collections::{BTreeMap, HashSet};
use std::iter::repeat_n;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail};
use arrow_array::{Int64Array, RecordBatch, StringArray};
use iceberg::spec::{
    DataContentType, DataFile, MAIN_BRANCH, ManifestFile, ManifestListWriter,
    ManifestWriterBuilder, Operation, Schema, Snapshot, SnapshotSummaryCollector, Summary,
};
use iceberg::writer::file_writer::{FileWriter, ParquetWriterBuilder};
use millrace_model::TableId;
use uuid::Uuid;

use crate::contents::{Contents, Member, delete_fields};
use crate::expiry::Expiry;
use crate::rows::{self, OpenFile};

/// Waits before a commit is made anew, on what another writer has left.
pub(crate) async fn after_conflict(id: &TableId, attempts: &mut u32) -> Result<()> {
    *attempts += 1;
    if *attempts > 12 {
        bail!("other writers keep changing {id} while the job commits to it");
    }
    tracing::info!("another writer has changed {id}; committing again");
    let jitter = Uuid::new_v4().as_bytes()[0];
    tokio::time::sleep(Duration::from_millis(u64::from(jitter) << (*attempts / 2) >> 1)).await;
    Ok(())
}

impl Contents<'_> {
    /// `notes` go into the snapshot's summary. False if another writer has come first.
    pub(crate) async fn commit(mut self, notes: &[(&str, String)]) -> Result<bool> {
        self.write_deletes().await?;
        let (mut change, mut expiry) = (self.table.change(), Expiry::default());
        if self.schema != *self.table.metadata.current_schema() {
            change = change.add_current_schema((*self.schema).clone())?;
            self.schema = change.clone().build()?.metadata.current_schema().clone();
        }
        if !self.removed.is_empty() || self.files.iter().chain(&self.deletes).any(Member::is_new) {
            let snapshot = self.write_snapshot(notes).await?;
            expiry = Expiry::plan(&self.table.metadata, &snapshot)?;
            change = change.set_branch_snapshot(snapshot, MAIN_BRANCH)?;
            // Java's catalogs up to 1.8 take only one id in each update.
            change =
                expiry.ids().into_iter().fold(change, |change, id| change.remove_snapshots(&[id]));
        }
        let change = self.table.with_properties(change, &self.properties)?.build()?;
        let (lake, storage) = (self.lake, &self.table.storage);
        if !change.changes.is_empty() && !lake.catalog.commit(&self.table, change).await? {
            storage.discard(self.scrap).await;
            return Ok(false);
        }
        let never_listed = self
            .removed
            .iter()
            .filter(|file| file.is_new())
            .map(|file| file.entry.file_path().into());
        storage.discard(never_listed.collect()).await;
        expiry.remove_files(storage).await;
        Ok(true)
    }

    /// A data file has one file of deletes, with all its deleted rows.
    async fn write_deletes(&mut self) -> Result<()> {
        let untouched = self
            .files
            .iter()
            .filter(|file| !file.has_lost_rows)
            .map(|file| file.entry.file_path().to_owned());
        let untouched = HashSet::<_>::from_iter(untouched);
        let stale =
            Vec::from_iter(self.deletes.extract_if(.., |delete| {
                !delete.subjects.iter().all(|path| untouched.contains(path))
            }));
        // Another writer's file may be about several.
        let orphans = HashSet::<_>::from_iter(
            stale.iter().flat_map(|delete| delete.subjects.iter().map(String::as_str)),
        );
        let mut fresh = Vec::new();
        for file in self
            .files
            .iter()
            .filter(|file| file.has_lost_rows || orphans.contains(file.entry.file_path()))
        {
            fresh.push(Member::added(self.write_positions(file).await?, file.spec));
        }
        self.scrap.extend(fresh.iter().map(|member| member.entry.file_path().into()));
        self.deletes.extend(fresh);
        self.removed.extend(stale);
        Ok(())
    }

    async fn write_positions(&self, file: &Member) -> Result<DataFile> {
        let (metadata, path, arrow) =
            (&self.table.metadata, file.entry.file_path(), rows::arrow_schema(&delete_fields())?);
        // Readers pick the deletes of a data file by the bounds of its whole path.
        let properties = rows::settings(metadata.properties())?
            .0
            .into_builder()
            .set_statistics_truncate_length(None)
            .build();
        let builder = ParquetWriterBuilder::new(
            properties,
            Schema::builder().with_fields(delete_fields()).build()?.into(),
        );
        let (mut open, mut positions) = (
            OpenFile::start(&self.table.storage, metadata.location(), &builder).await?,
            file.deleted.iter(),
        );
        while let Some(part) = Some(Int64Array::from_iter_values(
            positions.by_ref().take(8192).map(|position| position as i64).collect::<Vec<_>>(),
        ))
        .filter(|chunk| !chunk.is_empty())
        {
            let paths = StringArray::from_iter_values(repeat_n(path, part.len()));
            open.parquet
                .write(&RecordBatch::try_new(arrow.clone(), vec![Arc::new(paths), Arc::new(part)])?)
                .await?;
        }
        let mut written = open
            .finish(DataContentType::PositionDeletes, file.spec, file.data().partition().clone())
            .await?;
        Ok(written.referenced_data_file(Some(path.into())).build()?)
    }

    /// Its manifests are new, one for each kind of file and partition spec, so they never pile up.
    async fn write_snapshot(&mut self, notes: &[(&str, String)]) -> Result<Snapshot> {
        let (metadata, id) = (&self.table.metadata, (Uuid::new_v4().as_u64_pair().1 >> 2) as i64);
        let (sequence, parent, mut groups) = (
            metadata.next_sequence_number(),
            metadata.current_snapshot_id(),
            BTreeMap::<_, Vec<_>>::new(),
        );
        let alive = self.files.iter().chain(&self.deletes).map(|member| (member, true));
        for (member, is_alive) in alive.chain(
            self.removed.iter().filter(|member| !member.is_new()).map(|member| (member, false)),
        ) {
            groups
                .entry((member.entry.content_type() == DataContentType::Data, member.spec))
                .or_default()
                .push((member, is_alive));
        }
        let (mut manifests, mut summary) = (Vec::new(), SnapshotSummaryCollector::default());
        for ((is_data, spec), members) in groups {
            let spec = metadata
                .partition_spec_by_id(spec)
                .context("a file has an unknown partition spec")?;
            let (draft, output) = self.table.storage.draft(format!(
                "{}/metadata/{}-m0.avro",
                metadata.location(),
                Uuid::new_v4()
            ))?;
            let builder =
                ManifestWriterBuilder::new(output, Some(id), self.schema.clone(), (**spec).clone());
            let mut writer =
                if is_data { builder.build_v2_data() } else { builder.build_v2_deletes() };
            for (member, is_alive) in members {
                let (file, entry) = (member.data().clone(), &member.entry);
                match (entry.snapshot_id.zip(entry.sequence_number), is_alive) {
                    (Some((snapshot, sequence)), true) => writer.add_existing_file(
                        file,
                        snapshot,
                        sequence,
                        entry.file_sequence_number,
                    )?,
                    (Some((_, sequence)), false) => {
                        summary.remove_file(&file, self.schema.clone(), spec.clone());
                        writer.add_delete_file(file, sequence, entry.file_sequence_number)?;
                    }
                    (None, _) => {
                        summary.add_file(&file, self.schema.clone(), spec.clone());
                        writer.add_file(file, sequence)?;
                    }
                }
            }
            let written = writer.write_manifest_file().await?;
            manifests.push(ManifestFile { manifest_path: draft.publish().await?, ..written });
        }
        let (draft, output) = self.table.storage.draft(format!(
            "{}/metadata/snap-{id}-1-{}.avro",
            metadata.location(),
            Uuid::new_v4()
        ))?;
        let mut list = ManifestListWriter::v2(output.writer().await?, id, parent, sequence);
        list.add_manifests(manifests.iter().cloned())?;
        list.close().await?;
        let list = draft.publish().await?;
        let time = (SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis() as i64)
            .max(metadata.last_updated_ms());
        self.scrap.extend(
            manifests.into_iter().map(|manifest| manifest.manifest_path).chain([list.clone()]),
        );
        let snapshot = Snapshot::builder()
            .with_snapshot_id(id)
            .with_parent_snapshot_id(parent)
            .with_sequence_number(sequence);
        let snapshot = snapshot
            .with_timestamp_ms(time)
            .with_manifest_list(list)
            .with_schema_id(self.schema.schema_id());
        Ok(snapshot.with_summary(self.summary(summary, notes)).build())
    }

    fn summary(&self, changes: SnapshotSummaryCollector, notes: &[(&str, String)]) -> Summary {
        let rows = |files: &[Member]| files.iter().map(|member| member.entry.record_count()).sum();
        let totals = [
            ("total-records", rows(&self.files)),
            (
                "total-files-size",
                self.files
                    .iter()
                    .chain(&self.deletes)
                    .map(|member| member.entry.file_size_in_bytes())
                    .sum(),
            ),
            ("total-data-files", self.files.len() as u64),
            ("total-delete-files", self.deletes.len() as u64),
            ("total-position-deletes", rows(&self.deletes)),
            ("total-equality-deletes", 0),
        ];
        let mut properties = changes.build();
        properties.extend(totals.map(|(key, total)| (key.into(), total.to_string())));
        properties.extend(notes.iter().map(|(key, value)| ((*key).into(), value.clone())));
        let removes = self.removed.iter().any(|member| !member.is_new())
            || self.deletes.iter().any(Member::is_new);
        let operation = match (self.files.iter().any(Member::is_new), removes) {
            (_, false) => Operation::Append,
            (true, true) => Operation::Overwrite,
            (false, true) => Operation::Delete,
        };
        Summary { operation, additional_properties: properties }
    }
}
