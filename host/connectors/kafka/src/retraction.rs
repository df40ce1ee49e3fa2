//! Sends a delete for each row that goes without one in the source's log, as by TRUNCATE.
//!
//! Only the topic knows which rows its readers have, so it is read back. A bookmark is the JSON list
//! of its partitions' end offsets.

use std::ops::Range;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use async_trait::async_trait;
use millrace_messages::{Encoder, Verb};
use millrace_model::{Diagnostic, Placement, Retracted, Retraction, Retractor};
use rdkafka::Message;
use tokio::task::block_in_place;

use crate::live_rows::{LiveRow, LiveRows};
use crate::producer::Record;
use crate::reader::TopicReader;
use crate::style::Truncations;
use crate::writer::Output;

const DELETES_AT_ONCE: u32 = 1000;

struct TopicRetraction {
    output: Output,
    encoder: Encoder,
    topic: String,
    reader: TopicReader,
    /// For each partition, the offset from which rows stay.
    old_before: Vec<i64>,
    rows: LiveRows,
    /// The offsets of this retraction's own deletes, which it has taken into account already.
    own_from: Option<Vec<i64>>,
}

fn parse(bookmark: &str) -> Result<Vec<i64>> {
    serde_json::from_str(bookmark).with_context(|| Diagnostic::damaged_progress(None))
}

fn ends(offsets: &[Range<i64>]) -> Vec<i64> {
    offsets.iter().map(|offsets| offsets.end).collect()
}

/// A partition that is newer than a bookmark was empty then.
fn offset_in(bookmark: &[i64], partition: i32) -> i64 {
    bookmark.get(partition as usize).copied().unwrap_or(0)
}

#[async_trait]
impl Retractor for Output {
    async fn bookmark(&mut self, table: &Placement) -> Result<String> {
        let offsets = self.cluster.offsets(&self.routing.topic(&table.table.id)).await?;
        Ok(serde_json::to_string(&ends(&offsets))?)
    }

    async fn retract(
        &mut self,
        Placement { table, .. }: &Placement,
        rows: Retracted<'_>,
    ) -> Result<Box<dyn Retraction>> {
        let (topic, since) = (self.routing.topic(&table.id), rows.since.map(parse).transpose()?);
        let (offsets, since) = (self.cluster.offsets(&topic).await?, since.unwrap_or_default());
        let has_expired =
            (0..).zip(&offsets).any(|(partition, kept)| kept.start > offset_in(&since, partition));
        if has_expired && self.style.truncations != Truncations::DeleteRetained {
            let problem = format!(
                "old messages of the topic {topic} have expired, so rows of {} that only they had cannot be deleted",
                table.id
            );
            if rows.before.is_none() {
                let help = "set `truncations: marker` on the sink if the topic's readers know the operation `t`, \
                    or `truncations: delete-retained` to delete the rows that the topic still has";
                return Err(Diagnostic::new(problem).help(help).into());
            }
            tracing::warn!("{problem}");
        }
        let starts = (0..)
            .zip(&offsets)
            .map(|(partition, kept)| offset_in(&since, partition).clamp(kept.start, kept.end));
        let reader = TopicReader::open(&self.cluster, &topic, starts.collect()).await?;
        Ok(Box::new(TopicRetraction {
            output: self.clone(),
            encoder: Encoder::new(table, &self.style.format),
            topic,
            reader,
            old_before: rows.before.map_or(Ok(ends(&offsets)), parse)?,
            rows: LiveRows::new(table, rows)?,
            own_from: None,
        }))
    }
}

impl TopicRetraction {
    /// Says whether it has come to the topic's end before the deadline.
    async fn catch_up(&mut self, deadline: Instant) -> Result<bool> {
        let ends = ends(&self.output.cluster.offsets(&self.topic).await?);
        let TopicRetraction { reader, rows, old_before, own_from, .. } = self;
        while !reader.has_reached(&ends) {
            let (rows, old_before, own_from) = (&mut *rows, &*old_before, &*own_from);
            let read = reader.read(move |message| {
                let partition = message.partition();
                let is_before = |offsets: &[i64]| message.offset() < offset_in(offsets, partition);
                match (message.key(), message.payload()) {
                    _ if own_from.as_deref().is_some_and(|own| !is_before(own)) => Ok(()),
                    (Some(key), Some(value)) => {
                        rows.follow(partition, key, value, is_before(old_before))
                    }
                    _ => Ok(()),
                }
            });
            read.await?;
            if Instant::now() >= deadline {
                break;
            }
        }
        Ok(reader.has_reached(&ends))
    }

    async fn delete(&mut self, rows: Vec<LiveRow>) -> Result<()> {
        let TopicRetraction { output, encoder, topic, .. } = self;
        let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis() as u64;
        let (producer, headers) =
            (output.producer().await?, output.routing.headers(&encoder.table.id));
        for LiveRow { partition, key, json } in rows {
            let mut value = Vec::new();
            encoder.write_value(
                &mut value,
                Verb::Delete,
                [Some(&json), None],
                &output.position,
                now,
            );
            let tombstone = Record { topic, partition, key: &key, value: None, headers: &headers };
            producer.send(Record { value: Some(&value), ..tombstone }).await?;
            if output.style.has_tombstones {
                producer.send(tombstone).await?;
            }
        }
        producer.flush().await
    }
}

#[async_trait]
impl Retraction for TopicRetraction {
    async fn advance(&mut self, time: Duration) -> Result<bool> {
        let deadline = Instant::now() + time;
        if !self.catch_up(deadline).await? {
            return Ok(false);
        }
        // No change is written to a table without a key while its rows are retracted, and reading
        // a delete of one back would remove an equal row too.
        if self.encoder.table.schema.key.is_none() && self.own_from.is_none() {
            self.own_from = Some(ends(&self.output.cluster.offsets(&self.topic).await?));
        }
        loop {
            let rows = block_in_place(|| self.rows.take(DELETES_AT_ONCE))?;
            if rows.is_empty() {
                return Ok(true);
            }
            self.delete(rows).await?;
            if Instant::now() >= deadline {
                return Ok(false);
            }
        }
    }
}
