//! One source table's operators for one sink: a batch goes in, and the rows for each target come out.

use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, BooleanArray, RecordBatch, UInt32Array};
use millrace_expr::Events;
use millrace_model::{Diagnostic, ErrorKind, Limits, TableId, describe_key};
use millrace_plan::Flow;

use super::context::{BranchContext, GUEST_ADVICE, Refusals};
use super::dataflow::{Dataflow, Routed};
use super::route::{Routes, shape};
use super::shared::{SharedPart, SharedWork};
use super::transform::Transforms;
use super::{events, partition_filter};
use crate::runtime::JobContext;

/// Holds the flow's guest instances.
pub(crate) struct OperatorChain {
    job: Arc<JobContext>,
    flow: Arc<Flow>,
    branches: Vec<(BranchContext, Transforms, Routes)>,
    /// A refused row is left out, and does not fail the batch.
    tolerates: bool,
    /// How many rows at a time fit the memory of its guests.
    most_rows: usize,
    /// Why no row may pass.
    withheld: Option<Diagnostic>,
}

impl OperatorChain {
    pub(crate) fn open(
        job: &Arc<JobContext>,
        dataflow: &Dataflow,
        source: &TableId,
    ) -> Result<Self> {
        let flow =
            dataflow.flows.get(source).with_context(|| format!("{source} is not planned"))?;
        let branches = (0..flow.branches.len()).map(|branch| {
            let read = job.metrics.source(source);
            let context = BranchContext { job: job.clone(), flow: flow.clone(), branch, read };
            let (transforms, routes) =
                (Transforms::open(&context)?, Routes::open(&context, dataflow)?);
            Ok((context, transforms, routes))
        });
        Ok(OperatorChain {
            job: job.clone(),
            flow: flow.clone(),
            branches: branches.collect::<Result<_>>()?,
            tolerates: dataflow.dead_letters,
            most_rows: usize::MAX,
            withheld: dataflow.withheld.get(source).cloned(),
        })
    }

    /// The same, but it leaves refused rows out whatever the sink's `on-error` is.
    pub(crate) fn tolerant(self) -> Self {
        OperatorChain { tolerates: true, ..self }
    }

    pub(crate) fn flow(&self) -> &Arc<Flow> {
        &self.flow
    }

    /// For rows that a snapshot has read, at `position` if that is known.
    pub(crate) fn pass_copied(
        &mut self,
        rows: &RecordBatch,
        position: Option<&str>,
        shared: &mut SharedWork,
    ) -> Result<(Vec<Routed>, Refusals)> {
        self.pass(rows, &events::of_backfill(), |_| position, shared)
    }

