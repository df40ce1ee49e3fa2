//! Runs a step's expressions, and the functions that they call.

use anyhow::Result;
use arrow_array::{ArrayRef, BooleanArray, RecordBatch};
use millrace_expr::{Events, Fault, Program, from_stored, to_stored};
use millrace_model::{Diagnostic, ErrorKind, describe_key};
use millrace_plan::Evaluation;
use millrace_sandbox::FunctionCall;

use super::flow_context::FlowContext;

pub(crate) struct Evaluator {
    rule: Option<usize>,
    step: usize,
    program: Program,
    /// For each of the program's calls, the guest and its component.
    calls: Vec<(FunctionCall, usize)>,
}

impl Evaluator {
    pub(crate) fn open(
        context: &FlowContext,
        step: usize,
        evaluation: &Evaluation,
    ) -> Result<Self> {
        let (pipeline, components) = (&context.job.pipeline, &context.job.components);
        let program = pipeline.compile(evaluation.rule, (&context.flow, step), components)?;
        let calls = program.calls.iter().map(|call| {
            let component = pipeline.function_component(call.function);
            Ok((
                components.function(component)?.open(
                    context.flow.id(),
                    &call.arguments,
                    &call.result,
                )?,
                component,
            ))
        });
        Ok(Evaluator { rule: evaluation.rule, step, calls: calls.collect::<Result<_>>()?, program })
    }

    /// The computed columns for all rows, and which rows pass the filter.
    pub(crate) fn apply(
        &mut self,
        context: &FlowContext,
        rows: &RecordBatch,
        events: &Events,
    ) -> Result<(Vec<ArrayRef>, Option<BooleanArray>)> {
        let (flow, job) = (&context.flow, &context.job);
        let (input, mut inputs) = (flow.input_of(self.step), vec![None; rows.num_columns()]);
        for &column in &flow.steps[self.step].plan.reads {
            inputs[column] = Some(from_stored(
                &context.decoded(input, rows, column)?,
                &input.columns[column].data_type,
            ));
        }
        let mut caller = |call: usize, arguments: &[ArrayRef], count: usize| {
            let (guest, component) = &mut self.calls[call];
            let name = job.components.name(*component);
            Ok(guest.apply(arguments, count)?.map_err(|rejection| {
                (rejection.row, format!("component {name} rejected it: {}", rejection.message))
            }))
        };
        let evaluated =
            self.program.run(&inputs, events, rows.num_rows(), &mut caller).map_err(|fault| {
                match fault {
                    Fault::Call(error) => error,
                    Fault::Row { row, at, problem, help } => {
                        let message = format!(
                            "an expression fails on a row of {} ({}): {problem}",
                            flow.id(),
                            describe_key(input, rows, row)
                        );
                        job.pipeline.point(
                            self.rule,
                            at,
                            Diagnostic::new(message).help(help).with_kind(ErrorKind::Row),
                        )
                    }
                }
            })?;
        context.read.add(0, evaluated.losses);
        let types = self
            .program
            .outputs
            .iter()
            .filter(|output| output.passes.is_none())
            .map(|output| &output.field.data_type);
        Ok((
            evaluated
                .computed
                .iter()
                .zip(types)
                .map(|(array, data_type)| to_stored(array, data_type))
                .collect(),
            evaluated.kept,
        ))
    }
}
