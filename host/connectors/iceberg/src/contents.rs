//! A table's current files, and the changes that a commit makes to them.

use std::collections::HashMap;

use anyhow::{Context, Result};
use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use iceberg::metadata_columns::{
    RESERVED_FIELD_ID_DELETE_FILE_PATH, RESERVED_FIELD_ID_DELETE_FILE_POS,
};
use iceberg::spec::{
    DataContentType, DataFile, DataFileFormat, FormatVersion, Manifest, ManifestEntry,
    ManifestFile, ManifestList, ManifestStatus, NestedField, NestedFieldRef, PrimitiveType,
    SchemaRef, Snapshot,
};
use millrace_model::Diagnostic;
use roaring::RoaringTreemap;

use crate::Lake;
use crate::catalog::Loaded;
use crate::keys::{self, Keys, Span};
use crate::rows::{self, DataWriter, Reader};
use crate::storage::Storage;

/// So many small files of about one size in one partition become one.
const FILES_TO_MERGE: usize = 8;

/// A data file or a file of deletes.
#[derive(Clone)]
pub(crate) struct Member {
    /// `Added` for one that the coming commit brings.
    pub(crate) entry: ManifestEntry,
    pub(crate) spec: i32,
    /// Of a data file: the positions of its deleted rows, and whether the coming commit adds to them.
    pub(crate) deleted: RoaringTreemap,
    pub(crate) has_lost_rows: bool,
    /// Of a file of deletes: the data files that it is about.
    pub(crate) subjects: Vec<String>,
}

impl Member {
    fn new(entry: ManifestEntry, spec: i32) -> Self {
        Member {
            entry,
            spec,
            deleted: RoaringTreemap::new(),
            has_lost_rows: false,
            subjects: Vec::new(),
        }
    }

    pub(crate) fn added(file: DataFile, spec: i32) -> Self {
        Member::new(
            ManifestEntry::builder().status(ManifestStatus::Added).data_file(file).build(),
            spec,
        )
    }

    pub(crate) fn data(&self) -> &DataFile {
        &self.entry.data_file
    }

    pub(crate) fn is_new(&self) -> bool {
        self.entry.status == ManifestStatus::Added
    }

    pub(crate) fn may_hold(&self, span: Option<&Span>, field: i32) -> bool {
        Span::may_meet(span, Span::of_file(self.data(), field).as_ref())
    }

    /// The positions of its rows that have one of `keys` in `fields`, deleted or not.
    pub(crate) async fn find(
        &self,
        storage: &Storage,
        fields: &[NestedFieldRef],
        keys: &Keys,
    ) -> Result<RoaringTreemap> {
        let mut found = RoaringTreemap::new();
        if !keys.hashes.is_empty() && self.may_hold(keys.span.as_ref(), fields[0].id) {
            let mut reader = Reader::open(storage, self.data(), fields).await?;
            while let (start, Some(rows)) = (reader.position, reader.next().await?) {
                let hashes = (start..).zip(keys::hashes(rows.columns()));
                found.extend(
                    hashes
                        .filter(|(_, hash)| keys.hashes.contains(hash))
                        .map(|(position, _)| position),
                );
            }
        }
        Ok(found)
    }
}

pub(crate) struct Contents<'a> {
    pub(crate) lake: &'a Lake,
    pub(crate) table: Loaded,
    /// The one that the coming commit leaves.
    pub(crate) schema: SchemaRef,
    pub(crate) files: Vec<Member>,
    pub(crate) deletes: Vec<Member>,
    pub(crate) removed: Vec<Member>,
    /// The table properties that the coming commit sets, or with `None` removes.
    pub(crate) properties: HashMap<String, Option<String>>,
    /// What has been written for the coming commit alone.
    pub(crate) scrap: Vec<String>,
}

pub(crate) fn delete_fields() -> [NestedFieldRef; 2] {
    [
        (RESERVED_FIELD_ID_DELETE_FILE_PATH, "file_path", PrimitiveType::String),
        (RESERVED_FIELD_ID_DELETE_FILE_POS, "pos", PrimitiveType::Long),
    ]
    .map(|(id, name, kind)| NestedField::required(id, name, kind.into()).into())
}

pub(crate) async fn manifests(storage: &Storage, snapshot: &Snapshot) -> Result<Vec<ManifestFile>> {
    let list = ManifestList::parse_with_version(
        &storage.read(snapshot.manifest_list()).await?,
        FormatVersion::V2,
    );
    Ok(list
        .with_context(|| format!("cannot read {}", snapshot.manifest_list()))?
        .consume_entries()
        .into_iter()
        .collect())
}

/// With what they inherit from their manifest.
pub(crate) async fn entries(storage: &Storage, file: &ManifestFile) -> Result<Vec<ManifestEntry>> {
    let manifest = Manifest::parse_avro(&storage.read(&file.manifest_path).await?);
    let entries = manifest
        .with_context(|| format!("cannot read {}", file.manifest_path))?
        .into_parts()
        .0
        .into_iter();
    let inherit = |entry: ManifestEntry| ManifestEntry {
        snapshot_id: entry.snapshot_id.or(Some(file.added_snapshot_id)),
        sequence_number: entry.sequence_number.or(Some(file.sequence_number)),
        file_sequence_number: entry.file_sequence_number.or(Some(file.sequence_number)),
        ..entry
    };
    Ok(entries.map(std::sync::Arc::unwrap_or_clone).map(inherit).collect())
}

