//! Runs a component on a sample in several ways, which must all give the same.

use std::sync::Arc;

use anyhow::{Result, bail};
use arrow_array::{ArrayRef, RecordBatch, UInt32Array};
use arrow_select::take::{take, take_record_batch};
use millrace_model::{
    Answer, Column, Diagnostic, ErrorKind, LogicalType, OutputColumn, Rejection, Table,
};
use millrace_sandbox::{Component, Function, Router, Settings, Transform, World};

use crate::sample::texts;
use crate::{Sample, Texts};

/// What an input row gives: its output rows, or why it is rejected.
pub type Outcome = Result<Vec<Texts>, String>;

pub struct Trial {
    /// A router's is `table`, and a function's is `result`.
    pub columns: Vec<Column>,
    /// For each row of the sample.
    pub outcomes: Vec<Outcome>,
    /// Ways in which it is not a function of the row.
    pub problems: Vec<String>,
}

/// An open guest. It gives the output rows of each input row.
type Call = Box<dyn FnMut(&RecordBatch) -> Result<Answer<Vec<Vec<Texts>>>>>;
type Open = Box<dyn Fn() -> Call>;

impl Trial {
    pub fn run(component: &Component, settings: Arc<Settings>, sample: &Sample) -> Result<Trial> {
        let (columns, open) = match component.world(&settings)?.0 {
            World::Transform => {
                transform(Transform::new(component, settings)?, sample.table.clone())
            }
            World::Router => router(Router::new(component, settings)?, sample.table.clone()),
            World::Function => function(Function::new(component, settings)?, sample.table.clone()),
        }?;
        let (mut call, mut outcomes) = (open(), Vec::new());
        for row in 0..sample.rows.num_rows() {
            let outcome = outcomes_of(&mut call, &sample.rows.slice(row, 1));
            outcomes.extend(outcome.map_err(|error| naming_row(error, row))?);
        }
        let mut trial = Trial { columns, outcomes, problems: Vec::new() };
        let forwards = Vec::from_iter(
            (0..trial.outcomes.len() as u32).filter(|&row| trial.outcomes[row as usize].is_ok()),
        );
        let backwards = Vec::from_iter(forwards.iter().rev().copied());
        let run = |call: &mut Call, rows: &[u32]| {
            outcomes_of(call, &take_record_batch(&sample.rows, &UInt32Array::from(rows.to_vec()))?)
        };

        call = open();
        let (first, second) = (run(&mut call, &forwards)?, run(&mut call, &forwards)?);
        if let Some(index) = first.iter().zip(&second).position(|(first, second)| first != second) {
            trial.problems.push(format!(
                "it is not deterministic: row {} gives something else the second time",
                forwards[index] + 1
            ));
        }
        let reversed = run(&mut open(), &backwards)?;
        let mut together = forwards.iter().zip(&first).chain(backwards.iter().zip(&reversed));
        if let Some((row, _)) =
            together.find(|(row, outcome)| trial.outcomes[**row as usize] != **outcome)
        {
            trial.problems.push(format!(
                "it depends on batch boundaries: what row {} gives changes with the rows around it",
                row + 1
            ));
        }
        Ok(trial)
    }
}

fn naming_row(mut error: anyhow::Error, row: usize) -> anyhow::Error {
    if let Some(fault) =
        error.downcast_mut::<Diagnostic>().filter(|fault| fault.kind == ErrorKind::Guest)
    {
        fault.message += &format!(" (row {} of the sample)", row + 1);
    }
    error
}

/// Like a job, it halves a batch that is too much for the guest. An exception fails the trial.
fn outcomes_of(call: &mut Call, rows: &RecordBatch) -> Result<Vec<Outcome>> {
    let (count, half) = (rows.num_rows(), rows.num_rows() / 2);
    let is_memory = |error: &anyhow::Error| ErrorKind::of(error) == ErrorKind::Memory;
    match (count > 0).then(|| call(rows)) {
        None => Ok(Vec::new()),
        Some(Ok(Answer { output, rejected })) => {
            let mut outcomes = Vec::from_iter(output.into_iter().map(Ok));
            for Rejection { row, message, stack } in rejected {
                if !stack.is_empty() {
                    bail!(Diagnostic::new(message).with_stack(stack).with_kind(ErrorKind::Guest));
                }
                outcomes[row] = Err(message);
            }
            Ok(outcomes)
        }
        Some(Err(error)) if count > 1 && is_memory(&error) => Ok([
            outcomes_of(call, &rows.slice(0, half))?,
            outcomes_of(call, &rows.slice(half, count - half))?,
        ]
        .concat()),
        Some(Err(error)) => bail!(error),
    }
}

