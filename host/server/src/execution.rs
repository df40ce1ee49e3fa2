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
use crate::records::Mode;
use crate::run::{Action, Assignment, State};
use crate::store::Change;
use crate::worker::Ending;
use crate::{Activity, Task};

/// How often an interrupted run starts again. Its databases may be coming up too, or still hold the
/// locks of the dead process.
pub(crate) const RETRIES: u32 = 12;
const SAVE_INTERVAL: Duration = Duration::from_secs(15);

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
    let (id, state) = {
        let live = &mut *lock(&entry.live);
        conclude(live, ending, app.stop.is_cancelled());
        (live.run.id.clone(), live.run.state)
    };
    while let Err(error) = save(&app, &entry).await {
        tracing::error!("{error:#}");
        if app.stop.run_until_cancelled(tokio::time::sleep(Duration::from_secs(2))).await.is_none()
        {
            break;
        }
    }
    if state != State::Queued {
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
    let assignment = {
        let Live { run, assignment, trace, .. } = &mut *lock(&entry.live);
        (run.rows_read, run.rows_written, trace.course.activity) = Default::default();
        run.attempts += 1;
        run.started_at.get_or_insert_with(Timestamp::now);
        assignment.clone()
    };
    let Assignment { id, request, text, components, run_overrides, is_canceled, .. } = assignment;
    if is_canceled {
        return Err(Problem::new("it was canceled").into());
    }
    save(app, entry).await?;
    let caller = Caller {
        app: app.clone(),
        tenant: entry.tenant.clone(),
        actor: String::new(),
        is_reader: false,
    };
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
        let Some(activity) = activity else {
            let message = format!("{message:.2000}");
            // Any other line holds rows, which are the tenant's alone.
            if line.starts_with('{') {
                log_of_run(entry, &id, &level, &message);
            }
            return lock(&entry.live).trace.log(&level, message, audience == "everyone");
        };
        let Live { run, assignment: Assignment { request, .. }, trace, .. } =
            &mut *lock(&entry.live);
        // These have had their effect, which a later attempt must not undo.
        if activity.has_begun
            && (request.restart || request.from.is_some() || !request.resnapshot.is_empty())
        {
            (request.restart, request.from, request.resnapshot) = Default::default();
            urgent.notify_one();
        }
        (run.rows_read, run.rows_written) = (activity.rows_read, activity.rows_written);
        trace.note(activity);
    };
    let ended = tokio_util::sync::CancellationToken::new();
    let work = async {
        let _guard = ended.drop_guard_ref();
        caller.work(&worker_request, &entry.stop, hear).await
    };
    let keep_saved = async {
        while ended
            .run_until_cancelled(tokio::time::timeout(SAVE_INTERVAL, urgent.notified()))
            .await
            .is_some()
        {
            save(app, entry).await.unwrap_or_else(|error| tracing::error!("{error:#}"));
        }
    };
    Ok(tokio::join!(work, keep_saved).0?)
}

fn conclude(live: &mut Live, Ending { output, problem }: Ending, is_server_stopping: bool) {
    let (run, now) = (&mut live.run, Timestamp::now());
    live.trace.course.result = serde_json::from_str(&output)
        .ok()
        .filter(|json: &serde_json::Value| json.get("error").is_none());
    // A job that reads the log also succeeds when it is stopped early. One that does not has finished.
    let is_complete =
        problem.is_none() && (live.assignment.mode == Mode::Snapshot || run.action != Action::Run);
    run.state = match problem {
        _ if is_complete => State::Finished,
        _ if live.assignment.is_canceled => State::Canceled,
        _ if is_server_stopping => State::Queued,
        None => State::Finished,
        Some(problem) if problem.may_pass && live.retries > 0 => {
            let pause = Duration::from_millis(500 << (RETRIES - live.retries).min(7));
            let message = format!("{}; starting again in {pause:?}", problem.message);
            live.trace.log("warning", message, !problem.restricted);
            (live.retries, live.not_before) = (live.retries - 1, now + pause);
            State::Queued
        }
        Some(problem) => {
            run.error = Some(problem);
            State::Failed
        }
    };
    run.ended_at = (run.state != State::Queued).then_some(now);
}

pub(crate) async fn save(app: &App, entry: &Entry) -> anyhow::Result<()> {
    let (_turn, tenant) = (entry.saving.lock().await, &entry.tenant.name);
    let changes = {
        let Live { run, assignment, trace, .. } = &*lock(&entry.live);
        let assignment = match run.ended_at {
            Some(_) => Change::remove::<Assignment>(tenant, &run.id),
            None => Change::put(tenant, assignment)?,
        };
        vec![Change::put(tenant, run)?, Change::put(tenant, trace)?, assignment]
    };
    app.store.write(changes).await
}
