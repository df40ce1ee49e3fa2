//! The flows and targets of one sink, as they stand between two schema changes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, BooleanArray, UInt32Array};
use arrow_schema::{ArrowError, SchemaRef};
use arrow_select::filter::filter;
use millrace_model::{
    Column, Constant, Diagnostic, LogicalType, OpenCalls, OutputColumn, Placement, Schema, TableId,
    arrow_schema,
};
use millrace_plan::{Branch, Flow, TableSettings, Target};

use super::partition::Partitioner;
use crate::history::History;
use crate::runtime::Counter;
use crate::runtime::mirror::Mirror;

/// By source table.
pub(crate) type Flows = BTreeMap<TableId, Arc<Flow>>;

#[derive(Clone, Default)]
pub(crate) struct Dataflow {
    /// The sink's name.
    pub(crate) sink: String,
    /// Refused rows go to the dead-letter file.
    pub(crate) dead_letters: bool,
    pub(crate) flows: Flows,
    pub(crate) targets: BTreeMap<TableId, Arc<PlacedTarget>>,
    /// The source tables whose first row stops the job, each with the reason.
    pub(crate) withheld: BTreeMap<TableId, Diagnostic>,
}

/// How one target's rows reach one sink.
pub(crate) struct PlacedTarget {
    pub(crate) target: Target,
    /// For a history, this has only its present rows' columns and key.
    pub(crate) placement: Placement,
    pub(crate) history: Option<History>,
    /// Where the sink is.
    pub(crate) location: String,
    pub(crate) settings: TableSettings,
    pub(crate) arrow: SchemaRef,
    /// Two of its rows could have the same key, which must stop the job.
    pub(crate) check_keys: bool,
    /// See [`millrace_model::Capabilities::holds_extremes`].
    pub(crate) holds_extremes: bool,
    pub(crate) partitioner: Partitioner,
    pub(crate) written: Arc<Counter>,
    /// The writes to it that are under way.
    pub(crate) open_calls: OpenCalls,
    /// It takes only the rows with these values in these columns.
    pub(crate) partition: Vec<(usize, Constant)>,
    /// Why it can take no rows: a killed run has altered it for DDL that is still to be read.
    pub(crate) obstacle: Option<Diagnostic>,
    /// The sink has refused some of its rows, so each batch is screened before it is written.
    pub(crate) is_screened: AtomicBool,
    finders: Mutex<Finders>,
}

/// How a target's rows are found by the columns of a foreign key.
#[derive(Default)]
pub(crate) struct Finders {
    /// Whether the sink has an index for these columns, once it has been asked.
    pub(crate) indexes: BTreeMap<Vec<usize>, bool>,
    /// It must be told of every row that is written or deleted.
    pub(crate) mirror: Option<Mirror>,
}

/// Rows in the columns and types of one target.
pub(crate) struct Routed {
    pub(crate) placed: Arc<PlacedTarget>,
    pub(crate) columns: Vec<ArrayRef>,
    /// The source row of each.
    pub(crate) parents: UInt32Array,
}

impl Routed {
    pub(super) fn retain(&mut self, kept: &BooleanArray) -> Result<(), ArrowError> {
        self.columns =
            self.columns.iter().map(|column| filter(column, kept)).collect::<Result<_, _>>()?;
        self.parents = filter(&self.parents, kept)?.as_primitive().clone();
        Ok(())
    }
}

impl PlacedTarget {
    pub(crate) fn new(
        target: Target,
        placement: Placement,
        location: String,
        settings: TableSettings,
        written: Arc<Counter>,
    ) -> Self {
        let (planned, placed) = (&target.table.schema, &placement.table.schema);
        // A table that was there before may equate keys that the source keeps apart.
        let coarser = placed.key_parts().iter().enumerate().any(|(index, part)| {
            let encoding =
                |schema: &Schema| schema.column(&part.column)?.data_type.encoding().cloned();
            placed.key_part_folds(index) && encoding(placed) != encoding(planned)
        });
        let check_keys = target.keys_may_collide || coarser;
        let (arrow, partitioner) = (arrow_schema(placed), Partitioner::new(&placement, check_keys));
        PlacedTarget {
            is_screened: AtomicBool::new(false),
            history: None,
            holds_extremes: false,
            open_calls: OpenCalls::default(),
            target,
            placement,
            location,
            settings,
            arrow,
            check_keys,
            partitioner,
            written,
            partition: Vec::new(),
            obstacle: None,
            finders: Mutex::default(),
        }
    }

