//! The job's replication slots. Each worker has its own, since a slot serves one reader.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use millrace_model::{Diagnostic, Worker};
use serde::Deserialize;

use super::session::{Parameter, Session};
use super::wire::{Mode, ServerError, Wire};
use crate::connect::Endpoint;
use crate::sql::string;

pub(super) const START_OVER: &str = "run once with `--resnapshot all`, which backfills every table";
pub(super) const MORE_SLOTS: &str =
    "drop a slot that is not needed, or raise `max_replication_slots` and restart the server";
/// How long the server may take to notice that a slot's reader has gone.
pub(super) const RELEASE_TIME: Duration = Duration::from_secs(10);
pub(super) const POLL: Duration = Duration::from_millis(20);
const CONFIGURATION_LIMIT_EXCEEDED: &str = "53400";

const FAMILY: &str = "SELECT slot_name AS name, plugin IS NOT DISTINCT FROM 'pgoutput' AND database = current_database() AND NOT two_phase AS is_suitable, \
      active_pid AS reader, (confirmed_flush_lsn - '0/0')::int8 AS confirmed, \
      wal_status IS NOT DISTINCT FROM 'lost' OR to_json(s) ->> 'invalidation_reason' IS NOT NULL AS is_lost, \
      (pg_current_wal_lsn() - restart_lsn)::int8 AS retained_bytes, safe_wal_size \
    FROM pg_replication_slots s WHERE slot_name ~ ('^' || $1 || '(__\\d+_of_\\d+)?$')";

#[derive(Clone, Deserialize)]
pub(super) struct Slot {
    pub(super) name: String,
    is_suitable: bool,
    /// The id of the server's process that sends its changes.
    reader: Option<u32>,
    /// `None` while it is being made.
    pub(super) confirmed: Option<u64>,
    pub(super) is_lost: bool,
    pub(super) retained_bytes: Option<i64>,
    /// `None` while `max_slot_wal_keep_size` sets no limit.
    pub(super) safe_wal_size: Option<i64>,
}

pub(super) struct Slots {
    /// Has only lower-case letters, digits and `_`.
    pub(super) stem: String,
    pub(super) worker: Worker,
    /// A standby can then keep a copy of each slot, and take its place after a failover.
    pub(super) has_failover: bool,
}

pub(super) fn suffix(worker: Worker) -> String {
    if worker.count == 1 {
        String::new()
    } else {
        format!("__{}_of_{}", worker.index, worker.count)
    }
}

/// Gives a connection a slot that ends with it, and the slot's name. `create` makes the statement.
pub(super) async fn temporary(
    wire: &mut Wire,
    create: impl FnOnce(&str) -> String,
) -> Result<(String, Vec<Option<String>>)> {
    let backend =
        wire.query("SELECT pg_backend_pid()").await?.concat().pop().flatten().unwrap_or_default();
    let name = format!("millrace_temporary_{backend}");
    match wire.query(&create(&name)).await {
        Err(error) if ServerError::code_of(&error) == CONFIGURATION_LIMIT_EXCEEDED => {
            Err(Diagnostic::new(
                "the source has no free replication slot, and this step needs one for a while",
            )
            .help(MORE_SLOTS)
            .retryable()
            .into())
        }
        rows => Ok((name, rows?.concat())),
    }
}

impl Slots {
    pub(super) fn own_name(&self) -> String {
        self.name_of(self.worker)
    }

    fn name_of(&self, worker: Worker) -> String {
        format!("{}{}", self.stem, suffix(worker))
    }

    /// Those of any number of workers.
    pub(super) async fn all(&self, session: &Session) -> Result<Vec<Slot>> {
        let slots = session.rows::<Slot>(FAMILY, Parameter::Text(&self.stem)).await?;
        match slots.iter().find(|slot| !slot.is_suitable) {
            Some(slot) => Err(Diagnostic::new(format!("the replication slot {} is for another database, another plugin than `pgoutput`, or two-phase commits", slot.name)).help("give the job another `slot.name`").into()),
            None => Ok(slots),
        }
    }

