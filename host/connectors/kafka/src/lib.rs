//! Kafka as a sink. A table's changes are messages in Debezium's or Canal's JSON, and a job's
//! progress is in a topic of its own, written in the same transaction.

mod checkpoint;
mod clients;
mod cluster;
mod live_rows;
mod native;
mod producer;
mod properties;
mod reader;
mod retraction;
mod routing;
mod sasl;
mod session;
mod style;
mod tls;
mod topics;
mod writer;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use async_trait::async_trait;
use millrace_model::{
    Alteration, Browse, Capabilities, Catalog, CheckpointStore, ConnectionKeys, Connector,
    Diagnostic, JobFacts, OptionKind, Options, Outline, Placement, Session, Sink, Spec,
    StoredCheckpoint, Table, TableId,
};

use self::cluster::Cluster;
use self::routing::Routing;
use self::session::KafkaSession;
use self::style::{Style, Truncations};

const NEEDLESS: [(&str, &str); 1] =
    [("sink.delivery-guarantee", "a job that reads the binlog writes each change once")];

pub struct Kafka;

#[async_trait]
impl Connector<dyn Sink> for Kafka {
    fn spec(&self) -> Spec {
        properties::spec()
            .with_typed(&[Routing::KEYS, &Style::keys()].concat())
            .with(OptionKind::Plain, &NEEDLESS.map(|(key, _)| key))
            .with(OptionKind::Secret, &[routing::HEADERS])
            .asking(&[(properties::SERVERS, "127.0.0.1:9092")])
            .with_connection(ConnectionKeys::Any)
    }

    async fn connect(&self, options: &Options, job: &JobFacts) -> Result<Box<dyn Sink>> {
        Ok(Box::new(KafkaSink::connect(options, job).await?))
    }
}

struct KafkaSink {
    cluster: Arc<Cluster>,
    routing: Arc<Routing>,
    style: Style,
    checkpoints: checkpoint::Cache,
}

impl KafkaSink {
    async fn connect(options: &Options, job: &JobFacts) -> Result<Self> {
        options.needless(&NEEDLESS).iter().for_each(|note| tracing::warn!("{note}"));
        let (routing, style) = (Routing::read(options)?.into(), Style::read(options, job)?);
        let cluster = Cluster::connect(options).await?.into();
        Ok(KafkaSink { cluster, routing, style, checkpoints: Default::default() })
    }

    fn topics(&self, tables: &[TableId]) -> Vec<String> {
        tables.iter().map(|id| self.routing.topic(id)).collect()
    }
}

#[async_trait]
impl Sink for KafkaSink {
    fn location(&self) -> String {
        self.cluster.location.clone()
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            commit_interval: Duration::from_millis(100),
            longest_transaction: Some(self.cluster.tuning.transaction_timeout / 4),
            marks_truncations: self.style.truncations == Truncations::Marker,
            retracts: true,
            history: Some("the topic"),
            ..Capabilities::APPEND_ONLY
        }
    }

    fn design(&self, table: &Table) -> Result<Placement> {
        let topic = self.routing.topic(&table.id);
        if topic.len() > routing::LONGEST_TOPIC {
            let message = format!("{} is too long for the name of a topic", table.id);
            return Err(Diagnostic::new(message).help("give it another name with a route").into());
        }
        let name = self
            .routing
            .shared_topic(&table.id)
            .map_or(topic.clone(), |_| format!("{} in {topic}", table.id));
        Ok(Placement::new(
            table.in_unicode(),
            name,
            vec![format!("topic {topic}, in {}", self.style.format.name())],
        ))
    }

    async fn create(&mut self, placements: &[Placement]) -> Result<()> {
        let missing = placements
            .iter()
            .filter(|placement| !placement.exists)
            .map(|placement| self.routing.topic(&placement.table.id));
        self.cluster.create(missing.collect()).await
    }

    async fn open(&mut self, job: Option<&str>) -> Result<Box<dyn Session>> {
        Ok(Box::new(
            KafkaSession::open(self.cluster.clone(), self.routing.clone(), self.style.clone(), job)
                .await?,
        ))
    }

    fn catalog(&mut self) -> Option<&mut dyn Catalog> {
        Some(self)
    }

    fn checkpoints(&mut self) -> Option<&mut dyn CheckpointStore> {
        Some(self)
    }
}

#[async_trait]
impl Browse for KafkaSink {
    async fn list(&mut self) -> Result<BTreeMap<String, Vec<String>>> {
        let mut databases = BTreeMap::<_, Vec<_>>::new();
        for topic in
            self.cluster.list().await?.iter().filter(|topic| !topic.starts_with(checkpoint::PREFIX))
        {
            let (database, table) = topic.split_once('.').unwrap_or(("", topic));
            databases.entry(database.into()).or_default().push(table.into());
        }
        Ok(databases)
    }

    /// A topic has no columns.
    async fn outline(&mut self, table: &TableId) -> Result<Option<Outline>> {
        Ok(self.exist(std::slice::from_ref(table)).await?[0].then(Outline::default))
    }
}

#[async_trait]
impl Catalog for KafkaSink {
    async fn exist(&mut self, tables: &[TableId]) -> Result<Vec<bool>> {
        let topics = self.topics(tables);
        let counts = self.cluster.partitions(&topics).await?;
        // The session's producer must know them before it is made.
        let existing = topics.into_iter().zip(&counts).filter(|(_, count)| **count > 0);
        self.cluster.learn_limits(existing.map(|(topic, _)| topic).collect()).await?;
        Ok(counts.iter().map(|count| *count > 0).collect())
    }

    /// What a shared topic holds may be other tables'.
    async fn have_rows(&mut self, tables: &[TableId]) -> Result<Vec<bool>> {
        let mut answers = Vec::new();
        for id in tables {
            answers.push(
                self.routing.shared_topic(id).is_none()
                    && self.cluster.has_messages(&self.routing.topic(id)).await?,
            );
        }
        Ok(answers)
    }

    async fn check(&mut self, steps: &[Alteration]) -> Result<()> {
        for step in steps {
            let problem = match (step, self.routing.shared_topic(step.table())) {
                (Alteration::ClearPartition { .. }, _) => {
                    "a topic has no partitions by value".into()
                }
                (_, Some(topic)) => format!("other tables may share its topic {topic}"),
                _ => continue,
            };
            let message =
                format!("cannot replace {} in {}: {problem}", step.table(), self.location());
            return Err(Diagnostic::new(message)
                .help("use `save-mode: keep-schema-and-data`")
                .into());
        }
        Ok(())
    }

    async fn alter(&mut self, alteration: &Alteration) -> Result<()> {
        self.check(std::slice::from_ref(alteration)).await?;
        match alteration {
            Alteration::Drop(id) => self.cluster.delete(&self.routing.topic(id)).await,
            Alteration::Clear { table, shard: None } => {
                self.cluster.empty(&self.routing.topic(table)).await
            }
            _ => bail!("topics are only appended to"),
        }
    }
}

#[async_trait]
impl CheckpointStore for KafkaSink {
    async fn checkpoint(&mut self, job: &str) -> Result<StoredCheckpoint> {
        checkpoint::read(&self.cluster, job, &mut self.checkpoints).await
    }
}