    pub(crate) fn finders(&self) -> MutexGuard<'_, Finders> {
        self.finders.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn id(&self) -> &TableId {
        &self.target.table.id
    }

    pub(crate) fn schema(&self) -> &Schema {
        &self.placement.table.schema
    }

    /// Its columns for people to read. A sink that takes text as Unicode gets it without a length,
    /// so these have the type that the plan shows.
    pub(crate) fn shown_columns(&self) -> Vec<Column> {
        let mut columns = self.schema().columns.clone();
        for column in columns.iter_mut().filter(|column| column.data_type.encoding().is_some()) {
            if let Some(planned) = self.target.table.schema.column(&column.name)
                && planned.data_type.encoding().is_some()
            {
                column.data_type = planned.data_type.clone();
            }
        }
        columns
    }

    /// The table as the sink has it.
    pub(crate) fn stored(&self) -> &Placement {
        self.history.as_ref().map_or(&self.placement, |history| &history.stored)
    }

    pub(crate) fn is_keyless(&self) -> bool {
        self.schema().key.is_none()
    }
}

impl Dataflow {
    /// The character sets that the flows of `sources` convert from or to.
    pub(crate) fn charsets<'a>(
        &self,
        sources: impl IntoIterator<Item = &'a TableId>,
    ) -> BTreeSet<&str> {
        let flows = sources.into_iter().filter_map(|id| self.flows.get(id));
        let branches = flows.flat_map(|flow| &flow.branches);
        branches.flat_map(|branch| converted_charsets(branch, self)).collect()
    }

    pub(crate) fn has_keyless_target(&self, source: &TableId) -> bool {
        self.targets_of(source).any(|target| target.is_keyless())
    }

    /// The branches that feed the target.
    pub(crate) fn sources_of<'a>(
        &'a self,
        placed: &'a PlacedTarget,
    ) -> impl Iterator<Item = &'a Branch> {
        placed.target.sources.iter().filter_map(|id| self.flows.get(id)?.branch_to(placed.id()))
    }

    pub(crate) fn targets_of(&self, source: &TableId) -> impl Iterator<Item = &Arc<PlacedTarget>> {
        self.flows
            .get(source)
            .into_iter()
            .flat_map(|flow| flow.targets())
            .filter_map(|id| self.targets.get(id))
    }
}

fn converted_charsets<'a>(
    branch: &'a Branch,
    dataflow: &'a Dataflow,
) -> impl Iterator<Item = &'a str> {
    let read = |schema: &'a Schema, reads: &'a [usize]| {
        reads.iter().map(|&index| &schema.columns[index].data_type)
    };
    let mut types = Vec::new();
    for (index, step) in branch.steps.iter().enumerate() {
        types.extend(read(branch.input_of(index), &step.plan.reads));
        types.extend(step.plan.columns.iter().filter_map(|column| match column {
            OutputColumn::Computed(column) => Some(&column.data_type),
            OutputColumn::Passed { .. } => None,
        }));
    }
    let routers = branch.routes.iter().flat_map(|route| &route.router);
    types.extend(routers.flat_map(|router| read(branch.output(), &router.reads)));
    let targets = branch.targets().filter_map(|id| dataflow.targets.get(id));
    for placed in targets.flat_map(|target| &target.schema().columns) {
        let from = branch.output().column(&placed.name).map(|column| &column.data_type);
        if from.and_then(LogicalType::raw_charset) != placed.data_type.raw_charset() {
            types.extend(from.into_iter().chain([&placed.data_type]));
        }
    }
    types.into_iter().filter_map(LogicalType::raw_charset)
}
