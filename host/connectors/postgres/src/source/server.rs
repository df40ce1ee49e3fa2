//! What the source, its snapshots and the reader of its log share of one database.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use millrace_model::{Diagnostic, JobFacts};
use serde::Deserialize;

use super::position::WalPosition;
use super::publication::Publisher;
use super::session::{Parameter, Session};
use super::settings::Settings;
use super::slots::{START_OVER, Slots};
use super::watch::Watch;
use super::wire::{Mode, Wire};
use crate::sql::DATABASE_IDENTITY;

const OLDEST_VERSION: u32 = 14;
/// A record that no commit follows may stay in memory for a long time.
const FLUSH_WAIT: Duration = Duration::from_millis(20);
const IDLE_WIRE_TIME: Duration = Duration::from_secs(5);
const FLUSH_POLL: Duration = Duration::from_millis(2);

#[derive(Deserialize)]
pub(super) struct Facts {
    pub(super) version: u32,
    pub(super) system: i64,
    pub(super) identity: String,
    pub(super) is_standby: bool,
    pub(super) has_synchronous_standbys: bool,
}

pub(super) struct Server {
    pub(super) settings: Arc<Settings>,
    pub(super) facts: Facts,
    /// It is never left in a transaction.
    pub(super) session: Session,
    pub(super) watch: Watch,
    pub(super) slots: Slots,
    /// For large transactions.
    pub(super) folder: Arc<Path>,
    /// Each with when it was given back.
    idle_wires: Mutex<Vec<(Instant, Wire)>>,
}

impl Server {
    pub(super) async fn connect(settings: Settings, job: &JobFacts) -> Result<Self> {
        let (session, settings) = (Session::open(&settings.endpoint).await?, Arc::new(settings));
        let facts = format!(
            "json_build_object('version', current_setting('server_version_num')::int / 10000, 'system', (pg_control_system()).system_identifier, \
             'identity', {DATABASE_IDENTITY}, 'is_standby', pg_is_in_recovery(), 'has_synchronous_standbys', current_setting('synchronous_standby_names') <> '')"
        );
        let facts: Facts = session.value(&facts, Parameter::None).await?;
        let too_old = format!(
            "{} is version {}, and a source must be {OLDEST_VERSION} or later",
            settings.endpoint, facts.version
        );
        ensure!(
            facts.version >= OLDEST_VERSION,
            Diagnostic::new(too_old).help("upgrade the server")
        );
        Ok(Server {
            watch: Watch::open(settings.clone(), facts.version, facts.is_standby).await?,
            slots: Slots {
                stem: settings.slot.clone(),
                worker: job.worker,
                has_failover: facts.version >= 17,
            },
            folder: job.folder.clone().into(),
            idle_wires: Mutex::default(),
            settings,
            facts,
            session,
        })
    }

    pub(super) fn position(&self, lsn: u64) -> WalPosition {
        WalPosition::new(self.facts.system, lsn)
    }

    pub(super) fn publisher(&self) -> Publisher<'_> {
        Publisher {
            session: &self.session,
            name: &self.settings.publication,
            server_version: self.facts.version,
        }
    }

    pub(super) fn dropped_publication(&self) -> Diagnostic {
        let message = format!(
            "the publication {} is gone from {}, so the log lacks changes",
            self.settings.publication, self.settings.endpoint
        );
        Diagnostic::new(message).help(START_OVER)
    }

    /// After all DDL that the watch knows of. It waits until that much is on disk, since the server
    /// sends no more, and a crash would lose the rest.
    pub(super) async fn log_end(&self) -> Result<WalPosition> {
        self.watch.look_at(&[]).await?;
        let (end, mut flushed) = self.session.log_ends().await?;
        let mut nudge_at = Some(Instant::now() + FLUSH_WAIT);
        while flushed < end {
            // The commit of an empty transaction has the server write its log.
            if nudge_at.take_if(|time| Instant::now() >= *time).is_some() {
                self.session.execute("SELECT pg_current_xact_id()").await?;
            }
            tokio::time::sleep(FLUSH_POLL).await;
            flushed = self.session.log_ends().await?.1;
        }
        Ok(self.position(end))
    }

    /// In microseconds since 1970.
    pub(super) async fn now(&self) -> Result<i64> {
        self.session
            .value("(extract(epoch FROM clock_timestamp()) * 1000000)::int8", Parameter::None)
            .await
    }

    /// For queries. One that is given back must be in no transaction.
    pub(super) async fn wire(&self) -> Result<Wire> {
        let idle = self.idle_wires.lock().unwrap_or_else(PoisonError::into_inner).pop();
        match idle {
            Some((_, wire)) => Ok(wire),
            None => Wire::open(&self.settings.endpoint, Mode::Queries).await,
        }
    }

    pub(super) fn give_back(&self, wire: Wire) {
        self.idle_wires.lock().unwrap_or_else(PoisonError::into_inner).push((Instant::now(), wire));
    }

    /// The rounds of a backfill follow each other sooner than that.
    pub(super) fn close_idle_wires(&self) {
        self.idle_wires
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .retain(|(since, _)| since.elapsed() < IDLE_WIRE_TIME);
    }
}
