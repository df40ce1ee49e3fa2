//! One attempt at a run, from its worker's start to its stored end.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::Deserialize;
use tokio::sync::Notify;

use crate::access::Caller;
use crate::app::{App, lock};
use crate::error::{Problem, Result};
use crate::queue::{Entry, Live};
use crate::run::{Action, Assignment, State};
use crate::store::Change;
use crate::worker::Ending;
use crate::{Activity, Task, notifications};

/// How often an interrupted run starts again. Its databases may be coming up too, or still hold the
/// locks of the dead process.
pub(crate) const RETRIES: u32 = 12;
/// A killed server forgets the counts of at most this long. An idle run is not stored again.
const SAVE_INTERVAL: Duration = Duration::from_secs(2);

/// A line of a worker's standard error.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Remark {
    activity: Option<Activity>,
    level: String,
    message: String,
    /// `everyone` for a line that quotes no row and no secret.
    audience: String,
}

pub(crate) async fn execute(app: Arc<App>, entry: Arc<Entry>) {
    let ending = attempt(&app, &entry).await;
    let ending = ending
        .unwrap_or_else(|error| Ending { output: String::new(), problem: Some(error.problem) });
    let (id, state, failed) = {
        let live = &mut *lock(&entry.live);
        conclude(live, ending, app.stop.is_cancelled());
        (
            live.run.id.clone(),
            live.run.state,
            (live.run.state == State::Failed).then(|| live.run.clone()),
        )
    };
    while let Err(error) = save(&app, &entry).await {
        tracing::error!("{error:#}");
        if app.stop.run_until_cancelled(tokio::time::sleep(Duration::from_secs(2))).await.is_none()
        {
            break;
        }
    }
    if let Some(run) = failed {
        notifications::report_failure(&Caller::internal(&app, &entry.tenant, ""), &run);
    }
    if !matches!(state, State::Queued | State::Paused) {
        app.queue.remove(&id);
    }
    log_of_run(&entry, &id, "info", &format!("the run is {state:?}").to_lowercase());
}

/// `level` is as a worker's log has it.
fn log_of_run(entry: &Entry, run: &str, level: &str, message: &str) {
    let (tenant, pipeline) = (entry.tenant.name.as_str(), entry.pipeline.as_str());
    match level {
        "error" => tracing::error!(tenant, pipeline, run, "{message}"),
        "warning" => tracing::warn!(tenant, pipeline, run, "{message}"),
        _ => tracing::info!(tenant, pipeline, run, "{message}"),
    }
}

