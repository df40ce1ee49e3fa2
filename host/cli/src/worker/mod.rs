//! A process that does one piece of work for a server, within a tenant's limits.

mod connection_test;
mod notification;

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Parser;
use millrace_author::{Script, Tools};
use millrace_model::RunOverrides;
use millrace_plan::Startup;
use millrace_server::{Task, WorkerRequest};
use rustix::process::{Resource, Rlimit};
use serde::Serialize;
use serde_json::json;

use crate::commands::{FAILED, Invocation};
use crate::{Arguments, Command, JobCommand, guest, logger, reload, report};

const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// Makes this process yield to its server and end with it. Later threads inherit that.
fn subordinate() {
    // None of these is needed for correctness, and some systems refuse them.
    let _ = rustix::process::nice(10);
    let _ =
        rustix::process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    let _ = std::fs::write("/proc/self/oom_score_adj", "500");
    // A paused process would not see its input close.
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
}

/// Reads the request, and gives up all that it does not need.
pub(crate) fn enter() -> Result<WorkerRequest> {
    subordinate();
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    // The parser's own error may quote a secret.
    let request: WorkerRequest = serde_json::from_str(&line)
        .ok()
        .context("a worker takes its request from `millrace serve`")?;
    let linker = matches!(request.task, Task::Link { .. }).then(|| Tools::on_path().linker());
    // The server has warned of any wall that this system lacks.
    millrace_server::lock_down(&request.folder, linker.flatten().as_slice())?;
    Ok(request)
}

pub(crate) async fn execute(request: WorkerRequest) -> Result<ExitCode> {
    let WorkerRequest { task, file, text, state, run_overrides, confinement, .. } = request;
    confinement.impose();
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(FAILED.into());
    });

    // The file comes directly after the command, before any table's name.
    let on_file = |command: &str, rest: &[String]| {
        [vec![command.into(), file.clone().into()], rest.iter().map(Into::into).collect()].concat()
    };
    let words: Vec<OsString> = match &task {
        Task::Command { arguments, .. } => {
            on_file(arguments.first().context("there is no command")?, &arguments[1..])
        }
        Task::Rehearse { flags, .. } => on_file("reload", flags),
        Task::TryComponent(arguments) => ["guest", "test"]
            .into_iter()
            .chain(arguments.iter().map(String::as_str))
            .map(Into::into)
            .collect(),
        _ => on_file("plan", &[]),
    };
    let (words, json) = (
        ["millrace".into()].into_iter().chain(words),
        !matches!(task, Task::Command { is_text: true, .. }),
    );
    let arguments = Arguments { json, state: Some(state), ..Arguments::try_parse_from(words)? };
    let mut invocation = Invocation::new(&arguments);
    invocation.given = Some((text, run_overrides));
    let result = match task {
        Task::Check => invocation.pipeline(&file).and_then(|pipeline| {
            let mode = match pipeline.startup {
                Startup::Snapshot => "snapshot",
                _ if pipeline.bounded => "increment",
                _ => "streaming",
            };
            let components =
                Vec::from_iter(pipeline.components.iter().map(|rule| rule.name.trim()));
            answer(Ok(json!({ "mode": mode, "components": components })))
        }),
        Task::Inspect(path) => {
            let name = file.file_stem().unwrap_or_default().to_string_lossy();
            answer(guest::inspect(&name, &path))
        }
        Task::Command { .. } => run_and_report(&mut invocation).await,
        Task::Link { script, component } => answer(link(&script, &component)),
        Task::TryComponent(_) => match &arguments.command {
            // What it finds wrong with the component is in its report.
            Command::Guest(command) => {
                guest::execute(command, &mut invocation).await.map(|_| ExitCode::SUCCESS)
            }
            _ => bail!("that is no test"),
        },
        Task::TestConnection { r#type, settings, bucket } => {
            let message = connection_test::run(&r#type, settings, bucket).await;
            answer(message.map(|message| json!({ "message": message })))
        }
        Task::Rehearse { running_text, .. } => {
            answer(rehearse(&mut invocation, &file, running_text).await)
        }
        Task::Notify { url, body } => answer(notification::send(&url, body).await),
    };
    Ok(result.unwrap_or_else(|error| invocation.fail(&error)))
}

fn answer(result: Result<impl Serialize>) -> Result<ExitCode> {
    report::print(&json!(result?), true).map(|()| ExitCode::SUCCESS)
}

fn link(script: &Path, component: &Path) -> Result<()> {
    let mut bytes = std::fs::read(component)?;
    Script::at(script).context("that is no script")?.link_alone(&Tools::on_path(), &mut bytes)?;
    Ok(std::fs::write(component, bytes)?)
}

async fn rehearse(
    trial: &mut Invocation<'_>,
    file: &Path,
    running_text: String,
) -> Result<impl Serialize + use<>> {
    let Command::Job(JobCommand::Reload { choices, .. }) = &trial.arguments.command else {
        bail!("that is no reload")
    };
    let new = trial.given.replace((running_text, RunOverrides::default()));
    let running = trial.pipeline(file)?;
    trial.given = new;
    reload::try_out(trial, &running, &choices.request()).await.map(|(_, switch)| switch)
}

async fn run_and_report(invocation: &mut Invocation<'_>) -> Result<ExitCode> {
    let Command::Job(command) = &invocation.arguments.command else { bail!("that is no job") };
    let gauge = invocation.gauge.clone();
    let report = move || logger::write_line(json!({ "activity": gauge.read() }).to_string());
    let repeated = report.clone();
    let reporter = tokio::spawn(async move {
        loop {
            repeated();
            tokio::time::sleep(REPORT_INTERVAL).await;
        }
    });
    let result = invocation.execute(command).await;
    reporter.abort();
    let _ = reporter.await;
    report();
    result
}
