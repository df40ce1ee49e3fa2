//! The brokers, and what is done to their topics.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use krafka::admin::{ListOffsetsOptions, NewTopic, OffsetSpec, TopicPartition};
use krafka::consumer::{AutoOffsetReset, Consumer, IsolationLevel};
use krafka::error::ErrorCode;
use krafka::{Kafka, KrafkaError};
use millrace_model::{AnyKey, Confinement, Diagnostic, Key, Options};

use crate::client::{self, Tuning};
use crate::gate;

const PARTITIONS: Key<i32> = Key::number("topic.partitions", 1..=100_000);
const REPLICATION: Key<i16> = Key::number("topic.replication-factor", 1..=i16::MAX as i64);

#[derive(Clone)]
pub(crate) struct Cluster {
    pub(crate) kafka: Kafka,
    pub(crate) location: String,
    pub(crate) tuning: Tuning,
    /// Of new topics. -1 leaves it to the brokers.
    partitions: i32,
    replication: i16,
}

fn is_unknown(error: &KrafkaError) -> bool {
    matches!(
        error,
        KrafkaError::UnknownTopic { .. }
            | KrafkaError::Broker { code: ErrorCode::UnknownTopicOrPartition, .. }
    )
}

impl Cluster {
    pub(crate) const KEYS: &[&dyn AnyKey] = &[&PARTITIONS, &REPLICATION];

    pub(crate) async fn connect(options: &Options) -> Result<Self> {
        let (servers, tuning) = (client::bootstrap_servers(options)?, Tuning::read(options)?);
        let partitions = PARTITIONS.given(options)?.unwrap_or(-1);
        let replication = REPLICATION.given(options)?.unwrap_or(-1);
        let addresses =
            Vec::from_iter(servers.iter().map(|(host, port)| format!("{host}:{port}"))).join(",");
        let (location, mut builder) =
            (format!("Kafka at {addresses}"), client::connection(options, &addresses)?);
        for (host, port) in &servers {
            millrace_net::admitted(host, *port)
                .await
                .map_err(|error| error.at(options.location()))?;
        }
        if Confinement::current().is_some() {
            builder = builder.proxy(gate::open().await?);
        }
        let kafka = builder.connect().await.map_err(|error| {
            Diagnostic::new(format!("cannot connect to {location}: {error}"))
                .help("check `properties.bootstrap.servers`, `properties.security.protocol` and the credentials")
                .at(options.location())
                .retryable()
        })?;
        Ok(Cluster { kafka, location, tuning, partitions, replication })
    }

    pub(crate) async fn list(&self) -> Result<Vec<String>> {
        let mut topics = self.kafka.admin().list_topics(Default::default()).await?;
        topics.retain(|topic| !topic.starts_with("__"));
        Ok(topics)
    }

    /// How many each topic has; none if it does not exist.
    pub(crate) async fn partitions(&self, topics: &[String]) -> Result<Vec<i32>> {
        if topics.is_empty() {
            return Ok(Vec::new());
        }
        let found = self
            .kafka
            .admin()
            .describe_topics(BTreeSet::from_iter(topics), Default::default())
            .await?;
        let count = |topic: &String| match found.get(topic) {
            Some(Ok(metadata)) => Ok(metadata.partitions.len() as i32),
            Some(Err(error)) if !is_unknown(error) => {
                Err(self.refusal("look at", topic, error).into())
            }
            _ => Ok(0),
        };
        topics.iter().map(count).collect()
    }

    fn refusal(&self, verb: &str, topic: &str, error: &KrafkaError) -> Diagnostic {
        let refusal = Diagnostic::new(format!(
            "cannot {verb} the topic {topic} in {}: {error}",
            self.location
        ));
        if error.is_retriable() {
            refusal.retryable()
        } else {
            refusal.help("check the user's rights, and the `topic.*` keys")
        }
    }

