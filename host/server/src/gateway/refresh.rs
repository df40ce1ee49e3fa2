//! Turns a request to refresh a materialized table into a run.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::Path;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use millrace_model::{Confinement, RunOverrides};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::identifier;
use super::operation::{Field, Started};
use super::session::InSession;
use crate::Task;
use crate::access::Role;
use crate::api::{Input, Routes};
use crate::error::{ApiError, Result};
use crate::records::{Mode, as_texts};
use crate::run::{Refresh, Run, RunRequest, State};
use crate::schedule::time_zone;
use crate::secrets::sha256;

const ZONE: &str = "table.local-time-zone";
/// The starts of Flink's options for its clusters and its planner.
const FLINKS_OWN: [&str; 19] = [
    "classloader.",
    "env.",
    "execution.",
    "high-availability",
    "jobmanager.",
    "kubernetes.",
    "metrics.",
    "pekko.",
    "pipeline.name",
    "pipeline.jars",
    "pipeline.max-parallelism",
    "rest.",
    "restart-strategy",
    "security.",
    "sql-",
    "state.",
    "table.",
    "taskmanager.",
    "yarn.",
];

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(refresh_materialized_table))
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
struct RefreshRequest {
    is_periodic: Option<bool>,
    /// Flink's client sends it under both names.
    periodic: Option<bool>,
    /// The end of the increment.
    #[schema(example = "2027-01-31 00:00:00")]
    schedule_time: Option<String>,
    /// Keys of the sinks, unless they start with `source.` or `pipeline.`.
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    dynamic_options: Option<Map<String, Value>>,
    /// Target columns with the values whose rows are replaced.
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    static_partitions: Option<Map<String, Value>>,
    /// Keys of `pipeline`, unless they start with `source.` or `sink.`.
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    execution_config: Option<Map<String, Value>>,
}

/// A scheduler keeps its options in clear.
pub(super) fn refuse_secrets(options: &BTreeMap<String, String>) -> Result<()> {
    let is_secret = |key: &&String| !is_flinks_own(key) && Confinement::is_credential(key);
    match options.keys().find(is_secret) {
        Some(key) => Err(ApiError::invalid(format!(
            "`{key:.100}` is a secret, which an option cannot carry"
        ))
        .help("put it in a connection")),
        None => Ok(()),
    }
}

fn is_flinks_own(key: &str) -> bool {
    FLINKS_OWN.iter().any(|start| key.starts_with(start))
}

/// A key of the pipeline with its section, which is `default` unless it names one.
fn in_section(key: &str, default: &str) -> String {
    match key {
        "parallelism.default" | "sink.parallelism" => "pipeline.parallelism".into(),
        _ if ["source.", "sink.", "pipeline."].iter().any(|section| key.starts_with(section)) => {
            key.into()
        }
        _ => format!("{default}.{key}"),
    }
}

/// Flink's `yyyy-MM-dd HH:mm:ss` in `zone`, or RFC 3339.
fn read_time(text: &str, zone: Option<&String>) -> Result<Timestamp> {
    let zone = zone
        .filter(|name| *name != "default")
        .map_or(Ok(TimeZone::system()), |name| time_zone(name))?;
    let local = || zone.to_timestamp(text.parse::<jiff::civil::DateTime>().ok()?).ok();
    let time = text.parse().ok().or_else(local).ok_or_else(|| {
        ApiError::invalid(format!("`scheduleTime` is `{text:.100}`, which is no time"))
            .help("write it as `2027-01-31 00:00:00`")
    })?;
    Ok(time)
}

/// Start a run of a saved batch pipeline, or for one of its target tables
///
/// The result has the job's id and the cluster's info.
#[utoipa::path(post, path = "/sessions/{session_handle}/materialized-tables/{identifier}/refresh", tag = "gateway",
    request_body = RefreshRequest, responses((status = 200, body = Started)))]
