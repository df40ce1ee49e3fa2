//! A job's checkpoint: a compacted topic with one message for each entry. Each job has its own, since
//! a dead job's open transaction holds up every reader of its partition.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use millrace_model::StoredCheckpoint;
use rdkafka::Message;
use xxhash_rust::xxh3::xxh3_64;

use crate::cluster::Cluster;
use crate::producer::Record;
use crate::reader::TopicReader;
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
) -> impl Iterator<Item = Record<'a>> {
    entries.iter().map(move |(name, value)| Record {
        topic,
        partition: 0,
        key: name.as_bytes(),
        value: (!value.is_empty()).then_some(value.as_bytes()),
        headers: &[],
    })
}

/// What has been read of each topic, with its offsets then. A job looks for requests every few seconds.
pub(crate) type Cache = HashMap<String, (Range<i64>, StoredCheckpoint)>;

pub(crate) async fn read(
    cluster: &Arc<Cluster>,
    job: &str,
    cache: &mut Cache,
) -> Result<StoredCheckpoint> {
    let (topic, mut entries) = (topic(job), StoredCheckpoint::new());
    if cluster.partition_count(&topic).await? == 0 {
        return Ok(entries);
    }
    let mut settled = cluster.settled_offsets(&topic).await?;
    // The last run's commit may be a moment from being marked in the topic.
    for pause in [10, 40, 200] {
        if cluster.offsets(&topic).await?.first() == Some(&settled) {
            break;
        }
        tokio::time::sleep(Duration::from_millis(pause)).await;
        settled = cluster.settled_offsets(&topic).await?;
    }
    if settled.is_empty() {
        return Ok(entries);
    }
    if let Some((_, entries)) = cache.get(&topic).filter(|(offsets, _)| *offsets == settled) {
        return Ok(entries.clone());
    }
    let (mut reader, started) =
        (TopicReader::open(cluster, &topic, vec![settled.start]).await?, Instant::now());
    let foreign = || format!("the topic {topic} holds a foreign message");
    while !reader.has_reached(&[settled.end]) {
        ensure!(started.elapsed() < READ_TIMEOUT, "cannot read the topic {topic} to its end");
        let read = reader.read(|message| {
            // A later transaction may have been read only in part.
            if message.offset() < settled.end {
                let name = message.key_view::<str>().and_then(Result::ok).with_context(foreign)?;
                match message.payload_view::<str>().transpose().with_context(foreign)? {
                    Some(value) => entries.insert(name.into(), value.into()),
                    None => entries.remove(name),
                };
            }
            Ok(())
        });
        read.await?;
    }
    cache.insert(topic, (settled, entries.clone()));
    Ok(entries)
}
