//! Starts a worker process for a tenant, and collects what it says.

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::Context;
use millrace_model::{Confinement, RunOverrides};
use rustix::process::{Pid, Signal};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::access::Caller;
use crate::app::lock;
use crate::error::{ApiError, Failure, Problem, Result};
use crate::records::{Component, Hashes, SealedConnection, VARIABLES};
use crate::{Task, WORKER_COMMAND, WorkerRequest};

const MOST_RESULT_BYTES: u64 = 32 << 20;
const MOST_LINE_BYTES: u64 = 4 << 20;
/// How long a worker that is told to stop may take to commit.
const GRACE: Duration = Duration::from_secs(20);
/// Compiling a large component takes minutes of a small CPU quota.
const ERRAND_TIME: Duration = Duration::from_secs(600);
/// All that a worker gets of the server's environment. A pipeline can read none of it.
const INHERITED: [&str; 4] = ["PATH", "TZ", "SSL_CERT_FILE", "SSL_CERT_DIR"];

/// What a worker has printed as its result, and why it has failed if it has.
pub(crate) struct Ending {
    pub(crate) output: String,
    pub(crate) problem: Option<Problem>,
}

impl Caller {
    pub(crate) async fn component_hashes(&self) -> Result<Hashes> {
        let hashes = |component: Component| {
            (component.name, component.versions.into_iter().map(|version| version.sha256).collect())
        };
        Ok(self.all().await?.into_iter().map(hashes).collect())
    }

    pub(crate) fn secret_owner(&self, connection: &str) -> String {
        format!("{}/{connection}", self.tenant.name)
    }

    /// All of a connection's settings, secrets too.
    pub(crate) fn unseal(
        &self,
        connection: &SealedConnection,
    ) -> anyhow::Result<BTreeMap<String, String>> {
        let plain = self
            .app
            .store
            .vault
            .unseal(&self.secret_owner(&connection.public.name), &connection.sealed)?;
        serde_json::from_slice(&plain).ok().context("a connection is damaged")
    }

