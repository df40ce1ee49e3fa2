//! A job from end to end: it is planned, its start is picked, it runs, and after a fault it is
//! planned again.

mod asking;
mod comparison;
mod cutover;
mod folders;
mod load;
mod planning;
mod preview;
mod rehearsal;
mod request;
mod retry;
mod run;
mod split;
mod start;
mod status;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
pub use asking::{Asked, BackfillRequest};
pub use comparison::{Comparison, DifferingRow};
pub use cutover::Handed;
pub use folders::FolderReport;
use millrace_model::{Diagnostic, ErrorKind, Position, Sink, Source};
use millrace_plan::{ComponentUse, Guests, Pipeline, Plan, Startup};
pub use preview::{Preview, sample};
pub use request::{Request, Role};
pub use retry::{Restarts, has_panicked, is_retryable, note_panic, replan_while_stale};
pub use run::Outcome;
pub use split::{Split, Task};
pub use status::{ArchiveStatus, Status, TableStatus};

use crate::evolution::TargetMigration;
use crate::runtime::{ComponentStore, JobContext, Metrics};
use crate::sink::{Purpose, Scope, SinkClient, SinkTask, cutover_mark};

/// A checked plan, with the connections and components that will run it.
pub struct Job {
    context: Arc<JobContext>,
    source: Box<dyn Source>,
    tasks: Vec<SinkTask>,
    /// By [`Scope::index`]: what each sink's lease is taken with.
    claims: Vec<load::Claim>,
    /// For each task, what its targets need before rows can move.
    migrations: Vec<Vec<TargetMigration>>,
    /// Where the user has told the run to end.
    to: Option<Position>,
    /// The run ends once it has caught up.
    is_bounded: bool,
}

/// What a job is planned against. The sinks are in the pipeline's order.
pub struct Connections {
    pub source: Box<dyn Source>,
    pub sinks: Vec<Box<dyn Sink>>,
    pub components: Arc<ComponentStore>,
    /// The job's own folder, which is made only if it is needed.
    pub folder: PathBuf,
}

impl Job {
    /// Loads the components and each sink's checkpoint, and plans no table.
    async fn open(
        pipeline: Arc<Pipeline>,
        name: &str,
        request: &Request,
        connections: Connections,
        metrics: Arc<Metrics>,
    ) -> Result<Job> {
        let Connections { source, sinks, components, folder } = connections;
        let context = Arc::new(JobContext::new(
            pipeline.clone(),
            name,
            source.location(),
            components,
            folder,
            metrics.clone(),
        )?);
        let checkpoint_stem = match (&pipeline.startup, request.role) {
            (Startup::Snapshot, Role::Whole) => None,
            (Startup::Snapshot, _) => Some(format!("{name}@snapshot")),
            _ => Some(name.to_owned()),
        };
        let mut tasks = Vec::new();
        for (index, sink) in sinks.into_iter().enumerate() {
            let (capabilities, process_name) =
                (sink.capabilities(), format!("{name} {}", request.worker));
            let client =
                SinkClient::new(sink, source.server_identity(), process_name, metrics.clone());
            pipeline.sinks[index].check(capabilities, client.has_catalog)?;
            let scope = Scope {
                job: context.clone(),
                index,
                capabilities,
                purpose: request.purpose,
                can_sweep: client.can_scan || capabilities.retracts,
                restarts: request.restart,
                cutover: None,
                checkpoint_stem: checkpoint_stem.clone(),
                worker: request.worker,
                resnapshot: Default::default(),
                rival_positions: Vec::new(),
                rival_generation: None,
            };
            tasks.push(SinkTask::new(scope, client));
        }
        let claims = load::load_checkpoints(&mut tasks, request).await?;
        Ok(Job {
            context,
            source,
            tasks,
            claims,
            migrations: Vec::new(),
            to: None,
            is_bounded: pipeline.bounded,
        })
    }

    /// Reads no rows and writes nothing. `name` is that of the job's checkpoint in its sinks.
    pub async fn plan(
        pipeline: Arc<Pipeline>,
        name: &str,
        request: &Request,
        connections: Connections,
        metrics: Arc<Metrics>,
    ) -> Result<Job> {
        let mut job = Job::open(pipeline, name, request, connections, metrics).await?;
        for task in job.tasks.iter_mut().filter(|_| request.purpose != Purpose::Preview) {
            cutover_mark::load(task).await?;
            if request.purpose != Purpose::Inspect {
                cutover_mark::refuse_if_set(task)?;
            }
        }
        match planning::plan_tables(&job.context, job.source.as_mut(), &mut job.tasks, request)
            .await
        {
            Ok((migrations, to)) => Ok(Job { migrations, to, ..job }),
            Err(error) => Err(job.blame_workers(error).await),
        }
    }

    /// A plan that has failed while another worker altered a table may well hold the next time.
    async fn blame_workers(&mut self, mut error: anyhow::Error) -> anyhow::Error {
        for (task, claim) in self.tasks.iter_mut().zip(&self.claims) {
            if claim.membership.have_workers_altered(task).await.unwrap_or(false) {
                let Some(diagnostic) = error.downcast_mut::<Diagnostic>() else {
                    let stale = Diagnostic::new(
                        "other workers have changed tables while the job was planned",
                    );
                    return error.context(stale.with_kind(ErrorKind::StalePlan));
                };
                diagnostic.kind = ErrorKind::StalePlan;
                break;
            }
        }
        error
    }

    pub fn planned(&self) -> Plan {
        let JobContext { pipeline, components, metrics, .. } = &*self.context;
        let components = pipeline.components.iter().enumerate().map(|(index, rule)| ComponentUse {
            name: rule.name.clone(),
            sha256: components.sha256(index),
            config: rule.config.clone(),
            limits: rule.limits,
        });
        let sinks = self.tasks.iter().zip(&self.migrations);
        Plan {
            components: components.collect(),
            sinks: sinks
                .map(|(task, migrations)| planning::describe_sink(task, migrations))
                .collect(),
            warnings: metrics.warnings(),
        }
    }
}
