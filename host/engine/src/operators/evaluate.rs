//! Runs a step's expressions, and the functions that they call.

use anyhow::Result;
use arrow_array::{ArrayRef, BooleanArray, RecordBatch};
use millrace_expr::{Events, Fault, Program, RejectedCall, from_stored, to_stored};
use millrace_model::{Diagnostic, ErrorKind, Rejection, describe_key};
use millrace_plan::Evaluation;
use millrace_sandbox::FunctionCall;

use super::context::{BranchContext, GUEST_ADVICE, Refusals};

pub(crate) struct Evaluator {
    rule: Option<usize>,
    step: usize,
    program: Program,
    /// For each of the program's calls, the guest and its component.
    calls: Vec<(FunctionCall, usize)>,
}

impl Evaluator {
    pub(crate) fn open(
        context: &BranchContext,
        step: usize,
        evaluation: &Evaluation,
    ) -> Result<Self> {
        let (pipeline, components) = (&context.job.pipeline, &context.job.components);
        let program = pipeline.compile(evaluation.rule, (context.branch(), step), components)?;
        let calls = program.calls.iter().map(|call| {
            let component = pipeline.function_component(call.function);
            Ok((
                components.function(component)?.open(
                    context.branch().id(),
                    &call.arguments,
                    &call.result,
                ),
                component,
            ))
        });
        Ok(Evaluator { rule: evaluation.rule, step, calls: calls.collect::<Result<_>>()?, program })
    }

    /// The computed columns for all rows, which rows are kept, and those that a function has rejected.
    pub(crate) fn apply(
        &mut self,
        context: &BranchContext,
        rows: &RecordBatch,
        events: &Events,
    ) -> Result<(Vec<ArrayRef>, Option<BooleanArray>, Refusals)> {
        let (branch, job) = (context.branch(), &context.job);
        let (input, mut inputs) = (branch.input_of(self.step), vec![None; rows.num_columns()]);
        for &column in &branch.steps[self.step].plan.reads {
            inputs[column] = Some(from_stored(
                &context.decoded(input, rows, column)?,
                &input.columns[column].data_type,
            ));
        }
        let mut caller =
            |call: usize, arguments: &[ArrayRef], count| self.calls[call].0.apply(arguments, count);
        let refusal = |row, at, problem: String, help: &str| {
            let key = describe_key(input, rows, row);
            let message =
                format!("an expression fails on a row of {} ({key}): {problem}", branch.id());
            job.pipeline.point(
                self.rule,
                at,
                Diagnostic::new(message).help(help).with_kind(ErrorKind::Row),
            )
        };
        let evaluated = self.program.run(&inputs, events, rows.num_rows(), &mut caller);
        let evaluated = evaluated.map_err(|fault| match fault {
            Fault::Call(error) => error,
            Fault::Row { row, at, problem, help } => refusal(row, at, problem, help),
        })?;
        let refusals =
            evaluated.rejected.into_iter().map(|RejectedCall { call, at, rejection }| {
                let Rejection { row, message, stack } = rejection;
                let verb = if stack.is_empty() { "rejected it" } else { "failed" };
                let problem = format!(
                    "component {} {verb}: {message}",
                    job.components.name(self.calls[call].1)
                );
                (row, refusal(row, at, problem, GUEST_ADVICE).with_stack(stack))
            });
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
            refusals.collect(),
        ))
    }
}
