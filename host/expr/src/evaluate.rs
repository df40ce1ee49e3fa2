//! Evaluates a program on one batch, node by node.

use std::sync::Arc;
use std::time::SystemTime;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, BooleanArray, UInt32Array, new_null_array};
use arrow_buffer::{BooleanBuffer, BooleanBufferBuilder, NullBuffer};
use arrow_select::interleave::interleave;
use arrow_select::take::take;
use millrace_model::{Answer, Diagnostic, Rejection};

use crate::kernel::{Call, Context, bits, spread, validity};
use crate::node::{Kind, Node};
use crate::{Fault, Program, Spot, from_stored, to_stored};

type Result<T> = std::result::Result<T, Fault>;

/// The change that has brought each row. Each array has a value for each row, or one for all.
#[derive(Clone)]
pub struct Events {
    /// Text: `+I`, `-U`, `+U` or `-D`.
    pub types: ArrayRef,
    /// Milliseconds since 1970, as `Int64`.
    pub times: ArrayRef,
}

/// Makes one of [`Program::calls`] for some rows. It gives a value for each that it does not reject.
pub type Caller<'a> =
    dyn FnMut(usize, &[ArrayRef], usize) -> std::result::Result<Answer<ArrayRef>, Diagnostic> + 'a;

/// A row that a user-defined function has rejected.
pub struct RejectedCall {
    /// An index into [`Program::calls`].
    pub call: usize,
    pub at: Spot,
    pub rejection: Rejection,
}

pub struct Evaluated {
    /// Which rows pass the filter and are not rejected. `None` for all.
    pub kept: Option<BooleanArray>,
    pub rejected: Vec<RejectedCall>,
    /// For each computed output, a value for each input row. Those of rows that are not kept mean nothing.
    pub computed: Vec<ArrayRef>,
    /// How many values were changed under [`crate::Settings::is_lossy`].
    pub losses: u64,
}

struct Evaluation<'a, 'b> {
    program: &'a Program,
    inputs: &'a [Option<ArrayRef>],
    events: &'a Events,
    caller: &'a mut Caller<'b>,
    rows: usize,
    context: Context,
    outputs: Vec<Option<ArrayRef>>,
    operands: Vec<ArrayRef>,
    rejected: Vec<RejectedCall>,
    /// The rows that no function has rejected so far. Nothing more is computed for the others.
    accepted: BooleanBuffer,
}

impl Program {
    /// `inputs` has an array, in the layout of [`crate::Type::arrow`], for each of [`Program::reads`].
    pub fn run(
        &self,
        inputs: &[Option<ArrayRef>],
        events: &Events,
        rows: usize,
        caller: &mut Caller,
    ) -> Result<Evaluated> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64 * 1000;
        let context = Context { now, is_lossy: self.is_lossy, ..Context::default() };
        let outputs = vec![None; self.outputs.len()];
        let mut run = Evaluation {
            program: self,
            inputs,
            events,
            caller,
            rows,
            context,
            outputs,
            operands: Vec::new(),
            rejected: Vec::new(),
            accepted: BooleanBuffer::new_set(rows),
        };
        let all = BooleanBuffer::new_set(rows);
        let kept = self.filter.as_ref().map(|filter| Ok(run.truth(filter, &all)?.0)).transpose()?;
        let mut computed = Vec::new();
        for (index, node) in self
            .outputs
            .iter()
            .enumerate()
            .filter_map(|(index, output)| Some((index, output.node.as_ref()?)))
        {
            let value = run.outputs[index]
                .take()
                .map_or_else(|| run.value(node, kept.as_ref().unwrap_or(&all)), Ok)?;
            computed.push(if value.len() == rows {
                value
            } else {
                pick(&value, (0..rows).map(|_| Some(0)))?
            });
        }
        let kept = match run.rejected.is_empty() {
            true => kept,
            false => Some(run.without_rejected(kept.as_ref().unwrap_or(&all))),
        };
        Ok(Evaluated {
            kept: kept.map(|kept| BooleanArray::new(kept, None)),
            computed,
            losses: run.context.losses.get(),
            rejected: run.rejected,
        })
    }
}

impl Evaluation<'_, '_> {
    fn without_rejected(&self, active: &BooleanBuffer) -> BooleanBuffer {
        if self.rejected.is_empty() { active.clone() } else { active & &self.accepted }
    }

    /// A value for each row, or one for all. Only `active` rows may fail.
    fn value(&mut self, node: &Node, active: &BooleanBuffer) -> Result<ArrayRef> {
        let nothing = || Ok(new_null_array(&node.data_type.arrow(), 1));
        if active.count_set_bits() == 0 {
            return nothing();
        }
        let missing = || Fault::Call(Diagnostic::new("an expression lacks its input"));
        match &node.kind {
            Kind::Constant(value) => Ok(value.clone()),
            Kind::Input(input) => self.inputs[*input].clone().ok_or_else(missing),
            Kind::Output(output) => {
                if let (None, Some(expression)) =
                    (&self.outputs[*output], &self.program.outputs[*output].node)
                {
                    self.outputs[*output] =
                        Some(self.value(expression, &BooleanBuffer::new_set(self.rows))?);
                }
                self.outputs[*output].clone().ok_or_else(missing)
            }
            Kind::EventType => Ok(self.events.types.clone()),
            Kind::EventTime => Ok(self.events.times.clone()),
            Kind::Kernel(kernel) => {
                let arguments = node
                    .arguments
                    .iter()
                    .map(|argument| self.value(argument, active))
                    .collect::<Result<Vec<_>>>()?;
                let active = NullBuffer::new(self.without_rejected(active));
                if active.null_count() == self.rows {
                    return nothing();
                }
                let active = Some(active).filter(|active| active.null_count() > 0);
                let call = Call {
                    arguments: &arguments,
                    rows: self.rows,
                    active: active.as_ref(),
                    context: &self.context,
                };
                kernel(&call).map_err(|(row, refusal)| Fault::Row {
                    row,
                    at: node.at,
                    problem: refusal.problem.into(),
                    help: refusal.help,
                })
            }
            Kind::And | Kind::Or => self.connect(node, active),
            Kind::Coalesce | Kind::Case => self.choose(node, active),
            Kind::Let => {
                let operand = self.value(&node.arguments[0], active)?;
                self.operands.push(operand);
                let value = self.value(&node.arguments[1], active);
                self.operands.pop();
                value
            }
            Kind::Operand => self.operands.last().cloned().ok_or_else(missing),
            Kind::User(call) => self.call(*call, node, active),
        }
    }

