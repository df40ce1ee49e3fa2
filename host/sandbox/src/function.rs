//! Calls components of the `function` world.

use std::sync::Arc;

use arrow_array::ArrayRef;
use millrace_model::{Column, Diagnostic, TableId};

use crate::bindings::{function as bindings, types};
use crate::instance::{Instance, State};
use crate::schema::{column_from_guest, column_to_guest};
use crate::session::Session;
use crate::{Component, Rejection, Settings, arrays};

/// A function component with its settings.
#[derive(Clone)]
pub struct Function {
    component: Component,
    exports: bindings::FunctionPre<State>,
    settings: Arc<Settings>,
}

/// An instance for one place where an expression calls the function.
pub struct FunctionCall {
    session: Session<bindings::Function>,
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
        let (mut instance, exports) = self.instantiate(Some(table))?;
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
        })?;
        Ok(FunctionCall { session, result: result.clone() })
    }

    pub(crate) fn config_schema(&self) -> Result<String, Diagnostic> {
        let (mut instance, exports) = self.instantiate(None)?;
        instance.call(|store| exports.millrace_guest_scalar().call_config_schema(store))
    }

    fn instantiate(
        &self,
        table: Option<&TableId>,
    ) -> Result<(Instance, bindings::Function), Diagnostic> {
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
        let batch = arrays::batch_to_guest(arguments, rows);
        let results = self.session.call(|exports, store, resource| {
            exports.millrace_guest_scalar().call().call_apply(store, resource, &batch)
        })?;
        let instance = self.session.instance();
        if let Some(rejection) = instance.rejection(&results.rejected, rows)? {
            return Ok(Err(rejection));
        }
        arrays::from_guest(results.values, &self.result, rows)
            .map(Ok)
            .map_err(|problem| instance.malformed(problem))
    }
}
