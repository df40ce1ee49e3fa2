//! One job's writing: its transactions, and the pairing of a change log's rows into messages.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, bail};
use async_trait::async_trait;
use bytes::Bytes;
use krafka::producer::{DeliveryHandle, Producer, TransactionalProducer};
use krafka::{KrafkaError, Record};
use millrace_model::{
    Change, ChangeBatch, Diagnostic, Operation, Placement, Position, Retractor, Session,
    StoredCheckpoint, TableId, Writer, Written,
};

use crate::checkpoint;
use crate::cluster::Cluster;
use crate::message::{Encoder, Image, Style, Verb};
use crate::routing::{self, Routing};

/// Of a message, beside its row, key and headers.
const OVERHEAD_BYTES: usize = 600;
const MOST_UNCONFIRMED: usize = 100_000;

/// A job that keeps no progress needs no transaction, and so is not bound by their time limit.
#[expect(clippy::large_enum_variant, reason = "a run has one, in an `Arc`")]
enum Sender {
    Plain(Producer),
    /// With the topic of the job's checkpoint.
    Transactional(TransactionalProducer, String),
}

#[derive(Clone)]
pub(crate) struct KafkaSession {
    pub(crate) cluster: Cluster,
    pub(crate) routing: Arc<Routing>,
    pub(crate) style: Style,
    sender: Arc<Sender>,
    /// Where in its log the job is.
    pub(crate) position: String,
}

impl KafkaSession {
    /// Fences the job's earlier run, and ends that one's transaction.
    pub(crate) async fn open(
        cluster: Cluster,
        routing: Arc<Routing>,
        style: Style,
        job: Option<&str>,
    ) -> Result<Self> {
        let builder = cluster.tuning.producer(&cluster.kafka);
        let refused = |error: KrafkaError| {
            let refusal = Diagnostic::new(format!("cannot write to {}: {error}", cluster.location));
            if error.is_retriable() {
                refusal.retryable()
            } else {
                refusal.help("check `properties.*`, and the user's rights")
            }
        };
        let sender = match job.map(checkpoint::topic) {
            None => Sender::Plain(builder.build().await.map_err(refused)?),
            Some(topic) => {
                if cluster.partitions(std::slice::from_ref(&topic)).await? == [0] {
                    cluster.create([topic.clone()].into(), true).await?;
                }
                let builder = builder.transaction_timeout(cluster.tuning.transaction_timeout);
                let producer = builder.build_transactional(&topic).await.map_err(refused)?;
                producer.begin()?;
                Sender::Transactional(producer, topic)
            }
        };
        Ok(KafkaSession { cluster, routing, style, sender: sender.into(), position: String::new() })
    }

    pub(crate) fn explain(&self, error: KrafkaError) -> anyhow::Error {
        let KrafkaError::Fenced { .. } = error else { return error.into() };
        let limit = self.cluster.tuning.transaction_timeout;
        Diagnostic::taken_over()
            .help(format!("unless its transaction took over {limit:?}: then raise `properties.transaction.timeout.ms`, and the brokers' `transaction.max.timeout.ms`"))
            .into()
    }

    pub(crate) async fn send(&self, record: Record) -> Result<DeliveryHandle> {
        let sent = match &*self.sender {
            Sender::Plain(producer) => producer.enqueue(record).await,
            Sender::Transactional(producer, _) => producer.enqueue(record).await,
        };
        sent.map_err(|error| self.explain(error))
    }

    fn new_writer(&self) -> Box<dyn Writer> {
        Box::new(KafkaWriter {
            session: self.clone(),
            outlets: HashMap::new(),
            unconfirmed: VecDeque::new(),
        })
    }
}

#[async_trait]
impl Session for KafkaSession {
    async fn backfill_writers(&mut self, parallelism: usize) -> Result<Vec<Box<dyn Writer>>> {
        Ok((0..parallelism).map(|_| self.new_writer()).collect())
    }

    async fn writer(&mut self) -> Result<Box<dyn Writer>> {
        Ok(self.new_writer())
    }

    fn retractor(&mut self) -> Option<&mut dyn Retractor> {
        Some(self)
    }

    fn note_position(&mut self, position: &Position) {
        self.position = position.to_string();
    }

    async fn commit(&mut self, entries: &StoredCheckpoint) -> Result<()> {
        let Sender::Transactional(producer, topic) = &*self.sender else { return Ok(()) };
        for record in checkpoint::records(topic, entries) {
            // A transaction with a failed message cannot commit.
            drop(self.send(record).await?);
        }
        producer.commit().await.and_then(|()| producer.begin()).map_err(|error| self.explain(error))
    }

