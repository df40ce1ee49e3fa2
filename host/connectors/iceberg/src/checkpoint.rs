//! A job's checkpoint: a table in the namespace `millrace`.
//!
//! Each commit writes all of a table's properties again, so only the entries of the latest commits are
//! properties. The older ones are rows, which a property of the same name hides. Format 1 has no rows.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch, StringArray};
use iceberg::spec::{NestedField, NestedFieldRef, PrimitiveType, Schema, UnboundPartitionSpec};
use millrace_model::{Diagnostic, StoredCheckpoint, TableId};
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_64;

use crate::catalog::Loaded;
use crate::contents::{Contents, Member};
use crate::keys::Keys;
use crate::layout::{self, CHECKPOINT_FORMAT_VERSION, FORMAT_PROPERTY, JOB_PROPERTY};
use crate::rows::{DataWriter, Reader};
use crate::snapshot::after_conflict;
use crate::{Lake, expiry};

/// What the properties may hold.
const RECENT_BYTES: usize = 16 << 10;
const ENTRY: &str = "millrace.entry.";
const RUN: &str = "millrace.run";

fn table(job: &str) -> TableId {
    TableId::new("millrace", format!("job_{:016x}", xxh3_64(job.as_bytes())))
}

/// The columns `name` and `value`, numbered on from `last_id`.
fn schema(last_id: i32) -> Result<Schema> {
    let field = |(id, name)| -> NestedFieldRef {
        NestedField::optional(id, name, PrimitiveType::String.into()).into()
    };
    Ok(Schema::builder().with_fields((last_id + 1..).zip(["name", "value"]).map(field)).build()?)
}

fn recent_entries(table: &Loaded) -> StoredCheckpoint {
    let properties = table.metadata.properties().iter();
    properties
        .filter_map(|(key, value)| Some((key.strip_prefix(ENTRY)?.into(), value.clone())))
        .collect()
}

pub(crate) async fn read(lake: &Lake, job: &str) -> Result<StoredCheckpoint> {
    let mut entries = StoredCheckpoint::new();
    let Some(table) = lake.catalog.load(&table(job)).await? else { return Ok(entries) };
    let Contents { table, schema, files, .. } = Contents::read(lake, table).await?;
    for file in files {
        let mut reader =
            Reader::open(&table.storage, file.data(), schema.as_struct().fields()).await?;
        while let Some(rows) = reader.next_alive(&file.deleted).await? {
            let [names, values] =
                [0, 1].map(|column| rows.column(column).as_string::<i32>().iter().flatten());
            entries.extend(names.map(String::from).zip(values.map(String::from)));
        }
    }
    entries.extend(recent_entries(&table));
    Ok(entries)
}

/// Commits `entries` as rows, in place of the properties. False if another writer has come first.
async fn store_as_rows(lake: &Lake, table: Loaded, entries: &StoredCheckpoint) -> Result<bool> {
    let (mut contents, mut replaced) = (Contents::read(lake, table).await?, Keys::default());
    let metadata = &contents.table.metadata;
    if contents.schema.field_by_name("name").is_none() {
        contents.schema = schema(metadata.last_column_id())?.into();
    }
    let texts =
        |texts: Vec<&String>| -> ArrayRef { Arc::new(StringArray::from_iter_values(texts)) };
    let (names, values) = entries.iter().filter(|(_, value)| !value.is_empty()).unzip();
    let mut writer = DataWriter::new(&contents.table.storage, metadata, &contents.schema)?;
    writer
        .write(RecordBatch::try_new(writer.arrow.clone(), vec![texts(names), texts(values)])?)
        .await?;
    let (written, spec) = (writer.finish().await?, metadata.default_partition_spec_id());

    replaced.add(&[texts(entries.keys().collect())]);
    contents.delete(&contents.schema.clone().as_struct().fields()[..1], &replaced).await?;
    contents.scrap.extend(written.iter().map(|file| file.file_path().into()));
    contents.files.extend(written.into_iter().map(|file| Member::added(file, spec)));
    contents.properties = entries.keys().map(|name| (format!("{ENTRY}{name}"), None)).collect();
    contents.compact().await?;
    contents.commit(&[]).await
}

/// One run's hold on a job, until a later run takes it over.
pub(crate) struct Lease {
    pub(crate) job: String,
    run: String,
}

impl Lease {
    pub(crate) async fn take(lake: &Lake, job: &str) -> Result<Self> {
        let (id, run, mut attempts) = (table(job), Uuid::new_v4().to_string(), 0);
        if lake.catalog.load(&id).await?.is_none() {
            let (spec, properties) = (UnboundPartitionSpec::default(), layout::usual_properties());
            lake.catalog.create(&id, schema(0)?, spec, properties).await?;
        }
        let properties = [
            (RUN, run.clone()),
            (JOB_PROPERTY, job.into()),
            (FORMAT_PROPERTY, CHECKPOINT_FORMAT_VERSION.to_string()),
            (expiry::MOST_SNAPSHOTS, "10".into()),
        ];
        loop {
            let table = lake.table(&id).await?;
            layout::check_format(&id, &table.metadata)?;
            let change = table.change().set_properties(
                properties.clone().map(|(key, value)| (key.into(), value)).into(),
            )?;
            if lake.catalog.commit(&table, change.build()?).await? {
                return Ok(Lease { job: job.into(), run });
            }
            after_conflict(&id, &mut attempts).await?;
        }
    }

    pub(crate) async fn check(&self, lake: &Lake) -> Result<Loaded> {
        let table = lake.table(&table(&self.job)).await?;
        match table.metadata.properties().get(RUN) == Some(&self.run) {
            true => Ok(table),
            false => Err(Diagnostic::taken_over().into()),
        }
    }

    pub(crate) async fn store(&self, lake: &Lake, entries: &StoredCheckpoint) -> Result<()> {
        let mut attempts = 0;
        loop {
            let table = self.check(lake).await?;
            let (id, mut recent) = (table.id.clone(), recent_entries(&table));
            recent.extend(entries.clone());
            let bytes: usize = recent.iter().map(|(name, value)| name.len() + value.len()).sum();
            let removes_row = table.metadata.current_snapshot().is_some()
                && entries.values().any(String::is_empty);
            let is_stored = if bytes > RECENT_BYTES || removes_row {
                store_as_rows(lake, table, &recent).await?
            } else {
                let properties = entries.iter().map(|(name, value)| {
                    (
                        format!("{ENTRY}{name}"),
                        Some(value.clone()).filter(|value| !value.is_empty()),
                    )
                });
                let change = table
                    .with_properties(table.change(), &HashMap::from_iter(properties))?
                    .build()?;
                change.changes.is_empty() || lake.catalog.commit(&table, change).await?
            };
            if is_stored {
                return Ok(());
            }
            after_conflict(&id, &mut attempts).await?;
        }
    }
}