impl<'a> Contents<'a> {
    pub(crate) async fn read(lake: &'a Lake, table: Loaded) -> Result<Self> {
        crate::layout::check_format(&table.id, &table.metadata)?;
        let (storage, mut files, mut deletes) = (&*table.storage, Vec::new(), Vec::new());
        let listed = match table.metadata.current_snapshot() {
            Some(snapshot) => manifests(storage, snapshot).await?,
            None => Vec::new(),
        };
        for manifest in &listed {
            for entry in
                entries(storage, manifest).await?.into_iter().filter(ManifestEntry::is_alive)
            {
                let list = match (entry.content_type(), entry.file_format()) {
                    (DataContentType::Data, DataFileFormat::Parquet) => &mut files,
                    (DataContentType::PositionDeletes, DataFileFormat::Parquet) => &mut deletes,
                    _ => {
                        return Err(Diagnostic::new(format!("{} has equality deletes, or files that are not Parquet", table.id))
                            .help("rewrite all its data files, as Spark's `rewrite_data_files` does, and remove dangling deletes")
                            .into());
                    }
                };
                list.push(Member::new(
                    ManifestEntry { status: ManifestStatus::Existing, ..entry },
                    manifest.partition_spec_id,
                ));
            }
        }
        let mut positions = HashMap::<String, RoaringTreemap>::new();
        for member in &mut deletes {
            let mut reader = Reader::open(storage, member.data(), &delete_fields()).await?;
            while let Some(rows) = reader.next().await? {
                let (paths, deleted) =
                    (rows.column(0).as_string::<i32>(), rows.column(1).as_primitive::<Int64Type>());
                for run in Vec::from_iter(paths.iter().flatten().zip(deleted.values()))
                    .chunk_by(|a, b| a.0 == b.0)
                {
                    positions
                        .entry(run[0].0.into())
                        .or_default()
                        .extend(run.iter().map(|(_, position)| **position as u64));
                    member.subjects.push(run[0].0.into());
                }
            }
            member.subjects.dedup();
        }
        files.iter_mut().for_each(|file| {
            file.deleted = positions.remove(file.entry.file_path()).unwrap_or_default()
        });
        let schema = table.metadata.current_schema().clone();
        Ok(Contents {
            lake,
            table,
            schema,
            files,
            deletes,
            removed: Vec::new(),
            properties: HashMap::new(),
            scrap: Vec::new(),
        })
    }

    /// Deletes the rows that have one of `keys` in `fields`.
    pub(crate) async fn delete(&mut self, fields: &[NestedFieldRef], keys: &Keys) -> Result<()> {
        for file in &mut self.files {
            let found = file.find(&self.table.storage, fields, keys).await?;
            file.has_lost_rows |= !found.is_subset(&file.deleted);
            file.deleted |= found;
        }
        Ok(())
    }

    /// Replaces the files that are `meant` by new ones with their living rows, which `convert` takes
    /// from the table's stored schema to the coming one.
    pub(crate) async fn rewrite(
        &mut self,
        meant: impl Fn(&Member) -> bool,
        convert: &(dyn Fn(RecordBatch) -> Result<RecordBatch> + Sync),
    ) -> Result<()> {
        let (storage, metadata) = (&self.table.storage, &self.table.metadata);
        let mut old = Vec::from_iter(self.files.extract_if(.., |file| meant(file)));
        // One partition after another, so that each gets as few files as can be.
        old.sort_by_cached_key(|file| format!("{:?}", file.data().partition()));
        let mut writer = DataWriter::new(storage, metadata, &self.schema)?;
        let mut partition = None;
        for file in old.iter().filter(|file| file.deleted.len() < file.data().record_count()) {
            let is_next =
                partition.replace(file.data().partition()) != Some(file.data().partition());
            if is_next && file.spec == metadata.default_partition_spec_id() {
                writer.end_files().await?;
            }
            let mut reader =
                Reader::open(storage, file.data(), metadata.current_schema().as_struct().fields())
                    .await?;
            while let Some(rows) = reader.next_alive(&file.deleted).await? {
                writer.write(convert(rows)?).await?;
            }
        }
        for file in writer.finish().await? {
            self.scrap.push(file.file_path().into());
            self.files.push(Member::added(file, metadata.default_partition_spec_id()));
        }
        self.removed.extend(old);
        Ok(())
    }

    /// Rewrites files that have lost a third of their rows, and merges small ones. Only those of about
    /// one size are merged, so a row is written again a few times in all, and not with each merge.
    pub(crate) async fn compact(&mut self) -> Result<()> {
        let large = rows::settings(self.table.metadata.properties())?.1 / 4;
        let tier = |file: &Member| {
            let bytes = file.data().file_size_in_bytes();
            (bytes < large).then(|| {
                (
                    file.spec,
                    file.data().partition().clone(),
                    (bytes >> 15).max(1).ilog(FILES_TO_MERGE as u64),
                )
            })
        };
        let mut counts = HashMap::<_, usize>::new();
        // A copy's own files wait for a later commit, so that the copy ends sooner.
        let tiers = self.files.iter().filter(|file| !file.is_new()).filter_map(tier);
        tiers.for_each(|tier| *counts.entry(tier).or_default() += 1);
        let is_due = |file: &Member| {
            3 * file.deleted.len() >= file.data().record_count()
                || !file.is_new()
                    && tier(file).is_some_and(|tier| counts.get(&tier) >= Some(&FILES_TO_MERGE))
        };
        match self.files.iter().any(is_due) {
            true => self.rewrite(is_due, &Ok).await,
            false => Ok(()),
        }
    }
}