async fn attempt(app: &Arc<App>, entry: &Entry) -> Result<Ending> {
    let (assignment, earlier, stop) = {
        let Live { run, assignment, trace, stop, connected_at, .. } = &mut *lock(&entry.live);
        let activity = &mut trace.course.activity;
        let earlier = Some(std::mem::take(activity))
            .filter(|_| assignment.has_checkpoint())
            .unwrap_or_default();
        activity.add_counts(&earlier);
        (run.rows_read, run.rows_written) = (activity.rows_read, activity.rows_written);
        (run.version, run.attempts) = (assignment.version, run.attempts + 1);
        run.started_at.get_or_insert_with(Timestamp::now);
        (*stop, *connected_at) = (app.stop.child_token(), Some(Timestamp::now()));
        (assignment.clone(), earlier, stop.clone())
    };
    let Assignment { id, request, text, components, run_overrides, is_canceled, .. } = assignment;
    if is_canceled || lock(&entry.live).run.is_stopping {
        return Err(Problem::new("it was stopped").into());
    }
    save(app, entry).await?;
    let caller = Caller::internal(app, &entry.tenant, "");
    // Dropping a slot frees the source's disk, and takes none here.
    if request.action != Action::DropSlot {
        caller.check_disk().await?;
    }
    let task = Task::Command { arguments: request.arguments(), is_text: false };
    let mut worker_request = caller.worker_request(task, &entry.pipeline, &text).await?;
    worker_request.confinement.components = components;
    worker_request.run_overrides = millrace_model::RunOverrides {
        dead_letter_path: worker_request.run_overrides.dead_letter_path,
        run: Some(id.clone()),
        ..run_overrides
    };

    let urgent = Notify::new();
    let hear = |line: &str| {
        let plain = || Remark { level: "info".into(), message: line.into(), ..Remark::default() };
        let Remark { activity, level, message, audience } =
            serde_json::from_str(line).unwrap_or_else(|_| plain());
        let Some(mut activity) = activity else {
            let message = format!("{message:.2000}");
            // Any other line holds rows, which are the tenant's alone.
            if line.starts_with('{') {
                log_of_run(entry, &id, &level, &message);
            }
            return lock(&entry.live).trace.log(&level, message, audience == "everyone");
        };
        let live = &mut *lock(&entry.live);
        let request = &mut live.assignment.request;
        // These have had their effect, which a later attempt must not undo.
        if activity.has_begun
            && (request.restart || request.from.is_some() || !request.resnapshot.is_empty())
        {
            (request.restart, request.from, request.resnapshot) = Default::default();
            urgent.notify_one();
        }
        activity.add_counts(&earlier);
        (live.run.rows_read, live.run.rows_written) = (activity.rows_read, activity.rows_written);
        live.run.waiting = activity.waiting.as_ref().map(ToString::to_string);
        live.trace.note(activity);
        notifications::report_lag(&caller, live);
    };
    let ended = tokio_util::sync::CancellationToken::new();
    let work = async {
        let _guard = ended.drop_guard_ref();
        caller.work(&worker_request, &stop, hear).await
    };
    let keep_saved = async {
        let mut stored = None;
        while let Some(woken) =
            ended.run_until_cancelled(tokio::time::timeout(SAVE_INTERVAL, urgent.notified())).await
        {
            let progress = {
                let Live { run, trace, .. } = &*lock(&entry.live);
                Some((run.rows_read, run.rows_written, trace.lines.back().map(|line| line.number)))
            };
            if std::mem::replace(&mut stored, progress) != progress || woken.is_ok() {
                save(app, entry).await.unwrap_or_else(|error| tracing::error!("{error:#}"));
            }
        }
    };
    Ok(tokio::join!(work, keep_saved).0?)
}

fn conclude(live: &mut Live, Ending { output, problem }: Ending, is_server_stopping: bool) {
    let (run, now) = (&mut live.run, Timestamp::now());
    live.trace.course.result = serde_json::from_str(&output)
        .ok()
        .filter(|json: &serde_json::Value| json.get("error").is_none());
    run.summary = live
        .trace
        .course
        .result
        .as_ref()
        .and_then(|result| Some(result["summary"].as_str()?.into()));
    live.trace.course.activity.come_to_rest();
    (run.waiting, live.connected_at) = (None, None);
    let was_interrupted = std::mem::take(&mut run.is_stopping);
    // A job that reads the log also succeeds when it is stopped early. One that does not has finished.
    let is_complete = problem.is_none() && !live.assignment.has_checkpoint();
    run.state = match problem {
        _ if is_complete => State::Finished,
        _ if live.assignment.is_canceled => State::Canceled,
        _ if live.assignment.is_paused => State::Paused,
        _ if is_server_stopping || was_interrupted => State::Queued,
        None => State::Finished,
        Some(problem) if problem.may_pass && live.retries > 0 => {
            let pause = Duration::from_millis(500 << (RETRIES - live.retries).min(7));
            let message = format!("{}; starting again in {pause:?}", problem.message);
            live.trace.log("warning", message, !problem.restricted);
            (live.retries, live.not_before) = (live.retries - 1, now + pause);
            live.trace.course.activity.restarts += 1;
            run.waiting = Some("trying again after a fault, which its log names".into());
            State::Queued
        }
        Some(problem) => {
            run.error = Some(problem);
            State::Failed
        }
    };
    run.ended_at = (!matches!(run.state, State::Queued | State::Paused)).then_some(now);
}

pub(crate) async fn save(app: &App, entry: &Entry) -> anyhow::Result<()> {
    let (_turn, tenant) = (entry.saving.lock().await, &entry.tenant.name);
    let changes = {
        let Live { run, assignment, trace, .. } = &*lock(&entry.live);
        entry.tenant.note_end(run);
        let assignment = match run.ended_at {
            Some(_) => Change::remove::<Assignment>(tenant, &run.id),
            None => Change::put(tenant, assignment)?,
        };
        vec![Change::put(tenant, run)?, Change::put(tenant, trace)?, assignment]
    };
    app.store.write(changes).await
}