fn picked(rows: &RecordBatch, columns: &[usize]) -> Vec<ArrayRef> {
    columns.iter().map(|&column| rows.column(column).clone()).collect()
}

fn transform(guest: Transform, Table { id, schema }: Table) -> Result<(Vec<Column>, Open)> {
    let plan = guest.plan(&id, &schema)?;
    let columns = Vec::from_iter(plan.columns.iter().map(|column| match column {
        OutputColumn::Passed { input, name } => {
            Column { name: name.clone(), ..schema.columns[*input].clone() }
        }
        OutputColumn::Computed(column) => column.clone(),
    }));
    let output = columns.clone();
    let open = move || -> Call {
        let (mut opened, plan, output) =
            (guest.open(&id, &schema, &plan), plan.clone(), output.clone());
        Box::new(move |rows| {
            let Answer { output: made, rejected } =
                opened.apply(&picked(rows, &plan.reads), rows)?;
            let parents = made
                .parents
                .unwrap_or_else(|| UInt32Array::from_iter_values(0..rows.num_rows() as u32));
            let mut computed = made.columns.into_iter();
            let arrays = plan.columns.iter().filter_map(|column| match column {
                OutputColumn::Passed { input, .. } => {
                    Some(take(rows.column(*input), &parents, None))
                }
                OutputColumn::Computed(_) => computed.next().map(Ok),
            });
            let mut outputs = vec![Vec::new(); rows.num_rows()];
            for (row, &parent) in
                texts(&arrays.collect::<Result<Vec<_>, _>>()?, &output, parents.len())
                    .into_iter()
                    .zip(parents.values())
            {
                outputs[parent as usize].push(row);
            }
            Ok(Answer { output: outputs, rejected })
        })
    };
    Ok((columns, Box::new(open)))
}

fn router(guest: Router, Table { id, schema }: Table) -> Result<(Vec<Column>, Open)> {
    let plan = guest.plan(&id, &schema)?;
    let open = move || -> Call {
        let (mut opened, plan) = (guest.open(&id, &schema, plan.destinations.len()), plan.clone());
        Box::new(move |rows| {
            let named = |index: u32| {
                let table = plan.destinations.get(index as usize);
                Vec::from_iter(table.map(|table| vec![Some(table.to_string().into())]))
            };
            let Answer { output, rejected } =
                opened.route(&picked(rows, &plan.reads), rows.num_rows())?;
            Ok(Answer { output: output.into_iter().map(named).collect(), rejected })
        })
    };
    Ok((vec![Column::new("table", LogicalType::long_text(), false)], Box::new(open)))
}

fn function(guest: Function, Table { id, mut schema }: Table) -> Result<(Vec<Column>, Open)> {
    schema
        .columns
        .iter_mut()
        .zip(1..)
        .for_each(|(column, position)| column.name = format!("{position}"));
    let result = guest.plan(&id, &schema.columns)?;
    let columns = vec![result.clone()];
    let open = move || -> Call {
        let (mut opened, result) = (guest.open(&id, &schema.columns, &result), [result.clone()]);
        Box::new(move |rows| {
            let Answer { output, rejected } = opened.apply(rows.columns(), rows.num_rows())?;
            let values = texts(std::slice::from_ref(&output), &result, output.len());
            let mut output = Vec::from_iter(values.into_iter().map(|row| vec![row]));
            rejected.iter().for_each(|rejection| output.insert(rejection.row, Vec::new()));
            Ok(Answer { output, rejected })
        })
    };
    Ok((columns, Box::new(open)))
}
