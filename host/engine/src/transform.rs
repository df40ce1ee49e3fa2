//! Passes a batch through its table's transforms.

use anyhow::Result;
use arrow_array::{ArrayRef, RecordBatch, UInt32Array};
use arrow_schema::SchemaRef;
use arrow_select::take::take;
use millrace_model::{Cause, Diagnostic, OutputColumn, arrow_schema, describe_key, record_batch};
use millrace_sandbox::{TableTransform, Transformed};

use crate::channel::FlowContext;

/// The guests of one flow's steps, each with the Arrow schema of its output.
pub(crate) struct Transforms(Vec<(TableTransform, SchemaRef)>);

impl Transforms {
    pub(crate) fn open(context: &FlowContext) -> Result<Self> {
        let flow = &context.flow;
        let steps = flow.steps.iter().enumerate().map(|(index, step)| {
            let transform = context.shared.components.transform(step.component)?;
            Ok((
                transform.open(flow.id(), flow.input_of(index), &step.plan)?,
                arrow_schema(&step.output),
            ))
        });
        steps.collect::<Result<_>>().map(Transforms)
    }

    /// `remap` is told each output row's input row, by every step that is not one to one.
    pub(crate) fn apply(
        &mut self,
        context: &FlowContext,
        mut rows: RecordBatch,
        mut remap: impl FnMut(&UInt32Array) -> Result<()>,
    ) -> Result<RecordBatch> {
        let flow = &context.flow;
        for (index, (step, (guest, arrow))) in flow.steps.iter().zip(&mut self.0).enumerate() {
            let input = flow.input_of(index);
            let read = step.plan.reads.iter().map(|&column| context.decoded(input, &rows, column));
            let Transformed { columns, parents } = guest
                .apply(&read.collect::<Result<Vec<_>, _>>()?, rows.num_rows())?
                .map_err(|rejection| context.rejected(step.component, rejection, input, &rows))?;

            parents.iter().try_for_each(&mut remap)?;
            let mut computed = columns.into_iter();
            let mut output: Vec<ArrayRef> = Vec::new();
            for column in &step.plan.columns {
                match (column, &parents) {
                    (OutputColumn::Passed { input, .. }, None) => {
                        output.push(rows.column(*input).clone())
                    }
                    (OutputColumn::Passed { input, .. }, Some(parents)) => {
                        output.push(take(rows.column(*input), parents, None)?);
                    }
                    (OutputColumn::Computed(column), _) => {
                        let encode = |array| {
                            context.shared.text.encode(array, &column.data_type, output.len())
                        };
                        let encoded = computed.next().map(encode).transpose().map_err(|error| {
                            let row = error.row.unwrap_or(0);
                            let row =
                                parents.as_ref().map_or(row, |parents| parents.value(row) as usize);
                            Diagnostic::new(format!(
                                "component {} gave {}.{} a value ({}) which {}",
                                context.shared.components.name(step.component),
                                flow.id(),
                                column.name,
                                describe_key(input, &rows, row),
                                error.reason
                            ))
                            .help(error.help)
                            .because(Cause::Row)
                        })?;
                        output.extend(encoded);
                    }
                }
            }
            rows = record_batch(
                arrow,
                output,
                parents.map_or(rows.num_rows(), |parents| parents.len()),
            )?;
        }
        Ok(rows)
    }
}
