//! Runs a job, and on SIGHUP or `millrace reload` goes on with a new version of its pipeline.
//!
//! The new version is compiled, planned and tried on some rows while the old one runs. Only then does
//! that one stop, at a commit, and the new one begins as after a restart.

use std::pin::pin;
use std::sync::Arc;

use anyhow::{Result, ensure};
use millrace_engine::{Job, Outcome, Request, Stage, is_retryable};
use millrace_model::{Diagnostic, ErrorKind, Worker};
use millrace_plan::{Pipeline, Startup};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tracing::subscriber::NoSubscriber;

use super::hangup::Hangups;
use super::mailbox::{Mailbox, POLL_INTERVAL, Progress, Switch};
use crate::commands::{Invocation, REFUSED};
use crate::errors::Failure;
use crate::running::Choices;

/// One request for a reload, and where its answer goes.
struct Reload {
    choices: Choices,
    answer: oneshot::Sender<Progress>,
}

/// A version that has passed its trial.
struct Candidate {
    pipeline: Arc<Pipeline>,
    request: Request,
    switch: Switch,
    answer: oneshot::Sender<Progress>,
}

/// Gives the version that has run last, and its outcome since the first one began.
pub(crate) async fn run(
    invocation: &mut Invocation<'_>,
    mut pipeline: Arc<Pipeline>,
    mut request: Request,
    stop: &CancellationToken,
) -> Result<(Arc<Pipeline>, Outcome)> {
    let (sender, mut reloads) = mpsc::channel(1);
    // A server's run has no file, and the server starts it again for a new version.
    if invocation.given.is_none() {
        listen(Mailbox::of(invocation), request.worker, sender, stop.clone())?;
    }
    // While a candidate begins: what to answer, and the version to go back to.
    let (mut beginning, mut start) =
        (None::<(Switch, oneshot::Sender<Progress>, Arc<Pipeline>)>, None);
    loop {
        let (turn, this) = (stop.child_token(), &*invocation);
        let (result, candidate) = {
            let run = async |job: Job| job.run(&turn).await;
            let mut running = pin!(this.run_with_restarts(&pipeline, request.clone(), &turn, run));
            let next = async {
                while this.metrics.stage() < Stage::Begun {
                    tokio::time::sleep(POLL_INTERVAL / 10).await;
                }
                if let Some((switch, answer, _)) = beginning.take() {
                    announce(switch, answer);
                }
                next_candidate(this, &pipeline, &request, &mut reloads).await
            };
            tokio::select! {
                result = &mut running => (result, None),
                candidate = next => {
                    turn.cancel();
                    (running.await, Some(candidate))
                }
            }
        };
        let has_begun = invocation.metrics.stage() >= Stage::Begun;
        start = start.or(result.as_ref().ok().and_then(|outcome| outcome.start.clone()));
        let may_go_on = |error: &anyhow::Error| {
            ErrorKind::of(error) == ErrorKind::Interrupted || is_retryable(error)
        };
        let next = match (result, candidate, beginning.take()) {
            (result, Some(candidate), _)
                if !stop.is_cancelled() && result.as_ref().err().is_none_or(may_go_on) =>
            {
                beginning = Some((candidate.switch, candidate.answer, pipeline.clone()));
                (candidate.pipeline, candidate.request)
            }
            (Err(error), _, Some((_, answer, earlier))) if !stop.is_cancelled() && !has_begun => {
                refuse(Failure::new(&error, &invocation.file, &pipeline.text, REFUSED), answer);
                (earlier, resumed(&request, &Choices::default()))
            }
            (result, _, begun) => {
                if let Some((switch, answer, _)) = begun.filter(|_| result.is_ok()) {
                    announce(switch, answer);
                }
                return result.map(|outcome| (pipeline, Outcome { start, ..outcome }));
            }
        };
        let names = |pipeline: &Pipeline| {
            Vec::from_iter(pipeline.sinks.iter().map(|sink| sink.name.clone()))
        };
        invocation.metrics.note_reload(names(&pipeline) != names(&next.0));
        (pipeline, request) = next;
        invocation.text.clone_from(&pipeline.text);
    }
}

/// What the command line has asked for the start is done, and only its end and its worker still hold.
fn resumed(request: &Request, choices: &Choices) -> Request {
    Request {
        to: request.to.clone(),
        worker: request.worker,
        is_after_reload: true,
        ..choices.request()
    }
}

