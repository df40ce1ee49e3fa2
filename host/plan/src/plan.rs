//! Everything that a job will do, as a value.

use std::time::Duration;

use millrace_model::{Placement, Schema, SourceTable, Table, TableId, TransformPlan};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub components: Vec<ComponentUse>,
    /// One for each source table.
    pub flows: Vec<Flow>,
    pub targets: Vec<Target>,
    pub sinks: Vec<SinkPlan>,
    pub warnings: Vec<String>,
}

/// A component with the settings of one rule.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ComponentUse {
    /// The path as the file gives it.
    pub name: String,
    pub sha256: String,
    /// With `${ENV}` unexpanded.
    pub config: serde_json::Value,
    pub limits: Limits,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limits {
    pub memory_bytes: u64,
    pub call_time: Duration,
}

/// The way of one source table's rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Flow {
    pub source: SourceTable,
    pub steps: Vec<Step>,
    /// Each gets every row.
    pub routes: Vec<Route>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    /// An index into [`Plan::components`].
    pub component: usize,
    pub plan: TransformPlan,
    pub output: Schema,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Route {
    /// Chooses one of the outlets for each row. Without it there is just one.
    pub router: Option<Router>,
    pub outlets: Vec<Outlet>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Router {
    pub component: usize,
    pub reads: Vec<usize>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outlet {
    /// An index into [`Plan::targets`].
    pub target: usize,
    /// What fills each column of the target.
    pub columns: Vec<ColumnSource>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ColumnSource {
    /// A column of [`Flow::output`].
    Column(usize),
    /// The source table's name, for `shard-column`.
    SourceName,
    Null,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Target {
    pub table: Table,
    pub sources: Vec<TableId>,
    /// Nothing guarantees that the rows arrive with distinct keys, so the job must check.
    pub keys_may_collide: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SinkPlan {
    pub name: String,
    pub location: String,
    /// One for each of [`Plan::targets`].
    pub placements: Vec<Placement>,
}

impl Plan {
    /// `flow` is an index into [`Plan::flows`].
    pub fn has_keyless_target(&self, flow: usize) -> bool {
        self.flows[flow].targets().any(|target| self.targets[target].table.schema.key.is_none())
    }
}

impl Flow {
    /// The schema that step `index` gets.
    pub fn input_of(&self, index: usize) -> &Schema {
        self.steps[..index].last().map_or(&self.source.table.schema, |step| &step.output)
    }

    /// The schema after the last step.
    pub fn output(&self) -> &Schema {
        self.input_of(self.steps.len())
    }

    /// Indices into [`Plan::targets`].
    pub fn targets(&self) -> impl Iterator<Item = usize> {
        self.routes.iter().flat_map(|route| &route.outlets).map(|outlet| outlet.target)
    }

    /// Indices into [`Plan::components`]: its transforms, then its routers.
    pub fn components(&self) -> impl Iterator<Item = usize> {
        let routers = self.routes.iter().filter_map(|route| Some(route.router.as_ref()?.component));
        self.steps.iter().map(|step| step.component).chain(routers)
    }

    pub(crate) fn one_to_one(&self) -> bool {
        self.steps.iter().all(|step| step.plan.one_to_one)
    }
}
