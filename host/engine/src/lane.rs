//! One reader's share of the work between the source and the writers' queues.

use std::sync::Arc;

use anyhow::Result;
use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch};
use millrace_model::{Batch, TableId, record_batch};
use millrace_plan::Flow;
use tokio::runtime::Handle;
use tokio::sync::mpsc::{Receiver, Sender};

use crate::channel::{Channel, Routed, unnamed};
use crate::dead_letters::Letter;
use crate::wiring::{Shared, Wiring};
use crate::write::Delivery;
use crate::{change_log, events};

/// A usual batch takes less.
const PLACE_BYTES: usize = 3 << 20;

/// One sink's share of a copy.
pub(crate) struct Share {
    pub(crate) wiring: Wiring,
    /// For each of the copy's tables, whether the sink gets it.
    pub(crate) wanted: Vec<bool>,
    /// The copy's place in the log, if that is known.
    pub(crate) position: Option<String>,
    /// The rows' number, in a change log.
    pub(crate) sequence: Option<u64>,
}

impl Share {
    pub(crate) fn letter(&self, flow: &Flow, rows: &RecordBatch, row: usize) -> Letter {
        Letter::new(&self.wiring.sink, &flow.source.table, rows, row, self.position.as_deref())
    }
}

/// Runs on a thread of its own until `batches` ends or a writer has gone, whose own error
/// is the one to report. `queues` is by sink, then by writer.
pub(crate) fn run(
    shared: &Arc<Shared>,
    (tables, shares): (&[TableId], &[Share]),
    mut batches: Receiver<Batch>,
    queues: &[Vec<Sender<Delivery>>],
) -> Result<()> {
    // Readers go table by table, so only one table's guests are alive at a time.
    let (mut open, mut channels) = (None, Vec::new());
    while let Some(Batch { table, rows }) = batches.blocking_recv() {
        let source = &tables[table];
        if open.replace(table) != Some(table) {
            channels.clear();
            for (sink, share) in shares.iter().enumerate().filter(|(_, share)| share.wanted[table])
            {
                channels.push((sink, Channel::open(shared, &share.wiring, source)?));
            }
        }
        shared.progress.source(source).add(rows.num_rows(), 0);
        for (sink, channel) in &mut channels {
            let (share, writers, (routed, refusals)) =
                (&shares[*sink], &queues[*sink], channel.pass(&rows, &events::of_copy())?);
            refusals.iter().try_for_each(|(row, why)| {
                shared.reject(share.letter(channel.flow(), &rows, *row), why)
            })?;
            for Routed { stored, mut columns, parents } in routed {
                if let Some((position, sequence)) = share.position.as_ref().zip(share.sequence) {
                    columns.extend(change_log::label(
                        "snapshot",
                        position,
                        sequence,
                        parents.len(),
                    ));
                }
                // As one more column, each row's parent follows it to its writer.
                let width = columns.len();
                columns.extend(share.wiring.dead_letters.then(|| Arc::new(parents) as ArrayRef));
                for (writer, part) in stored.partitioner.split(&unnamed(columns)?, writers.len())? {
                    let origin = part
                        .columns()
                        .get(width)
                        .map(|parents| (rows.clone(), parents.as_primitive().clone()));
                    let rows = record_batch(
                        &stored.arrow,
                        part.columns()[..width].into(),
                        part.num_rows(),
                    )?;
                    let delivery = Delivery {
                        flow: channel.flow().clone(),
                        stored: stored.clone(),
                        rows,
                        origin,
                    };
                    if enqueue(&writers[writer], delivery).is_none() {
                        return Ok(());
                    }
                }
            }
        }
    }
    Ok(())
}

/// A batch of large rows waits until the queue has room for as many usual batches as it weighs.
/// `None` if the writer has gone.
fn enqueue(queue: &Sender<Delivery>, delivery: Delivery) -> Option<()> {
    let places =
        (delivery.rows.get_array_memory_size() / PLACE_BYTES + 1).min(queue.max_capacity());
    Handle::current().block_on(queue.reserve_many(places)).ok()?.next()?.send(delivery);
    Some(())
}
