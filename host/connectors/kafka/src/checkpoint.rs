//! A job's checkpoint: a compacted topic with one message for each entry. Each job has its own, since
//! a dead job's open transaction holds up every reader of its partition.

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use krafka::Record;
use millrace_model::StoredCheckpoint;
use xxhash_rust::xxh3::xxh3_64;

use crate::cluster::Cluster;
use crate::routing::as_topic;

pub(crate) const PREFIX: &str = "millrace-progress-";
const READ_TIMEOUT: Duration = Duration::from_secs(120);

/// It is the job's transactional id too.
pub(crate) fn topic(job: &str) -> String {
    format!("{PREFIX}{:.100}-{:016x}", as_topic(job), xxh3_64(job.as_bytes()))
}

pub(crate) fn records<'a>(
    topic: &'a str,
    entries: &'a StoredCheckpoint,
) -> impl Iterator<Item = Record> + 'a {
    entries.iter().map(move |(name, value)| match value.is_empty() {
        true => Record::tombstone(topic, name.clone()).partition(0),
        false => Record::new(topic, value.clone()).key(name.clone()).partition(0),
    })
}

/// What has been read of each topic, with its offsets then. A job looks for requests every few seconds.
pub(crate) type Cache = HashMap<String, (Range<i64>, StoredCheckpoint)>;

pub(crate) async fn read(
    cluster: &Cluster,
    job: &str,
    cache: &mut Cache,
) -> Result<StoredCheckpoint> {
    let (topic, mut entries) = (topic(job), StoredCheckpoint::new());
    let mut settled = cluster.offsets(&topic, true).await?.pop();
    // The last run's commit may be a moment from being marked in the topic.
    for pause in [10, 40, 200] {
        if settled.is_none() || settled == cluster.offsets(&topic, false).await?.pop() {
            break;
        }
        tokio::time::sleep(Duration::from_millis(pause)).await;
        settled = cluster.offsets(&topic, true).await?.pop();
    }
    let Some(settled) = settled.filter(|offsets| !offsets.is_empty()) else { return Ok(entries) };
    if let Some((_, entries)) = cache.get(&topic).filter(|(offsets, _)| *offsets == settled) {
        return Ok(entries.clone());
    }
    let (consumer, started) = (cluster.consumer().await?, Instant::now());
    consumer.assign(&topic, vec![0]).await?;
    while consumer.position(&topic, 0).await < Some(settled.end) {
        ensure!(started.elapsed() < READ_TIMEOUT, "cannot read the topic {topic} to its end");
        for record in consumer.poll(Duration::from_millis(30)).await? {
            let name = record
                .key_str()
                .with_context(|| format!("the topic {topic} holds a foreign message"))?;
            match record.value_str() {
                Some(value) => entries.insert(name.into(), value.into()),
                None => entries.remove(name),
            };
        }
    }
    consumer.close().await?;
    cache.insert(topic, (settled, entries.clone()));
    Ok(entries)
}
