//! Reads each sink's checkpoint when a job is planned, and takes its lease when the job runs.

use anyhow::Result;
use millrace_model::{Diagnostic, StoredCheckpoint};
use millrace_plan::Startup;

use super::request::{Request, Role};
use crate::checkpoint::{Checkpoint, SplitNote, read_notes};
use crate::sink::{Purpose, SinkTask, cutover_mark};
use crate::workers::Membership;

/// What planning has found out for the taking of one sink's lease.
#[derive(Default)]
pub(super) struct Claim {
    pub(super) membership: Membership,
    /// A split whose tasks must be stopped, because the job starts over.
    abandoned_split: Option<SplitNote>,
    /// This process's own stalled connection may still hold the lease.
    fences_itself: bool,
}

/// Another sink of the job at the same location.
struct Neighbour {
    index: usize,
    name: String,
}

pub(super) async fn load_checkpoints(
    tasks: &mut [SinkTask],
    request: &Request,
) -> Result<Vec<Claim>> {
    let mut claims = Vec::new();
    for index in 0..tasks.len() {
        let (neighbours, task) = (neighbours(tasks, index)?, &mut tasks[index]);
        claims.push(match task.scope.has_checkpoint() {
            true => load_checkpoint(task, request, &neighbours).await?,
            false => Claim::default(),
        });
    }
    Ok(claims)
}

async fn load_checkpoint(
    task: &mut SinkTask,
    request: &Request,
    neighbours: &[Neighbour],
) -> Result<Claim> {
    let stored = find_checkpoint(task, neighbours).await?;
    let (membership, mut abandoned_split) =
        (Membership::read(task, stored, request.restart).await?, None);
    let pending_split =
        read_notes(&task.loaded).and_then(|notes| notes.split).filter(|split| !split.is_committed);
    // Each split of a `snapshot` job starts over, as each of its runs does.
    let is_new_split = request.role == Role::Split
        && task.scope.pipeline().startup == Startup::Snapshot
        && pending_split.is_none();
    if request.restart || is_new_split {
        (task.checkpoint, abandoned_split) = (Checkpoint::replacing(&task.loaded)?, pending_split);
    } else if pending_split.is_some()
        && (request.role, request.purpose) == (Role::Whole, Purpose::Run)
    {
        return Err(unfinished_split().into());
    } else {
        task.checkpoint = Checkpoint::read(&task.loaded)?;
    }
    if request.restart || task.loaded.is_empty() {
        membership.begin_generation(&mut task.checkpoint);
    }
    task.checkpoint.notes.sink = task.scope.name().into();
    Ok(Claim { membership, abandoned_split, fences_itself: request.is_after_stall })
}

/// Of the sinks at one location, one stores its checkpoint under the job's name, and the others add
/// their own names. So a sink keeps its checkpoint when it is renamed or gets a neighbour.
async fn find_checkpoint(
    task: &mut SinkTask,
    neighbours: &[Neighbour],
) -> Result<StoredCheckpoint> {
    let plain_name = task.scope.checkpoint_stem.clone().unwrap_or_default();
    let qualified_name = format!("{plain_name}/{}", task.scope.name());
    let qualified = task.client.read_checkpoint(&qualified_name).await?;
    if qualified.is_empty() {
        let plain = task.client.read_checkpoint(&plain_name).await?;
        let owner = read_notes(&plain).map(|notes| notes.sink);
        let comes_first = |other: &Neighbour| {
            other.index < task.scope.index || Some(&other.name) == owner.as_ref()
        };
        if owner.as_deref() == Some(task.scope.name()) || !neighbours.iter().any(comes_first) {
            return Ok(plain);
        }
    }
    task.scope.checkpoint_stem = Some(qualified_name);
    Ok(qualified)
}

fn neighbours(tasks: &[SinkTask], index: usize) -> Result<Vec<Neighbour>, Diagnostic> {
    let (scope, location) = (&tasks[index].scope, tasks[index].client.location());
    let others = tasks
        .iter()
        .filter(|other| other.scope.index != index && other.client.location() == location);
    let neighbours = Vec::from_iter(
        others.map(|other| Neighbour { index: other.scope.index, name: other.scope.name().into() }),
    );
    let can_share = scope.capabilities.shares_location;
    let Some(clash) = neighbours.iter().find(|other| other.name == scope.name() || !can_share)
    else {
        return Ok(neighbours);
    };
    let message =
        format!("the sinks `{}` and `{}` both write to {location}", scope.name(), clash.name);
    Err(Diagnostic::new(message).help(if can_share {
        "give each a `name` and `tables` of its own"
    } else {
        "remove one of them"
    }))
}

pub(super) fn unfinished_split() -> Diagnostic {
    Diagnostic::new("the job has been split, and waits for its tasks")
        .help("run them and then `millrace commit`; `--restart` gives that up")
}

impl Claim {
    /// Opens the sink. From then on, no other process can commit for this worker's tables.
    pub(super) async fn take_lease(&mut self, task: &mut SinkTask) -> Result<()> {
        self.membership.check_purpose(task.scope.purpose)?;
        cutover_mark::refuse_if_set(task)?;
        if std::mem::take(&mut task.has_lapsed_cutover) {
            cutover_mark::set(task, None).await?;
        }
        if !task.scope.has_checkpoint() {
            return task.open(None).await;
        }
        let lease = task.scope.checkpoint_name(task.scope.worker);
        if self.fences_itself {
            task.client.fence(&lease).await?;
        }
        task.open(Some(&lease)).await?;
        self.membership.join(task).await?;
        match self.abandoned_split.take() {
            Some(split) => abandon(task, &split).await,
            None => Ok(()),
        }
    }
}

/// The tasks of a split must not write into a job that has started over.
async fn abandon(task: &mut SinkTask, split: &SplitNote) -> Result<()> {
    let entries = task.checkpoint.notes_disowning(split)?;
    task.client.session()?.commit(&entries).await?;
    for index in 0..split.tasks {
        task.client.fence(&task.scope.receipt_name(index)).await?;
    }
    task.client.release(&split.id, false).await
}
