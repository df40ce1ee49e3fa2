//! `millrace refresh`: a scheduler's side of the Flink SQL Gateway's protocol.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Args;
use millrace_engine::is_retryable;
use millrace_model::Diagnostic;
use serde_json::{Map, Value, json};
use tokio::time::sleep;

use super::{Answer, Client, Identity, key_and_value};
use crate::commands::{Invocation, stop_on_signal};
use crate::report;

/// For how long the gateway may be away, as it is during a restart, before the wait is given up.
const OUTAGE: Duration = Duration::from_secs(120);

#[derive(Args, Clone)]
pub(crate) struct Options {
    /// A saved batch pipeline, or one of its target tables as DB.TABLE
    identifier: String,
    /// The gateway's URL
    #[arg(long, value_name = "URL", env = "MILLRACE_SERVER")]
    gateway: String,
    /// The end of the increment, as in "2027-01-31 00:00:00". The same time runs only once
    #[arg(long, value_name = "TIME")]
    schedule_time: Option<String>,
    /// Overrides a key of the sinks, or with source. before it, of the source
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_and_value, alias = "dynamic-options")]
    dynamic_option: Vec<(String, String)>,
    /// Overrides a key of `pipeline`
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_and_value)]
    execution_config: Vec<(String, String)>,
    /// A setting of the session, as in table.local-time-zone=Asia/Shanghai
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_and_value, alias = "init-config")]
    initial_config: Vec<(String, String)>,
    /// Replace only the rows with this value in this target column
    #[arg(long, value_name = "COLUMN=VALUE", value_parser = key_and_value, alias = "partition")]
    static_partition: Vec<(String, String)>,
    #[command(flatten)]
    identity: Identity,
}

fn object(pairs: &[(String, String)]) -> Map<String, Value> {
    pairs.iter().map(|(key, value)| (key.clone(), json!(value))).collect()
}

struct Session(Client);

impl Session {
    async fn open(options: &Options) -> Result<Self> {
        let (sessions, mut config) = (
            options.identity.client(&options.gateway)?.at(&["v3", "sessions"])?,
            object(&options.initial_config),
        );
        config.extend(
            options.identity.tenant.iter().map(|tenant| ("millrace.tenant".into(), json!(tenant))),
        );
        let opened = sessions.post(&json!({ "properties": config })).await?;
        Ok(Session(
            sessions
                .at(&[opened["sessionHandle"].as_str().context("that is no SQL gateway")?])?,
        ))
    }

    /// Starts an operation, and gives the first row of its result by the columns' names.
    async fn ask(&self, path: &[&str], request: &Value) -> Result<Value> {
        let started = self.0.at(path)?.post(request).await?;
        let handle =
            started["operationHandle"].as_str().context("the gateway has started no operation")?;
        let (operation, mut token) = (self.0.at(&["operations", handle])?, 0);
        let row = loop {
            let page = operation
                .at(&["result", &token.to_string()])?
                .with_query("rowFormat", Some("JSON"))
                .get()
                .await?;
            match (page["resultType"].as_str(), page["results"]["data"][0]["fields"].as_array()) {
                (_, Some(fields)) => {
                    let names = page["results"]["columns"]
                        .as_array()
                        .into_iter()
                        .flatten()
                        .filter_map(|column| column["name"].as_str());
                    break names.zip(fields.iter().cloned()).collect();
                }
                (Some("NOT_READY"), _) => sleep(Duration::from_millis(200)).await,
                (Some("PAYLOAD"), _) => token += 1,
                _ => anyhow::bail!("the gateway's result is empty"),
            }
        };
        // Closing the session would do that too.
        let _ = operation.at(&["close"])?.delete().await;
        Ok(row)
    }

    async fn close(self) {
        // It would time out anyway.
        let _ = tokio::time::timeout(Duration::from_secs(5), self.0.delete()).await;
    }
}

pub(crate) async fn execute(
    options: &Options,
    invocation: &mut Invocation<'_>,
) -> Result<ExitCode> {
    let stop = stop_on_signal()?;
    let mut session = Session::open(options).await?;
    let result = async {
        let request = json!({
            "isPeriodic": options.schedule_time.is_some(),
            "scheduleTime": options.schedule_time,
            "dynamicOptions": object(&options.dynamic_option),
            "staticPartitions": object(&options.static_partition),
            "executionConfig": object(&options.execution_config),
        });
        let started =
            session.ask(&["materialized-tables", &options.identifier, "refresh"], &request).await?;
        let id =
            started["job id"].as_str().filter(|id| id.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let id = id.context("the gateway has given no job id")?;
        invocation.has_begun_remotely = true;
        tracing::info!("waiting for the job {id}");

        let statement = |verb| json!({ "statement": format!("{verb} JOB '{id}'"), "executionConfig": started["cluster info"] });
        let (mut is_stopped, mut answered, mut pause) =
            (false, Instant::now(), Duration::from_millis(50));
        loop {
            let stops = stop.is_cancelled() && !is_stopped;
            match session
                .ask(&["statements"], &statement(if stops { "STOP" } else { "DESC" }))
                .await
            {
                Ok(_) if stops => (is_stopped, pause) = (true, Duration::from_millis(50)),
                Ok(job)
                    if ["FINISHED", "FAILED", "CANCELED"]
                        .iter()
                        .any(|state| job["status"] == *state) =>
                {
                    return Ok(job);
                }
                Ok(_) => answered = Instant::now(),
                // A restart has ended the session, and not the job.
                Err(error) => match Session::open(options).await {
                    _ if answered.elapsed() > OUTAGE => return Err(error),
                    Ok(new) => std::mem::replace(&mut session, new).close().await,
                    Err(again) if is_retryable(&again) => {}
                    Err(again) => return Err(again),
                },
            }
            tokio::select! { () = sleep(pause) => {}, () = stop.cancelled(), if !stop.is_cancelled() => {} }
            pause = (pause * 2).min(Duration::from_secs(1));
        }
    };
    let job: Result<Value> = result.await;
    session.close().await;
    let job = job?;
    let [id, status, why] =
        ["job id", "status", "error"].map(|column| job[column].as_str().unwrap_or_default());
    if status != "FINISHED" {
        return Err(Diagnostic::new(format!(
            "the job {id} is {status}{}{why}",
            if why.is_empty() { "" } else { ": " }
        ))
        .into());
    }
    let answer =
        Answer { value: json!({ "job_id": id, "status": status }), fields: &["job_id", "status"] };
    report::print(&answer, invocation.arguments.json)?;
    Ok(ExitCode::SUCCESS)
}
