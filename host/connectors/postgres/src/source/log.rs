//! The source's side of the log: what the server keeps for the job, where a run may start, and the
//! stream that a reader gets.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use millrace_model::{Diagnostic, ErrorKind, Position, Retention, Rewind, StartPosition, TableId};
use pgwire_replication::Lsn;

use super::checks;
use super::position::{WalPosition, parse_lsn};
use super::publication::{self, await_writers};
use super::reader::LogReader;
use super::replication::{Event, Feedback, Replication};
use super::server::Server;
use super::session::SEGMENT_HEADER;
use super::slots::{self, POLL, RELEASE_TIME, START_OVER, Slot};
use super::wire::{Mode, Wire};
use crate::sql::{QUOTE, string};

const MEASURING_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Log {
    server: Arc<Server>,
    /// This process holds the job's leases, and so may read its slot and move it on.
    is_for_run: bool,
    /// The job goes on from a stored position, so a new slot would not do.
    resumes: bool,
    /// The run starts or ends at a position that the user has named.
    has_located: bool,
    /// No transaction from before this process read the log can still be invisible.
    has_awaited_writers: bool,
    /// The selected tables that were not published when the job was planned.
    unpublished: Vec<TableId>,
    /// A connection with a temporary copy of the job's slot.
    held: Option<(Wire, Slot)>,
    feedback: Option<Arc<Feedback>>,
    retention: Option<(Instant, Retention)>,
}

impl Log {
    pub(super) fn new(server: Arc<Server>) -> Self {
        let (is_for_run, resumes, has_located, unpublished, held, feedback, retention) =
            Default::default();
        let has_awaited_writers = !server.facts.has_synchronous_standbys;
        Log {
            server,
            is_for_run,
            resumes,
            has_located,
            has_awaited_writers,
            unpublished,
            held,
            feedback,
            retention,
        }
    }

    pub(super) async fn check(&mut self, tables: &[TableId]) -> Result<()> {
        checks::check_log(&self.server, tables).await?;
        let view = self.server.watch.look_at(tables).await?;
        self.unpublished =
            publication::unpublished(&view, tables).iter().map(|table| table.id.clone()).collect();
        Ok(())
    }

    /// The job's slot, if it still has its log.
    async fn slot(&self) -> Result<Slot> {
        let Server { slots, session, settings, .. } = &*self.server;
        let problem = match slots.find(session).await? {
            Some(slot) if !slot.is_lost => return Ok(slot),
            Some(slot) => format!(
                "the replication slot {} in {} is lost: the server has removed log that the job has not read, as `max_slot_wal_keep_size` lets it",
                slot.name, settings.endpoint
            ),
            None => format!(
                "{} has no replication slot {}: it has been dropped, or the server has been restored or replaced",
                settings.endpoint,
                slots.own_name()
            ),
        };
        Err(Diagnostic::new(problem).help(START_OVER).into())
    }

    pub(super) async fn resume(&mut self, position: &WalPosition) -> Result<()> {
        let server = &self.server;
        let refusal = |what: &str| {
            Diagnostic::new(format!(
                "the job has read up to {position}, but {} {what}",
                server.settings.endpoint
            ))
            .help(START_OVER)
        };
        ensure!(
            position.system == server.facts.system,
            refusal("is another cluster than the one that it has read")
        );
        ensure!(
            position.lsn <= server.session.log_ends().await?.0,
            refusal("has less log than that: it has been restored")
        );
        self.slot().await?;
        ensure!(
            server.watch.look_at(&[]).await?.catalog.publication.is_some(),
            server.dropped_publication()
        );
        self.resumes = true;
        Ok(())
    }

    /// See [`millrace_model::Source::keep_log`].
    pub(super) async fn keep(
        &mut self,
        tables: &[TableId],
        start: Option<&WalPosition>,
    ) -> Result<bool> {
        let server = self.server.clone();
        let (publisher, lock) = (
            server.publisher(),
            format!("hashtext('millrace publishes'), hashtext({})", string(&server.slots.stem)),
        );
        server.session.execute(&format!("SELECT pg_advisory_lock({lock})")).await?;
        let preparing = async {
            let view = server.watch.look_at(tables).await?;
            checks::check_logged(&view, tables)?;
            ensure!(
                view.catalog.publication.is_some() || !self.resumes && !self.is_for_run,
                server.dropped_publication()
            );
            let has_published = publisher.publish(&view, tables).await?;
            if self.resumes {
                self.slot().await?;
            }
            // The publication must be older than the slot, which reads the catalog as it was at each change.
            let is_new = !self.is_for_run
                && server.slots.create(&server.session, &server.settings.endpoint).await?;
            Ok((has_published, is_new))
        };
        let prepared = preparing.await;
        server.session.execute(&format!("SELECT pg_advisory_unlock({lock})")).await?;
        let (has_published, is_new) = prepared?;
        match has_published {
            true => await_writers(&server.session, "TRUE").await?,
            false => publisher.await_earlier_writers().await?,
        }
        self.is_for_run = true;
        if let Some(start) = start.filter(|_| !is_new) {
            let Slot { name, confirmed, .. } = self.slot().await?;
            if let Some(confirmed) = confirmed.filter(|confirmed| *confirmed > start.lsn) {
                let message = format!(
                    "the job needs the log from {start} on, but the replication slot {name} has moved on to {}",
                    Lsn(confirmed)
                );
                let help = format!(
                    "{START_OVER}; for a table that is selected again, name just that one. No two jobs can share a `slot.name`"
                );
                bail!(Diagnostic::new(message).help(help));
            }
        }
        Ok(has_published || is_new)
    }

