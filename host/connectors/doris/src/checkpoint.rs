//! Jobs' checkpoint, as rows of the table `millrace.progress`.

use anyhow::Result;
use millrace_model::{Diagnostic, StoredCheckpoint, TableId};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_128;

use crate::kind::{Kind, literal};
use crate::layout::{Field, Stored};
use crate::stream_load::Batch;
use crate::{Cluster, QUOTE};

/// The entry that names the run that has the job.
const OWNER: &str = "";

fn table() -> TableId {
    TableId::new("millrace", "progress")
}

/// StarRocks takes keys of at most 128 bytes.
fn id(job: &str, name: &str) -> String {
    format!("{:032x}", xxh3_128(json!([job, name]).to_string().as_bytes()))
}

async fn select(cluster: &Cluster, column: &str, value: &str) -> Result<StoredCheckpoint> {
    let query = format!(
        "SELECT `name`, `value` FROM {} WHERE `{column}` = {}",
        QUOTE.table(&table()),
        literal(Some(value))
    );
    Ok(cluster
        .frontend
        .query(&query)
        .await?
        .into_iter()
        .filter_map(|mut row| row.remove("name").zip(row.remove("value")))
        .collect())
}

pub(crate) async fn read(cluster: &Cluster, job: &str) -> Result<StoredCheckpoint> {
    if cluster.frontend.exist(&[table()]).await? == [false] {
        return Ok(StoredCheckpoint::new());
    }
    let mut entries = select(cluster, "job", job).await?;
    entries.remove(OWNER);
    Ok(entries)
}

pub(crate) async fn create_table(cluster: &Cluster) -> Result<()> {
    let (Cluster { frontend, layout, .. }, id) = (cluster, table());
    if frontend.exist(&[table()]).await? == [false] {
        let texts = ["job", "name", "value"]
            .map(|name| Field::new(name, layout.text_kind(u64::MAX, false), false));
        let stored = Stored {
            columns: [Field::new("id", Kind::Text(32), true)].into_iter().chain(texts).collect(),
            aggregates: false,
        };
        let properties = layout.properties.iter().filter(|(key, _)| key.starts_with("replication"));
        frontend
            .change(&id, &format!("CREATE DATABASE IF NOT EXISTS {}", QUOTE.name(&id.database)))
            .await?;
        frontend.change(&id, &layout.create_with(&id, &stored, properties)).await?;
    }
    Ok(())
}

/// The entry that gives a job to `run`.
pub(crate) fn lease(run: &str) -> StoredCheckpoint {
    [(OWNER.into(), run.into())].into()
}

pub(crate) async fn check(cluster: &Cluster, job: &str, run: &str) -> Result<()> {
    match select(cluster, "id", &id(job, OWNER)).await?.get(OWNER).is_some_and(|owner| owner == run)
    {
        true => Ok(()),
        false => Err(Diagnostic::taken_over().into()),
    }
}

/// One load is one transaction.
pub(crate) fn batch(
    cluster: &Cluster,
    job: &str,
    entries: &StoredCheckpoint,
    label: String,
) -> Batch {
    let sign = cluster.settings.dialect.sign();
    let row = |(name, value): (&String, &String)| json!({ "id": id(job, name), "job": job, "name": name, "value": value, sign: u8::from(value.is_empty()) });
    let body = Value::from_iter(entries.iter().map(row)).to_string().into();
    let columns = ["id", "job", "name", "value"].map(String::from).into();
    Batch { table: table(), label, body, rows: entries.len(), columns, has_signs: true }
}
