//! `millrace reload`.

use std::fmt::{self, Display};
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use millrace_engine::pause;
use millrace_model::Diagnostic;
use tokio_util::sync::CancellationToken;

use super::mailbox::{Mailbox, Order, POLL_INTERVAL, Progress, Switch};
use crate::commands::Invocation;
use crate::logger::printable;
use crate::report;
use crate::running::Choices;

/// A job that has said nothing for this long is taken not to run.
const PATIENCE: Duration = Duration::from_secs(5);

pub(crate) async fn ask(
    invocation: &mut Invocation<'_>,
    file: &Path,
    choices: &Choices,
    stop: &CancellationToken,
) -> Result<ExitCode> {
    invocation.read(file)?;
    let id = format!("{:x}{:x}", SystemTime::UNIX_EPOCH.elapsed()?.as_nanos(), std::process::id());
    let mailbox = Mailbox::of(invocation);
    mailbox.post(&Order { id: id.clone(), choices: choices.clone() })?;
    let answer = await_answers(&mailbox, &id, file, stop).await;
    mailbox.withdraw(&id);
    let switch = answer?;
    switch.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    report::print(&switch, invocation.arguments.json).map(|()| ExitCode::SUCCESS)
}

async fn await_answers(
    mailbox: &Mailbox,
    id: &str,
    file: &Path,
    stop: &CancellationToken,
) -> Result<Switch> {
    let asked = Instant::now();
    let (replies, workers) = loop {
        pause(stop, POLL_INTERVAL / 4).await?;
        let replies = mailbox.replies(id);
        let workers = replies.first().map_or(1, |(reply, _)| reply.workers as usize);
        let is_planning = replies
            .iter()
            .any(|(reply, age)| matches!(reply.progress, Progress::Planning) && *age < PATIENCE);
        if !is_planning && (replies.len() >= workers || asked.elapsed() > PATIENCE) {
            break (replies, workers);
        }
    };
    let (mut all, mut switched, mut problem) = (Switch::default(), 0, None);
    for (reply, _) in replies {
        match reply.progress {
            Progress::Switched(Switch { backfills, warnings }) => {
                all.backfills.extend(backfills);
                all.warnings.extend(warnings);
                switched += 1;
            }
            Progress::Refused(failure) => problem = Some(failure.into_diagnostic()),
            Progress::Planning => {
                problem.get_or_insert(
                    Diagnostic::new("the job has ended while it reloaded").help("see its log"),
                );
            }
        }
    }
    if switched == workers {
        return Ok(all);
    }
    let mut problem = problem.unwrap_or_else(|| {
        let who = if switched == 0 { "no job runs" } else { "not all workers run" };
        Diagnostic::new(format!("{who} from {} on this machine", file.display())).help(
            "give `reload` the same `--state` as `run`; on another machine, send the job SIGHUP",
        )
    });
    if switched > 0 {
        problem.message = format!("only {switched} of {workers} workers have switched: {problem}");
    }
    Err(problem.into())
}

impl Display for Switch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.backfills[..] {
            [] => writeln!(f, "The job has switched, and no table needs a backfill."),
            [table] => writeln!(f, "The job has switched, and backfills {}.", printable(table)),
            tables => writeln!(f, "The job has switched, and backfills {} tables.", tables.len()),
        }
    }
}
