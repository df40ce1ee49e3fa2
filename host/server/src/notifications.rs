//! Tells a tenant's address when a run fails, lags or has caught up. A worker sends each message, so
//! the address is held to the tenant's hosts like any other.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::access::Caller;
use crate::app::lock;
use crate::error::Result;
use crate::queue::Live;
use crate::redaction::Redact;
use crate::run::Run;
use crate::store::Record;
use crate::worker_protocol::Task;

/// The pauses before a message is sent again, in seconds.
const PAUSES: [u64; 5] = [1, 5, 30, 120, 600];

/// Has no `Debug`, because an address may be a secret.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Notifications {
    pub(crate) url: String,
    /// The scheme, host and port of `url`.
    pub(crate) origin: String,
    pub(crate) lag_seconds: u64,
    #[serde(skip)]
    pub(crate) last_delivery: Option<Delivery>,
}

impl Record for Notifications {
    const KIND: &'static str = "notifications";

    fn name(&self) -> &str {
        Self::KIND
    }
}

#[derive(Clone, Serialize, ToSchema)]
pub(crate) struct Delivery {
    #[schema(value_type = String)]
    time: Timestamp,
    event: String,
    /// Why it has failed.
    error: Option<String>,
}

/// Chat services show its `text`.
pub(crate) fn message(caller: &Caller, event: &str, run: Option<&Run>, text: &str) -> Value {
    // Those services take what stands in angle brackets for a mention or a link.
    let text = text.replace('<', "‹").replace('>', "›");
    json!({
        "event": event,
        "tenant": caller.tenant.name,
        "pipeline": run.map(|run| &run.pipeline),
        "run": run.map(|run| &run.id),
        "action": run.map(|run| run.action),
        "time": Timestamp::now(),
        "text": format!("Millrace, tenant {}: {text}", caller.tenant.name),
    })
}

/// A schedule that goes on failing is reported once.
pub(crate) fn report_failure(caller: &Caller, run: &Run) {
    let schedule = lock(&caller.tenant.schedules).get(&run.pipeline).cloned();
    if schedule
        .is_some_and(|schedule| schedule.failures > 0 && schedule.run.as_ref() == Some(&run.id))
    {
        return;
    }
    // The message leaves the server, so it says only what the role `read` may know.
    let mut run = run.clone();
    run.redact();
    let cause = run.error.as_ref().map(|problem| problem.one_line()).unwrap_or_default();
    send(
        caller,
        message(
            caller,
            "run.failed",
            Some(&run),
            &format!("a run of {} has failed: {cause}", run.pipeline),
        ),
    );
}

/// A run has caught up once it is behind by half the limit, so that one near the limit does not flap.
pub(crate) fn report_lag(caller: &Caller, live: &mut Live) {
    let limit =
        lock(&caller.tenant.notifications).as_ref().map(|settings| settings.lag_seconds as f64);
    let Some((limit, behind)) = limit.zip(live.trace.course.activity.seconds_behind()) else {
        return;
    };
    let (run, pipeline) = (&live.run, &live.run.pipeline);
    let (event, text) = match live.is_lagging {
        false if behind >= limit => {
            let cause = run
                .waiting
                .as_ref()
                .map(|waiting| format!(", and is {waiting}"))
                .unwrap_or_default();
            ("run.lagging", format!("{pipeline} is {behind:.0} s behind its source{cause}"))
        }
        true if behind < limit / 2.0 => ("run.recovered", format!("{pipeline} has caught up")),
        _ => return,
    };
    send(caller, message(caller, event, Some(run), &text));
    live.is_lagging = !live.is_lagging;
}

fn send(caller: &Caller, message: Value) {
    let caller = caller.clone();
    tokio::spawn(async move {
        let mut pauses = PAUSES.into_iter();
        while let Err(error) = caller.deliver(&message).await {
            tracing::warn!(
                tenant = caller.tenant.name,
                "cannot send a notification: {}",
                error.problem.message
            );
            let Some(seconds) = pauses.next() else { break };
            tokio::time::sleep(Duration::from_secs(seconds)).await;
        }
    });
}

impl Caller {
    /// Does nothing for a tenant without an address.
    pub(crate) async fn deliver(&self, message: &Value) -> Result<()> {
        let url = lock(&self.tenant.notifications).as_ref().map(|settings| settings.url.clone());
        let Some(url) = url else { return Ok(()) };
        let result =
            self.run_task::<Value>(Task::Notify { url, body: Some(message.clone()) }).await;
        if let Some(settings) = &mut *lock(&self.tenant.notifications) {
            let error = result.as_ref().err().map(|error| error.problem.message.clone());
            let event = message["event"].as_str().unwrap_or_default().into();
            settings.last_delivery = Some(Delivery { time: Timestamp::now(), event, error });
        }
        result.map(drop)
    }
}
