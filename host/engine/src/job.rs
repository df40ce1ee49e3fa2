//! Everything that happens before a job may write: the plan, and the checks on it.

use std::collections::HashMap;

use anyhow::Result;
use millrace_model::{Diagnostic, Placement, Sink, Source, Table};
use millrace_plan::{Pipeline, Plan, SinkPlan};
use millrace_sandbox::Sandbox;

use crate::components::Components;
use crate::text::Text;

/// A checked plan, with the connections and components that will run it.
pub struct Job {
    pub(crate) plan: Plan,
    pub(crate) parallelism: usize,
    pub(crate) source: Box<dyn Source>,
    pub(crate) sinks: Vec<Box<dyn Sink>>,
    pub(crate) sandbox: Sandbox,
    pub(crate) components: Components,
    pub(crate) text: Text,
}

impl Job {
    /// Reads no rows and writes nothing. Each sink comes with its name.
    pub async fn plan(
        pipeline: &Pipeline,
        mut source: Box<dyn Source>,
        mut sinks: Vec<(String, Box<dyn Sink>)>,
        mut sandbox: Sandbox,
    ) -> Result<Job> {
        let mut components = Components::load(pipeline, &mut sandbox)?;
        let mut warnings = Vec::new();
        let selected =
            millrace_plan::select_tables(pipeline, &source.list_tables().await?, &mut warnings)?;
        let description = source.describe(&selected).await?;
        let mut plan = millrace_plan::derive(pipeline, description.tables, &mut components)?;
        plan.warnings.splice(0..0, warnings.into_iter().chain(description.warnings));

        let tables: Vec<Table> = plan.targets.iter().map(|target| target.table.clone()).collect();
        for (name, sink) in &mut sinks {
            if sink.server_identity() == Some(source.server_identity()) {
                check_not_a_source(&plan, &tables)?;
            }
            let placements = sink.place(&tables).await?;
            check_placements(name, &placements)?;
            let location = sink.location();
            if let Some(twin) = plan.sinks.iter().find(|other| other.location == location) {
                let message =
                    format!("the sinks `{}` and `{name}` both write to {location}", twin.name);
                return Err(Diagnostic::new(message).help("remove one of them").into());
            }
            plan.warnings
                .extend(placements.iter().flat_map(|placement| placement.warnings.clone()));
            plan.sinks.push(SinkPlan { name: name.clone(), location, placements });
        }
        let text = Text::load(&plan, source.as_mut(), pipeline.unmapped_text).await?;
        let sinks = sinks.into_iter().map(|(_, sink)| sink).collect();
        Ok(Job {
            plan,
            parallelism: pipeline.parallelism,
            source,
            sinks,
            sandbox,
            components,
            text,
        })
    }

    pub fn planned(&self) -> &Plan {
        &self.plan
    }
}

fn check_not_a_source(plan: &Plan, targets: &[Table]) -> Result<(), Diagnostic> {
    // Without case, as some servers compare names.
    let folded = |table: &Table| (table.id.database.to_lowercase(), table.id.table.to_lowercase());
    let sources: HashMap<_, _> =
        plan.flows.iter().map(|f| (folded(&f.source.table), &f.source.table.id)).collect();
    match targets.iter().find_map(|target| sources.get(&folded(target))) {
        Some(id) => {
            Err(Diagnostic::new(format!("{id} is both a source and a target on the same server"))
                .help("route it elsewhere, as with `sink-table: copy.<>` and `replace-symbol: <>`"))
        }
        None => Ok(()),
    }
}

fn check_placements(sink: &str, placements: &[Placement]) -> Result<(), Diagnostic> {
    let mut names = HashMap::new();
    for placement in placements {
        let id = &placement.table.id;
        if let Some(other) = names.insert(&placement.name, id) {
            let message =
                format!("{other} and {id} would both be {} in the sink `{sink}`", placement.name);
            return Err(Diagnostic::new(message).help("give one of them another name with a route"));
        }
        if placement.keyless_with_rows {
            return Err(Diagnostic::new(format!(
                "{id} has no key and has rows already in the sink `{sink}`, so copying it would repeat them"
            ))
            .help("empty it there first, or leave its source out with `tables.exclude`"));
        }
    }
    Ok(())
}
