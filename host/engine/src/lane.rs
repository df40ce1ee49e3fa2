//! One reader's share of the work between the source and the writers' queues.

use std::sync::Arc;

use anyhow::Result;
use millrace_model::{Batch, TableId, record_batch};
use tokio::sync::mpsc::{Receiver, Sender};

use crate::change_log;
use crate::channel::{Channel, Routed};
use crate::wiring::{Shared, Wiring};
use crate::write::Delivery;

/// One sink's share of a copy.
pub(crate) struct Share {
    pub(crate) wiring: Wiring,
    /// For each of the copy's tables, whether the sink gets it.
    pub(crate) wanted: Vec<bool>,
    /// What the rows get in a change log: the copy's position and sequence number.
    pub(crate) label: Option<(String, u64)>,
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
            for Routed { stored, mut columns, parents } in channel.pass(&rows)? {
                if let Some((position, sequence)) = &shares[*sink].label {
                    columns.extend(change_log::label(
                        "snapshot",
                        position,
                        *sequence,
                        parents.len(),
                    ));
                }
                let (rows, writers) =
                    (record_batch(&stored.arrow, columns, parents.len())?, &queues[*sink]);
                for (writer, rows) in stored.partitioner.split(&rows, writers.len())? {
                    let delivery =
                        Delivery { source: source.clone(), stored: stored.clone(), rows };
                    if writers[writer].blocking_send(delivery).is_err() {
                        return Ok(());
                    }
                }
            }
        }
    }
    Ok(())
}
