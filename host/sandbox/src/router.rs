//! Calls components of the `router` world.

use std::collections::HashSet;
use std::sync::Arc;

use arrow_array::ArrayRef;
use millrace_model::{Diagnostic, RouterPlan, Schema, TableId};
use wasmtime::component::ResourceAny;

use crate::bindings::{router as bindings, routing};
use crate::instance::{Instance, State};
use crate::schema::{check_name, indices, schema_to_guest, table_to_guest};
use crate::{Component, Rejection, Settings, arrays};

/// A router component with one rule's settings.
pub struct Router {
    component: Component,
    exports: bindings::RouterPre<State>,
    settings: Arc<Settings>,
}

/// An instance that routes one table.
pub struct TableRouter {
    instance: Instance,
    exports: bindings::Router,
    resource: ResourceAny,
    destinations: usize,
}

impl Router {
    pub fn new(component: &Component, settings: Arc<Settings>) -> Result<Self, Diagnostic> {
        let exports = bindings::RouterPre::new(component.linked.clone()).map_err(|error| {
            Diagnostic::new(format!("{} is not a router: {error:#}", settings.name))
                .help("a transform belongs under `transform:`; a router exports the `router` world")
        })?;
        Ok(Router { component: component.clone(), exports, settings })
    }

    pub fn plan(&self, table: &TableId, input: &Schema) -> Result<RouterPlan, Diagnostic> {
        let (mut instance, exports) = self.instantiate(table)?;
        let plan = instance.try_call(|store| {
            let (table, input) = (table_to_guest(table), schema_to_guest(input));
            exports.millrace_guest_routing().call_plan(
                store,
                &self.settings.config_json,
                &table,
                &input,
            )
        })?;
        check_plan(plan, input).map_err(|problem| instance.malformed(problem))
    }

    /// `destinations` is how many its plan has.
    pub fn open(
        &self,
        table: &TableId,
        input: &Schema,
        destinations: usize,
    ) -> Result<TableRouter, Diagnostic> {
        let (mut instance, exports) = self.instantiate(table)?;
        let resource = instance.try_call(|store| {
            let (table, input) = (table_to_guest(table), schema_to_guest(input));
            let resource = exports.millrace_guest_routing().table_router();
            resource.call_open(store, &self.settings.config_json, &table, &input)
        })?;
        Ok(TableRouter { instance, exports, resource, destinations })
    }

    fn instantiate(&self, table: &TableId) -> Result<(Instance, bindings::Router), Diagnostic> {
        let mut instance = Instance::new(&self.component, &self.settings, table);
        let exports = instance.call(|store| self.exports.instantiate(store))?;
        Ok((instance, exports))
    }
}

impl TableRouter {
    /// Each row's index among the destinations. The inner error is the first rejected row.
    pub fn route(
        &mut self,
        columns: &[ArrayRef],
        rows: usize,
    ) -> Result<Result<Vec<u32>, Rejection>, Diagnostic> {
        let batch = arrays::batch_to_guest(columns, rows);
        let resource = self.exports.millrace_guest_routing().table_router();
        let routes =
            self.instance.try_call(|store| resource.call_route(store, self.resource, &batch))?;
        if let Some(rejection) = self.instance.rejection(&routes.rejected, rows)? {
            return Ok(Err(rejection));
        }
        let (chosen, declared) = (routes.destinations, self.destinations);
        if chosen.len() != rows {
            return Err(self
                .instance
                .malformed(format!("it routes {} rows of {rows}", chosen.len())));
        }
        if let Some(stray) = chosen.iter().find(|&&index| index as usize >= declared) {
            let problem = format!("it chooses destination {stray}, but its plan has {declared}");
            return Err(self.instance.malformed(problem));
        }
        Ok(Ok(chosen))
    }
}

fn check_plan(plan: routing::RouterPlan, input: &Schema) -> Result<RouterPlan, String> {
    let destinations = plan.destinations.into_iter().map(|id| TableId::new(id.database, id.table));
    let destinations: Vec<_> = destinations.collect();
    if destinations.is_empty() {
        return Err("its plan has no destinations".into());
    }
    let mut seen = HashSet::new();
    for id in &destinations {
        check_name("a database", &id.database)?;
        check_name("a table", &id.table)?;
        if !seen.insert(id) {
            return Err(format!("its plan has the destination {id} twice"));
        }
    }
    Ok(RouterPlan { reads: indices("`reads`", &plan.reads, input.columns.len())?, destinations })
}
