//! Which tables the log reader decodes, from where, and for which sinks.
//!
//! Sinks that are at the same position in a table share one subscription. While one is ahead of
//! another, the table is decoded once for each.

use std::collections::HashMap;
use std::sync::Arc;

use millrace_model::{LogBatch, Operation, Position, Table, TableId, TableImages};

use crate::backfill::first_copy::Window;
use crate::runtime::Metrics;
use crate::sink::SinkTask;

#[derive(Default)]
pub(super) struct Subscriptions {
    all: Vec<Subscription>,
    /// How many of them are for sinks. The rest are for a round's window.
    for_sinks: usize,
    /// From here on, the subscriptions that one table has could be one.
    apart_until: Option<Position>,
}

struct Subscription {
    table: Arc<Table>,
    from: Position,
    /// Indices of sink tasks.
    sinks: Vec<usize>,
    /// No earlier subscription has the table, so this one counts its rows.
    is_counted: bool,
}

impl Subscriptions {
    /// `reached` is where the reader stands.
    pub(super) fn new(tasks: &[SinkTask], reached: Option<&Position>) -> Self {
        let mut subscriptions = Subscriptions::default();
        let mut by_name = HashMap::<&TableId, Vec<usize>>::new();
        for (sink, SinkTask { dataflow, checkpoint, .. }) in tasks.iter().enumerate() {
            for (id, flow) in &dataflow.flows {
                let Some(position) =
                    checkpoint.tables.get(id).and_then(|entry| checkpoint.position_of(entry))
                else {
                    continue;
                };
                let from = reached.filter(|reached| reached.includes(position)).unwrap_or(position);
                subscriptions.add(sink, &flow.source.table, from, by_name.entry(id).or_default());
            }
        }
        subscriptions.for_sinks = subscriptions.all.len();
        subscriptions
    }

    pub(super) fn add_window(&mut self, window: &Window) {
        self.all.extend(window.tables().map(|(table, from)| Subscription {
            table,
            from,
            sinks: Vec::new(),
            is_counted: false,
        }));
    }

    pub(super) fn show_to_window(&self, batch: &LogBatch, window: &mut Window) {
        for images in batch.tables.iter().filter(|images| images.table >= self.for_sinks) {
            window.note(images.table - self.for_sinks, images, batch);
        }
    }

    /// `known` are the indices of the table's subscriptions so far.
    fn add(&mut self, sink: usize, table: &Table, from: &Position, known: &mut Vec<usize>) {
        let is_alike =
            |index: &&usize| self.all[**index].from == *from && *self.all[**index].table == *table;
        if let Some(&index) = known.iter().find(is_alike) {
            return self.all[index].sinks.push(sink);
        }
        for other in known.iter().map(|&index| &self.all[index].from).filter(|other| *other != from)
        {
            self.apart_until =
                Some(from.clone().later(Some(other)).later(self.apart_until.as_ref()));
        }
        let (table, from) = (Arc::new(table.clone()), from.clone());
        self.all.push(Subscription {
            table,
            from,
            sinks: vec![sink],
            is_counted: known.is_empty(),
        });
        known.push(self.all.len() - 1);
    }

    /// For [`millrace_model::ChangeReader::subscribe`].
    pub(super) fn tables(&self) -> Vec<(Arc<Table>, Position)> {
        self.all
            .iter()
            .map(|subscription| (subscription.table.clone(), subscription.from.clone()))
            .collect()
    }

    pub(super) fn table(&self, index: usize) -> &TableId {
        &self.all[index].table.id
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
            metrics.source(self.table(rows.table)).add(changes.count(), 0);
        }
    }

    /// The parts of the batch that are for one sink, each with its table.
    pub(super) fn of_sink<'a>(
        &'a self,
        batch: &'a LogBatch,
        sink: usize,
    ) -> Vec<(&'a TableId, &'a TableImages)> {
        let wanted = batch.tables.iter().filter(|rows| self.all[rows.table].sinks.contains(&sink));
        wanted.map(|rows| (self.table(rows.table), rows)).collect()
    }
}
