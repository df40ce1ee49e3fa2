//! What lanes and writers read while rows move.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use arrow_schema::SchemaRef;
use millrace_model::{Constant, Diagnostic, Placement, Schema, TableId, arrow_schema};
use millrace_plan::{Flow, Pipeline, TableSettings, Target};
use millrace_sandbox::Sandbox;

use crate::Progress;
use crate::components::Components;
use crate::dead_letters::{DeadLetters, Letter};
use crate::partition::Partitioner;
use crate::progress::Counter;
use crate::text::Text;
use crate::throttle::Throttle;

/// The same for all of a job's sinks.
pub(crate) struct Shared {
    pub(crate) pipeline: Arc<Pipeline>,
    pub(crate) components: Components,
    pub(crate) text: Text,
    pub(crate) sandbox: Mutex<Sandbox>,
    pub(crate) throttle: Throttle,
    pub(crate) progress: Arc<Progress>,
    pub(crate) dead_letters: DeadLetters,
    /// The job's own, which is made only if it is needed.
    pub(crate) folder: PathBuf,
}

impl Shared {
    /// Keeps the compiled components for the next run, which only planning must not.
    pub(crate) fn save_components(&self) {
        self.sandbox.lock().unwrap_or_else(PoisonError::into_inner).save_cache();
    }

    /// Keeps a refused row, for a sink that goes on without it.
    pub(crate) fn reject(&self, mut letter: Letter, why: &Diagnostic) -> anyhow::Result<()> {
        self.progress.source(&letter.source).reject();
        let path = self.dead_letters.path().display();
        self.progress.warn([format!("rows of {} are rejected, and kept in {path}", letter.source)]);

        letter.run.clone_from(&self.pipeline.amendments.run);
        letter.reason.clone_from(&why.message);
        self.dead_letters.add(&letter)
    }
}

/// One sink's part of the plan, as it stands.
#[derive(Clone, Default)]
pub(crate) struct Wiring {
    /// The sink's name.
    pub(crate) sink: String,
    /// Refused rows go to the dead-letter file.
    pub(crate) dead_letters: bool,
    pub(crate) flows: BTreeMap<TableId, Arc<Flow>>,
    pub(crate) targets: BTreeMap<TableId, Arc<Stored>>,
}

/// How one target's rows reach one sink.
pub(crate) struct Stored {
    pub(crate) target: Target,
    pub(crate) placement: Placement,
    /// The sink's.
    pub(crate) location: String,
    pub(crate) settings: TableSettings,
    pub(crate) arrow: SchemaRef,
    pub(crate) check_keys: bool,
    pub(crate) partitioner: Partitioner,
    pub(crate) written: Arc<Counter>,
    /// It takes only the rows with these values in these columns.
    pub(crate) partition: Vec<(usize, Constant)>,
    /// Why it can take no rows: a killed run has altered it for DDL that is still to be read.
    pub(crate) obstacle: Option<Diagnostic>,
}

impl Stored {
    pub(crate) fn new(
        target: Target,
        placement: Placement,
        location: String,
        settings: TableSettings,
        written: Arc<Counter>,
    ) -> Self {
        let (planned, stored) = (&target.table.schema, &placement.table.schema);
        // A table that was there before may equate keys that the source keeps apart.
        let coarser = stored.key_parts().iter().enumerate().any(|(index, part)| {
            let encoding =
                |schema: &Schema| schema.column(&part.column)?.data_type.encoding().cloned();
            stored.key_part_folds(index) && encoding(stored) != encoding(planned)
        });
        let check_keys = target.keys_may_collide || coarser;
        let (arrow, partitioner) = (arrow_schema(stored), Partitioner::new(&placement, check_keys));
        Stored {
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
        }
    }

    pub(crate) fn id(&self) -> &TableId {
        &self.target.table.id
    }

    pub(crate) fn schema(&self) -> &Schema {
        &self.placement.table.schema
    }

    /// How many of its columns are planned ones. What follows is a change log's own.
    pub(crate) fn width(&self) -> usize {
        self.schema()
            .columns
            .iter()
            .take_while(|column| self.target.table.schema.column(&column.name).is_some())
            .count()
    }

    pub(crate) fn is_keyless(&self) -> bool {
        self.schema().key.is_none()
    }
}

impl Wiring {
    pub(crate) fn sources_of<'a>(
        &'a self,
        stored: &'a Stored,
    ) -> impl Iterator<Item = &'a Arc<Flow>> {
        stored.target.sources.iter().filter_map(|id| self.flows.get(id))
    }

    pub(crate) fn targets_of(&self, source: &TableId) -> impl Iterator<Item = &Arc<Stored>> {
        self.flows
            .get(source)
            .into_iter()
            .flat_map(|flow| flow.targets())
            .filter_map(|id| self.targets.get(id))
    }
}
