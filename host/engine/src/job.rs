//! Everything that happens before a job may write: the plan, and the checks on it.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use millrace_model::{
    Alteration, Cause, Copied, Diagnostic, Position, Sink, Source, SourceTable, Table, TableId,
    nearest,
};
use millrace_plan::{ComponentUse, Guests, Pipeline, Plan, PlannedTarget, SinkPlan, Startup};
use millrace_sandbox::Sandbox;

use crate::branch::Branch;
use crate::components::Components;
use crate::course::{Course, Request, Role};
use crate::dead_letters::DeadLetters;
use crate::reshape::Revised;
use crate::revise::{Move, Rows};
use crate::state::{Standing, TableEntry};
use crate::text::Text;
use crate::throttle::Throttle;
use crate::wiring::Shared;
use crate::{Overtaken, Progress};

/// A checked plan, with the connections and components that will run it.
pub struct Job {
    pub(crate) shared: Arc<Shared>,
    pub(crate) source: Box<dyn Source>,
    pub(crate) branches: Vec<Branch>,
    /// For each branch, what its sink needs before rows can move.
    pub(crate) revisions: Vec<Vec<Revised>>,
    pub(crate) to: Option<Position>,
}

/// What a job is planned against. The sinks are in the pipeline's order.
pub struct Connections {
    pub source: Box<dyn Source>,
    pub sinks: Vec<Box<dyn Sink>>,
    pub sandbox: Sandbox,
    /// The job's own, which is made only if it is needed.
    pub folder: PathBuf,
}

