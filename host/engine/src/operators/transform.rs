//! Passes a batch through one branch's steps.

use anyhow::Result;
use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch, UInt32Array};
use arrow_schema::SchemaRef;
use arrow_select::filter::FilterBuilder;
use arrow_select::take::take;
use millrace_expr::Events;
use millrace_model::{
    Answer, Column, Diagnostic, ErrorKind, OutputColumn, arrow_schema, describe_key, record_batch,
};
use millrace_plan::{Step, Work};
use millrace_sandbox::{TableTransform, Transformed};

use super::context::{BranchContext, Refusals};
use super::evaluate::Evaluator;
use super::events;
use super::shared::{SharedPart, Stepped};

/// One branch's steps at work, each with the Arrow schema of its output.
pub(crate) struct Transforms(Vec<(StepOperator, SchemaRef)>);

enum StepOperator {
    /// With its component.
    Guest(TableTransform, usize),
    Expressions(Evaluator),
}

/// A step's columns, the input row of each row unless that is the same, and the refused input rows.
type Output = (Vec<ArrayRef>, Option<UInt32Array>, Refusals);

impl Transforms {
    pub(crate) fn open(context: &BranchContext) -> Result<Self> {
        let branch = context.branch();
        let steps = branch.steps.iter().enumerate().map(|(index, step)| {
            let operator = match &step.work {
                Work::Component(component) => StepOperator::Guest(
                    context.job.components.transform(*component)?.open(
                        branch.id(),
                        branch.input_of(index),
                        &step.plan,
                    ),
                    *component,
                ),
                Work::Expressions(evaluation) => {
                    StepOperator::Expressions(Evaluator::open(context, index, evaluation)?)
                }
            };
            Ok((operator, arrow_schema(&step.output)))
        });
        steps.collect::<Result<_>>().map(Transforms)
    }

    /// Takes and gives rows with the number of each one's source row, by which it adds to `refusals`.
    pub(super) fn apply(
        &mut self,
        context: &BranchContext,
        (mut rows, mut numbers, mut events): (RecordBatch, UInt32Array, Events),
        shared: &mut SharedPart,
        refusals: &mut Refusals,
    ) -> Result<(RecordBatch, UInt32Array)> {
        for (index, (operator, arrow)) in self.0.iter_mut().enumerate() {
            let stepped = shared.step(context, index, || {
                let (columns, parents, refusals) = match operator {
                    StepOperator::Guest(guest, component) => {
                        through_guest(context, index, (guest, *component), &rows)?
                    }
                    StepOperator::Expressions(evaluator) => {
                        through_expressions(context, index, evaluator, &rows, &events)?
                    }
                };
                let count = parents.as_ref().map_or(rows.num_rows(), |parents| parents.len());
                Ok(Stepped { rows: record_batch(arrow, columns, count)?, parents, refusals })
            })?;
            let refused = stepped.refusals.into_iter();
            refusals.extend(refused.map(|(row, why)| (numbers.value(row) as usize, why)));
            if let Some(parents) = &stepped.parents {
                numbers = take(&numbers, parents, None)?.as_primitive().clone();
                events = events::pick(&events, parents)?;
            }
            rows = stepped.rows;
        }
        Ok((rows, numbers))
    }
}

/// The output's columns, from the passed ones and from the computed ones in their order.
fn assemble(
    step: &Step,
    computed: Vec<ArrayRef>,
    passed: impl Fn(usize) -> Result<ArrayRef>,
    finish: impl Fn(ArrayRef, &Column) -> Result<ArrayRef>,
) -> Result<Vec<ArrayRef>> {
    let mut computed = computed.into_iter();
    let columns = step.plan.columns.iter().filter_map(|column| match column {
        OutputColumn::Passed { input, .. } => Some(passed(*input)),
        OutputColumn::Computed(column) => Some(finish(computed.next()?, column)),
    });
    columns.collect()
}

fn through_guest(
    context: &BranchContext,
    index: usize,
    (guest, component): (&mut TableTransform, usize),
    rows: &RecordBatch,
) -> Result<Output> {
    let (branch, job) = (context.branch(), &context.job);
    let (step, input) = (&branch.steps[index], branch.input_of(index));
    let read = step.plan.reads.iter().map(|&column| context.decoded(input, rows, column));
    let Answer { output: Transformed { columns, parents }, rejected } =
        guest.apply(&read.collect::<Result<Vec<_>, _>>()?, rows)?;
    let passed = |column| {
        Ok(parents.as_ref().map_or_else(
            || Ok(rows.column(column).clone()),
            |parents| take(rows.column(column), parents, None),
        )?)
    };
    let encode = |array, column: &Column| {
        job.text.encode(array, &column.data_type, 0).map_err(|error| {
            let row = error.row.unwrap_or(0);
            let key = describe_key(
                input,
                rows,
                parents.as_ref().map_or(row, |parents| parents.value(row) as usize),
            );
            let message = format!(
                "component {} gave {}.{} a value ({key}) which {}",
                job.components.name(component),
                branch.id(),
                column.name,
                error.reason
            );
            Diagnostic::new(message).help(error.help).with_kind(ErrorKind::Row).into()
        })
    };
    let columns = assemble(step, columns, passed, encode)?;
    Ok((columns, parents, context.refusals(component, rejected, input, rows)))
}

fn through_expressions(
    context: &BranchContext,
    index: usize,
    evaluator: &mut Evaluator,
    rows: &RecordBatch,
    events: &Events,
) -> Result<Output> {
    let (step, (computed, kept, refusals)) =
        (&context.branch().steps[index], evaluator.apply(context, rows, events)?);
    let mut columns =
        assemble(step, computed, |column| Ok(rows.column(column).clone()), |array, _| Ok(array))?;
    let kept = kept.filter(|kept| kept.false_count() > 0);
    if let Some(filter) = kept.as_ref().map(|kept| FilterBuilder::new(kept).optimize().build()) {
        columns = columns.iter().map(|column| filter.filter(column)).collect::<Result<_, _>>()?;
    }
    let parents = kept.map(|kept| {
        UInt32Array::from_iter_values(kept.values().set_indices().map(|row| row as u32))
    });
    for &column in step.plan.key.iter().filter(|&&column| columns[column].null_count() > 0) {
        let Some(row) = (0..columns[column].len()).find(|&row| columns[column].is_null(row)) else {
            continue;
        };
        let key = describe_key(
            context.branch().input_of(index),
            rows,
            parents.as_ref().map_or(row, |parents| parents.value(row) as usize),
        );
        let message = format!(
            "a row of {} ({key}) has NULL in `{}`, which is in its new key",
            context.branch().id(),
            step.output.columns[column].name
        );
        return Err(Diagnostic::new(message)
            .help("give it a value with `COALESCE`, or leave such rows out with a `filter`")
            .with_kind(ErrorKind::Row)
            .into());
    }
    Ok((columns, parents, refusals))
}
