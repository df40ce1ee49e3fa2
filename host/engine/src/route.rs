//! Sends a batch's rows to their targets, and gives them each target's columns.

use std::iter::repeat_n;
use std::sync::Arc;

use anyhow::Result;
use arrow_array::{ArrayRef, RecordBatch, StringArray, new_null_array};
use millrace_model::Column;
use millrace_plan::{ColumnSource, Outlet};
use millrace_sandbox::TableRouter;

use crate::coerce::widen;
use crate::lane::FlowContext;
use crate::partition::scatter;

/// The guest of each of one flow's routes that has one.
pub(crate) struct Routes(Vec<Option<TableRouter>>);

impl Routes {
    pub(crate) fn open(context: FlowContext) -> Result<Self> {
        let flow = context.flow();
        let guests = flow.routes.iter().map(|route| {
            let Some(router) = &route.router else { return Ok(None) };
            let router = context.shared.components.router(router.component)?;
            Ok(Some(router.open(context.table(), flow.output(), route.outlets.len())?))
        });
        guests.collect::<Result<_>>().map(Routes)
    }

    /// The rows for each outlet that gets any.
    pub(crate) fn split<'a>(
        &mut self,
        context: FlowContext<'a>,
        rows: &RecordBatch,
    ) -> Result<Vec<(&'a Outlet, RecordBatch)>> {
        let (flow, mut routed) = (context.flow(), Vec::new());
        if rows.num_rows() == 0 {
            return Ok(routed);
        }
        for (route, guest) in flow.routes.iter().zip(&mut self.0) {
            let (Some(router), Some(guest)) = (&route.router, guest) else {
                routed.push((&route.outlets[0], rows.clone()));
                continue;
            };
            let read =
                router.reads.iter().map(|&column| context.decoded(flow.output(), rows, column));
            let chosen =
                guest.route(&read.collect::<Result<Vec<_>, _>>()?, rows.num_rows())?.map_err(
                    |rejection| context.rejected(router.component, rejection, flow.output(), rows),
                )?;
            let parts = scatter(rows, &chosen, route.outlets.len())?;
            routed.extend(parts.into_iter().map(|(outlet, rows)| (&route.outlets[outlet], rows)));
        }
        Ok(routed)
    }
}

/// A flow's output rows in the columns and types with which `sink` stores the outlet's target.
pub(crate) fn shape(
    context: FlowContext,
    outlet: &Outlet,
    sink: usize,
    rows: &RecordBatch,
) -> Result<Vec<ArrayRef>> {
    let (shared, schema, count) = (context.shared, context.flow().output(), rows.num_rows());
    let column = |(source, stored): (&ColumnSource, &Column)| -> Result<ArrayRef> {
        let to = &stored.data_type;
        match *source {
            ColumnSource::Null => Ok(new_null_array(&to.arrow(), count)),
            ColumnSource::SourceName => {
                let names =
                    StringArray::from_iter_values(repeat_n(context.table().to_string(), count));
                Ok(shared.text.encode(Arc::new(names), to, 0)?)
            }
            ColumnSource::Column(index) => {
                let from = &schema.columns[index].data_type;
                if from.raw_charset() == to.raw_charset() {
                    return widen(rows.column(index), from, to);
                }
                let encoded = shared.text.encode(context.decoded(schema, rows, index)?, to, index);
                Ok(encoded.map_err(|error| context.explain(error, schema, rows))?)
            }
        }
    };
    let stored = &shared.plan.sinks[sink].placements[outlet.target].table.schema;
    outlet.columns.iter().zip(&stored.columns).map(column).collect()
}
