//! Calls components of the `router` world.

use std::collections::HashSet;
use std::sync::Arc;

use arrow_array::ArrayRef;
use millrace_model::{Diagnostic, RouterPlan, Schema, TableId};

use crate::bindings::{router as bindings, routing};
use crate::instance::{Instance, State};
use crate::schema::{check_name, indices, schema_to_guest, table_to_guest};
use crate::session::Session;
use crate::{Component, Rejection, Settings, arrays};

/// A router component with one rule's settings.
#[derive(Clone)]
pub struct Router {
    component: Component,
    exports: bindings::RouterPre<State>,
    settings: Arc<Settings>,
}

/// An instance that routes one table.
pub struct TableRouter {
    session: Session<bindings::Router>,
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
        let (mut instance, exports) = self.instantiate(Some(table))?;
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
        let (router, table, input) = (self.clone(), table.clone(), schema_to_guest(input));
        let session = Session::new(move || {
            let (mut instance, exports) = router.instantiate(Some(&table))?;
            let resource = instance.try_call(|store| {
                let resource = exports.millrace_guest_routing().table_router();
                resource.call_open(
                    store,
                    &router.settings.config_json,
                    &table_to_guest(&table),
                    &input,
                )
            })?;
            Ok((instance, exports, resource))
        })?;
        Ok(TableRouter { session, destinations })
    }

    pub(crate) fn config_schema(&self) -> Result<String, Diagnostic> {
        let (mut instance, exports) = self.instantiate(None)?;
        instance.call(|store| exports.millrace_guest_routing().call_config_schema(store))
    }

    fn instantiate(
        &self,
        table: Option<&TableId>,
    ) -> Result<(Instance, bindings::Router), Diagnostic> {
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
        let routes = self.session.call(|exports, store, resource| {
            exports.millrace_guest_routing().table_router().call_route(store, resource, &batch)
        })?;
        let instance = self.session.instance();
        if let Some(rejection) = instance.rejection(&routes.rejected, rows)? {
            return Ok(Err(rejection));
        }
        let (chosen, declared) = (routes.destinations, self.destinations);
        if chosen.len() != rows {
            return Err(instance.malformed(format!("it routes {} rows of {rows}", chosen.len())));
        }
        if let Some(stray) = chosen.iter().find(|&&index| index as usize >= declared) {
            let problem = format!("it chooses destination {stray}, but its plan has {declared}");
            return Err(instance.malformed(problem));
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