    pub(super) async fn release(&mut self) -> Result<Vec<String>> {
        self.close().await;
        let server = &self.server;
        let slots = server.slots.drop_all(&server.session).await?.into_iter();
        let mut dropped = Vec::from_iter(slots.map(|name| format!("the replication slot {name}")));
        let name = &server.settings.publication;
        // A publication that the user has named may serve other jobs too.
        if *name == server.slots.stem
            && server
                .watch
                .look_at(&[])
                .await?
                .catalog
                .publication
                .as_ref()
                .is_some_and(publication::is_ours)
        {
            server.session.execute(&format!("DROP PUBLICATION {}", QUOTE.name(name))).await?;
            dropped.push(format!("the publication {name}"));
        }
        Ok(dropped)
    }

    pub(super) async fn hold(&mut self) -> Result<()> {
        let (mut slot, mut wire) = (
            self.slot().await?,
            Wire::open(&self.server.settings.endpoint, Mode::Replication).await?,
        );
        let copy = |name: &str| {
            format!(
                "SELECT lsn FROM pg_copy_logical_replication_slot({}, '{name}', true)",
                string(&slot.name)
            )
        };
        let (name, answer) = slots::temporary(&mut wire, copy).await?;
        (slot.name, slot.confirmed) =
            (name, answer.first().and_then(|lsn| parse_lsn(lsn.as_ref()?)));
        self.held = Some((wire, slot));
        Ok(())
    }

    /// A connection with a copy of the job's slot, which leaves the slot itself to a run.
    async fn copy_of_slot(&mut self) -> Result<(Wire, Slot)> {
        if self.held.is_none() {
            self.hold().await?;
        }
        self.held.take().context("the job has no slot")
    }

    async fn start(&self, wire: Wire, slot: &Slot, lsn: u64) -> Result<Replication> {
        Replication::start(
            wire,
            (&slot.name, &self.server.settings.publication),
            lsn,
            self.server.folder.clone(),
        )
        .await
    }

    pub(super) async fn reader(&mut self, start: &WalPosition) -> Result<LogReader> {
        self.feedback = None;
        let (wire, slot) = match self.is_for_run {
            true => (
                Wire::open(&self.server.settings.endpoint, Mode::Replication).await?,
                self.slot().await?,
            ),
            false => self.copy_of_slot().await?,
        };
        let (lsn, expected) = LogReader::first_lsn(start, slot.confirmed.unwrap_or(0));
        let replication = self.start(wire, &slot, lsn).await?;
        if self.is_for_run {
            // Only now can nobody else move the slot on.
            let confirmed = self.slot().await?.confirmed;
            ensure!(
                confirmed == slot.confirmed,
                Diagnostic::new(format!(
                    "another reader has moved the replication slot {} on",
                    slot.name
                ))
                .with_kind(ErrorKind::StalePlan)
            );
            self.feedback = Some(replication.feedback.clone());
        }
        Ok(LogReader::new(self.server.clone(), replication, start, expected, self.is_for_run))
    }

