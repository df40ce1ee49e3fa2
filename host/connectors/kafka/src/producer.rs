//! Sends messages, in transactions if the job keeps a checkpoint.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use millrace_model::Diagnostic;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer as _, PurgeConfig};

use crate::clients::{Events, Handle};
use crate::cluster::{Cluster, code_of, is_lasting};
use crate::native;
use crate::properties::Tuning;

/// Between two looks at the client's queue.
const PAUSE: Duration = Duration::from_millis(1);
/// How long a flush waits before it looks for messages that have failed.
const FLUSH_TURN: Duration = Duration::from_millis(20);
/// An abort only spares readers the wait for the transaction's timeout, so a run does not linger for it.
const ABORT_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub(crate) struct Record<'a> {
    pub(crate) topic: &'a str,
    pub(crate) partition: i32,
    pub(crate) key: &'a [u8],
    /// `None` for a tombstone.
    pub(crate) value: Option<&'a [u8]>,
    pub(crate) headers: &'a [(String, String)],
}

pub(crate) struct Producer {
    cluster: Arc<Cluster>,
    client: Arc<Handle<BaseProducer<Events>>>,
    /// A topic's `max.message.bytes` holds for a whole batch, and librdkafka splits none that is refused.
    pub(crate) batch_bytes: usize,
}

impl Producer {
    /// With a `transactional_id`, it fences the earlier holder of that, and ends that one's transaction.
    pub(crate) async fn open(
        cluster: &Arc<Cluster>,
        transactional_id: Option<&str>,
    ) -> Result<Self> {
        let most = cluster.tuning.batch_bytes.min(cluster.tuning.largest_message());
        let batch_bytes = cluster.limits().values().flatten().copied().fold(most, usize::min);
        let tuning = cluster.tuning.with_batch_bytes(batch_bytes);
        let client = cluster.clients.open(tuning.producer(transactional_id)).await?;
        let producer = Producer { cluster: cluster.clone(), client, batch_bytes };
        if let Some(topic) = transactional_id.map(String::from) {
            let Tuning { request_timeout, delivery_timeout, .. } = tuning;
            let begun = producer.client.call(move |client| {
                // Without a connection, the next call would wait half a second before it looks again.
                client.client().fetch_metadata(Some(&topic), request_timeout)?;
                client.init_transactions(delivery_timeout)?;
                client.begin_transaction()
            });
            begun.await?.map_err(|error| producer.explain(error))?;
        }
        Ok(producer)
    }

    /// Waits only while the client's queue is full. A failure may show at the next flush.
    pub(crate) async fn send(&self, record: Record<'_>) -> Result<()> {
        while !self.enqueue(record)? {
            self.check_deliveries()?;
            tokio::time::sleep(PAUSE).await;
        }
        Ok(())
    }

    /// Says whether the queue had room.
    fn enqueue(
        &self,
        Record { topic, partition, key, value, headers }: Record<'_>,
    ) -> Result<bool> {
        let mut record = BaseRecord::to(topic).partition(partition).key(key);
        record.payload = value;
        record.headers = (!headers.is_empty()).then(|| {
            headers
                .iter()
                .fold(OwnedHeaders::new_with_capacity(headers.len()), |all, (key, value)| {
                    all.insert(Header { key, value: Some(value) })
                })
        });
        match self.client.send(record) {
            Ok(()) => Ok(true),
            Err((KafkaError::MessageProduction(Code::QueueFull), _)) => Ok(false),
            Err((error, _)) => self.check_deliveries().and(Err(self.explain(error))),
        }
    }

    /// Waits until the brokers have every message.
    pub(crate) async fn flush(&self) -> Result<()> {
        while !self.client.call(|producer| native::flush(producer.client(), FLUSH_TURN)).await? {
            self.check_deliveries()?;
        }
        self.check_deliveries()
    }

    /// Begins the next transaction too.
    pub(crate) async fn commit(&self) -> Result<()> {
        self.flush().await?;
        let timeout = self.cluster.tuning.delivery_timeout;
        let committed = self.client.call(move |client| {
            client.commit_transaction(timeout)?;
            client.begin_transaction()
        });
        committed.await?.map_err(|error| self.explain(error))
    }

    /// If this fails, the next run ends the transaction.
    pub(crate) async fn abort(&self) -> Result<()> {
        let aborted = self.client.call(|client| {
            client.purge(PurgeConfig::default().queue());
            let started = Instant::now();
            while client.in_flight_count() > 0 && started.elapsed() < ABORT_TIME {
                client.poll(PAUSE);
            }
            client.abort_transaction(ABORT_TIME)
        });
        aborted.await.map(drop)
    }

    fn check_deliveries(&self) -> Result<()> {
        self.client.poll(Duration::ZERO);
        let undelivered = self.client.context().reported().undelivered.clone();
        let Some((topic, error)) = undelivered else { return Ok(()) };
        if code_of(&error) != Some(Code::MessageSizeTooLarge) {
            return Err(self.explain(error).context(format!("cannot send to the topic {topic}")));
        }
        let refusal = Diagnostic::new(format!("the topic {topic} refuses a message as too large"));
        Err(match self.cluster.limits().get(&topic) {
            // Its limit has been lowered. The next attempt learns that, and so can name the row.
            Some(Some(_)) => refusal.retryable(),
            _ => refusal.help(
                "grant the user DESCRIBE_CONFIGS on the topic, or set `properties.max.request.size` to its `max.message.bytes`",
            ),
        }
        .into())
    }

    fn explain(&self, error: KafkaError) -> anyhow::Error {
        let (code, why) = match self.client.client().fatal_error() {
            Some((code, why)) => (Some(code), why),
            None => (code_of(&error), error.to_string()),
        };
        let refusal = Diagnostic::new(format!("cannot write to {}: {why}", self.cluster.location));
        let limit = self.cluster.tuning.transaction_timeout;
        match code {
            Some(Code::Fenced | Code::ProducerFenced | Code::InvalidProducerEpoch) => Diagnostic::taken_over()
                .help(format!("unless its transaction took over {limit:?}: then raise `properties.transaction.timeout.ms`, and the brokers' `transaction.max.timeout.ms`")),
            _ if is_lasting(code) => refusal.help("check `properties.*`, and the user's rights"),
            _ => refusal.retryable(),
        }
        .into()
    }
}
