//! `millrace runs`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::Subcommand;
use millrace_engine::is_retryable;
use millrace_model::Diagnostic;
use serde_json::{Value, json};

use super::client::problem;
use super::{Answer, Client, Page};
use crate::commands::{DIFFERS, Invocation};
use crate::report;
use crate::running::{Choices, Overrides};

const STATUS: &[&str] = &[
    "id",
    "pipeline",
    "action",
    "version",
    "state",
    "waiting",
    "summary",
    "started_by",
    "started_at",
    "ended_at",
    "rows_read",
    "rows_written",
    "activity/rows_rejected",
    "activity/position",
    "activity/lag_seconds",
    "error/message",
    "error/help",
];

#[derive(Clone, Subcommand)]
pub(crate) enum RunsCommand {
    /// Queue a run of a saved pipeline. The other flags are those of `millrace run`
    Start {
        pipeline: String,
        /// Show its log until it ends, and exit by its state
        #[arg(long)]
        wait: bool,
        #[arg(long, value_parser = ["run", "verify", "repair", "retry", "backfill", "drop-slot"], default_value = "run")]
        action: String,
        /// For the action `backfill`: a source table [default: all]
        #[arg(long = "table", value_name = "DB.TABLE")]
        tables: Vec<String>,
        #[arg(long, value_name = "POS")]
        from: Option<String>,
        #[arg(long, value_name = "POS")]
        to: Option<String>,
        #[command(flatten)]
        overrides: Overrides,
    },
    /// List the runs, the latest first
    List {
        #[command(flatten)]
        page: Page,
        /// Only those of this pipeline
        #[arg(long, value_name = "NAME")]
        pipeline: Option<String>,
        /// Only those in this state
        #[arg(long, value_parser = ["queued", "running", "paused", "finished", "failed", "canceled"])]
        state: Option<String>,
    },
    /// Show a run's state and progress
    Status { id: String },
    /// Show a run's log until it ends, and exit by its state
    Wait { id: String },
    /// Tell a run to commit and stop
    Cancel { id: String },
    /// Tell a run that reads the log to commit, and to wait until it is resumed
    Pause { id: String },
    /// Have a paused run go on
    Resume { id: String },
    /// Switch a streaming run to the pipeline, components and connections as they are saved now
    Reload {
        id: String,
        #[command(flatten)]
        choices: Choices,
    },
    /// Show the last 1000 lines of a run's log
    Logs { id: String },
    /// Show the rows that a run has rejected, 100 at a time
    Rejected {
        id: String,
        /// Pass over this many
        #[arg(long, value_name = "COUNT")]
        after: Option<u64>,
    },
}

impl RunsCommand {
    pub(super) async fn execute(
        &self,
        runs: Client,
        invocation: &mut Invocation<'_>,
    ) -> Result<ExitCode> {
        let (value, fields) = match self {
            RunsCommand::Start { pipeline, wait, action, tables, from, to, overrides } => {
                let mut request = json!(overrides);
                let named = [
                    ("pipeline", json!(pipeline)),
                    ("action", json!(action)),
                    ("from", json!(from)),
                    ("to", json!(to)),
                ];
                named.into_iter().for_each(|(key, value)| request[key] = value);
                if !tables.is_empty() {
                    request["tables"] = json!(tables);
                }
                let run = runs.post(&request).await?;
                if *wait {
                    return follow(runs.at(&[run["id"].as_str().unwrap_or_default()])?, invocation)
                        .await;
                }
                (run, STATUS)
            }
            RunsCommand::Wait { id } => return follow(runs.at(&[id])?, invocation).await,
            RunsCommand::List { page, pipeline, state } => (
                page.get(
                    runs.with_query("pipeline", pipeline.as_ref())
                        .with_query("state", state.as_ref()),
                )
                .await?,
                &["id", "pipeline", "action", "state", "created_at", "rows_written"][..],
            ),
            RunsCommand::Status { id } => (runs.at(&[id])?.get().await?, STATUS),
            RunsCommand::Cancel { id } => {
                (runs.at(&[id, "cancel"])?.post(&json!({})).await?, STATUS)
            }
            RunsCommand::Pause { id } => (runs.at(&[id, "pause"])?.post(&json!({})).await?, STATUS),
            RunsCommand::Resume { id } => {
                (runs.at(&[id, "resume"])?.post(&json!({})).await?, STATUS)
            }
            RunsCommand::Reload { id, choices } => {
                (runs.at(&[id, "reload"])?.post(&json!(choices)).await?, STATUS)
            }
            RunsCommand::Logs { id } => {
                (runs.at(&[id, "logs"])?.get().await?, &["time", "level", "message"][..])
            }
            RunsCommand::Rejected { id, after } => (
                runs.at(&[id, "rejected"])?.with_query("after", *after).get().await?,
                &["database", "table", "reason", "values"][..],
            ),
        };
        report::print(&Answer { value, fields }, invocation.arguments.json)?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Outlasts a restart of the server, as the run does.
async fn follow(run: Client, invocation: &mut Invocation<'_>) -> Result<ExitCode> {
    let (mut status, mut heard, mut failures) = (run.get().await?, 0, 0);
    invocation.has_begun_remotely = true;
    tracing::info!("waiting for the run {}", status["id"].as_str().unwrap_or_default());
    let has_ended = |status: &Value| !status["ended_at"].is_null();
    loop {
        let ask = async {
            anyhow::Ok((
                run.get().await?,
                run.at(&["logs"])?.with_query("after", Some(heard)).get().await?,
            ))
        };
        match ask.await {
            Ok((latest, lines)) => {
                (status, failures) = (latest, 0);
                for line in lines.as_array().into_iter().flatten() {
                    heard = line["number"].as_u64().unwrap_or(heard);
                    match (line["level"].as_str(), line["message"].as_str().unwrap_or_default()) {
                        (_, message) if status["error"]["message"] == message => {}
                        (Some("warning" | "error"), message) => {
                            tracing::warn!("{message}")
                        }
                        (_, message) => tracing::info!("{message}"),
                    }
                }
            }
            Err(error) if is_retryable(&error) && failures < 400 => failures += 1,
            Err(error) => return Err(error),
        }
        if has_ended(&status) {
            break;
        }
        tokio::time::sleep(Duration::from_millis(300)).await;
    }
    let exit = match status["state"].as_str() {
        Some("finished") => ExitCode::SUCCESS,
        _ if status["result"]["remaining"].as_u64() > Some(0) => DIFFERS.into(),
        _ => {
            invocation.quote(status["pipeline"].as_str().unwrap_or_default(), &Value::Null);
            return Err(problem(&status["error"])
                .unwrap_or_else(|| Diagnostic::new("the run was canceled"))
                .into());
        }
    };
    report::print(&Answer { value: status, fields: STATUS }, invocation.arguments.json)?;
    Ok(exit)
}
