//! Calls components of the `function` world.

use std::sync::Arc;

use arrow_array::{ArrayRef, new_empty_array};
use millrace_model::{Answer, Column, Diagnostic, TableId};
use wasmtime::component::ResourceAny;

use crate::arrays::{Buffers, LentBatch};
use crate::bindings::function::exports::millrace::guest::scalar;
use crate::bindings::{function as bindings, types};
use crate::instance::{Instance, of_no_row};
use crate::schema::{column_from_guest, column_to_guest};
use crate::session::Session;
use crate::{Component, Settings, World, arrays, separated};

/// A function component with its settings.
#[derive(Clone)]
pub struct Function {
    component: Component,
    settings: Arc<Settings>,
}

/// An instance for one place where an expression calls the function.
pub struct FunctionCall {
    session: Session<bindings::Function>,
    result: Column,
}

impl Function {
    pub fn new(component: &Component, settings: Arc<Settings>) -> Result<Self, Diagnostic> {
        bindings::FunctionPre::new(component.linked.clone()).map_err(|error| {
            Diagnostic::new(format!("{} is not a function: {error:#}", settings.name))
                .help("a function exports the `function` world")
        })?;
        Ok(Function { component: component.clone(), settings })
    }

    /// `table` is for messages.
    pub fn plan(&self, table: &TableId, arguments: &[Column]) -> Result<Column, Diagnostic> {
        let (mut instance, exports) = self.instantiate(Some(table))?;
        let arguments = Vec::from_iter(arguments.iter().map(column_to_guest));
        let result = instance
            .try_call(|store| {
                exports.millrace_guest_scalar().call_plan(
                    store,
                    &self.settings.config_json,
                    &arguments,
                )
            })
            .map_err(of_no_row)?;
        let column = types::Column {
            name: "result".into(),
            data_type: result.data_type,
            nullable: result.nullable,
            comment: String::new(),
        };
        column_from_guest(column).map_err(|problem| instance.malformed(problem))
    }

    pub fn open(&self, table: &TableId, arguments: &[Column], result: &Column) -> FunctionCall {
        let (function, table) = (self.clone(), table.clone());
        let arguments = Vec::from_iter(arguments.iter().map(column_to_guest));
        let session = Session::new(move || {
            let (mut instance, exports) = function.instantiate(Some(&table))?;
            let resource = instance.try_call(|store| {
                exports.millrace_guest_scalar().call().call_open(
                    store,
                    &function.settings.config_json,
                    &arguments,
                )
            })?;
            Ok((instance, exports, resource))
        });
        FunctionCall { session, result: result.clone() }
    }

    pub(crate) fn config_schema(&self) -> Result<String, Diagnostic> {
        let (mut instance, exports) = self.instantiate(None)?;
        instance.call(|store| exports.millrace_guest_scalar().call_config_schema(store))
    }

    fn instantiate(
        &self,
        table: Option<&TableId>,
    ) -> Result<(Instance, bindings::Function), Diagnostic> {
        let guest = (&self.component, &self.settings);
        Instance::open(guest, World::Function, table, |store, exports| {
            bindings::Function::new(store, exports)
        })
    }
}

impl FunctionCall {
    /// Gives a value for each row that is not rejected.
    pub fn apply(
        &mut self,
        arguments: &[ArrayRef],
        rows: usize,
    ) -> Result<Answer<ArrayRef>, Diagnostic> {
        let (mut results, instance) = self.session.call(rows, |exports, store, resource| {
            let buffers = Buffers::of(arguments, rows, store.data());
            let method = *exports.millrace_guest_scalar().call().func_apply().func();
            let apply = method
                .typed::<(ResourceAny, LentBatch), (Result<scalar::Results, String>,)>(&*store)?;
            Ok(apply.call(store, (resource, buffers.lend()))?.0)
        })?;
        let rejected = instance.rejections(results.rejected, rows)?;
        if rejected.len() == rows {
            let output = new_empty_array(&self.result.data_type.decoded().arrow());
            return Ok(Answer { output, rejected });
        }
        if instance.separates_texts() {
            separated::split(&mut results.values, &self.result, rows);
        }
        let accepted = arrays::accepted(&rejected, rows, None);
        let output = arrays::from_guest(results.values, &self.result, rows, accepted.as_ref())
            .map_err(|problem| instance.malformed_beside(&rejected, problem))?;
        Ok(Answer { output, rejected })
    }
}