    /// Guests are functions of the row, so a batch that fails can be halved until it fits their
    /// memory, or until the rows at fault stand alone. A refused row reaches none of the targets.
    pub(crate) fn pass<'a>(
        &mut self,
        rows: &RecordBatch,
        events: &Events,
        position_of: impl Fn(usize) -> Option<&'a str>,
        shared: &mut SharedWork,
    ) -> Result<(Vec<Routed>, Refusals)> {
        use ErrorKind::{Guest, Memory, Row};
        let _span = tracing::info_span!("table", table = %self.flow.id()).entered();
        if let Some(reason) = self.withheld.as_ref().filter(|_| rows.num_rows() > 0) {
            return Err(reason.clone().into());
        }
        let (mut routed, mut refusals, mut parts) =
            (Vec::new(), Refusals::new(), vec![(0, rows.num_rows())]);
        let mut bytes = 0;
        while let Some((start, count)) = parts.pop() {
            if count > self.most_rows {
                parts.extend(halves(start, count));
                continue;
            }
            let part = SharedPart { work: shared, range: start..start + count };
            match self.pass_part(rows, events, part).map_err(anyhow::Error::downcast::<Diagnostic>)
            {
                Ok((part, refused)) => {
                    if count < rows.num_rows() {
                        let columns = part.iter().flat_map(|routed| &routed.columns);
                        bytes += columns.map(bytes_of).sum::<u64>();
                        self.check_output(bytes, rows)?;
                    }
                    routed.extend(part);
                    refusals.extend(refused);
                }
                Err(Ok(why)) if why.kind == Memory && count > 1 => {
                    self.most_rows = count.div_ceil(2);
                    tracing::debug!("{why}; trying {} rows at a time", self.most_rows);
                    parts.push((start, count));
                }
                Err(Ok(why)) if matches!(why.kind, Row | Guest) && count > 1 => {
                    parts.extend(halves(start, count))
                }
                Err(Ok(why)) if why.kind == Row && count == 1 => refusals.push((start, why)),
                Err(Ok(mut why)) if why.kind == Guest && count == 1 => {
                    let key = describe_key(&self.flow.source.table.schema, rows, start);
                    why.message += &format!(" ({key})");
                    why.help.get_or_insert_with(|| GUEST_ADVICE.into());
                    refusals.push((start, why.with_kind(Row)));
                }
                Err(error) => return Err(error.map_or_else(|other| other, Into::into)),
            }
            if !self.tolerates && !refusals.is_empty() {
                let (row, mut why) = refusals.swap_remove(0);
                why.message.extend(position_of(row).map(|at| format!("; the row is as of {at}")));
                return Err(why.into());
            }
        }
        Ok((routed, refusals))
    }

    /// The output limit is for a whole batch, however many parts it is cut into.
    fn check_output(&self, bytes: u64, rows: &RecordBatch) -> Result<(), Diagnostic> {
        let (flow, components) = (&self.flow, &self.job.pipeline.components);
        let Some(rule) = flow
            .components()
            .map(|index| &components[index])
            .max_by_key(|rule| rule.limits.output_bytes)
        else {
            return Ok(());
        };
        let passed: u64 = rows.columns().iter().map(bytes_of).sum();
        let routes: usize = flow.branches.iter().map(|branch| branch.routes.len()).sum();
        if bytes / routes.max(1) as u64 <= rule.limits.output_bytes.saturating_add(passed) {
            return Ok(());
        }
        let limit = Limits::megabytes(rule.limits.output_bytes);
        Err(Diagnostic::new(format!(
            "component {} failed on {}: it went over its output limit of {limit}",
            rule.name,
            flow.id()
        ))
        .help(Limits::advice("output")))
    }

    fn pass_part(
        &mut self,
        all: &RecordBatch,
        events: &Events,
        mut part: SharedPart,
    ) -> Result<(Vec<Routed>, Refusals)> {
        let range = part.range.clone();
        let numbers = UInt32Array::from_iter_values(range.start as u32..range.end as u32);
        let (input, events) =
            (all.slice(range.start, range.len()), events::pick(events, &numbers)?);
        let (mut routed, mut refusals) = (Vec::new(), Refusals::new());
        for (context, transforms, routes) in &mut self.branches {
            let start = (input.clone(), numbers.clone(), events.clone());
            let (rows, parents) = transforms.apply(context, start, &mut part, &mut refusals)?;
            // As one more column, each row's parent follows it through the routes.
            let rows = unnamed(rows.columns().iter().cloned().chain([Arc::new(parents) as _]))?;
            for (outlet, rows) in routes.split(context, &rows, &mut part, &mut refusals)? {
                let shaped = Routed {
                    columns: shape(context, outlet, &rows)?,
                    placed: outlet.placed.clone(),
                    parents: rows.column(rows.num_columns() - 1).as_primitive().clone(),
                };
                routed.extend(partition_filter::keep(context, shaped)?);
            }
        }
        if refusals.is_empty() {
            return Ok((routed, refusals));
        }
        refusals.sort_by_key(|(row, _)| *row);
        refusals.dedup_by_key(|(row, _)| *row);
        // Another route, or a sibling that a transform has made of it, may have taken a refused row.
        let mut is_accepted = vec![true; range.len()];
        refusals.iter().for_each(|(row, _)| is_accepted[row - range.start] = false);
        for routed in &mut routed {
            let accepts = |parent: u32| is_accepted[parent as usize - range.start];
            routed.retain(&BooleanArray::from_unary(&routed.parents, accepts))?;
        }
        routed.retain(|routed| !routed.parents.is_empty());
        Ok((routed, refusals))
    }
}

fn bytes_of(array: &ArrayRef) -> u64 {
    array.to_data().get_slice_memory_size().unwrap_or_default() as u64
}

/// The start and length of each half, in the order for a stack.
pub(crate) fn halves(start: usize, count: usize) -> [(usize, usize); 2] {
    [(start + count / 2, count - count / 2), (start, count / 2)]
}

pub(crate) fn unnamed(columns: impl IntoIterator<Item = ArrayRef>) -> Result<RecordBatch> {
    Ok(RecordBatch::try_from_iter_with_nullable(
        columns.into_iter().map(|array| ("", array, true)),
    )?)
}
