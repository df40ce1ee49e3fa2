//! Creates, empties and deletes topics.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use millrace_model::Diagnostic;
use rdkafka::admin::{NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{Offset, TopicPartitionList};

use crate::cluster::Cluster;
use crate::properties::NewTopics;

/// Only closed segments are compacted, and each run reads the rest, so a checkpoint's are as small as
/// the cluster allows. Confluent Cloud's least is the second, and some services let no client choose.
const CHECKPOINT_SEGMENT_BYTES: [Option<&str>; 3] = [Some("4194304"), Some("52428800"), None];

const CREATE_ATTEMPTS: usize = 300;

/// A topic that the brokers have refused, and why.
type Refused = (String, Code);

impl Cluster {
    /// Those that are there stay as they are.
    pub(crate) async fn create(&self, topics: BTreeSet<String>) -> Result<()> {
        let (topics, limit) =
            (Vec::from_iter(topics), self.tuning.message_bytes.map(|bytes| bytes.to_string()));
        let settings = Vec::from_iter(limit.iter().map(|bytes| ("max.message.bytes", &**bytes)));
        self.create_with(topics, self.new_topics, &settings)
            .await?
            .map_err(|refused| self.creation_refusal(refused))
    }

    /// It has one partition, and keeps each key's last message for good.
    pub(crate) async fn create_for_checkpoint(&self, topic: &str) -> Result<()> {
        let shape = NewTopics { partitions: 1, ..self.new_topics };
        let mut created = Ok(());
        for bytes in CHECKPOINT_SEGMENT_BYTES {
            let mut settings = vec![("cleanup.policy", "compact")];
            settings.extend(bytes.map(|bytes| ("segment.bytes", bytes)));
            created = self.create_with(vec![topic.into()], shape, &settings).await?;
            if !matches!(created, Err((_, Code::PolicyViolation | Code::InvalidConfig))) {
                break;
            }
        }
        created.map_err(|refused| self.creation_refusal(refused))
    }

    fn creation_refusal(&self, (topic, code): Refused) -> anyhow::Error {
        self.refusal("create", &topic, &KafkaError::AdminOp(code)).into()
    }

    async fn create_with(
        &self,
        topics: Vec<String>,
        shape: NewTopics,
        settings: &[(&str, &str)],
    ) -> Result<Result<(), Refused>> {
        for _ in 0..CREATE_ATTEMPTS {
            let (existing, refused): (Vec<_>, Vec<_>) = self
                .try_create(&topics, shape, settings)
                .await?
                .into_iter()
                .partition(|(_, code)| *code == Code::TopicAlreadyExists);
            if let Some(refused) = refused.into_iter().next() {
                return Ok(Err(refused));
            }
            // A cluster with ZooKeeper says the same of a topic that it is still deleting.
            let existing = Vec::from_iter(existing.into_iter().map(|(topic, _)| topic));
            if !self.partitions(&existing).await?.contains(&0) {
                break;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        self.wait_until(&topics, true).await?;
        self.learn_limits(topics).await.map(Ok)
    }

    async fn try_create(
        &self,
        topics: &[String],
        shape: NewTopics,
        settings: &[(&str, &str)],
    ) -> Result<Vec<Refused>> {
        let Some(first) = topics.first() else { return Ok(Vec::new()) };
        let request = |NewTopics { partitions, replication }| async move {
            let designs = Vec::from_iter(topics.iter().map(|name| NewTopic {
                config: settings.into(),
                ..NewTopic::new(name, partitions, TopicReplication::Fixed(replication))
            }));
            self.admin.create_topics(&designs, &self.admin_options()).await
        };
        let results = match request(shape).await {
            Err(KafkaError::AdminOp(Code::UnsupportedFeature)) => {
                request(self.with_brokers_numbers(shape).await?).await
            }
            results => results,
        };
        let results = results.map_err(|error| self.refusal("create", first, &error))?;
        Ok(results.into_iter().filter_map(Result::err).collect())
    }

    /// Brokers before 2.4 fill in no number that a request leaves out.
    async fn with_brokers_numbers(&self, shape: NewTopics) -> Result<NewTopics> {
        let timeout = self.tuning.request_timeout;
        let broker = self.admin.call(move |admin| {
            admin
                .inner()
                .fetch_metadata(None, timeout)
                .map(|all| all.brokers().first().map(|broker| broker.id()))
        });
        let broker =
            ResourceSpecifier::Broker(broker.await??.context("the cluster has no broker")?);
        let described = self.admin.describe_configs(&[broker], &self.admin_options()).await?;
        let number = |given: i32, setting: &str| {
            let usual =
                || described.first()?.as_ref().ok()?.get(setting)?.value.as_ref()?.parse().ok();
            Some(given).filter(|given| *given != NewTopics::USUAL).or_else(usual).ok_or_else(|| {
                Diagnostic::new(format!("{} does not tell its `{setting}`", self.location))
                    .help("set `topic.partitions` and `topic.replication-factor`")
            })
        };
        Ok(NewTopics {
            partitions: number(shape.partitions, "num.partitions")?,
            replication: number(shape.replication, "default.replication.factor")?,
        })
    }

    pub(crate) async fn delete(&self, topic: &str) -> Result<()> {
        let refusal = |error| self.refusal("delete", topic, &error);
        let results =
            self.admin.delete_topics(&[topic], &self.admin_options()).await.map_err(refusal)?;
        self.limits().remove(topic);
        match results.into_iter().find_map(Result::err) {
            None | Some((_, Code::UnknownTopicOrPartition)) => {
                self.wait_until(&[topic.into()], false).await
            }
            Some((_, code)) => Err(refusal(KafkaError::AdminOp(code)).into()),
        }
    }

    pub(crate) async fn empty(&self, topic: &str) -> Result<()> {
        let mut ends = TopicPartitionList::new();
        for (partition, offsets) in (0..).zip(self.offsets(topic).await?) {
            ends.add_partition_offset(topic, partition, Offset::Offset(offsets.end))?;
        }
        if ends.count() == 0 {
            return Ok(());
        }
        let emptied = self.admin.delete_records(&ends, &self.admin_options()).await;
        let emptied = emptied.and_then(|all| all.elements().iter().try_for_each(|one| one.error()));
        emptied.map_err(|error| self.refusal("empty", topic, &error).into())
    }
}
