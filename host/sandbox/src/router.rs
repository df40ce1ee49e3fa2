//! Calls components of the `router` world.

use std::collections::HashSet;
use std::sync::Arc;

use arrow_array::ArrayRef;
use millrace_model::{Answer, Diagnostic, RouterPlan, Schema, TableId};
use wasmtime::component::ResourceAny;

use crate::arrays::{Buffers, LentBatch};
use crate::bindings::{router as bindings, routing};
use crate::instance::{Instance, of_no_row};
use crate::schema::{check_name, indices, schema_to_guest, table_to_guest};
use crate::session::Session;
use crate::{Component, Settings, World};

/// A router component with one rule's settings.
#[derive(Clone)]
pub struct Router {
    component: Component,
    settings: Arc<Settings>,
}

/// An instance that routes one table.
pub struct TableRouter {
    session: Session<bindings::Router>,
    destinations: usize,
}

impl Router {
    pub fn new(component: &Component, settings: Arc<Settings>) -> Result<Self, Diagnostic> {
        bindings::RouterPre::new(component.linked.clone()).map_err(|error| {
            Diagnostic::new(format!("{} is not a router: {error:#}", settings.name))
                .help("a transform belongs under `transform:`; a router exports the `router` world")
        })?;
        Ok(Router { component: component.clone(), settings })
    }

    pub fn plan(&self, table: &TableId, input: &Schema) -> Result<RouterPlan, Diagnostic> {
        let (mut instance, exports) = self.instantiate(Some(table))?;
        let plan = instance
            .try_call(|store| {
                let (table, input) = (table_to_guest(table), schema_to_guest(input));
                exports.millrace_guest_routing().call_plan(
                    store,
                    &self.settings.config_json,
                    &table,
                    &input,
                )
            })
            .map_err(of_no_row)?;
        check_plan(plan, input).map_err(|problem| instance.malformed(problem))
    }

    /// `destinations` is how many its plan has.
    pub fn open(&self, table: &TableId, input: &Schema, destinations: usize) -> TableRouter {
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
        });
        TableRouter { session, destinations }
    }

    pub(crate) fn config_schema(&self) -> Result<String, Diagnostic> {
        let (mut instance, exports) = self.instantiate(None)?;
        instance.call(|store| exports.millrace_guest_routing().call_config_schema(store))
    }

    fn instantiate(
        &self,
        table: Option<&TableId>,
    ) -> Result<(Instance, bindings::Router), Diagnostic> {
        let guest = (&self.component, &self.settings);
        Instance::open(guest, World::Router, table, |store, exports| {
            bindings::Router::new(store, exports)
        })
    }
}

impl TableRouter {
    /// Each row's index among the destinations. A rejected row's is their number.
    pub fn route(
        &mut self,
        columns: &[ArrayRef],
        rows: usize,
    ) -> Result<Answer<Vec<u32>>, Diagnostic> {
        let (routes, instance) = self.session.call(rows, |exports, store, resource| {
            let buffers = Buffers::of(columns, rows, store.data());
            let method = *exports.millrace_guest_routing().table_router().func_route().func();
            let route = method
                .typed::<(ResourceAny, LentBatch), (Result<routing::Routes, String>,)>(&*store)?;
            Ok(route.call(store, (resource, buffers.lend()))?.0)
        })?;
        let rejected = instance.rejections(routes.rejected, rows)?;
        let (mut chosen, declared) = (routes.destinations, self.destinations as u32);
        if rejected.len() == rows {
            return Ok(Answer { output: vec![declared; rows], rejected });
        }
        let malformed = |problem| Err(instance.malformed_beside(&rejected, problem));
        if chosen.len() != rows {
            return malformed(format!("it routes {} rows of {rows}", chosen.len()));
        }
        rejected.iter().for_each(|rejection| chosen[rejection.row] = 0);
        if let Some(stray) =
            chosen.iter().copied().reduce(u32::max).filter(|last| *last >= declared)
        {
            return malformed(format!(
                "it chooses destination {stray}, but its plan has {declared}"
            ));
        }
        rejected.iter().for_each(|rejection| chosen[rejection.row] = declared);
        Ok(Answer { output: chosen, rejected })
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
