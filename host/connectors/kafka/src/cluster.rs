//! The brokers, and what they say of their topics.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use millrace_model::{Diagnostic, Options};
use rdkafka::admin::{AdminClient, AdminOptions, ResourceSpecifier};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::{Offset, TopicPartitionList};

use crate::clients::{Clients, Events, Handle};
use crate::properties::{self, NewTopics, Tuning};

/// One request asks for the settings of this many topics, of which each has dozens.
const DESCRIBED_AT_ONCE: usize = 200;

pub(crate) struct Cluster {
    pub(crate) location: String,
    pub(crate) tuning: Tuning,
    pub(crate) clients: Clients,
    pub(crate) admin: Arc<Handle<AdminClient<Events>>>,
    pub(crate) new_topics: NewTopics,
    /// Asks for metadata, and for offsets that count open transactions.
    observer: Arc<Handle<BaseConsumer<Events>>>,
    /// Each topic's `max.message.bytes`; `None` if the user may not ask for it.
    limits: Mutex<HashMap<String, Option<usize>>>,
}

/// Whether only a change by the user can make the brokers answer otherwise.
pub(crate) fn is_lasting(code: Option<Code>) -> bool {
    use Code::*;
    code.is_some_and(|code| {
        matches!(
            code,
            TopicAuthorizationFailed
                | ClusterAuthorizationFailed
                | TransactionalIdAuthorizationFailed
                | InvalidTopic
                | InvalidPartitions
                | InvalidReplicationFactor
                | InvalidConfig
                | InvalidRecord
                | InvalidTransactionTimeout
                | PolicyViolation
                | TopicDeletionDisabled
                | UnsupportedCompressionType
                | UnsupportedFeature
                | UnsupportedForMessageFormat
                | UnsupportedVersion
        )
    })
}

/// The crate's own method leaves out the codes of admin requests.
pub(crate) fn code_of(error: &KafkaError) -> Option<Code> {
    match error {
        KafkaError::AdminOp(code) => Some(*code),
        other => other.rdkafka_error_code(),
    }
}

impl Cluster {
    pub(crate) async fn connect(options: &Options) -> Result<Self> {
        let (servers, tuning) = (properties::bootstrap_servers(options)?, Tuning::read(options)?);
        let new_topics = NewTopics::read(options)?;
        let addresses =
            Vec::from_iter(servers.iter().map(|(host, port)| format!("{host}:{port}"))).join(",");
        let (location, clients) =
            (format!("Kafka at {addresses}"), Clients::new(options, addresses)?);
        for (host, port) in &servers {
            millrace_net::admitted(host, *port)
                .await
                .map_err(|error| error.at(options.location()))?;
        }
        let observer = clients.open([("isolation.level", "read_uncommitted")]).await?;
        if let Some(why) = failure_to_reach(&observer, tuning.request_timeout).await? {
            return Err(Diagnostic::new(format!("cannot connect to {location}: {why}"))
                .help("check `properties.bootstrap.servers`, `properties.security.protocol` and the credentials")
                .at(options.location())
                .retryable()
                .into());
        }
        let admin = clients.open([("isolation.level", "read_committed")]).await?;
        Ok(Cluster {
            location,
            tuning,
            clients,
            admin,
            new_topics,
            observer,
            limits: Mutex::default(),
        })
    }

    pub(crate) fn refusal(&self, verb: &str, topic: &str, error: &KafkaError) -> Diagnostic {
        let (code, location) = (code_of(error), &self.location);
        let why = code.map_or_else(|| error.to_string(), |code| code.to_string());
        let refusal =
            Diagnostic::new(format!("cannot {verb} the topic {topic} in {location}: {why}"));
        match is_lasting(code) {
            true => refusal.help("check the user's rights, and the `topic.*` keys"),
            false => refusal.retryable(),
        }
    }

    pub(crate) fn admin_options(&self) -> AdminOptions {
        // librdkafka's limit.
        let timeout = Some(self.tuning.request_timeout.min(Duration::from_secs(3600)));
        AdminOptions::new().request_timeout(timeout).operation_timeout(timeout)
    }

    /// The number of partitions of one topic or of all, or else why the brokers do not tell.
    async fn metadata(&self, only: Option<String>) -> Result<HashMap<String, Result<i32, Code>>> {
        let timeout = self.tuning.request_timeout;
        let asked = self.observer.call(move |observer| {
            while observer.poll(Duration::ZERO).is_some() {}
            let metadata = observer.fetch_metadata(only.as_deref(), timeout)?;
            let topics = metadata.topics().iter().map(|topic| {
                let count = topic.partitions().len() as i32;
                (topic.name().to_owned(), topic.error().map_or(Ok(count), |code| Err(code.into())))
            });
            KafkaResult::Ok(topics.collect())
        });
        asked.await?.map_err(|error| anyhow::anyhow!("cannot reach {}: {error}", self.location))
    }

    pub(crate) async fn list(&self) -> Result<Vec<String>> {
        let mut topics = Vec::from_iter(self.metadata(None).await?.into_keys());
        topics.retain(|topic| !topic.starts_with("__"));
        topics.sort();
        Ok(topics)
    }