fn announce(switch: Switch, answer: oneshot::Sender<Progress>) {
    tracing::info!("switched to the new version of the pipeline");
    let _ = answer.send(Progress::Switched(switch));
}

fn refuse(failure: Failure, answer: oneshot::Sender<Progress>) {
    tracing::warn!("the new version is refused, and the job goes on with the one that it has");
    failure.print(false);
    let _ = answer.send(Progress::Refused(failure));
}

/// In tasks of their own, since the job's may be busy with a batch for long.
fn listen(
    mailbox: Mailbox,
    worker: Worker,
    reloads: mpsc::Sender<Reload>,
    stop: CancellationToken,
) -> Result<()> {
    let (mut hangups, on_signal) = (Hangups::listen()?, reloads.clone());
    tokio::spawn(async move {
        loop {
            hangups.next_reload(&stop).await;
            let reload = Reload { choices: Choices::default(), answer: oneshot::channel().0 };
            let _ = on_signal.send(reload).await;
        }
    });
    // One that is there already has been left by a sender that was killed.
    let mut last_id = mailbox.order().map(|order| order.id);
    tokio::spawn(async move {
        while !reloads.is_closed() {
            tokio::time::sleep(POLL_INTERVAL).await;
            let Some(order) = mailbox.order().filter(|order| Some(&order.id) != last_id.as_ref())
            else {
                continue;
            };
            let ((answer, answered), id) = (oneshot::channel(), last_id.insert(order.id));
            let mut done = pin!(async {
                let _ = reloads.send(Reload { choices: order.choices, answer }).await;
                answered.await
            });
            let progress = loop {
                mailbox.answer(id, worker, Progress::Planning);
                if let Ok(progress) = tokio::time::timeout(POLL_INTERVAL * 5, &mut done).await {
                    break progress;
                }
            };
            progress.into_iter().for_each(|progress| mailbox.answer(id, worker, progress));
        }
    });
    Ok(())
}

/// Waits for a reload whose version passes its trial, and refuses the others.
async fn next_candidate(
    invocation: &Invocation<'_>,
    running: &Arc<Pipeline>,
    request: &Request,
    reloads: &mut mpsc::Receiver<Reload>,
) -> Candidate {
    while let Some(Reload { choices, answer }) = reloads.recv().await {
        tracing::info!("planning {} anew", invocation.file.display());
        let request = resumed(request, &choices);
        let (arguments, file) = (invocation.arguments.clone(), invocation.file.clone());
        let (components, running, tried) =
            (invocation.components.clone(), running.clone(), request.clone());
        // Compiling blocks its thread. The trial's warnings go into the answer, and are logged by the run.
        let trial = tokio::task::spawn_blocking(move || {
            let _silence = tracing::subscriber::set_default(NoSubscriber::new());
            let mut trial = Invocation { components, ..Invocation::new(&arguments) };
            trial.file.clone_from(&file);
            let result = Handle::current().block_on(try_out(&mut trial, &running, &tried));
            result.map_err(|error| Box::new(Failure::new(&error, &file, &trial.text, REFUSED)))
        });
        match trial.await {
            Ok(Ok((pipeline, switch))) => return Candidate { pipeline, request, switch, answer },
            Ok(Err(failure)) => refuse(*failure, answer),
            Err(panic) => {
                refuse(Failure::new(&panic.into(), &invocation.file, "", REFUSED), answer)
            }
        }
    }
    std::future::pending().await
}

/// Plans the new version, and tries it on some rows.
pub(crate) async fn try_out(
    trial: &mut Invocation<'_>,
    running: &Pipeline,
    request: &Request,
) -> Result<(Arc<Pipeline>, Switch)> {
    let pipeline = trial.pipeline(&trial.file.clone())?;
    let by_restart =
        |message: &str| Diagnostic::new(message).help("stop the job, and run it again");
    ensure!(
        running.startup != Startup::Snapshot && pipeline.startup != Startup::Snapshot,
        by_restart("a `snapshot` job has no commit at which it could switch")
    );
    ensure!(
        trial.job_name(&pipeline) == trial.job_name(running),
        by_restart("another `pipeline.name` makes it another job, with progress of its own")
    );
    let mut job = trial.plan(&pipeline, request, &CancellationToken::new()).await?;
    let rehearsal = crate::watchdog::watch(&trial.metrics, pipeline.stall_timeout, job.rehearse());
    let backfills = rehearsal.await?.iter().map(ToString::to_string).collect();
    Ok((pipeline, Switch { backfills, warnings: trial.metrics.warnings() }))
}