    /// This worker's. Until it has one, that from which its own will be copied.
    pub(super) async fn find(&self, session: &Session) -> Result<Option<Slot>> {
        let (own, slots) = (self.own_name(), self.all(session).await?);
        let made = slots.into_iter().filter(|slot| slot.confirmed.is_some());
        Ok(made.min_by_key(|slot| (slot.name != own, slot.is_lost, slot.confirmed)))
    }

    /// Makes the slots of all workers at once, since another's tables may come from any earlier
    /// worker. Then drops those of other numbers of workers. Says whether the log is kept only from
    /// now on. The caller holds the job's lock in the source, and has fenced those workers.
    pub(super) async fn create(&self, session: &Session, endpoint: &Endpoint) -> Result<bool> {
        let (wanted, mut slots) = (
            Vec::from_iter(self.worker.group().map(|worker| self.name_of(worker))),
            self.all(session).await?,
        );
        for lost in slots
            .extract_if(.., |slot| slot.is_lost || slot.confirmed.is_none())
            .collect::<Vec<_>>()
        {
            self.drop_slot(session, &lost.name).await?;
        }
        let mut model =
            slots.iter().min_by_key(|slot| slot.confirmed).map(|slot| slot.name.clone());
        let is_new = model.is_none();
        for name in wanted.iter().filter(|name| slots.iter().all(|slot| slot.name != **name)) {
            let failover = if self.has_failover { ", failover => true" } else { "" };
            let statement = match &model {
                Some(model) => format!(
                    "SELECT pg_copy_logical_replication_slot({}, {})",
                    string(model),
                    string(name)
                ),
                None => format!(
                    "SELECT pg_create_logical_replication_slot({}, 'pgoutput'{failover})",
                    string(name)
                ),
            };
            session
                .execute(&statement)
                .await
                .with_context(|| format!("cannot make the replication slot {name}"))?;
            if model.is_some() && self.has_failover {
                Wire::open(endpoint, Mode::Replication)
                    .await?
                    .query(&format!(r#"ALTER_REPLICATION_SLOT "{name}" (FAILOVER true)"#))
                    .await?;
            }
            model.get_or_insert_with(|| name.clone());
            tracing::info!("made the replication slot {name}; `millrace drop-slot` drops it");
        }
        for slot in slots.iter().filter(|slot| !wanted.contains(&slot.name)) {
            self.drop_slot(session, &slot.name).await?;
        }
        Ok(is_new)
    }

    /// Puts its reader out, if it has one.
    async fn drop_slot(&self, session: &Session, name: &str) -> Result<()> {
        let (slot, wait) = (
            format!("FROM pg_replication_slots WHERE slot_name = {}", string(name)),
            RELEASE_TIME.as_millis(),
        );
        let statements = format!(
            "SELECT pg_terminate_backend(active_pid, {wait}) {slot}; SELECT pg_drop_replication_slot(slot_name) {slot}"
        );
        session
            .execute(&statements)
            .await
            .with_context(|| format!("cannot drop the replication slot {name}"))
    }

    /// Refuses while one is being read. Gives their names.
    pub(super) async fn drop_all(&self, session: &Session) -> Result<Vec<String>> {
        let deadline = Instant::now() + RELEASE_TIME / 5;
        loop {
            let slots = self.all(session).await?;
            match slots.iter().find_map(|slot| Some(&slot.name).zip(slot.reader)) {
                Some((name, reader)) if Instant::now() >= deadline => {
                    return Err(Diagnostic::new(format!("the replication slot {name} is being read, by the server's process {reader}")).help("stop the job first").into());
                }
                Some(_) => tokio::time::sleep(POLL).await,
                None => {
                    for slot in &slots {
                        self.drop_slot(session, &slot.name).await?;
                    }
                    return Ok(slots.into_iter().map(|slot| slot.name).collect());
                }
            }
        }
    }
}
