//! Sends a batch's rows to their targets, and gives them each target's columns.

use std::iter::repeat_n;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::cast::AsArray;
use arrow_array::types::UInt32Type;
use arrow_array::{ArrayRef, RecordBatch, StringArray, new_null_array};
use millrace_model::{Answer, Column, TableId, Unstorable};
use millrace_plan::ColumnSource;
use millrace_sandbox::TableRouter;

use super::coerce::recode;
use super::context::{BranchContext, Refusals, explain};
use super::dataflow::{Dataflow, PlacedTarget};
use super::partition::scatter;
use super::shared::SharedPart;

/// Each of one branch's routes, with its guest if it has one, and an outlet for each destination
/// that the sink takes.
pub(crate) struct Routes(Vec<(Option<TableRouter>, Vec<Option<Outlet>>)>);

pub(crate) struct Outlet {
    pub(crate) placed: Arc<PlacedTarget>,
    columns: Vec<ColumnSource>,
}

impl Routes {
    pub(crate) fn open(context: &BranchContext, dataflow: &Dataflow) -> Result<Self> {
        let branch = context.branch();
        let outlet = |id: &TableId| -> Result<Outlet> {
            let placed =
                dataflow.targets.get(id).with_context(|| format!("{id} is not planned"))?;
            placed.obstacle.clone().map_or(Ok(()), Err)?;
            Ok(Outlet {
                columns: branch.column_sources(id, &placed.schema().columns),
                placed: placed.clone(),
            })
        };
        let routes = branch.routes.iter().map(|route| {
            let guest = route.router.as_ref().map(|router| -> Result<_> {
                let guest = context.job.components.router(router.component)?;
                Ok(guest.open(branch.id(), branch.output(), route.destinations.len()))
            });
            let outlets = route.destinations.iter().map(|id| id.as_ref().map(outlet).transpose());
            Ok((guest.transpose()?, outlets.collect::<Result<_>>()?))
        });
        routes.collect::<Result<_>>().map(Routes)
    }

    /// The rows for each outlet that gets any. The last column of `rows` has their source rows.
    pub(super) fn split(
        &mut self,
        context: &BranchContext,
        rows: &RecordBatch,
        shared: &mut SharedPart,
        refusals: &mut Refusals,
    ) -> Result<Vec<(&Outlet, RecordBatch)>> {
        let (branch, mut routed) = (context.branch(), Vec::new());
        if rows.num_rows() == 0 {
            return Ok(routed);
        }
        let parents = rows.column(rows.num_columns() - 1).as_primitive::<UInt32Type>();
        for (route, (guest, outlets)) in branch.routes.iter().zip(&mut self.0) {
            let mut parts = vec![(0, rows.clone())];
            if let (Some(router), Some(guest)) = (&route.router, guest) {
                let (chosen, refused) = shared.route(context, router.component, || {
                    let schema = branch.output();
                    let read =
                        router.reads.iter().map(|&column| context.decoded(schema, rows, column));
                    let Answer { output, rejected } =
                        guest.route(&read.collect::<Result<Vec<_>, _>>()?, rows.num_rows())?;
                    Ok((output, context.refusals(router.component, rejected, schema, rows)))
                })?;
                refusals.extend(
                    refused.into_iter().map(|(row, why)| (parents.value(row) as usize, why)),
                );
                // Rejected rows have chosen the place after the last.
                parts = scatter(rows, &chosen, outlets.len() + 1)?;
            }
            let outlets = &*outlets;
            routed.extend(
                parts
                    .into_iter()
                    .filter_map(|(outlet, rows)| Some((outlets.get(outlet)?.as_ref()?, rows))),
            );
        }
        Ok(routed)
    }
}

/// A branch's output rows in the columns and types with which the outlet's target is stored.
pub(crate) fn shape(
    context: &BranchContext,
    outlet: &Outlet,
    rows: &RecordBatch,
) -> Result<Vec<ArrayRef>> {
    let (text, id, schema) = (&context.job.text, context.branch().id(), context.branch().output());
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
