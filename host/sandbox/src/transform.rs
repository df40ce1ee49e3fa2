//! Calls components of the `transform` world.

use std::collections::HashSet;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::new_empty_array;
use arrow_array::{ArrayRef, RecordBatch, UInt32Array};
use millrace_model::{
    Answer, Column, Diagnostic, OutputColumn, Rejection, Schema, TableId, TransformPlan,
};
use wasmtime::component::ResourceAny;

use crate::arrays::{Buffers, LentBatch};
use crate::bindings::{self, transformer};
use crate::instance::{Instance, of_no_row};
use crate::schema::{check_name, column_from_guest, indices, schema_to_guest, table_to_guest};
use crate::session::Session;
use crate::{Component, Settings, World, arrays, separated};

/// A transform component with one rule's settings.
#[derive(Clone)]
pub struct Transform {
    component: Component,
    settings: Arc<Settings>,
}

/// An instance that transforms one table.
pub struct TableTransform {
    session: Session<bindings::Transform>,
    passed: Vec<usize>,
    shape: Shape,
}

/// What its plan promises of its output.
struct Shape {
    computed: Vec<Column>,
    one_to_one: bool,
}

pub struct Transformed {
    /// The computed columns, in the plan's order.
    pub columns: Vec<ArrayRef>,
    /// The input row of each output row; `None` when that is the same row.
    pub parents: Option<UInt32Array>,
}

impl Transform {
    pub fn new(component: &Component, settings: Arc<Settings>) -> Result<Self, Diagnostic> {
        bindings::TransformPre::new(component.linked.clone()).map_err(|error| {
            Diagnostic::new(format!("{} is not a transform: {error:#}", settings.name))
                .help("a router belongs under `route:`; a transform exports the `transform` world")
        })?;
        Ok(Transform { component: component.clone(), settings })
    }

    pub fn plan(&self, table: &TableId, input: &Schema) -> Result<TransformPlan, Diagnostic> {
        let (mut instance, exports) = self.instantiate(Some(table))?;
        let plan = instance
            .try_call(|store| {
                let (table, input) = (table_to_guest(table), schema_to_guest(input));
                exports.millrace_guest_transformer().call_plan(
                    store,
                    &self.settings.config_json,
                    &table,
                    &input,
                )
            })
            .map_err(of_no_row)?;
        check_plan(plan, input).map_err(|problem| instance.malformed(problem))
    }

    pub fn open(&self, table: &TableId, input: &Schema, plan: &TransformPlan) -> TableTransform {
        let (transform, table, input) = (self.clone(), table.clone(), schema_to_guest(input));
        let session = Session::new(move || {
            let (mut instance, exports) = transform.instantiate(Some(&table))?;
            let resource = instance.try_call(|store| {
                let resource = exports.millrace_guest_transformer().table_transform();
                resource.call_open(
                    store,
                    &transform.settings.config_json,
                    &table_to_guest(&table),
                    &input,
                )
            })?;
            Ok((instance, exports, resource))
        });
        let passed = plan.columns.iter().filter_map(|column| match column {
            OutputColumn::Passed { input, .. } => Some(*input),
            OutputColumn::Computed(_) => None,
        });
        let computed = plan.columns.iter().filter_map(|column| match column {
            OutputColumn::Computed(column) => Some(column.clone()),
            OutputColumn::Passed { .. } => None,
        });
        let shape = Shape { computed: computed.collect(), one_to_one: plan.one_to_one };
        TableTransform { session, passed: passed.collect(), shape }
    }

    pub(crate) fn config_schema(&self) -> Result<String, Diagnostic> {
        let (mut instance, exports) = self.instantiate(None)?;
        instance.call(|store| exports.millrace_guest_transformer().call_config_schema(store))
    }

    fn instantiate(
        &self,
        table: Option<&TableId>,
    ) -> Result<(Instance, bindings::Transform), Diagnostic> {
        let guest = (&self.component, &self.settings);
        Instance::open(guest, World::Transform, table, |store, exports| {
            bindings::Transform::new(store, exports)
        })
    }
}

