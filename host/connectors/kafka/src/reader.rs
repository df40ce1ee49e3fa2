//! Reads a topic's committed messages back.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::BorrowedMessage;
use rdkafka::{Offset, TopicPartitionList};
use tokio::task::block_in_place;

use crate::clients::{Events, Handle};
use crate::cluster::{Cluster, code_of, is_lasting};

const SETTINGS: [(&str, &str); 8] = [
    // librdkafka assigns partitions only with a group's name. The group is never joined.
    ("group.id", "millrace"),
    ("enable.auto.commit", "false"),
    ("isolation.level", "read_committed"),
    ("auto.offset.reset", "earliest"),
    ("fetch.wait.max.ms", "10"),
    ("fetch.queue.backoff.ms", "5"),
    ("queued.max.messages.kbytes", "16384"),
    // A topic's messages may be as large as any that can be sent.
    ("receive.message.max.bytes", "2147483647"),
];
/// How long one call of [`TopicReader::read`] goes on while messages keep coming.
const TURN: Duration = Duration::from_millis(30);

pub(crate) struct TopicReader {
    cluster: Arc<Cluster>,
    consumer: Arc<Handle<BaseConsumer<Events>>>,
    topic: String,
    /// For each partition, the offset of the next message.
    positions: Vec<i64>,
}

impl TopicReader {
    /// `starts` has an offset for each partition.
    pub(crate) async fn open(
        cluster: &Arc<Cluster>,
        topic: &str,
        starts: Vec<i64>,
    ) -> Result<Self> {
        let consumer = cluster.clients.open::<BaseConsumer<_>>(SETTINGS).await?;
        let mut partitions = TopicPartitionList::new();
        for (partition, start) in (0..).zip(&starts) {
            partitions.add_partition_offset(topic, partition, Offset::Offset(*start))?;
        }
        block_in_place(|| consumer.assign(&partitions))?;
        Ok(TopicReader {
            cluster: cluster.clone(),
            consumer,
            topic: topic.into(),
            positions: starts,
        })
    }

    pub(crate) fn has_reached(&self, ends: &[i64]) -> bool {
        self.positions.iter().zip(ends).all(|(position, end)| position >= end)
    }

    /// Visits the messages that come within a moment.
    pub(crate) async fn read(
        &mut self,
        mut visit: impl FnMut(&BorrowedMessage<'_>) -> Result<()>,
    ) -> Result<()> {
        let started = Instant::now();
        block_in_place(|| {
            while started.elapsed() < TURN
                && let Some(polled) = self.consumer.poll(Duration::from_millis(2))
            {
                match polled {
                    Ok(message) => visit(&message)?,
                    Err(error) if is_final(&error) => {
                        return Err(self.cluster.refusal("read", &self.topic, &error).into());
                    }
                    // The client connects again by itself, and needs no right to its group.
                    Err(error) => tracing::debug!("while reading {}: {error}", self.topic),
                }
            }
            anyhow::Ok(())
        })?;
        // Unlike the messages' own offsets, this counts the markers at the ends of transactions.
        for partition in self.consumer.position()?.elements() {
            if let Offset::Offset(next) = partition.offset() {
                self.positions[partition.partition() as usize] = next;
            }
        }
        tokio::task::yield_now().await;
        Ok(())
    }
}

/// Whether the client has given up, or has passed over messages.
fn is_final(error: &KafkaError) -> bool {
    let code = code_of(error);
    let is_damage = matches!(
        code,
        Some(Code::BadMessage | Code::BadCompression | Code::NotImplemented | Code::Fatal)
    );
    is_lasting(code) || is_damage
}
