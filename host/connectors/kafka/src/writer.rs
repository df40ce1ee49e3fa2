//! Pairs a change log's rows into messages, and sends them.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, bail};
use async_trait::async_trait;
use bytes::Bytes;
use millrace_model::{
    Change, ChangeBatch, Diagnostic, ErrorKind, Operation, Placement, TableId, Writer, Written,
};
use tokio::sync::OnceCell;

use crate::cluster::Cluster;
use crate::message::{Encoder, Image, Style, Verb};
use crate::producer::{Producer, Record};
use crate::routing::{self, Routing};

/// Of a batch with one message, beside its row, key and headers.
const OVERHEAD_BYTES: usize = 600;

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
    outlets: HashMap<TableId, Outlet>,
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
    /// What one update has removed, until it shows whether it brings the same keys back.
    removed: VecDeque<Image>,
    /// That update's number and position.
    update: (u64, String),
    /// The messages that are not sent yet: the partition, the key, and where in `values` the value ends.
    ready: Vec<(i32, Bytes, usize)>,
    values: Vec<u8>,
    now: u64,
}

impl Outlet {
    fn emit(&mut self, verb: Verb, key: &Bytes, rows: [Option<&[u8]>; 2], position: &str) {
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

    /// The keys that an update has not brought back are deleted.
    fn settle(&mut self) {
        while let Some(Image { key, row }) = self.removed.pop_front() {
            self.emit(Verb::Delete, &key, [Some(&row), None], &self.update.1.clone());
        }
    }

    fn take(&mut self, change: Change, image: Image) {
        let Change { operation, position, sequence } = change;
        let is_same_update = match operation {
            Operation::UpdateBefore => sequence == self.update.0,
            Operation::UpdateAfter => {
                sequence == self.update.0 + 1
                    && self.removed.front().is_some_and(|old| old.key == image.key)
            }
            _ => false,
        };
        if !is_same_update {
            self.settle();
        }
        let (key, row) = (&image.key, Some(&image.row[..]));
        match operation {
            Operation::UpdateBefore => {
                self.update.0 = sequence;
                position.clone_into(&mut self.update.1);
                self.removed.push_back(image);
            }
            Operation::UpdateAfter if let Some(old) = self.removed.pop_front() => {
                if key.len() + old.row.len() + image.row.len() <= self.room {
                    return self.emit(Verb::Update, key, [Some(&old.row), row], position);
                }
                // Each row fits into a message of its own.
                self.emit(Verb::Delete, key, [Some(&old.row), None], position);
                self.emit(Verb::Insert, key, [None, row], position)
            }
            Operation::Insert | Operation::UpdateAfter => {
                self.emit(Verb::Insert, key, [None, row], position)
            }
            Operation::Delete => self.emit(Verb::Delete, key, [row, None], position),
            // For one shard of a merged table, the row has the shard's name and nothing else.
            Operation::Truncate => self.emit(
                Verb::Truncate,
                key,
                [row.filter(|row| row.windows(3).any(|window| window == br#"":""#)), None],
                position,
            ),
            Operation::Snapshot => self.emit(Verb::Read, key, [None, row], position),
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
        self.values = Vec::new();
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
        let encoder = Encoder::new(table, *style);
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
            removed: VecDeque::new(),
            update: Default::default(),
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
        if self.outlets.get(id).is_none_or(|outlet| outlet.encoder.table != placement.table) {
            let outlet = self.open_outlet(placement).await?;
            self.outlets.insert(id.clone(), outlet);
        }
        let Some(outlet) = self.outlets.get_mut(id) else { bail!("{id} has no topic") };
        let (images, altered_values) = outlet.encoder.images(&batch.rows, outlet.room)?;

        outlet.now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis() as u64;
        for (change, image) in batch.changes().zip(images) {
            outlet.take(change, image);
        }
        outlet.send(&self.output).await?;
        Ok(Written { altered_values })
    }

    async fn flush(&mut self) -> Result<()> {
        if self.outlets.is_empty() {
            return Ok(());
        }
        for outlet in self.outlets.values_mut() {
            outlet.settle();
            outlet.send(&self.output).await?;
        }
        self.output.producer().await?.flush().await
    }
}
