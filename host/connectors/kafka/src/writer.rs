//! Sends a change log's rows as messages.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, bail};
use async_trait::async_trait;
use bytes::Bytes;
use millrace_messages::{Encoder, Message, Pairing, Verb};
use millrace_model::{ChangeBatch, Diagnostic, ErrorKind, Placement, TableId, Writer, Written};
use tokio::sync::OnceCell;

use crate::cluster::Cluster;
use crate::producer::{Producer, Record};
use crate::routing::{self, Routing};
use crate::style::Style;

/// Of a batch with one message, beside its row, key and headers.
const OVERHEAD_BYTES: usize = 600;
/// The client copies each message, which is fastest while that is still in the processor's cache.
const READY_BYTES: usize = 64 << 10;

/// What a session's writers share.
#[derive(Clone)]
pub(crate) struct Output {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) routing: Arc<Routing>,
    pub(crate) style: Style,
    /// One without transactions is made for the first message, when its topics' limits are known.
    producer: Arc<OnceCell<Producer>>,
    /// Where in its log the job is.
    pub(crate) position: String,
}

impl Output {
    pub(crate) async fn open(
        cluster: Arc<Cluster>,
        routing: Arc<Routing>,
        style: Style,
        transactional_id: Option<&str>,
    ) -> Result<Self> {
        let producer = match transactional_id {
            Some(id) => Producer::open(&cluster, Some(id)).await?.into(),
            None => OnceCell::new(),
        };
        Ok(Output { cluster, routing, style, producer: producer.into(), position: String::new() })
    }

    pub(crate) async fn producer(&self) -> Result<&Producer> {
        self.producer.get_or_try_init(|| Producer::open(&self.cluster, None)).await
    }

    /// The most bytes that one message to `topic` may have.
    async fn largest_message(&self, topic: &str) -> Result<usize> {
        self.cluster.learn_limits(vec![topic.into()]).await?;
        let limit = self.cluster.limits().get(topic).copied().flatten().unwrap_or(usize::MAX);
        if limit < self.producer().await?.batch_bytes {
            let message = format!("the topic {topic} takes smaller batches than the job's others");
            return Err(Diagnostic::new(message)
                .help(format!("set `properties.batch.size` to {limit}"))
                .with_kind(ErrorKind::StalePlan)
                .into());
        }
        Ok(limit.min(self.cluster.tuning.largest_message()))
    }
}

pub(crate) struct KafkaWriter {
    output: Output,
    outlets: HashMap<TableId, (Outlet, Pairing)>,
}

/// One table's way into its topic.
struct Outlet {
    encoder: Encoder,
    topic: String,
    spread: i32,
    headers: Vec<(String, String)>,
    has_tombstones: bool,
    /// What a message has for its key and rows.
    room: usize,
    /// The messages that are not sent yet: the partition, the key, and where in `values` the value ends.
    ready: Vec<(i32, Bytes, usize)>,
    values: Vec<u8>,
    now: u64,
}

impl Outlet {
    fn emit(&mut self, Message { verb, subject, rows, position }: Message) {
        let key = &subject.key;
        let key_partition = routing::partition(key, self.spread);
        for partition in
            if verb == Verb::Truncate { 0..self.spread } else { key_partition..key_partition + 1 }
        {
            self.encoder.write_value(&mut self.values, verb, rows, position, self.now);
            self.ready.push((partition, key.clone(), self.values.len()));
            if verb == Verb::Delete && self.has_tombstones {
                self.ready.push((partition, key.clone(), self.values.len()));
            }
        }
    }

    async fn send(&mut self, output: &Output) -> Result<()> {
        let (producer, mut start) = (output.producer().await?, 0);
        for (partition, key, end) in self.ready.drain(..) {
            let (topic, headers) = (&*self.topic, &*self.headers);
            let value = (end > start).then(|| &self.values[start..end]);
            producer.send(Record { topic, partition, key: &key, value, headers }).await?;
            start = end;
        }
        self.values.clear();
        Ok(())
    }
}

impl KafkaWriter {
    pub(crate) fn new(output: Output) -> Self {
        KafkaWriter { output, outlets: HashMap::new() }
    }

    async fn open_outlet(&self, Placement { table, .. }: &Placement) -> Result<Outlet> {
        let Output { cluster, routing, style, .. } = &self.output;
        let (topic, headers) = (routing.topic(&table.id), routing.headers(&table.id));
        let encoder = Encoder::new(table, &style.format);
        let header_bytes: usize =
            headers.iter().map(|(name, value)| name.len() + value.len() + 8).sum();
        let overhead = OVERHEAD_BYTES + header_bytes + encoder.envelope_bytes();
        Ok(Outlet {
            encoder,
            spread: routing.spread(cluster.partition_count(&topic).await?),
            room: self.output.largest_message(&topic).await?.saturating_sub(overhead),
            topic,
            headers,
            has_tombstones: style.has_tombstones,
            ready: Vec::new(),
            values: Vec::new(),
            now: 0,
        })
    }
}

#[async_trait]
impl Writer for KafkaWriter {
    async fn write(&mut self, placement: &Placement, batch: &ChangeBatch<'_>) -> Result<Written> {
        let id = &placement.table.id;
        // A commit, and so a flush, comes before any change of a schema.
        if self.outlets.get(id).is_none_or(|(outlet, _)| outlet.encoder.table != placement.table) {
            let outlet = self.open_outlet(placement).await?;
            self.outlets.insert(id.clone(), (outlet, Pairing::default()));
        }
        let Some((outlet, pairing)) = self.outlets.get_mut(id) else { bail!("{id} has no topic") };
        let (images, altered_values) = outlet.encoder.images(&batch.rows, outlet.room)?;

        outlet.now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis() as u64;
        for (change, image) in batch.changes().zip(images) {
            pairing.take(change, image, outlet.room, &mut |message| outlet.emit(message));
            if outlet.values.len() >= READY_BYTES {
                outlet.send(&self.output).await?;
            }
        }
        outlet.send(&self.output).await?;
        outlet.values = Vec::new();
        Ok(Written::altered(altered_values))
    }

    async fn flush(&mut self) -> Result<()> {
        if self.outlets.is_empty() {
            return Ok(());
        }
        for (outlet, pairing) in self.outlets.values_mut() {
            pairing.settle(&mut |message| outlet.emit(message));
            outlet.send(&self.output).await?;
        }
        self.output.producer().await?.flush().await
    }
}
