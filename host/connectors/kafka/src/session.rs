//! One job's writing: its producer, and the commits of its checkpoint.

use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use millrace_model::{Position, Retractor, Session, StoredCheckpoint, Writer};

use crate::checkpoint;
use crate::cluster::Cluster;
use crate::routing::Routing;
use crate::style::Style;
use crate::writer::{KafkaWriter, Output};

pub(crate) struct KafkaSession {
    output: Output,
    /// A job that keeps no checkpoint needs no transaction, and so is not bound by their time limit.
    checkpoint_topic: Option<String>,
}

impl KafkaSession {
    /// Fences the job's earlier run, and ends that one's transaction.
    pub(crate) async fn open(
        cluster: Arc<Cluster>,
        routing: Arc<Routing>,
        style: Style,
        job: Option<&str>,
    ) -> Result<Self> {
        let checkpoint_topic = job.map(checkpoint::topic);
        if let Some(topic) = &checkpoint_topic {
            if cluster.partition_count(topic).await? == 0 {
                cluster.create_for_checkpoint(topic).await?;
            }
            // It stands for the topics that are yet to be made, which get the brokers' usual limit too.
            cluster.learn_limits(vec![topic.clone()]).await?;
        }
        let output = Output::open(cluster, routing, style, checkpoint_topic.as_deref()).await?;
        Ok(KafkaSession { output, checkpoint_topic })
    }

    fn new_writer(&self) -> Box<dyn Writer> {
        Box::new(KafkaWriter::new(self.output.clone()))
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
        Some(&mut self.output)
    }

    fn note_position(&mut self, position: &Position) {
        self.output.position = position.to_string();
    }

    async fn commit(&mut self, entries: &StoredCheckpoint) -> Result<()> {
        let Some(topic) = &self.checkpoint_topic else { return Ok(()) };
        let producer = self.output.producer().await?;
        for record in checkpoint::records(topic, entries) {
            producer.send(record).await?;
        }
        producer.commit().await
    }

    async fn close(self: Box<Self>) -> Result<()> {
        match self.checkpoint_topic {
            Some(_) => self.output.producer().await?.abort().await,
            None => Ok(()),
        }
    }
}
