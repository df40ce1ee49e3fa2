//! A process that does one piece of work for a server, within a tenant's limits.

use std::ffi::OsString;
use std::io;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Parser;
use millrace_plan::Startup;
use millrace_server::{Task, WorkerRequest};
use rustix::process::{Resource, Rlimit};
use serde_json::json;

use crate::commands::{FAILED, Invocation};
use crate::{Arguments, Command, guest, logger, report};

const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// Makes this process yield to its server and end with it. Later threads inherit that.
pub(crate) fn subordinate() {
    // None of these is needed for correctness, and some systems refuse them.
    let _ = rustix::process::nice(10);
    let _ =
        rustix::process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    let _ = std::fs::write("/proc/self/oom_score_adj", "500");
    // A paused process would not see its input close.
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
}

pub(crate) async fn execute() -> Result<ExitCode> {
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    // The parser's own error may quote a secret.
    let worker_request = serde_json::from_str(&line)
        .ok()
        .context("a worker takes its request from `millrace serve`")?;
    let WorkerRequest { task, file, text, state, run_overrides, confinement } = worker_request;
    confinement.impose();
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(FAILED.into());
    });

    let (words, json) = match &task {
        Task::Command { arguments, is_text } => (arguments.clone(), !is_text),
        Task::Check | Task::Inspect(_) => (vec!["plan".into()], true),
    };
    // The file comes directly after the command, before any table's name.
    let mut words =
        Vec::from_iter(["millrace".into()].into_iter().chain(words).map(OsString::from));
    words.insert(words.len().min(2), file.clone().into());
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
            report::print(&json!({ "mode": mode, "components": components }), true)
                .map(|()| ExitCode::SUCCESS)
        }),
        Task::Inspect(path) => {
            let name = file.file_stem().unwrap_or_default().to_string_lossy();
            guest::inspect(&name, &path)
                .and_then(|inspection| report::print(&inspection, true))
                .map(|()| ExitCode::SUCCESS)
        }
        Task::Command { .. } => run_and_report(&mut invocation).await,
    };
    Ok(result.unwrap_or_else(|error| invocation.fail(&error)))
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