    /// How many each topic has; none if it does not exist.
    pub(crate) async fn partitions(&self, topics: &[String]) -> Result<Vec<i32>> {
        let found = match topics {
            [] => return Ok(Vec::new()),
            [only] => self.metadata(Some(only.clone())).await?,
            _ => self.metadata(None).await?,
        };
        let count = |topic: &String| match found.get(topic) {
            Some(Ok(count)) => Ok(*count),
            // The second is what a topic has while it is being made.
            None | Some(Err(Code::UnknownTopicOrPartition | Code::LeaderNotAvailable)) => Ok(0),
            Some(Err(code)) => {
                Err(self.refusal("look at", topic, &KafkaError::MetadataFetch(*code)).into())
            }
        };
        topics.iter().map(count).collect()
    }

    pub(crate) async fn partition_count(&self, topic: &str) -> Result<i32> {
        Ok(self.partitions(&[topic.into()]).await?[0])
    }

    /// Brokers learn of a change to their topics a moment after it is made.
    pub(crate) async fn wait_until(&self, topics: &[String], exist: bool) -> Result<()> {
        for _ in 0..600 {
            if self.partitions(topics).await?.iter().all(|count| (*count > 0) == exist) {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        bail!("{} is slow to show a change to its topics", self.location)
    }

    /// For each partition, from its first message to its end, open transactions included.
    pub(crate) async fn offsets(&self, topic: &str) -> Result<Vec<Range<i64>>> {
        let (count, timeout) = (self.partition_count(topic).await?, self.tuning.request_timeout);
        if count == 0 {
            return Ok(Vec::new());
        }
        let list = |bound: Offset| {
            let name = topic.to_owned();
            self.observer.call(move |observer| {
                let mut asked = TopicPartitionList::new();
                (0..count).try_for_each(|partition| {
                    asked.add_partition_offset(&name, partition, bound)
                })?;
                let mut offsets = vec![0; count as usize];
                for found in observer.offsets_for_times(asked, timeout)?.elements() {
                    found.error()?;
                    let unknown = KafkaError::MetadataFetch(Code::OffsetNotAvailable);
                    let offset = found.offset().to_raw().filter(|offset| *offset >= 0);
                    offsets[found.partition() as usize] = offset.ok_or(unknown)?;
                }
                Ok(offsets)
            })
        };
        let starts = self.read_patiently(topic, || list(Offset::Beginning)).await?;
        let ends = self.read_patiently(topic, || list(Offset::End)).await?;
        Ok(starts.into_iter().zip(ends).map(|(start, end)| start..end).collect())
    }

    /// For the first partition, from its first message to its first open transaction.
    pub(crate) async fn settled_offsets(&self, topic: &str) -> Result<Range<i64>> {
        let timeout = self.tuning.request_timeout;
        let ask = || {
            let topic = topic.to_owned();
            self.admin.call(move |admin| admin.inner().fetch_watermarks(&topic, 0, timeout))
        };
        self.read_patiently(topic, ask).await.map(|(start, end)| start..end)
    }

    /// A partition that is new, or that has just moved, is without its leader for a moment.
    async fn read_patiently<T, F: Future<Output = Result<KafkaResult<T>>>>(
        &self,
        topic: &str,
        ask: impl Fn() -> F,
    ) -> Result<T> {
        let started = Instant::now();
        loop {
            match ask().await? {
                Err(error)
                    if !is_lasting(code_of(&error))
                        && started.elapsed() < self.tuning.request_timeout =>
                {
                    tokio::time::sleep(Duration::from_millis(20)).await
                }
                answer => {
                    return answer.map_err(|error| self.refusal("read", topic, &error).into());
                }
            }
        }
    }

    pub(crate) async fn has_messages(&self, topic: &str) -> Result<bool> {
        Ok(self.offsets(topic).await?.iter().any(|offsets| !offsets.is_empty()))
    }

    pub(crate) fn limits(&self) -> MutexGuard<'_, HashMap<String, Option<usize>>> {
        self.limits.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds to [`Cluster::limits`] those of `topics`, which exist, that it lacks.
    pub(crate) async fn learn_limits(&self, mut topics: Vec<String>) -> Result<()> {
        topics.retain(|topic| !self.limits().contains_key(topic));
        topics.sort();
        topics.dedup();
        for topics in topics.chunks(DESCRIBED_AT_ONCE) {
            let resources =
                Vec::from_iter(topics.iter().map(|topic| ResourceSpecifier::Topic(topic)));
            let described = self.admin.describe_configs(&resources, &self.admin_options()).await;
            let described =
                described.map_err(|error| self.refusal("look at", &topics[0], &error))?;
            let limits = described.into_iter().map(|resource| {
                resource.ok()?.get("max.message.bytes")?.value.as_ref()?.parse().ok()
            });
            self.limits().extend(topics.iter().cloned().zip(limits));
        }
        Ok(())
    }
}

/// Asks for any topic, and gives up as soon as every broker has failed.
async fn failure_to_reach(
    observer: &Arc<Handle<BaseConsumer<Events>>>,
    timeout: Duration,
) -> Result<Option<String>> {
    let asked =
        observer.call(move |observer| observer.fetch_metadata(Some("millrace"), timeout).err());
    let cut_off = async {
        while !observer.context().reported().is_cut_off {
            tokio::time::sleep(Duration::from_millis(20)).await;
            while observer.poll(Duration::ZERO).is_some() {}
        }
    };
    let failure = tokio::select! {
        failure = asked => failure?.map(|error| error.to_string()),
        () = cut_off => Some("no broker answers".into()),
    };
    Ok(failure
        .map(|failure| observer.context().reported().broken_connection.take().unwrap_or(failure)))
}
