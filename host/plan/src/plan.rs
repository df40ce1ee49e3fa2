//! Everything that a job will do, as a value.

use std::sync::Arc;

use millrace_expr::Variance;
use millrace_model::{
    Column, Condition, Limits, Location, OutputColumn, Placement, Schema, Shard, SourceTable,
    Table, TableId, TransformPlan,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub components: Vec<ComponentUse>,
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

/// The way of one source table's rows to one sink.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Flow {
    pub source: Arc<SourceTable>,
    /// Each gets every row. There is one for each route with steps of its own, and one for all others.
    pub branches: Vec<Branch>,
    /// This and the next are those of its transform rule.
    pub table_options: Vec<(String, String)>,
    /// A delete writes the row instead of removing it.
    pub soft_deletes: bool,
}

/// The way of a source table's rows to those targets that get the same columns.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Branch {
    pub source: Arc<SourceTable>,
    /// Those of the transform rule, and then those of its route.
    pub steps: Vec<Step>,
    /// Each gets every row.
    pub routes: Vec<Route>,
    /// Where the route stands whose steps it has.
    pub stepped_route: Option<Location>,
    pub soft_deletes: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    pub work: Work,
    pub plan: TransformPlan,
    pub output: Schema,
    /// For each output column.
    pub variances: Vec<Variance>,
    /// That of whatever decides which rows come out.
    pub row_variance: Variance,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Work {
    /// An index into [`Plan::components`].
    Component(usize),
    Expressions(Evaluation),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Evaluation {
    /// Which of the pipeline's; `None` for those that the source's options ask for.
    pub rule: Option<usize>,
    /// The components that it calls.
    pub functions: Vec<usize>,
    pub reads_events: bool,
    /// For each output column, the inputs that decide it.
    pub(crate) column_reads: Vec<Vec<usize>>,
    pub(crate) filter_reads: Vec<usize>,
    /// The output that is `__data_event_type__`.
    pub(crate) event_column: Option<usize>,
    /// The inputs that an item of the projection passes on by name.
    pub(crate) named_inputs: Vec<usize>,
    pub(crate) depends_on_text_operators: bool,
    /// Over the source's columns. It may hold the value of a variable.
    #[serde(skip)]
    pub(crate) condition: Option<Condition>,
}

impl Step {
    /// Whether one input row may give several.
    pub(crate) fn may_repeat(&self) -> bool {
        matches!(self.work, Work::Component(_)) && !self.plan.one_to_one
    }

    pub fn evaluation(&self) -> Option<&Evaluation> {
        if let Work::Expressions(evaluation) = &self.work { Some(evaluation) } else { None }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Route {
    /// Chooses one of the destinations for each row. Without it there is just one.
    pub router: Option<Router>,
    /// `None` for one that the sink does not take.
    pub destinations: Vec<Option<TableId>>,
    pub shard_column: Option<String>,
    /// Where its rule stands.
    pub location: Option<Location>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Router {
    pub component: usize,
    pub reads: Vec<usize>,
}

/// What fills a column of a target.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ColumnSource {
    /// A column of [`Branch::output`].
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
    pub flows: Vec<Arc<Flow>>,
    pub targets: Vec<PlannedTarget>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlannedTarget {
    pub target: Target,
    pub placement: Placement,
    /// What a run does to the table that is there before it writes, in words.
    pub preparations: Vec<String>,
}

impl Flow {
    pub fn id(&self) -> &TableId {
        &self.source.table.id
    }

    pub fn targets(&self) -> impl Iterator<Item = &TableId> {
        self.branches.iter().flat_map(Branch::targets)
    }

    pub fn branch_to(&self, target: &TableId) -> Option<&Branch> {
        self.branches.iter().find(|branch| branch.targets().any(|id| id == target))
    }

    /// Its own branch that is made by the same rules as `other`.
    pub fn counterpart(&self, other: &Branch) -> Option<&Branch> {
        self.branches.iter().find(|branch| branch.stepped_route == other.stepped_route)
    }

    pub fn shard(&self, target: &TableId) -> Option<Shard> {
        self.branch_to(target)?.shard(target)
    }

    /// Indices into [`Plan::components`]. One that several branches share comes for each.
    pub fn components(&self) -> impl Iterator<Item = usize> {
        self.branches.iter().flat_map(Branch::components)
    }

    /// [`Branch::passed_key`], if all branches have the same.
    pub fn passed_key(&self) -> Option<Vec<String>> {
        let keys = self.branches.iter().map(Branch::passed_key);
        keys.reduce(|first, other| first.filter(|key| other.as_ref() == Some(key)))?
    }

    pub fn has_varying_filter(&self) -> bool {
        self.branches.iter().any(Branch::has_varying_filter)
    }

    /// Whether `transform.text-operators` could change one of its rows.
    pub fn depends_on_text_operators(&self) -> bool {
        let steps = self.branches.iter().flat_map(|branch| &branch.steps);
        steps.filter_map(Step::evaluation).any(|evaluation| evaluation.depends_on_text_operators)
    }

    /// Whether any of its targets may keep rows that the source has lost.
    pub fn keeps_rows(&self) -> bool {
        self.branches.iter().any(Branch::keeps_rows)
    }

    /// The same for one target. One that it no longer feeds goes by all.
    pub fn keeps_rows_in(&self, target: &TableId) -> bool {
        self.branch_to(target).map_or_else(|| self.keeps_rows(), Branch::keeps_rows)
    }
}

impl Branch {
    pub fn id(&self) -> &TableId {
        &self.source.table.id
    }

    /// The schema that step `index` gets.
    pub fn input_of(&self, index: usize) -> &Schema {
        self.steps[..index].last().map_or(&self.source.table.schema, |step| &step.output)
    }

    /// The schema after the last step.
    pub fn output(&self) -> &Schema {
        self.input_of(self.steps.len())
    }

    pub fn targets(&self) -> impl Iterator<Item = &TableId> {
        self.routes.iter().flat_map(|route| route.destinations.iter().flatten())
    }

    /// What tells this table's rows in `target` from those of others.
    pub fn shard(&self, target: &TableId) -> Option<Shard> {
        let column = self.routes_to(target).next()?.shard_column.clone()?;
        Some(Shard { column, source: self.id().to_string() })
    }

    /// What fills each of the columns of `target`.
    pub fn column_sources(&self, target: &TableId, columns: &[Column]) -> Vec<ColumnSource> {
        let shard = self.shard(target);
        let source = |column: &Column| match self.output().position(&column.name) {
            Some(index) => ColumnSource::Column(index),
            None if shard.as_ref().is_some_and(|shard| column.is_named(&shard.column)) => {
                ColumnSource::SourceName
            }
            None => ColumnSource::Null,
        };
        columns.iter().map(source).collect()
    }

    pub(crate) fn routes_to<'a>(&'a self, target: &TableId) -> impl Iterator<Item = &'a Route> {
        self.routes.iter().filter(move |route| {
            route.destinations.iter().flatten().any(|destination| destination == target)
        })
    }

    /// Indices into [`Plan::components`]: its transforms and functions, then its routers.
    pub fn components(&self) -> impl Iterator<Item = usize> {
        let routers = self.routes.iter().filter_map(|route| Some(route.router.as_ref()?.component));
        let steps = self.steps.iter().flat_map(|step| match &step.work {
            Work::Component(index) => std::slice::from_ref(index),
            Work::Expressions(evaluation) => &evaluation.functions,
        });
        steps.copied().chain(routers)
    }

    /// That of column `column` of what step `index` gets.
    pub(crate) fn variance_before(&self, index: usize, column: usize) -> Variance {
        self.steps[..index].last().map_or(Variance::None, |step| step.variances[column])
    }

    /// The source columns that are its output's key, if each source row gives one row in the same
    /// targets whatever its steps compute.
    pub fn passed_key(&self) -> Option<Vec<String>> {
        let source_of = |column: usize| {
            self.steps.iter().rev().try_fold(column, |column, step| {
                match step.plan.columns[column] {
                    OutputColumn::Passed { input, .. } if step.plan.one_to_one => Some(input),
                    _ => None,
                }
            })
        };
        let mut routed =
            self.routes.iter().flat_map(|route| &route.router).flat_map(|router| &router.reads);
        let key = self.output().key_columns();
        if key.is_empty() || routed.any(|&column| source_of(column).is_none()) {
            return None;
        }
        let columns = &self.source.table.schema.columns;
        key.into_iter().map(|column| Some(columns[source_of(column)?].name.clone())).collect()
    }

    /// The name under which a source column's values arrive as they are.
    pub fn passed_as(&self, name: &str) -> Option<&str> {
        let origin = |column: usize| {
            self.steps.iter().rev().try_fold(column, |column, step| {
                match step.plan.columns[column] {
                    OutputColumn::Passed { input, .. } => Some(input),
                    OutputColumn::Computed(_) => None,
                }
            })
        };
        let (wanted, columns) =
            (self.source.table.schema.position(name)?, self.output().columns.iter().enumerate());
        let copies =
            columns.filter(|(index, _)| origin(*index) == Some(wanted)).map(|(_, column)| column);
        Some(&copies.min_by_key(|column| !column.is_named(name))?.name)
    }

    /// Whether each source row gives one row in each of its targets.
    pub fn passes_each_row(&self) -> bool {
        self.steps.iter().all(|step| step.plan.one_to_one)
            && self.routes.iter().all(|route| route.router.is_none())
    }

    /// Whether an output column may differ each time that the same source row comes.
    pub fn varies(&self, name: &str) -> bool {
        self.output()
            .position(name)
            .is_some_and(|column| self.variance_before(self.steps.len(), column) != Variance::None)
    }

    /// Whether the source's rows alone do not tell which rows it gives.
    pub fn has_varying_filter(&self) -> bool {
        self.steps.iter().any(|step| step.row_variance != Variance::None)
    }

    /// Whether its targets may keep rows that the source has lost.
    pub fn keeps_rows(&self) -> bool {
        self.soft_deletes || self.steps.iter().any(|step| step.row_variance == Variance::Event)
    }

    /// The output column that holds `__data_event_type__`.
    pub fn event_column(&self) -> Option<&str> {
        let column = self.steps.iter().fold(None, |before, step| {
            let passed = step.plan.columns.iter().position(
                |output| matches!(output, OutputColumn::Passed { input, .. } if Some(*input) == before),
            );
            step.evaluation().and_then(|evaluation| evaluation.event_column).or(passed)
        });
        Some(&self.output().columns[column?].name)
    }
}