    async fn close(self: Box<Self>) -> Result<()> {
        match &*self.sender {
            Sender::Plain(producer) => Ok(producer.close().await?),
            Sender::Transactional(producer, _) => match producer.abort().await {
                Ok(()) => Ok(producer.close().await?),
                // The failure that has ended the run is reported, and the next run ends the transaction.
                Err(_) => Ok(()),
            },
        }
    }
}

pub(crate) fn record_without_value(
    topic: &str,
    partition: i32,
    key: Bytes,
    headers: &[(String, String)],
) -> Record {
    let record = Record::tombstone(topic.to_owned(), key).partition(partition);
    headers.iter().fold(record, |record, (name, value)| record.header(name.clone(), value.clone()))
}

struct KafkaWriter {
    session: KafkaSession,
    outlets: HashMap<TableId, Outlet>,
    unconfirmed: VecDeque<DeliveryHandle>,
}

/// One table's way into its topic.
struct Outlet {
    encoder: Encoder,
    topic: String,
    spread: i32,
    headers: Vec<(String, String)>,
    has_tombstones: bool,
    /// What one update has removed, until it shows whether it brings the same keys back.
    removed: VecDeque<Image>,
    /// That update's number and position.
    update: (u64, String),
    /// The messages that are not sent yet, each without its value, which ends there in `values`.
    ready: Vec<(Record, usize)>,
    values: Vec<u8>,
    now: u64,
}

impl Outlet {
    fn emit(&mut self, verb: Verb, key: &Bytes, rows: [Option<&[u8]>; 2], position: &str) {
        let key_partition = routing::partition(key, self.spread);
        for partition in
            if verb == Verb::Truncate { 0..self.spread } else { key_partition..key_partition + 1 }
        {
            let record = record_without_value(&self.topic, partition, key.clone(), &self.headers);
            let tombstone = (verb == Verb::Delete && self.has_tombstones).then(|| record.clone());
            self.encoder.write_value(&mut self.values, verb, rows, position, self.now);
            self.ready.extend(
                [record].into_iter().chain(tombstone).map(|record| (record, self.values.len())),
            );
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
                self.emit(Verb::Update, key, [Some(&old.row), row], position)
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

    fn drain(&mut self) -> impl Iterator<Item = Record> + use<> {
        let (values, mut start) = (Bytes::from(std::mem::take(&mut self.values)), 0);
        std::mem::take(&mut self.ready).into_iter().map(move |(mut record, end)| {
            record.value = (end > start).then(|| values.slice(start..end));
            start = end;
            record
        })
    }
}

impl KafkaWriter {
    /// Waits for the oldest messages until no more than `most` are under way.
    async fn confirm(&mut self, most: usize) -> Result<()> {
        while self.unconfirmed.len() > most
            && let Some(delivery) = self.unconfirmed.pop_front()
        {
            let _ = delivery.await.map_err(|error| self.session.explain(error))?;
        }
        Ok(())
    }

    async fn open_outlet(&mut self, Placement { table, .. }: &Placement) -> Result<Outlet> {
        let KafkaSession { cluster, routing, style, .. } = &self.session;
        let topic = routing.topic(&table.id);
        Ok(Outlet {
            encoder: Encoder::new(table, *style),
            spread: routing.spread(cluster.partitions(std::slice::from_ref(&topic)).await?[0]),
            topic,
            headers: routing.headers(&table.id),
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
        let header_bytes: usize =
            outlet.headers.iter().map(|(name, value)| name.len() + value.len() + 8).sum();
        let room = self
            .session
            .cluster
            .tuning
            .largest_message()
            .saturating_sub(OVERHEAD_BYTES + header_bytes);
        // An update's message has two rows.
        let room_for = |row| match batch.change(row).operation {
            Operation::UpdateBefore | Operation::UpdateAfter => room / 2,
            _ => room,
        };
        let (images, altered_values) = outlet.encoder.images(&batch.rows, room_for)?;

        outlet.now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis() as u64;
        for (change, image) in batch.changes().zip(images) {
            outlet.take(change, image);
        }
        for record in outlet.drain() {
            self.unconfirmed.push_back(self.session.send(record).await?);
        }
        self.confirm(MOST_UNCONFIRMED).await?;
        Ok(Written { altered_values })
    }

    async fn flush(&mut self) -> Result<()> {
        for outlet in self.outlets.values_mut() {
            outlet.settle();
            for record in outlet.drain() {
                self.unconfirmed.push_back(self.session.send(record).await?);
            }
        }
        self.confirm(0).await
    }
}
