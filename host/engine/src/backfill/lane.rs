//! A lane takes one reader's batches through the operators, and hands the rows to the writers.

use std::iter::zip;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch};
use millrace_model::{Batch, record_batch};
use tokio::sync::mpsc::{Receiver, Sender};

use super::destination::{Destination, Destinations, Use};
use super::writer::Parcel;
use crate::operators::{OperatorChain, Routed, SharedWork, unnamed};
use crate::runtime::JobContext;

/// A parcel takes one place in its queue for each this many bytes. A usual batch is smaller.
const PLACE_BYTES: usize = 3 << 20;

/// Runs until `batches` ends or a writer has gone, whose own error is then the one to report.
/// `queues` is by sink, then by writer.
pub(super) async fn run(
    job: &Arc<JobContext>,
    destinations: &Destinations,
    mut batches: Receiver<Batch>,
    queues: &[Vec<Sender<Parcel>>],
) -> Result<()> {
    // Readers go table by table, so only one table's guests are alive at a time.
    let (mut open_table, mut chains) = (None, Vec::new());
    while let Some(Batch { table, rows }) = batches.recv().await {
        let source = &destinations.tables[table];
        if open_table.replace(table) != Some(table) {
            chains.clear();
            for (destination, queues) in zip(&destinations.sinks, queues) {
                if let Some(used) = &destination.uses[table] {
                    let chain = OperatorChain::open(job, &destination.dataflow, source)?;
                    chains.push((chain, destination, used, queues));
                }
            }
        }
        job.metrics.source(source).add(rows.num_rows(), 0);
        destinations.rows_read[table].fetch_add(rows.num_rows() as u64, Relaxed);
        if chains.iter().any(|(_, _, used, _)| used.is_written) {
            job.metrics.add_backfilled_rows(source, rows.num_rows() as u64);
        }
        let mut shared = SharedWork::new(chains.len());
        for (chain, destination, used, queues) in &mut chains {
            for (writer, parcel) in
                parcels(job, chain, (destination, used), (&rows, &mut shared), queues.len())?
            {
                if enqueue(&queues[writer], parcel).await.is_none() {
                    return Ok(());
                }
            }
        }
    }
    Ok(())
}

/// What a batch gives for one sink, each part with the index of its writer.
fn parcels(
    job: &JobContext,
    chain: &mut OperatorChain,
    (destination, used): (&Destination, &Use),
    (rows, shared): (&RecordBatch, &mut SharedWork),
    writers: usize,
) -> Result<Vec<(usize, Parcel)>> {
    if used.is_written {
        // A row that is refused again gets a new letter, which takes this back.
        job.rejected_keys.note_rows(
            &destination.dataflow.sink,
            &chain.flow().source.table,
            rows,
            |_| false,
        );
    }
    let (routed, refusals) = chain.pass_copied(rows, destination.position.as_deref(), shared)?;
    let refusals = refusals.into_iter().filter(|_| used.is_written);
    job.reject(refusals.map(|(row, why)| (destination.letter(chain.flow(), rows, row), why)))?;
    let mut parcels = Vec::new();
    for Routed { placed, mut columns, parents } in routed {
        let marks = used.marks.get(placed.id());
        if !used.is_written && marks.is_none() {
            continue;
        }
        // Where it is needed, each row's parent goes through the partitioner as one more column.
        let needs_origin =
            destination.dataflow.dead_letters || marks.is_some_and(|marks| marks.checks_keys());
        let width = columns.len();
        columns.extend(needs_origin.then(|| Arc::new(parents) as ArrayRef));
        for (writer, part) in placed.partitioner.split(&unnamed(columns)?, writers)? {
            let (columns, parents) = part.columns().split_at(width);
            let parcel = Parcel {
                flow: chain.flow().clone(),
                placed: placed.clone(),
                rows: record_batch(&placed.arrow, columns.into(), part.num_rows())?,
                origin: parents
                    .first()
                    .map(|parents| (rows.clone(), parents.as_primitive().clone())),
                is_written: used.is_written,
                marks: marks.cloned(),
            };
            parcels.push((writer, parcel));
        }
    }
    Ok(parcels)
}

/// A parcel of large rows waits until the queue has room for as many usual ones as it weighs.
/// `None` if the writer has gone.
async fn enqueue(queue: &Sender<Parcel>, parcel: Parcel) -> Option<()> {
    let places = (parcel.rows.get_array_memory_size() / PLACE_BYTES + 1).min(queue.max_capacity());
    queue.reserve_many(places).await.ok()?.next()?.send(parcel);
    Some(())
}
