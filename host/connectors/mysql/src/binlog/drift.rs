//! Notices DDL that was not logged, and that leaves a table's row events looking as before: columns of
//! one type have changed places or names, or an ENUM has other labels.
//!
//! A table gets a new number in the log whenever the server loads its definition, as it does after any
//! DDL. The table is then compared with the catalog. That is as of now, so a difference counts only if
//! no statement ahead of the reader explains it.

use std::collections::{BTreeSet, HashMap};
use std::iter::zip;
use std::time::{Duration, Instant};

use anyhow::Result;
use millrace_model::{Ddl, Event, LogPosition, Position, Schema, Subscription, TableId};

use super::definitions::read_ddl;
use super::log::Log;
use super::position::BinlogPosition;
use super::stream::Item;
use crate::catalog;

/// How long one batch waits for the log ahead. A long backlog is searched over many batches.
const LOOK_AHEAD: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Drift {
    /// The number that each table has had last.
    numbers: HashMap<TableId, u64>,
    unchecked: BTreeSet<TableId>,
    /// The statements between the reader and `searched`.
    ahead: Vec<Ddl>,
    searched: Option<BinlogPosition>,
}

impl Drift {
    pub(super) fn note_number(&mut self, id: &TableId, number: u64) {
        if self.numbers.get(id) != Some(&number) {
            self.numbers.insert(id.clone(), number);
            self.unchecked.insert(id.clone());
        }
    }

    pub(super) fn unchecked(&self) -> &BTreeSet<TableId> {
        &self.unchecked
    }

    /// The indices of those `subscriptions` to unchecked tables whose schemas are outdated. The
    /// reader's last transaction starts `at`.
    pub(super) async fn check(
        &mut self,
        log: &Log,
        subscriptions: &[(usize, &Subscription)],
        at: &BinlogPosition,
    ) -> Result<Vec<usize>> {
        let (ids, mut conn) =
            (Vec::from_iter(std::mem::take(&mut self.unchecked)), log.endpoint.connect().await?);
        let mut present = catalog::describe_columns(&mut conn, &ids).await?;
        let mut differing = subscriptions.to_vec();
        for restores_labels in [false, true] {
            if restores_labels {
                let ids =
                    Vec::from_iter(differing.iter().map(|(_, wanted)| wanted.table.id.clone()));
                present = catalog::describe(&mut conn, &ids).await?;
            }
            differing.retain(|(_, Subscription { table, .. })| {
                present.get(&table.id).is_some_and(|now| {
                    now.doubtful_labels.is_none() && differs_unseen(&table.schema, &now.schema)
                })
            });
        }
        let reached = Position::from(at.clone());
        self.ahead.retain(|ddl| !ddl.is_before(&reached));
        differing.retain(|(_, wanted)| !self.is_explained(&wanted.table.id));
        let is_sure =
            differing.is_empty() || self.search(log, at, &log.end(&mut conn).await?).await?;
        // Without a goodbye, the server would log an aborted connection.
        let _ = conn.disconnect().await;
        differing.retain(|(_, wanted)| !self.is_explained(&wanted.table.id));
        if !is_sure {
            self.unchecked.extend(differing.drain(..).map(|(_, wanted)| wanted.table.id.clone()));
        }
        Ok(differing.into_iter().map(|(index, _)| index).collect())
    }

    fn is_explained(&self, id: &TableId) -> bool {
        let mut events = self.ahead.iter().flat_map(|ddl| &ddl.events);
        events.any(|event| {
            event.touches(id) && !matches!(event, Event::Create { if_absent: true, .. })
        })
    }

    /// Says whether it has come to `end`.
    async fn search(
        &mut self,
        log: &Log,
        at: &BinlogPosition,
        end: &BinlogPosition,
    ) -> Result<bool> {
        let start = self.searched.as_ref().filter(|searched| searched.includes(at)).unwrap_or(at);
        if start.includes(end) {
            return Ok(true);
        }
        let (mut stream, deadline) = (log.open(start.clone()).await?, Instant::now() + LOOK_AHEAD);
        while !stream.position.includes(end)
            && (stream.in_transaction() || Instant::now() < deadline)
        {
            if let Item::Defines(logged) = stream.next_before_end(log).await? {
                self.ahead.extend(read_ddl(log, *logged).await?);
            }
        }
        Ok(self.searched.insert(stream.position).includes(end))
    }
}

/// Another number of columns shows in the row events themselves.
fn differs_unseen(tracked: &Schema, present: &Schema) -> bool {
    tracked.columns.len() == present.columns.len()
        && zip(&tracked.columns, &present.columns)
            .any(|(old, new)| old.name != new.name || old.data_type != new.data_type)
}
