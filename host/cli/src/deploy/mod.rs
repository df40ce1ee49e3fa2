//! `millrace deploy`. Connects to nothing, and needs no secret.

mod pod;
mod workloads;

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand};
use millrace_model::Diagnostic;
use millrace_plan::{Shipment, Startup};
use serde::Serialize;
use serde_json::Value;

use self::pod::Pod;
use crate::commands::Invocation;
use crate::{connectors, report};

#[derive(Clone, Subcommand)]
pub(crate) enum Platform {
    /// Print Jobs for a snapshot, a CronJob for increments, or a StatefulSet for streaming
    Kubernetes(Options),
}

#[derive(Args, Clone)]
pub(crate) struct Options {
    /// The pipeline file
    file: PathBuf,
    /// The image that you have built from the Dockerfile
    #[arg(long, default_value = concat!("millrace:", env!("CARGO_PKG_VERSION")))]
    image: String,
    /// [default: kubectl's]
    #[arg(long, value_parser = label)]
    namespace: Option<String>,
    /// The Secret that holds the file's variables and TLS files [default: the job's name]
    #[arg(long, value_name = "NAME", value_parser = subdomain)]
    secret: Option<String>,
    /// The claim that holds the job's folder [default: a new one, if the job writes files there]
    #[arg(long, value_name = "CLAIM", value_parser = subdomain)]
    volume: Option<String>,
    /// Each pod's memory, in MiB [default: 384, and 128 for each lane of `parallelism`]
    #[arg(long, value_name = "MIB", value_parser = clap::value_parser!(u32).range(128..))]
    memory: Option<u32>,
    /// Split the copy into this many pods; for a job that reads the binlog, print its first copy [default: 8]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=10_000))]
    tasks: Option<u16>,
    /// Keep the tasks' plan below this s3://bucket/prefix, and not in the volume
    #[arg(long, value_name = "PLACE", value_parser = bucket)]
    plan: Option<String>,
    /// When increments run [default: every 15 minutes]
    #[arg(long, value_name = "CRON", value_parser = cron)]
    schedule: Option<String>,
    /// How many pods stream [default: 1]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=1024))]
    workers: Option<u16>,
}

/// A `List`, which as text is YAML documents.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Manifests {
    api_version: &'static str,
    kind: &'static str,
    items: Vec<Value>,
}

impl Display for Manifests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.items.iter().try_for_each(|item| {
            write!(f, "---\n{}", serde_saphyr::to_string(item).map_err(|_| fmt::Error)?)
        })
    }
}

pub(crate) fn execute(platform: &Platform, invocation: &mut Invocation) -> Result<ExitCode> {
    let Platform::Kubernetes(options) = platform;
    invocation.read(&options.file)?;
    let shipment = Shipment::read(&invocation.text, Path::new(pod::FOLDER))?;
    let pipeline = &shipment.pipeline;
    connectors::check_keys(pipeline)?;
    let is_split = pipeline.startup == Startup::Snapshot || options.tasks.is_some();
    let idle = [
        (options.plan.is_some() && !is_split, "`--plan` is for a snapshot, or goes with `--tasks`"),
        (
            options.schedule.is_some() && (is_split || !pipeline.bounded),
            "`--schedule` is for a BATCH job's increments",
        ),
        (
            options.workers.is_some() && (is_split || pipeline.bounded),
            "`--workers` is for a STREAMING job",
        ),
    ];
    if let Some((_, message)) = idle.iter().find(|(is_idle, _)| *is_idle) {
        return Err(Diagnostic::new(*message).help("leave it out").into());
    }
    let pod = Pod::new(options, &shipment, invocation, is_split && options.plan.is_none())?;
    let items = match () {
        _ if is_split => {
            workloads::split(&pod, options.tasks.unwrap_or(8), options.plan.as_deref())
        }
        _ if pipeline.bounded => workloads::increments(&pod, options.schedule.as_deref()),
        _ => workloads::streaming(&pod, options.workers.unwrap_or(1)),
    };
    // Otherwise kubectl repeats each object in an annotation, which a component does not fit into.
    tracing::info!("apply these with `kubectl apply --server-side`");
    let items = pod.needs().into_iter().chain(items).collect();
    report::print(
        &Manifests { api_version: "v1", kind: "List", items },
        invocation.arguments.json,
    )?;
    Ok(ExitCode::SUCCESS)
}

fn label(text: &str) -> Result<String, &'static str> {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let is_label = (1..64).contains(&text.len())
        && text.chars().all(is_plain)
        && text.trim_matches('-') == text;
    is_label.then(|| text.into()).ok_or("use up to 63 lower-case letters, digits and inner hyphens")
}

fn subdomain(text: &str) -> Result<String, &'static str> {
    text.split('.').try_for_each(|part| label(part).map(drop)).map(|()| text.into())
}

fn bucket(text: &str) -> Result<String, &'static str> {
    let is_bucket = text.strip_prefix("s3://").is_some_and(|rest| !rest.is_empty());
    is_bucket.then(|| text.trim_end_matches('/').into()).ok_or("write s3://bucket/prefix")
}

fn cron(text: &str) -> Result<String, &'static str> {
    // Kubernetes has no seconds, and none of the letters that other schedulers add.
    let fields = Vec::from_iter(text.split_whitespace());
    let is_plain =
        fields.len() == 5 && !text.contains('#') && !fields[2].contains(char::is_alphabetic);
    let is_cron = (is_plain || text.starts_with('@')) && text.parse::<croner::Cron>().is_ok();
    is_cron.then(|| text.into()).ok_or("write five fields, as in '*/15 * * * *'")
}
