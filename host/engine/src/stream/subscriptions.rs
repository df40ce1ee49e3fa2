//! Which tables the log reader decodes, from where, and for which sinks.
//!
//! Sinks that are at the same position in a table share one subscription. While one is ahead of
//! another, the table is decoded once for each.

use std::collections::HashMap;

use millrace_model::{LogBatch, Operation, Position, Subscription, Table, TableId, TableImages};

use crate::backfill::first_copy::Window;
use crate::cascade::Graph;
use crate::runtime::Metrics;
use crate::sink::SinkTask;

#[derive(Default)]
pub(super) struct Subscriptions {
    all: Vec<Shared>,
    /// How many of them are for sinks. The rest are for a round's window.
    for_sinks: usize,
    /// From here on, the subscriptions that one table has could be one.
    apart_until: Option<Position>,
}

pub(super) struct Shared {
    subscription: Subscription,
    /// The indices of the sink tasks that get its rows.
    pub(super) sinks: Vec<usize>,
    /// Those of the sink tasks into whose tables its changes cascade.
    pub(super) watchers: Vec<usize>,
    /// No earlier subscription has the table, so this one counts its rows.
    is_counted: bool,
}

impl Shared {
    fn new(subscription: Subscription) -> Self {
        Shared { subscription, sinks: Vec::new(), watchers: Vec::new(), is_counted: false }
    }

    pub(super) fn table(&self) -> &Table {
        &self.subscription.table
    }
}

impl Subscriptions {
    /// `reached` is where the reader stands. Each task has a graph.
    pub(super) fn new(tasks: &[SinkTask], graphs: &[Graph], reached: Option<&Position>) -> Self {
        let mut subscriptions = Subscriptions::default();
        let mut by_name = HashMap::<TableId, Vec<usize>>::new();
        let unread = |position: &Position| {
            reached.filter(|reached| reached.includes(position)).unwrap_or(position).clone()
        };
        for (sink, SinkTask { dataflow, checkpoint, .. }) in tasks.iter().enumerate() {
            for (id, flow) in &dataflow.flows {
                let entry = checkpoint.tables.get(id).filter(|_| {
                    checkpoint.tracked(id).is_some_and(|tracked| !tracked.lacks_schema)
                });
                let Some(position) = entry.and_then(|entry| checkpoint.position_of(entry)) else {
                    continue;
                };
                let wanted = Subscription::new(&flow.source.table, &unread(position));
                let known = by_name.entry(id.clone()).or_default();
                let index = subscriptions.share(wanted, known, |_| false);
                subscriptions.all[index].is_counted = index == known[0];
                subscriptions.all[index].sinks.push(sink);
            }
        }
        for (sink, graph) in graphs.iter().enumerate() {
            for wanted in graph.subscriptions() {
                let known = by_name.entry(wanted.table.id.clone()).or_default();
                // The sink's own schema for a table is surer than the one in an ancestry.
                let wanted = Subscription { from: unread(&wanted.from), ..wanted };
                let index =
                    subscriptions.share(wanted, known, |shared| shared.sinks.contains(&sink));
                subscriptions.all[index].watchers.push(sink);
            }
        }
        subscriptions.for_sinks = subscriptions.all.len();
        subscriptions
    }

    /// The index of a subscription from the same position that is equal or that `will_do`, or else of
    /// a new one. `known` are the indices of the table's subscriptions so far.
    fn share(
        &mut self,
        wanted: Subscription,
        known: &mut Vec<usize>,
        will_do: impl Fn(&Shared) -> bool,
    ) -> usize {
        let serves = |index: &&usize| {
            let Subscription { table, from, unused } = &self.all[**index].subscription;
            *from == wanted.from
                && (will_do(&self.all[**index])
                    || *table == wanted.table && *unused == wanted.unused)
        };
        if let Some(&index) = known.iter().find(serves) {
            return index;
        }
        for other in known
            .iter()
            .map(|&index| &self.all[index].subscription.from)
            .filter(|other| **other != wanted.from)
        {
            self.apart_until =
                Some(wanted.from.clone().later(Some(other)).later(self.apart_until.as_ref()));
        }
        known.push(self.all.len());
        self.all.push(Shared::new(wanted));
        self.all.len() - 1
    }

    pub(super) fn add_window(&mut self, window: &Window) {
        self.all.extend(window.tables().map(Shared::new));
    }

    /// The index of a subscription's table among those of the window, if it is for that.
    pub(super) fn in_window(&self, index: usize) -> Option<usize> {
        index.checked_sub(self.for_sinks)
    }

    /// For [`millrace_model::ChangeReader::subscribe`].
    pub(super) fn tables(&self) -> Vec<Subscription> {
        self.all.iter().map(|shared| shared.subscription.clone()).collect()
    }

    pub(super) fn get(&self, index: usize) -> &Shared {
        &self.all[index]
    }

    pub(super) fn can_merge_at(&self, position: Option<&Position>) -> bool {
        position
            .zip(self.apart_until.as_ref())
            .is_some_and(|(position, until)| position.includes(until))
    }

    /// Adds the batch's changes to their tables' metrics. An update counts once.
    pub(super) fn count(&self, batch: &LogBatch, metrics: &Metrics) {
        for rows in batch.tables.iter().filter(|rows| self.all[rows.table].is_counted) {
            let changes = rows
                .images
                .iter()
                .filter(|&&image| batch.operation_of(image) != Operation::UpdateBefore);
            metrics.source(&self.all[rows.table].table().id).add(changes.count(), 0);
        }
    }

    /// The parts of the batch that are for one sink, each with its table.
    pub(super) fn of_sink<'a>(
        &'a self,
        batch: &'a LogBatch,
        sink: usize,
    ) -> Vec<(&'a TableId, &'a TableImages)> {
        let wanted = batch.tables.iter().filter(|rows| self.all[rows.table].sinks.contains(&sink));
        wanted.map(|rows| (&self.all[rows.table].table().id, rows)).collect()
    }

    /// The parts of the batch that may cascade into one sink's tables.
    pub(super) fn watched_by<'a>(
        &'a self,
        batch: &'a LogBatch,
        sink: usize,
    ) -> Vec<(&'a Table, &'a TableImages)> {
        let wanted =
            batch.tables.iter().filter(|rows| self.all[rows.table].watchers.contains(&sink));
        wanted.map(|rows| (self.all[rows.table].table(), rows)).collect()
    }
}