    /// Brokers learn of a change to their topics a moment after it is made.
    async fn wait_until(&self, topics: &[String], exist: bool) -> Result<()> {
        for _ in 0..600 {
            if self.partitions(topics).await?.iter().all(|count| (*count > 0) == exist) {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        bail!("{} is slow to show a change to its topics", self.location)
    }

    /// Those that are there stay as they are. Progress has one partition, and is kept for good.
    pub(crate) async fn create(
        &self,
        topics: BTreeSet<String>,
        are_for_progress: bool,
    ) -> Result<()> {
        if topics.is_empty() {
            return Ok(());
        }
        let design = |name: &String| -> Result<_> {
            let mut topic = NewTopic::new(
                name,
                if are_for_progress { 1 } else { self.partitions },
                self.replication,
            )?;
            if are_for_progress {
                // Only closed segments are compacted, and each run reads the rest.
                topic = topic
                    .with_config("cleanup.policy", "compact")
                    .with_config("segment.bytes", (4 << 20).to_string());
            } else if let Some(bytes) = self.tuning.message_bytes {
                topic = topic.with_config("max.message.bytes", bytes.to_string());
            }
            Ok(topic)
        };
        let designs = topics.iter().map(design).collect::<Result<Vec<_>>>()?;
        for (topic, result) in self.kafka.admin().create_topics(designs, Default::default()).await?
        {
            match result {
                Ok(()) | Err(KrafkaError::Broker { code: ErrorCode::TopicAlreadyExists, .. }) => {}
                Err(error) => return Err(self.refusal("create", &topic, &error).into()),
            }
        }
        self.wait_until(&Vec::from_iter(topics), true).await
    }

    pub(crate) async fn delete(&self, topic: &str) -> Result<()> {
        let results = self.kafka.admin().delete_topics([topic], Default::default()).await?;
        match results.into_values().filter_map(Result::err).find(|error| !is_unknown(error)) {
            Some(error) => Err(self.refusal("delete", topic, &error).into()),
            None => self.wait_until(&[topic.into()], false).await,
        }
    }

    /// For each partition, from its first message to its end, or with `is_settled` to its first open transaction.
    pub(crate) async fn offsets(&self, topic: &str, is_settled: bool) -> Result<Vec<Range<i64>>> {
        let (count, admin) = (self.partitions(&[topic.into()]).await?[0], self.kafka.admin());
        let mut bounds = Vec::new();
        for spec in [OffsetSpec::Earliest, OffsetSpec::Latest].into_iter().filter(|_| count > 0) {
            let asked = (0..count).map(|partition| (TopicPartition::new(topic, partition), spec));
            let mut found = admin
                .list_offsets(asked, ListOffsetsOptions::default().read_committed(is_settled))
                .await?;
            for partition in 0..count {
                let listed = found
                    .remove(&TopicPartition::new(topic, partition))
                    .context("a partition has no offset")?;
                bounds.push(listed.map_err(|error| self.refusal("read", topic, &error))?.offset);
            }
        }
        let (starts, ends) = bounds.split_at(count as usize);
        Ok(starts.iter().zip(ends).map(|(start, end)| *start..*end).collect())
    }

    /// Reads committed messages, from the earliest on.
    pub(crate) async fn consumer(&self) -> Result<Consumer> {
        let builder =
            self.kafka.consumer_without_group().metrics_push(false).enable_auto_commit(false);
        let builder = builder
            .isolation_level(IsolationLevel::ReadCommitted)
            .auto_offset_reset(AutoOffsetReset::Earliest);
        Ok(builder.fetch_max_wait(Duration::from_millis(10)).build().await?)
    }

    pub(crate) async fn has_messages(&self, topic: &str) -> Result<bool> {
        Ok(self.offsets(topic, false).await?.iter().any(|offsets| !offsets.is_empty()))
    }

    pub(crate) async fn empty(&self, topic: &str) -> Result<()> {
        let ends = (0..)
            .zip(self.offsets(topic, false).await?)
            .map(|(partition, offset)| (TopicPartition::new(topic, partition), offset.end));
        let results = self.kafka.admin().delete_records(ends, Default::default()).await?;
        results
            .into_values()
            .try_for_each(|result| result.map(drop))
            .map_err(|error| self.refusal("empty", topic, &error).into())
    }
}
