//! Sends a delete for each row that goes without one in the source's log, as by TRUNCATE.
//!
//! Only the topic knows which rows its readers have, so it is read back. A bookmark is the JSON list
//! of its partitions' end offsets.

use std::ops::Range;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use async_trait::async_trait;
use krafka::consumer::Consumer;
use millrace_model::{Diagnostic, Placement, Retracted, Retraction, Retractor};
use tokio::task::block_in_place;

use crate::live_rows::{LiveRow, LiveRows};
use crate::message::{Encoder, Truncations, Verb};
use crate::writer::{KafkaSession, record_without_value};

const DELETES_AT_ONCE: u32 = 1000;

struct TopicRetraction {
    session: KafkaSession,
    encoder: Encoder,
    topic: String,
    consumer: Consumer,
    /// For each partition, the offset from which rows stay.
    old_before: Vec<i64>,
    /// For each partition, where its reading began.
    starts: Vec<i64>,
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
impl Retractor for KafkaSession {
    async fn bookmark(&mut self, table: &Placement) -> Result<String> {
        let offsets = self.cluster.offsets(&self.routing.topic(&table.table.id), false).await?;
        Ok(serde_json::to_string(&ends(&offsets))?)
    }

    async fn retract(
        &mut self,
        Placement { table, .. }: &Placement,
        rows: Retracted<'_>,
    ) -> Result<Box<dyn Retraction>> {
        let (topic, since) = (self.routing.topic(&table.id), rows.since.map(parse).transpose()?);
        let (offsets, since) =
            (self.cluster.offsets(&topic, false).await?, since.unwrap_or_default());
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
        let (consumer, mut starts) = (self.cluster.consumer().await?, Vec::new());
        consumer.assign(&topic, (0..offsets.len() as i32).collect()).await?;
        for (partition, kept) in (0..).zip(&offsets) {
            let start = offset_in(&since, partition).clamp(kept.start, kept.end);
            consumer.seek(&topic, partition, start).await?;
            starts.push(start);
        }
        Ok(Box::new(TopicRetraction {
            session: self.clone(),
            encoder: Encoder::new(table, self.style),
            topic,
            consumer,
            old_before: rows.before.map_or(Ok(ends(&offsets)), parse)?,
            starts,
            rows: LiveRows::new(table, rows)?,
            own_from: None,
        }))
    }
}

impl TopicRetraction {
    /// Says whether it has come to the topic's end before the deadline.
    async fn catch_up(&mut self, deadline: Instant) -> Result<bool> {
        let ends = ends(&self.session.cluster.offsets(&self.topic, false).await?);
        let mut has_polled = false;
        for (partition, (&start, end)) in (0..).zip(self.starts.iter().zip(ends)) {
            while self.consumer.position(&self.topic, partition).await.unwrap_or(start) < end {
                if has_polled && Instant::now() >= deadline {
                    return Ok(false);
                }
                let records = self.consumer.poll(Duration::from_millis(30)).await?;
                has_polled = true;
                let (rows, old_before, own_from) =
                    (&mut self.rows, &self.old_before, &self.own_from);
                block_in_place(|| {
                    records.iter().try_for_each(|record| {
                        let is_before =
                            |offsets: &[i64]| record.offset < offset_in(offsets, record.partition);
                        match (&record.key, &record.value) {
                            _ if own_from.as_deref().is_some_and(|own| !is_before(own)) => Ok(()),
                            (Some(key), Some(value)) => {
                                rows.follow(record.partition, key, value, is_before(old_before))
                            }
                            _ => Ok(()),
                        }
                    })
                })?;
            }
        }
        Ok(true)
    }

    async fn delete(&mut self, rows: Vec<LiveRow>) -> Result<()> {
        let (session, encoder, mut deliveries) = (&self.session, &self.encoder, Vec::new());
        let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis() as u64;
        let headers = session.routing.headers(&encoder.table.id);
        for LiveRow { partition, key, json } in rows {
            let tombstone = record_without_value(&self.topic, partition, key.into(), &headers);
            let (mut delete, mut value) = (tombstone.clone(), Vec::new());
            encoder.write_value(
                &mut value,
                Verb::Delete,
                [Some(&json), None],
                &session.position,
                now,
            );
            delete.value = Some(value.into());
            for record in
                [delete].into_iter().chain(session.style.has_tombstones.then_some(tombstone))
            {
                deliveries.push(session.send(record).await?);
            }
        }
        for delivery in deliveries {
            let _ = delivery.await.map_err(|error| session.explain(error))?;
        }
        Ok(())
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
            self.own_from = Some(ends(&self.session.cluster.offsets(&self.topic, false).await?));
        }
        loop {
            let rows = block_in_place(|| self.rows.take(DELETES_AT_ONCE))?;
            if rows.is_empty() {
                return Ok(self.consumer.close().await.map(|()| true)?);
            }
            self.delete(rows).await?;
            if Instant::now() >= deadline {
                return Ok(false);
            }
        }
    }
}
