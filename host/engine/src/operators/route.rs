//! Sends a batch's rows to their targets, and gives them each target's columns.

use std::iter::repeat_n;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::{ArrayRef, RecordBatch, StringArray, new_null_array};
use millrace_model::{Column, TableId, Unstorable};
use millrace_plan::ColumnSource;
use millrace_sandbox::TableRouter;

use super::coerce::recode;
use super::dataflow::{Dataflow, PlacedTarget};
use super::flow_context::{FlowContext, explain};
use super::partition::scatter;

/// Each of one flow's routes, with its guest if it has one, and an outlet for each destination
/// that the sink takes.
pub(crate) struct Routes(Vec<(Option<TableRouter>, Vec<Option<Outlet>>)>);

pub(crate) struct Outlet {
    pub(crate) placed: Arc<PlacedTarget>,
    columns: Vec<ColumnSource>,
}

impl Routes {
    pub(crate) fn open(context: &FlowContext, dataflow: &Dataflow) -> Result<Self> {
        let flow = &context.flow;
        let outlet = |id: &TableId| -> Result<Outlet> {
            let placed =
                dataflow.targets.get(id).with_context(|| format!("{id} is not planned"))?;
            placed.obstacle.clone().map_or(Ok(()), Err)?;
            Ok(Outlet {
                columns: flow.column_sources(id, &placed.schema().columns),
                placed: placed.clone(),
            })
        };
        let routes = flow.routes.iter().map(|route| {
            let guest = route.router.as_ref().map(|router| {
                context.job.components.router(router.component)?.open(
                    flow.id(),
                    flow.output(),
                    route.destinations.len(),
                )
            });
            let outlets = route.destinations.iter().map(|id| id.as_ref().map(outlet).transpose());
            Ok((guest.transpose()?, outlets.collect::<Result<_>>()?))
        });
        routes.collect::<Result<_>>().map(Routes)
    }

    /// The rows for each outlet that gets any.
    pub(crate) fn split(
        &mut self,
        context: &FlowContext,
        rows: &RecordBatch,
    ) -> Result<Vec<(&Outlet, RecordBatch)>> {
        let (flow, mut routed) = (&context.flow, Vec::new());
        if rows.num_rows() == 0 {
            return Ok(routed);
        }
        for (route, (guest, outlets)) in flow.routes.iter().zip(&mut self.0) {
            let mut parts = vec![(0, rows.clone())];
            if let (Some(router), Some(guest)) = (&route.router, guest) {
                let read =
                    router.reads.iter().map(|&column| context.decoded(flow.output(), rows, column));
                let chosen = guest
                    .route(&read.collect::<Result<Vec<_>, _>>()?, rows.num_rows())?
                    .map_err(|rejection| {
                    context.rejected(router.component, rejection, flow.output(), rows)
                })?;
                parts = scatter(rows, &chosen, outlets.len())?;
            }
            let outlets = &*outlets;
            routed.extend(
                parts
                    .into_iter()
                    .filter_map(|(outlet, rows)| Some((outlets[outlet].as_ref()?, rows))),
            );
        }
        Ok(routed)
    }
}

/// A flow's output rows in the columns and types with which the outlet's target is stored.
pub(crate) fn shape(
    context: &FlowContext,
    outlet: &Outlet,
    rows: &RecordBatch,
) -> Result<Vec<ArrayRef>> {
    let (text, id, schema) = (&context.job.text, context.flow.id(), context.flow.output());
    let refused = |error: Unstorable| explain(id, error, schema, rows);
    let column = |(source, placed): (&ColumnSource, &Column)| -> Result<ArrayRef> {
        let to = &placed.data_type;
        match *source {
            ColumnSource::Null => Ok(new_null_array(&to.arrow(), rows.num_rows())),
            ColumnSource::SourceName => {
                let names =
                    StringArray::from_iter_values(repeat_n(id.to_string(), rows.num_rows()));
                Ok(text.encode(Arc::new(names), to, 0)?)
            }
            ColumnSource::Column(index) => {
                let types = (&schema.columns[index].data_type, to);
                Ok(recode(text, rows.column(index), types, index, &context.read)
                    .map_err(refused)?)
            }
        }
    };
    outlet.columns.iter().zip(&outlet.placed.schema().columns).map(column).collect()
}