    /// A request for the pipeline `name`, with all that the tenant may use.
    pub(crate) async fn worker_request(
        &self,
        task: Task,
        name: &str,
        text: &str,
    ) -> Result<WorkerRequest> {
        let tenant = &self.tenant;
        let hosts = lock(&tenant.terms).allowed_hosts.clone();
        let mut confinement = Confinement {
            hosts,
            components: self.component_hashes().await?,
            component_folder: tenant.components(),
            ..Confinement::default()
        };
        for connection in self.all::<SealedConnection>().await? {
            let (settings, public) = (self.unseal(&connection)?, connection.public);
            match public.r#type.as_str() {
                VARIABLES => confinement.variables.extend(settings),
                _ => drop(confinement.connections.insert(public.name, settings)),
            }
        }
        Ok(WorkerRequest {
            task,
            folder: tenant.folder.clone(),
            file: tenant.files().join(format!("{name}.yaml")),
            text: text.into(),
            state: tenant.state(name),
            run_overrides: RunOverrides {
                dead_letter_path: Some(tenant.dead_letters(name)),
                ..RunOverrides::default()
            },
            confinement,
        })
    }

    /// Work that a request waits for.
    pub(crate) async fn run_briefly(&self, worker_request: &WorkerRequest) -> Result<String> {
        let work = async {
            let _turn = self.tenant.errands.acquire().await;
            self.work(worker_request, &self.app.stop, |_| ()).await
        };
        let late = |_| ApiError::invalid(format!("that took longer than {ERRAND_TIME:?}"));
        let Ending { output, problem } = timeout(ERRAND_TIME, work).await.map_err(late)??;
        problem.map_or(Ok(output), |problem| Err(problem.into()))
    }

    pub(crate) async fn ask<T: DeserializeOwned>(
        &self,
        worker_request: &WorkerRequest,
    ) -> Result<T> {
        Ok(serde_json::from_str(&self.run_briefly(worker_request).await?)
            .context("a worker's result is damaged")?)
    }

    /// For a task that has no pipeline.
    pub(crate) async fn run_task<T: DeserializeOwned>(&self, task: Task) -> Result<T> {
        let answer = self.ask(&self.worker_request(task, "task", "").await?).await;
        answer.map_err(|error| ApiError {
            problem: Problem { line: None, column: None, ..error.problem },
            ..error
        })
    }

    /// `hear` gets each line of the worker's log. Dropping the future kills the worker.
    pub(crate) async fn work(
        &self,
        worker_request: &WorkerRequest,
        stop: &CancellationToken,
        mut hear: impl FnMut(&str),
    ) -> anyhow::Result<Ending> {
        let (tenant, scratch) = (&self.tenant, self.tenant.scratch());
        for folder in [&scratch, &tenant.files()] {
            tokio::fs::create_dir_all(folder).await?;
        }
        // This one stays the same program when its file is replaced.
        let program = Some(PathBuf::from("/proc/self/exe")).filter(|path| path.exists());
        let mut child = Command::new(program.map_or_else(std::env::current_exe, Ok)?)
            .arg0("millrace")
            .args([WORKER_COMMAND, "--json", "--log-format=json"])
            .env_clear()
            .envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))))
            .env("TMPDIR", scratch)
            .env("MILLRACE_CACHE_DIR", tenant.folder.join("cache"))
            .current_dir(tenant.files())
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .context("cannot start a worker")?;
        let group = child.id().and_then(|id| Pid::from_raw(id as i32));
        let (Some(group), Some(mut input), Some(output), Some(log)) =
            (group, child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            anyhow::bail!("a worker has no pipes");
        };
        let watch = self.app.governor.watch(group, tenant.clone());

        if let Some(cgroups) = self.app.cgroups.clone() {
            // The kernel takes milliseconds to move a process.
            let name = tenant.name.clone();
            tokio::task::spawn_blocking(move || cgroups.admit(&name, group.as_raw_pid())).await??;
        }
        // Where the server keeps its data is none of the tenant's business.
        let folders =
            [tenant.files(), tenant.folder.clone()].map(|folder| format!("{}/", folder.display()));
        let relative = |bytes: &[u8]| {
            String::from_utf8_lossy(bytes).replace(&folders[0], "").replace(&folders[1], "../")
        };
        let line = serde_json::to_string(worker_request)? + "\n";
        let conversation = async {
            let listen = read_lines(log, |line| hear(&relative(line)));
            // A worker that ends before it has read its request says why by itself.
            let (_, output, heard) =
                tokio::join!(input.write_all(line.as_bytes()), read_result(output), listen);
            heard.and(output)
        };
        let ending = async {
            stop.cancelled().await;
            watch.signal(Signal::TERM);
            tokio::time::sleep(GRACE).await;
            watch.signal(Signal::KILL);
            std::future::pending().await
        };
        let output =
            relative(&tokio::select! { output = conversation => output, never = ending => never }?);
        let verdict = watch.verdict();
        // Once the process is reaped, its id may be another's.
        drop(watch);
        let status = child.wait().await?;
        let problem = match (status.code(), serde_json::from_str(&output)) {
            (Some(0), _) if output.len() as u64 >= MOST_RESULT_BYTES => {
                Some(Problem::new("the result is too large").help("ask for fewer rows or tables"))
            }
            (Some(0), _) => None,
            (_, Ok(Failure { error })) => Some(error),
            _ if verdict.is_some() => verdict,
            (Some(1 | 3), _) if let Some(problem) = unfavourable_result(&output) => Some(problem),
            _ => Some(Problem {
                may_pass: status.signal().is_some(),
                ..Problem::new(format!("the job's process has ended with {status}"))
            }),
        };
        Ok(Ending { output, problem })
    }
}

/// Why a `verify` or a `retry` that has come to its end is no success.
fn unfavourable_result(output: &str) -> Option<Problem> {
    let result: serde_json::Value = serde_json::from_str(output).ok()?;
    let count = |key: &str| result[key].as_u64().unwrap_or(0);
    let (message, help) = match (count("remaining"), count("skipped")) {
        (0, 0) => ("rows are still rejected".into(), "their reasons are among the rejected rows"),
        (0, 1) => ("1 table could not be compared".into(), "the run's result says why"),
        (0, tables) => {
            (format!("{tables} tables could not be compared"), "the run's result says why")
        }
        _ => ("rows differ".into(), "the run's result lists them"),
    };
    Some(Problem::new(message).help(help))
}

async fn read_result(mut output: impl AsyncRead + Unpin) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    (&mut output).take(MOST_RESULT_BYTES).read_to_end(&mut bytes).await?;
    tokio::io::copy(&mut output, &mut tokio::io::sink()).await?;
    Ok(bytes)
}

/// A worker that floods its log waits for its own reader, and costs the server little.
async fn read_lines(
    log: impl AsyncRead + Unpin,
    mut hear: impl FnMut(&[u8]),
) -> std::io::Result<()> {
    const BYTES_A_PAUSE: usize = 64 << 10;
    let (mut log, mut line, mut bytes) = (BufReader::new(log), Vec::new(), 0);
    while (&mut log).take(MOST_LINE_BYTES).read_until(b'\n', &mut line).await? > 0 {
        hear(line.trim_ascii_end());
        bytes += line.len();
        line.clear();
        if bytes >= BYTES_A_PAUSE {
            tokio::time::sleep(Duration::from_millis(50) * (bytes / BYTES_A_PAUSE) as u32).await;
            bytes = 0;
        }
    }
    Ok(())
}
