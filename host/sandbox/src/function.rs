//! Calls components of the `function` world.

use std::sync::Arc;

use arrow_array::ArrayRef;
use millrace_model::{Column, Diagnostic, TableId};
use wasmtime::component::ResourceAny;

use crate::bindings::{function as bindings, types};
use crate::instance::{Instance, State};
use crate::schema::{column_from_guest, column_to_guest};
use crate::{Component, Rejection, Settings, arrays};

/// A function component with its settings.
pub struct Function {
    component: Component,
    exports: bindings::FunctionPre<State>,
    settings: Arc<Settings>,
}

/// An instance for one place where an expression calls the function.
pub struct FunctionCall {
    instance: Instance,
    exports: bindings::Function,
    resource: ResourceAny,
    result: Column,
}

impl Function {
    pub fn new(component: &Component, settings: Arc<Settings>) -> Result<Self, Diagnostic> {
        let exports = bindings::FunctionPre::new(component.linked.clone()).map_err(|error| {
            Diagnostic::new(format!("{} is not a function: {error:#}", settings.name))
                .help("a function exports the `function` world")
        })?;
        Ok(Function { component: component.clone(), exports, settings })
    }

    /// `table` is for messages.
    pub fn plan(&self, table: &TableId, arguments: &[Column]) -> Result<Column, Diagnostic> {
        let (mut instance, exports) = self.instantiate(table)?;
        let arguments = Vec::from_iter(arguments.iter().map(column_to_guest));
        let result = instance.try_call(|store| {
            exports.millrace_guest_scalar().call_plan(store, &self.settings.config_json, &arguments)
        })?;
        let column = types::Column {
            name: "result".into(),
            data_type: result.data_type,
            nullable: result.nullable,
            comment: String::new(),
        };
        column_from_guest(column).map_err(|problem| instance.malformed(problem))
    }

    pub fn open(
        &self,
        table: &TableId,
        arguments: &[Column],
        result: &Column,
    ) -> Result<FunctionCall, Diagnostic> {
        let (mut instance, exports) = self.instantiate(table)?;
        let arguments = Vec::from_iter(arguments.iter().map(column_to_guest));
        let resource = instance.try_call(|store| {
            exports.millrace_guest_scalar().call().call_open(
                store,
                &self.settings.config_json,
                &arguments,
            )
        })?;
        Ok(FunctionCall { instance, exports, resource, result: result.clone() })
    }

    fn instantiate(&self, table: &TableId) -> Result<(Instance, bindings::Function), Diagnostic> {
        let mut instance = Instance::new(&self.component, &self.settings, table);
        let exports = instance.call(|store| self.exports.instantiate(store))?;
        Ok((instance, exports))
    }
}

impl FunctionCall {
    /// The inner error is the first rejected row.
    pub fn apply(
        &mut self,
        arguments: &[ArrayRef],
        rows: usize,
    ) -> Result<Result<ArrayRef, Rejection>, Diagnostic> {
        let (batch, call) =
            (arrays::batch_to_guest(arguments, rows), self.exports.millrace_guest_scalar().call());
        let results =
            self.instance.try_call(|store| call.call_apply(store, self.resource, &batch))?;
        if let Some(rejection) = self.instance.rejection(&results.rejected, rows)? {
            return Ok(Err(rejection));
        }
        arrays::from_guest(results.values, &self.result, rows)
            .map(Ok)
            .map_err(|problem| self.instance.malformed(problem))
    }
}
