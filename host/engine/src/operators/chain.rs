//! One source table's operators for one sink: a batch goes in, and the rows for each target come out.

use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch, UInt32Array};
use arrow_select::take::take;
use millrace_expr::Events;
use millrace_model::{Diagnostic, ErrorKind, Limits, TableId};
use millrace_plan::Flow;

use super::dataflow::{Dataflow, Routed};
use super::flow_context::FlowContext;
use super::route::{Routes, shape};
use super::transform::Transforms;
use super::{events, partition_filter};
use crate::runtime::JobContext;

/// Holds the flow's guest instances.
pub(crate) struct OperatorChain {
    context: FlowContext,
    transforms: Transforms,
    routes: Routes,
    /// A refused row is left out, and does not fail the batch.
    tolerates: bool,
    /// How many rows at a time fit the memory of its guests.
    most_rows: usize,
    /// Why no row may pass.
    withheld: Option<Diagnostic>,
}

/// Rows of a batch, each with why it was refused.
pub(crate) type Refusals = Vec<(usize, Diagnostic)>;

impl OperatorChain {
    pub(crate) fn open(
        job: &Arc<JobContext>,
        dataflow: &Dataflow,
        source: &TableId,
    ) -> Result<Self> {
        let flow =
            dataflow.flows.get(source).with_context(|| format!("{source} is not planned"))?;
        let context =
            FlowContext { job: job.clone(), flow: flow.clone(), read: job.metrics.source(source) };
        Ok(OperatorChain {
            transforms: Transforms::open(&context)?,
            routes: Routes::open(&context, dataflow)?,
            tolerates: dataflow.dead_letters,
            most_rows: usize::MAX,
            withheld: dataflow.withheld.get(source).cloned(),
            context,
        })
    }

    pub(crate) fn flow(&self) -> &Arc<Flow> {
        &self.context.flow
    }

    /// Guests are functions of the row, so a batch that fails can be halved until it fits their
    /// memory, or until the rows at fault stand alone.
    pub(crate) fn pass(
        &mut self,
        rows: &RecordBatch,
        events: &Events,
    ) -> Result<(Vec<Routed>, Refusals)> {
        let _span = tracing::info_span!("table", table = %self.context.flow.id()).entered();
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
            match self
                .pass_part(&rows.slice(start, count), start as u32, events)
                .map_err(anyhow::Error::downcast::<Diagnostic>)
            {
                Ok(part) => {
                    if count < rows.num_rows() {
                        bytes += part
                            .iter()
                            .flat_map(|routed| &routed.columns)
                            .map(bytes_of)
                            .sum::<u64>();
                        self.check_output(bytes, rows)?;
                    }
                    routed.extend(part);
                }
                Err(Ok(why)) if why.kind == ErrorKind::Memory && count > 1 => {
                    self.most_rows = count.div_ceil(2);
                    tracing::debug!("{why}; trying {} rows at a time", self.most_rows);
                    parts.push((start, count));
                }
                Err(Ok(why)) if why.kind == ErrorKind::Row && self.tolerates && count == 1 => {
                    refusals.push((start, why))
                }
                Err(Ok(why)) if why.kind == ErrorKind::Row && self.tolerates => {
                    parts.extend(halves(start, count))
                }
                Err(error) => return Err(error.map_or_else(|other| other, Into::into)),
            }
        }
        Ok((routed, refusals))
    }

    /// The output limit is for a whole batch, however many parts it is cut into.
    fn check_output(&self, bytes: u64, rows: &RecordBatch) -> Result<(), Diagnostic> {
        let (flow, components) = (&self.context.flow, &self.context.job.pipeline.components);
        let Some(rule) = flow
            .components()
            .map(|index| &components[index])
            .max_by_key(|rule| rule.limits.output_bytes)
        else {
            return Ok(());
        };
        let passed: u64 = rows.columns().iter().map(bytes_of).sum();
        if bytes / flow.routes.len().max(1) as u64
            <= rule.limits.output_bytes.saturating_add(passed)
        {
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
        rows: &RecordBatch,
        first: u32,
        events: &Events,
    ) -> Result<Vec<Routed>> {
        let row_numbers = UInt32Array::from_iter_values(first..first + rows.num_rows() as u32);
        let (events, mut parents): (_, ArrayRef) =
            (events::pick(events, &row_numbers)?, Arc::new(row_numbers));
        let rows = self.transforms.apply(&self.context, rows.clone(), events, |kept| {
            parents = take(&parents, kept, None)?;
            Ok(())
        })?;
        // As one more column, each row's parent follows it through the routes.
        let rows = unnamed(rows.columns().iter().cloned().chain([parents]))?;
        let routed = self.routes.split(&self.context, &rows)?.into_iter().map(|(outlet, rows)| {
            let routed = Routed {
                columns: shape(&self.context, outlet, &rows)?,
                placed: outlet.placed.clone(),
                parents: rows.column(rows.num_columns() - 1).as_primitive().clone(),
            };
            partition_filter::keep(&self.context, routed)
        });
        routed.filter_map(Result::transpose).collect()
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
