//! An HTTP endpoint as a sink. It gets each change at least once, in order for each key.
//!
//! ```text
//! change batch -> entries: each with its id, address and body -> writer: requests -> client: one request, with retries
//! ```
//!
//! The sink keeps nothing. Its checkpoint is in the job's folder or in another sink.

mod client;
mod entries;
mod settings;
mod template;
mod writer;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use millrace_model::{
    Capabilities, Connector, JobFacts, Options, Placement, Session, Sink, Spec, StoredCheckpoint,
    Table, Writer,
};

use self::client::Client;
use self::settings::Settings;
use self::writer::HttpWriter;

pub struct Http;

#[async_trait]
impl Connector<dyn Sink> for Http {
    fn spec(&self) -> Spec {
        settings::spec()
    }

    async fn connect(&self, options: &Options, job: &JobFacts) -> Result<Box<dyn Sink>> {
        let settings = Settings::read(options, job)?;
        let client = Client::new(options, settings.origin.clone(), job.pause.clone()).await?;
        Ok(Box::new(HttpSink {
            settings: settings.into(),
            client: client.into(),
            job: String::new(),
        }))
    }
}

/// It is its own session too.
#[derive(Clone)]
struct HttpSink {
    settings: Arc<Settings>,
    client: Arc<Client>,
    /// What keeps this job's ids apart from those of others.
    job: String,
}

#[async_trait]
impl Sink for HttpSink {
    fn location(&self) -> String {
        self.settings.location.clone()
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            delivers_early: true,
            borrows_checkpoints: true,
            commit_interval: Duration::from_secs(1),
            ..Capabilities::APPEND_ONLY
        }
    }

    fn design(&self, table: &Table) -> Result<Placement> {
        self.settings.check(table)?;
        Ok(Placement::new(table.in_unicode(), table.id.to_string(), vec![self.settings.describe()]))
    }

    async fn create(&mut self, _: &[Placement]) -> Result<()> {
        Ok(())
    }

    /// Each run of a `snapshot` job has ids of its own: a row may return to the values of an earlier one.
    async fn open(&mut self, job: Option<&str>) -> Result<Box<dyn Session>> {
        // A worker's name ends in its number, and a table keeps its ids when it passes to another.
        let job = job
            .and_then(|name| name.split('@').next())
            .map_or_else(|| uuid::Uuid::new_v4().to_string(), String::from);
        Ok(Box::new(HttpSink { job, ..self.clone() }))
    }
}

#[async_trait]
impl Session for HttpSink {
    async fn writer(&mut self) -> Result<Box<dyn Writer>> {
        Ok(Box::new(HttpWriter::new(self.settings.clone(), self.client.clone(), self.job.clone())))
    }

    async fn backfill_writers(&mut self, parallelism: usize) -> Result<Vec<Box<dyn Writer>>> {
        let mut writers = Vec::new();
        for _ in 0..parallelism {
            writers.push(self.writer().await?);
        }
        Ok(writers)
    }

    /// Whatever has been written has been answered.
    async fn commit(&mut self, _: &StoredCheckpoint) -> Result<()> {
        Ok(())
    }
}
