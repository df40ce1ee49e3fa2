//! One flow at work: a batch goes in, and the rows for each target come out.

use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch, UInt32Array};
use arrow_select::take::take;
use millrace_expr::Events;
use millrace_model::{Cause, Cells, Diagnostic, Limits, Schema, TableId, Unstorable, describe_key};
use millrace_plan::Flow;
use millrace_sandbox::Rejection;

use crate::progress::Counter;
use crate::route::{Routes, shape};
use crate::transform::Transforms;
use crate::wiring::{Shared, Stored, Wiring};
use crate::{events, slice};

/// Holds the flow's guest instances.
pub(crate) struct Channel {
    context: FlowContext,
    transforms: Transforms,
    routes: Routes,
    /// A refused row is left out, and does not fail the batch.
    tolerates: bool,
    /// How many rows at a time fit the memory of its guests.
    most_rows: usize,
}

/// Rows of a batch, each with why it was refused.
pub(crate) type Refusals = Vec<(usize, Diagnostic)>;

/// A flow, with what its operators need of the job.
pub(crate) struct FlowContext {
    pub(crate) shared: Arc<Shared>,
    pub(crate) flow: Arc<Flow>,
    pub(crate) read: Arc<Counter>,
}

/// Rows in the columns and types of one target, without those that a change log adds.
pub(crate) struct Routed {
    pub(crate) stored: Arc<Stored>,
    pub(crate) columns: Vec<ArrayRef>,
    /// The source row of each.
    pub(crate) parents: UInt32Array,
}

impl Channel {
    pub(crate) fn open(shared: &Arc<Shared>, wiring: &Wiring, source: &TableId) -> Result<Self> {
        let flow = wiring.flows.get(source).with_context(|| format!("{source} is not planned"))?;
        let context = FlowContext {
            shared: shared.clone(),
            flow: flow.clone(),
            read: shared.progress.source(source),
        };
        Ok(Channel {
            transforms: Transforms::open(&context)?,
            routes: Routes::open(&context, wiring)?,
            tolerates: wiring.dead_letters,
            most_rows: usize::MAX,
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
                        bytes +=
                            part.iter().flat_map(|own| &own.columns).map(bytes_of).sum::<u64>();
                        self.check_output(bytes, rows)?;
                    }
                    routed.extend(part);
                }
                Err(Ok(why)) if why.cause == Cause::Memory && count > 1 => {
                    self.most_rows = count.div_ceil(2);
                    log::debug!("{why}; trying {} rows at a time", self.most_rows);
                    parts.push((start, count));
                }
                Err(Ok(why)) if why.cause == Cause::Row && self.tolerates && count == 1 => {
                    refusals.push((start, why))
                }
                Err(Ok(why)) if why.cause == Cause::Row && self.tolerates => {
                    parts.extend(halves(start, count))
                }
                Err(error) => return Err(error.map_or_else(|other| other, Into::into)),
            }
        }
        Ok((routed, refusals))
    }

    /// The output limit is for a whole batch, however many parts it is cut into.
    fn check_output(&self, bytes: u64, rows: &RecordBatch) -> Result<(), Diagnostic> {
        let (flow, components) = (&self.context.flow, &self.context.shared.pipeline.components);
        let Some(rule) =
            flow.components().map(|own| &components[own]).max_by_key(|own| own.limits.output_bytes)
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
        let own = UInt32Array::from_iter_values(first..first + rows.num_rows() as u32);
        let (events, mut parents): (_, ArrayRef) = (events::pick(events, &own)?, Arc::new(own));
        let rows = self.transforms.apply(&self.context, rows.clone(), events, |own| {
            parents = take(&parents, own, None)?;
            Ok(())
        })?;
        // As one more column, each row's parent follows it through the routes.
        let rows = unnamed(rows.columns().iter().cloned().chain([parents]))?;
        let routed = self.routes.split(&self.context, &rows)?.into_iter().map(|(outlet, rows)| {
            let routed = Routed {
                columns: shape(&self.context, outlet, &rows)?,
                stored: outlet.stored.clone(),
                parents: rows.column(rows.num_columns() - 1).as_primitive().clone(),
            };
            slice::keep(&self.context, routed)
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

impl FlowContext {
    /// A column of `rows` with its text in UTF-8.
    pub(crate) fn decoded(
        &self,
        schema: &Schema,
        rows: &RecordBatch,
        column: usize,
    ) -> Result<ArrayRef, Diagnostic> {
        let decoded = self.shared.text.decode(
            rows.column(column),
            &schema.columns[column].data_type,
            column,
            &self.read,
        );
        decoded.map_err(|error| explain(self.flow.id(), error, schema, rows))
    }

    pub(crate) fn rejected(
        &self,
        component: usize,
        rejection: Rejection,
        schema: &Schema,
        rows: &RecordBatch,
    ) -> Diagnostic {
        let (name, key) =
            (self.shared.components.name(component), describe_key(schema, rows, rejection.row));
        let message = format!(
            "component {name} rejected a row of {} ({key}): {}",
            self.flow.id(),
            rejection.message
        );
        Diagnostic::new(message)
            .help("mend the row, or change the component's config to take it")
            .because(Cause::Row)
    }
}

/// `rows` come from the source table `table`.
pub(crate) fn explain(
    table: &TableId,
    error: Unstorable,
    schema: &Schema,
    rows: &RecordBatch,
) -> Diagnostic {
    let row = error.row.unwrap_or(0);
    let key = describe_key(schema, rows, row);
    let subject = match error.column {
        Some(index) => {
            let column = &schema.columns[index];
            let value = Cells::new(rows.column(index), &column.data_type).get(row);
            format!("{table}.{} holds {value} ({key}), which", column.name)
        }
        None => format!("{table} has a row ({key}) which"),
    };
    Diagnostic::new(format!("{subject} {}", error.reason)).help(error.help).because(Cause::Row)
}
