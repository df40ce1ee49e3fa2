//! Everything that happens before a job may write: the plan, and the checks on it.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use anyhow::Result;
use millrace_model::{Copied, Diagnostic, Placement, Sink, Source, Table};
use millrace_plan::{Pipeline, Plan, SinkPlan, Startup};
use millrace_sandbox::Sandbox;

use crate::change_log;
use crate::components::Components;
use crate::course::{Course, Request};
use crate::text::Text;
use crate::throttle::Throttle;

/// A checked plan, with the connections and components that will run it.
pub struct Job {
    pub(crate) plan: Plan,
    pub(crate) parallelism: usize,
    pub(crate) commit_interval: Option<Duration>,
    pub(crate) throttle: Throttle,
    /// `None` for a job that does not read the log.
    pub(crate) course: Option<Course>,
    pub(crate) source: Box<dyn Source>,
    pub(crate) sinks: Vec<Box<dyn Sink>>,
    pub(crate) sandbox: Sandbox,
    pub(crate) components: Components,
    pub(crate) text: Text,
}

impl Job {
    /// Reads no rows and writes nothing. `job` names the progress in the sink, and each sink comes with its own name.
    pub async fn plan(
        pipeline: &Pipeline,
        job: &str,
        request: &Request,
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

        let reads_log = pipeline.startup != Startup::Snapshot;
        if reads_log {
            plan.warnings.extend(source.check_log(&selected).await?);
        }
        let appends = reads_log && sinks[0].1.appends_changes();
        let mut tables: Vec<Table> =
            plan.targets.iter().map(|target| target.table.clone()).collect();
        if appends {
            tables.iter_mut().try_for_each(change_log::add_columns)?;
        }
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
        let mut course = None;
        if reads_log {
            let stored = (job, sinks[0].1.progress(job).await?);
            course = Some(
                Course::decide(stored, pipeline, &plan, request, source.as_mut(), appends).await?,
            );
        }
        check_rows_are_not_repeated(&mut plan, course.as_ref())?;
        let text = Text::load(&plan, source.as_mut(), pipeline.unmapped_text).await?;
        let sinks = sinks.into_iter().map(|(_, sink)| sink).collect();
        Ok(Job {
            plan,
            parallelism: pipeline.parallelism,
            commit_interval: pipeline.commit_interval,
            throttle: Throttle::new(pipeline.rate_limit),
            course,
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
    }
    Ok(())
}

fn check_rows_are_not_repeated(plan: &mut Plan, course: Option<&Course>) -> Result<(), Diagnostic> {
    // A target's rows are the job's own if it has finished copying one of the target's sources.
    let (mut copied_now, mut copied_before) = (HashSet::new(), HashSet::new());
    for (index, flow) in plan.flows.iter().enumerate() {
        let is_done = course.is_some_and(|course| course.flow(index).copied == Copied::All);
        if is_done { &mut copied_before } else { &mut copied_now }.extend(flow.targets());
    }
    for sink in &plan.sinks {
        let placements = sink.placements.iter().enumerate();
        let at_risk = placements.filter(|(index, own)| {
            own.has_rows && copied_now.contains(index) && !copied_before.contains(index)
        });
        for (_, Placement { table: Table { id, schema }, .. }) in at_risk {
            let name = &sink.name;
            if schema.key.is_none() {
                let message = format!(
                    "{id} has no key and has rows already in the sink `{name}`, so copying it would repeat them"
                );
                return Err(Diagnostic::new(message)
                    .help("empty it there first, or leave its source out with `tables.exclude`"));
            }
            plan.warnings.push(format!("{id} has files already in the sink `{name}`; the new ones go beside them, and readers see both"));
        }
    }
    Ok(())
}