impl Job {
    /// Loads the components and each sink's progress, and plans no table.
    pub(crate) async fn open(
        pipeline: Arc<Pipeline>,
        name: &str,
        request: &Request,
        connections: Connections,
        progress: Arc<Progress>,
    ) -> Result<Job> {
        let Connections { source, sinks, mut sandbox, folder } = connections;
        let letters = || {
            folder.join(format!(
                "{}.rejected.jsonl",
                name.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "_")
            ))
        };
        let shared = Arc::new(Shared {
            components: Components::load(&pipeline, &mut sandbox)?,
            text: Text::new(pipeline.unmapped_text),
            throttle: Throttle::new(pipeline.rate_limit),
            sandbox: Mutex::new(sandbox),
            pipeline: pipeline.clone(),
            dead_letters: DeadLetters::new(
                pipeline.dead_letter_path.clone().unwrap_or_else(letters),
            ),
            folder,
            progress,
        });
        for index in pipeline.function_components() {
            shared
                .components
                .function(index)
                .map_err(|error| error.at(pipeline.components[index].location))?;
        }
        let job = match (&pipeline.startup, request.role) {
            (Startup::Snapshot, Role::Whole) => None,
            (Startup::Snapshot, _) => Some(format!("{name}@snapshot")),
            _ => Some(name.to_owned()),
        };
        let branches = sinks.into_iter().enumerate().map(|(index, sink)| {
            pipeline.sinks[index].check(sink.abilities())?;
            Ok(Branch::new(
                shared.clone(),
                index,
                sink,
                source.server_identity(),
                job.as_deref(),
                request,
            ))
        });
        let mut branches = branches.collect::<Result<Vec<_>>>()?;
        for index in 0..branches.len() {
            let twins = twins(&branches, index)?;
            branches[index].read_state(request, &twins).await?;
        }
        Ok(Job { shared, source, branches, revisions: Vec::new(), to: None })
    }

    /// Reads no rows and writes nothing. `name` is that of the job's progress in its sinks.
    pub async fn plan(
        pipeline: Arc<Pipeline>,
        name: &str,
        request: &Request,
        connections: Connections,
        progress: Arc<Progress>,
    ) -> Result<Job> {
        let mut job = Job::open(pipeline, name, request, connections, progress).await?;
        let Err(error) = job.plan_tables(request).await else { return Ok(job) };
        for branch in &mut job.branches {
            if branch.have_workers_altered().await.unwrap_or(false) {
                return Err(error.context(Overtaken));
            }
        }
        Err(error)
    }

    async fn plan_tables(&mut self, request: &Request) -> Result<()> {
        let Job { shared, source, branches, revisions, to } = self;
        let pipeline = &shared.pipeline;
        let mut proven =
            branches.iter().flat_map(|branch| branch.state.notes.patterns.clone()).collect();
        let mut warnings = pipeline.notes.clone();
        let selected = pipeline.select(&source.list_tables().await?, &mut proven, &mut warnings)?;
        if branches.iter().any(|branch| branch.job.is_some()) {
            warnings.extend(source.check_log(&selected).await?);
        }
        let mut courses = Vec::new();
        for branch in branches.iter_mut() {
            branch.state.notes.patterns.clone_from(&proven);
            courses.push(branch.decide(&selected, request, source.as_mut()).await?);
        }
        check_resnapshots(request, branches, &selected)?;
        let new = Vec::from_iter(
            courses.iter().flat_map(|course| &course.new).cloned().collect::<BTreeSet<_>>(),
        );
        let description = source.describe(&new).await.map_err(|error| {
            let is_race = Diagnostic::cause_of(&error) == Some(Cause::Transient);
            if is_race { error.context(Overtaken) } else { error }
        })?;
        shared.progress.warn(warnings.into_iter().chain(description.warnings));
        let described: BTreeMap<_, _> = new.into_iter().zip(description.tables).collect();

        for (branch, course) in branches.iter_mut().zip(&courses) {
            let moves = branch.derive_all(course, &described, request.accept_changes)?;
            let targets: BTreeSet<_> =
                branch.wiring.flows.values().flat_map(|flow| flow.targets().cloned()).collect();
            let arriving =
                moves.iter().flat_map(|step| &step.after).flat_map(|flow| flow.targets());
            let names = Vec::from_iter(selected.iter().chain(&targets).chain(arriving).cloned());
            // A worker does not know the targets of the others.
            if request.worker.count == 1 {
                pipeline.check_sink_patterns(
                    branch.index,
                    &names,
                    &mut branch.state.notes.patterns,
                )?;
            }
            branch.check_siblings(targets.clone()).await?;
            let mut revision = branch.revise(&moves, targets)?;
            branch.preview(&mut revision, source.as_mut()).await?;
            revisions.push(revision);
        }
        check_twins_stay_apart(branches)?;
        if let Some(only) = &pipeline.amendments.target
            && branches.iter().all(|branch| branch.wiring.targets.is_empty())
        {
            return Err(Diagnostic::new(format!("the pipeline writes no table {only}")).into());
        }
        *to = courses.into_iter().find_map(|course| course.to);
        Ok(())
    }

    pub fn planned(&self) -> Plan {
        let Shared { pipeline, components, progress, .. } = &*self.shared;
        let components = pipeline.components.iter().enumerate().map(|(index, rule)| ComponentUse {
            name: rule.name.clone(),
            sha256: components.sha256(index),
            config: rule.config.clone(),
            limits: rule.limits,
        });
        let sinks = self.branches.iter().zip(&self.revisions).map(|(branch, revision)| {
            let targets = revision.iter().filter_map(|revised| {
                let stored = branch.wiring.targets.get(&revised.id)?;
                let shadow = branch.state.targets.get(&revised.id).and_then(|entry| entry.shadow);
                let swap = shadow.map(|own| {
                    format!(
                        "loads it beside the old one, and then replaces {}",
                        if own.keeps_schema { "that one's rows" } else { "that one" }
                    )
                });
                let saving = revised.saving.iter().filter(|_| swap.is_none());
                let preparations =
                    saving.chain(&revised.steps).map(describe).chain(swap.clone()).collect();
                Some(PlannedTarget {
                    target: stored.target.clone(),
                    placement: stored.placement.clone(),
                    preparations,
                })
            });
            let flows = branch.wiring.flows.values().cloned().collect();
            SinkPlan {
                name: branch.name().into(),
                location: branch.sink.location(),
                flows,
                targets: targets.collect(),
            }
        });
        Plan {
            components: components.collect(),
            sinks: sinks.collect(),
            warnings: progress.warnings(),
        }
    }
}

