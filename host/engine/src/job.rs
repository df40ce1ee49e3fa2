//! Everything that happens before a job may write: the plan, and the checks on it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use millrace_model::{
    Alteration, Copied, Diagnostic, Position, Sink, Source, SourceTable, Table, TableId, nearest,
};
use millrace_plan::{ComponentUse, Guests, Pipeline, Plan, PlannedTarget, SinkPlan, Startup};
use millrace_sandbox::Sandbox;

use crate::Progress;
use crate::branch::Branch;
use crate::components::Components;
use crate::course::{Course, Request};
use crate::reshape::Revised;
use crate::revise::{Move, Rows};
use crate::state::{Standing, TableEntry};
use crate::text::Text;
use crate::throttle::Throttle;
use crate::wiring::Shared;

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
}

impl Job {
    /// Reads no rows and writes nothing. `name` is that of the job's progress in its sinks.
    pub async fn plan(
        pipeline: Arc<Pipeline>,
        name: &str,
        request: &Request,
        connections: Connections,
        progress: Arc<Progress>,
    ) -> Result<Job> {
        let Connections { mut source, sinks, mut sandbox } = connections;
        let shared = Arc::new(Shared {
            components: Components::load(&pipeline, &mut sandbox)?,
            text: Text::new(pipeline.unmapped_text),
            throttle: Throttle::new(pipeline.rate_limit),
            sandbox: Mutex::new(sandbox),
            pipeline: pipeline.clone(),
            progress,
        });
        let job = (pipeline.startup != Startup::Snapshot).then_some(name);
        let mut branches = Vec::<Branch>::new();
        for (index, sink) in sinks.into_iter().enumerate() {
            let mut branch =
                Branch::new(shared.clone(), index, sink, source.server_identity(), job);
            let location = branch.sink.location();
            if let Some(twin) = branches.iter().find(|other| other.sink.location() == location) {
                let message = format!(
                    "the sinks `{}` and `{}` both write to {location}",
                    twin.name(),
                    branch.name()
                );
                return Err(Diagnostic::new(message).help("remove one of them").into());
            }
            branch.read_state(request.restart).await?;
            branches.push(branch);
        }

        let mut proven =
            branches.iter().flat_map(|branch| branch.state.notes.patterns.clone()).collect();
        let mut warnings = Vec::new();
        let selected = pipeline.select(&source.list_tables().await?, &mut proven, &mut warnings)?;
        if job.is_some() {
            warnings.extend(source.check_log(&selected).await?);
        }
        let mut courses = Vec::new();
        for branch in &mut branches {
            branch.state.notes.patterns.clone_from(&proven);
            courses.push(branch.decide(&selected, request, source.as_mut()).await?);
        }
        check_resnapshots(request, &branches, &selected)?;
        let new = Vec::from_iter(
            courses.iter().flat_map(|course| &course.new).cloned().collect::<BTreeSet<_>>(),
        );
        let description = source.describe(&new).await?;
        shared.progress.warn(warnings.into_iter().chain(description.warnings));
        let described: BTreeMap<_, _> = new.into_iter().zip(description.tables).collect();

        let mut revisions = Vec::new();
        for (branch, course) in branches.iter_mut().zip(&courses) {
            let moves = branch.derive_all(course, &described)?;
            let targets =
                branch.wiring.flows.values().flat_map(|flow| flow.targets().cloned()).collect();
            let revision = branch.revise(&moves, targets)?;
            branch.preview(&revision, source.as_mut()).await?;
            revisions.push(revision);
        }
        let to = courses.into_iter().find_map(|course| course.to);
        Ok(Job { shared, source, branches, revisions, to })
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
                let preparations = revised.steps.iter().map(describe).collect();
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
            let flow = self.derive(Table { id: id.clone(), schema }, 0)?;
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
            if entry.targets != TableEntry::targets_of(&flow) {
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

fn check_resnapshots(
    request: &Request,
    branches: &[Branch],
    selected: &[TableId],
) -> Result<(), Diagnostic> {
    let known: Vec<_> =
        branches.iter().flat_map(|branch| &branch.resnapshot).map(ToString::to_string).collect();
    let Some(name) = request.resnapshot.iter().find(|name| !known.contains(name)) else {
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
        Alteration::Reshape(_) => "alters it".into(),
        Alteration::Fill { column, .. } => format!("fills `{column}`"),
    }
}