impl TableTransform {
    /// `columns` are those of `input` that the plan reads.
    pub fn apply(
        &mut self,
        columns: &[ArrayRef],
        input: &RecordBatch,
    ) -> Result<Answer<Transformed>, Diagnostic> {
        let rows = input.num_rows();
        let (mut output, instance) = self.session.call(rows, |exports, store, resource| {
            let buffers = Buffers::of(columns, rows, store.data());
            let method =
                *exports.millrace_guest_transformer().table_transform().func_apply().func();
            let apply = method
                .typed::<(ResourceAny, LentBatch), (Result<transformer::Output, String>,)>(
                    &*store,
                )?;
            Ok(apply.call(store, (resource, buffers.lend()))?.0)
        })?;
        let rejected = instance.rejections(std::mem::take(&mut output.rejected), rows)?;
        if rows > 0 && rejected.len() == rows {
            return Ok(Answer { output: self.shape.empty(), rejected });
        }
        if instance.separates_texts() {
            let rows = output.parents.as_ref().map_or(rows, Vec::len);
            let columns = output.columns.iter_mut().zip(&self.shape.computed);
            columns.for_each(|(array, column)| separated::split(array, column, rows));
        }
        let repeats_rows = output.parents.is_some();
        let output = (self.shape.check(output, rows, &rejected))
            .map_err(|problem| instance.malformed_beside(&rejected, problem))?;
        if let Some(parents) = output.parents.as_ref().filter(|_| repeats_rows) {
            // The host is about to repeat the passed columns as often as the guest says.
            let passed = self
                .passed
                .iter()
                .map(|&column| arrays::taken_bytes(input.column(column), parents.values()));
            instance.check_output(parents.len() as u64, passed.sum())?;
        }
        Ok(Answer { output, rejected })
    }
}

impl Shape {
    fn empty(&self) -> Transformed {
        let empty = |column: &Column| new_empty_array(&column.data_type.decoded().arrow());
        Transformed {
            columns: self.computed.iter().map(empty).collect(),
            parents: Some(Vec::<u32>::new().into()),
        }
    }

    fn check(
        &self,
        output: transformer::Output,
        input_rows: usize,
        rejected: &[Rejection],
    ) -> Result<Transformed, String> {
        let rows = match (&output.parents, self.one_to_one) {
            (None, true) => input_rows,
            (Some(_), true) => {
                return Err("it gives parent rows, but its plan is one to one".into());
            }
            (None, false) => {
                return Err("it gives no parent rows, but its plan is not one to one".into());
            }
            (Some(parents), false) => {
                if let Some(stray) = parents.iter().find(|&&row| row as usize >= input_rows) {
                    return Err(format!("it names row {stray} of {input_rows} as a parent"));
                }
                if !parents.is_sorted() {
                    return Err("its parent rows are out of order".into());
                }
                parents.len()
            }
        };
        if output.columns.len() != self.computed.len() {
            let (actual, planned) = (output.columns.len(), self.computed.len());
            return Err(format!("it gives {actual} columns, but its plan computes {planned}"));
        }
        let accepted = arrays::accepted(rejected, input_rows, output.parents.as_deref());
        let columns = output.columns.into_iter().zip(&self.computed);
        let columns = columns
            .map(|(array, column)| arrays::from_guest(array, column, rows, accepted.as_ref()));
        let (columns, mut parents) =
            (columns.collect::<Result<_, _>>()?, output.parents.map(UInt32Array::from));
        if let Some(accepted) = accepted {
            let all = parents.unwrap_or_else(|| UInt32Array::from_iter_values(0..rows as u32));
            let kept = accepted.filter(&all).map_err(|error| error.to_string())?;
            parents = Some(kept.as_primitive().clone());
        }
        Ok(Transformed { columns, parents })
    }
}

fn check_plan(plan: transformer::TransformPlan, input: &Schema) -> Result<TransformPlan, String> {
    let reads = indices("`reads`", &plan.reads, input.columns.len())?;
    let key = indices("the key", &plan.key, plan.columns.len())?;
    if plan.columns.is_empty() {
        return Err("its output has no columns".into());
    }
    let mut names = HashSet::new();
    let columns = plan.columns.into_iter().enumerate().map(|(position, column)| {
        let (name, nullable, column) = match column {
            transformer::OutputColumn::Passed(transformer::Passed { input: index, name }) => {
                let index = indices("its output", &[index], input.columns.len())?[0];
                (
                    name.clone(),
                    input.columns[index].nullable,
                    OutputColumn::Passed { input: index, name },
                )
            }
            transformer::OutputColumn::Computed(column) => (
                column.name.clone(),
                column.nullable,
                OutputColumn::Computed(column_from_guest(column)?),
            ),
        };
        check_name("a column", &name)?;
        if !names.insert(name.to_lowercase()) {
            return Err(format!("its output has two columns named `{name}`"));
        }
        if nullable && key.contains(&position) {
            return Err(format!("its key has the nullable column `{name}`"));
        }
        Ok(column)
    });
    let columns = columns.collect::<Result<_, String>>()?;
    Ok(TransformPlan { reads, columns, key, one_to_one: plan.one_to_one })
}