impl Branch {
    /// Plans the tracked tables with their tracked schemas, and the new ones with today's.
    fn derive_all(
        &mut self,
        course: &Course,
        described: &BTreeMap<TableId, SourceTable>,
        accept_changes: bool,
    ) -> Result<Vec<Move>> {
        let mut moves = Vec::new();
        let tracked =
            self.state.tables.iter().filter(|(_, entry)| {
                matches!(entry.standing, Standing::Followed | Standing::Away(_))
            });
        for (id, mut entry) in
            Vec::from_iter(tracked.map(|(id, entry)| (id.clone(), entry.clone())))
        {
            let Some(schema) = entry.schema.take() else {
                moves.extend(
                    self.resnapshot
                        .contains(&id)
                        .then(|| Move::leaving(&id, &entry, Rows::Replaced)),
                );
                continue;
            };
            let flow =
                self.derive(Table { id: id.clone(), schema }, 0).map_err(|error| match error
                    .downcast::<Diagnostic>(
                ) {
                    // The new rule may be written for columns that the job has yet to come to.
                    Ok(known) if known.help.is_none() && entry.recipe != self.recipe(&id) => known
                        .help(format!(
                            "these are its columns at the job's position; if it has others now, {}",
                            Diagnostic::resnapshot(&id)
                        ))
                        .into(),
                    other => other.map_or_else(|error| error, Into::into),
                })?;
            self.wiring.flows.insert(id.clone(), flow.clone());
            let added: Vec<_> = flow
                .targets()
                .filter(|target| !entry.targets.iter().any(|(own, _)| own == *target))
                .collect();
            if !added.is_empty() {
                // One that it has fed before has missed deletes since.
                let returns = added.iter().any(|target| {
                    self.state.targets.get(target).is_some_and(|own| own.sources.contains(&id))
                });
                moves.push(Move {
                    is_stale: true,
                    ..Move::staying(flow.clone(), if returns { Rows::Replaced } else { Rows::Same })
                });
            }
            if self.adopts(&flow, &entry, accept_changes)?
                || entry.targets != TableEntry::targets_of(&flow)
            {
                self.enter(&flow, entry);
            }
        }
        for SourceTable { table, estimated_rows } in
            course.new.iter().map(|id| described[id].clone())
        {
            let flow = self.derive(table, estimated_rows)?;
            let copied = if course.new_from.is_some() { Copied::All } else { Copied::Nothing };
            self.enter(
                &flow,
                TableEntry { position: course.new_from.clone(), copied, ..TableEntry::default() },
            );
            moves.push(Move::arriving(flow, Rows::Same));
        }
        Ok(moves)
    }
}

/// The other sinks at the same location, by index and name.
fn twins(branches: &[Branch], index: usize) -> Result<Vec<(usize, String)>, Diagnostic> {
    let (own, location) = (&branches[index], branches[index].sink.location());
    let twins: Vec<_> = branches
        .iter()
        .filter(|other| other.index != index && other.sink.location() == location)
        .collect();
    match twins
        .iter()
        .find(|twin| twin.name() == own.name() || !own.sink.abilities().shares_location)
    {
        Some(twin) => Err(Diagnostic::new(format!(
            "the sinks `{}` and `{}` both write to {location}",
            own.name(),
            twin.name()
        ))
        .help(if own.sink.abilities().shares_location {
            "give each a `name` and `tables` of its own"
        } else {
            "remove one of them"
        })),
        None => Ok(twins.iter().map(|twin| (twin.index, twin.name().into())).collect()),
    }
}

fn check_twins_stay_apart(branches: &[Branch]) -> Result<(), Diagnostic> {
    let mut writers = BTreeMap::new();
    for (branch, stored) in branches
        .iter()
        .flat_map(|branch| branch.wiring.targets.values().map(move |stored| (branch, stored)))
    {
        if let Some(other) = writers.insert((&stored.location, stored.id()), branch.name()) {
            let message = format!(
                "the sinks `{other}` and `{}` both write {} to {}",
                branch.name(),
                stored.id(),
                stored.location
            );
            return Err(Diagnostic::new(message)
                .help("keep them apart with `tables`, or with routes that name their `sinks`"));
        }
    }
    Ok(())
}

fn check_resnapshots(
    request: &Request,
    branches: &[Branch],
    selected: &[TableId],
) -> Result<(), Diagnostic> {
    // Another worker may have it.
    let known = branches.iter().flat_map(|branch| &branch.resnapshot).chain(selected);
    let known = LazyCell::new(|| BTreeSet::from_iter(known.map(ToString::to_string)));
    let Some(name) = request.resnapshot.iter().find(|name| !known.contains(*name)) else {
        return Ok(());
    };
    let nearest = nearest(name, selected.iter().map(ToString::to_string), 3).join(", ");
    Err(Diagnostic::new(format!("`--resnapshot` names {name}, which the job does not copy"))
        .help(format!("the nearest tables are {nearest}")))
}

fn describe(step: &Alteration) -> String {
    match step {
        Alteration::Rename { from, to } => format!("renames {from} to {to}"),
        Alteration::Drop(_) => "drops it".into(),
        Alteration::Clear { shard: Some(shard), .. } => {
            format!("removes the rows of {}", shard.source)
        }
        Alteration::Clear { .. } => "empties it".into(),
        Alteration::ClearPartition { .. } => "removes the partition's rows".into(),
        Alteration::Reshape(_) => "alters it".into(),
        Alteration::Fill { column, .. } => format!("fills `{column}`"),
        Alteration::Swap { .. } => "replaces it".into(),
        Alteration::Custom { .. } => "runs the custom processing".into(),
    }
}