    /// The active rows where a condition is true, and those where it is false.
    fn truth(
        &mut self,
        node: &Node,
        active: &BooleanBuffer,
    ) -> Result<(BooleanBuffer, BooleanBuffer)> {
        let value = self.value(node, active)?;
        let known = active & &bits(validity(&value, self.rows), self.rows);
        let truth = match value.as_boolean().values() {
            bits if bits.len() == self.rows => bits.clone(),
            one => BooleanBuffer::collect_bool(self.rows, |_| one.value(0)),
        };
        Ok((&known & &truth, &known & &!&truth))
    }

    fn connect(&mut self, node: &Node, active: &BooleanBuffer) -> Result<ArrayRef> {
        let is_and = matches!(node.kind, Kind::And);
        let (mut open, mut unanimous) = (active.clone(), active.clone());
        for argument in &node.arguments {
            let (holds, fails) = self.truth(argument, &open)?;
            let (agrees, decides) = if is_and { (holds, fails) } else { (fails, holds) };
            (open, unanimous) = (&open & &!&decides, &unanimous & &agrees);
        }
        let known = NullBuffer::new(&!&open | &unanimous);
        Ok(Arc::new(BooleanArray::new(if is_and { open } else { !&open }, Some(known))))
    }

    fn choose(&mut self, node: &Node, active: &BooleanBuffer) -> Result<ArrayRef> {
        let mut results = vec![new_null_array(&node.data_type.arrow(), 1)];
        let (mut open, mut choices) = (active.clone(), vec![(0, 0); self.rows]);
        for arm in node.arguments.chunks(if matches!(node.kind, Kind::Case) { 2 } else { 1 }) {
            let (chosen, result) = match arm {
                [condition, result] => {
                    let (chosen, _) = self.truth(condition, &open)?;
                    let result = self.value(result, &chosen)?;
                    (chosen, result)
                }
                _ => {
                    let result = self.value(&arm[0], &open)?;
                    (&open & &bits(validity(&result, self.rows), self.rows), result)
                }
            };
            let index = spread(&result);
            chosen.set_indices().for_each(|row| choices[row] = (results.len(), index(row)));
            open = &open & &!&chosen;
            results.push(result);
        }
        interleave(&Vec::from_iter(results.iter().map(AsRef::as_ref)), &choices).map_err(too_big)
    }

    /// The function sees only the active rows.
    fn call(&mut self, call: usize, node: &Node, active: &BooleanBuffer) -> Result<ArrayRef> {
        let values = node.arguments.iter().map(|argument| self.value(argument, active));
        let values = values.collect::<Result<Vec<_>>>()?;
        let (rows, mut arguments) =
            (Vec::from_iter(self.without_rejected(active).set_indices()), Vec::new());
        if rows.is_empty() {
            return Ok(new_null_array(&node.data_type.arrow(), 1));
        }
        for (argument, mut value) in node.arguments.iter().zip(values) {
            if value.len() != self.rows || rows.len() != self.rows {
                value = pick(&value, rows.iter().copied().map(spread(&value)).map(Some))?;
            }
            arguments.push(to_stored(&value, &argument.data_type));
        }
        let Answer { output, rejected } =
            (self.caller)(call, &arguments, rows.len()).map_err(Fault::Call)?;
        let mut accepted = BooleanBufferBuilder::new(self.rows);
        accepted.append_buffer(&self.accepted);
        for mut rejection in rejected {
            rejection.row = rows[rejection.row];
            accepted.set_bit(rejection.row, false);
            self.rejected.push(RejectedCall { call, at: node.at, rejection });
        }
        self.accepted = accepted.finish();
        let (result, mut places) =
            (from_stored(&output, &self.program.calls[call].result.data_type), 0..);
        if result.len() == self.rows {
            return Ok(result);
        }
        let answered = self.without_rejected(active);
        pick(&result, answered.iter().map(|has_value| has_value.then(|| places.next()).flatten()))
    }
}

fn pick(array: &ArrayRef, indices: impl Iterator<Item = Option<usize>>) -> Result<ArrayRef> {
    take(array, &UInt32Array::from_iter(indices.map(|index| Some(index? as u32))), None)
        .map_err(too_big)
}

fn too_big(error: arrow_schema::ArrowError) -> Fault {
    Fault::Call(Diagnostic::new(format!(
        "an expression's results for one batch are too big: {error}"
    )))
}