    pub(super) async fn await_visible(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.has_awaited_writers, true) {
            await_writers(&self.server.session, "TRUE").await?;
        }
        self.server.watch.lock().await.await_committed().await
    }

    /// The server does not say which running transactions have committed. So this is where the
    /// reader is, which knows those before it; or else it waits for all that are writing.
    pub(super) async fn visible_position(&mut self) -> Result<WalPosition> {
        let read_to = self.server.watch.lock().await.read_to.clone();
        if let Some(position) = read_to.filter(|_| self.feedback.is_some() && !self.has_located) {
            return self.await_visible().await.map(|()| position);
        }
        let end = self.server.log_end().await?;
        if self.is_for_run {
            await_writers(&self.server.session, "TRUE").await?;
            self.has_awaited_writers = true;
        }
        Ok(end)
    }

    pub(super) async fn acknowledge(&self, position: &WalPosition) -> Result<()> {
        match &self.feedback {
            Some(feedback) => feedback.acknowledge(position.lsn).await,
            None => Ok(()),
        }
    }

    /// A connection that just closed could lose its last acknowledgement.
    pub(super) async fn close(&mut self) {
        let Some(feedback) = self.feedback.take() else { return };
        let is_behind = |slot: Slot| slot.confirmed < Some(feedback.acknowledged());
        let taken = async {
            while self.slot().await.is_ok_and(is_behind) {
                tokio::time::sleep(POLL / 10).await;
            }
        };
        let _ = tokio::time::timeout(RELEASE_TIME / 10, taken).await;
    }

    /// Of all workers' slots.
    pub(super) async fn retention(&mut self) -> Result<Retention> {
        if let Some((_, retention)) =
            self.retention.filter(|(measured, _)| measured.elapsed() < MEASURING_INTERVAL)
        {
            return Ok(retention);
        }
        let slots = self.server.slots.all(&self.server.session).await?;
        let bytes = |count: i64| count.max(0) as u64;
        let retention = Retention {
            retained_bytes: slots.iter().map(|slot| bytes(slot.retained_bytes.unwrap_or(0))).max(),
            remaining_bytes: slots.iter().filter_map(|slot| slot.safe_wal_size).map(bytes).min(),
            period: None,
        };
        self.retention = Some((Instant::now(), retention));
        Ok(retention)
    }

    /// Before the first transaction that has committed at `time` or later, and whether the log still
    /// has one before that.
    async fn find_time(&mut self, time: i64) -> Result<(u64, bool)> {
        let now: i64 = self.server.now().await?;
        ensure!(
            time <= now,
            Diagnostic::new("that time has not come yet on the source's clock")
                .with_kind(ErrorKind::Early)
        );
        let (end, (wire, slot)) = (self.server.log_end().await?.lsn, self.copy_of_slot().await?);
        let (mut replication, mut has_earlier) = (self.start(wire, &slot, 0).await?, false);
        loop {
            match replication.next(MEASURING_INTERVAL).await? {
                Some(Event::Transaction(transaction)) if transaction.time >= time => {
                    return Ok((transaction.commit_lsn.min(end), has_earlier));
                }
                Some(Event::Transaction(_)) => has_earlier = true,
                Some(Event::Reached(lsn)) if lsn >= end => return Ok((end, has_earlier)),
                _ => {}
            }
        }
    }

    async fn acknowledged(&self) -> Result<u64> {
        let Server { slots, session, settings, .. } = &*self.server;
        let help = "name the slot and the publication that have been in use with `slot.name` and `publication.name`, or copy the tables with `scan.startup.mode: initial`";
        let refusal = |problem: String| {
            Diagnostic::new(format!("there is no committed offset to start at: {problem}"))
                .help(help)
        };
        let slot =
            slots.find(session).await?.filter(|slot| !slot.is_lost).and_then(|slot| slot.confirmed);
        let confirmed = slot.with_context(|| {
            refusal(format!(
                "{} has no usable replication slot {}",
                settings.endpoint,
                slots.own_name()
            ))
        })?;
        match self.unpublished.first() {
            Some(id) => {
                Err(refusal(format!("the publication {} does not have {id}", settings.publication))
                    .into())
            }
            None => Ok(confirmed),
        }
    }
}

#[async_trait]
impl Rewind for Log {
    async fn locate(&mut self, wanted: &StartPosition) -> Result<Position> {
        self.has_located |= *wanted != StartPosition::Acknowledged;
        let lsn = match wanted {
            StartPosition::Earliest | StartPosition::Acknowledged => self.acknowledged().await?,
            StartPosition::Latest => self.server.log_end().await?.lsn,
            StartPosition::Time(time) => match self.find_time(*time).await? {
                (lsn, true) => lsn,
                _ => bail!(Diagnostic::new("the replication slot has no transaction from before that time, so it may lack some after it").help("PostgreSQL keeps only the log that the job has not applied; `millrace backfill` copies tables again")),
            },
            StartPosition::Named(text) => {
                let lsn = parse_lsn(text).with_context(|| Diagnostic::new(format!("PostgreSQL's log has no position {text}")).help("a position is an LSN such as `16/B374D848`"))?;
                let end = self.server.log_end().await?;
                // The server's own name for its end may be past the header of an empty page.
                ensure!(lsn <= end.lsn + SEGMENT_HEADER, Diagnostic::new(format!("the source's log ends at {end}, before {text}")).with_kind(ErrorKind::Early));
                lsn.min(end.lsn)
            }
        };
        Ok(self.server.position(lsn).into())
    }

    async fn locate_end(&mut self, time: i64) -> Result<Position> {
        self.has_located = true;
        let (lsn, _) = self.find_time(time).await?;
        Ok(self.server.position(lsn).into())
    }
}