async fn refresh_materialized_table(
    InSession { session, caller, token }: InSession,
    Path((_, identifier)): Path<(String, String)>,
    Input(request): Input<RefreshRequest>,
) -> Result<Json<Started>> {
    token.require(Role::Write as u8)?;
    let texts = |options: Option<Map<String, Value>>| as_texts(options.unwrap_or_default());
    let (dynamic, partition) = (texts(request.dynamic_options)?, texts(request.static_partitions)?);
    let mut config = session.config.clone();
    config.extend(texts(request.execution_config)?);
    let time = request.schedule_time.as_deref().map(str::trim).filter(|text| !text.is_empty());
    let time = time.map(|text| read_time(text, config.get(ZONE))).transpose()?;
    if time.is_none() && request.is_periodic.or(request.periodic) == Some(true) {
        return Err(ApiError::invalid("a periodic refresh needs `scheduleTime`"));
    }
    let (needless, config): (BTreeMap<_, _>, _) =
        config.into_iter().partition(|(key, _)| is_flinks_own(key));
    let overrides = config.into_iter().map(|(key, value)| (in_section(&key, "pipeline"), value));
    let overrides = overrides
        .chain(dynamic.into_iter().map(|(key, value)| (in_section(&key, "sink"), value)))
        .collect();
    refuse_secrets(&overrides)?;

    let (mut pipeline, target) = identifier::resolve(&caller, &identifier).await?;
    let mut run_overrides = RunOverrides { overrides, ..RunOverrides::default() };
    if !run_overrides.overrides.is_empty() && pipeline.traits.mode != Mode::Streaming {
        let mut worker_request =
            caller.worker_request(Task::Check, &pipeline.name, &pipeline.text).await?;
        worker_request.run_overrides.overrides.clone_from(&run_overrides.overrides);
        pipeline.traits = caller.ask(&worker_request).await?;
    }
    match pipeline.traits.mode {
        Mode::Streaming => {
            return Err(ApiError::conflict(format!(
                "`{}` streams, so there is nothing to refresh",
                pipeline.name
            ))
            .help("start it as a run, or set `execution.runtime-mode: BATCH`"));
        }
        Mode::Increment if !partition.is_empty() => {
            return Err(ApiError::invalid(format!("`{}` applies increments, which cannot be limited to partitions", pipeline.name))
                .help("leave `staticPartitions` out, or use a pipeline with `scan.startup.mode: snapshot`"));
        }
        Mode::Increment
            if time.is_some_and(|time| time.duration_since(Timestamp::now()).as_secs() > 20) =>
        {
            return Err(ApiError::invalid(format!(
                "`scheduleTime` is {}, which is still to come",
                time.unwrap_or_default()
            ))
            .help(format!("if the scheduler is in another time zone, set `{ZONE}`")));
        }
        Mode::Increment => run_overrides.end_time = time.map(Timestamp::as_microsecond),
        Mode::Snapshot => (run_overrides.target, run_overrides.partition) = (target, partition),
    }

    let _editing = caller.tenant.edit().await?;
    let wish = time.map(|time| {
        sha256(
            json!([
                pipeline.name,
                time,
                run_overrides.target,
                run_overrides.partition,
                run_overrides.overrides
            ])
            .to_string(),
        )
    });
    let earlier = match caller.find::<Refresh>(wish.as_deref().unwrap_or_default()).await? {
        Some(refresh) => Some(caller.run(&refresh.run).await?),
        None => None,
    };
    // Otherwise a scheduler could never make up for a failure.
    let Run { id, .. } = match earlier
        .filter(|run| !matches!(run.state, State::Failed | State::Canceled))
    {
        Some(run) => run,
        None => {
            let request = RunRequest { pipeline: pipeline.name.clone(), ..RunRequest::default() };
            let mut live = caller.prepare(&pipeline, request, run_overrides).await?;
            for key in needless.keys().filter(|key| *key != ZONE) {
                live.trace.log(
                    "warning",
                    format!("`{key:.100}` is an option of Flink's, and is not needed"),
                    true,
                );
            }
            let refresh =
                wish.map(|request| caller.put(&Refresh { request, run: live.run.id.clone() }));
            caller.submit(live, refresh.into_iter().collect::<Result<_>>()?).await?
        }
    };
    let cluster = Field::Map(vec![("execution.target", "remote".into())]);
    Ok(session.finish(id.clone(), vec![("job id", Field::Text(id)), ("cluster info", cluster)]))
}
