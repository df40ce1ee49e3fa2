//! A job's checkpoint: the properties of a table without rows, in the namespace `millrace`.

use std::collections::HashMap;

use anyhow::Result;
use iceberg::spec::{NestedField, PrimitiveType, Schema, UnboundPartitionSpec};
use millrace_model::{Diagnostic, StoredCheckpoint, TableId};
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_64;

use crate::catalog::Loaded;
use crate::snapshot::after_conflict;
use crate::{Lake, layout};

const ENTRY: &str = "millrace.entry.";
const RUN: &str = "millrace.run";

fn table(job: &str) -> TableId {
    TableId::new("millrace", format!("job_{:016x}", xxh3_64(job.as_bytes())))
}

pub(crate) async fn read(lake: &Lake, job: &str) -> Result<StoredCheckpoint> {
    let Some(Loaded { id, metadata, .. }) = lake.catalog.load(&table(job)).await? else {
        return Ok(StoredCheckpoint::new());
    };
    layout::check_format(&id, &metadata)?;
    Ok(metadata
        .properties()
        .iter()
        .filter_map(|(key, value)| Some((key.strip_prefix(ENTRY)?.into(), value.clone())))
        .collect())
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
            let schema = Schema::builder()
                .with_fields([NestedField::optional(1, "unused", PrimitiveType::Int.into()).into()])
                .build()?;
            lake.catalog
                .create(&id, schema, UnboundPartitionSpec::default(), layout::usual_properties())
                .await?;
        }
        loop {
            let table = lake.table(&id).await?;
            let change = table.change().set_properties(
                [(RUN.into(), run.clone()), ("millrace.job".into(), job.into())].into(),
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
        let properties =
            entries.iter().map(|(name, value)| (format!("{ENTRY}{name}"), value.clone()));
        let (removed, set): (HashMap<_, _>, _) =
            properties.partition(|(_, value)| value.is_empty());
        let mut attempts = 0;
        loop {
            let table = self.check(lake).await?;
            // Some catalogs refuse to remove what is not there.
            let is_stored = |key: &&String| table.metadata.properties().contains_key(*key);
            let removed = Vec::from_iter(removed.keys().filter(is_stored).cloned());
            let change =
                table.change().set_properties(set.clone())?.remove_properties(&removed)?.build()?;
            if change.metadata.properties() == table.metadata.properties()
                || lake.catalog.commit(&table, change).await?
            {
                return Ok(());
            }
            after_conflict(&table.id, &mut attempts).await?;
        }
    }
}
